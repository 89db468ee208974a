//! Shared mappings of sealed memory files. They have no name, so nothing outlives a killed process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::Bell;
use super::available::refuse_more_than_is_free;
use super::fork::Epoch;
use crate::error::{Error, Result, bytes};

const HUGE_PAGE: usize = 2 << 20;
/// `MADV_COLLAPSE`, which the `libc` crate has for glibc alone.
const COLLAPSE: i32 = 25;

#[derive(Debug)]
pub(crate) struct Mapping {
    ptr: *mut u8,
    len: usize,
    writable: bool,
    /// Kept by the creator alone, to pass to peers.
    file: Option<OwnedFd>,
    epoch: Epoch,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: shared access goes through spans and atomics only.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zero-filled memory whose pages all exist, so that touching it cannot fault.
    pub fn new(len: usize) -> Result<Self> {
        refuse_more_than_is_free(len)?;
        let mapping = Self::sparse(len)?;
        mapping.prefer_huge_pages();
        mapping.commit(0, mapping.len)?;
        Ok(mapping)
    }

    /// Address space alone. Call [`commit`](Self::commit) before using a part.
    pub fn sparse(len: usize) -> Result<Self> {
        let failed = |cause: Errno| Error::os(format_args!("allocate {}", bytes(len as u64)), cause);
        let rounded = len.max(1).checked_next_multiple_of(rustix::param::page_size()).ok_or(failed(Errno::NOMEM))?;
        // Growing a file past this limit raises SIGXFSZ, which would kill the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < rounded as u64) {
            return Err(Error::Exhausted(format!(
                "cannot allocate {}: shared memory counts as a file, and the file size limit is {}. Raise it with \
                 `ulimit -f unlimited`.",
                bytes(len as u64),
                bytes(limit)
            )));
        }
        let file = rustix::fs::memfd_create("farwrite", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let file = file.map_err(failed)?;
        rustix::fs::ftruncate(&file, rounded as u64).map_err(failed)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map_err(failed)?;
        let ptr = map(file.as_fd(), rounded, true).map_err(failed)?;
        Ok(Self { ptr, len: rounded, writable: true, file: Some(file), epoch: Epoch::now() })
    }

    /// Maps a peer's file. Without its seal the peer could shrink it, and our next access would be a SIGBUS.
    pub fn of_peer(file: &OwnedFd, writable: bool) -> Result<Self> {
        let failed = |cause| Error::os("map a peer's memory", cause);
        if !rustix::fs::fcntl_get_seals(file).map_err(failed)?.contains(SealFlags::SHRINK) {
            return Err(Error::Protocol("a peer's memory file is not sealed".into()));
        }
        let len = rustix::fs::fstat(file).map_err(failed)?.st_size as usize;
        Ok(Self {
            ptr: map(file.as_fd(), len, writable).map_err(failed)?,
            len,
            writable,
            file: None,
            epoch: Epoch::now(),
        })
    }

    pub fn commit(&self, start: usize, len: usize) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        // An interrupted call is undone whole, so a profiler's signals could starve one large call for ever.
        for at in (start..start + len).step_by(HUGE_PAGE) {
            let step = HUGE_PAGE.min(start + len - at) as u64;
            rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), at as u64, step))
                .map_err(|cause| Error::os(format_args!("allocate {}", bytes(len as u64)), cause))?;
        }
        Ok(())
    }

    /// Most systems turn transparent huge pages off for shared memory, but collapse a range when asked to.
    fn prefer_huge_pages(&self) {
        for at in (0..self.len / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
            // SAFETY: the range lies in our own mapping, and neither advice changes its contents.
            let collapsed = unsafe {
                let page = self.ptr.add(at).cast();
                let _ = rustix::mm::madvise(page, HUGE_PAGE, Advice::LinuxHugepage);
                // The kernel collapses only a range that has a page.
                self.commit(at, 1).is_ok() && libc::madvise(page, HUGE_PAGE, COLLAPSE) == 0
            };
            if !collapsed {
                break;
            }
        }
    }

    /// Frees the pages now, though a peer's stale handle may keep its mapping of the file.
    pub fn discard(&self) {
        if let Some(file) = &self.file {
            let _ =
                rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, self.len as u64);
        }
    }

    /// A descriptor to pass to a peer.
    pub fn share(&self) -> Result<OwnedFd> {
        let file = self.file.as_ref().ok_or_else(|| Error::Protocol("that memory cannot be shared".into()))?;
        file.try_clone().map_err(|cause| Error::os("share memory with a peer", cause))
    }

    pub fn take_file(&mut self) -> Option<OwnedFd> {
        self.file.take()
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub(super) fn ptr(&self) -> *mut u8 {
        self.ptr
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and atomics allow others to change it.
        unsafe { std::slice::from_raw_parts(self.ptr.cast(), if self.writable { self.len / 8 } else { 0 }) }
    }

    /// A bell in the first half of word `index`, which must be used as nothing else.
    #[inline]
    pub fn bell(&self, index: usize) -> &Bell {
        // SAFETY: a `Bell` is a transparent `AtomicU32`, which fits in the word and needs less alignment.
        unsafe { &*std::ptr::from_ref(&self.words()[index]).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A forked child may lack the pages that a device had registered, and have reused their addresses.
        if !self.epoch.is_current() {
            return;
        }
        // SAFETY: the range is ours, and every span of it borrows `self` or holds it through an `Arc`.
        let _ = unsafe { rustix::mm::munmap(self.ptr.cast(), self.len) };
    }
}

/// Maps `file` at a multiple of the huge page size, since only then can huge pages back it.
fn map(file: BorrowedFd<'_>, len: usize, writable: bool) -> Result<*mut u8, Errno> {
    let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let null = std::ptr::null_mut();
    if len < HUGE_PAGE {
        // SAFETY: the kernel chooses an unused address.
        return unsafe { rustix::mm::mmap(null, len, protection, MapFlags::SHARED, file, 0) }.map(|ptr| ptr.cast());
    }
    let len = len.checked_next_multiple_of(rustix::param::page_size()).ok_or(Errno::NOMEM)?;
    let padded = len.checked_add(HUGE_PAGE).ok_or(Errno::NOMEM)?;
    // SAFETY: the fixed mapping and the unmappings all lie inside the range that we reserve first.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let reserved = rustix::mm::mmap_anonymous(null, padded, ProtFlags::empty(), flags)?.cast::<u8>();
        let head = reserved.align_offset(HUGE_PAGE);
        let ptr = reserved.add(head);
        if let Err(cause) = rustix::mm::mmap(ptr.cast(), len, protection, MapFlags::SHARED | MapFlags::FIXED, file, 0) {
            let _ = rustix::mm::munmap(reserved.cast(), padded);
            return Err(cause);
        }
        if head > 0 {
            let _ = rustix::mm::munmap(reserved.cast(), head);
        }
        let _ = rustix::mm::munmap(ptr.add(len).cast(), HUGE_PAGE - head);
        Ok(ptr)
    }
}
