//! The rails to one peer, and the queues that are striped over them.
//!
//! [`table`] has which rails work, and [`bundle`] one queue's paths on them. Neither waits for the peer. What does is
//! in [`keeper`](super::keeper).

mod bundle;
mod table;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

pub(super) use bundle::{Bundle, BundleSpec, Width};
pub use table::Rail;
pub(super) use table::{Group, MAX_VERSION, RailTable, TICK};

use crate::sys::lock;

/// One peer's rails. A peer on this host has none.
#[derive(Default)]
pub(crate) struct PeerRails {
    /// It is set before the session is settled.
    table: OnceLock<Arc<RailTable>>,
    /// By the queue's number. A queue holds its own.
    bundles: Mutex<HashMap<(u64, Group), Weak<Bundle>>>,
}

impl PeerRails {
    pub(super) fn set_table(&self, table: Arc<RailTable>) {
        let _ = self.table.set(table);
    }

    pub(super) fn table(&self) -> Option<&Arc<RailTable>> {
        self.table.get()
    }

    /// Its table, if there are several rails.
    pub(super) fn striped(&self) -> Option<&Arc<RailTable>> {
        self.table().filter(|table| table.is_striped())
    }

    /// The rails that carry data. A lone one counts no bytes, and has carried all that `posted` gives.
    pub fn list(&self, posted: impl FnOnce() -> u64) -> Vec<Rail> {
        let mut rails = self.table().map(|table| table.list()).unwrap_or_default();
        if let [rail] = &mut rails[..] {
            rail.bytes = posted();
        }
        rails
    }

    pub(super) fn add(&self, bundle: &Arc<Bundle>) {
        lock(&self.bundles).insert((bundle.spec.queue, bundle.spec.group), Arc::downgrade(bundle));
    }

    pub(super) fn bundle(&self, queue: u64, group: Group) -> Option<Arc<Bundle>> {
        lock(&self.bundles).get(&(queue, group))?.upgrade()
    }

    pub(super) fn bundles(&self) -> Vec<Arc<Bundle>> {
        let mut bundles = lock(&self.bundles);
        bundles.retain(|_, bundle| bundle.strong_count() > 0);
        bundles.values().filter_map(Weak::upgrade).collect()
    }
}
