//! What a responder makes of lists and notices that no poster of ours would send, and of the end of its stream.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::conduit::Conduit;
use super::frame::{Command, MAX_RUNS, REPLY, encode_run};
use super::pipe::Pipe;
use super::responder::Responder;
use super::tcp::Tcp;
use crate::memory::{Span, SpanMut};
use crate::reactor::Reactor;
use crate::registry::Registry;
use crate::registry::fuzz::{Guarded, pair, trickle};
use crate::sys::Socket;
use crate::transport::{EndpointSettings, MAX_NOTICE, NoticeSink, Purpose};

/// The ids of two segments of 64 bytes.
const WRITABLE: u64 = 1;
const READ_ONLY: u64 = 2;

#[derive(Default)]
struct Notices(Mutex<Vec<Vec<u8>>>);

impl NoticeSink for Notices {
    fn deliver(&self, data: Vec<u8>) -> bool {
        self.0.lock().unwrap().push(data);
        true
    }
}

/// What is left after `command`, a table, 8 bytes of 7 and a flush, which arrive seven bytes at a time.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    changed: Vec<usize>,
    notices: Vec<Vec<u8>>,
    is_answered: bool,
}

fn outcome_of(command: Command, table: &[(usize, usize)]) -> Outcome {
    let registry = Arc::new(Registry::new().unwrap());
    let (segments, notices) = (Guarded::all(&registry), Arc::<Notices>::default());
    let reactor = Reactor::new(Duration::ZERO, registry.counters.clone()).unwrap();
    let (socket, far) = pair();
    let purpose = Purpose::Queue(notices.clone());
    let _responder = Responder::new(
        Conduit::Tcp(Tcp::new(socket)),
        &reactor,
        registry,
        EndpointSettings { purpose, interval: Duration::MAX, tally: None },
    )
    .unwrap();
    let mut bytes = command.encode().to_vec();
    bytes.extend(table.iter().flat_map(|&(offset, len)| encode_run(offset, len)));
    bytes.extend([7; 8]);
    bytes.extend(Command::Flush.encode());
    trickle(&far, &bytes, 1, || _ = reactor.drive());

    segments.iter().for_each(Guarded::check);
    let mut content = Vec::new();
    segments[0].entry.extent.span().append_to(&mut content);
    Outcome {
        changed: (0..content.len()).filter(|&index| content[index] == 7).collect(),
        notices: notices.0.lock().unwrap().clone(),
        is_answered: matches!(far.receive_span(SpanMut::new(&mut [0; REPLY])), Ok(REPLY)),
    }
}

fn write_list(segment: u64, offset: u64, runs: usize, notify: Option<u32>) -> Command {
    Command::WriteList { segment, offset, runs: runs as u64, notify }
}

#[test]
fn a_list_and_a_notice_arrive_in_pieces() {
    let list = outcome_of(write_list(WRITABLE, 2, 2, Some(0)), &[(56, 6), (0, 2)]);
    assert_eq!(list, Outcome { changed: vec![2, 3, 58, 59, 60, 61, 62, 63], notices: vec![], is_answered: true });
    let notice = outcome_of(Command::Notice { len: 8 }, &[]);
    assert_eq!(notice, Outcome { changed: vec![], notices: vec![vec![7; 8]], is_answered: true });
}

#[test]
fn a_bad_list_or_notice_ends_the_stream_before_a_byte_lands() {
    let good = [(0, 4), (8, 4)];
    let cases: [(Command, &[_]); 9] = [
        (write_list(WRITABLE, 0, 2, None), &[(0, 4), (61, 4)]),
        (write_list(WRITABLE, 0, 2, None), &[(0, 4), (1, usize::MAX)]),
        (write_list(WRITABLE, 8, 2, None), &[(0, 4), (usize::MAX - 7, 4)]),
        (write_list(WRITABLE, 0, MAX_RUNS + 1, None), &good),
        (write_list(WRITABLE, 0, 2, Some(16)), &good),
        (write_list(READ_ONLY, 0, 2, None), &good),
        (write_list(99, 0, 2, None), &good),
        (Command::ReadList { segment: WRITABLE, offset: 60, runs: 2 }, &good),
        (Command::Notice { len: MAX_NOTICE as u64 + 1 }, &[]),
    ];
    for (command, table) in cases {
        assert_eq!(outcome_of(command, table), Outcome::default(), "{command:?} with {table:?}");
    }
}

/// The replies to `count` reads of 64 bytes, which are all sent, and the stream ended, before the responder's first
/// turn.
fn replies_before_the_end(count: usize, conduits: fn(Socket, Socket) -> (Conduit, Conduit)) -> usize {
    let registry = Arc::new(Registry::new().unwrap());
    let _segments = Guarded::all(&registry);
    let reactor = Reactor::new(Duration::ZERO, registry.counters.clone()).unwrap();
    let (near, far) = pair();
    // So that the replies back up.
    near.set_send_buffer_size(1).unwrap();
    let (conduit, mut poster) = conduits(near, far);
    let settings = EndpointSettings { purpose: Purpose::Channel, interval: Duration::MAX, tally: None };
    let _responder = Responder::new(conduit, &reactor, registry, settings).unwrap();
    let commands = Command::Read { segment: WRITABLE, offset: 0, len: 64 }.encode().repeat(count);
    assert_eq!(poster.send(Span::new(&commands), Span::EMPTY).unwrap(), commands.len());
    poster.finish_sending().unwrap();

    let mut received = 0;
    loop {
        (0..4).for_each(|_| _ = reactor.drive());
        match &mut poster {
            Conduit::Tcp(tcp) => tcp.start_turn(),
            Conduit::Pipe(pipe) => pipe.hear(),
        }
        match poster.receive(SpanMut::new(&mut [0; 8 << 10]), false) {
            Ok(count) => received += count,
            Err(_) => return received / (REPLY + 64),
        }
    }
}

#[test]
fn the_end_of_a_stream_loses_no_reply_to_what_came_before_it() {
    let pipes = |near, far| (Conduit::Pipe(Pipe::create(near).unwrap()), Conduit::Pipe(Pipe::join(far).unwrap()));
    let sockets = |near, far| (Conduit::Tcp(Tcp::new(near)), Conduit::Tcp(Tcp::new(far)));
    assert_eq!(replies_before_the_end(1, pipes), 1);
    assert_eq!(replies_before_the_end(15_000, pipes), 15_000);
    assert_eq!(replies_before_the_end(1000, sockets), 1000);
}
