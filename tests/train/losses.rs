//! What happens to a table's calls when a rank goes.

use std::sync::Barrier;

use farwrite::train::table::{Mode, Step, TableOptions};
use farwrite::{Error, ErrorKind, Job, Node, Result, Transport};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::harness::{Fabric, briefly, refused, say};

crate::over_every_transport![
    a_killed_server_fails_the_calls_that_need_it,
    a_killed_worker_fails_the_steps_that_need_it,
    a_worker_that_closes_early_fails_the_steps_that_need_it,
    the_first_worker_to_go_is_the_one_named,
    an_abort_ends_a_wait_for_a_step,
    a_loss_reaches_a_rank_that_waits_for_a_survivor,
    a_loss_ends_the_making_of_a_table,
    a_worker_that_leaves_the_job_is_seen_off_though_it_keeps_its_table,
    adds_in_flight_are_made_before_a_job_ends,
    a_close_that_an_abort_cuts_short_fails,
    every_rank_gets_the_verdict_of_a_rank_0_that_goes_at_once,
    a_rank_that_cannot_be_answered_is_not_left_waiting,
];

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(outcome: Result<T>) {
    let error = refused(outcome, &["lost rank 1"]);
    assert_eq!(error.kind(), ErrorKind::PeerLost);
}

fn a_killed_server_fails_the_calls_that_need_it(fabric: &Fabric) -> Result<()> {
    let make = |job: &Job| -> Result<_> {
        let dense = job.array_table::<f32>("dense", 4, TableOptions::new())?;
        let sparse = job.kv_table::<u32, f32>("sparse", 64, 1, TableOptions::new())?;
        job.barrier().map(|()| (dense, sparse))
    };
    let (job, server) = fabric.pair("", |job, _| make(&job))?;
    let ((mut dense, mut sparse), keys) = (make(&job)?, (0..32).collect::<Vec<_>>());
    sparse.add(&keys, &[1.0; 32], Step::new())?;
    drop(server);
    assert_lost(dense.add(&[1.0; 4], Step::new()));
    assert_lost(dense.get());
    assert_lost(sparse.get_async(&keys)?.wait());
    assert_lost(sparse.add(&keys, &[1.0; 32], Step::new()));
    let directory = tempfile::tempdir().unwrap();
    assert_lost(sparse.store(directory.path().join("never")));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    let left: Vec<_> = keys.iter().filter_map(|&key| sparse.get(&[key]).ok()).collect();
    assert!((1..32).contains(&left.len()) && left.iter().all(|row| *row == [1.0]), "{left:?}");
    dense.close().and(sparse.close())
}

fn a_killed_worker_fails_the_steps_that_need_it(fabric: &Fabric) -> Result<()> {
    let make = |job: &Job| -> Result<_> {
        let mut steps = job.array_table::<f32>("steps", 2, TableOptions::new().servers(&[0]).mode(Mode::Sync))?;
        let free = job.array_table::<f32>("free", 2, TableOptions::new().servers(&[0]))?;
        steps.add(&[1.0; 2], Step::new()).and(job.barrier()).map(|()| (steps, free))
    };
    let (job, worker) = fabric.pair("", |job, _| make(&job))?;
    let (mut steps, mut free) = make(&job)?;
    assert_eq!(steps.get()?, [2.0; 2]);
    steps.add(&[1.0; 2], Step::new())?;
    let mut waiting = steps.get_async()?;
    refused(briefly(|| waiting.wait()), &["timed out"]);
    drop(worker);
    assert_lost(waiting.wait());
    assert_lost(steps.add(&[1.0; 2], Step::new()));
    free.add(&[1.0; 2], Step::new())?;
    assert_eq!(free.get()?, [1.0; 2]);
    Ok(())
}

fn a_worker_that_closes_early_fails_the_steps_that_need_it(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(2, |job| {
        let mut table = job.kv_table::<u32, f32>("rows", 1, 1, TableOptions::new().mode(Mode::Sync))?;
        table.add(&[5], &[1.0], Step::new())?;
        if job.rank() == 0 {
            assert_eq!(table.get(&[5])?, [2.0]);
            let step = table.add(&[5], &[1.0], Step::new()).and_then(|()| table.get(&[5]));
            refused(step, &["lost rank 1", "closed the table", "step 2"]);
        }
        Ok(())
    });
    outcome.map(drop)
}

