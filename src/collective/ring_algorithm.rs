//! The ring algorithm, for large buffers. Each member receives from the one before it and sends to the one after.
//!
//! A buffer is cut into one share for each member, and the shares into pieces. A window of pieces of every share goes
//! all the way round before the next starts, so a piece is still in the cache when its result comes back. The order of
//! additions depends on the share alone, and so not on the size of a piece or on the transport.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Reducible;
use super::buffer::{Input, Output, Scratch};
use super::neighbours::{Neighbours, Roster, Step, at, malformed};
use crate::memory::reduce::{Number, Reducer};
use crate::{Element, ReadGuard, Receiver, Sender};

/// Pieces that a member has in flight. The channels' rings are sized for at most four.
const WINDOW: usize = 4;

/// The part of `len` elements that belongs to `member` of `size`. The first `len % size` members get one more.
pub(super) fn share(len: usize, size: usize, member: usize) -> Range<usize> {
    let start = |member: usize| member * (len / size) + member.min(len % size);
    start(member)..start(member + 1)
}

fn pieces(range: Range<usize>, piece: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(piece).map(move |start| start..range.end.min(start + piece))
}

/// How a buffer is cut, as one member sees it.
#[derive(Clone, Copy)]
struct Cut {
    len: usize,
    size: usize,
    me: usize,
    piece: usize,
}

impl Cut {
    fn windows(self) -> Range<usize> {
        0..self.len.div_ceil(self.size).div_ceil(WINDOW * self.piece)
    }

    /// The pieces in `window` of the share of the member `back` places before this one.
    fn pieces(self, window: usize, back: usize) -> impl Iterator<Item = Range<usize>> {
        let share = share(self.len, self.size, (self.me + self.size - back) % self.size);
        let start = share.start + window * WINDOW * self.piece;
        pieces(start..share.end.min(start + WINDOW * self.piece), self.piece)
    }
}

/// The channel from the member before this one, and that member's number.
struct Inlet<'a>(&'a mut Receiver<u8>, usize);

impl Inlet<'_> {
    fn next<T>(&mut self, len: usize) -> Step<ReadGuard<'_, u8>> {
        let message = self.0.peek().map_err(at(self.1))?;
        if message.len() == len * size_of::<T>() { Ok(message) } else { Err(malformed(self.1)) }
    }
}

/// The channel to the member after this one, and that member's number.
struct Outlet<'a>(&'a mut Sender<u8>, usize);

impl Outlet<'_> {
    fn send<T: Pod>(&mut self, values: &[T]) -> Step {
        self.0.write_remote(cast_slice::<T, u8>(values)).map_err(at(self.1))
    }

    fn fill<T: Pod>(&mut self, len: usize, fill: impl FnOnce(&mut [T])) -> Step {
        let mut message = self.0.reserve(len * size_of::<T>()).map_err(at(self.1))?;
        fill(cast_slice_mut(&mut message));
        message.commit().map_err(at(self.1))
    }
}

/// One member's part in one call: a ring allreduce, reduce-scatter, allgather or broadcast.
///
/// It borrows the member's channels and scratch memory for that call. The members must already have agreed on the
/// call's arguments and on the size of a piece.
pub(super) struct RingAlgorithm<'a> {
    inlet: Inlet<'a>,
    outlet: Outlet<'a>,
    scratch: &'a mut [Scratch; 2],
    size: usize,
    me: usize,
    piece_bytes: usize,
}

impl<'a> RingAlgorithm<'a> {
    /// For a group of two or more.
    pub fn new(
        neighbours: &'a mut Neighbours,
        roster: &Roster,
        scratch: &'a mut [Scratch; 2],
        piece_bytes: usize,
    ) -> Self {
        let (rx, tx) = neighbours.through(roster.previous(), roster.next());
        let (inlet, outlet) = (Inlet(rx, roster.previous()), Outlet(tx, roster.next()));
        Self { inlet, outlet, scratch, size: roster.size(), me: roster.me, piece_bytes }
    }

    fn cut<T>(&self, len: usize) -> Cut {
        Cut { len, size: self.size, me: self.me, piece: (self.piece_bytes / size_of::<T>()).max(1) }
    }

    /// The root's side of a broadcast.
    pub fn send_all<T: Element>(&mut self, values: Input<'_, T>) -> Step {
        pieces(0..values.len(), self.cut::<T>(0).piece).try_for_each(|piece| self.send(values, piece))
    }

