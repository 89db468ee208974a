//! The sender's and the receiver's state machines against each other, under seeded delay, reordering and failure.
//!
//! `RAIL_SCHEDULES` sets how many schedules are tried. `ci/heavy rail-schedules` tries 100,000.

mod network;
mod receiver;
mod sender;
mod world;

use std::time::Duration;

use sender::Sender;
use world::World;

/// SplitMix64, so that a seed means the same in every version.
pub struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }
}

/// Runs a program of `operations` in the world of `seed`, as `adjust` changes that.
fn run(seed: u64, operations: usize, adjust: impl FnOnce(&mut World)) -> World {
    struct NameOnPanic(u64);
    impl Drop for NameOnPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("this was the schedule of seed {}", self.0);
            }
        }
    }
    let _name = NameOnPanic(seed);
    let rails = 1 + seed as usize % 4;
    let mut world = World::new(Dice(seed), rails);
    (0..rails).for_each(|rail| world.open(rail));
    adjust(&mut world);
    let mut sender = Sender::new(world);
    sender.run(operations);
    sender.world
}

#[test]
fn nothing_is_lost_repeated_or_late_however_paths_fail() {
    let count = std::env::var("RAIL_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let fail_often = |world: &mut World| {
        world.fails_one_in = 4 << world.dice.below(7);
        world.failures_left = 1 + world.dice.below(12);
    };
    let receipts: usize = (0..count).map(|seed| run(seed, 24, fail_often).receipts).sum();
    assert!(receipts as u64 > count, "only {receipts} paths failed");
}

#[test]
fn a_path_may_fail_at_every_step() {
    for seed in [1, 2] {
        let steps = run(seed, 6, |_| ()).steps;
        let receipts: usize = (1..steps).map(|step| run(seed, 6, |world| world.fails_at = Some(step)).receipts).sum();
        assert!(receipts > 0);
    }
}

#[test]
fn a_stopped_peer_fails_no_path() {
    for seed in 0..8 {
        let stop = |world: &mut World| {
            world.stopped_until = Duration::from_secs(5);
            world.slowness.fill(1);
        };
        assert_eq!(run(seed, 12, stop).receipts, 0);
    }
}

#[test]
fn a_slow_rail_gets_less() {
    let mut carried = [0; 2];
    for seed in (1..40).step_by(4) {
        let world = run(seed, 100, |world| world.slowness = vec![8, 1]);
        // One of them may be a standby.
        if let [slow, fast @ (1..)] = world.shared.carried.borrow()[..] {
            carried = [carried[0] + slow, carried[1] + fast];
        }
    }
    assert!(carried[1] > carried[0], "{carried:?}");
}
