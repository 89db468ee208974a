//! The heat map of the links. A small one is a table. A large one is a picture, and a table of its worst hosts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::escape;
use crate::bench::output::format::{self, digits};
use crate::bench::results::{End, Results};
use crate::bench::row::Row;
use crate::bench::verdict::{Ranking, SLOW};

const MOST_IN_A_TABLE: usize = 24;
const WORST_IN_A_TABLE: usize = 12;
/// In pixels: a picture's side, the room for its labels, and the height of a label.
const SIDE: f64 = 900.0;
const MARGIN: f64 = 190.0;
const LINE: f64 = 15.0;

/// The least share of the median that has each colour, its legend, the colour and the ink on it.
const SHADES: [(f64, &str, &str, &str); 6] = [
    (0.9, "90% or more", "#d5e8f5", "#222"),
    (SLOW, "70%", "#fbe9b7", "#222"),
    (0.5, "50%", "#f5b266", "#222"),
    (0.25, "25%", "#dd6332", "#fff"),
    (0.0, "less", "#a50f26", "#fff"),
    (f64::NEG_INFINITY, "failed", "#1a1a1a", "#fff"),
];

fn shade(share: Option<f64>) -> usize {
    share.and_then(|share| SHADES.iter().position(|&(least, ..)| share >= least)).unwrap_or(SHADES.len() - 1)
}

type Links<'a> = HashMap<[End<'a>; 2], (&'a Row, Option<f64>)>;

struct Map<'a> {
    links: Links<'a>,
    labels: &'a BTreeMap<End<'a>, String>,
    /// Who sends, and who receives.
    axes: [Vec<End<'a>>; 2],
}

pub fn maps(results: &Results, ranking: &Ranking<'_>) -> String {
    let [(first, _), _, ..] = ranking.links[..] else { return String::new() };
    let labels = labels(results, ranking);
    // Each NIC meets one NIC of every other host, so one map of them all would be mostly empty.
    let is_by_nic = labels.len() > MOST_IN_A_TABLE;
    let mut groups = BTreeMap::<_, Links<'_>>::new();
    for &(row, share) in &ranking.links {
        let link = results.link(row);
        groups.entry(link[0].1.filter(|_| is_by_nic)).or_default().insert(link, (row, share));
    }
    let mut html = format!(
        "<p>GB/s for {}, from the left to the top. The colour is the share of the median link's rate:</p><p>",
        format::case(first.case())
    );
    for (_, legend, colour, _) in SHADES {
        html += &format!("<span class=key><span class=swatch style=\"background:{colour}\"></span> {legend}</span> ");
    }
    html += "</p>\n";
    for (nic, links) in groups {
        let axes = [0, 1].map(|way| Vec::from_iter(links.keys().map(|link| link[way]).collect::<BTreeSet<_>>()));
        html.extend(nic.map(|nic| format!("<h3>From {}</h3>", escape(nic))));
        html += &Map { links, labels: &labels, axes }.draw(results, ranking);
    }
    html
}

/// The host and the NIC of each end, and its rank where those two do not tell it from another.
fn labels<'a>(results: &Results, ranking: &Ranking<'a>) -> BTreeMap<End<'a>, String> {
    let name = |host: &str, nic: Option<&str>| nic.map_or(host.into(), |nic| format!("{host} {nic}"));
    let named = ranking.ends.iter().map(|end| (results.end(end.place), name(&end.place.host, end.place.nic())));
    let mut labels: BTreeMap<_, _> = named.collect();
    if labels.values().collect::<BTreeSet<_>>().len() < labels.len() {
        for ((rank, _), label) in &mut labels {
            *label = format!("{label}, rank {rank}");
        }
    }
    labels
}

