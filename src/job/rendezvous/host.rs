//! Rank 0's side of the meeting. A guest that waits costs one socket.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::board::Board;
use super::roster::{Fault, Hello, Roster};
use super::{
    Absence, Answer, CHUNK, EVERY_INTERFACE, FAREWELL, Meeting, OVER, decode, encode, guest, listen, overtime,
};
use crate::address::Endpoint;
use crate::job::address_with_id;
use crate::job::place::Place;
use crate::sys::thread::spawn_scoped;
use crate::{Error, ErrorKind, Node, Peer, Receiver, Result, tags, within};

/// How often the host looks for lost guests and at the board.
const ROUND: Duration = Duration::from_millis(250);
/// How long a failed meeting stays open, so that ranks that come late learn why.
const LINGER: Duration = Duration::from_secs(10);
/// How long the port may stay taken, by a run that is still ending.
const PORT_PATIENCE: Duration = Duration::from_secs(3);
/// Guests that are answered at once. Each takes a socket more meanwhile.
const COURIERS: usize = 8;

pub(super) fn hold(meeting: &Meeting<'_>) -> Result<Vec<String>> {
    allow_descriptors(meeting.hello.size);
    let node = match meeting.place {
        Place::Address(endpoint) => take_port(meeting, endpoint)?,
        _ => listen(meeting.host, 0, &meeting.config)?,
    };
    node.pool().alloc::<u8>(&meeting.sign, 0)?;
    let mut host = Host {
        meeting,
        address: address_with_id(&node),
        node,
        roster: Roster::new(meeting.hello.clone()),
        arriving: Vec::new(),
        waiting: Vec::new(),
        began: Instant::now(),
        patience: meeting.deadline.remaining(),
    };
    host.post()?;
    tracing::debug!("the meeting is open at {}", host.address);
    let outcome = host.gather();
    // After a restart, or for a second job of the same processes, a guest may come while this node is closing.
    let _ = host.node.pool().alloc::<u8>(OVER, 0);
    meeting.board.clear(&host.address);
    let answer = match (&outcome, host.roster.fault()) {
        (_, Some(fault)) => Err(fault.clone()),
        (Err(error), None) => Err(Fault::Host(error.to_string())),
        (Ok(()), None) => Ok(host.addresses()),
    };
    host.answer_all(&answer)?;
    outcome?;
    answer.map_err(|fault| fault.into_error(meeting.place))
}

/// The usual soft limit of 1,024 is too low for a large meeting, and the hard limit seldom is.
fn allow_descriptors(size: usize) {
    let limit = getrlimit(Resource::Nofile);
    let wanted = (3 * size as u64 + 256).min(limit.maximum.unwrap_or(u64::MAX));
    if limit.current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}

fn take_port(meeting: &Meeting<'_>, endpoint: &Endpoint) -> Result<Node> {
    let began = Instant::now();
    let is_loopback_address = meeting.host != EVERY_INTERFACE && endpoint.is_loopback() && endpoint.ip().is_some();
    let host = if is_loopback_address { &endpoint.host } else { meeting.host };
    loop {
        let cause = match listen(host, endpoint.port, &meeting.config) {
            Ok(node) => return Ok(node),
            Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
            Err(error) => error,
        };
        let paused = meeting.deadline.pause(Duration::from_millis(50), String::new);
        if paused == Err(Error::Interrupted) {
            return Err(Error::Interrupted);
        }
        // The holder may be another rank 0 of this job, whose guests should hear of that.
        if let Some(fault) = challenge(meeting, &endpoint.to_string()) {
            return Err(fault.into_error(meeting.place));
        }
        if paused.is_err() || began.elapsed() > PORT_PATIENCE {
            return Err(Error::Unavailable(format!(
                "rank 0 cannot start the job at {endpoint}, which FARWRITE_RENDEZVOUS can change: {cause}"
            )));
        }
    }
}

/// Visits `address` as a second rank 0. If this job is meeting there, it fails, and this is why.
fn challenge(meeting: &Meeting<'_>, address: &str) -> Option<Fault> {
    let node = listen(meeting.host, 0, &meeting.config).ok()?;
    let limit = meeting.deadline.remaining();
    let rival = within(limit.min(Duration::from_secs(2)), || guest::knock(meeting, &node, address)).ok()??;
    within(FAREWELL, || guest::exchange(meeting, &rival)).ok()?.err()
}

struct Host<'a> {
    meeting: &'a Meeting<'a>,
    node: Node,
    address: String,
    roster: Roster,
    /// Connected, with no hello yet.
    arriving: Vec<(Peer, Receiver<u8>, Instant)>,
    /// Owed an answer.
    waiting: Vec<(Peer, usize)>,
    began: Instant,
    /// The time from `began` at which the first rank gives up.
    patience: Duration,
}

