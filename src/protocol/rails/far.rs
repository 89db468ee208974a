//! The far ends of one queue's paths: counting what each has applied, and stopping one for its sender.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::transport::{Endpoint, Tally};

/// All that the far end of a path ever did. Nothing that was sent on that path lands after this has been made.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// How many notifications, notices and atomics it applied.
    pub signals: u64,
    /// The old value that the last of those atomics found.
    pub last_value: u64,
    /// The credit that it sent back, whether or not that arrived.
    pub credit: u64,
    /// Why it refused a command, if it did.
    pub refusal: Option<String>,
}

struct FarEnd {
    endpoint: Box<dyn Endpoint>,
    tally: Arc<Tally>,
    credit: u64,
    /// Its signals when credit was last sent.
    seen: u64,
}

/// The far ends of one queue or channel, by rail.
#[derive(Default)]
pub(crate) struct FarEnds {
    ends: BTreeMap<usize, FarEnd>,
    /// The rail of the latest message. A path that has carried none may be one that its sender gave up opening.
    credit_rail: Option<usize>,
}

impl FarEnds {
    /// An end that it replaces has carried nothing, since the sender stops any other first.
    pub fn add(&mut self, rail: usize, endpoint: Box<dyn Endpoint>, tally: Arc<Tally>) {
        self.stop(rail);
        self.ends.insert(rail, FarEnd { endpoint, tally, credit: 0, seen: 0 });
    }

    pub fn stop(&mut self, rail: usize) -> Option<Receipt> {
        let FarEnd { endpoint, tally, credit, .. } = self.ends.remove(&rail)?;
        self.credit_rail.take_if(|chosen| *chosen == rail);
        // The counts are final only after this.
        drop(endpoint);
        let refusal = tally.refusal.get().cloned();
        Some(Receipt { signals: tally.applied(), last_value: tally.last_value.load(Relaxed), credit, refusal })
    }

    /// Sends a channel's credit back along a path. False means that none has taken it.
    pub fn send_credit(&mut self, slot: u32, amount: u64) -> bool {
        for (&rail, end) in &mut self.ends {
            let signals = end.tally.applied();
            if std::mem::replace(&mut end.seen, signals) != signals {
                self.credit_rail = Some(rail);
            }
        }
        let Some(end) = self.credit_rail.and_then(|rail| self.ends.get_mut(&rail)) else { return false };
        let is_sent = end.endpoint.send_credit(slot, amount);
        if is_sent {
            end.credit += amount;
        }
        is_sent
    }
}
