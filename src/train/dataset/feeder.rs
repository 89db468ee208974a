//! Batches from sample files, read ahead.
//!
//! One thread reads chunks and deals them to the decoders in turn. Another collects from the decoders in the same
//! turn and cuts batches, so the order is the files' own. Every hand-off is bounded, and a stage ends when its
//! neighbour does.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use super::chunk::{CHUNK_LIMIT, Records, Stored};
use super::reader::Chunks;
use super::sample::{Sample, Schema, describe, read_header};
use super::{Batch, Owner, check_range, files};
use crate::train::disk::corrupt;
use crate::train::threads::{SLICE, spawn};
use crate::{Config, Deadline, Error, Result};

/// What a [`Feeder`] gives, and how far it reads ahead.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct FeederOptions {
    /// Samples in a batch.
    pub batch_size: usize,
    /// How many times the files are read. Default: 1.
    pub epochs: u64,
    /// Whether to leave out an epoch's last batch if it is short. Default: false.
    pub drop_last: bool,
    /// Threads that check, inflate and parse chunks, up to 256. Default: 2.
    pub threads: usize,
    /// Finished batches that may wait for the trainer, up to 65,536. Default: 4.
    pub read_ahead: usize,
}

impl FeederOptions {
    /// The defaults, for batches of this size.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, epochs: 1, drop_last: false, threads: 2, read_ahead: 4 }
    }

    /// Sets the number of epochs.
    #[must_use]
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs, ..self }
    }

    /// Sets whether short batches are left out.
    #[must_use]
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }
}

/// What passes from stage to stage. `None` is the end of an epoch.
type Item<T> = Result<Option<T>>;

/// Reads sample files on background threads, and gives their samples in order, in batches.
///
/// A batch may span files, but not epochs. An error in a file comes after every sample before its chunk, and then
/// the feeder has ended, as it has after running out of memory. After a time-out or an interruption it can be asked
/// again.
///
/// ```
/// use farwrite::DType;
/// use farwrite::train::dataset::{Feeder, FeederOptions, SampleWriter, TensorRef, WriterOptions};
///
/// # let directory = tempfile::tempdir().unwrap();
/// # let path = directory.path().join("train.samples");
/// let mut writer = SampleWriter::create(&path, [("x", DType::F32)], WriterOptions::default())?;
/// for i in 0..5 {
///     writer.write_sample([("x", TensorRef::new(&[2], &[i as f32, 0.5]))])?;
/// }
/// writer.close()?;
///
/// let batches: Vec<_> = Feeder::open([&path], FeederOptions::new(4))?.collect::<Result<_, _>>()?;
/// assert_eq!(batches[0].get_tensor("x")?.shape(), [4, 2]);
/// assert_eq!(batches[1].values::<f32>("x")?, [4.0, 0.5]);
/// # Ok::<(), farwrite::Error>(())
/// ```
pub struct Feeder {
    /// `None` is sent after the last batch, so that a thread's death is not taken for the end.
    batches: Option<Receiver<Item<Batch>>>,
    timeout: Duration,
    owner: Owner,
}

impl Feeder {
    /// Checks that the files, given as paths or globs, all have the same header, and starts to read.
    pub fn open(files: impl IntoIterator<Item = impl AsRef<Path>>, options: FeederOptions) -> Result<Self> {
        check_range("the batch size", options.batch_size, u32::MAX as usize)?;
        check_range("the number of threads", options.threads, 256)?;
        check_range("the number of batches to read ahead", options.read_ahead, 1 << 16)?;
        let timeout = Config::default().with_env()?.timeout.unwrap_or(Config::DEFAULT_TIMEOUT);
        let paths = files::expand(files)?;
        let source = Source { schema: Arc::new(open_samples(&paths[0])?.1), paths };
        source.paths[1..].iter().try_for_each(|path| source.open(path).map(drop))?;

        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for _ in 0..options.threads {
            let ((input, chunks), (decoded, output)) = (sync_channel(1), sync_channel(1));
            let schema = source.schema.clone();
            spawn("farwrite-decode", move || decode_all(&chunks, &decoded, &schema))?;
            inputs.push(input);
            outputs.push(output);
        }
        let ((finished, batches), schema) = (sync_channel(options.read_ahead), source.schema.clone());
        spawn("farwrite-batch", move || _ = cut_batches(&outputs, &finished, &schema, options))?;
        spawn("farwrite-read", move || source.deal(&inputs, options.epochs))?;
        Ok(Self { batches: Some(batches), timeout, owner: Owner::here() })
    }

    /// The next batch, or `None` after the last.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let Some(batches) = &self.batches else { return Ok(None) };
        self.owner.check("feeder")?;
        let deadline = Deadline::after(self.timeout);
        let item = loop {
            match batches.recv_timeout(deadline.remaining().min(SLICE)) {
                Ok(item) => break item,
                Err(RecvTimeoutError::Timeout) => deadline.check(|| "a batch from the sample files".into())?,
                Err(RecvTimeoutError::Disconnected) => break Err(Error::Closed("a thread of the feeder died".into())),
            }
        };
        if !matches!(item, Ok(Some(_))) {
            self.batches = None;
        }
        item
    }
}

