//! Every connection, refusal, fall back and failure is a `tracing` event.

use std::io::Read;
use std::process::Stdio;

use farwrite::{Node, Transport, within};

use crate::support::{Outcome, Process, comes_true, config, depth, joins, node};

fn cause_events() -> Outcome {
    let start = |transport, secret: &str| {
        let mut config = config(transport);
        (config.log, config.device, config.secret) = (Some("debug".into()), Some("none".into()), Some(secret.into()));
        config.channel_budget = Some(8 << 20);
        Node::listen_with("127.0.0.1:0", &config)
    };
    let (server, client) = (start(Transport::Auto, "one")?, start(Transport::Auto, "one")?);
    start(Transport::Tcp, "another")?.connect(server.address()).unwrap_err();
    node(Transport::Shm).connect(node(Transport::Tcp).address()).unwrap_err();
    joins(&client, &server)?;
    start(Transport::Auto, "one")?.connect(server.address())?.abort();
    let peer = server.connect(client.address())?;
    peer.connect_tx::<u8>(1, 16 << 20).unwrap_err();
    let mut tx = peer.connect_tx::<u8>(2, 1)?;
    while within(std::time::Duration::ZERO, || tx.write_remote(&[1])).is_ok() {}
    client.abort();
    assert!(comes_true(|| !peer.is_alive()));
    Ok(())
}

#[test]
fn connections_and_failures_are_logged() -> Outcome {
    if depth() > 0 {
        return cause_events();
    }
    let mut process = Process::spawn_with(&[], |command| {
        command.stderr(Stdio::piped());
    });
    let mut log = String::new();
    process.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    assert!(process.child.wait().unwrap().success(), "{log}");
    let events: [&[&str]; 10] = [
        &["DEBUG", "listening", "127.0.0.1"],
        &["INFO", "connected", "shm"],
        &["WARN", "refused a connection", "another secret"],
        &["INFO", "could not connect", "FARWRITE_SECRET"],
        &["WARN", "gave up a connection", "FARWRITE_TRANSPORT is shm here and tcp there"],
        &["WARN", "gave up a connection", "the connection to", "was aborted"],
        &["DEBUG", "refused a request", "channel_budget"],
        &["DEBUG", "an operation failed", "timed out"],
        &["WARN", "lost a peer", "it was aborted"],
        &["INFO", "disconnected"],
    ];
    for words in events {
        assert!(log.lines().any(|line| words.iter().all(|word| line.contains(word))), "no {words:?} in:\n{log}");
    }
    Ok(())
}
