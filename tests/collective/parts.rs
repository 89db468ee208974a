//! All-to-all, gather, scatter and the uneven allgather.

use std::time::Duration;

use farwrite::{Config, Error, ErrorKind, Job, Result, Transport, within};

use crate::failures::assert_names;
use crate::{affordable, large, ranks, ranks_with};

crate::over_every_transport!(
    each_rank_gets_its_part_from_every_other_whatever_the_counts,
    gather_and_scatter_undo_each_other_from_every_root,
    an_uneven_allgather_gives_every_rank_all_the_parts,
    an_input_may_be_its_own_output,
    counts_that_differ_are_named_on_every_rank_and_no_buffer_changes,
    a_rank_lost_in_the_middle_of_an_all_to_all_is_named_on_every_rank,
    a_closed_group_leaves_nothing_in_the_pool,
);

fn part(from: usize, to: usize, len: usize) -> impl Iterator<Item = u16> {
    (0..len).map(move |index| (index * 7 + index / 65_521 + from * 1_009 + to * 31) as u16)
}

/// An all-to-all in which `count(from, to)` elements go between each pair.
fn exchange(job: &Job, count: impl Fn(usize, usize) -> usize) -> Result<()> {
    let (me, all) = (job.rank(), 0..job.size());
    let (sent, expected): (Vec<_>, Vec<_>) = all.clone().map(|other| (count(me, other), count(other, me))).unzip();
    let input: Vec<_> = all.clone().flat_map(|to| part(me, to, sent[to])).collect();
    let mut output = vec![0; expected.iter().sum()];
    job.all_to_all(&input, &mut output, Some(&sent), Some(&expected))?;
    assert!(output.into_iter().eq(all.flat_map(|from| part(from, me, expected[from]))), "rank {me}");
    Ok(())
}

fn each_rank_gets_its_part_from_every_other_whatever_the_counts(transport: Transport) {
    for size in affordable(transport, &[3, 1, 2, 5]) {
        ranks(size, transport, |job| {
            // Parts that ride with the opening exchange, that fill an inbox to the byte, and that wrap round it.
            let lengths = [0, 1, 64, 65, 16 << 10, 128 << 10, 1_000, 50_001, 3 * large(transport)];
            exchange(job, |from, to| (from + to) % 3)?;
            for round in 0..if transport == Transport::Verbs { 2 } else { lengths.len() } {
                exchange(job, |from, to| lengths[(from * 4 + to * to + round * 5) % lengths.len()])?;
            }
            exchange(job, |_, to| if to == 0 { large(transport) } else { 0 })
        });
    }
}

#[test]
fn an_all_to_all_of_many_ranks_opens_no_ring_to_each() {
    let mut config = Config::default();
    // Enough for the seven neighbours that a rank has here, and not for 23.
    (config.transport, config.channel_budget) = (Some(Transport::Shm), Some(3 << 20));
    ranks_with(24, &config, |job| exchange(job, |_, _| 1).and_then(|()| exchange(job, |from, to| from * to * 40)));
}

fn gather_and_scatter_undo_each_other_from_every_root(transport: Transport) {
    for (size, len) in affordable(transport, &[(3, large(transport)), (3, 2), (1, 5), (2, 0), (4, 1_000)]) {
        ranks(size, transport, |job| {
            let me = job.rank();
            let whole = job.pool().alloc::<u16>("whole", size * len)?;
            for root in 0..size {
                let (own, mut back) = (part(me, root, len).collect::<Vec<_>>(), vec![0; len]);
                let at_root = whole.slice(..if me == root { size * len } else { 0 });
                job.gather(&own, at_root, root)?;
                assert!(me != root || whole.to_vec()?.into_iter().eq((0..size).flat_map(|from| part(from, root, len))));
                job.scatter(at_root, &mut back, root)?;
                assert!(back == own);
            }
            Ok(())
        });
    }
}

