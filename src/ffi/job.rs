//! Jobs.

use super::arguments::{fw_string, give, strings};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status, in_background};
use super::handle::{Object, create, fw_handle, get};
use super::settings::config;
use crate::{Job, Node};

impl Object for Job {
    const KIND: &'static str = "job";
}

/// Joins the job that the launcher's variables describe. With no launcher it is a job of one.
///
/// The settings are as for `fw_node_listen`, and win over the variables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_job_from_env(
    settings: *const fw_string,
    count: usize,
    job: Option<&mut fw_handle>,
) -> fw_status {
    // SAFETY: the caller vouches for the array.
    blocking(FW_DEFAULT_TIMEOUT, || create(job, || Job::from_env_with(&unsafe { config(settings, count) }?)))
}

/// Makes a job of nodes that are already listening, given the addresses of all `size` of them in rank order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_job_from_addresses(
    node: fw_handle,
    rank: usize,
    addresses: *const fw_string,
    size: usize,
    job: Option<&mut fw_handle>,
) -> fw_status {
    call(|| {
        // SAFETY: the caller vouches for the array.
        let addresses = unsafe { strings(addresses, size, "an address") }?;
        create(job, || Job::from_addresses(Node::clone(&*get(node)?), rank, addresses))
    })
}

/// Gives this rank's number, the number of ranks, and this rank's number on its host. Any of the three may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_ranks(
    job: fw_handle,
    rank: Option<&mut usize>,
    size: Option<&mut usize>,
    local_rank: Option<&mut usize>,
) -> fw_status {
    call(|| {
        let job = get::<Job>(job)?;
        give(rank, job.rank());
        give(size, job.size());
        give(local_rank, job.local_rank());
        Ok(())
    })
}

/// Gives a handle of this rank's node.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_node(job: fw_handle, node: Option<&mut fw_handle>) -> fw_status {
    call(|| create(node, || Ok(get::<Job>(job)?.node().clone())))
}

/// Gives the peer that is `rank`, which may be this one. The first call connects.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_peer(job: fw_handle, rank: usize, timeout: f64, peer: Option<&mut fw_handle>) -> fw_status {
    blocking(timeout, || create(peer, || get::<Job>(job)?.peer(rank)))
}

/// Waits until every rank has called this as often as this one has. After a time-out, the next call goes on waiting.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_barrier(job: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || get::<Job>(job)?.barrier())
}

/// Ends the job at this rank and keeps its node, which may be in another job afterwards.
///
/// Adds to tables that are in flight are finished first. It does not wait for the others to finish.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_leave(job: fw_handle) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || get::<Job>(job).and_then(|job| in_background(move || job.leave())))
}

/// Leaves the job, and closes its node once what this rank sent has been delivered.
///
/// It does not wait for the others to finish.
#[unsafe(no_mangle)]
pub extern "C" fn fw_job_close(job: fw_handle) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || get::<Job>(job).and_then(|job| in_background(move || job.close())))
}
