//! Heap memory whose size comes from users' data. Running out of it is an error, and does not end the process.

use crate::error::{Error, Result};

fn no_room_for<T>(len: usize) -> Error {
    Error::out_of_memory(len.saturating_mul(size_of::<T>()))
}

pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| no_room_for::<T>(len))
}

/// Makes room for `more` values, with some to spare if there is memory for that.
#[inline]
pub(crate) fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    let reserved = values.try_reserve(more).or_else(|_| values.try_reserve_exact(more));
    reserved.map_err(|_| no_room_for::<T>(values.len().saturating_add(more)))
}

#[cfg(feature = "train")]
pub(crate) fn collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = Vec::new();
    reserve(&mut collected, values.len())?;
    collected.extend(values);
    Ok(collected)
}

#[cfg(feature = "train")]
pub(crate) fn copy<T: Copy>(values: &[T]) -> Result<Vec<T>> {
    collect(values.iter().copied())
}
