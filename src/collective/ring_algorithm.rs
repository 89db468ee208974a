//! The ring algorithm, for large buffers. Each member receives from the one before it and sends to the one after.
//!
//! A buffer is cut into one share for each member, and the shares into pieces. A window of pieces of every share goes
//! all the way round before the next starts, so a piece is still in the cache when its result comes back. The order of
//! additions depends on the share alone, and so not on the size of a piece or on the transport.

use std::ops::Range;

use super::Reducible;
use super::buffer::{Input, Output, Scratch};
use super::direct::{Direct, Reach};
use super::links::{Inlet, Outlet, Piece};
use super::neighbours::{Neighbours, Roster, Step};
use crate::memory::number::Number;
use crate::memory::reduce::Reducer;
use crate::memory::{Handover, Values, ValuesMut};
use crate::{Element, Transport};

/// Pieces that a member has in flight. The channels' rings are sized for at most four.
const WINDOW: usize = 4;

/// The part of `len` elements that belongs to `member` of `size`. The first `len % size` members get one more.
pub(super) fn share(len: usize, size: usize, member: usize) -> Range<usize> {
    let start = |member: usize| member * (len / size) + member.min(len % size);
    start(member)..start(member + 1)
}

pub(super) fn pieces(range: Range<usize>, piece: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(piece).map(move |start| start..range.end.min(start + piece))
}

/// How a buffer is cut, as one member sees it.
#[derive(Clone, Copy)]
struct Cut<'a> {
    len: usize,
    /// Each member's share, unless they are even.
    shares: Option<&'a [Range<usize>]>,
    size: usize,
    me: usize,
    piece: usize,
}

impl Cut<'_> {
    fn windows(self) -> Range<usize> {
        let longest = self.shares.and_then(|shares| shares.iter().map(Range::len).max());
        0..longest.unwrap_or(self.len.div_ceil(self.size)).div_ceil(WINDOW * self.piece)
    }

    /// The pieces in `window` of the share of the member `back` places before this one.
    fn pieces(self, window: usize, back: usize) -> impl Iterator<Item = Range<usize>> {
        let member = (self.me + self.size - back) % self.size;
        let share = self.shares.map_or_else(|| share(self.len, self.size, member), |shares| shares[member].clone());
        let start = share.start + window * WINDOW * self.piece;
        pieces(start..share.end.min(start + WINDOW * self.piece), self.piece)
    }
}

/// What the ring algorithm keeps from call to call.
#[derive(Default)]
pub(super) struct Workspace {
    pub scratch: [Scratch; 2],
    /// For the stores into a buffer that the next member maps: of this member's own results, and of the others'.
    reduced: Handover,
    gathered: Handover,
}

/// One member's part in one call: a ring allreduce, reduce, reduce-scatter, allgather or broadcast.
///
/// It borrows the member's channels and workspace for that call. The members must already have agreed on the call's
/// arguments, on the size of a piece and on who reads whose buffer.
pub(super) struct RingAlgorithm<'a> {
    inlet: Inlet<'a>,
    outlet: Outlet<'a>,
    workspace: &'a mut Workspace,
    size: usize,
    me: usize,
    piece_bytes: usize,
}

impl<'a> RingAlgorithm<'a> {
    /// For a group of two or more.
    pub fn new(
        neighbours: &'a mut Neighbours,
        roster: &Roster,
        direct: &'a Direct,
        workspace: &'a mut Workspace,
        piece_bytes: usize,
    ) -> Self {
        let (previous, next) = (roster.previous(), roster.next());
        let is_local = neighbours.with(next).peer.transport() == Transport::Shm;
        let (rx, queue, tx) = neighbours.through(previous, next);
        let queue = queue.filter(|_| direct.reach() == Reach::Queued);
        let inlet = Inlet { member: previous, rx, source: direct.source.as_ref(), queue };
        let outlet = Outlet { member: next, tx, is_local, reach: direct.reader };
        Self { inlet, outlet, workspace, size: roster.size(), me: roster.me, piece_bytes }
    }

