//! One rank's calls to the shards of a table. Values are bytes here, and have their type again in the callers.

use std::sync::Arc;

use bytemuck::cast_slice;

use super::Mode;
use super::options::Spec;
use super::protocol::{Reply, Request};
use super::server::Presence;
use super::solver::Rule;
use super::window::View;
use crate::train::buffer::Buffer;
use crate::train::message::{Inbox, Outbox, blame};
use crate::{Error, ErrorKind, Job, Node, Peer, Result, interruptible};

/// How often a one-sided read of a shard is tried. If updates overtake them all, the server sends a copy.
const READS: usize = 3;

/// The connection to one shard.
pub(super) struct Line {
    peer: Peer,
    outbox: Outbox,
    pub inbox: Inbox,
    is_awaited: bool,
    /// The awaited reply is to a change that its caller was told would be made.
    is_concluding: bool,
    view: Option<View>,
    /// The number in the last reply.
    pub number: u64,
    /// This shard's keys in the current call, their places in it, and their gradients.
    keys: Vec<u64>,
    places: Vec<usize>,
    pub scratch: Buffer,
}

impl Line {
    pub fn send(&mut self, request: Request, parts: &[&[u8]]) -> Result<()> {
        self.outbox.send(&request, parts)
    }

    pub fn send_scratch(&mut self, request: Request) -> Result<()> {
        self.outbox.send(&request, &[&self.scratch])
    }

    fn receive(&mut self) -> Result<Reply> {
        self.inbox.receive().inspect(|_| (self.is_awaited, self.is_concluding) = (false, false))
    }

    /// The reply to a call that timed out comes first. It matters only if that call had already succeeded.
    fn catch_up(&mut self) -> Result<()> {
        let matters = self.is_concluding;
        match self.is_awaited.then(|| self.receive()).transpose()? {
            Some(Err(fault)) if matters => Err(fault.into()),
            _ => Ok(()),
        }
    }
}

pub(super) struct Client {
    pub node: Node,
    pub spec: Arc<Spec>,
    pub lines: Vec<Line>,
    /// Whether every add of this rank is known to have been applied.
    is_settled: bool,
    /// Set if some shards were told to make a change and others could not be.
    torn: Option<Error>,
    /// Last, so that it ends once the lines have delivered.
    _presence: Presence,
}

fn is_impatience(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Interrupted)
}

