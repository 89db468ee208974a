//! Before a table exists, rank 0 checks that every rank asked for the same one and could make its shard.

use serde::{Deserialize, Serialize};

use super::options::Spec;
use super::protocol::{Fault, TAGS};
use crate::train::message::{Inbox, Outbox, blame};
use crate::{Error, Job, Peer, Result};

#[derive(Serialize, Deserialize)]
struct Proposal {
    /// A random number, which names the rank's segments and tells this attempt from one that it gave up.
    id: u64,
    terms: Result<Vec<String>, Fault>,
}

/// The proposal that is answered, and every rank's number.
type Verdict = (u64, Result<Vec<u64>, Fault>);

/// Returns each rank's `id`. `readiness` is whether this rank could make its shard.
pub(super) fn agree(job: &Job, spec: &Spec, id: u64, readiness: Result<()>) -> Result<Vec<u64>> {
    let own = Proposal { id, terms: readiness.map(|()| spec.terms()).map_err(Fault::from) };
    if job.rank() == 0 {
        return judge(job, spec, own);
    }
    let judge = job.peer(0)?;
    let propose = || {
        let mut outbox = Outbox::open(&judge, TAGS)?;
        outbox.send(&own, &[])?;
        loop {
            let (answered, outcome): Verdict = Inbox::open(&judge, TAGS + 1)?.receive()?;
            if answered == id {
                return Ok(outcome);
            }
        }
    };
    Ok(propose().map_err(|error| absent(error, job, spec, &judge))??)
}

fn judge(job: &Job, spec: &Spec, own: Proposal) -> Result<Vec<u64>> {
    let hear = |rank| job.peer(rank).and_then(|peer| hear(&peer).map_err(|error| absent(error, job, spec, &peer)));
    // Everyone is heard even after a failure, so that everyone is told of it.
    let mut others: Vec<_> = (1..job.size()).map(hear).collect();
    // A rank may give up while the slower ones are awaited.
    while let Some(index) = others.iter_mut().position(|other| other.as_mut().is_ok_and(|other| other.1.has_ended())) {
        others[index] = hear(index + 1);
    }
    let (mut ids, mut heard, mut failure) = (vec![own.id], Vec::new(), own.terms.err().map(Error::from));
    for (rank, other) in (1..).zip(others) {
        let outcome = other.and_then(|(proposal, _)| {
            ids.push(proposal.id);
            heard.push((job.peer(rank)?, proposal.id));
            match proposal.terms?.into_iter().zip(spec.terms()).find(|(theirs, ours)| theirs != ours) {
                Some((theirs, ours)) => Err(Error::InvalidArgument(format!(
                    "cannot make table {:?}: rank 0 gave {ours}, but rank {rank} gave {theirs}",
                    spec.name
                ))),
                None => Ok(()),
            }
        });
        failure = failure.or(outcome.err());
    }
    let outcome = failure.map_or(Ok(ids), Err);
    for (peer, id) in heard {
        let verdict: Verdict = (id, outcome.clone().map_err(Fault::from));
        // A rank that cannot be told is lost, which the first use of it reports.
        let _ = Outbox::open(&peer, TAGS + 1).and_then(|mut outbox| outbox.send(&verdict, &[]));
    }
    outcome
}

/// A rank keeps its channel open until it has the verdict, so a closed one is of an attempt that it gave up.
fn hear(peer: &Peer) -> Result<(Proposal, Inbox)> {
    loop {
        let mut inbox = Inbox::open(peer, TAGS)?;
        let proposal = inbox.receive()?;
        if !inbox.has_ended() {
            return Ok((proposal, inbox));
        }
    }
}

fn absent(error: Error, job: &Job, spec: &Spec, peer: &Peer) -> Error {
    match error {
        Error::Timeout { after, .. } => {
            let whom = if job.rank() == 0 { peer.to_string() } else { "every rank".into() };
            Error::Timeout { what: format!("{whom} to make table {:?}", spec.name), after }
        }
        other => blame(other, job.node(), peer, &format!("it left without making table {:?}", spec.name)),
    }
}
