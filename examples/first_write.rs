//! Rank 0 writes a tensor straight into rank 1's memory, by name.
//!
//!     cargo build --bins --examples
//!     target/debug/farwrite run -n 2 -- target/debug/examples/first_write

use farwrite::{Job, Result};

/// Which of the segment's counters says that the data is there.
const READY: u32 = 0;

fn main() -> Result<()> {
    let job = Job::from_env()?;
    let weights = job.pool().alloc::<f32>("fc1.weight", 4)?;
    // With no launcher the job has one rank, which writes to itself.
    let last = job.size() - 1;

    if job.rank() == 0 {
        let peer = job.peer(last)?;
        let target = peer.segment::<f32>("fc1.weight")?; // Waits until the name is published.
        let mut queue = peer.queue()?;
        queue.write_notify(&[1.0, 2.0, 3.0, 4.0][..], target.slice(..), READY)?;
        queue.flush()?;
        println!("rank 0 wrote fc1.weight over {}", peer.transport());
    }
    if job.rank() == last {
        weights.wait(READY, 1)?;
        println!("rank {last} has fc1.weight = {:?}", weights.to_vec()?);
    }
    job.barrier()
}
