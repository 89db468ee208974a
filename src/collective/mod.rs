//! Groups of ranks, their collective operations, and gradient compression.
//!
//! Every call starts with the same exchange, whatever its arguments (`agree`), so ranks that disagree find out instead
//! of waiting for each other. Small buffers travel with that exchange. Large ones are then moved by the
//! ring algorithm (`ring_algorithm`), which reads a neighbour's segment where it is if it can (`direct`). Calls in
//! which each pair has a part of its own (`parts`) write those to the receiver's inbox (`inbox`).

mod agree;
mod buffer;
mod call;
mod compressed;
mod copies;
mod direct;
pub(crate) mod encoding;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod group;
mod inbox;
mod links;
mod member;
mod neighbours;
mod parts;
mod reductions;
mod ring_algorithm;
mod turns;

pub use buffer::{Buffer, BufferMut};
pub use call::{Reduce, Reducible};
pub use compressed::{CompressedReceiver, CompressedSender};
pub use encoding::Threshold;
pub use group::Group;
#[cfg(feature = "train")]
pub(crate) use {
    buffer::{Input, Output},
    member::Member,
    turns::Turns,
};
