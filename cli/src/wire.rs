//! Requests and results as JSON.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use engine::Chat;
use engine::json::Lenient;
use engine::{
    AdapterChoice, AdapterId, Completion, Constraint, Embedding, Finish, Penalties, Pooling, Prompt, Request, Sampling,
    Speculation, ToolCall, ToolChoice, Tools,
};
use serde::de::{Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::actions::Action;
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
    stop: Option<Strings>,
    stop_token_ids: Option<Vec<u32>>,
    banned_phrases: Option<Strings>,
    max_reasoning_tokens: Option<usize>,
    json_schema: Option<Value>,
    regex: Option<String>,
    choices: Option<Vec<String>>,
    lark: Option<String>,
    gbnf: Option<String>,
    tools: Option<Value>,
    #[serde(default)]
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    stream_tool_calls: Option<bool>,
    n: Option<usize>,
    continuations: Option<Vec<String>>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_window: Option<usize>,
    dry_multiplier: Option<f32>,
    dry_base: Option<f32>,
    dry_allowed_length: Option<usize>,
    dry_breakers: Option<Vec<String>>,
    logit_bias: Option<BTreeMap<TokenKey, f32>>,
    min_tokens: Option<usize>,
    top_logprobs: Option<usize>,
    speculate: Option<SpeculationName>,
    priority: Option<i32>,
    ignore_eos: Option<bool>,
    logprobs: Option<bool>,
    prompt_logprobs: Option<bool>,
    deadline_us: Option<u64>,
    drop_old_turns: Option<bool>,
    parse_special: Option<bool>,
    template_variables: Option<Map<String, Value>>,
    session: Option<String>,
    action: Option<Action>,
    system_message: Option<String>,
    state_message: Option<String>,
    reply_start: Option<String>,
    continue_final_message: Option<bool>,
    regenerate: Option<bool>,
    unix_time: Option<u64>,
    adapter: Option<String>,
    adapter_scale: Option<f32>,
    pooling: Option<PoolingName>,
    normalize: Option<bool>,
    documents: Option<Vec<String>>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum PoolingName {
    Mean,
    Last,
    #[serde(alias = "cls")]
    First,
    Model,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SpeculationName {
    Off,
    Lookup,
    Draft,
}

/// By the names that `--adapter` gave them.
pub type Adapters = BTreeMap<String, AdapterId>;

/// A list of strings, or one alone.
#[derive(Default)]
pub struct Strings(pub Vec<String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(one) => Ok(Self(vec![one])),
            other => Vec::deserialize(Lenient(other))
                .map(Self)
                .map_err(|_| D::Error::custom("expected a string or a list of strings")),
        }
    }
}

/// A token's id as the name of an object's member.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
struct TokenKey(u32);

impl TryFrom<String> for TokenKey {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let id = engine::json::parse(&name).and_then(|number| u32::deserialize(Lenient(number)));
        id.map(Self).map_err(|_| format!("{name:.80?} is not a token's id"))
    }
}

/// A request, with what only its sender knows about it.
pub struct Job {
    pub request: Request,
    pub label: Label,
    /// What to do with its session, in place of a turn.
    pub action: Option<Action>,
}

pub struct Label {
    pub id: Value,
    /// The sender's name for a conversation.
    pub session: Option<String>,
    logprobs: bool,
    prompt_logprobs: bool,
}

impl Job {
    /// `own` is the model's own way to embed.
    pub fn parse(line: &[u8], adapters: &Adapters, own: Embedding) -> Result<Self> {
        ensure!(line.len() <= MAX_LINE_BYTES, "the line is too long; the limit is {MAX_LINE_BYTES} bytes");
        let text = str::from_utf8(line).map_err(|cause| anyhow!("the line is not UTF-8: {cause}"))?;
        let Value::Object(fields) = engine::json::parse(text).map_err(|cause| anyhow!("invalid JSON: {cause}"))? else {
            bail!("invalid JSON: a request is an object, all on one line");
        };
        let is_setting = |(name, value): &(&String, &Value)| {
            !value.is_null() && !["id", "session", "action"].contains(&name.as_str())
        };
        let setting = fields.iter().find(is_setting).map(|(name, _)| name.clone());
        let fields = Fields::read(fields.into())?;
        if let Some(setting) = setting
            && fields.action.as_ref().is_some_and(|action| !matches!(action, Action::Configure))
        {
            bail!("{setting} has no meaning beside this action");
        }
        fields.into_job(adapters, own)
    }

