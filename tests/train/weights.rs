//! Versioned weights.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farwrite::train::weights::{Publisher, PublisherOptions, Shard, Subscriber, Version};
use farwrite::{ErrorKind, Node, Result, Tensor, Transport};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Fabric, briefly, refused, say};

crate::over_every_transport!(
    any_block_is_fetched_from_any_sharding,
    a_version_counts_once_every_publisher_has_it,
    what_cannot_be_fetched_is_named_and_nothing_changes,
    a_fetch_that_races_with_the_trainer_is_never_a_mix,
    a_stopped_or_dead_subscriber_holds_up_no_publisher,
    a_publisher_restarts_at_its_address_with_other_shapes,
    memory_is_a_copy_for_each_version_kept_and_goes_with_the_publisher,
);

const WHOLE: [usize; 3] = [7, 10, 6];
type Block = [Range<usize>; 3];

fn node(fabric: &Fabric) -> Result<Node> {
    Node::listen_with("127.0.0.1:0", &fabric.config)
}

fn values(version: u64, [planes, rows, columns]: &Block) -> Vec<u32> {
    let starts = planes.clone().flat_map(|plane| rows.clone().map(move |row| (plane * 100 + row) * 100));
    starts
        .flat_map(|start| columns.clone().map(move |column| (start + column) as u32 + version as u32 * 1_000_000))
        .collect()
}

fn shard<'a>(tensor: Tensor<'a>, block: &Block) -> Shard<'a> {
    Shard::new(tensor.shape(&block.clone().map(|range| range.len())), &block.clone().map(|range| range.start), &WHOLE)
}

/// Publishers of a tensor "w", each with one block of it.
struct Trainer(Vec<(Publisher, Block, Node)>);

impl Trainer {
    fn new(fabric: &Fabric, blocks: &[Block]) -> Result<Self> {
        let rank =
            |block: &Block| node(fabric).and_then(|node| Ok((Publisher::new(&node, "policy")?, block.clone(), node)));
        blocks.iter().map(rank).collect::<Result<_>>().map(Self)
    }

    fn halves(fabric: &Fabric) -> Result<Self> {
        Self::new(fabric, &[[0..4, 0..10, 0..6], [4..7, 0..10, 0..6]])
    }

    fn publish(&mut self, version: u64, ranks: Range<usize>) -> Result<()> {
        for (publisher, block, _) in &mut self.0[ranks] {
            publisher.publish(version, [("w", shard(Tensor::new(&values(version, block)), block))])?;
        }
        Ok(())
    }

    fn subscriber(&self, fabric: &Fabric) -> Result<Subscriber> {
        Subscriber::new(&node(fabric)?, "policy", self.0.iter().map(|(.., node)| node.address()))
    }
}

fn fetch(subscriber: &mut Subscriber, block: &Block, wanted: Version) -> Result<u64> {
    let mut found = values(0, block);
    let version = subscriber.fetch([("w", shard(Tensor::new_mut(&mut found), block))], wanted)?;
    assert_eq!((found, subscriber.version()), (values(version, block), Some(version)));
    Ok(version)
}

const ALL: Block = [0..7, 0..10, 0..6];

fn any_block_is_fetched_from_any_sharding(fabric: &Fabric) -> Result<()> {
    // Uneven, overlapping, repeated and empty.
    let blocks =
        [[0..3, 0..10, 0..6], [3..7, 0..10, 0..2], [2..7, 0..10, 2..6], [0..3, 0..10, 0..6], [7..7, 0..10, 0..6]];
    let mut trainer = Trainer::new(fabric, &blocks)?;
    trainer.publish(1, 0..5)?;
    let mut subscriber = trainer.subscriber(fabric)?;
    for block in [ALL, [0..7, 5..10, 0..6], [1..5, 2..3, 1..4], [6..7, 9..10, 5..6], [0..7, 3..3, 0..6]] {
        assert_eq!(fetch(&mut subscriber, &block, Version::Newest)?, 1);
    }
    let mut transposed = [0u32; 4];
    let tensor = Tensor::new_mut(&mut transposed).strides(0, &[1, 0, 2]);
    subscriber.fetch([("w", shard(tensor, &[2..4, 0..1, 1..3]))], Version::Newest)?;
    assert_eq!(transposed, [1_020_001, 1_030_001, 1_020_002, 1_030_002]);
    Ok(())
}

