//! The job's barrier.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use farwrite::{Config, ErrorKind, Job, Result, Transport, within};

use crate::ranks::{Port, Process, assert_all_say, placed, role, say};

fn on_each_transport(size: usize, rank: impl Fn(Job) + Sync) {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut config = Config::default();
        config.transport = Some(transport);
        Job::local_with(size, &config, &rank).unwrap();
    }
}

#[test]
fn nobody_passes_before_everyone_has_come() {
    for size in [1, 2, 3, 5, 8] {
        let came = AtomicUsize::new(0);
        on_each_transport(size, |job| {
            for _ in 0..50 {
                let barrier = came.fetch_add(1, Ordering::SeqCst) / size;
                job.barrier().unwrap();
                assert!(came.load(Ordering::SeqCst) >= (barrier + 1) * size);
            }
        });
    }
}

#[test]
fn a_barrier_that_timed_out_can_be_tried_again() {
    let (tried, late) = (std::sync::Barrier::new(5), AtomicUsize::new(0));
    on_each_transport(5, |job| {
        for patience in [0, 1, 20].into_iter().filter(|_| job.rank() != 3) {
            let error = within(Duration::from_millis(patience), || job.barrier()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        }
        let before = late.load(Ordering::SeqCst);
        tried.wait();
        for barrier in 1..=3 {
            late.fetch_add((job.rank() == 3).into(), Ordering::SeqCst);
            job.barrier().unwrap();
            assert!(late.load(Ordering::SeqCst) >= before + barrier);
        }
    });
}

#[test]
fn a_rank_that_leaves_fails_every_rank_by_name_for_good() {
    for barriers_before in [0, 1] {
        on_each_transport(7, |job| {
            (0..barriers_before).for_each(|_| job.barrier().unwrap());
            for _ in (0..2).filter(|_| job.rank() != 4) {
                let error = job.barrier().unwrap_err();
                assert!(
                    error.kind() == ErrorKind::PeerLost && error.to_string().starts_with("lost rank 4 "),
                    "{error}"
                );
            }
        });
    }
}

/// Tries the barrier until this rank's first signal has gone, which a short poll may never achieve, or it has failed.
fn until_signalled(job: &Job, awaited: usize) {
    let try_for = |millis| within(Duration::from_millis(millis), || job.barrier()).unwrap_err();
    let is_past = |error: &farwrite::Error| {
        error.kind() != ErrorKind::Timeout || error.to_string().contains(&format!("for rank {awaited},"))
    };
    (4..).map(|power| try_for(1 << power)).find(is_past);
}

#[test]
fn a_rank_that_only_polls_passes_the_news_of_a_loss_on() {
    let ended = std::sync::Barrier::new(4);
    on_each_transport(4, |job| {
        // Rank 2 hears of rank 3 only through rank 0, for as long as rank 1 stays away.
        let outcome = match job.rank() {
            0 => {
                until_signalled(&job, 3);
                job.peer(3).and_then(|peer| peer.connect_tx::<u8>(0, 1)?.write_remote(&[0])).unwrap();
                job.connect_rx::<u8>(3, 0, 1).unwrap().peek().unwrap_err();
                let poll = || within(Duration::ZERO, || job.barrier()).unwrap_err();
                std::iter::repeat_with(poll).find(|error| error.kind() != ErrorKind::Timeout)
            }
            2 => {
                // Its polls are too short to end in a glance.
                let patience = farwrite::Deadline::after(Duration::from_secs(60));
                until_signalled(&job, 1);
                job.peer(0).unwrap();
                let poll = || within(Duration::from_millis(50), || job.barrier()).unwrap_err();
                let is_over =
                    |error: &farwrite::Error| error.kind() != ErrorKind::Timeout || patience.remaining().is_zero();
                std::iter::repeat_with(poll).find(is_over)
            }
            _ => None,
        };
        if job.rank() == 3 {
            job.connect_rx::<u8>(0, 0, 1).unwrap().peek().unwrap();
            job.close();
        }
        ended.wait();
        outcome.inspect(|error| assert!(error.to_string().starts_with("lost rank 3 "), "{error}"));
    });
}

/// Rank 2 waits to be killed while the others wait for it.
pub fn desert() -> Result<()> {
    let job = Job::from_env()?;
    job.barrier()?;
    say("passed".into());
    if job.rank() == 2 {
        std::io::stdin().lines().count();
    }
    job.barrier()
}

#[test]
fn a_killed_rank_fails_every_rank_by_name() {
    let port = Port::reserve();
    let start = |rank| Process::start(&mut placed(role(&[], "desert"), rank, 6, &port.address));
    let mut ranks: Vec<_> = (0..6).map(start).collect();
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.next_line(), "passed"));
    drop(ranks.remove(2));
    let said: Vec<_> = ranks.into_iter().flat_map(Process::finish).collect();
    assert_all_say(&said, 5, &["PeerLost: lost rank 2 "]);
}

#[test]
fn abort_and_close_end_a_barrier_without_blaming_a_rank() {
    for end in [Job::abort, Job::close] {
        let ended = std::sync::Barrier::new(2);
        on_each_transport(2, |job| {
            if job.rank() == 0 {
                std::thread::scope(|scope| {
                    let waiter = scope.spawn(|| job.barrier());
                    end(&job);
                    assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
                });
            }
            ended.wait();
        });
    }
}