impl Client {
    pub fn connect(job: &Job, spec: &Arc<Spec>, tag: u64, ids: &[u64], presence: Presence) -> Result<Self> {
        let line = |&rank: &usize| {
            let peer = job.peer(rank)?;
            Ok(Line {
                outbox: Outbox::open(&peer, tag)?,
                inbox: Inbox::open(&peer, tag + 1)?,
                is_awaited: false,
                is_concluding: false,
                view: spec.is_array().then(|| View::open(&peer, &spec.name, ids[rank])).transpose()?,
                number: 0,
                keys: Vec::new(),
                places: Vec::new(),
                scratch: Buffer::default(),
                peer,
            })
        };
        let lines = spec.servers.iter().map(line).collect::<Result<_>>()?;
        Ok(Self {
            node: job.node().clone(),
            spec: spec.clone(),
            lines,
            is_settled: true,
            torn: None,
            _presence: presence,
        })
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.lines.len()).collect()
    }

    fn explain(&self, shard: usize, error: Error) -> Error {
        let (peer, name) = (&self.lines[shard].peer, &self.spec.name);
        match error {
            Error::Timeout { after, .. } if !self.is_settled && self.spec.mode == Mode::Sync => {
                Error::Timeout { what: format!("the other workers' adds to reach table {name:?} at {peer}"), after }
            }
            Error::Timeout { after, .. } => Error::Timeout { what: format!("table {name:?} at {peer}"), after },
            other => blame(other, &self.node, peer, &format!("it has left, and held a shard of table {name:?}")),
        }
    }

    /// Has `send` make a request of each of `shards`, and waits for all the replies.
    pub fn round(&mut self, shards: &[usize], mut send: impl FnMut(usize, &mut Line) -> Result<()>) -> Result<()> {
        self.torn.clone().map_or(Ok(()), Err)?;
        for &shard in shards {
            let line = &mut self.lines[shard];
            let sent = line.catch_up().and_then(|()| send(shard, line)).map(|()| line.is_awaited = true);
            sent.map_err(|error| self.explain(shard, error))?;
        }
        self.collect(shards)
    }

    pub fn ask(&mut self, shards: &[usize], request: Request) -> Result<()> {
        self.round(shards, |_, line| line.send(request, &[]))
    }

    fn collect(&mut self, shards: &[usize]) -> Result<()> {
        let mut refusal = Ok(());
        for &shard in shards {
            match self.lines[shard].receive().map_err(|error| self.explain(shard, error))? {
                Ok(number) => self.lines[shard].number = number,
                Err(fault) => refusal = refusal.and(Err(fault.into())),
            }
        }
        refusal
    }

    /// Passes `outcome` on. If it is a refusal, the shards first let go of what they hold for this call.
    pub fn or_undo<T>(&mut self, shards: &[usize], outcome: Result<T>, undo: Request) -> Result<T> {
        if outcome.is_err() && shards.iter().all(|&shard| !self.lines[shard].is_awaited) {
            let _ = self.ask(shards, undo);
        }
        outcome
    }

    /// The second round of a change, which every shard has just agreed to. Each that can be told is told.
    ///
    /// Once all are, it will be made. A time-out would have the caller make it again, so from then on it is no error.
    pub fn conclude(&mut self, shards: &[usize], request: Request) -> Result<()> {
        let mut outcome = Ok(());
        for &shard in shards {
            match interruptible(|| false, || self.lines[shard].send(request, &[])) {
                Ok(()) => (self.lines[shard].is_awaited, self.lines[shard].is_concluding) = (true, true),
                Err(error) => {
                    let error = self.explain(shard, error);
                    if is_impatience(&error) {
                        let name = &self.spec.name;
                        self.torn =
                            Some(Error::Closed(format!("a change reached only part of table {name:?}: {error}")));
                    }
                    outcome = outcome.and(Err(error));
                }
            }
        }
        match outcome.map(|()| self.collect(shards))? {
            Err(Error::Timeout { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    fn commit(&mut self, shards: &[usize], staged: Result<()>) -> Result<()> {
        self.or_undo(shards, staged, Request::Cancel)?;
        self.is_settled = false;
        self.conclude(shards, Request::Commit)?;
        self.is_settled = self.spec.mode == Mode::Async;
        Ok(())
    }

    /// The `len` bytes of a shard's reply.
    pub fn body(&self, shard: usize, len: usize) -> Result<&[u8]> {
        let Line { inbox, peer, .. } = &self.lines[shard];
        let wrong = || Error::Protocol(format!("{peer} sent {} bytes of a table, not {len}", inbox.body.len()));
        Some(&*inbox.body).filter(|body| body.len() == len).ok_or_else(wrong)
    }

    /// Gets the rows of `keys`, or a whole array.
    pub fn get(&mut self, keys: &[u64], values: &mut [u8]) -> Result<()> {
        if self.spec.is_array() { self.get_array(values) } else { self.get_rows(keys, values) }
    }

    pub fn add(&mut self, keys: &[u64], gradients: &[u8], rule: Rule) -> Result<()> {
        let (spec, bytes) = (self.spec.clone(), self.spec.row_bytes());
        let stage = |keys: &[u64]| Request::Stage { keys: keys.len(), rule };
        let shards = if spec.is_array() { self.all() } else { self.partition(keys) };
        // A step needs every worker's add at every shard, even an empty one.
        let shards = if spec.mode == Mode::Sync { self.all() } else { shards };
        let staged = self.round(&shards, |shard, line| {
            if spec.is_array() {
                return line.send(stage(&[]), &[&gradients[spec.span(shard)]]);
            }
            if line.keys.len() == keys.len() {
                return line.send(stage(keys), &[cast_slice(keys), gradients]);
            }
            line.scratch.resize(line.places.len() * bytes)?;
            for (row, &place) in line.scratch.chunks_exact_mut(bytes).zip(&line.places) {
                row.copy_from_slice(&gradients[place * bytes..][..bytes]);
            }
            line.outbox.send(&stage(&line.keys), &[cast_slice(&line.keys), &line.scratch])
        });
        self.commit(&shards, staged)
    }

    fn get_array(&mut self, values: &mut [u8]) -> Result<()> {
        self.torn.clone().map_or(Ok(()), Err)?;
        if !self.is_settled || self.lines.iter().any(|line| line.is_awaited) {
            self.ask(&self.all(), Request::Settle)?;
            self.is_settled = true;
        }
        for shard in 0..self.lines.len() {
            let part = &mut values[self.spec.span(shard)];
            let view = self.lines[shard].view.as_mut().expect("an array's shard has a view");
            let read = (0..READS).map(|_| view.read(part)).find(|read| *read != Ok(false));
            if read.transpose().map_err(|error| self.explain(shard, error))?.is_none() {
                self.ask(&[shard], Request::Get)?;
                part.copy_from_slice(self.body(shard, part.len())?);
            }
        }
        Ok(())
    }

    /// Deals `keys` out to the lines, and returns the shards that got any.
    fn partition(&mut self, keys: &[u64]) -> Vec<usize> {
        for line in &mut self.lines {
            line.keys.clear();
            line.places.clear();
        }
        for (place, &key) in keys.iter().enumerate() {
            let line = &mut self.lines[self.spec.owner(key)];
            line.keys.push(key);
            line.places.push(place);
        }
        (0..self.lines.len()).filter(|&shard| !self.lines[shard].keys.is_empty()).collect()
    }

    fn get_rows(&mut self, keys: &[u64], values: &mut [u8]) -> Result<()> {
        let (shards, bytes) = (self.partition(keys), self.spec.row_bytes());
        let got = self.round(&shards, |_, line| line.outbox.send(&Request::Get, &[cast_slice(&line.keys)]));
        self.or_undo(&shards, got, Request::Cancel)?;
        for shard in shards {
            let places = &self.lines[shard].places;
            for (row, &place) in self.body(shard, places.len() * bytes)?.chunks_exact(bytes).zip(places) {
                values[place * bytes..][..bytes].copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// The sum of the numbers in the shards' last replies.
    pub fn total(&self) -> usize {
        self.lines.iter().map(|line| line.number as usize).sum()
    }
}
