//! Collectives that run in the background.

use std::sync::Barrier;
use std::time::Duration;

use farwrite::{ErrorKind, Reduce, Transport, within};

use crate::failures::assert_names;
use crate::{large, ranks};

crate::over_every_transport!(
    calls_run_in_the_order_of_their_starts_and_match_blocking_ones,
    a_call_goes_on_with_no_wait_and_with_its_handle_and_its_group_dropped,
    a_call_that_fails_gives_its_buffers_back,
    a_blocking_call_that_gives_up_behind_another_fails_the_group,
);

fn calls_run_in_the_order_of_their_starts_and_match_blocking_ones(transport: Transport) {
    let len = large(transport);
    ranks(2, transport, |job| {
        let me = job.rank() as i32;
        if me == 0 {
            let (mut values, mut pair) = (vec![1; len], [0; 2]);
            job.allreduce(&mut values, Reduce::Sum)?;
            job.allreduce(&mut values, Reduce::Product)?;
            job.broadcast(&mut [7], 0)?;
            job.reduce(&mut [2], Reduce::Max, 1)?;
            job.allgather(&[8], &mut pair)?;
            job.allgather_uneven(&[4, 5], &mut [0; 3], &[2, 1])?;
            job.reduce_scatter(&[1, 2], &mut [0], Reduce::Sum)?;
            job.gather(&[3], &mut [], 1)?;
            job.scatter(&[5, 6], &mut [0], 0)?;
            job.all_to_all(&[1, 2], &mut pair, None, None)?;
            return job.allreduce(&mut [1u8], Reduce::Sum);
        }
        let values = job.pool().adopt("values", vec![2; len])?;
        job.allreduce_async(values.clone(), Reduce::Sum);
        job.allreduce_async(values.clone(), Reduce::Product);
        let alone = [job.broadcast_async(vec![0], 0), job.reduce_async(vec![me], Reduce::Max, 1)];
        let paired = [
            job.allgather_async(vec![me], vec![0; 2]),
            job.allgather_uneven_async(vec![me], vec![0; 3], &[2, 1]),
            job.reduce_scatter_async(vec![10, 20], vec![0], Reduce::Sum),
            job.gather_async(vec![me], vec![0; 2], 1),
            job.scatter_async(vec![], vec![0], 0),
            job.all_to_all_async(vec![3, 4], vec![0; 2], None, None),
        ];
        job.allreduce(&mut [1u8], Reduce::Sum)?;
        assert!(paired.iter().all(|pending| pending.is_done()) && values.to_vec()? == vec![9; len]);
        assert_eq!(alone.map(|mut pending| pending.wait().unwrap()), [[7], [2]]);
        let outputs = paired.map(|mut pending| pending.wait().unwrap().1);
        assert_eq!(outputs, [&[8, 1][..], &[4, 5, 1], &[22], &[3, 1], &[6], &[2, 4]]);
        Ok(())
    });
}

fn a_call_goes_on_with_no_wait_and_with_its_handle_and_its_group_dropped(transport: Transport) {
    let (step, len) = (Barrier::new(2), large(transport));
    ranks(2, transport, |job| {
        let (mut group, mut values) = (job.group(&[0, 1], 0)?, vec![1.0f32; len]);
        if job.rank() == 0 {
            let mut first = group.barrier_async();
            assert_eq!(within(Duration::ZERO, || first.wait()).unwrap_err().kind(), ErrorKind::Timeout);
            drop((group.allreduce_async(values, Reduce::Sum), group));
            step.wait();
            step.wait();
            return first.wait();
        }
        step.wait();
        group.barrier()?;
        group.allreduce(&mut values, Reduce::Sum)?;
        step.wait();
        assert!(values == vec![2.0; len]);
        assert_names(group.barrier(), 0);
        Ok(())
    });
}

fn a_call_that_fails_gives_its_buffers_back(transport: Transport) {
    ranks(2, transport, |job| {
        let values = vec![5u8; 1 + job.rank()];
        let mut pending = job.allreduce_async(values.clone(), Reduce::Sum);
        assert!(pending.wait().unwrap_err().to_string().contains("the ranks disagree"));
        assert_eq!((pending.take_back(), pending.take_back()), (Some(values), None));
        job.barrier()?;
        if job.rank() == 1 {
            job.leave();
            assert_eq!(job.broadcast_async(vec![0u8], 0).wait().unwrap_err().kind(), ErrorKind::Closed);
        } else {
            let calls = [(); 3].map(|()| job.broadcast_async(vec![0u8], 0));
            calls.into_iter().for_each(|mut pending| assert_names(pending.wait().map(drop), 1));
        }
        Ok(())
    });
}

fn a_blocking_call_that_gives_up_behind_another_fails_the_group(transport: Transport) {
    let step = Barrier::new(2);
    ranks(2, transport, |job| {
        let mut group = job.group(&[0, 1], 0)?;
        if job.rank() == 0 {
            let mut first = group.barrier_async();
            let skipped = within(Duration::from_millis(20), || group.allreduce(&mut [1], Reduce::Sum));
            assert_eq!(skipped.unwrap_err().kind(), ErrorKind::Timeout);
            step.wait();
            first.wait()?;
            assert_eq!(group.allreduce(&mut [2], Reduce::Sum).unwrap_err().kind(), ErrorKind::Closed);
        } else {
            step.wait();
            assert_names(group.barrier().and_then(|()| group.allreduce(&mut [1], Reduce::Sum)), 0);
        }
        Ok(())
    });
}
