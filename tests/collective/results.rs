//! What the collectives compute.

use std::fmt::Debug;

use farwrite::{Job, Reduce, Reducible, Result, Transport, bf16, f16};

use crate::{affordable, large, noise, ranks};

crate::over_every_transport!(
    every_type_and_operation_gives_the_exact_result,
    any_length_works_on_any_number_of_ranks,
    segments_work_as_slices_do,
    sixteen_bit_types_are_rounded_once,
    groups_run_side_by_side_in_their_own_order,
    nobody_leaves_a_barrier_before_everyone_has_come,
);

fn value(rank: usize, index: usize) -> i32 {
    ((index * 7 + rank * 13) % 41) as i32 - 20
}

fn check_type<T: Reducible + PartialEq + Debug>(job: &Job, from: fn(f64) -> T) -> Result<()> {
    let ops = [Reduce::Sum, Reduce::Avg, Reduce::Min, Reduce::Max];
    for (len, op) in [37, 8300].into_iter().flat_map(|len| ops.map(|op| (len, op))) {
        let expected = |index| {
            let all = (0..job.size()).map(|rank| value(rank, index));
            from(match op {
                Reduce::Sum => all.sum::<i32>().into(),
                Reduce::Avg => f64::from(all.sum::<i32>()) / job.size() as f64,
                Reduce::Min => all.min().unwrap().into(),
                _ => all.max().unwrap().into(),
            })
        };
        let expected: Vec<T> = (0..len).map(expected).collect();
        let mut values: Vec<T> = (0..len).map(|index| from(value(job.rank(), index).into())).collect();
        let mut share = vec![from(99.0); job.share(len).len()];
        job.reduce_scatter(&values, &mut share, op)?;
        assert!(share == expected[job.share(len)], "reduce_scatter {op} of {len} {}", T::DTYPE);
        job.allreduce(&mut values, op)?;
        assert!(values == expected, "allreduce {op} of {len} {}", T::DTYPE);
    }
    Ok(())
}

fn every_type_and_operation_gives_the_exact_result(transport: Transport) {
    for size in affordable(transport, &[2, 1, 3]) {
        ranks(size, transport, |job| {
            check_type(job, f16::from_f64)?;
            check_type(job, bf16::from_f64)?;
            check_type(job, |value| value as f32)?;
            check_type(job, |value| value)?;
            check_type(job, |value| value as i32)?;
            check_type(job, |value| value as i64)
        });
    }
}

fn check_length(job: &Job, len: usize) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let of = |rank: usize| (0..len).map(move |index| (index * (rank + 1)) as i32);
    let mine: Vec<_> = of(rank).collect();
    let sums: Vec<_> = of(size * (size + 1) / 2 - 1).collect();

    let mut values = mine.clone();
    job.allreduce(&mut values, Reduce::Sum)?;
    assert!(values == sums, "allreduce of {len} on {size}");

    let mut share = vec![-1; job.share(len).len()];
    job.reduce_scatter(&mine, &mut share, Reduce::Sum)?;
    assert!(share == sums[job.share(len)], "reduce_scatter of {len} on {size}");

    let mut all = vec![-1; len * size];
    job.allgather(&mine, &mut all)?;
    assert!(all.into_iter().eq((0..size).flat_map(of)), "allgather of {len} on {size}");

    let mut bytes: Vec<_> = of(rank).map(|value| value as u8 ^ rank as u8).collect();
    let root = len % size;
    job.broadcast(&mut bytes, root)?;
    assert!(bytes.into_iter().eq(of(root).map(|value| value as u8 ^ root as u8)), "broadcast of {len} on {size}");
    Ok(())
}

fn any_length_works_on_any_number_of_ranks(transport: Transport) {
    for size in affordable(transport, &[3, 1, 2, 4, 5, 7, 8]) {
        let longest = if size <= 3 { large(transport) * size / 2 } else { 40_000 };
        let lengths = [0, 1, 2, 5, 9, 8192, 8193, 32_769, longest];
        ranks(size, transport, |job| lengths.into_iter().try_for_each(|len| check_length(job, len)));
    }
}

