//! Lists of blocks, many reads at once, and parts of parts.

use farwrite::{Config, Error, ErrorKind, Options, RawSlice, Tensor};

use crate::harness::{Dice, Outcome, Rank, failure, pattern};

crate::contracts![
    blocks_go_where_their_indices_say_and_nowhere_else,
    a_transfer_too_large_for_the_cache_arrives_whole,
    a_list_longer_than_the_queue_needs_no_further_call(|config: &mut Config| config.queue_depth = Some(4)),
    @processes a_million_blocks_go_in_one_call,
    a_block_is_a_step_of_the_first_axis_unless_it_is_given,
    a_bad_list_moves_no_byte_and_says_why,
    a_repeated_target_disturbs_no_other_block,
    many_reads_fill_plain_memory_and_segments_together,
    a_slice_of_a_slice_stays_inside_it,
    a_view_of_pool_memory_is_pushed_and_pulled,
];

fn apply(from: &[u8], sources: &[usize], into: &mut [u8], targets: &[usize], block: usize) {
    for (source, target) in sources.iter().zip(targets) {
        into[target * block..][..block].copy_from_slice(&from[source * block..][..block]);
    }
}

fn blocks_go_where_their_indices_say_and_nowhere_else(r: &mut Rank) -> Outcome {
    const LEN: usize = 420_000;
    let local = r.alloc::<u8>("local", LEN)?;
    let (mut queue, mut dice) = (r.peer.queue()?, Dice(r.rank as u64));
    for (ours, theirs) in [r.both::<u8>("mapped", LEN + 7)?, r.both_adopted("adopted", LEN + 7)?] {
        let (mut expected, far_part) = (vec![0; LEN], theirs.slice(7..));
        let cases = [(1, 3), (8, 700), (7, 5000), (500, 300), (20_000, 9), (70_000, 3), (100, 1), (100, 0)];
        for (round, (block, count)) in cases.into_iter().flat_map(|case| [case, case]).enumerate() {
            let blocks = (LEN / block).min(6000);
            let (mut near, mut far) = (dice.choose(count, blocks), dice.choose(count, blocks));
            if block == 500 {
                // Some neighbours at both ends, and some at one.
                near.sort_unstable();
                far.sort_unstable();
            }
            let data = pattern(LEN, round);
            apply(&data, &near, &mut expected, &far, block);
            let mut back = vec![0; LEN];
            if round % 2 == 0 {
                local.copy_from(0, &data)?;
                let ticket = queue.write_blocks(&local, &near, far_part, &far, Some(block), Some(0))?;
                queue.wait(ticket)?;
                local.copy_from(0, &back)?;
                queue.read_blocks(far_part, &far, &mut back, &near, Some(block))?;
            } else {
                queue.write_blocks(&data, &near, far_part, &far, Some(block), Some(0))?;
                let ticket = queue.read_blocks(far_part, &far, &local, &near, Some(block))?;
                queue.wait(ticket)?;
                local.copy_to(0, &mut back)?;
            }
            let mut read = vec![0; LEN];
            apply(&data, &near, &mut read, &near, block);
            assert!(back == read, "{count} blocks of {block} from {theirs:?}");
            queue.read(far_part, &mut back)?;
            assert!(back == expected, "{count} blocks of {block} to {theirs:?}");
            queue.flush()?;
        }
        r.sync();
        assert_eq!(ours.count(0)?, 2 * cases.len() as u64, "each list notifies once");
    }
    Ok(())
}

