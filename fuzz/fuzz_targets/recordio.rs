#![no_main]

use farwrite::Error;
use farwrite::train::dataset::{Compressor, RecordReader, RecordWriter, Sample, WriterOptions};

const LIMIT: usize = 1 << 16;

/// Whatever is read must be within the limit, and must survive being written and read again.
fn check(bytes: &[u8]) {
    let mut records = Vec::new();
    for record in RecordReader::new(bytes, "input").chunk_limit(LIMIT) {
        match record {
            Ok(record) => records.push(record),
            Err(Error::Corrupt { offset, .. }) => assert!(offset < bytes.len() as u64),
            Err(other) => panic!("{other}"),
        }
    }
    let mut copy = Vec::new();
    let compressor = if bytes.len().is_multiple_of(8) { Compressor::Snappy } else { Compressor::None };
    let mut writer = RecordWriter::new(&mut copy, "copy", WriterOptions::default().compressor(compressor)).unwrap();
    for record in &records {
        assert!(record.len() < LIMIT);
        writer.write(record).unwrap();
    }
    writer.close().unwrap();
    assert!(RecordReader::new(&copy[..], "copy").map(Result::unwrap).eq(records));
}

fn check_sample(record: &[u8]) {
    let Ok(sample) = Sample::parse(record) else { return };
    for (_, tensor) in sample.tensors() {
        assert_eq!(tensor.shape().iter().product::<usize>() * tensor.dtype().size(), tensor.bytes().len());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    check_sample(bytes);
    // A fuzzer seldom finds a checksum, so the input also goes behind a sound header.
    if let [compressor, records, payload @ ..] = bytes {
        let (checksum, size) = (crc32fast::hash(payload), payload.len() as u32);
        let header = [0x0102_0304, checksum, u32::from(compressor % 3), size, u32::from(*records)];
        check(&[header.map(u32::to_le_bytes).as_flattened(), payload].concat());
    }
});
