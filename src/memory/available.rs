//! How much memory this process can still have.

use std::path::Path;

use crate::error::{Error, Result, bytes};

/// The kernel does not refuse shared memory that it lacks: it kills a process. So look before asking.
pub(super) fn refuse_more_than_is_free(len: usize) -> Result<()> {
    match (len >= 16 << 20).then(|| free_memory(&|path| std::fs::read_to_string(path).ok())).flatten() {
        Some(free) if len as u64 > free => Err(Error::Exhausted(format!(
            "cannot allocate {}: only {} of memory is available to this process",
            bytes(len as u64),
            bytes(free)
        ))),
        _ => Ok(()),
    }
}

/// The least that the host and this process's control groups have left. Cached files count as free.
fn free_memory(read: &dyn Fn(&str) -> Option<String>) -> Option<u64> {
    let field = |path: &str, key: &str| -> Option<u64> {
        read(path)?.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
    };
    let host = (field("/proc/meminfo", "MemAvailable:")? + field("/proc/meminfo", "SwapFree:").unwrap_or(0)) * 1024;
    let groups = read("/proc/self/cgroup").unwrap_or_default();
    // In a container the mount's root may be the group itself, whatever its path says.
    let lineage = |mark| {
        let own = groups.lines().find_map(|line| Some(line.split_once(mark)?.1));
        Path::new(own.unwrap_or("/")).ancestors().map(|group| group.to_str().unwrap_or("").trim_end_matches('/'))
    };
    let version_2 = lineage("::").filter_map(|group| {
        let value = |file, key| field(&format!("/sys/fs/cgroup{group}/{file}"), key);
        Some(value("memory.max", "")?.saturating_sub(value("memory.stat", "anon ")? + value("memory.stat", "shmem ")?))
    });
    let version_1 = lineage(":memory:").filter_map(|group| {
        let value = |key| field(&format!("/sys/fs/cgroup/memory{group}/memory.stat"), key);
        let used = value("total_rss ")? + value("total_shmem ").unwrap_or(0);
        Some(value("hierarchical_memory_limit ")?.saturating_sub(used))
    });
    Some(version_2.chain(version_1).fold(host, u64::min))
}

#[cfg(test)]
mod tests {
    fn free(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        super::free_memory(&|path| match path {
            "/proc/meminfo" => Some("MemAvailable:  8 kB\nSwapFree: 2 kB\n".into()),
            "/proc/self/cgroup" => Some(groups.into()),
            _ => {
                files.iter().find(|file| path.strip_prefix("/sys/fs/cgroup/") == Some(file.0)).map(|file| file.1.into())
            }
        })
    }

    #[test]
    fn the_tightest_limit_of_either_version_of_control_groups_counts() {
        assert_eq!(free("0::/\n", &[]), Some(10_240));
        let stat = "anon 100\nfile 5000\nshmem 20\n";
        let files =
            [("a/b/memory.max", "max"), ("a/b/memory.stat", stat), ("a/memory.max", "1000"), ("a/memory.stat", stat)];
        assert_eq!(free("0::/a/b\n", &files), Some(880));
        let stat = "rss 1\nhierarchical_memory_limit 2000\ntotal_rss 300\ntotal_rss_huge 0\ntotal_shmem 50\n";
        for file in ["memory/slurm/job_7/memory.stat", "memory/memory.stat"] {
            assert_eq!(free("5:cpu:/x\n4:memory:/slurm/job_7\n0::/\n", &[(file, stat)]), Some(1650));
        }
    }
}
