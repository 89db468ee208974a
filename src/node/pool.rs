//! A node's memory, keyed by name.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;

use super::local::Whereabouts;
use super::{Life, Options, Segment, Slice};
use crate::config::Device;
use crate::control::{Context, Core};
use crate::error::{Error, Result};
use crate::memory::cuda::{self, Gpu};
use crate::memory::{Access, Extent, RegionIndex, is_unreadable, on_gpu};
use crate::registry::{Element, Entry, Publication, check_name};
use crate::sys::task::block_on;

/// A node's registered memory, keyed by variable name. Peers reach whatever is in it.
///
/// Publishing a name again with the same memory, type and size returns the segment that is there. A name stays until
/// it is [released](Self::release); dropping a handle releases nothing. Names have at most 1,024 bytes.
#[derive(Clone)]
#[doc(alias = "RdmaMemPool")]
pub struct Pool {
    pub(super) life: Arc<Life>,
}

impl Pool {
    fn core(&self) -> &Arc<Core> {
        &self.life.core
    }

    /// Publishes `len` zeroed elements. Over shm this is the fastest kind of memory, because peers map it.
    #[doc(alias("RdmaMemPool::Register", "Register"))]
    pub fn alloc<T: Element>(&self, name: &str, len: usize) -> Result<Segment<T>> {
        self.alloc_with(name, len, Options::new())
    }

    /// As [`alloc`](Self::alloc), with options, which may put it on a GPU.
    pub fn alloc_with<T: Element>(&self, name: &str, len: usize, options: Options) -> Result<Segment<T>> {
        let (registry, gpu) = (&self.core().context.registry, self.gpu_for(name, &options)?);
        let memory = |_: &RegionIndex| match gpu.filter(|_| len > 0) {
            Some(gpu) => registry.alloc_on(gpu, len * size_of::<T>(), options.read_only),
            None => registry.alloc(len * size_of::<T>(), options.read_only),
        };
        self.publish(name, len, None, &options, None, memory).map_err(|error| match error {
            error @ Error::Exhausted(_) => naming(name, error),
            error => error,
        })
    }

