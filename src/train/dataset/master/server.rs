//! The master's threads: one that accepts trainers and watches the clock, and one for each trainer.

use std::sync::Arc;
use std::time::Duration;

use super::leadership::Leadership;
use super::protocol::{MasterChannels, MasterReply, MasterRequest, Report, VERSION};
use super::tasks::Outcome;
use crate::train::rpc::{accept_clients, hang_up};
use crate::{Error, Node, Peer, Result, within};

/// How often the master looks for leases that have run out, and checks that it still leads.
const TICK: Duration = Duration::from_millis(100);

/// Serves until the leadership ends or the node is aborted, and returns why.
pub(super) fn serve(node: &Node, leadership: Leadership) -> Error {
    let leadership = Arc::new(leadership);
    let shared = leadership.clone();
    let housekeeping = || {
        leadership.expire();
        leadership.save()
    };
    let reason = accept_clients(node, "farwrite-master", move |peer| attend(peer, &shared), TICK, housekeeping);
    leadership.end(reason)
}

/// Answers one trainer until it goes, and then fails the task that it held.
fn attend(peer: &Peer, leadership: &Leadership) {
    let mut trainer = Trainer { leadership, held: None };
    let ending = MasterChannels::open(peer.clone()).and_then(|mut channels| trainer.converse(&mut channels));
    // When it is the master that stops, the lease stays for its successor.
    if let (Some(lease), Err(error)) = (trainer.held, ending)
        && error != Error::Aborted
        && leadership.check().is_ok()
    {
        let reason = format!("its trainer went away ({error})");
        leadership.report(Report { lease, outcome: Outcome::Failed { delivered: 0 }, reason });
    }
    hang_up(peer);
}

/// What the master knows of one client. The thread that serves that client owns it.
struct Trainer<'a> {
    leadership: &'a Leadership,
    /// The lease that it was given last, until it reports on that.
    held: Option<u64>,
}

impl Trainer<'_> {
    fn converse(&mut self, channels: &mut MasterChannels) -> Result<()> {
        loop {
            self.leadership.check()?;
            let request = match within(5 * TICK, || channels.receive()) {
                Err(Error::Timeout { .. }) => continue,
                request => request?,
            };
            let reply = self.answer(request, &channels.peer).unwrap_or_else(MasterReply::refusal);
            self.leadership.save()?;
            // A trainer that has left may still have a last report in the channel, so go on reading until
            // that fails too.
            match channels.send(&reply) {
                Err(Error::PeerLost { .. } | Error::Closed(_)) => hang_up(&channels.peer),
                sent => sent?,
            }
        }
    }

    fn answer(&mut self, request: MasterRequest, peer: &Peer) -> Result<MasterReply> {
        match request {
            MasterRequest::Hello { version: VERSION } => Ok(self.leadership.welcome()),
            MasterRequest::Hello { version } => Err(Error::Protocol(format!(
                "the dataset master speaks version {VERSION} of its protocol, and this client version {version}"
            ))),
            MasterRequest::SetDataset(files) => self.leadership.set_dataset(files),
            MasterRequest::Next { report, pass } => {
                self.settle(report);
                let reply = self.leadership.next(pass, || peer.is_alive())?;
                if let MasterReply::Leased { lease, .. } = &reply {
                    self.held = Some(lease.id);
                }
                Ok(reply)
            }
            MasterRequest::Report(report) => {
                self.settle(report);
                Ok(MasterReply::Noted)
            }
            MasterRequest::Status => Ok(self.leadership.status().into_reply()),
        }
    }

    /// Ends the trainer's lease, as its `report` says.
    fn settle(&mut self, report: Option<Report>) {
        if let Some(report) = report {
            self.leadership.report(report);
        }
        // If the trainer had stopped waiting when its lease was sent, it never saw that, and the task goes back whole.
        // A lease that has just been reported has ended already, so this does nothing to it.
        if let Some(lease) = self.held.take() {
            let outcome = Outcome::Returned { delivered: 0 };
            self.leadership.report(Report { lease, outcome, reason: String::new() });
        }
    }
}
