//! The two ends of a channel, and how they wait. [`crate::protocol::channel`] has the protocol.

mod receiver;
mod sender;

pub use receiver::{ReadGuard, Receiver};
pub use sender::{Sender, WriteGuard};

use super::{Destination, Source};
use crate::error::{Error, Result};
use crate::protocol::channel::ring::Layout;
use crate::registry::{DType, Element};

/// What both ends of a channel must agree on.
#[derive(Debug, Clone, Copy)]
struct Terms {
    tag: u64,
    dtype: DType,
    capacity: usize,
}

impl Terms {
    fn layout(&self) -> Result<Layout> {
        self.capacity.checked_mul(self.dtype.size()).and_then(Layout::new).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "a capacity of {} elements is too large for channel {}",
                self.capacity, self.tag
            ))
        })
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.capacity * self.dtype.size()
    }

    /// Whether a message may have this many bytes.
    #[inline(always)]
    fn takes(&self, bytes: usize) -> bool {
        bytes <= self.bytes() && bytes & (self.dtype.size() - 1) == 0
    }
}

/// The two ends that `connect_to` gives: from one peer, and to another or the same.
#[derive(Debug)]
#[non_exhaustive]
pub struct Duplex<T> {
    /// The sending end.
    pub tx: Sender<T>,
    /// The receiving end.
    pub rx: Receiver<T>,
}

impl<T: Element> Duplex<T> {
    /// See [`Sender::write_remote`].
    pub fn write_remote<'a>(&mut self, message: impl Source<'a, T>) -> Result<()> {
        self.tx.write_remote(message)
    }

    /// See [`Receiver::read_remote`].
    pub fn read_remote<'a>(&mut self, buffer: impl Destination<'a, T>) -> Result<usize> {
        self.rx.read_remote(buffer)
    }

    /// See [`Sender::write_remote_async`].
    pub fn write_remote_async<'a>(&mut self, message: impl Source<'a, T>) -> impl Future<Output = Result<()>> + Send {
        self.tx.write_remote_async(message)
    }

    /// See [`Receiver::read_remote_async`].
    pub fn read_remote_async<'a>(
        &mut self,
        buffer: impl Destination<'a, T>,
    ) -> impl Future<Output = Result<usize>> + Send {
        self.rx.read_remote_async(buffer)
    }
}
