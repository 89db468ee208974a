//! Parts of a training system, built on the public core.

pub(crate) mod buffer;
pub mod dataset;
mod disk;
pub(crate) mod overlap;
mod pending;
pub(crate) mod rpc;
pub mod service;
pub mod table;
mod threads;
pub mod weights;

pub use overlap::OwnedBuffer;
pub use pending::Pending;
