//! Line plots: against size, and over the time of a soak. A line needs two points.

use std::collections::BTreeMap;

use plotters::prelude::*;

use super::escape;
use crate::bench::output::format::{self, size};
use crate::bench::results::{Results, median};
use crate::bench::row::Row;

/// Told apart with any colour vision.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const MOST_TICKS: usize = 7;
const MOST_POINTS: usize = 500;
/// The steps into which an axis is divided.
const STEPS: f64 = 10_000.0;

type Line = Vec<(f64, f64)>;

/// An axis from its first tick to its last.
struct Axis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    label: fn(f64) -> String,
}

impl Axis {
    /// From zero to a round number.
    fn linear(most: f64, label: fn(f64) -> String) -> Self {
        let step = round_numbers(1).find(|step| step * (MOST_TICKS - 1) as f64 >= most).unwrap_or(most);
        let ticks = (0..=((most / step).ceil() as usize).max(1)).map(|index| index as f64 * step).collect();
        Self { ticks, is_logarithmic: false, label }
    }

    /// Between round numbers, or between powers of ten if those are too many.
    fn decimal(values: &[f64], label: fn(f64) -> String) -> Self {
        let around = |stride| around(round_numbers(stride).collect(), values);
        let ticks = Some(around(1)).filter(|ticks| ticks.len() <= MOST_TICKS + 2).unwrap_or_else(|| around(3));
        Self { ticks, is_logarithmic: true, label }
    }

    /// Between powers of two.
    fn binary(values: &[f64]) -> Self {
        let mut ticks = around((0..64).map(|power| 2f64.powi(power)).collect(), values);
        let (stride, last) = ((ticks.len() - 1).div_ceil(MOST_TICKS - 1).max(1), ticks.len() - 1);
        let mut places = 0..;
        ticks.retain(|_| {
            places.next().is_some_and(|place| place == 0 || (last - place) % stride == 0 && 2 * place >= stride)
        });
        Self { ticks, is_logarithmic: true, label: |bytes| size(bytes as usize) }
    }

    fn place(&self, value: f64) -> i64 {
        let scale = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let [first, last] = [self.ticks[0], self.ticks[self.ticks.len() - 1]].map(scale);
        ((scale(value) - first) / (last - first) * STEPS).round().clamp(0.0, STEPS) as i64
    }

    fn places(&self) -> Vec<i64> {
        self.ticks.iter().map(|&tick| self.place(tick)).collect()
    }

    fn label_at(&self, place: i64) -> String {
        self.ticks.iter().find(|&&tick| self.place(tick) == place).map_or(String::new(), |&tick| (self.label)(tick))
    }
}

/// 1, 2, 5, 10 and so on, or every `stride`th of them.
fn round_numbers(stride: usize) -> impl Iterator<Item = f64> {
    (-12..15).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power))).step_by(stride)
}

/// The fewest of the rising `ticks` that enclose the `values`, and at least two.
fn around(ticks: Vec<f64>, values: &[f64]) -> Vec<f64> {
    let first =
        ticks.iter().rposition(|tick| values.iter().all(|value| value >= tick)).unwrap_or(0).min(ticks.len() - 2);
    let last = ticks.iter().position(|tick| values.iter().all(|value| value <= tick)).unwrap_or(ticks.len() - 1);
    ticks[first..=last.max(first + 1)].to_vec()
}

/// A tick's number, with no trailing zeros.
fn number(value: f64) -> String {
    ((value * 1e9).round() / 1e9).to_string()
}

fn duration(ns: f64) -> String {
    let step = ((ns.max(1.0).log10() + 1e-6) as usize / 3).min(3);
    format!("{} {}", number(ns / 1000f64.powi(step as i32)), ["ns", "µs", "ms", "s"][step])
}

fn legend(names: impl IntoIterator<Item = impl ToString>) -> String {
    let key = |(name, RGBColor(r, g, b))| {
        format!("<span class=key><span style=\"color:rgb({r},{g},{b})\">●</span> {}</span> ", escape(name))
    };
    format!("<p>{}</p>", names.into_iter().zip(COLOURS).map(key).collect::<String>())
}

fn plot(title: &str, width: u32, lines: &[Line], x: &Axis, y: &Axis) -> String {
    let mut svg = String::new();
    let drawn = (|| -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let area = SVGBackend::with_string(&mut svg, (width, 360)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area);
        chart
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .margin_right(36)
            .x_label_area_size(30)
            .y_label_area_size(64);
        let range = |axis: &Axis| (0..STEPS as i64).with_key_points(axis.places());
        let mut chart = chart.build_cartesian_2d(range(x), range(y))?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).label_style(("sans-serif", 16)).bold_line_style(RGBColor(225, 225, 225));
        mesh.x_label_formatter(&|&at| x.label_at(at)).y_label_formatter(&|&at| y.label_at(at)).draw()?;
        for (line, colour) in lines.iter().zip(COLOURS) {
            let points = line.iter().map(|&(across, up)| (x.place(across), y.place(up)));
            let dot = if line.len() > 60 { 0 } else { 3 };
            chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(dot))?;
        }
        area.present()
    })();
    drawn.map_or_else(|cause| format!("<p class=bad>{}</p>", escape(cause)), |()| svg)
}

