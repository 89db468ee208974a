//! Sample files: RecordIO whose records are safetensors. The first, alone in its chunk, is the header: an empty
//! tensor of each name and type, with the format's name and version as metadata.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use safetensors::tensor::{Dtype, Metadata, TensorInfo, TensorView};

use super::chunk::{CHUNK_LIMIT, Compressor, Records, Stored};
use super::reader::Chunks;
use super::{RecordWriter, WriterOptions, check_range};
use crate::memory::heap;
use crate::train::disk::corrupt;
use crate::{DType, Element, Error, Result};

const FORMAT: &str = "farwrite-samples";
const VERSION: &str = "1";
const MAX_NAMES: usize = 4096;
const MAX_NAME: usize = 1024;
const MAX_DIMENSIONS: usize = 31;
/// Of a record's JSON part. No sample within the limits above has more.
const MAX_DESCRIPTION: usize = 32 << 20;

const TYPES: [(DType, Dtype); 19] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
    (DType::C64, Dtype::C64),
];

/// The names of a file's tensors, with their types.
pub(super) type Schema = BTreeMap<String, DType>;

pub(super) fn describe<'a>(schema: impl IntoIterator<Item = (&'a String, &'a DType)>) -> String {
    let parts: Vec<_> = schema.into_iter().map(|(name, dtype)| format!("{name:?}: {dtype}")).collect();
    format!("{{{}}}", parts.join(", "))
}

pub(super) fn no_such_tensor<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> Error {
    Error::InvalidArgument(format!("there is no tensor {name:?}; the names are {:?}", names.collect::<Vec<_>>()))
}

/// A borrowed tensor, row by row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TensorRef<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl<'a> TensorRef<'a> {
    /// `values` in the given shape, which is `&[]` for a scalar. The call that takes it checks that they agree.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Self {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// As [`new`](Self::new), for a type that is known at run time.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Self {
        Self { dtype, shape, bytes }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The elements, which may not be aligned.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// A copy of the elements. It is an error if they have another type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.dtype.check(T::DTYPE, "the tensor")?;
        let mut values = heap::zeroed(self.bytes.len().div_ceil(size_of::<T>()))?;
        bytemuck::cast_slice_mut(&mut values)[..self.bytes.len()].copy_from_slice(self.bytes);
        Ok(values)
    }

    fn view(&self, name: &str) -> Result<TensorView<'a>> {
        let Self { dtype, shape, bytes } = *self;
        let bad = |reason: String| Error::InvalidArgument(format!("{name:?} {reason}"));
        let stored = TYPES.iter().find(|(ours, _)| *ours == dtype);
        let (_, stored) = stored.ok_or_else(|| bad(format!("cannot be stored as {dtype}; use uint8")))?;
        if shape.len() > MAX_DIMENSIONS {
            return Err(bad(format!("has {} dimensions, over the limit of {MAX_DIMENSIONS}", shape.len())));
        }
        let bits = shape.iter().try_fold(dtype.size() * 8, |bits, &extent| bits.checked_mul(extent));
        let view = bits.and_then(|_| TensorView::new(*stored, shape.into(), bytes).ok());
        view.ok_or_else(|| bad(format!("has {} bytes, which are not {dtype} of shape {shape:?}", bytes.len())))
    }
}

/// What precedes the tensors in a record, and their bytes in their order. The widest types come first, so that each
/// tensor is aligned within the record.
fn encode<'a>(
    views: BTreeMap<&str, TensorView<'a>>,
    metadata: Option<HashMap<String, String>>,
) -> Result<(Vec<u8>, Vec<&'a [u8]>)> {
    let mut views: Vec<_> = views.into_iter().collect();
    views.sort_by_key(|(_, view)| std::cmp::Reverse(view.dtype()));
    let (mut tensors, mut end) = (Vec::new(), 0);
    for (name, view) in &views {
        let data_offsets = (end, end + view.data().len());
        tensors.push((name.to_string(), TensorInfo { dtype: view.dtype(), shape: view.shape().into(), data_offsets }));
        end = data_offsets.1;
    }
    let described =
        Metadata::new(metadata, tensors).map_err(|cause| Error::InvalidArgument(format!("bad sample: {cause}")))?;
    let mut json = serde_json::to_vec(&described).expect("it is plain data");
    json.resize(json.len().next_multiple_of(8), b' ');
    let description = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
    Ok((description, views.iter().map(|(_, view)| view.data()).collect()))
}

