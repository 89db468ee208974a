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
/// The low bit says that someone may be asleep. The other bits count the wake-ups.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct EventCount<F = AtomicU32>(F);

impl<F: Futex> EventCount<F> {
    pub fn arm(&self) -> u32 {
        let armed = self.0.set_bits(1) | 1;
        F::fence();
        armed
    }

    pub fn sleep(&self, armed: u32, limit: Duration) {
        self.0.sleep_if(armed, limit);
    }

    /// Wakes whoever may have missed what this thread has just stored.
    #[inline]
    pub fn wake(&self) {
        F::fence();
        self.wake_sleepers();
    }

    /// Adds to a counter and wakes. The addition is sequentially consistent, which saves the fence.
    #[inline]
    pub fn add_and_wake(&self, counter: &AtomicU64, amount: u64) {
        counter.fetch_add(amount, SeqCst);
        self.wake_sleepers();
    }

    #[inline]
    fn wake_sleepers(&self) {
        let state = self.0.get();
        // If the exchange fails, another thread has woken the sleepers since.
        if state & 1 == 1 && self.0.replace(state, state.wrapping_add(1)) {
            self.0.wake_all();
        }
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
mod tests {
    use loom::sync::atomic::{AtomicU32, Ordering::Relaxed, fence};
    use loom::sync::{Arc, Condvar, Mutex};

    use super::*;

    /// A futex with no time limit, so that a lost wake-up is a deadlock that loom reports.
    #[derive(Default)]
    struct Model {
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
                    shared.0.wake();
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
