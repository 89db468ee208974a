//! Mappings, arenas, regions, and the copy and reduce kernels. Raw pointers stay behind the types of this module.
#![allow(unsafe_code)]

mod arena;
mod available;
mod borrowed;
mod bounce;
mod copy;
pub(crate) mod cuda;
mod handover;
pub(crate) mod heap;
mod mapping;
pub(crate) mod number;
pub(crate) mod on_gpu;
mod opaque;
mod pages;
mod ranges;
pub(crate) mod reduce;
mod region;
mod socket_io;
mod span;
mod stores;
mod values;

pub(crate) use arena::{Arenas, has_own_mapping};
pub(crate) use borrowed::{Borrow, Kept, Lender};
pub(crate) use bounce::Bounce;
pub use copy::Kernel;
pub(crate) use handover::Handover;
pub(crate) use mapping::Mapping;
pub(crate) use pages::is_unreadable;
pub(crate) use ranges::Ranges;
pub(crate) use region::{Access, Extent, Region, RegionIndex};
pub use span::{Span, SpanMut};
pub(crate) use stores::Stores;
pub(crate) use values::{Values, ValuesMut};
