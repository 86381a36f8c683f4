//! Taking text and completions: together in order, or apart.

use std::ffi::c_char;
use std::ptr;

use super::completion::{EngineCompletion, keep_completion, lend_completion};
use super::handles::with_engine;
use super::library::{EngineHandle, EngineRequestId, EngineStatus};
use super::output::{Loan, lend_text, put, required};
use crate::{Event, StreamedCall};

/// A tool call that is being written. One that the reply's end cuts short is not in the completion.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineStreamedCall {
    pub size: u64,
    /// Its place among the reply's calls.
    pub index: u64,
    pub id: *const c_char,
    pub id_len: u64,
    /// The tool's name.
    pub name: *const c_char,
    pub name_len: u64,
}

/// A piece of a request's text, or its completion.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineEvent {
    pub size: u64,
    /// As engine_submit gave it.
    pub id: EngineRequestId,
    /// Which of the request's `n` replies a piece belongs to.
    pub reply: u64,
    /// Whole UTF-8, and never part of a stop string. Empty beside a completion.
    pub text: *const c_char,
    pub text_len: u64,
    /// Flag: the text is reasoning, which comes before the answer and only with `stream_reasoning`.
    pub is_reasoning: u64,
    /// With `stream_tool_calls`: the call whose JSON arguments the text is part of, and otherwise NULL. The text of a
    /// call's first piece may be empty.
    pub call: *const EngineStreamedCall,
    /// NULL in a piece. Otherwise this is the request's last event.
    pub completion: *const EngineCompletion,
}

/// Takes the next piece of text or completion of any request, in the order that they came, or gives NULL if there is
/// none. So a completion comes after all of its request's text. Free the event with engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn engine_poll_event(
    engine: EngineHandle,
    event: Option<&mut *const EngineEvent>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let event = required("event", event)?;
        *event = engine.poll_event().map_or(ptr::null(), lend_event);
        Ok(())
    })
}

fn lend_event(event: Event) -> *const EngineEvent {
    let size = size_of::<EngineEvent>() as u64;
    let mut loan = Loan::default();
    let event = match event {
        Event::Piece(piece) => EngineEvent {
            size,
            id: piece.id.0,
            reply: piece.index as u64,
            text_len: piece.text.len() as u64,
            text: loan.keep_text(piece.text),
            is_reasoning: piece.is_reasoning.into(),
            call: piece.call.map_or(ptr::null(), |call| keep_call(call, &mut loan)),
            completion: ptr::null(),
        },
        Event::Completed(completion) => {
            let completion = keep_completion(*completion, &mut loan);
            EngineEvent {
                size,
                id: completion.id,
                reply: 0,
                text_len: 0,
                text: loan.keep_text(""),
                is_reasoning: 0,
                call: ptr::null(),
                completion: loan.keep(vec![completion]),
            }
        }
    };
    loan.lend(event)
}

fn keep_call(call: StreamedCall, loan: &mut Loan) -> *const EngineStreamedCall {
    let call = EngineStreamedCall {
        size: size_of::<EngineStreamedCall>() as u64,
        index: call.index as u64,
        id_len: call.id.len() as u64,
        id: loan.keep_text(call.id),
        name_len: call.name.len() as u64,
        name: loan.keep_text(call.name),
    };
    loan.keep(vec![call])
}

/// Takes the oldest completion, or gives NULL if there is none. Free it with engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn engine_poll_completed(
    engine: EngineHandle,
    completion: Option<&mut *const EngineCompletion>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let completion = required("completion", completion)?;
        *completion = engine.poll_completed().map_or(ptr::null(), lend_completion);
        Ok(())
    })
}

/// Takes the next piece of text from any request with `stream` set, or gives NULL if there is none. Free it with
/// engine_free. A piece is whole UTF-8 and never part of a stop string. A request's pieces add up to its completion's
/// text, and all are queued before the completion is. Those of its reasoning come first, and only with
/// `stream_reasoning`. Reply i of a request for `n` has its id plus i, which no other request gets. It discards the
/// pieces of `stream_tool_calls`.
#[unsafe(no_mangle)]
pub extern "C" fn engine_poll_text(
    engine: EngineHandle,
    id: Option<&mut EngineRequestId>,
    text: Option<&mut *const c_char>,
    text_len: Option<&mut u64>,
    is_reasoning: Option<&mut u32>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let text = required("text", text)?;
        let piece = std::iter::from_fn(|| engine.poll_text()).find(|piece| piece.call.is_none());
        put(id, piece.as_ref().map_or(0, |piece| piece.id.0 + piece.index as u64));
        put(text_len, piece.as_ref().map_or(0, |piece| piece.text.len() as u64));
        put(is_reasoning, piece.as_ref().is_some_and(|piece| piece.is_reasoning).into());
        *text = piece.map_or(ptr::null(), |piece| lend_text(piece.text, None));
        Ok(())
    })
}
