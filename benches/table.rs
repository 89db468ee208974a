//! Tables over shm, from one rank to another that holds the only shard: `cargo bench --bench table [-- dense|rows]`.
//!
//! `FARWRITE_TRANSPORT` picks another transport. Every figure is the median of its repeats.

use std::collections::HashMap;
use std::time::Instant;

use farwrite::train::table::{Solver, Step, TableOptions};
use farwrite::{Job, Result};

const DENSE: usize = (64 << 20) / size_of::<f32>();
const ROW: usize = 16;
const BATCH: usize = 4096;
const BATCHES: usize = 200;

fn timed(times: &mut Vec<f64>, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    body().map(|()| times.push(start.elapsed().as_secs_f64()))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// A get against a read of a plain segment, by turns and into the same memory.
fn dense(job: &Job) -> Result<()> {
    let mut table = job.array_table::<f32>("dense", DENSE, TableOptions::new().servers(&[1]))?;
    let ramp = |sign: f32| (0..DENSE).map(|index| sign * index as f32).collect::<Vec<_>>();
    if job.rank() == 1 {
        job.pool().alloc::<f32>("raw", DENSE)?.copy_from(0, &ramp(-1.0))?;
    }
    job.barrier()?;
    if job.rank() == 0 {
        let (peer, up, down) = (job.peer(1)?, ramp(1.0), ramp(-1.0));
        let (raw, mut queue, mut values) = (peer.segment::<f32>("raw")?, peer.queue()?, vec![0.0; DENSE]);
        table.add(&up, Step::new())?;
        let (mut gets, mut reads) = (Vec::new(), Vec::new());
        for _ in 0..21 {
            timed(&mut gets, || table.get_into(&mut values))?;
            assert!(values == up);
            timed(&mut reads, || queue.read(&raw, &mut values).map(drop))?;
            assert!(values == down);
        }
        let [get, read] = [gets, reads].map(|times| (DENSE * 4) as f64 / median(times) / 1e9);
        let transport = peer.transport();
        println!("64 MiB over {transport}: get {get:.2} GB/s, raw read {read:.2} GB/s, ratio {:.2}", get / read);
    }
    table.close()
}

/// Batches of keys drawn evenly from a full table, against the same look-ups in a `HashMap` of this thread.
fn rows(job: &Job, count: usize) -> Result<()> {
    let options = TableOptions::new().servers(&[1]).solver(Solver::Sgd);
    let mut table = job.kv_table::<u64, f32>("rows", count, ROW, options)?;
    if job.rank() == 1 {
        return table.close();
    }
    let key = |index: usize| (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (step, mut local) = (Step::new().lr(1.0), HashMap::with_capacity(count));
    let [mut inserts, mut gets, mut adds, mut lookups] = [(); 4].map(|()| Vec::new());
    for start in (0..count).step_by(BATCH) {
        let keys: Vec<_> = (start..count.min(start + BATCH)).map(key).collect();
        let gradients: Vec<_> = keys.iter().flat_map(|key| [(key >> 48) as f32; ROW]).collect();
        timed(&mut inserts, || table.add(&keys, &gradients, step))?;
        local.extend(keys.iter().map(|&key| (key, [-((key >> 48) as f32); ROW])));
    }
    let (mut state, ones) = (1u64, vec![1.0; BATCH * ROW]);
    let (mut got, mut expected) = (vec![0.0; BATCH * ROW], vec![[0.0; ROW]; BATCH]);
    let mut draw = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        key((state >> 32) as usize % count)
    };
    for _ in 0..BATCHES {
        let keys: Vec<_> = (0..BATCH).map(|_| draw()).collect();
        timed(&mut gets, || table.get_into(&keys, &mut got))?;
        timed(&mut lookups, || {
            expected.iter_mut().zip(&keys).for_each(|(row, key)| *row = local[key]);
            Ok(())
        })?;
        assert!(got == expected.as_flattened());
        // Other keys, so that the get has not warmed the cache for the add.
        let keys: Vec<_> = (0..BATCH).map(|_| draw()).collect();
        timed(&mut adds, || table.add(&keys, &ones, step))?;
        keys.iter().for_each(|key| local.get_mut(key).unwrap().iter_mut().for_each(|value| *value -= 1.0));
    }
    let [insert, get, add, lookup] = [inserts, gets, adds, lookups].map(|times| median(times) * 1e9 / BATCH as f64);
    let rate = |nanoseconds: f64| format!("{nanoseconds:.0} ns ({:.1} M/s)", 1e3 / nanoseconds);
    let (ratio, [insert, get, add, lookup]) = (get / lookup, [insert, get, add, lookup].map(rate));
    println!("{count} keys: get {get}, add {add}, add of new keys {insert}, HashMap {lookup}, get/HashMap {ratio:.2}");
    table.close()
}

fn main() -> Result<()> {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |part: &str| chosen.is_empty() || chosen.iter().any(|name| name == part);
    let ranks = Job::local(2, |job| {
        if wanted("dense") {
            dense(&job)?;
        }
        if wanted("rows") {
            [100_000, 1_000_000, 10_000_000].into_iter().try_for_each(|count| rows(&job, count))?;
        }
        job.barrier()
    })?;
    ranks.into_iter().collect()
}