fn the_first_worker_to_go_is_the_one_named(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(3, |job| {
        let mut table = job.array_table::<f32>("dense", 1, TableOptions::new().servers(&[2]).mode(Mode::Sync))?;
        let mut step = || table.add(&[1.0], Step::new()).and_then(|()| table.get());
        match job.rank() {
            0 => {
                // Its own add would count for the step, so it waits until the loss is known and the add is refused.
                job.connect_rx::<u8>(2, 1, 1)?.peek()?;
                assert_lost(step());
                drop(table);
                job.connect_tx::<u8>(2, 1, 1)?.write_remote(&[0])?;
            }
            1 => {}
            _ => {
                assert_lost(step());
                job.connect_tx::<u8>(0, 1, 1)?.write_remote(&[0])?;
                job.connect_rx::<u8>(0, 1, 1)?.peek()?;
                // The server hears of rank 0's leaving on a thread of its own, a little later.
                (0..50).for_each(|_| assert_lost(step()));
            }
        }
        Ok(())
    });
    outcome.map(drop)
}

fn an_abort_ends_a_wait_for_a_step(fabric: &Fabric) -> Result<()> {
    let (job, _other) = fabric.pair("", |job, _| {
        let table = job.array_table::<f32>("dense", 2, TableOptions::new().mode(Mode::Sync));
        job.barrier().and(table)
    })?;
    let mut table = job.array_table::<f32>("dense", 2, TableOptions::new().mode(Mode::Sync))?;
    job.barrier().and(table.add(&[1.0; 2], Step::new()))?;
    let mut waiting = table.get_async()?;
    job.abort();
    assert_eq!((waiting.wait(), table.get()), (Err(Error::Aborted), Err(Error::Aborted)));
    Ok(())
}

/// Runs three ranks, of which the last is aborted once `make` has returned everywhere. The others keep all that they
/// have until both have returned from `survive`.
fn lose_rank_2<T: Send>(
    fabric: &Fabric,
    make: impl Fn(&Job) -> Result<T> + Sync,
    survive: impl Fn(&Job, &mut T) -> Result<()> + Sync,
) -> Result<()> {
    let made = Barrier::new(3);
    let ranks = Job::local_with(3, &fabric.config, |job| {
        let mut kept = make(&job).unwrap();
        made.wait();
        let outcome = if job.rank() == 2 {
            job.abort();
            Ok(())
        } else {
            survive(&job, &mut kept)
        };
        (outcome.err().map(|error| (error.rank(), error.peer_id())), kept, job)
    })?;
    let expected = Some((Some(2), Some(ranks[2].2.node().id())));
    assert_eq!([ranks[0].0, ranks[1].0], [expected; 2]);
    Ok(())
}

fn a_loss_reaches_a_rank_that_waits_for_a_survivor(fabric: &Fabric) -> Result<()> {
    let make = |job: &Job| job.array_table::<f32>("dense", 6, TableOptions::new().mode(Mode::Sync).workers(&[0, 1]));
    lose_rank_2(fabric, make, |job, table| match job.rank() {
        0 => job.barrier(),
        _ => table.add(&[1.0; 6], Step::new()).and_then(|()| table.get()).map(drop),
    })
}

fn a_loss_ends_the_making_of_a_table(fabric: &Fabric) -> Result<()> {
    lose_rank_2(fabric, Job::barrier, |job, ()| match job.rank() {
        0 => job.barrier(),
        _ => job.array_table::<f32>("dense", 6, TableOptions::new().servers(&[0])).map(drop),
    })
}

