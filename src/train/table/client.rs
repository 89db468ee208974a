//! One rank's calls to the shards of a table. Values are bytes here, and have their type again in the callers.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice;

use super::Mode;
use super::attendance::Presence;
use super::connection::ShardStream;
use super::options::Spec;
use super::protocol::{AGAIN, ShardRequest};
use super::solver::Rule;
use super::window::View;
use crate::memory::heap;
use crate::node::membership::{Membership, Role};
use crate::sys::{detached, finally};
use crate::train::buffer::{Buffer, WORTH_KEEPING};
use crate::train::rpc::blame;
use crate::{Error, ErrorKind, Job, Node, Result};

/// How often a one-sided read of a shard is tried before its server is asked for help against the updates.
const READS: usize = 3;
/// For how long a rank that has a shard's turn may be silent before the others go ahead. It doubles after each miss.
const PATIENCE: Duration = Duration::from_secs(1);

/// One shard's keys in the current call, their places in it, and their gradients.
#[derive(Default)]
pub(super) struct Share {
    keys: Vec<u64>,
    places: Vec<usize>,
    pub scratch: Buffer,
}

/// The second round of a change. Once it has begun it is carried through, if need be after its caller has returned.
struct Change {
    request: ShardRequest,
    unsent: Vec<usize>,
    unanswered: Vec<usize>,
    patience: Duration,
    failure: Option<Error>,
    /// A copy of the caller's, if that has returned and the shards take turns.
    gradient: Buffer,
}

/// This rank's end of one table. It turns each call into requests to the shards, and makes one call at a time.
pub(super) struct Client {
    pub node: Node,
    pub membership: Membership,
    pub spec: Arc<Spec>,
    /// By shard, as are the shares and an array's views.
    pub streams: Vec<ShardStream>,
    pub shares: Vec<Share>,
    views: Vec<View>,
    /// Whether every add of this rank is known to have been applied.
    is_settled: bool,
    change: Option<Change>,
    /// Last, so that it ends once the streams have.
    _presence: Presence,
}

fn is_impatience(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Interrupted)
}

