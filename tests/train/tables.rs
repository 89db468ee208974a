//! What gets and adds do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farwrite::train::table::{Init, Mode, Solver, Step, TableOptions};
use farwrite::{ErrorKind, Result, Transport, within};

use crate::harness::{Fabric, briefly, refused};

crate::over_every_transport![
    no_add_is_lost_whatever_the_length,
    a_sync_get_sees_every_workers_kth_add_and_nobodys_next,
    solvers_take_the_steps_that_torch_takes,
    repeated_keys_are_summed_and_other_rows_take_no_step,
    initial_values_do_not_depend_on_the_shards,
    a_dense_get_never_sees_half_an_update_of_a_shard,
    a_table_takes_exactly_its_capacity_and_a_refusal_changes_nothing,
    chosen_servers_serve_until_the_workers_have_closed,
    a_get_that_timed_out_leaves_the_table_usable,
    bad_input_is_named_and_changes_nothing,
    ranks_that_disagree_are_all_told,
];

fn sync(solver: Solver) -> TableOptions {
    TableOptions::new().mode(Mode::Sync).solver(solver)
}

fn no_add_is_lost_whatever_the_length(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(3, |job| {
        for len in [0, 2, 100_003] {
            let mut table = job.array_table::<i64>("counts", len, TableOptions::new().init(Init::Assign(5.0)))?;
            let ramp: Vec<i64> = (0..len as i64).collect();
            table.add(&ramp, Step::new())?;
            drop(table.add_async(&ramp, Step::new())?);
            let own = table.get_async()?.wait()?;
            assert!(own.iter().zip(&ramp).all(|(value, index)| *value >= 5 + 2 * index), "a rank sees its own adds");
            job.barrier()?;
            assert!(table.get()?.into_iter().eq(ramp.iter().map(|index| 5 + 6 * index)));
        }
        let mut table = job.kv_table::<u64, f32>("rows", 20_000, 3, TableOptions::new())?;
        let keys: Vec<u64> = (0..20_000u64).map(|index| index.wrapping_neg() << (index % 2 * 40)).collect();
        let ramp: Vec<f32> = (0..60_000).map(|index| index as f32).collect();
        table.add(&keys, &ramp, Step::new())?;
        table.add(&[], &[], Step::new())?;
        job.barrier()?;
        assert!(table.get(&keys)?.into_iter().eq(ramp.iter().map(|value| 3.0 * value)));
        assert_eq!((table.get(&[])?.len(), table.rows()?), (0, 20_000));
        Ok(())
    });
    outcome.map(drop)
}

fn a_sync_get_sees_every_workers_kth_add_and_nobodys_next(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(3, |job| {
        let mut dense = job.array_table::<f32>("dense", 7, sync(Solver::Sum))?;
        let mut sparse = job.kv_table::<u32, f32>("sparse", 4, 1, sync(Solver::Avg))?;
        let (own, mut waiting) = (job.rank() as f32 + 1.0, Vec::new());
        for step in 1..=20 {
            let (keys, step) = ([job.rank() as u32, 9], step as f32);
            let expected = (vec![6.0 * step; 7], vec![step, step, step, 2.0 * step]);
            // Rank 0 runs as far ahead as it can.
            if job.rank() == 0 {
                drop((dense.add_async(&[own; 7], Step::new())?, sparse.add_async(&keys, &[3.0, own], Step::new())?));
                waiting.push((dense.get_async()?, sparse.get_async(&[0, 1, 2, 9])?, expected));
            } else {
                dense.add(&[own; 7], Step::new())?;
                sparse.add(&keys, &[3.0, own], Step::new())?;
                assert_eq!((dense.get()?, sparse.get(&[0, 1, 2, 9])?), expected);
            }
        }
        for (mut dense, mut sparse, expected) in waiting {
            assert_eq!((dense.wait()?, sparse.wait()?), expected);
            refused(dense.wait(), &["already been taken"]);
        }
        (0..10).try_for_each(|_| dense.add(&[own; 7], Step::new()))?;
        assert_eq!(dense.get()?, [180.0; 7]);
        Ok(())
    });
    outcome.map(drop)
}

