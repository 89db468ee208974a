//! Memory that another thread may use later: either owned, or borrowed for the length of a call.

use std::sync::{Arc, Mutex, OnceLock};

use super::{Extent, Span, SpanMut};
use crate::sys::lock;

#[derive(Default)]
struct Slot {
    /// Tells this buffer from the earlier ones of the same lender.
    serial: u64,
    readable: Option<Span<'static>>,
    writable: Option<SpanMut<'static>>,
}

/// A place for one [`BorrowedBuffer`] at a time, so that lending allocates nothing. A new buffer ends the last one.
#[derive(Default)]
pub(crate) struct Lender(Arc<Mutex<Slot>>);

/// A caller's memory, in a form that other threads can keep. It lapses when that call returns, and gives no bytes
/// after that. The call waits for a use that is under way.
#[derive(Clone)]
pub(crate) struct BorrowedBuffer {
    slot: Arc<Mutex<Slot>>,
    serial: u64,
}

/// A caller's memory during one call. It costs no lock unless it is [lent](Self::lend).
pub(crate) struct Borrow<'a> {
    readable: Span<'a>,
    writable: Option<SpanMut<'a>>,
    lent: OnceLock<BorrowedBuffer>,
}

impl<'a> Borrow<'a> {
    /// `body` gets only a reference, so it cannot keep the destructor from running.
    #[inline]
    pub fn scope<R>(readable: Span<'a>, writable: Option<SpanMut<'a>>, body: impl FnOnce(&Self) -> R) -> R {
        body(&Self { readable, writable, lent: OnceLock::new() })
    }

    pub fn lend(&self, lender: &Lender) -> BorrowedBuffer {
        let fill_slot = || {
            let mut slot = lock(&lender.0);
            // SAFETY: the spans are used only under the lock, and our destructor removes them before their borrow ends.
            unsafe {
                slot.readable = Some(Span::from_raw(self.readable.ptr(), self.readable.len()));
                slot.writable = self.writable.map(|span| SpanMut::from_raw(span.ptr(), span.len()));
            }
            slot.serial += 1;
            BorrowedBuffer { slot: lender.0.clone(), serial: slot.serial }
        };
        self.lent.get_or_init(fill_slot).clone()
    }
}

impl Drop for Borrow<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(buffer) = self.lent.get() else { return };
        let mut slot = lock(&buffer.slot);
        if slot.serial == buffer.serial {
            slot.readable = None;
            slot.writable = None;
        }
    }
}

/// Local memory that an operation keeps for later steps.
pub(crate) enum Kept {
    Owned(Extent),
    Borrowed(BorrowedBuffer),
}

impl Kept {
    /// Runs `body` on the bytes, unless they were borrowed and have lapsed.
    pub fn read<R>(&self, body: impl FnOnce(Span<'_>) -> R) -> Option<R> {
        match self {
            Self::Owned(extent) => Some(body(extent.span())),
            Self::Borrowed(buffer) => {
                let slot = lock(&buffer.slot);
                slot.readable.filter(|_| slot.serial == buffer.serial).map(body)
            }
        }
    }

    /// As [`read`](Self::read), and only if the bytes are writable.
    pub fn write<R>(&self, body: impl FnOnce(SpanMut<'_>) -> R) -> Option<R> {
        match self {
            Self::Owned(extent) => extent.span_mut().map(body),
            Self::Borrowed(buffer) => {
                let slot = lock(&buffer.slot);
                slot.writable.filter(|_| slot.serial == buffer.serial).map(body)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_lapses_with_its_call_and_never_shows_a_later_one() {
        let lender = Lender::default();
        let len = |kept: &Kept| kept.read(|span| span.len());
        let first = Borrow::scope(Span::new(&[1]), None, |borrow| {
            let kept = Kept::Borrowed(borrow.lend(&lender));
            assert_eq!((len(&kept), kept.write(|_| ())), (Some(1), None));
            kept
        });
        assert_eq!(len(&first), None);
        Borrow::scope(Span::new(&[1, 2]), None, |borrow| {
            let second = Kept::Borrowed(borrow.lend(&lender));
            assert_eq!((len(&first), len(&second)), (None, Some(2)));
        });
    }
}
