//! Peers on this host that are walled off in some way, or behind a slow link. Making either takes root.

use std::process::Command;
use std::time::Duration;

use farwrite::{ErrorKind, Node, Peer, Sender, Transport, within};

use crate::support::{Line, Outcome, Process, alone, config, depth, node};

const LEN: usize = 100_000;

fn run(command: &str) {
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

/// Both sides write to memory of both kinds, notify and send a message.
fn trade(node: &Node, peer: &Peer) -> Outcome {
    let (mine, theirs) = (vec![node.id(); LEN], vec![peer.id(); LEN]);
    let mut queue = peer.queue()?;
    for ours in [node.pool().alloc::<u64>("mapped", LEN)?, node.pool().adopt("adopted", vec![0; LEN])?] {
        queue.write_notify(&mine, &peer.segment(ours.name())?, 0)?;
        ours.wait_from(peer, 0, 1)?;
        assert!(ours.to_vec()? == theirs);
    }
    let mut both = Peer::connect_to::<u64>(peer, peer, 0, LEN)?;
    both.write_remote(&mine)?;
    assert!(*both.rx.peek()? == theirs);
    Ok(())
}

fn start(host: &str) -> farwrite::Result<Node> {
    let mut config = config(Transport::Auto);
    config.device = Some("none".into());
    Node::listen_with(&format!("{host}:0"), &config)
}

fn call(host: &str, line: &mut Line, expected: Transport) -> Outcome {
    let node = start(host)?;
    let peer = node.connect(&line.hear())?;
    assert_eq!(peer.transport(), expected);
    trade(&node, &peer)?;
    line.say("done");
    Ok(())
}

fn answer(host: &str, mut caller: Process) -> Outcome {
    let node = start(host)?;
    caller.line.say(node.address());
    trade(&node, &node.accept()?)?;
    caller.passes();
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn another_user_is_reached_by_shm() -> Outcome {
    if depth() == 0 {
        return answer("127.0.0.1", Process::spawn(&[]));
    }
    // The build folder may be closed to other users, so this comes after the exec. Later threads inherit it.
    rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
    call("127.0.0.1", &mut Line::to_parent(), Transport::Shm)
}

#[test]
#[ignore = "needs root"]
fn another_pid_and_ipc_namespace_is_reached_by_shm() -> Outcome {
    if depth() == 0 {
        return answer("127.0.0.1", Process::spawn(&["unshare", "--pid", "--ipc", "--kill-child"]));
    }
    assert_eq!(std::process::id(), 1);
    call("127.0.0.1", &mut Line::to_parent(), Transport::Shm)
}

#[test]
#[ignore = "needs root"]
fn another_network_namespace_is_reached_by_tcp() -> Outcome {
    if depth() == 2 {
        let mut line = Line::to_parent();
        line.say("inside");
        line.hear();
        run("ip address add 192.0.2.2/24 dev far; ip link set far up");
        return call("192.0.2.2", &mut line, Transport::Tcp);
    }
    alone(&["unshare", "--net"], || {
        let mut caller = Process::spawn(&["unshare", "--net"]);
        caller.line.hear();
        run(&format!("ip link add near type veth peer name far netns {}", caller.child.id()));
        run("ip address add 192.0.2.1/24 dev near; ip link set near up");
        caller.line.say("wired");
        answer("192.0.2.1", caller)
    });
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_small_dev_shm_does_not_matter_and_stays_empty_after_a_kill() -> Outcome {
    const LARGE: usize = 96 << 20;
    if depth() == 2 {
        let (owner, mut line) = (node(Transport::Shm), Line::to_parent());
        owner.pool().alloc::<u8>("large", LARGE)?;
        line.say(owner.address());
        return line.try_hear().map_or(Ok(()), |_| unreachable!("this one is killed"));
    }
    alone(&["unshare", "--mount", "env", "TMPDIR=/dev/shm", "HOME=/dev/shm"], || {
        run("mount -t tmpfs -o size=64m none /dev/shm");
        let mut owner = Process::spawn(&[]);
        let peer = node(Transport::Shm).connect(&owner.line.hear())?;
        let (mut queue, large, mut last) = (peer.queue()?, peer.segment::<u8>("large")?, [0]);
        queue.write(&vec![7; LARGE], &large).and(queue.read(large.slice(LARGE - 1..), &mut last))?;
        assert_eq!(last, [7]);
        drop(owner);
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
        Ok(())
    });
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_node_that_leaves_serves_a_peer_whose_delivery_takes_long() {
    alone(&["unshare", "--net"], || {
        const BYTES: usize = 2 << 20;
        run("ip link set lo up mtu 1500");
        let (server, client) = (node(Transport::Tcp), node(Transport::Tcp));
        let (inbox, peer) = (server.pool().alloc::<u8>("inbox", BYTES)?, client.connect(server.address())?);
        let (mut queue, target) = (peer.queue()?, peer.segment::<u8>("inbox")?);
        // This takes over 8 s, and a silent peer gets 5.
        run("tc qdisc add dev lo root tbf rate 2mbit burst 16k latency 200ms");
        queue.write_notify(&client.pool().adopt("source", vec![7u8; BYTES])?, &target, 0)?;
        server.close();
        queue.flush()?;
        assert!(inbox.count(0)? == 1 && inbox.to_vec()? == vec![7; BYTES]);
        Ok(())
    });
}

#[test]
#[ignore = "needs root"]
fn a_time_out_at_a_full_socket_leaves_a_channel_whole() {
    alone(&["unshare", "--net"], || {
        const COUNT: u8 = 100;
        // The socket then fills long before the ring does.
        run("ip link set lo up mtu 1500; echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_wmem");
        let (server, client) = (node(Transport::Tcp), node(Transport::Tcp));
        let mut tx = client.connect(server.address())?.connect_tx::<u8>(0, 1 << 20)?;
        let mut rx = server.accept()?.connect_rx::<u8>(0, 1 << 20)?;
        let write =
            |tx: &mut Sender<u8>, number| within(Duration::from_millis(20), || tx.write_remote(&[number; 8000]));
        run("tc qdisc add dev lo root pfifo limit 0");
        let (sent, error) = (0..COUNT).find_map(|number| Some((number, write(&mut tx, number).err()?))).unwrap();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        run("tc qdisc del dev lo root");
        (sent..COUNT).try_for_each(|number| tx.write_remote(&[number; 8000]))?;
        (0..COUNT).try_for_each(|number| rx.peek().map(|message| assert!(*message == [number; 8000])))
    });
}
