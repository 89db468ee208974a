//! Awaiting a table's or a client's call, or a collective.

use super::call::fw_status;
use super::future::start;
use super::handle::{fw_handle, get};
use super::{collective, service, table};

/// Gives a future that is done once `fw_table_wait`, `fw_client_wait` or `fw_group_wait` would give the outcome of
/// `pending` at once.
#[unsafe(no_mangle)]
pub extern "C" fn fw_pending_ready_async(
    pending: fw_handle,
    timeout: f64,
    event_loop: fw_handle,
    future: Option<&mut fw_handle>,
) -> fw_status {
    start(pending, (timeout, event_loop, future), || {
        let of_table = get::<table::PendingCall>(pending).map(|call| call.done());
        let of_group = |_| get::<collective::PendingCall>(pending).map(|call| call.in_flight.done());
        of_table.or_else(of_group).or_else(|_| get::<service::PendingCall>(pending).map(|call| call.done()))
    })
}
