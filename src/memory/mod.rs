//! Mappings, arenas, copy kernels, sleeping and waking. Raw pointers stay behind the types of this module.
#![allow(unsafe_code)]

mod arena;
mod available;
mod bell;
mod copy;
mod deadline;
pub(crate) mod fork;
mod gate;
pub(crate) mod heap;
mod loan;
mod mapping;
mod opaque;
mod pages;
mod ranges;
pub(crate) mod reduce;
mod region;
pub(crate) mod ring;
mod socket;
mod span;
pub(crate) mod thread;
mod unwind;

pub(crate) use arena::Arenas;
pub(crate) use bell::Bell;
pub use copy::Kernel;
pub(crate) use deadline::detached;
pub use deadline::{Deadline, interruptible, within};
pub(crate) use gate::{Gate, Visitor};
pub(crate) use loan::{Held, Lender, Loan};
pub(crate) use mapping::Mapping;
pub(crate) use ranges::Ranges;
pub(crate) use region::{Access, Extent, Region, RegionIndex};
pub(crate) use socket::Socket;
pub use span::{Span, SpanMut};
pub(crate) use unwind::{finally, on_unwind};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without minding poison, because `Drop` and the C interface must not panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Random bytes from the kernel.
pub(crate) fn random<const N: usize>() -> crate::error::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| crate::error::Error::System(format!("cannot get random bytes: getrandom: {cause}")))?;
    Ok(bytes)
}
