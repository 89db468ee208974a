use super::*;
use crate::bench::messages::Member;
use crate::bench::plan::{Op, Plan};
use crate::bench::row::Row;

fn judge_results(results: &Results, limits: Limits) -> Verdict {
    let member = |rank| (rank, Member { host: format!("host{rank}"), ..Member::default() });
    let ranks = results.rows.iter().map(|row| row.src.rank.max(row.dst.rank) + 1).max().unwrap_or(0);
    Verdict::of(results, &Account { members: (0..ranks).map(member).collect(), ..Account::default() }, &limits, None)
}

fn judge(rows: Vec<Row>, limits: Limits) -> Verdict {
    judge_results(&Results::sample(rows), limits)
}

fn kinds(verdict: &Verdict) -> Vec<Kind> {
    verdict.findings.iter().map(|finding| finding.kind).collect()
}

fn min_percent(least: f64) -> Limits {
    Limits { min_percent: Some(least), ..Limits::default() }
}

#[test]
fn an_even_fabric_passes_every_limit() {
    let limits = Limits { min_gb_per_s: Some(8.0), max_p99: Some(Duration::from_nanos(3)), ..min_percent(80.0) };
    let verdict = judge(Row::all_pairs(10, |src, _| 9.0 + src as f64 / 10.0), limits);
    assert_eq!((verdict.title().as_str(), verdict.status()), ("PASSED", 0));
    assert_eq!(verdict.headline(), ["90 measurements, with the data sampled."]);
}

#[test]
fn a_slow_host_is_one_outlier_in_the_headline_and_fails_only_a_limit() {
    for ranks in [3, 4, 10] {
        let rows = Row::all_pairs(ranks, |src, dst| if src == 2 || dst == 2 { 1.0 } else { 10.0 });
        let verdict = judge(rows.clone(), Limits::default());
        assert_eq!((verdict.title().as_str(), verdict.status()), ("PASSED, with 1 outlier", 0));
        let (headline, links) = (&verdict.headline()[0], 2 * (ranks - 1));
        assert!(headline.starts_with(&format!("Outlier: rank 2 (host2): {links} of its {links} links")), "{headline}");
        assert!(headline.ends_with("10% of the median link's"), "{headline}");
        assert_eq!(judge(rows.clone(), min_percent(11.0)).title(), "FAILED, with 1 outlier");
        assert_eq!(judge(rows, min_percent(9.0)).status(), 0);
    }
}

#[test]
fn slow_hosts_that_have_most_of_the_links_are_outliers_all_the_same() {
    let two_of_four = Row::all_pairs(4, |src, dst| if src.max(dst) >= 2 { 1.0 } else { 4.0 });
    assert_eq!(judge(two_of_four, min_percent(85.0)).title(), "FAILED, with 2 outliers");
    // Three hosts of three ranks each.
    let mut rows = Row::all_pairs(9, |src, dst| if src.max(dst) >= 6 { 1.0 } else { 5.0 });
    rows.iter_mut().flat_map(|row| [&mut row.src, &mut row.dst]).for_each(|end| end.host = (end.rank / 3).to_string());
    rows.retain(|row| row.src.host != row.dst.host);
    let verdict = judge(rows, min_percent(85.0));
    assert!(verdict.has_failed() && verdict.findings.iter().all(|finding| finding.hosts == ["2"]));
}

#[test]
fn one_fast_link_does_not_fail_the_others() {
    for ranks in 3..=6 {
        let rows = Row::all_pairs(ranks, |src, dst| if (src, dst) == (2, 1) { 5.0 } else { 4.0 });
        assert_eq!(judge(rows, min_percent(85.0)).title(), "PASSED", "{ranks} ranks");
    }
}

#[test]
fn a_leader_that_has_lost_all_others_is_named_before_them() {
    let members = (0..3).map(|rank| (rank, Member::default())).collect();
    let account = Account { members, lost: [1, 2].map(|rank| (rank, "was lost".into())).into(), ..Account::default() };
    let verdict = Verdict::of(&Results::sample(Vec::new()), &account, &Limits::default(), None);
    assert!(verdict.headline()[0].starts_with("rank 0"), "{:?}", verdict.findings);
}