    fn cut<T>(&self, len: usize) -> Cut<'static> {
        Cut { len, shares: None, size: self.size, me: self.me, piece: (self.piece_bytes / size_of::<T>()).max(1) }
    }

    /// The root's side of a broadcast.
    pub fn send_all<T: Element>(&mut self, values: Input<'_, T>) -> Step {
        pieces(0..values.len(), self.cut::<T>(0).piece).try_for_each(|piece| self.give(values, piece))
    }

    /// The other members' side of a broadcast.
    pub fn receive_all<T: Element>(&mut self, values: &mut Output<'_, T>, root: usize) -> Step {
        let (piece, passes_on) = (self.cut::<T>(0).piece, (self.me + 1) % self.size != root);
        pieces(0..values.len(), WINDOW * piece)
            .try_for_each(|window| self.take(values, pieces(window, piece), passes_on))
    }

    /// This member's share of `values` is filled already.
    pub fn allgather<T: Element>(&mut self, values: &mut Output<'_, T>, shares: Option<&[Range<usize>]>) -> Step {
        let cut = Cut { shares, ..self.cut::<T>(values.len()) };
        for window in cut.windows() {
            cut.pieces(window, 0).try_for_each(|piece| self.give(values.as_input(), piece))?;
            self.gather(values, cut, window)?;
        }
        Ok(())
    }

    pub fn reduce_scatter<T: Reducible>(&mut self, input: Input<'_, T>, out: &mut Output<'_, T>, how: Reducer) -> Step {
        let cut = self.cut::<T::Wide>(input.len());
        let first = share(cut.len, cut.size, cut.me).start;
        for window in cut.windows() {
            self.scatter(input, cut, window, how)?;
            for piece in cut.pieces(window, 0) {
                let [for_input, for_output] = &mut self.workspace.scratch;
                let mine = input.view(piece.clone(), for_input)?;
                let theirs = Partial::next::<T>(&mut self.inlet, piece.clone(), cut.size - 1)?;
                out.update(piece.start - first..piece.end - first, for_output, |out| theirs.finish(how, mine, out))?;
            }
        }
        Ok(())
    }

    pub fn allreduce<T: Reducible>(&mut self, values: &mut Output<'_, T>, how: Reducer) -> Step {
        let cut = self.cut::<T::Wide>(values.len());
        for window in cut.windows() {
            self.scatter(values.as_input(), cut, window, how)?;
            for piece in cut.pieces(window, 0) {
                self.finish_in_place(values, piece.clone(), how)?;
                self.give(values.as_input(), piece)?;
            }
            self.gather(values, cut, window)?;
        }
        Ok(())
    }

    /// A reduction to `root` passes along the ring, from the member after it. This is each other member's side.
    pub fn reduce_towards<T: Reducible>(&mut self, input: Input<'_, T>, root: usize, how: Reducer) -> Step {
        let before = (self.me + self.size - root - 1) % self.size;
        for piece in pieces(0..input.len(), self.cut::<T::Wide>(0).piece) {
            let [for_input, for_output] = &mut self.workspace.scratch;
            if before == 0 {
                self.outlet.give_own_values(input, piece, for_input)?;
                continue;
            }
            let mine = input.view(piece.clone(), for_input)?;
            let theirs = Partial::next::<T>(&mut self.inlet, piece, before)?;
            self.outlet.give_partial(mine.len(), for_output, |out| theirs.extend(how, mine, out))?;
        }
        Ok(())
    }

    /// The root's side of that.
    pub fn reduce_here<T: Reducible>(&mut self, values: &mut Output<'_, T>, how: Reducer) -> Step {
        pieces(0..values.len(), self.cut::<T::Wide>(0).piece)
            .try_for_each(|piece| self.finish_in_place(values, piece, how))
    }

    fn finish_in_place<T: Reducible>(&mut self, values: &mut Output<'_, T>, piece: Range<usize>, how: Reducer) -> Step {
        let Workspace { scratch: [scratch, _], reduced, .. } = self.workspace;
        let theirs = Partial::next::<T>(&mut self.inlet, piece.clone(), self.size - 1)?;
        // A length of zero makes no choice of stores.
        let handed_over = if self.outlet.reach == Reach::Mapped { piece.len() * size_of::<T>() } else { 0 };
        Ok(values.update(piece, scratch, |out| {
            reduced.fill(handed_over, |stores| theirs.finish(how, out.as_values(), out.with(stores)));
        })?)
    }

    /// Adds this member's values to every share but its own, whose partial result is then the next to arrive.
    fn scatter<T: Reducible>(&mut self, input: Input<'_, T>, cut: Cut<'_>, window: usize, how: Reducer) -> Step {
        let [for_input, for_output] = &mut self.workspace.scratch;
        cut.pieces(window, 1).try_for_each(|piece| self.outlet.give_own_values(input, piece, for_input))?;
        for back in 2..cut.size {
            for piece in cut.pieces(window, back) {
                let mine = input.view(piece.clone(), for_input)?;
                let theirs = Partial::next::<T>(&mut self.inlet, piece, back - 1)?;
                self.outlet.give_partial(mine.len(), for_output, |out| theirs.extend(how, mine, out))?;
            }
        }
        Ok(())
    }

    /// Receives every share but this member's own.
    fn gather<T: Element>(&mut self, values: &mut Output<'_, T>, cut: Cut<'_>, window: usize) -> Step {
        (1..cut.size).try_for_each(|back| self.take(values, cut.pieces(window, back), back + 1 < cut.size))
    }

    fn give<T: Element>(&mut self, result: Input<'_, T>, piece: Range<usize>) -> Step {
        self.outlet.give_result(result, piece, &mut self.workspace.scratch[0])
    }

    /// Receives up to a window of pieces. Reads by a queue are all posted before the first is waited for.
    fn take<T: Element>(
        &mut self,
        values: &mut Output<'_, T>,
        pieces: impl Iterator<Item = Range<usize>>,
        passes_on: bool,
    ) -> Step {
        let mut reads = [const { None }; WINDOW];
        for (piece, read) in pieces.zip(&mut reads) {
            match self.inlet.take_result(values, piece.clone(), &mut self.workspace.gathered)? {
                _ if !passes_on => {}
                Some(ticket) => *read = Some((piece, ticket)),
                None => self.give(values.as_input(), piece)?,
            }
        }
        for (piece, ticket) in reads.into_iter().flatten() {
            self.inlet.wait(ticket)?;
            self.give(values.as_input(), piece)?;
        }
        Ok(())
    }
}

