//! Operations on memory that is mapped here.

use std::sync::Arc;

use crate::memory::{Span, SpanMut, Stores};
use crate::registry::{Entry, Table};
use crate::transport::{
    Action, Atomics, Capabilities, CompletionPoint, Fault, Operation, Ordering, Path, Posted, Progress, Run, Runs,
    Step, Target,
};

const RUNS_AHEAD: usize = 2;

/// A path over shared memory. It has no far end and nothing in flight: the mappings are the targets' own.
pub(crate) struct Poster {
    /// The peer's.
    counters: Arc<Table>,
    posted: u64,
}

impl Poster {
    pub(super) fn new(counters: Arc<Table>) -> Self {
        Self { counters, posted: 0 }
    }

    fn copy_list(&mut self, action: Action<'_>, target: &Target, offset: usize, runs: &Runs) -> Option<Posted> {
        let mapping = target.mapping.as_ref()?;
        let mut notify = None;
        match action {
            Action::Write { from, notify: counter } => {
                copy_runs(from, mapping.span_mut()?, runs, |run| (run.near, offset + run.far))?;
                notify = counter;
            }
            Action::Read { into } => copy_runs(mapping.span(), into, runs, |run| (offset + run.far, run.near))?,
            Action::Atomic(_) => {}
        }
        self.try_post(Action::Write { from: Span::EMPTY, notify }, None, target, 0)
    }
}

/// `places` gives a run's offsets in `from` and in `into`. It stops at a run that lies outside either.
fn copy_runs(from: Span<'_>, into: SpanMut<'_>, runs: &Runs, places: impl Fn(&Run) -> (usize, usize)) -> Option<()> {
    Stores::scope(runs.is_part_of_huge || Stores::should_stream(runs.bytes()), |stores| {
        for (index, run) in runs.iter().enumerate() {
            // Scattered blocks miss the cache, so both ends of one are fetched while earlier ones are copied.
            if let Some(ahead) = runs.get(index + RUNS_AHEAD) {
                let (source, destination) = places(ahead);
                from.prefetch(source, ahead.len);
                stores.prefetch(into, destination, ahead.len);
            }
            let (source, destination) = places(run);
            stores.copy(from.get(source, run.len)?, into.get(destination, run.len)?);
        }
        Some(())
    })
}

impl Path for Poster {
    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            ordering: Ordering::Immediate,
            needs_mapping: true,
            atomics: &[Atomics::Cpu],
            carries_notices: false,
            longest_held: 0,
        }
    }

    #[inline(always)]
    fn try_post(&mut self, action: Action<'_>, _: Option<&Entry>, target: &Target, offset: usize) -> Option<Posted> {
        let mut posted = Posted::Done;
        match action {
            Action::Write { from, notify } => {
                if from.len() > 0 {
                    target.mapping.as_ref()?.span_mut()?.get(offset, from.len())?.copy_from(from);
                }
                if let Some(counter) = notify {
                    self.counters.add(target.keys.first_counter.wrapping_add(counter), 1);
                }
            }
            Action::Read { into } if into.len() == 0 => {}
            Action::Read { into } => into.copy_from(target.mapping.as_ref()?.span().get(offset, into.len())?),
            Action::Atomic(atomic) => {
                let word = target.mapping.as_ref()?.span_mut()?.word(offset)?;
                posted = Posted::Value(atomic.apply(word));
            }
        }
        self.posted += 1;
        Some(posted)
    }

    fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Posted> {
        progress.accepted = true;
        let Operation { action, target, offset, .. } = *operation;
        let posted = match operation.runs {
            Some(runs) => self.copy_list(action, target, offset, runs),
            None => self.try_post(action, None, target, offset),
        };
        match posted {
            Some(posted) => Ok(Some(posted)),
            None => Err(Fault::Broken(format!("it described {:?} wrongly", operation.target.name))),
        }
    }

    fn posted(&self) -> u64 {
        self.posted
    }

    fn has_room(&mut self, _: usize) -> Result<bool, Fault> {
        Ok(true)
    }

    #[inline]
    fn hold(&mut self, _: bool) {}

    fn flush(&mut self) -> Step<Posted> {
        // Nothing else takes our stores out of this core's buffer before the caller's next load.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(Some(Posted::Done))
    }

    fn poll(&mut self, _: CompletionPoint) -> Step<()> {
        Ok(Some(()))
    }

    fn arm(&mut self) {}

    fn check(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn cut(&mut self, _: Option<CompletionPoint>) -> bool {
        true
    }
}
