//! Sessions in saved games.

use std::ffi::c_char;
use std::path::{Path, PathBuf};

use super::handles::with_engine;
use super::input::{optional_text, slice, text};
use super::library::{EngineHandle, EngineRequestId, EngineSessionId, EngineStatus};
use super::output::{lend_items, put, required};
use super::sessions::open;
use crate::{MAX_SAVED_SESSIONS, Saved, SessionId, headroom};

/// Gives the completed turns as bytes for a saved game; free them with engine_free. Without `with_kv` they are few,
/// and the first turn after restoring recomputes the history. It blocks, and copies the KV between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_save(
    engine: EngineHandle,
    session: EngineSessionId,
    with_kv: u32,
    bytes: Option<&mut *const u8>,
    byte_count: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let bytes = required("bytes", bytes)?;
        *bytes = lend_items(engine.save_session(SessionId(session), with_kv != 0)?, byte_count);
        Ok(())
    })
}

/// The same, into a file that is replaced whole or not at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_save_file(
    engine: EngineHandle,
    session: EngineSessionId,
    with_kv: u32,
    path: *const c_char,
    path_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the path comes with its length.
        engine.save_session_to(SessionId(session), with_kv != 0, Path::new(unsafe { text("path", path, path_len) }?))
    })
}

/// Opens a session from saved bytes. A chat opens under any model, and engine_session_status tells whether its KV
/// could be used. Runs between steps.
///
/// ENGINE_ERROR_BAD_FILE: the bytes are damaged. ENGINE_ERROR_INVALID_ARGUMENT: they hold several sessions, or raw
/// text in the tokens of another vocabulary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_restore(
    engine: EngineHandle,
    bytes: *const u8,
    byte_count: u64,
    session: Option<&mut EngineSessionId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    open(engine, session, error, |engine| {
        // SAFETY: the bytes come with their count.
        engine.restore_session(unsafe { slice("bytes", bytes, byte_count, isize::MAX as usize) }?)
    })
}

/// The same, from a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_restore_file(
    engine: EngineHandle,
    path: *const c_char,
    path_len: u64,
    session: Option<&mut EngineSessionId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    open(engine, session, error, |engine| {
        // SAFETY: the path comes with its length.
        engine.restore_session_from(Path::new(unsafe { text("path", path, path_len) }?))
    })
}

/// Saves the sessions as they are now, with what they share written once, and returns at once. A thread of the
/// engine's does the work between steps. It ends as a request does, with ENGINE_FINISH_DONE, and can be cancelled.
/// With a `path` the file is replaced whole or not at all; with NULL the completion has the bytes as `saved`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_submit_save(
    engine: EngineHandle,
    sessions: *const EngineSessionId,
    session_count: u64,
    with_kv: u32,
    path: *const c_char,
    path_len: u64,
    id: Option<&mut EngineRequestId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: each pointer comes with its length.
        let (sessions, path) = unsafe {
            (slice("sessions", sessions, session_count, MAX_SAVED_SESSIONS)?, optional_text("path", path, path_len)?)
        };
        let sessions: Vec<SessionId> = sessions.iter().copied().map(SessionId).collect();
        engine.submit_save(&sessions, with_kv != 0, path.map(PathBuf::from)).map(|new| put(id, new.0))
    })
}

/// Opens every session of a save, whose bytes it copies. Steps put their KV into the cache, each within its budget.
/// The completion, with ENGINE_FINISH_DONE, has the `sessions` in the order that they were saved in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_submit_restore(
    engine: EngineHandle,
    bytes: *const u8,
    byte_count: u64,
    id: Option<&mut EngineRequestId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the bytes come with their count.
        let bytes = unsafe { slice("bytes", bytes, byte_count, isize::MAX as usize) }?;
        engine.submit_restore(Saved::Bytes(headroom::copy(bytes, "the saved sessions")?)).map(|new| put(id, new.0))
    })
}

/// The same, from a file, which a thread of the engine's reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_submit_restore_file(
    engine: EngineHandle,
    path: *const c_char,
    path_len: u64,
    id: Option<&mut EngineRequestId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the path comes with its length.
        let path = unsafe { text("path", path, path_len) }?;
        engine.submit_restore(Saved::File(path.into())).map(|new| put(id, new.0))
    })
}
