//! The parts of `fw_table_close`, for the Python package, whose job waits for the shards of tables that are gone.

use super::*;

/// Closing what is closed already, or was inherited, does nothing. An abort stays an error.
fn unless_closed(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if matches!(error, Error::Closed(_)) { Ok(()) } else { Err(error) })
}

#[unsafe(no_mangle)]
pub extern "C" fn fw_python_table_finish(table: fw_handle, timeout: f64) -> fw_status {
    closing(table, timeout, || unless_closed(get::<Table>(table).and_then(|table| table.with(Handle::finish))))
}

#[unsafe(no_mangle)]
pub extern "C" fn fw_python_table_shard(table: fw_handle, shard: Option<&mut fw_handle>) -> fw_status {
    call(|| create(shard, || get::<Table>(table)?.with(|table| Ok(table.attendance.clone()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn fw_python_shard_wait(shard: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || unless_closed(get::<Attendance>(shard).and_then(|shard| shard.wait())))
}
