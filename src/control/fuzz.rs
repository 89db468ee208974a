//! Entry points that hand arbitrary bytes to each parser of a peer's input, and panic if a promise breaks.

mod raw_peer;

use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

pub use raw_peer::RawPeer;

use super::handshake::{self, Challenge, Greeter, Greeting};
use super::message::{self, Choice, Message, Reply};
use super::session::Connection;
use super::{Core, Session};
use crate::address::Address;
use crate::config::Config;
use crate::memory::{Access, Extent, Span, SpanMut};
use crate::protocol::channel::ring::{Layout, Reader};
use crate::reactor::Reactor;
use crate::registry::{self, Atomic, DType, Entry, Meta, Registry};
use crate::sys::{Socket, lock, within};
use crate::transport::{Action, Atomics, CompletionPoint, Operation, Target, stream};

/// An input is cut to this, which a new socket takes whole.
const MAX_INPUT: usize = 16 << 10;
const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;

/// Takes the first byte of an input as its settings.
fn settings_and_rest(bytes: &[u8]) -> (u8, &[u8]) {
    bytes[..bytes.len().min(MAX_INPUT)].split_first().map_or((0, &[]), |(&settings, rest)| (settings, rest))
}

fn meta(bytes: usize, read_only: bool) -> Meta {
    Meta { dtype: DType::Bytes, shape: vec![bytes], bytes, counters: 16, read_only }
}

/// A published segment between bytes that nothing may change.
struct Guarded {
    entry: Arc<Entry>,
    surroundings: Extent,
}

impl Guarded {
    fn new(registry: &Registry, name: &str, len: usize, read_only: bool) -> Self {
        let surroundings = Extent::adopt(vec![UNTOUCHED; len + 2 * GUARD], Access::Everyone);
        let extent = surroundings.narrow(surroundings.span().part(GUARD, len)).expect("it lies inside");
        let request = registry::Publication {
            name,
            meta: meta(len, read_only),
            any_shape: false,
            address: None,
            atomic_unit: None,
        };
        Self { entry: registry.publish(request, |_| Ok(extent)).expect("the name is new"), surroundings }
    }

    /// One of each kind that the responder treats differently.
    fn all(registry: &Registry) -> Vec<Self> {
        [("a", 64, false), ("b", 64, true), ("c", 0, false), ("d", stream::SMALL + 8, false)]
            .map(|(name, len, read_only)| Self::new(registry, name, len, read_only))
            .into()
    }

    fn check(&self) {
        let mut bytes = Vec::new();
        self.surroundings.span().append_to(&mut bytes);
        if !self.entry.meta.read_only {
            bytes.drain(GUARD..bytes.len() - GUARD);
        }
        assert!(bytes.iter().all(|&byte| byte == UNTOUCHED), "a write escaped from {:?}", self.entry.name);
    }
}

struct Fixture {
    core: Arc<Core>,
    segments: Vec<Guarded>,
    /// No thread serves it, so an input takes the same path each time.
    reactor: Arc<Reactor>,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let config = Config {
        secret: Some("fuzz".into()),
        channel_budget: Some(1 << 20),
        backlog: Some(0),
        device: Some("none".into()),
        ..Config::default()
    };
    let core = Core::start("127.0.0.1:0", &config).expect("a node starts");
    let segments = Guarded::all(&core.registry);
    let mapped =
        registry::Publication { name: "e", meta: meta(8, false), any_shape: false, address: None, atomic_unit: None };
    core.registry.publish(mapped, |_| core.registry.alloc(8, false)).expect("the name is new");
    Fixture { core, segments, reactor: Reactor::new(Duration::ZERO).expect("a reactor starts") }
});

fn pair() -> (Socket, Socket) {
    Socket::pair().expect("no input has leaked descriptors")
}

/// Sends `bytes` in pieces of a size that `settings` chooses, and calls `serve` after each.
fn trickle(socket: &Socket, bytes: &[u8], settings: u8, mut serve: impl FnMut()) {
    for piece in bytes.chunks([MAX_INPUT, 7, 41, 300][usize::from(settings % 4)]) {
        if socket.send_whole(piece).is_err() {
            return;
        }
        serve();
    }
}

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
    let ((settings, bytes), nonce) = (settings_and_rest(bytes), [2; 32]);
    if let Some((challenge, rest)) = bytes.split_first_chunk()
        && let (Ok(challenge), Some(verdict)) = (Challenge::decode(challenge), rest.first_chunk())
    {
        assert!(challenge.conclude(SECRET, &nonce, verdict).is_err(), "a listener passed without the secret");
    }
    let (challenge, knows_secret) = (Challenge { node: 1, fingerprint: 2, nonce: [3; 32] }, settings % 2 == 1);
    let answer = if knows_secret { challenge.answer(SECRET, &nonce) } else { Vec::new() };
    let (mut greeter, input) = (Greeter::new(challenge), [&answer, bytes].concat());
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
    let (Fixture { core, segments, .. }, (settings, bytes)) = (&*FIXTURE, settings_and_rest(bytes));
    let [is_local, is_ready, is_raw] = [4, 8, 16].map(|bit| settings & bit != 0);
    let (socket, far) = pair();
    let peer = message::Identity { id: !core.identity.id, ..core.identity.clone() };
    let session = Session::new(core, peer, Connection { socket, far_end: None, key: [0; 32], dialled: None, is_local });
    lock(&core.peers).insert(&session);
    if is_ready {
        let choice = if is_local { Choice::Shm } else { Choice::Tcp { fallback: None } };
        session.on_choice(choice, core.registry.table().share().ok());
    }
    if is_raw {
        trickle(&far, bytes, settings, || session.on_ready());
    } else {
        let mut rest = bytes;
        while let Some((&len, tail)) = rest.split_first() {
            let body;
            (body, rest) = tail.split_at(tail.len().min(usize::from(len % 128)));
            deliver(&session, &far, body, len >= 128);
        }
    }
    drop(far);
    while !session.has_ended() {
        session.on_ready();
    }
    session.hung_up();
    // The fence and the cut-off are with the worker by now, and it keeps their order.
    let (done, wait) = mpsc::channel();
    core.worker.run(move || done.send(()).unwrap_or_default());
    wait.recv().expect("the worker lives");
    assert!(core.sessions().iter().all(|left| left.token != session.token), "the session was not cut off");
    segments.iter().for_each(Guarded::check);
}

