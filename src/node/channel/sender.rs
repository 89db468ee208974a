//! The sending end of a channel.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Terms;
use crate::control::message::RingSpec;
use crate::control::{OpenedRing, QueueHandle};
use crate::error::{Error, Result};
use crate::memory::{Extent, Span, SpanMut};
use crate::node::{Life, Peer, Source};
use crate::protocol::QueueState;
use crate::protocol::channel::ring::{self, HEADER, INLINE, LINE, Layout, Place, Writer};
use crate::reactor::Wait;
use crate::registry::{DType, Element, Entry, Table};
use crate::sys::{finally, on_unwind};
use crate::transport::Target;

/// Up to this size a payload and its header go to the transport together.
const BATCHED: usize = 64 << 10;
/// From this size it pays to send a segment from where it is and wait, instead of copying it.
const IN_PLACE: usize = 256 << 10;

/// The sending end of a channel. Messages arrive once, whole, in order, with their length.
///
/// At least one full message is buffered without the reader; beyond what the ring holds, a write waits. Dropping it
/// [closes](Self::close) it, for as long as the peer is taking delivery, up to the node's time-out.
///
/// A write that succeeded is delivered while both nodes live, and one that timed out or was interrupted is not.
///
/// ```
/// # let node = farwrite::Node::listen("127.0.0.1:0")?;
/// # let peer = node.connect(node.address())?;
/// let mut tx = peer.connect_tx::<u32>(7, 16)?;
/// tx.write_remote(&[1, 2, 3])?;
/// let mut message = tx.reserve(2)?;
/// message.fill(9);
/// message.commit()?;
///
/// let mut rx = peer.connect_rx::<u32>(7, 16)?;
/// let mut buffer = [0; 16];
/// assert_eq!(rx.read_remote(&mut buffer)?, 3);
/// assert_eq!(*rx.peek()?, [9, 9]);
/// # Ok::<(), farwrite::Error>(())
/// ```
pub struct Sender<T> {
    end: End,
    element: PhantomData<T>,
}

struct End {
    handle: QueueHandle,
    terms: Terms,
    layout: Layout,
    writer: Writer,
    ring: OpenedRing,
    /// Over shm, the receiver's table, for its event.
    counters: Option<Arc<Table>>,
    /// Otherwise, a local copy of the ring for guards to fill, made when first needed.
    mirror: Option<Arc<Entry>>,
    _life: Arc<Life>,
}

impl<T: Element> Sender<T> {
    pub(in crate::node) fn connect(peer: &Peer, dtype: DType, tag: u64, capacity: usize) -> Result<Self> {
        let terms = Terms { tag, dtype, capacity };
        let layout = terms.layout()?;
        let spec = RingSpec { tag, dtype, capacity, credit_slot: 0, scope: peer.scope(), role: peer.role };
        let (handle, ring) = QueueHandle::open_ring(&peer.session, spec, layout.bytes())?;
        let counters = ring.target.mapping.as_ref().map(|_| peer.session.counters()).transpose()?;
        let end = End {
            handle,
            terms,
            layout,
            writer: Writer::new(layout),
            ring,
            counters,
            mirror: None,
            _life: peer.life.clone(),
        };
        Ok(Self { end, element: PhantomData })
    }

    /// The length of the largest message.
    pub fn capacity(&self) -> usize {
        self.end.terms.bytes() / size_of::<T>()
    }

