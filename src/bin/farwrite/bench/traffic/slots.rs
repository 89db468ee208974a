//! Loops in which every message lands in a slot of its own, so that all can be checked after their round.
//!
//! Each is sent from a different offset of one payload. It so differs in every byte from its neighbours, and from the
//! message that had its slot before, and the sender has nothing to write. Block lists always run this way.

use std::ops::Range;

use farwrite::{Duplex, Peer, Queue, Result, Ticket};

use super::Work;
use super::check::{LINE, SHIFTS, mix};
use super::pace::{Laps, Round, Shape, Traffic};
use super::pair::{Pair, wrong_length};
use crate::bench::plan::{Op, Verify};

/// The bytes and the messages that a rank receives between two checks, unless two messages are more.
const WINDOW_BYTES: usize = 16 << 20;
const WINDOW_MESSAGES: usize = 1024;
const COUNTER: u32 = 0;

pub struct Slots<'a> {
    run: Run<'a>,
    queues: Vec<Queue>,
    channels: Vec<Duplex<u8>>,
}

struct Run<'a> {
    pair: Pair<'a>,
    op: Op,
    /// The bytes of a slot. A list is scattered over twice its size.
    span: usize,
    slots: u64,
    /// For a list, its blocks at the source and at the target.
    list: Option<(Vec<usize>, Vec<usize>)>,
    /// The number of the next message. Both ranks count alike.
    next: u64,
    /// The notifications that this rank should have had.
    notified: u64,
    is_round_trip: bool,
}

impl<'a> Slots<'a> {
    pub fn new(work: &'a Work<'a>, peer: &'a Peer, crowd: usize) -> Result<Self> {
        let Work { plan, case, .. } = *work;
        let blocks = plan.blocks(case);
        let span = case.bytes * blocks.map_or(1, |blocks| 2 * blocks);
        // Queues are not ordered with each other, so each has its own slots.
        let slots = match plan.verify {
            Verify::All => (WINDOW_BYTES / crowd / span).clamp(2, WINDOW_MESSAGES).next_multiple_of(plan.queues),
            Verify::Sampled => plan.queues,
        };
        let mut pair = Pair::new(work, peer, span + SHIFTS * LINE, span * slots)?;
        let (queues, channels) = (pair.queues()?, pair.channels()?);
        let list = blocks.map(|blocks| (scattered(blocks, 0), scattered(blocks, 1)));
        let is_round_trip = matches!(case.op, Op::WriteNotify | Op::Channel) || case.op == Op::Write && crowd == 1;
        let run = Run { pair, op: case.op, span, slots: slots as u64, list, next: 0, notified: 0, is_round_trip };
        Ok(Self { run, queues, channels })
    }
}

/// Every other block from `first` on, in a random order, so that none can be merged with its neighbour.
fn scattered(count: usize, first: usize) -> Vec<usize> {
    let mut blocks: Vec<_> = (0..count).map(|index| 2 * index + first).collect();
    blocks.sort_by_key(|&block| mix(block as u64));
    blocks
}

impl Traffic for Slots<'_> {
    fn shape(&self) -> Shape {
        let Run { pair, slots, list, is_round_trip, .. } = &self.run;
        Shape {
            window: (pair.work.plan.verify == Verify::All).then_some(*slots),
            is_round_trip: *is_round_trip,
            weight: list.as_ref().map_or(1, |(near, _)| near.len() as u64),
            footprint: pair.target.len(),
            route: pair.their_target.route(),
        }
    }

    fn most(&mut self, value: u64) -> Result<u64> {
        self.run.pair.most(value)
    }

    fn prepare(&mut self, _: Round) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, round: Round, laps: &mut Laps) -> Result<()> {
        let Self { run, queues, channels } = self;
        let messages = run.next..run.next + round.count;
        run.next = messages.end;
        match (run.op, round.is_stream) {
            (Op::Channel, true) => run.channel_stream(channels, messages),
            (Op::Channel, false) => run.channel_ping_pong(&mut channels[0], messages, laps),
            (_, true) => run.stream(queues, messages),
            (_, false) if run.is_round_trip => run.write_ping_pong(&mut queues[0], messages, laps),
            (_, false) => run.singly(queues, messages, laps),
        }
    }

    fn check(&mut self, round: Round) -> Result<()> {
        let run = &mut self.run;
        if run.pair.receives_stream() || !round.is_stream && run.is_round_trip {
            run.pair.check_notifications(COUNTER, run.notified)?;
            (run.next - round.count.min(run.slots)..run.next).try_for_each(|message| run.compare(message))?;
        }
        Ok(())
    }
}

