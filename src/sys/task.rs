//! What futures need where there is no runtime.
//!
//! A call that waits is written once, as a future. Its blocking form is [`block_on`] that future: each wait inside sees
//! from its waker that the thread is the caller's to keep, and blocks in place.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use super::{lock, thread};
use crate::error::{Error, Result};

struct NeverWoken;

impl Wake for NeverWoken {
    fn wake(self: Arc<Self>) {}
}

static BLOCKING: LazyLock<Waker> = LazyLock::new(|| Arc::new(NeverWoken).into());

/// Runs a future of this crate to its end on this thread.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(&BLOCKING)) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("every wait blocks in place under this waker"),
    }
}

/// Whether this future runs under [`block_on`]. If so, nobody can drop or forget it half way.
pub(crate) async fn is_blocking() -> bool {
    poll_fn(|context| Poll::Ready(context.waker().data() == BLOCKING.data())).await
}

/// Lets the executor run its other tasks, in the middle of work that may not wait for a long time.
pub(crate) async fn yield_now() {
    let mut has_yielded = is_blocking().await;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Runs its function when it is dropped, so also when the future that holds it is.
pub(crate) struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> OnDrop<F> {
    pub fn new(action: F) -> Self {
        Self(Some(action))
    }

    pub fn dismiss(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}

/// Awaits `body`, and calls `clean_up` unless that succeeds. An unwind or a drop reaches it as an interruption.
///
/// Unlike an [`OnDrop`], the clean-up may log. See [`finally`](super::finally).
pub(crate) async fn on_failure<T>(body: impl Future<Output = Result<T>>, clean_up: impl Fn(&Error)) -> Result<T> {
    let if_dropped = OnDrop::new(|| clean_up(&Error::Interrupted));
    let mut body = pin!(body);
    let caught = poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| body.as_mut().poll(context))) {
        Ok(poll) => poll.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    });
    let caught = caught.await;
    if_dropped.dismiss();
    match caught {
        Ok(outcome) => outcome.inspect_err(clean_up),
        Err(panic) => {
            clean_up(&Error::Interrupted);
            resume_unwind(panic)
        }
    }
}

/// The end of some work on a thread of its own, which goes on if this is dropped. It is not for [`block_on`].
pub(crate) struct Background(Arc<Mutex<Progress>>);

#[derive(Default)]
struct Progress {
    has_ended: bool,
    waker: Option<Waker>,
}

impl Background {
    pub fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        let progress = Arc::<Mutex<Progress>>::default();
        let shared = progress.clone();
        let report = move || {
            let waker = std::mem::replace(&mut *lock(&shared), Progress { has_ended: true, waker: None }).waker;
            if let Some(waker) = waker {
                waker.wake();
            }
        };
        thread::spawn(name, || super::always_followed_by(work, report))?;
        Ok(Self(progress))
    }
}

impl Future for Background {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut progress = lock(&self.0);
        progress.waker = Some(context.waker().clone());
        if progress.has_ended { Poll::Ready(()) } else { Poll::Pending }
    }
}
