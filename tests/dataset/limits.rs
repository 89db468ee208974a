//! What is over a limit is refused without being allocated.
#![allow(unsafe_code, reason = "an allocator that measures")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Write;

use farwrite::train::dataset::{CHUNK_LIMIT, RecordReader, RecordWriter, WriterOptions};

use crate::support::assert_fails;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Measuring;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: it came from `System`.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

fn chunk(compressor: u32, claimed: usize, stored: &[u8]) -> Vec<u8> {
    let header = [0x0102_0304, crc32fast::hash(stored), compressor, claimed as u32, 1].map(u32::to_le_bytes);
    [header.as_flattened(), stored].concat()
}

#[track_caller]
fn assert_refused_cheaply(bytes: &[u8], limit: usize, words: &[&str]) {
    LARGEST.set(0);
    assert_fails(RecordReader::new(bytes, "bomb").chunk_limit(limit).next_record(), words);
    assert!(LARGEST.get() <= 8 << 20, "it allocated {} bytes", LARGEST.get());
}

#[test]
fn a_chunk_that_claims_too_much_is_not_allocated() {
    for claimed in [CHUNK_LIMIT + 1, u32::MAX as usize] {
        assert_refused_cheaply(&chunk(0, claimed, b""), usize::MAX, &["bomb", "byte 0", "limit of 268435456"]);
    }
    assert_refused_cheaply(&chunk(0, CHUNK_LIMIT, b"tiny"), usize::MAX, &["cut off after 4"]);
}

#[test]
fn a_chunk_that_inflates_to_too_much_is_not_allocated() {
    let zeros = vec![0; 1 << 20];
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut snappy = snap::write::FrameEncoder::new(Vec::new());
    gzip.write_all(&zeros).and(snappy.write_all(&zeros)).unwrap();
    for (code, mebibyte) in [(1, snappy.into_inner().unwrap()), (2, gzip.finish().unwrap())] {
        let stored = mebibyte.repeat(33);
        assert_refused_cheaply(&chunk(code, stored.len(), &stored), 32 << 20, &["inflates to more than the limit"]);
    }
}

#[test]
fn a_record_that_no_reader_would_take_is_refused_and_the_writer_goes_on() {
    let mut bytes = Vec::new();
    let mut writer = RecordWriter::new(&mut bytes, "memory", WriterOptions::default()).unwrap();
    assert_fails(writer.write(&vec![0; CHUNK_LIMIT - 3]), &["268435453 bytes", "limit of 268435452"]);
    writer.write(b"small").and_then(|()| writer.close()).unwrap();
    assert_eq!(RecordReader::new(&bytes[..], "memory").collect::<Vec<_>>(), [Ok(b"small".into())]);
}