    /// How peers find `part`, if it is host memory that is still published here.
    pub(crate) fn whereabouts<'a, T: Element>(&self, part: Slice<'a, T>) -> Option<Whereabouts<'a>> {
        part.whereabouts(&self.core().context.registry)
    }

    /// The GPU that `options` ask for, if any.
    fn gpu_for(&self, name: &str, options: &Options) -> Result<Option<&'static Gpu>> {
        let Some(Device::Cuda(ordinal)) = options.device else { return Ok(None) };
        self.core().context.check_running()?;
        Gpu::get(ordinal).map(Some).map_err(|error| naming(name, error))
    }

    /// Publishes a vector or a boxed slice where it is. If that fails, the error gives the values back.
    ///
    /// The pool must own the memory, so anything else that converts to a vector is copied: an array, or a borrowed
    /// slice such as `&mut w[..]`. Peers then write the copy. [`register`](Self::register) publishes borrowed memory.
    #[doc(alias("RdmaMemPool::Register", "Register"))]
    pub fn adopt<T: Element>(&self, name: &str, values: impl Into<Vec<T>>) -> Result<Segment<T>, Rejected<T>> {
        self.adopt_with(name, values, Options::new())
    }

    /// As [`adopt`](Self::adopt), with options.
    pub fn adopt_with<T: Element>(
        &self,
        name: &str,
        values: impl Into<Vec<T>>,
        options: Options,
    ) -> Result<Segment<T>, Rejected<T>> {
        let mut values = values.into();
        if let Err(error) = options.check_device(name, Device::Cpu) {
            return Err(Rejected { error, values });
        }
        let (len, address) = (values.len(), values.as_ptr().addr());
        let access = if options.read_only { Access::Owner } else { Access::Everyone };
        let memory = |_: &RegionIndex| Ok(Extent::adopt(std::mem::take(&mut values), access));
        self.publish(name, len, Some(address), &options, None, memory).map_err(|error| Rejected { error, values })
    }

    /// Publishes a part of a segment under a name of its own, with its own counters: a tied weight, or one tensor of
    /// a flat buffer. Releasing either name leaves the other valid.
    ///
    /// An alias registers nothing, so it also serves as a fence for one request: give the request's writer its name,
    /// and [release](Self::release) that to take the memory back.
    pub fn alias<T: Element>(&self, name: &str, part: Slice<'_, T>, options: Options) -> Result<Segment<T>> {
        let (parent, span) = (part.entry, part.span()?);
        if parent.meta.read_only && !options.read_only {
            return Err(Error::ReadOnly { name: parent.name.to_string() });
        }
        if !self.core().context.registry.is_home_of(parent) {
            return Err(Error::InvalidArgument(format!("{:?} is in another node's pool", parent.name)));
        }
        options.check_device(name, parent.meta.device)?;
        let options = options.device(parent.meta.device);
        let extent = parent.extent.narrow(span).expect("a slice lies in its segment");
        let len = span.len() / size_of::<T>();
        self.publish(name, len, Some(extent.address()), &options, Some(parent), |_| Ok(extent.clone()))
    }

    /// Publishes `len` elements at `address`, without copying them, and holds `keeper` for as long as it needs them.
    ///
    /// `keeper` is dropped, on any thread, once the name's release is over and its last [`Segment`] is gone. A range
    /// inside a registered one shares that registration, and keeps that one's keeper too. If `options` say read-only,
    /// farwrite never writes the memory, so it may be a read-only mapping.
    ///
    /// If `options` name a GPU, `address` is a device pointer of that GPU's primary context. The name is then published
    /// after the work that is queued on the [caller's stream](crate::on_stream), which this waits for.
    ///
    /// # Safety
    /// The memory must stay valid until `keeper` is dropped. It may go sooner only if this name, every alias of it and
    /// every name registered inside it have finished their release, and no handle of any of them is used again.
    /// Peers may read it at any time meanwhile, and write it unless it is read-only, so no Rust reference may exist
    /// that those accesses would contradict.
    #[allow(unsafe_code)]
    #[doc(alias("RdmaMemPool::Register", "Register"))]
    pub unsafe fn register<T: Element>(
        &self,
        name: &str,
        address: *mut T,
        len: usize,
        keeper: impl Send + Sync + 'static,
        options: Options,
    ) -> Result<Segment<T>> {
        let bytes = options.meta::<T>(name, len)?.bytes;
        if bytes > 0 && (address.is_null() || address.addr().checked_add(bytes).is_none()) {
            return Err(Error::InvalidArgument(format!("cannot register {name:?} at address {address:?}")));
        }
        let access = if options.read_only { Access::Nobody } else { Access::Everyone };
        // Shared here, so that an unused keeper is dropped after the registry's lock is.
        let keeper = Arc::new(keeper);
        let gpu = self.gpu_for(name, &options)?.filter(|_| bytes > 0);
        if let Some(gpu) = gpu {
            // A caching allocator hands memory out while earlier kernels are still using it.
            let context = &self.core().context;
            cuda::caller::wait(gpu, context.settings.timeout, || context.reactor.check())?;
        }
        self.publish(name, len, Some(address.addr()), &options, None, |regions| {
            if let Some(gpu) = gpu {
                // SAFETY: the caller vouches for the memory while the keeper lives.
                let extent = unsafe { on_gpu::foreign(gpu, address.cast(), bytes, access, keeper.clone()) };
                return extent.map_err(|error| naming(name, error));
            }
            if bytes > 0 && is_unreadable(address.addr()) {
                let cause = format!("the CPU cannot read address {address:?}. If it is a GPU's, name that device");
                return Err(Error::InvalidArgument(format!("cannot register {name:?}: {cause}")));
            }
            let within = regions.holding(address.addr(), bytes).filter(|region| region.access >= access && bytes > 0);
            let address = if bytes == 0 { std::ptr::dangling_mut::<u64>().cast() } else { address.cast() };
            // SAFETY: the caller vouches for the memory while the keeper lives.
            Ok(unsafe { Extent::foreign(address, bytes, access, keeper.clone(), within) })
        })
    }

    fn publish<T: Element>(
        &self,
        name: &str,
        len: usize,
        address: Option<usize>,
        options: &Options,
        parent: Option<&Entry>,
        memory: impl FnOnce(&RegionIndex) -> Result<Extent>,
    ) -> Result<Segment<T>> {
        let core = self.core();
        core.context.check_running()?;
        check_name(name)?;
        let meta = options.meta::<T>(name, len)?;
        let alignment = meta.dtype.alignment();
        if meta.bytes > 0 && address.is_some_and(|address| !address.is_multiple_of(alignment)) {
            return Err(Error::Misaligned { name: name.into(), offset: 0, alignment });
        }
        // One word must not be reached by two mechanisms.
        let nic_atomics = parent.map_or(options.wants_nic_atomics(), |parent| parent.atomic_unit.is_some());
        let atomic_unit = if nic_atomics { core.context.transports.atomic_unit()? } else { None };
        let any_shape = options.shape.is_none();
        let (alias_of, timeout) = (parent.map(|parent| parent.id), core.context.settings.timeout);
        let request = Publication { name, meta, any_shape, address, atomic_unit, alias_of, timeout };
        let entry = core.context.registry.publish(request, memory)?;
        core.announce();
        Ok(Segment::new(entry, &core.context))
    }

    /// The segment of this name, if there is one. It is an error if it holds another type.
    #[doc(alias = "RdmaMemPool::Find")]
    pub fn find<T: Element>(&self, name: &str) -> Result<Option<Segment<T>>> {
        self.core().context.reactor.check()?;
        check_name(name)?;
        let Some(entry) = self.core().context.registry.find(name)? else { return Ok(None) };
        entry.meta.dtype.check(T::DTYPE, name)?;
        Ok(Some(Segment::new(entry, &self.core().context)))
    }

    /// The published names, oldest first.
    pub fn names(&self) -> Result<Vec<String>> {
        self.core().context.reactor.check()?;
        Ok(self.core().context.registry.names(0, usize::MAX)?.into_iter().map(|(_, name)| name).collect())
    }

    /// Unpublishes `name` at once. It may be published again straight away, and no old handle reaches the new memory.
    ///
    /// Operations of peers that looked it up may still land until the returned [`Release`] is done.
    pub fn release(&self, name: &str) -> Result<Release> {
        self.core().context.reactor.check()?;
        check_name(name)?;
        let over = self.core().release(name)?;
        Ok(Release { context: self.core().context.clone(), name: name.into(), over })
    }
}

