//! What the handle of a sender or a receiver names.

use std::sync::Arc;

use crate::ffi::arguments::{required, user_tag};
use crate::ffi::buffer::{self, Local, fw_buffer, fw_dtype};
use crate::ffi::handle::{Object, Remains};
use crate::ffi::shared::Shared;
use crate::{Byte, DType, Peer, Receiver, Result, Sender};

pub(super) struct End<T> {
    pub end: Shared<T>,
    pub dtype: DType,
    name: String,
}

pub(super) type Tx = End<Sender<Byte>>;
pub(super) type Rx = End<Receiver<Byte>>;

impl Object for Tx {
    const KIND: &'static str = "sender";

    fn dispose(self: Arc<Self>, delivers: bool) -> Option<Remains> {
        if delivers {
            return Some(Box::new(self));
        }
        Arc::into_inner(self)?.end.close_with(Sender::close_in_background)
    }
}

impl Object for Rx {
    const KIND: &'static str = "receiver";

    fn dispose(self: Arc<Self>, _delivers: bool) -> Option<Remains> {
        Arc::into_inner(self)?.end.close_with(drop)
    }
}

/// Checks a new channel's tag and element type.
pub(super) fn check_terms(tag: u64, dtype: fw_dtype) -> Result<DType> {
    user_tag(tag)?;
    buffer::dtype(dtype)
}

impl Tx {
    pub fn new(mut sender: Sender<Byte>, peer: &Peer, tag: u64, dtype: DType) -> Self {
        let mut steps = sender.steps();
        steps.deliver_on_drop();
        Self { end: Shared::new(steps.through(()), sender, peer), dtype, name: format!("channel {tag}") }
    }
}

impl Rx {
    pub fn new(mut receiver: Receiver<Byte>, peer: &Peer, tag: u64, dtype: DType) -> Self {
        Self { end: Shared::new(receiver.steps().through(()), receiver, peer), dtype, name: format!("channel {tag}") }
    }
}

impl<T> End<T> {
    /// Checks the memory of a message, which errors call `what`.
    #[inline]
    pub fn local<'a>(&self, buffer: Option<&'a fw_buffer>, what: &str) -> Result<Local<'a>> {
        required(buffer, what)?.local(&self.name, self.dtype)
    }
}
