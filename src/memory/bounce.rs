//! Memory through which plain slices pass, so that none is registered, or kept, for one transfer.

use std::collections::VecDeque;

use super::{Extent, SpanMut};

#[derive(Clone, Copy)]
struct Chunk {
    /// The request that uses it.
    request: u64,
    start: usize,
    len: usize,
    /// Where a read's bytes belong in the caller's slice.
    destination: Option<usize>,
}

/// A circular buffer whose parts are given back in the order of their requests.
pub(crate) struct Bounce {
    memory: Extent,
    chunks: VecDeque<Chunk>,
    /// Some chunk may have one.
    has_destinations: bool,
}

impl Bounce {
    /// It allocates nothing more while it has up to `depth` parts.
    pub fn new(memory: Extent, depth: usize) -> Self {
        Self { memory, chunks: VecDeque::with_capacity(depth + 1), has_destinations: false }
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Where `len` more bytes would start.
    fn place(&self, len: usize) -> Option<usize> {
        let (Some(oldest), Some(newest)) = (self.chunks.front(), self.chunks.back()) else {
            return (len <= self.len()).then_some(0);
        };
        let next = (newest.start + newest.len).next_multiple_of(64);
        if oldest.start > newest.start {
            (next + len <= oldest.start).then_some(next)
        } else if next + len <= self.len() {
            Some(next)
        } else {
            (len <= oldest.start).then_some(0)
        }
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.place(len).is_some()
    }

    fn claim(&mut self, len: usize, request: u64, destination: Option<usize>) -> Option<usize> {
        let start = self.place(len)?;
        self.chunks.push_back(Chunk { request, start, len, destination });
        self.has_destinations |= destination.is_some();
        Some(start)
    }

    /// `len` bytes, which is not 0, for request `request`.
    pub fn reserve(&mut self, len: usize, request: u64, destination: Option<usize>) -> Option<SpanMut<'_>> {
        let start = self.claim(len, request, destination)?;
        self.memory.span_mut()?.get(start, len)
    }

    /// As [`reserve`](Self::reserve), in a form that keeps the memory alive.
    pub fn reserve_extent(&mut self, len: usize, request: u64, destination: Option<usize>) -> Option<Extent> {
        let start = self.claim(len, request, destination)?;
        self.memory.narrow(self.memory.span().part(start, len))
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
        if std::mem::take(&mut self.has_destinations) {
            for chunk in self.chunks.iter_mut() {
                chunk.destination = None;
            }
        }
    }
}
