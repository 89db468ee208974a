//! What a responder makes of lists and notices that no poster of ours would send.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::conduit::Conduit;
use super::frame::{Command, MAX_RUNS, REPLY, encode_run};
use super::responder::Responder;
use super::tcp::Tcp;
use crate::memory::SpanMut;
use crate::reactor::Reactor;
use crate::registry::Registry;
use crate::registry::fuzz::{Guarded, pair, trickle};
use crate::transport::{MAX_NOTICE, NoticeSink, Purpose};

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
        crate::transport::EndpointSettings { purpose, interval: Duration::MAX, tally: None },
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