impl Host<'_> {
    fn post(&self) -> Result<()> {
        let Meeting { board, deadline, place, .. } = self.meeting;
        let mut obstacle = None;
        loop {
            match board.post(&self.address, deadline) {
                Err(Error::Unavailable(reason)) => {
                    let reason = obstacle.get_or_insert(reason);
                    deadline
                        .pause(ROUND, || format!("FARWRITE_RENDEZVOUS={place} to take rank 0's address ({reason})"))?;
                }
                outcome => return outcome,
            }
        }
    }

    fn addresses(&self) -> Vec<String> {
        let mut addresses = self.roster.addresses();
        // A guest on this host may have come over loopback.
        if let Some((guest, _)) = self.waiting.iter().find(|(guest, _)| !guest.is_on_loopback()) {
            addresses[0] = self.meeting.address_for(guest);
        }
        addresses
    }

    /// Returns when the roster is full, the time is up, or everyone who can be told of a fault has been told.
    fn gather(&mut self) -> Result<()> {
        let mut last_round = Instant::now();
        let mut failed_at = None;
        loop {
            self.let_in()?;
            self.read_hellos();
            if self.roster.is_full() {
                return Ok(());
            }
            if self.began.elapsed() >= self.patience {
                if self.meeting.absence == Absence::Fatal {
                    self.roster.fail(Fault::Missing { ranks: self.roster.missing(), after: self.began.elapsed() });
                }
                return Ok(());
            }
            if last_round.elapsed() >= ROUND {
                // A board that is away for a while harms no guest that has come.
                if self.look_around() == Err(Error::Interrupted) {
                    return Err(Error::Interrupted);
                }
                last_round = Instant::now();
            }
            if let Some(fault) = self.roster.fault().cloned() {
                // A loss must fail the job at once, so that its launcher can start it again.
                if matches!(fault, Fault::Lost { .. }) || failed_at.get_or_insert_with(Instant::now).elapsed() > LINGER
                {
                    return Ok(());
                }
                self.answer_all(&Err(fault))?;
            }
        }
    }

    /// Takes new connections, waiting a little for the first.
    fn let_in(&mut self) -> Result<()> {
        let expecting = self.arriving.last().is_some_and(|(_, _, since)| since.elapsed() < Duration::from_secs(1));
        let pause = Duration::from_millis(if expecting { 2 } else { 50 });
        let mut next = match within(pause, || self.node.accept()) {
            Err(Error::Timeout { .. }) => None,
            outcome => Some(outcome?),
        };
        while let Some(peer) = next {
            if let Ok(hellos) = peer.connect_rx(tags::RENDEZVOUS_HELLO, CHUNK) {
                self.arriving.push((peer, hellos, Instant::now()));
            }
            next = self.node.try_accept()?;
        }
        Ok(())
    }

    fn read_hellos(&mut self) {
        let mut buffer = [0; CHUNK];
        self.arriving.retain_mut(|(peer, hellos, _)| {
            // Whoever leaves without a hello was looking for another job.
            let Some(length) = hellos.try_read_remote(&mut buffer).transpose() else { return true };
            if let Ok(hello) = length.and_then(|length| decode::<Hello>(&buffer[..length], peer)) {
                tracing::debug!("rank {} has come", hello.rank);
                self.patience = self.patience.min(self.began.elapsed().saturating_add(hello.patience));
                self.waiting.push((peer.clone(), hello.rank));
                self.roster.admit(hello);
            }
            false
        });
    }

    fn look_around(&mut self) -> Result<()> {
        if let Some(index) = self.waiting.iter().position(|(peer, _)| !peer.is_alive()) {
            match self.meeting.absence {
                Absence::Fatal => self.roster.fail(Fault::Lost { rank: self.waiting[index].1 }),
                Absence::Allowed => self.roster.strike_off(self.waiting.remove(index).1),
            }
        }
        let Meeting { board, deadline, .. } = self.meeting;
        if matches!(board, Board::Fixed(_)) || self.roster.fault().is_some() {
            return Ok(());
        }
        // Someone may have removed our post, or put theirs in its place.
        let posted = board.read(deadline)?;
        if posted.as_ref() != Some(&self.address) {
            match posted.and_then(|address| challenge(self.meeting, &address)) {
                Some(fault) => self.roster.fail(fault),
                None => board.post(&self.address, deadline)?,
            }
        }
        Ok(())
    }

    /// A guest that cannot be told has died or fallen silent, which the job finds out when it needs that rank.
    fn answer_all(&mut self, answer: &Answer) -> Result<()> {
        let bytes = encode(answer)?;
        let couriers = self.waiting.len().min(COURIERS);
        let guests = Mutex::new(std::mem::take(&mut self.waiting));
        let deliver = || {
            while let Some((peer, rank)) = guests.lock().ok().and_then(|mut guests| guests.pop()) {
                if let Err(error) = within(FAREWELL * 3, || send_answer(&peer, &bytes)) {
                    tracing::debug!("cannot tell rank {rank} how the meeting ended: {error}");
                }
            }
        };
        overtime(Duration::MAX, || {
            std::thread::scope(|scope| {
                // If a thread cannot be had, the others do its share.
                for _ in 1..couriers {
                    let _ = spawn_scoped(scope, "farwrite-answer", deliver);
                }
                deliver();
            });
            Ok(())
        })
    }
}

fn send_answer(guest: &Peer, bytes: &[u8]) -> Result<()> {
    let mut answers = guest.connect_tx::<u8>(tags::RENDEZVOUS_ANSWER, CHUNK)?;
    let (whole, last) = bytes.as_chunks::<CHUNK>();
    whole.iter().try_for_each(|chunk| answers.write_remote(chunk))?;
    answers.write_remote(last)?;
    answers.close()
}
