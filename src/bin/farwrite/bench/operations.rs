//! The timed loops. They use the library as any program would.

use std::time::{Duration, Instant};

use farwrite::{Deadline, Duplex, Error, Peer, Queue, ReadGuard, Result, Transport};

use super::args::Op;
use super::memory::Memory;
use super::pace::{self, Laps, Timings};
use super::pair::{Case, DATA, Pair};

const PING: u32 = 0;
const STREAM: u32 = 1;

pub fn measure(pair: &mut Pair, case: &Case<'_>, op: Op) -> Result<Timings> {
    let peer = pair.peer.clone();
    let mut run = Run { pair, case, peer: &peer, stamp: 0, verified: true };
    let (latency_ns, per_second) = if op == Op::Channel {
        let connect = |_| Peer::connect_to(&peer, &peer, DATA, case.bytes);
        let mut channels = (0..case.plan.queues).map(connect).collect::<Result<Vec<_>>>()?;
        // A receiver that has never looked leaves its ring for the next, which would be another case's.
        run.pair.swap(&())?;
        channels
            .iter_mut()
            .try_for_each(|channel| channel.rx.try_peek().map(|early| early.map_or((), ReadGuard::keep)))?;
        (run.channel_latency(&mut channels[0])?, run.channel_stream(&mut channels)?)
    } else {
        let mut queues = (0..case.plan.queues).map(|_| peer.queue()).collect::<Result<Vec<_>>>()?;
        match op {
            Op::Write if case.plan.memory == Memory::Cuda => {
                (run.flushed_write_latency(&mut queues[0])?, run.write_stream::<false>(&mut queues)?)
            }
            Op::Write => (run.write_latency::<false>(&mut queues[0])?, run.write_stream::<false>(&mut queues)?),
            Op::WriteNotify => (run.write_latency::<true>(&mut queues[0])?, run.write_stream::<true>(&mut queues)?),
            Op::Read => (run.read_latency(&mut queues[0])?, run.read_stream(&mut queues)?),
            _ => run.atomics(&mut queues[0])?,
        }
    };
    Ok(Timings { latency_ns, per_second, verified: run.verified, route: case.their_target.route() })
}

struct Run<'a> {
    pair: &'a mut Pair,
    case: &'a Case<'a>,
    peer: &'a Peer,
    /// Rises with every payload that should differ from the last. Both ranks count alike.
    stamp: u64,
    verified: bool,
}

