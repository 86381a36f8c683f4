//! Reading and editing a session's messages.

use std::ffi::c_char;

use super::handles::with_engine;
use super::input::{self, choice};
use super::library::{EngineHandle, EngineSessionId, EngineStatus};
use super::output::{Loan, required};
use crate::{Engine, Result, Role, SessionId};

pub const ENGINE_ROLE_SYSTEM: u32 = 0;
pub const ENGINE_ROLE_USER: u32 = 1;
pub const ENGINE_ROLE_ASSISTANT: u32 = 2;
/// The result of a call.
pub const ENGINE_ROLE_TOOL: u32 = 3;

const ROLES: &[(u32, Role)] = &[
    (ENGINE_ROLE_SYSTEM, Role::System),
    (ENGINE_ROLE_USER, Role::User),
    (ENGINE_ROLE_ASSISTANT, Role::Assistant),
    (ENGINE_ROLE_TOOL, Role::Tool),
];

/// One of a session's messages.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineMessage {
    pub size: u64,
    /// An ENGINE_ROLE_ value.
    pub role: u64,
    pub text: *const c_char,
    pub text_len: u64,
    /// What a reply thought before its text.
    pub reasoning: *const c_char,
    pub reasoning_len: u64,
    /// A reply's calls, as a list in the OpenAI shape.
    pub tool_calls_json: *const c_char,
    pub tool_calls_json_len: u64,
}

/// The body of an export that changes a session with a text.
///
/// # Safety
/// As for [`input::text`].
unsafe fn with_text(
    engine: EngineHandle,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
    change: impl FnOnce(&Engine, &str) -> Result<()>,
) -> EngineStatus {
    // SAFETY: passed on from the caller.
    with_engine(engine, error, |engine| change(engine, unsafe { input::text("the text", text, text_len) }?))
}

/// Gives one message; free it with engine_free. Index 0 is the first, which is any system message, and -1 the last.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_message(
    engine: EngineHandle,
    session: EngineSessionId,
    index: i64,
    message: Option<&mut *const EngineMessage>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let output = required("message", message)?;
        let message = engine.session_message(SessionId(session), index)?;
        let calls = serde_json::Value::Array(message.tool_calls).to_string();
        let (role, _) = ROLES.iter().find(|&&(_, role)| role == message.role).expect("every role has a constant");
        let mut loan = Loan::default();
        let result = EngineMessage {
            size: size_of::<EngineMessage>() as u64,
            role: u64::from(*role),
            text_len: message.text.len() as u64,
            text: loan.keep_text(message.text),
            reasoning_len: message.reasoning.len() as u64,
            reasoning: loan.keep_text(message.reasoning),
            tool_calls_json_len: calls.len() as u64,
            tool_calls_json: loan.keep_text(calls),
        };
        *output = loan.lend(result);
        Ok(())
    })
}

/// Replaces the system message. A turn that runs keeps the old one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_set_system_message(
    engine: EngineHandle,
    session: EngineSessionId,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the text comes with its length.
    unsafe {
        with_text(engine, text, text_len, error, |engine, text| engine.set_system_message(SessionId(session), text))
    }
}

/// Sets what the model is told at the end of each later prompt, such as the time of day; empty text for nothing. It
/// never becomes a message, so changing it recomputes only the last exchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_set_state_message(
    engine: EngineHandle,
    session: EngineSessionId,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the text comes with its length.
    unsafe {
        with_text(engine, text, text_len, error, |engine, text| engine.set_state_message(SessionId(session), text))
    }
}

/// Adds a message with no reply: a scripted line as ENGINE_ROLE_ASSISTANT, or something overheard as ENGINE_ROLE_USER.
/// While a turn runs, it will follow that turn's reply. As ENGINE_ROLE_TOOL it is the result of the first of the last
/// reply's calls that has none yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_add_message(
    engine: EngineHandle,
    session: EngineSessionId,
    role: u32,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    let add = |engine: &Engine, text: &str| {
        engine.add_message(SessionId(session), choice("role", "ENGINE_ROLE_", role, ROLES)?, text)
    };
    // SAFETY: the text comes with its length.
    unsafe { with_text(engine, text, text_len, error, add) }
}

/// Gives `text` as the result of each of the last reply's calls that has none. Call it when a tool loop ends early,
/// since many templates take no turn after a call without a result. If no call is open, it succeeds and changes nothing.
/// ENGINE_ERROR_BUSY: a turn has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_answer_open_calls(
    engine: EngineHandle,
    session: EngineSessionId,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the text comes with its length.
    unsafe {
        with_text(engine, text, text_len, error, |engine, text| engine.answer_open_calls(SessionId(session), text))
    }
}

/// Changes a message's text. ENGINE_ERROR_BUSY: a turn has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_edit_message(
    engine: EngineHandle,
    session: EngineSessionId,
    index: i64,
    text: *const c_char,
    text_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the text comes with its length.
    unsafe {
        with_text(engine, text, text_len, error, |engine, text| engine.edit_message(SessionId(session), index, text))
    }
}

/// Removes `count` messages from the index `first` on. ENGINE_ERROR_BUSY: a turn has not ended.
#[unsafe(no_mangle)]
pub extern "C" fn engine_session_remove_messages(
    engine: EngineHandle,
    session: EngineSessionId,
    first: i64,
    count: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.remove_messages(SessionId(session), first, count as usize))
}

/// Replaces the whole history with a list such as engine_session_info gives. ENGINE_ERROR_BUSY: a turn has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_session_set_messages(
    engine: EngineHandle,
    session: EngineSessionId,
    messages_json: *const c_char,
    messages_json_len: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    let set = |engine: &Engine, json: &str| engine.set_session_messages_json(SessionId(session), json);
    // SAFETY: the text comes with its length.
    unsafe { with_text(engine, messages_json, messages_json_len, error, set) }
}