fn a_version_counts_once_every_publisher_has_it(fabric: &Fabric) -> Result<()> {
    let mut trainer = Trainer::halves(fabric)?;
    let mut subscriber = trainer.subscriber(fabric)?;
    trainer.publish(5, 0..1)?;
    assert_eq!(subscriber.newest()?, None);
    let behind = format!("{} has no version yet", trainer.0[1].2.address());
    let error = refused(briefly(|| fetch(&mut subscriber, &ALL, Version::Newest)), &["\"policy\"", &behind]);
    assert_eq!(error.kind(), ErrorKind::Timeout);

    trainer.publish(5, 1..2)?;
    trainer.publish(6, 0..1)?;
    assert_eq!((subscriber.newest()?, fetch(&mut subscriber, &ALL, Version::Newest)?), (Some(5), 5));
    std::thread::scope(|scope| {
        scope.spawn(|| trainer.publish(6, 1..2).unwrap());
        assert_eq!(fetch(&mut subscriber, &ALL, Version::NewerThan(5)), Ok(6));
    });
    assert_eq!(fetch(&mut subscriber, &ALL, Version::Exactly(5))?, 5);
    trainer.publish(8, 0..2)?;
    for gone in [5, 7] {
        let error = refused(fetch(&mut subscriber, &ALL, Version::Exactly(gone)), &["is not kept", "[6, 8]"]);
        assert_eq!((error.kind(), subscriber.version()), (ErrorKind::Unavailable, Some(5)));
    }
    refused(trainer.publish(8, 0..1), &["version 8 after version 8"]);
    Ok(())
}

fn what_cannot_be_fetched_is_named_and_nothing_changes(fabric: &Fabric) -> Result<()> {
    let mut trainer = Trainer::new(fabric, &[[0..3, 0..10, 0..6], [4..7, 0..10, 0..6]])?;
    trainer.publish(1, 0..2)?;
    let mut subscriber = trainer.subscriber(fabric)?;
    let (mut first, mut whole, mut floats) = ([0u32; 6], [0u32; 420], [0f32; 420]);
    let mut with = |name: &str, other: Shard<'_>, words: &[&str]| {
        let good = shard(Tensor::new_mut(&mut first), &[0..1, 0..1, 0..6]);
        let error = refused(subscriber.fetch([("w", good), (name, other)], Version::Newest), words);
        assert_eq!((error.kind(), first), (ErrorKind::InvalidArgument, [0; 6]));
    };
    with("w", shard(Tensor::new_mut(&mut whole), &ALL), &["\"w\"", "the block [3..4, 0..10, 0..6]"]);
    with("model.w", shard(Tensor::new_mut(&mut whole), &ALL), &["\"model.w\"", "that name, though there is \"w\""]);
    with("w", shard(Tensor::new_mut(&mut floats), &ALL), &["\"w\"", "float32 here, and uint32 at"]);
    with("w", Tensor::new_mut(&mut whole).into(), &["[420] here, and [7, 10, 6] at"]);
    with("w", shard(Tensor::new_mut(&mut whole), &[1..8, 0..10, 0..6]), &["\"w\"", "starting at [1, 0, 0]"]);
    with("w", shard(Tensor::new(&whole), &ALL), &["not writable"]);
    with("w", shard(Tensor::new_mut(&mut whole[1..]), &ALL), &["1676 bytes"]);

    let (publisher, _, own) = &mut trainer.0[0];
    refused(publisher.publish(2, [("w", Tensor::new(&whole).shape(&[3]))]), &["\"w\"", "shape [3]"]);
    refused(Publisher::new(own, "policy"), &["already has a publisher"]);
    refused(Publisher::new_with(own, "other", PublisherOptions::new().keep(0)), &["1 to 16"]);
    refused(Subscriber::new(own, "policy", ["nowhere"]), &["publisher 0 has a bad address"]);
    fetch(&mut subscriber, &[0..3, 0..10, 0..6], Version::Exactly(1)).map(drop)
}

