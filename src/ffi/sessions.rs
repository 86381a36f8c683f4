//! Sessions.

use std::ffi::c_char;

use super::handles::with_engine;
use super::input::text;
use super::library::{EngineHandle, EngineSessionId, EngineStatus};
use super::output::{Loan, required};
use super::request::{self, EngineRequest};
use super::sized;
use crate::{Engine, RestoredKv, Result, SessionId, SessionStatus};

/// The save had no KV, or the session is not from a save.
pub const ENGINE_RESTORED_KV_NOT_SAVED: u32 = 0;
pub const ENGINE_RESTORED_KV_USED: u32 = 1;
/// The save is from another model, or another file of this one.
pub const ENGINE_RESTORED_KV_OTHER_MODEL: u32 = 2;
/// The save is from another device, release, KV type or quantizing on load.
pub const ENGINE_RESTORED_KV_OTHER_ARITHMETIC: u32 = 3;
/// The budget had no room for it.
pub const ENGINE_RESTORED_KV_NO_ROOM: u32 = 4;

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
    pub state_message: *const c_char,
    pub state_message_len: u64,
}

/// What can be told of a session without copying it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineSessionStatus {
    /// Set by the caller to `sizeof(EngineSessionStatus)`.
    pub size: u64,
    pub turns: u64,
    /// With the system message.
    pub message_count: u64,
    /// The date that its chat template sees, in seconds since 1970: when it was first created.
    pub unix_time: u64,
    /// Flag: it has a turn that has not ended.
    pub is_busy: u32,
    /// An ENGINE_RESTORED_KV_ value. Whatever KV is missing, the next turn computes.
    pub restored_kv: u32,
    /// The tokens whose KV came from the save.
    pub restored_tokens: u64,
}

/// The body of an export that gives a new session.
pub(super) fn open(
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
/// that fails leaves no trace in it, and one that is cancelled leaves only its system message.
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

/// Makes the request's tools and settings the session's, in place of any before. Each later turn takes them for the
/// fields that it leaves at their defaults, and saves keep them. The request has no prompt, but its `system_message`
/// and `state_message`, if it has them, are set too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_configure(
    engine: EngineHandle,
    session: EngineSessionId,
    settings: *const EngineRequest,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the host follows the header's rules.
        let settings = unsafe { request::read_for(settings, engine.info().model.embedding, Some(session)) }?;
        engine.configure_session(SessionId(session), settings)
    })
}

/// Keeps the session's latest turn with `shown` as its reply: the part that the player has seen or heard. If the turn
/// still runs, it completes as cancelled. The result is the same however far the engine has got, even if the turn has
/// ended, and the next turn may be submitted at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_interrupt(
    engine: EngineHandle,
    session: EngineSessionId,
    shown: *const c_char,
    shown_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the text comes with its length.
        engine.interrupt_session(SessionId(session), unsafe { text("shown", shown, shown_len) }?)
    })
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
        let output = required("info", info)?;
        let info = engine.session_info(SessionId(session))?;
        let messages = serde_json::Value::Array(info.messages).to_string();
        let mut loan = Loan::default();
        let result = EngineSessionInfo {
            size: size_of::<EngineSessionInfo>() as u64,
            turns: info.turns as u64,
            token_count: info.tokens.len() as u64,
            tokens: loan.keep(info.tokens),
            messages_json_len: messages.len() as u64,
            messages_json: loan.keep_text(messages),
            state_message_len: info.state_message.len() as u64,
            state_message: loan.keep_text(info.state_message),
        };
        *output = loan.lend(result);
        Ok(())
    })
}

/// Set `status->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_status(
    engine: EngineHandle,
    session: EngineSessionId,
    status: *mut EngineSessionStatus,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the struct is as long as it says.
        unsafe { sized::fill(status, || engine.session_status(SessionId(session)).map(convert_status)) }
    })
}

fn convert_status(status: SessionStatus) -> EngineSessionStatus {
    let (restored_kv, restored_tokens) = match status.restored_kv {
        RestoredKv::NotSaved => (ENGINE_RESTORED_KV_NOT_SAVED, 0),
        RestoredKv::Restored { tokens } => (ENGINE_RESTORED_KV_USED, tokens as u64),
        RestoredKv::OtherModel => (ENGINE_RESTORED_KV_OTHER_MODEL, 0),
        RestoredKv::OtherArithmetic => (ENGINE_RESTORED_KV_OTHER_ARITHMETIC, 0),
        RestoredKv::NoRoom => (ENGINE_RESTORED_KV_NO_ROOM, 0),
    };
    EngineSessionStatus {
        size: 0,
        turns: status.turns as u64,
        message_count: status.messages as u64,
        unix_time: status.unix_time,
        is_busy: status.is_busy.into(),
        restored_kv,
        restored_tokens,
    }
}
