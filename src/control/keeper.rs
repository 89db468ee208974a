//! Keeping a peer's rails in use: opening paths on them, noting their failures, and probing them until they are back.
//!
//! The progress thread calls in here. Whatever must wait for the peer becomes a task of the worker's.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::links::Link;
use super::open::{self, Place, Unopened};
use super::rails::{Bundle, BundleSpec, Group, RailTable, Width};
use super::{PeerState, rejoin};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::rails::Receipt;
use crate::registry::Entry;
use crate::sys::task::block_on;
use crate::sys::{Deadline, thread, within};
use crate::transport::{Domain, Tally};

/// Once a new queue has a path, it waits this long for the others.
const OTHER_PATHS: Duration = Duration::from_millis(100);
/// How long a connect waits for the first probes of the rails beside the one that works.
const OTHER_RAILS: Duration = Duration::from_millis(500);

/// A queue's bundle on the rails of `group`. Its paths are opened in the background.
pub(super) fn new_bundle(
    peer: &Arc<PeerState>,
    table: &Arc<RailTable>,
    queue: u64,
    (group, width): (Group, Width),
    credit: Option<Arc<Entry>>,
    domain: Option<Arc<dyn Domain>>,
) -> Arc<Bundle> {
    let (weak, context) = (Arc::downgrade(peer), Arc::downgrade(&peer.session.context));
    // It is called under the bundle's lock.
    let open_paths = Box::new(move |bundle: Arc<Bundle>| {
        if let (Some(peer), Some(context)) = (weak.upgrade(), context.upgrade()) {
            context.worker.run(move || open_paths(&peer, &bundle));
        }
    });
    let bundle = Bundle::new(&peer.session, table, BundleSpec { queue, group, width, credit, domain, open_paths });
    peer.rails.add(&bundle);
    bundle
}

/// Waits until a new bundle has a path, and a moment longer for the others.
pub(super) async fn wait_for_paths(peer: &Arc<PeerState>, bundle: &Arc<Bundle>) -> Result<()> {
    let session = &peer.session;
    open_paths(peer, bundle);
    let what = || format!("a rail to {} that works", session.name());
    let has_path = || session.check().and_then(|()| Ok(bundle.opened()?.has_path.then_some(())));
    session.context.until(what, has_path).await?;
    let has_all = || Ok((!bundle.opened()?.is_opening).then_some(()));
    briefly(OTHER_PATHS, session.context.until(what, has_all)).await
}

/// Waits for the first probes of a new session's rails. One that takes longer comes up later.
pub(super) async fn try_rails(peer: &Arc<PeerState>, table: &Arc<RailTable>) -> Result<()> {
    let session = &peer.session;
    probe_rails(peer, table, true);
    let is_tried = || session.unless_ended(|| table.is_tried().then_some(()));
    briefly(OTHER_RAILS, session.context.until(|| format!("the rails to {}", session.name()), is_tried)).await
}

async fn briefly(limit: Duration, wait: impl Future<Output = Result<()>>) -> Result<()> {
    match within(limit, || Deadline::after(limit)).apply_to(wait).await {
        Err(Error::Timeout { .. }) => Ok(()),
        outcome => outcome,
    }
}

fn open_paths(peer: &Arc<PeerState>, bundle: &Arc<Bundle>) {
    for (rail, version) in bundle.claim_vacancies() {
        peer.session.context.worker.spawn(open_path(peer.clone(), bundle.clone(), rail, version));
    }
}

async fn open_path(peer: Arc<PeerState>, bundle: Arc<Bundle>, rail: usize, version: u64) {
    let table = peer.rails.table().expect("a bundle has rails");
    let tally = Arc::<Tally>::default();
    let BundleSpec { queue, credit, .. } = &bundle.spec;
    match open::on_rail(&peer, *queue, Place::of(table, rail), credit.clone(), tally.clone()).await {
        Ok(path) => bundle.add_path(rail, version, path, tally),
        Err(Unopened { error, is_undialled }) => {
            let Some(has_path) = bundle.on_failed_open(rail, &error, is_undialled) else { return };
            let is_the_rails = match error.kind() {
                ErrorKind::Exhausted => false,
                // A session that is leaving gives this for every failure, and its queues must still find a rail.
                ErrorKind::PeerLost | ErrorKind::Closed => !has_path,
                _ => true,
            };
            if is_the_rails && peer.session.check_serving().is_ok() {
                change(&peer, rail, version + 1, &error.to_string(), true);
            }
        }
    }
}

/// Moves a rail to `version`, and has the queues leave it or take it up.
pub(super) fn change(peer: &Arc<PeerState>, rail: usize, version: u64, reason: &str, is_ours: bool) {
    let Some(table) = peer.rails.table().filter(|table| table.advance(rail, version, reason, is_ours)) else { return };
    for bundle in peer.rails.bundles().iter().filter(|bundle| bundle.spec.group == table.group_of(rail)) {
        bundle.leave_rail(rail);
        open_paths(peer, bundle);
    }
}

