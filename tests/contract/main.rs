//! Each contract is stated once, as a function that two ranks run, and is tried over every transport with the ranks
//! as threads and as processes. A test is named `transport::threads|processes::area::promise`.

mod allocations;
mod bad_input;
mod channels;
mod fabrics;
mod failures;
mod harness;
mod lifetime;
mod model;
mod named;
mod pool;
mod queues;
mod races;

fn main() {
    harness::main(&[
        queues::CONTRACTS,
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
