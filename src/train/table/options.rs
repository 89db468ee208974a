//! What a table is made with, and the layout that follows from it.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::choice::choose;
use super::value::mix;
use super::{Init, Solver};
use crate::{DType, Error, Result};

const MAX_NAME: usize = 256;
/// The most bytes of values in an array, or in one row.
const MAX_BYTES: usize = 1 << 46;
/// The largest shard of an array for which an async table holds a gradient of every worker at once.
const HELD_AT_ONCE: usize = 256 << 10;

/// When an add takes effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// On arrival.
    Async,
    /// In steps. Step k applies the solver once, to the sum of every worker's k-th add, and a worker's get after its
    /// k-th add sees exactly k steps.
    Sync,
}

impl Mode {
    /// Its name in Python.
    pub fn name(self) -> &'static str {
        if self == Self::Sync { "sync" } else { "async" }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("mode", text, &[Self::Sync, Self::Async], Self::name)
    }
}

/// How a table works, beside its name and size. Every rank must give the same.
#[derive(Debug, Clone)]
#[must_use]
pub struct TableOptions {
    solver: Solver,
    mode: Mode,
    init: Init,
    seed: u64,
    servers: Option<Vec<usize>>,
    workers: Option<Vec<usize>>,
}

impl Default for TableOptions {
    fn default() -> Self {
        Self { solver: Solver::Sum, mode: Mode::Async, init: Init::Assign(0.0), seed: 0, servers: None, workers: None }
    }
}

impl TableOptions {
    /// Zeros that are summed into on arrival, with every rank as a server and as a worker.
    pub fn new() -> Self {
        Self::default()
    }

    /// What an add does.
    pub fn solver(self, solver: Solver) -> Self {
        Self { solver, ..self }
    }

    /// When an add takes effect.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// What the values start as.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The seed of random initial values. They depend on it and on the index or key, and on nothing else.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The ranks that hold a shard each.
    pub fn servers(self, ranks: &[usize]) -> Self {
        Self { servers: Some(ranks.into()), ..self }
    }

    /// The ranks that add, and that a step waits for. Any rank may get, store and load.
    pub fn workers(self, ranks: &[usize]) -> Self {
        Self { workers: Some(ranks.into()), ..self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Array { len: usize },
    Kv { key: DType, capacity: usize, value_len: usize },
}

/// A table's checked options.
#[derive(Debug, Clone)]
pub(crate) struct Spec {
    pub name: String,
    pub kind: Kind,
    pub dtype: DType,
    pub solver: Solver,
    pub mode: Mode,
    pub init: Init,
    pub seed: u64,
    pub servers: Vec<usize>,
    pub workers: Vec<usize>,
}

impl Spec {
    pub fn new(name: &str, kind: Kind, dtype: DType, options: TableOptions, size: usize) -> Result<Self> {
        if name.len() > MAX_NAME {
            return Err(Error::NameTooLong {
                start: name.chars().take(32).collect(),
                len: name.len(),
                limit: MAX_NAME,
            });
        }
        let invalid = |reason: String| Error::InvalidArgument(format!("cannot make table {name:?}: {reason}"));
        let ranks = |role: &str, ranks: Option<Vec<usize>>| {
            let mut ranks = ranks.unwrap_or_else(|| (0..size).collect());
            ranks.sort_unstable();
            match (ranks.last(), ranks.windows(2).find(|pair| pair[0] == pair[1])) {
                (None, _) => Err(invalid(format!("the list of {role} is empty"))),
                (Some(&rank), _) if rank >= size => Err(Error::NoSuchRank { rank, size }),
                (_, Some(pair)) => Err(invalid(format!("rank {} is among the {role} twice", pair[0]))),
                _ => Ok(ranks),
            }
        };
        let TableOptions { solver, mode, init, seed, servers, workers } = options;
        init.check().map_err(|error| invalid(error.to_string()))?;
        match (dtype, solver, init) {
            (DType::F32 | DType::F64, ..) => {}
            (DType::I32 | DType::I64, Solver::Sum, Init::Assign(value)) if value.fract() == 0.0 => {}
            (DType::I32 | DType::I64, ..) => {
                return Err(invalid(format!("{dtype} takes only the solver sum, and a whole number assigned as init")));
            }
            _ => return Err(invalid(format!("values are float32, float64, int32 or int64, not {dtype}"))),
        }
        let width = match kind {
            Kind::Array { len } => len,
            Kind::Kv { capacity: 0, .. } => return Err(invalid("capacity must be at least 1".into())),
            Kind::Kv { value_len: 0, .. } => return Err(invalid("value_len must be at least 1".into())),
            Kind::Kv { key: DType::U32 | DType::U64, value_len, .. } => value_len,
            Kind::Kv { key, .. } => return Err(invalid(format!("keys are uint32 or uint64, not {key}"))),
        };
        if width > MAX_BYTES / dtype.size() {
            return Err(invalid(format!("{width} values are over the limit of {}", MAX_BYTES / dtype.size())));
        }
        let (servers, workers) = (ranks("servers", servers)?, ranks("workers", workers)?);
        Ok(Self { name: name.into(), kind, dtype, solver, mode, init, seed, servers, workers })
    }

    /// What the ranks must agree on, as `option=value`.
    pub(super) fn terms(&self) -> Vec<String> {
        let Self { name, kind, dtype, solver, mode, init, seed, servers, workers } = self;
        vec![
            format!("name={name:?}"),
            format!("{kind:?}"),
            format!("dtype={dtype}"),
            format!("solver={solver}"),
            format!("mode={mode}"),
            format!("init={init:?}"),
            format!("seed={seed}"),
            format!("servers={servers:?}"),
            format!("workers={workers:?}"),
        ]
    }

    pub(super) fn is_array(&self) -> bool {
        matches!(self.kind, Kind::Array { .. })
    }

    /// Whether its workers' adds reach a shard one at a time, because holding one of each would take much memory.
    pub(super) fn takes_turns(&self) -> bool {
        self.is_array() && self.mode == Mode::Async && self.span(0).len() > HELD_AT_ONCE
    }

    /// The values in an array, or in one row.
    pub fn width(&self) -> usize {
        match self.kind {
            Kind::Array { len } => len,
            Kind::Kv { value_len, .. } => value_len,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.width() * self.dtype.size()
    }

    /// The bytes of an array that a shard holds.
    pub(super) fn span(&self, shard: usize) -> Range<usize> {
        let edge = |shard| (self.width() as u128 * shard as u128 / self.servers.len() as u128) as usize;
        edge(shard) * self.dtype.size()..edge(shard + 1) * self.dtype.size()
    }

    /// The shard that holds a key. The constant keeps this apart from the hash that a shard's own index uses.
    #[inline]
    pub(super) fn owner(&self, key: u64) -> usize {
        ((u128::from(mix(key ^ 0x5851_f42d_4c95_7f2d)) * self.servers.len() as u128) >> 64) as usize
    }
}
