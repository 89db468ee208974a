//! Work that has been posted and waits for a completion before it can leave.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Weak};

use crate::sys::lock;

/// Something that holds such work.
pub(crate) trait Pending: Send + Sync {
    /// Sends what can go now, and says whether that was anything. It never waits. If a completion has made it
    /// `is_due`, a thread that is at it already looks once more.
    fn advance(&self, is_due: bool) -> bool;
}

/// The holders of a node that have such work now. Whoever has served the streams and devices advances them next.
#[derive(Default)]
pub(crate) struct Backlog {
    has_any: AtomicBool,
    listed: Mutex<Vec<Weak<dyn Pending>>>,
}

impl Backlog {
    /// The caller then arms its devices, and tries once more itself.
    pub fn add(&self, pending: Weak<dyn Pending>) {
        let mut listed = lock(&self.listed);
        listed.push(pending);
        self.has_any.store(true, SeqCst);
    }

    pub fn remove(&self, pending: &Weak<dyn Pending>) {
        let mut listed = lock(&self.listed);
        listed.retain(|other| !Weak::ptr_eq(other, pending));
        self.has_any.store(!listed.is_empty(), SeqCst);
    }

    #[inline]
    pub(super) fn advance(&self, is_due: bool) -> bool {
        self.has_any.load(SeqCst) && self.advance_each(is_due)
    }

    /// It goes from the last to the first, so that a removal meanwhile makes it miss none.
    fn advance_each(&self, is_due: bool) -> bool {
        let mut has_moved = false;
        let count = lock(&self.listed).len();
        for index in (0..count).rev() {
            let pending = lock(&self.listed).get(index).and_then(Weak::upgrade);
            has_moved |= pending.is_some_and(|pending| pending.advance(is_due));
        }
        has_moved
    }
}
