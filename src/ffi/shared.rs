//! A queue or a channel's end that blocking calls and futures share.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use super::handle::{Exclusive, Remains, drop_inside};
use super::line::{Line, Place};
use crate::node::KeepOpen;
use crate::node::steps::{Holder, Steps};
use crate::{Peer, Result};

/// A blocking call holds the value until it returns. A future holds it for one step at a time, and never while it
/// waits.
pub(super) struct Shared<T> {
    pub value: Exclusive<T>,
    /// The futures that have something to post.
    pub line: Line,
    steps: Steps<()>,
    node: KeepOpen,
}

/// One future's access to the value.
pub(super) struct Access<'a, T> {
    value: &'a Exclusive<T>,
    /// Given up when its post is accepted, so that waiting for a result holds up nobody.
    place: Option<Place<'a>>,
}

impl<T: Send> Holder for Access<'_, T> {
    type Held = T;

    fn with<R>(&mut self, step: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.value.try_with(step)
    }

    fn accepted(&mut self) {
        self.place = None;
    }
}

impl<T: Send> Shared<T> {
    /// `steps` are those of `value`, which was opened to `peer`.
    pub fn new(steps: Steps<()>, value: T, peer: &Peer) -> Self {
        Self { value: Exclusive::new(value), line: Line::default(), steps, node: KeepOpen::peer(peer) }
    }

    /// Its async calls. A post gives up `place` when it is accepted.
    pub fn steps<'a>(&'a self, place: Option<Place<'a>>) -> Steps<Access<'a, T>> {
        self.steps.through(Access { value: &self.value, place })
    }

    /// Its async calls, once the futures that were started earlier have posted.
    pub async fn in_turn(&self) -> Result<Steps<Access<'_, T>>> {
        Ok(self.steps(Some(self.turn().await?)))
    }

    /// Waits until the futures that were started earlier have posted.
    pub async fn turn(&self) -> Result<Place<'_>> {
        self.first_in(&self.line, "earlier posts on the same handle to be accepted").await
    }

    /// Joins `line`, and waits to come first. A time-out says that it waited for `what`.
    pub async fn first_in<'a>(&self, line: &'a Line, what: &str) -> Result<Place<'a>> {
        let place = poll_fn(|context| Poll::Ready(line.join(context.waker()))).await;
        let mut time_out = pin!(self.steps.time_out(what));
        let turn = poll_fn(|context| match place.is_first() {
            true => Poll::Ready(Ok(())),
            false => time_out.as_mut().poll(context).map(Err),
        });
        turn.await?;
        Ok(place)
    }

    /// Gives the value to `close`, which must not wait. What remains is the node, if nothing else keeps that open.
    pub fn close_with(self, close: impl FnOnce(T)) -> Option<Remains> {
        close(self.value.into_inner());
        drop_inside(self.node, self.steps)
    }
}
