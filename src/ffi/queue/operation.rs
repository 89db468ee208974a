//! Writes, reads and notifications as C describes them.

use std::ops::Range;
use std::sync::Arc;

use crate::ffi::buffer::{Local, byte_range, fw_buffer, with_local};
use crate::ffi::handle::{fw_handle, get};
use crate::ffi::shared::Access;
use crate::node::steps::Steps;
use crate::{Byte, Error, Queue, RemoteSegment, Result, Ticket};

/// Copies `local` to `remote`.
pub const FW_WRITE: u32 = 0;
/// Copies `local` to `remote`, and then adds one to its `counter`.
pub const FW_WRITE_NOTIFY: u32 = 1;
/// Adds one to `counter` of `remote`, after all earlier operations of the queue.
pub const FW_NOTIFY: u32 = 2;
/// Fills `local` from `remote`. Unless `local` is in a segment, posting waits for the data.
pub const FW_READ: u32 = 3;

/// One operation of a queue.
#[repr(C)]
pub struct fw_operation {
    /// `FW_WRITE`, `FW_WRITE_NOTIFY`, `FW_NOTIFY` or `FW_READ`.
    kind: u32,
    counter: u32,
    remote: fw_handle,
    /// The first element of `remote` that is written or read.
    offset: usize,
    local: fw_buffer,
}

impl fw_operation {
    #[inline]
    fn remote(&self) -> Result<Arc<RemoteSegment<Byte>>> {
        let remote = get(self.remote)?;
        match self.kind {
            FW_WRITE | FW_WRITE_NOTIFY | FW_NOTIFY | FW_READ => Ok(remote),
            kind => Err(Error::InvalidArgument(format!("{kind} is not a kind of operation"))),
        }
    }

    /// The local memory of a copy, and its bytes in `remote`.
    #[inline]
    fn ends(&self, remote: &RemoteSegment<Byte>) -> Result<(Local<'_>, Range<usize>)> {
        let (name, dtype) = (remote.name(), remote.dtype());
        let local = self.local.local(name, dtype)?;
        Ok((local, byte_range(name, dtype, remote.len() / dtype.size(), self.offset, self.local.count)?))
    }

    /// Returns the ticket, if the operation may still be using its local memory.
    #[inline]
    pub(super) fn post(&self, queue: &mut Queue) -> Result<Option<Ticket>> {
        let remote = self.remote()?;
        if self.kind == FW_NOTIFY {
            return queue.notify(&remote, self.counter).map(|_| None);
        }
        let (local, range) = self.ends(&remote)?;
        let (far, in_place) = (remote.slice(range), local.is_in_segment());
        let ticket = with_local!(local, |near| match self.kind {
            FW_WRITE => queue.write(near, far),
            FW_WRITE_NOTIFY => queue.write_notify(near, far, self.counter),
            _ => queue.read(far, near),
        })?;
        Ok(in_place.then_some(ticket))
    }

    pub(super) async fn post_async(&self, steps: Steps<Access<'_, Queue>>) -> Result<Option<Ticket>> {
        let remote = self.remote()?;
        if self.kind == FW_NOTIFY {
            return steps.notify(&remote, self.counter).await.map(|_| None);
        }
        let (local, range) = self.ends(&remote)?;
        let (far, in_place) = (remote.slice(range), local.is_in_segment());
        let ticket = with_local!(local, |near| match self.kind {
            FW_READ => steps.read(far, near).await,
            kind => steps.write(near, far, (kind == FW_WRITE_NOTIFY).then_some(self.counter)).await,
        })?;
        Ok(in_place.then_some(ticket))
    }
}