    pub fn from_json(fields: Value, adapters: &Adapters, own: Embedding) -> Result<Self> {
        Fields::read(fields)?.into_job(adapters, own)
    }
}

impl Fields {
    fn read(fields: Value) -> Result<Self> {
        Ok(serde_path_to_error::deserialize(Lenient(fields))?)
    }

    fn into_job(self, adapters: &Adapters, own: Embedding) -> Result<Job> {
        let choice = ToolChoice::from_json(&self.tool_choice)?;
        let in_session = self.session.is_some();
        ensure!(in_session || self.action.is_none(), "action needs a session");
        ensure!(
            in_session || self.tools.is_some() || matches!(choice, ToolChoice::Auto | ToolChoice::None),
            "tool_choice needs tools"
        );
        ensure!(self.continuations.as_ref().is_none_or(|texts| !texts.is_empty()), "continuations is empty");
        ensure!(self.documents.as_ref().is_none_or(|texts| !texts.is_empty()), "documents is empty");
        let is_chat = self.prompt.is_none() && self.tokens.is_none();
        let may_be_text = self.prompt.is_some() || self.action.is_some();
        ensure!(self.template_variables.is_none() || is_chat, "template_variables needs messages");
        ensure!(self.drop_old_turns != Some(true) || is_chat, "drop_old_turns needs messages");
        ensure!(self.parse_special != Some(true) || may_be_text, "parse_special applies only to prompt");
        let parallel = self.parallel_tool_calls != Some(false);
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
            PoolingName::First => Pooling::First,
            PoolingName::Model => own.pooling,
        });
        let defaults = Request::new(match (self.prompt, self.messages, self.tokens) {
            (Some(text), None, None) => Prompt::Text(text),
            (None, messages, None) if messages.is_some() || in_session || self.system_message.is_some() => {
                let variables = self.template_variables.unwrap_or_default();
                Prompt::Chat(Chat { messages: messages.unwrap_or_default(), variables })
            }
            (None, None, Some(tokens)) => Prompt::Tokens(tokens),
            _ => bail!("a request needs exactly one of prompt, messages and tokens"),
        });
        let request = Request {
            system_message: self.system_message,
            state_message: self.state_message,
            reply_start: self.reply_start,
            continue_final_message: self.continue_final_message.unwrap_or_default(),
            regenerate: self.regenerate.unwrap_or_default(),
            unix_time: self.unix_time,
            max_tokens: self.max_tokens,
            sampling: Sampling {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                repetition_penalty: self.repetition_penalty,
            },
            penalties: Penalties {
                presence: self.presence_penalty.unwrap_or(defaults.penalties.presence),
                frequency: self.frequency_penalty.unwrap_or(defaults.penalties.frequency),
                window: self.penalty_window.unwrap_or(defaults.penalties.window),
                dry_multiplier: self.dry_multiplier.unwrap_or(defaults.penalties.dry_multiplier),
                dry_base: self.dry_base.unwrap_or(defaults.penalties.dry_base),
                dry_allowed_length: self.dry_allowed_length.unwrap_or(defaults.penalties.dry_allowed_length),
                dry_breakers: self.dry_breakers.unwrap_or(defaults.penalties.dry_breakers),
            },
            logit_bias: self.logit_bias.into_iter().flatten().map(|(token, bias)| (token.0, bias)).collect(),
            min_tokens: self.min_tokens.unwrap_or_default(),
            top_logprobs: self.top_logprobs.unwrap_or_default(),
            constraint: Constraint::at_most_one([
                self.json_schema.map(|schema| Constraint::JsonSchema(schema.to_string())),
                self.regex.map(Constraint::Regex),
                self.choices.map(Constraint::Choices),
                self.lark.map(Constraint::Lark),
                self.gbnf.map(Constraint::Gbnf),
            ])?,
            tools: match self.tools {
                Some(tools) => Some(Tools { json: tools.to_string(), choice, parallel }),
                None => Tools::of_session(choice, parallel),
            },
            stream_tool_calls: self.stream_tool_calls.unwrap_or_default(),
            n: self.n.unwrap_or(defaults.n),
            continuations: self.continuations.unwrap_or_default(),
            speculation: self.speculate.map(|name| match name {
                SpeculationName::Off => Speculation::Off,
                SpeculationName::Lookup => Speculation::Lookup,
                SpeculationName::Draft => Speculation::Draft,
            }),
            seed: self.seed,
            stop: self.stop.unwrap_or_default().0,
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            banned_phrases: self.banned_phrases.unwrap_or_default().0,
            max_reasoning_tokens: self.max_reasoning_tokens,
            priority: self.priority.unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or_default(),
            logprobs: self.logprobs.unwrap_or_default(),
            prompt_logprobs: self.prompt_logprobs.unwrap_or_default(),
            deadline_us: self.deadline_us,
            drop_old_turns: self.drop_old_turns.unwrap_or_default(),
            parse_special: self.parse_special.unwrap_or_default(),
            adapter: adapter.map(|&id| AdapterChoice { id, scale: self.adapter_scale.unwrap_or(1.0) }),
            embedding: pooling.map(|pooling| Embedding { pooling, normalize: self.normalize.unwrap_or(own.normalize) }),
            documents: self.documents.unwrap_or_default(),
            truncate: self.truncate.unwrap_or_default(),
            ..defaults
        };
        let (logprobs, prompt_logprobs) = (request.logprobs || request.top_logprobs > 0, request.prompt_logprobs);
        let label = Label { id: self.id, session: self.session, logprobs, prompt_logprobs };
        Ok(Job { request, label, action: self.action })
    }
}

