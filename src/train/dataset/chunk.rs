//! A RecordIO chunk: five little-endian words, then records that each follow their length, perhaps compressed.

use std::fmt;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::str::FromStr;

use crate::memory::heap;
use crate::train::disk::corrupt;
use crate::{Error, Result};

/// The most bytes that a chunk may hold, stored or inflated: 256 MiB. A record takes four more than its length.
pub const CHUNK_LIMIT: usize = 256 << 20;

pub(super) const HEADER: usize = 20;
pub(super) const PREFIX: usize = 4;
const MAGIC: u32 = 0x0102_0304;
/// A payload that inflates to more than this is measured before room is made for it.
const UNMEASURED: usize = 4 << 20;

/// How a chunk's records are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compressor {
    /// As they are. The fastest to read.
    #[default]
    None = 0,
    /// Framed snappy, which is PaddlePaddle's default.
    Snappy = 1,
    /// gzip: smaller and slower.
    Gzip = 2,
}

impl Compressor {
    const ALL: [Self; 3] = [Self::None, Self::Snappy, Self::Gzip];

    fn compress(self, payload: &[u8], mut out: impl Write) -> io::Result<()> {
        match self {
            Self::None => out.write_all(payload),
            Self::Snappy => {
                let mut encoder = snap::write::FrameEncoder::new(out);
                encoder.write_all(payload).and_then(|()| encoder.flush())
            }
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(payload).and_then(|()| encoder.try_finish())
            }
        }
    }

    fn inflater(self, stored: &[u8]) -> Box<dyn Read + '_> {
        match self {
            Self::None => Box::new(stored),
            Self::Snappy => Box::new(snap::read::FrameDecoder::new(stored)),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        }
    }

    /// Returns false if it inflates to more than `limit`.
    fn inflate(self, stored: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
        let (mut inflater, room) = (self.inflater(stored), out.capacity().max(UNMEASURED).min(limit));
        out.clear();
        inflater.by_ref().take(room as u64).read_to_end(out)?;
        let rest = io::copy(&mut inflater.take((limit - out.len()) as u64 + 1), &mut io::sink())? as usize;
        let total = out.len() + rest;
        if rest > 0 && total <= limit {
            out.clear();
            out.try_reserve_exact((total + total / 8).min(limit)).or_else(|_| out.try_reserve_exact(total))?;
            self.inflater(stored).read_to_end(out)?;
        }
        Ok(total <= limit)
    }
}

impl fmt::Display for Compressor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["none", "snappy", "gzip"][*self as usize])
    }
}

impl FromStr for Compressor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = Self::ALL.into_iter().find(|compressor| text.trim().eq_ignore_ascii_case(&compressor.to_string()));
        named
            .ok_or_else(|| Error::InvalidArgument(format!("{text:?} is not a compressor; they are none, snappy, gzip")))
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Header {
    checksum: u32,
    pub compressor: Compressor,
    pub stored: usize,
    pub records: u32,
}

/// Why bytes are not a chunk.
pub(super) enum Flaw {
    /// They end early.
    CutOff(String),
    Other(String),
}

impl Header {
    /// `bytes` is shorter than a header at the end of a file.
    pub fn parse(bytes: &[u8], limit: usize) -> Result<Self, Flaw> {
        let start = &bytes[..bytes.len().min(4)];
        if !MAGIC.to_le_bytes().starts_with(start) {
            return Err(Flaw::Other(format!(
                "no RecordIO chunk starts here: found \"{}\" where its magic number belongs",
                start.escape_ascii()
            )));
        }
        let &[_, checksum, compressor, stored, records] = bytes.as_chunks().0 else {
            return Err(Flaw::CutOff(format!("the chunk's header is cut off after {} of {HEADER} bytes", bytes.len())));
        };
        let [checksum, code, stored, records] = [checksum, compressor, stored, records].map(u32::from_le_bytes);
        let Some(&compressor) = Compressor::ALL.get(code as usize) else {
            return Err(Flaw::Other(format!("the chunk's compressor is {code}, not 0 (none), 1 (snappy) or 2 (gzip)")));
        };
        if stored as usize > limit {
            return Err(Flaw::Other(format!("the chunk claims {stored} bytes, over the limit of {limit}")));
        }
        Ok(Self { checksum, compressor, stored: stored as usize, records })
    }

    pub fn cut_off(&self, present: usize) -> Flaw {
        Flaw::CutOff(format!("the chunk is cut off after {present} of its {} bytes", self.stored))
    }
}