/// Where one tensor lies in a record.
#[derive(Debug)]
struct Field {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

/// The tensors of one record of a sample file, such as a [`MasterClient`](super::MasterClient) gives.
#[derive(Debug, Default)]
pub struct Sample<'a> {
    record: &'a [u8],
    /// The length of its JSON part, and of the count before that.
    described: usize,
    /// In name order.
    fields: Vec<Field>,
    metadata: HashMap<String, String>,
}

impl<'a> Sample<'a> {
    /// Finds the tensors in `record`, and copies none.
    pub fn parse(record: &'a [u8]) -> Result<Self> {
        Self::decode(record).map_err(|reason| Error::InvalidArgument(format!("the record is not a sample: {reason}")))
    }

    fn decode(record: &'a [u8]) -> Result<Self, String> {
        let parts = record.split_first_chunk().and_then(|(length, rest)| {
            rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok().filter(|&n| n <= MAX_DESCRIPTION)?)
        });
        let (json, data) = parts.ok_or("it does not start with a safetensors header")?;
        let found: Metadata =
            serde_json::from_slice(json).map_err(|cause| format!("bad safetensors header: {cause}"))?;
        if found.data_len() != data.len() {
            return Err(format!("its tensors take {} bytes, but it has {}", found.data_len(), data.len()));
        }
        let described = record.len() - data.len();
        let mut fields = Vec::new();
        for (name, info) in found.tensors() {
            let known = TYPES.iter().find(|(_, stored)| *stored == info.dtype);
            let &(dtype, _) = known.ok_or_else(|| format!("{name:?} has the unsupported type {}", info.dtype))?;
            if info.shape.len() > MAX_DIMENSIONS {
                return Err(format!("{name:?} has more than {MAX_DIMENSIONS} dimensions"));
            }
            let bytes = described + info.data_offsets.0..described + info.data_offsets.1;
            fields.push(Field { name, dtype, shape: info.shape.clone(), bytes });
        }
        fields.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { record, described, fields, metadata: found.metadata().clone().unwrap_or_default() })
    }

    /// Becomes the sample in `record`, which must follow `schema`. If it is laid out like this one, nothing is parsed.
    pub(super) fn advance(&mut self, record: &'a [u8], schema: &Schema) -> Result<(), String> {
        let description = &self.record[..self.described];
        if self.described > 0 && record.len() == self.record.len() && record.starts_with(description) {
            self.record = record;
            return Ok(());
        }
        *self = Self::decode(record)?;
        let found = self.fields.iter().map(|field| (&field.name, &field.dtype));
        if found.clone().eq(schema) {
            return Ok(());
        }
        Err(format!("it holds {}, but the header says {}", describe(found), describe(schema)))
    }

    /// Whether this is a file's header, of whichever version.
    pub(super) fn is_header(&self) -> bool {
        self.metadata.get("format").is_some_and(|format| format == FORMAT)
    }

    /// Every tensor with its name, in name order.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, TensorRef<'_>)> {
        self.fields.iter().map(|Field { name, dtype, shape, bytes }| {
            (name.as_str(), TensorRef::from_bytes(*dtype, shape, &self.record[bytes.clone()]))
        })
    }

    /// The tensor of this name.
    pub fn get_tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        let found = self.tensors().find_map(|(own, tensor)| (own == name).then_some(tensor));
        found.ok_or_else(|| no_such_tensor(name, self.tensors().map(|(name, _)| name)))
    }
}

