//! The fastest loops, which send every message from one place to one place.
//!
//! A message has a stamp at each end. A receiver that sees each message checks its stamps, and the last message of a
//! checked round is compared whole.

use std::time::{Duration, Instant};

use farwrite::{Deadline, Duplex, Error, Peer, Queue, Result, Transport};

use super::Work;
use super::check::{Stamps, difference};
use super::pace::{Laps, Round, Shape, Traffic};
use super::pair::{Pair, wrong_length};
use crate::bench::plan::{Memory, Op};

const PING: u32 = 0;
const STREAM: u32 = 1;
/// How often a rank that polls in vain tells the other what it has delivered.
const REMINDER: Duration = Duration::from_millis(200);

pub struct Stamped<'a> {
    run: Run<'a>,
    queues: Vec<Queue>,
    channels: Vec<Duplex<u8>>,
}

struct Run<'a> {
    pair: Pair<'a>,
    op: Op,
    bytes: usize,
    stamps: Stamps,
    /// Rises with every message that should differ from the last. Both ranks count alike.
    stamp: u64,
    /// The messages so far.
    messages: u64,
    /// The notifications that each counter should have had.
    notified: [u64; 2],
    /// Whether a write's latency is found by polling its data. GPU memory is not polled, and nor is that of a rank
    /// with several rows, whose threads would spin for each other's cores.
    polls: bool,
    is_on_gpu: bool,
}

impl<'a> Stamped<'a> {
    pub fn new(work: &'a Work<'a>, peer: &'a Peer, crowd: usize) -> Result<Self> {
        let (op, bytes, is_on_gpu) = (work.case.op, work.case.bytes, work.plan.memory == Memory::Cuda);
        // One message for each queue, and the receipt.
        let mut pair = Pair::new(work, peer, bytes, bytes * work.plan.queues + size_of::<u64>())?;
        let (queues, channels) = (pair.queues()?, pair.channels()?);
        let (stamps, polls) = (Stamps::new(bytes), !is_on_gpu && crowd == 1);
        let run = Run { pair, op, bytes, stamps, stamp: 0, messages: 0, notified: [0; 2], polls, is_on_gpu };
        Ok(Self { run, queues, channels })
    }
}

impl Traffic for Stamped<'_> {
    fn shape(&self) -> Shape {
        let Run { pair, op, .. } = &self.run;
        Shape {
            window: None,
            is_round_trip: self.run.is_round_trip(),
            weight: if *op == Op::Atomic { 1 } else { pair.work.plan.queues as u64 },
            footprint: pair.target.len(),
            route: pair.their_target.route(),
        }
    }

    fn most(&mut self, value: u64) -> Result<u64> {
        self.run.pair.most(value)
    }

    /// Wipes the target, so that what an earlier round left there proves nothing.
    fn prepare(&mut self, round: Round) -> Result<()> {
        let Run { pair, op, .. } = &self.run;
        if round.is_stream && pair.receives_stream() && *op != Op::Atomic {
            let (len, zeros) = (pair.target.len(), [0; 1 << 16]);
            for at in (0..len).step_by(zeros.len()) {
                pair.target.copy_from(at, &zeros[..zeros.len().min(len - at)])?;
            }
        }
        Ok(())
    }

    fn run(&mut self, round: Round, laps: &mut Laps) -> Result<()> {
        let (Self { run, queues, channels }, count) = (self, round.count);
        match (run.op, round.is_stream) {
            (Op::Write, false) if run.polls => run.write_ping_pong::<false>(&mut queues[0], count, laps),
            (Op::Write, false) => run.flushed_writes(&mut queues[0], count, laps),
            (Op::Write, true) => run.write_stream::<false>(queues, count),
            (Op::WriteNotify, false) => run.write_ping_pong::<true>(&mut queues[0], count, laps),
            (Op::WriteNotify, true) => run.write_stream::<true>(queues, count),
            (Op::Read, false) => run.single_reads(&mut queues[0], count, laps),
            (Op::Read, true) => run.read_stream(queues, count),
            (Op::Channel, false) => run.channel_ping_pong(&mut channels[0], count, laps),
            (Op::Channel, true) => run.channel_stream(channels, count),
            // An atomic returns its value, so its stream is one at a time too, but with no clock in the loop.
            (_, is_stream) => run.atomics(&mut queues[0], count, (!is_stream).then_some(laps)),
        }
    }

    fn check(&mut self, round: Round) -> Result<()> {
        let run = &mut self.run;
        let places = if round.is_stream { self.queues.len().max(1) } else { 1 };
        if run.op == Op::Atomic {
            if !run.pair.leads {
                run.check_count(run.pair.target.fetch_add(0, 0)?);
            }
        } else if run.pair.receives_stream() || !round.is_stream && run.is_round_trip() {
            run.pair.check_notifications(STREAM, if run.pair.leads { 0 } else { run.notified[STREAM as usize] })?;
            (0..places).try_for_each(|place| run.compare(place))?;
        }
        Ok(())
    }
}