    /// Sends a message, and waits for room if the ring is full. The source may be reused when this returns.
    #[inline(always)]
    #[doc(alias("GaspiEx::writeRemote", "writeRemote"))]
    pub fn write_remote<'a>(&mut self, message: impl Source<'a, T>) -> Result<()> {
        let from = message.readable()?;
        if from.span.len() <= INLINE && self.end.send_inline_now(from.span) {
            return Ok(());
        }
        let place = self.end.wait_for_room(from.span.len())?;
        self.end.send(&place, from.span, from.entry)
    }

    /// As [`write_remote`](Self::write_remote), but returns false, with nothing sent, if it would have to wait.
    pub fn try_write_remote<'a>(&mut self, message: impl Source<'a, T>) -> Result<bool> {
        let from = message.readable()?.span;
        let Some(guard) = self.try_reserve(from.len() / size_of::<T>())? else { return Ok(false) };
        guard.place.fill(guard.end.memory(), from);
        guard.commit().map(|()| true)
    }

    /// Waits for room for `len` elements, to be filled in place and then [committed](WriteGuard::commit).
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<WriteGuard<'_, T>> {
        let place = self.end.wait_for_room(len.saturating_mul(size_of::<T>()))?;
        self.guard(place)
    }

    /// As [`reserve`](Self::reserve), without waiting. The guard's commit does not wait either.
    pub fn try_reserve(&mut self, len: usize) -> Result<Option<WriteGuard<'_, T>>> {
        let (end, bytes) = (&mut self.end, len.saturating_mul(size_of::<T>()));
        end.check(bytes)?;
        if end.counters.is_none() && end.handle.poll(|link| link.has_room(bytes).map(Some))? != Some(true) {
            return Ok(None);
        }
        room(&mut end.writer, &end.ring, bytes).map(|place| self.guard(place)).transpose()
    }

    #[inline]
    fn guard(&mut self, place: Place) -> Result<WriteGuard<'_, T>> {
        self.end.ensure_memory()?;
        Ok(WriteGuard { end: &mut self.end, place, element: PhantomData })
    }

    /// Waits until every message has reached the receiving node, not its reader, and ends the channel.
    ///
    /// After a time-out it can be called again. The reader gets [`Error::Closed`] after the last message.
    pub fn close(&mut self) -> Result<()> {
        self.end.handle.close()
    }

    #[cfg(feature = "train")]
    pub(crate) fn is_reader_gone(&self) -> bool {
        self.end.handle.is_reader_gone()
    }

    /// Drops it without waiting for the peer. What was written is still delivered.
    pub(crate) fn close_in_background(mut self) {
        self.end.handle.close_in_background();
    }
}

#[inline(always)]
fn room(writer: &mut Writer, ring: &OpenedRing, bytes: usize) -> Option<Place> {
    writer.reserve(bytes, || {
        ring.target.mapping.as_ref().map_or_else(|| ring.credit.counters.get(0), ring::published_credit)
    })
}

#[inline(always)]
fn is_writable(handle: &QueueHandle) -> bool {
    handle.epoch.is_current() && !handle.is_reader_gone() && handle.session.is_open()
}

fn reader_gone(handle: &QueueHandle, tag: u64) -> Error {
    Error::Closed(format!("the receiver of channel {tag} at {} is closed", handle.session.name()))
}

impl End {
    /// Over shm, a message that fits its header's line, if nothing stands in its way. After false nothing has happened.
    #[inline(always)]
    fn send_inline_now(&mut self, message: Span<'_>) -> bool {
        let Self { handle, writer, ring, terms, counters, .. } = self;
        let (Some(shared), Some(counters)) = (&ring.target.mapping, counters) else { return false };
        if !(terms.takes(message.len()) && is_writable(handle)) {
            return false;
        }
        let Some(place) = room(writer, ring, message.len()) else { return false };
        let sent = handle.state.try_enter(
            #[inline(always)]
            |link| {
                let is_open = link.refusal().is_none();
                if is_open {
                    place.fill(shared, message);
                    place.publish(shared);
                    link.note_store(place.len);
                }
                is_open
            },
        ) == Some(true);
        if sent {
            writer.commit(&place);
            counters.event(ring.target.keys.first_counter).wake();
        }
        sent
    }

    #[inline]
    fn check(&mut self, bytes: usize) -> Result<()> {
        if self.terms.takes(bytes) && is_writable(&self.handle) {
            return self.handle.state.enter(|link| link.refusal().map_or(Ok(()), |refusal| Err(refusal.clone())));
        }
        Err(self.refusal(bytes))
    }

