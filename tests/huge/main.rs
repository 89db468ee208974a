//! Transfers past 32 bits, and past all that sockets can buffer.
//!
//! They take over 4 GiB, so cargo runs them only when asked for by name: `cargo test --test huge`.

use std::io::Write;
use std::sync::Mutex;

use farwrite::{Config, Node, Options, Segment, Transport};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

type Outcome = farwrite::Result<()>;

/// A prime number of the largest pages, so that it can be mapped end to end and a slip by any power of two shows.
const PERIOD: usize = 61 << 16;

/// Held by the test that is running, so that their memory does not add up.
static TURN: Mutex<()> = Mutex::new(());

fn node(transport: Transport) -> Node {
    let mut config = Config::default();
    (config.transport, config.secret) = (Some(transport), Some("huge".into()));
    // Under this much memory traffic a slow peer is not a lost one.
    config.liveness = Some(std::time::Duration::from_secs(1800));
    Node::listen_with("127.0.0.1:0", &config).unwrap()
}

fn period(seed: u8) -> Vec<u8> {
    (0..PERIOD).map(|i| ((i % 251 + i / 251 + usize::from(seed)) % 255) as u8 + 1).collect()
}

/// A source that takes the memory of one period however long it is: one file, mapped again and again.
#[allow(unsafe_code)]
fn filled(node: &Node, len: usize, seed: u8) -> farwrite::Result<Segment<u8>> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&period(seed)).unwrap();
    let reserved = len.next_multiple_of(PERIOD);
    // SAFETY: the fixed mappings replace only parts of the reserved range, which is never unmapped or written.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), reserved, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
        for at in (0..reserved).step_by(PERIOD) {
            mmap(start.byte_add(at), PERIOD, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, &file, 0).unwrap();
        }
        node.pool().register("source", start.cast(), len, (), Options::new().read_only(true))
    }
}

/// Waits for the one notification, and checks the last bytes first.
fn arrives_whole(segment: &Segment<u8>, seed: u8) -> Outcome {
    let (period, mut buffer) = (period(seed), vec![0; PERIOD]);
    segment.wait(0, 1)?;
    for at in (0..segment.len()).step_by(PERIOD).rev() {
        let part = &mut buffer[..PERIOD.min(segment.len() - at)];
        segment.copy_to(at, &mut *part)?;
        assert!(period.starts_with(part), "the bytes from {at} are wrong");
    }
    assert_eq!(segment.count(0)?, 1);
    Ok(())
}

#[test]
fn a_write_of_four_gibibytes_and_a_byte_arrives_whole_with_one_notification() -> Outcome {
    const LEN: usize = (4 << 30) + 1;
    let _turn = TURN.lock();
    let client = node(Transport::Auto);
    let source = filled(&client, LEN, 0)?;
    for transport in [Transport::Shm, Transport::Tcp] {
        let server = node(transport);
        let (target, peer) = (server.pool().alloc::<u8>("target", LEN)?, client.connect(server.address())?);
        assert_eq!(peer.transport(), transport);
        std::thread::scope(|scope| {
            let checked = scope.spawn(|| arrives_whole(&target, 0));
            peer.queue()?.write_notify(&source, &peer.segment("target")?, 0)?;
            checked.join().unwrap()
        })?;
        server.pool().release("target")?.wait()?;
    }
    Ok(())
}

#[test]
fn two_ranks_write_a_gibibyte_at_each_other_over_tcp() -> Outcome {
    const LEN: usize = 1 << 30;
    let _turn = TURN.lock();
    let (nodes, both_ready) = ([node(Transport::Tcp), node(Transport::Tcp)], std::sync::Barrier::new(2));
    let rank = |rank: usize| {
        let (own, peer) = (&nodes[rank], nodes[rank].connect(nodes[1 - rank].address()).unwrap());
        let (source, target) = (filled(own, LEN, rank as u8).unwrap(), own.pool().alloc::<u8>("target", LEN).unwrap());
        let (mut queue, remote) = (peer.queue().unwrap(), peer.segment::<u8>("target").unwrap());
        both_ready.wait();
        queue.write_notify(&source, &remote, 0).and_then(|_| queue.flush())?;
        arrives_whole(&target, 1 - rank as u8)
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| rank(1));
        rank(0).and(other.join().unwrap())
    })
}
