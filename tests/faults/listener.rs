//! Connections that are not from a peer are dropped, and real peers still join.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use farwrite::{ErrorKind, Node, Transport};

use crate::support::{Outcome, alone, assert_mentions, config, joins, node, read_until_dropped};

/// The preamble, a node's id, a fingerprint and a nonce. A stranger is shown nothing else.
const CHALLENGE: usize = 60;
const PREAMBLE: &[u8] = b"farwrite\x07\0\0\0";

#[test]
fn silent_and_cut_off_connections_are_dropped_and_hold_up_nobody() -> Outcome {
    let server = node(Transport::Auto);
    let answer = [PREAMBLE, &[0; 63]].concat();
    let mut strangers = Vec::new();
    for len in 0..=answer.len() {
        let [mut cut_off, mut silent] = [(); 2].map(|()| TcpStream::connect(server.address()).unwrap());
        cut_off.write_all(&answer[..len]).and(silent.write_all(&answer[..len])).unwrap();
        strangers.push(silent);
    }
    for transport in [Transport::Shm, Transport::Tcp] {
        assert_eq!(joins(&node(transport), &server)?, transport);
    }
    strangers.iter_mut().for_each(|stranger| assert_eq!(read_until_dropped(stranger).len(), CHALLENGE));
    Ok(())
}

#[test]
fn garbage_is_dropped_and_shown_only_the_challenge() -> Outcome {
    let server = node(Transport::Tcp);
    let false_proof = [PREAMBLE, &[9; 64]].concat();
    let inputs: [(&[u8], usize); 6] = [
        (b"GET / HTTP/1.1\r\n\r\n", 0),
        (b"\x16\x03\x01\x02\x00", 0),
        (&[0xff; 1 << 20], 0),
        (b"farwritE", 0),
        (b"farwrite\x01\0\0\0", 0),
        (&false_proof, 33),
    ];
    for (garbage, verdict) in inputs {
        let mut stranger = TcpStream::connect(server.address()).unwrap();
        let mut challenge = [0; CHALLENGE];
        stranger.read_exact(&mut challenge).unwrap();
        assert!(challenge.starts_with(PREAMBLE), "the challenge tells the other side our version");
        let _ = stranger.write_all(garbage);
        assert_eq!(read_until_dropped(&mut stranger), vec![1; verdict]);
    }
    assert!(server.peers().is_empty() && server.try_accept()?.is_none());
    joins(&node(Transport::Tcp), &server).map(drop)
}

#[test]
fn the_oldest_of_too_many_strangers_makes_way() {
    alone(&[], || {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (server, before) = (node(Transport::Tcp), descriptors());
        let challenged = |_| {
            let mut stranger = TcpStream::connect(server.address()).unwrap();
            stranger.read_exact(&mut [0; CHALLENGE]).map(|()| stranger).unwrap()
        };
        let strangers: Vec<_> = (0..400).map(challenged).collect();
        // The newest is challenged before the oldest goes.
        assert!(descriptors() <= before + strangers.len() + 256 + 1);
        joins(&node(Transport::Tcp), &server).map(drop)
    });
}

#[test]
fn a_dialler_with_another_secret_is_told_so() -> Outcome {
    for transport in [Transport::Shm, Transport::Tcp] {
        let (server, mut other) = (node(transport), config(transport));
        other.secret = Some("another".into());
        let error = Node::listen_with("127.0.0.1:0", &other)?.connect(server.address()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AccessDenied);
        assert_mentions(error, &[server.address(), "FARWRITE_SECRET"]);
        assert!(server.try_accept()?.is_none());
        joins(&node(transport), &server)?;
    }
    Ok(())
}

#[test]
fn a_dialler_is_told_of_another_version_or_another_program() {
    let cases: [(&[u8], &[&str]); 2] = [
        (b"farwrite\x08\0\0\0", &["protocol version 8", "speaks 7"]),
        (b"SSH-2.0-OpenSSH\r\n", &["not a farwrite node"]),
    ];
    for (greeting, words) in cases {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let error = std::thread::scope(|scope| {
            let dial = scope.spawn(|| node(Transport::Tcp).connect(&address).unwrap_err());
            let (mut socket, _) = listener.accept().unwrap();
            socket.write_all(greeting).unwrap();
            assert_eq!(read_until_dropped(&mut socket), b"", "no proof goes to such a listener");
            dial.join().unwrap()
        });
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert_mentions(error, &[words, &[&address]].concat());
    }
}

#[test]
fn a_tcp_challenge_on_the_nodes_unix_name_gets_no_answer() -> Outcome {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};

    // A node that takes TCP alone leaves its name free, as one on another host does.
    let server = node(Transport::Tcp);
    let name = SocketAddr::from_abstract_name(format!("farwrite-{:016x}", server.id())).unwrap();
    let (listener, mut challenge) = (UnixListener::bind_addr(&name).unwrap(), [0; CHALLENGE]);
    TcpStream::connect(server.address()).unwrap().read_exact(&mut challenge).unwrap();
    let mut client = config(Transport::Auto);
    client.device = Some("none".into());
    std::thread::scope(|scope| {
        let dial = scope.spawn(|| joins(&Node::listen_with("127.0.0.1:0", &client)?, &server));
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(&challenge).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        assert_eq!(dial.join().unwrap()?, Transport::Tcp);
        Ok(())
    })
}
