//! The two kinds of table.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};

use super::handle::Handle;
use super::options::Kind;
use super::{Key, Step, TableOptions, Value};
use crate::memory::heap::{self, zeroed};
use crate::train::Pending;
use crate::{Element, Job, Result, Slice};

impl Job {
    /// Makes a dense vector of `len` values, in contiguous shards.
    ///
    /// Every rank of the job makes each table, with the same arguments and in the same order, and waits for the rest.
    pub fn array_table<T: Value>(&self, name: &str, len: usize, options: TableOptions) -> Result<ArrayTable<T>> {
        let handle = Handle::new(self, name, Kind::Array { len }, T::DTYPE, options)?;
        Ok(ArrayTable { handle, types: PhantomData })
    }

    /// Makes a table of up to `capacity` rows in all, of `value_len` values each. See [`Job::array_table`].
    ///
    /// Memory is taken as rows are made, so a generous capacity costs nothing.
    pub fn kv_table<K: Key, T: Value>(
        &self,
        name: &str,
        capacity: usize,
        value_len: usize,
        options: TableOptions,
    ) -> Result<KvTable<K, T>> {
        let handle = Handle::new(self, name, Kind::Kv { key: K::DTYPE, capacity, value_len }, T::DTYPE, options)?;
        Ok(KvTable { handle, types: PhantomData })
    }
}

/// The methods that both kinds have.
macro_rules! common {
    () => {
        /// The name that it was made with.
        pub fn name(&self) -> &str {
            &self.handle.spec.name
        }

        /// Writes the values and the solver's state, as a get would see them, to one safetensors file at this rank.
        ///
        /// One rank's call stores the whole table. The file is replaced only once the new one is whole and on disk.
        pub fn store(&mut self, path: impl AsRef<Path>) -> Result<()> {
            self.handle.store(path.as_ref())
        }

        /// Replaces the whole table by a checkpoint at this rank, which any number of shards may have stored.
        ///
        /// A file that is cut off, damaged or of another kind of table is refused, and changes nothing.
        pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
            self.handle.load(path.as_ref())
        }

        /// Finishes this rank's calls. A server then waits until every rank has closed or dropped the table, or is
        /// lost, so that it can leave safely. So ranks close their tables in the same order. At a rank that is no
        /// worker, only [`within`](crate::within) sets a deadline for that.
        ///
        /// Dropping a table does not wait: its shard goes on serving the others for as long as the job is open.
        pub fn close(&mut self) -> Result<()> {
            self.handle.finish().and_then(|()| self.handle.attendance.wait())
        }
    };
}

/// A dense vector, sharded over ranks. A rank's calls take effect in the order in which it made them.
pub struct ArrayTable<T> {
    handle: Handle,
    types: PhantomData<T>,
}

impl<T: Value> ArrayTable<T> {
    common!();

