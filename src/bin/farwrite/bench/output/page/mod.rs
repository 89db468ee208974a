//! One HTML page with nothing to fetch. It leads with the verdict and what to do.

mod heat_map;
mod plots;

use std::collections::{BTreeMap, BTreeSet};

use super::record;
use super::table::Table;
use crate::bench::results::Results;
use crate::bench::row::Row;
use crate::bench::verdict::{Finding, Ranking, Verdict};

/// A browser slows down on more. The JSON output has every row.
const MOST_ROWS: usize = 2000;
const MOST_FINDINGS_OF_A_HOST: usize = 20;

/// Hosts' names and error messages are text, whatever they hold.
fn escape(text: impl ToString) -> String {
    let replacements = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    replacements.into_iter().fold(text.to_string(), |text, (special, entity)| text.replace(special, entity))
}

fn each(tag: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text))).collect()
}

fn section(heading: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<h2>{heading}</h2>\n{body}\n") }
}

pub fn page(results: &Results, table: &Table, verdict: &Verdict, ranking: &Ranking<'_>, began: &str) -> String {
    let mut run = Vec::from_iter(results.rows.first().map(|row| record::heading(row, began)));
    run.extend(record::devices(&results.rows));
    let worst = ranking.describe().join("\n");
    [
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">".into(),
        format!("<title>{}: farwrite bench</title><link rel=icon href=\"data:,\">\n", escape(verdict.title())),
        format!("<style>{}</style>\n", include_str!("style.css")),
        banner(verdict),
        section("Links", &heat_map::maps(results, ranking)),
        section("Findings by host", &by_host(&verdict.findings)),
        section("Over time", &plots::over_time(results)),
        section("Against size", &plots::against_size(&results.rows)),
        section("Not covered", &format!("<ul>{}</ul>", each("li", &verdict.gaps))),
        section("Ranking", &each("pre", Vec::from_iter((!worst.is_empty()).then_some(worst)).as_slice())),
        section("The run", &each("p", &run)),
        section("Rows", &rows(&results.rows, table)),
        "</html>\n".into(),
    ]
    .concat()
}

fn banner(verdict: &Verdict) -> String {
    let class = match verdict.is_clean() {
        true => "passed",
        false if verdict.has_failed() => "failed",
        false => "warned",
    };
    let remedy = verdict
        .findings
        .first()
        .map_or("Nothing, if what was not covered does not matter to you.", |first| first.kind.remedy());
    let (title, headline) = (escape(verdict.title()), each("p", &verdict.headline()));
    format!("<header class={class}><h1>{title}</h1>{headline}<p><b>What to do:</b> {}</p></header>\n", escape(remedy))
}

/// The host with the gravest finding comes first. Each remedy is given once.
fn by_host(findings: &[Finding]) -> String {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (place, finding) in findings.iter().enumerate() {
        let named = finding.hosts.iter().map(|host| Some(host.as_str())).collect::<BTreeSet<_>>();
        for host in if named.is_empty() { [None].into() } else { named } {
            hosts.entry(host).or_default().push((place, finding));
        }
    }
    let mut hosts = Vec::from_iter(hosts);
    hosts.sort_by_key(|(_, own)| own[0].0);
    let (mut html, mut remedies) = (String::new(), BTreeSet::new());
    for (host, findings) in hosts {
        html += &format!("<h3>{}</h3><ul>", escape(host.unwrap_or("The whole run")));
        for (_, finding) in findings.iter().take(MOST_FINDINGS_OF_A_HOST) {
            let word = if finding.kind.fails() { "<b class=bad>Failed</b>" } else { "<b>Warning</b>" };
            html += &format!("<li>{word} {}", escape(&finding.text));
            if remedies.insert(finding.kind.remedy()) {
                html += &format!("<br><span class=quiet>{}</span>", escape(finding.kind.remedy()));
            }
        }
        if findings.len() > MOST_FINDINGS_OF_A_HOST {
            html += &format!("<li>And {} more.", findings.len() - MOST_FINDINGS_OF_A_HOST);
        }
        html += "</ul>\n";
    }
    html
}

