//! When to give up on a rank that was at the meeting. It must first report to rank 0, and then be ready.

use std::collections::HashMap;
use std::time::Duration;

use crate::bench::PATIENCE;

/// Its times count from the meeting's end.
pub struct RollCall {
    to_report: Duration,
    to_be_ready: Duration,
    reported_at: HashMap<usize, Duration>,
}

impl RollCall {
    pub fn new(join_timeout: Option<Duration>, to_be_ready: Duration) -> Self {
        Self { to_report: join_timeout.unwrap_or(PATIENCE), to_be_ready, reported_at: HashMap::new() }
    }

    pub fn note_report(&mut self, rank: usize, now: Duration) {
        self.reported_at.insert(rank, now);
    }

    /// What is wrong with a rank that is not ready `now`, if it is too late.
    pub fn lateness(&self, rank: usize, now: Duration) -> Option<String> {
        let (waited, limit, what) = match self.reported_at.get(&rank) {
            Some(&then) => (now - then, self.to_be_ready, "was not ready"),
            None => (now, self.to_report, "had not reported to rank 0"),
        };
        (waited >= limit).then(|| format!("came, and {what} after {limit:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_rank_that_reports_late_has_all_its_time_to_get_ready() {
        let mut roll = RollCall::new(Some(60 * SECOND), 10 * SECOND);
        assert_eq!(roll.lateness(1, 15 * SECOND), None);
        roll.note_report(1, 15 * SECOND);
        assert_eq!(roll.lateness(1, 24 * SECOND), None);
        assert_eq!(roll.lateness(1, 25 * SECOND).unwrap(), "came, and was not ready after 10s");
    }

    #[test]
    fn a_rank_that_never_reports_is_given_up_though_waits_have_no_deadline() {
        let lateness = RollCall::new(None, Duration::MAX).lateness(1, 120 * SECOND);
        assert_eq!(lateness.unwrap(), "came, and had not reported to rank 0 after 120s");
    }
}