fn segments_work_as_slices_do(transport: Transport) {
    ranks(3, transport, |job| {
        for len in [10, large(transport) / 4] {
            let segment = |name: &str, len| job.pool().alloc::<f32>(&format!("{name} {len}"), len);
            let (mut values, shared) = (noise(job.rank(), len), segment("values", len)?);
            shared.copy_from(0, &values)?;

            let (mut all, shared_all) = (vec![0.0; 3 * len], segment("all", 3 * len)?);
            job.allgather(&values, &mut all)?;
            job.allgather(&shared, &shared_all)?;
            assert!(shared_all.to_vec()? == all);

            let (mut share, shared_share) = (vec![0.0; job.share(len).len()], segment("share", job.share(len).len())?);
            job.reduce_scatter(&values, &mut share, Reduce::Avg)?;
            job.reduce_scatter(&shared, &shared_share, Reduce::Avg)?;
            assert!(shared_share.to_vec()? == share);

            // The ranks need not use the same kind of memory.
            if job.rank() == 0 {
                job.allreduce(&mut values, Reduce::Sum)?;
                job.allreduce(&shared, Reduce::Sum)?;
            } else {
                job.allreduce(&shared, Reduce::Sum)?;
                job.allreduce(&mut values, Reduce::Sum)?;
            }
            assert!(shared.to_vec()? == values);

            shared.copy_from(0, &noise(job.rank(), len))?;
            job.broadcast(shared.slice(1..), 1)?;
            assert!(shared.to_vec()? == [&noise(job.rank(), 1), &noise(1, len)[1..]].concat());
            assert!(
                job.allreduce(shared.slice(..=len), Reduce::Sum).unwrap_err().to_string().contains("out of bounds")
            );
        }
        Ok(())
    });
}

fn sixteen_bit_types_are_rounded_once(transport: Transport) {
    ranks(5, transport, |job| {
        for len in [3, 9000] {
            // 256 + 1 is 256 in bf16, and 60000 + 60000 is infinite in f16.
            let mut sums = vec![bf16::from_f32(if job.rank() == 0 { 256.0 } else { 1.0 }); len];
            job.allreduce(&mut sums, Reduce::Sum)?;
            assert!(sums.iter().all(|sum| sum.to_f32() == 260.0));
            let mut means = vec![f16::from_f32(60_000.0); len];
            job.allreduce(&mut means, Reduce::Avg)?;
            assert!(means.iter().all(|mean| mean.to_f32() == 60_000.0));
        }
        Ok(())
    });
}

fn groups_run_side_by_side_in_their_own_order(transport: Transport) {
    ranks(3, transport, |job| {
        let lists: [(&[usize], u64); 4] = [(&[2, 0, 1], 7), (&[0, 1, 2], u64::MAX), (&[1, 0], 7), (&[2], 7)];
        std::thread::scope(|scope| {
            for (list, tag) in lists.into_iter().filter(|(list, _)| list.contains(&job.rank())) {
                scope.spawn(move || {
                    for round in 0..3 {
                        let mut group = job.group(list, tag).unwrap();
                        assert_eq!((group.ranks()[group.rank()], group.size()), (job.rank(), list.len()));
                        let mut all = vec![0; list.len()];
                        group.allgather(&[job.rank() as u64 + round], &mut all).unwrap();
                        assert!(all.into_iter().eq(list.iter().map(|&rank| rank as u64 + round)));
                        let mut values = vec![job.rank() as u32; 9000];
                        group.broadcast(&mut values, 0).unwrap();
                        assert!(values == vec![list[0] as u32; 9000]);
                    }
                });
            }
        });
        Ok(())
    });
}

fn nobody_leaves_a_barrier_before_everyone_has_come(transport: Transport) {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let arrivals = AtomicUsize::new(0);
    ranks(5, transport, |job| {
        let mut group = job.group(&[0, 1, 2, 3, 4], 0)?;
        (1..=10).try_for_each(|round| {
            arrivals.fetch_add(1, SeqCst);
            group.barrier().map(|()| assert!(arrivals.load(SeqCst) >= 5 * round))
        })
    });
}

#[test]
fn every_rank_gets_the_same_bits_on_every_run_and_transport() {
    for len in [1000, 150_000] {
        let run = |transport| {
            ranks(6, transport, |job| {
                let mut values = noise(job.rank(), len);
                values[0] = f32::from_bits(0x7fc0_0001 + job.rank() as u32);
                job.allreduce(&mut values, Reduce::Avg)?;
                Ok(values.into_iter().map(f32::to_bits).collect::<Vec<_>>())
            })
        };
        let results = [Transport::Shm, Transport::Shm, Transport::Tcp].map(run).concat();
        assert!(results.iter().all(|result| *result == results[0]));
        let mean = (0..6).map(|rank| noise(rank, 2)[1]).sum::<f32>() / 6.0;
        assert!(f32::from_bits(results[0][0]).is_nan() && (f32::from_bits(results[0][1]) - mean).abs() < 1e-6);
    }
}

#[test]
fn a_group_may_mix_transports() {
    let listen = |transport| {
        let mut config = farwrite::Config::default();
        config.transport = Some(transport);
        farwrite::Node::listen_with("127.0.0.1:0", &config).unwrap()
    };
    let nodes = [Transport::Auto, Transport::Auto, Transport::Tcp].map(listen);
    std::thread::scope(|scope| {
        for (rank, node) in nodes.iter().enumerate() {
            let job = Job::from_addresses(node.clone(), rank, nodes.iter().map(|node| node.address())).unwrap();
            scope.spawn(move || {
                check_length(&job, 150_001).unwrap();
                let expected = if rank == 0 { Transport::Shm } else { Transport::Tcp };
                assert_eq!(job.peer((rank + 1) % 3).unwrap().transport(), expected);
            });
        }
    });
}
