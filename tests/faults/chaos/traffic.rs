//! The operations of the chaos test. Each result is compared with what its seed says that it should be.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use farwrite::{Error, Node, Peer, Queue, Receiver, RemoteSegment, Segment, Sender, Tensor};

use super::{LANES_PER_RANK, RANKS, Random};
use crate::support::Outcome;

pub const MAX_NODES: usize = 1 << 14;
/// The names that are released and made again: one that shm peers map, and one that they cannot.
pub const DATA: [&str; 2] = ["mapped", "adopted"];
/// The words that one node may write. The largest writes are too long to be copied into a socket's buffer.
const LANE: usize = 3000;
/// A segment's generation, and then the lanes.
pub const DATA_LEN: usize = 1 + RANKS * LANES_PER_RANK * LANE;
const REQUESTS: u64 = 0;
const ANSWERS: u64 = 1;
/// A request is these words and then the record that they describe: count, seed, name, generation, offset.
const HEAD: usize = 5;

#[derive(Clone, Copy)]
pub struct Identity {
    /// Its word and its counter in each peer's tallies.
    pub number: u64,
    pub lane: usize,
    pub seed: u64,
}

fn record(seed: u64, len: usize) -> Vec<u64> {
    let period: Vec<_> = (0..len.min(61) as u64).map(|i| Random(seed ^ i).next()).collect();
    let mut words = period.repeat(len.div_ceil(61));
    words.truncate(len);
    words
}

/// Checks, as their target, the messages and the notified writes of node `number`.
pub fn check_for(node: &Node, peer: &Peer, number: u64) -> Outcome {
    let (mut requests, mut answers) = (peer.connect_rx::<u64>(REQUESTS, HEAD + LANE)?, peer.connect_tx(ANSWERS, 1)?);
    let tallies = node.pool().find::<u64>("tallies")?.expect("it is never released");
    for expected in 1.. {
        let request = requests.peek()?;
        let (&[count, seed, which, generation, offset], words) = request.split_first_chunk().unwrap();
        assert!(count == expected && words == record(seed, words.len()), "a message is lost or damaged");
        assert_eq!(tallies.wait_from(peer, number as u32, count)?, count, "a notification was counted twice");
        if let Some(data) = node.pool().find::<u64>(DATA[which as usize])? {
            let mut landed = vec![0; words.len()];
            data.copy_to(offset as usize, &mut landed)?;
            std::sync::atomic::fence(SeqCst);
            assert!(landed == words || data.get(0)? != generation, "a notification has overtaken its data");
        }
        answers.write_remote(&[count])?;
    }
    Ok(())
}

struct Client<'a> {
    peer: &'a Peer,
    identity: Identity,
    random: Random,
    queue: Queue,
    staging: Segment<u64>,
    tallies: RemoteSegment<u64>,
    /// The handles in use, with their generations. They are kept until they fail, so most are used while stale.
    data: [Option<(RemoteSegment<u64>, u64)>; 2],
    requests: Sender<u64>,
    answers: Receiver<u64>,
    added: u64,
    notified: u64,
}

/// Runs operations on `peer` until one end is gone.
pub fn run_against(node: &Node, peer: &Peer, identity: Identity, operations: &AtomicU64) -> Outcome {
    let name = format!("staging for {}", peer.id());
    let staging = node.pool().alloc(&name, LANE)?;
    let run = || {
        let mut client = Client {
            peer,
            identity,
            random: Random(identity.seed),
            queue: peer.queue()?,
            staging,
            tallies: peer.segment("tallies")?,
            data: [None, None],
            requests: peer.connect_tx(REQUESTS, HEAD + LANE)?,
            answers: peer.connect_rx(ANSWERS, 1)?,
            added: 0,
            notified: 0,
        };
        loop {
            // Ranks that are far ahead leave the cores to the one that is starting.
            std::thread::sleep(Duration::from_millis(operations.load(Relaxed).saturating_sub(16).min(50)));
            let which = client.random.below(2);
            match client.step(which) {
                Err(Error::Released { .. } | Error::UnknownName { .. }) => {
                    client.data[which] = None;
                    client.queue.flush()?;
                }
                outcome => drop(outcome.map(|()| operations.fetch_add(1, Relaxed))?),
            }
        }
    };
    let outcome: Outcome = run();
    node.pool().release(&name)?.wait().and(outcome)
}

impl Client<'_> {
    fn handle(&mut self, which: usize) -> farwrite::Result<(RemoteSegment<u64>, u64)> {
        while self.data[which].is_none() {
            let (segment, mut generation) = (self.peer.segment(DATA[which])?, [0]);
            self.queue.read(segment.slice(..1), &mut generation)?;
            self.data[which] = (generation != [0]).then_some((segment, generation[0]));
        }
        Ok(self.data[which].clone().unwrap())
    }

    fn step(&mut self, which: usize) -> Outcome {
        let ((data, generation), seed) = (self.handle(which)?, self.random.next());
        let most = [2, 8, 300, LANE][self.random.below(4)];
        let len = self.random.below(most + 1);
        let offset = 1 + self.identity.lane * LANE + self.random.below(LANE - len + 1);
        let (words, place, mut back) = (record(seed, len), data.slice(offset..offset + len), vec![0; len]);
        let (queue, staging, own) = (&mut self.queue, &self.staging, self.identity.number as usize);
        match self.random.below(16) {
            0..3 => {
                queue.write(&words, place)?;
                queue.read(place, &mut back)?;
                assert!(back == words, "a read missed the write before it");
            }
            3..6 => {
                staging.copy_from(0, &words)?;
                let ticket = queue.write_notify(staging.slice(..len), place, 0)?;
                queue.wait(ticket).and(staging.copy_from(0, &back))?;
                let ticket = queue.read(place, staging.slice(..len))?;
                queue.wait(ticket).and(staging.copy_to(0, &mut back))?;
                assert!(back == words, "a ticket was done too early");
            }
            6..8 => {
                assert_eq!(queue.fetch_add(&self.tallies, own, 1)?, self.added);
                assert_eq!(queue.compare_swap(&self.tallies, own, self.added + 1, self.added + 2)?, self.added + 1);
                self.added += 2;
            }
            8..10 => {
                self.peer.push([(DATA[which], Tensor::new(&words).at(&[offset]))], Some((DATA[which], 1)))?;
                self.peer.pull([(DATA[which], Tensor::new_mut(&mut back).at(&[offset]))])?;
                // Each call looks the name up afresh. If it is still of that generation, both found one segment.
                let is_current = self.peer.find::<u64>(DATA[which])?.map(|now| {
                    let mut found = [0];
                    queue.read(now.slice(..1), &mut found).map(|_| found == [generation])
                });
                assert!(back == words || is_current.transpose()? != Some(true), "a pull missed the push before it");
            }
            10 => *queue = self.peer.queue()?,
            _ => {
                let tallies = &self.tallies;
                queue.batch(|queue| queue.write(&words, place).and_then(|_| queue.notify(tallies, own as u32)))?;
                self.notified += 1;
                let head = [self.notified, seed, which as u64, generation, offset as u64];
                let request = [&head[..], &words].concat();
                if seed.is_multiple_of(2) {
                    self.requests.write_remote(&request)?;
                } else {
                    let mut guard = self.requests.reserve(request.len())?;
                    guard.copy_from_slice(&request);
                    guard.commit()?;
                }
                assert_eq!(*self.answers.peek()?, [self.notified]);
            }
        }
        self.queue.flush()
    }
}
