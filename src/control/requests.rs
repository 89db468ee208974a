//! Answering a peer's calls, each on a thread that may take the time for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::message::{MAX_NAMES, Reply, Request};
use super::session::Answer;
use super::{Core, PeerState};
use crate::error::{Error, Result};
use crate::sys::thread;
use crate::transport::Route;

/// How many calls of one peer may wait for the worker.
const MAX_SLOW_CALLS: usize = 1024;

/// Answers at once if that cannot block. Otherwise it hands the call to another thread.
pub(super) fn serve(core: &Arc<Core>, peer: &Arc<PeerState>, id: u64, request: Request, descriptor: Option<OwnedFd>) {
    let session = &peer.session;
    // A look-up through a device may register memory.
    if let Request::Lookup { names, watch } = &request
        && (names.is_empty() || !session.route().is_some_and(Route::has_device))
        && let Some(found) = peer.exports.look_up_on_host(names, *watch)
    {
        return session.reply(id, found.map(|found| (Reply::Found(found), None)));
    }
    if matches!(request, Request::Names { .. } | Request::Map { .. }) {
        return session.reply(id, answer(core, peer, request, descriptor));
    }
    if Arc::strong_count(&peer.slow_calls) > MAX_SLOW_CALLS {
        return session.reply(id, Err(Error::Exhausted(format!("a peer may have {MAX_SLOW_CALLS} calls unanswered"))));
    }
    let dials = matches!(request, Request::DialBack { .. } | Request::ProbePort { .. });
    let job = {
        let (core, peer, slot) = (core.clone(), peer.clone(), peer.slow_calls.clone());
        move || {
            peer.session.reply(id, answer(&core, &peer, request, descriptor));
            drop(slot);
        }
    };
    // Dialling waits on the peer, as does resolving the address of a port that is cut off, and the worker must wait on
    // none.
    if !dials {
        core.context.worker.run(job);
    } else if let Err(error) = thread::spawn("farwrite-dial", job) {
        session.reply(id, Err(error));
    }
}

fn answer(core: &Core, peer: &PeerState, request: Request, descriptor: Option<OwnedFd>) -> Result<Answer> {
    let context = &core.context;
    let reply = match request {
        Request::Addresses => Reply::Addresses(context.transports.addresses()?),
        Request::Lookup { names, watch } => Reply::Found(peer.exports.look_up(&names, watch)?),
        Request::Names { after } => Reply::Names(context.registry.names(after, MAX_NAMES)?),
        Request::Map { segment } => return Ok((Reply::Done, Some(peer.exports.file_of(segment)?))),
        Request::MapOnGpu { segment, part } => {
            return Ok((Reply::Done, Some(peer.exports.gpu_file_of(segment, part)?)));
        }
        Request::Window { queue } => return peer.windows.open(queue),
        Request::DialBack { socket, link } => {
            peer.data_sockets.dial_back(socket, link)?;
            Reply::Done
        }
        Request::ProbePort { queue, proposal } => {
            return peer.endpoints.open_queue(queue, Some(&proposal), None, core.notices.for_queue(&peer.session));
        }
        Request::OpenPath { queue, rail, proposal, socket } => {
            let socket = socket.map(|socket| peer.data_sockets.claim(socket, descriptor)).transpose()?;
            Reply::Opened { answer: peer.endpoints.open_path(queue, rail, &proposal, socket)?, ring: None }
        }
        Request::Open { queue, proposal, socket, ring } => {
            let socket = socket.map(|socket| peer.data_sockets.claim(socket, descriptor)).transpose()?;
            let proposal = proposal.as_ref();
            let Some(spec) = ring else {
                return peer.endpoints.open_queue(queue, proposal, socket, core.notices.for_queue(&peer.session));
            };
            let opened = peer.endpoints.open_channel(queue, proposal, socket, spec, &peer.mailboxes)?;
            core.jobs.discard_unwanted(peer, spec.tag, spec.scope);
            context.event_of(spec.role).wake();
            context.news().wake();
            return Ok(opened);
        }
    };
    Ok((reply, None))
}
