//! Which of two hosts' ports make rails. No I/O.
//!
//! Rails are often separate networks, so a port is paired with one in its subnet, and then with its namesake.

use super::route::{End, Ends, FULL_MEMBER, Pkey};
use crate::config::{MAX_RAILS, Rails};

/// Each try of a pair with no path takes seconds, so only the likeliest few are tried.
const MAX_TRIES: usize = 8;

/// A pair of ports, with the addresses and the partition that they would use.
#[derive(Clone)]
pub(super) struct Pair {
    pub ends: Ends,
    /// The places of the two ports in their hosts' orders.
    near: usize,
    far: usize,
    /// It has the second family of addresses, for a fabric that does not route the first.
    is_second_choice: bool,
}

impl Pair {
    fn shares_subnet(&self) -> bool {
        self.ends.near.shares_subnet_with(&self.ends.far)
    }

    fn are_namesakes(&self) -> bool {
        let Ends { near, far } = &self.ends;
        (&near.name, near.port) == (&far.name, far.port)
    }

    fn is_likely(&self) -> bool {
        self.shares_subnet() || self.are_namesakes()
    }

    fn is_slow(&self) -> bool {
        self.ends.near.is_slow || self.ends.far.is_slow
    }

    /// Orders the pairs of one near port.
    fn unlikeliness(&self) -> impl Ord + use<> {
        (
            self.is_second_choice,
            !self.shares_subnet(),
            self.is_slow(),
            !self.are_namesakes(),
            self.near.abs_diff(self.far),
        )
    }
}

/// All the pairs of two hosts' ports that could meet.
pub(super) struct Pairs {
    /// For each near port, its pairs, the likeliest first.
    by_port: Vec<Vec<Pair>>,
    /// Why the first two ports that have addresses of one kind are no pair.
    pub mismatch: Option<String>,
}

impl Pairs {
    /// Each side lists its ends port by port, in the order that it prefers them.
    pub fn new(near: &[End], far: &[End]) -> Self {
        fn ports(ends: &[End]) -> impl Iterator<Item = (usize, &[End])> {
            ends.chunk_by(End::is_same_port).enumerate()
        }
        let mut all = Self { by_port: Vec::new(), mismatch: None };
        for (near, ours) in ports(near) {
            let mut pairs = Vec::new();
            for (far, theirs) in ports(far) {
                for (choice, ends) in addresses(ours, theirs).enumerate() {
                    match in_one_partition(ends) {
                        Ok(ends) => pairs.push(Pair { ends, near, far, is_second_choice: choice > 0 }),
                        Err(reason) => _ = all.mismatch.get_or_insert(reason),
                    }
                }
            }
            pairs.sort_by_key(Pair::unlikeliness);
            all.by_port.push(pairs);
        }
        all
    }

    /// The pairs to try for the first rail, in order. Every port has its first try before any has its second.
    pub fn tries(&self) -> Vec<Pair> {
        let mut tries: Vec<_> = self.by_port.iter().flat_map(|pairs| pairs.iter().enumerate()).collect();
        tries.sort_by_key(|(turn, pair)| (pair.is_second_choice, pair.is_slow(), !pair.is_likely(), *turn, pair.near));
        tries.into_iter().take(MAX_TRIES).map(|(_, pair)| pair.clone()).collect()
    }

    /// The rails that `wanted` asks for, starting with `first`, which works. Each says whether it is a standby.
    ///
    /// `share` is how many ports are this rank's.
    pub fn rails(&self, first: Pair, wanted: Rails, share: usize) -> Vec<(Ends, bool)> {
        let is_auto = wanted == Rails::Auto;
        let mut chosen = vec![first];
        // Pairs whose far port has a rail already.
        let mut crowded = Vec::new();
        for pairs in &self.by_port {
            let first = &chosen[0];
            let suits = |pair: &&Pair| {
                let is_alike = pair.is_second_choice == first.is_second_choice && !(is_auto && pair.is_slow());
                pair.near != first.near && pair.is_likely() && is_alike
            };
            let is_free = |pair: &&Pair| chosen.iter().all(|other| other.far != pair.far);
            match pairs.iter().filter(suits).find(is_free).cloned() {
                Some(pair) => chosen.push(pair),
                None => crowded.extend(pairs.iter().find(suits).cloned()),
            }
        }
        let apart = chosen.len();
        chosen.extend(crowded);
        let (active, count) = match wanted {
            Rails::Auto => (share.min(apart), share.min(apart).max(2).min(chosen.len())),
            Rails::All => (chosen.len(), chosen.len()),
            Rails::Count(count) => (count, count),
        };
        let rails = chosen.into_iter().cycle().take(count.min(MAX_RAILS)).enumerate();
        rails.map(|(index, pair)| (pair.ends, index >= active)).collect()
    }
}

/// The best pair of addresses of two ports, and the best of another family.
fn addresses(ours: &[End], theirs: &[End]) -> impl Iterator<Item = Ends> {
    let pairs = ours.iter().flat_map(|near| theirs.iter().map(move |far| (near, far)));
    let mut pairs: Vec<_> = pairs.filter(|(near, far)| near.can_meet(far)).collect();
    pairs.sort_by_key(|(near, far)| std::cmp::Reverse((near.gid.merit(), near.gid.bits_shared_with(&far.gid))));
    let family = |(near, _): &(&End, &End)| (near.gid.ip().is_ipv4(), near.gid.is_link_local());
    let second = pairs.iter().find(|pair| family(pair) != family(&pairs[0]) && pair.0.gid.roce_v2).copied();
    pairs.first().copied().into_iter().chain(second).map(|(near, far)| Ends { near: near.clone(), far: far.clone() })
}

/// Leaves each end the one key that it will use. Two limited members cannot reach each other.
fn in_one_partition(mut ends: Ends) -> Result<Ends, String> {
    let Ends { near, far } = &mut ends;
    let keys = near.pkeys.iter().flat_map(|&ours| far.pkeys.iter().map(move |&theirs| (ours, theirs)));
    let meet =
        |(ours, theirs): &(Pkey, Pkey)| ours.partition() == theirs.partition() && (ours.is_full() || theirs.is_full());
    let Some((ours, theirs)) = keys.filter(meet).min_by_key(|(ours, theirs)| ours.key & theirs.key & FULL_MEMBER == 0)
    else {
        return Err(format!(
            "{near} has the partition keys {}, and the peer's {far} has {}. They need one in common, with one of them \
             a full member. See FARWRITE_PKEY.",
            Pkey::list(&near.pkeys),
            Pkey::list(&far.pkeys)
        ));
    };
    (near.pkeys, far.pkeys) = (vec![ours], vec![theirs]);
    Ok(ends)
}