/// An error of memory or of a GPU, with the name that was being published.
fn naming(name: &str, mut error: Error) -> Error {
    if let Error::Exhausted(reason) | Error::Unavailable(reason) | Error::InvalidArgument(reason) = &mut error {
        *reason = format!("cannot publish {name:?}: {reason}");
    }
    error
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("node", &self.core().context.identity.address).finish_non_exhaustive()
    }
}

/// A release in progress. It goes on if this is dropped.
///
/// It is done when every peer that looked the name up has acknowledged or is cut off, and this node's own operations
/// on the memory have completed. For that it flushes the queues to every peer that the memory was used with. A shm
/// peer that is stopped is cut off only when it resumes or dies. For GPU memory it also waits for the work that was
/// queued on the caller's stream.
pub struct Release {
    context: Arc<Context>,
    name: String,
    over: Arc<AtomicBool>,
}

impl Release {
    /// Whether nothing touches the memory any more.
    pub fn is_done(&self) -> bool {
        self.over.load(Acquire)
    }

    /// Waits until it [is done](Self::is_done).
    pub fn wait(&self) -> Result<()> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future.
    pub async fn wait_async(&self) -> Result<()> {
        self.context.until(|| format!("peers to let go of {:?}", self.name), || Ok(self.is_done().then_some(()))).await
    }
}

impl fmt::Debug for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Release").field("name", &self.name).field("done", &self.is_done()).finish()
    }
}

/// Why [`Pool::adopt`] failed, and the values that it was given. `?` turns it into the error alone.
#[non_exhaustive]
pub struct Rejected<T> {
    /// The cause.
    pub error: Error,
    /// The values, unchanged.
    pub values: Vec<T>,
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Rejected<T>
where
    Self: fmt::Debug + fmt::Display,
{
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}
