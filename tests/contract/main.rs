//! Each contract is stated once, as a function that two ranks run, and is tried over every transport with the ranks
//! as threads and as processes. A test is named `transport::threads|processes::area::promise`.

mod allocations;
mod bad_input;
mod blocks;
mod cancellation;
mod channels;
mod crowds;
mod executor;
mod fabrics;
mod failures;
mod fences;
mod futures;
mod harness;
mod lifetime;
mod model;
mod named;
mod notices;
mod pool;
mod queues;
mod races;
mod signals;

fn main() {
    harness::main(&[
        queues::CONTRACTS,
        blocks::CONTRACTS,
        notices::CONTRACTS,
        fences::CONTRACTS,
        futures::CONTRACTS,
        cancellation::CONTRACTS,
        crowds::CONTRACTS,
        pool::CONTRACTS,
        named::CONTRACTS,
        channels::CONTRACTS,
        bad_input::CONTRACTS,
        lifetime::CONTRACTS,
        failures::CONTRACTS,
        races::CONTRACTS,
        model::CONTRACTS,
        allocations::CONTRACTS,
    ]);
}
