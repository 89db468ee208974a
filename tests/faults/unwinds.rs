//! A panic at each wait of each operation leaves things whole or failed, and lets go of the caller's memory.
//!
//! The far node is behind a slow relay, so every wait for it sleeps and asks the check of `interruptible`. Each
//! operation is tried with a check that panics at its first call, then at its second, and so on until none is reached.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use farwrite::{
    Error, ErrorKind, Job, Node, Peer, Queue, Reduce, RemoteSegment, Sender, Tensor, Transport, interruptible,
};

use crate::relay::Relay;
use crate::support::{Outcome, config, each, jobs_of, node};

/// More than the sockets on the way hold.
const LEN: usize = 12 << 20;
const POISON: u8 = 0xee;

thread_local!(static CHECKS_LEFT: Cell<usize> = const { Cell::new(0) });

/// The check at which one attempt unwinds.
#[derive(Clone, Copy)]
struct Fuse(usize);

impl Fuse {
    /// `None` if `call` unwound.
    fn burn<T>(self, call: impl FnOnce() -> farwrite::Result<T>) -> farwrite::Result<Option<T>> {
        struct Blown;
        fn check() -> bool {
            if CHECKS_LEFT.replace(CHECKS_LEFT.get().wrapping_sub(1)) == 0 {
                resume_unwind(Box::new(Blown));
            }
            false
        }
        CHECKS_LEFT.set(self.0);
        match catch_unwind(AssertUnwindSafe(|| interruptible(check, call))) {
            Err(panic) if panic.is::<Blown>() => Ok(None),
            outcome => outcome.unwrap_or_else(|panic| resume_unwind(panic)).map(Some),
        }
    }
}

/// `attempt` gets a node and one behind a relay, and says whether its operation got to its end.
fn at_each_wait(attempt: impl Fn(Fuse, &[Node; 2]) -> farwrite::Result<bool>) {
    let relay = Relay::new(Duration::from_millis(2));
    let nodes = [node(Transport::Tcp), relay.node(&config(Transport::Tcp))];
    // One long wait asks many times, so late checks are sampled.
    let mut checks = std::iter::successors(Some(0), |checks| Some(checks + 1 + checks / 8));
    let ends = |checks| attempt(Fuse(checks), &nodes).unwrap_or_else(|error| panic!("at check {checks}: {error}"));
    assert!(checks.find(|&checks| ends(checks)) > Some(0), "it never waited");
}

#[track_caller]
fn assert_whole_or_failed<T>(outcome: farwrite::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(error.to_string().contains("in the middle of"), "{error}")).ok()
}

#[test]
fn connecting_and_looking_up() {
    at_each_wait(|fuse, [_, far]| {
        let (near, words) = (node(Transport::Tcp), far.pool().alloc::<u64>("words", 1)?);
        let visit = || {
            let peer = near.connect(far.address())?;
            assert_eq!(peer.names()?, ["words"]);
            peer.connect_tx::<u8>(0, 1)?.close()?;
            peer.queue()?.fetch_add(&peer.segment::<u64>("words")?, 0, 1)
        };
        let ended = fuse.burn(visit)?.is_some();
        assert!(visit()? < words.get(0)?);
        Ok(ended)
    });
}

/// Runs an operation between a buffer of ones and a far segment of twos. Once it has unwound the buffer is poisoned.
fn transfer(operation: impl Fn(&Peer, &mut Queue, &RemoteSegment<u8>, &mut [u8]) -> Outcome) {
    at_each_wait(|fuse, [near, far]| {
        let (target, peer) = (far.pool().adopt("target", vec![2; LEN])?, near.connect(far.address())?);
        let (mut queue, remote, mut buffer) = (peer.queue()?, peer.segment("target")?, vec![1; LEN]);
        let ended = fuse.burn(|| operation(&peer, &mut queue, &remote, &mut buffer))?.is_some();
        buffer.fill(POISON);
        let mut back = [0; 4];
        let mut reuse = || {
            queue.flush().and_then(|()| queue.write(&[3; 4], remote.slice(..4)))?;
            queue.read(remote.slice(..4), &mut back)
        };
        if assert_whole_or_failed(reuse()).is_some() {
            assert_eq!(back, [3; 4]);
        }
        drop(queue);
        far.pool().release("target")?.wait()?;
        assert!(!target.to_vec()?.contains(&POISON), "the buffer was read after the call");
        assert!(buffer == vec![POISON; LEN], "the buffer was written after the call");
        Ok(ended)
    });
}

#[test]
fn writes() {
    transfer(|_, queue, remote, buffer| queue.write_notify(&*buffer, remote, 0).and_then(|_| queue.flush()));
}

#[test]
fn reads() {
    transfer(|_, queue, remote, buffer| queue.read(remote, buffer).map(drop));
}

