//! Getting a session with the node at an address. Its caller drives all of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dialler::{Dialler, Miss};
use super::handshake::{self, Challenge};
use super::listener::local_name;
use super::message::{Key, Message};
use super::session::{Connection, Event};
use super::{Core, PeerState, Session, address, lifecycle, negotiate};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::task::OnDrop;
use crate::sys::{Deadline, Socket, detached, lock, random};

const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long past its deadline a dial waits for the last step of a connection that is made.
const LAST_STEP: Duration = Duration::from_millis(200);

/// What the caller knows of the node that it connects to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Callee {
    /// It may not be up yet.
    Awaited,
    /// It has been up, so a refusal means that it has gone. If it called this node first, that session is the answer.
    Known,
    /// It has been up, and a session that has ended will not do.
    Present,
}

/// The outcome of one attempt. `None` means that some other call is making the session.
type Attempt = Result<Option<Arc<PeerState>>, Miss>;

struct Connector<'a> {
    core: &'a Arc<Core>,
    dialler: Dialler<'a>,
    address: &'a Address,
    /// The id of the node there, once it is known.
    node: Option<u64>,
}

pub(crate) async fn connect(core: &Arc<Core>, text: &str, callee: Callee) -> Result<Arc<PeerState>> {
    dial(core, text, callee).await.inspect_err(|error| tracing::info!(%error, "could not connect"))
}

async fn dial(core: &Arc<Core>, text: &str, callee: Callee) -> Result<Arc<PeerState>> {
    let address = Address::parse(text)?;
    if address.endpoints.iter().any(|endpoint| endpoint.port == 0) {
        return Err(Error::InvalidArgument(format!("cannot connect to {text:?}: port 0 is for listening")));
    }
    let dialler = Dialler::new(&core.context, address.to_string());
    Connector { core, dialler, address: &address, node: address.node }.run(callee).await
}

