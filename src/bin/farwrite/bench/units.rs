//! Reading the values of options.

use std::time::Duration;

const LARGEST: f64 = (1u64 << 36) as f64;

fn size(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let power = ["", "k", "m", "g"]
        .iter()
        .position(|&prefix| ["", "b", "ib"].iter().any(|end| unit == format!("{prefix}{end}")));
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..=LARGEST).contains(bytes) && bytes.fract() == 0.0);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or_else(|| format!("{text:?} is not a size from 1 to 64G, such as 8, 64K or 1M"))
}

pub fn sizes(text: &str) -> Result<Vec<usize>, String> {
    let mut sizes = Vec::new();
    for part in text.split(',') {
        let (range, factor) = part.split_once(':').unwrap_or((part, "2"));
        let (first, last) = range.split_once("..").unwrap_or((range, range));
        let (first, last) = (size(first)?, size(last)?);
        let factor = factor.trim().parse::<usize>().ok().filter(|&factor| factor > 1 && first <= last);
        let factor = factor.ok_or_else(|| format!("{part:?} is not a rising sweep, such as 8..1M or 8..1M:4"))?;
        sizes.extend(
            std::iter::successors(Some(first), |size| size.checked_mul(factor)).take_while(|&size| size < last),
        );
        sizes.push(last);
    }
    Ok(sizes)
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0).ok_or("expected GB/s, such as 12.5")
}

pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a percentage from 0 to 100, such as 80")
}

/// A bare number is refused. Read as seconds, a limit that was meant in microseconds would pass everything.
pub fn latency(text: &str) -> Result<Duration, &'static str> {
    // The Greek letter and the micro sign look alike.
    let text = text.trim().replace(['\u{3bc}', '\u{b5}'], "u").to_ascii_lowercase();
    let is_meant = |time: &Duration| !time.is_zero() && *time <= Duration::from_secs(3600);
    let time = humantime::parse_duration(&text).ok().filter(is_meant);
    time.ok_or("expected a time of up to an hour with its unit, such as 800ns, 50us, 2.5ms or 1s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_lists_and_sweeps() {
        assert_eq!(sizes("8, 64k,1.5 MiB,2GB").unwrap(), [8, 65_536, 1_572_864, 1 << 31]);
        assert_eq!(sizes("8..40,1K..64K:8").unwrap(), [8, 16, 32, 40, 1024, 8192, 65_536]);
        for bad in ["", "0", "-8", "1.5", "8Q", "1T", "65G", "nan", "1e3", "64..8", "8..64:1"] {
            assert!(sizes(bad).unwrap_err().contains(&format!("{bad:?}")), "{bad}");
        }
    }

    #[test]
    fn a_latency_needs_its_unit_and_may_be_copied_from_the_table() {
        for (text, ns) in [("800ns", 800), ("1.50 µs", 1500), ("50μs", 50_000), ("2.5MS", 2_500_000)] {
            assert_eq!(latency(text), Ok(Duration::from_nanos(ns)), "{text}");
        }
        for bad in ["", "50", "0", "0s", "-1ms", "5 bananas", "2h"] {
            assert!(latency(bad).is_err(), "{bad}");
        }
    }
}
