//! The receiving end of a channel.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use super::Terms;
use crate::control::message::{Closing, RingSpec};
use crate::control::{Claim, Inbound, Session};
use crate::error::{Error, Result};
use crate::memory::SpanMut;
use crate::node::membership::Seat;
use crate::node::{Destination, Life, Peer};
use crate::protocol::channel::ring::{Place, Reader};
use crate::reactor::Wait;
use crate::registry::{DType, Element, Table};
use crate::sys::lock;

/// The receiving end of a channel; see [`Sender`](crate::Sender).
///
/// Whatever has arrived is read before [`Error::Closed`] or [`Error::PeerLost`]. Dropping it discards what is unread,
/// and makes the sender's later writes fail.
pub struct Receiver<T> {
    end: End,
    element: PhantomData<T>,
}

struct End {
    session: Arc<Session>,
    terms: Terms,
    claim: Claim,
    /// Its peer's place in the job that it belongs to.
    seat: Option<Seat>,
    /// From when the sender has connected.
    ring: Option<Ring>,
    _life: Arc<Life>,
}

struct Ring {
    inbound: Arc<Inbound>,
    reader: Reader,
    is_mapped: bool,
    /// Over shm, the sender's table, for its event.
    counters: Option<Arc<Table>>,
}

impl<T: Element> Receiver<T> {
    pub(in crate::node) fn connect(peer: &Peer, dtype: DType, tag: u64, capacity: usize) -> Result<Self> {
        let (terms, session) = (Terms { tag, dtype, capacity }, peer.session.clone());
        terms.layout()?;
        session.core.reactor.check()?;
        let (claim, seat) = (Claim::new(&session, tag, peer.scope()), peer.scope().and(peer.seat.clone()));
        let mut end = End { claim, seat, session, terms, ring: None, _life: peer.life.clone() };
        end.try_bind()?;
        Ok(Self { end, element: PhantomData })
    }

    /// The length of the largest message.
    pub fn capacity(&self) -> usize {
        self.end.terms.bytes() / size_of::<T>()
    }

    /// Waits for the next message, copies it to the start of `buffer`, and returns its length.
    ///
    /// If `buffer` is too short, that is an error and the message stays.
    #[inline(always)]
    #[doc(alias("GaspiEx::readRemote", "readRemote"))]
    pub fn read_remote<'a>(&mut self, buffer: impl Destination<'a, T>) -> Result<usize> {
        let into = buffer.writable()?.span;
        let (ring, place) = self.end.next()?;
        ring.copy_out(&place, into, size_of::<T>())
    }

    /// As [`read_remote`](Self::read_remote), without waiting.
    pub fn try_read_remote<'a>(&mut self, buffer: impl Destination<'a, T>) -> Result<Option<usize>> {
        let into = buffer.writable()?.span;
        self.end.try_next(true)?.map(|(ring, place)| ring.copy_out(&place, into, size_of::<T>())).transpose()
    }

    /// Waits for the next message and shows it in place. It is consumed when the guard is dropped.
    #[inline]
    pub fn peek(&mut self) -> Result<ReadGuard<'_, T>> {
        self.end.next().map(|(ring, place)| ReadGuard { ring, place, element: PhantomData })
    }

    /// As [`peek`](Self::peek), without waiting.
    pub fn try_peek(&mut self) -> Result<Option<ReadGuard<'_, T>>> {
        Ok(self.end.try_next(true)?.map(|(ring, place)| ReadGuard { ring, place, element: PhantomData }))
    }

    /// Whether it has taken a sender's ring.
    #[cfg(feature = "train")]
    pub(crate) fn is_connected(&self) -> bool {
        self.end.ring.is_some()
    }

    /// As [`try_peek`](Self::try_peek), for a caller that serves the node's sockets and devices itself.
    #[cfg(feature = "train")]
    pub(crate) fn peek_arrived(&mut self) -> Result<Option<ReadGuard<'_, T>>> {
        Ok(self.end.try_next(false)?.map(|(ring, place)| ReadGuard { ring, place, element: PhantomData }))
    }
}

impl End {
    fn try_bind(&mut self) -> Result<bool> {
        let (Terms { tag, dtype, capacity }, session) = (self.terms, &self.session);
        let agrees = |spec: &RingSpec| {
            let name = || format!("channel {tag} from {}", session.name());
            if spec.dtype != dtype {
                Err(spec.dtype.mismatch(dtype, &name()))
            } else if spec.capacity != capacity {
                Err(Error::CapacityMismatch { name: name(), actual: spec.capacity, requested: capacity })
            } else {
                Ok(())
            }
        };
        self.ring = self.claim.take(agrees)?.map(|inbound| Ring {
            reader: Reader::new(inbound.layout, inbound.entry.extent.clone()),
            inbound,
            is_mapped: session.is_local,
            counters: session.counters().ok(),
        });
        Ok(self.ring.is_some())
    }

