//! The table of handles. Numbers are never used twice, so a stale one is always known for what it is.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Once, TryLockError};
use std::time::Duration;

use super::arguments::{give, required};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status, in_background, watch};
use crate::memory::heap;
use crate::sys::fork::{self, Epoch};
use crate::sys::{lock, thread};
use crate::{Config, Deadline, Error, Result};

/// Names an object until it is given to `fw_free`. It is never 0, and any thread may use it.
pub type fw_handle = u64;

/// What a handle can name.
pub(super) trait Object: Send + Sync + 'static {
    /// What errors call it: "queue".
    const KIND: &'static str;
    /// Whether dropping it may wait for a peer, as dropping anything that keeps a node open may.
    const MAY_BLOCK_IN_DROP: bool = true;
    /// Saves what it holds when the process ends with its handle open. Nodes see to themselves.
    const AT_EXIT: Option<fn(&Self)> = None;
}

/// A value of which a forked child gets a new one. The parent's is never touched there, for it may be locked.
pub(super) struct PerProcess<T>(AtomicPtr<(Epoch, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from the box below, which is never freed.
            match unsafe { seen.as_ref() } {
                Some((epoch, value)) if epoch.is_current() => return value,
                _ => {
                    let fresh = Box::into_raw(Box::new((Epoch::now(), T::default())));
                    let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
                }
            }
        }
    }
}

struct Slot {
    object: Arc<dyn Any + Send + Sync>,
    kind: &'static str,
    may_block: bool,
    at_exit: Option<fn(&dyn Any)>,
    /// How many calls are closing it now.
    closers: i32,
}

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

/// Makes a handle for `object`.
pub(super) fn insert<T: Object>(object: T) -> fw_handle {
    share(Arc::new(object))
}

/// Makes a handle for an object that may have others.
pub(super) fn share<T: Object>(object: Arc<T>) -> fw_handle {
    // First, so that a new table does not take this number for an inherited one.
    TABLE.get();
    let handle = NEXT.fetch_add(1, Relaxed);
    let at_exit = T::AT_EXIT.map(|_| -> fn(&dyn Any) {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| fork::at_exit(finish_all));
        |object| T::AT_EXIT.zip(object.downcast_ref()).into_iter().for_each(|(finish, object)| finish(object))
    });
    let slot = Slot { object, kind: T::KIND, may_block: T::MAY_BLOCK_IN_DROP, at_exit, closers: 0 };
    lock(shard(handle)).insert(handle, slot);
    handle
}

/// Runs the [`Object::AT_EXIT`] of every open handle.
pub(super) extern "C" fn finish_all() {
    let unfinished = |slot: &Slot| Some((slot.at_exit?, slot.object.clone()));
    let objects: Vec<_> = TABLE
        .get()
        .shards
        .iter()
        .flat_map(|shard| lock(shard).values().filter_map(unfinished).collect::<Vec<_>>())
        .collect();
    // The exiting thread has lost its thread-locals by now.
    let finish = move || objects.iter().for_each(|(finish, object)| finish(&**object));
    let _ = thread::spawn("farwrite-close", finish).map(std::thread::JoinHandle::join);
}

/// Checks `out`, makes an object, and stores its handle there.
pub(super) fn create<T: Object>(out: Option<&mut fw_handle>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    create_if_any(out, || make().map(Some))
}

/// As [`create`], with 0 for `None`.
pub(super) fn create_if_any<T: Object>(
    out: Option<&mut fw_handle>,
    make: impl FnOnce() -> Result<Option<T>>,
) -> Result<()> {
    let out = required(out, "the place for the new handle")?;
    *out = 0;
    *out = make()?.map_or(0, insert);
    Ok(())
}

/// The object that `handle` names. It lives on if the handle is freed meanwhile.
#[inline]
pub(super) fn get<T: Object>(handle: fw_handle) -> Result<Arc<T>> {
    let found = lock(shard(handle)).get(&handle).map(|slot| (slot.object.clone(), slot.kind));
    let (object, kind) = found.ok_or_else(|| missing(handle, T::KIND))?;
    watch(handle);
    object.downcast().map_err(|_| Error::InvalidArgument(format!("handle {handle} is a {kind}, not a {}", T::KIND)))
}

/// Whether a wait on it may go on: it has not been freed, and unless that call `closes` it, none is closing it.
pub(super) fn is_usable(handle: fw_handle, closes: bool) -> bool {
    lock(shard(handle)).get(&handle).is_some_and(|slot| closes || slot.closers == 0)
}

