//! What a member that fails leaves its neighbours: who is to blame, and why.

use crate::Receiver;

/// The most bytes in a note.
pub(super) const NOTE: usize = 1024;

pub(super) struct Note {
    pub lost: usize,
    /// How many opening exchanges its writer had finished.
    pub exchanges: u64,
    pub reason: String,
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [self.lost as u64, self.exchanges].map(u64::to_le_bytes).concat();
        bytes.extend(&self.reason.as_bytes()[..self.reason.floor_char_boundary(NOTE - bytes.len())]);
        bytes
    }

    /// The note in a channel, where it stays.
    pub fn peek(notes: &mut Receiver<u8>) -> Option<Self> {
        let message = notes.try_peek().ok()??;
        let bytes = message.to_vec();
        message.keep();
        let (lost, rest) = bytes.split_first_chunk()?;
        let (exchanges, reason) = rest.split_first_chunk()?;
        let reason = String::from_utf8_lossy(reason).into();
        Some(Self { lost: u64::from_le_bytes(*lost) as usize, exchanges: u64::from_le_bytes(*exchanges), reason })
    }
}