impl<'a> Map<'a> {
    fn draw(&self, results: &Results, ranking: &Ranking<'a>) -> String {
        if self.axes.iter().all(|axis| axis.len() <= MOST_IN_A_TABLE) {
            return self.table(&self.axes);
        }
        let is_here = |end: &End<'_>| self.axes.iter().any(|axis| axis.binary_search(end).is_ok());
        // The worst hosts, and the ends of the worst links, since one bad link does not make its host bad.
        let hosts = ranking.ends.iter().filter(|end| end.share() < SLOW).map(|end| results.end(end.place));
        let mut marked: Vec<_> = hosts.filter(is_here).take(WORST_IN_A_TABLE / 2).collect();
        let mut worst = marked.clone();
        for &(row, share) in &ranking.links {
            let link = results.link(row);
            if worst.len() < WORST_IN_A_TABLE
                && self.links.contains_key(&link)
                && !link.iter().any(|end| worst.contains(end))
            {
                worst.extend(link);
                marked.extend(link.into_iter().filter(|_| share.is_none_or(|share| share < SLOW)));
            }
        }
        let axes = self.axes.each_ref().map(|axis| axis.iter().copied().filter(|end| worst.contains(end)).collect());
        format!("{}<p>The worst of them:</p>{}", self.picture(&marked), self.table(&axes))
    }

    fn table(&self, [senders, receivers]: &[Vec<End<'a>>; 2]) -> String {
        let mut html = "<div class=scroll><table class=map><tr><th>".to_owned();
        html.extend(receivers.iter().map(|end| format!("<th><span>{}</span>", escape(&self.labels[end]))));
        for &src in senders {
            html += &format!("\n<tr><th>{}", escape(&self.labels[&src]));
            html.extend(receivers.iter().map(|&dst| self.cell([src, dst])));
        }
        html + "</table></div>\n"
    }

    fn cell(&self, link: [End<'a>; 2]) -> String {
        let Some(&(row, share)) = self.links.get(&link) else { return "<td>".into() };
        let (text, (_, _, colour, ink)) = (row.rate().map_or("failed".into(), digits), SHADES[shade(share)]);
        let title = escape(format!("{} over {}: {text}", row.ends(), row.transport));
        format!("<td style=\"background:{colour};color:{ink}\" title=\"{title}\">{text}")
    }

    fn picture(&self, marked: &[End<'a>]) -> String {
        let [senders, receivers] = &self.axes;
        let step = (SIDE / senders.len().max(receivers.len()) as f64).min(LINE);
        let [height, width] = self.axes.each_ref().map(|axis| MARGIN + step * axis.len() as f64 + LINE);
        let mut paths = [const { String::new() }; SHADES.len()];
        for (y, &src) in senders.iter().enumerate() {
            let shades: Vec<_> = receivers.iter().map(|&dst| Some(shade(self.links.get(&[src, dst])?.1))).collect();
            let mut x = 0;
            for run in shades.chunk_by(PartialEq::eq) {
                if let Some(shade) = run[0] {
                    paths[shade] += &format!("M{x} {y}h{}v1H{x}z", run.len());
                }
                x += run.len();
            }
        }
        let mut svg = format!("<svg width={width:.0} viewBox=\"0 0 {width:.0} {height:.0}\" font-size=12>");
        svg += &format!("<g transform=\"translate({MARGIN} {MARGIN}) scale({step})\" shape-rendering=crispEdges>");
        svg.extend(
            paths.iter().zip(SHADES).map(|(path, (_, _, colour, _))| format!("<path fill=\"{colour}\" d=\"{path}\"/>")),
        );
        svg += "</g>";
        for (axis, placing) in [(senders, "text-anchor=end"), (receivers, "transform=\"rotate(-90)\"")] {
            let x = if std::ptr::eq(axis, senders) { MARGIN - 5.0 } else { 5.0 - MARGIN };
            for index in labelled(axis, marked, (LINE / step).ceil() as usize) {
                let (y, label) = (MARGIN + step * (index as f64 + 0.5) + 4.0, escape(&self.labels[&axis[index]]));
                let ink =
                    if marked.contains(&axis[index]) { "fill=\"#b00020\" font-weight=bold" } else { "fill=\"#555\"" };
                svg += &format!("<text x={x} y={y:.1} {placing} {ink}>{label}</text>");
            }
        }
        svg + "</svg>"
    }
}

/// The places on an axis that get a label, at least `gap` apart. The `marked` ends have the first choice.
fn labelled(axis: &[End<'_>], marked: &[End<'_>], gap: usize) -> Vec<usize> {
    let of_marked = marked.iter().filter_map(|end| axis.iter().position(|other| other == end));
    let mut places = Vec::<usize>::new();
    for place in of_marked.chain((0..axis.len()).step_by(gap)) {
        if places.iter().all(|taken| taken.abs_diff(place) >= gap) {
            places.push(place);
        }
    }
    places
}
