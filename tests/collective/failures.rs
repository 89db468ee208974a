//! Ranks that disagree, are lost or give up.

use std::sync::Barrier;
use std::time::Duration;

use farwrite::{Error, ErrorKind, Job, Reduce, Result, Transport, within};

use crate::{affordable, ranks};

const PATIENCE: Duration = Duration::from_secs(60);

crate::over_every_transport!(
    ranks_that_disagree_all_get_an_error_and_the_group_goes_on,
    a_lost_rank_is_named_on_every_rank_and_the_group_stays_failed,
    a_rank_lost_in_the_middle_of_a_ring_is_named_on_every_rank,
    a_loss_is_heard_while_another_rank_is_late,
    a_late_rank_and_one_that_has_finished_and_left_fail_nobody,
    a_rank_that_drops_its_group_is_named,
    a_time_out_fails_the_group_everywhere_and_a_new_one_works,
);

fn ranks_that_disagree_all_get_an_error_and_the_group_goes_on(transport: Transport) {
    type Odd = fn(&Job) -> Result<()>;
    let odd_calls: [(Odd, &str); 14] = [
        (|job| job.allreduce(&mut [0f32; 5], Reduce::Sum), "of 5 float32"),
        (|job| job.allreduce(&mut vec![0f32; 100_000], Reduce::Sum), "of 100000 float32"),
        (|job| job.allreduce(&mut [0f32; 0], Reduce::Sum), "of 0 float32"),
        (|job| job.allreduce(&mut [0i32; 4], Reduce::Sum), "int32"),
        (|job| job.allreduce(&mut [0f32; 4], Reduce::Max), "(max)"),
        (|job| job.broadcast(&mut [0f32; 4], 0), "broadcast"),
        (|job| job.allgather(&[0f32; 4], &mut vec![0.0; 4 * job.size()]), "allgather"),
        (|job| job.reduce(&mut [0f32; 4], Reduce::Sum, 1), "reduce (sum) of 4 float32 elements to root 1"),
        (|job| job.gather(&[0f32; 4], &mut vec![0.0; 4 * job.size()], 1), "gather of 4"),
        (|job| job.all_to_all(&[0f32; 0], &mut [], None, None), "all_to_all"),
        (|job| job.allreduce(&mut [0f32; 4], Reduce::BitOr), "bad argument"),
        (|job| job.scatter(&[0f32; 1], &mut [0.0; 4], job.rank()), "bad argument"),
        (|job| job.broadcast(&mut [0f32; 4], 99), "bad argument"),
        (|job| job.reduce_scatter(&[0f32; 4], &mut [0.0; 4], Reduce::Sum), "bad argument"),
    ];
    for (size, odd) in affordable(transport, &[(3, 2), (2, 0), (5, 4), (5, 2)]) {
        ranks(size, transport, |job| {
            for (odd_call, clue) in odd_calls {
                let mut values = [1f32; 4];
                let outcome = if job.rank() == odd { odd_call(job) } else { job.allreduce(&mut values, Reduce::Sum) };
                let error = outcome.unwrap_err();
                assert_eq!((error.kind(), values), (ErrorKind::InvalidArgument, [1.0; 4]));
                let is_own = job.rank() == odd && clue == "bad argument";
                assert!(is_own != error.to_string().contains(clue), "{error}");
                job.allreduce(&mut values, Reduce::Sum)?;
                assert_eq!(values, [size as f32; 4]);
            }
            let error = job.broadcast(&mut [0u8], usize::from(job.rank() == odd)).unwrap_err();
            assert!(error.to_string().contains("from root 1"), "{error}");
            Ok(())
        });
    }
}

#[track_caller]
pub fn assert_names(outcome: Result<()>, lost: usize) {
    match outcome {
        Err(Error::PeerLost { peer, .. }) if peer.starts_with(&format!("rank {lost} ")) => {}
        other => panic!("expected the loss of rank {lost}, not {other:?}"),
    }
}

fn a_lost_rank_is_named_on_every_rank_and_the_group_stays_failed(transport: Transport) {
    for (size, lost, is_warm) in affordable(transport, &[(3, 2, true), (2, 1, true), (6, 5, true), (6, 0, false)]) {
        let step = Barrier::new(size);
        ranks(size, transport, |job| {
            if is_warm {
                job.allreduce(&mut [0], Reduce::Sum)?;
            }
            step.wait();
            if job.rank() == lost {
                job.abort();
                step.wait();
                return Ok(());
            }
            step.wait();
            assert_names(job.broadcast(&mut [0u8], 1 - lost % 2), lost);
            assert_names(job.allreduce(&mut [0], Reduce::Sum), lost);
            Ok(())
        });
    }
}

