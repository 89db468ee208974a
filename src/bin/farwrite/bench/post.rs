//! Orders and reports between processes. Each is JSON, in as many notices as it needs.
//!
//! Sending and receiving have a thread each, so that a link that has stalled holds up neither a clock nor the output.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use farwrite::{Error, Node, Peer, Queue, Result, within};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A notice is one byte that says whether it is a message's last, and up to this many more.
const PIECE: usize = 60 << 10;

/// Takes a message for one rank, and never waits. A rank that has gone is noticed by whoever listens for it.
pub type Mailbox<M> = Arc<dyn Fn(M) + Send + Sync>;

pub fn address_of(node: &Node) -> String {
    format!("{}#{:x}", node.address(), node.id())
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    spawned.map_err(|cause| Error::Exhausted(format!("cannot start a thread: {cause}")))
}

/// The thread that sends.
#[derive(Clone)]
pub struct Courier(mpsc::Sender<(Peer, Vec<u8>)>);

impl Courier {
    pub fn start() -> Result<Self> {
        let (sender, letters) = mpsc::channel::<(Peer, Vec<u8>)>();
        spawn("bench-courier", move || {
            let mut queues = HashMap::new();
            for (peer, text) in letters {
                // A peer that misses a message must not wait for it.
                if send(&mut queues, &peer, &text).is_err() {
                    Peer::abort(&peer);
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn mailbox<M: Serialize>(&self, peer: Peer) -> Mailbox<M> {
        let courier = self.0.clone();
        Arc::new(move |message| {
            let _ = courier.send((peer.clone(), serde_json::to_vec(&message).expect("plain data can be encoded")));
        })
    }
}

fn send(queues: &mut HashMap<u64, Queue>, peer: &Peer, text: &[u8]) -> Result<()> {
    let queue = match queues.entry(peer.id()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(peer.queue()?),
    };
    let last = text.len().div_ceil(PIECE) - 1;
    text.chunks(PIECE)
        .enumerate()
        .try_for_each(|(index, piece)| queue.send_notice(&[&[u8::from(index == last)], piece].concat()))
}

/// Hands each message that comes to `node` to `deliver`, and then the reason why no more will come from that peer.
pub fn listen<M: DeserializeOwned>(
    node: &Node,
    mut deliver: impl FnMut(Peer, Result<M, String>) + Send + 'static,
) -> Result<()> {
    let node = node.clone();
    let listener = move || {
        let mut texts = HashMap::<u64, Vec<u8>>::new();
        while let Ok(notice) = within(Duration::MAX, || node.read_notice()) {
            let Some((&is_last, piece)) = notice.data.as_deref().and_then(<[u8]>::split_first) else {
                let reason = notice.peer.names().err().map_or("it has left".into(), |error| match error {
                    Error::PeerLost { reason, .. } => reason,
                    other => other.to_string(),
                });
                deliver(notice.peer, Err(reason));
                continue;
            };
            let text = texts.entry(notice.peer.id()).or_default();
            text.extend_from_slice(piece);
            if is_last != 0 {
                let message = serde_json::from_slice(&std::mem::take(text));
                let unreadable = |cause| format!("it runs another release, or its message came damaged: {cause}");
                deliver(notice.peer, message.map_err(unreadable));
            }
        }
    };
    spawn("bench-listener", listener).map(drop)
}
