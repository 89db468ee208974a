//! Storing and loading.

use std::fs;
use std::ops::Range;
use std::path::Path;

use farwrite::train::table::{Init, Mode, Solver, Step, TableOptions};
use farwrite::{Error, Job, Result, Transport};

use crate::harness::{Fabric, refused, say};

crate::over_every_transport![
    training_goes_on_from_a_checkpoint_on_other_shards_as_if_it_had_not_stopped,
    a_load_undoes_all_that_came_after_the_store,
    a_checkpoint_of_many_blocks_loads_whole,
    a_mismatched_checkpoint_is_refused_and_changes_nothing,
];

fn options(solver: Solver, seed: u64) -> TableOptions {
    TableOptions::new().solver(solver).mode(Mode::Sync).init(Init::Gaussian { mu: 0.25, sigma: 0.1 }).seed(seed)
}

/// Trains on keys of which each step brings new ones, from a checkpoint unless `steps` starts at 0.
fn train(job: &Job, options: TableOptions, steps: Range<u32>, directory: &Path) -> Result<[Vec<f32>; 2]> {
    let mut dense = job.array_table::<f32>("dense", 11, options.clone())?;
    let mut sparse = job.kv_table::<u32, f32>("sparse", 64, 3, options)?;
    let path = |kind: &str, step: u32| directory.join(format!("{kind}-{step}.safetensors"));
    if steps.start > 0 {
        dense.load(path("array", steps.start))?;
        sparse.load(path("kv", steps.start))?;
    }
    let gradient = |values: Vec<f32>| values.iter().map(|value| value - job.rank() as f32 * 0.3).collect::<Vec<_>>();
    for step in steps.clone() {
        let keys = [0, step, step * 7 + job.rank() as u32, u32::MAX];
        let gradients = (gradient(dense.get()?), gradient(sparse.get(&keys)?));
        dense.add(&gradients.0, Step::new())?;
        sparse.add(&keys, &gradients.1, Step::new())?;
    }
    if job.rank() == 0 {
        dense.store(path("array", steps.end))?;
        sparse.store(path("kv", steps.end))?;
    }
    job.barrier()?;
    Ok([dense.get()?, sparse.get(&(0..50).collect::<Vec<_>>())?])
}

fn training_goes_on_from_a_checkpoint_on_other_shards_as_if_it_had_not_stopped(fabric: &Fabric) -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let outcome = fabric.job(3, |job| {
        for solver in [Solver::Sum, Solver::Momentum, Solver::Adagrad, Solver::Adam] {
            let straight = train(job, options(solver, 1).servers(&[2]), 0..6, directory.path())?;
            train(job, options(solver, 1).servers(&[0, 1]), 0..3, directory.path())?;
            // The seed is the checkpoint's, also for the keys that come later.
            assert_eq!(train(job, options(solver, 99), 3..6, directory.path())?, straight, "{solver}");
        }
        Ok(())
    });
    outcome.map(drop)
}

fn a_load_undoes_all_that_came_after_the_store(fabric: &Fabric) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let outcome = fabric.job(2, |job| {
        let mut table = job.kv_table::<u64, f32>("sparse", 9, 1, options(Solver::Adam, 1).workers(&[1]))?;
        if job.rank() == 1 {
            table.add(&[1, 2, 3, 4], &[1.0; 4], Step::new()).and(table.store(&file))?;
            let stored = table.get(&[1, 2, 3, 4])?;
            table.add(&[4, 5, 6], &[1.0; 3], Step::new()).and(table.load(&file))?;
            assert_eq!((table.rows()?, table.get(&[1, 2, 3, 4])?), (4, stored));
        }
        Ok(())
    });
    outcome.map(drop)
}

