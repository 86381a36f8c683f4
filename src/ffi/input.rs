//! Checks what the host passes in, and turns it into Rust's types.

use std::ffi::{CStr, c_char, c_void};

use super::library::{ENGINE_NUL_TERMINATED, ENGINE_UNSET};
use crate::error::{ensure, error};
use crate::headroom;
use crate::text::MAX_TEXT_BYTES;
use crate::{Result, Source};

/// # Safety
/// `items` is null, or points to `len` items that outlive the call.
pub unsafe fn slice<'a, T>(name: &str, items: *const T, len: u64, most: usize) -> Result<&'a [T]> {
    ensure!(len <= most as u64, InvalidArgument, "{name} is too long: its length is {len}, and the limit is {most}");
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!items.is_null(), InvalidArgument, "{name} is NULL");
    ensure!(items.is_aligned(), InvalidArgument, "{name} is not aligned to {} bytes", align_of::<T>());
    // SAFETY: the pointer is aligned and not null, and the caller vouches for the length.
    Ok(unsafe { std::slice::from_raw_parts(items, len as usize) })
}

/// # Safety
/// `bytes` is null, or points to `len` bytes or to a C string, as `len` says.
pub unsafe fn text<'a>(name: &str, bytes: *const c_char, mut len: u64) -> Result<&'a str> {
    if len == ENGINE_NUL_TERMINATED {
        ensure!(!bytes.is_null(), InvalidArgument, "{name} is NULL");
        // SAFETY: the caller says that it is a C string.
        len = unsafe { CStr::from_ptr(bytes) }.count_bytes() as u64;
    }
    // SAFETY: the length is the caller's, or was just measured.
    let bytes = unsafe { slice(name, bytes.cast(), len, MAX_TEXT_BYTES) }?;
    str::from_utf8(bytes).map_err(|cause| error!(InvalidArgument, "{name} is not UTF-8: {cause}"))
}

/// # Safety
/// As for [`text`].
pub unsafe fn owned_text(name: &str, bytes: *const c_char, len: u64) -> Result<String> {
    // SAFETY: passed on from the caller.
    let text = unsafe { text(name, bytes, len) }?;
    let copy = headroom::copy(text.as_bytes(), name)?;
    // SAFETY: the bytes are those of a `str`.
    Ok(unsafe { String::from_utf8_unchecked(copy) })
}

/// # Safety
/// As for [`text`].
pub unsafe fn optional_text(name: &str, bytes: *const c_char, len: u64) -> Result<Option<String>> {
    // SAFETY: passed on from the caller.
    (!bytes.is_null()).then(|| unsafe { owned_text(name, bytes, len) }).transpose()
}

/// `None` if `strings` is null and `count` is 0.
///
/// # Safety
/// Each list is null or has `count` items, and each string is as long as its item of `lens` says.
pub unsafe fn texts(
    name: &str,
    (strings, lens, count): (*const *const c_char, *const u64, u64),
    most: usize,
) -> Result<Option<Vec<String>>> {
    let item = format!("a string in {name}");
    let mut bytes = 0;
    let read = |(&string, len)| {
        // SAFETY: passed on from the caller.
        let string = unsafe { owned_text(&item, string, len) }?;
        bytes += string.len();
        ensure!(bytes <= MAX_TEXT_BYTES, InvalidArgument, "{name} is too long: over {MAX_TEXT_BYTES} bytes");
        Ok(string)
    };
    // SAFETY: passed on from the caller.
    let (items, lens) = unsafe {
        (slice(name, strings, count, most)?, slice(name, lens, if lens.is_null() { 0 } else { count }, most)?)
    };
    let lens = lens.iter().copied().chain(std::iter::repeat(ENGINE_NUL_TERMINATED));
    (!strings.is_null()).then(|| items.iter().zip(lens).map(read).collect()).transpose()
}

/// # Safety
/// `bytes` is null, or points to `len` bytes that stay as they are until the source and its clones are dropped.
pub unsafe fn borrowed_source(name: &str, bytes: *const c_void, len: u64) -> Result<Source> {
    // SAFETY: passed on from the caller.
    unsafe { slice::<u8>(name, bytes.cast(), len, isize::MAX as usize) }.map(Source::memory)
}

/// The value for one of a family of constants.
pub fn choice<T: Copy>(name: &str, family: &str, number: impl Into<u64>, values: &[(u32, T)]) -> Result<T> {
    let number = number.into();
    let value = values.iter().find(|(constant, _)| u64::from(*constant) == number).map(|&(_, value)| value);
    value.ok_or_else(|| error!(InvalidArgument, "{name} is {number}; it must be one of the {family} constants"))
}

pub fn if_set(value: u64) -> Option<u64> {
    (value != ENGINE_UNSET).then_some(value)
}

pub fn count_if_set(value: u64) -> Option<usize> {
    if_set(value).map(|value| value as usize)
}
