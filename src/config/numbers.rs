//! Numbers in settings: strictly for our own variables, and as leniently as NCCL for its variables.

/// A decimal or `0x` hexadecimal number from 0 to `most`.
pub(crate) fn number<T: TryFrom<u32>>(text: &str, most: u32) -> Result<T, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed
        .ok()
        .filter(|&value| value <= most)
        .and_then(|value| T::try_from(value).ok())
        .ok_or_else(|| format!("expected a whole number from 0 to {most}"))
}

/// The number that `text` starts with, as `strtoll` reads it. With a `radix` of 0, `0x` is hexadecimal and `0` octal.
pub(super) fn leading_number(text: &str, radix: u32) -> Option<i64> {
    let text = text.trim().to_ascii_lowercase();
    let (sign, text) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(&text)), |rest| (-1, rest));
    let (radix, text) = match (radix, text.strip_prefix("0x")) {
        (0, Some(digits)) => (16, digits),
        (0, None) => (if text.starts_with('0') { 8 } else { 10 }, text),
        _ => (radix, text),
    };
    let digits = text.split(|digit: char| !digit.is_digit(radix)).next()?;
    i64::from_str_radix(digits, radix).ok().map(|value| sign * value)
}
