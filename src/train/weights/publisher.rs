//! The trainer's side.

use std::collections::HashMap;
use std::fmt;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Zeroable;

use super::format::{FORMAT, Header, LARGEST_CATALOGUE, Label, MOST_SLOTS, Names, Part};
use super::shard::{Local, Shard};
use crate::memory::Stores;
use crate::node::View;
use crate::sys::random;
use crate::{Byte, Device, Error, Node, Options, Pool, Result, Segment};

const ALIGNMENT: usize = 256;

/// How a [`Publisher`] keeps its versions.
#[derive(Debug, Clone)]
#[must_use]
pub struct PublisherOptions {
    keep: usize,
    on_host: bool,
}

impl Default for PublisherOptions {
    fn default() -> Self {
        Self { keep: 2, on_host: false }
    }
}

impl PublisherOptions {
    /// Two versions, each tensor on the device where it is.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many versions it keeps, from 1 to 16. Each costs a copy of this rank's shards. A fetch must end before its
    /// version is overwritten, so more suit slower subscribers.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// Keeps the copies of GPU tensors in the host's memory.
    pub fn on_host(self, on_host: bool) -> Self {
        Self { on_host, ..self }
    }
}

/// One trainer rank's share of some named weights. Dropping it withdraws its versions and frees their memory.
pub struct Publisher {
    // Declared before the slots, and so withdrawn first.
    header: Published,
    slots: Vec<Option<Slot>>,
    /// The slot with the oldest version, or with none.
    next: usize,
    newest: Option<u64>,
    names: Names,
    on_host: bool,
    _claim: Published,
}

/// A name that is released when this is dropped.
struct Published {
    segment: Segment<Byte>,
    pool: Pool,
}

impl Published {
    fn alloc(pool: &Pool, name: &str, len: usize, options: Options) -> Result<Self> {
        Ok(Self { segment: pool.alloc_with(name, len, options.read_only(true))?, pool: pool.clone() })
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        // It fails only where the node has gone, or is another process's.
        let _ = self.pool.release(self.segment.name());
    }
}

/// The memory for one version.
struct Slot {
    id: u64,
    layout: Layout,
    catalogue: Published,
    copies: Vec<Published>,
    _memory: Vec<Published>,
}

/// All that two versions must have in common to use the same slot.
#[derive(PartialEq)]
struct Layout {
    parts: Vec<Part>,
    /// Of each copy.
    devices: Vec<Device>,
}

impl Layout {
    /// Also gives what each copy is made from.
    fn of<'l, 'a>(locals: &'l [Local<'a>], on_host: bool) -> (Self, Vec<&'l View<'a>>) {
        let (mut parts, mut originals, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for Local { name, view, block, whole } in locals {
            let add = || {
                originals.push(view);
                originals.len() - 1
            };
            let copy = if block.is_empty() { None } else { Some(*known.entry(view.identity()).or_insert_with(add)) };
            parts.push(Part {
                name: name.clone(),
                dtype: view.dtype,
                whole: whole.clone(),
                block: block.clone(),
                copy,
            });
        }
        let device =
            |view: &&View<'_>| view.gpu().filter(|_| !on_host).map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal));
        (Self { parts, devices: originals.iter().map(device).collect() }, originals)
    }
}

impl Slot {
    fn new(pool: &Pool, names: &Names, layout: Layout, originals: &[&View<'_>]) -> Result<Self> {
        let id = u64::from_ne_bytes(random()?);
        let listed = postcard::to_stdvec(&layout.parts).expect("parts can be encoded");
        if listed.len() > LARGEST_CATALOGUE {
            let len = listed.len();
            return Err(Error::Exhausted(format!("the names and shapes take {len} bytes, over {LARGEST_CATALOGUE}")));
        }
        let catalogue = Published::alloc(pool, &names.catalogue(id), listed.len(), Options::new())?;
        catalogue.segment.copy_from(0, bytemuck::cast_slice::<u8, Byte>(&listed))?;

        let mut totals = HashMap::<Device, usize>::new();
        let mut places = Vec::<Range<usize>>::new();
        for (original, &device) in originals.iter().zip(&layout.devices) {
            let total = totals.entry(device).or_default();
            places.push(*total..total.saturating_add(original.bytes()));
            *total = total.saturating_add(original.bytes().next_multiple_of(ALIGNMENT));
        }
        let mut memory = HashMap::new();
        for (device, len) in totals {
            memory
                .insert(device, Published::alloc(pool, &names.inside(id, device), len, Options::new().device(device))?);
        }
        let mut copies = Vec::new();
        for ((original, device), place) in originals.iter().zip(&layout.devices).zip(places) {
            let options = Options::new().dtype(original.dtype).shape(&original.shape).read_only(true);
            let segment = pool.alias(&names.inside(id, copies.len()), memory[device].segment.slice(place), options)?;
            copies.push(Published { segment, pool: pool.clone() });
        }
        Ok(Self { id, layout, catalogue, copies, _memory: memory.into_values().collect() })
    }
}

impl Publisher {
    /// Offers the weights called `name` on `node`, with no version yet. A node has one publisher of a name at a time.
    pub fn new(node: &Node, name: &str) -> Result<Self> {
        Self::new_with(node, name, PublisherOptions::new())
    }

