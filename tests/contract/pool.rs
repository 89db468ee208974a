//! Names, overlaps, release and revocation.
#![allow(unsafe_code)]

use std::sync::Arc;

use farwrite::{Bool, Byte, DType, Element, Error, F8E4M3, F8E5M2, Options, bf16, f16};
use farwrite::{C32, C64, C128, F4E2M1x2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0};

use crate::harness::{Outcome, Rank, eventually, failure, pattern, times_out};

crate::contracts![
    the_same_name_again_is_the_same_segment,
    a_look_up_waits_until_the_name_is_published,
    every_element_type_keeps_its_type_and_shape,
    overlapping_names_share_memory_and_are_released_apart,
    registered_memory_is_used_in_place_and_kept_until_released,
    a_stale_handle_never_reaches_a_newer_segment,
    nothing_lands_after_a_release_is_done,
    a_release_under_an_atomic_fails_that_call_alone,
    a_release_waits_for_local_operations_in_flight,
    a_read_only_segment_can_be_read_and_notified,
    many_names_are_listed_and_looked_up_together,
];

fn the_same_name_again_is_the_same_segment(r: &mut Rank) -> Outcome {
    let pool = r.node.pool();
    pool.alloc_with::<f32>("w", 6, Options::new().shape(&[2, 3]))?.copy_from(5, &[1.5])?;
    assert_eq!(pool.alloc::<f32>("w", 6)?.get(5)?, 1.5);
    assert_eq!(pool.find::<f32>("w")?.unwrap().shape(), [2, 3]);
    assert!(pool.find::<f32>("other")?.is_none() && r.peer.find::<f32>("other")?.is_none());
    assert!(matches!(failure(pool.alloc::<f32>("w", 7), &["24 bytes", "28 bytes"]), Error::NameTaken { .. }));
    failure(pool.alloc::<i32>("w", 6), &["float32", "as float32[2, 3]", "int32[6]"]);
    let rejected = pool.adopt("w", vec![2.0f32; 6]).unwrap_err();
    assert!(rejected.error.to_string().matches("at 0x").count() == 2 && rejected.values == [2.0; 6]);
    Ok(())
}

fn a_look_up_waits_until_the_name_is_published(r: &mut Rank) -> Outcome {
    times_out(|| r.peer.segment::<u8>("late"));
    r.sync();
    if r.rank == 0 {
        assert_eq!(r.peer.segment::<u8>("late")?.len(), 5);
    } else {
        (0..50).try_for_each(|i| r.node.pool().alloc::<u8>(&format!("early {i}"), 1).map(drop))?;
        r.node.pool().alloc::<u8>("late", 5)?;
    }
    Ok(())
}

fn every_element_type_keeps_its_type_and_shape(r: &mut Rank) -> Outcome {
    fn one<T: Element>(r: &Rank, queue: &mut farwrite::Queue) -> farwrite::Result<DType> {
        let (ours, theirs) = r.both_with::<T>(T::DTYPE.name(), 6, Options::new().shape(&[3, 1, 2]))?;
        assert_eq!((theirs.dtype(), theirs.shape(), theirs.len()), (T::DTYPE, &[3, 1, 2][..], 6));
        let bytes = pattern(6 * size_of::<T>(), 0);
        queue.write_notify(&bytemuck::pod_collect_to_vec::<u8, T>(&bytes), &theirs, 0)?;
        ours.wait(0, 1)?;
        assert_eq!(bytemuck::cast_slice::<Byte, u8>(&ours.cast()?.to_vec()?), bytes);
        T::DTYPE.name().parse()
    }
    let mut queue = r.peer.queue()?;
    macro_rules! each {
        ($($element:ty),*) => { [$(one::<$element>(r, &mut queue)?),*] };
    }
    assert_eq!(
        each!(
            Byte, Bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, F8E4M3, F8E5M2, F8E4M3Fnuz,
            F8E5M2Fnuz, F8E8M0, F4E2M1x2, C32, C64, C128
        ),
        DType::ALL
    );
    r.node.pool().alloc_with::<Byte>("scalar", 4, Options::new().dtype(DType::F32).shape(&[]))?;
    assert_eq!(r.peer.segment::<f32>("scalar")?.shape(), [0; 0]);
    Ok(())
}

