//! Who serves the streams and devices: the progress thread, or the threads that wait on them.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::poller::{Device, Poller};
use crate::sys::lock;

/// The right of waiting threads to serve the streams and devices themselves, so that no message costs a hand-off.
///
/// While it is held, those do not wake the progress thread. It is taken by a thread that waits and finds traffic. It
/// ends when such a thread goes to sleep, or after a tick in which no thread waited or nothing moved.
#[derive(Default)]
pub(super) struct Lease {
    is_held: AtomicBool,
    /// Some thread has waited since the last tick.
    is_wanted: AtomicBool,
    /// Something has moved since the last tick.
    has_traffic: AtomicBool,
    /// Held while the lease changes hands.
    change: Mutex<()>,
}

impl Lease {
    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }

    #[inline]
    pub fn has_traffic(&self) -> bool {
        self.has_traffic.load(Relaxed)
    }

    #[inline]
    pub fn note_traffic(&self) {
        set(&self.has_traffic);
    }

    #[inline]
    pub fn renew(&self) {
        set(&self.is_wanted);
    }

    #[cold]
    pub fn take(&self, poller: &Poller) {
        let _change = lock(&self.change);
        self.renew();
        if !self.is_held.swap(true, Relaxed) {
            poller.watch_streams(false);
            poller.wake();
        }
    }

    pub fn end(&self, poller: &Poller) {
        let _change = lock(&self.change);
        if self.is_held.swap(false, Relaxed) {
            self.has_traffic.store(false, Relaxed);
            poller.watch_streams(true);
            for device in poller.devices() {
                device.arm();
            }
            poller.collect(true);
            poller.arm_polled();
            if poller.has_polled() {
                poller.wake();
            }
        }
    }

    /// Ends the lease unless it was of use during the tick that has passed.
    pub fn review(&self, poller: &Poller) {
        let had_traffic = self.has_traffic.swap(false, Relaxed);
        let was_wanted = self.is_wanted.swap(false, Relaxed);
        if !(had_traffic && was_wanted) {
            self.end(poller);
        }
    }

    /// Has a device wake the progress thread again, unless waiting threads serve it. A lease lingers after the last
    /// wait, and a device that would run dry meanwhile stays armed.
    pub fn arm_unless_held(&self, device: &dyn Device) {
        let _change = lock(&self.change);
        if !self.is_held() || device.runs_dry() {
            device.arm();
        }
    }
}

/// Sets a flag without taking its cache line from other cores if it is set already.
#[inline]
fn set(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fake {
        runs_dry: bool,
        is_armed: AtomicBool,
    }

    impl Device for Fake {
        fn collect(&self, _: bool) -> bool {
            false
        }

        fn arm(&self) {
            self.is_armed.store(true, Relaxed);
        }

        fn runs_dry(&self) -> bool {
            self.runs_dry
        }

        fn take_events(&self) -> bool {
            false
        }
    }

    #[test]
    fn a_device_with_few_receives_is_served_while_a_lease_lingers() {
        let lease = Lease::default();
        lease.take(&Poller::new().unwrap());
        for runs_dry in [false, true] {
            let device = Fake { runs_dry, is_armed: AtomicBool::new(false) };
            lease.arm_unless_held(&device);
            assert_eq!(device.is_armed.into_inner(), runs_dry);
        }
    }
}
