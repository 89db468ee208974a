//! How pieces pass from one member to the next: in the channel, or read directly once an empty message says so.

use std::ops::Range;

use bytemuck::Pod;

use super::buffer::{Input, Output, Scratch};
use super::direct::{Reach, Source};
use super::neighbours::{Step, at, malformed};
use crate::memory::{Handover, Span, Values, ValuesMut};
use crate::{Element, Queue, RawSlice, ReadGuard, Receiver, Sender, Ticket};

/// What comes from the member before this one.
pub(super) struct Inlet<'a> {
    pub member: usize,
    pub rx: &'a mut Receiver<u8>,
    /// That member's buffer, if it is read directly, and the queue for that unless it is mapped.
    pub source: Option<&'a Source>,
    pub queue: Option<&'a mut Queue>,
}

/// A piece of another member's, where it is.
pub(super) enum Piece<'a> {
    Message(ReadGuard<'a, u8>),
    Mapped(Span<'a>),
}

impl Piece<'_> {
    pub fn values<T: Pod>(&self) -> Values<'_, T> {
        Values::of(match self {
            Self::Message(message) => Span::new(message),
            Self::Mapped(span) => *span,
        })
    }
}

impl<'a> Inlet<'a> {
    fn mapped<T: Pod>(&self, piece: Range<usize>) -> Option<Span<'a>> {
        Some(Values::<T>::of(self.source?.mapped()?).part(piece).span)
    }

    /// The next message, which must have `len` elements.
    pub fn message<T>(&mut self, len: usize) -> Step<Piece<'_>> {
        let message = self.rx.peek().map_err(at(self.member))?;
        if message.len() == len * size_of::<T>() { Ok(Piece::Message(message)) } else { Err(malformed(self.member)) }
    }

    /// A piece of that member's own values, which have been there since the call began.
    pub fn own_values<T: Pod>(&mut self, piece: Range<usize>) -> Step<Piece<'_>> {
        match self.mapped::<T>(piece.clone()) {
            Some(span) => Ok(Piece::Mapped(span)),
            None => self.message::<T>(piece.len()),
        }
    }

    /// Brings a piece of the result into `output`. If it gives a ticket, the piece is there only once that is done.
    pub fn take_result<T: Element>(
        &mut self,
        output: &mut Output<'_, T>,
        piece: Range<usize>,
        handover: &mut Handover,
    ) -> Step<Option<Ticket>> {
        let Some(source) = self.source else {
            let message = self.message::<T>(piece.len())?;
            output.store(piece.start, message.values())?;
            return Ok(None);
        };
        self.message::<T>(0)?;
        if let Some(theirs) = self.mapped::<T>(piece.clone()) {
            match output.in_place(piece.clone())? {
                // The member after this one may have just read these lines.
                Some(place) => handover.copy(theirs, place.span),
                None => output.store(piece.start, Values::of(theirs))?,
            }
            return Ok(None);
        }
        let (queue, whole) = self.queue.as_mut().zip(output.as_input().segment()).expect("the offer was accepted so");
        let bytes = piece.start * size_of::<T>()..piece.end * size_of::<T>();
        let ticket = queue.read(source.slice().slice(bytes.clone()), whole.slice(bytes));
        ticket.map(Some).map_err(at(self.member))
    }

    pub fn wait(&mut self, ticket: Ticket) -> Step {
        self.queue.as_mut().expect("it gave the ticket").wait(ticket).map_err(at(self.member))
    }
}

/// What goes to the member after this one.
pub(super) struct Outlet<'a> {
    pub member: usize,
    pub tx: &'a mut Sender<u8>,
    pub is_local: bool,
    /// How that member reads this one's buffer.
    pub reach: Reach,
}

impl Outlet<'_> {
    fn send<T: Pod>(&mut self, values: Values<'_, T>) -> Step {
        self.tx.write_remote(RawSlice::<u8>::of(values.span)).map_err(at(self.member))
    }

    /// The other side of [`Inlet::own_values`].
    pub fn give_own_values<T: Element>(&mut self, input: Input<'_, T>, piece: Range<usize>, via: &mut Scratch) -> Step {
        match (self.reach, input.segment()) {
            (Reach::Mapped, _) => Ok(()),
            // It has been registered for its reader, so a NIC sends it from where it is.
            (Reach::Queued, Some(whole)) => {
                let bytes = whole.slice(piece.start * size_of::<T>()..piece.end * size_of::<T>());
                self.tx.write_remote(bytes).map_err(at(self.member))
            }
            _ => self.send(input.view(piece, via)?),
        }
    }

    /// The other side of [`Inlet::take_result`].
    pub fn give_result<T: Element>(&mut self, result: Input<'_, T>, piece: Range<usize>, via: &mut Scratch) -> Step {
        match self.reach {
            Reach::None => self.send(result.view(piece, via)?),
            Reach::Mapped | Reach::Queued => self.tx.write_remote(&[]).map_err(at(self.member)),
        }
    }

    /// Sends `len` elements that `fill` computes.
    pub fn give_partial<T: Pod>(&mut self, len: usize, via: &mut Scratch, fill: impl FnOnce(ValuesMut<'_, T>)) -> Step {
        // A copy from this core's cache, with the stores that the channel chooses, beats storing into its ring.
        if self.is_local {
            let values = ValuesMut::new(via.first(len));
            fill(values);
            return self.send(values.as_values());
        }
        let mut message = self.tx.reserve(len * size_of::<T>()).map_err(at(self.member))?;
        fill(ValuesMut::new(bytemuck::cast_slice_mut(&mut message)));
        message.commit().map_err(at(self.member))
    }
}