impl Run<'_> {
    /// Where a message is in its sender's source, and where in its receiver's target.
    #[inline]
    fn places(&self, message: u64) -> (Range<usize>, Range<usize>) {
        let (turn, slot) = ((message / self.slots) as usize, (message % self.slots) as usize);
        let (from, to) = ((turn + slot) % SHIFTS * LINE, slot * self.span);
        (from..from + self.span, to..to + self.span)
    }

    fn compare(&mut self, message: u64) -> Result<()> {
        let (from, to) = self.places(message);
        let Pair { expected, target, work, .. } = &mut self.pair;
        let bytes = work.case.bytes;
        let (near, far) = self.list.as_ref().map_or((&[0][..], &[0][..]), |(near, far)| (near, far));
        for (index, (near, far)) in near.iter().zip(far).enumerate() {
            let start = to.start + far * bytes;
            if let Some((at, right, found)) =
                expected.compare(from.start + near * bytes, target, start..start + bytes)?
            {
                work.checker.note(message, Some((index * bytes + at, right, found)));
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn post(&self, queue: &mut Queue, message: u64, op: Op) -> Result<Ticket> {
        let (Pair { source, target, their_source, their_target, work, .. }, (from, to)) =
            (&self.pair, self.places(message));
        match (op, &self.list) {
            (_, Some((near, far))) => {
                queue.write_blocks(source.slice(from), near, their_target.slice(to), far, Some(work.case.bytes), None)
            }
            (Op::Read, _) => queue.read(their_source.slice(from), target.slice(to)),
            (Op::WriteNotify, _) => queue.write_notify(source.slice(from), their_target.slice(to), COUNTER),
            _ => queue.write(source.slice(from), their_target.slice(to)),
        }
    }

    fn stream(&mut self, queues: &mut [Queue], messages: Range<u64>) -> Result<()> {
        if !self.pair.leads {
            self.notified += if self.op == Op::WriteNotify { messages.end - messages.start } else { 0 };
            return Ok(());
        }
        let batch = if self.list.is_some() { 1 } else { self.pair.work.plan.batch as u64 };
        for first in messages.clone().step_by(batch as usize) {
            let queue = &mut queues[(first / batch) as usize % queues.len()];
            let posts = |queue: &mut Queue| {
                (first..messages.end.min(first + batch))
                    .try_for_each(|message| self.post(queue, message, self.op).map(drop))
            };
            if batch > 1 { queue.batch(posts) } else { posts(queue) }?;
        }
        queues.iter_mut().try_for_each(Queue::flush)
    }

    /// Times each operation until its bytes have arrived.
    fn singly(&mut self, queues: &mut [Queue], messages: Range<u64>, laps: &mut Laps) -> Result<()> {
        if self.pair.leads {
            laps.lap();
            for message in messages {
                let queue = &mut queues[message as usize % queues.len()];
                let ticket = self.post(queue, message, self.op)?;
                if self.op == Op::Read { queue.wait(ticket) } else { queue.flush() }?;
                laps.lap();
            }
        }
        Ok(())
    }

    /// A plain write notifies here too, since its data may be wrong and cannot be polled for.
    fn write_ping_pong(&mut self, queue: &mut Queue, messages: Range<u64>, laps: &mut Laps) -> Result<()> {
        for message in messages {
            self.notified += 1;
            let receive = || self.pair.target.wait_from(self.pair.peer, COUNTER, self.notified);
            if !self.pair.leads {
                receive()?;
            }
            let ticket = self.post(queue, message, Op::WriteNotify)?;
            laps.lap();
            queue.wait(ticket)?;
            if self.pair.leads {
                receive()?;
            }
        }
        queue.flush()
    }

    fn send(&self, channel: &mut Duplex<u8>, message: u64) -> Result<()> {
        channel.write_remote(self.pair.source.slice(self.places(message).0))
    }

    fn receive(&self, channel: &mut Duplex<u8>, message: u64) -> Result<()> {
        match channel.read_remote(self.pair.target.slice(self.places(message).1))? {
            len if len == self.span => Ok(()),
            len => Err(wrong_length(self.span, len)),
        }
    }

    fn channel_ping_pong(&mut self, channel: &mut Duplex<u8>, messages: Range<u64>, laps: &mut Laps) -> Result<()> {
        for message in messages {
            if self.pair.leads {
                self.send(channel, message)?;
                laps.lap();
                self.receive(channel, message)?;
            } else {
                self.receive(channel, message)?;
                self.send(channel, message)?;
            }
        }
        Ok(())
    }

    fn channel_stream(&mut self, channels: &mut [Duplex<u8>], messages: Range<u64>) -> Result<()> {
        for message in messages {
            let channel = &mut channels[message as usize % channels.len()];
            if self.pair.leads { self.send(channel, message) } else { self.receive(channel, message) }?;
        }
        // The time runs until the reader has the last message.
        self.pair.most(0).map(drop)
    }
}