fn a_fetch_that_races_with_the_trainer_is_never_a_mix(fabric: &Fabric) -> Result<()> {
    let is_emulated = fabric.config.transport == Some(Transport::Verbs);
    let (half, fetches) = if is_emulated { (4_000, 5) } else { (100_000, 200) };
    let nodes = [node(fabric)?, node(fabric)?];
    let mut subscriber = Subscriber::new(&node(fabric)?, "policy", nodes.iter().map(Node::address))?;
    let is_done = AtomicBool::new(false);
    let train = || {
        // With one version kept, each publish overwrites what is being read.
        let publisher = |node| Publisher::new_with(node, "policy", PublisherOptions::new().keep(1));
        let mut publishers = nodes.iter().map(publisher).collect::<Result<Vec<_>>>()?;
        for version in (1..).take_while(|_| !is_done.load(Relaxed)) {
            let values = vec![version; half];
            for (rank, publisher) in publishers.iter_mut().enumerate() {
                publisher.publish(version, [("w", Shard::new(Tensor::new(&values), &[rank * half], &[2 * half]))])?;
            }
            // Now and then long enough for a fetch on any machine.
            std::thread::sleep(std::time::Duration::from_micros(200 << version.trailing_zeros().min(12)));
        }
        Result::<()>::Ok(())
    };
    std::thread::scope(|scope| {
        scope.spawn(|| train().unwrap());
        let mut found = vec![0u64; 2 * half];
        let mut is_whole = || {
            let version = subscriber.fetch([("w", Tensor::new_mut(&mut found))], Version::Newest)?;
            Ok(found == vec![version; 2 * half])
        };
        let first_fault: Option<Result<bool>> = (0..fetches).map(|_| is_whole()).find(|outcome| *outcome != Ok(true));
        is_done.store(true, Relaxed);
        assert_eq!(first_fault, None);
    });
    Ok(())
}

fn a_stopped_or_dead_subscriber_holds_up_no_publisher(fabric: &Fabric) -> Result<()> {
    let own = node(fabric)?;
    let mut publisher = Publisher::new(&own, "policy")?;
    let mut publish = |version: u64| publisher.publish(version, [("w", Tensor::new(&vec![version; 50_000]))]);
    publish(1)?;
    let mut child = fabric.child(own.address(), |address| -> Result<()> {
        let (mut subscriber, mut found) = (Subscriber::new(&own, "policy", [address])?, vec![0u64; 50_000]);
        let mut last = 0;
        loop {
            let version = subscriber.fetch([("w", Tensor::new_mut(&mut found))], Version::Newest)?;
            assert!(found == vec![version; 50_000]);
            if std::mem::replace(&mut last, version) != version {
                say(&version.to_string());
            }
        }
    });
    assert_eq!(child.hear(), "1");
    kill_process(Pid::from_child(&child.child), Signal::STOP).unwrap();
    farwrite::within(std::time::Duration::ZERO, || (2..6).try_for_each(&mut publish))?;
    kill_process(Pid::from_child(&child.child), Signal::CONT).unwrap();
    while child.hear() != "5" {}
    kill_process(Pid::from_child(&child.child), Signal::STOP).unwrap();
    // Another length needs new memory, and the release of the old has to wait for the subscriber.
    for version in 6..9 {
        farwrite::within(std::time::Duration::ZERO, || publisher.publish(version, [("w", Tensor::new(&[version]))]))?;
    }
    drop(child);
    let mut found = [0u64];
    Subscriber::new(&node(fabric)?, "policy", [own.address()])?
        .fetch([("w", Tensor::new_mut(&mut found))], Version::Newest)?;
    assert_eq!(found, [8]);
    Ok(())
}

