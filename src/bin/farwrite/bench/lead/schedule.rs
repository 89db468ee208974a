//! Who sends to whom at the same time, and through which NICs.

use crate::bench::messages::Nic;
use crate::bench::plan::{Pattern, Plan};

/// The senders and receivers that measure at the same time, by their places among those that take part.
pub type Step = Vec<(usize, usize)>;

/// The steps among `size`, which is at least 2.
pub fn steps(plan: &Plan, size: usize) -> Box<dyn Iterator<Item = Step>> {
    let back = |step: &Step| -> Step { step.iter().map(|&(src, dst)| (dst, src)).collect() };
    let there_and_back = move |step: Step| [back(&step), step].into_iter().rev();
    match plan.pattern {
        None => Box::new([vec![(0, size - 1)]].into_iter()),
        Some(Pattern::Pairs) => Box::new(rounds(size).flat_map(there_and_back)),
        Some(Pattern::Serial) => {
            let pairs = (0..size).flat_map(move |src| (0..size).map(move |dst| (src, dst)));
            Box::new(pairs.filter(|(src, dst)| src != dst).map(|pair| vec![pair]))
        }
        Some(Pattern::Bidirectional) => Box::new(rounds(size).map(move |step| [step.clone(), back(&step)].concat())),
        Some(Pattern::Incast) => {
            Box::new((0..size).map(move |dst| (0..size).filter(|&src| src != dst).map(|src| (src, dst)).collect()))
        }
        Some(Pattern::Bisection) => {
            let (lower, upper) = (size / 2, size.div_ceil(2));
            // Of an odd number one sits out, and has its turn in the second shift.
            let shifts = if plan.all_pairs { upper } else { 1 + size % 2 };
            let across = move |shift| (0..lower).map(|src| (src, lower + (src + shift) % upper)).collect();
            Box::new((0..shifts).map(across).flat_map(there_and_back))
        }
    }
}

/// A round robin: disjoint pairs, in which everyone meets everyone once.
fn rounds(size: usize) -> impl Iterator<Item = Step> {
    // Those below `circle` stand in one. Whoever would meet itself meets the one in the middle, if there is one.
    let circle = size - 1 + size % 2;
    (0..circle).map(move |round| {
        let partner = |src| Some((2 * round + circle - src) % circle).filter(|&dst| dst != src).unwrap_or(circle);
        (0..circle).map(|src| (src, partner(src))).filter(|&(src, dst)| src < dst && dst < size).collect()
    })
}

/// Pairs of NICs in which each that works at either end appears, if it has one to meet.
pub fn pair_nics(near: &[Nic], far: &[Nic]) -> Vec<(usize, usize)> {
    let mut pairs: Vec<_> = (0..near.len()).filter_map(|index| Some((index, partner(near, index, far)?))).collect();
    for index in 0..far.len() {
        if pairs.iter().all(|&(_, taken)| taken != index) {
            pairs.extend(partner(far, index, near).map(|partner| (partner, index)));
        }
    }
    pairs
}

/// Rails are often separate networks. So a NIC meets one in its subnet, else its namesake. It meets the one in its
/// place only if the two hosts have no subnet or name in common, since otherwise its fellow is missing.
fn partner(own: &[Nic], index: usize, others: &[Nic]) -> Option<usize> {
    let nic = own.get(index).filter(|nic| nic.works())?;
    if others.iter().any(|other| other.name == nic.name && !other.works()) {
        return None;
    }
    let likeness = |a: &Nic, b: &Nic| (a.subnet.is_some() && a.subnet == b.subnet, a.name == b.name);
    let is_alike = |a: &Nic, b: &Nic| a.works() && b.works() && likeness(a, b) != (false, false);
    let are_alike = own.iter().any(|a| others.iter().any(|b| is_alike(a, b)));
    let fits = |&other: &usize| if are_alike { is_alike(nic, &others[other]) } else { others[other].works() };
    let merit = |&other: &usize| (likeness(nic, &others[other]), other == index % others.len());
    (0..others.len()).filter(fits).max_by_key(merit)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn steps_of(pattern: Pattern, all_pairs: bool, size: usize) -> Vec<Step> {
        steps(&Plan { pattern: Some(pattern), all_pairs, ..Plan::sample() }, size).collect()
    }

    fn ranks_in(step: &Step) -> usize {
        step.iter().flat_map(|&(src, dst)| [src, dst]).collect::<BTreeSet<_>>().len()
    }

    #[test]
    fn four_patterns_have_every_link_once() {
        for size in 2..20 {
            for pattern in [Pattern::Pairs, Pattern::Serial, Pattern::Bidirectional, Pattern::Incast] {
                let steps = steps_of(pattern, false, size);
                let links: BTreeSet<_> =
                    steps.concat().into_iter().filter(|&(a, b)| a != b && a.max(b) < size).collect();
                assert_eq!([links.len(), steps.concat().len()], [size * (size - 1); 2], "{pattern} of {size}");
                let shape = match pattern {
                    Pattern::Pairs => (size / 2, size / 2 * 2),
                    Pattern::Serial => (1, 2),
                    Pattern::Bidirectional => (size / 2 * 2, size / 2 * 2),
                    _ => (size - 1, size),
                };
                assert!(steps.iter().all(|step| (step.len(), ranks_in(step)) == shape), "{pattern} of {size}");
            }
        }
    }

    #[test]
    fn a_bisection_crosses_the_middle_and_leaves_nobody_out() {
        assert_eq!(steps_of(Pattern::Bisection, false, 4), [[(0, 2), (1, 3)], [(2, 0), (3, 1)]]);
        assert_eq!(ranks_in(&steps_of(Pattern::Bisection, false, 7).concat()), 7);
        assert_eq!(
            steps_of(Pattern::Bisection, true, 7).concat().into_iter().collect::<BTreeSet<_>>().len(),
            2 * 3 * 4
        );
    }

    #[test]
    fn nics_pair_by_subnet_then_by_name_and_all_that_work_are_tested() {
        let nics = |list: &[(&str, &str)]| -> Vec<_> {
            let nic = |&(name, subnet): &(&str, &str)| Nic {
                name: name.into(),
                subnet: Some(subnet.into()),
                fault: subnet.is_empty().then(String::new),
                ..Nic::default()
            };
            list.iter().map(nic).collect()
        };
        let pairs = |near, far| pair_nics(&nics(near), &nics(far));
        assert_eq!(pairs(&[("a", "x"), ("b", "y")], &[("a", "y"), ("b", "x")]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&[("a", "x"), ("b", "x")], &[("b", "x"), ("a", "x")]), [(0, 1), (1, 0)]);
        assert_eq!(pairs(&[("a", "x")], &[("c", "x"), ("d", "x")]), [(0, 0), (0, 1)]);
        assert_eq!(pairs(&[("a", "x"), ("b", "y")], &[("a", "x"), ("b", "")]), [(0, 0)]);
        assert_eq!(pairs(&[("a", "x"), ("b", "y")], &[("a", "x")]), [(0, 0)]);
        assert_eq!(pairs(&[("a", "w"), ("b", "x")], &[("c", "y"), ("d", "z")]), [(0, 0), (1, 1)]);
    }
}
