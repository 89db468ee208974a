//! Record files, sample files, and the master that shares them out among trainers.
//!
//! - [`RecordReader`] and [`RecordWriter`] speak PaddlePaddle's RecordIO.
//! - A [`SampleWriter`] puts named tensors in such a file, and a [`Feeder`] turns those files into [`Batch`]es.
//! - A [`Master`] leases parts of the files to each [`MasterClient`], and leases them again when a trainer dies.
//!
//! ```
//! use farwrite::train::dataset::{Master, MasterClient, MasterOptions, RecordWriter, WriterOptions};
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("train.recordio");
//! let mut writer = RecordWriter::create(&path, WriterOptions::default())?;
//! writer.write(b"one")?;
//! writer.write(b"two")?;
//! writer.close()?;
//!
//! let master = Master::start("127.0.0.1:0", MasterOptions::default())?;
//! let mut client = MasterClient::connect(master.address())?;
//! client.set_dataset([&path])?;
//! for number in 0..3 {
//!     let records: Vec<_> = client.pass(number).collect::<Result<_, _>>()?;
//!     assert_eq!(records, [b"one", b"two"]);
//! }
//! # Ok::<(), farwrite::Error>(())
//! ```

mod batch;
mod chunk;
mod feeder;
mod files;
mod master;
mod reader;
mod sample;
mod writer;

pub use batch::Batch;
pub use chunk::{CHUNK_LIMIT, Compressor};
pub use feeder::{Feeder, FeederOptions};
pub use master::{
    DroppedTask, Lease, Master, MasterClient, MasterOptions, MasterStatus, Outcome, Pass, Storage, TaskQueue,
};
pub use reader::RecordReader;
pub use sample::{Sample, SampleWriter, TensorRef};
pub use writer::{RecordWriter, WriterOptions};

use crate::{Error, Result};

fn check_range(what: &str, value: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("{what} must be from 1 to {most}, not {value}")))
}

/// The process that made a value. A forked child has none of its threads, and shares its file offsets.
#[derive(Debug, Clone, Copy)]
struct Owner(u32);

impl Owner {
    fn here() -> Self {
        Self(std::process::id())
    }

    fn check(self, what: &str) -> Result<()> {
        if self.0 == std::process::id() {
            return Ok(());
        }
        Err(Error::Closed(format!("this {what} belongs to the process that this one was forked from; make a new one")))
    }
}
