//! Sending a notice after all that its queue has posted.
//!
//! On the primary path, or beside one whose operations are immediate, that is the order of the posts. Otherwise the
//! queue holds the notice until a flush of the primary path has covered it. Plain writes go on meanwhile.

use super::QueueState;
use crate::protocol::notice::{SendAccount, cost};
use crate::protocol::order::Which;
use crate::transport::{Fault, Ordering, Path, Step};

pub(super) struct HeldNotice {
    pub sequence: u64,
    data: Vec<u8>,
}

impl<P: Path> QueueState<P> {
    /// Whether a notice needs a fallback path that has not been attached.
    pub fn lacks_path_for_notices(&self) -> bool {
        self.lacks_fallback() && self.capabilities().is_some_and(|primary| !primary.carries_notices)
    }

    /// Accepts a notice for which there is room and credit. After `None` it has had no effect.
    pub fn post_notice(&mut self, data: &[u8], credit: &SendAccount) -> Step<()> {
        self.check_unsealed()?;
        if self.advance()?.is_none() {
            return Ok(None);
        }
        let primary = self.capabilities().ok_or_else(|| self.why_closed())?;
        let path = if primary.carries_notices { Which::Primary } else { Which::Fallback };
        let could_overtake = path == Which::Fallback
            && primary.ordering != Ordering::Immediate
            && self.path(Which::Primary)?.posted() != self.flushed_on_primary;
        let is_held = could_overtake || !self.held_notices.is_empty();
        let has_room = is_held || self.path(path)?.has_room(0)?;
        if !(has_room && credit.spend(data.len())) {
            return Ok(None);
        }
        self.notice_cost += cost(data.len());
        self.stats.count(data.len());
        if path == Which::Fallback {
            self.posted_elsewhere += 1;
            self.mark_fallback_busy();
        }
        if is_held {
            self.held_notices.push_back(HeldNotice { sequence: self.sequence(), data: data.to_vec() });
        } else {
            self.path(path)?.post_notice(data)?;
        }
        Ok(Some(()))
    }

    /// The cost of all the notices that it has accepted.
    pub fn notice_cost(&self) -> u64 {
        self.notice_cost
    }

    pub(super) fn holds_notice_up_to(&self, sequence: u64) -> bool {
        self.held_notices.front().is_some_and(|notice| notice.sequence <= sequence)
    }

    /// Sends those for which there is room. All that the primary path took up to `sequence` has landed.
    pub(super) fn send_held_notices(&mut self, sequence: u64) -> Result<(), Fault> {
        while self.holds_notice_up_to(sequence) && self.path(Which::Fallback)?.has_room(0)? {
            let notice = self.held_notices.pop_front().expect("it was just seen");
            self.path(Which::Fallback)?.post_notice(&notice.data)?;
        }
        Ok(())
    }
}
