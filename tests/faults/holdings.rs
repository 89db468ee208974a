//! Counting what a process holds, to see that it all comes back.

use std::os::unix::fs::MetadataExt;

use farwrite::Transport;

use crate::support::{comes_true, status};

/// What this process holds. Anonymous mappings are left out, since the C library keeps stacks and heaps.
pub fn holdings(transport: Transport) -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mappings = maps.lines().filter(|line| line.contains("farwrite (deleted)") || line.contains("infiniband"));
    let (descriptors, threads) = (std::fs::read_dir("/proc/self/fd").unwrap().count(), status("Threads"));
    let mut text = format!("{descriptors} descriptors, {} mappings, {threads} threads", mappings.count());
    if transport == Transport::Verbs {
        for kind in ["pd", "cq", "qp", "srq", "mr"] {
            let listing = std::process::Command::new("rdma").args(["resource", "show", kind]).output().unwrap();
            assert!(listing.status.success());
            // Objects are listed by thread, so all but the kernel's count. No other rank has any at this time.
            let own = String::from_utf8_lossy(&listing.stdout).lines().filter(|line| !line.contains("comm [")).count();
            text += &format!(", {own} {kind}");
        }
    }
    text
}

/// The holdings once they are no more than `expected`, if that is given and they get there.
pub fn holdings_at_rest(transport: Transport, expected: &str) -> String {
    let mut last = String::new();
    comes_true(|| {
        last = holdings(transport);
        expected.is_empty() || is_within(&last, expected)
    });
    last
}

/// Whether no count is above its bound. A thread that was just joined may still have been counted in the bounds.
pub fn is_within(holdings: &str, bounds: &str) -> bool {
    let counts = |text: &str| text.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<u64>>();
    counts(holdings).iter().zip(counts(bounds)).all(|(&count, bound)| count <= bound)
}

/// The bytes that the pages of this process's own memory files take.
pub fn file_bytes() -> u64 {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let files =
        descriptors.filter(|path| path.read_link().is_ok_and(|name| name.ends_with("memfd:farwrite (deleted)")));
    files.filter_map(|path| path.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// The bytes that are allocated on the heap.
#[allow(unsafe_code)]
pub fn heap_bytes() -> u64 {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd) as u64
}
