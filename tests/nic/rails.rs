//! Several ports to one peer: how they are paired, what each carries, and what happens when one fails.

use std::time::Duration;

use farwrite::testing::SimNic;
use farwrite::{Config, Deadline, ErrorKind, Job, Node, Peer, Rails, Reduce, Result};

use crate::ordeal::{self, Ordeal};
use crate::{Pair, assert_mentions, nic, node};

/// A host's NICs, each on a network of its own, with its namesakes or in its subnet.
fn isolated(kind: &str, count: u8) -> Vec<SimNic> {
    let card = |rail: u8| {
        nic(kind, |profile| {
            profile.network = rail.into();
            profile.destroy_needs_link = true;
            match kind {
                "mlx5-ib" => profile.device_name = Some(format!("mlx5_{rail}")),
                _ => profile.subnet = rail,
            }
        })
    };
    (0..count).map(card).collect()
}

fn host(cards: &[SimNic], adjust: impl FnOnce(&mut Config)) -> Result<Node> {
    node(&cards.iter().collect::<Vec<_>>(), adjust)
}

fn on_all_rails(config: &mut Config) {
    config.rails = Some(Rails::All);
}

pub fn wait_until(what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
    let deadline = Deadline::after(Duration::from_secs(100));
    while !holds()? {
        deadline.pause(Duration::from_millis(2), || what.into())?;
    }
    Ok(())
}

fn states(peer: &Peer) -> Result<Vec<bool>> {
    Ok(peer.rails()?.iter().map(|rail| rail.up).collect())
}

fn carried(peer: &Peer) -> Result<Vec<u64>> {
    Ok(peer.rails()?.iter().map(|rail| rail.bytes).collect())
}

