//! Sending a message as remote writes, and waiting where those must.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{Extent, Span, SpanMut};
use crate::node::queue::QueueHandle;
use crate::protocol::channel::Writes;
use crate::protocol::channel::ring::{HEADER, INLINE, LINE, Place};
use crate::registry::Entry;
use crate::sys::{finally, on_unwind};
use crate::transport::Target;

/// From this size it pays to send a segment from where it is and wait, instead of copying it.
const IN_PLACE: usize = 256 << 10;
/// The ring's one counter.
const NOTIFY: Option<u32> = Some(0);

/// What a sender has of a ring that it reaches through its queue.
pub(super) struct WrittenSender {
    ring: Arc<Target>,
    /// A local copy of the ring for guards to fill, made when the first is asked for.
    mirror: Option<Arc<Entry>>,
}

#[derive(Clone, Copy)]
struct Payload<'a> {
    span: Span<'a>,
    /// The segment that it is sent from, if it is not copied.
    entry: Option<&'a Entry>,
    /// That segment is the caller's, who may change it once the write has returned.
    must_leave: bool,
}

impl WrittenSender {
    pub fn new(ring: Arc<Target>) -> Self {
        Self { ring, mirror: None }
    }

    pub fn make_mirror(&mut self, queue: &mut QueueHandle) -> Result<()> {
        if self.mirror.is_none() {
            let memory = Extent::new(self.ring.meta.bytes)?;
            let mirror = queue.session.context.registry.unnamed(&self.ring.name, memory)?;
            queue.enter(|state| state.keep(mirror.clone()));
            self.mirror = Some(mirror);
        }
        Ok(())
    }

    #[inline]
    pub fn mirror(&self) -> &Extent {
        &self.mirror.as_ref().expect("a guard has its memory").extent
    }

    pub fn send(&self, queue: &mut QueueHandle, place: &Place, span: Span<'_>, entry: Option<&Entry>) -> Result<()> {
        let entry = entry.filter(|entry| place.len >= IN_PLACE && entry.mark(queue.session.user).is_ok());
        self.post(queue, place, Payload { span, entry, must_leave: entry.is_some() })
    }

    /// The place is not used again before its credit is back, which is after the message has left.
    pub fn send_from_mirror(&self, queue: &mut QueueHandle, place: &Place) -> Result<()> {
        let span = self.mirror().span().part(place.payload, place.len);
        self.post(queue, place, Payload { span, entry: self.mirror.as_deref(), must_leave: false })
    }

    fn post(&self, queue: &mut QueueHandle, place: &Place, payload: Payload<'_>) -> Result<()> {
        let has_two_writes = place.len > INLINE;
        // A time-out has no effect here, but between a message's two writes it would fail the channel.
        if has_two_writes && !has_room(queue, place.len)? {
            queue.enter(|state| state.stats.stalls += 1);
            queue.until(&|| "room for a message".into(), |state| Ok(state.has_room(place.len)?.then_some(())))?;
        }
        // After an unwind the message may have left, and the next one would overwrite it under its reader's guard.
        let fail = |queue: &mut QueueHandle| drop(queue.give_up(Error::Interrupted, None));
        on_unwind(queue, |queue| self.write_message(queue, place, payload), fail)?;
        // The statistics count a message and its payload, not the writes that carried them.
        queue.enter(|state| {
            state.stats.bytes -= HEADER as u64;
            state.stats.operations -= u64::from(has_two_writes);
        });
        Ok(())
    }

    fn write_message(&self, queue: &mut QueueHandle, place: &Place, payload: Payload<'_>) -> Result<()> {
        let path = queue.enter(|state| state.capabilities());
        let written = match Writes::of(place.len, path) {
            Writes::Line => return self.write_line(queue, place, payload.span, NOTIFY),
            Writes::HeaderFirst => {
                queue.set_holding(true);
                self.write_header_first(queue, place, payload)
            }
            Writes::PayloadFirst { is_held } => {
                queue.set_holding(is_held);
                self.write_payload_first(queue, place, payload)
            }
        };
        queue.set_holding(false);
        written
    }

    fn write_header_first(&self, queue: &mut QueueHandle, place: &Place, payload: Payload<'_>) -> Result<()> {
        self.write_line(queue, place, Span::EMPTY, None)?;
        self.write_payload(queue, place, payload, NOTIFY)
    }

    fn write_payload_first(&self, queue: &mut QueueHandle, place: &Place, payload: Payload<'_>) -> Result<()> {
        self.write_payload(queue, place, payload, None)?;
        match self.write_line(queue, place, Span::EMPTY, NOTIFY) {
            // The next message takes this one's place, and could be overtaken by the payload that went ahead.
            // But a session that is leaving sends none, and must still deliver the earlier ones.
            Err(error) if queue.session.is_open() => queue.give_up(error, None).map(drop),
            outcome => outcome,
        }
    }

    /// Writes the header, and `rest` after it.
    fn write_line(&self, queue: &mut QueueHandle, place: &Place, rest: Span<'_>, notify: Option<u32>) -> Result<()> {
        let mut line = [0; LINE];
        line[..HEADER].copy_from_slice(&place.header.to_ne_bytes());
        SpanMut::new(&mut line[HEADER..]).copy_from(rest);
        queue.write(Span::new(&line[..HEADER + rest.len()]), None, &self.ring, place.slot, notify)?;
        Ok(())
    }

    fn write_payload(
        &self,
        queue: &mut QueueHandle,
        place: &Place,
        payload: Payload<'_>,
        notify: Option<u32>,
    ) -> Result<()> {
        let completion = queue.write(payload.span, payload.entry, &self.ring, place.payload, notify)?;
        if !payload.must_leave {
            return Ok(());
        }
        finally(
            queue,
            |queue| queue.until(&|| "a message to leave".into(), |state| state.poll(completion)),
            |queue, left| left.or_else(|error| queue.give_up(error, Some(completion)).map(drop)),
        )
    }
}

/// Whether the writes of a message of `len` bytes would be accepted now.
pub(super) fn has_room(queue: &mut QueueHandle, len: usize) -> Result<bool> {
    Ok(queue.poll(|state| state.has_room(len).map(Some))? == Some(true))
}
