//! Sessions.

use std::ffi::c_char;
use std::path::Path;

use super::handles::with_engine;
use super::input::{slice, text};
use super::library::{EngineHandle, EngineSessionId, EngineStatus};
use super::output::{Loan, lend_items, required};
use crate::{Engine, Result, SessionId};

/// A session's completed turns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineSessionInfo {
    pub size: u64,
    pub turns: u64,
    /// The last turn's prompt and reply.
    pub tokens: *const u32,
    pub token_count: u64,
    /// Every message, replies included; `[]` in a session of raw text.
    pub messages_json: *const c_char,
    pub messages_json_len: u64,
}

/// The body of an export that gives a new session.
fn open(
    engine: EngineHandle,
    session: Option<&mut EngineSessionId>,
    error: Option<&mut *const c_char>,
    make: impl FnOnce(&Engine) -> Result<SessionId>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let session = required("session", session)?;
        *session = make(engine)?.0;
        Ok(())
    })
}

/// Opens a conversation, which keeps its history and its KV between turns, and takes one request at a time. A turn
/// that is cancelled or fails leaves no trace in it.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_create(
    engine: EngineHandle,
    session: Option<&mut EngineSessionId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    open(engine, session, error, |engine| Ok(engine.create_session()))
}

/// Opens a second session with the same completed turns, which shares their KV. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_fork(
    engine: EngineHandle,
    original: EngineSessionId,
    session: Option<&mut EngineSessionId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    open(engine, session, error, |engine| engine.fork_session(SessionId(original)))
}

/// Keeps only the first `turns` turns. Runs between steps. ENGINE_ERROR_BUSY: a turn has not ended.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_rewind(
    engine: EngineHandle,
    session: EngineSessionId,
    turns: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.rewind_session(SessionId(session), turns as usize))
}

/// Forgets a session; a request that it has goes on. Runs between steps. engine_destroy closes all sessions.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_close(
    engine: EngineHandle,
    session: EngineSessionId,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.close_session(SessionId(session)))
}

/// Gives a copy of the history; free it with engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_info(
    engine: EngineHandle,
    session: EngineSessionId,
    info: Option<&mut *const EngineSessionInfo>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let (output, info) = (required("info", info)?, engine.session_info(SessionId(session))?);
        let (messages, mut loan) = (serde_json::Value::Array(info.messages).to_string(), Loan::default());
        let result = EngineSessionInfo {
            size: size_of::<EngineSessionInfo>() as u64,
            turns: info.turns as u64,
            token_count: info.tokens.len() as u64,
            tokens: loan.keep(info.tokens),
            messages_json_len: messages.len() as u64,
            messages_json: loan.keep_text(messages),
        };
        *output = loan.lend(result);
        Ok(())
    })
}

/// Gives the completed turns as bytes for a saved game; free them with engine_free. Without `with_kv` they are few,
/// and the first turn after restoring recomputes the history. Runs between steps.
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

/// Opens a session from saved bytes. KV from another device or build is recomputed. Runs between steps.
///
/// ENGINE_ERROR_BAD_FILE: the bytes are damaged. ENGINE_ERROR_INVALID_ARGUMENT: they are another model's.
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
