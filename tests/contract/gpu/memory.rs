//! The kinds of memory at the two ends, what sharing them costs, and what GPU memory refuses.

use farwrite::{Device, Error, ErrorKind, GpuRoute, Job, Options, Reduce, Segment, Tensor};

use super::own_gpu;
use crate::cuda::{self, GRANULE, Memory};
use crate::executor::run;
use crate::harness::{Dice, Outcome, Rank, failure, pattern};

crate::contracts![
    writes_reads_and_lists_move_between_all_kinds_of_memory,
    a_write_larger_than_the_ring_arrives_whole,
    strided_tensors_and_blocks_are_pushed_and_pulled,
    a_channel_takes_gpu_memory_at_both_ends,
    collectives_and_tables_take_gpu_memory,
    new_memory_is_zero_and_copies_may_overlap,
    a_node_may_write_over_its_own_source,
    memory_that_cuda_cannot_share_is_staged,
    memory_that_is_freed_and_allocated_again_is_another_allocation,
    @processes thousands_of_tensors_and_aliases_cost_one_export,
    @processes a_post_costs_a_few_queries_however_many_copies_are_in_flight,
    @processes a_list_is_a_few_calls_of_the_driver,
    bad_input_names_its_cause_and_leaves_the_callers_context,
];

fn writes_reads_and_lists_move_between_all_kinds_of_memory(r: &mut Rank) -> Outcome {
    const LEN: usize = 64 * 1100;
    let (pool, gpu) = (r.node.pool().clone(), own_gpu(r));
    // From this size a segment has a mapping of its own, which a peer's GPU may pin.
    let large = pool.alloc::<u8>("large", 8 << 20)?;
    #[allow(unsafe_code)]
    // SAFETY: the memory is never freed, and nothing else uses it.
    let pinned = unsafe { pool.register("pinned", cuda::pinned(LEN).as_mut_ptr(), LEN, (), Options::new()) }?;
    let kinds = [
        r.alloc::<u8>("allocated", LEN)?,
        Memory::new(gpu, LEN + 512).register(&pool, "registered", (512, LEN), Options::new())?,
        Memory::expandable(gpu, 3, true).register(&pool, "expandable", (2 * GRANULE - 30_001, LEN), Options::new())?,
        pool.alloc("host", LEN)?,
        pool.adopt("adopted", vec![0; LEN])?,
        pinned,
        large,
    ];
    r.sync();
    if r.rank == 1 {
        return Ok(());
    }
    let (mut queue, mut dice, mut round) = (r.peer.queue()?, Dice(1), 0);
    let on_gpu = r.peer.segment::<u8>("allocated")?.route();
    for far in &kinds {
        let theirs = r.peer.segment::<u8>(far.name())?;
        assert_eq!(theirs.route(), on_gpu.filter(|_| far.device() != Device::Cpu), "{theirs:?}");
        for near in kinds.iter().filter(|near| near.device() != Device::Cpu || far.device() != Device::Cpu) {
            round += 1;
            let (data, mut back) = (pattern(LEN, round), vec![0; LEN]);
            let (ours, theirs) = (near.slice(..LEN), theirs.slice(..LEN));
            ours.copy_from(0, &data)?;
            queue.write(ours, theirs)?;
            queue.read(theirs, &mut back)?;
            assert!(back == data, "a write from {near:?} to {far:?}");

            let (from, to) = (dice.choose(40, 64), dice.choose(40, 64));
            queue.write_blocks(ours, &from, theirs, &to, Some(1100), None)?;
            queue.flush()?;
            ours.copy_from(0, &vec![0; LEN])?;
            let ticket = queue.read_blocks(theirs, &to, ours, &from, Some(1100))?;
            queue.wait(ticket)?;
            ours.copy_to(0, &mut back)?;
            for (block, (found, sent)) in back.chunks(1100).zip(data.chunks(1100)).enumerate() {
                assert!(
                    found == if from.contains(&block) { sent } else { &[0; 1100] },
                    "lists of {near:?} and {far:?}"
                );
            }
        }
    }
    Ok(())
}

fn a_write_larger_than_the_ring_arrives_whole(r: &mut Rank) -> Outcome {
    const LEN: usize = (19 << 20) + 5;
    let ((ours, theirs), mut queue) = (r.both_adopted::<u8>("w", LEN)?, r.peer.queue()?);
    let data = pattern(LEN, 1);
    if r.rank == 1 {
        ours.wait(0, 1)?;
        assert!(ours.to_vec()? == data);
        return Ok(());
    }
    ours.copy_from(0, &data)?;
    queue.write_notify(&ours, &theirs, 0)?;
    let mut back = vec![0; LEN];
    queue.read(&theirs, &mut back)?;
    assert!(back == data);
    ours.copy_from(0, &vec![0; LEN])?;
    let ticket = queue.read(&theirs, &ours)?;
    queue.wait(ticket)?;
    assert!(ours.to_vec()? == data);
    Ok(())
}

