//! How a part goes from any member to any other: its sender's queue writes it to the receiver's inbox, piece by piece.
//!
//! A member has one inbox, however large the group is. It uses that as a circular buffer for all that it receives in a
//! call, and invites each piece when there is room for it. Its first invitation to a sender says where that one's
//! pieces begin, and both work out the rest.
//!
//! In step `s` a member sends to the one `s` places after it, and receives from the one `s` places before. It waits for
//! either at once, so the earliest piece of the whole group can always move.

use std::ops::Range;

use super::buffer::{Input, Output, Scratch};
use super::neighbours::{Broken, Neighbours, Roster, Step, at};
use super::ring_algorithm::pieces;
use crate::job::waits::GLANCE;
use crate::memory::{Stores, Values};
use crate::{
    Byte, Error, Job, Options, Peer, Pool, Queue, RawSlice, RemoteSegment, Result, Segment, Transport, within,
};

const PIECES: usize = 8;
const WORD: usize = size_of::<u64>();
const LINE: usize = 64;

/// One member's inbox, with its queues to the members that it has exchanged parts with.
///
/// Its segment holds the circular buffer and then a word for each member: where that one wants this one's pieces to
/// begin. Counter `2m` counts the invitations from member `m`, and counter `2m + 1` the pieces from it.
pub(super) struct Inbox {
    segment: Segment<Byte>,
    pool: Pool,
    /// The same at all members, and in the names of their segments.
    key: u64,
    /// In bytes.
    piece: usize,
    routes: Vec<Option<Route>>,
}

/// The way to another member's inbox.
struct Route {
    peer: Peer,
    queue: Queue,
    inbox: RemoteSegment<Byte>,
    /// Pieces since the group was made.
    sent: u64,
    taken: u64,
}

/// The bytes `range` of the part that goes to `member`, or comes from it.
#[derive(Clone)]
struct Piece {
    member: usize,
    range: Range<usize>,
}

/// The free end of an inbox, in bytes since the start of the call.
#[derive(Clone, Copy)]
struct Cursor {
    end: usize,
    capacity: usize,
}

impl Cursor {
    /// Takes room for `len` bytes that do not wrap round, and gives its start.
    fn take(&mut self, len: usize) -> usize {
        let wraps = self.end % self.capacity + len > self.capacity;
        let start = if wraps { self.end.next_multiple_of(self.capacity) } else { self.end };
        self.end = (start + len).next_multiple_of(LINE);
        start
    }
}

fn name(key: u64, member: usize) -> String {
    format!("farwrite/inbox/{key:016x}/{member}")
}

fn invitations(member: usize) -> u32 {
    2 * member as u32
}

fn arrivals(member: usize) -> u32 {
    2 * member as u32 + 1
}

fn gone() -> Error {
    Error::Closed("its inbox is gone".into())
}

/// As [`at`]. A member releases its inbox when it fails or leaves.
fn through(member: usize) -> impl Fn(Error) -> Box<Broken> {
    move |error| at(member)(if matches!(error, Error::Released { .. }) { gone() } else { error })
}

impl Inbox {
    pub fn publish(job: &Job, roster: &Roster, key: u64, piece: usize) -> Result<Self> {
        let options = Options::new().counters(invitations(roster.size()));
        let segment = job.pool().alloc_with(&name(key, roster.me), PIECES * piece + WORD * roster.size(), options)?;
        let routes = roster.ranks.iter().map(|_| None).collect();
        Ok(Self { segment, pool: job.pool().clone(), key, piece, routes })
    }

    fn capacity(&self) -> usize {
        PIECES * self.piece
    }

    /// Every member has published its inbox by now.
    fn connect(&mut self, job: &Job, rank: usize, member: usize) -> Result<()> {
        if self.routes[member].is_none() {
            let peer = job.peer(rank)?;
            let inbox = peer.find(&name(self.key, member))?.ok_or_else(gone)?;
            self.routes[member] = Some(Route { queue: peer.queue()?, peer, inbox, sent: 0, taken: 0 });
        }
        Ok(())
    }

    fn route(&mut self, member: usize) -> &mut Route {
        self.routes[member].as_mut().expect("it was connected")
    }

