//! Memory is registered once, and names share registrations.
#![allow(unsafe_code)]

use std::sync::Arc;

use farwrite::{Options, Result};

use crate::{Pair, nic};

#[test]
fn memory_is_registered_at_its_first_use_and_never_per_transfer() -> Result<()> {
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let made = || [near.counts().registrations, far.counts().registrations];
    let pair = Pair::new(&near, &far)?;
    let mut queue = pair.to_far.queue()?;
    let [at_near, at_far] = made();
    let source = pair.near.pool().adopt("source", vec![1u8; 200_000])?;
    let target = pair.far.pool().adopt("target", vec![0u8; 200_000])?;
    assert_eq!(made(), [at_near, at_far]);
    target.pin()?;
    assert_eq!(made(), [at_near, at_far + 1]);
    let remote = pair.to_far.segment::<u8>("target")?;
    for round in 0..20 {
        let mut plain = vec![round; 200_000];
        queue.write(&source, &remote)?;
        queue.flush()?;
        queue.write(&plain, &remote)?;
        queue.read(&remote, &mut plain)?;
        source.pin().and(target.pin())?;
        assert!(plain == vec![round; 200_000]);
        // The source, and the queue's bounce buffer.
        assert_eq!(made(), [at_near + 2, at_far + 1]);
    }
    Ok(())
}

#[test]
fn overlapping_names_share_a_registration_that_outlives_any_one_of_them() -> Result<()> {
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let pair = Pair::new(&near, &far)?;
    let (pool, mut queue, before) = (pair.far.pool(), pair.to_far.queue()?, far.counts());
    let mut flat = vec![0u32; 1000];
    let (address, keeper) = (flat.as_mut_ptr(), Arc::new(flat));
    // SAFETY: the keeper holds the vector, which is reached through these segments alone.
    let (whole, view) = unsafe {
        let whole = pool.register("whole", address, 1000, keeper.clone(), Options::new())?;
        (whole, pool.register("view", address.add(500), 100, keeper, Options::new())?)
    };
    let tied = pool.alias("tied", whole.slice(550..), Options::new())?;
    for name in ["whole", "view", "tied"] {
        pair.to_far.segment::<u32>(name)?;
    }
    drop(whole);
    pool.release("whole")?.wait()?;
    queue.write_notify(&[7], pair.to_far.segment::<u32>("view")?.slice(50..51), 0)?;
    view.wait(0, 1)?;
    assert_eq!((tied.get(0)?, far.counts().registrations), (7, before.registrations + 1));
    Ok(())
}

#[test]
fn a_hundred_thousand_small_names_take_a_handful_of_registrations() -> Result<()> {
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let pair = Pair::new(&near, &far)?;
    let (mut queue, before) = (pair.to_far.queue()?, far.counts().registrations);
    let names: Vec<_> = (0..100_000).map(|i| i.to_string()).collect();
    let segments = names.iter().map(|name| pair.far.pool().alloc::<u64>(name, 1)).collect::<Result<Vec<_>>>()?;
    for (i, remote) in (1..).zip(pair.to_far.find_all::<u64>(&names)?) {
        queue.write(&[i], &remote.unwrap())?;
    }
    queue.flush()?;
    assert!((1..).zip(&segments).all(|(i, segment)| segment.get(0).unwrap() == i));
    let made = far.counts().registrations - before;
    assert!((1..=12).contains(&made), "{made} registrations");
    Ok(())
}

#[test]
fn an_alias_for_each_request_asks_nothing_of_the_device() -> Result<()> {
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let pair = Pair::new(&near, &far)?;
    let (pool, mut queue) = (pair.far.pool(), pair.to_far.queue()?);
    let cache = pool.adopt("cache", vec![0u32; 100])?;
    cache.pin()?;
    let made = || [near.counts().registrations, far.counts().registrations];
    let before = made();
    for request in 0..100 {
        let alias = pool.alias("request", cache.slice(request..), Options::new())?;
        queue.write_notify(&[request as u32], pair.to_far.segment::<u32>("request")?.slice(..1), 0)?;
        alias.wait(0, 1)?;
        pool.release("request")?.wait()?;
    }
    assert_eq!((made(), cache.to_vec()?), (before, (0..100).collect()));
    Ok(())
}
