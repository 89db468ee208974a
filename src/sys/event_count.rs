//! Sleeping and waking, between threads or processes, with no system call unless someone sleeps.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst, fence};
use std::time::Duration;

use rustix::thread::futex;

/// The operations that the protocol needs, so that loom can stand in for the kernel.
pub(crate) trait Futex {
    fn fence();
    fn get(&self) -> u32;
    fn set_bits(&self, bits: u32) -> u32;
    fn replace(&self, old: u32, new: u32) -> bool;
    fn sleep_if(&self, value: u32, limit: Duration);
    fn wake_all(&self);
}

/// A word that threads sleep on until some condition may have changed. It carries no data and belongs to no lock.
///
/// A waiter calls [`arm`](Self::arm), checks its condition once more, and calls [`sleep`](Self::sleep). Whoever changes
/// the condition calls [`wake`](Self::wake) afterwards. Then either the waiter's last check sees the change, or its
/// sleep ends. It works between processes if it lies in shared memory.
///
/// A task cannot sleep here. It calls [`arm_for_task`](Self::arm_for_task) instead, and the next wake asks its caller
/// to ring the owner's [`Doorbell`].
///
/// The two low bits say that a thread or a task may be waiting. The other bits count the wake-ups.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct EventCount<F = AtomicU32>(F);

const THREAD: u32 = 1;
const TASK: u32 = 2;
const WAITERS: u32 = THREAD | TASK;

impl<F: Futex> EventCount<F> {
    pub fn arm(&self) -> u32 {
        let armed = self.0.set_bits(THREAD) | THREAD;
        F::fence();
        armed
    }

    pub fn sleep(&self, armed: u32, limit: Duration) {
        self.0.sleep_if(armed, limit);
    }

    /// Gives the [`generation`](Self::generation) that the next wake will end.
    pub fn arm_for_task(&self) -> u32 {
        let generation = self.0.set_bits(TASK) & !WAITERS;
        F::fence();
        generation
    }

    pub fn generation(&self) -> u32 {
        self.0.get() & !WAITERS
    }

    /// Wakes the threads that may have missed what this one has just stored, and says whether a task may have too.
    #[inline]
    #[must_use]
    pub fn wake(&self) -> bool {
        F::fence();
        self.wake_waiters()
    }

    /// Adds to a counter and wakes. The addition is sequentially consistent, which saves the fence.
    #[inline]
    #[must_use]
    pub fn add_and_wake(&self, counter: &AtomicU64, amount: u64) -> bool {
        counter.fetch_add(amount, SeqCst);
        self.wake_waiters()
    }

    #[inline]
    fn wake_waiters(&self) -> bool {
        let state = self.0.get();
        state & WAITERS != 0 && self.end_generation(state)
    }

    #[cold]
    fn end_generation(&self, mut state: u32) -> bool {
        let generation = state & !WAITERS;
        while !self.0.replace(state, generation.wrapping_add(WAITERS + 1)) {
            state = self.0.get();
            // Another thread has woken the waiters since. Otherwise one of the other kind has joined them.
            if state & !WAITERS != generation {
                return false;
            }
        }
        if state & THREAD != 0 {
            self.0.wake_all();
        }
        state & TASK != 0
    }
}

/// Says whether the thread that wakes a node's tasks needs to be told of a wake-up, which takes a system call.
///
/// That thread arms it, looks at the event counts, and sleeps. So it is rung at most once for each such sleep.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Doorbell<F = AtomicU32>(F);

impl<F: Futex> Doorbell<F> {
    pub fn arm(&self) {
        self.0.set_bits(1);
        F::fence();
    }

    /// Says whether it was armed. Whoever finds it so after a wake-up must ring.
    pub fn disarm(&self) -> bool {
        F::fence();
        self.0.get() == 1 && self.0.replace(1, 0)
    }
}

impl Futex for AtomicU32 {
    #[inline]
    fn fence() {
        fence(SeqCst);
    }

    #[inline]
    fn get(&self) -> u32 {
        self.load(SeqCst)
    }

    fn set_bits(&self, bits: u32) -> u32 {
        self.fetch_or(bits, SeqCst)
    }

    fn replace(&self, old: u32, new: u32) -> bool {
        self.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }

    fn sleep_if(&self, value: u32, limit: Duration) {
        // Every outcome, a signal included, sends the caller back to its condition.
        let _ = futex::wait(self, futex::Flags::empty(), value, futex::Timespec::try_from(limit).ok().as_ref());
    }

    #[cold]
    fn wake_all(&self) {
        let _ = futex::wake(self, futex::Flags::empty(), i32::MAX as u32);
    }
}

#[cfg(test)]
pub(crate) mod model {
    use loom::sync::atomic::{AtomicU32, fence};
    use loom::sync::{Condvar, Mutex};

    use super::*;

    /// A futex with no time limit, so that a lost wake-up is a deadlock that loom reports.
    #[derive(Default)]
    pub struct Model {
        word: AtomicU32,
        kernel: Mutex<()>,
        queue: Condvar,
    }

    impl Futex for Model {
        fn fence() {
            fence(SeqCst);
        }
        fn get(&self) -> u32 {
            self.word.load(SeqCst)
        }
        fn set_bits(&self, bits: u32) -> u32 {
            self.word.fetch_or(bits, SeqCst)
        }
        fn replace(&self, old: u32, new: u32) -> bool {
            self.word.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
        }
        fn sleep_if(&self, value: u32, _: Duration) {
            let kernel = self.kernel.lock().unwrap();
            if self.word.load(SeqCst) == value {
                drop(self.queue.wait(kernel));
            }
        }
        fn wake_all(&self) {
            let _kernel = self.kernel.lock().unwrap();
            self.queue.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::model::Model;
    use super::*;

    fn check(waiters: usize, wakers: u32) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let shared = Arc::new((EventCount(Model::default()), AtomicU32::new(0)));
            let wait = move |(event, count): &(EventCount<Model>, AtomicU32)| loop {
                let armed = event.arm();
                match count.load(Relaxed) {
                    seen if seen == wakers => return seen,
                    _ => event.sleep(armed, Duration::MAX),
                }
            };
            for _ in 0..wakers {
                let shared = shared.clone();
                loom::thread::spawn(move || {
                    shared.1.fetch_add(1, Relaxed);
                    assert!(!shared.0.wake());
                });
            }
            let spawn = |shared: Arc<_>| loom::thread::spawn(move || wait(&shared));
            let others: Vec<_> = (1..waiters).map(|_| spawn(shared.clone())).collect();
            assert_eq!(wait(&shared), wakers);
            for other in others {
                assert_eq!(other.join().unwrap(), wakers);
            }
        });
    }

    #[test]
    fn no_wake_up_is_lost_between_two_wakers() {
        check(1, 2);
    }

    #[test]
    fn one_wake_reaches_every_sleeper() {
        check(2, 1);
    }
}
