//! What happens to a table's calls when a rank goes.

use farwrite::train::table::{Mode, Step, TableOptions};
use farwrite::{Error, ErrorKind, Job, Result, Transport};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::harness::{Fabric, briefly, refused, say};

crate::over_every_transport![
    a_killed_server_fails_the_calls_that_need_it,
    a_killed_worker_fails_the_steps_that_need_it,
    a_worker_that_closes_early_fails_the_steps_that_need_it,
    the_first_worker_to_go_is_the_one_named,
    an_abort_ends_a_wait_for_a_step,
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
