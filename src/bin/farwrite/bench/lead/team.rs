//! Rank 0's contact with the workers: gathering them, hearing from them and ending the run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use farwrite::{Error, Node, Result};

use super::roll_call::RollCall;
use crate::bench::messages::{Account, Order, Report};
use crate::bench::plan::Plan;
use crate::bench::post::{self, Courier, Mailbox};
use crate::bench::work::{Seat, WorkerThread};
use crate::bench::{FAREWELL, Interruption};

enum Event {
    Arrived(Mailbox<Order>),
    Report(Report),
    Gone(String),
}

/// What has come from a rank.
pub enum News {
    Report(usize, Report),
    Lost(usize),
}

pub struct Team {
    pub account: Account,
    events: mpsc::Receiver<(usize, Event)>,
    /// Of the ranks that are still there.
    mailboxes: BTreeMap<usize, Mailbox<Order>>,
    interruption: Interruption,
    own_worker: WorkerThread,
    roll_call: RollCall,
}

impl Team {
    /// Starts this rank's own worker, and listens at `node` for the others, whose `addresses` end in their ids.
    pub fn start(node: &Node, addresses: &[Option<String>], seat: Seat) -> Result<Self> {
        let (interruption, (sender, events)) = (Interruption::watch()?, mpsc::channel());
        let id_of = |address: &String| u64::from_str_radix(address.rsplit_once('#')?.1, 16).ok();
        let ranks: HashMap<_, _> =
            (0..).zip(addresses).filter_map(|(rank, address)| Some((id_of(address.as_ref()?)?, rank))).collect();
        let (courier, from_others) = (Courier::start()?, sender.clone());
        post::listen::<Report>(node, move |peer, report| {
            let Some(&rank) = ranks.get(&peer.id()) else { return };
            let event = match report {
                Ok(Report::Here) => Event::Arrived(courier.mailbox(peer)),
                Ok(Report::Stuck(reason)) | Err(reason) => {
                    // If it is still there, it must not wait for orders.
                    peer.abort();
                    Event::Gone(reason)
                }
                Ok(report) => Event::Report(report),
            };
            let _ = from_others.send((rank, event));
        })?;

        let from_self = sender.clone();
        let reports = Arc::new(move |report| {
            let event = if let Report::Stuck(reason) = report { Event::Gone(reason) } else { Event::Report(report) };
            let _ = from_self.send((0, event));
        });
        let roll_call = RollCall::new(seat.join_timeout, seat.patience);
        let own_worker = WorkerThread::start(seat, reports)?;
        let _ = sender.send((0, Event::Arrived(own_worker.mailbox.clone())));
        let (account, mailboxes) = Default::default();
        Ok(Self { account, events, mailboxes, interruption, own_worker, roll_call })
    }

    /// Gives the plan to each of the `expected` ranks, and waits until it is ready. Rank 0 itself must be.
    pub fn gather(&mut self, mut expected: BTreeSet<usize>, plan: &Plan) -> Result<()> {
        let began = Instant::now();
        while !expected.is_empty() && self.account.signal.is_none() {
            let Some((rank, event)) = self.next_event() else {
                let late = |&rank| Some((rank, self.roll_call.lateness(rank, began.elapsed())?));
                self.account.lost.extend(expected.iter().filter_map(late));
                expected.retain(|rank| !self.account.lost.contains_key(rank));
                continue;
            };
            match event {
                Event::Arrived(mailbox) if !expected.contains(&rank) => mailbox(Order::End(None)),
                Event::Arrived(mailbox) => {
                    mailbox(Order::Plan(plan.clone()));
                    self.mailboxes.insert(rank, mailbox);
                    self.roll_call.note_report(rank, began.elapsed());
                    continue;
                }
                Event::Report(Report::Hello(Ok(member))) => drop(self.account.members.insert(rank, member)),
                Event::Report(Report::Hello(Err(reason))) if rank == 0 => return Err(Error::Unavailable(reason)),
                Event::Report(Report::Hello(Err(reason))) => {
                    self.account.lost.insert(rank, format!("cannot take part: {reason}"));
                }
                Event::Report(_) => continue,
                Event::Gone(reason) => self.lose(rank, &reason),
            }
            expected.remove(&rank);
        }
        self.account.mark_private_nics();
        Ok(())
    }

    /// Waits a moment for one, and notes any signal.
    fn next_event(&mut self) -> Option<(usize, Event)> {
        let event = self.events.recv_timeout(Duration::from_millis(50)).ok();
        let passed_on =
            if let Some((_, Event::Report(Report::Interrupted(signal)))) = event { Some(signal) } else { None };
        self.account.signal = self.account.signal.or(self.interruption.signal()).or(passed_on);
        event
    }

    fn lose(&mut self, rank: usize, reason: &str) {
        self.mailboxes.remove(&rank);
        self.account.lost.entry(rank).or_insert_with(|| format!("was lost: {reason}"));
    }

    /// Waits a moment for some.
    pub fn news(&mut self) -> Option<News> {
        match self.next_event()? {
            (rank, Event::Report(report)) => Some(News::Report(rank, report)),
            (rank, Event::Gone(reason)) => {
                self.lose(rank, &reason);
                Some(News::Lost(rank))
            }
            // It is too late.
            (_, Event::Arrived(mailbox)) => {
                mailbox(Order::End(None));
                None
            }
        }
    }

    pub fn tell(&self, rank: usize, order: Order) {
        if let Some(mailbox) = self.mailboxes.get(&rank) {
            mailbox(order);
        }
    }

    /// Ends the run at every rank, and gives them a moment to hear of that. `account` is for a listener.
    pub fn dismiss(mut self, account: Option<Account>) {
        self.mailboxes.remove(&0);
        for mailbox in self.mailboxes.values() {
            mailbox(Order::End(account.clone().map(Box::new)));
        }
        let end = Instant::now() + FAREWELL;
        while !self.mailboxes.is_empty() && Instant::now() < end {
            self.news();
        }
        // Last, since the others' orders may pass through the node that it closes.
        self.own_worker.stop();
    }
}
