//! A warm path allocates nothing.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use farwrite::Peer;

use crate::harness::{Outcome, Rank};

// A simulated device allocates on its caller's thread, and only real ones span processes.
crate::contracts![@processes a_warm_write_allocates_nothing];

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(address, layout) }
    }
}

fn a_warm_write_allocates_nothing(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both::<u8>("target", 200_000)?, r.peer.queue()?);
    let (source, plain) = (r.node.pool().alloc::<u8>("source", 50_000)?, vec![1; 50_000]);
    let (mut both, mut buffer) = (Peer::connect_to::<u8>(&r.peer, &r.peer, 0, 1000)?, [0; 1000]);
    let mut round = |round: u64| {
        for len in [8, 1000, 50_000] {
            let ticket = queue.write(source.slice(..len), theirs.slice(..len))?;
            queue.wait(ticket)?;
            queue.batch(|queue| queue.write_notify(&plain[..len], theirs.slice(100_000..100_000 + len), 0))?;
            queue.flush()?;
            both.write_remote(&plain[..len.min(1000)])?;
            both.read_remote(&mut buffer)?;
        }
        ours.wait(0, 3 * round).map(drop)
    };
    (1..=20).try_for_each(&mut round)?;
    let before = ALLOCATIONS.get();
    assert!(before > 0, "the allocator does not count");
    (21..=60).try_for_each(&mut round)?;
    assert_eq!(ALLOCATIONS.get() - before, 0);
    Ok(())
}