fn a_rank_lost_in_the_middle_of_a_ring_is_named_on_every_rank(transport: Transport) {
    ranks(4, transport, |job| {
        let mut values = vec![0f32; 1 << 20];
        let next = job.peer((job.rank() + 1) % 4)?;
        std::thread::scope(|scope| {
            if job.rank() == 2 {
                scope.spawn(|| {
                    while next.stats().unwrap().bytes < 100_000 {
                        std::thread::yield_now();
                    }
                    job.abort();
                });
            }
            let outcome = std::iter::repeat_with(|| job.allreduce(&mut values, Reduce::Sum)).find(Result::is_err);
            if job.rank() != 2 {
                assert_names(outcome.unwrap(), 2);
            }
        });
        Ok(())
    });
}

fn a_loss_is_heard_while_another_rank_is_late(transport: Transport) {
    type Wait = fn(&Job) -> Result<()>;
    let waits: [Wait; 2] = [|job| job.allreduce(&mut [0], Reduce::Sum), Job::barrier];
    let cases = [(3, 2, 0), (3, 1, 0), (3, 1, 2), (4, 3, 2), (7, 6, 2), (8, 5, 1)];
    for ((size, lost, late), wait) in
        affordable(transport, &cases).into_iter().flat_map(|case| waits.map(|wait| (case, wait)))
    {
        let step = Barrier::new(size);
        ranks(size, transport, |job| {
            wait(job)?;
            step.wait();
            let outcome = (job.rank() != lost && job.rank() != late).then(|| within(PATIENCE, || wait(job)));
            if job.rank() == lost {
                job.abort();
            }
            // The late rank comes only when the others have their errors.
            step.wait();
            if job.rank() != lost {
                assert_names(outcome.unwrap_or_else(|| wait(job)), lost);
            }
            Ok(())
        });
    }
}

fn a_late_rank_and_one_that_has_finished_and_left_fail_nobody(transport: Transport) {
    let mut config = farwrite::Config::default();
    config.transport = Some(transport);
    let rank = |job: Job| {
        // Long enough for the others to look at each other, more than once.
        let dawdle = |late| std::thread::sleep(Duration::from_millis(if job.rank() == late { 250 } else { 0 }));
        let mut sum = [1];
        dawdle(4);
        job.barrier().unwrap();
        dawdle(0);
        job.allreduce(&mut sum, Reduce::Sum).unwrap();
        sum
    };
    assert_eq!(Job::local_with(5, &config, rank).unwrap(), [[5]; 5]);
}

fn a_rank_that_drops_its_group_is_named(transport: Transport) {
    ranks(4, transport, |job| {
        let mut group = job.group(&[3, 2, 1, 0], 0)?;
        if job.rank() != 1 {
            assert_names(group.barrier(), 1);
        }
        drop(group);
        job.allreduce(&mut [0], Reduce::Sum)
    });
}

fn a_time_out_fails_the_group_everywhere_and_a_new_one_works(transport: Transport) {
    let step = Barrier::new(3);
    ranks(3, transport, |job| {
        let mut group = job.group(&[0, 1, 2], 0)?;
        if job.rank() == 0 {
            let outcome = within(Duration::from_millis(1), || group.allreduce(&mut [100], Reduce::Sum));
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
            assert!(group.barrier().unwrap_err().to_string().contains("failed in an earlier call"));
        }
        step.wait();
        if job.rank() != 0 {
            assert_names(group.allreduce(&mut [100], Reduce::Sum), 0);
        }
        let mut sum = [1];
        job.group(&[0, 1, 2], 0)?.allreduce(&mut sum, Reduce::Sum)?;
        assert_eq!(sum, [3]);
        Ok(())
    });
}

#[test]
fn bad_groups_and_buffers_are_refused_with_the_cause() {
    ranks(2, Transport::Shm, |job| {
        let (me, other) = (job.rank(), 1 - job.rank());
        let fixed = job.pool().alloc_with::<f32>("fixed", 4, farwrite::Options::new().read_only(true))?;
        let outcomes = [
            (job.group(&[me, 2], 0).map(drop), "no rank 2"),
            (job.group(&[me, me], 0).map(drop), "listed twice"),
            (job.group(&[other], 0).map(drop), "not in"),
            (job.group(&[], 0).map(drop), "not in"),
            (job.group(&[me, other], 0)?.barrier(), "different orders"),
            (job.broadcast(&mut [0u8], 2), "no root 2"),
            (job.allgather(&[0u8; 2], &mut [0; 3]), "output of 4, not 3"),
            (job.reduce_scatter(&[0; 4], &mut [0; 3], Reduce::Sum), "output of 2, not 3"),
            ("mean".parse::<Reduce>().map(drop), "sum, avg, min, max, product, band, bor, bxor"),
        ];
        for (outcome, clue) in outcomes {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(clue), "{error}");
        }
        job.allgather(&fixed, &mut [0.0; 8])
    });
}

#[test]
fn ranks_that_list_a_group_in_different_orders_are_all_told() {
    for size in 3..=6 {
        let outcomes = ranks(size, Transport::Shm, |job| {
            let mut order: Vec<_> = (0..size).collect();
            if job.rank() == size - 1 {
                order.reverse();
            }
            Ok(job.group(&order, 0)?.barrier().unwrap_err().to_string())
        });
        assert!(outcomes.iter().all(|message| message.contains("different orders")), "{outcomes:?}");
    }
}