impl Iterator for Feeder {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the channel's lock.
        if self.owner.check("feeder").is_err() {
            std::mem::forget(self.batches.take());
        }
    }
}

impl fmt::Debug for Feeder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feeder").finish_non_exhaustive()
    }
}

fn open_samples(path: &Path) -> Result<(Chunks<File>, Schema)> {
    let mut chunks = Chunks::open(path)?;
    let missing = || corrupt(path.display(), 0, "this is not a sample file: it has no header of names and types");
    read_header(&mut chunks)?.map(|schema| (chunks, schema)).ok_or_else(missing)
}

struct Source {
    paths: Vec<PathBuf>,
    schema: Arc<Schema>,
}

impl Source {
    fn open(&self, path: &Path) -> Result<Chunks<File>> {
        let (chunks, schema) = open_samples(path)?;
        if schema == *self.schema {
            return Ok(chunks);
        }
        let (first, expected, found) = (self.paths[0].display(), describe(&*self.schema), describe(&schema));
        Err(Error::InvalidArgument(format!("{} holds {found}, but {first} holds {expected}", chunks.name)))
    }

    fn deal(&self, decoders: &[SyncSender<Item<(String, Stored)>>], epochs: u64) {
        let mut turns = decoders.iter().cycle();
        let mut send = |item| turns.next().is_some_and(|decoder| decoder.send(item).is_ok());
        for _ in 0..epochs {
            match self.read_epoch(|chunk| send(Ok(Some(chunk)))) {
                Ok(true) if send(Ok(None)) => {}
                Ok(_) => return,
                Err(error) => {
                    send(Err(error));
                    return;
                }
            }
        }
    }

    /// Returns false as soon as `send` does.
    fn read_epoch(&self, mut send: impl FnMut((String, Stored)) -> bool) -> Result<bool> {
        for path in &self.paths {
            let (mut chunks, mut chunk) = (self.open(path)?, Stored::default());
            while chunks.read(&mut chunk)? {
                // The next chunk is probably as large. If there is no room for that, reading it says so.
                let mut next = Stored::default();
                let _ = next.bytes.try_reserve_exact(chunk.bytes.len());
                if !send((chunks.name.clone(), std::mem::replace(&mut chunk, next))) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

fn decode_all(chunks: &Receiver<Item<(String, Stored)>>, decoded: &SyncSender<Item<Batch>>, schema: &Arc<Schema>) {
    let mut records = Records::default();
    let mut decode = |(name, mut chunk): (String, Stored)| {
        records.load(&mut chunk, CHUNK_LIMIT, &name)?;
        parse_samples(&records, schema, |reason| corrupt(&name, chunk.offset, reason))
    };
    let _ =
        chunks.iter().try_for_each(|item| decoded.send(item.and_then(|chunk| chunk.map(&mut decode).transpose())).ok());
}

fn parse_samples(records: &Records, schema: &Arc<Schema>, damage: impl Fn(String) -> Error) -> Result<Batch> {
    let (mut samples, mut sample) = (Batch::new(schema, 0), Sample::default());
    for (index, record) in records.iter().enumerate() {
        sample
            .advance(record, schema)
            .map_err(|reason| damage(format!("record {index} of the chunk is no sample: {reason}")))?;
        // Files that were joined end to end have further headers.
        if !sample.is_header() {
            samples.push(&sample)?;
        }
    }
    Ok(samples)
}

fn cut_batches(
    decoders: &[Receiver<Item<Batch>>],
    finished: &SyncSender<Item<Batch>>,
    schema: &Arc<Schema>,
    options: FeederOptions,
) -> Option<()> {
    let mut turns = decoders.iter().cycle();
    for epoch in 0..options.epochs {
        let (mut batch, mut is_barren) = (Batch::new(schema, epoch), true);
        let ending = loop {
            let samples = match turns.next()?.recv().ok()? {
                Ok(Some(samples)) => samples,
                ending => break ending,
            };
            let mut taken = 0;
            while taken < samples.len() {
                let count = (options.batch_size - batch.len()).min(samples.len() - taken);
                if let Err(error) = batch.extend(&samples, taken..taken + count) {
                    return finished.send(Err(error)).ok();
                }
                taken += count;
                if batch.len() == options.batch_size {
                    is_barren = false;
                    finished.send(Ok(Some(std::mem::replace(&mut batch, Batch::new(schema, epoch))))).ok()?;
                }
            }
        };
        if batch.len() > 0 && !options.drop_last {
            is_barren = false;
            finished.send(Ok(Some(batch))).ok()?;
        }
        // If this epoch gave nothing, so would the rest, and nothing would tell us that the trainer has gone.
        if ending.is_err() || is_barren {
            return finished.send(ending).ok();
        }
    }
    finished.send(Ok(None)).ok()
}
