//! How many rails a node uses to each peer.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The most rails to one peer.
pub(crate) const MAX_RAILS: usize = 32;
pub(crate) const RAIL_CHOICES: &str = "expected auto, all or a whole number from 1 to 32";

/// How many rails lead to each peer on another host. A rail is a pair of RDMA ports, or of interfaces over TCP.
///
/// Where two nodes differ, `Auto` gives way, and otherwise the smaller number holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Rails {
    /// Over verbs, this rank's share of the host's fastest ports. A rank whose share is one port keeps another for
    /// failover. Over TCP, one interface.
    Auto,
    /// Every port or interface that the settings admit, slow ones too.
    All,
    /// This many, from 1 to 32. Where there are fewer ports or interfaces, each gets several connections.
    Count(usize),
}

impl Rails {
    pub(crate) fn is_valid(self) -> bool {
        !matches!(self, Self::Count(count) if !(1..=MAX_RAILS).contains(&count))
    }

    /// What holds between a node with this setting and one with `other`.
    pub(crate) fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Count(ours), Self::Count(theirs)) => Self::Count(ours.min(theirs).max(1)),
            (Self::Count(count), _) | (_, Self::Count(count)) => Self::Count(count.clamp(1, MAX_RAILS)),
            (Self::Auto, Self::Auto) => Self::Auto,
            _ => Self::All,
        }
    }
}

impl fmt::Display for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::All => f.pad("all"),
            Self::Count(count) => count.fmt(f),
        }
    }
}

impl FromStr for Rails {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rails = match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "all" => Some(Self::All),
            count => count.parse().ok().map(Self::Count),
        };
        let rails = rails.filter(|rails| rails.is_valid());
        rails.ok_or_else(|| Error::InvalidArgument(format!("{text:?} is no choice of rails: {RAIL_CHOICES}")))
    }
}

#[cfg(test)]
mod tests {
    use super::Rails::{self, All, Auto, Count};

    #[test]
    fn auto_gives_way_and_else_the_smaller_number_holds() {
        for (ours, theirs, agreed) in
            [(Auto, Auto, Auto), (Auto, All, All), (Auto, Count(3), Count(3)), (All, Count(1), Count(1))]
        {
            assert_eq!([ours.with(theirs), theirs.with(ours)], [agreed; 2]);
        }
        assert_eq!(Count(4).with(Count(2)), Count(2));
    }

    #[test]
    fn only_auto_all_and_numbers_within_the_limit_are_read() {
        assert_eq!([" ALL", "auto", "32"].map(|text| text.parse().ok()), [Some(All), Some(Auto), Some(Count(32))]);
        for text in ["0", "33", "-1", "2.5", "both", ""] {
            assert!(text.parse::<Rails>().unwrap_err().to_string().contains("from 1 to 32"), "{text}");
        }
    }
}