    /// As [`new`](Self::new), with options.
    pub fn new_with(node: &Node, name: &str, PublisherOptions { keep, on_host }: PublisherOptions) -> Result<Self> {
        if !(1..=MOST_SLOTS).contains(&keep) {
            return Err(Error::InvalidArgument(format!("a publisher keeps 1 to {MOST_SLOTS} versions, not {keep}")));
        }
        let names = Names::new(name)?;
        // The pool would give a second publisher the same allocated header, but it adopts no other memory by that name.
        let claim = node.pool().adopt_with(&names.claim(), [Byte(0)], Options::new().read_only(true));
        let segment = claim.map_err(|rejected| match rejected.error {
            Error::NameTaken { .. } => {
                Error::InvalidArgument(format!("this node already has a publisher of {name:?}; close that first"))
            }
            error => error,
        })?;
        let _claim = Published { segment, pool: node.pool().clone() };
        let header = Published::alloc(node.pool(), names.header(), size_of::<Header>(), Options::new())?;
        header.segment.copy_from(0, &FORMAT.to_ne_bytes().map(Byte))?;
        Ok(Self { header, slots: (0..keep).map(|_| None).collect(), next: 0, newest: None, names, on_host, _claim })
    }

    /// Copies this rank's shards as `version`, which must be higher than its last. They may change once this returns.
    ///
    /// A version can be fetched when every publisher has published it. Shards may overlap, or be repeated at several
    /// ranks, if they hold the same values there. A name may come with several shards. Tensors that are the same memory
    /// are copied once.
    pub fn publish<'a, N: AsRef<str>, S: Into<Shard<'a>>>(
        &mut self,
        version: u64,
        shards: impl IntoIterator<Item = (N, S)>,
    ) -> Result<()> {
        if let Some(newest) = self.newest.filter(|&newest| version <= newest) {
            let reason =
                format!("cannot publish version {version} after version {newest}; to go back, make a new publisher");
            return Err(Error::InvalidArgument(reason));
        }
        let locals = Local::all(shards)?;
        let (layout, originals) = Layout::of(&locals, self.on_host);

        self.set_label(Label::zeroed())?;
        let slot = match self.slots[self.next].take().filter(|slot| slot.layout == layout) {
            Some(slot) => slot,
            None => Slot::new(&self.header.pool, &self.names, layout, &originals)?,
        };
        let slot = self.slots[self.next].insert(slot);
        let mut pairs = originals.iter().zip(&slot.copies);
        Stores::scope(Stores::should_stream(originals.iter().map(|original| original.bytes()).sum()), |stores| {
            pairs.try_for_each(|(original, copy)| original.copy_to(copy.segment.slice(..), stores))
        })?;
        let label = Label::new(version, slot.id, slot.catalogue.segment.len() as u64);
        self.set_label(label)?;
        self.newest = Some(version);
        self.next = (self.next + 1) % self.slots.len();
        Ok(())
    }

    /// Whoever sees a store that comes after this, or sees this, also sees what came before.
    fn set_label(&self, label: Label) -> Result<()> {
        let offset = offset_of!(Header, labels) + self.next * size_of::<Label>();
        fence(SeqCst);
        self.header.segment.copy_from(offset, bytemuck::cast_slice::<Label, Byte>(&[label]))?;
        fence(SeqCst);
        Ok(())
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("name", &self.names.header()).field("newest", &self.newest).finish()
    }
}
