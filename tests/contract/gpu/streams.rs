//! Order with the caller's stream, at both ends.

use std::time::Duration;

use farwrite::{Job, Options, Segment, Tensor, on_stream, on_stream_async, within};

use super::own_gpu;
use crate::cuda::{Memory, Stream};
use crate::executor::run;
use crate::harness::{Outcome, Rank, eventually, failure, pattern, times_out};

crate::contracts![
    a_post_comes_after_the_callers_stream_and_does_not_wait_for_it,
    a_read_waits_for_kernels_that_use_its_destination,
    a_notification_or_a_notice_comes_after_the_callers_stream,
    long_lists_behind_a_kernel_meet_back_pressure,
    a_stream_that_is_not_the_callers_holds_nothing_up,
    a_kernel_sees_the_data_however_its_arrival_was_learnt,
    calls_that_wait_for_the_stream_obey_their_deadline,
    a_collective_in_flight_comes_after_the_callers_stream,
];

const LEN: usize = 200_000;

fn address(segment: &Segment<u8>) -> usize {
    segment.as_ptr().addr()
}

/// Gives what should not happen the time to.
fn never_notified(segment: &Segment<u8>, id: u32, count: u64) {
    times_out(|| segment.wait(id, count));
}

fn a_post_comes_after_the_callers_stream_and_does_not_wait_for_it(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both::<u8>("w", LEN)?, r.peer.queue()?);
    let ((_, their_flag), stream) = (r.both::<u64>("flag", 1)?, Stream::new(own_gpu(r)));
    // Setting up may wait for a busy device.
    queue.write(&ours, &theirs).and_then(|_| queue.flush())?;
    for round in 1..=2 {
        r.sync();
        if r.rank == 0 {
            let busy = stream.keep_busy();
            stream.fill(address(&ours), round, LEN);
            let ticket = match round {
                1 => on_stream(stream.as_raw(), || queue.write_notify(&ours, &theirs, 0)),
                _ => run(on_stream_async(stream.as_raw(), queue.write_notify_async(&ours, &theirs, 0))),
            }?;
            queue.write_notify(&[round.into()], &their_flag, 0)?;
            assert!(!queue.is_done(ticket)?);
            r.sync();
            r.sync();
            // The queue goes on with no further call.
            drop(busy);
        } else {
            r.sync();
            never_notified(&ours, 0, round.into());
            let flag = r.node.pool().find::<u64>("flag")?.unwrap();
            assert!(flag.count(0)? < round.into());
            r.sync();
            flag.wait(0, round.into())?;
            assert!(ours.count(0)? == u64::from(round) && ours.to_vec()? == [round; LEN]);
        }
    }
    Ok(())
}

fn a_read_waits_for_kernels_that_use_its_destination(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both::<u8>("w", LEN)?, r.peer.queue()?);
    ours.copy_from(0, &pattern(LEN, 1))?;
    r.sync();
    if r.rank == 0 {
        let stream = Stream::new(own_gpu(r));
        queue.read(&theirs, &ours).and_then(|_| queue.flush())?;
        let busy = stream.keep_busy();
        stream.fill(address(&ours), 9, LEN);
        let ticket = on_stream(stream.as_raw(), || queue.read(&theirs, &ours))?;
        times_out(|| queue.wait(ticket));
        drop(busy);
        eventually(|| queue.is_done(ticket))?;
        assert!(stream.read(address(&ours), LEN) == pattern(LEN, 1));
    }
    Ok(())
}

fn a_notification_or_a_notice_comes_after_the_callers_stream(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both_adopted::<u8>("w", LEN)?, r.peer.queue()?);
    let (stream, mut back) = (Stream::new(own_gpu(r)), vec![0; LEN]);
    queue.read(&theirs, &mut back)?;
    for round in 1..=2 {
        r.sync();
        if r.rank == 0 {
            let busy = stream.keep_busy();
            stream.fill(address(&ours), round, LEN);
            on_stream(stream.as_raw(), || match round {
                1 => queue.notify(&theirs, 0).map(drop),
                _ => queue.send_notice(b"ready"),
            })?;
            r.sync();
            r.sync();
            drop(busy);
        } else {
            r.sync();
            let arrival = || if round == 1 { ours.wait(0, 1).map(drop) } else { r.node.read_notice().map(drop) };
            times_out(arrival);
            r.exchange("");
            if round == 1 { ours.wait(0, 1).map(drop) } else { r.node.read_notice().map(drop) }?;
            queue.read(&theirs, &mut back)?;
            assert!(back == [round; LEN]);
        }
    }
    Ok(())
}

fn long_lists_behind_a_kernel_meet_back_pressure(r: &mut Rank) -> Outcome {
    const COUNT: usize = 1 << 18;
    let ((ours, theirs), mut queue) = (r.both::<u8>("w", COUNT)?, r.peer.queue()?);
    r.sync();
    if r.rank == 0 {
        let (stream, near) = (Stream::new(own_gpu(r)), (0..COUNT).collect::<Vec<_>>());
        let far: Vec<_> = near.iter().rev().copied().collect();
        queue.write(&ours, &theirs).and_then(|_| queue.flush())?;
        let _busy = stream.keep_busy();
        let mut post = || on_stream(stream.as_raw(), || queue.write_blocks(&ours, &near, &theirs, &far, Some(1), None));
        post()?;
        times_out(post);
        r.peer.abort();
    }
    Ok(())
}

