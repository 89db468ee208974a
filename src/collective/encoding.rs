//! Gradient compression with error feedback: which entries are sent, and how they are written down.
//!
//! A message is 32-bit words: the encoding, the vector's length, and then either every value, or an index and a value
//! for each entry that is sent.

use crate::memory::heap;
use crate::{Error, Receiver, Result, Sender};

/// The words before a message's entries.
const HEADER: usize = 2;
const DENSE: u32 = u32::from_le_bytes(*b"fwd1");
const SPARSE: u32 = u32::from_le_bytes(*b"fws1");
/// The search for the top entries first sorts them into classes by this many leading bits.
const CLASS_BITS: u32 = 12;

/// Which entries of a compressed channel's rests a write sends. NaN and infinity are always sent.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Threshold {
    /// All of them.
    None,
    /// Those whose magnitude is above this.
    Constant(f32),
    /// This fraction, from 0 to 1, with the largest magnitudes. The count is rounded to the nearest, but is at least
    /// one unless the fraction is 0. Of equal entries the first are sent.
    TopK(f32),
}

impl Threshold {
    pub(crate) fn checked(self) -> Result<Self> {
        match self {
            Self::None | Self::Constant(0.0..) | Self::TopK(0.0..=1.0) => Ok(self),
            Self::Constant(limit) => Err(format!("a constant threshold is 0 or more, not {limit}")),
            Self::TopK(fraction) => Err(format!("a top-k threshold is a fraction from 0 to 1, not {fraction}")),
        }
        .map_err(Error::InvalidArgument)
    }
}

/// The capacity, in words, of a channel for vectors of up to `len` elements.
pub(crate) fn words(len: usize) -> Result<usize> {
    let too_long = |_| Error::InvalidArgument(format!("a compressed channel takes {} elements, not {len}", u32::MAX));
    u32::try_from(len).map(|_| len + HEADER).map_err(too_long)
}

/// Restates in elements an error that counts words.
pub(crate) fn in_elements(error: Error) -> Error {
    match error {
        Error::CapacityMismatch { name, actual, requested } => {
            Error::CapacityMismatch { name, actual: actual.saturating_sub(HEADER), requested: requested - HEADER }
        }
        other => other,
    }
}

/// Orders entries by magnitude, with NaN above infinity, and then the earlier above the later.
#[inline]
fn key(value: f32, index: usize) -> u64 {
    u64::from(value.abs().to_bits()) << 33 | u64::from(!(index as u32))
}

/// The least key whose magnitude is above `limit`.
fn above(limit: f32) -> u64 {
    u64::from(limit.min(f32::MAX).abs().to_bits() + 1) << 33
}

/// What has been written and not yet sent.
pub(crate) struct Rests {
    values: Vec<f32>,
    /// The length of the longest vector written.
    used: usize,
    candidates: Vec<u64>,
}

