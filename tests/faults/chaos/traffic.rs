//! The operations of the chaos test. Each result is compared with what its seed says that it should be.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farwrite::{Error, Node, Peer, Queue, Receiver, RemoteSegment, Segment, Sender, Tensor};

use super::notices::HEARD;
use super::{LANES_PER_RANK, RANKS, Random};
use crate::support::Outcome;

pub const MAX_NODES: usize = 1 << 14;
/// The names that are released and made again: one that shm peers map, and one that they cannot.
pub const DATA: [&str; 2] = ["mapped", "adopted"];
/// The words that one node may write. The largest writes are long enough to be striped.
const LANE: usize = 20_000;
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

pub fn record(seed: u64, len: usize) -> Vec<u64> {
    let period: Vec<_> = (0..len.min(61) as u64).map(|i| Random(seed ^ i).next()).collect();
    let mut words = period.repeat(len.div_ceil(61));
    words.truncate(len);
    words
}

/// Checks that `words` are at that offset of that name, unless it has been made again since that generation.
pub fn check_landed(node: &Node, [which, generation, offset]: [u64; 3], words: &[u64]) -> Outcome {
    if let Some(data) = node.pool().find::<u64>(DATA[which as usize])? {
        let mut landed = vec![0; words.len()];
        data.copy_to(offset as usize, &mut landed)?;
        std::sync::atomic::fence(SeqCst);
        assert!(landed == words || data.get(0)? != generation, "a notification or a notice has overtaken its data");
    }
    Ok(())
}

/// Gives `None` if it has cancelled the call, which it does after a few polls.
fn perhaps<T>(random: &mut Random, call: impl Future<Output = farwrite::Result<T>>) -> farwrite::Result<Option<T>> {
    let mut call = pin!(call);
    for _ in 0..random.below(5) {
        match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => return outcome.map(Some),
            Poll::Pending => std::thread::yield_now(),
        }
    }
    Ok(None)
}

/// The numbers below `count`, in a random order.
fn shuffled(random: &mut Random, count: usize) -> Vec<usize> {
    let mut all: Vec<_> = (0..count).collect();
    (1..count).for_each(|last| all.swap(last, random.below(last + 1)));
    all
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
        check_landed(node, [which, generation, offset], words)?;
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
    heard: RemoteSegment<u64>,
    /// The handles in use, with their generations. They are kept until they fail, so most are used while stale.
    data: [Option<(RemoteSegment<u64>, u64)>; 2],
    requests: Sender<u64>,
    answers: Receiver<u64>,
    added: u64,
    notified: u64,
    notices: u64,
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
            heard: peer.segment(HEARD)?,
            data: [None, None],
            requests: peer.connect_tx(REQUESTS, HEAD + LANE)?,
            answers: peer.connect_rx(ANSWERS, 1)?,
            added: 0,
            notified: 0,
            notices: 0,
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
        let most = [2, 8, 300, 3000, LANE][self.random.below(5)];
        let block = [1, 7, 64, 1000][self.random.below(4)].clamp(most / 500, most);
        let len = self.random.below(most / block + 1) * block;
        let [near, far] = [(); 2].map(|()| shuffled(&mut self.random, len / block));
        let offset = 1 + self.identity.lane * LANE + self.random.below(LANE - len + 1);
        let (words, place, mut back) = (record(seed, len), data.slice(offset..offset + len), vec![0; len]);
        let (queue, staging, own) = (&mut self.queue, &self.staging, self.identity.number as usize);
        let random = &mut self.random;
        match random.below(26) {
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
            10 => *queue = perhaps(random, self.peer.queue_async())?.map_or_else(|| self.peer.queue(), Ok)?,
            11..13 => {
                queue.write_blocks(&words, &near, place, &far, Some(block), None)?;
                queue.read(place, &mut back)?;
                let is_there =
                    |(near, far): (&usize, &usize)| words[near * block..][..block] == back[far * block..][..block];
                assert!(near.iter().zip(&far).all(is_there), "a block is out of place");
            }
            13..15 => {
                staging.copy_from(0, &words)?;
                let ticket = queue.write_blocks(staging.slice(..len), &near, place, &far, Some(block), Some(0))?;
                queue.wait(ticket).and(staging.copy_from(0, &back))?;
                let ticket = queue.read_blocks(place, &far, staging.slice(..len), &near, Some(block))?;
                queue.wait(ticket).and(staging.copy_to(0, &mut back))?;
                assert!(back == words, "a list has not come back as it went");
            }
            15..17 => {
                queue.write_blocks(&words, &far, place, &far, Some(block), None)?;
                let count = self.notices + 1;
                let notice = [own as u64, count, seed, which as u64, generation, offset as u64, len as u64];
                if perhaps(random, queue.send_notice_async(bytemuck::cast_slice(&notice)))?.is_none() {
                    queue.send_notice(bytemuck::cast_slice(&notice))?;
                }
                self.notices = count;
                let mut heard = [0];
                while queue.read(self.heard.slice(own..own + 1), &mut heard).and(queue.flush()).map(|()| heard)?
                    != [count]
                {
                    std::thread::sleep(Duration::from_micros(500));
                }
            }
            17..20 => {
                let newer = record(!seed, len);
                // Writes that overlap need a flush between them.
                queue.write(&words, place).and_then(|_| queue.flush())?;
                let posted = perhaps(random, queue.write_blocks_async(&newer, &far, place, &far, Some(block), None))?;
                perhaps(random, queue.flush_async())?;
                if perhaps(random, queue.read_async(place, &mut back))?.is_none() {
                    assert!(back.iter().all(|&word| word == 0), "a cancelled read has changed its memory");
                    queue.read(place, &mut back)?;
                }
                assert!(back == if posted.is_some() { newer } else { words }, "a write is neither whole nor cancelled");
            }
            20 => {
                let old = perhaps(random, queue.fetch_add_async(&self.tallies, own, 1))?;
                let gain = queue.fetch_add(&self.tallies, own, 0)? - self.added;
                assert!(old.map_or(gain <= 1, |old| (old, gain) == (self.added, 1)), "an atomic has added {gain}");
                self.added += gain;
            }
            _ => {
                let tallies = &self.tallies;
                queue.batch(|queue| queue.write(&words, place).and_then(|_| queue.notify(tallies, own as u32)))?;
                self.notified += 1;
                let head = [self.notified, seed, which as u64, generation, offset as u64];
                let request = [&head[..], &words].concat();
                if seed.is_multiple_of(2) {
                    if perhaps(random, self.requests.write_remote_async(&request))?.is_none() {
                        self.requests.write_remote(&request)?;
                    }
                } else {
                    let mut guard = self.requests.reserve(request.len())?;
                    guard.copy_from_slice(&request);
                    guard.commit()?;
                }
                let mut answer = [0];
                if perhaps(random, self.answers.read_remote_async(&mut answer))?.is_none() {
                    answer.copy_from_slice(&self.answers.peek()?);
                }
                assert_eq!(answer, [self.notified]);
            }
        }
        self.queue.flush()
    }
}
