//! The rules for connecting a queue pair and for posting to it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::super::device::{Handle, Transition, access, flag, opcode};
use super::super::route::{AddressVector, FULL_MEMBER};
use super::hardware::Hardware;
use super::world::{Far, Memory, Owner, Qp, Setup, Side, Stage, Work, World};
use super::{Sabotage, breach, require};

/// Takes a queue pair one stage towards sending.
pub(super) fn advance(nic: &Hardware, setup: &mut Setup, to: Transition) -> io::Result<()> {
    let profile = &nic.profile;
    let require_reads = |reads| {
        require!(reads <= profile.max_reads, "{reads} reads in flight are over the device's {}", profile.max_reads);
    };
    match (setup.stage, to) {
        (Stage::Reset, Transition::Init { port, pkey_index, access }) => {
            require!(port == 1 && profile.active, "port {port} has never been up, or does not exist");
            let pkey = profile.pkeys.get(usize::from(pkey_index)).copied().unwrap_or(0);
            require!(pkey & !FULL_MEMBER != 0, "there is no partition key at index {pkey_index}");
            require!(profile.has_atomics || access & access::REMOTE_ATOMIC == 0, "the device has no atomics");
            (setup.stage, setup.pkey_index, setup.access) = (Stage::Init, pkey_index, access);
        }
        (Stage::Init, Transition::ReadyToReceive { mut path, far_qp, far_psn, reads }) => {
            if profile.sabotage == Some(Sabotage::OwnMtu) {
                path.mtu = profile.mtu;
            }
            require_reads(reads);
            // The kernel's answer to an address that has gone.
            if path.grh.is_some_and(|grh| nic.gid(grh.source_index).is_none()) {
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            check_path(nic, &path);
            if setup.busy_tries < profile.busy_tries {
                setup.busy_tries += 1;
                return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
            }
            nic.state().counts.last_address = (path.grh.map(|grh| grh.source_index), setup.pkey_index);
            let far = Far { qp: Handle(far_qp.wrapping_sub(Qp::number(Handle(0))) as usize), psn: far_psn, path };
            (setup.stage, setup.far, setup.reads_as_responder) = (Stage::ReadyToReceive, Some(far), reads);
        }
        (Stage::ReadyToReceive, Transition::ReadyToSend { psn, reads, timeout, retries, rnr_retries }) => {
            require_reads(reads);
            require!(psn < 1 << 24, "a packet number has 24 bits");
            require!((1..32).contains(&timeout) && retries < 7, "these settings try a dead peer for ever");
            setup.patience = Duration::from_nanos(4096 << timeout) * (u32::from(retries) + 1);
            (setup.stage, setup.psn, setup.reads_as_requester) = (Stage::ReadyToSend, psn, reads);
            setup.waits_for_receives = rnr_retries == 7;
        }
        (stage, to) => breach(format_args!("a queue pair cannot go from {stage:?} to {to:?}")),
    }
    Ok(())
}

fn check_path(nic: &Hardware, path: &AddressVector) {
    let (mtu, most) = (path.mtu, nic.profile.mtu);
    require!(mtu.is_power_of_two() && (256..=most).contains(&mtu), "MTU {mtu} does not suit a port with {most}");
    require!(path.port == 1 && path.service_level < 16, "the port or the service level does not exist");
    let Some(grh) = path.grh else {
        return require!(!nic.profile.ethernet && !nic.profile.needs_grh, "this port needs a GRH");
    };
    let is_foreign = nic.gid(grh.source_index).is_some_and(|gid| gid.prefix.is_none());
    require!(!is_foreign, "GID index {} is another network namespace's", grh.source_index);
    require!(grh.hop_limit == 255, "a hop limit of {} stops at a router", grh.hop_limit);
}

/// Whether packets of `near` reach `far`. Settings that would lose or corrupt some of them are a breach.
pub(super) fn meet((near_nic, near): (&Hardware, &Setup), (far_nic, far): (&Hardware, &Setup)) -> bool {
    let (Some(there), Some(back)) = (near.far, far.far) else { return false };
    let (ours, theirs) = (&near_nic.profile, &far_nic.profile);
    let keys = (ours.pkeys[usize::from(near.pkey_index)], theirs.pkeys[usize::from(far.pkey_index)]);
    let same_partition = (keys.0 ^ keys.1) & !FULL_MEMBER == 0 && (keys.0 | keys.1) & FULL_MEMBER != 0;
    if (ours.network, ours.ethernet) != (theirs.network, theirs.ethernet) || !same_partition {
        return false;
    }
    let (mtu, far_mtu) = (there.path.mtu, back.path.mtu);
    require!(mtu == far_mtu, "the two ends disagree on the MTU: {mtu} and {far_mtu}");
    require!(near.psn == back.psn, "the two ends disagree on the first packet's number");
    let (reads, most) = (near.reads_as_requester, far.reads_as_responder);
    require!(reads <= most, "{reads} reads in flight are over the responder's {most}");
    if !ours.ethernet {
        let is_global = ours.subnet != theirs.subnet || ours.needs_grh || theirs.needs_grh;
        require!(there.path.grh.is_some() == is_global, "InfiniBand has a GRH where it needs one, and only there");
        match far_nic.floating_lid().filter(|_| ours.subnet != theirs.subnet) {
            Some(lid) => require!(there.path.lid == lid, "across subnets the LID must be the floating one"),
            None => require!(there.path.lid == far_nic.port().lid, "the LID is not the far port's"),
        }
    }
    there.path.grh.is_none_or(|grh| {
        let (source, reply) = (near_nic.gid(grh.source_index), back.path.grh);
        let (Some(source), Some(answerer)) = (source, reply.and_then(|grh| far_nic.gid(grh.source_index))) else {
            return false;
        };
        require!(answerer.raw == grh.destination, "the GID is not the one that the far end answers from");
        (source.roce_v2, source.ip().is_ipv4()) == (answerer.roce_v2, answerer.ip().is_ipv4())
    })
}

impl Work {
    pub fn is_write(&self) -> bool {
        matches!(self.request.opcode, opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE)
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.request.opcode, opcode::FETCH_ADD | opcode::COMPARE_SWAP)
    }

    pub fn has(&self, flag: u32) -> bool {
        self.request.flags & flag != 0
    }

    pub fn remote_key(&self) -> u32 {
        if self.is_atomic() { self.request.atomic_key } else { self.request.key_or_operand[0] }
    }
}

