//! The frames of a stream, as little-endian words. Parsing does no I/O and allocates nothing.

use crate::registry::Atomic;

/// A kind and a counter, then a segment's id, an offset, and two operands.
pub(crate) const COMMAND: usize = 40;
/// A kind and a value.
pub(crate) const REPLY: usize = 16;
/// An entry of a list's table: an offset and a length.
pub(crate) const RUN: usize = 16;
/// The most entries in one table. A longer list is several commands.
pub(crate) const MAX_RUNS: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Command {
    /// Followed by `len` bytes.
    Write {
        segment: u64,
        offset: u64,
        len: u64,
        notify: Option<u32>,
    },
    Read {
        segment: u64,
        offset: u64,
        len: u64,
    },
    /// Followed by a table of `runs` entries, whose offsets count from `offset`, and then by all their bytes.
    WriteList {
        segment: u64,
        offset: u64,
        runs: u64,
        notify: Option<u32>,
    },
    /// Followed by a table, and answered with all its bytes.
    ReadList {
        segment: u64,
        offset: u64,
        runs: u64,
    },
    /// Followed by `len` bytes.
    Notice {
        len: u64,
    },
    Atomic {
        segment: u64,
        offset: u64,
        atomic: Atomic,
    },
    Flush,
    /// Keeps an idle connection in use, and is answered by [`Reply::Alive`].
    Ping,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reply {
    /// Followed by that many bytes.
    Data(u64),
    /// The answer to an atomic or a flush.
    Value(u64),
    /// A channel's reader has consumed that many more messages.
    Credit(u64),
    /// Commands are still arriving.
    Alive,
}

impl Command {
    #[inline]
    pub fn encode(self) -> [u8; COMMAND] {
        let words: [u64; 5] = match self {
            Self::Write { segment, offset, len, notify: None } => [1, segment, offset, len, 0],
            Self::Write { segment, offset, len, notify: Some(counter) } => [2, segment, offset, len, counter.into()],
            Self::Read { segment, offset, len } => [3, segment, offset, len, 0],
            Self::Atomic { segment, offset, atomic: Atomic::FetchAdd(amount) } => [4, segment, offset, amount, 0],
            Self::Atomic { segment, offset, atomic: Atomic::CompareSwap { expected, new } } => {
                [5, segment, offset, expected, new]
            }
            Self::Flush => [6, 0, 0, 0, 0],
            Self::Ping => [7, 0, 0, 0, 0],
            Self::WriteList { segment, offset, runs, notify: None } => [8, segment, offset, runs, 0],
            Self::WriteList { segment, offset, runs, notify: Some(counter) } => {
                [9, segment, offset, runs, counter.into()]
            }
            Self::ReadList { segment, offset, runs } => [10, segment, offset, runs, 0],
            Self::Notice { len } => [11, 0, 0, len, 0],
        };
        bytemuck::cast(words.map(u64::to_le))
    }

    #[inline]
    pub fn decode(bytes: [u8; COMMAND]) -> Option<Self> {
        let [kind, segment, offset, first, second] = bytemuck::cast::<_, [u64; 5]>(bytes).map(u64::from_le);
        Some(match kind {
            1 => Self::Write { segment, offset, len: first, notify: None },
            2 => Self::Write { segment, offset, len: first, notify: Some(second.try_into().ok()?) },
            3 => Self::Read { segment, offset, len: first },
            4 => Self::Atomic { segment, offset, atomic: Atomic::FetchAdd(first) },
            5 => Self::Atomic { segment, offset, atomic: Atomic::CompareSwap { expected: first, new: second } },
            6 => Self::Flush,
            7 => Self::Ping,
            8 => Self::WriteList { segment, offset, runs: first, notify: None },
            9 => Self::WriteList { segment, offset, runs: first, notify: Some(second.try_into().ok()?) },
            10 => Self::ReadList { segment, offset, runs: first },
            11 => Self::Notice { len: first },
            _ => return None,
        })
    }
}

pub(crate) fn encode_run(offset: usize, len: usize) -> [u8; RUN] {
    bytemuck::cast([offset as u64, len as u64].map(u64::to_le))
}

pub(crate) fn decode_run(bytes: [u8; RUN]) -> [u64; 2] {
    bytemuck::cast::<_, [u64; 2]>(bytes).map(u64::from_le)
}

impl Reply {
    pub fn encode(self) -> [u8; REPLY] {
        let words: [u64; 2] = match self {
            Self::Data(len) => [1, len],
            Self::Value(value) => [2, value],
            Self::Credit(amount) => [3, amount],
            Self::Alive => [4, 0],
        };
        bytemuck::cast(words.map(u64::to_le))
    }

    pub fn decode(bytes: [u8; REPLY]) -> Option<Self> {
        match bytemuck::cast::<_, [u64; 2]>(bytes).map(u64::from_le) {
            [1, len] => Some(Self::Data(len)),
            [2, value] => Some(Self::Value(value)),
            [3, amount] => Some(Self::Credit(amount)),
            [4, _] => Some(Self::Alive),
            _ => None,
        }
    }
}