/// From 12 MiB a CPU's copies stream, in whole lines. Nothing here is aligned to one.
fn a_transfer_too_large_for_the_cache_arrives_whole(r: &mut Rank) -> Outcome {
    const BLOCK: usize = 50_003;
    let count = if r.peer.transport() == farwrite::Transport::Verbs { 8 } else { 252 };
    let len = count * BLOCK + 7;
    let segments = [r.both::<u8>("mapped", len)?, r.both_adopted("adopted", len)?];
    for (_, theirs) in segments.iter().filter(|_| r.rank == 0) {
        let (mut queue, far_part) = (r.peer.queue()?, theirs.slice(7..));
        let (near, far): (Vec<_>, Vec<_>) = ((0..count).collect(), (0..count).rev().collect());
        let (data, mut expected) = (pattern(count * BLOCK, 1), vec![0; count * BLOCK]);
        let (source, back) = (r.alloc::<u8>("source", len - 7)?, r.alloc::<u8>("back", len - 7)?);
        source.copy_from(0, &data)?;
        apply(&data, &near, &mut expected, &far, BLOCK);
        queue.write_blocks(&source, &near, far_part, &far, Some(BLOCK), None)?;
        queue.read(far_part, &back)?;
        queue.flush()?;
        assert!(back.to_vec()? == expected);
        queue.write(&back, far_part)?;
        queue.flush()?;
        queue.read_blocks(far_part, &far, &back, &near, Some(BLOCK))?;
        queue.flush()?;
        assert!(back.to_vec()? == data);
    }
    r.sync();
    Ok(())
}

fn a_list_longer_than_the_queue_needs_no_further_call(r: &mut Rank) -> Outcome {
    const COUNT: usize = 600;
    let (ours, theirs) = r.both_adopted::<u32>("w", 2 * COUNT)?;
    let source = r.adopt("source", (1..=COUNT as u32).collect::<Vec<_>>())?;
    let (near, far): (Vec<_>, Vec<_>) = (0..COUNT).map(|block| (block, 2 * block)).unzip();
    let mut queue = r.peer.queue()?;
    queue.write_blocks(&source, &near, &theirs, &far, None, Some(3))?;
    ours.wait(3, 1)?;
    assert!(ours.to_vec()?.into_iter().eq((1..=COUNT as u32).flat_map(|value| [value, 0])));
    Ok(())
}

fn a_million_blocks_go_in_one_call(r: &mut Rank) -> Outcome {
    const COUNT: u32 = 1_000_000;
    let (ours, theirs) = r.both::<u32>("w", COUNT as usize)?;
    if r.rank == 1 {
        ours.wait(0, 1)?;
        assert!(ours.to_vec()?.into_iter().eq((0..COUNT).rev()));
        return Ok(());
    }
    let (near, far): (Vec<_>, Vec<_>) = ((0..COUNT).collect(), (0..COUNT).rev().collect());
    ours.copy_from(0, &near)?;
    let mut queue = r.peer.queue()?;
    queue.write_blocks(&ours, &near, &theirs, &far, None, Some(0))?;
    queue.flush()?;
    let stats = r.peer.stats()?;
    assert_eq!((stats.operations, stats.bytes), (1, 4_000_000));
    Ok(())
}

fn a_block_is_a_step_of_the_first_axis_unless_it_is_given(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both_with::<u16>("cache", 24, Options::new().shape(&[4, 2, 3]))?;
    let source = r.adopt_with("source", (0..12).collect::<Vec<u16>>(), Options::new().shape(&[2, 6]))?;
    let mut queue = r.peer.queue()?;
    queue.write_blocks(&source, &[1u8], &theirs, &[0i64], None, None)?;
    queue.write_blocks(&[9; 6], &[0], &theirs, &[1], None, None)?;
    queue.write_blocks(&source, &[0], theirs.slice(12..), &[0], None, None)?;
    queue.write_blocks(&source, &[5, 0], &theirs, &[9, 11], Some(2), Some(0))?;
    ours.wait(0, 1)?;
    assert_eq!(ours.to_vec()?, [6, 7, 8, 9, 10, 11, 9, 9, 9, 9, 9, 9, 0, 1, 2, 3, 4, 5, 10, 11, 0, 0, 0, 1]);
    Ok(())
}

