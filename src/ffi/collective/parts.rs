//! For the Python package alone: torch gives the parts of some collectives as lists of tensors.

use super::request::all_to_all_parts;
use super::run::attempt;
use crate::ffi::arguments::array;
use crate::ffi::buffer::fw_buffer;
use crate::ffi::call::fw_status;
use crate::ffi::handle::fw_handle;

/// As `fw_group_all_to_all`, with an input and an output for each of the `count` ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_python_all_to_all_parts(
    group: fw_handle,
    inputs: *const fw_buffer,
    outputs: *const fw_buffer,
    count: usize,
    timeout: f64,
) -> fw_status {
    attempt(group, timeout, |member, job| {
        // SAFETY: the caller vouches for the arrays.
        let (inputs, outputs) = unsafe { (array(inputs, count, "the inputs")?, array(outputs, count, "the outputs")?) };
        all_to_all_parts(member, job, inputs, outputs)
    })
}
