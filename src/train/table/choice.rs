//! Choosing a mode, a solver, an initialiser or an option by its name.

use crate::{Error, Result};

/// The one of `all` whose name is `text`, in either case. `what` is what an error calls such a thing.
pub(super) fn choose<T: Copy>(what: &str, text: &str, all: &[T], name: fn(T) -> &'static str) -> Result<T> {
    let found = all.iter().copied().find(|&one| text.trim().eq_ignore_ascii_case(name(one)));
    found.ok_or_else(|| unknown(what, text, all.iter().copied().map(name)))
}

/// The error for a name that is not among those that are `known`.
pub(super) fn unknown(what: &str, text: &str, known: impl Iterator<Item = &'static str>) -> Error {
    let known = known.collect::<Vec<_>>().join(", ");
    let known = if known.is_empty() { "there are none".into() } else { format!("the choices are {known}") };
    Error::InvalidArgument(format!("{text:?} is not a known {what}; {known}"))
}
