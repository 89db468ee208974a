//! Any rank but rank 0. It hands rank 0's orders to its worker, and as a listener prints what its caller does.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use farwrite::{Error, Node, Peer, Result};

use super::{Seat, WorkerThread};
use crate::bench::Interruption;
use crate::bench::messages::{Order, Report};
use crate::bench::output::Output;
use crate::bench::post::{self, Courier};
use crate::host::plain;

/// How long a rank that has had a signal waits for rank 0 to end the run.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Works for rank 0 in another process until that ends the run. A listener has an `output` of its own.
pub fn run_for(node: &Node, leader: Result<Peer>, seat: Seat, output: Option<Output>) -> Result<u8> {
    let (rank, is_listener) = (seat.rank, output.is_some());
    match follow(node, leader, seat, output) {
        // A rank that cannot report must not exit with a failure, or its launcher would end the others.
        Err(error) if !is_listener => {
            eprintln!("farwrite bench: rank {rank} cannot report: {}", plain(&error.to_string()));
            Ok(0)
        }
        outcome => outcome,
    }
}

fn follow(node: &Node, leader: Result<Peer>, seat: Seat, mut output: Option<Output>) -> Result<u8> {
    let (leader, interruption) = (leader?, Interruption::watch()?);
    let ((sender, orders), leader_id) = (mpsc::channel(), leader.id());
    post::listen::<Order>(node, move |peer, order| {
        if peer.id() == leader_id {
            let _ = sender.send(order);
        }
    })?;
    let reports = Courier::start()?.mailbox(leader);
    let (worker, mut interrupted_at) = (WorkerThread::start(seat, reports.clone())?, None);
    reports(Report::Here);
    let ending = loop {
        if let Some(signal) = interruption.signal() {
            let since = *interrupted_at.get_or_insert_with(|| {
                reports(Report::Interrupted(signal));
                Instant::now()
            });
            if since.elapsed() > LAST_WORDS {
                break Err(Error::Interrupted);
            }
        }
        match (orders.recv_timeout(Duration::from_millis(50)), &mut output) {
            (Ok(Ok(Order::End(account))), _) => break Ok(account),
            (Ok(Ok(Order::Row(row))), Some(output)) => output.row(*row),
            (Ok(Ok(Order::Remark(text))), Some(output)) => output.remark(&text),
            (Ok(Ok(Order::Plan(plan))), output) => {
                if let Some(output) = output {
                    output.begin(&plan);
                }
                (worker.mailbox)(Order::Plan(plan));
            }
            (Ok(Ok(order)), _) => (worker.mailbox)(order),
            (Ok(Err(reason)), _) => break Err(Error::Unavailable(format!("lost rank 0: {reason}"))),
            (Err(mpsc::RecvTimeoutError::Disconnected), _) => break Err(Error::Aborted),
            (Err(mpsc::RecvTimeoutError::Timeout), _) => {}
        }
    };
    let status = match (ending, output) {
        (Ok(Some(account)), Some(output)) => output.finish(&account).map(|ending| ending.status),
        (Ok(None), Some(_)) => Err(Error::Unavailable("the other host could not run".into())),
        (ending, _) => ending.map(|_| 0),
    };
    worker.stop();
    status
}
