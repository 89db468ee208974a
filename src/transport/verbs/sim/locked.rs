//! The locked memory that each kind of object takes, as mlx5's provider sizes it.

use super::super::device::QpSpec;
use super::world::{Cq, Locked, Memory, Qp, Receives};

const PAGE: u64 = 4096;

/// A ring has one entry to spare, and a power of two of them.
fn ring(entries: usize, entry_bytes: usize) -> u64 {
    (((entries + 1).next_power_of_two() * entry_bytes) as u64).max(PAGE)
}

impl Locked for Memory {
    fn locked_bytes(&self) -> u64 {
        (self.address % PAGE + self.len).next_multiple_of(PAGE)
    }
}

impl Locked for Cq {
    fn locked_bytes(&self) -> u64 {
        ring(self.size, 64)
    }
}

impl Locked for Receives {
    fn locked_bytes(&self) -> u64 {
        ring(self.size, 32)
    }
}

impl Locked for QpSpec {
    fn locked_bytes(&self) -> u64 {
        let request = (192 + (self.inline + 4).max(16)).next_multiple_of(64);
        (((self.send_depth * request).next_power_of_two() + self.receive_depth * 16) as u64).next_multiple_of(PAGE)
    }
}

impl Locked for Qp {
    fn locked_bytes(&self) -> u64 {
        self.spec.locked_bytes()
    }
}
