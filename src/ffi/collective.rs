//! Groups and their collectives.

pub(super) mod compressed;
mod in_flight;
/// cbindgen:ignore
mod parts;
mod request;
mod run;

use super::arguments::{array, give, required};
use super::buffer::fw_buffer;
use super::call::{FW_DEFAULT_TIMEOUT, FW_OK, blocking, call, fw_status};
use super::handle::{Exclusive, create, fw_handle, get};
use crate::{Error, Group, Job, Reduce, Result};
pub(super) use in_flight::PendingCall;
use in_flight::start;
use request::Verb;
use run::{run, size_of_group};

/// How the ranks' values are combined: from `FW_SUM` to `FW_BXOR`.
pub type fw_reduce = u32;
/// The sum. Integers wrap round.
pub const FW_SUM: fw_reduce = 0;
/// The sum divided by the number of ranks. Integers are rounded towards zero.
pub const FW_AVG: fw_reduce = 1;
/// The least value, or NaN if any is NaN.
pub const FW_MIN: fw_reduce = 2;
/// The greatest value, or NaN if any is NaN.
pub const FW_MAX: fw_reduce = 3;
/// The product. Integers wrap round.
pub const FW_PRODUCT: fw_reduce = 4;
/// The bits that every rank has set. This and the next two are for integers and `FW_BOOL`.
pub const FW_BAND: fw_reduce = 5;
/// The bits that any rank has set.
pub const FW_BOR: fw_reduce = 6;
/// The bits that an odd number of ranks have set.
pub const FW_BXOR: fw_reduce = 7;

fn reduction(op: fw_reduce) -> Result<Reduce> {
    Ok(match op {
        FW_SUM => Reduce::Sum,
        FW_AVG => Reduce::Avg,
        FW_MIN => Reduce::Min,
        FW_MAX => Reduce::Max,
        FW_PRODUCT => Reduce::Product,
        FW_BAND => Reduce::BitAnd,
        FW_BOR => Reduce::BitOr,
        FW_BXOR => Reduce::BitXor,
        _ => return Err(Error::InvalidArgument(format!("{op} is not the number of a reduction"))),
    })
}

/// # Safety
/// Unless it is null, `counts` must point to a number for each rank of `group`.
unsafe fn counts_for(group: fw_handle, counts: *const usize) -> Result<Option<Vec<usize>>> {
    if counts.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller vouches for the array.
    Ok(Some(unsafe { array(counts, size_of_group(group)?, "the counts") }?.to_vec()))
}

/// # Safety
/// As for [`counts_for`].
unsafe fn allgather_uneven(group: fw_handle, counts: *const usize) -> Result<Verb> {
    // SAFETY: the caller vouches for the array.
    Ok(Verb::AllgatherUneven { counts: required(unsafe { counts_for(group, counts) }?, "counts")? })
}

/// # Safety
/// As for [`counts_for`], for both arrays.
unsafe fn all_to_all(group: fw_handle, sent: *const usize, expected: *const usize) -> Result<Verb> {
    // SAFETY: the caller vouches for the arrays.
    unsafe { Ok(Verb::AllToAll { sent: counts_for(group, sent)?, expected: counts_for(group, expected)? }) }
}

/// Makes a group of `count` ranks, which include this one. Each of them calls this with the same list and `tag`.
///
/// The collectives below take a group, or a job for all its ranks. Nothing else may use their plain memory while they
/// run. If ranks disagree on a call, or one gives a bad argument, all get `FW_INVALID_ARGUMENT` and the group goes on.
/// After a time-out, an interruption or the loss of a rank, every later call on the group fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_job_group(
    job: fw_handle,
    ranks: *const usize,
    count: usize,
    tag: u64,
    timeout: f64,
    group: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || {
        // SAFETY: the caller vouches for the array.
        let ranks = unsafe { array(ranks, count, "the ranks") }?;
        create(group, || get::<Job>(job)?.group(ranks, tag).map(Exclusive::new))
    })
}

/// Gives the part of `len` elements that `fw_group_reduce_scatter` gives this rank. `start` and `count` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_share(
    group: fw_handle,
    len: usize,
    start: Option<&mut usize>,
    count: Option<&mut usize>,
) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || {
        let of_group = |_| get::<Exclusive<Group>>(group)?.with(|group| Ok(group.share(len)));
        let share = get::<Job>(group).map(|job| job.share(len)).or_else(of_group)?;
        give(start, share.start);
        give(count, share.len());
        Ok(())
    })
}

/// Waits until every rank of the group has called it. With a job's handle it is `fw_job_barrier`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_barrier(group: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || match get::<Job>(group) {
        Ok(job) => job.barrier(),
        Err(_) => get::<Exclusive<Group>>(group)?.with(Group::barrier),
    })
}

/// `fw_group_barrier` of a group in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_barrier_async(group: fw_handle, timeout: f64, pending: Option<&mut fw_handle>) -> fw_status {
    match call(|| get::<Exclusive<Group>>(group).map(drop)) {
        FW_OK => start(group, timeout, Ok(Verb::Barrier), [None, None], pending),
        status => status,
    }
}

