//! The two ends of a compressed channel.

use std::fmt;

use super::Threshold;
use super::encoding::{self, Rests};
use crate::{Job, Peer, Receiver, Result, Sender};

/// The sending end of a channel of `f32` vectors that sends only their large entries and keeps the rest for later.
///
/// Each write adds its vector to the *rests*, then sends and zeroes the entries that pass the [`Threshold`]. So what
/// was sent plus the rests equals what was written, up to rounding. A write that fails changes nothing.
///
/// ```
/// # let job = farwrite::Job::from_env()?;
/// let mut tx = job.connect_compressed_tx(0, 7, 4, farwrite::Threshold::TopK(0.25))?;
/// let mut rx = job.connect_compressed_rx(0, 7, 4)?;
/// let mut received = [0.0; 4];
/// tx.write_remote(&[1.0, -5.0, 0.5, 2.0])?;
/// rx.read_remote(&mut received)?;
/// assert_eq!((received, tx.rests()), ([0.0, -5.0, 0.0, 0.0], &[1.0, 0.0, 0.5, 2.0][..]));
/// # Ok::<(), farwrite::Error>(())
/// ```
pub struct CompressedSender {
    tx: Sender<u32>,
    rests: Rests,
    threshold: Threshold,
    bytes_sent: u64,
}

impl CompressedSender {
    /// Adds `vector` to the first rests, and sends those of them that pass the threshold as one message.
    pub fn write_remote(&mut self, vector: &[f32]) -> Result<()> {
        self.rests.write(&mut self.tx, vector, self.threshold).map(|bytes| self.bytes_sent += bytes as u64)
    }

    /// Sends all the rests as one message, as long as the longest vector written.
    pub fn flush_rests(&mut self) -> Result<()> {
        self.rests.flush(&mut self.tx).map(|bytes| self.bytes_sent += bytes as u64)
    }

    /// Discards the rests.
    pub fn reset_rests(&mut self) {
        self.rests.reset();
    }

    /// What has been written and not yet sent. It is as long as the capacity.
    pub fn rests(&self) -> &[f32] {
        self.rests.values()
    }

    /// Sets the threshold of later writes.
    pub fn set_threshold(&mut self, threshold: Threshold) -> Result<()> {
        threshold.checked().map(|threshold| self.threshold = threshold)
    }

    /// The size of all messages so far.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// See [`Sender::close`]. It does not send the rests.
    pub fn close(&mut self) -> Result<()> {
        self.tx.close()
    }
}

impl fmt::Debug for CompressedSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompressedSender").field(&self.tx).field(&self.threshold).finish()
    }
}

/// The receiving end of a compressed channel; see [`CompressedSender`].
#[derive(Debug)]
pub struct CompressedReceiver(Receiver<u32>);

impl CompressedReceiver {
    /// Waits for the next message, fills `buffer` with its entries and zeros, and returns the vector's length.
    ///
    /// If `buffer` is too short, that is an error and the message stays.
    pub fn read_remote(&mut self, buffer: &mut [f32]) -> Result<usize> {
        encoding::read(&mut self.0, buffer, true)
    }

    /// As [`read_remote`](Self::read_remote), but adds the entries to `buffer`.
    pub fn read_remote_add(&mut self, buffer: &mut [f32]) -> Result<usize> {
        encoding::read(&mut self.0, buffer, false)
    }
}

impl Peer {
    /// As [`connect_tx`](Self::connect_tx), for compressed vectors of up to `capacity` elements.
    pub fn connect_compressed_tx(&self, tag: u64, capacity: usize, threshold: Threshold) -> Result<CompressedSender> {
        let (threshold, rests) = (threshold.checked()?, Rests::new(capacity)?);
        Ok(CompressedSender { tx: self.connect_tx(tag, encoding::words(capacity)?)?, rests, threshold, bytes_sent: 0 })
    }

    /// As [`connect_rx`](Self::connect_rx), for compressed vectors of up to `capacity` elements.
    pub fn connect_compressed_rx(&self, tag: u64, capacity: usize) -> Result<CompressedReceiver> {
        self.connect_rx(tag, encoding::words(capacity)?).map(CompressedReceiver).map_err(encoding::in_elements)
    }
}

impl Job {
    /// The sending end of a compressed channel to `rank`. See [`Peer::connect_compressed_tx`].
    pub fn connect_compressed_tx(
        &self,
        rank: usize,
        tag: u64,
        capacity: usize,
        threshold: Threshold,
    ) -> Result<CompressedSender> {
        self.peer(rank)?.connect_compressed_tx(tag, capacity, threshold)
    }

    /// The receiving end of a compressed channel from `rank`. See [`Peer::connect_compressed_rx`].
    pub fn connect_compressed_rx(&self, rank: usize, tag: u64, capacity: usize) -> Result<CompressedReceiver> {
        self.peer(rank)?.connect_compressed_rx(tag, capacity)
    }
}