pub(super) fn no_room(file: &str, offset: u64) -> Error {
    Error::Exhausted(format!("cannot read the chunk at byte {offset} of {file}: out of memory"))
}

/// A chunk's stored bytes, which refuse to grow past the limit, or past the memory that there is.
struct Bounded<'a>(&'a mut Vec<u8>);

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > CHUNK_LIMIT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.try_reserve(bytes.len())?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The header and the stored bytes of the chunk of `payload`, which is `records` records with their lengths. If their
/// compressed form does not fit in `scratch`, they are stored as they are.
pub(super) fn encode<'a>(
    payload: &'a [u8],
    records: u32,
    compressor: Compressor,
    scratch: &'a mut Vec<u8>,
) -> ([u8; HEADER], &'a [u8]) {
    scratch.clear();
    let is_compressed = compressor != Compressor::None && compressor.compress(payload, Bounded(scratch)).is_ok();
    let (compressor, stored) = if is_compressed { (compressor, &scratch[..]) } else { (Compressor::None, payload) };
    let words = [MAGIC, crc32fast::hash(stored), compressor as u32, stored.len() as u32, records];
    (bytemuck::cast(words.map(u32::to_le)), stored)
}

/// A chunk as it lies in its file.
#[derive(Default)]
pub(super) struct Stored {
    pub offset: u64,
    pub header: Header,
    pub bytes: Vec<u8>,
}

/// The records of a chunk that has passed every check, and how many of them are left.
#[derive(Default)]
pub(super) struct Records {
    payload: Vec<u8>,
    position: usize,
    left: u32,
}

impl Records {
    /// Takes the records of `chunk`, and may leave its own old buffer there to be used again.
    pub fn load(&mut self, chunk: &mut Stored, limit: usize, file: &str) -> Result<()> {
        let (Header { checksum, compressor, records, .. }, offset) = (chunk.header, chunk.offset);
        let damage = |reason| corrupt(file, offset, reason);
        (self.position, self.left) = (0, 0);
        let actual = crc32fast::hash(&chunk.bytes);
        if actual != checksum {
            return Err(damage(format!(
                "the chunk's checksum is {actual:#010x}, but its header says {checksum:#010x}"
            )));
        }
        if compressor == Compressor::None {
            std::mem::swap(&mut self.payload, &mut chunk.bytes);
        } else {
            match compressor.inflate(&chunk.bytes, limit, &mut self.payload) {
                Ok(true) => {}
                Ok(false) => return Err(damage(format!("the chunk inflates to more than the limit of {limit} bytes"))),
                Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => return Err(no_room(file, offset)),
                Err(cause) => return Err(damage(format!("the chunk does not inflate as {compressor}: {cause}"))),
            }
        }
        // The checksum does not cover the count.
        let (mut found, mut position) = (0, 0);
        while position < self.payload.len() {
            position =
                self.at(position).ok_or_else(|| damage(format!("record {found} runs past the end of its chunk")))?.end;
            found += 1;
        }
        if found != records {
            return Err(damage(format!("the chunk holds {found} records, but its header says {records}")));
        }
        self.left = records;
        Ok(())
    }

    #[inline]
    fn at(&self, position: usize) -> Option<Range<usize>> {
        let (length, rest) = self.payload[position..].split_first_chunk()?;
        let (start, length) = (position + PREFIX, u32::from_le_bytes(*length) as usize);
        (length <= rest.len()).then(|| start..start + length)
    }

    #[inline]
    pub fn left(&self) -> u32 {
        self.left
    }

    #[inline]
    pub fn take(&mut self) -> Option<&[u8]> {
        let left = self.left.checked_sub(1)?;
        let record = self.at(self.position)?;
        (self.position, self.left) = (record.end, left);
        Some(&self.payload[record])
    }

    /// A record that there is no memory for stays.
    pub fn take_copy(&mut self) -> Result<Option<Vec<u8>>> {
        let copy = self.iter().next().map(heap::copy).transpose()?;
        self.take();
        Ok(copy)
    }

    /// Those that are left, without taking them.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let places = std::iter::successors(self.at(self.position), |previous| self.at(previous.end));
        places.take(self.left as usize).map(|place| &self.payload[place])
    }

    pub fn skip(&mut self, count: u64) {
        for _ in 0..count.min(self.left.into()) {
            self.take();
        }
    }

    /// Those that are left, each after its length.
    #[cfg(feature = "ffi")]
    pub fn rest(&self) -> &[u8] {
        if self.left == 0 { &[] } else { &self.payload[self.position..] }
    }
}
