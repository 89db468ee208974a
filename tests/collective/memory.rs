//! What a collective allocates.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use farwrite::{Config, Job, Reduce, Transport};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Tally;

#[global_allocator]
static TALLY: Tally = Tally;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Tally {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn a_dropped_group_gives_its_rings_back() {
    let mut config = Config::default();
    (config.transport, config.channel_budget) = (Some(Transport::Shm), Some(4 << 20));
    let rank =
        |job: Job| (0..100).try_for_each(|_| job.group(&[0, 1, 2, 3], 0)?.barrier()).and_then(|()| job.barrier());
    assert_eq!(Job::local_with(4, &config, rank).unwrap(), vec![Ok(()); 4]);
}

#[test]
fn extra_memory_does_not_grow_with_the_buffer() {
    const LEN: usize = 3 << 19;
    crate::ranks(3, Transport::Shm, |job| {
        let (whole, mut part) = (job.pool().alloc::<f64>("whole", LEN)?, vec![1.0; LEN / 3]);
        let before = ALLOCATED.get();
        job.allgather(&part, &whole)?;
        job.allreduce(&whole, Reduce::Sum)?;
        job.broadcast(&whole, 0)?;
        job.reduce_scatter(&whole, &mut part, Reduce::Sum)?;
        job.gather(&part, &whole, 1)?;
        job.reduce(&whole, Reduce::Max, 2)?;
        let allocated = ALLOCATED.get() - before;
        assert!(allocated < 1 << 20, "{allocated} bytes for a buffer of 12 MiB");
        assert!(part.iter().all(|&sum| sum == 9.0));
        Ok(())
    });
}