/// The expected values are `torch.optim`'s in float64, for the sum of the two ranks' gradients.
fn solvers_take_the_steps_that_torch_takes(fabric: &Fabric) -> Result<()> {
    let fast = Step::new().lr(0.1);
    let cases = [
        (Solver::Sum, Step::new(), [25.0, -1.0]),
        (Solver::Avg, Step::new(), [13.0, 0.0]),
        (Solver::Sgd, fast.weight_decay(0.01), [-1.401395403699, 1.196205696101]),
        (Solver::Momentum, fast.dampening(0.25), [-2.72045, 0.9486]),
        (Solver::Momentum, fast.momentum(0.5).nesterov(true), [-3.09375, 1.28125]),
        (Solver::Adagrad, fast.lr_decay(0.5).weight_decay(0.01), [0.77635419422582, 0.96702596098229]),
        (Solver::Adam, Step::new(), [0.99606250650906, 0.99893103927536]),
        (Solver::Adam, fast.beta1(0.5).beta2(0.75).eps(0.01).weight_decay(0.1), [0.58780723833542, 0.9724025483508]),
    ];
    let outcome = fabric.job(2, |job| {
        for (solver, step, expected) in cases {
            let options = sync(solver).init(Init::Assign(1.0));
            let mut dense = job.array_table::<f64>("dense", 2, options.clone())?;
            let mut sparse = job.kv_table::<u64, f64>("sparse", 1, 2, options)?;
            for k in 0..4 {
                let gradient = [(k + job.rank() + 1) as f64, 0.5 - (k * job.rank()) as f64];
                dense.add(&gradient, step)?;
                sparse.add(&[42], &gradient, step)?;
            }
            for values in [dense.get()?, sparse.get(&[42])?] {
                let is_close = values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() < 1e-12);
                assert!(is_close, "{solver} with {step:?} gave {values:?}, not {expected:?}");
            }
        }
        Ok(())
    });
    outcome.map(drop)
}

fn repeated_keys_are_summed_and_other_rows_take_no_step(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(1, |job| {
        let mut table = job.kv_table::<u32, f32>("rows", 3, 1, TableOptions::new().solver(Solver::Momentum))?;
        let step = Step::new().lr(1.0).momentum(0.5);
        table.add(&[1, 2, 1, 1], &[1.0, 8.0, 2.0, 5.0], step)?;
        assert_eq!(table.get(&[2, 1, 2])?, [-8.0; 3]);
        table.add(&[1, u32::MAX], &[0.0, 1.0], step)?;
        assert_eq!(table.get(&[1, 2, u32::MAX])?, [-12.0, -8.0, -1.0]);
        Ok(())
    });
    outcome.map(drop)
}

fn initial_values_do_not_depend_on_the_shards(fabric: &Fabric) -> Result<()> {
    let inits = [(Init::Uniform { min: -1.0, max: 5.0 }, 3f32.sqrt()), (Init::Gaussian { mu: 2.0, sigma: 0.5 }, 0.5)];
    let outcome = fabric.job(3, |job| {
        for (init, sigma) in inits {
            let make = |servers: &[usize], seed| -> Result<_> {
                let options = TableOptions::new().init(init).seed(seed).servers(servers);
                let mut keys: Vec<u64> = (0..1001).collect();
                let mut sparse = job.kv_table::<u64, f32>("sparse", 1001, 5, options.clone())?;
                keys.rotate_left(servers.len() * 100);
                sparse.get(&keys)?;
                keys.sort_unstable();
                Ok([job.array_table::<f32>("dense", 5005, options)?.get()?, sparse.get(&keys)?])
            };
            let (one, three, other) = (make(&[1], 7)?, make(&[0, 1, 2], 7)?, make(&[1], 8)?);
            assert!(one == three && one[0] != other[0] && one[1] != other[1]);
            for values in one {
                let mean = values.iter().sum::<f32>() / 5005.0;
                let deviation = (values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / 5005.0).sqrt();
                assert!((mean - 2.0).abs() < 0.1 && (deviation / sigma - 1.0).abs() < 0.05, "{mean} {deviation}");
            }
        }
        Ok(())
    });
    outcome.map(drop)
}