fn overlapping_names_share_memory_and_are_released_apart(r: &mut Rank) -> Outcome {
    let (pool, mut queue) = (r.node.pool().clone(), r.peer.queue()?);
    for (flat, their_flat) in [r.both::<u32>("mapped", 8)?, r.both_adopted("adopted", 8)?] {
        let name = format!("{} tail", flat.name());
        let tail = pool.alias(&name, flat.slice(6..), Options::new())?;
        let their_tail = r.peer.segment::<u32>(&name)?;
        queue.write(&[0, 1, 2, 3, 4, 5, 6, 7], &their_flat)?;
        let mut back = [0; 2];
        queue.read(&their_tail, &mut back)?;
        assert_eq!(back, [6, 7]);
        r.sync();
        pool.release(flat.name())?.wait()?;
        drop(flat);
        pool.alloc::<u32>(&format!("{name} neighbour"), 8)?.copy_from(0, &[9; 8])?;
        r.sync();
        queue.write_notify(&[70], their_tail.slice(1..), 0)?;
        tail.wait(0, 1)?;
        assert_eq!(tail.to_vec()?, [6, 70]);
    }
    Ok(())
}

fn registered_memory_is_used_in_place_and_kept_until_released(r: &mut Rank) -> Outcome {
    let mut values = vec![0u64; 1000];
    let (address, keeper, pool) = (values.as_mut_ptr(), Arc::new(values), r.node.pool().clone());
    // SAFETY: the keeper owns the vector, which is looked at only after both releases.
    let (whole, part) = unsafe {
        pool.register("whole", address, 1000, keeper.clone(), Options::new())?.pin()?;
        let again = pool.register("whole", address, 1000, keeper.clone(), Options::new())?;
        (again, pool.register("part", address.add(500), 10, keeper.clone(), Options::new())?)
    };
    assert_eq!(whole.as_ptr(), address);
    r.peer.queue()?.write_notify(&[5; 10], &r.peer.segment::<u64>("part")?, 0)?;
    part.wait(0, 1)?;
    assert_eq!((whole.get(499)?, whole.get(500)?, whole.count(0)?), (0, 5, 0));
    drop((whole, part));
    pool.release("whole")?.wait()?;
    assert!(Arc::strong_count(&keeper) > 1);
    pool.release("part")?.wait()?;
    assert_eq!(Arc::into_inner(keeper).expect("the keeper was dropped")[509], 5);
    Ok(())
}

fn a_stale_handle_never_reaches_a_newer_segment(r: &mut Rank) -> Outcome {
    let mut queue = r.peer.queue()?;
    for round in 0..4 {
        let make = |r: &Rank| if round % 2 == 0 { r.both::<u64>("w", 4) } else { r.both_adopted("w", 4) };
        let (old, stale) = make(r)?;
        queue.write_notify(&[1; 4], &stale, 0)?;
        old.wait(0, 1)?;
        r.node.pool().release("w")?.wait()?;
        assert!(matches!(failure(old.wait(0, 2), &["\"w\""]), Error::Released { .. }));
        assert_eq!(old.to_vec()?, [1; 4]);
        drop(old);
        r.sync();
        let (new, fresh) = make(r)?;
        for outcome in [queue.write(&[2; 4], &stale), queue.notify(&stale, 0), queue.read(&stale, &mut [0; 4])] {
            assert!(matches!(failure(outcome, &["\"w\""]), Error::Released { .. }));
        }
        failure(queue.fetch_add(&stale, 0, 1), &["released"]);
        queue.write_notify(&[3], fresh.slice(3..), 1)?;
        new.wait(1, 1)?;
        assert_eq!((new.to_vec()?, new.count(0)?), (vec![0, 0, 0, 3], 0));
        r.node.pool().release("w")?.wait()?;
        failure(queue.write(&new, &fresh), &["released"]);
        r.sync();
    }
    Ok(())
}

fn nothing_lands_after_a_release_is_done(r: &mut Rank) -> Outcome {
    const LEN: usize = 40_000;
    let mut queue = r.peer.queue()?;
    for (ours, theirs) in [r.both::<u8>("mapped", LEN)?, r.both_adopted("adopted", LEN)?] {
        if r.rank == 0 {
            let data = pattern(LEN, 0);
            let refusal = std::iter::repeat_with(|| queue.write_notify(&data, &theirs, 0)).find_map(Result::err);
            assert!(matches!(refusal, Some(Error::Released { .. })), "{refusal:?}");
            queue.flush()?;
            r.sync();
        } else {
            ours.wait(0, 3)?;
            r.node.pool().release(ours.name())?.wait()?;
            let count = ours.count(0)?;
            ours.copy_from(0, &vec![0; LEN])?;
            r.sync();
            assert!(ours.to_vec()? == vec![0; LEN] && ours.count(0)? == count);
        }
    }
    Ok(())
}

