//! Races and unwinds at points of a session that no public call can hold still.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::message::Identity;
use super::session::{Connection, Event};
use super::{Core, PeerState, lifecycle, start};
use crate::config::{Config, Transport};
use crate::error::Error;
use crate::sys::task::block_on;
use crate::sys::{Socket, lock, within};
use crate::transport::Proposal;

/// A node with one peer whose socket no thread reads, and the far end of that socket.
struct Fixture {
    core: Arc<Core>,
    peer: Arc<PeerState>,
    far: Option<Socket>,
}

impl Fixture {
    fn new() -> Self {
        let config = Config { transport: Some(Transport::Tcp), secret: Some("control".into()), ..Config::default() };
        let core = start("127.0.0.1:0", &config).unwrap();
        let (socket, far) = Socket::pair().unwrap();
        let identity = Identity { id: !core.context.identity.id, ..core.context.identity.clone() };
        let connection = Connection { socket, far_end: None, key: [0; 32], dialled: None, is_local: false };
        let peer = lifecycle::new_peer(&core, identity, connection);
        lock(&core.peers).insert(&peer);
        Self { core, peer, far: Some(far) }
    }

    fn is_cut_off_soon(&self) -> bool {
        within(Duration::from_secs(20), || block_on(self.peer.session.close())).is_ok()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.core.abort();
        self.core.close();
    }
}

/// Runs `body` on a thread where every log event panics.
fn with_panicking_log(body: impl FnOnce()) {
    struct Panics;
    impl<S: tracing::Subscriber> Layer<S> for Panics {
        fn on_event(&self, _: &tracing::Event<'_>, _: Context<'_, S>) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let subscriber = tracing_subscriber::registry().with(Panics);
    let _ = tracing::subscriber::with_default(subscriber, || catch_unwind(AssertUnwindSafe(body)));
}

#[test]
fn no_thread_may_use_a_route_before_the_peer_has_been_told_of_it() {
    let Fixture { core, peer, .. } = &Fixture::new();
    let (session, proposal) = (&peer.session, Proposal::plain(Transport::Tcp));
    let route = core.context.transports.adopt(&proposal, None, false).unwrap().unwrap();
    std::thread::scope(|scope| {
        // While this holds the socket, the proposal cannot be sent.
        session.with_socket(|_| {
            scope.spawn(|| session.settle(route.into(), Some(proposal)));
            while session.route().is_none() {
                std::thread::yield_now();
            }
            let is_usable = || Ok((session.is_settled() || session.is_connected()).then_some(()));
            assert!(within(Duration::from_millis(50), || core.context.wait(String::new, is_usable)).is_err());
        });
    });
    assert!(session.is_settled() && session.is_connected());
}

#[test]
fn a_session_ends_though_its_last_message_fails_and_the_log_panics() {
    let mut fixture = Fixture::new();
    fixture.far = None;
    with_panicking_log(|| fixture.peer.session.lose("a test"));
    assert!(fixture.peer.session.has_ended() && fixture.is_cut_off_soon());
}

#[test]
fn a_peer_is_cut_off_though_the_warning_of_its_fence_panics() {
    let fixture = Fixture::new();
    let (peer, error) = (&fixture.peer, Error::Closed("a test".into()));
    let mut queue = peer.queues.add(None);
    queue.state.enter(|state| state.note_store(1));
    // The duties are left undone, so that this thread is the one to fence.
    for event in [Event::Abandon { error, reason: String::new() }, Event::StoppedServing] {
        let _ = peer.session.transition(event);
    }
    with_panicking_log(|| peer.fence());
    assert!(fixture.is_cut_off_soon());
}
