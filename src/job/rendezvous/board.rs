//! Where rank 0 posts its address for the others to read.

use super::file;
use crate::job::place::Place;
use crate::{Deadline, Result};

pub(super) enum Board {
    /// Everyone knows the address already.
    Fixed(String),
    File(std::path::PathBuf),
    #[cfg(feature = "etcd")]
    Etcd(super::etcd::Key),
}

#[cfg_attr(not(feature = "etcd"), allow(unused_variables))]
impl Board {
    pub fn open(place: &Place, identity: &str) -> Result<Self> {
        match place {
            Place::Address(endpoint) => Ok(Self::Fixed(endpoint.to_string())),
            Place::File(path) => Ok(Self::File(path.clone())),
            #[cfg(feature = "etcd")]
            Place::Etcd(address) => Ok(Self::Etcd(super::etcd::Key::new(address, identity)?)),
            #[cfg(not(feature = "etcd"))]
            Place::Etcd(_) => Err(crate::config::bad_setting(
                "FARWRITE_RENDEZVOUS",
                place,
                "this build has no etcd client; build farwrite with the feature `etcd`",
            )),
        }
    }

    /// The address that is posted, which may be left from an earlier run. `Unavailable` is worth trying again.
    pub fn read(&self, deadline: &Deadline) -> Result<Option<String>> {
        match self {
            Self::Fixed(address) => Ok(Some(address.clone())),
            Self::File(path) => file::read(path),
            #[cfg(feature = "etcd")]
            Self::Etcd(key) => key.read(deadline.remaining()),
        }
    }

    /// Replaces whatever is posted. `Unavailable` is worth trying again.
    pub fn post(&self, address: &str, deadline: &Deadline) -> Result<()> {
        match self {
            Self::Fixed(_) => Ok(()),
            Self::File(path) => file::write(path, address),
            #[cfg(feature = "etcd")]
            Self::Etcd(key) => key.write(address, deadline.remaining()),
        }
    }

    /// Takes `address` down if it is still there. Failing to does no harm.
    pub fn clear(&self, address: &str) {
        match self {
            Self::Fixed(_) => {}
            Self::File(path) => file::remove(path, address),
            #[cfg(feature = "etcd")]
            Self::Etcd(key) => key.remove(address),
        }
    }
}