impl Connector<'_> {
    async fn run(mut self, callee: Callee) -> Result<Arc<PeerState>> {
        let context = &self.core.context;
        let is_known = callee == Callee::Known;
        let deadline = self.dialler.deadline;
        let began = Instant::now();
        let mut pause = Duration::from_millis(1);
        let mut problem = "no answer".to_owned();
        loop {
            context.check_running()?;
            if let Some(peer) = self.existing(is_known).await? {
                return Ok(peer);
            }
            self.dialler.started = Instant::now();
            let is_gone = match deadline.apply_to(self.attempt()).await {
                Ok(Some(peer)) => return Ok(peer),
                Ok(None) => false,
                Err(Miss::Fatal(error)) => return Err(error),
                Err(Miss::Absent(reason)) => {
                    problem = reason;
                    true
                }
                Err(Miss::Retry(reason)) => {
                    problem = reason;
                    began.elapsed() > context.settings.liveness
                }
            };
            // Its own call may have won over ours, and it may even have left since.
            let has_come_and_gone = callee == Callee::Awaited && is_gone && self.node.is_some();
            if let Some(peer) = self.existing(is_known || has_come_and_gone).await? {
                return Ok(peer);
            }
            let text = &self.dialler.text;
            if is_gone && callee != Callee::Awaited {
                let peer = format!("the node at {text}");
                return Err(Error::PeerLost { peer, reason: problem, peer_id: self.node, rank: None });
            }
            // Ranks that start together should not retry together.
            let jitter = pause.mul_f32(f32::from(random::<1>()?[0]) / 255.0);
            let what = || format!("a connection to {text} ({problem})");
            context.reactor.pause(deadline, (pause + jitter) / 2, what).await?;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// The peer that this node already has there, once its route is settled. One that has left counts if `even_ended`.
    async fn existing(&self, even_ended: bool) -> Result<Option<Arc<PeerState>>> {
        let Some(peer) = self.find(even_ended) else { return Ok(None) };
        let session = &peer.session;
        let settled = || Ok((session.is_settled() || session.has_ended()).then_some(()));
        let what = || format!("{} to choose a transport", session.name());
        self.dialler.deadline.apply_to(session.context.until(what, settled)).await?;
        Ok(session.is_settled().then_some(peer))
    }

    fn find(&self, even_ended: bool) -> Option<Arc<PeerState>> {
        let matches = |session: &Session| match self.node {
            Some(id) => session.identity.id == id,
            None => even_ended && session.identity.address == self.dialler.text,
        };
        let peers = lock(&self.core.peers);
        let mut found = match self.node {
            Some(id) => peers.live.get(&id).cloned(),
            None => peers.live.values().find(|peer| matches(&peer.session)).cloned(),
        };
        if found.is_none() && even_ended {
            found = peers.departed(matches);
        }
        drop(peers);
        found.filter(|peer| even_ended || peer.session.is_open())
    }

    async fn attempt(&mut self) -> Attempt {
        let own = &self.core.context.identity;
        let address = self.address;
        let dialler = &self.dialler;
        if address.node.map_or(dialler.text == own.address, |id| id == own.id) {
            self.node = Some(own.id);
            return self.introduce_to_self().await;
        }
        let (mut places, mut unresolved) = (Vec::new(), None);
        for endpoint in &address.endpoints {
            match address::resolve(endpoint, &self.core.context.reactor, dialler.deadline).await? {
                Ok(found) => places.extend(found),
                Err(reason) => unresolved = Some(reason),
            }
        }
        if let Some(reason) = unresolved.filter(|_| places.is_empty()) {
            return Err(Miss::Absent(reason));
        }
        // Hosts often share an address, such as that of a container bridge, which then leads to the wrong node.
        let advertised = handshake::fingerprint(&dialler.text);
        let judge = |challenge: &Challenge| match address.node {
            Some(id) => (id == challenge.node).then_some(true),
            None => Some(address.endpoints.len() == 1 || challenge.fingerprint == advertised),
        };
        let candidates: Vec<_> = places.iter().map(|&place| place.into()).collect();
        let remote = dialler.race(&candidates, judge).await?;
        let id = remote.challenge.node;
        let dialled = Some(places[remote.index]);
        self.node = Some(id);
        if id == own.id {
            return self.introduce_to_self().await;
        }
        let (key, socket, is_local) = match self.reach_locally(id).await? {
            Some((key, socket)) => (key, socket, true),
            None => (dialler.authenticate(&remote.socket, &remote.challenge).await?, remote.socket, false),
        };
        let introduce = async {
            match dialler.introduce(&socket, &Message::Hello(own.clone())).await? {
                Message::Welcome(mut identity) if identity.id == id => {
                    identity.age.at = dialler.started;
                    let connection = Connection { socket, far_end: None, key, dialled, is_local };
                    Ok(lifecycle::new_peer(self.core, identity, connection))
                }
                _ => Err(Miss::Retry("it is still busy with another connection to this node".into())),
            }
        };
        self.as_only_dialler(id, introduce).await
    }

    /// A connection to node `id` on its Unix socket, if it is on this host and both sides offer that.
    async fn reach_locally(&self, id: u64) -> Result<Option<(Key, Socket)>, Miss> {
        let (true, Ok(name)) = (self.core.context.offers_shm, local_name(id)) else {
            return Ok(None);
        };
        let is_own = |challenge: &Challenge| challenge.node == id && challenge.fingerprint == handshake::LOCAL;
        match self.dialler.race(&[name], |challenge| is_own(challenge).then_some(true)).await {
            Ok(local) => Ok(Some((self.dialler.authenticate(&local.socket, &local.challenge).await?, local.socket))),
            Err(Miss::Absent(_)) => Ok(None),
            Err(miss) => Err(miss),
        }
    }

    async fn introduce_to_self(&self) -> Attempt {
        let context = &self.core.context;
        let introduce = async {
            let (socket, far_end) =
                Socket::pair().map_err(|cause| Error::os("connect a node to itself", "socketpair", cause))?;
            let dialled = Some(address::from_here(context.bound));
            let is_local = context.offers_shm;
            let connection = Connection { socket, far_end: Some(far_end), key: random()?, dialled, is_local };
            Ok(lifecycle::new_peer(self.core, context.identity.clone(), connection))
        };
        self.as_only_dialler(context.identity.id, introduce).await
    }

    /// Makes a peer with `make` and settles its route, unless there is or will be another for node `id`.
    async fn as_only_dialler(&self, id: u64, make: impl Future<Output = Result<Arc<PeerState>, Miss>>) -> Attempt {
        if !self.begin_dialling(id) {
            return Ok(None);
        }
        let dialling = OnDrop::new(|| {
            if self.core.context.reactor.epoch.is_current() {
                lock(&self.core.peers).dialling.remove(&id);
            }
        });
        let peer = make.await?;
        dialling.dismiss();
        self.end_dialling(&peer)?;
        lifecycle::start(&peer);
        let settled = async {
            negotiate::choose(&peer).await?;
            wait_for_route(&peer.session).await
        };
        match settled.await {
            Ok(()) => Ok(Some(peer)),
            Err(error) if error.kind() == ErrorKind::PeerLost => Err(Miss::Retry(error.to_string())),
            Err(error) => Err(Miss::Fatal(error)),
        }
    }

    fn begin_dialling(&self, id: u64) -> bool {
        let mut peers = lock(&self.core.peers);
        !peers.live.contains_key(&id) && peers.dialling.insert(id)
    }

    /// Puts the peer that was made in the node's table.
    fn end_dialling(&self, peer: &Arc<PeerState>) -> Result<()> {
        let mut peers = lock(&self.core.peers);
        peers.dialling.remove(&peer.session.identity.id);
        // Under the lock, so that a close either finds this peer or has refused it.
        self.core.context.check_running()?;
        let replaced = peers.insert(peer);
        drop(peers);
        if let Some(replaced) = replaced {
            replaced.session.apply(Event::PeerGone("it has connected again".into()));
        }
        Ok(())
    }
}

async fn wait_for_route(session: &Session) -> Result<()> {
    let settled = || session.unless_ended(|| session.is_settled().then_some(()));
    let wait = || session.context.until(|| format!("{} to answer", session.name()), settled);
    let Err(error) = wait().await else { return Ok(()) };
    // The peer already uses the session. Its answer is on its way, and a caller that gave up now would never find the
    // messages of a peer that then leaves.
    let last_step = detached(LAST_STEP, || Deadline::after(LAST_STEP));
    if error != Error::Interrupted && last_step.apply_to(wait()).await.is_ok() { Ok(()) } else { Err(error) }
}
