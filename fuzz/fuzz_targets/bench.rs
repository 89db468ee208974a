#![no_main]
#![allow(dead_code)]

#[path = "../../src/bin/farwrite/bench/baseline.rs"]
mod baseline;
#[path = "../../src/bin/farwrite/bench/units.rs"]
mod units;

use baseline::Baseline;

const ROW: &str = r#""op":"write","transport":"tcp","bytes":8,"ranks":2,"verified":true,
"src":{"rank":0,"host":"a"},"dst":{"rank":1,"host":"b"}"#;

// What `farwrite bench` reads: a baseline, and the values of its options.
libfuzzer_sys::fuzz_target!(|text: &str| {
    // A fuzzer seldom finds all the keys of a row, so the input also goes after those.
    for line in [text.to_owned(), format!("{{{},\"gb_per_s\":{text}}}", ROW.replace('\n', ""))] {
        if let (Ok(baseline), Ok(row)) = (Baseline::read(line.as_bytes(), |_| true), serde_json::from_str(&line)) {
            assert!(baseline.counterpart(&row).is_some(), "a row is not its own counterpart");
        }
    }
    assert!(units::sizes(text).unwrap_or_default().iter().all(|size| (1..=1 << 36).contains(size)));
    assert!(units::latency(text).ok().is_none_or(|time| !time.is_zero()));
    assert!([units::rate(text), units::percent(text)].into_iter().flatten().all(|value| value >= 0.0));
});