pub(super) fn count_closer(handle: fw_handle, change: i32) {
    lock(shard(handle)).entry(handle).and_modify(|slot| slot.closers += change);
}

fn is_inherited(handle: fw_handle) -> bool {
    (FIRST..TABLE.get().first).contains(&handle)
}

#[cold]
fn missing(handle: fw_handle, kind: &str) -> Error {
    if is_inherited(handle) {
        Error::Closed(format!("this {kind} belongs to the process that this one was forked from; make a new one here"))
    } else if (FIRST..NEXT.load(Relaxed)).contains(&handle) {
        Error::Closed(format!("this {kind} is closed: its handle has been freed"))
    } else {
        Error::InvalidArgument(format!("{handle} is not a handle, so it names no {kind}"))
    }
}

/// Ends `handle`, and drops its object unless a call is using it.
pub(super) fn remove(handle: fw_handle) -> Result<()> {
    let slot = lock(shard(handle)).remove(&handle);
    match slot {
        Some(slot) if slot.may_block => in_background(move || drop(slot)),
        None if !is_inherited(handle) => Err(missing(handle, "object")),
        _ => Ok(()),
    }
}

/// Frees a handle of any kind. Calls that are waiting on it in other threads end with `FW_CLOSED`.
///
/// A queue or a sender first delivers what was posted, for as long as the peer is taking it. A node closes when its
/// last job, node, pool, peer, queue and channel handle is freed. Freeing a segment's handle does not release its name.
#[unsafe(no_mangle)]
pub extern "C" fn fw_free(handle: fw_handle) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || remove(handle))
}

/// An object whose methods take `&mut self`. Threads take turns, and waiting for a turn is a wait like any other.
pub(super) struct Exclusive<T> {
    value: Mutex<T>,
    user: AtomicUsize,
}

impl<T> Exclusive<T> {
    pub const fn new(value: T) -> Self {
        Self { value: Mutex::new(value), user: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        self.with_or(None, body)
    }

    /// Gives `if_busy`, if there is one, instead of waiting for another thread.
    #[inline]
    pub fn with_or<R>(&self, if_busy: Option<R>, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        // SAFETY: it has no preconditions.
        let this_thread = unsafe { libc::pthread_self() } as usize;
        let mut deadline = None;
        let mut value = loop {
            match self.value.try_lock() {
                Ok(value) => break value,
                Err(TryLockError::Poisoned(_)) => return Err(Error::Closed("an earlier call on this panicked".into())),
                Err(TryLockError::WouldBlock) if self.user.load(Relaxed) == this_thread => {
                    let reason = "this is in use by the call that a signal handler or a callback has interrupted";
                    return Err(Error::InvalidArgument(reason.into()));
                }
                Err(TryLockError::WouldBlock) => {}
            }
            if let Some(busy) = if_busy {
                return Ok(busy);
            }
            deadline
                .get_or_insert_with(|| Deadline::after(Config::DEFAULT_TIMEOUT))
                .pause(Duration::from_micros(200), || "another thread's call on the same handle to end".into())?;
        };
        self.user.store(this_thread, Relaxed);
        let outcome = body(&mut value);
        self.user.store(0, Relaxed);
        outcome
    }
}

/// Bytes or text that a call returns. A NUL follows them.
pub(super) struct Blob(Vec<u8>);

impl Object for Blob {
    const KIND: &'static str = "blob";
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Blob {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let mut bytes = bytes.into();
        bytes.push(0);
        Self(bytes)
    }

    /// For bytes of which there may be more than memory holds.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut copy = Vec::new();
        heap::reserve(&mut copy, bytes.len() + 1)?;
        copy.extend_from_slice(bytes);
        Ok(Self::new(copy))
    }

    /// Strings that hold no NUL, each followed by one.
    pub fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::new(items.into_iter().fold(String::new(), |all, item| all + item.as_ref() + "\0"))
    }
}

/// Shows the bytes of a blob, which are valid until it is freed. `size` may be NULL.
///
/// A NUL that `size` does not count follows them, so text is a C string. In a list, each string ends with a NUL.
/// Copy numbers out with `memcpy`, for they may not be aligned.
#[unsafe(no_mangle)]
pub extern "C" fn fw_blob_view(
    blob: fw_handle,
    data: Option<&mut *const c_void>,
    size: Option<&mut usize>,
) -> fw_status {
    call(|| {
        let bytes = &get::<Blob>(blob)?.0;
        *required(data, "data")? = bytes.as_ptr().cast();
        give(size, bytes.len() - 1);
        Ok(())
    })
}
