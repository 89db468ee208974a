//! How fast one trainer reads, against `read(2)` on the same file, and what a lease costs as the tasks grow.
//!
//! `cargo bench --bench dataset`. Each figure is the median of five rounds, and the files go in `TMPDIR`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use farwrite::train::dataset::{
    Feeder, FeederOptions, Master, MasterClient, MasterOptions, Outcome, RecordReader, RecordWriter, SampleWriter,
    Storage, TaskQueue, TensorRef, WriterOptions,
};
use farwrite::{DType, Result};

const RECORDS: u64 = 1 << 19;
const WORDS: usize = 128;

fn median_seconds(mut round: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = || {
        let start = Instant::now();
        round().map(|()| start.elapsed())
    };
    let mut times = (0..5).map(|_| time()).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[2].as_secs_f64())
}

/// Checks that it is given every word of every record, in order.
#[derive(Default)]
struct Check(u64);

impl Check {
    fn next(&mut self, record: &[u8]) {
        let words = record.as_chunks::<8>().0;
        let difference = words.iter().fold(0, |difference, word| difference | (u64::from_ne_bytes(*word) ^ self.0));
        assert!(words.len() == WORDS && difference == 0);
        self.0 += 1;
    }

    fn all(body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut check = Self::default();
        body(&mut check).map(|()| assert_eq!(check.0, RECORDS))
    }
}

fn serve(file: &Path, storage: Storage, chunks_per_task: usize) -> Result<(MasterClient, Master)> {
    let mut options = MasterOptions::default();
    (options.storage, options.chunks_per_task) = (storage, chunks_per_task);
    let master = Master::start("127.0.0.1:0", options)?;
    let mut client = MasterClient::connect(master.address())?;
    client.set_dataset([file]).map(|_| (client, master))
}

fn storages(directory: &Path, name: &str) -> [(&'static str, Storage); 2] {
    [("memory", Storage::Memory), ("directory", Storage::Directory(directory.join(name)))]
}

fn reading(directory: &Path) -> Result<()> {
    let (records, samples) = (directory.join("records"), directory.join("samples"));
    let mut record_writer = RecordWriter::create(&records, WriterOptions::default())?;
    let mut sample_writer = SampleWriter::create(&samples, [("x", DType::U64)], WriterOptions::default())?;
    for words in (0..RECORDS).map(|index| [index; WORDS]) {
        record_writer.write(bytemuck::cast_slice(&words))?;
        sample_writer.write_sample([("x", TensorRef::new(&[WORDS], &words))])?;
    }
    record_writer.close().and(sample_writer.close())?;
    // Or their write-back would be measured too.
    [&records, &samples].iter().for_each(|path| File::open(path).and_then(|file| file.sync_all()).unwrap());

    let mut buffer = vec![0; 1 << 20];
    let plain = median_seconds(|| {
        let mut file = File::open(&records).unwrap();
        while file.read(&mut buffer).unwrap() > 0 {}
        Ok(())
    })?;
    let show = |name: &str, seconds: f64| {
        let rate = (RECORDS as usize * WORDS * 8) as f64 / seconds / 1e9;
        println!("{name:<40} {rate:5.2} GB/s  {:.2} of read(2)", plain / seconds);
    };
    show("read(2), unchecked", plain);
    let read = |check: &mut Check| {
        let mut reader = RecordReader::open(&records)?;
        while let Some(record) = reader.next_record()? {
            check.next(record);
        }
        Ok(())
    };
    show("RecordReader", median_seconds(|| Check::all(read))?);
    for (name, storage) in storages(directory, "state") {
        let (mut client, _master) = serve(&records, storage, 10)?;
        let mut read = |check: &mut Check| {
            let mut pass = client.next_pass();
            while let Some(record) = pass.next_record()? {
                check.next(record);
            }
            Ok(())
        };
        show(&format!("MasterClient, state in {name}"), median_seconds(|| Check::all(&mut read))?);
    }
    let feed = |check: &mut Check| {
        Feeder::open([&samples], FeederOptions::new(256))?.try_for_each(|batch| {
            batch?.get_tensor("x")?.bytes().chunks(WORDS * 8).for_each(|sample| check.next(sample));
            Ok(())
        })
    };
    show("Feeder, batches of 256", median_seconds(|| Check::all(feed))?);
    Ok(())
}

fn leasing(directory: &Path, tasks: u32) -> Result<()> {
    let show = |name: &str, leases: u32, seconds: f64| {
        println!("{:<40} {:8.3} us a lease", format!("{tasks} tasks, {name}"), seconds * 1e6 / f64::from(leases));
    };
    let mut queue = TaskQueue::new(tasks, 3);
    let rules = median_seconds(|| {
        for index in 0..1_000_000 {
            let lease = queue.lease(Duration::ZERO).unwrap();
            assert_eq!((lease.task, queue.report(lease.id, Outcome::Done)), (index % tasks, None));
        }
        Ok(())
    });
    show("the rules alone", 1_000_000, rules?);

    let path = directory.join(tasks.to_string());
    let mut writer = RecordWriter::create(&path, WriterOptions::default().chunk_size(1))?;
    (0..tasks).try_for_each(|task| writer.write(&task.to_le_bytes())).and_then(|()| writer.close())?;
    for (name, storage) in storages(directory, &format!("state of {tasks}")) {
        let (mut client, _master) = serve(&path, storage, 1)?;
        let mut expected = (0..tasks).cycle();
        let seconds = median_seconds(|| {
            for task in expected.by_ref().take(2000) {
                let record = client.next_pass().next().or_else(|| client.next_pass().next());
                assert_eq!(record.unwrap()?, task.to_le_bytes());
            }
            Ok(())
        });
        show(&format!("state in {name}"), 2000, seconds?);
    }
    Ok(())
}

fn main() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    reading(directory.path())?;
    [1000, 10_000, 100_000].into_iter().try_for_each(|tasks| leasing(directory.path(), tasks))
}