fn rows(rows: &[Row], table: &Table) -> String {
    let mut shown = Vec::from_iter(rows);
    let mut html = String::new();
    if rows.len() > MOST_ROWS {
        shown.sort_by(|a, b| a.rate().unwrap_or(-1.0).total_cmp(&b.rate().unwrap_or(-1.0)));
        shown.truncate(MOST_ROWS);
        html += &format!("<p>The slowest {MOST_ROWS} of {}. --json prints them all.</p>", rows.len());
    }
    let columns = || table.0.iter().filter(|column| !["pair", "NICs", "until"].contains(&column.heading));
    let class = |is_figure| if is_figure { " class=n" } else { "" };
    html += "<div class=scroll><table class=rows><tr><th>from<th>to";
    html.extend(columns().map(|column| format!("<th{}>{}", class(column.is_figure), column.heading)));
    for row in shown {
        html += if row.verified { "\n<tr>" } else { "\n<tr class=bad>" };
        html += &match row.op.is_collective() {
            true => format!("<td colspan=2>{}", row.ends()),
            false => format!("<td>{}<td>{}", escape(&row.src), escape(&row.dst)),
        };
        html.extend(columns().map(|column| format!("<td{}>{}", class(column.is_figure), escape((column.cell)(row)))));
    }
    html + "</table></div>"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::messages::Account;
    use crate::bench::verdict::Limits;

    fn page_of(results: &Results) -> String {
        let verdict = Verdict::of(results, &Account::default(), &Limits::default(), None);
        page(results, &Table::for_plan(&results.plan), &verdict, &Ranking::of(results), "today")
    }

    #[test]
    fn users_text_stays_text() {
        let hostile = "\"><script>alert(1)</script>";
        for ranks in [3, 40] {
            let mut rows = Row::all_pairs(ranks, |src, _| if src == 0 { 1.0 } else { 9.0 });
            rows.extend(Row::all_pairs(2, |_, _| 1.0).into_iter().map(|row| Row { bytes: 8, ..row }));
            for row in &mut rows {
                (row.src.host, row.dst.device, row.transport) = (hostile.into(), Some(hostile.into()), hostile.into());
                (row.command, row.counters) = (hostile.into(), [(format!("err{hostile}"), 1)].into());
            }
            rows[1].error = Some(hostile.into());
            let page = page_of(&Results::sample(rows));
            assert!(!page.contains("<script") && page.contains("&quot;&gt;&lt;script&gt;") && page.contains("<svg"));
        }
    }

    #[test]
    fn one_size_gets_no_plot_and_the_verdict_comes_first() {
        let page = page_of(&Results::sample(Row::all_pairs(4, |_, dst| if dst == 2 { 1.0 } else { 10.0 })));
        assert!(!page.contains("<svg") && !page.contains("Against size"));
        let place = |text| page.find(text).unwrap();
        assert!(place("Outlier: rank 2") < place("What to do") && place("What to do") < place("<h3>host2"));
    }

    #[test]
    fn a_links_fault_is_listed_under_both_its_hosts() {
        let page = page_of(&Results::sample(vec![Row { error: Some("no route".into()), ..Row::sample(0, 1, 1.0) }]));
        assert!(page.contains("<h3>host0") && page.contains("<h3>host1"));
    }

    #[test]
    fn a_bad_host_is_listed_first_and_then_the_hosts_of_the_worst_link() {
        let rate = |src, dst| match (src, dst) {
            (_, 7) | (4, 5) => 1.0,
            (0, 1) => 6.0,
            _ => 10.0,
        };
        let page = page_of(&Results::sample(Row::all_pairs(8, rate)));
        assert!([7, 4, 0].map(|host| page.find(&format!("<h3>host{host}")).unwrap()).is_sorted());
    }

    #[test]
    fn among_256_hosts_the_slow_one_is_labelled_and_the_page_stays_small() {
        let rate = |src: usize, dst: usize| if dst == 171 { 1.0 } else { 10.0 + ((src * 31 + dst) % 7) as f64 / 10.0 };
        let page = page_of(&Results::sample(Row::all_pairs(256, rate)));
        let overview = &page[page.find("<svg").unwrap()..page.find("</svg>").unwrap()];
        assert!(overview.contains(">host171<") && (20..200).contains(&overview.matches("<text").count()));
        assert!(page.contains("<tr><th>host171<td") && page.len() < 1 << 20, "{} bytes", page.len());
    }
}