    #[cold]
    fn refusal(&self, bytes: usize) -> Error {
        let Terms { tag, dtype, capacity } = self.terms;
        if bytes > self.terms.bytes() {
            Error::MessageTooLarge { len: bytes.div_ceil(dtype.size()), capacity }
        } else if !bytes.is_multiple_of(dtype.size()) {
            Error::InvalidArgument(format!("{bytes} bytes are not a whole number of {dtype} elements"))
        } else if self.handle.is_reader_gone() && self.handle.epoch.is_current() {
            reader_gone(&self.handle, tag)
        } else {
            self.handle.session.error()
        }
    }

    fn wait_for_room(&mut self, bytes: usize) -> Result<Place> {
        self.check(bytes)?;
        room(&mut self.writer, &self.ring, bytes).map_or_else(|| self.stall(bytes), Ok)
    }

    #[inline(never)]
    fn stall(&mut self, bytes: usize) -> Result<Place> {
        self.handle.state.enter(|link| link.stats.stalls += 1);
        let Self { handle, writer, ring, terms, .. } = self;
        let how = if ring.target.mapping.is_some() { Wait::Spin } else { Wait::Drive };
        let session = handle.session.clone();
        let what = || format!("{} to read from channel {}", session.name(), terms.tag);
        let place = session.core.reactor.wait(how, ring.credit.counters.event(), what, |last| {
            if last && handle.is_reader_gone() {
                return Err(reader_gone(handle, terms.tag));
            }
            if last {
                // No credit will come for messages that a failed path did not deliver.
                handle.poll(QueueState::check_paths)?;
                session.check()?;
            }
            Ok(room(writer, ring, bytes))
        });
        place.inspect_err(|error| handle.count_error(error))
    }

    fn ensure_memory(&mut self) -> Result<()> {
        if self.counters.is_none() && self.mirror.is_none() {
            let mirror =
                self.handle.session.core.registry.unnamed(&self.ring.target.name, Extent::new(self.layout.bytes())?)?;
            self.handle.state.enter(|link| link.keep(mirror.clone()));
            self.mirror = Some(mirror);
        }
        Ok(())
    }

    #[inline]
    fn memory(&self) -> &Extent {
        memory(&self.ring, &self.mirror)
    }

    fn send(&mut self, place: &Place, message: Span<'_>, entry: Option<&Entry>) -> Result<()> {
        if let Some(shared) = &self.ring.target.mapping {
            self.writer.fill_shared(shared, place, message);
            return self.publish(place);
        }
        let user = self.handle.user;
        let entry = entry.filter(|entry| place.len >= IN_PLACE && entry.mark(user).is_ok());
        self.post(place, Payload { span: message, entry, must_leave: entry.is_some() })
    }

    #[inline]
    fn publish(&mut self, place: &Place) -> Result<()> {
        let shared = memory(&self.ring, &self.mirror);
        self.handle.state.enter(|link| {
            link.refusal().map_or(Ok(()), |refusal| Err(refusal.clone()))?;
            place.publish(shared);
            link.note_store(place.len);
            Ok::<_, Error>(())
        })?;
        self.writer.commit(place);
        self.counters.as_ref().inspect(|counters| counters.event(self.ring.target.keys.first_counter).wake());
        Ok(())
    }

    fn post(&mut self, place: &Place, payload: Payload<'_>) -> Result<()> {
        let (handle, target) = (&mut self.handle, &self.ring.target);
        // A time-out has no effect here, but between a message's two writes it would fail the channel.
        let has_room = |link: &mut QueueState| Ok(link.has_room(place.len)?.then_some(()));
        if place.len > INLINE && handle.poll(has_room)?.is_none() {
            handle.state.enter(|link| link.stats.stalls += 1);
            handle.until(&|| "room for a message".into(), has_room)?;
        }
        // After an unwind the message may have left, and the next one would overwrite it under its reader's guard.
        let fail = |handle: &mut QueueHandle| drop(handle.give_up(Error::Interrupted, None));
        on_unwind(handle, |handle| write_message(handle, target, place, payload), fail)?;
        self.writer.commit(place);
        handle.state.enter(|link| {
            link.stats.bytes -= HEADER as u64;
            link.stats.operations -= u64::from(place.len > INLINE);
        });
        Ok(())
    }
}

