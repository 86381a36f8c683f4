//! Submitting, stepping and following requests.

use std::ffi::c_char;
use std::time::Duration;

use super::barrier::refuse_in_callback;
use super::handles::with_engine;
use super::library::{EngineHandle, EngineRequestId, EngineStatus};
use super::output::put;
use super::request::{self, EngineRequest};
use super::sized;
use crate::{RequestId, State};

/// The budget for a step of one whole pass: at least a token for each running reply, and a chunk of prompt.
pub const ENGINE_WHOLE_PASS: u64 = u64::MAX;
/// The timeout that never runs out.
pub const ENGINE_FOREVER: u64 = u64::MAX;

/// Has not had a slot yet.
pub const ENGINE_STATE_PENDING: u64 = 0;
pub const ENGINE_STATE_PREFILL: u64 = 1;
pub const ENGINE_STATE_DECODE: u64 = 2;
/// Has given up its slot, and will go on where it left off.
pub const ENGINE_STATE_PREEMPTED: u64 = 3;
pub const ENGINE_STATE_COMPLETED: u64 = 4;

/// The counts are 0 once the request has completed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineRequestStatus {
    /// Set by the caller to `sizeof(EngineRequestStatus)`.
    pub size: u64,
    /// An ENGINE_STATE_ value.
    pub state: u64,
    /// 0 until the prompt is tokenized.
    pub prompt_tokens: u64,
    pub prompt_tokens_done: u64,
    pub generated_tokens: u64,
}

/// Queues a request. After ENGINE_OK exactly one completion follows. Text is tokenized on another thread, so a
/// prompt that is too long, or a chat that is malformed, arrives as a failed completion.
///
/// ENGINE_ERROR_QUEUE_FULL: try again later. ENGINE_ERROR_BUSY: the session's last turn has not ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_submit(
    engine: EngineHandle,
    request: *const EngineRequest,
    id: Option<&mut EngineRequestId>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the host follows the header's rules.
        let request = unsafe { request::read(request, engine.info().model.embedding) }?;
        engine.submit(request).map(|new| put(id, new.0))
    })
}

/// Works for `budget_us` microseconds plus at most one small tile, or less if nothing is ready, and gives the number of
/// requests that have not ended. 0 is the smallest slice that makes progress. ENGINE_WHOLE_PASS also waits for
/// requests that are being tokenized or collected, so a loop of such steps never spins. On a GPU, a budget is the
/// card's time: the call returns at once, and a thread of the engine's runs as many passes as fit.
///
/// While the engine is paused a step computes nothing, and ENGINE_WHOLE_PASS sleeps for up to 10 ms.
///
/// ENGINE_ERROR_BUSY: another step is running. An engine with a background duty refuses steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_step(
    engine: EngineHandle,
    budget_us: u64,
    unfinished: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        refuse_in_callback("engine_step")?;
        let budget = (budget_us != ENGINE_WHOLE_PASS).then(|| Duration::from_micros(budget_us));
        engine.step(budget).map(|count| put(unfinished, count as u64))
    })
}

/// Sleeps until there is text or a completion to poll, the time runs out, or the engine is destroyed. It does no work:
/// use it when the engine, or another thread of yours, steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_wait(
    engine: EngineHandle,
    timeout_us: u64,
    has_events: Option<&mut u32>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        refuse_in_callback("engine_wait")?;
        let timeout = if timeout_us == ENGINE_FOREVER { Duration::MAX } else { Duration::from_micros(timeout_us) };
        put(has_events, engine.wait(timeout).into());
        Ok(())
    })
}

/// The request completes as cancelled within a step, with its text so far. For one that has ended this does nothing.
/// The id of reply i of a request for `n`, from i = 1 on, cancels that reply alone.
#[unsafe(no_mangle)]
pub extern "C" fn engine_cancel(
    engine: EngineHandle,
    id: EngineRequestId,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.cancel(RequestId(id)))
}

/// Starts every request submitted so far, without waiting for a fuller batch.
#[unsafe(no_mangle)]
pub extern "C" fn engine_flush(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    with_engine(engine, error, |engine| {
        engine.flush();
        Ok(())
    })
}

/// Tells how far a request, or one of its replies, has come, as of the last step. Set `status->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_request_status(
    engine: EngineHandle,
    id: EngineRequestId,
    status: *mut EngineRequestStatus,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    let convert = |status: crate::Status| EngineRequestStatus {
        size: 0,
        state: match status.state {
            State::Pending => ENGINE_STATE_PENDING,
            State::Prefill => ENGINE_STATE_PREFILL,
            State::Decode => ENGINE_STATE_DECODE,
            State::Preempted => ENGINE_STATE_PREEMPTED,
            State::Completed => ENGINE_STATE_COMPLETED,
        },
        prompt_tokens: status.prompt_tokens as u64,
        prompt_tokens_done: status.prompt_tokens_done as u64,
        generated_tokens: status.generated_tokens as u64,
    };
    // SAFETY: the struct is as long as it says.
    with_engine(engine, error, |engine| unsafe { sized::fill(status, || engine.status(RequestId(id)).map(convert)) })
}
