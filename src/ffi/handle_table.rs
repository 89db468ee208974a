//! The table of handles. Numbers are never used twice, so a stale one is always known for what it is.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::per_process::PerProcess;
use crate::Error;
use crate::sys::lock;

/// Names an object until it is given to `fw_free`. It is never 0, and any thread may use it.
pub type fw_handle = u64;

pub(super) type AnyObject = Arc<dyn Any + Send + Sync>;
type AtExit = fn(&dyn Any);
/// What is left of a freed object, and may wait for a peer when it is dropped.
pub(super) type Remains = Box<dyn Send>;

/// A future, as a handle that it uses knows it.
pub(super) trait Dependant: Send + Sync {
    /// Lets go of the object of that handle, which has been freed.
    fn lose_subject(&self);
}

/// An open handle's object, and what the table must know of its type.
pub(super) struct Slot {
    pub object: AnyObject,
    pub kind: &'static str,
    pub dispose: fn(AnyObject, bool) -> Option<Remains>,
    pub at_exit: Option<AtExit>,
    /// How many calls are closing it now.
    pub closers: i32,
    /// The futures that use it, by their handles.
    pub dependants: BTreeMap<fw_handle, Arc<dyn Dependant>>,
}

/// The open handles of this process. A forked child starts with an empty one.
///
/// No object is used or dropped while a shard is locked, so a call that waits holds up no other.
struct Table {
    /// Lower numbers were given out before a fork.
    first: fw_handle,
    shards: [Mutex<HashMap<fw_handle, Slot>>; 64],
}

impl Default for Table {
    fn default() -> Self {
        Self { first: NEXT.load(Relaxed), shards: std::array::from_fn(|_| Mutex::default()) }
    }
}

/// High enough that a rank, a count or a descriptor passed by mistake is no handle.
const FIRST: fw_handle = 1 << 24;
static NEXT: AtomicU64 = AtomicU64::new(FIRST);
static TABLE: PerProcess<Table> = PerProcess::new();

#[inline]
fn shard(handle: fw_handle) -> &'static Mutex<HashMap<fw_handle, Slot>> {
    let shards = &TABLE.get().shards;
    &shards[handle as usize % shards.len()]
}

pub(super) fn insert(slot: Slot) -> fw_handle {
    // The table is made before the number is taken, or it would take that number for an inherited one.
    TABLE.get();
    let handle = NEXT.fetch_add(1, Relaxed);
    lock(shard(handle)).insert(handle, slot);
    handle
}

/// The object that `handle` names, and its kind.
#[inline]
pub(super) fn find(handle: fw_handle) -> Option<(AnyObject, &'static str)> {
    lock(shard(handle)).get(&handle).map(|slot| (slot.object.clone(), slot.kind))
}

pub(super) fn remove(handle: fw_handle) -> Option<Slot> {
    lock(shard(handle)).remove(&handle)
}

/// The objects that have something to do when the process ends.
pub(super) fn unfinished() -> Vec<(AtExit, AnyObject)> {
    let mut found = Vec::new();
    for shard in &TABLE.get().shards {
        for slot in lock(shard).values() {
            if let Some(at_exit) = slot.at_exit {
                found.push((at_exit, slot.object.clone()));
            }
        }
    }
    found
}

/// Whether a wait on `handle` may go on. It may not once the handle is freed, or while another call is closing it,
/// unless the waiting call itself `closes` it.
pub(super) fn is_usable(handle: fw_handle, closes: bool) -> bool {
    lock(shard(handle)).get(&handle).is_some_and(|slot| closes || slot.closers == 0)
}

pub(super) fn count_closer(handle: fw_handle, change: i32) {
    if let Some(slot) = lock(shard(handle)).get_mut(&handle) {
        slot.closers += change;
    }
}

/// Says whether `handle` is still open.
pub(super) fn add_dependant(handle: fw_handle, future: fw_handle, dependant: Arc<dyn Dependant>) -> bool {
    let mut shard = lock(shard(handle));
    let Some(slot) = shard.get_mut(&handle) else { return false };
    slot.dependants.insert(future, dependant);
    true
}

pub(super) fn remove_dependant(handle: fw_handle, future: fw_handle) {
    let removed = lock(shard(handle)).get_mut(&handle).and_then(|slot| slot.dependants.remove(&future));
    drop(removed);
}

/// Whether `handle` was made by the process that this one was forked from.
pub(super) fn is_inherited(handle: fw_handle) -> bool {
    (FIRST..TABLE.get().first).contains(&handle)
}

/// The error for a handle that is not in the table.
#[cold]
pub(super) fn missing(handle: fw_handle, kind: &str) -> Error {
    if is_inherited(handle) {
        Error::Closed(format!("this {kind} belongs to the process that this one was forked from; make a new one here"))
    } else if (FIRST..NEXT.load(Relaxed)).contains(&handle) {
        Error::Closed(format!("this {kind} is closed: its handle has been freed"))
    } else {
        Error::InvalidArgument(format!("{handle} is not a handle, so it names no {kind}"))
    }
}
