//! Lists of the interfaces or devices to use.

use super::numbers::{leading_number, number};

/// A list of interfaces or devices, each with an optional `:port`, that is either wanted or excluded.
#[derive(Debug, Clone, Default)]
pub(crate) struct Filter {
    exclude: bool,
    patterns: Vec<Pattern>,
}

#[derive(Debug, Clone)]
struct Pattern {
    name: String,
    prefix: bool,
    port: Option<u8>,
}

impl Pattern {
    fn new(name: &str, is_prefix: bool, port: Option<u8>) -> Self {
        Self { name: name.trim_end_matches('*').into(), prefix: is_prefix || name.ends_with('*'), port }
    }
}

/// A name, and the text of its port.
type Item<'a> = (&'a str, Option<&'a str>);

/// Whether a list excludes, whether its names are prefixes, and its items.
fn split(text: &str, prefixes: bool) -> (bool, bool, impl Iterator<Item = Item<'_>>) {
    let text = text.trim();
    let (exclude, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest.trim_start()));
    let (prefixes, text) = text.strip_prefix('=').map_or((prefixes, text), |rest| (false, rest));
    let items = text.split(',').filter(|item| !item.trim().is_empty()).map(|item| {
        let mut fields = item.split(':').map(str::trim);
        (fields.next().unwrap_or_default(), fields.next())
    });
    (exclude, prefixes, items)
}

impl Filter {
    /// NCCL's syntax, in which names are prefixes unless the list starts with `=`. No list is an error to NCCL, and
    /// it reads a port as `atoi` does.
    pub fn nccl(text: &str) -> Self {
        let (exclude, prefixes, items) = split(text, true);
        let pattern = |(name, port): Item<'_>| {
            let port = port.map(|port| leading_number(port, 10).unwrap_or(0)).filter(|&port| port != -1);
            // No port has the number 0.
            Pattern::new(name, prefixes, port.map(|port| u8::try_from(port).unwrap_or(0)))
        };
        Self { exclude, patterns: items.filter(|(name, _)| !name.is_empty()).map(pattern).collect() }
    }

    /// Our syntax for devices, in which names are whole unless they end with `*`: `mlx5_1` is not `mlx5_10`.
    pub fn devices(text: &str) -> Result<Self, String> {
        let (exclude, prefixes, items) = split(text, false);
        let pattern = |(name, port): Item<'_>| {
            let port = port.filter(|port| !port.is_empty()).map(|port| number(port, 255)).transpose();
            let port = port.map_err(|_| format!("the port of {name:?} is not a number from 0 to 255"))?;
            Ok(Pattern::new(name, prefixes, port))
        };
        Ok(Self { exclude, patterns: items.map(pattern).collect::<Result<_, String>>()? })
    }

    /// The same list in the syntax of [`devices`](Self::devices).
    pub(super) fn as_devices(&self) -> String {
        let item = |pattern: &Pattern| {
            let port = pattern.port.map(|port| format!(":{port}")).unwrap_or_default();
            format!("{}{}{port}", pattern.name, if pattern.prefix { "*" } else { "" })
        };
        let list = self.patterns.iter().map(item).collect::<Vec<_>>().join(",");
        if self.exclude { format!("^{list}") } else { list }
    }

    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        let matches = |pattern: &Pattern| {
            (name == pattern.name || pattern.prefix && name.starts_with(&pattern.name))
                && pattern.port.zip(port).is_none_or(|(wanted, port)| wanted == port)
        };
        self.patterns.is_empty() || self.patterns.iter().any(matches) != self.exclude
    }
}
