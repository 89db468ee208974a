//! The ranks pass vectors round a ring of channels, until each has the sum of them all.
//!
//!     cargo build --bins --examples
//!     target/debug/farwrite run -n 3 -- target/debug/examples/channel

use farwrite::{Job, Result};

/// Tells this channel from others between the same two ranks.
const TAG: u64 = 7;
/// The largest message, in elements.
const CAPACITY: usize = 4;

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    let mut to_next = job.connect_tx::<f32>((rank + 1) % size, TAG, CAPACITY)?;
    let mut from_previous = job.connect_rx::<f32>((rank + size - 1) % size, TAG, CAPACITY)?;

    let mut vector = [rank as f32 + 1.0; CAPACITY];
    let mut sum = vector;
    for _ in 1..size {
        // A channel holds at least one message, so every rank may write before it reads.
        to_next.write_remote(&vector)?;
        from_previous.read_remote(&mut vector)?;
        sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value);
    }
    println!("rank {rank} has the sum {sum:?}");
    job.barrier()
}
