//! How much memory this process may lock, which bounds all that it registers with RDMA devices.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The limit in bytes, unless there is none or `CAP_IPC_LOCK` lifts it.
pub fn locked_memory_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    let is_capable = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (!(is_capable && is_in_first_user_namespace())).then_some(limit)
}

/// A capability of any other namespace does not count. The first one maps all ids.
fn is_in_first_user_namespace() -> bool {
    std::fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
