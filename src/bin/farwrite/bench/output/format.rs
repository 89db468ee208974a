//! Figures as people read them.

use crate::bench::plan::Case;

pub fn size(bytes: usize) -> String {
    let step = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB", "GiB"][step])
}

pub fn case(Case { op, bytes }: Case) -> String {
    if op.has_size() { format!("{op} of {}", size(bytes)) } else { op.to_string() }
}

pub fn time(ns: f64) -> String {
    scaled(ns, &[" ns", " µs", " ms", " s"])
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.095), share * 100.0)
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Three significant digits, or all the whole ones, but no more than five decimals.
pub fn digits(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.log10().floor()).clamp(0.0, 5.0) };
    format!("{value:.*}", decimals as usize)
}

pub fn scaled(value: f64, units: &[&str]) -> String {
    let step = ((value.max(1.0).log10() / 3.0) as usize).min(units.len() - 1);
    format!("{}{}", digits(value / 1000f64.powi(step as i32)), units[step])
}
