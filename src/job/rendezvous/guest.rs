//! The side of the meeting that every rank but 0 takes.

use std::time::{Duration, Instant};

use super::board::Board;
use super::roster::Hello;
use super::{Answer, CHUNK, Meeting, OVER, decode, encode, listen, overtime};
use crate::{Error, ErrorKind, Node, Peer, Receiver, Result, tags, within};

/// How long a posted address may refuse our secret before that counts. A stale one may lead to a stranger.
const DOUBT: Duration = Duration::from_secs(10);
/// How long past its deadline a guest waits to hear which ranks are missing.
const LAST_CALL: Duration = Duration::from_secs(3);
/// When a rank that has found no meeting says so, since its deadline may be minutes away.
const WARN_AFTER: Duration = Duration::from_secs(30);

pub(super) fn attend(meeting: &Meeting<'_>) -> Result<Vec<String>> {
    let node = listen(meeting.host, 0, &meeting.config)?;
    let host = find_host(meeting, &node)?;
    exchange(meeting, &host)?.map_err(|fault| fault.into_error(meeting.place))
}

/// Tries until the meeting is open: rank 0 may start last, its name may not resolve yet, and a post may be stale.
fn find_host(meeting: &Meeting<'_>, node: &Node) -> Result<Peer> {
    let began = Instant::now();
    let mut attempt = Duration::from_secs(2);
    let (mut refused_since, mut warned) = (None, false);
    let mut obstacle = String::from("no answer");
    loop {
        let outcome = meeting.board.read(&meeting.deadline).and_then(|address| {
            let address = address.ok_or_else(|| Error::Unavailable("rank 0 has not posted its address".into()))?;
            let host = within(attempt.min(meeting.deadline.remaining()), || knock(meeting, node, &address))?;
            host.ok_or_else(|| Error::Unavailable(format!("the node at {address} is not starting this job")))
        });
        let error = match outcome {
            Ok(host) => return Ok(host),
            Err(error) => error,
        };
        let fixed = matches!(meeting.board, Board::Fixed(_));
        match error.kind() {
            ErrorKind::Interrupted | ErrorKind::Exhausted => return Err(error),
            ErrorKind::InvalidArgument if matches!(error, Error::BadSetting { .. }) => return Err(error),
            ErrorKind::AccessDenied | ErrorKind::Protocol => {
                let since = *refused_since.get_or_insert_with(Instant::now);
                if fixed || since.elapsed() > DOUBT {
                    return Err(error);
                }
            }
            ErrorKind::Timeout => attempt = (attempt * 2).min(Duration::from_secs(30)),
            _ => refused_since = None,
        }
        // An attempt that the deadline cut short says less than the one before it.
        if !meeting.deadline.remaining().is_zero() {
            obstacle = error.to_string();
        }
        tracing::debug!("no meeting yet: {obstacle}");
        let what = || {
            let (rank, place) = (meeting.hello.rank, meeting.place);
            format!(
                "rank 0 to meet rank {rank} at {place} ({obstacle}). Check that rank 0 runs, that FARWRITE_RENDEZVOUS \
                 names a place that all ranks reach, and that no other process has joined as rank {rank}"
            )
        };
        if began.elapsed() > WARN_AFTER && !std::mem::replace(&mut warned, true) {
            tracing::warn!("still waiting for {}", what());
        }
        // Prompt when ranks start together, and light on the file system or etcd when thousands wait long.
        let pause = (began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
        meeting.deadline.pause(pause, what)?;
    }
}

/// Connects to `address`, and returns the node there if it holds this job's meeting and still takes guests.
pub(super) fn knock(meeting: &Meeting<'_>, node: &Node, address: &str) -> Result<Option<Peer>> {
    let host = node.connect_known(address)?;
    let names = host.names()?;
    if names.contains(&meeting.sign) && !names.iter().any(|name| name == OVER) {
        host.set_label("rank 0");
        return Ok(Some(host));
    }
    let _ = host.close();
    Ok(None)
}

/// Says hello and waits for the answer.
pub(super) fn exchange(meeting: &Meeting<'_>, host: &Peer) -> Result<Answer> {
    let patience = meeting.deadline.remaining();
    let mut bytes = Vec::new();
    let mut answers = within(patience, || {
        let mut hello = host.connect_tx::<u8>(tags::RENDEZVOUS_HELLO, CHUNK)?;
        hello.write_remote(&encode(&Hello {
            patience,
            address: meeting.address_for(host),
            ..meeting.hello.clone()
        })?)?;
        host.connect_rx::<u8>(tags::RENDEZVOUS_ANSWER, CHUNK)
    })?;
    match within(meeting.deadline.remaining(), || read_answer(&mut answers, &mut bytes)) {
        // The host knows our deadline, and is about to say who is missing.
        Err(Error::Timeout { after, .. }) => {
            overtime(LAST_CALL, || read_answer(&mut answers, &mut bytes)).map_err(|_| Error::Timeout {
                what: format!("rank 0 to say that every rank has joined the job at {}", meeting.place),
                after,
            })?;
        }
        outcome => outcome?,
    }
    decode(&bytes, host)
}

/// A message below the capacity is the last.
fn read_answer(answers: &mut Receiver<u8>, bytes: &mut Vec<u8>) -> Result<()> {
    loop {
        let chunk = answers.peek()?;
        bytes.extend_from_slice(&chunk);
        if chunk.len() < CHUNK {
            return Ok(());
        }
    }
}
