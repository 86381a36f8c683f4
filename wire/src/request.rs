//! Reads a request from a JSON object.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use engine::json::Lenient;
use engine::{
    AdapterChoice, AdapterId, Chat, Constraint, Embedding, Penalties, Pooling, Prompt, Request, Sampling, Speculation,
    ToolChoice, Tools,
};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Alone,
    /// A session's next turn, which needs no prompt.
    Turn,
    /// A session's settings.
    Settings,
}

/// What the fields mean depends on this.
pub struct Context<'a> {
    pub purpose: Purpose,
    pub adapters: &'a Adapters,
    /// The model's own way to embed.
    pub embedding: Embedding,
}

/// The caller sets the request's `session`.
pub fn read_request(fields: Map<String, Value>, context: &Context) -> Result<Request> {
    let fields: Fields = serde_path_to_error::deserialize(Lenient(fields.into()))?;
    fields.into_request(context)
}

/// A field that is null counts as absent.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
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
    system_message: Option<String>,
    state_message: Option<String>,
    reply_start: Option<String>,
    continue_final_message: Option<bool>,
    regenerate: Option<bool>,
    after_tool_results: Option<bool>,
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

/// By the names that they were loaded under.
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

impl Fields {
    fn into_request(self, context: &Context) -> Result<Request> {
        let own = context.embedding;
        let choice = ToolChoice::from_json(&self.tool_choice)?;
        let in_session = context.purpose != Purpose::Alone;
        ensure!(
            in_session || self.tools.is_some() || matches!(choice, ToolChoice::Auto | ToolChoice::None),
            "tool_choice needs tools"
        );
        ensure!(self.continuations.as_ref().is_none_or(|texts| !texts.is_empty()), "continuations is empty");
        ensure!(self.documents.as_ref().is_none_or(|texts| !texts.is_empty()), "documents is empty");
        let is_chat = self.prompt.is_none() && self.tokens.is_none();
        let may_be_text = self.prompt.is_some() || context.purpose == Purpose::Settings;
        ensure!(self.template_variables.is_none() || is_chat, "template_variables needs messages");
        ensure!(self.drop_old_turns != Some(true) || is_chat, "drop_old_turns needs messages");
        ensure!(self.parse_special != Some(true) || may_be_text, "parse_special applies only to prompt");
        let parallel = self.parallel_tool_calls != Some(false);
        ensure!(self.adapter_scale.is_none() || self.adapter.is_some(), "adapter_scale needs adapter");
        ensure!(self.normalize.is_none() || self.pooling.is_some(), "normalize needs pooling");
        let find = |name: String| {
            context
                .adapters
                .get(&name)
                .ok_or_else(|| anyhow!("no adapter is named {name:.80?}; load it under that name"))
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
        Ok(Request {
            system_message: self.system_message,
            state_message: self.state_message,
            reply_start: self.reply_start,
            continue_final_message: self.continue_final_message.unwrap_or_default(),
            regenerate: self.regenerate.unwrap_or_default(),
            after_tool_results: self.after_tool_results.unwrap_or_default(),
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
        })
    }
}