fn strided_tensors_and_blocks_are_pushed_and_pulled(r: &mut Rank) -> Outcome {
    let (ours, _) = r.both_with::<u16>("w", 24, Options::new().shape(&[4, 6]))?;
    let local = r.adopt("local", (1..=6).collect::<Vec<u16>>())?;
    let transposed = |tensor| Tensor::shape(tensor, &[2, 3]).strides(0, &[1, 2]).at(&[1, 2]);
    r.peer.push([("w", transposed(Tensor::new(&local)))], Some(("w", 0)))?;
    ours.wait(0, 1)?;
    assert_eq!(ours.to_vec()?[6..18], [0, 0, 1, 3, 5, 0, 0, 0, 2, 4, 6, 0]);
    local.copy_from(0, &[0; 6])?;
    run(r.peer.pull_async([("w", transposed(Tensor::new_mut(&local)))]))?;
    assert_eq!(local.to_vec()?, [1, 2, 3, 4, 5, 6]);
    // The CPU could not read it in the queue's place, as it does a segment of the host's.
    r.node.pool().release("local")?.wait()?;
    let error = failure(r.peer.push([("w", transposed(Tensor::new(&local)))], None), &["local"]);
    assert!(matches!(error, Error::Released { .. }));
    Ok(())
}

fn a_channel_takes_gpu_memory_at_both_ends(r: &mut Rank) -> Outcome {
    const LEN: usize = 300_000;
    let (source, sink) = (r.alloc::<u8>("source", LEN)?, r.adopt("sink", vec![0u8; LEN])?);
    let (mut tx, mut rx) = (r.peer.connect_tx::<u8>(0, LEN)?, r.peer.connect_rx::<u8>(0, LEN)?);
    for (round, len) in [0, 3, 56, 57, LEN].into_iter().flat_map(|len| [len; 3]).enumerate() {
        source.copy_from(0, &pattern(len, round))?;
        let received = match round % 3 {
            0 => tx.write_remote(source.slice(..len)).and_then(|()| rx.read_remote(&sink))?,
            1 => run(tx.write_remote_async(source.slice(..len))).and_then(|()| run(rx.read_remote_async(&sink)))?,
            _ => {
                while !tx.try_write_remote(source.slice(..len))? {}
                std::iter::repeat_with(|| rx.try_read_remote(&sink)).find_map(Result::transpose).unwrap()?
            }
        };
        assert!(received == len && sink.to_vec()?[..len] == pattern(len, round), "round {round}");
    }
    Ok(())
}

fn collectives_and_tables_take_gpu_memory(r: &mut Rank) -> Outcome {
    const LEN: usize = 50_000;
    let mut addresses = [r.node.address().to_owned(), r.peer.address().to_owned()];
    addresses.rotate_left(r.rank);
    let job = Job::from_addresses(r.node.clone(), r.rank, addresses)?;
    let ramp = |factor: usize| (0..LEN).map(|index| (index * factor) as f32).collect::<Vec<_>>();
    let (values, all) = (r.adopt("values", ramp(r.rank + 1))?, r.alloc::<f32>("all", 2 * LEN)?);
    job.allgather(&values, &all)?;
    job.allreduce(&values, Reduce::Sum)?;
    assert!(all.to_vec()? == [ramp(1), ramp(2)].concat() && values.to_vec()? == ramp(3));
    #[cfg(feature = "train")]
    {
        use farwrite::train::table::{Step, TableOptions};
        let mut table = job.array_table::<f32>("table", LEN, TableOptions::new())?;
        table.add_from_segment(values.slice(..), Step::default())?;
        job.barrier()?;
        table.get_into_segment(all.slice(..LEN))?;
        assert!(all.to_vec()?[..LEN] == table.get()? && all.get(1)?.abs() == 6.0);
        table.close()?;
    }
    job.barrier()
}

fn new_memory_is_zero_and_copies_may_overlap(r: &mut Rank) -> Outcome {
    let _keeps_the_granule = r.alloc::<u8>("first", 1)?;
    for len in [1000, 1000, 3 << 20] {
        let segment = r.alloc::<u8>("w", len)?;
        assert_eq!((segment.device(), segment.as_ptr().addr() % 256), (Device::Cuda(own_gpu(r)), 0));
        assert!(segment.to_vec()? == vec![0; len]);
        segment.copy_from(0, &pattern(len, 0))?;
        segment.copy_from(1, segment.slice(..len - 1))?;
        assert!(segment.to_vec()?[1..] == pattern(len - 1, 0));
        r.node.pool().release("w")?.wait()?;
    }
    Ok(())
}

