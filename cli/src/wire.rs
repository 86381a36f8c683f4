//! Requests and results as JSON.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use engine::text::Chat;
use engine::{AdapterChoice, AdapterId, Completion, Embedding, Finish, Pooling, Prompt, Request, Sampling};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::lines::MAX_LINE_BYTES;

/// A field that is null counts as absent.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    #[serde(default)]
    id: Value,
    prompt: Option<String>,
    messages: Option<Vec<Value>>,
    tokens: Option<Vec<u32>>,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    stop: Option<Stop>,
    json_schema: Option<IgnoredAny>,
    priority: Option<i32>,
    ignore_eos: Option<bool>,
    logprobs: Option<bool>,
    prompt_logprobs: Option<bool>,
    deadline_us: Option<u64>,
    drop_old_turns: Option<bool>,
    parse_special: Option<bool>,
    template_variables: Option<Map<String, Value>>,
    session: Option<String>,
    adapter: Option<String>,
    adapter_scale: Option<f32>,
    pooling: Option<PoolingName>,
    normalize: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum PoolingName {
    Mean,
    Last,
}

/// By the names that `--adapter` gave them.
pub type Adapters = BTreeMap<String, AdapterId>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// A request, with what only its sender knows about it.
pub struct Job {
    pub request: Request,
    pub label: Label,
}

pub struct Label {
    pub id: Value,
    /// The sender's name for a conversation.
    pub session: Option<String>,
    logprobs: bool,
    prompt_logprobs: bool,
}

impl Job {
    pub fn parse(line: &[u8], adapters: &Adapters) -> Result<Self> {
        ensure!(line.len() <= MAX_LINE_BYTES, "the line is too long; the limit is {MAX_LINE_BYTES} bytes");
        let text = str::from_utf8(line).map_err(|cause| anyhow!("the line is not UTF-8: {cause}"))?;
        ensure!(text.trim_start().starts_with('{'), "invalid JSON: a request is an object, all on one line");
        engine::json::check_size(line)?;
        let mut json = serde_json::Deserializer::from_str(text);
        let fields: Fields = serde_path_to_error::deserialize(&mut json).map_err(|error| match error.inner() {
            cause if cause.is_data() => anyhow!("{error}"),
            cause => anyhow!("invalid JSON: {cause}"),
        })?;
        json.end().map_err(|cause| anyhow!("invalid JSON: {cause}"))?;
        fields.into_job(adapters)
    }
}

impl Fields {
    fn into_job(self, adapters: &Adapters) -> Result<Job> {
        ensure!(self.json_schema.is_none(), "json_schema is not supported yet");
        ensure!(self.template_variables.is_none() || self.messages.is_some(), "template_variables needs messages");
        ensure!(self.drop_old_turns != Some(true) || self.messages.is_some(), "drop_old_turns needs messages");
        ensure!(self.parse_special != Some(true) || self.prompt.is_some(), "parse_special applies only to prompt");
        ensure!(self.adapter_scale.is_none() || self.adapter.is_some(), "adapter_scale needs adapter");
        ensure!(self.normalize.is_none() || self.pooling.is_some(), "normalize needs pooling");
        let find = |name: String| {
            adapters
                .get(&name)
                .ok_or_else(|| anyhow!("no adapter is named {name:.80?}; load it with --adapter NAME=PATH"))
        };
        let adapter = self.adapter.map(find).transpose()?;
        let pooling = self.pooling.map(|name| match name {
            PoolingName::Mean => Pooling::Mean,
            PoolingName::Last => Pooling::Last,
        });
        let defaults = Request::new(match (self.prompt, self.messages, self.tokens) {
            (Some(text), None, None) => Prompt::Text(text),
            (None, Some(messages), None) => {
                Prompt::Chat(Chat { messages, variables: self.template_variables.unwrap_or_default() })
            }
            (None, None, Some(tokens)) => Prompt::Tokens(tokens),
            _ => bail!("a request needs exactly one of prompt, messages and tokens"),
        });
        let request = Request {
            max_tokens: self.max_tokens,
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(defaults.sampling.temperature),
                top_k: self.top_k.unwrap_or(defaults.sampling.top_k),
                top_p: self.top_p.unwrap_or(defaults.sampling.top_p),
                min_p: self.min_p.unwrap_or(defaults.sampling.min_p),
            },
            seed: self.seed,
            stop: match self.stop {
                Some(Stop::One(stop)) => vec![stop],
                Some(Stop::Many(stops)) => stops,
                None => Vec::new(),
            },
            priority: self.priority.unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or_default(),
            logprobs: self.logprobs.unwrap_or_default(),
            prompt_logprobs: self.prompt_logprobs.unwrap_or_default(),
            deadline_us: self.deadline_us,
            drop_old_turns: self.drop_old_turns.unwrap_or_default(),
            parse_special: self.parse_special.unwrap_or_default(),
            adapter: adapter.map(|&id| AdapterChoice { id, scale: self.adapter_scale.unwrap_or(1.0) }),
            embedding: pooling.map(|pooling| Embedding { pooling, normalize: self.normalize.unwrap_or(true) }),
            ..defaults
        };
        let Request { logprobs, prompt_logprobs, .. } = request;
        Ok(Job { request, label: Label { id: self.id, session: self.session, logprobs, prompt_logprobs } })
    }
}