fn a_checkpoint_of_many_blocks_loads_whole(fabric: &Fabric) -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let (path, keys) = (directory.path().join("large"), (0..1100u64).map(|key| key << 50).collect::<Vec<_>>());
    let ramp: Vec<i64> = (0..1100 * 501).collect();
    let outcome = fabric.job(2, |job| {
        let one = || TableOptions::new().servers(&[1]);
        let mut dense = [one(), TableOptions::new()].map(|options| job.array_table("d", ramp.len(), options).unwrap());
        let mut sparse = [TableOptions::new(), one()].map(|options| job.kv_table("s", 1100, 501, options).unwrap());
        if job.rank() == 0 {
            dense[0].add(&ramp, Step::new()).and(dense[0].store(&path)).and(dense[1].load(&path))?;
            sparse[1].get(&[1, 2, 3])?;
            sparse[0].add(&keys, &ramp, Step::new()).and(sparse[0].store(&path)).and(sparse[1].load(&path))?;
            assert!(dense[1].get()? == ramp && sparse[1].get(&keys)? == ramp);
            refused(sparse[1].get(&[1]), &["full"]);
        }
        Ok(())
    });
    outcome.map(drop)
}

fn fixture(kind: &str) -> String {
    format!("{}/tests/train/fixtures/{kind}-3.safetensors", env!("CARGO_MANIFEST_DIR"))
}

fn a_mismatched_checkpoint_is_refused_and_changes_nothing(fabric: &Fabric) -> Result<()> {
    let outcome = fabric.job(2, |job| {
        let (adam, array, kv) = (|| options(Solver::Adam, 5), fixture("array"), fixture("kv"));
        let mut dense = job.array_table::<f32>("dense", 12, adam())?;
        let before = dense.get()?;
        refused(dense.load(&array), &["[11]", "[12]", "array-3"]);
        refused(dense.load(&kv), &["kind is kv"]);
        refused(dense.load("no such file"), &["no such file"]);
        refused(dense.load("."), &["not a file"]);
        refused(dense.store("no such directory/file"), &["no such directory/file"]);
        refused(dense.store("."), &["other than a file"]);
        assert_eq!(dense.get()?, before);
        refused(job.array_table::<f64>("t", 11, adam())?.load(&array), &["F32", "F64"]);
        refused(job.array_table::<f32>("t", 11, options(Solver::Sgd, 1))?.load(&array), &["solver is adam", "sgd"]);
        refused(job.kv_table::<u64, f32>("t", 64, 3, adam())?.load(&kv), &["\"keys\"", "U32", "U64"]);
        refused(job.kv_table::<u32, f32>("t", 64, 4, adam())?.load(&kv), &["\"values\""]);
        refused(job.kv_table::<u32, f32>("t", 2, 3, adam())?.load(&kv), &["capacity"]);
        Ok(())
    });
    outcome.map(drop)
}

