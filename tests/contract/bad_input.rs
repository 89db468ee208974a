//! Bad input gets a typed error that gives the values, moves no byte, and leaves the queue usable.
#![allow(unsafe_code)]

use farwrite::{Byte, DType, Error, ErrorKind, Options};

use crate::harness::{Outcome, Rank, failure};

crate::contracts![
    a_bad_operation_moves_nothing,
    a_bad_name_or_shape_publishes_nothing,
    a_bad_message_is_not_sent_or_lost
];

macro_rules! refused {
    ($outcome:expr, $variant:ident $(, $word:expr)*) => {
        let error = failure($outcome, &[$($word),*]);
        assert!(matches!(error, Error::$variant { .. }) && error.kind() == ErrorKind::InvalidArgument, "{error:?}");
    };
}

fn a_bad_operation_moves_nothing(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both::<u64>("words", 4)?;
    let (frozen, their_frozen) = r.both_with::<u64>("frozen", 1, Options::new().read_only(true))?;
    let (_, floats) = r.both::<f64>("floats", 1)?;
    let stranger = r.extra_node()?;
    let foreign = stranger.pool().alloc::<u64>("foreign", 4)?;
    let elsewhere = r.node.connect(stranger.address())?;
    let (mut queue, mut back) = (r.peer.queue()?, [7; 2]);

    refused!(queue.write(&[1; 2], theirs.slice(3..5)), OutOfBounds, "3..5", "words", "4 elements");
    refused!(queue.write(ours.slice(4..6), theirs.slice(..2)), OutOfBounds, "4..6");
    refused!(queue.write(&[1], theirs.slice(usize::MAX - 1..)), OutOfBounds);
    refused!(queue.write(&[1], theirs.slice(1 << 61..=1 << 61)), OutOfBounds);
    refused!(queue.read(theirs.slice(3..5), &mut back), OutOfBounds, "3..5");
    refused!(queue.write(&[1; 3], &theirs), LengthMismatch, "source has 3", "destination has 4");
    refused!(queue.read(&theirs, &mut back), LengthMismatch, "source has 4", "destination has 2");
    refused!(queue.write_notify(&[1; 4], &theirs, 16), NoSuchCounter, "16 counters", "counter 16");
    refused!(queue.notify(&theirs, u32::MAX), NoSuchCounter);
    refused!(ours.wait(16, 0), NoSuchCounter);
    refused!(ours.wait_any(15..17, &[0, 0]), NoSuchCounter);
    refused!(ours.wait_any(0..2, &[0]), InvalidArgument, "0..2", "1 counts");
    refused!(queue.write_notify(&[1], &their_frozen, 0), ReadOnly, "frozen");
    refused!(queue.fetch_add(&their_frozen, 0, 1), ReadOnly, "frozen");
    refused!(queue.fetch_add(&theirs, 4, 1), OutOfBounds, "4..5");
    refused!(queue.fetch_add(&theirs.cast::<Byte>()?, 4, 1), Misaligned, "byte 4", "8 bytes");
    refused!(queue.compare_swap(&theirs.cast::<Byte>()?, 28, 0, 1), OutOfBounds, "28..36");
    refused!(queue.fetch_add(&floats, 0, 1), TypeMismatch, "float64", "uint64");
    refused!(r.peer.segment::<f32>("words"), TypeMismatch, "uint64", "float32");
    refused!(r.node.pool().find::<i64>("words"), TypeMismatch, "uint64", "int64");
    refused!(ours.copy_from(3, &[1; 2]), OutOfBounds, "3..5");
    refused!(ours.copy_to(usize::MAX, &mut back), OutOfBounds);
    refused!(queue.write(&foreign, &theirs), InvalidArgument, "foreign", "another node");
    refused!(
        queue.write(&ours, &elsewhere.segment("foreign")?),
        InvalidArgument,
        "foreign",
        "rank",
        "another connection"
    );
    let ticket = elsewhere.queue()?.notify(&elsewhere.segment::<u64>("foreign")?, 0)?;
    refused!(queue.wait(ticket), InvalidArgument, "another queue");

    queue.write_notify(&[9], theirs.slice(..1), 1)?;
    ours.wait(1, 1)?;
    assert_eq!((ours.to_vec()?, ours.count(0)?, frozen.get(0)?, frozen.count(0)?), (vec![9, 0, 0, 0], 0, 0, 0));
    assert_eq!((back, foreign.to_vec()?), ([7; 2], vec![0; 4]));
    Ok(())
}

