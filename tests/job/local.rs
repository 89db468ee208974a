//! Jobs of threads, and jobs made from addresses.

use farwrite::{Error, ErrorKind, Job, Node};

#[test]
fn results_come_in_rank_order() {
    let places = Job::local(3, |job| (job.rank(), job.local_rank(), job.size())).unwrap();
    assert_eq!(places, [(0, 0, 3), (1, 1, 3), (2, 2, 3)]);
    assert_eq!(Job::local(0, drop).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
#[should_panic(expected = "the first fault")]
fn a_panic_ends_waits_that_depend_on_no_peer_and_is_the_one_reported() {
    let _ = Job::local(3, |job| match job.rank() {
        0 => job.pool().alloc::<u8>("never", 0).unwrap().wait(0, 1).map(drop).unwrap(),
        1 => job.barrier().unwrap(),
        _ => panic!("the first fault"),
    });
}

#[test]
fn a_rank_that_does_not_exist_is_refused() {
    Job::local(2, |job| {
        assert!(matches!(job.peer(2), Err(Error::NoSuchRank { rank: 2, size: 2, .. })));
        assert!(matches!(job.connect_tx::<u8>(9, 0, 1), Err(Error::NoSuchRank { rank: 9, .. })));
        job.barrier().unwrap();
    })
    .unwrap();
}

#[test]
fn a_message_from_a_rank_that_has_left_is_still_read() {
    let left = std::sync::Barrier::new(2);
    Job::local(2, |job| {
        if job.rank() == 0 {
            job.connect_tx::<u32>(1, 5, 2).unwrap().write_remote(&[7, 8]).unwrap();
            drop(job);
            left.wait();
        } else {
            left.wait();
            assert_eq!(*job.connect_rx::<u32>(0, 5, 2).unwrap().peek().unwrap(), [7, 8]);
        }
    })
    .unwrap();
}

#[test]
fn connect_to_makes_a_ring_of_any_size() {
    for size in 1..=3 {
        Job::local(size, |job| {
            let before = (job.rank() + size - 1) % size;
            let mut ring = job.connect_to::<u64>(before, (job.rank() + 1) % size, 0, 1).unwrap();
            ring.write_remote(&[job.rank() as u64]).unwrap();
            let mut message = [9];
            ring.read_remote(&mut message).unwrap();
            assert_eq!(message, [before as u64]);
        })
        .unwrap();
    }
}

#[test]
fn bad_addresses_name_their_rank() {
    let node = Node::listen("127.0.0.1:0").unwrap();
    let own = node.address();
    for (rank, addresses, words) in [
        (2, &[own, "127.0.0.1:1"][..], "no rank 2"),
        (0, &[own, "127.0.0.1"], "rank 1 has a bad address"),
        (0, &[own, "127.0.0.1:1", "127.0.0.1:1"], "rank 1 and rank 2"),
        (1, &[own, "127.0.0.1:1"], "rank 1 and rank 0"),
    ] {
        let error = Job::from_addresses(node.clone(), rank, addresses).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
    }
}
