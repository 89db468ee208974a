//! Paths that are as awkward as their contract allows: they have little room, read their sources late, place writes out
//! of order, and go on delivering after their near end has gone.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Dice;
use super::receiver::{Receiver, Signal};
use crate::memory::{Extent, Span};
use crate::registry::{Atomic, Entry};
use crate::transport::{
    Action, Capabilities, CompletionPoint, Fault, Local, Operation, Path, Posted, Progress, RailPath, Run, Step, Tally,
    Target,
};

enum Request {
    /// Its bytes are read when it leaves.
    Write {
        from: Option<Extent>,
        runs: Vec<Run>,
        bytes: Vec<u8>,
        signal: Option<Signal>,
    },
    Read {
        into: Extent,
        runs: Vec<Run>,
    },
    Flush,
}

enum Reply {
    Data { into: Extent, runs: Vec<Run>, bytes: Vec<u8> },
    Value(u64),
    Flushed,
    Alive,
    Credit(u64),
}

/// All that lies between the two ends of one path.
#[derive(Default)]
pub struct Wire {
    /// It is like a queue pair, and not like a stream.
    pub is_relaxed: bool,
    pub room: usize,
    unsent: VecDeque<Request>,
    requests: VecDeque<Request>,
    /// Writes that the far NIC has, and the far CPU cannot see yet.
    unplaced: Vec<(Vec<Run>, Vec<u8>)>,
    replies: VecDeque<Reply>,
    asked: u64,
    answered: u64,
    heard: u64,
    value: u64,
    /// Nothing gets through in this direction.
    pub is_cut: [bool; 2],
    pub is_broken: bool,
    pub near_is_gone: bool,
    pub far_is_gone: bool,
    pub near_tally: Arc<Tally>,
    pub far_tally: Arc<Tally>,
}

impl Wire {
    pub fn new(is_relaxed: bool, room: usize) -> Self {
        Self { is_relaxed, room, ..Self::default() }
    }

    pub fn send_credit(&mut self, amount: u64) {
        self.replies.push_back(Reply::Credit(amount));
    }

    /// Moves one thing one stage on. It returns the credit that has reached the sender, if anything has reached it.
    pub fn step(&mut self, dice: &mut Dice, receiver: &mut Receiver) -> Option<u64> {
        match dice.below(7) {
            0 | 1 => return self.transmit().then_some(0),
            2 | 3 if !self.is_cut[0] => self.execute(receiver),
            4 | 5 if !self.is_cut[1] => return self.answer(),
            6 if !self.unplaced.is_empty() => {
                let (runs, bytes) = self.unplaced.swap_remove(dice.below(self.unplaced.len()));
                receiver.place(&runs, &bytes);
            }
            _ => {}
        }
        None
    }

    fn transmit(&mut self) -> bool {
        let Some(mut request) = self.unsent.pop_front() else { return false };
        if let Request::Write { from, runs, bytes, .. } = &mut request
            && let Some(from) = from.take()
        {
            runs.iter().for_each(|run| from.span().part(run.near, run.len).append_to(bytes));
        }
        self.requests.push_back(request);
        true
    }

    pub fn execute(&mut self, receiver: &mut Receiver) {
        let Some(request) = self.requests.pop_front().filter(|_| !self.far_is_gone) else { return };
        let is_plain_write = matches!(request, Request::Write { signal: None, .. });
        if let Request::Write { runs, bytes, .. } = &request {
            self.unplaced.push((runs.clone(), bytes.clone()));
        }
        if !(is_plain_write && self.is_relaxed) {
            self.place_all(receiver);
        }
        let reply = match request {
            Request::Write { signal: None, .. } => Reply::Alive,
            Request::Write { signal: Some(signal), .. } => {
                self.far_tally.add(1);
                let old = receiver.signal(signal);
                old.inspect(|&old| self.far_tally.last_value.store(old, Relaxed)).map_or(Reply::Alive, Reply::Value)
            }
            Request::Read { into, runs } => Reply::Data { bytes: receiver.fetch(&runs), into, runs },
            Request::Flush => Reply::Flushed,
        };
        self.replies.push_back(reply);
    }

    pub fn place_all(&mut self, receiver: &mut Receiver) {
        while let Some((runs, bytes)) = self.unplaced.pop() {
            receiver.place(&runs, &bytes);
        }
    }

    fn answer(&mut self) -> Option<u64> {
        let reply = self.replies.pop_front().filter(|_| !self.near_is_gone)?;
        self.heard += 1;
        match reply {
            Reply::Alive => return Some(0),
            Reply::Credit(amount) => {
                self.near_tally.add(amount);
                return Some(amount);
            }
            Reply::Data { into, runs, bytes } => {
                let mut rest = &bytes[..];
                for run in runs {
                    let part = rest.split_off(..run.len).unwrap();
                    into.span_mut().unwrap().part(run.near, run.len).copy_from(Span::new(part));
                }
            }
            Reply::Value(value) => self.value = value,
            Reply::Flushed => {}
        }
        self.answered += 1;
        Some(0)
    }

