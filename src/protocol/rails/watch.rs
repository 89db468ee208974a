//! Telling a path that has fallen silent from a peer that has.
//!
//! A stopped or busy peer answers on no path. So a silent path has failed only if the peer has answered an echo on the
//! control connection, and the path has stayed silent after that.

use std::time::Duration;

use super::Host;

/// For how long a path may leave something unanswered before the echo, and after the echo's answer.
const SUSPECT_AFTER: Duration = Duration::from_millis(350);
const FAIL_AFTER: Duration = Duration::from_millis(550);
/// The first of those for a path with a timer of its own. It matters only if that never fires.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Watch {
    heard: u64,
    state: State,
}

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Idle,
    Waiting(Duration),
    /// The echo with this number is on its way.
    Asked(u64),
    Suspect(Duration),
}

impl Watch {
    pub fn is_news(&self, heard: u64) -> bool {
        heard != self.heard
    }

    /// Says whether the path has failed. `heard` is its sign of life.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        awaits_answer: bool,
        heard: u64,
        has_own_timer: bool,
        host: &impl Host,
    ) -> bool {
        let patience = if has_own_timer { STUCK_AFTER } else { SUSPECT_AFTER };
        let was_heard = std::mem::replace(&mut self.heard, heard) != heard;
        self.state = match self.state {
            _ if !awaits_answer => State::Idle,
            State::Idle => State::Waiting(Duration::ZERO),
            _ if was_heard => State::Waiting(Duration::ZERO),
            State::Waiting(time) if time + elapsed < patience => State::Waiting(time + elapsed),
            State::Waiting(_) => State::Asked(host.send_echo()),
            State::Asked(echo) if host.answered_echoes() < echo => State::Asked(echo),
            State::Asked(_) => State::Suspect(Duration::ZERO),
            State::Suspect(time) => State::Suspect(time + elapsed),
        };
        matches!(self.state, State::Suspect(time) if time >= FAIL_AFTER)
    }
}
