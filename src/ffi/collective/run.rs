//! Running a collective on the caller's thread.

use super::request::{Attempt, Request, Verb};
use crate::collective::{Member, Turns};
use crate::ffi::buffer::fw_buffer;
use crate::ffi::call::{blocking, fw_status};
use crate::ffi::handle::{Exclusive, Object, fw_handle, get};
use crate::{Group, Job, Result};

impl Object for Exclusive<Group> {
    const KIND: &'static str = "group";
}

/// Lets `body` use the group that `handle` names, which may be a job's handle for all its ranks.
pub(super) fn among<R>(handle: fw_handle, body: impl FnOnce(&Turns, &Job) -> Result<R>) -> Result<R> {
    match get::<Job>(handle) {
        Ok(job) => job.membership().check().and_then(|()| body(job.turns(), &job)),
        Err(_) => get::<Exclusive<Group>>(handle)?.with(|group| body(&group.turns, &group.job)),
    }
}

pub(super) fn size_of_group(handle: fw_handle) -> Result<usize> {
    let of_group = |_| get::<Exclusive<Group>>(handle)?.with(|group| Ok(group.size()));
    get::<Job>(handle).map(|job| job.size()).or_else(of_group)
}

/// A call that could not start still takes part, so that the other ranks do not wait for it.
pub(super) fn or_refuse(attempt: Attempt, member: &mut Member, job: &Job) -> Result<()> {
    attempt.unwrap_or_else(|error| Err(member.refuse(job, error)))
}

pub(super) fn attempt(group: fw_handle, timeout: f64, body: impl FnOnce(&mut Member, &Job) -> Attempt) -> fw_status {
    let call = |member: &mut Member, job: &Job| or_refuse(body(member, job), member, job);
    blocking(timeout, || among(group, |turns, job| turns.run(job, call)))
}

/// The `buffers` are the input and the output.
pub(super) fn run(group: fw_handle, timeout: f64, verb: Result<Verb>, buffers: [Option<&fw_buffer>; 2]) -> fw_status {
    attempt(group, timeout, |member, job| Request::new(verb?, buffers).run(member, job))
}
