//! Calls that fail, and devices that do.

use std::time::Duration;

use farwrite::testing::SimNic;
use farwrite::{Config, Deadline, ErrorKind, Rails, Result};

use crate::{Pair, assert_mentions, nic, node};

/// Uses everything, drops it all, and says whether that went without an error.
fn survives(near: &SimNic, far: &SimNic) -> Result<bool> {
    let outcome = Pair::new(near, far).and_then(|pair| pair.use_everything());
    if let Err(error) = &outcome {
        assert!(
            error.kind() != ErrorKind::Timeout && near.counts().failed_calls + far.counts().failed_calls > 0,
            "{error}"
        );
    }
    let deadline = Deadline::after(Duration::from_secs(60));
    while near.counts().objects + far.counts().objects > 0 {
        deadline.pause(Duration::from_millis(1), || format!("objects to be freed after {outcome:?}"))?;
    }
    Ok(outcome.is_ok())
}

#[test]
fn each_setup_call_may_fail_and_every_object_is_freed() -> Result<()> {
    for (name, end) in [("mlx5-ib", 0), ("mlx5-ib", 1), ("irdma", 0), ("irdma", 1)] {
        let mut errors = 0;
        for call in 0.. {
            let cards =
                [(); 2].map(|()| nic(name, |profile| profile.gids.drain(..profile.gids.len() - 1).for_each(drop)));
            cards[end].fail_setup_call(call);
            errors += usize::from(!survives(&cards[0], &cards[1])?);
            if cards[end].counts().failed_calls == 0 {
                break;
            }
        }
        // Some failures are made up for, as when a queue pair is made again with less inline room.
        assert!(errors >= 20, "only {errors} failures of {name} became errors");
    }
    Ok(())
}

#[test]
fn any_call_may_fail_and_no_wrong_byte_is_seen() -> Result<()> {
    let mut errors = 0;
    for seed in 0..24 {
        let flaky = nic("mlx5-roce", |profile| (profile.seed, profile.fail_one_in) = (profile.seed + seed, 150));
        errors += usize::from(!survives(&flaky, &nic("mlx5-roce", |_| ()))?);
    }
    assert!(errors > 0);
    Ok(())
}

#[test]
fn a_device_that_dies_fails_its_waits_and_is_not_offered_again() -> Result<()> {
    let (dying, spare, far) = (nic("mlx5-ib", |_| ()), nic("mlx5-ib", |_| ()), nic("mlx5-ib", |_| ()));
    let on_one_rail = |config: &mut Config| config.rails = Some(Rails::Count(1));
    let pair = Pair::of(node(&[&dying, &spare], on_one_rail)?, node(&[&far], |_| ())?)?;
    let target = pair.far.pool().alloc::<u8>("target", 1)?;
    let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
    dying.die();
    let error = queue.read(&remote, &mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    let told = target.wait_from(&pair.to_near, 0, 1).unwrap_err();
    assert_mentions(&told, &[&dying.name(), "the device has failed"]);
    let next = Pair::of(pair.near.clone(), node(&[&far], |_| ())?)?;
    assert_eq!(next.to_far.devices().unwrap().0, format!("{}:1", spare.name()));
    next.exchange(100)
}

/// The control connection stays up, as it does where it has a network of its own.
#[test]
fn a_sender_that_waits_for_credit_notices_a_dead_path() -> Result<()> {
    let (near, far) = (nic("mlx5-ib", |_| ()), nic("mlx5-ib", |_| ()));
    let impatient = |config: &mut Config| config.liveness = Some(Duration::from_secs(3));
    let pair = Pair::of(node(&[&near], impatient)?, node(&[&far], |_| ())?)?;
    let mut tx = pair.to_far.connect_tx::<u8>(0, 1 << 20)?;
    // A ring holds 256 messages. The time-out lets them all complete, so that nothing in flight can fail later.
    (0..256).try_for_each(|_| tx.write_remote(&[1]))?;
    let stalled = farwrite::within(Duration::from_millis(100), || tx.write_remote(&[1]));
    assert_eq!(stalled.unwrap_err().kind(), ErrorKind::Timeout);
    far.die();
    let error = tx.write_remote(&[1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    Ok(())
}
