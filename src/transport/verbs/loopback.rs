//! NIC atomics for those who do not reach the NIC over the wire.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{End, Ends, Nic, Poster, QueuePair, Role};
use crate::error::Result;
use crate::registry::{Atomic, AtomicUnit, Entry};
use crate::sys::lock;

/// Its packets never leave the device, so none is lost.
const PATIENCE: Duration = Duration::from_secs(3);

/// A queue pair from a device to itself, through which the owner does NIC atomics for itself and for other peers.
pub(super) struct Loopback {
    poster: Mutex<Poster>,
    _far: Mutex<Poster>,
    nic: Arc<Nic>,
}

impl Loopback {
    pub fn new(nic: &Arc<Nic>, end: End) -> Result<Self> {
        let route = Ends { near: end.clone(), far: end };
        let near = QueuePair::new(nic, route.clone(), Role::Nothing, None)?;
        let far = QueuePair::new(nic, route, Role::Nothing, None)?;
        let (near_address, far_address) = (near.address, far.address);
        let poster = Poster::connect(near, far_address, PATIENCE)?;
        let far = Poster::connect(far, near_address, PATIENCE)?;
        Ok(Self { poster: Mutex::new(poster), _far: Mutex::new(far), nic: nic.clone() })
    }
}

impl AtomicUnit for Loopback {
    fn device(&self) -> u32 {
        self.nic.number
    }

    fn apply(&self, entry: &Entry, offset: usize, atomic: Atomic) -> Result<u64> {
        let word = ((entry.extent.address() + offset) as u64, self.nic.remote_key(entry)?);
        let mut poster = lock(&self.poster);
        let mut awaits = None;
        let start = Instant::now();
        loop {
            match poster.atomic(word, atomic, &mut awaits) {
                Ok(Some(old)) => return Ok(old),
                Ok(None) if start.elapsed() < self.nic.settings.liveness => std::thread::yield_now(),
                Ok(None) => poster.queue.fail("the device did not answer an atomic"),
                Err(fault) => return Err(fault.into()),
            }
        }
    }
}
