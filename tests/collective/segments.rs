//! Large segments, which a neighbour reads where they are.

use std::time::Duration;

use farwrite::{Config, Job, Node, Reduce, Reducible, Result, Segment, Transport, bf16, within};

use crate::{affordable, noise, ranks, ranks_with};

crate::over_every_transport!(any_mix_of_memory_gives_the_bits_of_plain_memory, a_name_may_be_published_again);

/// Just over the 1 MiB of `f32`s from which verbs reads directly.
const LEN: usize = 262_151;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Allocated,
    Adopted,
    Released,
    OfAnotherNode,
}

/// A segment that has `values` from its second element on.
fn holding<T: Reducible>(job: &Job, kind: Kind, name: &str, values: &[T]) -> Result<Segment<T>> {
    let segment = match kind {
        Kind::Allocated | Kind::Released => job.pool().alloc(name, values.len() + 1)?,
        Kind::Adopted => job.pool().adopt(name, vec![values[0]; values.len() + 1])?,
        Kind::OfAnotherNode => Node::listen("127.0.0.1:0")?.pool().alloc(name, values.len() + 1)?,
    };
    if let Kind::Released = kind {
        job.pool().release(name)?;
    }
    segment.copy_from(1, values).map(|()| segment)
}

fn check_calls<T: Reducible + PartialEq>(job: &Job, kind: Kind, values: Vec<T>) -> Result<()> {
    let name = |call: &str| format!("{call} {}", T::DTYPE);
    let (len, share) = (values.len(), job.share(values.len()));
    let segment = holding(job, kind, &name("values"), &values)?;
    let (mut sums, mut own_sums) = (values.clone(), values[share.clone()].to_vec());
    job.allreduce(&mut sums, Reduce::Avg)?;
    job.reduce_scatter(segment.slice(1..), &mut own_sums, Reduce::Avg)?;
    assert!(own_sums == sums[share] && segment.to_vec()?[1..] == values, "{kind:?}");
    job.allreduce(segment.slice(1..), Reduce::Avg)?;
    assert!(segment.to_vec()?[1..] == sums, "{kind:?}");

    let mut roots = values.clone();
    job.broadcast(&mut roots, 1)?;
    segment.copy_from(1, &values)?;
    job.broadcast(segment.slice(1..), 1)?;
    assert!(segment.to_vec()?[1..] == roots, "{kind:?}");

    let part = &values[..len.div_ceil(job.size())];
    let mut all = part.repeat(job.size());
    let gathered = holding(job, kind, &name("all"), &all)?;
    job.allgather(part, &mut all)?;
    job.allgather(part, gathered.slice(1..))?;
    assert!(gathered.to_vec()?[1..] == all, "{kind:?}");
    Ok(())
}

const MIXES: [&[Kind]; 3] = {
    use Kind::*;
    [&[Allocated, Allocated, Released], &[Allocated, Allocated], &[Allocated, Allocated, Adopted, OfAnotherNode]]
};

fn any_mix_of_memory_gives_the_bits_of_plain_memory(transport: Transport) {
    for kinds in affordable(transport, &MIXES) {
        let len = if transport == Transport::Verbs { LEN } else { LEN / 2 };
        ranks(kinds.len(), transport, |job| {
            check_calls(job, kinds[job.rank()], noise(job.rank(), len))?;
            check_calls(job, kinds[job.rank()], noise(job.rank(), LEN / 8).into_iter().map(bf16::from_f32).collect())
        });
    }
}

#[cfg(feature = "testing")]
fn simulated(profile: &str) -> Config {
    let mut config = Config::default();
    (config.transport, config.device) = (Some(Transport::Verbs), Some(profile.into()));
    config
}

#[test]
#[cfg(feature = "testing")]
fn reads_give_the_same_bits_on_every_simulated_nic() {
    for (profile, kinds) in farwrite::testing::SIM_PROFILES.into_iter().zip(MIXES.iter().cycle()) {
        ranks_with(kinds.len(), &simulated(profile), |job| check_calls(job, kinds[job.rank()], noise(job.rank(), LEN)));
    }
}

fn a_name_may_be_published_again(transport: Transport) {
    ranks(2, transport, |job| {
        for round in 1..=2 {
            let segment = holding(job, Kind::Allocated, "values", &vec![round; LEN])?;
            job.allreduce(segment.slice(1..), Reduce::Sum)?;
            assert!(segment.to_vec()?[1..] == vec![2 * round; LEN]);
            job.pool().release("values")?.wait()?;
        }
        Ok(())
    });
}

/// The KiB that the root of a broadcast of `LEN` `f32`s sends, and those that the other rank reads with a queue.
fn kib_of_a_broadcast(config: &Config) -> Vec<u64> {
    ranks_with(2, config, |job| {
        job.broadcast(&job.pool().alloc::<f32>("values", LEN)?, 0)?;
        Ok(job.peer(1 - job.rank())?.stats()?.bytes / 1024)
    })
}

#[test]
fn no_byte_of_a_mapped_segment_passes_through_a_channel() {
    assert_eq!(kib_of_a_broadcast(&Config::default()), [0, 0]);
}

#[test]
#[cfg(feature = "testing")]
fn over_verbs_a_result_is_read_straight_into_its_segment() {
    assert_eq!(kib_of_a_broadcast(&simulated("sim/mlx5-roce")), [0, 1024]);
}

/// Rank 0 has less and less time, and reuses its buffer as soon as it has failed.
#[test]
fn a_reader_never_succeeds_with_what_an_owner_stored_after_it_gave_up() {
    const LEN: usize = 8 << 20;
    ranks(2, Transport::Shm, |job| {
        let segment = job.pool().alloc::<i32>("values", LEN)?;
        let ones = vec![1; LEN];
        for microseconds in [60_000_000, 8000, 4000, 2000, 1000, 500, 250] {
            let mut group = job.group(&[0, 1], 0)?;
            if job.rank() == 0 {
                segment.copy_from(0, &ones)?;
                group.barrier()?;
                let outcome = within(Duration::from_micros(microseconds), || group.broadcast(&segment, 0));
                segment.copy_from(LEN - 1, &[-1])?;
                assert!(outcome.is_ok() || microseconds < 60_000_000);
            } else if group.barrier().and_then(|()| group.broadcast(&segment, 0)).is_ok() {
                assert_eq!(segment.get(LEN - 1)?, 1);
            }
            job.barrier()?;
        }
        Ok(())
    });
}
