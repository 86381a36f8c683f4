//! LoRA adapters.

use std::ffi::{c_char, c_void};

use super::handles::with_engine;
use super::input::{borrowed_source, text};
use super::library::{EngineAdapterId, EngineHandle, EngineStatus};
use super::output::required;
use crate::{AdapterId, Result, Source};

/// The body of an export that gives a new adapter.
fn load(
    engine: EngineHandle,
    adapter: Option<&mut EngineAdapterId>,
    error: Option<&mut *const c_char>,
    source: impl FnOnce() -> Result<Source>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let adapter = required("adapter", adapter)?;
        *adapter = engine.load_adapter(source()?)?.0;
        Ok(())
    })
}

/// Reads a LoRA adapter from a PEFT folder or a GGUF file, on this thread while steps go on, and adds it between steps.
/// Requests may name it at once; the next steps move it to the device. Its files are not needed afterwards.
///
/// ENGINE_ERROR_OUT_OF_MEMORY: the budget has no room for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_adapter_load(
    engine: EngineHandle,
    path: *const c_char,
    path_len: u64,
    adapter: Option<&mut EngineAdapterId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the path is as long as the host says.
    load(engine, adapter, error, || unsafe { text("path", path, path_len) }.map(Source::from))
}

/// The same, from the bytes of a GGUF file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_adapter_load_bytes(
    engine: EngineHandle,
    bytes: *const c_void,
    byte_count: u64,
    adapter: Option<&mut EngineAdapterId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the buffer is as long as the host says, and a loaded adapter keeps nothing of its source.
    load(engine, adapter, error, || unsafe { borrowed_source("bytes", bytes, byte_count) })
}

/// Requests that were submitted with it go on, and a step frees its memory once they have ended. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_adapter_unload(
    engine: EngineHandle,
    adapter: EngineAdapterId,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.unload_adapter(AdapterId(adapter)))
}
