//! Rectangular blocks of a tensor.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A range of indices along each dimension. With no dimensions it is a scalar's one element.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Block(Vec<Range<usize>>);

impl Block {
    /// Gives `None` unless it lies inside a tensor of shape `whole`.
    pub fn new(start: &[usize], shape: &[usize], whole: &[usize]) -> Option<Self> {
        let ranges = start.iter().zip(shape).map(|(&start, &extent)| Some(start..start.checked_add(extent)?));
        let block = Self(ranges.collect::<Option<_>>()?);
        (start.len() == shape.len() && (block.fits(whole) || block.is_empty() && shape.len() == whole.len()))
            .then_some(block)
    }

    pub fn fits(&self, whole: &[usize]) -> bool {
        self.0.len() == whole.len() && self.0.iter().zip(whole).all(|(range, &extent)| range.end <= extent)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Range::is_empty)
    }

    pub fn shape(&self) -> Vec<usize> {
        self.0.iter().map(Range::len).collect()
    }

    /// Where it starts, counted from the start of a block that holds it.
    pub fn start_in(&self, outer: &Self) -> Vec<usize> {
        self.0.iter().zip(&outer.0).map(|(own, outer)| own.start - outer.start).collect()
    }

    /// What it has in common with `other`, if anything. The rest of it then goes to `rest`, as blocks.
    pub fn split(&self, other: &Self, rest: &mut Vec<Self>) -> Option<Self> {
        let common = self.0.iter().zip(&other.0).map(|(own, other)| own.start.max(other.start)..own.end.min(other.end));
        if common.clone().any(|range| range.is_empty()) {
            return None;
        }
        let mut left = self.clone();
        for (axis, common) in common.enumerate() {
            let own = left.0[axis].clone();
            for side in [own.start..common.start, common.end..own.end].into_iter().filter(|side| !side.is_empty()) {
                left.0[axis] = side;
                rest.push(left.clone());
            }
            left.0[axis] = common;
        }
        Some(left)
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