    /// The number of values.
    pub fn len(&self) -> usize {
        self.handle.spec.width()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values, by one-sided reads. They include this rank's adds, and never half an update of a shard.
    pub fn get(&mut self) -> Result<Vec<T>> {
        let mut values = zeroed(self.len())?;
        self.get_into(&mut values).map(|()| values)
    }

    /// As [`get`](Self::get), into memory that the caller keeps.
    pub fn get_into(&mut self, values: &mut [T]) -> Result<()> {
        self.handle.get(&[], cast_slice_mut(values))
    }

    /// As [`get`](Self::get), into a segment or a part of one. That may be on a GPU, and is filled through a copy.
    pub fn get_into_segment(&mut self, values: Slice<'_, T>) -> Result<()> {
        through_copy(values, |copy| self.get_into(copy))
    }

    /// As [`add`](Self::add), of a copy of a segment or a part of one, which may be on a GPU.
    pub fn add_from_segment(&mut self, gradient: Slice<'_, T>, step: Step) -> Result<()> {
        self.add(&copy_of(gradient)?, step)
    }

    /// Starts a [`get`](Self::get).
    pub fn get_async(&mut self) -> Result<Pending<Vec<T>>> {
        self.handle.get_async(Vec::new())
    }

    /// Gives the solver a gradient. It returns once that is applied, or in sync mode once every shard has it.
    pub fn add(&mut self, gradient: &[T], step: Step) -> Result<()> {
        self.handle.add(&[], cast_slice(gradient), &step)
    }

    /// Starts an [`add`](Self::add) of a copy of `gradient`. If it fails and the handle is dropped, a later call
    /// returns the error instead of running. The end of the job, or of the process, waits for it.
    pub fn add_async(&mut self, gradient: &[T], step: Step) -> Result<Pending<()>> {
        self.handle.add_async(Vec::new(), cast_slice(gradient), &step)
    }
}

/// Rows under keys, sharded over ranks by a hash. A row is made when its key is first used, by a get or an add.
///
/// A rank's calls take effect in the order in which it made them. A call whose new keys do not fit the capacity fails
/// with [`Error::Exhausted`](crate::Error::Exhausted), and changes no value.
pub struct KvTable<K, T> {
    handle: Handle,
    types: PhantomData<(K, T)>,
}

fn copy_of<T: Element>(values: Slice<'_, T>) -> Result<Vec<T>> {
    values.copy_to(0, &mut [])?;
    let mut copy = zeroed(values.len())?;
    values.copy_to(0, &mut copy).map(|()| copy)
}

/// Has `fill` make the new `values` in the host's memory.
fn through_copy<T: Element>(values: Slice<'_, T>, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    // A get makes rows, so it does not start for a destination that is out of bounds or read-only.
    values.copy_from(0, &[])?;
    let mut copy = zeroed(values.len())?;
    fill(&mut copy)?;
    values.copy_from(0, &copy)
}

fn widen<K: Key>(keys: &[K]) -> Result<Vec<u64>> {
    heap::collect(keys.iter().map(|&key| key.into()))
}

impl<K: Key, T: Value> KvTable<K, T> {
    common!();

    /// The number of values in a row.
    pub fn value_len(&self) -> usize {
        self.handle.spec.width()
    }

    /// Asks the shards how many rows they hold.
    pub fn rows(&mut self) -> Result<usize> {
        self.handle.rows()
    }

    /// The rows of `keys`, end to end. They include this rank's adds.
    pub fn get(&mut self, keys: &[K]) -> Result<Vec<T>> {
        let mut rows = zeroed(keys.len().saturating_mul(self.value_len()))?;
        self.get_into(keys, &mut rows).map(|()| rows)
    }

    /// As [`get`](Self::get), into memory that the caller keeps.
    pub fn get_into(&mut self, keys: &[K], rows: &mut [T]) -> Result<()> {
        self.handle.get(&widen(keys)?, cast_slice_mut(rows))
    }

    /// As [`get`](Self::get), into a segment or a part of one. See [`ArrayTable::get_into_segment`].
    pub fn get_into_segment(&mut self, keys: &[K], rows: Slice<'_, T>) -> Result<()> {
        through_copy(rows, |copy| self.get_into(keys, copy))
    }

    /// As [`add`](Self::add), of a copy of a segment or a part of one, which may be on a GPU.
    pub fn add_from_segment(&mut self, keys: &[K], gradients: Slice<'_, T>, step: Step) -> Result<()> {
        self.add(keys, &copy_of(gradients)?, step)
    }

    /// Starts a [`get`](Self::get).
    pub fn get_async(&mut self, keys: &[K]) -> Result<Pending<Vec<T>>> {
        self.handle.get_async(widen(keys)?)
    }

    /// Gives the solver a row of gradients for each key. Those of a repeated key are summed first, and rows that are
    /// not named take no step. It returns as [`ArrayTable::add`] does.
    pub fn add(&mut self, keys: &[K], gradients: &[T], step: Step) -> Result<()> {
        self.handle.add(&widen(keys)?, cast_slice(gradients), &step)
    }

    /// Starts an [`add`](Self::add). See [`ArrayTable::add_async`].
    pub fn add_async(&mut self, keys: &[K], gradients: &[T], step: Step) -> Result<Pending<()>> {
        self.handle.add_async(widen(keys)?, cast_slice(gradients), &step)
    }
}

impl<T> fmt::Debug for ArrayTable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ArrayTable").field(&self.handle.spec).finish()
    }
}

impl<K, T> fmt::Debug for KvTable<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KvTable").field(&self.handle.spec).finish()
    }
}