/// `None` unless the piece is of a tool call.
pub fn piece_line(label: &Label, piece: &engine::Piece) -> Option<String> {
    let call = piece.call.as_ref()?;
    let delta = json!({"index": call.index, "id": call.id, "name": call.name, "arguments": piece.text});
    Some(json!({"id": label.id, "reply": piece.index, "tool_call_piece": delta}).to_string())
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

pub fn result_line(label: &Label, completion: &Completion) -> String {
    match outcome(label, completion) {
        Ok(outcome) => serde_json::to_string(&outcome).expect("a result is plain data"),
        Err(error) => error_line(&label.id, error),
    }
}

fn outcome<'a>(label: &'a Label, completion: &'a Completion) -> Result<Outcome<'a>, &'a engine::Error> {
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
    Ok(Outcome {
        id: &label.id,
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
        logprobs: (label.logprobs || !completion.logprobs.is_empty()).then_some(&completion.logprobs),
        prompt_logprobs: label.prompt_logprobs.then_some(&completion.prompt_logprobs),
        top_logprobs: completion.top_logprobs.iter().map(pairs).collect(),
        prompt_top_logprobs: completion.prompt_top_logprobs.iter().map(pairs).collect(),
        tool_calls: completion.tool_calls.iter().map(ToolCall::to_json).collect(),
        schema_error: completion.schema_error.as_deref(),
        scores: completion.scores.iter().map(|score| Score { logprob: score.logprob, tokens: score.tokens }).collect(),
        others: completion.others.iter().map(|other| outcome(label, other)).collect::<Result<_, _>>()?,
        dropped_messages: completion.dropped_messages,
        preemptions: completion.preemptions,
        timings: json!({"queued_us": queued_us, "first_token_us": first_token_us, "total_us": total_us}),
    })
}
