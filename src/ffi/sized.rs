//! Structs that begin with their size, which may be that of an older or a newer header.

use std::ptr;

use crate::Result;
use crate::error::ensure;

/// Anything larger is a size that was never set.
const MAX_STRUCT_BYTES: u64 = 4096;

/// # Safety
/// The type is `repr(C)`, begins with a `u64`, has no padding, and is valid with any bytes.
pub unsafe trait Versioned: Copy {
    const NAME: &str;
}

/// Pins each struct's size. With no padding, a change to any field's width shows here.
macro_rules! versioned {
    ($($type:ty: $name:literal, $bytes:literal;)*) => {$(
        const _: () = assert!(size_of::<$type>() == $bytes && std::mem::offset_of!($type, size) == 0);
        // SAFETY: each is made of integers, floats and nullable pointers, with 32-bit fields in pairs.
        unsafe impl Versioned for $type {
            const NAME: &str = $name;
        }
    )*};
}

versioned! {
    super::options::EngineOptions: "EngineOptions", 320;
    super::request::EngineRequest: "EngineRequest", 616;
    super::running::EngineRequestStatus: "EngineRequestStatus", 40;
    super::sessions::EngineSessionStatus: "EngineSessionStatus", 48;
    crate::Plan: "EnginePlan", 112;
    crate::Stats: "EngineStats", 704;
}

fn check_pointer<T: Versioned>(pointer: *const T) -> Result<()> {
    ensure!(!pointer.is_null(), InvalidArgument, "the pointer to the {} is NULL", T::NAME);
    Ok(())
}

fn check_size<T: Versioned>(size: u64) -> Result<usize> {
    let name = T::NAME;
    let is_possible = (8..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(8);
    ensure!(is_possible, InvalidArgument, "the size of the {name} is {size}; set it to sizeof({name})");
    Ok(size as usize)
}

/// # Safety
/// `pointer` is null, or points to at least the size field.
unsafe fn stated_size<T: Versioned>(pointer: *const T) -> Result<usize> {
    check_pointer(pointer)?;
    // SAFETY: it is not null, and the struct begins with its size.
    check_size::<T>(unsafe { pointer.cast::<u64>().read_unaligned() })
}

/// Copies the host's struct over `defaults`.
///
/// # Safety
/// `pointer` is null, or points to as many bytes as its size field says.
pub unsafe fn read<T: Versioned>(pointer: *const T, mut defaults: T) -> Result<T> {
    // SAFETY: passed on from the caller.
    let bytes = unsafe { std::slice::from_raw_parts(pointer.cast::<u8>(), stated_size(pointer)?) };
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    ensure!(
        newer.iter().all(|&byte| byte == 0),
        Version,
        "the {} sets a field that libengine {} lacks; use a newer library",
        T::NAME,
        env!("CARGO_PKG_VERSION")
    );
    // SAFETY: `known` is no longer than a `T`, which is valid with any bytes.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut defaults).cast(), known.len()) };
    Ok(defaults)
}

/// Writes as much of `value` as fits in `size` bytes, and zeros after it. The size field gets the bytes of `value`.
///
/// # Safety
/// `pointer` points to `size` bytes, which are at least 8.
unsafe fn write<T: Versioned>(pointer: *mut T, size: usize, value: T) {
    let known = size.min(size_of::<T>());
    // SAFETY: every write is within `size` bytes.
    unsafe {
        ptr::write_bytes(pointer.cast::<u8>(), 0, size);
        ptr::copy_nonoverlapping((&raw const value).cast::<u8>(), pointer.cast(), known);
        pointer.cast::<u64>().write_unaligned(known as u64);
    }
}

/// # Safety
/// `pointer` is null, or points to `size` bytes.
pub unsafe fn init<T: Versioned>(pointer: *mut T, size: u64, defaults: T) -> Result<()> {
    check_pointer(pointer)?;
    // SAFETY: the size is checked, and the caller vouches for it. It is kept whole, so that `read` sees newer fields.
    unsafe {
        write(pointer, check_size::<T>(size)?, defaults);
        pointer.cast::<u64>().write_unaligned(size);
    }
    Ok(())
}

/// Fills a result whose size the host has set.
///
/// # Safety
/// As for [`read`].
pub unsafe fn fill<T: Versioned>(pointer: *mut T, result: impl FnOnce() -> Result<T>) -> Result<()> {
    // SAFETY: the size is checked, and the caller vouches for it.
    unsafe { write(pointer, stated_size(pointer)?, result()?) };
    Ok(())
}
