//! Our own streams, and marks on any stream. A GPU keeps both for reuse, since making one is slow.

use super::driver::{Failure, Handle, NOT_READY, call};
use super::gpu::Gpu;
use crate::error::{Error, Result};
use crate::sys::lock;

/// The stream does not wait for the legacy default stream, nor that for it.
const NON_BLOCKING: u32 = 1;
const NO_TIMING: u32 = 2;

/// A stream that only its holder uses.
pub(in crate::memory) struct Stream {
    pub gpu: &'static Gpu,
    pub handle: Handle,
}

impl Stream {
    pub fn take(gpu: &'static Gpu) -> Result<Self> {
        let _current = gpu.enter()?;
        let mut handle = lock(&gpu.idle_streams).pop().unwrap_or(0);
        if handle == 0 {
            // SAFETY: the pointer is to a local.
            unsafe { call!(gpu.driver, cuStreamCreate(&mut handle, NON_BLOCKING)) }
                .map_err(|failure| failure.to(format_args!("make a stream on {gpu}")))?;
        }
        Ok(Self { gpu, handle })
    }

    /// Waits for all that it has been given. The caller has entered its GPU.
    pub fn finish(&self) -> Result<(), Failure> {
        // SAFETY: the stream is never destroyed.
        unsafe { call!(self.gpu.driver, cuStreamSynchronize(self.handle)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.gpu.check_process().is_ok() {
            lock(&self.gpu.idle_streams).push(self.handle);
        }
    }
}

/// The end of the work that a stream had at some moment.
pub(crate) struct Mark {
    pub(super) gpu: &'static Gpu,
    event: Handle,
    /// One on another stream, which must be reached too.
    other: Option<Box<Mark>>,
}

impl Mark {
    /// The caller has entered `gpu`.
    ///
    /// # Safety
    /// `stream` must exist.
    pub(in crate::memory) unsafe fn new(gpu: &'static Gpu, stream: Handle) -> Result<Self, Failure> {
        let mut event = lock(&gpu.idle_events).pop().unwrap_or(0);
        // SAFETY: the pointer is to a local, and the caller vouches for the stream.
        unsafe {
            if event == 0 {
                call!(gpu.driver, cuEventCreate(&mut event, NO_TIMING))?;
            }
            let mark = Self { gpu, event, other: None };
            call!(gpu.driver, cuEventRecord(event, stream)).map(|()| mark)
        }
    }

    pub(in crate::memory) fn and(mut self, other: Self) -> Self {
        self.other = Some(Box::new(other));
        self
    }

    pub fn is_reached(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is never destroyed.
        match unsafe { call!(self.gpu.driver, cuEventQuery(self.event)) } {
            Ok(()) => self.other.as_ref().map_or(Ok(true), |other| other.is_reached()),
            Err(failure) if failure.code == NOT_READY => Ok(false),
            Err(failure) => Err(Error::Unavailable(format!("work on {} has failed: {failure}", self.gpu))),
        }
    }

    /// Waits with no deadline, so it is for our own streams. A GPU that has failed does nothing more either.
    pub(in crate::memory) fn finish(&self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: the event is never destroyed.
            unsafe { (self.gpu.driver.cuEventSynchronize)(self.event) };
        }
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        if self.gpu.check_process().is_ok() {
            lock(&self.gpu.idle_events).push(self.event);
        }
    }
}