    fn poll_bind(&mut self) -> Result<Option<()>> {
        let had_ended = self.session.has_ended();
        let may_come = self.seat.as_ref().map_or(Ok(()), Seat::check_sender_may_come);
        if self.try_bind()? {
            return Ok(Some(()));
        }
        if had_ended {
            Err(self.session.error())
        } else {
            self.session.core.reactor.check().and(may_come).map(|()| None)
        }
    }

    #[cold]
    fn bind(&mut self) -> Result<()> {
        let (session, tag) = (self.session.clone(), self.terms.tag);
        session.core.wait(|| format!("{} to open channel {tag}", session.name()), || self.poll_bind())
    }

    #[inline(always)]
    fn next(&mut self) -> Result<(&mut Ring, Place)> {
        let ring = self.ring.as_ref().filter(|ring| ring.is_mapped && ring.inbound.epoch.is_current());
        match ring.and_then(|ring| ring.reader.spin(ring.inbound.spec.dtype.size())) {
            Some(place) => Ok((self.ring.as_mut().expect("it is bound"), place)),
            None => self.wait(),
        }
    }

    #[inline(never)]
    fn wait(&mut self) -> Result<(&mut Ring, Place)> {
        loop {
            if self.ring.is_none() {
                self.bind()?;
            }
            match self.ring.as_mut().expect("it is bound").wait(&self.session, self.seat.as_ref()) {
                Ok(place) => return Ok((self.ring.as_mut().expect("it is bound"), place)),
                Err(error) => self.unbind_if_unused(error)?,
            }
        }
    }

    fn try_next(&mut self, drives: bool) -> Result<Option<(&mut Ring, Place)>> {
        self.session.core.reactor.epoch.check()?;
        if self.ring.is_none() {
            self.poll_bind()?;
        }
        match self.ring.as_mut().map_or(Ok(None), |ring| ring.poll(&self.session, drives)) {
            Ok(place) => Ok(self.ring.as_mut().zip(place)),
            Err(error) => self.unbind_if_unused(error).map(|()| None),
        }
    }

    /// A `connect_tx` that timed out must have no effect, though its ring may have been made and taken by then.
    #[cold]
    fn unbind_if_unused(&mut self, error: Error) -> Result<()> {
        let is_unused =
            |ring: &Ring| ring.inbound.epoch.is_current() && ring.inbound.closed.get() == Some(&Closing::Unused);
        if !self.ring.as_ref().is_some_and(is_unused) {
            return Err(error);
        }
        self.ring = None;
        self.claim.forget_ring();
        Ok(())
    }
}

#[inline(always)]
fn peek(session: &Session, inbound: &Inbound, reader: &Reader, is_mapped: bool) -> Result<Option<Place>> {
    // The bytes of a remote write may land in any order, so only its notification says that a header is whole.
    if !is_mapped && inbound.entry.counters.get(0) <= reader.consumed() {
        return Ok(None);
    }
    match reader.peek() {
        Ok(None) if is_mapped => Ok(None),
        Ok(Some(place)) if place.len & (inbound.spec.dtype.size() - 1) == 0 => Ok(Some(place)),
        _ => Err(session.violated("it wrote a malformed message header")),
    }
}

fn peek_or_end(session: &Session, inbound: &Inbound, reader: &Reader, is_mapped: bool) -> Result<Option<Place>> {
    let (had_ended, closed) = (session.has_ended(), inbound.closed.get().copied());
    let place = peek(session, inbound, reader, is_mapped)?;
    if place.is_some() || !had_ended && closed.is_none() {
        return Ok(place);
    }
    session.core.reactor.check()?;
    let (tag, error) = (inbound.spec.tag, session.error());
    Err(match (closed, &error) {
        (Some(Closing::Failed | Closing::Unused), _) => {
            session.loss(format!("its end of channel {tag} failed in the middle of a write"))
        }
        (None, Error::PeerLost { .. }) if !session.left_in_order() => error,
        (None, Error::Closed(_)) => error,
        _ => Error::Closed(format!("{} has closed channel {tag}", session.name())),
    })
}

fn return_credit(inbound: &Inbound, reader: &mut Reader, counters: Option<&Table>) {
    let (slot, owed) = (inbound.spec.credit_slot, reader.owed());
    if owed == 0 {
        return;
    }
    if let Some(counters) = counters {
        reader.publish_credit();
        counters.event(slot).wake();
    } else if lock(&inbound.endpoint).as_mut().is_some_and(|endpoint| !endpoint.send_credit(slot, owed)) {
        // The next read tries again, before it sleeps.
        return;
    }
    reader.credit_sent();
}

