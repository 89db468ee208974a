//! Globals that a forked child does not inherit.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sys::fork::Epoch;

/// A value of which a forked child gets a new one. The parent's is never touched there, for it may be locked.
pub(super) struct PerProcess<T>(AtomicPtr<(Epoch, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from the box below, which is never freed.
            match unsafe { seen.as_ref() } {
                Some((epoch, value)) if epoch.is_current() => return value,
                _ => {
                    let fresh = Box::into_raw(Box::new((Epoch::now(), T::default())));
                    let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
                }
            }
        }
    }
}
