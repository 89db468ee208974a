//! How a thread waits: it polls, then spins and serves the traffic, and then sleeps.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Reactor;
use crate::error::Result;
use crate::memory::cuda::show_remote_writes;
use crate::registry::Event;
use crate::sys::Deadline;

/// Polls with no pause and no clock, which is where a shm round trip ends.
const TIGHT_POLLS: u32 = 512;
const POLLS_PER_CLOCK: u32 = 32;
/// A wait sleeps once it has seen no traffic for this long.
pub(super) const SPIN: Duration = Duration::from_micros(100);
/// Where waking takes longer than that, two sides that once slept would keep each other sleeping. So while waits end
/// soon after their sleep began, they spin for longer, up to this, and offer their core to others meanwhile.
pub(super) const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// A software device runs on the cores that its users spin on. Its round trip takes about `SPIN`, and through two
/// sleeps more than `LONGEST_SPIN`, so a node with a device spins for this long after a wait of up to four times that.
const LONGEST_SPIN_ON_DEVICE: Duration = Duration::from_millis(2);

/// How a wait spends its time before it sleeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// It depends on a device or a stream, and serves them.
    Drive,
    /// It depends on a shm peer's stores alone.
    Spin,
    /// It depends on another thread, which needs the core more.
    Sleep,
}

impl Reactor {
    /// Calls `poll` until it gives a value or an error, the deadline passes or the node stops.
    ///
    /// The argument of `poll` is true just before a sleep on `event`. It should then arm its devices and look for
    /// failures.
    #[inline]
    pub fn wait<T>(
        &self,
        how: Wait,
        event: Event<'_>,
        what: impl Fn() -> String,
        mut poll: impl FnMut(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        self.epoch.check()?;
        if how != Wait::Sleep {
            for _ in 0..TIGHT_POLLS {
                if let Some(value) = poll(false)? {
                    show_remote_writes();
                    return Ok(value);
                }
                if how == Wait::Drive && (self.lease.is_held() || self.poller.has_devices()) {
                    break;
                }
            }
        }
        let mut value = None;
        self.wait_long(how, event, &what, &mut |last| {
            value = poll(last)?;
            Ok(value.is_some())
        })?;
        Ok(value.expect("the wait ended on a value"))
    }

    /// As [`wait`](Self::wait), for a poll that is too dear to repeat without looking at the clock.
    pub fn wait_long(
        &self,
        how: Wait,
        event: Event<'_>,
        what: &dyn Fn() -> String,
        poll: &mut dyn FnMut(bool) -> Result<bool>,
    ) -> Result<()> {
        self.sleep_until(how, event, what, poll).inspect(|()| show_remote_writes())
    }

    fn sleep_until(
        &self,
        how: Wait,
        event: Event<'_>,
        what: &dyn Fn() -> String,
        poll: &mut dyn FnMut(bool) -> Result<bool>,
    ) -> Result<()> {
        let deadline = Deadline::after(self.timeout);
        let began = Instant::now();
        let mut checked = began;
        let mut spins = how != Wait::Sleep;
        loop {
            if spins && self.spin(how, &deadline, &mut checked, poll)? {
                return Ok(());
            }
            // A spin that used up its slice was still seeing traffic, so it goes on after the checks.
            let busy = spins && checked.elapsed() >= deadline.slice();
            if spins && !busy && how == Wait::Drive {
                self.lease.end(&self.poller);
            }
            let armed = event.count().arm();
            if poll(true)? {
                return Ok(());
            }
            self.check()?;
            deadline.check(what)?;
            if !busy {
                event.count().sleep(armed, deadline.slice());
                if how != Wait::Sleep {
                    let short = if self.poller.has_devices() { 4 * LONGEST_SPIN_ON_DEVICE } else { LONGEST_SPIN };
                    self.spins_long.store(began.elapsed() < short, Relaxed);
                }
                if poll(false)? {
                    return Ok(());
                }
            }
            spins = busy;
            checked = Instant::now();
        }
    }

    /// Polls until it succeeds, the traffic stops, or it is time to check the deadline.
    fn spin(
        &self,
        how: Wait,
        deadline: &Deadline,
        checked: &mut Instant,
        poll: &mut dyn FnMut(bool) -> Result<bool>,
    ) -> Result<bool> {
        let slice = deadline.slice();
        let polls = if slice.is_zero() { 1 } else { POLLS_PER_CLOCK };
        let mut quiet_since = *checked;
        // Offering the core in the middle of a software device's round trip doubles it.
        let (longest, yields_from) = match self.poller.has_devices() {
            true => (LONGEST_SPIN_ON_DEVICE, LONGEST_SPIN_ON_DEVICE / 2),
            false => (LONGEST_SPIN, SPIN),
        };
        let patience = if self.spins_long.load(Relaxed) { longest } else { SPIN };
        loop {
            let mut moved = false;
            for round in 0..polls {
                moved |= how == Wait::Drive && self.drive_some(round);
                if poll(false)? {
                    return Ok(true);
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if moved {
                quiet_since = now;
            }
            if now - *checked >= slice || now - quiet_since >= patience {
                return Ok(false);
            }
            if now - quiet_since >= yields_from {
                std::thread::yield_now();
            }
        }
    }
}