/// The id of a bad line, if it comes before the JSON breaks off; otherwise null.
pub fn salvage_id(line: &[u8]) -> Value {
    struct FindId<'a>(&'a mut Value);
    impl<'de> Visitor<'de> for FindId<'_> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
            while let Some(name) = fields.next_key::<String>()? {
                if name == "id" {
                    let id: &serde_json::value::RawValue = fields.next_value()?;
                    *self.0 = engine::json::parse(id.get()).unwrap_or_default();
                    return Ok(());
                }
                fields.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }
    let mut id = Value::Null;
    let _ = serde_json::Deserializer::from_slice(line).deserialize_map(FindId(&mut id));
    id
}

pub fn error_line(id: &Value, cause: impl std::fmt::Display) -> String {
    json!({"id": id, "error": cause.to_string()}).to_string()
}

#[derive(Serialize)]
struct Outcome<'a> {
    id: &'a Value,
    text: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning: &'a str,
    #[serde(skip_serializing_if = "<[f32]>::is_empty")]
    embedding: &'a [f32],
    tokens: &'a [u32],
    prompt_tokens: &'a [u32],
    finish_reason: &'a str,
    finish_detail: &'a str,
    cached_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [f32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<&'a [f32]>,
    dropped_messages: usize,
    preemptions: u32,
    timings: Value,
}

pub fn result_line(label: &Label, completion: &Completion) -> String {
    let (finish_reason, finish_detail) = match &completion.finish {
        Finish::EndToken => ("stop", "end_token"),
        Finish::StopString => ("stop", "stop_string"),
        Finish::MaxTokens => ("length", "max_tokens"),
        Finish::ContextFull => ("length", "context_full"),
        Finish::Cancelled => ("cancelled", "cancelled"),
        Finish::Deadline => ("cancelled", "deadline"),
        Finish::Failed(error) => return error_line(&label.id, error),
    };
    let engine::Timings { queued_us, first_token_us, total_us } = completion.timings;
    let outcome = Outcome {
        id: &label.id,
        text: &completion.text,
        reasoning: &completion.reasoning,
        embedding: &completion.embedding,
        tokens: &completion.tokens,
        prompt_tokens: &completion.prompt_tokens,
        finish_reason,
        finish_detail,
        cached_tokens: completion.cached_tokens,
        logprobs: label.logprobs.then_some(&completion.logprobs),
        prompt_logprobs: label.prompt_logprobs.then_some(&completion.prompt_logprobs),
        dropped_messages: completion.dropped_messages,
        preemptions: completion.preemptions,
        timings: json!({"queued_us": queued_us, "first_token_us": first_token_us, "total_us": total_us}),
    };
    serde_json::to_string(&outcome).expect("a result is plain data")
}
