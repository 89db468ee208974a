//! A node that outlives many clients.

use farwrite::{Node, Result, Transport};

use crate::ranks::{Process, SECRET, descriptors, eventually, role, say, status_kib};

/// Echoes one message for each client, until it is killed.
pub fn server() -> Result<()> {
    let node = Node::listen("127.0.0.1:0")?;
    node.pool().alloc::<u8>("board", 4096)?;
    say(node.address().into());
    loop {
        let client = node.accept()?;
        let mut request = [0];
        client.connect_rx::<u64>(0, 1024)?.read_remote(&mut request)?;
        client.connect_tx::<u64>(0, 1024)?.write_remote(&request)?;
    }
}

fn visit(address: &str, transport: Transport, number: u64) {
    let mut config = farwrite::Config::default();
    (config.transport, config.secret) = (Some(transport), Some(SECRET.into()));
    let server = Node::listen_with("127.0.0.1:0", &config).unwrap().connect(address).unwrap();
    let (board, mut queue) = (server.segment::<u8>("board").unwrap(), server.queue().unwrap());
    queue.write_notify(&[number as u8; 4096][..], board.slice(..), 0).unwrap();
    queue.flush().unwrap();
    server.connect_tx::<u64>(0, 1024).unwrap().write_remote(&[number]).unwrap();
    assert_eq!(*server.connect_rx::<u64>(0, 1024).unwrap().peek().unwrap(), [number]);
}

pub fn check_no_growth(transports: &[Transport], clients: u64) {
    let mut server = Process::start(&mut role(&[], "server"));
    let (address, pid) = (server.next_line(), server.0.id());
    let serve = |clients| {
        (0..clients).zip(transports.iter().cycle()).for_each(|(number, &transport)| visit(&address, transport, number));
    };
    let mappings = || std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().count();
    let memory = || status_kib(pid, "RssAnon") + status_kib(pid, "RssShmem");
    serve(clients / 5);
    let before = [descriptors(pid), status_kib(pid, "Threads"), mappings(), memory()];
    serve(clients);
    // One descriptor, thread, mapping or page for each client would be far above this slack.
    let slack = [4, 1, 16, 512];
    eventually(&format!("the server to shrink to {before:?}"), || {
        let now = [descriptors(pid), status_kib(pid, "Threads"), mappings(), memory()];
        (0..4).all(|index| now[index] <= before[index] + slack[index])
    });
}

#[test]
fn a_node_serves_short_lived_clients_without_growing() {
    check_no_growth(&[Transport::Shm, Transport::Tcp], 600);
}