pub fn against_size(rows: &[Row]) -> String {
    let mut series = BTreeMap::<_, BTreeMap<usize, Vec<&Row>>>::new();
    for row in rows.iter().filter(|row| row.rate().is_some() && row.p50_ns.is_some()) {
        series.entry((row.op, &row.transport)).or_default().entry(row.bytes).or_default().push(row);
    }
    let series: Vec<_> = series.into_iter().filter(|(_, sizes)| sizes.len() > 1).collect();
    let mut html = String::new();
    for series in series.chunks(COLOURS.len()) {
        html += &legend(series.iter().map(|((op, transport), _)| format!("{op} over {transport}")));
        let draw = |title, value: fn(&Row) -> Option<f64>, label| {
            let point = |(&bytes, rows): (&usize, &Vec<&Row>)| {
                Some((bytes as f64, median(rows.iter().filter_map(|row| value(row)))?.max(1e-9)))
            };
            let lines: Vec<Line> = series.iter().map(|(_, sizes)| sizes.iter().filter_map(point).collect()).collect();
            let (sizes, values): (Vec<_>, Vec<_>) = lines.iter().flatten().copied().unzip();
            plot(title, 570, &lines, &Axis::binary(&sizes), &Axis::decimal(&values, label))
        };
        html += &draw("Latency, 50th percentile", |row| Some(row.p50_ns? as f64), duration);
        html += &draw("Bandwidth, GB/s", Row::rate, number);
    }
    if html.is_empty() { html } else { html + "<p>Each point is the median over the links measured.</p>" }
}

/// For each case, the median and the slowest link in each interval. The links' soaks are laid over one another.
pub fn over_time(results: &Results) -> String {
    let Some(interval) = results.plan.interval.map(|interval| interval.as_secs_f64()) else { return String::new() };
    let mut cases = BTreeMap::<_, Vec<_>>::new();
    for row in &results.rows {
        cases.entry(row.case()).or_default().push(results.moments(row));
    }
    let mut html = String::new();
    for (case, soaks) in cases {
        let moments = || soaks.iter().copied().flatten();
        let length = moments().map(|moment| moment.span[1]).fold(0.0, f64::max);
        let step = interval * (length / interval / MOST_POINTS as f64).ceil().max(1.0);
        let mut steps = BTreeMap::<u64, Vec<f64>>::new();
        moments()
            .for_each(|moment| steps.entry((moment.span[1] / step).round() as u64).or_default().push(moment.gb_per_s));
        if steps.len() < 2 {
            continue;
        }
        let line = |of: fn(&[f64]) -> Option<f64>| -> Line {
            steps.iter().filter_map(|(&index, rates)| Some((index as f64 * step, of(rates)?))).collect()
        };
        let mut lines =
            vec![line(|rates| median(rates.iter().copied())), line(|rates| rates.iter().copied().reduce(f64::min))];
        lines.dedup();
        if lines.len() > 1 {
            html += &legend(["median", "slowest"]);
        }
        let [last, fastest] = lines[0].iter().fold([0.0; 2], |[x, y], &(at, rate)| [at.max(x), rate.max(y)]);
        let (x, y) = (Axis::linear(last, |seconds| format!("{} s", number(seconds))), Axis::linear(fastest, number));
        html += &plot(&format!("GB/s of {}", format::case(case)), 1140, &lines, &x, &y);
    }
    html
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> String {
        axis.places().into_iter().map(|place| axis.label_at(place)).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn ticks_are_round_and_enclose_the_values() {
        assert_eq!(labels(Axis::decimal(&[310.0, 4200.0], duration)), "200 ns, 500 ns, 1 µs, 2 µs, 5 µs");
        assert_eq!(labels(Axis::decimal(&[0.003, 40.0], number)), "0.001, 0.01, 0.1, 1, 10, 100");
        assert_eq!(labels(Axis::decimal(&[2.0, 2.0], number)), "2, 5");
        assert_eq!(labels(Axis::binary(&[8.0, 1048576.0])), "8 B, 32 B, 256 B, 2 KiB, 16 KiB, 128 KiB, 1 MiB");
        assert_eq!(labels(Axis::binary(&[100.0, 120.0])), "64 B, 128 B");
        assert_eq!(labels(Axis::linear(24.0, number)), "0, 5, 10, 15, 20, 25");
    }
}
