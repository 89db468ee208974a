//! Rank 0's record of who has come, and what is wrong with the job. It does no I/O and reads no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// What a rank tells rank 0.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub size: usize,
    /// Its node's address and id.
    pub address: String,
    /// Its process and host, for messages.
    pub process: String,
    /// How much longer it will wait.
    pub patience: Duration,
}

/// Why a job cannot start. Every rank that has come gets the same one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fault {
    Conflict(String),
    Lost {
        rank: usize,
    },
    Missing {
        ranks: String,
        after: Duration,
    },
    /// Rank 0 has an error of its own.
    Host(String),
}

impl Fault {
    pub fn claimed_twice(rank: usize, first: &str, second: &str) -> Self {
        Self::Conflict(format!(
            "two processes claim rank {rank}: {first} and {second}. Give each its own rank; or, if they belong to \
             two jobs, give each job its own FARWRITE_RENDEZVOUS."
        ))
    }

    pub fn into_error(self, place: impl std::fmt::Display) -> Error {
        match self {
            Self::Conflict(message) => Error::Protocol(format!("cannot start the job at {place}: {message}")),
            Self::Lost { rank } => Error::PeerLost {
                peer: format!("rank {rank}"),
                reason: format!("it left {place} before every rank had come"),
                peer_id: None,
                rank: Some(rank),
            },
            Self::Missing { ranks, after } => {
                Error::Timeout { what: format!("{ranks} to join the job at {place}"), after }
            }
            Self::Host(reason) => Error::PeerLost { peer: "rank 0".into(), reason, peer_id: None, rank: Some(0) },
        }
    }
}

pub(super) struct Roster {
    size: usize,
    /// The largest size that anyone has claimed.
    largest: usize,
    present: BTreeMap<usize, Hello>,
    fault: Option<Fault>,
}

impl Roster {
    pub fn new(host: Hello) -> Self {
        Self { size: host.size, largest: host.size, present: BTreeMap::from([(0, host)]), fault: None }
    }

    pub fn admit(&mut self, hello: Hello) {
        self.largest = self.largest.max(hello.size);
        if hello.size != self.size || hello.rank >= self.size {
            self.fail(Fault::Conflict(format!(
                "rank {} ({}) says that the size is {}, and rank 0 that it is {}",
                hello.rank, hello.process, hello.size, self.size
            )));
        } else if let Some(first) = self.present.get(&hello.rank) {
            self.fail(Fault::claimed_twice(hello.rank, &first.process, &hello.process));
        }
        self.present.entry(hello.rank).or_insert(hello);
    }

    /// Forgets a guest that has left. A second rank 0 is a conflict, and does not take the host with it.
    pub fn strike_off(&mut self, rank: usize) {
        if rank > 0 {
            self.present.remove(&rank);
        }
    }

    /// Records `fault`, unless there is an earlier one.
    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Whether nobody else is expected.
    pub fn is_full(&self) -> bool {
        self.present.len() >= self.largest
    }

    /// That of a rank that has not come is empty.
    pub fn addresses(&self) -> Vec<String> {
        (0..self.size)
            .map(|rank| self.present.get(&rank).map_or(String::new(), |hello| hello.address.clone()))
            .collect()
    }

    pub fn missing(&self) -> String {
        name_absent(self.present.keys().copied().filter(|&rank| rank < self.size), self.size)
    }
}

/// The ranks below `size` that are not in the rising list `came`, which has rank 0. As in `rank 3` or `ranks 1, 4-7`.
pub(in crate::job) fn name_absent(came: impl Iterator<Item = usize> + Clone, size: usize) -> String {
    let gaps = came.clone().zip(came.skip(1).chain([size])).map(|(low, high)| low + 1..high);
    let gaps: Vec<_> = gaps.filter(|gap| !gap.is_empty()).collect();
    let count = |gaps: &[std::ops::Range<usize>]| gaps.iter().map(|gap| gap.len()).sum::<usize>();
    let (shown, rest) = gaps.split_at(gaps.len().min(16));
    let shown = shown.iter().map(|gap| match gap.len() {
        1 => gap.start.to_string(),
        _ => format!("{}-{}", gap.start, gap.end - 1),
    });
    let noun = if count(&gaps) == 1 { "rank" } else { "ranks" };
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", count(rest)) };
    format!("{noun} {}{more}", shown.collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roster(size: usize, others: &[(usize, usize)]) -> Roster {
        let hello = |rank: usize, size| Hello {
            rank,
            size,
            address: format!("at {rank}"),
            process: "a process".into(),
            patience: Duration::MAX,
        };
        let mut roster = Roster::new(hello(0, size));
        others.iter().for_each(|&(rank, size)| roster.admit(hello(rank, size)));
        roster
    }

    #[test]
    fn addresses_are_in_rank_order_whatever_the_order_of_arrival() {
        let roster = roster(3, &[(2, 3), (1, 3)]);
        assert!(roster.is_full() && roster.fault().is_none());
        assert_eq!(roster.addresses(), ["at 0", "at 1", "at 2"]);
    }

    #[test]
    fn the_first_conflict_stands_and_latecomers_are_still_expected() {
        let roster = roster(2, &[(1, 3), (1, 2)]);
        let message = roster.fault().unwrap().clone().into_error("here").to_string();
        assert!(message.contains("rank 1 (a process) says that the size is 3"), "{message}");
        assert!(!roster.is_full());
    }

    #[test]
    fn missing_ranks_are_listed_briefly() {
        assert_eq!(roster(3, &[(1, 3)]).missing(), "rank 2");
        assert_eq!(roster(9, &[(2, 9), (3, 9), (8, 9)]).missing(), "ranks 1, 4-7");
        let evens: Vec<_> = (1..50).map(|half| (2 * half, 100)).collect();
        assert!(roster(100, &evens).missing().ends_with("29, 31 and 34 more"));
    }
}
