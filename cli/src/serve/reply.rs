//! Writes completions and pieces as the `choices` of a chat or a completion.

use std::collections::HashMap;
use std::sync::Arc;

use axum::response::sse;
use engine::{Completion, Finish, Prompt, Request, ToolCall};
use serde_json::{Value, json};

use super::error::ApiError;
use super::generate::{Delta, Writer};
use super::{Server, logprobs, new_id, unix_time};

#[derive(Clone, Copy)]
pub enum Form {
    /// A request with `functions` gets its call as `function_call`.
    Chat {
        has_old_calls: bool,
    },
    Text {
        echo: bool,
    },
}

/// What the request asks of its answer.
pub struct Shape {
    pub form: Form,
    pub model: String,
    pub has_usage_chunk: bool,
    pub has_token_ids: bool,
}

/// The `n` replies of one request.
pub fn replies(completion: &Completion) -> impl Iterator<Item = &Completion> {
    [completion].into_iter().chain(&completion.others)
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    generated: usize,
}

impl Usage {
    fn add(&mut self, completion: &Completion) {
        self.prompt += completion.prompt_tokens.len();
        self.cached += completion.cached_tokens;
        self.generated += replies(completion).map(|reply| reply.tokens.len()).sum::<usize>();
    }

    fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        })
    }
}

/// A reply that has ended.
#[derive(Clone, Copy)]
struct Ended<'a> {
    /// The first reply of its request, which holds what is known of the prompt.
    first: &'a Completion,
    reply: &'a Completion,
}

/// The answer to one HTTP request. Reply `i` of the prompt at `place` is the choice `place * n + i`.
pub struct ChoiceWriter {
    server: Arc<Server>,
    shape: Shape,
    id: String,
    created: u64,
    n: usize,
    has_logprobs: bool,
    /// What goes before each prompt's replies.
    echoes: Vec<String>,
    /// For each choice that has had a chunk, the number of calls that it has begun.
    begun_calls: HashMap<usize, usize>,
    usage: Usage,
}

impl ChoiceWriter {
    pub fn new(server: Arc<Server>, shape: Shape, requests: &[Request]) -> Self {
        let echo = |request: &Request| match (shape.form, &request.prompt) {
            (Form::Text { echo: true }, Prompt::Text(text)) => text.clone(),
            (Form::Text { echo: true }, Prompt::Tokens(ids)) => {
                server.dispatch.engine.detokenize(ids, false).unwrap_or_default()
            }
            _ => String::new(),
        };
        Self {
            id: new_id(if matches!(shape.form, Form::Chat { .. }) { "chatcmpl-" } else { "cmpl-" }),
            created: unix_time(),
            n: requests[0].n,
            has_logprobs: requests[0].logprobs || requests[0].top_logprobs > 0,
            echoes: requests.iter().map(echo).collect(),
            begun_calls: HashMap::new(),
            usage: Usage::default(),
            server,
            shape,
        }
    }

    fn is_chat(&self) -> bool {
        matches!(self.shape.form, Form::Chat { .. })
    }

