//! Registered memory through which plain slices pass, so that none is ever registered for one transfer.

use std::collections::VecDeque;

use super::nic::Nic;
use crate::error::Result;
use crate::memory::{Extent, SpanMut};

const BYTES: usize = 512 << 10;
/// Small enough that copying one chunk overlaps sending the others.
pub(super) const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Chunk {
    /// The work request that uses it.
    request: u64,
    start: usize,
    len: usize,
    /// Where a read's bytes belong in the caller's slice.
    destination: Option<usize>,
}

/// A circular buffer whose parts are given back in the order of their work requests.
pub(super) struct Bounce {
    memory: Extent,
    pub key: u32,
    chunks: VecDeque<Chunk>,
}

impl Bounce {
    pub fn new(nic: &Nic, depth: usize) -> Result<Self> {
        let (memory, key) = nic.private_memory(BYTES, "a queue's bounce buffer")?;
        Ok(Self { memory, key, chunks: VecDeque::with_capacity(depth + 1) })
    }

    /// `len` bytes, at most a chunk, for work request `request`.
    pub fn reserve(&mut self, len: usize, request: u64, destination: Option<usize>) -> Option<SpanMut<'_>> {
        let start = match (self.chunks.front(), self.chunks.back()) {
            (Some(oldest), Some(newest)) => {
                let next = (newest.start + newest.len).next_multiple_of(64);
                if oldest.start > newest.start {
                    (next + len <= oldest.start).then_some(next)?
                } else if next + len <= BYTES {
                    next
                } else {
                    (len <= oldest.start).then_some(0)?
                }
            }
            _ => 0,
        };
        self.chunks.push_back(Chunk { request, start, len, destination });
        self.memory.span_mut()?.get(start, len)
    }

    pub fn oldest_request(&self) -> Option<u64> {
        self.chunks.front().map(|chunk| chunk.request)
    }

    /// Frees the chunks of completed requests, and copies what they read to `into`.
    pub fn reclaim(&mut self, completed: u64, into: Option<SpanMut<'_>>) {
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.request <= completed) {
            if let Some((into, at)) = into.zip(chunk.destination) {
                into.after(at).copy_from(self.memory.span().part(chunk.start, chunk.len));
            }
        }
    }

    /// Drops the claims of a read that was given up, so that its bytes never reach a later one's slice.
    pub fn forget_destinations(&mut self) {
        for chunk in self.chunks.iter_mut() {
            chunk.destination = None;
        }
    }
}