impl Run<'_> {
    /// Paces `round` at both ranks, and returns its laps and its rate.
    fn paced(&mut self, mut round: impl FnMut(&mut Self, u64, &mut Laps) -> Result<()>) -> Result<(Laps, f64)> {
        let (plan, leads, mut laps) = (self.case.plan, self.case.leads, Laps::new());
        let this = std::cell::RefCell::new(self);
        let agree = |count| this.borrow_mut().pair.swap(&count).map(|theirs| if leads { count } else { theirs });
        let rate = pace::run(plan, &mut laps, agree, |count, laps| {
            let start = Instant::now();
            round(&mut this.borrow_mut(), count, laps).map(|()| start.elapsed())
        })?;
        Ok((laps, rate))
    }

    /// Compares the payloads of the first `queues` queues.
    fn check(&mut self, queues: usize) -> Result<()> {
        let Case { expected, target, bytes, .. } = self.case;
        for queue in 0..queues {
            self.verified &= expected.is_in(target, queue * bytes, self.stamp)?;
        }
        Ok(())
    }

    /// Wipes the target, so that what an earlier part left there proves nothing.
    fn wipe(&mut self) -> Result<()> {
        let (target, zeros) = (&self.case.target, [0; 1 << 16]);
        (0..target.len())
            .step_by(zeros.len())
            .try_for_each(|at| target.copy_from(at, &zeros[..zeros.len().min(target.len() - at)]))
    }

    /// Whether a message carries its stamp, with `left` more to come in its round. On a GPU only the last does, since
    /// stamping would take longer than sending.
    #[inline(always)]
    fn is_stamped(&self, left: u64) -> bool {
        left == 0 || self.case.plan.memory != Memory::Cuda
    }

    fn flushed_write_latency(&mut self, queue: &mut Queue) -> Result<[u64; 4]> {
        let Case { source, their_target, stamps, bytes, leads, .. } = self.case;
        let (laps, _) = self.paced(|run, count, laps| {
            run.stamp += 1;
            stamps.put(source, run.stamp)?;
            laps.lap();
            (0..count).filter(|_| *leads).try_for_each(|_| {
                queue.write(source, their_target.slice(..bytes))?;
                queue.flush().map(|()| laps.lap())
            })
        })?;
        self.check(usize::from(!leads)).map(|()| laps.latency_ns(1))
    }

    fn write_latency<const NOTIFY: bool>(&mut self, queue: &mut Queue) -> Result<[u64; 4]> {
        let Case { source, target, their_target, stamps, bytes, leads, .. } = self.case;
        let (peer, to) = (self.peer, their_target.slice(..bytes));
        let (laps, _) = self.paced(|run, count, laps| {
            for left in (0..count).rev() {
                run.stamp += 1;
                let (stamp, is_stamped) = (run.stamp, run.is_stamped(left));
                let mut receive = || match NOTIFY {
                    true => target
                        .wait_from(peer, PING, stamp)
                        .and_then(|_| Ok(!is_stamped || stamps.are_in(target, 0, stamp)?))
                        .map(|ok| run.verified &= ok),
                    false => poll(peer, run.case, stamp),
                };
                if !leads {
                    receive()?;
                }
                if is_stamped {
                    stamps.put(source, stamp)?;
                }
                let ticket = if NOTIFY { queue.write_notify(source, to, PING) } else { queue.write(source, to) }?;
                laps.lap();
                queue.wait(ticket)?;
                if *leads {
                    receive()?;
                }
            }
            queue.flush()
        })?;
        self.check(1).map(|()| laps.latency_ns(2))
    }

    fn write_stream<const NOTIFY: bool>(&mut self, queues: &mut [Queue]) -> Result<f64> {
        let Case { source, target, their_target, stamps, bytes, leads, plan, .. } = self.case;
        self.wipe()?;
        let mut posted = 0;
        let (_, rate) = self.paced(|run, count, _| {
            run.stamp += 1;
            posted += count * queues.len() as u64;
            if !leads {
                return Ok(());
            }
            stamps.put(source, run.stamp)?;
            let (from, to) = (source.slice(..), |index| their_target.slice(index * bytes..(index + 1) * bytes));
            stream(
                queues,
                count,
                plan.batch,
                to,
                #[inline(always)]
                |queue, to| if NOTIFY { queue.write_notify(from, to, STREAM) } else { queue.write(from, to) }.map(drop),
            )
        })?;
        if !leads {
            self.verified &= target.count(STREAM)? == if NOTIFY { posted } else { 0 };
            self.check(queues.len())?;
        }
        Ok(rate * queues.len() as f64)
    }

    fn read_latency(&mut self, queue: &mut Queue) -> Result<[u64; 4]> {
        let Case { target, their_source, bytes, .. } = self.case;
        let (laps, _) = self.reads(1, |count, laps| {
            laps.lap();
            (0..count).try_for_each(|_| {
                let ticket = queue.read(their_source, target.slice(..bytes))?;
                queue.wait(ticket).map(|()| laps.lap())
            })
        })?;
        Ok(laps.latency_ns(1))
    }

    fn read_stream(&mut self, queues: &mut [Queue]) -> Result<f64> {
        let (Case { target, their_source, bytes, plan, .. }, len) = (self.case, queues.len());
        let (from, to) = (their_source.slice(..), |index| target.slice(index * bytes..(index + 1) * bytes));
        let (_, rate) = self.reads(len, |count, _| {
            stream(
                queues,
                count,
                plan.batch,
                to,
                #[inline(always)]
                |queue, to| queue.read(from, to).map(drop),
            )
        })?;
        Ok(rate * len as f64)
    }

    /// The leader reads in `round`, and the other rank does nothing.
    fn reads(&mut self, queues: usize, mut round: impl FnMut(u64, &mut Laps) -> Result<()>) -> Result<(Laps, f64)> {
        self.stamp += 1;
        self.case.stamps.put(&self.case.source, self.stamp)?;
        self.wipe()?;
        let timed = self.paced(|run, count, laps| if run.case.leads { round(count, laps) } else { Ok(()) })?;
        self.check(if self.case.leads { queues } else { 0 }).map(|()| timed)
    }

    /// An atomic returns its value, so its stream is one at a time too, but with no clock in the loop.
    fn atomics(&mut self, queue: &mut Queue) -> Result<([u64; 4], f64)> {
        let Case { target, their_target, leads, .. } = self.case;
        let mut pace = |has_laps: bool| {
            self.paced(|run, count, laps| {
                for expected in (run.stamp..run.stamp + count).filter(|_| *leads) {
                    run.verified &= queue.fetch_add(their_target, 0, 1)? == expected;
                    if has_laps {
                        laps.lap();
                    }
                }
                run.stamp += count;
                Ok(())
            })
        };
        let timed = (pace(true)?.0.latency_ns(1), pace(false)?.1);
        self.verified &= *leads || target.fetch_add(0, 0)? == self.stamp;
        Ok(timed)
    }

    #[inline(always)]
    fn send(&mut self, channel: &mut Duplex<u8>, left: u64) -> Result<()> {
        if self.is_stamped(left) {
            self.case.stamps.put(&self.case.source, self.stamp)?;
        }
        channel.write_remote(&self.case.source)
    }

    #[inline(always)]
    fn receive(&mut self, channel: &mut Duplex<u8>, left: u64) -> Result<()> {
        let Case { target, bytes, stamps, .. } = self.case;
        self.verified &= channel.read_remote(target.slice(..bytes))? == *bytes
            && (!self.is_stamped(left) || stamps.are_in(target, 0, self.stamp)?);
        Ok(())
    }

    fn channel_latency(&mut self, channel: &mut Duplex<u8>) -> Result<[u64; 4]> {
        let (laps, _) = self.paced(|run, count, laps| {
            for left in (0..count).rev() {
                run.stamp += 1;
                if run.case.leads {
                    run.send(channel, left)?;
                    laps.lap();
                    run.receive(channel, left)?;
                } else {
                    run.receive(channel, left).and_then(|()| run.send(channel, left))?;
                }
            }
            Ok(())
        })?;
        self.check(1).map(|()| laps.latency_ns(2))
    }

    fn channel_stream(&mut self, channels: &mut [Duplex<u8>]) -> Result<f64> {
        self.wipe()?;
        let (_, rate) = self.paced(|run, count, _| {
            for left in (0..count).rev() {
                for channel in channels.iter_mut() {
                    run.stamp += 1;
                    if run.case.leads { run.send(channel, left) } else { run.receive(channel, left) }?;
                }
            }
            // The time runs until the reader has the last message.
            run.pair.swap(&())
        })?;
        self.check(usize::from(!self.case.leads)).map(|()| rate * channels.len() as f64)
    }
}