    /// The other members' side of a broadcast.
    pub fn receive_all<T: Element>(&mut self, values: &mut Output<'_, T>, root: usize) -> Step {
        let passes_on = (self.me + 1) % self.size != root;
        pieces(0..values.len(), self.cut::<T>(0).piece).try_for_each(|piece| self.take(values, piece, passes_on))
    }

    /// This member's share of `values` is filled already.
    pub fn allgather<T: Element>(&mut self, values: &mut Output<'_, T>) -> Step {
        let cut = self.cut::<T>(values.len());
        for window in cut.windows() {
            cut.pieces(window, 0).try_for_each(|piece| self.send(values.as_input(), piece))?;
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
                let [for_input, for_output] = &mut *self.scratch;
                let mine = input.view(piece.clone(), for_input)?;
                let (theirs, is_wide) = partial::<T>(&mut self.inlet, piece.len(), cut.size - 1)?;
                out.update(piece.start - first..piece.end - first, for_output, |out| {
                    finish(how, &theirs, is_wide, Some(mine), out);
                })?;
            }
        }
        Ok(())
    }

    pub fn allreduce<T: Reducible>(&mut self, values: &mut Output<'_, T>, how: Reducer) -> Step {
        let cut = self.cut::<T::Wide>(values.len());
        for window in cut.windows() {
            self.scatter(values.as_input(), cut, window, how)?;
            for piece in cut.pieces(window, 0) {
                let (theirs, is_wide) = partial::<T>(&mut self.inlet, piece.len(), cut.size - 1)?;
                values.update(piece, &mut self.scratch[0], |mine| {
                    finish(how, &theirs, is_wide, None, mine);
                    drop(theirs);
                    self.outlet.send(mine)
                })??;
            }
            self.gather(values, cut, window)?;
        }
        Ok(())
    }

    /// Adds this member's values to every share but its own, whose partial result is then the next to arrive.
    fn scatter<T: Reducible>(&mut self, input: Input<'_, T>, cut: Cut, window: usize, how: Reducer) -> Step {
        cut.pieces(window, 1).try_for_each(|piece| self.send(input, piece))?;
        for back in 2..cut.size {
            for piece in cut.pieces(window, back) {
                let mine = input.view(piece, &mut self.scratch[0])?;
                let (theirs, is_wide) = partial::<T>(&mut self.inlet, mine.len(), back - 1)?;
                self.outlet.fill(mine.len(), |out| match is_wide {
                    true => how.partial::<T::Wide, T>(cast_slice(&theirs), Some(mine), out),
                    false => how.partial::<T, T>(cast_slice(&theirs), Some(mine), out),
                })?;
            }
        }
        Ok(())
    }

    /// Receives every share but this member's own.
    fn gather<T: Element>(&mut self, values: &mut Output<'_, T>, cut: Cut, window: usize) -> Step {
        for back in 1..cut.size {
            cut.pieces(window, back).try_for_each(|piece| self.take(values, piece, back + 1 < cut.size))?;
        }
        Ok(())
    }

    fn send<T: Element>(&mut self, input: Input<'_, T>, piece: Range<usize>) -> Step {
        self.outlet.send(input.view(piece, &mut self.scratch[0])?)
    }

    fn take<T: Element>(&mut self, values: &mut Output<'_, T>, piece: Range<usize>, passes_on: bool) -> Step {
        let message = self.inlet.next::<T>(piece.len())?;
        if passes_on {
            self.outlet.send(&message)?;
        }
        Ok(values.copy_from(piece.start, cast_slice(&message))?)
    }
}

/// The next partial result, over `members` members, and whether it is widened: one member's values travel as they are.
fn partial<'a, T: Number>(inlet: &'a mut Inlet<'_>, len: usize, members: usize) -> Step<(ReadGuard<'a, u8>, bool)> {
    if members > 1 { Ok((inlet.next::<T::Wide>(len)?, true)) } else { Ok((inlet.next::<T>(len)?, false)) }
}

fn finish<T: Number>(how: Reducer, theirs: &[u8], is_wide: bool, mine: Option<&[T]>, out: &mut [T]) {
    match is_wide {
        true => how.finish::<T::Wide, T>(cast_slice(theirs), mine, out),
        false => how.finish::<T, T>(cast_slice(theirs), mine, out),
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
        output.copy_from(start + piece.start, input.view(piece, via)?)?;
    }
    Ok(())
}
