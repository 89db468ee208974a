//! The header of a checkpoint, which is one safetensors file. `docs/tables.md` describes the format.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Init;
use super::options::{Kind, Spec};
use super::protocol::{KEYS, STEPS, VALUES};
use crate::{DType, Error, Result};

const FORMAT: &str = "farwrite.table";
const VERSION: &str = "1";
const MAX_HEADER: u64 = 1 << 20;

/// One column of all the shards, as a tensor of the file.
pub(super) struct Column {
    pub number: usize,
    pub name: &'static str,
    pub dtype: DType,
    shape: Vec<usize>,
    /// From the end of the header.
    pub offset: usize,
    /// Other programs that write checkpoints may leave it out.
    pub checksum: Option<u32>,
}

impl Column {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    fn stored_type(&self) -> Dtype {
        match self.dtype {
            DType::U32 => Dtype::U32,
            DType::U64 => Dtype::U64,
            DType::I32 => Dtype::I32,
            DType::I64 => Dtype::I64,
            DType::F32 => Dtype::F32,
            DType::F64 => Dtype::F64,
            other => unreachable!("no column holds {other}"),
        }
    }
}

pub(super) struct Header {
    /// In the order of their numbers, so the keys come first.
    pub columns: Vec<Column>,
    pub init: Init,
    pub seed: u64,
}

fn kind_name(spec: &Spec) -> &'static str {
    if spec.is_array() { "array" } else { "kv" }
}

pub(super) fn corrupt(path: &Path, offset: u64, reason: impl Into<String>) -> Error {
    crate::train::disk::corrupt(path.display(), offset, reason)
}

pub(super) fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    let message = format!("cannot read checkpoint {}: {cause}", path.display());
    match cause.kind() {
        std::io::ErrorKind::NotFound | std::io::ErrorKind::IsADirectory => Error::InvalidArgument(message),
        _ => Error::System(message),
    }
}

impl Header {
    /// The header for `rows` keys, or for an array.
    pub fn new(spec: &Spec, rows: usize, init: Init, seed: u64) -> Self {
        let column = |number, name, dtype, shape: &[usize]| Column {
            number,
            name,
            dtype,
            shape: shape.into(),
            offset: 0,
            checksum: Some(0),
        };
        let (mut columns, shape) = match spec.kind {
            Kind::Array { len } => (vec![column(STEPS, "steps", DType::U64, &[1])], vec![len]),
            Kind::Kv { key, value_len, .. } => (
                vec![column(KEYS, "keys", key, &[rows]), column(STEPS, "steps", DType::U64, &[rows])],
                vec![rows, value_len],
            ),
        };
        let planes = (VALUES..).zip(["values"].iter().chain(spec.solver.state()));
        columns.extend(planes.map(|(number, name)| column(number, name, spec.dtype, &shape)));
        // The wider types go first, so that every tensor is aligned.
        let (mut by_width, mut offset) = (columns.iter_mut().collect::<Vec<_>>(), 0);
        by_width.sort_by_key(|column| std::cmp::Reverse(column.dtype.size()));
        for column in by_width {
            (column.offset, offset) = (offset, offset + column.bytes());
        }
        Self { columns, init, seed }
    }