fn a_stream_that_is_not_the_callers_holds_nothing_up(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both::<u8>("w", LEN)?, r.peer.queue()?);
    let source = r.adopt("source", pattern(LEN, 2))?;
    queue.write(&source, &theirs).and_then(|_| queue.flush())?;
    r.sync();
    let _busy = Stream::new(own_gpu(r)).keep_busy();
    queue.write_notify(&source, &theirs, 0)?;
    ours.wait(0, 1)?;
    assert!(ours.to_vec()? == pattern(LEN, 2));
    r.sync();
    Ok(())
}

fn a_kernel_sees_the_data_however_its_arrival_was_learnt(r: &mut Rank) -> Outcome {
    let ((ours, theirs), mut queue) = (r.both_adopted::<u8>("w", LEN)?, r.peer.queue()?);
    let ((flag, their_flag), stream) = (r.both::<u64>("flag", 0)?, Stream::new(own_gpu(r)));
    let (mut tx, mut rx) = (r.peer.connect_tx::<u8>(0, 1)?, r.peer.connect_rx::<u8>(0, 1)?);
    for round in 0..8 {
        // The other rank makes no call of the library meanwhile, which in one process would flush for both.
        if r.rank == 0 {
            queue.write(&pattern(LEN, round), &theirs)?;
            match round {
                0..4 => queue.notify(&their_flag, round as u32).map(drop)?,
                4..6 => queue.send_notice(&[])?,
                _ => queue.flush().and_then(|()| tx.write_remote(&[1]))?,
            }
        } else {
            match round {
                0 => flag.wait(0, 1).map(drop),
                1 => run(flag.wait_async(1, 1)).map(drop),
                2 => flag.wait_any(2..3, &[1]).map(drop),
                3 => eventually(|| Ok(flag.count(3)? == 1)),
                4 => r.node.read_notice().map(drop),
                5 => eventually(|| Ok(r.node.try_read_notice()?.is_some())),
                6 => rx.read_remote(&mut [0]).map(drop),
                _ => eventually(|| Ok(rx.try_read_remote(&mut [0])?.is_some())),
            }?;
            assert!(stream.read(address(&ours), LEN) == pattern(LEN, round), "round {round}");
        }
        r.sync();
    }
    Ok(())
}

fn calls_that_wait_for_the_stream_obey_their_deadline(r: &mut Rank) -> Outcome {
    let (ours, _) = r.both::<u8>("w", 8)?;
    let (stream, memory, source) = (Stream::new(own_gpu(r)), Memory::new(own_gpu(r), 8), r.alloc::<u8>("source", 8)?);
    let (mut tx, mut rx) = (r.peer.connect_tx::<u8>(0, 8)?, r.peer.connect_rx::<u8>(0, 8)?);
    tx.write_remote(&[1; 8])?;
    r.peer.push([("w", Tensor::new(&source))], None)?;
    r.sync();
    let busy = stream.keep_busy();
    stream.fill(address(&source), 2, 8);
    let release = on_stream(stream.as_raw(), || {
        let register = || memory.register::<u8>(r.node.pool(), "late", (0, 8), Options::new());
        failure(within(Duration::from_millis(5), register), &["timed out", "the caller's stream on cuda:"]);
        times_out(|| source.to_vec());
        times_out(|| tx.write_remote(&source));
        times_out(|| run(tx.write_remote_async(&source)));
        times_out(|| rx.read_remote(&source));
        times_out(|| r.peer.push([("w", Tensor::new(&source))], Some(("w", 0))));
        assert!(!tx.try_write_remote(&source)? && rx.try_read_remote(&source)?.is_none());
        r.node.pool().release("source")
    })?;
    times_out(|| release.wait());
    drop(busy);
    release.wait()?;
    r.sync();
    // None of them has had any effect.
    assert_eq!((&*rx.peek()?, source.to_vec()?, ours.count(0)?), (&[1; 8][..], vec![2; 8], 0));
    assert!(rx.try_peek()?.is_none() && r.node.pool().names()? == ["w"]);
    r.sync();
    Ok(())
}

fn a_collective_in_flight_comes_after_the_callers_stream(r: &mut Rank) -> Outcome {
    let mut addresses = [r.node.address().to_owned(), r.peer.address().to_owned()];
    addresses.rotate_left(r.rank);
    let job = Job::from_addresses(r.node.clone(), r.rank, addresses)?;
    let (values, stream) = (r.alloc::<u8>("values", LEN)?, Stream::new(own_gpu(r)));
    job.all_to_all(&values, &values, None, None)?;
    #[cfg(feature = "train")]
    {
        let busy = stream.keep_busy();
        stream.fill(address(&values), 1 + r.rank as u8, LEN);
        let mut pending = on_stream(stream.as_raw(), || job.allreduce_async(values.clone(), farwrite::Reduce::Sum));
        times_out(|| pending.wait());
        drop(busy);
        assert!(pending.wait()?.to_vec()? == [3; LEN]);
    }
    job.barrier()
}