fn a_publisher_restarts_at_its_address_with_other_shapes(fabric: &Fabric) -> Result<()> {
    let mut trainer = Trainer::halves(fabric)?;
    let mut subscriber = trainer.subscriber(fabric)?;
    trainer.publish(9, 0..2)?;
    assert_eq!(fetch(&mut subscriber, &ALL, Version::Newest)?, 9);

    let address = trainer.0[1].2.address().to_owned();
    let (.., old) = trainer.0.pop().unwrap();
    old.abort();
    drop(old);
    refused(briefly(|| fetch(&mut subscriber, &ALL, Version::Newest)), &[&address]);
    assert_eq!(subscriber.version(), Some(9));

    // Both go back to an earlier version, one of them on the node that it had.
    let (first, second) = (trainer.0.pop().unwrap().2, Node::listen_with(&address, &fabric.config)?);
    for (node, block) in [(first, [0..7, 0..5, 0..6]), (second, [0..7, 5..10, 0..6])] {
        trainer.0.push((Publisher::new(&node, "policy")?, block, node));
    }
    trainer.publish(3, 0..2)?;
    assert_eq!(fetch(&mut subscriber, &ALL, Version::Newest)?, 3);
    Ok(())
}

fn memory_is_a_copy_for_each_version_kept_and_goes_with_the_publisher(fabric: &Fabric) -> Result<()> {
    let (own, weight) = (node(fabric)?, vec![1.5f32; 1 << 16]);
    let mut publisher = Publisher::new_with(&own, "policy", PublisherOptions::new().keep(3))?;
    for version in 0..10 {
        publisher.publish(version, ["embedding", "head"].map(|tied| (tied, Tensor::new(&weight))))?;
    }
    let memory = own.pool().names()?.into_iter().filter(|name| name.ends_with("/cpu"));
    let sizes: Vec<_> = memory.map(|name| own.pool().find::<farwrite::Byte>(&name).unwrap().unwrap().len()).collect();
    assert_eq!(sizes, [4 << 16; 3]);

    let (mut embedding, mut head) = (vec![0f32; 1 << 16], vec![0f32; 1 << 16]);
    let untied = [("embedding", Tensor::new_mut(&mut embedding)), ("head", Tensor::new_mut(&mut head))];
    Subscriber::new(&node(fabric)?, "policy", [own.address()])?.fetch(untied, Version::Exactly(7))?;
    assert!(embedding == weight && head == weight);
    drop(publisher);
    assert!(own.pool().names()?.is_empty());
    Ok(())
}

/// Over shm the subscriber would read the stopped publisher's memory by itself.
#[test]
fn a_fetch_that_is_cut_short_names_the_publisher_and_disowns_the_values() -> Result<()> {
    let fabric =
        Fabric::new(Transport::Tcp, "weights::a_fetch_that_is_cut_short_names_the_publisher_and_disowns_the_values");
    let (own, len) = (node(&fabric)?, 8 << 20);
    let mut publisher = Publisher::new(&own, "policy")?;
    let mut child = fabric.child("", |_| {
        publisher.publish(1, [("theirs", Tensor::new(&vec![7u64; len]))])?;
        say(own.address());
        Ok(())
    });
    let address = child.hear();
    publisher.publish(1, [("ours", Tensor::new(&[1u64]))])?;
    let server = node(&fabric)?;
    let mut subscriber = Subscriber::new(&server, "policy", [own.address(), &address])?;
    let (ours, theirs) = (server.pool().alloc::<u64>("ours", 1)?, server.pool().alloc::<u64>("theirs", len)?);
    subscriber.fetch([("ours", Tensor::new_mut(&ours))], Version::Newest)?;
    let both = || [("ours", Tensor::new_mut(&ours)), ("theirs", Tensor::new_mut(&theirs))];
    let error = std::thread::scope(|scope| {
        scope.spawn(|| {
            while theirs.get(0) == Ok(0) {
                std::thread::yield_now();
            }
            kill_process(Pid::from_child(&child.child), Signal::STOP).unwrap();
        });
        loop {
            let outcome =
                farwrite::within(std::time::Duration::from_secs(2), || subscriber.fetch(both(), Version::Newest));
            if let Some(error) = outcome.err().filter(|_| theirs.get(0) != Ok(0)) {
                break error;
            }
        }
    });
    // The stop may have come between two fetches.
    assert!(error.to_string().contains(&address), "{error}");
    assert_eq!(subscriber.version().is_none(), error.to_string().contains("no whole version"), "{error}");
    Ok(())
}
