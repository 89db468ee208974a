//! Sample files and the feeder.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use farwrite::train::dataset::{
    Batch, Feeder, FeederOptions, RecordReader, RecordWriter, Sample, SampleWriter, TensorRef, WriterOptions,
};
use farwrite::{DType, Result};
use tempfile::TempDir;

use crate::recordio::COMPRESSORS;
use crate::support::{assert_fails, client, fixture, master_with, numbers, scratch};

const HEADER: [(&str, DType); 3] = [("image", DType::F32), ("label", DType::I64), ("词", DType::U8)];

/// Sample i has a 2x2 image of i/2, the label i, and i mod 3 bytes of text.
fn write(path: &Path, labels: Range<i64>, options: WriterOptions) {
    let mut writer = SampleWriter::create(path, HEADER, options).unwrap();
    for i in labels {
        let (image, label, length) = ([i as f32 / 2.0; 4], [i], [i as usize % 3]);
        let text = TensorRef::new(&length, &b"ab"[..length[0]]);
        let sample = [("label", TensorRef::new(&[], &label)), ("词", text), ("image", TensorRef::new(&[2, 2], &image))];
        writer.write_sample(sample).unwrap();
    }
    writer.close().unwrap();
}

fn samples(directory: &TempDir, name: &str, labels: Range<i64>) -> PathBuf {
    let path = directory.path().join(name);
    let compressor = COMPRESSORS[labels.start as usize % 3];
    write(&path, labels, WriterOptions::default().chunk_size(700).compressor(compressor));
    path
}

fn labels(feeder: Result<Feeder>) -> Vec<(u64, Vec<i64>)> {
    feeder.unwrap().map(Result::unwrap).map(|batch| (batch.epoch(), batch.values("label").unwrap().into())).collect()
}

fn assert_is_3_4_5(batch: &Batch) {
    assert_eq!((batch.len(), batch.names().collect::<Vec<_>>()), (3, vec!["image", "label", "词"]));
    assert_eq!(batch.get_tensor("label").unwrap(), TensorRef::new(&[3], &[3i64, 4, 5]));
    assert_eq!(
        batch.get_tensor("image").unwrap(),
        TensorRef::new(&[3, 2, 2], [[1.5f32; 4], [2.0; 4], [2.5; 4]].as_flattened())
    );
    let texts = [TensorRef::new(&[0], b""), TensorRef::new(&[1], b"a"), TensorRef::new(&[2], b"ab")];
    assert_eq!(batch.ragged("词").unwrap(), texts);
}

#[test]
fn tensors_are_taken_by_name_from_a_file_of_version_1() {
    let batch = Feeder::open([fixture("samples-v1.recordio")], FeederOptions::new(3)).unwrap().nth(1).unwrap().unwrap();
    assert_is_3_4_5(&batch);
    assert_fails(batch.get_tensor("词"), &["cannot be stacked", "[0] and [1]", "ragged"]);
    assert_fails(batch.get_tensor("lable"), &["\"lable\"", "\"label\""]);
    assert_fails(batch.values::<f64>("image"), &["\"image\" holds float32, not float64"]);
}

#[test]
fn batches_keep_the_order_span_files_and_keep_each_epochs_short_one() {
    let directory = scratch();
    for (name, range) in [("a.samples", 0..4), ("b.samples", 4..4), ("c.samples", 4..50), ("d.samples", 50..103)] {
        samples(&directory, name, range);
    }
    let (glob, all) = (directory.path().join("*.samples"), Vec::from_iter(0..103));
    assert_is_3_4_5(&Feeder::open([&glob], FeederOptions::new(3)).unwrap().nth(1).unwrap().unwrap());
    for (batch_size, threads, drop_last) in
        [(10, 1, false), (10, 5, true), (1, 2, true), (200, 3, false), (200, 2, true)]
    {
        let mut options = FeederOptions::new(batch_size).epochs(2).drop_last(drop_last);
        options.threads = threads;
        let kept = all.chunks(batch_size).filter(|batch| !drop_last || batch.len() == batch_size);
        let expected: Vec<_> = (0..2).flat_map(|epoch| kept.clone().map(move |batch| (epoch, batch.into()))).collect();
        assert_eq!(labels(Feeder::open([&glob], options)), expected);
    }
    assert_eq!(labels(Feeder::open([&glob], FeederOptions::new(1).epochs(0))), []);
    assert_eq!(labels(Feeder::open([directory.path().join("b.samples")], FeederOptions::new(1).epochs(u64::MAX))), []);
}

#[test]
fn every_type_is_stored_as_plain_safetensors() {
    let directory = scratch();
    let (path, lacking) = (directory.path().join("types"), [DType::Bytes, DType::F4E2M1x2, DType::C32, DType::C128]);
    for dtype in lacking {
        let refusal = SampleWriter::create(&path, [("x", dtype)], WriterOptions::default()).unwrap_err();
        assert!(refusal.to_string().contains(&format!("cannot be stored as {dtype}")), "{refusal}");
    }
    let types: &Vec<_> = &DType::ALL.iter().copied().filter(|dtype| !lacking.contains(dtype)).collect();
    let tensor = |dtype: DType| TensorRef::from_bytes(dtype, &[1], &[1, 2, 3, 4, 5, 6, 7, 8][..dtype.size()]);
    let header = types.iter().map(|&dtype| (dtype.name(), dtype));
    let mut writer = SampleWriter::create(&path, header, WriterOptions::default()).unwrap();
    writer
        .write_sample(types.iter().map(|&dtype| (dtype.name(), tensor(dtype))))
        .and_then(|()| writer.close())
        .unwrap();
    let record = RecordReader::open(&path).unwrap().nth(1).unwrap().unwrap();
    let (theirs, ours) = (safetensors::SafeTensors::deserialize(&record).unwrap(), Sample::parse(&record).unwrap());
    for &dtype in types {
        let view = theirs.tensor(dtype.name()).unwrap();
        assert_eq!((view.dtype().to_string().parse(), view.data()), (Ok(dtype), tensor(dtype).bytes()));
        assert_eq!(ours.get_tensor(dtype.name()), Ok(tensor(dtype)));
    }
}