fn a_node_may_write_over_its_own_source(r: &mut Rank) -> Outcome {
    let (ours, itself) = (r.adopt("w", pattern(1000, 0))?, r.node.connect(r.node.address())?);
    itself.queue()?.write_notify(ours.slice(..900), itself.segment::<u8>("w")?.slice(10..910), 0)?;
    ours.wait(0, 1)?;
    assert!(ours.to_vec()?[10..910] == pattern(900, 0));
    Ok(())
}

fn memory_that_cuda_cannot_share_is_staged(r: &mut Rank) -> Outcome {
    let memory = Memory::expandable(own_gpu(r), 2, false);
    let ours = memory.register::<u8>(r.node.pool(), "w", (GRANULE - 5000, 10_000), Options::new())?;
    let theirs = r.peer.segment::<u8>("w")?;
    assert!(matches!(theirs.route(), Some(GpuRoute::Staged | GpuRoute::GpuDirect)));
    r.peer.queue()?.write_notify(&pattern(10_000, 0), &theirs, 0)?;
    ours.wait(0, 1)?;
    assert!(ours.to_vec()? == pattern(10_000, 0));
    Ok(())
}

/// The stand-in also ends the process if memory is freed while a peer has it open or a NIC has it registered.
fn memory_that_is_freed_and_allocated_again_is_another_allocation(r: &mut Rank) -> Outcome {
    let (mut queue, mut stale) = (r.peer.queue()?, Vec::new());
    for round in 0..4 {
        let (ours, theirs) = r.both_adopted::<u8>("w", 100_000)?;
        queue.write_notify(&pattern(100_000, round), &theirs, 0)?;
        ours.wait(0, 1)?;
        assert!(ours.to_vec()? == pattern(100_000, round));
        drop(ours);
        r.node.pool().release("w")?.wait()?;
        r.sync();
        stale.push(theirs);
        assert!(stale.iter().all(|old| matches!(queue.write(&[1], old.slice(..1)), Err(Error::Released { .. }))));
    }
    Ok(())
}

fn thousands_of_tensors_and_aliases_cost_one_export(r: &mut Rank) -> Outcome {
    const COUNT: usize = 2000;
    let (pool, memory) = (r.node.pool().clone(), Memory::new(own_gpu(r), COUNT * 512));
    let register = |index: usize| memory.register::<u32>(&pool, &index.to_string(), (index * 512, 2), Options::new());
    let ours = (0..COUNT).map(register).collect::<Result<Vec<Segment<u32>>, _>>()?;
    r.sync();
    let values: Vec<_> = (0..COUNT).map(|index| (index.to_string(), [index as u32, 7])).collect();
    r.peer.push(values.iter().map(|(name, value)| (name.as_str(), Tensor::new(value))), Some(("0", 0)))?;
    ours[0].wait(0, 1)?;
    let whole = memory.register::<u32>(&pool, "whole", (0, COUNT * 128), Options::new())?.to_vec()?;
    assert!(whole.chunks(128).zip(&values).all(|(found, (_, value))| found[..2] == *value));

    // The peer knows only the aliases of this one, and each is gone before the next.
    let (cache, mut queue) = (r.adopt("cache", vec![0u8; 8])?, r.peer.queue()?);
    for request in 1..=3 {
        let alias = pool.alias("request", cache.slice(..), Options::new())?;
        queue.write_notify(&[request; 8], &r.peer.segment::<u8>("request")?, 0)?;
        alias.wait(0, 1)?;
        pool.release("request")?.wait()?;
        assert_eq!(cache.to_vec()?, [request; 8]);
        r.sync();
    }
    drop(cache);
    pool.release("cache")?.wait()?;
    if cuda::is_stand_in() {
        let each = if matches!(r.gpu, Some((_, GpuRoute::Ipc))) { 2 } else { 0 };
        assert_eq!([c"cuIpcGetMemHandle", c"cuIpcOpenMemHandle_v2"].map(cuda::calls), [each; 2]);
    }
    Ok(())
}

fn a_post_costs_a_few_queries_however_many_copies_are_in_flight(r: &mut Rank) -> Outcome {
    let ((_, theirs), mut queue) = (r.both::<u8>("w", 50)?, r.peer.queue()?);
    let source = r.adopt("source", pattern(50, 0))?;
    queue.write(&source, &theirs).and_then(|_| queue.flush())?;
    let queries = || if cuda::is_stand_in() { cuda::own_queries() } else { 0 };
    let (before, mut back) = (queries(), [0; 50]);
    let mut post = |at| queue.write(source.slice(at..=at), theirs.slice(49 - at..=49 - at)).map(drop);
    // The first holds the others up on its stream.
    cuda::with_slow_copies(|| post(0))?;
    (1..50).try_for_each(post)?;
    assert!(queries() - before < 500, "{}", queries() - before);
    queue.read(&theirs, &mut back)?;
    assert!(back.iter().rev().eq(&pattern(50, 0)));
    Ok(())
}

