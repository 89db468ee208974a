//! Memory, descriptors, devices and libraries that run out or are missing give errors that say which.

use std::fs::File;

use farwrite::{ErrorKind, Node, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{Outcome, alone, assert_mentions, config, joins, node, status};

fn with_limit<R>(resource: Resource, limit: u64, body: impl FnOnce() -> R) -> R {
    let old = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..old }).unwrap();
    let result = body();
    setrlimit(resource, old).unwrap();
    result
}

#[track_caller]
fn assert_exhausted<T: std::fmt::Debug>(outcome: farwrite::Result<T>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    assert_mentions(error, words);
}

#[test]
fn memory_that_runs_out_is_an_error_at_either_end() {
    alone(&[], || {
        let (server, client) = (node(Transport::Shm), node(Transport::Shm));
        joins(&client, &server)?;
        let (_, peer) = (server.pool().alloc::<u8>("large", 96 << 20)?, client.connect(server.address())?);
        assert_exhausted(server.pool().alloc::<u8>("vast", 1 << 46), &["vast", "64 TiB", "available"]);
        with_limit(Resource::As, (status("VmSize") << 10) + (48 << 20), || {
            assert_exhausted(server.pool().alloc::<u8>("more", 96 << 20), &["more", "96 MiB", "out of memory"]);
            assert_exhausted(peer.segment::<u8>("large"), &["out of memory"]);
            assert_exhausted(peer.connect_tx::<u8>(1, 48 << 20), &["out of memory"]);
            assert_exhausted(Node::listen_with("127.0.0.1:0", &config(Transport::Shm)), &["out of memory"]);
        });
        assert_eq!(peer.segment::<u8>("large")?.len(), 96 << 20);
        Ok(())
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_no_signal() {
    alone(&[], || {
        let server = node(Transport::Shm);
        with_limit(Resource::Fsize, 1 << 20, || {
            assert_exhausted(server.pool().alloc::<u8>("w", 2 << 20), &["2 MiB", "1 MiB", "ulimit -f"]);
            assert_exhausted(Node::listen_with("127.0.0.1:0", &config(Transport::Shm)), &["ulimit -f"]);
        });
        joins(&node(Transport::Shm), &server).map(drop)
    });
}

/// Every step of a node's life that takes a descriptor, against a server in another process.
fn visit(transport: Transport, address: &str) -> Outcome {
    let client = Node::listen_with("127.0.0.1:0", &config(transport))?;
    let (source, peer) = (client.pool().alloc::<u64>("source", 1)?, client.connect(address)?);
    let mut queue = peer.queue()?;
    queue.write(&source, &peer.segment("mapped")?)?;
    queue.fetch_add(&peer.segment::<u64>("adopted")?, 0, 1)?;
    peer.connect_tx::<u8>(0, 1)?.write_remote(&[1])
}

#[test]
fn descriptors_that_run_out_at_any_step_are_an_error() -> Outcome {
    use crate::support::{Line, Process, depth};

    if depth() == 0 {
        let (server, mut client) = (node(Transport::Auto), Process::spawn(&[]));
        server.pool().alloc::<u64>("mapped", 1).and(Ok(server.pool().adopt("adopted", [0u64])?))?;
        client.line.say(server.address());
        client.passes();
        return Ok(());
    }
    let mut line = Line::to_parent();
    let address = line.hear();
    with_limit(Resource::Nofile, 64, || {
        let take_all = || std::iter::from_fn(|| File::open("/dev/null").ok()).collect::<Vec<_>>();
        let free = take_all().len();
        for transport in [Transport::Shm, Transport::Tcp] {
            let enough = (0..free).find(|&spare| {
                let mut taken = take_all();
                assert_eq!(taken.len(), free, "a failure leaked descriptors");
                taken.truncate(free - spare);
                let outcome = visit(transport, &address);
                outcome.is_ok() || {
                    assert_exhausted(outcome, &["descriptors", "limit is 64", "ulimit -n"]);
                    false
                }
            });
            assert!(enough.is_some_and(|spare| spare > 5));
        }
    });
    line.say("done");
    Ok(())
}

#[test]
fn a_listener_that_is_out_of_descriptors_takes_its_callers_later() {
    use std::io::Read;

    alone(&[], || {
        let server = node(Transport::Tcp);
        with_limit(Resource::Nofile, 64, || {
            let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            // The progress thread can take a descriptor that is free only when there is a call to accept.
            taken.pop();
            let mut caller = std::net::TcpStream::connect(server.address()).unwrap();
            caller.set_read_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
            assert!(caller.read(&mut [0]).is_err());
            drop(taken);
            caller.set_read_timeout(Some(crate::support::PATIENCE)).and(caller.read_exact(&mut [0])).unwrap();
        });
        joins(&node(Transport::Tcp), &server).map(drop)
    });
}

/// Asks for verbs, which must fail with one of `reasons`, and then runs without it.
#[cfg(feature = "verbs")]
fn runs_without_verbs(device: Option<&str>, reasons: &[&str]) -> Outcome {
    let start = |transport| {
        let mut config = config(transport);
        config.device = device.map(String::from);
        Node::listen_with("127.0.0.1:0", &config)
    };
    let error = start(Transport::Verbs).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(reasons.iter().any(|reason| error.to_string().contains(reason)), "{error}");
    assert_eq!(joins(&start(Transport::Auto)?, &start(Transport::Auto)?)?, Transport::Shm);
    assert_eq!(joins(&start(Transport::Auto)?, &start(Transport::Tcp)?)?, Transport::Tcp);
    Ok(())
}

#[test]
#[cfg(feature = "verbs")]
fn a_missing_device_is_named_and_auto_runs_without_it() -> Outcome {
    // Which is missing first depends on the host.
    runs_without_verbs(Some("none"), &["no RDMA device", "FARWRITE_DEVICE", "libibverbs.so.1 is not installed"])
}

#[test]
#[cfg(feature = "verbs")]
fn a_missing_libibverbs_is_named_and_auto_runs_without_it() {
    // The loader stops at the first file of that name, even one that it cannot use.
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join("libibverbs.so.1")).unwrap();
    let path = format!("LD_LIBRARY_PATH={}", folder.path().display());
    alone(&["env", &path], || runs_without_verbs(None, &["libibverbs.so.1"]));
}
