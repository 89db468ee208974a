//! The simulated NIC bites. Each scenario passes as it is, and fails its process once one mistake is switched on.

use std::process::Command;

use farwrite::Result;
use farwrite::testing::{Sabotage, SimNic};

use crate::{Pair, nic, node};

const SABOTAGED: &str = "NIC_TEST_SABOTAGED";

fn bites(sabotage: Sabotage, complaint: &str, scenario: impl Fn(&SimNic) -> Result<()>) -> Result<()> {
    let is_child = std::env::var_os(SABOTAGED).is_some();
    scenario(&nic("mlx5-roce", |profile| profile.sabotage = is_child.then_some(sabotage)))?;
    if !is_child {
        let mut this_test = Command::new(std::env::current_exe().unwrap());
        let output =
            this_test.args(["--exact", std::thread::current().name().unwrap()]).env(SABOTAGED, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(101) && said.contains(complaint), "{output:?}");
    }
    Ok(())
}

#[test]
fn counting_one_slot_too_many_is_caught() -> Result<()> {
    bites(Sabotage::MiscountSlots, "a send queue of 255 slots overflowed", |card| {
        let pair = Pair::of(node(&[card], |_| ())?, node(&[&nic("mlx5-roce", |_| ())], |_| ())?)?;
        pair.far.pool().alloc::<u8>("target", 300)?;
        let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
        (0..300).try_for_each(|i| queue.write(&[1], remote.slice(i..=i)).map(drop))
    })
}

#[test]
fn a_missing_fence_between_a_read_and_a_notification_is_caught() -> Result<()> {
    bites(Sabotage::DropFences, "a notification follows a read with no fence", |card| {
        let pair = Pair::new(card, card)?;
        let (_target, copy) = (pair.far.pool().alloc::<u8>("target", 8)?, pair.near.pool().alloc::<u8>("copy", 8)?);
        let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
        queue.read(&remote, &copy)?;
        queue.notify(&remote, 0).map(drop)
    })
}

#[test]
fn ends_that_disagree_on_the_mtu_are_caught() -> Result<()> {
    bites(Sabotage::OwnMtu, "disagree on the MTU: 4096 and 1024", |card| {
        Pair::new(card, &nic("irdma", |_| ()))?.exchange(1)
    })
}
