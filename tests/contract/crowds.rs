//! Many futures at once, on an executor that is slow to poll them.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use farwrite::{Options, Tensor, Transport, within};
use rustix::process::Signal;

use crate::executor::{Task, run};
use crate::harness::{Outcome, Rank};
use crate::signals::{await_death, patient, signal};

crate::contracts![
    @processes a_burst_of_look_ups_loses_no_peer(patient),
    a_look_up_that_nobody_polls_holds_up_no_other,
    @processes a_look_up_whose_answer_is_revoked_before_it_is_polled_finds_the_next_segment(patient),
    a_burst_of_pushes_from_either_side_loses_no_peer,
    @processes copies_of_plain_memory_are_bounded(patient),
];

/// Polls all in passes, with `around` each pass, until all have succeeded.
fn in_passes<T, F: Future<Output = farwrite::Result<T>>>(
    futures: impl Iterator<Item = F>,
    mut around: impl FnMut(&mut dyn FnMut()),
) {
    let mut pending: Vec<Pin<Box<F>>> = futures.map(Box::pin).collect();
    let context = &mut Context::from_waker(Waker::noop());
    while !pending.is_empty() {
        around(&mut || pending.retain_mut(|future| future.as_mut().poll(context).map(Result::unwrap).is_pending()));
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Rank 1 publishes aliases of one segment.
fn requests(r: &mut Rank, count: usize) -> farwrite::Result<Vec<String>> {
    let names: Vec<_> = (0..count).map(|request| format!("request {request}")).collect();
    if r.rank == 1 {
        let cache = r.node.pool().alloc::<u8>("cache", 64)?;
        for name in &names {
            r.node.pool().alias(name, cache.slice(..), Options::new())?;
        }
    }
    r.sync();
    Ok(names)
}

fn a_burst_of_look_ups_loses_no_peer(r: &mut Rank) -> Outcome {
    let (names, peer) = (requests(r, 1500)?, r.peer.clone());
    if r.rank == 0 {
        // The owner gets each pass's calls all together.
        in_passes(names.iter().map(|name| peer.segment_async::<u8>(name)), |pass| {
            signal(r, Signal::STOP);
            pass();
            signal(r, Signal::CONT);
        });
        assert!(peer.is_alive());
    }
    Ok(())
}

fn a_look_up_that_nobody_polls_holds_up_no_other(r: &mut Rank) -> Outcome {
    let (names, peer) = (requests(r, 300)?, r.peer.clone());
    if r.rank == 0 {
        let mut left: Vec<_> = names.iter().map(|name| Box::pin(peer.segment_async::<u8>(name))).collect();
        // The second pass gets as far as asking for the memory.
        for _ in 0..2 {
            left.retain_mut(|look_up| Task::new().poll(look_up.as_mut()).is_pending());
            peer.names()?;
        }
        assert_eq!(run(peer.segment_async::<u8>("cache"))?.len(), 64);
    }
    Ok(())
}

fn a_look_up_whose_answer_is_revoked_before_it_is_polled_finds_the_next_segment(r: &mut Rank) -> Outcome {
    let (name, peer) = (requests(r, 1)?.remove(0), r.peer.clone());
    let mut look_up = Box::pin(peer.segment_async::<u8>(&name));
    if r.rank == 0 {
        signal(r, Signal::STOP);
        assert!(Task::new().poll(look_up.as_mut()).is_pending());
        signal(r, Signal::CONT);
        // Look-ups are answered in order.
        peer.find::<u8>("cache")?;
    }
    r.sync();
    if r.rank == 1 {
        r.node.pool().release(&name)?.wait()?;
        r.node.pool().alloc::<u8>(&name, 7)?;
    }
    r.sync();
    if r.rank == 0 {
        assert_eq!(run(look_up)?.len(), 7);
    }
    Ok(())
}

fn a_burst_of_pushes_from_either_side_loses_no_peer(r: &mut Rank) -> Outcome {
    // Only data connections wait to be claimed.
    let count = if r.peer.transport() == Transport::Tcp { 300 } else { 10 };
    let (ours, _) = r.both::<u8>("w", 8)?;
    for side in 0..2 {
        if r.rank == side {
            let push = |_| r.peer.push_async([("w", Tensor::new(&[1u8; 8]))], Some(("w", 0)));
            in_passes((0..count).map(push), |pass| pass());
        } else {
            ours.wait_from(&r.peer, 0, count)?;
        }
        r.sync();
    }
    assert_eq!((ours.to_vec()?, ours.count(0)?), (vec![1; 8], count));
    Ok(())
}

fn copies_of_plain_memory_are_bounded(r: &mut Rank) -> Outcome {
    const LEN: usize = 4 << 20;
    let (_ours, theirs) = r.both_adopted::<u8>("w", LEN)?;
    let mut queue = r.peer.queue()?;
    queue.read(theirs.slice(..1), &mut [0])?;
    r.sync();
    if r.rank == 1 {
        return await_death(r);
    }
    signal(r, Signal::STOP);
    // A device takes writes for a stopped process.
    if r.peer.transport() != Transport::Verbs {
        let source = vec![1u8; LEN];
        let mut write = || queue.write_blocks(&source, &[0], &theirs, &[0], Some(LEN), None);
        let accepted = (0..100).take_while(|_| within(Duration::from_millis(100), &mut write).is_ok()).count();
        // The sockets' buffers hold some more.
        assert!((4..=16).contains(&accepted), "it took {accepted} copies of 4 MiB");
    }
    signal(r, Signal::KILL);
    Ok(())
}
