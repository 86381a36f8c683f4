//! Writes completions and pieces as OpenAI's objects.

use std::sync::Arc;

use engine::{Completion, Engine, Finish, Piece, Prompt, Request, ToolCall};
use serde_json::{Map, Value, json};

use super::{Server, unix_time};

/// What OpenAI gives for a token that cannot occur, as JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Chat,
    Text { echo: bool },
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

/// The answer to one HTTP request. Reply `i` of the prompt at `place` is the choice `place * n + i`.
pub struct Writer {
    server: Arc<Server>,
    form: Form,
    id: String,
    created: u64,
    model: String,
    n: usize,
    has_logprobs: bool,
    /// What goes before each prompt's replies.
    echoes: Vec<String>,
    /// Whether each choice has had a chunk.
    has_begun: Vec<bool>,
    usage: Usage,
}

impl Writer {
    pub fn new(server: Arc<Server>, form: Form, model: String, requests: &[Request]) -> Self {
        let echo = |request: &Request| match (form, &request.prompt) {
            (Form::Text { echo: true }, Prompt::Text(text)) => text.clone(),
            (Form::Text { echo: true }, Prompt::Tokens(ids)) => {
                server.dispatch.engine.detokenize(ids, false).unwrap_or_default()
            }
            _ => String::new(),
        };
        Self {
            id: format!("{}-{:032x}", if form == Form::Chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..)),
            created: unix_time(),
            n: requests[0].n,
            has_logprobs: requests[0].logprobs || requests[0].top_logprobs > 0,
            echoes: requests.iter().map(echo).collect(),
            has_begun: Vec::new(),
            usage: Usage::default(),
            server,
            form,
            model,
        }
    }

    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = if self.form == Form::Chat { chat_object } else { "text_completion" };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        envelope
    }

    /// `content` is the field that holds the reply, with its value.
    fn choice(
        &self,
        index: usize,
        (field, content): (&str, Value),
        ended: Option<(&Completion, &Completion)>,
    ) -> Value {
        let engine = &self.server.dispatch.engine;
        let logprobs = ended.filter(|_| self.has_logprobs).map(|(first, reply)| match self.form {
            Form::Chat => chat_logprobs(engine, reply),
            Form::Text { echo } => text_logprobs(engine, echo.then_some(first), reply),
        });
        let finish_reason = ended.map(|(_, reply)| match reply.finish {
            Finish::EndToken if !reply.tool_calls.is_empty() => "tool_calls",
            Finish::EndToken | Finish::StopString => "stop",
            _ => "length",
        });
        json!({"index": index, field: content, "logprobs": logprobs, "finish_reason": finish_reason})
    }

    pub fn whole(&mut self, completions: &[Completion]) -> Value {
        let mut choices = Vec::new();
        for (completion, echo) in completions.iter().zip(&self.echoes) {
            self.usage.add(completion);
            for reply in replies(completion) {
                let content = match self.form {
                    Form::Chat => ("message", message(reply)),
                    Form::Text { .. } => ("text", format!("{echo}{}", reply.text).into()),
                };
                choices.push(self.choice(choices.len(), content, Some((completion, reply))));
            }
        }
        let mut whole = self.envelope("chat.completion", choices);
        whole["usage"] = self.usage.to_json();
        whole
    }

    /// A chat's choice opens with a chunk that has its role.
    fn chunks(&mut self, index: usize, delta: Value, ended: Option<(&Completion, &Completion)>) -> Vec<Value> {
        self.has_begun.resize(self.has_begun.len().max(index + 1), false);
        let opens = self.form == Form::Chat && !std::mem::replace(&mut self.has_begun[index], true);
        let opening = opens.then(|| self.choice(index, ("delta", json!({"role": "assistant", "content": ""})), None));
        let content = match self.form {
            Form::Chat => ("delta", delta),
            Form::Text { .. } => ("text", delta["content"].as_str().unwrap_or_default().into()),
        };
        let choices = opening.into_iter().chain([self.choice(index, content, ended)]);
        choices.map(|choice| self.envelope("chat.completion.chunk", vec![choice])).collect()
    }

    pub fn piece(&mut self, place: usize, piece: &Piece) -> Vec<Value> {
        let field = if piece.is_reasoning { "reasoning_content" } else { "content" };
        self.chunks(place * self.n + piece.index, json!({field: piece.text}), None)
    }

    /// For each reply: its tool calls, each whole, and a last chunk with its logprobs and why it ended.
    pub fn ending(&mut self, place: usize, completion: &Completion) -> Vec<Value> {
        self.usage.add(completion);
        let mut chunks = Vec::new();
        for (index, reply) in (place * self.n..).zip(replies(completion)) {
            for (number, mut call) in reply.tool_calls.iter().map(ToolCall::to_json).enumerate() {
                call["index"] = number.into();
                chunks.extend(self.chunks(index, json!({"tool_calls": [call]}), None));
            }
            chunks.extend(self.chunks(index, json!({}), Some((completion, reply))));
        }
        chunks
    }

    pub fn usage_chunk(&self) -> Value {
        let mut chunk = self.envelope("chat.completion.chunk", Vec::new());
        chunk["usage"] = self.usage.to_json();
        chunk
    }
}