/// Calls `post` `count` times for each queue, with the place of that queue's index, and flushes.
#[inline(always)]
fn stream<P: Copy>(
    queues: &mut [Queue],
    count: u64,
    batch: usize,
    place: impl Fn(usize) -> P,
    post: impl Fn(&mut Queue, P) -> Result<()>,
) -> Result<()> {
    // Queues take turns in runs, which keeps the loop's own work out of an operation of a few nanoseconds.
    let run = if batch > 1 { batch as u64 } else { (count / 16).clamp(1, 64) };
    for done in (0..count).step_by(run as usize) {
        for (index, queue) in queues.iter_mut().enumerate() {
            let posts = |queue: &mut Queue| {
                let place = place(index);
                for _ in 0..run.min(count - done) {
                    post(queue, place)?;
                }
                Ok(())
            };
            if batch > 1 { queue.batch(posts) } else { posts(queue) }?;
        }
    }
    queues.iter_mut().try_for_each(Queue::flush)
}

/// Spins on the data until it carries `stamp`.
#[inline(always)]
fn poll(peer: &Peer, case: &Case<'_>, stamp: u64) -> Result<()> {
    // Where the owner copies, someone must receive. Asking for a count does, without a hand-off to another thread.
    let receives = match peer.transport() {
        Transport::Shm => case.plan.memory == Memory::Own,
        transport => transport == Transport::Tcp,
    };
    let mut polls = 0u32;
    while !case.stamps.are_in(&case.target, 0, stamp)? {
        if receives {
            case.target.count(PING)?;
        }
        polls = polls.wrapping_add(if receives { 256 } else { 1 });
        if polls.is_multiple_of(1 << 16) {
            give_way(peer)?;
        }
    }
    Ok(())
}

#[cold]
fn give_way(peer: &Peer) -> Result<()> {
    std::thread::yield_now();
    if !peer.is_alive() {
        return Err(peer.names().err().unwrap_or(Error::Aborted));
    }
    Deadline::after(Duration::MAX).check(|| format!("a write from {peer}"))
}