    fn check(&self) -> Result<(), Fault> {
        if self.is_broken { Err(Fault::Broken("it broke".into())) } else { Ok(()) }
    }

    fn has_room(&self) -> Result<bool, Fault> {
        self.check().map(|()| self.unsent.len() < self.room)
    }

    /// Queues a request that has a reply, and gives that reply's point.
    fn ask(&mut self, request: Request) -> CompletionPoint {
        self.unsent.push_back(request);
        self.asked += 1;
        CompletionPoint(self.asked)
    }
}

fn signal_alone(signal: Signal) -> Request {
    Request::Write { from: None, runs: Vec::new(), bytes: Vec::new(), signal: Some(signal) }
}

/// The near end of a wire.
pub struct ModelPath(pub Rc<RefCell<Wire>>);

impl Drop for ModelPath {
    fn drop(&mut self) {
        let wire = &mut *self.0.borrow_mut();
        wire.near_is_gone = true;
        wire.unsent.clear();
    }
}

impl Path for ModelPath {
    /// It takes an operation a run at a time.
    fn post(&mut self, operation: &Operation<'_>, progress: &mut Progress) -> Step<Posted> {
        let wire = &mut *self.0.borrow_mut();
        let memory = match operation.local {
            Local::Segment { extent, .. } | Local::Owned(extent) => extent.narrow(operation.action.local()),
            _ => None,
        };
        let whole = [Run { near: 0, far: 0, len: operation.action.len() }];
        let all = operation.runs.map_or(&whole[..], |runs| &runs[..]);
        while progress.runs < all.len() {
            if !wire.has_room()? {
                return Ok(None);
            }
            let run = all[progress.runs];
            let runs = Vec::from_iter((run.len > 0).then_some(Run { far: operation.offset + run.far, ..run }));
            progress.accepted = true;
            progress.runs += 1;
            match operation.action {
                Action::Write { notify, .. } => {
                    let signal = notify.filter(|_| progress.runs == all.len()).map(Signal::Notification);
                    wire.unsent.push_back(Request::Write { from: memory.clone(), runs, bytes: Vec::new(), signal });
                }
                Action::Read { .. } => _ = wire.ask(Request::Read { into: memory.clone().unwrap(), runs }),
                Action::Atomic(Atomic::FetchAdd(number)) => {
                    progress.awaits = Some(wire.ask(signal_alone(Signal::Atomic(number as u32))));
                }
                Action::Atomic(_) => unreachable!("the sender only adds"),
            }
        }
        wire.check()?;
        Ok(match progress.awaits {
            Some(CompletionPoint(point)) => (wire.answered >= point).then_some(Posted::Value(wire.value)),
            None => Some(Posted::Until(CompletionPoint(u64::MAX))),
        })
    }

    fn post_notice(&mut self, data: &[u8]) -> Result<(), Fault> {
        let signal = Signal::Notice(u32::from_le_bytes(data.try_into().unwrap()));
        self.0.borrow_mut().unsent.push_back(signal_alone(signal));
        Ok(())
    }

    fn has_room(&mut self, _: usize) -> Result<bool, Fault> {
        self.0.borrow().has_room()
    }

    fn flush(&mut self) -> Step<Posted> {
        let wire = &mut *self.0.borrow_mut();
        Ok(wire.has_room()?.then(|| Posted::Until(wire.ask(Request::Flush))))
    }

    fn poll(&mut self, CompletionPoint(point): CompletionPoint) -> Step<()> {
        let wire = self.0.borrow();
        wire.check().map(|()| (wire.answered >= point).then_some(()))
    }

    fn check(&mut self) -> Result<(), Fault> {
        self.0.borrow().check()
    }

    fn hold(&mut self, _: bool) {}

    fn arm(&mut self) {}

    fn capabilities(&self) -> Capabilities {
        unreachable!("a striped path has its own")
    }

    fn try_post(&mut self, _: Action<'_>, _: Option<&Entry>, _: &Target, _: usize) -> Option<Posted> {
        unreachable!("it knows only the first rail's keys")
    }

    fn posted(&self) -> u64 {
        unreachable!("a striped path has its own count")
    }

    fn cut(&mut self, _: Option<CompletionPoint>) -> bool {
        unreachable!("a rail's path is only ever dropped")
    }
}

impl RailPath for ModelPath {
    fn ping(&mut self) {}

    fn heard(&mut self) -> u64 {
        self.0.borrow().heard
    }

    fn key(&mut self, _: &Extent) -> Option<u32> {
        self.0.borrow().is_relaxed.then_some(1)
    }
}
