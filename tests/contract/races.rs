//! A call that runs while an end leaves gives its right answer or the error of that leaving, and nothing else.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use farwrite::{ErrorKind, Node, Peer, Tensor};

use crate::harness::{Outcome, Rank, eventually, pattern};

crate::contracts![
    pool_calls_that_race_with_a_close_are_right_or_closed,
    peer_calls_that_race_with_a_leaving_are_right_or_name_it,
    a_close_in_the_middle_of_a_message_delivers_the_earlier_ones,
    a_node_that_has_begun_to_close_says_so,
    a_release_is_done_while_a_poster_keeps_its_queue_full,
    a_release_and_a_close_in_the_middle_of_a_write_lose_no_earlier_one,
    an_owner_that_is_falling_asleep_misses_no_operation,
];

type Call<'a> = Box<dyn FnMut() -> Outcome + Send + 'a>;

/// Repeats each call on a thread of its own, runs `end` once all have succeeded, and checks the error that stops each.
fn race(calls: Vec<(&str, Call<'_>)>, end: impl FnOnce(), expected: &[ErrorKind]) {
    let (started, count) = (&AtomicUsize::new(0), calls.len());
    std::thread::scope(|scope| {
        for (name, mut call) in calls {
            scope.spawn(move || {
                let first = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut call));
                started.fetch_add(1, SeqCst);
                first.unwrap().unwrap_or_else(|error| panic!("{name}, before the end: {error:?}"));
                let error = std::iter::repeat_with(call).find_map(Result::err).unwrap();
                assert!(expected.contains(&error.kind()), "{name}: {error:?} is none of {expected:?}");
            });
        }
        eventually(|| Ok(started.load(SeqCst) == count)).unwrap();
        end();
    });
}

fn pool_calls_that_race_with_a_close_are_right_or_closed(r: &mut Rank) -> Outcome {
    // Checking a long name keeps a call longer between its first look at the node and its look at the pool.
    let [kept, passing] = ["k", "p"].map(|letter| letter.repeat(1024));
    for _ in 0..if r.rank == 0 { 8 } else { 0 } {
        let node = r.extra_node()?;
        let (pool, segment) = (node.pool(), node.pool().alloc::<u8>(&kept, 1)?);
        let calls: Vec<(_, Call)> = vec![
            ("find", Box::new(|| pool.find::<u8>(&kept).map(|found| assert!(found.is_some())))),
            ("names", Box::new(|| pool.names().map(|names| assert!(names.contains(&kept))))),
            (
                "alloc",
                Box::new(|| pool.alloc::<u8>(&kept, 1).map(|again| assert_eq!(again.as_ptr(), segment.as_ptr()))),
            ),
            ("release", Box::new(|| pool.alloc::<u8>(&passing, 1).and_then(|_| pool.release(&passing)?.wait()))),
            ("pin", Box::new(|| segment.pin())),
            ("accept", Box::new(|| node.try_accept().map(drop))),
        ];
        race(calls, || node.close(), &[ErrorKind::Closed]);
    }
    Ok(())
}

fn peer_calls_that_race_with_a_leaving_are_right_or_name_it(r: &mut Rank) -> Outcome {
    type Leaving = fn(&Node, &Peer, &Node);
    let endings: [(Leaving, _); 5] = [
        (|near, _, _| near.close(), ErrorKind::Closed),
        (|near, _, _| near.abort(), ErrorKind::Closed),
        (|_, peer, _| peer.close().unwrap(), ErrorKind::Closed),
        (|_, _, far| far.close(), ErrorKind::PeerLost),
        (|_, _, far| far.abort(), ErrorKind::PeerLost),
    ];
    for (leave, kind) in endings.into_iter().filter(|_| r.rank == 0) {
        let (near, far) = (r.extra_node()?, r.extra_node()?);
        far.pool().alloc::<u64>("mapped", 2)?.copy_from(0, &[7])?;
        far.pool().adopt("adopted", vec![7u64, 0])?;
        let peer = &near.connect(far.address())?;
        let mut calls: Vec<(_, Call)> = vec![
            ("names", Box::new(|| peer.names().map(|names| assert_eq!(names, ["mapped", "adopted"])))),
            ("find", Box::new(|| peer.find::<u64>("mapped").map(|found| assert!(found.is_some())))),
            ("queue", Box::new(|| peer.queue().map(drop))),
            ("push", Box::new(|| peer.push([("adopted", Tensor::new(&[7u64]).at(&[0]))], Some(("mapped", 0))))),
        ];
        for name in ["mapped", "adopted"] {
            let (mut queue, target) = (peer.queue()?, peer.segment::<u64>(name)?);
            let mut added = 0..;
            let operations = move || {
                let mut back = [0];
                queue.write_notify(&[7], target.slice(..1), 1)?;
                queue.read(target.slice(..1), &mut back)?;
                assert_eq!((back, Some(queue.fetch_add(&target, 1, 1)?)), ([7], added.next()));
                queue.flush()
            };
            calls.push((name, Box::new(operations)));
        }
        race(calls, || leave(&near, peer, &far), &[kind]);
    }
    Ok(())
}

