//! What belongs to no engine: statuses, versions and freeing.

use std::ffi::{c_char, c_void};

use super::{barrier, output};
use crate::ErrorKind;

/// ENGINE_OK or an ENGINE_ERROR_ value. The numbers never change.
pub type EngineStatus = i32;
/// An engine. It is never 0, and never reused: a destroyed one gives ENGINE_ERROR_INVALID_ARGUMENT.
pub type EngineHandle = u64;
/// Threads that engines share. It is never 0, and never reused.
pub type EngineWorkersHandle = u64;
/// Messages that wait to be polled. It is never 0, and never reused.
pub type EngineLogHandle = u64;
/// Names the work of an engine_plan_async.
pub type EnginePlanHandle = u64;
/// Counts up from 1 in each engine.
pub type EngineRequestId = u64;
/// Counts up from 1 in each engine.
pub type EngineSessionId = u64;
/// Counts up from 1 in each engine.
pub type EngineAdapterId = u64;

/// Rises whenever this header gains something. A library runs programs built for its own version or an earlier one.
pub const ENGINE_ABI_VERSION: u32 = 2;
/// Leaves a `uint64_t` setting to the engine.
pub const ENGINE_UNSET: u64 = u64::MAX;
/// Leave a `uint32_t` or a `float` setting to the engine.
pub const ENGINE_UNSET_32: u32 = u32::MAX;
pub const ENGINE_UNSET_FLOAT: f32 = -1e30;
/// The length of text that ends at its first NUL.
pub const ENGINE_NUL_TERMINATED: u64 = u64::MAX;

pub const ENGINE_OK: EngineStatus = 0;
/// An option, request, pointer or handle is not valid.
pub const ENGINE_ERROR_INVALID_ARGUMENT: EngineStatus = 1;
/// A file could not be opened, read or written.
pub const ENGINE_ERROR_IO: EngineStatus = 2;
/// A model or saved session is truncated or damaged.
pub const ENGINE_ERROR_BAD_FILE: EngineStatus = 3;
/// The input is valid, but needs something that this build lacks.
pub const ENGINE_ERROR_UNSUPPORTED: EngineStatus = 4;
/// A budget, the device or the system has no room.
pub const ENGINE_ERROR_OUT_OF_MEMORY: EngineStatus = 5;
/// The device is missing or has failed.
pub const ENGINE_ERROR_DEVICE: EngineStatus = 6;
/// The progress callback cancelled the load.
pub const ENGINE_ERROR_CANCELLED: EngineStatus = 7;
/// Submit again after some requests have completed.
pub const ENGINE_ERROR_QUEUE_FULL: EngineStatus = 8;
/// The call cannot be made now: a step, a load, a session's turn or a callback is under way.
pub const ENGINE_ERROR_BUSY: EngineStatus = 9;
/// No request, pin or session has this id.
pub const ENGINE_ERROR_NOT_FOUND: EngineStatus = 10;
/// A bug in the library.
pub const ENGINE_ERROR_INTERNAL: EngineStatus = 11;
/// The program uses something from a newer header than the library's.
pub const ENGINE_ERROR_VERSION: EngineStatus = 12;

pub(super) fn status_of(kind: ErrorKind) -> EngineStatus {
    match kind {
        ErrorKind::InvalidArgument => ENGINE_ERROR_INVALID_ARGUMENT,
        ErrorKind::Io => ENGINE_ERROR_IO,
        ErrorKind::BadFile => ENGINE_ERROR_BAD_FILE,
        ErrorKind::Unsupported => ENGINE_ERROR_UNSUPPORTED,
        ErrorKind::OutOfMemory => ENGINE_ERROR_OUT_OF_MEMORY,
        ErrorKind::Device => ENGINE_ERROR_DEVICE,
        ErrorKind::Cancelled => ENGINE_ERROR_CANCELLED,
        ErrorKind::QueueFull => ENGINE_ERROR_QUEUE_FULL,
        ErrorKind::Busy => ENGINE_ERROR_BUSY,
        ErrorKind::NotFound => ENGINE_ERROR_NOT_FOUND,
        ErrorKind::Internal => ENGINE_ERROR_INTERNAL,
        ErrorKind::Version => ENGINE_ERROR_VERSION,
    }
}

/// The ENGINE_ABI_VERSION that the library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn engine_abi_version() -> u32 {
    ENGINE_ABI_VERSION
}

/// The release, such as "0.1.0". It is static, and need not be freed.
#[unsafe(no_mangle)]
pub extern "C" fn engine_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Frees anything that the library has handed out. NULL, or any other address that is not on loan, is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn engine_free(pointer: *const c_void) {
    barrier::guard(None, || {
        output::take_back(pointer);
        Ok(())
    });
}