    /// The initialiser as pairs of the metadata, and their checksum.
    fn init_fields(&self) -> (Vec<(&'static str, String)>, u32) {
        let mut init = self.init;
        let mut fields = vec![("init", init.name().to_string()), ("seed", self.seed.to_string())];
        fields.extend(init.parameters().into_iter().map(|(name, value)| (name, value.to_string())));
        let numbers = init.parameters().into_iter().map(|(_, value)| value.to_bits());
        let bytes: Vec<u8> = [self.seed].into_iter().chain(numbers).flat_map(u64::to_le_bytes).collect();
        (fields, crc32fast::hash(&bytes))
    }

    /// The file's first bytes. Their length does not depend on the checksums.
    pub fn encode(&self, spec: &Spec) -> Vec<u8> {
        let (init, checksum) = self.init_fields();
        let fixed =
            [("format", FORMAT), ("version", VERSION), ("kind", kind_name(spec)), ("solver", spec.solver.name())];
        let fields = fixed.map(|(name, value)| (name, value.to_string())).into_iter().chain(init);
        let mut fields: HashMap<_, _> = fields.map(|(name, value)| (name.to_string(), value)).collect();
        fields.insert("crc32.init".into(), format!("{checksum:08x}"));
        let mut tensors = Vec::new();
        for column in &self.columns {
            fields.extend(column.checksum.map(|sum| (format!("crc32.{}", column.name), format!("{sum:08x}"))));
            let data_offsets = (column.offset, column.offset + column.bytes());
            let info = TensorInfo { dtype: column.stored_type(), shape: column.shape.clone(), data_offsets };
            tensors.push((column.name.to_string(), info));
        }
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        let metadata = Metadata::new(Some(fields), tensors).expect("the tensors lie end to end");
        let mut json = serde_json::to_vec(&metadata).expect("a header is plain data");
        json.resize(json.len().next_multiple_of(8), b' ');
        [&(json.len() as u64).to_le_bytes()[..], &json].concat()
    }

    /// Reads a header and checks it against the table. Also returns where the tensors start.
    pub fn read(file: &File, path: &Path, spec: &Spec) -> Result<(Self, u64)> {
        let (metadata, start) = read_metadata(file, path)?;
        let fields = metadata.metadata().clone().unwrap_or_default();
        let damaged = |name: &str| corrupt(path, 8, format!("the header has no valid {name:?}"));
        let field = |name: &str| fields.get(name).map(String::as_str).ok_or_else(|| damaged(name));
        let checksum = |name: &str| {
            let name = format!("crc32.{name}");
            fields.get(&name).map(|text| u32::from_str_radix(text, 16).map_err(|_| damaged(&name))).transpose()
        };
        if field("format") != Ok(FORMAT) {
            return Err(corrupt(path, 8, "this is a safetensors file, but not the checkpoint of a table"));
        }
        let version = field("version")?;
        if version != VERSION {
            return Err(corrupt(
                path,
                8,
                format!("its format has version {version:?}, and this release reads {VERSION}"),
            ));
        }
        let mismatch = |what: &str, theirs: &str, ours: &str| {
            let (path, name) = (path.display(), &spec.name);
            Error::InvalidArgument(format!(
                "cannot load {path}: its {what} is {theirs}, but that of table {name:?} is {ours}"
            ))
        };
        for (what, ours) in [("kind", kind_name(spec)), ("solver", spec.solver.name())] {
            if field(what)? != ours {
                return Err(mismatch(what, field(what)?, ours));
            }
        }
        let mut init = Init::named(field("init")?).map_err(|_| damaged("init"))?;
        for (name, value) in init.parameters() {
            *value = field(name)?.parse().map_err(|_| damaged(name))?;
        }
        init.check().map_err(|_| damaged("init"))?;
        let seed = field("seed")?.parse().map_err(|_| damaged("seed"))?;
        let rows = metadata.info("keys").and_then(|keys| keys.shape.first().copied()).unwrap_or(0);
        if let Kind::Kv { capacity, .. } = spec.kind
            && rows > capacity
        {
            return Err(mismatch("need for capacity", &rows.to_string(), &capacity.to_string()));
        }
        if rows.checked_mul(spec.row_bytes() * 4 + 16).is_none() {
            return Err(damaged("keys"));
        }
        let mut header = Self::new(spec, rows, init, seed);
        if checksum("init")?.is_some_and(|sum| sum != header.init_fields().1) {
            return Err(damaged("init"));
        }
        for column in &mut header.columns {
            let info = metadata.info(column.name).ok_or_else(|| damaged(column.name))?;
            if info.dtype != column.stored_type() || info.shape != column.shape {
                let (theirs, ours) = (format!("{:?} {:?}", info.dtype, info.shape), &column.shape);
                let ours = format!("{:?} {ours:?}", column.stored_type());
                return Err(mismatch(&format!("tensor {:?}", column.name), &theirs, &ours));
            }
            (column.offset, column.checksum) = (info.data_offsets.0, checksum(column.name)?);
        }
        Ok((header, start))
    }
}

fn read_metadata(file: &File, path: &Path) -> Result<(Metadata, u64)> {
    let size = file.metadata().map_err(|cause| unreadable(path, cause))?.len();
    let cut_off = |needed: u64| corrupt(path, size, format!("the checkpoint is cut off; it needs {needed} bytes"));
    let read = |bytes: &mut [u8], offset: u64| match offset + bytes.len() as u64 {
        end if end > size => Err(cut_off(end)),
        _ => file.read_exact_at(bytes, offset).map_err(|cause| unreadable(path, cause)),
    };
    let mut len = [0; 8];
    read(&mut len, 0)?;
    let len = u64::from_le_bytes(len);
    if len > MAX_HEADER {
        return Err(corrupt(path, 0, "this is not the checkpoint of a table"));
    }
    let mut json = vec![0; len as usize];
    read(&mut json, 8)?;
    let metadata: Metadata =
        serde_json::from_slice(&json).map_err(|cause| corrupt(path, 8, format!("the header is damaged: {cause}")))?;
    match (8 + len).saturating_add(metadata.data_len() as u64) {
        end if end > size => Err(cut_off(end)),
        end if end < size => Err(corrupt(path, end, "there are bytes after the last tensor")),
        _ => Ok((metadata, 8 + len)),
    }
}
