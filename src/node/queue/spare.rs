//! A queue that one call borrows from its peer.

use std::sync::Arc;

use super::QueueHandle;
use crate::control::message::Closing;
use crate::control::{PeerState, open_queue};
use crate::error::{Error, Result};
use crate::node::steps::Steps;

/// A queue that no other call is using. If its call is dropped before it [ends](Self::end), what it has posted goes on.
pub(in crate::node) struct SpareQueue(Option<QueueHandle>);

impl SpareQueue {
    pub async fn take(peer: &Arc<PeerState>) -> Result<Self> {
        let queue = match peer.queues.take_spare().await? {
            Some(queue) => queue,
            None => open_queue(peer).await?,
        };
        Ok(Self(Some(QueueHandle::new(peer, queue))))
    }

    pub fn steps(&mut self) -> Steps<&mut QueueHandle> {
        let handle = self.0.as_mut().expect("it has not ended");
        Steps { session: handle.session.clone(), holder: handle }
    }

    /// Gives the queue back after a flush, or stops it after an error.
    pub fn end(mut self, outcome: Result<()>) -> Result<()> {
        let handle = self.0.take().expect("it ends once");
        match &outcome {
            Ok(()) => handle.peer.queues.keep_spare(handle.queue),
            Err(error) => stop(handle, error.clone()),
        }
        outcome
    }
}

/// The caller is told that this failed, and must not then wait for its delivery.
fn stop(mut handle: QueueHandle, error: Error) {
    if handle.epoch.is_current() {
        handle.stop(error, Closing::Failed);
        handle.peer.queues.remove(&mut handle.queue);
    }
}

impl Drop for SpareQueue {
    fn drop(&mut self) {
        match self.0.take() {
            Some(handle) if std::thread::panicking() => stop(handle, Error::Interrupted),
            Some(mut handle) if handle.epoch.is_current() => {
                handle.set_holding(false);
                handle.peer.queues.keep_spare_when_drained(handle.queue);
            }
            _ => {}
        }
    }
}
