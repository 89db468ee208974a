//! Noticing a stream that has stopped delivering, though the control connection may live.
//!
//! The poster pings while it has nothing to send, which also keeps the connection in a firewall's table. The responder
//! answers each ping, and speaks unasked while other commands are arriving, since a ping would wait behind those. So
//! the poster hears something for exactly as long as both directions work, however slowly.

use std::time::Duration;

/// Says when an interval has passed.
#[derive(Default)]
pub(super) struct Timer(Duration);

impl Timer {
    pub fn is_due(&mut self, elapsed: Duration, interval: Duration) -> bool {
        self.0 += elapsed;
        let is_due = self.0 >= interval;
        if is_due {
            self.0 = Duration::ZERO;
        }
        is_due
    }
}

/// Measures for how long a count of signs of life has stood still.
#[derive(Default)]
pub(super) struct Silence {
    received: u64,
    length: Duration,
}

impl Silence {
    pub fn after(&mut self, elapsed: Duration, received: u64) -> Duration {
        // What came since the last look may have come right after it.
        self.length = if received == self.received { self.length + elapsed } else { elapsed };
        self.received = received;
        self.length
    }
}