impl World {
    /// Checks the request that was just given `work.number`.
    pub fn check_post(&mut self, owner: &Arc<Owner>, qp: Handle, work: &Work) {
        let (profile, len) = (&owner.hardware.profile, work.gather.len as usize);
        require!(work.is_write() || work.is_atomic() || work.request.opcode == opcode::READ, "unknown opcode");
        require!(len > 0 || work.request.gather_count == 0, "a gather entry of no bytes may be read as 2 GiB");
        require!(len <= profile.max_message, "{len} bytes are over the largest message, {}", profile.max_message);
        if work.is_atomic() {
            require!(profile.has_atomics, "the device has no atomics");
            require!(len == 8 && work.request.remote_address.is_multiple_of(8), "an atomic takes one aligned word");
        }
        let target = Side::Remote.handle(work.remote_key()).and_then(|memory| self.memories.find(memory));
        let is_data = len > 0 && target.is_some_and(|(_, memory)| memory.access & access::RELAXED_ORDERING != 0);
        let Qp { spec, setup, sends, .. } = &mut self.qps[qp];
        require!(setup.stage >= Stage::ReadyToSend, "a queue pair in {:?} cannot send", setup.stage);
        require!(
            work.number - sends.freed <= spec.send_depth as u64,
            "a send queue of {} slots overflowed: a slot is free only once a later completion was polled",
            spec.send_depth
        );
        require!(!work.has(flag::INLINE) || work.is_write() && len <= spec.inline, "{len} bytes cannot go inline");
        require!(work.is_write() || setup.reads_as_requester > 0, "the queue pair may have no read in flight");
        if work.has(flag::FENCE) {
            sends.unfenced_read = 0;
        }
        // A plain write may pass a read. A notification may not, for on it the owner may overwrite what is read.
        let notifies = work.request.opcode == opcode::WRITE_WITH_IMMEDIATE;
        let hinders_routing = notifies && !profile.ethernet && len > 8 << 10;
        require!(!hinders_routing, "adaptive routing cannot spread {len} bytes that carry an immediate");
        require!(!notifies || sends.unfenced_read <= sends.freed, "a notification follows a read with no fence");
        if work.request.opcode == opcode::READ && is_data {
            sends.unfenced_read = work.number;
        }
    }

    /// The registration of `owner` that lets a request use `len` bytes at `address` with `rights`.
    pub fn memory(&self, owner: &Arc<Owner>, side: Side, (address, key): (u64, u32), len: u32, rights: u32) -> Memory {
        let found = side.handle(key).and_then(|memory| self.memories.find(memory));
        let Some(&(_, memory)) = found.filter(|(holder, _)| Arc::ptr_eq(holder, owner)) else {
            breach(format_args!("a request in flight uses {side:?} key {key}, which is not registered"))
        };
        let end = address.checked_sub(memory.address).and_then(|start| start.checked_add(len.into()));
        require!(end.is_some_and(|end| end <= memory.len), "a request reaches outside its {side:?} registration");
        require!(memory.access & rights == rights, "a request lacks rights to its {side:?} memory");
        memory
    }
}
