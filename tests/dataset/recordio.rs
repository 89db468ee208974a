//! The reader and the writer.

use farwrite::train::dataset::{Compressor, RecordReader, RecordWriter, WriterOptions};
use farwrite::{Error, Result};
use proptest::prelude::*;

use crate::support::{CHUNK, assert_fails, edit, fixture, numbers, read, scratch};

pub const COMPRESSORS: [Compressor; 3] = [Compressor::None, Compressor::Snappy, Compressor::Gzip];

fn encode(records: &[Vec<u8>], options: WriterOptions) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = RecordWriter::new(&mut bytes, "memory", options).unwrap();
    records.iter().for_each(|record| writer.write(record).unwrap());
    writer.close().unwrap();
    bytes
}

fn decode(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    RecordReader::new(bytes, "memory").collect()
}

fn paddles_records() -> Vec<Vec<u8>> {
    (0..1000).map(|i| format!("record {i};").repeat(i % 7).into_bytes()).collect()
}

#[test]
fn paddles_own_file_is_read() {
    let records: Result<Vec<_>> = RecordReader::open(fixture("paddle.recordio")).unwrap().collect();
    assert_eq!(records.unwrap(), paddles_records());
}

#[test]
fn a_chunk_is_laid_out_as_paddle_reads_it() {
    let payload = b"\x02\0\0\0hi\0\0\0\0";
    let header = [0x0102_0304, crc32fast::hash(payload), 0, 10, 2].map(u32::to_le_bytes);
    assert_eq!(encode(&[b"hi".into(), vec![]], WriterOptions::default()), [header.as_flattened(), payload].concat());
    for (compressor, start) in [(Compressor::Snappy, &b"\xff\x06\0\0sNaPpY"[..]), (Compressor::Gzip, b"\x1f\x8b")] {
        let bytes = encode(&paddles_records(), WriterOptions::default().compressor(compressor));
        assert!(bytes[8] == compressor as u8 && bytes[20..].starts_with(start) && bytes.len() < 10_000);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn records_come_back_as_written(
        records in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..100), 0..20),
        compressor in prop::sample::select(&COMPRESSORS[..]),
        chunk_size in 1..400usize,
    ) {
        let bytes = encode(&records, WriterOptions::default().compressor(compressor).chunk_size(chunk_size));
        prop_assert_eq!(decode(&bytes).unwrap(), records);
    }
}

#[test]
fn a_record_much_larger_than_a_chunk_comes_back() {
    let records = [b"before".into(), b"0123456789abcdef".repeat(300_000), b"after".into()];
    for compressor in COMPRESSORS {
        assert!(decode(&encode(&records, WriterOptions::default().compressor(compressor))).unwrap() == records);
    }
}

#[test]
fn every_flipped_bit_and_every_cut_is_an_error_at_its_chunk() {
    for compressor in COMPRESSORS {
        let options = WriterOptions::default().compressor(compressor);
        let [first, second] = [b"first", b"other"].map(|record| encode(&[record.into(), vec![]], options));
        let check = |damaged: &[u8]| {
            let bytes = [&first, damaged].concat();
            let outcomes: Vec<_> = RecordReader::new(&bytes[..], "the name").collect();
            let [Ok(_), Ok(_), Err(Error::Corrupt { path, offset, .. })] = &outcomes[..] else {
                panic!("{outcomes:?}")
            };
            assert_eq!((path.as_str(), *offset), ("the name", first.len() as u64));
        };
        (1..second.len()).for_each(|len| check(&second[..len]));
        for bit in 0..second.len() * 8 {
            let mut flipped = second.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            check(&flipped);
        }
    }
}

#[test]
fn errors_name_the_file_the_offset_and_the_cause() {
    let directory = scratch();
    let check = |damage: fn(&mut Vec<u8>), words: [&str; 2]| {
        let path = numbers(&directory, "my file", 0..15);
        edit(&path, damage);
        let mut reader = RecordReader::open(&path).unwrap();
        assert_fails(reader.by_ref().collect::<Result<Vec<_>>>(), &[path.to_str().unwrap(), words[0], words[1]]);
        assert_fails(reader.next_record(), &words);
    };
    check(|bytes| bytes[CHUNK as usize + 30] ^= 1, ["byte 60", "checksum"]);
    check(|bytes| bytes.truncate(170), ["byte 120", "cut off after 30 of its 40 bytes"]);
    check(|bytes| *bytes = b"id,label\n".into(), ["byte 0", "no RecordIO chunk starts here: found \"id,l\""]);
    check(|bytes| bytes[8] = 7, ["byte 0", "compressor is 7"]);
    assert_fails(RecordReader::open(directory.path().join("absent")), &["absent", "No such file"]);
    assert_fails(RecordReader::open(directory.path()), &["données [数据]", "directory"]);
    assert_fails(RecordWriter::create(directory.path().join("no/file"), WriterOptions::default()), &["no/file"]);
}

#[test]
fn an_empty_file_has_no_records_and_a_dropped_writer_loses_none() {
    let directory = scratch();
    let path = numbers(&directory, "file", 0..0);
    assert_eq!(RecordReader::open(&path).unwrap().count(), 0);
    RecordWriter::create(&path, WriterOptions::default()).unwrap().write(&7u32.to_le_bytes()).unwrap();
    assert_eq!(read(RecordReader::open(&path).unwrap()), [7]);
}

#[test]
fn a_failed_write_is_reported_by_every_later_call() {
    let mut room = [0; 30];
    let mut writer = RecordWriter::new(&mut room[..], "small", WriterOptions::default()).unwrap();
    writer.write(&[0; 100]).unwrap();
    assert_fails(writer.flush(), &["cannot write small"]);
    assert_fails(writer.write(b""), &["cannot write small"]);
    assert_fails(writer.close(), &["cannot write small"]);
}
