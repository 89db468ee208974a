//! A lock that costs its owner two plain stores and a load, and its rare visitors a `membarrier`.
//!
//! A queue has one poster, but revocation and shutdown must reach its state without that poster's help.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use super::lock;

/// A forked child inherits the registration along with the address space.
static HAS_MEMBARRIER: LazyLock<bool> = LazyLock::new(|| {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).and(membarrier(MembarrierCommand::PrivateExpedited)).is_ok()
});

#[repr(C, align(64))]
struct Inner<T> {
    owner_inside: AtomicBool,
    /// While set, the owner takes the mutex. Without `membarrier` it is always set.
    contended: AtomicBool,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol below lets one thread at a time reach the value, as a mutex does.
unsafe impl<T: Send> Sync for Inner<T> {}

/// A mutex that is biased towards one thread at a time: whoever has this handle, which cannot be cloned.
///
/// Other threads reach the value through a [`Visitor`]. A visit takes microseconds, and waits while the owner is
/// inside. The value lives until the owner's handle and all visitors are dropped.
pub(crate) struct BiasedLock<T>(Arc<Inner<T>>);

/// A handle to a [`BiasedLock`] for any thread but its owner.
pub(crate) struct Visitor<T>(Arc<Inner<T>>);

/// Stores a value in a flag when dropped, so that a panic releases the lock.
struct Leave<'a>(&'a AtomicBool, bool);

impl Drop for Leave<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(self.1, Release);
    }
}

impl<T> Inner<T> {
    /// A visitor sets `contended` and then reads `owner_inside`. The owner does the reverse, with a fence on both
    /// sides. So either the owner sees the visitor's flag and gives `None`, or the visitor sees the owner's and waits.
    #[inline(always)]
    fn enter_uncontended(&self) -> Option<Leave<'_>> {
        self.owner_inside.store(true, Relaxed);
        let leave = Leave(&self.owner_inside, false);
        // The visitor's `membarrier` turns this into a full fence whenever one matters.
        compiler_fence(SeqCst);
        if self.contended.load(Acquire) { None } else { Some(leave) }
    }

    #[cold]
    fn wait_for_visitor(&self) -> MutexGuard<'_, ()> {
        lock(&self.mutex)
    }
}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Inner {
            owner_inside: AtomicBool::new(false),
            contended: AtomicBool::new(!*HAS_MEMBARRIER),
            mutex: Mutex::new(()),
            value: UnsafeCell::new(value),
        }))
    }

    pub fn visitor(&self) -> Visitor<T> {
        Visitor(self.0.clone())
    }

    /// Runs `body` unless a visitor is about. It must not block.
    #[inline(always)]
    pub fn try_enter<R>(&mut self, body: impl FnOnce(&mut T) -> R) -> Option<R> {
        let inner = &*self.0;
        let _inside = inner.enter_uncontended()?;
        // SAFETY: visitors wait while `_inside` lives, and `&mut self` rules out a second owner.
        Some(body(unsafe { &mut *inner.value.get() }))
    }

    /// Runs `body`, which must not block.
    #[inline(always)]
    pub fn enter<R>(&mut self, body: impl FnOnce(&mut T) -> R) -> R {
        let inner = &*self.0;
        let _inside = inner.enter_uncontended().ok_or_else(|| inner.wait_for_visitor());
        // SAFETY: `_inside` is the owner's flag, for which visitors wait, or else the mutex, which they hold. `&mut
        // self` rules out a second owner.
        body(unsafe { &mut *inner.value.get() })
    }
}

impl<T> Visitor<T> {
    /// Runs `body` between two of the owner's entries. The owner's later entries see all that came before this call.
    pub fn visit<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        let inner = &*self.0;
        let _turn = lock(&inner.mutex);
        let _leave = Leave(&inner.contended, !*HAS_MEMBARRIER);
        if *HAS_MEMBARRIER {
            inner.contended.store(true, SeqCst);
            // Once registered, it can fail only for want of kernel memory.
            while membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                std::thread::sleep(Duration::from_millis(1));
            }
            while inner.owner_inside.load(Acquire) {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        // SAFETY: the owner has left, and takes the mutex that we hold if it comes back.
        body(unsafe { &mut *inner.value.get() })
    }

    /// As [`visit`](Self::visit), unless that would have to wait.
    pub fn try_visit<R>(&self, body: impl FnOnce(&mut T) -> R) -> Option<R> {
        let inner = &*self.0;
        let _turn = inner.mutex.try_lock().ok()?;
        let _leave = Leave(&inner.contended, !*HAS_MEMBARRIER);
        if *HAS_MEMBARRIER {
            inner.contended.store(true, SeqCst);
            membarrier(MembarrierCommand::PrivateExpedited).ok()?;
            if inner.owner_inside.load(Acquire) {
                return None;
            }
        }
        // SAFETY: as in `visit`.
        Some(body(unsafe { &mut *inner.value.get() }))
    }
}

impl<T> Clone for Visitor<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owner_and_visitor_exclude_each_other() {
        let bump = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        let mut owner = BiasedLock::new(0);
        let visitor = owner.visitor();
        let visits = std::thread::spawn(move || (0..500).for_each(|_| visitor.visit(bump)));
        let mut entries = 0;
        while !visits.is_finished() {
            owner.enter(bump);
            entries += 1;
        }
        assert_eq!(owner.enter(|count| *count), entries + 500);
    }

    #[test]
    fn a_visit_that_would_wait_is_refused() {
        let mut owner = BiasedLock::new(7);
        let visitor = owner.visitor();
        assert_eq!(owner.enter(|_| visitor.try_visit(|_| ())), None);
        assert_eq!(visitor.visit(|_| visitor.try_visit(|_| ())), None);
        assert_eq!(visitor.try_visit(|value| *value), Some(7));
    }
}
