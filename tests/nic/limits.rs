//! Small limits and odd habits change no result.

use std::time::Duration;

use farwrite::testing::{SIM_PROFILES, SimProfile};
use farwrite::{ErrorKind, Options, Result, within};

use crate::{Pair, nic, node, noise};

#[test]
fn a_weak_nic_at_either_end_gives_the_same_results() -> Result<()> {
    let weaknesses: [fn(&mut SimProfile); 7] = [
        |profile| profile.max_inline = 48,
        |profile| profile.max_inline = 0,
        |profile| profile.has_atomics = false,
        |profile| profile.swaps_atomics = true,
        |profile| profile.max_reads = 1,
        |profile| profile.has_srq = false,
        |profile| profile.max_depth = 64,
    ];
    for weaken in weaknesses {
        let (weak, strong) = (nic("mlx5-roce", weaken), nic("mlx5-roce", |_| ()));
        for (near, far) in [(&weak, &strong), (&strong, &weak), (&weak, &weak)] {
            Pair::new(near, far)?.use_everything()?;
        }
    }
    Ok(())
}

#[test]
fn a_write_above_the_largest_message_arrives_whole_before_its_one_notification() -> Result<()> {
    const LEN: usize = 300 * 4096 + 1;
    let (small, large) = (nic("mlx5-roce", |profile| profile.max_message = 4096), nic("mlx5-roce", |_| ()));
    for pair in [Pair::new(&small, &large)?, Pair::new(&large, &small)?] {
        let (target, local) =
            (pair.far.pool().alloc::<u8>("target", LEN)?, pair.near.pool().adopt("local", noise(LEN, 0))?);
        let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
        for round in 0..2 {
            let data = noise(LEN, round);
            std::thread::scope(|scope| {
                let seen = scope.spawn(|| target.wait(0, round as u64 + 1).and_then(|_| target.to_vec()));
                if round == 0 {
                    queue.write_notify(&local, &remote, 0)
                } else {
                    queue.write_notify(&data, &remote, 0)
                }?;
                seen.join().unwrap().map(|seen| assert!(seen == data))
            })?;
            queue.flush()?;
            assert_eq!(target.count(0)?, round as u64 + 1);
        }
        let ticket = queue.read(&remote, &local)?;
        queue.wait(ticket)?;
        assert!(local.to_vec()? == noise(LEN, 1));
    }
    Ok(())
}

/// Two nodes between which an operation of [`MANY_PIECES`] bytes fills the send queue fifty times.
fn narrow_pair() -> Result<Pair> {
    let narrow =
        || node(&[&nic("mlx5-roce", |profile| profile.max_message = 4096)], |config| config.queue_depth = Some(4));
    Pair::of(narrow()?, narrow()?)
}

const MANY_PIECES: usize = 200 * 4096;

#[test]
fn a_deadline_in_the_middle_of_an_operation_on_a_segment_leaves_it_going_and_the_queue_usable() -> Result<()> {
    let (pair, data) = (narrow_pair()?, noise(MANY_PIECES, 0));
    let target = pair.far.pool().alloc::<u8>("target", MANY_PIECES)?;
    let (source, back) =
        (pair.near.pool().adopt("source", data.clone())?, pair.near.pool().alloc::<u8>("back", MANY_PIECES)?);
    let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
    let write = within(Duration::ZERO, || queue.write_notify(&source, &remote, 0))?;
    // No call on the queue helps it along.
    target.wait(0, 1)?;
    assert!(target.to_vec()? == data);
    queue.wait(write)?;
    let read = within(Duration::ZERO, || queue.read(&remote, &back))?;
    if let Err(error) = within(Duration::ZERO, || queue.wait(read)) {
        assert_eq!(error.kind(), ErrorKind::Timeout);
    }
    queue.notify(&remote, 0)?;
    target.wait(0, 2)?;
    assert!(back.to_vec()? == data, "the notification overtook the read");
    queue.wait(read)?;
    assert_eq!((pair.to_far.stats()?.operations, target.count(0)?), (3, 2));
    Ok(())
}

#[test]
fn a_release_at_either_end_waits_for_all_of_an_operation_that_has_begun() -> Result<()> {
    let pair = narrow_pair()?;
    for (round, (owner, name)) in [(&pair.near, "source"), (&pair.far, "target")].into_iter().enumerate() {
        let (data, target) = (noise(MANY_PIECES, round), pair.far.pool().alloc::<u8>("target", MANY_PIECES)?);
        let source = pair.near.pool().adopt("source", data.clone())?;
        let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
        let ticket = within(Duration::ZERO, || queue.write(&source, &remote))?;
        owner.pool().release(name)?.wait()?;
        assert!(target.to_vec()? == data, "{name}");
        assert!(queue.is_done(ticket)?);
    }
    Ok(())
}

#[test]
fn a_depth_of_four_carries_a_million_mixed_operations_and_credits() -> Result<()> {
    const ROUNDS: u64 = 62_500;
    let shallow = |name| node(&[&nic(name, |_| ())], |config| config.queue_depth = Some(4));
    let pair = Pair::of(shallow("mlx5-roce")?, shallow("mlx5-roce")?)?;
    let target = pair.far.pool().alloc_with::<u64>("target", 200, Options::new().nic_atomics(true))?;
    let local = pair.near.pool().adopt("local", vec![5u64; 65])?;
    let (remote, mut queue) = (pair.to_far.segment::<u64>("target")?, pair.to_far.queue()?);
    let (mut tx, mut rx) = (pair.to_far.connect_tx::<u64>(0, 1)?, pair.to_near.connect_rx::<u64>(0, 1)?);
    for round in 0..ROUNDS {
        queue.batch(|queue| (1..8).try_for_each(|i| queue.write(&[round], remote.slice(i..=i)).map(drop)))?;
        queue.write(local.slice(1..), remote.slice(8..72))?;
        queue.write_notify(&[round; 40], remote.slice(72..112), 0)?;
        queue.read(remote.slice(1..2), local.slice(..1))?;
        queue.notify(&remote, 0)?;
        assert_eq!((queue.fetch_add(&remote, 0, 1)?, local.get(0)?), (round, round));
        (0..4).try_for_each(|i| tx.write_remote(&[round + i]))?;
        for i in 0..4 {
            let mut message = [0];
            assert_eq!((rx.read_remote(&mut message)?, message), (1, [round + i]));
        }
    }
    assert_eq!((pair.to_far.stats()?.operations, target.count(0)?), (1_000_000, 2 * ROUNDS));
    Ok(())
}

#[test]
fn no_notification_is_seen_before_data_that_lands_out_of_order() -> Result<()> {
    const PARTS: [usize; 6] = [8, 3000, 1, 200, 20_000, 40];
    let total = PARTS.iter().sum();
    for (seed, name) in (0..8).zip(SIM_PROFILES.iter().cycle()) {
        let card = nic(&name["sim/".len()..], |profile| profile.seed += seed);
        let pair = Pair::new(&card, &card)?;
        let target = pair.far.pool().alloc::<u8>("target", total)?;
        let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
        for round in 1..=30 {
            let (data, mut at) = (noise(total, round), 0);
            for len in PARTS {
                queue.write(&data[at..at + len], remote.slice(at..at + len))?;
                at += len;
            }
            queue.notify(&remote, 0)?;
            target.wait(0, round as u64)?;
            assert!(target.to_vec()? == data, "{name}, round {round}");
        }
        assert!(card.counts().overtaken > 0, "{name} placed everything in order");
    }
    Ok(())
}
