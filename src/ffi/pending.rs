//! Awaiting a table's or a client's call.

use super::call::fw_status;
use super::future::start;
use super::handle::{fw_handle, get};
use super::{service, table};

/// Gives a future that is done once `fw_table_wait` or `fw_client_wait` would give the outcome of `pending` at once.
#[unsafe(no_mangle)]
pub extern "C" fn fw_pending_ready_async(
    pending: fw_handle,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(pending, (timeout, event_loop, future), || match get::<table::PendingCall>(pending) {
        Ok(call) => Ok(call.done()),
        Err(_) => Ok(get::<service::PendingCall>(pending)?.done()),
    })
}
