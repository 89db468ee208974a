//! Two ranks that write, read, notify, add and reduce without a pause, and check every byte and count, while links
//! fail.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use farwrite::{Deadline, Error, Job, Peer, Rail, Reduce, Result, within};

const KINDS: [&str; 5] = ["writes", "reads", "atomics", "notices", "allreduces"];
/// What a target fills its inbox with as soon as it has checked a round. A write that lands late or twice spoils that.
const REUSED: u8 = 0;

/// What a rank's test sees of the traffic.
pub struct Ordeal<'a> {
    job: &'a Job,
    pub peer: Peer,
    len: usize,
    /// Bytes that are never [`REUSED`], of which each round takes another stretch.
    noise: Vec<u8>,
    rounds: [AtomicU64; KINDS.len()],
    /// This rank's faults are over; both ranks' are; both ranks have stopped posting.
    stages: [AtomicBool; 3],
}

/// Runs the traffic, with operations of `len` bytes, until `faults` has returned at both ranks.
pub fn run(job: &Job, len: usize, faults: impl FnOnce(&Ordeal<'_>)) -> Result<()> {
    let noise = (0..len + 251).map(|at| ((at + at / 4099) % 251) as u8 + 1).collect();
    let (peer, rounds, stages) = (job.peer(1 - job.rank())?, Default::default(), Default::default());
    let ordeal = &Ordeal { job, peer, len, noise, rounds, stages };
    let pool = job.pool();
    let (inbox, word) = (pool.alloc::<u8>("inbox", len)?, pool.alloc::<u64>("word", 1)?);
    pool.alloc::<u8>("still", len)?.copy_from(0, ordeal.pattern(7))?;
    job.barrier()?;
    let notices = std::thread::scope(|scope| {
        /// Ends every wait at both ranks if this thread fails.
        struct AbortOnPanic<'a>(&'a Job);
        impl Drop for AbortOnPanic<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.node().abort();
                }
            }
        }
        let spawn = |work: fn(&Ordeal<'_>) -> Result<u64>| {
            scope.spawn(move || {
                let _guard = AbortOnPanic(job);
                work(ordeal).unwrap()
            })
        };
        let _guard = AbortOnPanic(job);
        let posters = [spawn(|it| it.write()), spawn(|it| it.read()), spawn(|it| it.add()), spawn(|it| it.reduce())];
        let (checker, notices) = (spawn(|it| it.check_writes()), spawn(|it| it.check_notices()));
        ordeal.await_progress();
        faults(ordeal);
        ordeal.stages[0].store(true, SeqCst);
        posters.into_iter().for_each(|poster| _ = poster.join().unwrap());
        job.barrier().unwrap();
        ordeal.stages[2].store(true, SeqCst);
        checker.join().unwrap();
        notices.join().unwrap()
    });
    let mut both = [0; 4];
    job.allgather(&[0, 2].map(|kind| ordeal.rounds[kind].load(SeqCst)), &mut both)?;
    let [writes, adds] = both[2 * (1 - job.rank())..][..2] else { unreachable!() };
    assert_eq!([inbox.count(0)?, word.get(0)?, notices], [writes, adds, adds]);
    assert!(inbox.to_vec()? == vec![REUSED; len], "a write has landed late");
    job.barrier()
}