impl Client {
    pub fn new(job: &Job, spec: &Arc<Spec>, streams: Vec<ShardStream>, views: Vec<View>, presence: Presence) -> Self {
        Self {
            node: job.node().clone(),
            membership: job.membership().clone(),
            spec: spec.clone(),
            shares: streams.iter().map(|_| Share::default()).collect(),
            streams,
            views,
            is_settled: true,
            change: None,
            _presence: presence,
        }
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.streams.len()).collect()
    }

    fn explain(&self, shard: usize, error: Error) -> Error {
        let (peer, name) = (self.streams[shard].peer(), &self.spec.name);
        match error {
            Error::Timeout { after, .. } if !self.is_settled && self.spec.mode == Mode::Sync => {
                Error::Timeout { what: format!("the other workers' adds to reach table {name:?} at {peer}"), after }
            }
            Error::Timeout { after, .. } => Error::Timeout { what: format!("table {name:?} at {peer}"), after },
            other if self.membership.check().is_err() => other,
            other => blame(other, &self.node, peer, &format!("it has left, and held a shard of table {name:?}")),
        }
    }

    /// Has `send` make a request of each of `shards`, and waits for all the replies or the first failure.
    pub fn round(
        &mut self,
        shards: &[usize],
        mut send: impl FnMut(usize, &mut ShardStream, &mut Share) -> Result<()>,
    ) -> Result<()> {
        for &shard in shards {
            send(shard, &mut self.streams[shard], &mut self.shares[shard])
                .map_err(|error| self.explain(shard, error))?;
        }
        self.collect(shards)
    }

    pub fn ask(&mut self, shards: &[usize], request: ShardRequest) -> Result<()> {
        self.round(shards, |_, stream, _| stream.send(request.clone(), &[]))
    }

    /// Waits for the replies of `shards`. It watches all of them at once, because one shard may wait for ever for an
    /// add that another has refused.
    fn collect(&mut self, shards: &[usize]) -> Result<()> {
        let mut awaited = shards.to_vec();
        let mut at_fault = None;
        let streams = &mut self.streams;
        let outcome = self.node.wait_on(Role::Replies, &String::new, || {
            for index in (0..awaited.len()).rev() {
                match streams[awaited[index]].poll() {
                    Ok(Some(Ok(()))) => _ = awaited.remove(index),
                    Ok(Some(refusal)) => return Ok(Some(refusal)),
                    Ok(None) => {}
                    Err(error) => {
                        at_fault = Some(awaited[index]);
                        return Err(error);
                    }
                }
            }
            Ok(awaited.is_empty().then_some(Ok(())))
        });
        outcome.map_err(|error| self.explain(at_fault.unwrap_or_else(|| awaited[0]), error))?
    }

    /// Runs the first round of a call. If that fails, the shards let go of what they hold for it.
    pub fn or_undo<T>(
        &mut self,
        shards: &[usize],
        undo: ShardRequest,
        first: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        finally(self, first, |client, outcome| {
            match &outcome {
                Err(error) if is_impatience(error) || error.kind() == ErrorKind::PeerLost => {
                    for &shard in shards {
                        client.streams[shard].post(undo.clone());
                    }
                }
                Err(_) => _ = client.ask(shards, undo),
                Ok(_) => {}
            }
            outcome
        })
    }

    /// The second round of a change, which every shard has just agreed to. Each that can be told is told.
    ///
    /// A time-out would have the caller make the change again, so it is no error. The change is then
    /// [unfinished](Self::has_unfinished_change), as it is after an interruption.
    pub fn conclude(&mut self, shards: &[usize], request: ShardRequest, gradient: &[u8]) -> Result<()> {
        // Workers start at different shards, so that they seldom wait for the same turn.
        let mut unsent = shards.to_vec();
        unsent.rotate_left(self.membership.state().rank % shards.len().max(1));
        let (unanswered, failure) = (Vec::new(), None);
        self.change =
            Some(Change { request, unsent, unanswered, patience: PATIENCE, failure, gradient: Buffer::default() });
        let outcome = finally(
            self,
            |client| client.carry_through(gradient),
            |client, outcome| {
                let Some(change) = &mut client.change else { return outcome };
                match Buffer::copy_of(gradient) {
                    Ok(copy) => change.gradient = copy,
                    Err(_) => detached(Duration::MAX, || client.carry_through(gradient))?,
                }
                outcome
            },
        );
        outcome.or_else(|error| if error.kind() == ErrorKind::Timeout { Ok(()) } else { Err(error) })
    }

    /// Whether a change was cut short. If so, [`finish_change`](Self::finish_change) must come before any other
    /// call.
    pub fn has_unfinished_change(&self) -> bool {
        self.change.is_some()
    }

    pub fn finish_change(&mut self) -> Result<()> {
        let gradient = self.change.as_mut().map(|change| std::mem::take(&mut change.gradient));
        gradient.map_or(Ok(()), |gradient| self.carry_through(&gradient))
    }

    /// Goes on with the change until it is over, or until a wait is cut short.
    fn carry_through(&mut self, gradient: &[u8]) -> Result<()> {
        while let Some(change) = &self.change {
            let (request, patience) = (change.request.clone(), change.patience);
            let (shard, is_sent) = match (change.unsent.last(), change.unanswered.last()) {
                (Some(&shard), _) => (shard, false),
                (None, Some(&shard)) => (shard, true),
                (None, None) => break,
            };
            let outcome =
                if is_sent { self.collect(&[shard]) } else { self.send_change(shard, request, patience, gradient) };
            if outcome.as_ref().is_err_and(is_impatience) {
                return outcome;
            }
            let Some(change) = &mut self.change else { break };
            if is_sent {
                change.unanswered.pop()
            } else {
                change.unsent.pop()
            };
            match outcome {
                Ok(()) if !is_sent => change.unanswered.push(shard),
                Ok(()) if self.streams[shard].number == AGAIN => {
                    change.unsent.push(shard);
                    change.patience = patience.saturating_mul(2);
                }
                Ok(()) => {}
                Err(error) => _ = change.failure.get_or_insert(error),
            }
        }
        self.change.take().and_then(|change| change.failure).map_or(Ok(()), Err)
    }

    fn send_change(&mut self, shard: usize, request: ShardRequest, patience: Duration, gradient: &[u8]) -> Result<()> {
        let mut part = &[][..];
        if let ShardRequest::Apply { .. } = request {
            self.ask(&[shard], ShardRequest::Turn { patience })?;
            part = &gradient[self.spec.span(shard)];
        }
        self.streams[shard].send(request, &[part]).map_err(|error| self.explain(shard, error))
    }

    /// The `len` bytes of a shard's reply.
    fn body(&self, shard: usize, len: usize) -> Result<&[u8]> {
        let stream = &self.streams[shard];
        let wrong =
            || Error::Protocol(format!("{} sent {} bytes of a table, not {len}", stream.peer(), stream.body.len()));
        Some(&*stream.body).filter(|body| body.len() == len).ok_or_else(wrong)
    }

    /// Gets the rows of `keys`, or a whole array.
    pub fn get(&mut self, keys: &[u64], values: &mut [u8]) -> Result<()> {
        if self.spec.is_array() { self.get_array(values) } else { self.get_rows(keys, values) }
    }

    pub fn add(&mut self, keys: &[u64], gradients: &[u8], rule: Rule) -> Result<()> {
        if self.spec.takes_turns() {
            self.ask(&self.all(), ShardRequest::Settle)?;
            return self.conclude(&self.all(), ShardRequest::Apply { rule }, gradients);
        }
        let added = self.stage(keys, gradients, rule).and_then(|shards| {
            self.is_settled = self.spec.mode == Mode::Async;
            self.conclude(&shards, ShardRequest::Commit, &[])
        });
        // The shards that have not seen this loss would wait for this worker for ever.
        if let (Err(error @ Error::PeerLost { .. }), Mode::Sync) = (&added, self.spec.mode) {
            for stream in &mut self.streams {
                stream.post(ShardRequest::Resign(error.clone().into()));
            }
        }
        added
    }

    /// Has the shards hold an add, and returns those that do.
    fn stage(&mut self, keys: &[u64], gradients: &[u8], rule: Rule) -> Result<Vec<usize>> {
        let (spec, bytes) = (self.spec.clone(), self.spec.row_bytes());
        let stage = |keys: &[u64]| ShardRequest::Stage { keys: keys.len(), rule };
        let shards = if spec.is_array() { self.all() } else { self.partition(keys)? };
        // A step needs every worker's add at every shard, even an empty one.
        let shards = if spec.mode == Mode::Sync { self.all() } else { shards };
        let send = |shard, stream: &mut ShardStream, share: &mut Share| {
            if spec.is_array() {
                return stream.send(stage(&[]), &[&gradients[spec.span(shard)]]);
            }
            if share.keys.len() == keys.len() {
                return stream.send(stage(keys), &[cast_slice(keys), gradients]);
            }
            share.scratch.replace(share.places.len() * bytes)?;
            for (row, &place) in share.scratch.chunks_exact_mut(bytes).zip(&share.places) {
                row.copy_from_slice(&gradients[place * bytes..][..bytes]);
            }
            stream.send(stage(&share.keys), &[cast_slice(&share.keys), &share.scratch])
        };
        self.or_undo(&shards, ShardRequest::Cancel, |client| client.round(&shards, send)).map(|()| shards)
    }

    fn get_array(&mut self, values: &mut [u8]) -> Result<()> {
        if !self.is_settled {
            self.ask(&self.all(), ShardRequest::Settle)?;
            self.is_settled = true;
        }
        (0..self.streams.len()).try_for_each(|shard| self.get_part(shard, &mut values[self.spec.span(shard)]))
    }

    fn get_part(&mut self, shard: usize, part: &mut [u8]) -> Result<()> {
        let read = |client: &Self, part: &mut [u8]| {
            client.views[shard].read(part).map_err(|error| client.explain(shard, error))
        };
        for _ in 0..READS {
            if read(self, part)? {
                return Ok(());
            }
        }
        if !self.spec.takes_turns() {
            self.ask(&[shard], ShardRequest::Get)?;
            part.copy_from_slice(self.body(shard, part.len())?);
            return Ok(());
        }
        let mut patience = PATIENCE;
        loop {
            let is_whole = self.ask(&[shard], ShardRequest::Turn { patience }).and_then(|()| read(self, part));
            self.streams[shard].post(ShardRequest::Forget);
            if is_whole? {
                return Ok(());
            }
            patience = patience.saturating_mul(2);
        }
    }

    /// Deals `keys` out to the shares, and returns the shards that got any.
    fn partition(&mut self, keys: &[u64]) -> Result<Vec<usize>> {
        for share in &mut self.shares {
            share.keys.clear();
            share.places.clear();
        }
        for (place, &key) in keys.iter().enumerate() {
            let share = &mut self.shares[self.spec.owner(key)];
            if share.keys.len() == share.keys.capacity().min(share.places.capacity()) {
                heap::reserve(&mut share.keys, 1).and(heap::reserve(&mut share.places, 1))?;
            }
            share.keys.push(key);
            share.places.push(place);
        }
        Ok((0..self.shares.len()).filter(|&shard| !self.shares[shard].keys.is_empty()).collect())
    }

    fn get_rows(&mut self, keys: &[u64], values: &mut [u8]) -> Result<()> {
        let (shards, bytes) = (self.partition(keys)?, self.spec.row_bytes());
        let send =
            |_, stream: &mut ShardStream, share: &mut Share| stream.send(ShardRequest::Get, &[cast_slice(&share.keys)]);
        self.or_undo(&shards, ShardRequest::Cancel, |client| client.round(&shards, send))?;
        for shard in shards {
            let places = &self.shares[shard].places;
            for (row, &place) in self.body(shard, places.len() * bytes)?.chunks_exact(bytes).zip(places) {
                values[place * bytes..][..bytes].copy_from_slice(row);
            }
        }
        Ok(())
    }

    /// The sum of the numbers in the shards' last replies.
    pub fn total(&self) -> usize {
        self.streams.iter().map(|stream| stream.number as usize).sum()
    }

    /// Lets go of the memory that a large call took.
    pub fn trim(&mut self) {
        for stream in &mut self.streams {
            stream.body.trim();
        }
        for share in &mut self.shares {
            share.scratch.trim();
            if share.keys.capacity() * 8 > WORTH_KEEPING {
                (share.keys, share.places) = Default::default();
            }
        }
    }
}