/// The files are what `train` stored after three steps of Adam at three ranks, in version 1. They never change.
#[test]
fn checkpoints_of_version_1_still_load() -> Result<()> {
    let (old, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for kind in ["array", "kv"] {
        fs::copy(fixture(kind), old.path().join(format!("{kind}-3.safetensors"))).unwrap();
    }
    Fabric::new(Transport::Shm, "").job(3, |job| {
        let resumed = train(job, options(Solver::Adam, 99), 3..6, old.path())?;
        let straight = train(job, options(Solver::Adam, 1), 0..6, new.path())?;
        // Another C library may round a logarithm differently.
        assert!(resumed.concat().iter().zip(straight.concat()).all(|(a, b)| (a - b).abs() < 1e-6));
        Ok(())
    })?;
    let bytes = fs::read(new.path().join("kv-6.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let mut names = tensors.names();
    names.sort();
    assert_eq!(names, ["exp_avg", "exp_avg_sq", "keys", "steps", "values"]);
    Ok(())
}

#[test]
fn a_cut_off_or_damaged_checkpoint_is_refused_and_changes_nothing() -> Result<()> {
    let (directory, whole) = (tempfile::tempdir().unwrap(), fs::read(fixture("kv")).unwrap());
    let (path, keys) = (directory.path().join("damaged"), [0, 1, 2, 7, 40, u32::MAX]);
    let outcome = Fabric::new(Transport::Shm, "").job(1, |job| {
        let make = || job.kv_table::<u32, f32>("sparse", 64, 3, options(Solver::Adam, 5));
        let (mut table, mut reference) = (make()?, make()?);
        reference.load(fixture("kv"))?;
        let before = table.get(&keys)?;
        let mut load = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            table.load(&path).inspect_err(|_| assert_eq!(table.get(&keys).unwrap(), before))
        };
        for len in (0..whole.len()).step_by(7).chain([whole.len() - 1]) {
            assert!(matches!(refused(load(&whole[..len]), &["cut off"]), Error::Corrupt { .. }));
        }
        refused(load(&[&whole[..], b"x"].concat()), &["after the last tensor"]);
        let version = whole.windows(13).position(|bytes| bytes == br#""version":"1""#).unwrap() + 11;
        refused(load(&[&whole[..version], b"2", &whole[version + 1..]].concat()), &["version \"2\""]);
        // A flipped bit is either noticed, or is in the name of a checksum and does no harm.
        for at in (0..whole.len()).step_by(3) {
            let (mut bytes, before) = (whole.clone(), table.get(&keys)?);
            bytes[at] ^= 1;
            fs::write(&path, bytes).unwrap();
            let expected = if table.load(&path).is_ok() { reference.get(&keys)? } else { before };
            assert_eq!(table.get(&keys)?, expected, "byte {at}");
        }
        Ok(())
    });
    outcome.map(drop)
}

#[test]
fn a_kill_during_store_leaves_the_last_checkpoint_whole() -> Result<()> {
    const LEN: usize = 200_000;
    let fabric = Fabric::new(Transport::Shm, "checkpoints::a_kill_during_store_leaves_the_last_checkpoint_whole");
    let make = |job: &Job| job.array_table::<i32>("dense", LEN, TableOptions::new());
    let store_for_ever = |path: &str| {
        fabric.job(1, |job| -> Result<()> {
            let mut table = make(job)?;
            table.add(&vec![7; LEN], Step::new())?;
            loop {
                table.store(path)?;
                say("stored");
            }
        })
    };
    // The child stops at its first `child`, so it makes no directory of its own.
    let directory = std::env::temp_dir().join(format!("farwrite-kill-{}", std::process::id()));
    let path = directory.join("checkpoint");
    for round in 0..8 {
        let mut child = fabric.child(path.to_str().unwrap(), |path| {
            fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
            store_for_ever(path)
        });
        child.hear();
        // Each round kills it at another point of a store. Every point must do.
        for _ in 0..round * 3 {
            assert!(fs::read(&path).unwrap().len() > 4 * LEN);
        }
        drop(child);
        fabric.job(2, |job| {
            let mut table = make(job)?;
            table.load(&path)?;
            assert!(table.get()? == vec![7; LEN]);
            Ok(())
        })?;
    }
    fs::remove_dir_all(directory).unwrap();
    Ok(())
}

#[test]
fn a_rank_that_is_no_worker_stores_one_step_of_every_shard() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    let outcome = Fabric::new(Transport::Shm, "").job(3, |job| {
        let enough = job.pool().alloc::<u8>("enough", 0)?;
        let options = TableOptions::new().mode(Mode::Sync).servers(&[0, 1]).workers(&[0]);
        let (mut table, path) = (job.array_table::<f32>("dense", 2, options)?, directory.path().join("dense"));
        while job.rank() == 0 && enough.count(0)? == 0 {
            table.add(&[1.0; 2], Step::new())?;
        }
        if job.rank() == 2 {
            for _ in 0..30 {
                table.store(&path)?;
                let bytes = fs::read(&path).unwrap();
                let values = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("values").unwrap().data();
                assert_eq!(values[..4], values[4..]);
            }
            job.peer(0)?.push::<&str>([], Some(("enough", 0)))?;
        }
        Ok(())
    });
    outcome.map(drop)
}

#[test]
fn a_store_that_fails_keeps_the_rows_of_the_last_get() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::from_env()?);
    let mut table = job.kv_table::<u32, f32>("rows", 8, 1, TableOptions::new())?;
    table.get(&[1, 2, 3])?;
    refused(table.store(directory.path().join("absent/rows")), &["absent"]);
    assert_eq!(table.rows()?, 3);
    Ok(())
}
