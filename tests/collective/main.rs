//! Collectives and compressed channels. Each promise is written once, and run over every transport.

mod compression;
mod failures;
#[cfg(feature = "train")]
mod in_flight;
mod memory;
mod operations;
mod parts;
mod results;
mod segments;

use farwrite::{Config, Job, Result, Transport};

/// Makes a test for each transport of each function, which takes the transport.
#[macro_export]
macro_rules! over_every_transport {
    ($($name:ident),* $(,)?) => {
        $crate::over_every_transport!(@ shm Shm [cfg(test)] $($name)*);
        $crate::over_every_transport!(@ tcp Tcp [cfg(test)] $($name)*);
        $crate::over_every_transport!(@ verbs Verbs [ignore = "needs a device: run ci/heavy verbs-collectives"] $($name)*);
    };
    (@ $module:ident $transport:ident [$attribute:meta] $($name:ident)*) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $name() {
                super::$name(farwrite::Transport::$transport);
            }
        )*}
    };
}

/// Runs `size` ranks, none of which leaves before all have ended.
fn ranks<R: Send>(size: usize, transport: Transport, rank: impl Fn(&Job) -> Result<R> + Sync) -> Vec<R> {
    let mut config = Config::default();
    config.transport = Some(transport);
    ranks_with(size, &config, rank)
}

fn ranks_with<R: Send>(size: usize, config: &Config, rank: impl Fn(&Job) -> Result<R> + Sync) -> Vec<R> {
    let outcomes = Job::local_with(size, config, |job| (rank(&job).unwrap(), job)).unwrap();
    outcomes.into_iter().map(|(outcome, _)| outcome).collect()
}

/// All the cases, or in an emulated guest the first.
fn affordable<T: Copy>(transport: Transport, cases: &[T]) -> Vec<T> {
    cases[..if transport == Transport::Verbs { 1 } else { cases.len() }].to_vec()
}

/// A length of `f32`s that takes several windows of pieces, except in an emulated guest, and divides by nothing.
fn large(transport: Transport) -> usize {
    match transport {
        Transport::Tcp => 600_011,
        Transport::Shm => 200_003,
        _ => 20_011,
    }
}

/// Values from -1 to 1 that depend on the seed alone.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(next).collect()
}