#[test]
fn batches() {
    transfer(|_, queue, remote, buffer| {
        let write_all = |queue: &mut Queue| {
            let mut parts = buffer.chunks(8192).zip((0..).step_by(8192));
            parts.try_for_each(|(part, at)| queue.write(part, remote.slice(at..at + part.len())).map(drop))
        };
        queue.batch(write_all).and_then(|()| queue.flush())
    });
}

#[test]
fn lists() {
    let (forwards, backwards): (Vec<_>, Vec<_>) = (0..LEN / 1024).zip((0..LEN / 1024).rev()).unzip();
    transfer(|_, queue, remote, buffer| {
        queue.write_blocks(&*buffer, &forwards, remote, &backwards, Some(1024), Some(0))?;
        queue.send_notice(b"done")?;
        queue.flush()
    });
    transfer(|_, queue, remote, buffer| queue.read_blocks(remote, &backwards, buffer, &forwards, Some(1024)).map(drop));
}

#[test]
fn pushes_and_pulls() {
    transfer(|peer, _, _, buffer| peer.push([("target", Tensor::new(&buffer[4..]).at(&[4]))], Some(("target", 0))));
    transfer(|peer, _, _, buffer| peer.pull([("target", Tensor::new_mut(buffer))]));
}

#[test]
fn channels_keep_the_bytes_under_a_guard() {
    for (len, source) in [(LEN, "slice"), (LEN, "segment"), (LEN, "guard"), (50, "slice")] {
        at_each_wait(|fuse, [near, far]| {
            let (peer, segment) = (near.connect(far.address())?, near.pool().alloc::<u8>("source", LEN)?);
            let (tx, mut rx) = (peer.connect_tx::<u8>(0, len)?, far.connect(near.address())?.connect_rx(0, len)?);
            let write = |tx: &mut Sender<u8>, number: u8| match source {
                "slice" => tx.write_remote(&vec![number; len]),
                "segment" => segment.copy_from(0, &vec![number; len]).and_then(|()| tx.write_remote(&segment)),
                _ => tx.reserve(len).and_then(|mut guard| {
                    guard.fill(number);
                    guard.commit()
                }),
            };
            // Small messages wait only for room in the ring.
            let count = if len == LEN { 1 } else { 257 };
            let (mut written, mut read) = (Vec::new(), Vec::new());
            let ended = std::thread::scope(|scope| {
                let mut tx = tx;
                scope.spawn(|| {
                    while let Ok(guard) = rx.peek() {
                        let first: u8 = guard[0];
                        std::thread::sleep(Duration::from_millis(if first == 0 { 20 } else { 0 }));
                        assert!(*guard == vec![first; len], "a message changed under its guard");
                        read.push(first);
                    }
                });
                let mut send = |number: u8| write(&mut tx, number).map(|()| written.push(number));
                let ended = fuse.burn(|| (0..count).try_for_each(|number| send((number % 200) as u8)));
                assert_whole_or_failed(send(POISON));
                let closed = if ended == Ok(Some(())) { fuse.burn(|| tx.close()) } else { Ok(None) };
                drop(tx);
                ended.and(closed)
            });
            // The write that unwound may have left.
            assert!(read == written || read.len() == written.len() + 1 && read.starts_with(&written), "{read:?}");
            Ok(ended?.is_some())
        });
    }
}

#[test]
fn receiving_waiting_releasing_and_closing() {
    at_each_wait(|fuse, [_, far]| {
        let near = node(Transport::Tcp);
        let (flag, peer, back) = (near.pool().alloc::<u8>("flag", 1)?, near.connect(far.address())?, far.accept()?);
        let (mut queue, remote) = (back.queue()?, back.segment::<u8>("flag")?);
        let (mut tx, mut rx) = (back.connect_tx::<u8>(0, 1)?, peer.connect_rx::<u8>(0, 1)?);
        let twice = |call: &mut dyn FnMut() -> Outcome| {
            fuse.burn(&mut *call)?.map_or_else(|| call().map(|()| false), |()| Ok(true))
        };
        tx.write_remote(&[5])?;
        let mut ended = twice(&mut || rx.peek().map(|message| assert_eq!(*message, [5])))?;
        queue.write_notify(&[6], &remote, 0)?;
        ended &= twice(&mut || flag.wait_from(&peer, 0, 1).map(drop))?;
        let release = near.pool().release("flag")?;
        ended &= twice(&mut || release.wait())?;
        assert!(matches!(queue.write(&[7], &remote), Err(Error::Released { .. })) && flag.get(0)? == 6);
        Ok(ended & twice(&mut || peer.close())?)
    });
}

/// Rank 0 has the fuse, and calls through the relay.
fn two_ranks<R: Send>(
    nodes: &[Node; 2],
    rank: impl Fn(&Job) -> farwrite::Result<R> + Sync,
) -> farwrite::Result<Vec<R>> {
    let jobs = jobs_of(nodes);
    jobs[0].peer(1)?;
    each(&jobs, |job| rank(job).inspect_err(|_| job.leave())).into_iter().collect()
}