fn a_bad_name_or_shape_publishes_nothing(r: &mut Rank) -> Outcome {
    let (pool, longest) = (r.node.pool(), "é".repeat(512));
    let too_long = format!("{longest}x");
    refused!(pool.alloc::<u8>(&too_long, 1), NameTooLong, "1025", "1024");
    refused!(r.peer.segment::<u8>(&too_long), NameTooLong);
    refused!(pool.alloc::<u8>("a\0b", 1), InvalidArgument, "NUL");
    refused!(pool.release("never"), UnknownName, "never");
    refused!(pool.alloc::<u64>("huge", usize::MAX / 4), InvalidArgument, "too many");
    refused!(pool.alloc_with::<u8>("shape", 5, Options::new().shape(&[2, 3])), InvalidArgument, "[2, 3]", "5");
    refused!(pool.alloc_with::<u8>("shape", 0, Options::new().shape(&[usize::MAX, 2, 0])), InvalidArgument);
    refused!(pool.alloc_with::<u8>("deep", 1, Options::new().shape(&[1; 65])), InvalidArgument, "65", "64");
    refused!(pool.alloc_with::<u8>("many", 1, Options::new().counters(u32::MAX)), InvalidArgument, "1048576");
    refused!(pool.alloc_with::<Byte>("odd", 5, Options::new().dtype(DType::F32)), InvalidArgument, "float32");
    refused!(pool.alloc_with::<u8>("typed", 4, Options::new().dtype(DType::F32)), TypeMismatch);
    let (home, doubles) = (r.extra_node()?, Options::new().dtype(DType::F64));
    let bytes = home.pool().alloc::<Byte>("bytes", 16)?;
    refused!(home.pool().alias("odd", bytes.slice(1..9), doubles.clone()), Misaligned, "8 bytes");
    assert!(home.pool().alias("none", bytes.slice(1..1), doubles)?.cast::<f64>()?.as_ptr().is_aligned());
    // SAFETY: both calls are refused before the memory is touched.
    unsafe {
        refused!(pool.register::<u64>("odd", std::ptr::without_provenance_mut(4), 1, (), Options::new()), Misaligned);
        refused!(pool.register::<u64>("null", std::ptr::null_mut(), 1, (), Options::new()), InvalidArgument, "0x0");
    }
    assert_eq!(r.both::<u8>(&longest, 1)?.1.name(), longest);
    assert_eq!(pool.names()?, [longest]);
    Ok(())
}

fn a_bad_message_is_not_sent_or_lost(r: &mut Rank) -> Outcome {
    let (mut tx, mut rx) = (r.peer.connect_tx::<u16>(0, 4)?, r.peer.connect_rx::<u16>(0, 4)?);
    refused!(tx.write_remote(&[1; 5]), MessageTooLarge, "5 elements", "capacity of 4");
    refused!(tx.try_write_remote(&[1; 5]), MessageTooLarge);
    refused!(tx.reserve(usize::MAX), MessageTooLarge);
    refused!(r.peer.connect_tx::<u64>(1, usize::MAX), InvalidArgument, "too large");
    refused!(r.peer.connect_tx_bytes(2, 4, DType::F32)?.write_remote(&[Byte(0); 3]), InvalidArgument, "3 bytes");
    tx.write_remote(&[1, 2, 3])?;
    refused!(rx.read_remote(&mut [0; 2]), MessageTooLarge, "3 elements", "capacity of 2");
    assert_eq!(*rx.peek()?, [1, 2, 3]);
    tx.close()?;
    assert!(matches!(failure(tx.write_remote(&[1]), &["closed"]), Error::Closed(_)));
    Ok(())
}