fn a_bad_list_moves_no_byte_and_says_why(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both_with::<u32>("cache", 12, Options::new().shape(&[4, 3]))?;
    let (_, sealed) = r.both_with::<u32>("sealed", 12, Options::new().read_only(true))?;
    let source = r.adopt_with("source", vec![7u32; 6], Options::new().shape(&[2, 3]))?;
    let flat = r.adopt("flat", vec![7u32; 12])?;
    let mut queue = r.peer.queue()?;
    let mut refused = |near: &[i64], far: &[i64], block, words: &[&str]| {
        let written = queue.write_blocks(&source, near, &theirs, far, block, Some(0));
        for outcome in [written, queue.read_blocks(&theirs, far, &source, near, block)] {
            assert_eq!(failure(outcome, words).kind(), ErrorKind::InvalidArgument);
        }
    };
    refused(&[0, 1], &[0, 4], None, &["index 4", "position 1", "4 blocks", "remote \"cache\""]);
    refused(&[0, 2], &[0, 1], None, &["index 2", "position 1", "2 blocks", "local \"source\""]);
    refused(&[0, -1], &[0, 1], None, &["index -1"]);
    refused(&[0, 0], &[0, i64::MAX], None, &["index 9223372036854775807"]);
    refused(&[0, 1, 0], &[0, 1], None, &["3 local indices", "2 remote"]);
    refused(&[0], &[0], Some(4), &["block of 4 elements", "6 elements", "\"source\""]);
    refused(&[0], &[0], Some(0), &["block of 0 elements"]);
    refused(&[0], &[0], Some(usize::MAX), &["does not divide"]);
    failure(queue.write_blocks(&[7; 5], &[0], &theirs, &[0], Some(5), None), &["5 elements", "12 elements"]);
    failure(
        queue.write_blocks(&flat, &[0], &theirs, &[0], None, None),
        &["1 element in", "3 elements", "give the length"],
    );
    failure(queue.write_blocks(&[7; 3], &[0], theirs.slice(3..), &[0], None, None), &["give the length"]);
    failure(queue.write_blocks(&source, &[0], theirs.slice(3..15), &[0], None, None), &["3..15"]);
    failure(queue.write_blocks(&source, &[0], &theirs, &[0], None, Some(16)), &["no counter 16"]);
    failure(queue.write_blocks(&source, &[0], &sealed, &[0], Some(3), None), &["read-only"]);
    queue.notify(&theirs, 1)?;
    ours.wait(1, 1)?;
    assert_eq!((ours.to_vec()?, ours.count(0)?, source.to_vec()?), (vec![0; 12], 0, vec![7; 6]));
    Ok(())
}

fn a_repeated_target_disturbs_no_other_block(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both_with::<u8>("cache", 6, Options::new().shape(&[3, 2]))?;
    r.peer.queue()?.write_blocks(&[1, 1, 2, 2, 3, 3], &[0, 1, 2, 1], &theirs, &[0, 2, 0, 1], None, Some(0))?;
    ours.wait(0, 1)?;
    let cache = ours.to_vec()?;
    assert!(cache[..2].iter().all(|byte| [1, 3].contains(byte)) && cache[2..] == [2; 4], "{cache:?}");
    Ok(())
}

