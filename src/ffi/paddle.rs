//! The symbols of PaddlePaddle's master client. They have no way to return a cause, so they print it.

use std::ffi::{CStr, c_int, c_void};
use std::fmt::Display;
use std::io::Write;

use super::arguments::{fw_string, give, required};
use super::call::{FW_DEFAULT_TIMEOUT, FW_OK, blocking, fw_last_error, fw_status};
use super::dataset::{paths, turn};
use super::handle::{Exclusive, Object, fw_free, fw_handle, insert};
use super::signals;
use crate::train::dataset::MasterClient;
use crate::{Config, Error, Result};

impl Object for Exclusive<MasterClient> {
    const KIND: &'static str = "Paddle master client";
}

fn complain(problem: impl Display) {
    let _ = writeln!(std::io::stderr(), "farwrite: {problem}");
}

/// `value`, or -1 after a failure. What one of Python's signal handlers raised is raised in the caller too.
fn unless_failed(status: fw_status, value: c_int) -> c_int {
    if status == FW_OK {
        return value;
    }
    if signals::raise_on_return() {
        return -1;
    }
    // SAFETY: it is a C string that lasts until this thread's next failure.
    complain(unsafe { CStr::from_ptr(fw_last_error()) }.to_string_lossy());
    -1
}

fn new_client(timeout: f64, address: impl FnOnce() -> Result<String>) -> c_int {
    signals::watch();
    let mut number = 0;
    let status = blocking(timeout, || {
        let handle = insert(Exclusive::new(MasterClient::unconnected(&address()?, &Config::default())?));
        number = handle.try_into().map_err(|_| Error::Exhausted("no handle that fits an int is left".into()))?;
        Ok(())
    });
    unless_failed(status, number)
}

/// PaddlePaddle's client of the master at `host:port`, or -1. It connects at its first use. `buffer` has no effect.
#[unsafe(no_mangle)]
pub extern "C" fn paddle_new_master_client(address: fw_string, _buffer: i64) -> c_int {
    new_client(FW_DEFAULT_TIMEOUT, || {
        let address = address.get("the address")?.trim();
        // Go dials this machine when the host is left out.
        Ok(if address.starts_with(':') { format!("127.0.0.1{address}") } else { address.into() })
    })
}

/// PaddlePaddle's client of the master that leads in etcd, or -1 if no server answers within `timeout` seconds.
#[unsafe(no_mangle)]
pub extern "C" fn paddle_new_etcd_master_client(servers: fw_string, timeout: i64, _buffer: i64) -> c_int {
    // ctypes callers pass an int, and leave anything in the high half.
    let timeout = Some(timeout as i32).filter(|&seconds| seconds > 0).map_or(FW_DEFAULT_TIMEOUT, f64::from);
    new_client(timeout, || {
        Ok(format!("etcd://{}", servers.get("the list of servers")?.trim().trim_start_matches("etcd://")))
    })
}

/// Frees PaddlePaddle's client, which gives back the rest of its task.
#[unsafe(no_mangle)]
pub extern "C" fn paddle_release_master_client(client: c_int) {
    unless_failed(fw_free(client as fw_handle), 0);
}

/// Gives the master `count` paths or globs, unless it has a dataset. Returns 0 or -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn paddle_set_dataset(client: c_int, files: *const fw_string, count: c_int) -> c_int {
    let status = turn::<MasterClient>(client as fw_handle, FW_DEFAULT_TIMEOUT, |client| {
        // SAFETY: the caller vouches for the array.
        client.set_dataset(unsafe { paths(files, count.max(0) as usize) }?).map(drop)
    });
    unless_failed(status, 0)
}

/// Waits for the next record, of this pass or a later one, and returns its length or -1.
///
/// `record` gets memory for `mem_free`, or NULL for an empty record or a failure.
#[unsafe(no_mangle)]
pub extern "C" fn paddle_next_record(client: c_int, record: Option<&mut *mut u8>) -> c_int {
    let (mut length, mut copy) = (0, std::ptr::null_mut());
    let status = turn::<MasterClient>(client as fw_handle, FW_DEFAULT_TIMEOUT, |client| {
        required(record.as_ref(), "record")?;
        let mut has_seen_losses = false;
        loop {
            let pass = client.join()?;
            let error = match client.pass(pass).next_record() {
                Ok(Some(bytes)) => {
                    length = bytes.len() as c_int;
                    return copy_for_c(bytes).map(|made| copy = made);
                }
                Ok(None) => continue,
                Err(error) => error,
            };
            // These callers expect to run on past dropped tasks, but not for ever if nothing else is left.
            if client.pass_number() == pass || std::mem::replace(&mut has_seen_losses, true) {
                return Err(error);
            }
            complain(error);
        }
    });
    give(record, copy);
    unless_failed(status, length)
}

fn copy_for_c(bytes: &[u8]) -> Result<*mut u8> {
    if bytes.is_empty() {
        return Ok(std::ptr::null_mut());
    }
    // SAFETY: it has no preconditions.
    let copy = unsafe { libc::malloc(bytes.len()) }.cast::<u8>();
    if copy.is_null() {
        return Err(Error::Exhausted(format!("out of memory for a record of {} bytes", bytes.len())));
    }
    // SAFETY: the memory is new, and that long.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(copy)
}

/// Frees a record of `paddle_next_record`, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mem_free(record: *mut c_void) {
    // SAFETY: the caller got it from `copy_for_c`.
    unsafe { libc::free(record) }
}