    /// Sends `inputs[m]` to each member `m`, and fills `outputs[m]` from it. The members have agreed on the lengths.
    ///
    /// A barrier must follow. Until that has passed, the queues may be reading the inputs.
    pub fn exchange(
        &mut self,
        job: &Job,
        (roster, neighbours): (&Roster, &Neighbours),
        inputs: &[Input<'_, u8>],
        outputs: &mut [Output<'_, u8>],
        scratch: &mut Scratch,
    ) -> Step {
        let (me, size, piece, capacity) = (roster.me, roster.size(), self.piece, self.capacity());
        let expected: Vec<_> = outputs.iter().map(Output::len).collect();
        for member in (1..size).map(|step| (me + step) % size) {
            if inputs[member].len() + expected[member] > 0 {
                self.connect(job, roster.ranks[member], member).map_err(through(member))?;
            }
        }
        let cut = move |member: usize, len: usize| pieces(0..len, piece).map(move |range| Piece { member, range });
        let receivers = (1..size).map(|step| (me + step) % size);
        let senders = (1..size).map(|step| (me + size - step) % size);
        let place = |cursor: &mut Cursor, piece: Piece| Some((cursor.take(piece.range.len()), piece));
        let incoming = senders.flat_map(|from| cut(from, expected[from])).scan(Cursor { end: 0, capacity }, place);

        let (mut to_invite, mut to_take) = (incoming.clone().peekable(), incoming.peekable());
        let mut to_send = receivers.flat_map(|to| cut(to, inputs[to].len())).peekable();
        let streams =
            Stores::should_stream(inputs.iter().map(|input| input.len()).chain(expected.iter().copied()).sum());
        let mut own = pieces(0..expected[me], piece);
        let mut far = Cursor { end: 0, capacity };
        loop {
            let limit = to_take.peek().map_or(0, |(oldest, _)| oldest + capacity);
            while let Some((start, piece)) = to_invite.next_if(|(start, piece)| start + piece.range.len() <= limit) {
                self.invite(me, &piece, start).map_err(through(piece.member))?;
            }
            let sends = to_send.peek().map(|next| (invitations(next.member), self.route(next.member).sent + 1));
            let takes = to_take.peek().map(|(_, next)| (arrivals(next.member), self.route(next.member).taken + 1));
            let (may_send, may_take) = (self.has_reached(sends)?, self.has_reached(takes)?);
            if let Some(piece) = to_send.next_if(|_| may_send) {
                self.send(me, &piece, inputs[piece.member], &mut far, scratch)?;
            }
            if let Some((start, piece)) = to_take.next_if(|_| may_take) {
                self.take(&piece, start, &mut outputs[piece.member], streams)?;
            }
            if may_send || may_take {
                continue;
            }
            match own.next() {
                Some(range) => outputs[me].store_far(range.start, inputs[me].view(range, scratch)?, streams)?,
                None if sends.or(takes).is_none() => return Ok(()),
                None => self.wait(job, neighbours, &[takes, sends].into_iter().flatten().collect::<Vec<_>>())?,
            }
        }
    }

    fn has_reached(&self, goal: Option<(u32, u64)>) -> Result<bool> {
        goal.map_or(Ok(false), |(counter, count)| Ok(self.segment.count(counter)? >= count))
    }

    fn invite(&mut self, me: usize, piece: &Piece, start: usize) -> Result<()> {
        let (word, start) = (self.capacity() + WORD * me, (start % self.capacity()) as u64);
        let Route { queue, inbox, .. } = self.route(piece.member);
        match piece.range.start {
            0 => queue.write_notify(&start.to_le_bytes(), inbox.bytes(word..word + WORD), invitations(me)).map(drop),
            _ => queue.notify(inbox, invitations(me)).map(drop),
        }
    }

    fn send(&mut self, me: usize, piece: &Piece, part: Input<'_, u8>, far: &mut Cursor, via: &mut Scratch) -> Step {
        let Piece { member, range } = piece.clone();
        if range.start == 0 {
            let mut word = [Byte(0); WORD];
            self.segment.copy_to(self.capacity() + WORD * member, &mut word)?;
            far.end = u64::from_le_bytes(bytemuck::cast(word)) as usize % far.capacity;
        }
        let start = far.take(range.len()) % far.capacity;
        let in_pool = part.segment().filter(|&whole| self.pool.whereabouts(whole).is_some());
        let Route { peer, queue, inbox, sent, .. } = self.route(member);
        let place = inbox.bytes(start..start + range.len());
        let posted = match in_pool.filter(|_| peer.transport() == Transport::Verbs && peer.locked_limit().is_none()) {
            Some(whole) => queue.write_notify(whole.slice(range), place, arrivals(me)),
            None => queue.write_notify(RawSlice::<u8>::of(part.view(range, via)?.span), place, arrivals(me)),
        };
        *sent += 1;
        posted.map(drop).map_err(through(member))
    }

    fn take(&mut self, piece: &Piece, start: usize, part: &mut Output<'_, u8>, streams: bool) -> Result<()> {
        let start = start % self.capacity();
        let arrived = self.segment.slice(start..start + piece.range.len()).host_span()?.expect("it is the host's");
        part.store_far(piece.range.start, Values::of(arrived), streams)?;
        self.route(piece.member).taken += 1;
        Ok(())
    }

    /// Waits until one of some counters has reached its count, and fails sooner if the call is lost.
    fn wait(&mut self, job: &Job, neighbours: &Neighbours, goals: &[(u32, u64)]) -> Step {
        let counters = || goals.iter().map(|&(counter, _)| counter);
        let ids = counters().min().unwrap_or(0)..counters().max().unwrap_or(0) + 1;
        let mut counts = vec![u64::MAX; ids.len()];
        for &(counter, count) in goals {
            counts[(counter - ids.start) as usize] = count;
        }
        let deadline = job.node().deadline();
        loop {
            match within(deadline.remaining().min(GLANCE), || self.segment.wait_any(ids.clone(), &counts)) {
                Err(Error::Timeout { .. }) => {}
                outcome => return Ok(outcome.map(drop)?),
            }
            job.membership().check()?;
            neighbours.check_members()?;
            for member in counters().map(|counter| counter as usize / 2) {
                if !self.route(member).peer.is_alive() {
                    return Err(at(member)(gone()));
                }
            }
            deadline.check(String::new).map_err(at(goals[0].0 as usize / 2))?;
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        for route in self.routes.drain(..).flatten() {
            route.queue.stop();
        }
        // It fails only where the node has gone, or is another process's.
        let _ = self.pool.release(self.segment.name());
    }
}
