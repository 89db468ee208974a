//! Checks on the pointers and strings that callers pass.

use std::ffi::{CStr, c_char};

use crate::{Error, Result, tags};

/// UTF-8 text that ends with a NUL.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct fw_string(*const c_char);

impl fw_string {
    /// The bytes, as for a path. `what` names the argument in errors.
    pub(super) fn bytes(&self, what: &str) -> Result<&[u8]> {
        required((!self.0.is_null()).then_some(()), what)?;
        // SAFETY: only a C caller makes one of these, and it is not null.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(super) fn get(&self, what: &str) -> Result<&str> {
        str::from_utf8(self.bytes(what)?)
            .map_err(|cause| Error::InvalidArgument(format!("{what} is not UTF-8: {cause}")))
    }

    pub(super) fn optional(&self, what: &str) -> Result<Option<&str>> {
        (!self.0.is_null()).then(|| self.get(what)).transpose()
    }
}

/// A pointer that may not be null.
#[inline]
pub(super) fn required<T>(pointer: Option<T>, what: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::InvalidArgument(format!("{what} is a null pointer")))
}

/// Stores a result that the caller may do without.
#[inline]
pub(super) fn give<T>(out: Option<&mut T>, value: T) {
    if let Some(out) = out {
        *out = value;
    }
}

/// Fails unless `count` values of `T` could lie at `address`.
#[inline]
pub(super) fn check_array<T>(address: *const T, count: usize, what: &str) -> Result<()> {
    let bytes = count.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    if count == 0 {
        Ok(())
    } else if address.is_null() {
        required(None, what)
    } else if !address.is_aligned() {
        Err(Error::InvalidArgument(format!("{what} is not aligned to {} bytes", align_of::<T>())))
    } else if bytes.and_then(|bytes| address.addr().checked_add(bytes)).is_none() {
        Err(Error::InvalidArgument(format!("{what} cannot have {count} elements")))
    } else {
        Ok(())
    }
}

/// A caller's array, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, `address` must point to `count` values that stay as they are while the slice is used.
#[inline]
pub(super) unsafe fn array<'a, T>(address: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    check_array(address, count, what)?;
    // SAFETY: the address is aligned and not null, and the caller vouches for the rest.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address, count) } })
}

/// A caller's array of strings.
///
/// # Safety
/// As for [`array`].
pub(super) unsafe fn strings<'a>(address: *const fw_string, count: usize, what: &str) -> Result<Vec<&'a str>> {
    // SAFETY: the caller vouches for the array.
    unsafe { array(address, count, what) }?.iter().map(|string| string.get(what)).collect()
}

/// A channel's tag, unless it is one of those that the library keeps for itself.
pub(super) fn user_tag(tag: u64) -> Result<u64> {
    if tag >= tags::FIRST_RESERVED {
        return Err(Error::InvalidArgument(format!("tag {tag} is too large: those from 2**63 up are farwrite's")));
    }
    Ok(tag)
}