fn a_worker_that_leaves_the_job_is_seen_off_though_it_keeps_its_table(fabric: &Fabric) -> Result<()> {
    let ranks = Job::local_with(2, &fabric.config, |job| {
        let mut table = job.array_table::<f32>("dense", 1, TableOptions::new().mode(Mode::Sync).servers(&[0]))?;
        if job.rank() == 0 {
            assert_lost(table.add(&[1.0], Step::new()).and_then(|()| table.get()));
            table.close()?;
        }
        job.leave();
        Ok((table, job))
    });
    ranks?.into_iter().try_for_each(|kept| kept.map(drop))
}

fn adds_in_flight_are_made_before_a_job_ends(fabric: &Fabric) -> Result<()> {
    let make = |job: &Job| job.array_table::<i32>("dense", 2000, TableOptions::new().servers(&[0]));
    for ending in ["exit", "close", "leave"] {
        let (job, mut worker) = fabric.pair(ending, |job, ending| {
            let mut table = make(&job)?;
            (0..40).try_for_each(|_| table.add_async(&[1; 2000], Step::new()).map(drop))?;
            match ending {
                "exit" => std::process::exit(0),
                "close" => job.close(),
                _ => job.leave(),
            }
            say("ended");
            Ok(table)
        })?;
        let mut table = make(&job)?;
        if ending == "exit" {
            // `wait` would close its input, on which it stops at once.
            let _input = worker.child.stdin.take();
            assert!(worker.child.wait().unwrap().success());
        } else {
            worker.hear();
        }
        assert_eq!(table.get()?, [40; 2000], "{ending}");
    }
    Ok(())
}

fn a_close_that_an_abort_cuts_short_fails(fabric: &Fabric) -> Result<()> {
    let make = |job: &Job| job.array_table::<f32>("dense", 2, TableOptions::new());
    let (job, _other) = fabric.pair("", |job, _| make(&job))?;
    let mut table = make(&job)?;
    refused(briefly(|| table.close()), &["timed out"]);
    std::thread::scope(|scope| {
        scope.spawn(|| job.abort());
        assert_eq!(table.close(), Err(Error::Aborted));
    });
    assert_eq!(table.close(), Err(Error::Aborted));
    Ok(())
}

fn every_rank_gets_the_verdict_of_a_rank_0_that_goes_at_once(fabric: &Fabric) -> Result<()> {
    for _ in 0..if fabric.config.transport == Some(Transport::Verbs) { 1 } else { 30 } {
        Job::local_with(2, &fabric.config, |job| {
            let made = job.array_table::<f32>("dense", 1 + job.rank(), TableOptions::new().servers(&[1]));
            job.leave();
            refused(made.map(drop), &["rank 0 gave", "but rank 1 gave"]);
        })?;
    }
    Ok(())
}

fn a_rank_that_cannot_be_answered_is_not_left_waiting(fabric: &Fabric) -> Result<()> {
    let mut tight = fabric.config.clone();
    tight.channel_budget = Some(4096);
    let nodes = [Node::listen_with("127.0.0.1:0", &fabric.config)?, Node::listen_with("127.0.0.1:0", &tight)?];
    let make = |rank: usize| {
        let job = Job::from_addresses(nodes[rank].clone(), rank, nodes.iter().map(Node::address))?;
        job.array_table::<f32>("dense", 1, TableOptions::new().servers(&[0])).map(drop)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| assert_lost(make(0)));
        refused(make(1), &["rank 0", "its log has the cause"]);
    });
    Ok(())
}

#[test]
fn a_dense_get_needs_no_thread_of_its_server() -> Result<()> {
    let mut fabric = Fabric::new(Transport::Shm, "losses::a_dense_get_needs_no_thread_of_its_server");
    fabric.config.liveness = fabric.config.timeout;
    let make = |job: &Job| job.array_table::<f32>("dense", 1000, TableOptions::new().servers(&[1]));
    let (job, mut server) = fabric.pair("", |job, _| make(&job).inspect(|_| say("serving")))?;
    let mut table = make(&job)?;
    server.hear();
    table.add(&[3.0; 1000], Step::new()).and(table.get())?;
    let pid = Pid::from_child(&server.child);
    kill_process(pid, Signal::STOP).unwrap();
    assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    let values = table.get();
    drop(server);
    assert_eq!(values?, [3.0; 1000]);
    Ok(())
}
