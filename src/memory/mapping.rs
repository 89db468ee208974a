//! Shared mappings of sealed memory files. They have no name, so nothing outlives a killed process.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::Advice;
use rustix::process::{Resource, getrlimit};

use super::available::refuse_more_than_is_free;
use super::pages::{HUGE_PAGE, Pages};
use crate::error::{Error, Result, bytes};
use crate::sys::fork::Epoch;
use crate::sys::{Doorbell, EventCount};

/// `MADV_COLLAPSE`, which the `libc` crate has for glibc alone.
const COLLAPSE: i32 = 25;

#[derive(Debug)]
pub(crate) struct Mapping {
    pages: ManuallyDrop<Pages>,
    /// That of `pages`, kept here for the fast path.
    ptr: *mut u8,
    len: usize,
    writable: bool,
    /// Kept by the creator alone, to pass to peers.
    file: Option<OwnedFd>,
    /// The system call that a sandbox refused, and its error, if that is why there is no file.
    refused: Option<(&'static str, Errno)>,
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
        mapping.fill(0, mapping.len)?;
        Ok(mapping)
    }

    /// Address space alone. Call [`commit`](Self::commit) before using a part.
    pub fn sparse(len: usize) -> Result<Self> {
        let failed =
            |call, cause: std::io::Error| Error::os(format_args!("allocate {}", bytes(len as u64)), call, cause);
        let rounded = len.max(1).checked_next_multiple_of(rustix::param::page_size());
        let rounded = rounded.filter(|&len| isize::try_from(len).is_ok()).ok_or_else(|| Error::out_of_memory(len))?;
        // Growing a file past this limit raises SIGXFSZ, which would kill the process.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < rounded as u64) {
            return Err(Error::Exhausted(format!(
                "cannot allocate {}: shared memory counts as a file, and the file size limit is {}. Raise it with \
                 `ulimit -f unlimited`.",
                bytes(len as u64),
                bytes(limit)
            )));
        }
        let (pages, file, refused) = match sealed_file(rounded) {
            Ok(file) => (Pages::shared(file.as_fd(), rounded, true), Some(file), None),
            // Only shm peers need the file.
            Err(refused @ (_, Errno::PERM | Errno::NOSYS | Errno::ACCESS | Errno::INVAL)) => {
                (Pages::private(rounded), None, Some(refused))
            }
            Err((call, cause)) => return Err(failed(call, cause.into())),
        };
        let pages = ManuallyDrop::new(pages.map_err(|cause| failed("mmap", cause))?);
        Ok(Self { ptr: pages.ptr(), pages, len: rounded, writable: true, file, refused, epoch: Epoch::now() })
    }

    /// Maps a peer's file. Without its seal the peer could shrink it, and our next access would be a SIGBUS.
    pub fn of_peer(file: &OwnedFd, writable: bool) -> Result<Self> {
        const ACTION: &str = "map a peer's memory";
        let failed = |call| move |cause| Error::os(ACTION, call, cause);
        if !rustix::fs::fcntl_get_seals(file).map_err(failed("fcntl"))?.contains(SealFlags::SHRINK) {
            return Err(Error::Protocol("a peer's memory file is not sealed".into()));
        }
        let len = rustix::fs::fstat(file).map_err(failed("fstat"))?.st_size as usize;
        if len == 0 {
            return Err(Error::Protocol("a peer's memory file is empty".into()));
        }
        let pages = Pages::shared(file.as_fd(), len, writable).map_err(|cause| Error::os(ACTION, "mmap", cause))?;
        Ok(Self {
            ptr: pages.ptr(),
            pages: ManuallyDrop::new(pages),
            len,
            writable,
            file: None,
            refused: None,
            epoch: Epoch::now(),
        })
    }

    /// Gives a range its pages, which are huge ones where they can be.
    pub fn fill(&self, start: usize, len: usize) -> Result<()> {
        self.prefer_huge_pages(start, len);
        self.commit(start, len)
    }

    pub fn commit(&self, start: usize, len: usize) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        // An interrupted call is undone whole, so a profiler's signals could starve one large call for ever.
        for at in (start..start + len).step_by(HUGE_PAGE) {
            let step = HUGE_PAGE.min(start + len - at) as u64;
            match rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), at as u64, step)) {
                Ok(()) => {}
                // Where a sandbox refuses the call, pages come at their first touch.
                Err(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP) => break,
                Err(cause) => {
                    return Err(Error::os(format_args!("allocate {}", bytes(len as u64)), "fallocate", cause));
                }
            }
        }
        Ok(())
    }

    /// As [`commit`](Self::commit), for a holder with no file. Before Linux 5.14 pages come at their first touch.
    pub fn populate(&self, start: usize, len: usize) -> std::io::Result<()> {
        assert!(start <= self.len && len <= self.len - start);
        let first = start - start % rustix::param::page_size();
        // SAFETY: the range lies in this mapping, and the advice does not change its contents.
        match unsafe {
            rustix::mm::madvise(self.ptr.add(first).cast(), start + len - first, Advice::LinuxPopulateWrite)
        } {
            Err(Errno::NOMEM | Errno::FAULT) => Err(Errno::NOMEM.into()),
            _ => Ok(()),
        }
    }

    /// Most systems turn transparent huge pages off for shared memory, but collapse a range when asked to.
    fn prefer_huge_pages(&self, start: usize, len: usize) {
        for at in (start.div_ceil(HUGE_PAGE)..(start + len).min(self.len) / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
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

    /// Frees the whole pages of an unused range now, though a peer's stale handle may keep its mapping of the file.
    pub fn discard(&self, start: usize, len: usize) {
        let page = rustix::param::page_size();
        let (start, end) = (start.next_multiple_of(page), (start + len).min(self.len) / page * page);
        let Some(len) = end.checked_sub(start) else { return };
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.file.as_ref().is_some_and(|file| rustix::fs::fallocate(file, hole, start as u64, len as u64).is_ok()) {
            return;
        }
        let advice = if self.refused.is_some() { Advice::LinuxDontNeed } else { Advice::LinuxRemove };
        // SAFETY: the range lies in this mapping and stays mapped. It is reached through spans, which take any bytes.
        let _ = unsafe { rustix::mm::madvise(self.ptr.add(start).cast(), len, advice) };
    }

    /// Lets go of a peer's file. The addresses stay valid, with pages of their own, for the handles that still exist.
    pub fn detach(&self) {
        if self.epoch.is_current() {
            // SAFETY: the range is reached through spans, which take any bytes.
            unsafe { self.pages.replace_with_zeros() };
        }
    }

    /// A descriptor to pass to a peer.
    pub fn share(&self) -> Result<OwnedFd> {
        let action = "share memory with a peer";
        match (&self.file, self.refused) {
            (Some(file), _) => file.try_clone().map_err(|cause| Error::os(action, "fcntl", cause)),
            (None, Some((call, cause))) => Err(Error::os(action, call, cause)),
            (None, None) => Err(Error::Protocol("that memory cannot be shared".into())),
        }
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

    /// An event count in the first half of word `index`, which must be used as nothing else.
    #[inline]
    pub fn event(&self, index: usize) -> &EventCount {
        // SAFETY: an `EventCount` is a transparent `AtomicU32`, which fits in the word and needs less alignment.
        unsafe { &*std::ptr::from_ref(&self.words()[index]).cast() }
    }

    /// As [`event`](Self::event), for a doorbell.
    pub fn doorbell(&self, index: usize) -> &Doorbell {
        // SAFETY: a `Doorbell` is a transparent `AtomicU32` too.
        unsafe { &*std::ptr::from_ref(&self.words()[index]).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A forked child may lack the pages that a device had registered, and have reused their addresses.
        if !self.epoch.is_current() {
            return;
        }
        // SAFETY: this is the last use, since every span of the range borrows `self` or holds it through an `Arc`.
        unsafe { ManuallyDrop::drop(&mut self.pages) };
    }
}

/// Fails with the name of a system call and its error.
fn sealed_file(len: usize) -> Result<OwnedFd, (&'static str, Errno)> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = rustix::fs::memfd_create("farwrite", flags).map_err(|cause| ("memfd_create", cause))?;
    rustix::fs::ftruncate(&file, len as u64).map_err(|cause| ("ftruncate", cause))?;
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals).map_err(|cause| ("fcntl", cause))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_peers_empty_file_is_refused() {
        let error = Mapping::of_peer(&sealed_file(0).unwrap(), true).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert!(error.to_string().contains("empty"), "{error}");
    }

    #[test]
    fn a_length_that_no_file_can_have_is_out_of_memory() {
        assert_eq!(Mapping::sparse(isize::MAX as usize + 1).unwrap_err().kind(), ErrorKind::Exhausted);
    }
}