    fn has_old_calls(&self) -> bool {
        matches!(self.shape.form, Form::Chat { has_old_calls: true })
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.is_chat() { chat_object } else { "text_completion" };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.shape.model});
        envelope["choices"] = choices.into();
        envelope
    }

    /// `field` is the one that holds the reply, and `content` its value.
    fn choice(&self, index: usize, field: &str, content: Value, ended: Option<Ended>) -> Value {
        let mut choice = json!({"index": index, field: content, "logprobs": null, "finish_reason": null});
        let Some(Ended { first, reply }) = ended else { return choice };
        let engine = &self.server.dispatch.engine;
        if self.has_logprobs {
            choice["logprobs"] = match self.shape.form {
                Form::Chat { .. } => json!({"content": logprobs::of_tokens(engine, reply), "refusal": null}),
                Form::Text { echo } => logprobs::of_text(engine, echo.then_some(first), reply),
            };
        }
        let finish_reason = match reply.finish {
            Finish::EndToken if !reply.tool_calls.is_empty() && self.has_old_calls() => "function_call",
            Finish::EndToken if !reply.tool_calls.is_empty() => "tool_calls",
            Finish::SchemaMismatch | Finish::StopString if reply.schema_error.is_some() => "error",
            Finish::EndToken | Finish::StopString => "stop",
            _ => "length",
        };
        choice["finish_reason"] = finish_reason.into();
        if let Some(schema_error) = &reply.schema_error {
            choice["schema_error"] = schema_error.as_str().into();
        }
        if self.shape.has_token_ids {
            choice["token_ids"] = json!(reply.tokens);
            choice["prompt_token_ids"] = json!(first.prompt_tokens);
        }
        choice
    }

    fn message(&self, reply: &Completion) -> Value {
        let has_content = !reply.text.is_empty() || reply.tool_calls.is_empty();
        let mut message = json!({"role": "assistant", "content": has_content.then_some(&reply.text), "refusal": null});
        if !reply.reasoning.is_empty() {
            message["reasoning_content"] = reply.reasoning.as_str().into();
        }
        match &reply.tool_calls[..] {
            [] => {}
            [call, ..] if self.has_old_calls() => message["function_call"] = call.to_json()["function"].take(),
            calls => message["tool_calls"] = calls.iter().map(ToolCall::to_json).collect(),
        }
        message
    }

    /// A chat's choice opens with a chunk that has its role.
    fn chunks(&mut self, index: usize, delta: Value, ended: Option<Ended>) -> Vec<sse::Event> {
        let mut choices = Vec::new();
        if self.is_chat() {
            if !self.begun_calls.contains_key(&index) {
                choices.push(self.choice(index, "delta", json!({"role": "assistant", "content": ""}), None));
            }
            self.begun_calls.entry(index).or_default();
            choices.push(self.choice(index, "delta", delta, ended));
        } else {
            choices.push(self.choice(index, "text", delta["content"].as_str().unwrap_or_default().into(), ended));
        }
        choices.into_iter().map(|choice| event(&self.envelope("chat.completion.chunk", vec![choice]))).collect()
    }

    fn call_delta(&self, mut call: Value) -> Value {
        if self.has_old_calls() {
            json!({"function_call": call["function"].take()})
        } else {
            json!({"tool_calls": [call]})
        }
    }
}

impl Writer for ChoiceWriter {
    fn whole(mut self, completions: &[Completion]) -> Value {
        let mut choices = Vec::new();
        for (first, echo) in completions.iter().zip(&self.echoes) {
            self.usage.add(first);
            for reply in replies(first) {
                let (field, content) = match self.shape.form {
                    Form::Chat { .. } => ("message", self.message(reply)),
                    Form::Text { .. } => ("text", format!("{echo}{}", reply.text).into()),
                };
                choices.push(self.choice(choices.len(), field, content, Some(Ended { first, reply })));
            }
        }
        let mut whole = self.envelope("chat.completion", choices);
        whole["usage"] = self.usage.to_json();
        // vLLM has them here for a chat, and in each choice for a completion.
        if self.shape.has_token_ids && self.is_chat() {
            whole["prompt_token_ids"] = json!(completions[0].prompt_tokens);
        }
        whole
    }

    fn delta(&mut self, place: usize, index: usize, delta: Delta) -> Vec<sse::Event> {
        let index = place * self.n + index;
        let begun_calls = self.begun_calls.get(&index).copied().unwrap_or(0);
        let fields = match delta {
            Delta::Reasoning(text) => json!({"reasoning_content": text}),
            Delta::Text(text) => json!({"content": text}),
            Delta::Call { id, name } => self.call_delta(
                json!({"index": begun_calls, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}),
            ),
            Delta::Arguments(text) => self.call_delta(json!({"index": begun_calls - 1, "function": {"arguments": text}})),
        };
        let chunks = self.chunks(index, fields, None);
        if matches!(delta, Delta::Call { .. }) {
            self.begun_calls.insert(index, begun_calls + 1);
        }
        chunks
    }

    /// Each reply has a last chunk, with its logprobs and why it ended.
    fn ending(&mut self, place: usize, first: &Completion) -> Vec<sse::Event> {
        self.usage.add(first);
        let mut chunks = Vec::new();
        for (index, reply) in replies(first).enumerate() {
            chunks.extend(self.chunks(place * self.n + index, json!({}), Some(Ended { first, reply })));
        }
        chunks
    }

    fn closing(&mut self, failure: Option<ApiError>) -> Vec<sse::Event> {
        let mut events = Vec::new();
        if let Some(failure) = failure {
            events.push(event(&failure.body()));
        } else if self.shape.has_usage_chunk {
            let mut chunk = self.envelope("chat.completion.chunk", Vec::new());
            chunk["usage"] = self.usage.to_json();
            events.push(event(&chunk));
        }
        events.push(sse::Event::default().data("[DONE]"));
        events
    }
}

fn event(chunk: &Value) -> sse::Event {
    sse::Event::default().data(chunk.to_string())
}
