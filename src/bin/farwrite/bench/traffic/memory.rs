//! The memory that is measured.

use std::cell::RefCell;
use std::time::Duration;

use farwrite::{Device, Element, Error, Node, Options, Result, Segment, within};

use crate::bench::plan::Memory;

/// Publishes the segments of one row, and releases them when it is dropped.
pub struct Allocator {
    node: Node,
    memory: Memory,
    /// Which GPU, counted round and round.
    gpu: usize,
    names: RefCell<Vec<String>>,
}

impl Allocator {
    pub fn new(node: &Node, memory: Memory, gpu: usize) -> Self {
        Self { node: node.clone(), memory, gpu, names: RefCell::default() }
    }

    /// Publishes `len` zeros.
    pub fn publish<T: Element>(&self, name: String, len: usize) -> Result<Segment<T>> {
        let pool = self.node.pool();
        let segment = match self.memory {
            Memory::Pool => pool.alloc(&name, len)?,
            Memory::Own => pool.adopt(&name, zeros(len)?)?,
            Memory::Cuda => pool.alloc_with(&name, len, on_gpu(self.gpu)?)?,
        };
        self.names.borrow_mut().push(name);
        Ok(segment)
    }

    /// A buffer of a collective. The program's own memory need not be registered for those.
    pub fn values<T: Element>(&self, name: String, len: usize) -> Result<Values<T>> {
        let segment = if self.memory == Memory::Own { None } else { Some(self.publish(name, len)?) };
        Ok(Values { plain: zeros(len)?, segment })
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        // Waiting keeps two large rows from being in memory at once.
        let releases: Vec<_> = self.names.take().iter().flat_map(|name| self.node.pool().release(name)).collect();
        within(Duration::from_secs(5), || releases.iter().for_each(|release| drop(release.wait())));
    }
}

/// The buffer is `segment` if there is one, and otherwise `plain`. It is set and checked in `plain`.
pub struct Values<T> {
    pub plain: Vec<T>,
    pub segment: Option<Segment<T>>,
}

impl<T: Element> Values<T> {
    pub fn store(&self) -> Result<()> {
        self.segment.as_ref().map_or(Ok(()), |segment| segment.copy_from(0, &self.plain))
    }

    pub fn load(&mut self) -> Result<()> {
        self.segment.as_ref().map_or(Ok(()), |segment| segment.copy_to(0, &mut self.plain))
    }
}

fn zeros<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|cause| Error::Exhausted(cause.to_string()))?;
    values.resize(len, T::zeroed());
    Ok(values)
}

/// Fails if this host has no such memory. A node that has published on a GPU connects through the ports nearest to
/// that.
pub fn prepare(node: &Node, memory: Memory, gpu: usize) -> Result<()> {
    if memory == Memory::Cuda {
        node.pool().alloc_with::<u8>("gpu", 1, on_gpu(gpu)?)?;
    }
    Ok(())
}

fn on_gpu(gpu: usize) -> Result<Options> {
    let count = farwrite::__private::count_gpus()?;
    Ok(Options::new().device(Device::Cuda(gpu.checked_rem(count).unwrap_or(0) as u32)))
}
