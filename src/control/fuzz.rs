//! Entry points that hand arbitrary bytes to each parser of a peer's input, and panic if a promise breaks.

mod raw_peer;

use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

pub use raw_peer::RawPeer;

use super::handshake::{self, Challenge, Greeter, Greeting};
use super::message::{self, Message, Reply};
use super::session::Connection;
use super::{Core, PeerState, lifecycle, negotiate, receive};
use crate::address::Address;
use crate::config::{Config, Transport};
use crate::registry::fuzz::{Guarded, pair, settings_and_rest, trickle};
use crate::sys::task::block_on;
use crate::sys::{Socket, lock, within};
use crate::transport::Proposal;

struct Fixture {
    core: Arc<Core>,
    segments: Vec<Guarded>,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let config = Config {
        secret: Some("fuzz".into()),
        channel_budget: Some(1 << 20),
        backlog: Some(0),
        device: Some("none".into()),
        ..Config::default()
    };
    let core = super::start("127.0.0.1:0", &config).expect("a node starts");
    let segments = Guarded::all(&core.context.registry);
    Fixture { core, segments }
});

/// An address as a user or a rendezvous gives it.
pub fn fuzz_address(bytes: &[u8]) {
    if let Ok(address) = Address::parse(&String::from_utf8_lossy(bytes)) {
        let again = Address::parse(&address.to_string()).expect("an address reads back");
        assert_eq!(again.endpoints, address.endpoints);
    }
}

/// Both sides of the handshake. Odd settings put a true answer first, so that the rest is an introduction.
pub fn fuzz_handshake(bytes: &[u8]) {
    const SECRET: &[u8] = b"fuzz";
    let (settings, bytes) = settings_and_rest(bytes);
    let nonce = [2; 32];
    if let Some((challenge, rest)) = bytes.split_first_chunk()
        && let (Ok(challenge), Some(verdict)) = (Challenge::decode(challenge), rest.first_chunk())
    {
        assert!(challenge.conclude(SECRET, &nonce, verdict).is_err(), "a listener passed without the secret");
    }
    let challenge = Challenge { node: 1, fingerprint: 2, nonce: [3; 32] };
    let knows_secret = settings % 2 == 1;
    let answer = if knows_secret { challenge.answer(SECRET, &nonce) } else { Vec::new() };
    let mut greeter = Greeter::new(challenge);
    let input = [&answer, bytes].concat();
    let mut rest = &input[..];
    while !rest.is_empty() {
        let wanted = greeter.wanted();
        assert!((1..=handshake::MAX_INTRODUCTION).contains(&wanted));
        let piece = rest.split_off(..wanted.min(rest.len()).min(1 << (settings / 2 % 8))).expect("it is that long");
        match greeter.take(SECRET, piece) {
            Greeting::Incomplete => {}
            Greeting::Refuse(..) => return,
            Greeting::Reply(_) => assert!(knows_secret, "a dialler passed without the secret"),
            Greeting::Done(..) => return assert!(knows_secret),
        }
    }
}

/// Control messages through a session's handler. However it ends, the node must let go of the session.
pub fn fuzz_control(bytes: &[u8]) {
    let Fixture { core, segments } = &*FIXTURE;
    let (settings, bytes) = settings_and_rest(bytes);
    let [is_local, is_ready, is_raw] = [4, 8, 16].map(|bit| settings & bit != 0);
    let (socket, far) = pair();
    let identity = message::Identity { id: !core.context.identity.id, ..core.context.identity.clone() };
    let peer = lifecycle::new_peer(
        core,
        identity,
        Connection { socket, far_end: None, key: [0; 32], dialled: None, is_local },
    );
    let session = &peer.session;
    lock(&core.peers).insert(&peer);
    if is_ready {
        let choice = Proposal::plain(if is_local { Transport::Shm } else { Transport::Tcp });
        negotiate::adopt(&peer, &choice, core.context.registry.table().share().ok());
    }
    if is_raw {
        trickle(&far, bytes, settings, || receive::receive(core, &peer));
    } else {
        let mut rest = bytes;
        while let Some((&len, tail)) = rest.split_first() {
            let body;
            (body, rest) = tail.split_at(tail.len().min(usize::from(len % 128)));
            deliver(core, &peer, &far, body, len >= 128);
        }
    }
    drop(far);
    while !session.has_ended() {
        receive::receive(core, &peer);
    }
    lifecycle::hung_up(&peer);
    // The worker keeps the order of its jobs. After a goodbye it is itself ending the session, and has yet to give
    // itself the fence, so it takes two rounds to be sure.
    for _ in 0..2 {
        let (done, wait) = mpsc::channel();
        core.context.worker.run(move || done.send(()).unwrap_or_default());
        wait.recv().expect("the worker lives");
    }
    assert!(core.peers().iter().all(|left| left.session.token != session.token), "the session was not cut off");
    segments.iter().for_each(Guarded::check);
}

/// Frames one message, so that the fuzzer need not find a length that matches.
fn deliver(core: &Arc<Core>, peer: &Arc<PeerState>, far: &Socket, body: &[u8], with_descriptor: bool) {
    let frame = [&(body.len() as u32 | u32::from(with_descriptor) << 31).to_le_bytes(), body].concat();
    let passed = with_descriptor.then(|| pair().0);
    let _ = far.send_passing(&frame, passed.as_ref().map(AsFd::as_fd));
    receive::receive(core, peer);
    // No call of ours is open, so the handler drops what a look-up would go on to use.
    if let Some(Message::Reply { reply: Ok(Reply::Found(found)), .. }) = message::decode(body) {
        for description in found.into_iter().flatten() {
            if let Ok(Some(target)) = within(Duration::ZERO, || block_on(peer.imports.install("name", description))) {
                assert!(target.meta.is_consistent());
            }
        }
    }
}
