//! The master's threads: one that accepts trainers and watches the clock, and one for each trainer.

use std::sync::Arc;
use std::time::Duration;

use super::protocol::{Link, Reply, Report, Request, VERSION};
use super::tasks::Outcome;
use super::term::Term;
use crate::train::rpc::{accept_clients, hang_up};
use crate::{Error, Node, Peer, Result, within};

/// How often time-outs are looked for, and the end of the term.
const TICK: Duration = Duration::from_millis(100);

/// Serves until the term is over or the node is aborted, and returns why.
pub(super) fn serve(node: &Node, term: Term) -> Error {
    let term = Arc::new(term);
    let shared = term.clone();
    let housekeeping = || {
        term.expire();
        term.save()
    };
    let reason = accept_clients(node, "farwrite-master", move |peer| attend(peer, &shared), TICK, housekeeping);
    term.end(reason)
}

fn attend(peer: &Peer, term: &Term) {
    let mut trainer = Trainer { term, held: None };
    let ending = Link::open(peer.clone()).and_then(|mut link| trainer.converse(&mut link));
    // When it is the master that stops, the lease stays for its successor.
    if let (Some(lease), Err(error)) = (trainer.held, ending)
        && error != Error::Aborted
        && term.check().is_ok()
    {
        let reason = format!("its trainer went away ({error})");
        term.report(Report { lease, outcome: Outcome::Failed { delivered: 0 }, reason });
    }
    hang_up(peer);
}

struct Trainer<'a> {
    term: &'a Term,
    held: Option<u64>,
}

impl Trainer<'_> {
    fn converse(&mut self, link: &mut Link) -> Result<()> {
        loop {
            self.term.check()?;
            let request = match within(5 * TICK, || link.receive()) {
                Err(Error::Timeout { .. }) => continue,
                request => request?,
            };
            let reply = self.answer(request, &link.peer).unwrap_or_else(Reply::refusal);
            self.term.save()?;
            // A trainer that has left may still have a last report in the channel. Reading finds its end.
            match link.send(&reply) {
                Err(Error::PeerLost { .. } | Error::Closed(_)) => hang_up(&link.peer),
                sent => sent?,
            }
        }
    }

    fn answer(&mut self, request: Request, peer: &Peer) -> Result<Reply> {
        match request {
            Request::Hello { version: VERSION } => Ok(self.term.welcome()),
            Request::Hello { version } => Err(Error::Protocol(format!(
                "the dataset master speaks version {VERSION} of its protocol, and this client version {version}"
            ))),
            Request::SetDataset(files) => self.term.set_dataset(files),
            Request::Next { report, pass } => {
                self.settle(report);
                let reply = self.term.next(pass, || peer.is_alive())?;
                if let Reply::Leased { lease, .. } = &reply {
                    self.held = Some(lease.id);
                }
                Ok(reply)
            }
            Request::Report(report) => {
                self.settle(report);
                Ok(Reply::Noted)
            }
            Request::Status => Ok(self.term.status().into_reply()),
        }
    }

    fn settle(&mut self, report: Option<Report>) {
        // A lease that it does not mention came after it had stopped waiting.
        let outcome = Outcome::Returned { delivered: 0 };
        let unseen = self.held.take().map(|lease| Report { lease, outcome, reason: String::new() });
        report.into_iter().chain(unseen).for_each(|report| self.term.report(report));
    }
}