/// Gives every rank the `values` of `root`, which is a place in the group. The root's are only read.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_broadcast(
    group: fw_handle,
    values: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
) -> fw_status {
    run(group, timeout, Ok(Verb::Broadcast { root }), [None, values])
}

/// `fw_group_broadcast` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_broadcast_async(
    group: fw_handle,
    values: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, Ok(Verb::Broadcast { root }), [None, values], pending)
}

/// Replaces each of `values` by its reduction over all ranks, with the same bits on each.
///
/// The type is an integer, `FW_BOOL`, or a float of 16, 32 or 64 bits. The 16-bit floats accumulate in 32 bits.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_allreduce(
    group: fw_handle,
    values: Option<&fw_buffer>,
    op: fw_reduce,
    timeout: f64,
) -> fw_status {
    run(group, timeout, reduction(op).map(Verb::Allreduce), [None, values])
}

/// `fw_group_allreduce` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_allreduce_async(
    group: fw_handle,
    values: Option<&fw_buffer>,
    op: fw_reduce,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, reduction(op).map(Verb::Allreduce), [None, values], pending)
}

/// Replaces each of the `values` of `root` by its reduction over all ranks. The others' are only read.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_reduce(
    group: fw_handle,
    values: Option<&fw_buffer>,
    op: fw_reduce,
    root: usize,
    timeout: f64,
) -> fw_status {
    run(group, timeout, reduction(op).map(|op| Verb::Reduce { op, root }), [None, values])
}

/// `fw_group_reduce` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_reduce_async(
    group: fw_handle,
    values: Option<&fw_buffer>,
    op: fw_reduce,
    root: usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, reduction(op).map(|op| Verb::Reduce { op, root }), [None, values], pending)
}

/// Fills `output` with every rank's `input`, in the group's order. The two may overlap.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_allgather(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    timeout: f64,
) -> fw_status {
    run(group, timeout, Ok(Verb::Allgather), [input, output])
}

/// `fw_group_allgather` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_allgather_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, Ok(Verb::Allgather), [input, output], pending)
}

/// As `fw_group_allgather`, where rank `i` gives `counts[i]` elements. All ranks give the same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_group_allgather_uneven(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    counts: *const usize,
    timeout: f64,
) -> fw_status {
    // SAFETY: the caller vouches for the counts.
    let verb = unsafe { allgather_uneven(group, counts) };
    run(group, timeout, verb, [input, output])
}

/// `fw_group_allgather_uneven` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_group_allgather_uneven_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    counts: *const usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    // SAFETY: the caller vouches for the counts.
    let verb = unsafe { allgather_uneven(group, counts) };
    start(group, timeout, verb, [input, output], pending)
}

/// Reduces `input` over all ranks, and fills `output`, which may overlap it, with this rank's share of the result.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_reduce_scatter(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    op: fw_reduce,
    timeout: f64,
) -> fw_status {
    run(group, timeout, reduction(op).map(Verb::ReduceScatter), [input, output])
}

/// `fw_group_reduce_scatter` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_reduce_scatter_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    op: fw_reduce,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, reduction(op).map(Verb::ReduceScatter), [input, output], pending)
}

/// Fills the `output` of `root` with every rank's `input`, in the group's order. The others' output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_gather(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
) -> fw_status {
    run(group, timeout, Ok(Verb::Gather { root }), [input, output])
}

/// `fw_group_gather` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_gather_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, Ok(Verb::Gather { root }), [input, output], pending)
}

/// Fills each rank's `output` with its part of the `input` of `root`. The others' input may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_scatter(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
) -> fw_status {
    run(group, timeout, Ok(Verb::Scatter { root }), [input, output])
}

/// `fw_group_scatter` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_group_scatter_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    root: usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    start(group, timeout, Ok(Verb::Scatter { root }), [input, output], pending)
}

/// Sends part `i` of `input` to rank `i`, and fills part `i` of `output` with what that rank sends here.
///
/// Each list of counts has the number of elements for every rank, or is NULL for equal parts. The buffers may overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_group_all_to_all(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    send_counts: *const usize,
    recv_counts: *const usize,
    timeout: f64,
) -> fw_status {
    // SAFETY: the caller vouches for the counts.
    let verb = unsafe { all_to_all(group, send_counts, recv_counts) };
    run(group, timeout, verb, [input, output])
}

/// `fw_group_all_to_all` in the background, as a handle for `fw_group_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_group_all_to_all_async(
    group: fw_handle,
    input: Option<&fw_buffer>,
    output: Option<&fw_buffer>,
    send_counts: *const usize,
    recv_counts: *const usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    // SAFETY: the caller vouches for the counts.
    let verb = unsafe { all_to_all(group, send_counts, recv_counts) };
    start(group, timeout, verb, [input, output], pending)
}