fn message(reply: &Completion) -> Value {
    let has_content = !reply.text.is_empty() || reply.tool_calls.is_empty();
    let mut message = json!({"role": "assistant", "content": has_content.then_some(&reply.text), "refusal": null});
    if !reply.reasoning.is_empty() {
        message["reasoning_content"] = reply.reasoning.as_str().into();
    }
    if !reply.tool_calls.is_empty() {
        message["tool_calls"] = reply.tool_calls.iter().map(ToolCall::to_json).collect();
    }
    message
}

/// Each token of a reply but an end token, with its log probability and the most likely tokens in its place.
fn scored(reply: &Completion) -> impl Iterator<Item = ((u32, f32), impl Iterator<Item = (u32, f32)>)> {
    let shown = reply.tokens.len().saturating_sub(usize::from(reply.finish == Finish::EndToken));
    reply.tokens[..shown].iter().zip(&reply.logprobs).enumerate().map(|(at, (&token, &logprob))| {
        let top = reply.top_logprobs.get(at).into_iter().flatten();
        ((token, logprob.max(LEAST_LOGPROB)), top.map(|top| (top.token, top.logprob.max(LEAST_LOGPROB))))
    })
}

/// So that no two look alike, a control token is spelled out, and part of a character is written as its bytes.
fn spelling(engine: &Engine, token: u32) -> String {
    let bytes = engine.token_bytes(token);
    match str::from_utf8(bytes) {
        Ok("") => engine.detokenize(&[token], true).unwrap_or_default(),
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}

fn chat_logprobs(engine: &Engine, reply: &Completion) -> Value {
    let entry = |(token, logprob): (u32, f32)| json!({"token": spelling(engine, token), "logprob": logprob, "bytes": engine.token_bytes(token)});
    let content = scored(reply).map(|(chosen, top)| {
        let mut chosen = entry(chosen);
        chosen["top_logprobs"] = top.map(entry).collect();
        chosen
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}

/// An echoed prompt comes first. Nothing predicts its first token, and it has no lists of likely tokens.
fn text_logprobs(engine: &Engine, echoed: Option<&Completion>, reply: &Completion) -> Value {
    let (mut tokens, mut logprobs, mut tops) = (Vec::new(), Vec::new(), Vec::new());
    if let Some(first) = echoed {
        tokens.extend(&first.prompt_tokens);
        logprobs.extend([None].into_iter().chain(first.prompt_logprobs.iter().map(|x| Some(x.max(LEAST_LOGPROB)))));
        tops.resize(tokens.len(), Value::Null);
    }
    for ((token, logprob), top) in scored(reply) {
        tokens.push(token);
        logprobs.push(Some(logprob));
        let top = top.chain([(token, logprob)]).map(|(token, logprob)| (spelling(engine, token), logprob.into()));
        tops.push(top.collect::<Map<_, _>>().into());
    }
    // Offsets count characters, each of which has one byte that does not continue another.
    let characters = |token: u32| engine.token_bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
    let offsets = tokens.iter().scan(0, |offset, &token| Some(std::mem::replace(offset, *offset + characters(token))));
    json!({
        "tokens": tokens.iter().map(|&token| spelling(engine, token)).collect::<Value>(),
        "token_logprobs": logprobs,
        "top_logprobs": tops,
        "text_offset": offsets.collect::<Value>(),
    })
}
