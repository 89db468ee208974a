//! What a holder of the secret sends past a limit, or outside the registry, is refused in bounded memory.

use std::io::{Read, Write};
use std::sync::{Arc, Barrier};

use farwrite::testing::RawPeer;
use farwrite::{Node, Options, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{Outcome, SECRET, alone, assert_mentions, comes_true, joins, node, read_until_dropped, status};

fn raw_peer(server: &Node) -> RawPeer {
    RawPeer::connect(server.address(), SECRET).unwrap()
}

#[test]
fn the_responder_refuses_commands_outside_the_registry() -> Outcome {
    const WRITE: u64 = 1;
    const NOTIFY: u64 = 2;
    const READ: u64 = 3;
    const ADD: u64 = 4;
    const SWAP: u64 = 5;
    let server = node(Transport::Tcp);
    let (pool, mut peer) = (server.pool(), raw_peer(&server));
    let whole = pool.alloc::<u64>("whole", 24)?;
    let open = pool.alias("open", whole.slice(8..16), Options::new())?;
    pool.alias("frozen", whole.slice(16..), Options::new().read_only(true))?;
    pool.alloc::<f64>("floats", 1).and(pool.alloc::<u64>("released", 1))?;
    let [id, frozen, floats] = peer.look_up(&["open", "frozen", "floats"]).unwrap()[..] else { panic!() };
    let released = floats + 1;
    pool.release("released")?.wait()?;
    let refused = [
        [WRITE, released, 0, 8, 0],
        [READ, released, 0, 8, 0],
        [WRITE, 999, 0, 0, 0],
        [WRITE, id, 0, 65, 0],
        [WRITE, id, 64, 1, 0],
        [WRITE, id, u64::MAX - 3, 8, 0],
        [WRITE, id, 8, u64::MAX, 0],
        [NOTIFY, id, 0, 8, 16],
        [NOTIFY, id, 0, 8, 1 << 32],
        [READ, id, 60, 8, 0],
        [READ, id, 0, 1 << 62, 0],
        [ADD, id, 64, 1, 0],
        [ADD, id, 4, 1, 0],
        [ADD, floats, 0, 1, 0],
        [WRITE, frozen, 0, 8, 0],
        [SWAP, frozen, 0, 0, 1],
        [0, id, 0, 8, 0],
        [7, id, 0, 8, 0],
    ];
    let encode = |command: [u64; 5]| command.map(u64::to_le_bytes).concat();
    for command in refused {
        let mut stream = peer.stream().unwrap();
        stream.write_all(&[encode(command), vec![0xee; 80]].concat()).unwrap();
        assert_eq!(read_until_dropped(&mut stream), b"", "{command:?}");
        assert_eq!((whole.to_vec()?, open.count(0)?), (vec![0; 24], 0), "{command:?}");
    }
    let (mut stream, mut reply) = (peer.stream().unwrap(), [0; 16]);
    stream.write_all(&encode([ADD, id, 56, 5, 0])).and(stream.read_exact(&mut reply)).unwrap();
    assert_eq!(whole.get(15)?, 5);
    Ok(())
}

#[test]
fn a_control_message_that_is_too_long_or_malformed_drops_its_peer_alone() -> Outcome {
    let server = node(Transport::Tcp);
    let bystander = node(Transport::Tcp).connect(server.address())?;
    let frames: [(&[u8], &str); 4] = [
        (&((4u32 << 20) + 1).to_le_bytes(), "limit of 4 MiB"),
        (&[0xff; 4], "limit of 4 MiB"),
        (&[0; 4], "malformed"),
        (&[1, 0, 0, 0, 2], "repeated its handshake"),
    ];
    for (frame, reason) in frames {
        let mut peer = raw_peer(&server);
        peer.control.write_all(frame).unwrap();
        assert_mentions(String::from_utf8_lossy(&read_until_dropped(&mut peer.control)), &[reason]);
    }
    let mut peer = raw_peer(&server);
    assert_eq!(peer.look_up(&[""; 2048]).unwrap().len(), 0);
    assert_mentions(peer.look_up(&[""; 2049]).unwrap_err(), &["malformed"]);
    bystander.names().map(drop)
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped_in_bounded_memory() {
    alone(&[], || {
        let server = node(Transport::Tcp);
        (0..2048).try_for_each(|i| server.pool().alloc::<u8>(&format!("{i:01000}"), 0).map(drop))?;
        let (mut raw, before) = (raw_peer(&server), status("VmHWM"));
        let peer = server.accept()?;
        // The answers would come to 2 GB.
        raw.ask_for_names(1000).unwrap();
        assert!(comes_true(|| !peer.is_alive()));
        assert_mentions(peer.names().unwrap_err(), &["does not read its messages"]);
        let growth = status("VmHWM").saturating_sub(before);
        assert!(growth < 200 << 10, "it took {growth} KiB more");
        joins(&node(Transport::Tcp), &server).map(drop)
    });
}

#[test]
fn a_peers_queues_and_unread_channels_are_limited() -> Outcome {
    let server = node(Transport::Tcp);
    for (is_channel, refusal) in [(false, "4096 queues"), (true, "4096 channels")] {
        let mut peer = raw_peer(&server);
        (0..8).for_each(|_| peer.open(512, is_channel).unwrap());
        assert_mentions(peer.open(1, is_channel).unwrap_err(), &[refusal]);
        joins(&node(Transport::Tcp), &server)?;
    }
    Ok(())
}

#[test]
fn the_oldest_of_too_many_unclaimed_data_connections_is_closed() {
    alone(&[], || {
        // Both ends of each connection are in this process.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let server = node(Transport::Tcp);
        let mut peer = raw_peer(&server);
        let mut streams: Vec<_> = (0..4097).map(|_| peer.attach().unwrap().0).collect();
        assert_eq!(read_until_dropped(&mut streams[0]), b"");
        streams[1].set_nonblocking(true).unwrap();
        assert_eq!(streams[1].read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        Ok(())
    });
}

#[test]
#[allow(unsafe_code)]
fn a_peers_unanswered_calls_are_limited() -> Outcome {
    /// Holds up the thread that drops it, which is the one that opens queues.
    struct Obstacle(Arc<Barrier>);
    impl Drop for Obstacle {
        fn drop(&mut self) {
            self.0.wait();
            self.0.wait();
        }
    }
    let (server, step) = (node(Transport::Tcp), Arc::new(Barrier::new(2)));
    let (mut peer, mut borrower) = (raw_peer(&server), raw_peer(&server));
    // SAFETY: it has no bytes.
    unsafe { server.pool().register::<u8>("held", std::ptr::null_mut(), 0, Obstacle(step.clone()), Options::new()) }?;
    borrower.look_up(&["held"]).unwrap();
    server.pool().release("held")?;
    drop(borrower);
    step.wait();
    let refusal = peer.open(1025, false);
    step.wait();
    assert_mentions(refusal.unwrap_err(), &["1024 calls unanswered"]);
    joins(&node(Transport::Tcp), &server).map(drop)
}

#[test]
fn a_nodes_counters_are_limited_and_come_back() -> Outcome {
    let server = node(Transport::Tcp);
    let take = |number: u32| server.pool().alloc_with::<u8>(&number.to_string(), 0, Options::new().counters(1 << 20));
    (0..16).try_for_each(|number| take(number).map(drop))?;
    assert_mentions(take(16).unwrap_err(), &["16777216", "Release some names"]);
    server.pool().release("3")?.wait()?;
    take(16).map(drop)
}

#[test]
fn every_fuzz_target_survives_a_short_run_of_seeded_input() {
    use farwrite::testing::{fuzz_address, fuzz_commands, fuzz_control, fuzz_handshake, fuzz_replies, fuzz_ring};

    let mut random = crate::chaos::Random(1);
    for round in 0..400 {
        // Small words and small bytes are what the parsers take furthest.
        let step = if round % 2 == 0 { 8 } else { 1 };
        let mut bytes = vec![random.below(256) as u8];
        bytes.extend((0..random.below(200)).map(|i| if i % step == 0 { random.below(12) as u8 } else { 0 }));
        for target in [fuzz_address, fuzz_commands, fuzz_control, fuzz_handshake, fuzz_replies, fuzz_ring] {
            target(&bytes);
        }
    }
    // A goodbye, after which it is the worker that ends the session.
    (0..400).for_each(|_| fuzz_control(&[0x23, 0xb0, 0x0b]));
}
