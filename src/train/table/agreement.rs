//! Before a table exists, rank 0 checks that every rank asked for the same one and could make its shard.
//!
//! A rank first opens a stream to each server and to rank 0, and proposes only when all have answered. So every server
//! knows of every rank that has the table, and notices when that rank closes it.

use super::connection::ShardStream;
use super::host::{Making, Order};
use super::options::Spec;
use super::protocol::{Answer, Asker, ShardRequest, for_other_rank};
use super::shared::Shared;
use crate::node::membership::Role;
use crate::train::buffer::Buffer;
use crate::train::rpc::{WireError, blame};
use crate::{Error, Job, Result};

/// What a rank asks for, or why it could not make its shard.
type Terms = Result<Vec<String>, WireError>;

pub(super) struct Agreement<'a> {
    pub job: &'a Job,
    pub shared: &'a Shared,
    pub making: &'a Making<'a>,
    pub spec: &'a Spec,
    /// A random number, which is the table's id at this rank. It tells this attempt from one that was given up.
    pub id: u64,
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| Error::Protocol("a rank sent a malformed description of a table".into()))
}

impl Agreement<'_> {
    /// Returns the table's id at each rank, and a stream to each server.
    ///
    /// `readiness` is whether this rank has its shard.
    pub fn reach(&self, readiness: Result<()>) -> Result<(Vec<u64>, Vec<ShardStream>)> {
        let (job, spec) = (self.job, self.spec);
        // These two wait for every rank, so they must notice one that never comes.
        if job.rank() == 0 || spec.servers.contains(&job.rank()) {
            for rank in 0..job.size() {
                job.peer(rank)?;
            }
        }
        // Rank 0 judges the proposals, so a rank needs a stream to it even if it is no server.
        let asks_judge_apart = job.rank() != 0 && spec.servers[0] != 0;
        let ranks: Vec<_> = asks_judge_apart.then_some(0).into_iter().chain(spec.servers.iter().copied()).collect();
        let open = |&rank: &usize| {
            ShardStream::open(self.shared.connection(job, rank)?, self.id).map_err(|error| self.absent(error, rank))
        };
        let mut streams = ranks.iter().map(open).collect::<Result<Vec<_>>>()?;
        for (stream, &rank) in streams.iter_mut().zip(&ranks) {
            self.await_reply(stream, rank, &stream.peer().to_string())?;
        }
        let terms: Terms = readiness.map(|()| spec.terms()).map_err(for_other_rank);
        let ids = if job.rank() == 0 { self.judge(terms)? } else { self.propose(&mut streams[0], &terms)? };
        if asks_judge_apart {
            streams.remove(0);
        }
        for (stream, &rank) in streams.iter_mut().zip(&spec.servers) {
            stream.shard = ids[rank];
        }
        Ok((ids, streams))
    }

    fn check_nobody_is_absent(&self) -> Result<()> {
        self.job.absentee().map_or(Ok(()), |loss| Err(self.job.lost(loss)))
    }

    /// `whom` is who a time-out says was awaited.
    fn await_reply(&self, stream: &mut ShardStream, rank: usize, whom: &str) -> Result<()> {
        let what = || format!("{whom} to make table {:?}", self.spec.name);
        self.job.node().wait_on(Role::Replies, &what, || {
            match stream.poll().map_err(|error| self.absent(error, rank))? {
                Some(outcome) => outcome.map(Some),
                None => self.check_nobody_is_absent().map(|()| None),
            }
        })
    }

    fn absent(&self, error: Error, rank: usize) -> Error {
        let reason = format!("it left without making table {:?}", self.spec.name);
        match self.job.peer(rank).map(|peer| blame(error.clone(), self.job.node(), &peer, &reason)) {
            // It may have left because another was lost.
            Ok(Error::PeerLost { reason, .. }) => self.job.lost(self.job.blame(rank, reason)),
            _ => error,
        }
    }

    fn propose(&self, judge: &mut ShardStream, terms: &Terms) -> Result<Vec<u64>> {
        judge.send(ShardRequest::Propose, &[&encode(terms)]).map_err(|error| self.absent(error, 0))?;
        self.await_reply(judge, 0, "every rank")?;
        let ids: Vec<u64> = decode(&judge.body)?;
        if ids.len() == self.job.size() { Ok(ids) } else { decode(&[]) }
    }

    fn judge(&self, own: Terms) -> Result<Vec<u64>> {
        let (job, proposals) = (self.job, &self.shared.host.proposals);
        let missing = |proposals: &[(Asker, Buffer)]| {
            let mut has_come = vec![false; job.size()];
            for (asker, _) in proposals {
                has_come[asker.rank] = true;
            }
            (1..job.size()).find(|&rank| !has_come[rank])
        };
        let mut heard = Vec::new();
        let mut take = |proposals: &mut Vec<(Asker, Buffer)>| {
            // A rank's later proposals are for other tables.
            let mut is_taken = vec![false; job.size()];
            heard.extend(proposals.extract_if(.., |(asker, _)| !std::mem::replace(&mut is_taken[asker.rank], true)));
        };
        let waited = proposals.wait(job.node(), "every rank", |proposals| match missing(proposals) {
            None => {
                take(proposals);
                Some(Ok(()))
            }
            Some(_) => job.membership().check().and_then(|()| self.check_nobody_is_absent()).err().map(Err),
        });
        let complete = waited.flatten().map_err(|error| {
            let mut proposals = proposals.lock();
            let late = missing(&proposals).and_then(|rank| job.peer(rank).ok());
            // Those that have come are told, unless it is only this rank's caller that has had enough.
            if error != Error::Interrupted {
                take(&mut proposals);
            }
            match (error, late) {
                (Error::Timeout { after, .. }, Some(late)) => {
                    Error::Timeout { what: format!("{late} to make table {:?}", self.spec.name), after }
                }
                (error, _) => error,
            }
        });
        heard.sort_by_key(|(asker, _)| asker.rank);
        let verdict = complete.and_then(|()| self.compare(own, &heard));
        for (asker, _) in heard {
            let outcome = verdict.clone().and_then(|ids| Ok((0, Buffer::copy_of(&encode(&ids))?)));
            let _obligation = Some(self.shared.owed.take());
            self.making.order(Order::Answer(Answer { _obligation, ..Answer::new(asker, outcome) }));
        }
        verdict
    }

    fn compare(&self, own: Terms, others: &[(Asker, Buffer)]) -> Result<Vec<u64>> {
        let own = own?;
        for (asker, terms) in others {
            if let Some((theirs, ours)) =
                decode::<Terms>(terms)??.iter().zip(&own).find(|(theirs, ours)| theirs != ours)
            {
                let (name, rank) = (&self.spec.name, asker.rank);
                return Err(Error::InvalidArgument(format!(
                    "cannot make table {name:?}: rank 0 gave {ours}, but rank {rank} gave {theirs}"
                )));
            }
        }
        Ok([self.id].into_iter().chain(others.iter().map(|(asker, _)| asker.client)).collect())
    }
}