/// Reads the first chunk. Gives `None` if that is sound, but is no sample file's header.
pub(super) fn read_header(chunks: &mut Chunks<File>) -> Result<Option<Schema>> {
    let mut records = Records::default();
    chunks.load(&mut Stored::default(), &mut records)?;
    let is_alone = records.left() == 1;
    let first = records.take().and_then(|record| Sample::decode(record).ok());
    let Some(header) = first.filter(|first| is_alone && first.is_header()) else { return Ok(None) };
    let version = header.metadata.get("version").map_or("", String::as_str);
    if version != VERSION {
        let reason = format!("the sample file has version {version:?}, and this release reads version {VERSION}");
        return Err(corrupt(&chunks.name, 0, reason));
    }
    Ok(Some(header.fields.into_iter().map(|field| (field.name, field.dtype)).collect()))
}

/// Writes samples of named tensors, for a [`Feeder`](super::Feeder) or a [`Master`](super::Master).
///
/// Every sample has the header's names and types. Shapes may differ from sample to sample.
#[derive(Debug)]
pub struct SampleWriter {
    records: RecordWriter,
    schema: Schema,
}

impl SampleWriter {
    /// Creates a file, or empties the one that is there, and writes the header of names and types.
    pub fn create<N: Into<String>>(
        path: impl AsRef<Path>,
        header: impl IntoIterator<Item = (N, DType)>,
        options: WriterOptions,
    ) -> Result<Self> {
        let mut schema = Schema::new();
        for (name, dtype) in header {
            let name = name.into();
            check_range("the length of a tensor's name", name.len(), MAX_NAME)?;
            if name.contains('\0') {
                return Err(Error::InvalidArgument(format!("the name {name:?} contains a NUL")));
            }
            if name == "__metadata__" {
                return Err(Error::InvalidArgument(format!("safetensors keeps the name {name:?} for itself")));
            }
            if schema.insert(name.clone(), dtype).is_some() {
                return Err(Error::InvalidArgument(format!("the header names {name:?} twice")));
            }
        }
        check_range("the number of names in a header", schema.len(), MAX_NAMES)?;
        let empty =
            schema.iter().map(|(name, &dtype)| Ok((&**name, TensorRef::from_bytes(dtype, &[0], &[]).view(name)?)));
        let metadata = [("format".into(), FORMAT.into()), ("version".into(), VERSION.into())];
        let (header, _) = encode(empty.collect::<Result<_>>()?, Some(metadata.into()))?;
        let mut records = RecordWriter::create(path, options)?;
        records.write(&header)?;
        records.flush_as(Compressor::None)?;
        Ok(Self { records, schema })
    }

    /// Adds a sample. One that does not fit the header is refused, and the writer goes on.
    pub fn write_sample<'a, N: AsRef<str>>(
        &mut self,
        tensors: impl IntoIterator<Item = (N, TensorRef<'a>)>,
    ) -> Result<()> {
        let (mut views, mut bytes) = (BTreeMap::new(), 0);
        for (name, tensor) in tensors {
            let known = self.schema.get_key_value(name.as_ref());
            let (name, dtype) =
                known.ok_or_else(|| no_such_tensor(name.as_ref(), self.schema.keys().map(String::as_str)))?;
            if tensor.dtype != *dtype {
                return Err(dtype.mismatch(tensor.dtype, name));
            }
            if views.insert(name.as_str(), tensor.view(name)?).is_some() {
                return Err(Error::InvalidArgument(format!("the sample has {name:?} twice")));
            }
            bytes += tensor.bytes.len();
        }
        if let Some(name) = self.schema.keys().find(|name| !views.contains_key(name.as_str())) {
            return Err(Error::InvalidArgument(format!("the sample lacks {name:?}")));
        }
        if bytes > CHUNK_LIMIT {
            return Err(Error::InvalidArgument(format!(
                "a sample of {bytes} bytes is over the limit of {CHUNK_LIMIT}"
            )));
        }
        let (description, mut parts) = encode(views, None)?;
        parts.insert(0, &description);
        self.records.write_parts(&parts)
    }

    /// Ends the chunk, so that a reader sees every sample so far.
    pub fn flush(&mut self) -> Result<()> {
        self.records.flush()
    }

    /// Writes what is left. Dropping it does so too, but cannot report an error.
    pub fn close(self) -> Result<()> {
        self.records.close()
    }
}
