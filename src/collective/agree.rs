//! The exchange that opens every call: recursive doubling, in about log₂ n rounds.
//!
//! After it every member has heard, through others, from everyone. So either all know that they made the same call,
//! or all know of two that differ. A small buffer rides along and is merged on the way.

use bytemuck::{Pod, Zeroable};

use super::buffer::Scratch;
use super::call::Call;
use super::neighbours::{Neighbours, Roster, Step, at, malformed};
use crate::{Error, Job};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    call: Call,
    /// The largest piece that the channels of every member heard from take, or zero if the payload is a `Dispute`.
    piece: u32,
    /// 1 if any of them has a segment to offer for direct reads.
    has_offers: u32,
}

const HEADER: usize = size_of::<Header>();

/// Two ranks whose calls differ.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Dispute {
    ranks: [u64; 2],
    calls: [Call; 2],
}

impl Dispute {
    #[cold]
    pub fn error(&self) -> Error {
        let Self { ranks: [one, other], calls: [its, others] } = self;
        Error::InvalidArgument(if its.order == others.order {
            format!("the ranks disagree: rank {one} called {its}, and rank {other} called {others}")
        } else {
            format!("the ranks disagree: rank {one} and rank {other} list the group's ranks in different orders")
        })
    }
}

pub(super) enum Verdict {
    Agreed(Terms),
    Disputed(Dispute),
}

/// How the ring algorithm runs.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// In bytes.
    pub piece: usize,
    pub has_offers: bool,
}

/// What this member knows so far, laid out as the message that tells it.
#[derive(Default)]
pub(super) struct Message {
    memory: Scratch,
    payload: usize,
}

impl Message {
    /// Makes the payload `len` elements long, to be filled.
    #[inline]
    pub fn resize<T: Pod>(&mut self, len: usize) -> &mut [T] {
        self.payload = len * size_of::<T>();
        self.payload()
    }

    #[inline]
    pub fn payload<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes()[HEADER..])
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.memory.first(HEADER + self.payload)
    }

    #[inline]
    fn header(&mut self) -> &mut Header {
        &mut self.memory.first(1)[0]
    }

    #[cold]
    fn dispute(&mut self, dispute: Dispute) {
        self.header().piece = 0;
        self.resize(1)[0] = dispute;
    }

    /// Runs the exchange. `merge` folds another's payload into ours, and must not care which is which.
    #[inline]
    pub fn exchange(
        &mut self,
        job: &Job,
        neighbours: &mut Neighbours,
        roster: &Roster,
        call: Call,
        has_offer: bool,
        merge: impl Fn(&mut [u8], &[u8]),
    ) -> Step<Verdict> {
        *self.header() = Header { call, piece: neighbours.piece as u32, has_offers: has_offer.into() };
        let watch = |neighbours: &mut Neighbours, from, owing| neighbours.watch_while_waiting(job, roster, from, owing);
        if let Some(twin) = roster.twin.filter(|_| roster.is_guest) {
            self.send(neighbours, twin)?;
            watch(neighbours, twin, &[])?;
            self.receive(neighbours, roster, twin, &<[u8]>::copy_from_slice)?;
        } else {
            if let Some(twin) = roster.twin {
                watch(neighbours, twin, &roster.partners)?;
                self.receive(neighbours, roster, twin, &merge)?;
            }
            for (round, &partner) in roster.partners.iter().enumerate() {
                self.send(neighbours, partner)?;
                watch(neighbours, partner, &roster.partners[round + 1..])?;
                self.receive(neighbours, roster, partner, &merge)?;
            }
            if let Some(twin) = roster.twin {
                self.send(neighbours, twin)?;
            }
        }
        Ok(match self.header().piece {
            0 => Verdict::Disputed(self.payload()[0]),
            piece => Verdict::Agreed(Terms { piece: piece as usize, has_offers: self.header().has_offers != 0 }),
        })
    }

    #[inline]
    fn send(&mut self, neighbours: &mut Neighbours, to: usize) -> Step {
        neighbours.with(to).tx.write_remote(&*self.bytes()).map_err(at(to))
    }

    #[inline]
    fn receive(
        &mut self,
        neighbours: &mut Neighbours,
        roster: &Roster,
        from: usize,
        merge: &impl Fn(&mut [u8], &[u8]),
    ) -> Step {
        let message = neighbours.with(from).rx.peek().map_err(at(from))?;
        let (header, payload) = message.split_at_checked(HEADER).ok_or_else(|| malformed(from))?;
        let (theirs, ours) = (bytemuck::pod_read_unaligned::<Header>(header), *self.header());
        if ours.piece == 0 {
        } else if theirs.piece == 0 {
            self.dispute(bytemuck::try_pod_read_unaligned(payload).map_err(|_| malformed(from))?);
        } else if theirs.call != ours.call {
            let mut sides = [(roster.ranks[roster.me] as u64, ours.call), (roster.ranks[from] as u64, theirs.call)];
            sides.sort_by_key(|side| side.0);
            self.dispute(Dispute { ranks: sides.map(|side| side.0), calls: sides.map(|side| side.1) });
        } else {
            self.header().piece = ours.piece.min(theirs.piece);
            self.header().has_offers |= theirs.has_offers;
            // In a broadcast, those that the root's bytes have not reached yet have no payload.
            match (self.payload, payload.len()) {
                (0, 0) => {}
                (_, 0) if ours.call.is_broadcast() => {}
                (0, len) if ours.call.is_broadcast() => self.resize(len).copy_from_slice(payload),
                (own, len) if own == len => merge(self.payload(), payload),
                _ => return Err(malformed(from)),
            }
        }
        Ok(())
    }
}
