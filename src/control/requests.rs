//! Answering a peer's calls, each on a thread that may take the time for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::endpoints::Outcome;
use super::message::{MAX_NAMES, Reply, Request};
use super::{Session, dial};
use crate::error::Error;
use crate::memory::Mapping;
use crate::sys::{lock, thread, within};
use crate::transport::Route;

const MAX_SLOW_CALLS: usize = 1024;

const DIAL_BACK_LIMIT: Duration = Duration::from_secs(60);

impl Session {
    pub(super) fn serve(&self, id: u64, request: Request, descriptor: Option<OwnedFd>) {
        let is_quick = match &request {
            Request::Lookup { names, .. } => names.is_empty() || !self.route().is_some_and(Route::has_device),
            other => matches!(other, Request::Names { .. } | Request::Map { .. }),
        };
        if is_quick {
            return self.reply(id, self.answer(request, descriptor));
        }
        let slot = lock(&self.served).slow_calls.clone();
        if Arc::strong_count(&slot) > MAX_SLOW_CALLS + 1 {
            return self.reply(id, Err(Error::Exhausted(format!("a peer may have {MAX_SLOW_CALLS} calls unanswered"))));
        }
        let (session, dials) = (self.arc(), matches!(request, Request::DialBack { .. }));
        let job = move || {
            session.reply(id, session.answer(request, descriptor));
            drop(slot);
        };
        // Dialling waits on the peer, and the worker must wait on none.
        if !dials {
            self.core.worker.run(job);
        } else if let Err(error) = thread::spawn("farwrite-dial", job) {
            self.reply(id, Err(error));
        }
    }

    fn answer(&self, request: Request, descriptor: Option<OwnedFd>) -> Outcome {
        let core = &self.core;
        let reply = match request {
            Request::Addresses => Reply::Addresses(core.transports.addresses()?),
            Request::Lookup { names, watch } => self.lend(&names, watch)?,
            Request::Names { after } => Reply::Names(core.registry.names(after, MAX_NAMES)?),
            Request::Map { segment } => {
                let entry = core.registry.reach(segment).filter(|_| self.is_local);
                let file = entry.and_then(|entry| entry.extent.region.mapping.as_ref().map(Mapping::share));
                return Ok((Reply::Done, Some(file.ok_or_else(|| Error::Protocol("no such memory".into()))??)));
            }
            Request::DialBack { socket } => {
                let to = self.dialled.ok_or_else(|| Error::Protocol("this side did not dial".into()))?;
                self.park(socket, within(DIAL_BACK_LIMIT, || dial::attach(self, to, socket))?);
                Reply::Done
            }
            Request::Open { queue, offer, socket, ring } => return self.open(queue, &offer, socket, ring, descriptor),
        };
        Ok((reply, None))
    }
}
