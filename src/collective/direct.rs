//! Direct reads: a member reads the segment of the one before it, in place of copies that pass through a channel.
//!
//! A member offers its segment to the next, who accepts it or not, so each link decides for itself. Nobody writes to
//! another's buffer, and so a member that has failed can reuse its own at once. A reader must then not trust what it
//! has read. So it says when it is done, its owner waits for that, and the call ends with a barrier. That passes only
//! if every owner was still in the call when its reader finished.

use bytemuck::{Pod, Zeroable};

use super::neighbours::{Neighbours, Roster, Step, at, malformed};
use crate::memory::Span;
use crate::node::Whereabouts;
use crate::{Byte, Element, ErrorKind, Job, Peer, RemoteSegment, RemoteSlice, Result, Slice, Transport};

/// Over verbs the extra messages take four trips, which is as long as copying about this many bytes.
const VERBS_FROM: usize = 1 << 20;

/// How a member reads the buffer of the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// It does not, and is sent copies.
    None,
    /// In its own mapping.
    Mapped,
    /// With a queue, straight into its output. Values that it reduces are still sent.
    Queued,
}

/// An offer is this, and then the segment's name. An empty message offers nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    id: u64,
    offset: u64,
}

/// The buffers of a call, as the neighbours in the ring algorithm may use them.
#[derive(Clone, Copy)]
pub(super) struct Sharing<'a> {
    /// What the next member may read.
    pub offer: Option<Whereabouts<'a>>,
    /// Where reads of the previous member's buffer may go.
    pub output: Option<Slice<'a, u8>>,
    pub bytes: usize,
}

impl Sharing<'_> {
    #[inline]
    pub fn has_offer(&self) -> bool {
        self.offer.is_some()
    }
}

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// It is only an input to a reduction, which no queue can spare a copy.
    Reduced,
    /// It holds the result already.
    Given,
    Filled,
}

/// The buffer of the member before this one.
pub(super) struct Source {
    segment: RemoteSegment<Byte>,
    offset: usize,
    len: usize,
}

impl Source {
    pub fn mapped(&self) -> Option<Span<'_>> {
        self.segment.mapped()?.get(self.offset, self.len)
    }

    pub fn slice(&self) -> RemoteSlice<'_, u8> {
        self.segment.bytes(self.offset..self.offset + self.len)
    }
}

/// What has been settled with both neighbours for one call.
pub(super) struct Direct {
    pub source: Option<Source>,
    /// How the next member reads this one's buffer.
    pub reader: Reach,
}

/// Where `slice` lies, if it pays for `reader` to read it there.
pub(super) fn worth_offering<'a, T: Element>(
    job: &Job,
    slice: Slice<'a, T>,
    reader: &Peer,
    used: Use,
) -> Option<Whereabouts<'a>> {
    let place = job.pool().whereabouts(slice)?;
    let pays = match reader.transport() {
        Transport::Shm => place.is_mappable,
        // A socket copies either way, and its reads would only add trips.
        transport if transport != Transport::Verbs || used == Use::Reduced => false,
        // Registering the whole segment could use up a limit that the channels were sized to leave to the program.
        _ => reader.locked_limit().is_none() && slice.len() * size_of::<T>() >= VERBS_FROM,
    };
    pays.then_some(place)
}

impl Direct {
    pub const NONE: Self = Self { source: None, reader: Reach::None };

    /// Every member calls this, if any has an offer.
    pub fn settle(neighbours: &mut Neighbours, roster: &Roster, sharing: Sharing<'_>) -> Step<Self> {
        let Sharing { offer, output, bytes } = sharing;
        let (previous, next) = (roster.previous(), roster.next());
        let message = offer.map_or(Vec::new(), |Whereabouts { name, id, offset, .. }| {
            [bytemuck::bytes_of(&Offer { id, offset: offset as u64 }), name.as_bytes()].concat()
        });
        neighbours.with(next).tx.write_remote(&message).map_err(at(next))?;

        let mut direct = Self::NONE;
        let theirs = neighbours.with(previous).rx.peek().map_err(at(previous))?.to_vec();
        if !theirs.is_empty() {
            direct.source = accept(neighbours, previous, &theirs, output, bytes)?;
            neighbours.with(previous).tx.write_remote(&[direct.reach() as u8]).map_err(at(previous))?;
        }
        if offer.is_some() {
            let answer = neighbours.with(next).rx.peek().map_err(at(next))?;
            let reach = [Reach::None, Reach::Mapped, Reach::Queued].into_iter().find(|&reach| *answer == [reach as u8]);
            direct.reader = reach.ok_or_else(|| malformed(next))?;
        }
        Ok(direct)
    }

    pub fn reach(&self) -> Reach {
        match &self.source {
            None => Reach::None,
            Some(source) if source.mapped().is_some() => Reach::Mapped,
            Some(_) => Reach::Queued,
        }
    }

    /// Ends this member's reads, and waits for the end of its reader's. A barrier must follow.
    pub fn finish(&self, neighbours: &mut Neighbours, roster: &Roster) -> Step {
        let (previous, next) = (roster.previous(), roster.next());
        if self.reach() == Reach::Queued {
            neighbours.with(previous).queue().and_then(|queue| queue.flush()).map_err(at(previous))?;
        }
        if self.reach() != Reach::None {
            neighbours.with(previous).tx.write_remote(&[]).map_err(at(previous))?;
        }
        if self.reader != Reach::None && !neighbours.with(next).rx.peek().map_err(at(next))?.is_empty() {
            return Err(malformed(next));
        }
        Ok(())
    }
}

/// What cannot be mapped or registered here is declined, and the call goes on through the channels.
fn accept(
    neighbours: &mut Neighbours,
    owner: usize,
    message: &[u8],
    output: Option<Slice<'_, u8>>,
    len: usize,
) -> Step<Option<Source>> {
    let (offer, name) = message.split_at_checked(size_of::<Offer>()).ok_or_else(|| malformed(owner))?;
    let (offer, name) =
        (bytemuck::pod_read_unaligned::<Offer>(offer), str::from_utf8(name).map_err(|_| malformed(owner))?);
    let neighbour = neighbours.with(owner);
    let mut reach = || -> Result<Option<Source>> {
        let is_local = neighbour.peer.transport() == Transport::Shm;
        match output {
            _ if is_local => {}
            Some(output) => neighbour.queue()?.prepare(output)?,
            None => return Ok(None),
        }
        let segment = neighbour.peer.find_by_id(offer.id, name)?;
        let segment = segment.filter(|segment| offer.offset.saturating_add(len as u64) <= segment.len() as u64);
        let source = segment.map(|segment| Source { segment, offset: offer.offset as usize, len });
        Ok(source.filter(|source| source.mapped().is_some() == is_local))
    };
    match reach() {
        Err(error) if ends_the_call(error.kind()) => Err(at(owner)(error)),
        outcome => {
            Ok(outcome.inspect_err(|error| tracing::debug!(%error, "cannot read a segment directly")).ok().flatten())
        }
    }
}

fn ends_the_call(kind: ErrorKind) -> bool {
    use ErrorKind::{Closed, Interrupted, PeerLost, Timeout};
    matches!(kind, Closed | Interrupted | PeerLost | Timeout)
}