/// A piece of the result over the members so far. One member's values travel as they are, and any sum is widened.
struct Partial<'a> {
    piece: Piece<'a>,
    is_wide: bool,
}

impl<'a> Partial<'a> {
    fn next<T: Number>(inlet: &'a mut Inlet<'_>, piece: Range<usize>, members: usize) -> Step<Self> {
        let is_wide = members > 1;
        let piece = if is_wide { inlet.message::<T::Wide>(piece.len())? } else { inlet.own_values::<T>(piece)? };
        Ok(Self { piece, is_wide })
    }

    fn extend<T: Number>(&self, how: Reducer, mine: Values<'_, T>, out: ValuesMut<'_, T::Wide>) {
        match self.is_wide {
            true => how.partial::<T::Wide, T>(self.piece.values(), mine, out),
            false => how.partial::<T, T>(self.piece.values(), mine, out),
        }
    }

    fn finish<T: Number>(&self, how: Reducer, mine: Values<'_, T>, out: ValuesMut<'_, T>) {
        match self.is_wide {
            true => how.finish::<T::Wide, T>(self.piece.values(), mine, out),
            false => how.finish::<T, T>(self.piece.values(), mine, out),
        }
    }
}

/// Copies all of `input` to `output` from `start` on.
pub(super) fn copy<T: Element>(
    input: Input<'_, T>,
    output: &mut Output<'_, T>,
    start: usize,
    via: &mut Scratch,
) -> Step {
    for piece in pieces(0..input.len(), super::neighbours::SMALL / size_of::<T>()) {
        output.store(start + piece.start, input.view(piece, via)?)?;
    }
    Ok(())
}