#[test]
fn a_fault_is_laid_on_a_link_a_direction_of_a_host_or_the_whole_fabric() {
    let is_bad = |src, dst| dst == 5 || (src, dst) == (1, 2);
    let verdict = judge(Row::all_pairs(8, |src, dst| if is_bad(src, dst) { 1.0 } else { 10.0 }), Limits::default());
    let [host, link] = &verdict.findings[..] else { panic!("{:?}", verdict.findings) };
    assert!(host.text.starts_with("rank 5 (host5): 7 of the 7 links to it are slow"), "{host:?}");
    assert!(link.text.starts_with("rank 1 (host1) to rank 2 (host2): write"), "{link:?}");

    let verdict = judge(Row::all_pairs(8, |_, _| 1.0), Limits { min_gb_per_s: Some(2.0), ..Limits::default() });
    assert!(verdict.findings.len() == 1 && verdict.findings[0].text.starts_with("56 of 56 links are under"));
}

#[test]
fn an_outlier_stays_in_the_headline_beside_a_failure() {
    let mut rows = Row::all_pairs(4, |src, _| if src == 3 { 1.0 } else { 10.0 });
    (rows[0].error, rows[0].gb_per_s, rows[1].max_ns) = (Some("no route".into()), None, Some(600_000_000));
    let verdict = judge(rows, Limits::default());
    assert_eq!(verdict.title(), "FAILED, with 1 fault, 1 outlier and 1 warning");
    assert!(verdict.headline()[0].ends_with("no route") && verdict.headline()[1].starts_with("Outlier: rank 3"));
}

#[test]
fn rates_are_judged_at_the_largest_size_and_latencies_at_the_smallest() {
    let row = |op, bytes, rate, p99| Row { op, bytes, p99_ns: Some(p99), ..Row::sample(0, 1, rate) };
    let rows = vec![row(Op::Write, 8, 0.01, 10), row(Op::Write, 1000, 5.0, 9000), row(Op::Atomic, 8, 0.01, 20)];
    let plan = Plan { ops: vec![Op::Write, Op::Atomic], sizes: vec![8, 1000], ..Plan::sample() };
    let mut results = Results::new(plan);
    results.rows = rows;
    let found = |least, ns| {
        let limits = Limits { min_gb_per_s: Some(least), max_p99: Some(Duration::from_nanos(ns)), ..Limits::default() };
        kinds(&judge_results(&results, limits))
    };
    assert_eq!(found(4.9, 20), []);
    assert_eq!(found(5.1, 19), [Kind::UnderRate, Kind::OverLatency]);
}

#[test]
fn a_long_wait_is_a_warning_and_then_an_outage_unless_the_message_explains_it() {
    let found = |p50, max| {
        kinds(&judge(vec![Row { p50_ns: Some(p50), max_ns: Some(max), ..Row::sample(0, 1, 1.0) }], Limits::default()))
    };
    assert_eq!(found(1000, 400_000_000), []);
    assert_eq!(found(1000, 600_000_000), [Kind::Stall]);
    assert_eq!(found(1000, 4_000_000_000), [Kind::Outage]);
    assert_eq!(found(1_000_000_000, 4_000_000_000), []);
}

#[test]
fn a_soak_that_slows_down_for_a_while_says_when() {
    let mut results = Results::sample(vec![Row::sample(0, 1, 8.0)]);
    for (second, rate) in [10.0, 10.0, 2.0, 2.5, 2.5, 2.5].into_iter().enumerate() {
        results.add(Row { interval_s: Some([second as f64, second as f64 + 1.0]), ..Row::sample(0, 1, rate) });
    }
    let verdict = judge_results(&results, Limits::default());
    assert!(verdict.headline()[0].ends_with("fell to 20% of its usual rate from 2 to 3 s"), "{:?}", verdict.findings);
}

#[test]
fn shared_memory_does_not_make_the_network_an_outlier() {
    let mut rows = Row::all_pairs(4, |src, dst| if src < 3 && dst < 3 { 50.0 } else { 5.0 });
    rows.iter_mut().filter(|row| row.gb_per_s > Some(6.0)).for_each(|row| row.transport = "shm".into());
    assert!(judge(rows, min_percent(90.0)).is_clean());
}

#[test]
fn a_limit_with_nothing_to_judge_and_a_run_with_no_rows_do_not_pass_in_silence() {
    assert_eq!(kinds(&judge(vec![Row::sample(0, 1, 1.0)], min_percent(80.0))), [Kind::Unjudged]);
    let mut rows = Row::all_pairs(3, |_, _| 1.0);
    rows.push(Row { op: Op::Allreduce, ..Row::sample(0, 2, 1.0) });
    assert_eq!(judge(rows, min_percent(80.0)).headline()[0], "--min-percent had nothing to compare allreduce with");
    assert_eq!(judge(Vec::new(), Limits::default()).status(), 1);
}