fn a_dense_get_never_sees_half_an_update_of_a_shard(fabric: &Fabric) -> Result<()> {
    const SHARD: usize = 20_000;
    let is_over = AtomicBool::new(false);
    let outcome = fabric.job(3, |job| {
        let mut table = job.array_table::<i32>("dense", 2 * SHARD, TableOptions::new().servers(&[0, 1]))?;
        let (ones, mut values, mut versions) = (vec![1; 2 * SHARD], vec![0; 2 * SHARD], 0);
        while job.rank() < 2 && !is_over.load(Ordering::SeqCst) {
            table.add(&ones, Step::new())?;
        }
        while job.rank() == 2 && versions < 30 {
            let last = values[0];
            table.get_into(&mut values)?;
            assert!(values.chunks(SHARD).all(|shard| shard[1..] == shard[..SHARD - 1]) && values[0] >= last);
            versions += usize::from(values[0] != last);
        }
        is_over.store(true, Ordering::SeqCst);
        Ok(())
    });
    outcome.map(drop)
}

fn a_table_takes_exactly_its_capacity_and_a_refusal_changes_nothing(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(3, |job| {
        let mut table = job.kv_table::<u64, f32>("small", 100, 1, TableOptions::new())?;
        if job.rank() == 1 {
            let keys: Vec<u64> = (0..110).collect();
            table.add(&keys[..90], &[1.0; 90], Step::new())?;
            let error = refused(table.add(&keys, &[1.0; 110], Step::new()), &["\"small\" is full", "100"]);
            assert_eq!(error.kind(), ErrorKind::Exhausted);
            refused(table.get(&keys), &["full"]);
            assert_eq!((table.rows()?, table.get(&keys[..90])?), (90, vec![1.0; 90]));
            assert_eq!(table.get(&keys[100..])?, [0.0; 10]);
            refused(table.add_async(&[99], &[1.0], Step::new())?.wait(), &["full"]);
            drop(table.add_async(&[99], &[1.0], Step::new())?);
            refused(table.get(&[0]), &["full"]);
            assert_eq!((table.rows()?, table.get(&[0])?), (100, vec![1.0]));
        }
        Ok(())
    });
    outcome.map(drop)
}

fn chosen_servers_serve_until_the_workers_have_closed(fabric: &Fabric) -> Result<()> {
    let ranks = farwrite::Job::local_with(4, &fabric.config, |job| {
        let mut table = job.array_table::<f32>("dense", 5, sync(Solver::Avg).servers(&[3, 0]).workers(&[1, 2]))?;
        if [1, 2].contains(&job.rank()) {
            (0..10).try_for_each(|_| table.add(&[job.rank() as f32; 5], Step::new()))?;
            assert_eq!(table.get()?, [15.0; 5]);
        } else {
            refused(table.add(&[0.0; 5], Step::new()), &["not among the workers"]);
        }
        table.close()?;
        refused(table.get(), &["\"dense\" is closed"]);
        job.close();
        Ok(())
    })?;
    ranks.into_iter().collect()
}

fn a_get_that_timed_out_leaves_the_table_usable(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(2, |job| {
        let mut dense = job.array_table::<f32>("dense", 2, sync(Solver::Sum))?;
        let mut sparse = job.kv_table::<u32, f32>("sparse", 2, 1, sync(Solver::Sum))?;
        let mut pending = None;
        if job.rank() == 1 {
            job.barrier()?;
        }
        dense.add(&[1.0, 2.0], Step::new())?;
        sparse.add(&[1, 2], &[1.0, 2.0], Step::new())?;
        if job.rank() == 0 {
            refused(briefly(|| dense.get()), &["timed out", "other workers' adds", "\"dense\""]);
            refused(briefly(|| sparse.get(&[1])), &["timed out", "\"sparse\""]);
            let get = pending.insert(dense.get_async()?);
            refused(briefly(|| get.wait()), &["timed out"]);
            assert!(!get.is_done());
            job.barrier()?;
        }
        assert_eq!(pending.map_or_else(|| dense.get(), |mut get| get.wait())?, [2.0, 4.0]);
        assert_eq!(sparse.get(&[2, 1])?, [4.0, 2.0]);
        Ok(())
    });
    outcome.map(drop)
}