fn many_reads_fill_plain_memory_and_segments_together(r: &mut Rank) -> Outcome {
    const LEN: usize = 1 << 17;
    let segments = [r.both::<u8>("mapped", LEN)?, r.both_adopted("adopted", LEN)?];
    let data = [pattern(LEN, 1), pattern(LEN, 2)];
    segments.iter().zip(&data).try_for_each(|((ours, _), data)| ours.copy_from(0, data))?;
    r.sync();
    let mut dice = Dice(7);
    let mut places: Vec<_> = (0..4096).map(|read| (read / 1500 % 2, dice.below(LEN - 32), dice.below(32))).collect();
    places.push((1, 5, LEN - 5));
    let remote = |&(which, start, len): &(usize, usize, usize)| segments[which].1.slice(start..start + len);
    let mut rows: Vec<_> = places.iter().map(|&(.., len)| vec![0; len]).collect();
    let mut queue = r.peer.queue()?;
    let bad = [(segments[1].1.slice(..3), &mut [0; 3][..]), (segments[1].1.slice(..3), &mut [0; 4][..])];
    failure(queue.read_many(bad), &["3 elements", "has 4"]);
    assert_eq!(r.peer.stats()?.operations, 0);
    queue.read_many(places.iter().map(remote).zip(&mut rows))?;
    assert!(places.iter().zip(&rows).all(|(&(which, start, len), row)| *row == data[which][start..start + len]));
    // Only a mapped segment's reads are posted one by one, and those take no round trip.
    let posted = r.peer.stats()?.operations;
    assert!(posted <= if r.peer.transport() == farwrite::Transport::Shm { 2700 } else { 160 }, "{posted}");
    let local = r.alloc::<u8>("local", 8)?;
    queue.read_many([(remote(&(0, 9, 4)), local.slice(..4)), (remote(&(1, 2, 4)), local.slice(4..))])?;
    assert_eq!(local.to_vec()?, [&data[0][9..13], &data[1][2..6]].concat());
    Ok(())
}

fn a_slice_of_a_slice_stays_inside_it(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both::<u8>("w", 10)?;
    let source = r.adopt("source", (0..10).collect::<Vec<u8>>())?;
    let (near, far, mut queue) = (source.slice(2..8), theirs.slice(4..9), r.peer.queue()?);
    assert_eq!((far.len(), far.slice(1..).len(), far.slice(5..).is_empty(), near.slice(..=2).len()), (5, 4, true, 3));
    for _ in 0..2 {
        queue.write(near.slice(1..).slice(..2), far.slice(3..))?;
        let error = failure(queue.write(near.slice(4..7), far.slice(..3)), &["4..7", "has 6 elements"]);
        assert!(matches!(error, Error::OutOfBounds { .. }));
        failure(queue.write(near.slice(..2), far.slice(4..6)), &["4..6", "has 5 elements"]);
        failure(queue.write(near.slice(..2), far.slice(4..6).slice(..2)), &["4..6"]);
        failure(queue.read(theirs.slice(8..12).slice(..1), &mut [0]), &["8..12", "has 10 elements"]);
        failure(near.slice(5..7).copy_from(0, &[1]), &["5..7"]);
        queue.flush()?;
    }
    r.sync();
    assert_eq!(ours.to_vec()?, [0, 0, 0, 0, 0, 0, 0, 3, 4, 0]);
    Ok(())
}

#[allow(unsafe_code)]
fn a_view_of_pool_memory_is_pushed_and_pulled(r: &mut Rank) -> Outcome {
    const ROW: usize = 5000;
    let shape = Options::new().shape(&[8, ROW]);
    let ours = r.adopt_with("w", vec![0u8; 8 * ROW], shape)?;
    let whole = r.adopt("whole", pattern(16 * ROW, 3))?;
    r.sync();
    // SAFETY: the segment outlives the view.
    let view = unsafe { RawSlice::new_mut(whole.as_ptr(), whole.len()) };
    let strides = [2 * ROW as isize, 1];
    r.peer.push([("w", Tensor::new(view).shape(&[8, ROW]).strides(0, &strides))], Some(("w", 0)))?;
    r.peer.pull([("w", Tensor::new_mut(view).shape(&[8, ROW]).strides(ROW, &strides))])?;
    ours.wait(0, 1)?;
    let even_rows: Vec<_> = pattern(16 * ROW, 3).chunks(ROW).step_by(2).map(<[u8]>::to_vec).collect();
    assert!(ours.to_vec()? == even_rows.concat());
    assert!(whole.to_vec()? == even_rows.iter().flat_map(|row| row.repeat(2)).collect::<Vec<_>>());
    assert_eq!(r.peer.stats()?.operations, 3, "a list each way, and the notification");
    Ok(())
}
