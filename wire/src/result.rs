//! Writes a completion as a JSON object.

use engine::{Completion, Finish, Request, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

/// The lists that a request has asked for, which its result has even if they are empty.
#[derive(Clone, Copy)]
pub struct Wanted {
    logprobs: bool,
    prompt_logprobs: bool,
}

impl Wanted {
    pub fn by(request: &Request) -> Self {
        Self { logprobs: request.logprobs || request.top_logprobs > 0, prompt_logprobs: request.prompt_logprobs }
    }
}

#[derive(Serialize)]
pub struct Outcome<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a Value>,
    text: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    #[serde(skip_serializing_if = "<[f32]>::is_empty")]
    embedding: &'a [f32],
    #[serde(skip_serializing_if = "<[f32]>::is_empty")]
    relevance: &'a [f32],
    tokens: &'a [u32],
    prompt_tokens: &'a [u32],
    finish_reason: &'a str,
    finish_detail: &'a str,
    cached_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [f32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<&'a [f32]>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_logprobs: Vec<Vec<(u32, f32)>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_top_logprobs: Vec<Vec<(u32, f32)>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema_error: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    scores: Vec<Score>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    others: Vec<Outcome<'a>>,
    dropped_messages: usize,
    preemptions: u32,
    timings: Value,
}

#[derive(Serialize)]
struct Score {
    logprob: f32,
    tokens: usize,
}

impl<'a> Outcome<'a> {
    /// An error if the request has failed, or any of its replies has.
    pub fn of(completion: &'a Completion, id: Option<&'a Value>, wanted: Wanted) -> Result<Self, &'a engine::Error> {
        let (finish_reason, finish_detail) = match &completion.finish {
            Finish::EndToken if !completion.tool_calls.is_empty() => ("stop", "tool_calls"),
            Finish::EndToken => ("stop", "end_token"),
            Finish::StopString if completion.schema_error.is_some() => ("error", "stop_string"),
            Finish::StopString => ("stop", "stop_string"),
            Finish::MaxTokens => ("length", "max_tokens"),
            Finish::ContextFull => ("length", "context_full"),
            Finish::Cancelled => ("cancelled", "cancelled"),
            Finish::Deadline => ("cancelled", "deadline"),
            Finish::Done => ("stop", "done"),
            Finish::SchemaMismatch => ("error", "schema_mismatch"),
            Finish::Failed(error) => return Err(error),
        };
        let engine::Timings { queued_us, first_token_us, total_us } = completion.timings;
        let pairs = |top: &Vec<engine::TopToken>| top.iter().map(|top| (top.token, top.logprob)).collect();
        Ok(Self {
            id,
            text: &completion.text,
            reasoning: &completion.reasoning,
            embedding: &completion.embedding,
            relevance: &completion.relevance,
            tokens: &completion.tokens,
            prompt_tokens: &completion.prompt_tokens,
            finish_reason,
            finish_detail,
            cached_tokens: completion.cached_tokens,
            // A session's settings may have asked for them.
            logprobs: (wanted.logprobs || !completion.logprobs.is_empty()).then_some(&completion.logprobs),
            prompt_logprobs: wanted.prompt_logprobs.then_some(&completion.prompt_logprobs),
            top_logprobs: completion.top_logprobs.iter().map(pairs).collect(),
            prompt_top_logprobs: completion.prompt_top_logprobs.iter().map(pairs).collect(),
            tool_calls: completion.tool_calls.iter().map(ToolCall::to_json).collect(),
            schema_error: completion.schema_error.as_deref(),
            scores: completion
                .scores
                .iter()
                .map(|score| Score { logprob: score.logprob, tokens: score.tokens })
                .collect(),
            others: completion.others.iter().map(|other| Self::of(other, id, wanted)).collect::<Result<_, _>>()?,
            dropped_messages: completion.dropped_messages,
            preemptions: completion.preemptions,
            timings: json!({"queued_us": queued_us, "first_token_us": first_token_us, "total_us": total_us}),
        })
    }
}
