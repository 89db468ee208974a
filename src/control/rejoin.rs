//! The dialler's part in keeping the control connection on links that work. [`socket`](super::socket) has the protocol.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::PeerState;
use super::dialler::{Dialler, Miss};
use super::message::{Attachment, Rejoin};
use super::rails::RailTable;
use super::socket::{Health, SLOTS};

/// A link that gives no answer in this time is dialled afresh, which is sooner than TCP would try again.
const ATTEMPT: Duration = Duration::from_secs(1);

/// Replaces each strand that is on a dead link. With several rails, it keeps a second one on another link.
pub(super) fn mend(peer: &Arc<PeerState>, table: &RailTable, strands: [Option<Health>; SLOTS]) {
    let links = peer.session.links();
    let first_rail = table.rails.len() - links.len();
    let is_up = |link: usize| table.if_up(first_rail + link).is_some();
    for (slot, strand) in strands.into_iter().enumerate().take(if table.is_striped() { SLOTS } else { 1 }) {
        let other = strands[1 - slot].filter(|other| !other.is_stalled);
        let is_shared = |link: usize| other.is_some_and(|other| links[other.link] == links[link]);
        // Links that are equally good take turns.
        let turn = peer.rejoins.load(SeqCst) as usize;
        let in_turn = (0..links.len()).map(|step| (turn + step) % links.len());
        let Some(link) = in_turn.min_by_key(|&link| (!is_up(link), is_shared(link))) else { return };
        let is_apart = is_up(link) && !is_shared(link);
        let is_needed = match strand {
            None => is_apart,
            Some(strand) if strand.is_stalled || !is_up(strand.link) => true,
            Some(strand) => slot > 0 && is_shared(strand.link) && is_apart,
        };
        if is_needed && !peer.is_rejoining[slot].swap(true, SeqCst) {
            let rejoin = Rejoin { slot, link, generation: peer.rejoins.fetch_add(1, SeqCst) + 1 };
            peer.session.context.worker.spawn(dial(peer.clone(), rejoin));
        }
    }
}

async fn dial(peer: Arc<PeerState>, rejoin: Rejoin) {
    let session = &peer.session;
    let mut dialler = Dialler::for_session(session, ATTEMPT);
    let added = match dialler.attach(session, rejoin.link, Attachment::Control(rejoin)).await {
        Ok(socket) => session.with_socket(|control| control.add_strand(socket, rejoin)).transpose().map_err(Miss::from),
        Err(miss) => Err(miss),
    };
    peer.is_rejoining[rejoin.slot].store(false, SeqCst);
    let Rejoin { slot, link, .. } = rejoin;
    match added {
        Ok(_) => tracing::debug!(peer = session.name(), slot, link, "made a new control connection"),
        Err(miss) => tracing::debug!(peer = session.name(), slot, link, %miss, "cannot make a control connection"),
    }
}
