//! One rank of the chaos test: it follows its parent's orders, and counts what it holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use farwrite::{ErrorKind, Node, Options, Pool, Rails, Segment, Transport};

use super::cut::cut_a_data_connection;
use super::notices::Reader;
use super::traffic::{self, DATA, DATA_LEN, Identity, MAX_NODES};
use crate::holdings::{holdings, holdings_at_rest, is_within};
use crate::support::{Line, Outcome, abort_on_panic, comes_true, config};

const POISON: u64 = 0xdead_dead_dead_dead;

struct Rank {
    _notices: Reader,
    node: Node,
    identity: Identity,
    generations: u64,
    threads: Vec<JoinHandle<()>>,
    /// For each data name, the thread that waits for its last release and then poisons the old memory.
    releases: [Option<JoinHandle<Option<Segment<u64>>>>; 2],
    operations: HashMap<u64, Arc<AtomicU64>>,
}

/// Only the departure of one end may stop a thread. If a living peer's stops, the next order to progress fails.
pub fn tolerate(outcome: Outcome) {
    if let Err(error) = outcome {
        assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Closed), "{error:?}");
    }
}

/// A pool doubles its arenas, and keeps the newest for large segments and that for small ones. Those then have room for
/// the whole run, so a further mapping is a leak.
fn grow_arenas(pool: &Pool) -> Outcome {
    for (len, count) in [(2 << 20, 9), (128 << 10, 17)] {
        let names: Vec<_> = (0..count).map(|number| format!("filler {number}")).collect();
        names.iter().try_for_each(|name| pool.alloc::<u8>(name, len).map(drop))?;
        names.iter().try_for_each(|name| pool.release(name)?.wait())?;
    }
    Ok(())
}

impl Rank {
    fn start(transport: Transport, rails: Rails, identity: Identity) -> farwrite::Result<Self> {
        // An address of its own, so that a call to a rank that has died reaches no other program.
        let [.., high, low] = std::process::id().to_be_bytes();
        let mut config = config(transport);
        config.rails = Some(rails);
        let node = Node::listen_with(&format!("127.77.{high}.{}:0", low.max(1)), &config)?;
        if identity.number == 0 {
            grow_arenas(node.pool())?;
        }
        node.pool().alloc_with::<u64>("tallies", MAX_NODES, Options::new().counters(MAX_NODES as u32))?;
        let (threads, releases, operations) = Default::default();
        let mut rank =
            Self { _notices: Reader::start(&node)?, node, identity, generations: 0, threads, releases, operations };
        rank.publish(0).and(rank.publish(1))?;
        Ok(rank)
    }

    fn publish(&mut self, which: usize) -> Outcome {
        let (pool, name) = (self.node.pool(), DATA[which]);
        let data = if which == 0 { pool.alloc(name, DATA_LEN)? } else { pool.adopt(name, vec![0; DATA_LEN])? };
        assert_eq!(data.get(0)?, 0);
        self.generations += 1;
        data.copy_from(0, &[self.generations])
    }

    fn check_poison(&mut self, which: usize) {
        if let Some(old) = self.releases[which].take().and_then(|release| release.join().unwrap()) {
            assert!(old.to_vec().unwrap() == vec![POISON; DATA_LEN], "a write landed after its release was done");
        }
    }

    fn release(&mut self, which: usize) -> Outcome {
        // One that still waits for a stopped rank goes on unwatched.
        if self.releases[which].as_ref().is_some_and(JoinHandle::is_finished) {
            self.check_poison(which);
        }
        let old = self.node.pool().find::<u64>(DATA[which])?.unwrap();
        let release = self.node.pool().release(DATA[which])?;
        self.releases[which] = Some(std::thread::spawn(move || {
            release.wait().map_err(|error| tolerate(Err(error))).ok()?;
            old.copy_from(0, &[POISON]).unwrap();
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            old.copy_from(0, &vec![POISON; DATA_LEN]).ok().map(|()| old)
        }));
        self.publish(which)
    }

    fn meet(&mut self, number: u64, address: &str) {
        let (node, identity, address) = (self.node.clone(), self.identity, address.to_owned());
        let operations = self.operations.entry(number).or_default().clone();
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(std::thread::spawn(move || {
            tolerate(node.connect_known(&address).map(|peer| {
                std::thread::scope(|scope| {
                    scope.spawn(|| tolerate(traffic::check_for(&node, &peer, number)));
                    tolerate(traffic::run_against(&node, &peer, identity, &operations));
                });
                // This returns when the node has let go of all that it held for that peer.
                tolerate(peer.close());
            }));
        }));
    }

    /// Waits for more operations on each of those nodes, and returns how many there were since the last call.
    fn progress(&mut self, numbers: &[u64]) -> u64 {
        let counts = || numbers.iter().map(|number| &self.operations[number]);
        let total = counts().map(|count| count.swap(0, Relaxed)).sum();
        let all_moved = comes_true(|| counts().all(|count| count.load(Relaxed) >= 4));
        assert!(all_moved, "no progress with some of nodes {numbers:?}");
        total
    }

    /// Memory is registered at its first use, which the few operations before the first census may not include.
    fn pin_all(&self) -> Outcome {
        [DATA[0], DATA[1], "tallies"].iter().try_for_each(|name| self.node.pool().find::<u64>(name)?.unwrap().pin())
    }

    /// Waits for all that depended on peers that have gone, or on a node that has stopped.
    fn settle(&mut self) {
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        (0..2).for_each(|which| self.check_poison(which));
    }
}

pub fn obey(transport: Transport, rails: Rails) {
    abort_on_panic();
    let (mut line, mut rank) = (Line::to_parent(), None::<Rank>);
    let at_first = holdings(transport);
    while let Some(order) = line.try_hear() {
        let (verb, rest) = order.split_once(' ').unwrap_or((&order, ""));
        let numbers: Vec<u64> = rest.split(' ').map_while(|word| word.parse().ok()).collect();
        match (verb, &mut rank) {
            ("start", _) => {
                let identity = Identity { number: numbers[0], lane: numbers[1] as usize, seed: numbers[2] };
                let node = &rank.insert(Rank::start(transport, rails, identity).unwrap()).node;
                line.say(format!("{}#{:x}", node.address(), node.id()));
            }
            ("meet", Some(rank)) => rank.meet(numbers[0], rest.split_once(' ').unwrap().1),
            ("progress", Some(rank)) => line.say(rank.progress(&numbers)),
            ("release", Some(rank)) => line.say(rank.release(numbers[0] as usize).map(|()| "").unwrap()),
            ("cut", _) => line.say(cut_a_data_connection(numbers[0] as usize)),
            ("close" | "abort", Some(rank)) => {
                if verb == "close" {
                    rank.node.close()
                } else {
                    rank.node.abort()
                }
                rank.settle();
                line.say("");
            }
            ("census", Some(rank)) => {
                rank.settle();
                rank.pin_all().unwrap();
                while rank.node.try_accept().unwrap().is_some() {}
                line.say(holdings_at_rest(transport, rest));
            }
            ("finish", rank) => {
                *rank = None;
                let at_last = holdings_at_rest(transport, &at_first);
                line.say(if is_within(&at_last, &at_first) {
                    "nothing".into()
                } else {
                    format!("{at_last}, not {at_first}")
                });
            }
            _ => unreachable!("{order}"),
        }
    }
}
