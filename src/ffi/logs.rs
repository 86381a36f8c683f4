//! Messages that wait for a host which cannot be called at every moment, such as a JavaScript worker.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::barrier::guard;
use super::handles::{Table, lock, new_handle};
use super::input::text;
use super::library::{EngineLogHandle, EngineStatus};
use super::output::{lend_text, put, required};
use crate::Error;
use crate::error::error;

const MOST_MESSAGES: usize = 1024;

/// Each with its level, the oldest first.
type Messages = Arc<Mutex<VecDeque<(u32, String)>>>;

static LOGS: Table<Messages> = Table::new();

/// Creates a log, which keeps its last 1024 messages until they are polled. For an engine to write to it, set `on_log`
/// to engine_log_write and `user_data` to the address of the log's handle.
#[unsafe(no_mangle)]
pub extern "C" fn engine_log_create(
    log: Option<&mut EngineLogHandle>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let log = required("log", log)?;
        *log = new_handle();
        LOGS.insert(*log, Messages::default());
        Ok(())
    })
}

/// An EngineLogCallback that adds the message to the log whose handle `user_data` points to. If that log has been
/// destroyed, the message is dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_log_write(
    user_data: *mut c_void,
    level: u32,
    message: *const c_char,
    message_len: u64,
) {
    guard(None, || {
        // SAFETY: the host passes NULL or the address of a handle.
        let log = unsafe { user_data.cast::<EngineLogHandle>().as_ref() }.copied().unwrap_or(0);
        // SAFETY: the message comes with its length.
        let message: String = unsafe { text("message", message, message_len) }?.into();
        let messages = LOGS.get(log).ok_or_else(|| stale(log))?;
        let mut messages = lock(&messages);
        if messages.len() == MOST_MESSAGES {
            messages.pop_front();
        }
        messages.push_back((level, message));
        Ok(())
    });
}

/// Takes the oldest message and its ENGINE_LOG_ level, or gives NULL if there is none. Free it with engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn engine_log_poll(
    log: EngineLogHandle,
    level: Option<&mut u32>,
    message: Option<&mut *const c_char>,
    message_len: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let message = required("message", message)?;
        let messages = LOGS.get(log).ok_or_else(|| stale(log))?;
        let oldest = lock(&messages).pop_front();
        *message = ptr::null();
        if let Some((its_level, its_text)) = oldest {
            put(level, its_level);
            *message = lend_text(its_text, message_len);
        }
        Ok(())
    })
}

/// Frees a log, with the messages that it still has.
#[unsafe(no_mangle)]
pub extern "C" fn engine_log_destroy(log: EngineLogHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    guard(error, || LOGS.remove(log).map(drop).ok_or_else(|| stale(log)))
}

fn stale(log: EngineLogHandle) -> Error {
    error!(InvalidArgument, "the handle {log:#x} is not a log: it was never created, or has been destroyed")
}
