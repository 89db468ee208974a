//! Two ranks that measure together: keeping step, and their memory and queues.

use farwrite::{Duplex, Error, Peer, Queue, RemoteSegment, Result, Segment};

use super::Work;
use super::check::Payload;
use crate::bench::plan::Op;

/// A row's first tag is for keeping step, and its channels have the next.
const TAGS_PER_ROW: u64 = 1024;

/// One rank's side of a row between two.
pub struct Pair<'a> {
    pub work: &'a Work<'a>,
    pub peer: &'a Peer,
    pub leads: bool,
    pub source: Segment<u8>,
    pub target: Segment<u8>,
    pub their_source: RemoteSegment<u8>,
    pub their_target: RemoteSegment<u8>,
    /// What the other rank's source holds.
    pub expected: Payload,
    step: Duplex<u64>,
}

impl<'a> Pair<'a> {
    pub fn new(work: &'a Work<'a>, peer: &'a Peer, source_len: usize, target_len: usize) -> Result<Self> {
        let (id, leads) = (work.id, work.leader.is_some());
        let mut step = Peer::connect_to(peer, peer, id * TAGS_PER_ROW, 2)?;
        let source = work.allocator.publish(format!("source {id}"), source_len)?;
        let target = work.allocator.publish(format!("target {id}"), target_len)?;
        Payload::new(2 * id + u64::from(leads)).fill(&source)?;
        let expected = Payload::new(2 * id + u64::from(!leads));
        most(&mut step, 0)?;
        let (their_source, their_target) = (peer.segment(source.name())?, peer.segment(target.name())?);
        Ok(Self { work, peer, leads, source, target, their_source, their_target, expected, step })
    }

    pub fn most(&mut self, value: u64) -> Result<u64> {
        most(&mut self.step, value)
    }

    /// The row's queues, unless it is of channels.
    pub fn queues(&self) -> Result<Vec<Queue>> {
        let count = if self.work.case.op == Op::Channel { 0 } else { self.work.plan.queues };
        (0..count).map(|_| self.peer.queue()).collect()
    }

    /// The row's channels, if it is of those.
    pub fn channels(&mut self) -> Result<Vec<Duplex<u8>>> {
        let Work { id, plan, case, .. } = self.work;
        if case.op != Op::Channel {
            return Ok(Vec::new());
        }
        let connect = |index| Peer::connect_to(self.peer, self.peer, id * TAGS_PER_ROW + index as u64, case.bytes);
        let mut channels = (1..=plan.queues).map(connect).collect::<Result<Vec<_>>>()?;
        // A receiver that has never looked would leave its ring behind, for a next one that never comes.
        self.most(0)?;
        for channel in &mut channels {
            if let Some(message) = channel.rx.try_peek()? {
                message.keep();
            }
        }
        Ok(channels)
    }

    /// Whether this rank's target is where a stream's bytes end.
    pub fn receives_stream(&self) -> bool {
        self.leads == (self.work.case.op == Op::Read)
    }

    pub fn check_notifications(&self, counter: u32, posted: u64) -> Result<()> {
        match self.target.count(counter)? {
            arrived if arrived == posted => Ok(()),
            arrived => Err(Error::Protocol(format!("{posted} notifications were sent, and {arrived} arrived"))),
        }
    }
}

/// The value crosses the link under test, so it goes with its complement.
fn most(step: &mut Duplex<u64>, value: u64) -> Result<u64> {
    step.write_remote(&[value, !value])?;
    match *step.rx.peek()? {
        [theirs, complement] if theirs == !complement => Ok(value.max(theirs)),
        _ => Err(Error::Protocol("a message that keeps the ranks in step came with wrong data".into())),
    }
}

#[cold]
pub fn wrong_length(sent: usize, received: usize) -> Error {
    Error::Protocol(format!("a message of {sent} bytes arrived as one of {received}"))
}
