//! One HTML page with nothing to fetch: plots against size, a heat map of the pairs, and every row.

use std::collections::{BTreeMap, BTreeSet};

use plotters::prelude::*;

use super::args::Op;
use super::print::{HEADINGS, cells, digits, size, time};
use super::row::Row;
use super::worst;

/// Told apart with any colour vision.
const COLOURS: [(u8, u8, u8); 6] =
    [(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (213, 94, 0), (86, 180, 233)];
const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;color:#222;background:#fff;max-width:1180px;margin:2em auto;padding:0 1em}\
    svg{max-width:100%;height:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\
    th,td{padding:.2em .7em;text-align:right}.rows tr:nth-child(even){background:#f4f4f4}.rows :is(td,th):nth-child(-n+4){text-align:left}\
    .map td{text-align:center;border:2px solid #fff}.dense :is(td,th){padding:0;font-size:0;width:8px;height:8px;border:0}\
    .bad{color:#b00020}.key{margin-right:1.5em;white-space:nowrap}.scroll{overflow-x:auto}";

/// Hosts' names and error messages are text, whatever they hold.
fn escape(text: impl ToString) -> String {
    text.to_string()
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

pub fn page(rows: &[Row], worst: &[String], problems: &[String]) -> String {
    let verdict = match problems {
        [] => format!("<p>All {} measurements passed, and their data was verified.</p>", rows.len()),
        _ => format!(
            "<ul class=bad>{}</ul>",
            problems.iter().map(|problem| format!("<li>{}", escape(problem))).collect::<String>()
        ),
    };
    let series = Series::of(rows);
    let key = |(index, series): (usize, &Series)| {
        let (r, g, b) = COLOURS[index % COLOURS.len()];
        format!("<span class=key><span style=\"color:rgb({r},{g},{b})\">●</span> {}</span> ", escape(&series.name))
    };
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <title>farwrite bench</title><link rel=icon href=\"data:,\"><style>{STYLE}</style>\n\
         <h1>farwrite bench</h1>{verdict}\n<h2>Against size</h2><p>{}</p>\n{}\n{}\n\
         <p>Each point is the median over the pairs measured.</p>\n{}<pre>{}</pre>\n<h2>Every row</h2>{}\n\
         <p>farwrite {}</p></html>\n",
        series.iter().enumerate().map(key).collect::<String>(),
        plot("Latency, 50th percentile", &series, |point| point.1, time),
        plot("Bandwidth, GB/s", &series, |point| point.2, digits),
        heat_map(rows),
        escape(worst.join("\n")),
        table(rows),
        env!("CARGO_PKG_VERSION"),
    )
}

/// Bytes, nanoseconds and GB/s.
type Point = (f64, f64, f64);

struct Series {
    name: String,
    points: Vec<Point>,
}

impl Series {
    fn of(rows: &[Row]) -> Vec<Self> {
        let mut groups = BTreeMap::<(Op, &str), BTreeMap<usize, [Vec<f64>; 2]>>::new();
        for (row, (ns, rate)) in rows.iter().filter_map(|row| Some((row, row.p50_ns.zip(row.gb_per_s)?))) {
            let [times, rates] = groups.entry((row.op, &row.transport)).or_default().entry(row.bytes).or_default();
            times.push(ns.max(1) as f64);
            rates.push(rate.max(1e-9));
        }
        let point = |(bytes, [times, rates]): (usize, [Vec<f64>; 2])| {
            (bytes as f64, worst::median(times), worst::median(rates))
        };
        let series = |((op, transport), sizes): (_, BTreeMap<_, _>)| Self {
            name: format!("{op} over {transport}"),
            points: sizes.into_iter().map(point).collect(),
        };
        groups.into_iter().map(series).collect()
    }
}

fn plot(title: &str, series: &[Series], value: fn(&Point) -> f64, label: fn(f64) -> String) -> String {
    let bounds = |of: fn(&Point) -> f64| {
        let values = || series.iter().flat_map(|series| &series.points).map(of);
        values().reduce(f64::min).zip(values().reduce(f64::max))
    };
    let Some(((least, most), (low, high))) = bounds(|point| point.0).zip(bounds(value)) else { return String::new() };
    let decades = 10f64.powf(low.log10().floor())..10f64.powf(high.log10().floor() + 1.0);
    let mut svg = String::new();
    let drawn = (|| -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let area = SVGBackend::with_string(&mut svg, (570, 380)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area);
        chart.caption(title, ("sans-serif", 20)).margin(12).x_label_area_size(30).y_label_area_size(64);
        let powers = (least.log2().floor() as i32, most.log2().ceil() as i32);
        let mut chart =
            chart.build_cartesian_2d(f64::from(powers.0) - 0.5..f64::from(powers.1) + 0.5, decades.log_scale())?;
        let size_label = |power: &f64| {
            if power.fract() == 0.0 && *power >= 0.0 { size(power.exp2() as usize) } else { String::new() }
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(7).max_light_lines(0).label_style(("sans-serif", 15)).bold_line_style(RGBColor(225, 225, 225));
        mesh.x_label_formatter(&size_label).y_label_formatter(&|value| label(*value)).draw()?;
        for (series, &(r, g, b)) in series.iter().zip(COLOURS.iter().cycle()) {
            let points = series.points.iter().map(|point| (point.0.log2(), value(point)));
            chart.draw_series(LineSeries::new(points, RGBColor(r, g, b).filled().stroke_width(2)).point_size(3))?;
        }
        area.present()
    })();
    drawn.map_or_else(|cause| format!("<p class=bad>{}</p>", escape(cause)), |()| svg)
}

fn heat_map(rows: &[Row]) -> String {
    let rows = worst::compared(rows);
    let Some(first) = rows.first() else { return String::new() };
    let links: BTreeMap<_, _> = rows
        .iter()
        .zip(worst::shares(&rows))
        .map(|(row, share)| ((row.src.rank, row.dst.rank), (row, share)))
        .collect();
    let ranks: BTreeSet<_> = links.keys().flat_map(|&(src, dst)| [src, dst]).collect();
    let cell = |link: Option<&(&&Row, f64)>| {
        let Some(&(row, share)) = link else { return "<td>".to_owned() };
        let text = row.gb_per_s.filter(|_| row.verified).map_or("failed".into(), digits);
        // From pale blue at the median to dark red at nothing.
        let shade = [(160.0, 205.0), (10.0, 228.0), (30.0, 245.0)]
            .map(|(bad, good)| (bad + (good - bad) * share.min(1.0)) as u8);
        let ([r, g, b], ink) = (shade, if share < 0.5 { "#fff" } else { "#222" });
        let title = escape(format!("{} to {} over {}: {text}", row.src, row.dst, row.transport));
        format!("<td style=\"background:rgb({r},{g},{b});color:{ink}\" title=\"{title}\">{text}")
    };
    let line = |&src: &usize| {
        format!("<tr><th>{src}{}", ranks.iter().map(|&dst| cell(links.get(&(src, dst)))).collect::<String>())
    };
    format!(
        "<h2>Pairs</h2><p>GB/s for {} of {}, from the rank on the left to the rank on top. The further a link is under \
         the median of its transport, the darker it is.</p><div class=scroll><table class=\"map{}\"><tr><th>{}{}</table></div>",
        first.op,
        size(first.bytes),
        if ranks.len() > 24 { " dense" } else { "" },
        ranks.iter().map(|rank| format!("<th>{rank}")).collect::<String>(),
        ranks.iter().map(line).collect::<String>(),
    )
}

fn table(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let cells = [row.src.to_string(), row.dst.to_string()].into_iter().chain(cells(row));
        format!(
            "<tr{}>{}\n",
            if row.verified { "" } else { " class=bad" },
            cells.map(|cell| format!("<td>{}", escape(cell))).collect::<String>()
        )
    };
    let headings: String = ["from", "to"].iter().chain(&HEADINGS).map(|heading| format!("<th>{heading}")).collect();
    format!(
        "<div class=scroll><table class=rows><tr>{headings}\n{}</table></div>",
        rows.iter().map(line).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_stays_text() {
        let hostile = "\"><script>alert(1)</script>";
        let mut rows = [Row::sample(0, 1, 2.0), Row::sample(1, 0, 3.0)];
        (rows[0].src.host, rows[0].dst.device, rows[1].transport) =
            (hostile.into(), Some(hostile.into()), hostile.into());
        let page = page(&rows, &worst::describe(&rows), &[hostile.into()]);
        assert!(!page.contains("<script") && page.contains("&quot;&gt;&lt;script&gt;"));
        assert_eq!(page.matches("<svg").count(), 2);
    }
}
