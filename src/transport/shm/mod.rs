//! The shared-memory transport. An operation is a copy to or from our mapping of the peer's memory file, so it is
//! complete when it returns and makes no system call unless the peer sleeps.

mod poster;
mod setup;

pub(super) use poster::Poster;
pub(super) use setup::ShmRoute;