/// A message on its way to a ring that is not mapped here.
#[derive(Clone, Copy)]
struct Payload<'a> {
    span: Span<'a>,
    entry: Option<&'a Entry>,
    /// It is sent from the caller's segment, which may change once the write has returned.
    must_leave: bool,
}

/// The last of a message's writes notifies, so one that is given up is never seen.
fn write_message(handle: &mut QueueHandle, target: &Target, place: &Place, payload: Payload<'_>) -> Result<()> {
    let mut line = [0; LINE];
    line[..HEADER].copy_from_slice(&place.header.to_ne_bytes());
    if place.len <= INLINE {
        SpanMut::new(&mut line[HEADER..]).copy_from(payload.span);
        return handle.write(Span::new(&line[..HEADER + place.len]), None, target, place.slot, Some(0)).map(drop);
    }
    let header =
        |handle: &mut QueueHandle, notify| handle.write(Span::new(&line[..HEADER]), None, target, place.slot, notify);
    // A payload that cannot be held back goes second, and takes the header with it.
    let header_leads = handle.state.enter(|link| link.capabilities().is_some_and(|path| place.len > path.longest_held));
    handle.set_holding(header_leads || place.len <= BATCHED);
    let written = match header_leads {
        true => header(handle, None).and_then(|_| write_payload(handle, target, place, payload, Some(0))),
        false => write_payload(handle, target, place, payload, None).and_then(|()| match header(handle, Some(0)) {
            // The next message takes this one's place, and could be overtaken by the payload that went ahead.
            // But a session that is leaving sends none, and must still deliver the earlier ones.
            Err(error) if handle.session.is_open() => handle.give_up(error, None),
            outcome => outcome.map(drop),
        }),
    };
    handle.set_holding(false);
    written
}

fn write_payload(
    handle: &mut QueueHandle,
    target: &Target,
    place: &Place,
    payload: Payload<'_>,
    notify: Option<u32>,
) -> Result<()> {
    let mark = handle.write(payload.span, payload.entry, target, place.payload, notify)?;
    if !payload.must_leave {
        return Ok(());
    }
    finally(
        handle,
        |handle| handle.until(&|| "a message to leave".into(), |link| link.poll(mark)),
        |handle, left| left.or_else(|error| handle.give_up(error, Some(mark))),
    )
}

#[inline]
fn memory<'a>(ring: &'a OpenedRing, mirror: &'a Option<Arc<Entry>>) -> &'a Extent {
    ring.target.mapping.as_ref().or(mirror.as_ref().map(|mirror| &mirror.extent)).expect("a guard has its memory")
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.end.terms).finish()
    }
}

/// A message being filled in place. It starts with unspecified values, and is abandoned unless it is committed.
#[must_use = "nothing is sent until the guard is committed"]
pub struct WriteGuard<'a, T> {
    end: &'a mut End,
    place: Place,
    element: PhantomData<T>,
}

impl<T> WriteGuard<'_, T> {
    /// Sends the message.
    #[inline]
    pub fn commit(self) -> Result<()> {
        let Self { end, place, .. } = self;
        end.check(place.len)?;
        match end.mirror.clone() {
            // The place is not reused before its credit is back, which is after the message has left.
            Some(mirror) => {
                let span = mirror.extent.span().part(place.payload, place.len);
                end.post(&place, Payload { span, entry: Some(&mirror), must_leave: false })
            }
            None => end.publish(&place),
        }
    }
}

impl<T: Element> Deref for WriteGuard<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.end.writer.view(self.end.memory(), &self.place))
    }
}

impl<T: Element> DerefMut for WriteGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let End { writer, ring, mirror, .. } = &mut *self.end;
        bytemuck::cast_slice_mut(writer.view_mut(memory(ring, mirror), &self.place))
    }
}

impl<T> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WriteGuard({} bytes)", self.place.len)
    }
}
