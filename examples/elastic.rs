//! A job that outlives one of its ranks. The survivors form a new job on the nodes and pools that they have.
//!
//!     farwrite run -n 4 --keep-going -- elastic
//!
//! Rank 1 kills itself half-way. Each step moves every weight a tenth of the way to 1.

use farwrite::{Job, Reduce, Result, Segment};

const STEPS: u32 = 100;

fn train(job: &Job, weights: &Segment<f32>, step: &mut u32, is_doomed: bool) -> Result<()> {
    // A loss may fail one step at some ranks and the next at the others, so all go on from the furthest.
    let mut steps = vec![0; job.size()];
    job.allgather(&[*step], &mut steps)?;
    let furthest = (0..job.size()).max_by_key(|&rank| steps[rank]).expect("a job has a rank");
    let mut latest = weights.to_vec()?;
    job.broadcast(&mut latest, furthest)?;
    weights.copy_from(0, &latest)?;
    *step = steps[furthest];

    while *step < STEPS {
        if is_doomed && *step == STEPS / 2 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .expect("it is ours");
        }
        let old = weights.to_vec()?;
        let mut gradients: Vec<_> = old.iter().map(|weight| weight - 1.0).collect();
        // The weights change only after this has succeeded, since a call that fails leaves its buffer unspecified.
        job.allreduce(&mut gradients, Reduce::Avg)?;
        weights
            .copy_from(0, &old.iter().zip(gradients).map(|(old, gradient)| old - 0.1 * gradient).collect::<Vec<_>>())?;
        *step += 1;
    }
    job.barrier()
}

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    let (node, first_rank, majority) = (job.node().clone(), job.rank(), job.size() / 2 + 1);
    let address = |rank| Ok(job.peer(rank)?.address().to_owned());
    let mut addresses = (0..job.size()).map(address).collect::<Result<Vec<_>>>()?;
    let (weights, mut step) = (node.pool().alloc::<f32>("weights", 100_000)?, 0);

    while let Err(error) = train(&job, &weights, &mut step, first_rank == 1) {
        // Without a majority, this rank may be the one that the others have lost.
        let Some(lost) = error.rank().filter(|&lost| lost != job.rank() && job.size() > majority) else {
            return Err(error);
        };
        println!("rank {first_rank}, at step {step}: {error}");
        job.leave();
        addresses.remove(lost);
        job = Job::from_addresses(node.clone(), job.rank() - usize::from(lost < job.rank()), &addresses)?;
    }
    println!(
        "rank {first_rank} is rank {} of {} after step {step}, with weights of {:.4}",
        job.rank(),
        job.size(),
        weights.get(0)?
    );
    Ok(())
}
