//! Pool look-ups against the number of names, and the copy kernels against each other.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use farwrite::__private::Kernel;
use farwrite::Node;

fn look_ups(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("find");
    for count in [100, 1000, 10_000, 100_000] {
        let node = Node::listen("127.0.0.1:0").unwrap();
        let names: Vec<_> = (0..count).map(|index| format!("layers.{index:06}.weight")).collect();
        for (index, name) in names.iter().enumerate() {
            node.pool().alloc::<u8>(name, index % 64).unwrap();
        }
        // The same few names show the cost of the look-up, and all of them add the misses in the cache.
        for (which, used) in [("100 names in turn", 100), ("all names in turn", count)] {
            let mut indices = (0..count).step_by(count / used).cycle();
            group.bench_function(BenchmarkId::new(which, count), |bencher| {
                bencher.iter(|| {
                    let index = indices.next().unwrap();
                    assert_eq!(node.pool().find::<u8>(&names[index]).unwrap().unwrap().len(), index % 64);
                });
            });
        }
    }
}

fn copies(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("copy");
    for len in [1usize << 20, 4 << 20, 16 << 20, 64 << 20] {
        let source: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        group.throughput(Throughput::BytesDecimal(len as u64));
        for kernel in Kernel::available() {
            group.bench_function(BenchmarkId::new(format!("{kernel:?}"), len), |bencher| {
                let mut target = vec![0xff; len];
                bencher.iter(|| kernel.copy(black_box(&source), &mut target));
                assert!(target == source);
            });
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    look_ups(&mut criterion);
    copies(&mut criterion);
    criterion.final_summary();
}
