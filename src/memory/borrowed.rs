//! Memory that another thread may use later: either owned, or lent for the length of a call.

use std::sync::{Arc, Mutex};

use super::{Extent, Span, SpanMut};
use crate::sys::lock;

#[derive(Default)]
struct Slot {
    /// Tells a loan from the earlier ones through the same lender.
    serial: u64,
    readable: Option<Span<'static>>,
    writable: Option<SpanMut<'static>>,
}

/// Lends one span at a time, with no allocation.
#[derive(Clone, Default)]
pub(crate) struct Lender(Arc<Mutex<Slot>>);

/// A claim on borrowed memory that lapses when the call that lent it returns.
#[derive(Clone)]
pub(crate) struct BorrowedBuffer(Arc<Mutex<Slot>>, u64);

impl Lender {
    pub fn lend<R>(
        &self,
        readable: Span<'_>,
        writable: Option<SpanMut<'_>>,
        body: impl FnOnce(&BorrowedBuffer) -> R,
    ) -> R {
        struct Recall<'a>(&'a Mutex<Slot>);
        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                let mut slot = lock(self.0);
                (slot.readable, slot.writable) = (None, None);
            }
        }
        let _recall = Recall(&self.0);
        let mut slot = lock(&self.0);
        // SAFETY: the spans are used only under the lock, and `Recall` removes them before their borrow ends.
        unsafe {
            slot.readable = Some(Span::from_raw(readable.ptr(), readable.len()));
            slot.writable = writable.map(|span| SpanMut::from_raw(span.ptr(), span.len()));
        }
        slot.serial += 1;
        let loan = BorrowedBuffer(self.0.clone(), slot.serial);
        drop(slot);
        body(&loan)
    }
}

pub(crate) enum Held {
    Owned(Extent),
    Lent(BorrowedBuffer),
}

impl Held {
    /// Runs `body` on the bytes, unless the loan has lapsed.
    pub fn read<R>(&self, body: impl FnOnce(Span<'_>) -> R) -> Option<R> {
        match self {
            Self::Owned(extent) => Some(body(extent.span())),
            Self::Lent(BorrowedBuffer(slot, serial)) => {
                let slot = lock(slot);
                slot.readable.filter(|_| slot.serial == *serial).map(body)
            }
        }
    }

    /// Runs `body` on the bytes, unless the loan has lapsed or they are not writable.
    pub fn write<R>(&self, body: impl FnOnce(SpanMut<'_>) -> R) -> Option<R> {
        match self {
            Self::Owned(extent) => extent.span_mut().map(body),
            Self::Lent(BorrowedBuffer(slot, serial)) => {
                let slot = lock(slot);
                slot.writable.filter(|_| slot.serial == *serial).map(body)
            }
        }
    }
}
