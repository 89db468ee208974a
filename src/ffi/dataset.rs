//! Record files and sample files.

use std::ffi::{OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{array, check_array, fw_string, give, required};
use super::buffer::{dtype, fw_dtype};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status};
use super::handle::{Blob, Exclusive, Object, create, create_if_any, fw_handle, get};
use crate::train::dataset::{
    Batch, Feeder, FeederOptions, RecordReader, RecordWriter, Sample, SampleWriter, TensorRef, WriterOptions,
};
use crate::{Error, Result};

impl Object for Exclusive<RecordReader> {
    const KIND: &'static str = "record reader";
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Exclusive<RecordWriter> {
    const KIND: &'static str = "record writer";
    const AT_EXIT: Option<fn(&Self)> = Some(|writer| flush_at_exit(writer, <RecordWriter>::flush));
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Exclusive<SampleWriter> {
    const KIND: &'static str = "sample writer";
    const AT_EXIT: Option<fn(&Self)> = Some(|writer| flush_at_exit(writer, SampleWriter::flush));
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Exclusive<Feeder> {
    const KIND: &'static str = "feeder";
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Batch {
    const KIND: &'static str = "batch";
    const MAY_BLOCK_IN_DROP: bool = false;
}

fn flush_at_exit<T>(writer: &Exclusive<T>, flush: fn(&mut T) -> Result<()>) {
    // Another thread may be in the middle of a write, but not for long.
    if let Err(error) = crate::within(std::time::Duration::from_secs(5), || writer.with(flush)) {
        tracing::error!("{error}");
    }
}

/// Runs `body` when it is this thread's turn at the object.
pub(super) fn turn<T>(handle: fw_handle, timeout: f64, body: impl FnOnce(&mut T) -> Result<()>) -> fw_status
where
    Exclusive<T>: Object,
{
    blocking(timeout, || get::<Exclusive<T>>(handle)?.with(body))
}

pub(super) fn path_of(text: &fw_string) -> Result<&Path> {
    text.bytes("a path").map(|bytes| OsStr::from_bytes(bytes).as_ref())
}

/// # Safety
/// As for [`array`].
pub(super) unsafe fn paths<'a>(files: *const fw_string, count: usize) -> Result<Vec<&'a Path>> {
    // SAFETY: the caller vouches for the array.
    unsafe { array(files, count, "the list of files") }?.iter().map(path_of).collect()
}

fn writer_options(compressor: fw_string, chunk_size: usize) -> Result<WriterOptions> {
    Ok(WriterOptions::default().compressor(compressor.get("the compressor")?.parse()?).chunk_size(chunk_size))
}

/// Creates a RecordIO file. `compressor` is "none", "snappy" or "gzip", and 1 MiB is a good `chunk_size`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_record_writer_create(
    path: fw_string,
    compressor: fw_string,
    chunk_size: usize,
    writer: Option<&mut fw_handle>,
) -> fw_status {
    let open = || RecordWriter::create(path_of(&path)?, writer_options(compressor, chunk_size)?);
    call(|| create(writer, || open().map(Exclusive::new)))
}

/// Adds a record of `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_record_writer_write(writer: fw_handle, data: *const c_void, size: usize) -> fw_status {
    turn::<RecordWriter>(writer, FW_DEFAULT_TIMEOUT, |writer| {
        // SAFETY: the caller vouches for the bytes.
        writer.write(unsafe { array(data.cast(), size, "data") }?)
    })
}

/// Writes the records so far. Freeing the writer and `exit` do so too, but cannot report an error.
#[unsafe(no_mangle)]
pub extern "C" fn fw_record_writer_flush(writer: fw_handle) -> fw_status {
    turn(writer, FW_DEFAULT_TIMEOUT, <RecordWriter>::flush)
}

/// Opens a RecordIO file. Chunks of more than `chunk_limit` bytes, or than 256 MiB, are refused.
#[unsafe(no_mangle)]
pub extern "C" fn fw_record_reader_open(
    path: fw_string,
    chunk_limit: usize,
    reader: Option<&mut fw_handle>,
) -> fw_status {
    call(|| create(reader, || Ok(Exclusive::new(RecordReader::open(path_of(&path)?)?.chunk_limit(chunk_limit)))))
}

/// Gives a blob of the next records, each after its length as a little-endian `uint32_t`. It is empty at the end.
#[unsafe(no_mangle)]
pub extern "C" fn fw_record_reader_read(reader: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    turn::<RecordReader>(reader, FW_DEFAULT_TIMEOUT, |reader| create(blob, || reader.next_run(Blob::copy_of)))
}

/// A tensor of a sample or a batch: `size` bytes at `data`, row by row.
#[repr(C)]
pub struct fw_sample_tensor {
    data: *const c_void,
    size: usize,
    shape: *const usize,
    ndim: usize,
    dtype: fw_dtype,
}

impl fw_sample_tensor {
    fn new(tensor: TensorRef<'_>) -> Self {
        let (bytes, shape, dtype) = (tensor.bytes(), tensor.shape(), tensor.dtype() as fw_dtype);
        Self { data: bytes.as_ptr().cast(), size: bytes.len(), shape: shape.as_ptr(), ndim: shape.len(), dtype }
    }

    fn get(&self) -> Result<TensorRef<'_>> {
        // SAFETY: the C caller vouches for both arrays.
        let (shape, bytes) =
            unsafe { (array(self.shape, self.ndim, "a shape")?, array(self.data.cast(), self.size, "data")?) };
        Ok(TensorRef::from_bytes(dtype(self.dtype)?, shape, bytes))
    }
}

/// Pairs each of `count` names with what `convert` makes of its value.
///
/// # Safety
/// As for [`array`], for both.
unsafe fn named<'a, T: 'a, U>(
    names: *const fw_string,
    values: *const T,
    count: usize,
    convert: impl Fn(&'a T) -> Result<U>,
) -> Result<Vec<(&'a str, U)>> {
    // SAFETY: the caller vouches for the arrays.
    let (names, values) = unsafe { (array(names, count, "the names")?, array(values, count, "their values")?) };
    names.iter().zip(values).map(|(name, value)| Ok((name.get("a name")?, convert(value)?))).collect()
}

/// Creates a sample file with a header of `count` names and types. The rest is as for `fw_record_writer_create`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_sample_writer_create(
    path: fw_string,
    names: *const fw_string,
    dtypes: *const fw_dtype,
    count: usize,
    compressor: fw_string,
    chunk_size: usize,
    writer: Option<&mut fw_handle>,
) -> fw_status {
    call(|| {
        // SAFETY: the caller vouches for the arrays.
        let header = unsafe { named(names, dtypes, count, |&code| dtype(code)) }?;
        let options = writer_options(compressor, chunk_size)?;
        create(writer, || SampleWriter::create(path_of(&path)?, header, options).map(Exclusive::new))
    })
}

/// Adds a sample: a tensor for each name of the header, in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_sample_writer_write_sample(
    writer: fw_handle,
    names: *const fw_string,
    tensors: *const fw_sample_tensor,
    count: usize,
) -> fw_status {
    turn::<SampleWriter>(writer, FW_DEFAULT_TIMEOUT, |writer| {
        // SAFETY: the caller vouches for the arrays.
        writer.write_sample(unsafe { named(names, tensors, count, fw_sample_tensor::get) }?)
    })
}

