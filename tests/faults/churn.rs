//! What is made and closed again and again leaves no memory, memory file, thread or descriptor behind.

use std::time::Duration;

use farwrite::train::service::{Client, ClientOptions, Tensors, Worker};
use farwrite::train::table::{Mode, Step, TableOptions};
use farwrite::{Job, Node, Reduce, Transport, within};

use crate::holdings::{file_bytes, heap_bytes, holdings, is_within};
use crate::support::{Line, Outcome, Process, alone, comes_true, config, depth, each, jobs_of, joins, node, status};

const MIB: u64 = 1 << 20;

fn descriptors() -> u64 {
    std::fs::read_dir("/proc/self/fd").unwrap().count() as u64
}

/// Runs `round` until caches are warm, and then `rounds` times, over each transport.
fn churn(rounds: usize, round: impl Fn(Transport, &[Node], &[Job]) -> Outcome) {
    alone(&[], || {
        for transport in [Transport::Shm, Transport::Tcp] {
            let nodes = [(); 3].map(|()| node(transport));
            let jobs = jobs_of(&nodes);
            each(&jobs, |job| (0..3).for_each(|rank| drop(job.peer(rank).unwrap())));
            (0..3).try_for_each(|_| round(transport, &nodes, &jobs))?;
            let (held, files, heap) = (holdings(transport), file_bytes(), heap_bytes());
            (0..rounds).try_for_each(|_| round(transport, &nodes, &jobs))?;
            let is_back = || is_within(&holdings(transport), &held) && file_bytes() <= files + MIB / 4;
            let has_settled = comes_true(|| is_back() && heap_bytes() <= heap + MIB / 4);
            let now = (holdings(transport), file_bytes(), heap_bytes());
            assert!(has_settled, "over {transport}, {:?} became {now:?}", (held, files, heap));
        }
        Ok(())
    });
}

fn on_all(jobs: &[Job], rank: impl Fn(&Job) -> Outcome + Sync) -> Outcome {
    each(jobs, rank).into_iter().collect()
}

#[test]
fn groups_that_are_unused_used_or_timed_out() {
    churn(60, |_, _, jobs| {
        on_all(jobs, |job| {
            drop(job.group(&[0, 1, 2], 1)?);
            job.group(&[2, 1, 0], 2)?.allreduce(&mut vec![1.0f32; 20_000], Reduce::Sum)?;
            let mut lonely = job.group(&[0, 1, 2], 3)?;
            assert!(job.rank() == 2 || within(Duration::from_millis(2), || lonely.barrier()).is_err());
            job.barrier()
        })
    });
}

#[test]
fn tables_with_a_dedicated_server() {
    churn(30, |_, _, jobs| {
        on_all(jobs, |job| {
            let options = || TableOptions::new().servers(&[2]).workers(&[0, 1]);
            let mut dense = job.array_table::<f32>("dense", 30_000, options().mode(Mode::Sync))?;
            let mut sparse = job.kv_table::<u32, f32>("sparse", 9, 5000, options())?;
            if job.rank() < 2 {
                dense.add_async(&[1.0; 30_000], Step::new()).and(dense.get()).and(sparse.get(&[1, 2, 3]))?;
            }
            dense.close().and(sparse.close())
        })
    });
}

#[test]
fn jobs_that_are_left_or_dropped_with_unread_messages() {
    churn(30, |_, nodes, _| {
        each(jobs_of(nodes), |job| {
            job.connect_tx::<u8>((job.rank() + 1) % 3, 0, 100_000)?.write_remote(&[1; 100_000])?;
            let table = job.array_table::<f32>("dense", 30_000, TableOptions::new())?;
            job.allreduce(&mut [1], Reduce::Sum).and(job.barrier())?;
            if job.rank() == 0 {
                job.leave();
            }
            drop(table);
            Ok(())
        })
        .into_iter()
        .collect()
    });
}

#[test]
fn nodes_segments_queues_channels_and_services() {
    churn(30, |transport, nodes, _| {
        let guest = node(transport);
        joins(&guest, &nodes[0])?;
        nodes[0].pool().alloc::<u8>("large", 9 << 20)?;
        guest.connect(nodes[0].address())?.segment::<u8>("large")?;
        nodes[0].pool().names()?.iter().try_for_each(|name| nodes[0].pool().release(name)?.wait())?;
        while nodes[0].try_accept()?.is_some() {}
        let worker = Worker::start_with("127.0.0.1:0", &config(transport), Ok)?;
        let client = Client::connect_with([worker.address()], ClientOptions::new().config(config(transport)))?;
        client.call(&Tensors::new().with("x", &[100_000], &[1u8; 100_000])?).and(client.stop(0)).and(worker.wait())
    });
}

