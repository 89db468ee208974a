//! Every reduction of every type, to all ranks and to one.

use std::fmt::Debug;

use farwrite::{Bool, Job, Reduce, Reducible, Result, Transport, bf16};

use crate::{affordable, large, ranks};

crate::over_every_transport!(reduce_changes_only_the_root);

/// Compares with a fold of the ranks' values, in a small call and in one that takes the ring.
fn check<T: Reducible + PartialEq + Debug>(
    job: &Job,
    op: Reduce,
    value: impl Fn(usize, usize) -> T,
    fold: impl Fn([T; 3]) -> T,
) -> Result<()> {
    for len in [37, 9_001] {
        let mut values: Vec<T> = (0..len).map(|index| value(job.rank(), index)).collect();
        job.allreduce(&mut values, op)?;
        for (index, found) in values.into_iter().enumerate() {
            assert_eq!(found, fold([0, 1, 2].map(|rank| value(rank, index))), "{op} of {}, at {index}", T::DTYPE);
        }
    }
    Ok(())
}

fn bits(rank: usize, index: usize) -> u64 {
    ((rank * 10_007 + index + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
}

#[test]
fn integers_of_every_width_have_every_operation() {
    macro_rules! integers {
        ($job:ident: $($type:ty)*) => {$(
            let value = |rank, index| bits(rank, index) as $type;
            check($job, Reduce::Sum, value, |[a, b, c]| a.wrapping_add(b).wrapping_add(c))?;
            check($job, Reduce::Product, value, |[a, b, c]| a.wrapping_mul(b).wrapping_mul(c))?;
            check($job, Reduce::Min, value, |[a, b, c]| a.min(b).min(c))?;
            check($job, Reduce::Max, value, |[a, b, c]| a.max(b).max(c))?;
            check($job, Reduce::BitAnd, value, |[a, b, c]| a & b & c)?;
            check($job, Reduce::BitOr, value, |[a, b, c]| a | b | c)?;
            check($job, Reduce::BitXor, value, |[a, b, c]| a ^ b ^ c)?;
            // The sum of a type of 8 or 16 bits does not wrap before it is divided.
            let summable = |rank, index| value(rank, index) / if size_of::<$type>() < 4 { 1 } else { 4 };
            check($job, Reduce::Avg, summable, |all| (all.map(i128::from).iter().sum::<i128>() / 3) as $type)?;
        )*};
    }
    ranks(3, Transport::Shm, |job| {
        integers!(job: i8 u8 i16 u16 i32 u32 i64 u64);
        Ok(())
    });
}

#[test]
fn any_byte_but_zero_is_true_and_floats_have_a_product() {
    ranks(3, Transport::Shm, |job| {
        let value = |rank, index| Bool([0, 1, 2, 128][(bits(rank, index) % 4) as usize]);
        let count = |all: [Bool; 3]| all.into_iter().filter(|&one| one.into()).count();
        for op in [Reduce::Sum, Reduce::Max, Reduce::BitOr] {
            check(job, op, value, |all| (count(all) > 0).into())?;
        }
        for op in [Reduce::Product, Reduce::Min, Reduce::BitAnd] {
            check(job, op, value, |all| (count(all) == 3).into())?;
        }
        check(job, Reduce::BitXor, value, |all| (count(all) % 2 == 1).into())?;
        assert_eq!(job.allreduce(&mut [Bool(1)], Reduce::Avg).unwrap_err().to_string(), "bool has no avg");

        let small = |rank, index| (bits(rank, index) % 200) as f32 - 99.5;
        check(job, Reduce::Product, small, |[a, b, c]| a * b * c)?;
        let product = |all: [bf16; 3]| bf16::from_f32(all.map(bf16::to_f32).iter().product());
        check(job, Reduce::Product, |rank, index| bf16::from_f32(small(rank, index)), product)
    });
}

fn reduce_changes_only_the_root(transport: Transport) {
    for (size, len) in affordable(transport, &[(3, large(transport)), (1, 20_000), (2, large(transport)), (4, 9)]) {
        ranks(size, transport, |job| {
            let of = |rank| (0..len).map(move |index| bits(rank, index) as i16);
            let mean = |index| (0..size).map(|rank| i32::from(bits(rank, index) as i16)).sum::<i32>() / size as i32;
            let (own, segment) = (of(job.rank()).collect::<Vec<_>>(), job.pool().alloc::<i16>("values", len)?);
            for root in 0..size {
                let mut plain = own.clone();
                segment.copy_from(0, &own)?;
                job.reduce(&mut plain, Reduce::Avg, root)?;
                job.reduce(&segment, Reduce::Avg, root)?;
                let means = || (0..len).map(|index| mean(index) as i16).collect();
                let expected = if job.rank() == root { means() } else { own.clone() };
                assert!(plain == expected && segment.to_vec()? == expected);
            }
            Ok(())
        });
    }
}