fn bad_input_is_named_and_changes_nothing(fabric: &Fabric) -> Result<()> {
    refused("adamw".parse::<Solver>(), &["\"adamw\"", "adagrad"]);
    refused("lazy".parse::<Mode>(), &["\"lazy\"", "async"]);
    let outcome = fabric.job(1, |job| {
        let (plain, make) = (TableOptions::new, |options| job.array_table::<f32>("t", 3, options));
        refused(make(plain().servers(&[1])), &["no rank 1"]);
        refused(make(plain().servers(&[])), &["servers is empty"]);
        refused(make(plain().workers(&[0, 0])), &["workers twice"]);
        refused(make(plain().init(Init::Uniform { min: 2.0, max: 1.0 })), &["min (2)"]);
        refused(make(plain().init(Init::Gaussian { mu: f64::NAN, sigma: 1.0 })), &["mu must be finite"]);
        refused(job.array_table::<f32>("t", usize::MAX, plain()), &["over the limit"]);
        refused(job.array_table::<i32>("t", 1, sync(Solver::Adam)), &["int32"]);
        refused(job.kv_table::<u32, f32>("t", 0, 1, plain()), &["capacity"]);
        refused(job.kv_table::<u32, f32>("t", 1, 0, plain()), &["value_len"]);

        let (mut dense, mut sparse) =
            (make(sync(Solver::Sgd))?, job.kv_table::<u32, f32>("e", 9, 2, sync(Solver::Adam))?);
        refused(dense.add(&[1.0; 4], Step::new()), &["length", "has 4", "needs 3"]);
        refused(dense.get_into(&mut [0.0; 2]), &["length", "has 2"]);
        refused(dense.add(&[1.0; 3], Step::new().beta1(0.5)), &["\"beta1\"", "\"sgd\"", "lr, weight_decay"]);
        refused(dense.add_async(&[1.0; 3], Step::new().lr(f64::NAN)), &["lr", "NaN"]);
        refused(sparse.add(&[1, 2], &[1.0; 3], Step::new()), &["has 3", "needs 4", "2 keys"]);
        refused(sparse.add(&[1], &[1.0; 2], Step::new().beta2(1.0)), &["beta2", "below 1"]);
        assert_eq!((dense.get()?, sparse.rows()?), (vec![0.0; 3], 0));
        dense.close().and(sparse.close())
    });
    outcome.map(drop)
}

fn ranks_that_disagree_are_all_told(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(3, |job| {
        let solver = if job.rank() == 2 { Solver::Adam } else { Solver::Sgd };
        refused(job.array_table::<f32>("t", 3, sync(solver)), &["solver=sgd", "rank 2 gave solver=adam"]);
        assert!(job.pool().names()?.is_empty());
        assert_eq!(job.array_table::<f32>("t", 3, sync(Solver::Sgd))?.get()?, [0.0; 3]);
        Ok(())
    });
    outcome.map(drop)
}

#[test]
fn an_add_that_timed_out_changed_nothing() -> Result<()> {
    const LEN: usize = 200_000;
    let outcome = Fabric::new(Transport::Shm, "").job(2, |job| {
        let mut table = job.array_table::<f32>("dense", LEN, TableOptions::new().servers(&[1]))?;
        if job.rank() == 0 {
            let (ones, mut made) = (vec![1.0; LEN], 0.0);
            // The deadline moves through the whole call, and so falls in each of its rounds.
            for limit in (0..20).map(|power| Duration::from_micros(1 << power)) {
                match within(limit, || table.add(&ones, Step::new())) {
                    Ok(()) => made += 1.0,
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout, "{error}"),
                }
                assert_eq!(table.get()?[LEN - 1], made, "within {limit:?}");
            }
        }
        Ok(())
    });
    outcome.map(drop)
}

#[test]
fn a_rank_that_gave_up_on_a_table_can_try_again() -> Result<()> {
    let outcome = Fabric::new(Transport::Shm, "").job(3, |job| {
        let make = || job.kv_table::<u32, f32>("rows", 64, 1, TableOptions::new());
        if job.rank() == 1 {
            job.peer(0)?;
            refused(briefly(make), &["timed out"]);
            // A round trip, after which rank 0 knows.
            job.peer(0)?.names()?;
            job.connect_tx::<u8>(2, 0, 1)?.write_remote(&[1])?;
            job.connect_rx::<u8>(2, 0, 1)?.read_remote(&mut [0])?;
        } else if job.rank() == 2 {
            job.connect_rx::<u8>(1, 0, 1)?.read_remote(&mut [0])?;
            refused(briefly(make), &["timed out"]);
            job.connect_tx::<u8>(1, 0, 1)?.write_remote(&[1])?;
        }
        let (mut table, keys) = (make()?, Vec::from_iter(0..32));
        table.add(&keys, &[1.0; 32], Step::new()).and(job.barrier())?;
        assert_eq!(table.get(&keys)?, [3.0; 32]);
        Ok(())
    });
    outcome.map(drop)
}
