//! A shard's rows and the arithmetic on them. Nothing here does I/O.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Init;
use super::options::Spec;
use super::protocol::{KEYS, STEPS, VALUES};
use super::solver::Rule;
use super::value::{Value, mix, with_value_type};
use crate::memory::heap;
use crate::train::buffer::Buffer;
use crate::{DType, Error, Result};

const MISSING: usize = usize::MAX;

#[derive(Default)]
pub(super) struct Mixer(u64);

impl Hasher for Mixer {
    #[inline]
    fn write_u64(&mut self, key: u64) {
        self.0 = mix(self.0 ^ key);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

type Index = HashMap<u64, usize, BuildHasherDefault<Mixer>>;

/// One worker's add to one shard.
pub(super) struct Add {
    /// The keys, and then the gradients.
    pub body: Buffer,
    pub key_count: usize,
    /// The row of each key, as of the shard's `loads`-th checkpoint.
    pub places: Vec<usize>,
    pub loads: u64,
    pub rule: Rule,
    /// On the room that [`Repeats`] has made for it.
    pub _claim: Arc<()>,
}

impl Add {
    pub fn split(&self) -> (&[u64], &[u8]) {
        let (keys, gradients) = self.body.split_at(self.key_count * 8);
        (cast_slice(keys), gradients)
    }

    fn gradient(&mut self, number: usize, bytes: usize) -> &mut [u8] {
        &mut self.body[self.key_count * 8 + number * bytes..][..bytes]
    }
}

/// Finds the rows that a step names more than once. Its memory is taken when an add is staged, so a step needs none.
#[derive(Default)]
pub(super) struct Repeats {
    /// By row, the add and the place in it of the first gradient, into which the others are summed.
    first: HashMap<u64, (usize, usize), BuildHasherDefault<Mixer>>,
    /// The most keys that an add has had since the room was made.
    largest: usize,
    claims: Arc<()>,
}

impl Repeats {
    /// Clearing costs the capacity, so that of one bulk add must not stay.
    const WORTH_KEEPING: usize = 1 << 16;

    pub fn make_room(&mut self, keys: usize, adds_in_a_step: usize) -> Result<Arc<()>> {
        self.trim();
        let most = keys.max(self.largest).saturating_mul(adds_in_a_step);
        self.first.try_reserve(most).map_err(|_| Error::out_of_memory(most.saturating_mul(32)))?;
        self.largest = keys.max(self.largest);
        Ok(self.claims.clone())
    }

    pub fn trim(&mut self) {
        if Arc::strong_count(&self.claims) == 1 {
            self.largest = 0;
            if self.first.capacity() > Self::WORTH_KEEPING {
                self.first = HashMap::default();
            }
        }
    }
}

pub(super) struct Rows {
    pub columns: Vec<Buffer>,
    index: Index,
    dtype: DType,
    pub row_bytes: usize,
    pub init: Init,
    pub seed: u64,
}

impl Rows {
    fn empty(spec: &Spec, shard: usize) -> Self {
        Self {
            columns: vec![Buffer::default(); VALUES + 1 + spec.solver.state().len()],
            index: Index::default(),
            dtype: spec.dtype,
            row_bytes: if spec.is_array() { spec.span(shard).len() } else { spec.row_bytes() },
            init: spec.init,
            seed: spec.seed,
        }
    }

    pub fn new(spec: &Spec, shard: usize) -> Result<Self> {
        let mut rows = Self::empty(spec, shard);
        if spec.is_array() {
            rows.extend(1)?;
            let (start, values) = (spec.span(shard).start / spec.dtype.size(), &mut rows.columns[VALUES]);
            with_value_type!(spec.dtype, T => spec.init.fill::<T>(spec.seed, 0, start, cast_slice_mut(values)));
        }
        Ok(rows)
    }

    /// The rows that a checkpoint's columns hold.
    pub fn restore(spec: &Spec, shard: usize, mut columns: Vec<Buffer>, init: Init, seed: u64) -> Result<Self> {
        let empty = Self::empty(spec, shard);
        columns.resize_with(empty.columns.len(), Buffer::default);
        let mut rows = Self { columns, init, seed, ..empty };
        let count = if spec.is_array() { 1 } else { rows.columns[KEYS].len() / 8 };
        if (STEPS..rows.columns.len()).any(|column| rows.columns[column].len() != count * rows.stride(column)) {
            return Err(Error::Protocol("the columns of a checkpoint arrived with different lengths".into()));
        }
        rows.index.try_reserve(count).map_err(|_| Error::out_of_memory(count * 16))?;
        for (place, &key) in rows.columns[KEYS].as_chunks().0.iter().enumerate() {
            let key = u64::from_ne_bytes(key);
            if rows.index.insert(key, place).is_some() {
                return Err(Error::InvalidArgument(format!("the checkpoint holds key {key} twice")));
            }
        }
        Ok(rows)
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    fn stride(&self, column: usize) -> usize {
        if column < VALUES { 8 } else { self.row_bytes }
    }

    /// Adds zeroed rows to every column but the keys.
    fn extend(&mut self, count: usize) -> Result<()> {
        (STEPS..self.columns.len()).try_for_each(|column| {
            let bytes = count.saturating_mul(self.stride(column));
            self.columns[column].grow(bytes).map(|room| room.fill(0))
        })
    }

    /// Finds the row of each key. Rows that are missing are made if `admit` allows that many, and else none is.
    pub fn find(&mut self, keys: &[u64], admit: impl FnOnce(usize) -> Result<()>) -> Result<Vec<usize>> {
        // A loop with nothing else in it lets the CPU overlap the cache misses of many keys.
        let mut places = heap::collect(keys.iter().map(|key| self.index.get(key).copied().unwrap_or(MISSING)))?;
        let (missing, before) = (places.iter().filter(|&&place| place == MISSING).count(), self.len());
        if missing == 0 {
            return Ok(places);
        }
        let made = self.make(keys, &mut places, missing).and_then(|()| admit(self.len() - before));
        if let Err(error) = made {
            self.truncate(before);
            return Err(error);
        }
        Ok(places)
    }

    fn make(&mut self, keys: &[u64], places: &mut [usize], missing: usize) -> Result<()> {
        let before = self.len();
        self.index.try_reserve(missing).map_err(|_| Error::out_of_memory((before + missing) * 16))?;
        for (&key, place) in keys.iter().zip(places).filter(|(_, place)| **place == MISSING) {
            let next = self.len();
            *place = self.index.get(&key).copied().unwrap_or(next);
            if *place == next {
                self.columns[KEYS].append(&key.to_ne_bytes())?;
                self.index.insert(key, next);
            }
        }
        self.extend(self.len() - before)?;
        let [keys, _, values, ..] = &mut self.columns[..] else { unreachable!("there are three columns or more") };
        let rows = values[before * self.row_bytes..].chunks_exact_mut(self.row_bytes);
        for (&key, row) in cast_slice::<_, u64>(&keys[before * 8..]).iter().zip(rows) {
            with_value_type!(self.dtype, T => self.init.fill::<T>(self.seed, key, 0, cast_slice_mut(row)));
        }
        Ok(())
    }

    /// Forgets the newest rows, so that `len` are left.
    pub fn truncate(&mut self, len: usize) {
        for key in cast_slice::<_, u64>(&self.columns[KEYS][len * 8..]) {
            self.index.remove(key);
        }
        for column in 0..self.columns.len() {
            let bytes = len * self.stride(column);
            self.columns[column].truncate(bytes);
        }
    }

    pub fn gather(&self, places: &[usize]) -> Result<Buffer> {
        let (bytes, values) = (self.row_bytes, &*self.columns[VALUES]);
        let mut rows = Buffer::zeroed(places.len().saturating_mul(bytes))?;
        for (row, &place) in rows.chunks_exact_mut(bytes).zip(places) {
            row.copy_from_slice(&values[place * bytes..][..bytes]);
        }
        Ok(rows)
    }

    /// Takes one step of each row that `adds` touch, with the sum of its gradients in their order. It uses them up.
    pub fn step(&mut self, adds: &mut [Add], repeats: &mut Repeats) {
        with_value_type!(self.dtype, T => self.step_as::<T>(adds, repeats));
    }

    fn step_as<T: Value>(&mut self, adds: &mut [Add], repeats: &mut Repeats) {
        let (rule, bytes) = (adds[0].rule, self.row_bytes);
        for index in 0..adds.len() {
            for number in 0..adds[index].places.len() {
                let first = *repeats.first.entry(adds[index].places[number] as u64).or_insert((index, number));
                if first != (index, number) {
                    sum_into::<T>(adds, first, (index, number), bytes);
                    adds[index].places[number] = MISSING;
                }
            }
        }
        repeats.first.clear();
        for add in adds {
            let gradients = add.split().1;
            for (number, &place) in add.places.iter().enumerate().filter(|(_, place)| **place != MISSING) {
                let step = self.count_step(place);
                self.update_as::<T>(&rule, step, place * bytes, &gradients[number * bytes..][..bytes]);
            }
        }
    }

    /// Counts a step of a row, and returns its number.
    #[inline]
    pub fn count_step(&mut self, place: usize) -> u64 {
        let step = &mut cast_slice_mut::<_, u64>(&mut self.columns[STEPS])[place];
        *step = step.saturating_add(1);
        *step
    }

    /// Applies step number `step` to as many values as `gradient` has, from byte `start` on.
    pub fn update(&mut self, rule: &Rule, step: u64, start: usize, gradient: &[u8]) {
        with_value_type!(self.dtype, T => self.update_as::<T>(rule, step, start, gradient));
    }

    #[inline]
    fn update_as<T: Value>(&mut self, rule: &Rule, step: u64, start: usize, gradient: &[u8]) {
        let planes = self.columns[VALUES..].iter_mut();
        let mut parts = planes.map(|plane| cast_slice_mut(&mut plane[start..][..gradient.len()]));
        let [values, first, second]: [&mut [T]; 3] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        rule.apply(step, cast_slice(gradient), values, first, second);
    }
}

/// Adds one gradient to an earlier one. Each is given by its add and its place in that.
fn sum_into<T: Value>(adds: &mut [Add], (add, number): (usize, usize), later: (usize, usize), bytes: usize) {
    let (sum, more) = match adds.get_disjoint_mut([add, later.0]) {
        Ok([first, second]) => (first.gradient(number, bytes), &*second.gradient(later.1, bytes)),
        Err(_) => {
            let start = adds[add].key_count * 8;
            let (before, after) = adds[add].body[start..].split_at_mut(later.1 * bytes);
            (&mut before[number * bytes..][..bytes], &after[..bytes])
        }
    };
    let sum: &mut [T] = cast_slice_mut(sum);
    sum.iter_mut().zip(cast_slice::<_, T>(more)).for_each(|(sum, &more)| *sum = sum.plus(more));
}
