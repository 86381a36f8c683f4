//! What requests give back.

use std::ffi::c_char;
use std::ptr;

use super::library::{ENGINE_OK, EngineRequestId, EngineSessionId, EngineStatus, status_of};
use super::output::Loan;
use crate::{Completion, Finish, ToolCall};

pub const ENGINE_FINISH_END_TOKEN: u32 = 0;
pub const ENGINE_FINISH_STOP_STRING: u32 = 1;
pub const ENGINE_FINISH_MAX_TOKENS: u32 = 2;
/// The context has no room for another token.
pub const ENGINE_FINISH_CONTEXT_FULL: u32 = 3;
pub const ENGINE_FINISH_CANCELLED: u32 = 4;
pub const ENGINE_FINISH_DEADLINE: u32 = 5;
/// The completion's `status` and `error` say why.
pub const ENGINE_FINISH_FAILED: u32 = 6;
/// A save or a restore has succeeded.
pub const ENGINE_FINISH_DONE: u32 = 7;
/// It ended with an end token, but its answer or a call does not fit its schema. `schema_error` says why.
pub const ENGINE_FINISH_SCHEMA_MISMATCH: u32 = 8;

/// How a request ended. Only `error` and `next` are ever NULL.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineCompletion {
    pub size: u64,
    pub id: EngineRequestId,
    /// An ENGINE_FINISH_ value.
    pub finish: u32,
    /// ENGINE_OK and NULL, unless the request failed.
    pub status: EngineStatus,
    pub error: *const c_char,
    pub error_len: u64,
    /// The whole reply, without its reasoning, a stop string or end token.
    pub text: *const c_char,
    pub text_len: u64,
    /// The generated ids, with those of a stop string or end token.
    pub tokens: *const u32,
    pub token_count: u64,
    /// All that the model saw before the reply, a session's history included.
    pub prompt_tokens: *const u32,
    pub prompt_token_count: u64,
    /// If asked for: each token's natural log probability, before penalties, constraints and temperature.
    pub logprobs: *const f32,
    pub logprob_count: u64,
    /// The same for the prompt, from its second token on.
    pub prompt_logprobs: *const f32,
    pub prompt_logprob_count: u64,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: u64,
    /// Messages that `drop_old_turns` left out: the first so many after the system message.
    pub dropped_messages: u64,
    pub preemptions: u64,
    /// From submission to its first slot, to its first token (0 if it made none), and to its end.
    pub queued_us: u64,
    pub first_token_us: u64,
    pub total_us: u64,
    /// What a chat reply thought before its answer, such as the text within `<think>` and `</think>`.
    pub reasoning: *const c_char,
    pub reasoning_len: u64,
    /// For a request with `pooling` that ended with ENGINE_FINISH_MAX_TOKENS.
    pub embedding: *const f32,
    pub embedding_count: u64,
    /// If asked for: the `top_count` likeliest tokens at each of the `token_count` positions, in order.
    pub top_tokens: *const u32,
    pub top_logprobs: *const f32,
    pub top_count: u64,
    /// The reply's whole calls, which are not part of `text`, as a list in the OpenAI shape.
    pub tool_calls_json: *const c_char,
    pub tool_calls_json_len: u64,
    /// The same as C strings: each call's name, and its arguments as a JSON object.
    pub tool_names: *const *const c_char,
    pub tool_arguments: *const *const c_char,
    pub tool_call_count: u64,
    /// For each continuation, the sum of its tokens' log probabilities and their number. The request then ends with
    /// ENGINE_FINISH_MAX_TOKENS.
    pub scores: *const f32,
    pub score_token_counts: *const u32,
    pub score_count: u64,
    /// The next of a request's `n` replies. It is freed with the first.
    pub next: *const EngineCompletion,
    /// For each document, the reranker's logit, which is higher for a better match. The request then ends with
    /// ENGINE_FINISH_MAX_TOKENS, and `prompt_tokens` holds every pair of query and document, one after another.
    pub relevance: *const f32,
    pub relevance_count: u64,
    /// The bytes of a save that was given no path.
    pub saved: *const u8,
    pub saved_len: u64,
    /// The sessions that a restore has opened.
    pub sessions: *const EngineSessionId,
    pub session_count: u64,
    /// If the request has both `prompt_logprobs` and `top_logprobs`: that many of the likeliest tokens for each of
    /// `prompt_logprobs`, one run after another.
    pub prompt_top_tokens: *const u32,
    pub prompt_top_logprobs: *const f32,
    pub prompt_top_count: u64,
    /// Why the answer does not fit `json_schema`, or a call its tool's parameters. Empty if all fit.
    pub schema_error: *const c_char,
    pub schema_error_len: u64,
}

pub fn lend_completion(completion: Completion) -> *const EngineCompletion {
    let mut loan = Loan::default();
    let first = keep_completion(completion, &mut loan);
    loan.lend(first)
}