/// Writes the samples so far. Freeing the writer and `exit` do so too, but cannot report an error.
#[unsafe(no_mangle)]
pub extern "C" fn fw_sample_writer_flush(writer: fw_handle) -> fw_status {
    turn(writer, FW_DEFAULT_TIMEOUT, SampleWriter::flush)
}

/// Gives one record of a sample file as a batch of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_sample_parse(
    record: *const c_void,
    size: usize,
    batch: Option<&mut fw_handle>,
) -> fw_status {
    // SAFETY: the caller vouches for the bytes.
    call(|| create(batch, || Batch::of(&Sample::parse(unsafe { array(record.cast(), size, "the record") }?)?)))
}

/// Starts to read `count` sample files or globs, with `threads` decoders and up to `read_ahead` batches waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_feeder_open(
    files: *const fw_string,
    count: usize,
    batch_size: usize,
    epochs: u64,
    drop_last: bool,
    threads: usize,
    read_ahead: usize,
    feeder: Option<&mut fw_handle>,
) -> fw_status {
    let options = FeederOptions { batch_size, epochs, drop_last, threads, read_ahead };
    blocking(FW_DEFAULT_TIMEOUT, || {
        // SAFETY: the caller vouches for the array.
        create(feeder, || Feeder::open(unsafe { paths(files, count) }?, options).map(Exclusive::new))
    })
}

/// Gives the next batch, or 0 after the last.
#[unsafe(no_mangle)]
pub extern "C" fn fw_feeder_next(feeder: fw_handle, timeout: f64, batch: Option<&mut fw_handle>) -> fw_status {
    turn::<Feeder>(feeder, timeout, |feeder| create_if_any(batch, || feeder.next_batch()))
}

/// Gives a batch's number of samples, its epoch, and a blob that lists its names. The first two may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_batch_describe(
    batch: fw_handle,
    samples: Option<&mut usize>,
    epoch: Option<&mut u64>,
    names: Option<&mut fw_handle>,
) -> fw_status {
    call(|| {
        let batch = get::<Batch>(batch)?;
        give(samples, batch.len());
        give(epoch, batch.epoch());
        create(names, || Ok(Blob::list(batch.names())))
    })
}

/// Shows the samples' tensors of this name, stacked along a new first dimension, until the batch is freed.
#[unsafe(no_mangle)]
pub extern "C" fn fw_batch_get_tensor(
    batch: fw_handle,
    name: fw_string,
    tensor: Option<&mut fw_sample_tensor>,
) -> fw_status {
    call(|| {
        *required(tensor, "tensor")? = fw_sample_tensor::new(get::<Batch>(batch)?.get_tensor(name.get("the name")?)?);
        Ok(())
    })
}

/// Shows each sample's tensor of this name, whatever their shapes. `count` must be the number of samples.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_batch_ragged(
    batch: fw_handle,
    name: fw_string,
    tensors: *mut fw_sample_tensor,
    count: usize,
) -> fw_status {
    call(|| {
        let (batch, name) = (get::<Batch>(batch)?, name.get("the name")?);
        check_array(tensors, count, "tensors")?;
        if count != batch.len() {
            return Err(Error::LengthMismatch { name: name.into(), from: batch.len(), to: count });
        }
        for (index, tensor) in batch.ragged(name)?.into_iter().enumerate() {
            // SAFETY: the caller vouches for `count` places, and there are that many tensors.
            unsafe { tensors.add(index).write(fw_sample_tensor::new(tensor)) };
        }
        Ok(())
    })
}