fn a_close_in_the_middle_of_a_message_delivers_the_earlier_ones(r: &mut Rank) -> Outcome {
    // Each is too long for its header's line, so it takes two writes.
    for len in [100, 100, 5000, 5000, 20_000, 20_000].into_iter().filter(|_| r.rank == 0) {
        let (near, far) = (r.extra_node()?, r.extra_node()?);
        let mut tx = near.connect(far.address())?.connect_tx::<u8>(0, 100_000)?;
        let (mut rx, message, mut sent) = (far.accept()?.connect_rx::<u8>(0, 100_000)?, pattern(len, 0), 0);
        let (received, end) = std::thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let mut read = |count| rx.peek().map(|read| assert!(*read == message)).err().map(|end| (count, end));
                (0..).find_map(&mut read).unwrap()
            });
            let write: Call = Box::new(|| tx.write_remote(&message).map(|()| sent += 1));
            race(vec![("write", write)], || near.close(), &[ErrorKind::Closed]);
            reader.join().unwrap()
        });
        assert_eq!((received, end.kind()), (sent, ErrorKind::Closed), "{end}");
    }
    Ok(())
}

/// The layers above ask this to tell their own close from a peer's leaving.
fn a_node_that_has_begun_to_close_says_so(r: &mut Rank) -> Outcome {
    let near = r.extra_node()?;
    let peer = near.connect(r.peer.address())?;
    let call: Call = Box::new(|| peer.names().map(drop).inspect_err(|_| assert!(near.check().is_err())));
    race(vec![("names", call)], || near.close(), &[ErrorKind::Closed]);
    Ok(())
}

fn a_release_is_done_while_a_poster_keeps_its_queue_full(r: &mut Rank) -> Outcome {
    let ((ours, theirs), _other) = (r.both::<u8>("w", 4096)?, r.both::<u8>("other", 1)?);
    let (mut queue, is_over) = (r.peer.queue()?, r.both::<u8>("over", 0)?);
    r.sync();
    if r.rank == 1 {
        ours.wait(0, 300)?;
        r.node.pool().release("other")?.wait()?;
        return queue.notify(&is_over.1, 0).and_then(|_| queue.flush());
    }
    let source = r.alloc::<u8>("source", 4096)?;
    while is_over.0.count(0)? == 0 {
        (0..50).try_for_each(|_| queue.write_notify(&source, &theirs, 0).map(drop))?;
    }
    Ok(())
}

fn a_release_and_a_close_in_the_middle_of_a_write_lose_no_earlier_one(r: &mut Rank) -> Outcome {
    const LEN: usize = 1 << 20;
    for _ in (0..3).filter(|_| r.rank == 0) {
        let (near, far) = (r.extra_node()?, r.extra_node()?);
        let (kept, _passing) = (far.pool().alloc::<u8>("kept", 1)?, far.pool().alloc::<u8>("passing", LEN)?);
        let (peer, data, mut notified) = (near.connect(far.address())?, vec![1u8; LEN], 0);
        let (mut queue, first, second) = (peer.queue()?, peer.segment::<u8>("kept")?, peer.segment("passing")?);
        let write: Call = Box::new(|| {
            queue.notify(&first, 0).map(|_| notified += 1)?;
            queue.write(&data, &second).map(drop)
        });
        let leave = || far.pool().release("passing").map(|_| far.close()).unwrap();
        race(vec![("write", write)], leave, &[ErrorKind::PeerLost, ErrorKind::InvalidArgument]);
        queue.flush()?;
        assert_eq!(kept.count(0)?, notified);
    }
    Ok(())
}

/// The pauses lie around the times after which an owner, and then its poster, stop polling.
fn an_owner_that_is_falling_asleep_misses_no_operation(r: &mut Rank) -> Outcome {
    let (_own, theirs) = r.both_adopted::<u64>("word", 1)?;
    let (mut queue, mut found) = (r.peer.queue()?, [0]);
    let pauses = (0..12).chain(40..70).chain((900..2200).step_by(100));
    for microseconds in pauses.filter(|_| r.rank == 0) {
        queue.write(&[microseconds], &theirs)?;
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(microseconds) {}
        queue.read(&theirs, &mut found)?;
        assert_eq!(found, [microseconds]);
    }
    r.sync();
    Ok(())
}
