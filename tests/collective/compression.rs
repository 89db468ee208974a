//! Compressed channels.

use std::time::Duration;

use farwrite::{CompressedReceiver, CompressedSender, ErrorKind, Job, Threshold, Transport, within};
use proptest::prelude::*;

use crate::{noise, ranks};

crate::over_every_transport!(one_percent_sends_under_three_percent_of_the_bytes_and_loses_nothing);

fn one_percent_sends_under_three_percent_of_the_bytes_and_loses_nothing(transport: Transport) {
    const LEN: usize = 10_000;
    const STEPS: usize = 20;
    ranks(2, transport, |job| {
        let (me, other) = (job.rank(), 1 - job.rank());
        let mut tx = job.connect_compressed_tx(other, 0, LEN, Threshold::TopK(0.01))?;
        let mut rx = job.connect_compressed_rx(other, 0, LEN)?;
        let (mut received, mut written) = (vec![0.0; LEN], vec![0.0; LEN]);
        for step in 0..STEPS {
            tx.write_remote(&noise(2 * step + me, LEN))?;
            rx.read_remote_add(&mut received)?;
            written.iter_mut().zip(noise(2 * step + other, LEN)).for_each(|(sum, value)| *sum += value);
        }
        let on_the_wire = job.peer(other)?.stats()?.bytes;
        assert!(on_the_wire == tx.bytes_sent() && on_the_wire < (STEPS * LEN * 4 * 3 / 100) as u64, "{on_the_wire}");
        tx.flush_rests()?;
        rx.read_remote_add(&mut received)?;
        assert!(tx.rests().iter().all(|&rest| rest == 0.0));
        assert!(received.iter().zip(written).all(|(received, written)| (received - written).abs() < 1e-5));
        Ok(())
    });
}

fn to_self(capacity: usize, threshold: Threshold) -> (CompressedSender, CompressedReceiver, Job) {
    let job = Job::local(1, |job| job).unwrap().remove(0);
    let tx = job.connect_compressed_tx(0, 0, capacity, threshold).unwrap();
    (tx, job.connect_compressed_rx(0, 0, capacity).unwrap(), job)
}

/// Sends what a sort says that it should, and returns that.
fn model(rests: &mut [f32], threshold: Threshold) -> Vec<f32> {
    let mut order: Vec<_> = (0..rests.len()).collect();
    order.sort_by(|&one, &other| rests[other].abs().total_cmp(&rests[one].abs()));
    let mut sent = vec![0.0; rests.len()];
    for (place, index) in order.into_iter().enumerate() {
        let passes = match threshold {
            Threshold::Constant(limit) => rests[index].abs() > limit,
            Threshold::TopK(0.0) => false,
            Threshold::TopK(fraction) => place < ((fraction * sent.len() as f32).round() as usize).max(1),
            _ => true,
        };
        if passes || !rests[index].is_finite() {
            sent[index] = std::mem::take(&mut rests[index]);
        }
    }
    sent
}

fn same(one: &[f32], other: &[f32]) -> bool {
    one.len() == other.len() && one.iter().zip(other).all(|(one, other)| one == other || one.is_nan() && other.is_nan())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_write_sends_exactly_what_passes_in_the_smaller_encoding_and_keeps_the_rest(
        threshold in prop::sample::select(vec![
            Threshold::None, Threshold::Constant(0.0), Threshold::Constant(2.0), Threshold::Constant(f32::INFINITY),
            Threshold::TopK(0.0), Threshold::TopK(0.125), Threshold::TopK(0.75), Threshold::TopK(1.0),
        ]),
        vectors in prop::collection::vec(prop::collection::vec(prop_oneof![
            8 => (-3..4).prop_map(|value| value as f32),
            8 => 1.0..1.1f32,
            1 => prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, 1e-42, -0.0]),
        ], 0..=60), 1..12),
    ) {
        let (mut tx, mut rx, _job) = to_self(60, threshold);
        let (mut rests, mut received) = ([0.0; 60], [9.0; 60]);
        for vector in vectors {
            rests.iter_mut().zip(&vector).for_each(|(rest, value)| *rest += value);
            let (mut sent, before) = (model(&mut rests[..vector.len()], threshold), tx.bytes_sent());
            tx.write_remote(&vector)?;
            let entries = sent.iter().filter(|&&value| value != 0.0).count();
            prop_assert_eq!((tx.bytes_sent() - before) as usize, 8 + (8 * entries).min(4 * vector.len()));
            prop_assert_eq!(rx.read_remote(&mut received)?, vector.len());
            sent.resize(60, 0.0);
            prop_assert!(same(&received, &sent) && same(tx.rests(), &rests), "{:?} {:?}", received, sent);
        }
    }
}

#[test]
fn a_write_that_times_out_leaves_the_rests_as_they_were() {
    let (mut tx, mut rx, _job) = to_self(2, Threshold::Constant(2.5));
    let mut write = || within(Duration::ZERO, || tx.write_remote(&[1.0, 3.0]));
    let written = std::iter::repeat_with(&mut write).take_while(Result::is_ok).count();
    assert_eq!(write().unwrap_err().kind(), ErrorKind::Timeout);
    let mut total = [tx.rests()[0], tx.rests()[1]];
    (0..written).for_each(|_| assert_eq!(rx.read_remote_add(&mut total), Ok(2)));
    assert_eq!(total, [written as f32, 3.0 * written as f32]);
}

#[test]
fn bad_input_is_refused_and_nothing_is_lost() {
    let (mut tx, mut rx, job) = to_self(3, Threshold::None);
    for bad in [Threshold::TopK(1.5), Threshold::TopK(f32::NAN), Threshold::Constant(-1.0)] {
        assert!(tx.set_threshold(bad).unwrap_err().to_string().contains("threshold"));
    }
    assert!(tx.write_remote(&[1.0; 4]).unwrap_err().to_string().contains("4 elements"));
    tx.write_remote(&[1.0, 2.0, 3.0]).unwrap();
    assert!(rx.read_remote(&mut [0.0; 2]).unwrap_err().to_string().contains("capacity of 2"));
    let mut vector = [0.0; 3];
    assert_eq!((rx.read_remote(&mut vector), vector), (Ok(3), [1.0, 2.0, 3.0]));
    assert!(job.connect_compressed_tx(0, 1, usize::MAX, Threshold::None).is_err());

    let mut plain = job.connect_tx::<u32>(0, 2, 5).unwrap();
    plain.write_remote(&[u32::from_le_bytes(*b"fws1"), 3, 3, 0]).unwrap();
    let other_size = job.connect_compressed_rx(0, 2, 9).and_then(|mut rx| rx.read_remote(&mut vector));
    assert!(other_size.unwrap_err().to_string().contains("3 elements at its sender, not 9"));
    let out_of_bounds = job.connect_compressed_rx(0, 2, 3).unwrap().read_remote(&mut vector);
    assert_eq!(out_of_bounds.unwrap_err().kind(), ErrorKind::Protocol);
}