/// Runs `rank` on each node, as a job.
fn as_job(nodes: Vec<Node>, rank: impl Fn(&Job) -> Result<()> + Sync) -> Result<()> {
    let addresses: Vec<_> = nodes.iter().map(|node| node.address().to_owned()).collect();
    std::thread::scope(|scope| {
        let (rank, addresses) = (&rank, &addresses);
        let run = |(number, node)| scope.spawn(move || rank(&Job::from_addresses(node, number, addresses)?));
        let threads: Vec<_> = nodes.into_iter().enumerate().map(run).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Each rank gets its own host's cards for its faults.
fn endure(kind: &str, rails: u8, faults: impl Fn(&Ordeal<'_>, usize, &[SimNic]) + Sync) -> Result<()> {
    let hosts = [isolated(kind, rails), isolated(kind, rails)];
    let nodes = hosts.iter().map(|cards| host(cards, on_all_rails)).collect::<Result<_>>()?;
    as_job(nodes, |job| ordeal::run(job, 256 << 10, |ordeal| faults(ordeal, job.rank(), &hosts[job.rank()])))
}

#[test]
fn a_port_goes_down_falls_silent_and_returns_at_either_end() -> Result<()> {
    endure("mlx5-ib", 2, |ordeal, rank, cards| {
        ordeal.in_turn(|| {
            let (own, other) = (&cards[rank], &cards[1 - rank]);
            ordeal.fail_and_mend(&format!("mlx5_{rank}:1"), || own.set_active(false), || own.set_active(true));
            let local = format!("mlx5_{}:1", 1 - rank);
            ordeal.fail_and_mend(&local, || other.set_silent(true), || other.set_silent(false));
        });
    })
}

#[test]
fn devices_die_one_after_another_until_one_is_left() -> Result<()> {
    endure("bnxt_re", 3, |ordeal, rank, cards| {
        ordeal.in_turn(|| {
            cards[rank].die();
            ordeal.wait_until("its rail to be down", |rails| rails.iter().filter(|rail| !rail.up).count() == rank + 1);
            ordeal.await_progress();
        });
    })
}

#[test]
fn a_queue_pair_that_neither_delivers_nor_fails_is_given_up() -> Result<()> {
    let card = |subnet| nic("mlx5-roce", |profile| (profile.subnet, profile.never_gives_up) = (subnet, true));
    let hosts = [[0, 1].map(card), [0, 1].map(card)];
    let pair = Pair::of(host(&hosts[0], on_all_rails)?, host(&hosts[1], on_all_rails)?)?;
    let memory = pair.far.pool().alloc::<u8>("memory", 1 << 20)?;
    let (mut queue, target) = (pair.to_far.queue()?, pair.to_far.segment::<u8>("memory")?);
    hosts[0][0].set_silent(true);
    queue.write(&vec![7; 1 << 20][..], &target)?;
    queue.flush()?;
    assert_eq!(memory.to_vec()?, vec![7; 1 << 20]);
    wait_until("the rail to be down", || Ok(states(&pair.to_far)?.contains(&false)))
}

/// For longer than the 3.8 s that seven tries of half a second would last.
#[test]
fn a_flap_of_the_only_port_loses_nothing() -> Result<()> {
    endure("mlx5-roce", 1, |ordeal, rank, cards| {
        if rank == 0 {
            cards[0].set_active(false);
            ordeal.wait_until("the rail to be down", |rails| !rails[0].up);
            std::thread::sleep(Duration::from_millis(4200));
            cards[0].set_active(true);
            ordeal.wait_until("the rail to be up", |rails| rails[0].up);
            ordeal.await_progress();
        }
    })
}

#[test]
fn with_no_rail_left_for_the_liveness_limit_the_peer_is_lost_and_each_cause_is_named() -> Result<()> {
    let (near, far) = (isolated("mlx5-ib", 2), isolated("mlx5-ib", 2));
    let impatient = |config: &mut Config| config.liveness = Some(Duration::from_secs(3));
    let pair = Pair::of(host(&near, impatient)?, host(&far, |_| ())?)?;
    let flag = pair.near.pool().alloc::<u8>("flag", 0)?;
    near.iter().for_each(|card| card.set_active(false));
    let error = flag.wait_from(&pair.to_far, 0, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    assert_mentions(&error, &["no rail has worked", "mlx5_0:1: its link is down", "mlx5_1:1: its link is down"]);
    near.iter().for_each(|card| card.set_active(true));
    Ok(())
}

#[test]
fn every_large_operation_is_spread_and_a_small_one_is_not() -> Result<()> {
    const LEN: usize = 2 << 20;
    type Operation<'a> = &'a dyn Fn(&mut farwrite::Queue) -> Result<()>;
    let cards = [isolated("mlx5-roce", 4), isolated("mlx5-roce", 4)];
    let pair = Pair::of(host(&cards[0], on_all_rails)?, host(&cards[1], |_| ())?)?;
    wait_until("four rails", || Ok(states(&pair.to_far)? == [true; 4]))?;
    let (_target, local) = (pair.far.pool().alloc::<u8>("target", LEN)?, pair.near.pool().alloc::<u8>("local", LEN)?);
    let (remote, blocks) = (pair.to_far.segment::<u8>("target")?, (0..LEN / 512).rev().collect::<Vec<_>>());
    let operations: [(usize, Operation<'_>); 8] = [
        (1, &|queue| {
            (0..32).try_for_each(|_| queue.write(local.slice(..LEN / 32), remote.slice(..LEN / 32)).map(drop))
        }),
        (4, &|queue| queue.write(&local, &remote).map(drop)),
        (4, &|queue| queue.write(&vec![1; LEN], &remote).map(drop)),
        (4, &|queue| queue.read(&remote, &local).map(drop)),
        (4, &|queue| queue.read(&remote, &mut vec![0; LEN]).map(drop)),
        (4, &|queue| queue.write_blocks(&local, &blocks, &remote, &blocks, Some(512), None).map(drop)),
        (4, &|queue| queue.read_blocks(&remote, &blocks, &local, &blocks, Some(512)).map(drop)),
        (4, &|_| pair.to_far.connect_tx::<u8>(0, LEN)?.write_remote(&local)),
    ];
    for (number, (rails, operation)) in operations.into_iter().enumerate() {
        // A new queue waits only a moment for all its paths, so on a busy machine it may start with fewer.
        wait_until(&format!("operation {number} to take {rails} rails"), || {
            let (before, mut queue) = (carried(&pair.to_far)?, pair.to_far.queue()?);
            operation(&mut queue).and_then(|()| queue.flush())?;
            let added: Vec<_> = carried(&pair.to_far)?.iter().zip(before).map(|(now, then)| now - then).collect();
            assert_eq!(added.iter().sum::<u64>() / 4096, LEN as u64 / 4096, "operation {number}");
            Ok(added.iter().filter(|&&bytes| bytes > 0).count() == rails)
        })?;
    }
    Ok(())
}

#[test]
fn a_rank_with_one_port_keeps_another_and_uses_it_only_meanwhile() -> Result<()> {
    let (near, far) = (isolated("mlx5-ib", 4), isolated("mlx5-ib", 4));
    let pair = Pair::of(host(&near, |config| config.local_rank = Some(2))?, host(&far, |_| ())?)?;
    let locals: Vec<_> = pair.to_near.rails()?.into_iter().map(|rail| rail.local).collect();
    assert_eq!(locals, ["mlx5_2:1", "mlx5_3:1"]);
    let _target = pair.far.pool().alloc::<u8>("target", 1 << 20)?;
    let (remote, queue) = (pair.to_far.segment::<u8>("target")?, std::cell::RefCell::new(pair.to_far.queue()?));
    let used = || -> Result<_> {
        let (before, queue) = (carried(&pair.to_far)?, &mut *queue.borrow_mut());
        queue.write(&vec![1; 1 << 20], &remote).and_then(|_| queue.flush())?;
        Ok(carried(&pair.to_far)?.iter().zip(before).map(|(now, then)| *now > then).collect::<Vec<_>>())
    };
    wait_until("the first port alone to be used", || Ok(used()? == [true, false]))?;
    near[2].set_active(false);
    assert_eq!(used()?, [false, true]);
    near[2].set_active(true);
    wait_until("the first port alone to be used again", || Ok(used()? == [true, false]))
}

/// A pair of ports on different networks would leave requests unanswered, and take seconds.
#[test]
fn on_eight_isolated_rails_any_two_ranks_connect_at_the_first_try() -> Result<()> {
    for kind in ["mlx5-ib", "mlx5-roce"] {
        let (near, mut far) = (isolated(kind, 8), isolated(kind, 8));
        far.swap(0, 5);
        let rank = |cards, rank| host(cards, |config| config.local_rank = Some(rank));
        for (ours, theirs) in [(0, 0), (0, 1), (0, 3), (0, 7), (6, 2)] {
            let pair = Pair::of(rank(&near, ours)?, rank(&far, theirs)?)?;
            wait_until("both rails", || Ok(states(&pair.to_far)? == [true; 2]))?;
            pair.exchange(100)?;
        }
        assert!(near.iter().chain(&far).all(|card| card.counts().unanswered == 0), "{kind}");
    }
    Ok(())
}

#[test]
fn the_ranks_of_a_job_share_their_hosts_ports_out_with_no_launcher() -> Result<()> {
    let cards = isolated("mlx5-ib", 4);
    let nodes = [0, 1].map(|_| host(&cards, |config| config.local_rank = None).unwrap());
    as_job(nodes.into(), |job| {
        let locals: Vec<_> = job.peer(job.rank())?.rails()?.into_iter().map(|rail| rail.local).collect();
        assert_eq!(locals, [0, 1].map(|port| format!("mlx5_{}:1", 2 * job.rank() + port)));
        Ok(())
    })
}

#[test]
fn sixteen_ranks_reduce_a_mebibyte_in_eight_of_locked_memory_each() -> Result<()> {
    let limited = || nic("mlx5-ib", |profile| profile.locked_limit = Some(8 << 20));
    let cards: Vec<_> = (0..16).map(|_| [limited(), limited()]).collect();
    as_job(cards.iter().map(|cards| host(cards, |_| ())).collect::<Result<_>>()?, |job| {
        let mut values = vec![job.rank() as i64; 1 << 17];
        job.allreduce(&mut values[..], Reduce::Sum)?;
        assert!(values == vec![120; 1 << 17]);
        job.barrier()
    })
}

#[test]
fn sixteen_ranks_exchange_a_mebibyte_in_eight_of_locked_memory_each() -> Result<()> {
    let cards: Vec<_> = (0..16).map(|_| [nic("mlx5-ib", |profile| profile.locked_limit = Some(8 << 20))]).collect();
    as_job(cards.iter().map(|cards| host(cards, |_| ())).collect::<Result<_>>()?, |job| {
        let mut output = vec![0; 1 << 20];
        job.all_to_all(&vec![job.rank() as u8; 1 << 20], &mut output, None, None)?;
        assert!(output.chunks(1 << 16).zip(0..).all(|(part, from)| part == [from; 1 << 16]));
        job.barrier()
    })
}

#[test]
fn the_two_nodes_settings_are_reconciled_and_a_number_repeats_ports() -> Result<()> {
    use Rails::{All, Auto, Count};
    let cards = [isolated("irdma", 3), isolated("irdma", 3)];
    for (ours, theirs, count) in [(Auto, All, 3), (All, Count(1), 1), (Count(5), Auto, 5), (Count(4), Count(2), 2)] {
        let with = |cards, rails| host(cards, |config| config.rails = Some(rails));
        let pair = Pair::of(with(&cards[0], ours)?, with(&cards[1], theirs)?)?;
        assert_eq!([pair.to_far.rails()?.len(), pair.to_near.rails()?.len()], [count; 2]);
        pair.exchange(1 << 20)?;
    }
    assert_mentions(
        &host(&cards[0], |config| config.rails = Some(Count(0))).unwrap_err(),
        &["FARWRITE_RAILS", "1 to 32"],
    );
    Ok(())
}