#[test]
fn barriers_go_on_and_collectives_fail_at_every_rank() {
    at_each_wait(|fuse, nodes| {
        let ranks = two_ranks(nodes, |job| {
            let fuse = if job.rank() == 0 { fuse } else { Fuse(usize::MAX) };
            if fuse.burn(|| job.barrier())?.is_none() {
                job.barrier()?;
            }
            let calls = |group: &mut farwrite::Group| {
                let (mut values, mut all) = (vec![1.0f32; 200_000], [0; 2]);
                group.allreduce(&mut values, Reduce::Sum)?;
                group.broadcast(&mut values, 1)?;
                group.allgather(&[job.rank() as u8], &mut all)?;
                group.reduce_scatter(&values.clone(), &mut values[..100_000], Reduce::Sum)?;
                assert!(all == [0, 1] && values == [[4.0; 100_000], [2.0; 100_000]].as_flattened());
                group.barrier()
            };
            let mut group = job.group(&[0, 1], 0)?;
            let outcome = fuse.burn(|| calls(&mut group));
            match &outcome {
                Ok(None) => assert!(group.barrier().is_err()),
                Err(error) => assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(0))),
                Ok(Some(())) => {}
            }
            calls(&mut job.group(&[0, 1], 0)?).map(|()| outcome == Ok(Some(())))
        });
        Ok(ranks?[0])
    });
}

#[cfg(feature = "train")]
mod training {
    use farwrite::train::service::{Client, ClientOptions, Tensors, Worker};
    use farwrite::train::table::{Mode, Step, TableOptions};

    use super::*;

    #[test]
    fn making_a_table() {
        at_each_wait(|fuse, nodes| {
            let ranks = two_ranks(nodes, |job| {
                let fuse = if job.rank() == 0 { fuse } else { Fuse(usize::MAX) };
                let made = fuse.burn(|| job.array_table::<f32>("dense", 10, TableOptions::new()));
                job.leave();
                Ok(made.inspect_err(|error| assert_eq!(error.rank(), Some(0))).is_ok_and(|made| made.is_some()))
            });
            assert!(crate::support::comes_true(|| nodes.iter().all(|node| node.pool().names().unwrap().is_empty())));
            Ok(ranks?[0])
        });
    }

    #[test]
    fn an_add_is_made_at_every_shard_or_at_none() {
        let (keys, folder) = ((0..64).collect::<Vec<u64>>(), tempfile::tempdir().unwrap());
        for mode in [Mode::Async, Mode::Sync] {
            at_each_wait(|fuse, nodes| {
                let ranks = two_ranks(nodes, |job| {
                    let options = || TableOptions::new().workers(&[0]).mode(mode);
                    let mut dense = job.array_table::<f32>("dense", 100_000, options())?;
                    let mut sparse = job.kv_table::<u64, f32>("sparse", 64, 1, options())?;
                    let mut ended = true;
                    if job.rank() == 0 {
                        let mut is_even = |added: Option<()>, got: Vec<f32>| {
                            ended &= added.is_some();
                            got.iter().all(|&value| value == got[0])
                                && (got[0] == 1.0 || added.is_none() && got[0] == 0.0)
                        };
                        assert!(is_even(fuse.burn(|| dense.add(&[1.0; 100_000], Step::new()))?, dense.get()?));
                        assert!(is_even(fuse.burn(|| sparse.add(&keys, &[1.0; 64], Step::new()))?, sparse.get(&keys)?));
                        let (before, path) = ((dense.get()?, sparse.get(&keys)?), folder.path().join("sparse"));
                        ended &= fuse.burn(|| dense.get().and(sparse.get(&keys)))?.is_some();
                        ended &= fuse.burn(|| sparse.store(&path).and_then(|()| sparse.load(&path)))?.is_some();
                        assert!((dense.get()?, sparse.get(&keys)?) == before);
                    }
                    dense.close().and(sparse.close()).map(|()| ended)
                });
                Ok(ranks?[0])
            });
        }
    }

    #[test]
    fn a_services_next_call_gets_its_own_answer() {
        let (relay, settings) = (Relay::new(Duration::from_millis(2)), config(Transport::Tcp));
        let worker = Worker::start_with("127.0.0.1:0", &settings, Ok).unwrap();
        relay.lead_to(worker.address());
        let client = Client::connect_with([&relay.address], ClientOptions::new().config(settings)).unwrap();
        at_each_wait(|fuse, _| {
            let echo = |value: u8| {
                let answer = client.call(&Tensors::new().with("x", &[1 << 20], &vec![value; 1 << 20])?)?;
                answer.get::<u8>("x").map(|values| assert!(values == vec![value; 1 << 20]))
            };
            let ended = fuse.burn(|| echo(1))?.is_some();
            echo(2).map(|()| ended)
        });
    }
}
