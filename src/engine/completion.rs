//! What comes back for a request: its status, its pieces of text, and its completion.

use crate::sample::TopToken;
use crate::sched::{RequestId, SessionId, State};
use crate::{Error, Result, ToolCall};

/// A request gives pieces if it streams, and then exactly one completion.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Piece(Piece),
    Completed(Box<Completion>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    /// One of `stop`, or of `stop_token_ids`.
    StopString,
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
    Cancelled,
    Deadline,
    Failed(Error),
    /// A save or a restore has succeeded.
    Done,
    /// It ended with an end token, but its answer or a call does not fit its schema. `schema_error` says why.
    SchemaMismatch,
}

impl Finish {
    /// Whether the reply ended by itself, which is when it becomes part of its session.
    pub fn is_complete(&self) -> bool {
        matches!(self, Self::EndToken | Self::StopString | Self::MaxTokens | Self::ContextFull | Self::SchemaMismatch)
    }
}

/// Times count from submission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// Until it first had a slot.
    pub queued_us: u64,
    /// 0 if it made no token.
    pub first_token_us: u64,
    pub total_us: u64,
}

/// How likely a continuation is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The sum over its tokens.
    pub logprob: f32,
    pub tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub id: RequestId,
    pub finish: Finish,
    /// The answer, without any reasoning.
    pub text: String,
    /// What a chat reply thought before its answer.
    pub reasoning: String,
    /// Empty unless it was asked for and the whole prompt was computed.
    pub embedding: Vec<f32>,
    /// Includes a final end token, and the tokens of a stop string.
    pub tokens: Vec<u32>,
    pub prompt_tokens: Vec<u32>,
    /// One per token, if asked for.
    pub logprobs: Vec<f32>,
    /// For each token, if asked for: the likeliest ones, in order.
    pub top_logprobs: Vec<Vec<TopToken>>,
    /// The calls that are whole. They are not part of `text`.
    pub tool_calls: Vec<ToolCall>,
    /// Why the answer does not fit the request's JSON schema, or a call its tool's. `None` if all fit.
    pub schema_error: Option<String>,
    /// One per continuation, once all are scored.
    pub scores: Vec<Score>,
    /// One per document, once all are scored: the reranker's logit, which is higher for a better match.
    /// `prompt_tokens` then holds every pair of query and document, one after another.
    pub relevance: Vec<f32>,
    /// The replies after this first one, of a request for `n`.
    pub others: Vec<Completion>,
    /// One per prompt token from the second on, if asked for.
    pub prompt_logprobs: Vec<f32>,
    /// For each of those, if `top_logprobs` was asked for too: the likeliest tokens in its place, in order.
    pub prompt_top_logprobs: Vec<Vec<TopToken>>,
    pub cached_tokens: usize,
    /// Messages left out to fit the context: the first so many after the system prompt.
    pub dropped_messages: usize,
    pub preemptions: u32,
    pub timings: Timings,
    /// The bytes of a save that was given no path.
    pub saved: Vec<u8>,
    /// The sessions that a restore has opened.
    pub sessions: Vec<SessionId>,
}

impl Completion {
    /// An error if the request has failed, or any of its `n` replies has.
    pub fn into_result(self) -> Result<Self> {
        for reply in [&self].into_iter().chain(&self.others) {
            if let Finish::Failed(error) = &reply.finish {
                return Err(error.clone());
            }
        }
        Ok(self)
    }

    pub(super) fn empty(id: RequestId, finish: Finish) -> Self {
        Self {
            id,
            finish,
            text: String::new(),
            reasoning: String::new(),
            embedding: Vec::new(),
            tokens: Vec::new(),
            prompt_tokens: Vec::new(),
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            prompt_top_logprobs: Vec::new(),
            cached_tokens: 0,
            dropped_messages: 0,
            preemptions: 0,
            timings: Timings::default(),
            top_logprobs: Vec::new(),
            tool_calls: Vec::new(),
            schema_error: None,
            scores: Vec::new(),
            relevance: Vec::new(),
            others: Vec::new(),
            saved: Vec::new(),
            sessions: Vec::new(),
        }
    }
}

/// Whole characters of a streaming reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub id: RequestId,
    /// Which of its `n` replies.
    pub index: usize,
    pub text: String,
    pub is_reasoning: bool,
    /// If set, the text is the next part of this call's JSON arguments. A call's first piece may have no text.
    pub call: Option<StreamedCall>,
}

/// A tool call that is being written. One that the reply's end cuts short is not in the completion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamedCall {
    /// Its place among the reply's calls.
    pub index: usize,
    pub id: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub state: State,
    /// 0 until the prompt is tokenized.
    pub prompt_tokens: usize,
    pub prompt_tokens_done: usize,
    pub generated_tokens: usize,
}

impl Status {
    pub(super) const COMPLETED: Self =
        Self { state: State::Completed, prompt_tokens: 0, prompt_tokens_done: 0, generated_tokens: 0 };
}
