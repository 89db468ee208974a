//! Entry points that hand arbitrary bytes to each end of a stream, and panic if a promise breaks.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::Poster;
use super::conduit::Conduit;
pub use super::pipe::fuzz::fuzz_pipe;
use super::responder::Responder;
use super::tcp::Tcp;
use crate::memory::SpanMut;
use crate::reactor::{Reactor, new_token};
use crate::registry::fuzz::{Guarded, meta, pair, settings_and_rest, trickle};
use crate::registry::{Atomic, Registry};
use crate::transport::{
    Action, Atomics, EndpointSettings, Heartbeat, Keys, Local, MAX_NOTICE, NoticeSink, Operation, Path, PathSettings,
    Posted, Progress, Purpose, Target,
};

struct Fixture {
    registry: Arc<Registry>,
    segments: Vec<Guarded>,
    /// No thread serves it, so an input takes the same course each time.
    reactor: Arc<Reactor>,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let registry = Arc::new(Registry::new().expect("a registry starts"));
    let segments = Guarded::all(&registry);
    let reactor = Reactor::new(Duration::ZERO, registry.counters.clone()).expect("a reactor starts");
    Fixture { registry, segments, reactor }
});

struct Notices;

impl NoticeSink for Notices {
    fn deliver(&self, data: Vec<u8>) -> bool {
        assert!(data.len() <= MAX_NOTICE);
        true
    }
}

/// A stream's commands, against segments 1 to 5.
pub fn fuzz_commands(bytes: &[u8]) {
    let Fixture { registry, segments, reactor } = &*FIXTURE;
    let (settings, bytes) = settings_and_rest(bytes);
    let (socket, far) = pair();
    let purpose = Purpose::Queue(Arc::new(Notices));
    let responder = Responder::new(
        Conduit::Tcp(Tcp::new(socket)),
        reactor,
        registry.clone(),
        EndpointSettings { purpose, interval: Duration::from_secs(1), tally: None },
    )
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
    let Fixture { segments, reactor, .. } = &*FIXTURE;
    let (settings, bytes) = settings_and_rest(bytes);
    let (socket, far) = pair();
    let credit = (settings & 4 != 0).then(|| segments[2].entry.clone());
    let heartbeat = Heartbeat {
        interval: Duration::from_secs(1),
        limit: Duration::MAX,
        outage: Arc::default(),
        excuses: Arc::default(),
    };
    let mut poster = Poster::new(
        Conduit::Tcp(Tcp::new(socket)),
        PathSettings { reactor: reactor.clone(), heartbeat, credit, rail: 0, patience: Duration::MAX, tally: None },
    )
    .expect("a stream starts");
    let keys = Keys { address: 0, remote_key: 0, other_keys: Box::default(), first_counter: 0, atomics: Atomics::Cpu };
    let target = Target::new(1, new_token(), "target", meta(64, false), keys, None);
    let extent = &segments[0].entry.extent;
    let whole = extent.span_mut().expect("it is writable");
    let mut points = Vec::new();
    for action in
        [Action::Read { into: whole.after(63) }, Action::Atomic(Atomic::FetchAdd(1)), Action::Read { into: whole }]
    {
        let operation =
            Operation { action, local: Local::Segment { extent, key: 0 }, target: &target, offset: 0, runs: None };
        let mut progress = Progress::default();
        match poster.post(&operation, &mut progress) {
            Ok(Some(Posted::Until(point))) => points.push(point),
            _ => points.extend(progress.awaits),
        }
    }
    if let Ok(Some(Posted::Until(point))) = poster.flush() {
        points.push(point);
    }
    assert_eq!(points.len(), 4);
    trickle(&far, bytes, settings, || {
        reactor.drive();
    });
    let done = points.iter().map(|&point| matches!(poster.poll(point), Ok(Some(()))));
    assert!(done.is_sorted_by(|earlier, later| earlier >= later), "operations completed out of order");
    segments.iter().for_each(Guarded::check);
}