impl Rests {
    pub fn new(capacity: usize) -> Result<Self> {
        words(capacity)?;
        let exhausted = |()| Error::Exhausted(format!("no memory for the rests of {capacity} elements"));
        let values = bytemuck::allocation::try_zeroed_vec(capacity).map_err(exhausted)?;
        Ok(Self { values, used: 0, candidates: Vec::new() })
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn reset(&mut self) {
        self.values[..self.used].fill(0.0);
    }

    /// Adds `vector`, sends what passes `threshold`, and returns the message's bytes. After an error nothing has
    /// changed.
    pub fn write(&mut self, tx: &mut Sender<u32>, vector: &[f32], threshold: Threshold) -> Result<usize> {
        let (len, capacity) = (vector.len(), self.values.len());
        let rests = self.values.get_mut(..len).ok_or(Error::MessageTooLarge { len, capacity })?;
        let sums = rests.iter().zip(vector).map(|(rest, value)| rest + value);
        let least = match threshold {
            Threshold::None => above(0.0),
            Threshold::Constant(limit) => above(limit),
            Threshold::TopK(0.0) => above(f32::MAX),
            Threshold::TopK(fraction) => {
                let count = ((f64::from(fraction) * len as f64).round() as usize).max(1);
                top(sums.clone(), count, &mut self.candidates)?.clamp(above(0.0), above(f32::MAX))
            }
        };
        let bytes = send(tx, sums, least)?;
        for (index, (rest, value)) in rests.iter_mut().zip(vector).enumerate() {
            let sum = *rest + value;
            *rest = if key(sum, index) >= least { 0.0 } else { sum };
        }
        self.used = self.used.max(len);
        Ok(bytes)
    }

    /// Sends all that is left, as one message as long as the longest vector written.
    pub fn flush(&mut self, tx: &mut Sender<u32>) -> Result<usize> {
        let sent = send(tx, self.values[..self.used].iter().copied(), above(0.0))?;
        self.reset();
        Ok(sent)
    }
}

/// The `count`th greatest key, or 0 if there are fewer that are not zero.
fn top(values: impl Iterator<Item = f32> + Clone, mut count: usize, candidates: &mut Vec<u64>) -> Result<u64> {
    let class = |value: f32| (value.abs().to_bits() >> (31 - CLASS_BITS)) as usize;
    let mut sizes = [0u32; 1 << CLASS_BITS];
    values.clone().for_each(|value| sizes[class(value)] += 1);
    let mut border = sizes.len() - 1;
    while border > 0 && count > sizes[border] as usize {
        count -= sizes[border] as usize;
        border -= 1;
    }
    candidates.clear();
    let zeros = if border == 0 { values.clone().filter(|&value| value == 0.0).count() } else { 0 };
    heap::reserve(candidates, sizes[border] as usize - zeros)?;
    let in_border = values.enumerate().filter(|&(_, value)| class(value) == border && value != 0.0);
    candidates.extend(in_border.map(|(index, value)| key(value, index)));
    Ok(candidates.len().checked_sub(count).map_or(0, |below| *candidates.select_nth_unstable(below).1))
}

/// Sends the entries whose keys are `least` or more, in the smaller encoding.
fn send(tx: &mut Sender<u32>, values: impl ExactSizeIterator<Item = f32> + Clone, least: u64) -> Result<usize> {
    let (len, entries) = (values.len(), values.enumerate());
    let is_sent = |&(index, value): &(usize, f32)| key(value, index) >= least;
    let sparse = 2 * entries.clone().filter(is_sent).count();
    let mut message = tx.reserve(HEADER + sparse.min(len))?;
    let (header, body) = message.split_at_mut(HEADER);
    header.copy_from_slice(&[if sparse < len { SPARSE } else { DENSE }, len as u32]);
    if sparse < len {
        for (pair, (index, value)) in body.as_chunks_mut().0.iter_mut().zip(entries.filter(is_sent)) {
            *pair = [index as u32, value.to_bits()];
        }
    } else {
        body.iter_mut()
            .zip(entries)
            .for_each(|(word, entry)| *word = if is_sent(&entry) { entry.1.to_bits() } else { 0 });
    }
    let bytes = size_of_val(&*message);
    message.commit().map(|()| bytes)
}

/// Adds the next message to `buffer`, or with `replaces` to zeros in its place, and returns the vector's length.
pub(crate) fn read(rx: &mut Receiver<u32>, buffer: &mut [f32], replaces: bool) -> Result<usize> {
    let malformed = || Error::Protocol("the message is not a compressed vector of this version of farwrite".into());
    let message = rx.peek().map_err(in_elements)?;
    let (&[encoding, len], body) = message.split_first_chunk().ok_or_else(malformed)?;
    let (len, (pairs, odd)) = (len as usize, body.as_chunks::<2>());
    let is_dense = match encoding {
        DENSE if body.len() == len => true,
        SPARSE if odd.is_empty() && pairs.iter().all(|&[index, _]| (index as usize) < len) => false,
        _ => return Err(malformed()),
    };
    if len > buffer.len() {
        message.keep();
        return Err(Error::MessageTooLarge { len, capacity: buffer.len() });
    }
    if replaces {
        buffer[if is_dense { len } else { 0 }..].fill(0.0);
    }
    match (is_dense, replaces) {
        (true, true) => buffer[..len].copy_from_slice(bytemuck::cast_slice(body)),
        (true, false) => buffer.iter_mut().zip(body).for_each(|(sum, &bits)| *sum += f32::from_bits(bits)),
        (false, _) => pairs.iter().for_each(|&[index, bits]| buffer[index as usize] += f32::from_bits(bits)),
    }
    Ok(len)
}
