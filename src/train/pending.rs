//! The result of a call that goes on in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::threads::{Monitor, lock};
use crate::control::Context;
use crate::{Error, Node, Result};

/// Takes the error of a call whose handle was dropped before anyone saw it.
pub(crate) type Unseen = Arc<Monitor<Option<Error>>>;

struct Slot<T> {
    outcome: Monitor<Option<Result<T>>>,
    /// It stays set when the outcome is taken.
    is_settled: AtomicBool,
    unseen: Option<Unseen>,
    /// The buffers of a collective that failed.
    returned: Mutex<Option<T>>,
    /// The node whose news the outcome is, once a task waits for it.
    awaited_on: Mutex<Option<Arc<Context>>>,
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if let (Some(Err(error)), Some(unseen)) = (self.outcome.lock().take(), &self.unseen) {
            unseen.lock().get_or_insert(error);
        }
    }
}

/// A call in flight. It goes on with no help from the caller, and also if this handle is dropped.
pub struct Pending<T> {
    slot: Option<Arc<Slot<T>>>,
    /// The slot, once an error has been taken from it.
    failed: Option<Arc<Slot<T>>>,
    node: Node,
    what: Arc<str>,
}

impl<T> Pending<T> {
    pub(crate) fn new(node: &Node, what: &Arc<str>, unseen: Option<Unseen>) -> (Promise<T>, Self) {
        let slot = Arc::new(Slot {
            outcome: Monitor::new(None),
            is_settled: AtomicBool::new(false),
            unseen,
            returned: Mutex::default(),
            awaited_on: Mutex::default(),
        });
        (Promise(Some(slot.clone())), Self { slot: Some(slot), failed: None, node: node.clone(), what: what.clone() })
    }

    /// Waits for the call's result, which it gives once. If the wait itself times out, it can be tried again.
    pub fn wait(&mut self) -> Result<T> {
        self.wait_for_outcome()?
    }

    pub(crate) fn wait_for_outcome(&mut self) -> Result<Result<T>> {
        let taken = || Error::InvalidArgument("the result of this call has already been taken".into());
        let outcome = self.slot.as_ref().ok_or_else(taken)?.outcome.wait(&self.node, &self.what, Option::take)?;
        self.failed = self.slot.take().filter(|_| outcome.is_err());
        Ok(outcome)
    }

    /// The buffers of a collective whose error [`wait`](Self::wait) has given. Any other call has none.
    pub fn take_back(&mut self) -> Option<T> {
        lock(&self.failed.take()?.returned).take()
    }

    /// [`wait`](Self::wait) as a future. If it is dropped, the result stays.
    pub async fn wait_async(&mut self) -> Result<T> {
        self.done().await?;
        self.wait()
    }

    /// Waits until [`wait`](Self::wait) would return at once.
    pub(crate) fn done(&self) -> impl Future<Output = Result<()>> + use<T> {
        let (slot, context, what) = (self.slot.clone(), self.node.context().clone(), self.what.clone());
        async move {
            let Some(slot) = slot else { return Ok(()) };
            context.reactor.epoch.check()?;
            *lock(&slot.awaited_on) = Some(context.clone());
            let is_done = || slot.is_settled.load(SeqCst);
            context.until(|| what.to_string(), || Ok(is_done().then_some(()))).await
        }
    }

    /// A second handle for [`done`](Self::done), for use while another thread waits on this one, and its node.
    #[cfg(feature = "ffi")]
    pub(crate) fn observer(&self) -> (Self, &Node) {
        (Self { slot: self.slot.clone(), failed: None, node: self.node.clone(), what: self.what.clone() }, &self.node)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.as_ref().is_none_or(|slot| slot.outcome.lock().is_some())
    }
}

impl<T: Send + 'static> IntoFuture for Pending<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.wait_async().await })
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("what", &self.what).field("done", &self.is_done()).finish()
    }
}

/// The other end of a [`Pending`]. Dropping it fails the call.
pub(crate) struct Promise<T>(Option<Arc<Slot<T>>>);

impl<T> Promise<T> {
    pub fn keep(mut self, outcome: Result<T>) {
        self.settle(|| outcome);
    }

    /// For a call whose result is the `buffers` that it was given.
    pub fn give_back(self, buffers: T, outcome: Result<()>) {
        match (outcome, &self.0) {
            (Err(error), Some(slot)) => {
                *lock(&slot.returned) = Some(buffers);
                self.keep(Err(error));
            }
            (outcome, _) => self.keep(outcome.map(|()| buffers)),
        }
    }

    fn settle(&mut self, outcome: impl FnOnce() -> Result<T>) {
        if let Some(slot) = self.0.take() {
            slot.outcome.change(|place| *place = Some(outcome()));
            slot.is_settled.store(true, SeqCst);
            if let Some(context) = &*lock(&slot.awaited_on) {
                context.news().wake();
            }
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.settle(|| Err(Error::Closed("the call was given up before it had a result".into())));
    }
}