/// Frames one message, so that the fuzzer need not find a length that matches.
fn deliver(session: &Session, far: &Socket, body: &[u8], with_descriptor: bool) {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    let frame = [&(body.len() as u32 | u32::from(with_descriptor) << 31).to_le_bytes(), body].concat();
    let passed = with_descriptor.then(|| pair().0);
    let rights = passed.as_ref().map(|socket| [socket.as_fd()]);
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    rights.as_ref().map(|rights| ancillary.push(SendAncillaryMessage::ScmRights(rights)));
    let _ = sendmsg(far, &[std::io::IoSlice::new(&frame)], &mut ancillary, SendFlags::NOSIGNAL);
    session.on_ready();
    // No call of ours is open, so the handler drops what a look-up would go on to use.
    if let Some(Message::Reply { reply: Ok(Reply::Found(found)), .. }) = message::decode(body) {
        for description in found.into_iter().flatten() {
            if let Ok(Some(target)) = within(Duration::ZERO, || session.install("name", description)) {
                assert!(target.meta.is_consistent());
            }
        }
    }
}

/// A stream's commands, against segments 1 to 5.
pub fn fuzz_commands(bytes: &[u8]) {
    let (Fixture { core, segments, reactor }, (settings, bytes)) = (&*FIXTURE, settings_and_rest(bytes));
    let (socket, far) = pair();
    let responder = stream::Responder::new(socket, reactor, core.registry.clone(), Duration::from_secs(1))
        .expect("a stream starts");
    let mut replies = vec![0; 64 << 10];
    trickle(&far, bytes, settings, || {
        reactor.drive();
        let _ = far.receive_span(SpanMut::new(&mut replies));
    });
    drop(responder);
    segments.iter().for_each(Guarded::check);
}

/// A stream's replies, to reads, an atomic and a flush that are under way.
pub fn fuzz_replies(bytes: &[u8]) {
    let (Fixture { segments, reactor, .. }, (settings, bytes)) = (&*FIXTURE, settings_and_rest(bytes));
    let ((socket, far), local) = (pair(), &*segments[0].entry);
    let credit = (settings & 4 != 0).then(|| segments[2].entry.clone());
    let liveness = stream::Liveness { interval: Duration::from_secs(1), limit: Duration::MAX, outage: Arc::default() };
    let poster = stream::Poster::new(socket, reactor, credit, liveness).expect("a stream starts");
    let target = Target {
        id: 1,
        session: crate::reactor::new_token(),
        name: "target".into(),
        meta: meta(64, false),
        address: 0,
        remote_key: 0,
        first_counter: 0,
        atomics: Atomics::Cpu,
        shared: None,
        revoked: false.into(),
        writer: 0.into(),
    };
    let whole = local.writable().expect("it is writable");
    let reads = [whole.after(63), whole].map(|into| Action::Read { into });
    let actions = [reads[0], Action::Atomic(Atomic::FetchAdd(1)), reads[1]];
    let post = |action| poster.step(&mut Operation::new(action, Some(local), &target, 0)).ok().flatten();
    let mut marks: Vec<CompletionPoint> = actions.into_iter().filter_map(post).collect();
    marks.extend(poster.post_flush().ok());
    assert_eq!(marks.len(), 4);
    trickle(&far, bytes, settings, || {
        reactor.drive();
    });
    let done = marks.iter().map(|&mark| matches!(poster.is_done(mark), Ok(Some(()))));
    assert!(done.is_sorted_by(|earlier, later| earlier >= later), "operations completed out of order");
    segments.iter().for_each(Guarded::check);
}

/// A ring's headers, 8 bytes for each slot in turn.
pub fn fuzz_ring(bytes: &[u8]) {
    use crate::protocol::channel::ring::{HEADER, LINE, SLOTS};

    let (settings, bytes) = settings_and_rest(bytes);
    let capacity = [0, 8, 56, 57, 1000, 70_000][usize::from(settings % 6)];
    let layout = Layout::new(capacity).expect("it is small");
    let memory = Extent::adopt(vec![0u64; layout.bytes() / 8], Access::Everyone);
    let (mut reader, slots) = (Reader::new(layout, memory.clone()), memory.span_mut().expect("it is writable"));
    for (number, header) in bytes.chunks_exact(HEADER).enumerate() {
        slots.after(number % SLOTS as usize * LINE).copy_from(Span::new(header));
        let Ok(Some(place)) = reader.peek() else { return };
        assert!(reader.view(&place).len() <= capacity);
        reader.consume(&place);
        if reader.credit_is_due() {
            reader.credit_sent();
        }
    }
}
