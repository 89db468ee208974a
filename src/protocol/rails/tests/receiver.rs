//! What must be true at the target. It reuses its memory the moment that it is signalled.

use std::collections::VecDeque;

use crate::transport::Run;

pub const CELL: usize = 320 << 10;
pub const CELLS: usize = 6;

/// Each has its number among all signals, from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Notification(u32),
    Notice(u32),
    Atomic(u32),
}

/// A cell of the target's memory, while the sender has it.
pub struct Loan {
    pub cell: usize,
    /// The places that the sender writes, and the bytes that belong there.
    pub written: Vec<(usize, Vec<u8>)>,
}

pub struct Receiver {
    memory: Vec<u8>,
    /// The cells that are the sender's to write.
    pub is_writable: [bool; CELLS],
    /// The signals that have been posted and not applied, each with the cells that it gives back.
    pub expected: VecDeque<(Signal, Vec<Loan>)>,
    pub applied: u32,
    /// The cells that it has taken back, and the byte with which it has filled the start of each.
    pub returned: Vec<(usize, u8)>,
    /// The credit that it has yet to send, which is one for each notification.
    pub owed: u64,
}

impl Receiver {
    pub fn new() -> Self {
        let (memory, expected, returned) = (vec![0; CELL * CELLS], VecDeque::new(), Vec::new());
        Self { memory, is_writable: [false; CELLS], expected, applied: 0, returned, owed: 0 }
    }

    pub fn place(&mut self, runs: &[Run], mut bytes: &[u8]) {
        for run in runs {
            assert!(self.is_writable[run.far / CELL], "a write has landed in memory that has been reused");
            self.memory[run.far..][..run.len].copy_from_slice(bytes.split_off(..run.len).unwrap());
        }
    }

    pub fn fetch(&self, runs: &[Run]) -> Vec<u8> {
        runs.iter().map(|run| &self.memory[run.far..][..run.len]).collect::<Vec<_>>().concat()
    }

    pub fn check(&self, loan: &Loan) {
        for (offset, bytes) in &loan.written {
            assert!(self.memory[*offset..][..bytes.len()] == **bytes, "a write is missing at {offset}");
        }
    }

    /// Gives an atomic's old value, which is made from its number.
    pub fn signal(&mut self, signal: Signal) -> Option<u64> {
        let (expected, loans) = self.expected.pop_front().expect("a signal has come twice");
        assert_eq!(signal, expected, "a signal is lost, repeated or out of order");
        self.applied += 1;
        for loan in loans {
            self.check(&loan);
            let byte = self.applied as u8;
            self.memory[loan.cell * CELL..][..CELL].fill(byte);
            self.is_writable[loan.cell] = false;
            self.returned.push((loan.cell, byte));
        }
        self.owed += u64::from(matches!(signal, Signal::Notification(_)));
        if let Signal::Atomic(number) = signal { Some(old_value(number)) } else { None }
    }
}

pub fn old_value(number: u32) -> u64 {
    u64::from(number) * 7 + 1
}