impl Ring {
    #[inline]
    fn wait(&mut self, session: &Session, seat: Option<&Seat>) -> Result<Place> {
        let Self { inbound, reader, is_mapped, counters } = self;
        let how = if *is_mapped { Wait::Spin } else { Wait::Drive };
        let what = || format!("a message on channel {} from {}", inbound.spec.tag, session.name());
        session.core.reactor.wait(how, inbound.entry.counters.event(), what, |last| match last {
            false => peek(session, inbound, reader, *is_mapped),
            true => {
                return_credit(inbound, reader, counters.as_deref());
                let place = peek_or_end(session, inbound, reader, *is_mapped)?;
                // The program's own channels outlast a job once they are connected.
                match seat.filter(|seat| place.is_none() && seat.scope.part.is_some()) {
                    Some(seat) => session.core.reactor.check().and(seat.check_open()).map(|()| None),
                    None => Ok(place),
                }
            }
        })
    }

    #[cold]
    fn too_large(&self, bytes: usize, room: usize) -> Error {
        let size = self.inbound.spec.dtype.size();
        Error::MessageTooLarge { len: bytes / size, capacity: room / size }
    }

    fn poll(&mut self, session: &Session, drives: bool) -> Result<Option<Place>> {
        if !self.is_mapped && peek(session, &self.inbound, &self.reader, false)?.is_none() {
            self.return_credit_if_due();
            if drives {
                session.core.reactor.drive();
            }
        }
        peek_or_end(session, &self.inbound, &self.reader, self.is_mapped)
    }

    #[inline(always)]
    fn copy_out(&mut self, place: &Place, into: SpanMut<'_>, size: usize) -> Result<usize> {
        if place.len > into.len() {
            return Err(self.too_large(place.len, into.len()));
        }
        into.copy_from(self.reader.span(place));
        self.consume(place);
        Ok(place.len / size)
    }

    #[inline(always)]
    fn consume(&mut self, place: &Place) {
        self.reader.consume(place);
        self.return_credit_if_due();
    }

    #[inline]
    fn return_credit_if_due(&mut self) {
        if self.reader.credit_is_due() && self.inbound.epoch.is_current() {
            return_credit(&self.inbound, &mut self.reader, self.counters.as_deref());
        }
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.end.terms).finish()
    }
}

/// A message in place. Its bytes stay as they are until it is dropped, even if the channel closes or the peer dies.
pub struct ReadGuard<'a, T> {
    ring: &'a mut Ring,
    place: Place,
    element: PhantomData<T>,
}

impl<T> ReadGuard<'_, T> {
    /// Leaves the message in the channel, to be read again.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl<T: Element> Deref for ReadGuard<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.ring.reader.view(&self.place))
    }
}

impl<T> Drop for ReadGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.ring.consume(&self.place);
    }
}

impl<T> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReadGuard({} bytes)", self.place.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::QueueHandle;
    use crate::{Config, Node, Transport};

    /// Opens a ring, lets `receiver` take it, and then gives it up as a `connect_tx` does when it times out.
    fn fail_to_connect(peer: &Peer, receiver: &mut Receiver<u8>) -> Result<()> {
        let terms @ Terms { tag, dtype, capacity } = receiver.end.terms;
        let spec = RingSpec { tag, dtype, capacity, credit_slot: 0, scope: None, role: peer.role };
        let (mut handle, _ring) = QueueHandle::open_ring(&peer.session, spec, terms.layout()?.bytes())?;
        assert!(receiver.try_peek()?.is_none() && receiver.end.ring.is_some());
        handle.stop(Error::Closed(String::new()), Closing::Unused);
        Ok(())
    }

    fn with_each_transport(test: impl Fn(&Peer) -> Result<()>) -> Result<()> {
        [Transport::Shm, Transport::Tcp].into_iter().try_for_each(|transport| {
            let node = Node::listen_with("127.0.0.1:0", &Config { transport: Some(transport), ..Config::default() })?;
            test(&node.connect(node.address())?)
        })
    }

    #[test]
    fn a_receiver_keeps_its_place_in_line_through_a_failed_connect() -> Result<()> {
        with_each_transport(|peer| {
            let (mut first, mut second) = (peer.connect_rx::<u8>(1, 1)?, peer.connect_rx::<u8>(1, 1)?);
            fail_to_connect(peer, &mut first)?;
            (1..=2).try_for_each(|number| peer.connect_tx::<u8>(1, 1)?.write_remote(&[number]))?;
            assert_eq!((second.peek()?[0], first.peek()?[0]), (2, 1));
            Ok(())
        })
    }

    #[test]
    fn a_receiver_dropped_after_a_failed_connect_leaves_the_line() -> Result<()> {
        with_each_transport(|peer| {
            let (mut first, mut second) = (peer.connect_rx::<u8>(1, 1)?, peer.connect_rx::<u8>(1, 1)?);
            fail_to_connect(peer, &mut first)?;
            peer.connect_tx::<u8>(1, 1)?.write_remote(&[1])?;
            drop(first);
            assert_eq!(second.try_peek()?.as_deref(), Some(&[1][..]));
            Ok(())
        })
    }
}