fn a_list_is_a_few_calls_of_the_driver(r: &mut Rank) -> Outcome {
    const COUNT: usize = 4096;
    let ((ours, theirs), mut queue) = (r.both::<u8>("w", COUNT * 64)?, r.peer.queue()?);
    let source = r.adopt("source", pattern(COUNT * 64, 0))?;
    let (near, far) = (Dice(1).choose(COUNT, COUNT), Dice(2).choose(COUNT, COUNT));
    queue.write_blocks(&source, &near, &theirs, &far, Some(64), Some(0))?;
    ours.wait(0, 1)?;
    let (sent, found) = (source.to_vec()?, ours.to_vec()?);
    assert!(near.iter().zip(far).all(|(near, far)| sent[near * 64..][..64] == found[far * 64..][..64]));
    if cuda::is_stand_in() {
        let calls = [c"cuMemcpyAsync", c"cuMemcpyPeerAsync", c"cuMemcpyBatchAsync"].map(cuda::calls);
        assert!(calls.iter().sum::<usize>() < 10, "{calls:?}");
    }
    Ok(())
}

#[allow(unsafe_code)]
fn bad_input_names_its_cause_and_leaves_the_callers_context(r: &mut Rank) -> Outcome {
    let (pool, gpu) = (r.node.pool().clone(), own_gpu(r));
    let on = |ordinal| Options::new().device(Device::Cuda(ordinal));
    let kind = |error: Error| error.kind();
    assert_eq!(
        kind(failure(pool.alloc_with::<u8>("w", 1, on(63)), &["\"w\"", "no cuda:63"])),
        ErrorKind::InvalidArgument
    );
    let too_much = pool.alloc_with::<u8>("w", 1 << 40, on(gpu));
    assert_eq!(kind(failure(too_much, &["\"w\"", "1 TiB", "cuda:", "out of memory"])), ErrorKind::Exhausted);
    failure(pool.alloc_with::<u64>("w", 1, on(gpu).nic_atomics(true)), &["GPU memory has no atomics"]);
    assert_eq!(pool.adopt_with("w", vec![7u8], on(gpu)).unwrap_err().values, [7]);
    let memory = Memory::new(gpu, 1024);
    failure(memory.register::<u8>(&pool, "w", (0, 1 << 30), Options::new()), &["past the end of their allocation"]);
    // SAFETY: it is refused.
    failure(unsafe { pool.register("w", [0u8; 8].as_mut_ptr(), 8, (), on(gpu)) }, &["host memory"]);
    // SAFETY: it is refused.
    let unnamed = unsafe { pool.register::<u8>("w", memory.address as *mut _, 8, (), Options::new()) };
    failure(unnamed, &["the CPU cannot read", "name that device"]);
    if cuda::gpus() > 1 {
        // SAFETY: it is refused.
        let elsewhere = unsafe { pool.register::<u8>("w", memory.address as *mut _, 8, (), on(gpu ^ 1)) };
        failure(elsewhere, &[&format!("memory of cuda:{gpu}")]);
    }
    assert!(pool.names()?.is_empty());

    let (ours, mut queue) = (pool.alloc_with::<u64>("w", 2, on(gpu))?, r.peer.queue()?);
    let theirs = r.peer.segment::<u64>("w")?;
    failure(pool.alloc::<u64>("w", 2), &["already published", "on cuda:"]);
    failure(pool.alias("part", ours.slice(..), Options::new().device(Device::Cpu)), &["it is on cuda:"]);
    let atomics =
        [ours.fetch_add(0, 1), queue.fetch_add(&theirs, 0, 1), run(queue.compare_swap_async(&theirs, 0, 0, 1))];
    atomics.into_iter().for_each(|atomic| drop(failure(atomic, &["\"w\" is GPU memory", "no atomics"])));
    // SAFETY: they are refused.
    let views = unsafe { [ours.view().map(drop), ours.view_mut().map(drop)] };
    views.into_iter().for_each(|view| drop(failure(view, &["\"w\" is GPU memory", "no view from the host"])));

    pool.alloc_with::<u8>("fixed", 8, on(gpu).read_only(true))?.copy_from(0, &[5; 8])?;
    r.sync();
    let (fixed, mut back) = (r.peer.segment::<u8>("fixed")?, [0; 8]);
    assert!(matches!(queue.write(&[1; 8], &fixed), Err(Error::ReadOnly { .. })));
    queue.read(&fixed, &mut back)?;
    assert_eq!((back, cuda::current_context()), ([5; 8], 0));
    Ok(())
}
