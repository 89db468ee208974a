//! A list is a chain of work requests.

use farwrite::{Result, Tensor};

use crate::{Pair, nic, node, noise};

#[test]
fn a_list_takes_few_doorbells_and_few_signals() -> Result<()> {
    const BLOCKS: usize = 4096;
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let (pair, data) = (Pair::new(&near, &far)?, noise(BLOCKS * 512, 0));
    let source = pair.near.pool().adopt("source", data.clone())?;
    let target = pair.far.pool().alloc::<u8>("target", data.len())?;
    let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
    let (forwards, backwards): (Vec<_>, Vec<_>) = (0..BLOCKS).zip((0..BLOCKS).rev()).unzip();
    let mut cost_of = |places: &[usize]| -> Result<[u64; 2]> {
        let before = near.counts();
        let ticket = queue.write_blocks(&source, &forwards, &remote, places, Some(512), Some(0))?;
        queue.wait(ticket)?;
        Ok([near.counts().doorbells - before.doorbells, near.counts().signals - before.signals])
    };
    assert_eq!(cost_of(&forwards)?, [1, 1], "neighbours are one request");
    let [doorbells, signals] = cost_of(&backwards)?;
    assert!(doorbells <= BLOCKS as u64 / 16 && signals <= BLOCKS as u64 / 16, "{doorbells} and {signals}");
    target.wait(0, 2)?;
    assert!(target.to_vec()?.chunks(512).eq(data.chunks(512).rev()));
    Ok(())
}

#[test]
fn blocks_above_the_largest_message_pass_through_a_shallow_queue() -> Result<()> {
    const BLOCK: usize = 2 * 4096 + 1;
    let narrow =
        || node(&[&nic("mlx5-roce", |profile| profile.max_message = 4096)], |config| config.queue_depth = Some(4));
    let pair = Pair::of(narrow()?, narrow()?)?;
    let (forwards, backwards): (Vec<_>, Vec<_>) = (0..40usize).zip((0..40usize).rev()).unzip();
    let local = pair.near.pool().alloc::<u8>("local", 40 * BLOCK)?;
    let target = pair.far.pool().alloc::<u8>("target", 40 * BLOCK)?;
    let (remote, mut queue) = (pair.to_far.segment::<u8>("target")?, pair.to_far.queue()?);
    let (first, second) = (noise(40 * BLOCK, 0), noise(40 * BLOCK, 1));
    let is_mirrored = |seen: Vec<u8>, data: &[u8]| seen.chunks(BLOCK).eq(data.chunks(BLOCK).rev());

    local.copy_from(0, &first)?;
    queue.write_blocks(&local, &forwards, &remote, &backwards, Some(BLOCK), Some(0))?;
    target.wait(0, 1)?;
    assert!(is_mirrored(target.to_vec()?, &first));
    queue.write_blocks(&second, &forwards, &remote, &backwards, Some(BLOCK), Some(0))?;
    target.wait(0, 2)?;
    assert!(is_mirrored(target.to_vec()?, &second));

    let mut plain = vec![0; 40 * BLOCK];
    queue.read_blocks(&remote, &backwards, &local, &forwards, Some(BLOCK))?;
    queue.read_blocks(&remote, &backwards, &mut plain, &forwards, Some(BLOCK))?;
    queue.flush()?;
    assert!(local.to_vec()? == second && plain == second);
    assert_eq!(target.count(0)?, 2);
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn a_view_of_pool_memory_is_pushed_from_where_it_is() -> Result<()> {
    let (near, far) = (nic("mlx5-roce", |_| ()), nic("mlx5-roce", |_| ()));
    let (pair, data) = (Pair::new(&near, &far)?, noise(200_000, 0));
    let source = pair.near.pool().adopt("source", data.clone())?;
    let target = pair.far.pool().alloc::<u8>("target", 100_000)?;
    source.pin()?;
    pair.to_far.push([("target", Tensor::new(&[0u8]).at(&[0]))], None)?;
    let before = near.counts().registrations;
    // SAFETY: nothing writes the source.
    let view = unsafe { source.view() }?;
    pair.to_far.push([("target", Tensor::new(&view[100_000..]))], Some(("target", 0)))?;
    target.wait(0, 1)?;
    assert!(target.to_vec()? == data[100_000..]);
    assert_eq!(near.counts().registrations, before, "it took a bounce buffer");
    Ok(())
}
