//! Lending names to peers, and taking them back.
//!
//! A released entry stays reachable, with its memory and its counters, while any [`Quarantine`] handle lives. One is
//! held for each peer that looked it up, until that peer acknowledges or is cut off, and one for each session whose
//! queues used it as local memory, until they have drained.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::message::{Description, Message, Placement, Reply};
use super::{Core, Session};
use crate::error::Result;
use crate::memory::Access;
use crate::registry::Entry;
use crate::sys::lock;
use crate::transport::{Domain, Keys};

struct Quarantine {
    core: Arc<Core>,
    entry: Option<Arc<Entry>>,
    over: Arc<AtomicBool>,
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        // A notification still in a completion queue would otherwise count for the slot's next owner.
        self.core.reactor.collect();
        if let Some(entry) = self.entry.take() {
            self.core.registry.retire(entry.id);
        }
        // When the node stops, quarantines end with no proof that the peers have.
        self.over.store(self.core.reactor.check().is_ok(), SeqCst);
        self.core.news.wake();
    }
}

/// The segments that a peer has looked up, each with its quarantine once it is released.
#[derive(Default)]
pub(super) struct Exports(HashMap<u64, Option<Arc<Quarantine>>>);

/// Unpublishes `name`, and returns a flag that is set when its quarantine is over.
pub(crate) fn release(core: &Arc<Core>, name: &str) -> Result<Arc<AtomicBool>> {
    let entry = core.registry.unpublish(name)?;
    entry.counters.event().wake();
    let (segment, over) = (entry.id, Arc::new(AtomicBool::new(false)));
    let quarantine = Arc::new(Quarantine { core: core.clone(), entry: Some(entry.clone()), over: over.clone() });
    let sessions = core.sessions();
    let is_user: Vec<_> = sessions.iter().map(|session| entry.users.include(session.user)).collect();
    // The quarantine's must be the last reference of ours, for its end says that the memory is free.
    drop(entry);
    for (session, is_user) in sessions.iter().zip(is_user) {
        if let Some(loan) = lock(&session.exports).0.get_mut(&segment) {
            *loan = Some(quarantine.clone());
            session.send(&Message::Revoke { segment });
        }
        if is_user {
            let quarantine = quarantine.clone();
            session.after_drain(Box::new(move || drop(quarantine)));
        }
    }
    Ok(over)
}

impl Session {
    pub(super) fn lend(&self, names: &[String], watch: bool) -> Result<Reply> {
        // Before looking, so that a name published meanwhile is either found or announced.
        if watch {
            self.is_watching.store(true, SeqCst);
            self.core.watched.store(true, SeqCst);
        }
        let domain = self.domain()?;
        let lend = |name: &String| {
            let Some(entry) = self.core.registry.find(name)? else { return Ok(None) };
            let description = self.describe(&entry, domain.as_deref())?;
            // A release marks the entry and then takes this lock, so it finds the loan or we find the mark.
            let mut exports = lock(&self.exports);
            Ok((!entry.is_released()).then(|| exports.0.entry(entry.id).or_default()).map(|_| description))
        };
        names.iter().map(lend).collect::<Result<_>>().map(Reply::Found)
    }

    pub(super) fn describe(&self, entry: &Entry, domain: Option<&dyn Domain>) -> Result<Description> {
        let region = &entry.extent.region;
        let is_mappable = self.is_local && region.mapping.as_ref().is_some_and(|mapping| mapping.has_file());
        Ok(Description {
            id: entry.id,
            meta: entry.meta.clone(),
            keys: Keys::export(entry, domain)?,
            placement: is_mappable.then(|| Placement {
                region: region.id,
                offset: entry.extent.address() - region.base,
                writable: region.access == Access::Everyone,
            }),
        })
    }

    pub(super) fn on_revoked(&self, segment: u64) {
        if let Some(Some(quarantine)) = lock(&self.exports).0.remove(&segment) {
            self.core.worker.run(move || drop(quarantine));
        }
    }
}