impl Ordeal<'_> {
    fn pattern(&self, round: u64) -> &[u8] {
        &self.noise[round as usize % 251..][..self.len]
    }

    /// Repeats `round` with its number from 0, until both ranks' faults are over.
    fn repeat(&self, kind: usize, mut round: impl FnMut(u64) -> Result<()>) -> Result<u64> {
        while !self.stages[1].load(SeqCst) {
            round(self.rounds[kind].load(SeqCst))?;
            self.rounds[kind].fetch_add(1, SeqCst);
        }
        Ok(0)
    }

    /// From a segment, from plain memory and as a list, in turn. It learns of delivery only from the target.
    fn write(&self) -> Result<u64> {
        let (inbox, mut queue) = (self.peer.segment::<u8>("inbox")?, self.peer.queue()?);
        let source = self.job.pool().alloc::<u8>("source", self.len)?;
        let answers = self.job.pool().find::<u8>("inbox")?.unwrap();
        let blocks: Vec<_> = (0..self.len / 4096).rev().collect();
        self.repeat(0, |round| {
            source.copy_from(0, self.pattern(round))?;
            match round % 3 {
                0 => queue.write_notify(&source, &inbox, 0)?,
                1 => queue.write_notify(self.pattern(round), &inbox, 0)?,
                _ => queue.write_blocks(&source, &blocks, &inbox, &blocks, Some(4096), Some(0))?,
            };
            assert_eq!(answers.wait_from(&self.peer, 1, round + 1)?, round + 1);
            Ok(())
        })
    }

    /// Repeats a short wait until it gives something, or the other rank has stopped posting.
    fn next<T>(&self, wait: impl Fn() -> Result<T>) -> Result<Option<T>> {
        loop {
            let is_over = self.stages[2].load(SeqCst);
            match within(Duration::from_millis(50), &wait) {
                Err(Error::Timeout { .. }) if is_over => return Ok(None),
                Err(Error::Timeout { .. }) => {}
                outcome => return outcome.map(Some),
            }
        }
    }

    fn check_writes(&self) -> Result<u64> {
        let (theirs, mut queue) = (self.peer.segment::<u8>("inbox")?, self.peer.queue()?);
        let (inbox, reused) = (self.job.pool().find::<u8>("inbox")?.unwrap(), vec![REUSED; self.len]);
        let mut round = 0;
        while let Some(count) = self.next(|| inbox.wait_from(&self.peer, 0, round + 1))? {
            assert!(count == round + 1 && inbox.to_vec()? == self.pattern(round), "round {round} has count {count}");
            inbox.copy_from(0, &reused)?;
            queue.notify(&theirs, 1)?;
            round += 1;
        }
        Ok(round)
    }

    fn read(&self) -> Result<u64> {
        let (still, mut queue) = (self.peer.segment::<u8>("still")?, self.peer.queue()?);
        let copy = self.job.pool().alloc::<u8>("copy", self.len)?;
        self.repeat(1, |round| {
            let mut bytes = vec![REUSED; self.len];
            if round % 2 == 0 {
                queue.read(&still, &mut bytes)?;
            } else {
                copy.copy_from(0, &bytes)?;
                queue.read(&still, &copy).and_then(|ticket| queue.wait(ticket))?;
                bytes = copy.to_vec()?;
            }
            assert!(bytes == self.pattern(7), "read {round} is wrong");
            Ok(())
        })
    }

    fn add(&self) -> Result<u64> {
        let (word, mut queue) = (self.peer.segment::<u64>("word")?, self.peer.queue()?);
        self.repeat(2, |round| {
            queue.send_notice(&round.to_le_bytes())?;
            assert_eq!(queue.fetch_add(&word, 0, 1)?, round);
            Ok(())
        })
    }

    fn check_notices(&self) -> Result<u64> {
        let mut count = 0u64;
        while let Some(notice) = self.next(|| self.job.node().read_notice())? {
            assert_eq!(notice.data, Some(count.to_le_bytes().into()));
            count = self.rounds[3].fetch_add(1, SeqCst) + 1;
        }
        Ok(count)
    }

    /// Its first element counts the ranks whose faults are over.
    fn reduce(&self) -> Result<u64> {
        let (mut group, words) = (self.job.group(&[0, 1], 1)?, self.len / 8);
        self.repeat(4, |round| {
            let noise: &[i64] = &bytemuck::pod_collect_to_vec(self.pattern(round));
            // Rank 1 brings zeros, so that checking takes no loop. The guest is slow.
            let mut values = if self.job.rank() == 0 { noise.to_vec() } else { vec![0; words] };
            values[0] = self.stages[0].load(SeqCst).into();
            group.allreduce(&mut values[..], Reduce::Sum)?;
            assert!(values[1..] == noise[1..], "allreduce {round} is wrong");
            self.stages[1].store(values[0] == 2, SeqCst);
            Ok(())
        })
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl Fn(&[Rail]) -> bool) {
        let deadline = Deadline::after(Duration::from_secs(100));
        while !holds(&self.peer.rails().unwrap()) {
            assert!(self.peer.is_alive(), "the peer is lost: {:?}", self.peer.names());
            let what = || format!("{what}, with {:?} and {:?} {KINDS:?}", self.peer.rails(), self.rounds);
            deadline.pause(Duration::from_millis(10), what).unwrap();
        }
    }

    /// Waits until an operation of each kind has begun and ended.
    pub fn await_progress(&self) {
        let before = self.rounds.each_ref().map(|rounds| rounds.load(SeqCst));
        self.wait_until("progress", |_| self.rounds.iter().zip(before).all(|(now, then)| now.load(SeqCst) > then + 1));
    }

    /// Has a rail fail in the middle of the traffic, which must go on, and sees it come back and carry bytes again.
    pub fn fail_and_mend(&self, local: &str, fail: impl FnOnce(), mend: impl FnOnce()) {
        let of = |rails: &[Rail]| rails.iter().find(|rail| rail.local == local).expect(local).clone();
        self.wait_until("all rails to be up", |rails| rails.iter().all(|rail| rail.up));
        fail();
        self.wait_until("the rail to be down", |rails| !of(rails).up);
        self.await_progress();
        let carried = of(&self.peer.rails().unwrap()).bytes;
        mend();
        self.wait_until("the rail to be used again", |rails| of(rails).up && of(rails).bytes > carried);
    }

    /// Runs `faults` here after the lower rank has run its own.
    pub fn in_turn(&self, faults: impl FnOnce()) {
        if self.job.rank() == 1 {
            self.peer.connect_rx::<u8>(9, 1).unwrap().peek().unwrap();
        }
        faults();
        if self.job.rank() == 0 {
            self.peer.connect_tx::<u8>(9, 1).unwrap().write_remote(&[1]).unwrap();
        }
    }
}