/// Converts the first reply. The loan keeps all that it points to, the other replies included.
pub fn keep_completion(mut completion: Completion, loan: &mut Loan) -> EngineCompletion {
    let mut next = ptr::null();
    while let Some(other) = completion.others.pop() {
        let other = convert(other, next, loan);
        next = loan.keep(vec![other]);
    }
    convert(completion, next, loan)
}

fn convert(completion: Completion, next: *const EngineCompletion, loan: &mut Loan) -> EngineCompletion {
    let (finish, failure) = match completion.finish {
        Finish::EndToken => (ENGINE_FINISH_END_TOKEN, None),
        Finish::StopString => (ENGINE_FINISH_STOP_STRING, None),
        Finish::MaxTokens => (ENGINE_FINISH_MAX_TOKENS, None),
        Finish::ContextFull => (ENGINE_FINISH_CONTEXT_FULL, None),
        Finish::Cancelled => (ENGINE_FINISH_CANCELLED, None),
        Finish::Deadline => (ENGINE_FINISH_DEADLINE, None),
        Finish::Done => (ENGINE_FINISH_DONE, None),
        Finish::SchemaMismatch => (ENGINE_FINISH_SCHEMA_MISMATCH, None),
        Finish::Failed(error) => (ENGINE_FINISH_FAILED, Some(error)),
    };
    let top = completion.top_logprobs.concat();
    let calls = completion.tool_calls;
    let scores = completion.scores;
    let prompt_top = completion.prompt_top_logprobs.concat();
    let calls_json = calls.iter().map(ToolCall::to_json).collect::<serde_json::Value>().to_string();
    let (names, arguments): (Vec<_>, Vec<_>) =
        calls.into_iter().map(|call| (loan.keep_text(call.name), loan.keep_text(call.arguments))).unzip();
    EngineCompletion {
        size: size_of::<EngineCompletion>() as u64,
        id: completion.id.0,
        finish,
        status: failure.as_ref().map_or(ENGINE_OK, |error| status_of(error.kind)),
        error_len: failure.as_ref().map_or(0, |error| error.message.len() as u64),
        error: failure.map_or(ptr::null(), |error| loan.keep_text(error.message)),
        text_len: completion.text.len() as u64,
        text: loan.keep_text(completion.text),
        token_count: completion.tokens.len() as u64,
        tokens: loan.keep(completion.tokens),
        prompt_token_count: completion.prompt_tokens.len() as u64,
        prompt_tokens: loan.keep(completion.prompt_tokens),
        logprob_count: completion.logprobs.len() as u64,
        logprobs: loan.keep(completion.logprobs),
        prompt_logprob_count: completion.prompt_logprobs.len() as u64,
        prompt_logprobs: loan.keep(completion.prompt_logprobs),
        cached_tokens: completion.cached_tokens as u64,
        dropped_messages: completion.dropped_messages as u64,
        preemptions: completion.preemptions.into(),
        queued_us: completion.timings.queued_us,
        first_token_us: completion.timings.first_token_us,
        total_us: completion.timings.total_us,
        reasoning_len: completion.reasoning.len() as u64,
        reasoning: loan.keep_text(completion.reasoning),
        embedding_count: completion.embedding.len() as u64,
        embedding: loan.keep(completion.embedding),
        top_tokens: loan.keep(top.iter().map(|top| top.token).collect()),
        top_logprobs: loan.keep(top.iter().map(|top| top.logprob).collect()),
        top_count: completion.top_logprobs.first().map_or(0, Vec::len) as u64,
        tool_calls_json_len: calls_json.len() as u64,
        tool_calls_json: loan.keep_text(calls_json),
        tool_call_count: names.len() as u64,
        tool_names: loan.keep(names),
        tool_arguments: loan.keep(arguments),
        scores: loan.keep(scores.iter().map(|score| score.logprob).collect()),
        score_token_counts: loan.keep(scores.iter().map(|score| score.tokens as u32).collect()),
        score_count: scores.len() as u64,
        next,
        relevance_count: completion.relevance.len() as u64,
        relevance: loan.keep(completion.relevance),
        saved_len: completion.saved.len() as u64,
        saved: loan.keep(completion.saved),
        session_count: completion.sessions.len() as u64,
        sessions: loan.keep(completion.sessions.iter().map(|session| session.0).collect()),
        prompt_top_tokens: loan.keep(prompt_top.iter().map(|top| top.token).collect()),
        prompt_top_logprobs: loan.keep(prompt_top.iter().map(|top| top.logprob).collect()),
        prompt_top_count: prompt_top.len() as u64,
        schema_error_len: completion.schema_error.as_ref().map_or(0, String::len) as u64,
        schema_error: loan.keep_text(completion.schema_error.unwrap_or_default()),
    }
}
