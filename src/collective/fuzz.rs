//! An entry point that hands damaged messages to a member of a group, and panics if a promise breaks.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Group, Reduce};
use crate::registry::fuzz::settings_and_rest;
use crate::{Config, Job, Result, within};

static JOBS: LazyLock<Vec<Job>> = LazyLock::new(|| {
    let config = Config { secret: Some("fuzz".into()), device: Some("none".into()), ..Config::default() };
    Job::local_with(2, &config, |job| job).expect("a job starts")
});

/// One call of any kind, against a member that returns each message with the input's next changes.
pub fn fuzz_collective(bytes: &[u8]) {
    static TAG: AtomicU64 = AtomicU64::new(0);
    let ((settings, bytes), tag) = (settings_and_rest(bytes), TAG.fetch_add(1, Relaxed));
    let [mut honest, liar] = [0, 1].map(|rank| JOBS[rank].group(&[0, 1], tag).expect("a group starts"));
    std::thread::scope(|scope| {
        scope.spawn(move || within(Duration::from_millis(5), || echo(&liar, bytes)));
        // Any outcome will do but a panic or a hang.
        let _ = call(&mut honest, settings);
        drop(honest);
    });
}

/// A change is a count, a byte that may cut or lengthen the message, and that many bytes to flip its first ones with.
fn echo(group: &Group, mut changes: &[u8]) -> Result<()> {
    group.as_member(|member, _| {
        let neighbour = member.neighbours.with(0);
        while let Some((&[count, resize], rest)) = changes.split_first_chunk() {
            let mut message = neighbour.rx.peek()?.to_vec();
            if resize >= 128 {
                message.resize(usize::from(resize - 128), 0);
            }
            let flips;
            (flips, changes) = rest.split_at(rest.len().min(count.into()));
            message.iter_mut().zip(flips).for_each(|(byte, flip)| *byte ^= flip);
            neighbour.tx.write_remote(&message)?;
        }
        Ok(())
    })
}

fn call(group: &mut Group, settings: u8) -> Result<()> {
    let (len, root) = ([0, 2, 100, 20_000][usize::from(settings >> 4 & 3)], usize::from(settings >> 6 & 1));
    let (mut whole, mut half) = (vec![1.0f32; len], vec![1.0f32; len / 2]);
    match settings & 15 {
        0 => group.broadcast(&mut whole, root),
        1 => group.allreduce(&mut whole, Reduce::Sum),
        2 => group.allreduce(&JOBS[0].pool().alloc::<f32>(&len.to_string(), len)?, Reduce::Max),
        3 => group.allgather(&half, &mut whole),
        4 => group.reduce_scatter(&whole, &mut half, Reduce::Avg),
        5 => group.reduce(&mut whole, Reduce::Sum, root),
        6 => group.gather(&half, &mut whole, root),
        7 => group.scatter(&whole, &mut half, root),
        8 => group.all_to_all(&whole.clone(), &mut whole, None, None),
        9 => group.allgather_uneven(&half, &mut whole, &[len / 2; 2]),
        _ => group.barrier(),
    }
}
