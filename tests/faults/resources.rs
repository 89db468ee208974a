//! Memory and descriptors that run out give errors that say which.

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

/// Every request for impossible memory belongs under this limit: past a broken check it would take the machine down.
#[test]
fn memory_that_runs_out_is_an_error_at_either_end() {
    alone(&[], || {
        let (server, client) = (node(Transport::Shm), node(Transport::Shm));
        joins(&client, &server)?;
        let (_, peer) = (server.pool().alloc::<u8>("large", 96 << 20)?, client.connect(server.address())?);
        with_limit(Resource::As, (status("VmSize") << 10) + (48 << 20), || {
            assert_exhausted(server.pool().alloc::<u8>("vast", 1 << 46), &["vast", "64 TiB", "available"]);
            assert_exhausted(server.pool().alloc::<u8>("vast", 1 << 50), &["vast", "1024 TiB"]);
            assert_exhausted(peer.connect_tx::<u8>(1, 1 << 40), &["channel_budget"]);
            assert_exhausted(server.pool().alloc::<u8>("more", 96 << 20), &["more", "96 MiB", "out of memory"]);
            assert_exhausted(peer.segment::<u8>("large"), &["out of memory"]);
            assert_exhausted(peer.connect_tx::<u8>(1, 48 << 20), &["out of memory"]);
            assert_exhausted(Node::listen_with("127.0.0.1:0", &config(Transport::Shm)), &["out of memory"]);
        });
        assert!(server.pool().find::<u8>("vast")?.is_none());
        assert_eq!(peer.segment::<u8>("large")?.len(), 96 << 20);
        Ok(())
    });
}

/// Every large allocation then gets new address space, which is what `ulimit -v` limits.
#[cfg(feature = "train")]
const ONE_HEAP: [&str; 3] = ["env", "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_THRESHOLD_=1048576"];

#[cfg(feature = "train")]
fn with_room<R>(bytes: u64, body: impl FnOnce() -> R) -> R {
    with_limit(Resource::As, (status("VmSize") << 10) + bytes, body)
}

#[test]
#[cfg(feature = "train")]
fn files_whose_records_do_not_fit_in_memory_are_an_error() {
    use farwrite::DType;
    use farwrite::train::dataset::*;

    alone(&ONE_HEAP, || {
        let (folder, large) = (tempfile::tempdir().unwrap(), vec![7u8; 48 << 20]);
        let (records, samples) = (folder.path().join("records"), folder.path().join("samples"));
        let mut writer = SampleWriter::create(&samples, [("x", DType::U8)], WriterOptions::default())?;
        let shape = [large.len()];
        let sample = || [("x", TensorRef::new(&shape, &large))];
        with_room(24 << 20, || assert_exhausted(writer.write_sample(sample()), &["out of memory"]));
        writer.write_sample(sample()).and_then(|()| writer.close())?;
        let mut writer = RecordWriter::create(&records, WriterOptions::default())?;
        writer.write(b"before")?;
        with_room(24 << 20, || {
            assert_exhausted(writer.write(&large), &["48", "out of memory"]);
            let mut feeder = Feeder::open([&samples], FeederOptions::new(1)).unwrap();
            assert_exhausted(feeder.next_batch(), &["out of memory"]);
        });
        writer.write(b"after").and_then(|()| writer.close())?;
        let read: Vec<_> = RecordReader::open(&records)?.collect::<Result<_, _>>()?;
        assert_eq!(read, [&b"before"[..], b"after"]);
        Ok(())
    });
}

#[test]
#[cfg(feature = "train")]
fn a_tables_server_that_runs_out_of_memory_says_so_and_goes_on() -> Outcome {
    use farwrite::Job;
    use farwrite::train::table::{Step, TableOptions};

    use crate::support::{Line, Process, depth};

    const ROW: usize = 1 << 16;
    let make = |own: Node, rank: usize, line: &mut Line| {
        line.say(own.address());
        let mut addresses = [own.address().to_owned(), line.hear()];
        addresses.rotate_left(rank);
        Job::from_addresses(own, rank, addresses)?.kv_table::<u32, f32>(
            "rows",
            1000,
            ROW,
            TableOptions::new().servers(&[1]),
        )
    };
    if depth() > 0 {
        let mut line = Line::to_parent();
        let mut table = make(node(Transport::Shm), 1, &mut line)?;
        return with_room(40 << 20, || {
            line.say("limited");
            table.close().map(|()| line.say("done"))
        });
    }
    let mut server = Process::spawn(&ONE_HEAP);
    let mut table = make(node(Transport::Shm), 0, &mut server.line)?;
    server.line.hear();
    table.add(&[0], &vec![1.0; ROW], Step::new())?;
    // The first is too large to be received, and the second to be stored.
    for count in [256, 96] {
        let keys: Vec<_> = (0..count).collect();
        let added = table.add(&keys, &vec![1.0; keys.len() * ROW], Step::new());
        assert_exhausted(added, &["rank 1", "\"rows\"", "out of memory"]);
    }
    table.add(&[0], &vec![1.0; ROW], Step::new())?;
    assert!(table.get(&[0])? == vec![2.0; ROW] && table.rows()? == 1);
    table.close().map(|()| server.passes())
}

#[test]
fn a_failed_system_call_is_named_and_is_the_source() {
    use std::error::Error;

    alone(&[], || {
        let error =
            with_limit(Resource::Nofile, 0, || Node::listen_with("127.0.0.1:0", &config(Transport::Tcp))).unwrap_err();
        let source = error.source().and_then(|source| source.downcast_ref::<std::io::Error>());
        assert_eq!(source.and_then(std::io::Error::raw_os_error), Some(libc::EMFILE));
        assert_mentions(error, &["memfd_create"]);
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
