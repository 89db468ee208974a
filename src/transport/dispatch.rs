//! Passes each call on an [`AnyPath`] to its transport.

use super::{Action, AnyPath, Capabilities, CompletionPoint, Fault, Operation, Path, Posted, Progress, Step, Target};
use crate::registry::Entry;

macro_rules! dispatch {
    ($any:ident.$($call:tt)+) => {
        match $any {
            AnyPath::Verbs(path) => path.$($call)+,
            AnyPath::Shm(path) => path.$($call)+,
            AnyPath::Stream(path) => path.$($call)+,
            AnyPath::Striped(path) => {
                std::hint::cold_path();
                path.$($call)+
            }
        }
    };
}

impl Path for AnyPath {
    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        dispatch!(self.capabilities())
    }

    #[inline(always)]
    fn try_post(
        &mut self,
        action: Action<'_>,
        entry: Option<&Entry>,
        target: &Target,
        offset: usize,
    ) -> Option<Posted> {
        dispatch!(self.try_post(action, entry, target, offset))
    }

    fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Posted> {
        dispatch!(self.post(operation, progress))
    }

    fn post_notice(&mut self, data: &[u8]) -> Result<(), Fault> {
        dispatch!(self.post_notice(data))
    }

    fn posted(&self) -> u64 {
        dispatch!(self.posted())
    }

    fn has_room(&mut self, len: usize) -> Result<bool, Fault> {
        dispatch!(self.has_room(len))
    }

    #[inline]
    fn hold(&mut self, holding: bool) {
        dispatch!(self.hold(holding));
    }

    fn flush(&mut self) -> Step<Posted> {
        dispatch!(self.flush())
    }

    fn poll(&mut self, point: CompletionPoint) -> Step<()> {
        dispatch!(self.poll(point))
    }

    fn arm(&mut self) {
        dispatch!(self.arm());
    }

    fn check(&mut self) -> Result<(), Fault> {
        dispatch!(self.check())
    }

    fn cut(&mut self, unsent: Option<CompletionPoint>) -> bool {
        dispatch!(self.cut(unsent))
    }
}
