//! What a publisher has in its pool. Like the wire protocol, this is no compatibility promise.
//!
//! | Name, under `farwrite/weights/NAME` | Holds |
//! |---|---|
//! | That itself | The [`Header`], with a [`Label`] for each slot |
//! | `/publisher` | A byte that keeps a second publisher off the node |
//! | `/SLOT` | The slot's catalogue: a list of [`Part`]s |
//! | `/SLOT/N` | The elements of copy `N`, with their type and shape |
//! | `/SLOT/DEVICE` | The memory in which those lie |
//!
//! A slot's id is random. It is replaced when the names, types or shapes change, so what is known of it stays true.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::block::Block;
use crate::registry::check_name;
use crate::{DType, Result};

pub(super) const FORMAT: u64 = 1;
pub(super) const MOST_SLOTS: usize = 16;
/// In bytes.
pub(super) const LARGEST_CATALOGUE: usize = 256 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub format: u64,
    pub labels: [Label; MOST_SLOTS],
}

/// Says which version a slot holds. It is zeroed before the slot changes.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    pub version: u64,
    pub slot: u64,
    /// The catalogue's length.
    pub len: u64,
    /// A label may be read while it is written.
    check: u64,
}

impl Label {
    pub fn new(version: u64, slot: u64, len: u64) -> Self {
        let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { version, slot, len, check: [version, slot, len].into_iter().fold(FORMAT, mix) }
    }

    pub fn is_whole(self) -> bool {
        self == Self::new(self.version, self.slot, self.len)
    }
}

/// One shard of a version.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Part {
    pub name: String,
    pub dtype: DType,
    pub whole: Vec<usize>,
    pub block: Block,
    /// Tied weights share one. An empty part has none.
    pub copy: Option<usize>,
}

/// The names of one set of weights.
#[derive(Clone)]
pub(super) struct Names(String);

impl Names {
    pub fn new(weights: &str) -> Result<Self> {
        let names = Self(format!("farwrite/weights/{weights}"));
        check_name(&names.inside(0, usize::MAX)).map(|()| names)
    }

    pub fn header(&self) -> &str {
        &self.0
    }

    pub fn claim(&self) -> String {
        format!("{}/publisher", self.0)
    }

    pub fn catalogue(&self, slot: u64) -> String {
        format!("{}/{slot:016x}", self.0)
    }

    pub fn inside(&self, slot: u64, what: impl std::fmt::Display) -> String {
        format!("{}/{slot:016x}/{what}", self.0)
    }
}
