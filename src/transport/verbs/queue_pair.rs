//! Making, connecting and stopping a queue pair.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Ends;
use super::device::{Object, Transition, access};
use super::nic::{Nic, Owned, explain};
use crate::error::Result;
use crate::sys::fork::Epoch;
use crate::sys::random;
use crate::transport::MAX_CREDIT;

const DEFAULT_DEPTH: usize = 256;
/// rxe takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// For ever: a receiver that never refills its queue has stopped, and the liveness limit deals with that.
const RNR_RETRIES: u8 = 7;
const CONNECT_TRIES: u32 = 5;

/// What a queue pair will post, which sets its depth.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Operations,
    Credits,
    Nothing,
}

/// What the far end needs in order to connect.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct QpAddress {
    number: u32,
    psn: u32,
    reads: u8,
    pub(super) has_atomics: bool,
    pub(super) anchor: (u64, u32),
}

/// A reliable-connection queue pair with a completion queue for its sends. Dropping it stops it, and applies the
/// notifications that it had received.
pub(crate) struct QueuePair {
    pub(super) qp: Owned,
    pub(super) cq: Owned,
    pub(super) nic: Arc<Nic>,
    pub(super) role: Role,
    pub(super) depth: usize,
    pub(super) inline: usize,
    pub(super) route: Ends,
    pub address: QpAddress,
    epoch: Epoch,
}

impl QueuePair {
    pub fn new(nic: &Arc<Nic>, route: Ends, role: Role) -> Result<Self> {
        let info = nic.device.info();
        let wanted = match role {
            Role::Operations => nic.settings.config.queue_depth.unwrap_or(DEFAULT_DEPTH),
            // A credit is at least one message, so this many are never all in flight.
            Role::Credits => MAX_CREDIT as usize,
            Role::Nothing => 4,
        };
        let depth = wanted.min(info.max_qp_depth).min(info.max_cq_entries);
        let psn = u32::from_ne_bytes(random()?) & 0xff_ffff;
        // After an error every request completes, signalled or not, so each slot needs an entry.
        let cq = nic.device.create_cq(depth);
        let cq = cq.map_err(|cause| explain(&format!("create a completion queue on {}", nic.name()), cause))?;
        let cq = Owned::new(&nic.device, Object::CompletionQueue(cq));
        let access = nic.rights_of_everyone() & !access::LOCAL_WRITE;
        let init = Transition::Init { port: route.near.port, pkey_index: route.near.pkey_index, access };
        let (qp, number, inline) = nic.create_qp(&cq, depth, init)?;
        let reads = info.max_reads_as_responder;
        let has_atomics = info.has_atomics;
        let address = QpAddress { number, psn, reads, has_atomics, anchor: nic.anchor() };
        Ok(Self { qp, cq, nic: nic.clone(), role, depth, inline, route, address, epoch: Epoch::now() })
    }

    pub fn connect(&self, far: QpAddress) -> Result<()> {
        let (config, route) = (&self.nic.settings.config, &self.route);
        let failed = |cause| explain(&format!("connect {} to the peer's {}", route.near, route.far), cause);
        let path = route.address_vector(config);
        let reads = self.address.reads;
        let ready_to_receive = Transition::ReadyToReceive { path, far_qp: far.number, far_psn: far.psn, reads };
        // This step resolves the peer's hardware address, which can time out on a busy fabric.
        let mut tries = 1;
        while let Err(cause) = self.modify(ready_to_receive) {
            if cause.raw_os_error() != Some(libc::ETIMEDOUT) || tries == CONNECT_TRIES {
                return Err(failed(cause));
            }
            std::thread::sleep(Duration::from_millis(20) * tries);
            tries += 1;
        }
        let reads = self.nic.device.info().max_reads_as_requester.min(far.reads);
        let psn = self.address.psn;
        let timeout = timeout_exponent(self.nic.settings.liveness);
        self.modify(Transition::ReadyToSend { psn, reads, timeout, retries: RETRIES, rnr_retries: RNR_RETRIES })
            .map_err(failed)
    }

    /// Flushes all its requests. If that fails, destroying it stops it all the same.
    pub(super) fn stop(&self) {
        let _ = self.modify(Transition::Error);
    }

    fn modify(&self, to: Transition) -> std::io::Result<()> {
        // SAFETY: the queue pair lives as long as `self`.
        unsafe { self.nic.device.modify_qp(self.qp.handle(), to) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            self.stop();
            self.nic.forget_qp(self.address.number);
        }
    }
}

/// A try takes 4.096 µs × 2^t, and some NICs up to four times that. All tries must fit in the liveness limit.
fn timeout_exponent(liveness: Duration) -> u8 {
    let ticks = liveness.as_nanos() / (4096 * 4 * u128::from(RETRIES + 1));
    ticks.max(1).ilog2().clamp(14, 20) as u8
}