fn a_release_under_an_atomic_fails_that_call_alone(r: &mut Rank) -> Outcome {
    let mut queue = r.peer.queue()?;
    for round in 0..10 {
        let (ours, theirs) = r.both_adopted::<u64>(&format!("word {round}"), 1)?;
        if r.rank == 0 {
            queue.notify(&theirs, 0)?;
            let (added, refusal) = (0u64..).find_map(|n| Some((n, queue.fetch_add(&theirs, 0, 1).err()?))).unwrap();
            assert!(matches!(refusal, Error::Released { .. }), "{refusal}");
            r.exchange(added);
        } else {
            ours.wait(0, 1)?;
            // Waiting on a counter keeps the sockets with this thread, so the acknowledgement can overtake an atomic.
            eventually(|| Ok(ours.count(0)? == 1 && ours.get(0)? > 2))?;
            r.node.pool().release(ours.name())?.wait()?;
            assert_eq!(ours.get(0)?.to_string(), r.exchange(""));
        }
    }
    Ok(())
}

fn a_release_waits_for_local_operations_in_flight(r: &mut Rank) -> Outcome {
    const LEN: usize = 3 << 20;
    let ((ours, theirs), mut queue) = (r.both_adopted::<u8>("target", LEN)?, r.peer.queue()?);
    let source = r.node.pool().alloc::<u8>("source", LEN)?;
    source.copy_from(0, &pattern(LEN, 2))?;
    queue.write_notify(&source, &theirs, 0)?;
    // The poster never calls again, and the arena gives the same bytes to the next name.
    std::mem::forget(std::mem::replace(&mut queue, r.peer.queue()?));
    drop(source);
    let release = r.node.pool().release("source")?;
    r.node.pool().alloc::<u8>("early", LEN)?;
    eventually(|| Ok(release.is_done()))?;
    r.node.pool().alloc::<u8>("late", LEN)?;
    ours.wait(0, 1)?;
    assert!(ours.to_vec()? == pattern(LEN, 2));
    r.sync();
    r.node.close();
    Ok(())
}

fn a_read_only_segment_can_be_read_and_notified(r: &mut Rank) -> Outcome {
    static FROZEN: [u32; 2] = [4, 5];
    let options = Options::new().read_only(true);
    r.node.pool().alloc_with::<u32>("owned", 2, options.clone())?.copy_from(0, &FROZEN)?;
    // SAFETY: a static lives for ever, and read-only memory is never written.
    let frozen = unsafe { r.node.pool().register("frozen", FROZEN.as_ptr().cast_mut(), 2, (), options)? };
    assert!(matches!(failure(frozen.copy_from(0, &[1]), &["frozen"]), Error::ReadOnly { .. }));
    r.sync();
    let mut queue = r.peer.queue()?;
    for name in ["owned", "frozen"] {
        let (theirs, mut back) = (r.peer.segment::<u32>(name)?, [0; 2]);
        queue.read(&theirs, &mut back)?;
        queue.notify(&theirs, 0)?;
        assert_eq!((back, theirs.is_read_only()), (FROZEN, true));
        r.node.pool().find::<u32>(name)?.unwrap().wait(0, 1)?;
    }
    Ok(())
}

fn many_names_are_listed_and_looked_up_together(r: &mut Rank) -> Outcome {
    let mut names: Vec<_> = (0..2500).map(|i| format!("слой.{i}")).collect();
    names.iter().enumerate().try_for_each(|(i, name)| r.node.pool().alloc::<u8>(name, i % 9).map(drop))?;
    r.sync();
    assert!(r.peer.names()? == names && r.node.pool().names()? == names);
    names.push("missing".into());
    let lens: Vec<_> =
        r.peer.find_all::<u8>(&names)?.iter().map(|found| found.as_ref().map(|found| found.len())).collect();
    assert!(lens == (0..2500).map(|i| Some(i % 9)).chain([None]).collect::<Vec<_>>());
    Ok(())
}