#[test]
fn released_pages_go_back_though_their_neighbours_stay() {
    alone(&[], || {
        let (owner, before) = (node(Transport::Shm), file_bytes());
        for (number, len) in (0..64).zip([4 << 20, 128 << 10].into_iter().cycle()) {
            owner.pool().alloc::<u8>(&format!("large {number}"), len)?;
            owner.pool().alloc::<u8>(&format!("small {number}"), 64)?.copy_from(0, &[number; 64])?;
        }
        (0..64).try_for_each(|number| owner.pool().release(&format!("large {number}"))?.wait())?;
        assert!(comes_true(|| file_bytes() < before + 3 * MIB), "{} bytes are kept", file_bytes());
        for number in 0..64 {
            assert_eq!(owner.pool().find::<u8>(&format!("small {number}"))?.unwrap().to_vec()?, [number; 64]);
        }
        Ok(())
    });
}

#[test]
fn a_kept_handle_does_not_pin_a_dead_peers_memory() {
    if depth() == 2 {
        let (owner, mut line) = (node(Transport::Shm), Line::to_parent());
        owner.pool().alloc::<u8>("large", 64 << 20).unwrap();
        line.say(owner.address());
        return line.try_hear().map_or((), |_| unreachable!("this one is killed"));
    }
    alone(&[], || {
        let mut owner = Process::spawn(&[]);
        let peer = node(Transport::Shm).connect(&owner.line.hear())?;
        let (mut queue, large) = (peer.queue()?, peer.segment::<u8>("large")?);
        queue.write(&vec![7; 64 << 20], &large)?;
        assert!(status("RssShmem") << 10 >= 64 * MIB);
        drop(owner);
        assert!(comes_true(|| status("RssShmem") << 10 < 4 * MIB));
        assert!(queue.write(&[1], large.slice(..1)).is_err());
        Ok(())
    });
}

#[test]
fn tables_share_their_threads_and_connections() {
    alone(&[], || {
        let nodes = [(); 6].map(|()| node(Transport::Tcp));
        let (jobs, idle) = (jobs_of(&nodes), status("Threads"));
        let make = |count: usize| {
            let tables = each(&jobs, |job| {
                let used = |number| {
                    let mut table = job.array_table::<f32>(&format!("{count} {number}"), 600, TableOptions::new())?;
                    table.add(&[1.0; 600], Step::new()).and(table.get()).map(|_| table)
                };
                (0..count).map(used).collect::<farwrite::Result<Vec<_>>>().unwrap()
            });
            assert!(comes_true(|| status("Threads") <= idle + 6), "a rank has more than one thread for its tables");
            tables
        };
        let (_one, with_one) = (make(1), descriptors());
        let _more = make(25);
        assert!(descriptors() < with_one * 3 / 2, "{with_one} descriptors became {}", descriptors());
        Ok(())
    });
}

#[test]
fn a_server_holds_three_times_its_shard_however_many_workers_add() {
    const LEN: usize = 4 << 20;
    const RANKS: usize = 5;
    let options = || TableOptions::new().servers(&[0]).workers(&[1, 2, 3, 4]);
    if depth() > 0 {
        let (server, mut line) = (node(Transport::Shm), Line::to_parent());
        line.say(server.address());
        let (job, before) = (Job::from_addresses(server, 0, line.hear().split(' ')).unwrap(), status("VmRSS"));
        job.array_table::<f32>("dense", LEN, options()).unwrap().close().unwrap();
        return line.say((status("VmHWM") - before) << 10);
    }
    let (mut server, nodes) = (Process::spawn(&[]), [(); RANKS - 1].map(|()| node(Transport::Shm)));
    let addresses: Vec<_> =
        [server.line.hear()].into_iter().chain(nodes.iter().map(|node| node.address().into())).collect();
    server.line.say(addresses.join(" "));
    each(nodes.into_iter().zip(1..), |(node, rank)| {
        let job = Job::from_addresses(node, rank, &addresses).unwrap();
        let mut table = job.array_table::<f32>("dense", LEN, options()).unwrap();
        table.add(&vec![1.0; LEN], Step::new()).and(table.get()).and(table.close()).unwrap();
    });
    let (peak, shard) = (server.line.hear().parse::<u64>().unwrap(), 4 * LEN as u64);
    assert!(peak < 3 * shard + 16 * MIB, "it held {peak} bytes for a shard of {shard}");
}