fn an_uneven_allgather_gives_every_rank_all_the_parts(transport: Transport) {
    let long = 3 * large(transport);
    let cases: [&[usize]; 5] = [&[7, long, 0], &[3, 0, 1], &[long], &[0, long], &[long, 1, 40_000, 0, 9]];
    for counts in affordable(transport, &cases) {
        ranks(counts.len(), transport, |job| {
            let all: Vec<_> = (0..job.size()).flat_map(|from| part(from, 0, counts[from])).collect();
            let own: Vec<_> = part(job.rank(), 0, counts[job.rank()]).collect();
            let (mut plain, segment) = (vec![0; all.len()], job.pool().alloc::<u16>("all", all.len())?);
            job.allgather_uneven(&own, &mut plain, counts)?;
            segment.copy_from(0, &own)?;
            job.allgather_uneven(segment.slice(..own.len()), &segment, counts)?;
            assert!(plain == all && segment.to_vec()? == all);
            Ok(())
        });
    }
}

fn an_input_may_be_its_own_output(transport: Transport) {
    let len = large(transport);
    ranks(2, transport, |job| {
        let (me, both) = (job.rank(), job.pool().alloc::<u16>("both", 2 * len)?);
        both.copy_from(0, &(0..2).flat_map(|to| part(me, to, len)).collect::<Vec<_>>())?;
        job.all_to_all(&both, &both, None, None)?;
        assert!(both.to_vec()?.into_iter().eq((0..2).flat_map(|from| part(from, me, len))));
        Ok(())
    });
}

fn counts_that_differ_are_named_on_every_rank_and_no_buffer_changes(transport: Transport) {
    ranks(3, transport, |job| {
        let says = |outcome: Result<()>, words: &str| {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
        };
        let (input, mut output) = ([1u32; 6], [0; 6]);
        let swapped = (job.rank() == 2).then_some(&[2, 3, 1][..]);
        says(job.all_to_all(&input, &mut output, swapped, None), "rank 2 sends 3 elements to rank 1, which expects 2");
        says(job.all_to_all(&input, &mut output, None, swapped), "rank 1 sends 2 elements to rank 2, which expects 3");
        says(job.all_to_all(&input[1..], &mut output, None, None), "5 elements, which do not make 3 equal parts");
        says(job.all_to_all(&input, &mut output, Some(&[3, 3]), None), "2 counts for 3 ranks");
        says(job.all_to_all(&input, &mut output, None, Some(&[usize::MAX, 7, 0])), "its counts add up to");
        let counts = swapped.unwrap_or(&[2, 2, 2]);
        says(job.allgather_uneven(&input[..counts[job.rank()]], &mut output, counts), "the ranks disagree");
        says(job.gather(&input, &mut output, 3), "there is no root 3");
        assert_eq!(output, [0; 6]);
        exchange(job, |_, _| 500)
    });
}

fn a_rank_lost_in_the_middle_of_an_all_to_all_is_named_on_every_rank(transport: Transport) {
    for (size, lost) in affordable(transport, &[(3, 1), (2, 0), (6, 3)]) {
        ranks(size, transport, |job| {
            let (input, mut output) = (vec![0u8; size << 20], vec![0; size << 20]);
            let next = job.peer((job.rank() + 1) % size)?;
            std::thread::scope(|scope| {
                if job.rank() == lost {
                    scope.spawn(|| {
                        while next.stats().unwrap().bytes < 300_000 {
                            std::thread::yield_now();
                        }
                        job.abort();
                    });
                }
                let mut call = || within(Duration::from_secs(60), || job.all_to_all(&input, &mut output, None, None));
                let outcome = std::iter::repeat_with(&mut call).find(Result::is_err).unwrap();
                if job.rank() != lost {
                    assert_names(outcome, lost);
                    assert!(matches!(call(), Err(Error::PeerLost { .. })));
                }
            });
            Ok(())
        });
    }
}

fn a_closed_group_leaves_nothing_in_the_pool(transport: Transport) {
    ranks(2, transport, |job| {
        for _ in 0..if transport == Transport::Verbs { 2 } else { 50 } {
            let mut output = [0u8; 2_000];
            job.group(&[1, 0], 5)?.all_to_all(&[job.rank() as u8; 2_000], &mut output, None, None)?;
            assert_eq!((output[0], output[1_999], job.pool().names()?), (1, 0, vec![]));
        }
        Ok(())
    });
}
