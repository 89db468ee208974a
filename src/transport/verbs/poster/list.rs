//! A list as a chain of work requests, with a doorbell for each batch and few signals.

use super::{CHUNK, Poster, Registered, SIGNAL_FROM, immediate, opcode, until};
use crate::transport::verbs::send_queue::SendQueue;
use crate::transport::{Action, Operation, Posted, Progress, Runs, Step};

impl Poster {
    pub(super) fn list(&mut self, operation: &Operation<'_>, runs: &Runs, progress: &mut Progress) -> Step<Posted> {
        if let Action::Read { .. } = operation.action {
            self.begin_read(progress);
        }
        let was_holding = self.queue.is_holding();
        self.queue.hold(true);
        let chained = self.chain(operation, runs, progress);
        self.queue.hold(was_holding);
        if chained?.is_none() {
            return Ok(None);
        }
        match (operation.action, operation.local_key()) {
            (_, Some(_)) => Ok(Some(until(self.queue.posted))),
            (Action::Read { into }, None) => self.finish_bounced_read(into, progress),
            (_, None) => Ok(Some(Posted::Done)),
        }
    }

    fn chain(&mut self, operation: &Operation<'_>, runs: &Runs, progress: &mut Progress) -> Step<()> {
        let is_read = matches!(operation.action, Action::Read { .. });
        let post_runs =
            if is_read { SendQueue::post_runs::<{ opcode::READ }> } else { SendQueue::post_runs::<{ opcode::WRITE }> };
        let (local, remote) = (operation.action.local(), self.remote(operation, 0));
        let immediate = match operation.action {
            Action::Write { notify, .. } => immediate(operation.target, notify),
            _ => None,
        };
        let slots = self.slots_for(immediate, runs.last().map_or(0, |run| run.len));
        // Otherwise each run is checked, cut up or copied by itself.
        let in_place = operation.local_key().filter(|_| runs.all_fit(local.len(), self.max_message));
        while progress.runs < runs.len() {
            if let Some(key) = in_place {
                // The last run is signalled, and may notify.
                let quiet = &runs[progress.runs..runs.len() - 1];
                let count = post_runs(&mut self.queue, Registered::new(local, key), remote, quiet);
                progress.runs += count;
                progress.accepted |= count > 0;
                if is_read && count > 0 {
                    self.last_read = self.queue.posted;
                }
            }
            if !self.queue.has_room(slots)? || self.post_piece(operation, remote, runs, progress)?.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    /// Posts one work request, for as much of the next run as that can carry.
    fn post_piece(
        &mut self,
        operation: &Operation<'_>,
        (base, remote_key): (u64, u32),
        runs: &Runs,
        progress: &mut Progress,
    ) -> Step<()> {
        let run = runs[progress.runs];
        let near = run.near + progress.done;
        let key = operation.local_key();
        let most = if key.is_some() { self.max_message } else { self.max_message.min(CHUNK) };
        let piece = operation.action.local().part(near, most.min(run.len - progress.done));
        let local = match (key, operation.action) {
            (Some(key), _) => Some(Registered::new(piece, key)),
            (None, Action::Read { into }) => self.bounce(piece.len(), None, Some((into, near)))?,
            (None, _) => self.bounce(piece.len(), Some(piece), None)?,
        };
        let Some(local) = local else { return Ok(None) };
        let remote = (base.wrapping_add((run.far + progress.done) as u64), remote_key);
        progress.accepted = true;
        progress.done += piece.len();
        if progress.done == run.len {
            progress.runs += 1;
            progress.done = 0;
        }
        let is_last = progress.runs == runs.len();
        let signals = is_last || key.is_none() && piece.len() >= SIGNAL_FROM;
        if let Action::Write { notify, .. } = operation.action {
            self.commit_write(signals, local, remote, immediate(operation.target, notify.filter(|_| is_last)));
        } else {
            let signal = self.queue.signal(signals);
            self.queue.stage(opcode::READ, signal, local, remote);
            self.last_read = self.queue.posted;
            self.queue.commit();
        }
        Ok(Some(()))
    }
}