/// Takes the peer's word that it has stopped the far end of a failed path. That shows that the peer lives, and so that
/// the rail is at fault.
pub(super) fn on_receipt(peer: &Arc<PeerState>, queue: u64, rail: usize, receipt: Receipt) {
    let Some(table) = peer.rails.table().filter(|table| rail < table.rails.len()) else { return };
    let Some(bundle) = peer.rails.bundle(queue, table.group_of(rail)) else { return };
    match bundle.on_receipt(rail, receipt) {
        Ok(Some((version, reason))) => {
            change(peer, rail, version + 1, &reason, true);
            open_paths(peer, &bundle);
        }
        Ok(None) => {}
        Err(reason) => peer.session.lose(&reason),
    }
}

/// Whether this host knows of nothing wrong with its own end of a rail.
fn is_own_end_up(peer: &PeerState, table: &RailTable, rail: usize) -> bool {
    match table.rails[rail].link {
        Some(link) => peer.session.context.is_address_up(peer.session.links()[link].near),
        None => table.route.is_port_up(rail),
    }
}

/// Keeps time for a peer's rails. With `news`, some port or interface of this host has just changed, and those are the
/// addresses that have gone down.
pub(super) fn tick(peer: &Arc<PeerState>, elapsed: Duration, news: Option<&[IpAddr]>) {
    let session = &peer.session;
    let Some(table) = peer.rails.table().filter(|_| session.is_settled() && !session.has_ended()) else { return };
    let strands = session.with_socket(|socket| socket.health()).unwrap_or_default();
    let links = session.links();
    if strands.iter().flatten().any(|strand| strand.is_stalled) {
        session.excuse_streams();
    }
    for (rail, version) in table.versions().into_iter().enumerate() {
        let link = table.rails[rail].link.map(|link| links[link]);
        let mut stalled = strands.iter().flatten().filter(|it| it.is_stalled && links.get(it.link) == link.as_ref());
        // A strand stays stalled for a while after its link is back.
        let is_stalled = link.is_some() && stalled.any(|strand| strand.is_news || !table.is_striped());
        // The kernel calls a link down for up to a second after its return. A probe that has passed since knows better.
        let has_just_fallen = |link: Link| news.is_some_and(|fallen| fallen.contains(&link.near));
        let trusts_probe = table.is_striped() && link.is_some_and(|link| !has_just_fallen(link));
        let fault = match trusts_probe || is_own_end_up(peer, table, rail) {
            true => is_stalled.then_some("it has fallen silent"),
            false => Some("its link is down"),
        };
        match fault {
            Some(reason) if version % 2 == 1 => change(peer, rail, version + 1, reason, true),
            None if version % 2 == 0 && !table.is_striped() => change(peer, rail, version + 1, "", true),
            _ => {}
        }
    }
    if session.dialled.is_some() {
        rejoin::mend(peer, table, strands);
    }
    if table.is_striped() {
        tick_striped(peer, table, elapsed, news.is_some());
    }
}

fn tick_striped(peer: &Arc<PeerState>, table: &Arc<RailTable>, elapsed: Duration, has_news: bool) {
    let (session, limit) = (&peer.session, peer.session.context.settings.liveness);
    if session.dialled.is_some() {
        probe_rails(peer, table, has_news);
    }
    if let Some(reasons) = table.outage(limit) {
        session.lose(&format!("no rail has worked for {limit:.1?}, the limit that FARWRITE_LIVENESS sets ({reasons})"));
    }
    for bundle in peer.rails.bundles() {
        match bundle.tick(elapsed, limit) {
            Err(reason) => session.lose(&reason),
            Ok(()) => open_paths(peer, &bundle),
        }
    }
}

fn probe_rails(peer: &Arc<PeerState>, table: &Arc<RailTable>, is_urgent: bool) {
    for rail in 0..table.rails.len() {
        let Some(version) = table.begin_probe(rail, is_urgent) else { continue };
        let task = probe(peer.clone(), table.clone(), rail, version);
        // Connecting a queue pair blocks while the far address does not resolve, and the worker must stay free.
        if table.rails[rail].link.is_some() || !table.route.is_port_up(rail) {
            peer.session.context.worker.spawn(task);
        } else if thread::spawn("farwrite-probe", || block_on(task)).is_err() {
            table.end_probe(rail);
        }
    }
}

async fn probe(peer: Arc<PeerState>, table: Arc<RailTable>, rail: usize, version: u64) {
    let outcome = match is_own_end_up(&peer, &table, rail) {
        true => open::probe(&peer, Place::of(&table, rail)).await.map_err(|error| error.to_string()),
        false => Err("its link is down".into()),
    };
    table.end_probe(rail);
    match outcome {
        Ok(()) => change(&peer, rail, version + 1, "", true),
        Err(reason) if version == 0 && peer.session.check().is_ok() => change(&peer, rail, 2, &reason, true),
        Err(reason) => tracing::debug!(peer = peer.session.name(), rail, reason, "a rail is still down"),
    }
}
