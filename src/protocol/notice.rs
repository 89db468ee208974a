//! The bound on one peer's unread notices, as credit that goes back to their sender.
//!
//! A notice costs its length, but no less than [`LEAST_COST`]. The receiver returns credit in batches, and at once
//! whenever the sender may be waiting. So a sender waits only while the unread notices really fill the bound.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::transport::MAX_NOTICE;

const BOUND: u64 = 1 << 20;
const LEAST_COST: u64 = 256;

pub(crate) fn cost(len: usize) -> u64 {
    LEAST_COST.max(len as u64)
}

/// The sender's account, which all its queues to one peer share.
#[derive(Default)]
pub(crate) struct SendAccount {
    spent: AtomicU64,
}

impl SendAccount {
    /// Says whether there was credit for a notice of `len` bytes.
    pub(super) fn spend(&self, len: usize) -> bool {
        let after = |spent| Some(spent + cost(len)).filter(|&spent| spent <= BOUND);
        self.spent.try_update(Relaxed, Relaxed, after).is_ok()
    }

    pub fn refund(&self, cost: u64) {
        self.spent.update(Relaxed, Relaxed, |spent| spent.saturating_sub(cost));
    }
}

/// The receiver's account of one peer.
#[derive(Default)]
pub(crate) struct ReceiveAccount {
    unread: u64,
    owed: u64,
}

impl ReceiveAccount {
    /// False means that the sender had no credit for it.
    pub fn arrive(&mut self, len: usize) -> bool {
        let fits = self.unread + self.owed + cost(len) <= BOUND;
        if fits {
            self.unread += cost(len);
        }
        fits
    }

    pub fn read(&mut self, len: usize) {
        self.unread -= cost(len);
        self.owed += cost(len);
    }

    /// The credit to send now, if any is due.
    pub fn take_due(&mut self) -> Option<u64> {
        let may_be_waiting = self.unread + self.owed + cost(MAX_NOTICE) > BOUND;
        let is_due = self.owed >= BOUND / 4 || self.owed > 0 && may_be_waiting;
        is_due.then(|| std::mem::take(&mut self.owed))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_sender_waits_only_when_the_unread_notices_fill_the_bound(
            steps in prop::collection::vec((0..3, prop_oneof![0..300usize, 0..=MAX_NOTICE]), 0..600),
        ) {
            let (sender, mut receiver) = (SendAccount::default(), ReceiveAccount::default());
            let mut unread = VecDeque::new();
            for (step, len) in steps {
                if step == 0 {
                    unread.pop_front().into_iter().for_each(|len| receiver.read(len));
                } else {
                    let fits = unread.iter().chain([&len]).map(|&len| cost(len)).sum::<u64>() <= BOUND;
                    prop_assert_eq!(sender.spend(len), fits);
                    if fits {
                        prop_assert!(receiver.arrive(len));
                        unread.push_back(len);
                    }
                }
                sender.refund(receiver.take_due().unwrap_or(0));
            }
        }
    }
}
