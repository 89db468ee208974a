//! Asking whether the peer's progress thread runs, which tells a dead link from a stopped peer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Session;
use crate::control::message::Message;
use crate::error::Result;

/// How many have been sent, and how many answered.
#[derive(Default)]
pub(super) struct Echoes {
    sent: AtomicU64,
    answered: AtomicU64,
}

impl Session {
    /// Gives the number of answers that includes one to an echo which left after this call began.
    pub(in crate::control) fn send_echo(&self) -> u64 {
        let number = self.echoes.sent.fetch_add(1, SeqCst) + 1;
        self.send(&Message::Echo);
        number
    }

    pub(in crate::control) fn answered_echoes(&self) -> u64 {
        self.echoes.answered.load(SeqCst)
    }

    pub(in crate::control) fn on_echoed(&self) {
        self.echoes.answered.fetch_add(1, SeqCst);
    }

    pub(in crate::control) async fn echo(&self) -> Result<()> {
        let number = self.send_echo();
        let is_answered = || self.unless_ended(|| (self.answered_echoes() >= number).then_some(()));
        self.context.until(|| format!("an answer from {}", self.name()), is_answered).await
    }
}