#[test]
fn the_feeder_reads_only_a_little_ahead_and_gives_all_that_precedes_an_error() {
    let directory = scratch();
    let path = directory.path().join("long");
    write(&path, 0..100, WriterOptions::default().chunk_size(1));
    let mut feeder = Feeder::open([&path], FeederOptions::new(2)).unwrap();
    assert_eq!(feeder.by_ref().take(30).count(), 30);
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"!", file.metadata().unwrap().len() - 1).unwrap();
    let mut rest: Vec<_> = feeder.collect();
    assert_fails(rest.pop().unwrap(), &["long", "at byte", "checksum"]);
    assert_eq!(rest.iter().map(|batch| batch.as_ref().unwrap().len()).sum::<usize>(), 39);
}

#[test]
fn a_sample_that_does_not_fit_the_header_is_refused_and_the_writer_goes_on() {
    let directory = scratch();
    let (path, options) = (directory.path().join("file"), WriterOptions::default());
    let mut writer = SampleWriter::create(&path, [("label", DType::I64)], options).unwrap();
    let good = TensorRef::new(&[], &[7i64]);
    assert_fails(writer.write_sample([("label", good), ("other", good)]), &["no tensor \"other\""]);
    assert_fails(writer.write_sample([("label", good); 0]), &["lacks \"label\""]);
    assert_fails(writer.write_sample([("label", good); 2]), &["twice"]);
    assert_fails(writer.write_sample([("label", TensorRef::new(&[], &[7u64]))]), &["int64, not uint64"]);
    assert_fails(writer.write_sample([("label", TensorRef::new(&[2], &[7i64]))]), &["8 bytes", "[2]"]);
    assert_fails(writer.write_sample([("label", TensorRef::new(&[usize::MAX; 2], &[7i64]))]), &["8 bytes"]);
    writer.write_sample([("label", good)]).and_then(|()| writer.close()).unwrap();

    assert_fails(SampleWriter::create(&path, [("a", DType::U8); 2], options), &["\"a\" twice"]);
    assert_fails(SampleWriter::create(&path, [("a", DType::U8); 0], options), &["number of names"]);
    assert_fails(SampleWriter::create(&path, [("__metadata__", DType::U8)], options), &["__metadata__"]);
    assert_fails(SampleWriter::create(&path, [("a", DType::Bytes)], options), &["use uint8"]);
    assert_eq!(labels(Feeder::open([&path], FeederOptions::new(5))), [(0, vec![7])]);
}

#[test]
fn a_file_that_cannot_be_fed_is_named() {
    let directory = scratch();
    let (good, odd) = (samples(&directory, "good", 0..3), directory.path().join("odd"));
    let open = |path: &Path| Feeder::open([&good, path], FeederOptions::new(100));
    assert_fails(open(&directory.path().join("*.absent")), &["no file matches", "*.absent"]);
    assert_fails(open(&numbers(&directory, "plain", 0..3)), &["plain", "not a sample file"]);
    SampleWriter::create(&odd, [("x", DType::F16)], WriterOptions::default()).unwrap();
    assert_fails(open(&odd), &["odd holds {\"x\": float16}", "good holds"]);
    assert_fails(Feeder::open([&good], FeederOptions::new(0)), &["batch size"]);

    let header = RecordReader::open(&good).unwrap().next().unwrap().unwrap();
    let rewrite = |records: &[&[u8]]| {
        let mut writer = RecordWriter::create(&odd, WriterOptions::default().chunk_size(1)).unwrap();
        records.iter().for_each(|record| writer.write(record).unwrap());
    };
    rewrite(&[&header, b"junk"]);
    assert_fails(open(&odd).unwrap().last().unwrap(), &["odd", "at byte", "no sample"]);
    let mut newer = header.clone();
    newer[header.windows(13).position(|text| text == b"\"version\":\"1\"").unwrap() + 11] = b'2';
    rewrite(&[&newer]);
    assert_fails(open(&odd), &["odd", "version \"2\"", "reads version 1"]);
}

#[test]
fn a_master_hands_out_samples_without_their_header() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let mut client = client(master.address());
    client.set_dataset([samples(&directory, "a", 0..10), samples(&directory, "b", 10..20)]).unwrap();
    let label = |record: Vec<u8>| Sample::parse(&record)?.get_tensor("label")?.to_vec::<i64>();
    let labels: Vec<_> = client.next_pass().flat_map(|record| record.and_then(label).unwrap()).collect();
    assert_eq!(labels, Vec::from_iter(0..20));
}

#[test]
fn a_master_delivers_no_header_of_files_that_were_joined() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let parts =
        [0..7, 7..7, 7..8, 9..10, 10..30].map(|labels| std::fs::read(samples(&directory, "part", labels)).unwrap());
    let joined = directory.path().join("joined");
    std::fs::write(&joined, parts.concat()).unwrap();
    let mut trainer = client(master.address());
    trainer.set_dataset([joined]).unwrap();
    let label = |record: Result<Vec<u8>>| Sample::parse(&record?)?.get_tensor("label")?.to_vec::<i64>();
    let labels: Vec<_> = trainer.pass(0).map(|record| label(record).unwrap()[0]).collect();
    assert_eq!(labels, (0..8).chain(9..30).collect::<Vec<_>>());
}