impl Run<'_> {
    fn is_round_trip(&self) -> bool {
        matches!(self.op, Op::WriteNotify | Op::Channel) || self.op == Op::Write && self.polls
    }

    /// Compares the latest message in one place of the target.
    #[cold]
    fn compare(&mut self, place: usize) -> Result<()> {
        let Pair { expected, target, work, .. } = &mut self.pair;
        // The source of a read is never stamped.
        let difference = match self.op {
            Op::Read => expected.compare(0, target, place * self.bytes..(place + 1) * self.bytes)?,
            _ => self.stamps.compare(expected, target, place * self.bytes, self.stamp)?,
        };
        work.checker.note(self.messages - 1, difference);
        Ok(())
    }

    /// Whether a message carries its stamp, with `left` more to come in its round. On a GPU only the last does, since
    /// stamping would take longer than sending.
    #[inline(always)]
    fn is_stamped(&self, left: u64) -> bool {
        left == 0 || !self.is_on_gpu
    }

    #[inline(always)]
    fn next_message(&mut self) {
        self.stamp += 1;
        self.messages += 1;
    }

    #[inline(always)]
    fn put_stamps(&self, left: u64) -> Result<()> {
        if self.is_stamped(left) { self.stamps.put(&self.pair.source, self.stamp) } else { Ok(()) }
    }

    #[inline(always)]
    fn check_stamps(&mut self, left: u64) -> Result<()> {
        if self.is_stamped(left) && !self.stamps.are_in(&self.pair.target, self.stamp)? {
            self.compare(0)?;
        }
        Ok(())
    }

    fn flushed_writes(&mut self, queue: &mut Queue, count: u64, laps: &mut Laps) -> Result<()> {
        self.stamp += 1;
        self.messages += count;
        if self.pair.leads {
            self.put_stamps(0)?;
            laps.lap();
            for _ in 0..count {
                queue.write(&self.pair.source, self.pair.their_target.slice(..self.bytes))?;
                queue.flush()?;
                laps.lap();
            }
        }
        Ok(())
    }

    fn write_ping_pong<const NOTIFY: bool>(&mut self, queue: &mut Queue, count: u64, laps: &mut Laps) -> Result<()> {
        for left in (0..count).rev() {
            self.next_message();
            if !self.pair.leads {
                self.await_write::<NOTIFY>(queue, left)?;
            }
            self.put_stamps(left)?;
            let (from, to) = (&self.pair.source, self.pair.their_target.slice(..self.bytes));
            let ticket = if NOTIFY { queue.write_notify(from, to, PING) } else { queue.write(from, to) }?;
            laps.lap();
            queue.wait(ticket)?;
            if self.pair.leads {
                self.await_write::<NOTIFY>(queue, left)?;
            }
        }
        if NOTIFY || self.pair.leads { queue.flush() } else { self.send_receipt(queue, self.stamp) }
    }

    #[inline(always)]
    fn await_write<const NOTIFY: bool>(&mut self, queue: &mut Queue, left: u64) -> Result<()> {
        if NOTIFY {
            self.notified[PING as usize] += 1;
            self.pair.target.wait_from(self.pair.peer, PING, self.notified[PING as usize])?;
            return self.check_stamps(left);
        }
        // Where the owner copies, someone must receive. Asking for a count does, without a hand-off to another thread.
        let receives = match self.pair.peer.transport() {
            Transport::Shm => self.pair.work.plan.memory == Memory::Own,
            transport => transport == Transport::Tcp,
        };
        let (mut polls, mut reminded) = (0u32, None);
        while !self.stamps.are_in(&self.pair.target, self.stamp)? {
            if receives {
                self.pair.target.count(PING)?;
            }
            polls = polls.wrapping_add(if receives { 256 } else { 1 });
            if polls.is_multiple_of(1 << 16) && self.give_way(queue, &mut reminded)? {
                return self.check_stamps(left);
            }
        }
        Ok(())
    }

    /// Says whether the awaited write has been delivered, whatever its stamps are.
    ///
    /// A damaged stamp would leave both ranks polling for ever. So each tells the other what it has delivered.
    #[cold]
    fn give_way(&self, queue: &mut Queue, reminded: &mut Option<Instant>) -> Result<bool> {
        let Pair { peer, target, leads, .. } = &self.pair;
        std::thread::yield_now();
        if !peer.is_alive() {
            return Err(peer.names().err().unwrap_or(Error::Aborted));
        }
        Deadline::after(Duration::MAX).check(|| format!("a write from {peer}"))?;
        if reminded.get_or_insert_with(Instant::now).elapsed() > REMINDER {
            self.send_receipt(queue, self.stamp - u64::from(!leads))?;
            *reminded = None;
        }
        let mut receipt = [0; 8];
        target.copy_to(target.len() - receipt.len(), &mut receipt)?;
        Ok(u64::from_le_bytes(receipt) == self.stamp)
    }

    fn send_receipt(&self, queue: &mut Queue, stamp: u64) -> Result<()> {
        let (theirs, receipt) = (&self.pair.their_target, stamp.to_le_bytes());
        queue.flush()?;
        queue.write(&receipt, theirs.slice(theirs.len() - receipt.len()..))?;
        queue.flush()
    }

    fn write_stream<const NOTIFY: bool>(&mut self, queues: &mut [Queue], count: u64) -> Result<()> {
        let posted = count * queues.len() as u64;
        self.stamp += 1;
        self.messages += posted;
        self.notified[STREAM as usize] += if NOTIFY { posted } else { 0 };
        if !self.pair.leads {
            return Ok(());
        }
        self.put_stamps(0)?;
        let (Pair { source, their_target, work, .. }, bytes) = (&self.pair, self.bytes);
        let (from, to) = (source.slice(..), |index| their_target.slice(index * bytes..(index + 1) * bytes));
        stream(
            queues,
            count,
            work.plan.batch,
            to,
            #[inline(always)]
            |queue, to| if NOTIFY { queue.write_notify(from, to, STREAM) } else { queue.write(from, to) }.map(drop),
        )
    }

    fn single_reads(&mut self, queue: &mut Queue, count: u64, laps: &mut Laps) -> Result<()> {
        self.messages += count;
        if self.pair.leads {
            laps.lap();
            for _ in 0..count {
                let ticket = queue.read(&self.pair.their_source, self.pair.target.slice(..self.bytes))?;
                queue.wait(ticket)?;
                laps.lap();
            }
        }
        Ok(())
    }

    fn read_stream(&mut self, queues: &mut [Queue], count: u64) -> Result<()> {
        self.messages += count * queues.len() as u64;
        if !self.pair.leads {
            return Ok(());
        }
        let (Pair { target, their_source, work, .. }, bytes) = (&self.pair, self.bytes);
        let (from, to) = (their_source.slice(..), |index| target.slice(index * bytes..(index + 1) * bytes));
        stream(
            queues,
            count,
            work.plan.batch,
            to,
            #[inline(always)]
            |queue, to| queue.read(from, to).map(drop),
        )
    }

    fn atomics(&mut self, queue: &mut Queue, count: u64, mut laps: Option<&mut Laps>) -> Result<()> {
        if !self.pair.leads {
            self.messages += count;
            return Ok(());
        }
        for _ in 0..count {
            let old = queue.fetch_add(&self.pair.their_target, 0, 1)?;
            if old != self.messages {
                self.check_count(old);
            }
            self.messages += 1;
            if let Some(laps) = &mut laps {
                laps.lap();
            }
        }
        Ok(())
    }

    /// The word that atomics add to counts the messages.
    #[cold]
    fn check_count(&self, found: u64) {
        self.pair.work.checker.note(self.messages, difference(&self.messages.to_le_bytes(), &found.to_le_bytes()));
    }

    #[inline(always)]
    fn send(&mut self, channel: &mut Duplex<u8>, left: u64) -> Result<()> {
        self.put_stamps(left)?;
        channel.write_remote(&self.pair.source)
    }

    #[inline(always)]
    fn receive(&mut self, channel: &mut Duplex<u8>, left: u64) -> Result<()> {
        match channel.read_remote(self.pair.target.slice(..self.bytes))? {
            len if len == self.bytes => self.check_stamps(left),
            len => Err(wrong_length(self.bytes, len)),
        }
    }

    fn channel_ping_pong(&mut self, channel: &mut Duplex<u8>, count: u64, laps: &mut Laps) -> Result<()> {
        for left in (0..count).rev() {
            self.next_message();
            if self.pair.leads {
                self.send(channel, left)?;
                laps.lap();
                self.receive(channel, left)?;
            } else {
                self.receive(channel, left)?;
                self.send(channel, left)?;
            }
        }
        Ok(())
    }

    fn channel_stream(&mut self, channels: &mut [Duplex<u8>], count: u64) -> Result<()> {
        for left in (0..count).rev() {
            for channel in channels.iter_mut() {
                self.next_message();
                if self.pair.leads { self.send(channel, left) } else { self.receive(channel, left) }?;
            }
        }
        // The time runs until the reader has the last message.
        self.pair.most(0).map(drop)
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
