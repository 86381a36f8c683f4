//! The tools and settings that a session's turns take unless they say otherwise. Saves hold them as JSON, so the
//! names here and in the types that they use are part of the format.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::dialogue::take_chat;
use crate::engine::Shared;
use crate::engine::adapters::RememberedAdapter;
use crate::engine::request::{Request, json_len};
use crate::error::{ensure, error};
use crate::sample::{Penalties, Sampling, Speculation};
use crate::system::on_large_stack;
use crate::tools::Toolset;
use crate::{Constraint, Result, Tools};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub max_tokens: Option<usize>,
    min_tokens: usize,
    seed: Option<u64>,
    sampling: Sampling,
    penalties: Penalties,
    /// Each token, and the bits of its bias, as JSON has no infinity.
    logit_bias_bits: Vec<(u32, u32)>,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    banned_phrases: Vec<String>,
    max_reasoning_tokens: Option<usize>,
    ignore_eos: bool,
    priority: i32,
    deadline_us: Option<u64>,
    stream: bool,
    stream_reasoning: bool,
    stream_tool_calls: bool,
    logprobs: bool,
    top_logprobs: usize,
    drop_old_turns: bool,
    parse_special: bool,
    unix_time: Option<u64>,
    constraint: Option<Constraint>,
    tools: Option<Tools>,
    adapter: Option<RememberedAdapter>,
    pub variables: Map<String, Value>,
    /// It changes no reply, and the engine that opens a save may lack a draft model.
    #[serde(skip)]
    speculation: Option<Speculation>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::of(Request::default())
    }
}

/// Gives `own` the session's value if it is at its default.
fn inherit<T: Clone + PartialEq>(own: &mut T, default: &T, sessions: &T) {
    if own == default {
        own.clone_from(sessions);
    }
}

impl Settings {
    /// The request has passed [`Request::check`].
    pub fn new(mut request: Request, shared: &Shared) -> Result<Self> {
        let chat = take_chat(&mut request)?.filter(|chat| chat.messages.is_empty());
        let chat = chat.ok_or_else(|| error!(InvalidArgument, "a session's settings cannot have a prompt"))?;
        let single_turns = [
            ("reply_start", request.reply_start.is_some()),
            ("continue_final_message", request.continue_final_message),
            ("regenerate", request.regenerate),
            ("after_tool_results", request.after_tool_results),
            ("continuations", !request.continuations.is_empty()),
            ("prompt_logprobs", request.prompt_logprobs),
            ("documents", !request.documents.is_empty()),
            ("pin", request.pin),
        ];
        for (name, is_set) in single_turns {
            ensure!(!is_set, InvalidArgument, "{name} belongs to one turn, and cannot be a session's setting");
        }
        request.check_tool_choice()?;
        if let Some(tools) = &request.tools {
            on_large_stack(|| Toolset::new(tools.clone(), &shared.text).map(drop))?;
        }
        if let Some(speculation) = request.speculation {
            shared.options.check_speculation(speculation)?;
        }
        let adapter = request.adapter.map(|choice| shared.mailbox().adapters.remember(choice)).transpose()?;
        Ok(Self { adapter, variables: chat.variables, ..Self::of(request) })
    }

    fn of(request: Request) -> Self {
        // Every field is named, so that a new one has to be placed.
        let Request {
            max_tokens,
            min_tokens,
            seed,
            sampling,
            penalties,
            logit_bias,
            stop,
            stop_token_ids,
            banned_phrases,
            max_reasoning_tokens,
            ignore_eos,
            priority,
            deadline_us,
            stream,
            stream_reasoning,
            stream_tool_calls,
            logprobs,
            top_logprobs,
            drop_old_turns,
            parse_special,
            unix_time,
            constraint,
            tools,
            speculation,
            adapter: _,
            prompt: _,
            session: _,
            system_message: _,
            state_message: _,
            reply_start: _,
            continue_final_message: _,
            regenerate: _,
            after_tool_results: _,
            prompt_logprobs: _,
            pin: _,
            embedding: _,
            n: _,
            continuations: _,
            documents: _,
            truncate: _,
        } = request;
        Self {
            max_tokens,
            min_tokens,
            seed,
            sampling,
            penalties,
            logit_bias_bits: logit_bias.into_iter().map(|(token, bias)| (token, bias.to_bits())).collect(),
            stop,
            stop_token_ids,
            banned_phrases,
            max_reasoning_tokens,
            ignore_eos,
            priority,
            deadline_us,
            stream,
            stream_reasoning,
            stream_tool_calls,
            logprobs,
            top_logprobs,
            drop_old_turns,
            parse_special,
            unix_time,
            constraint,
            tools,
            speculation,
            adapter: None,
            variables: Map::new(),
        }
    }

    /// What it adds to a prompt.
    pub fn prompt_bytes(&self) -> usize {
        self.tools.as_ref().map_or(0, |tools| tools.json.len()) + self.variables.values().map(json_len).sum::<usize>()
    }

    pub fn has_token_ids(&self) -> bool {
        !self.logit_bias_bits.is_empty() || !self.stop_token_ids.is_empty()
    }

    /// For a model with another vocabulary.
    pub fn forget_token_ids(&mut self) {
        self.logit_bias_bits.clear();
        self.stop_token_ids.clear();
    }

    /// Fills the fields that the request leaves at their defaults.
    pub fn fill(&self, request: &mut Request, shared: &Shared) -> Result<()> {
        let defaults = Self::default();
        macro_rules! inherit_each {
            ($($($path:ident).+),+) => {$(inherit(&mut request$(.$path)+, &defaults$(.$path)+, &self$(.$path)+);)+};
        }
        inherit_each!(
            max_tokens,
            min_tokens,
            seed,
            penalties.presence,
            penalties.frequency,
            penalties.window,
            penalties.dry_multiplier,
            penalties.dry_base,
            penalties.dry_allowed_length,
            penalties.dry_breakers,
            stop,
            stop_token_ids,
            max_reasoning_tokens,
            ignore_eos,
            priority,
            deadline_us,
            stream,
            stream_reasoning,
            stream_tool_calls,
            logprobs,
            top_logprobs,
            drop_old_turns,
            parse_special,
            unix_time,
            speculation
        );
        request.sampling = request.sampling.or(self.sampling);
        // A turn that bans one more word must not lift the filter.
        request.banned_phrases.extend_from_slice(&self.banned_phrases);
        if request.logit_bias.is_empty() {
            request.logit_bias.extend(self.logit_bias_bits.iter().map(|&(token, bits)| (token, f32::from_bits(bits))));
        }
        if request.continuations.is_empty() {
            inherit_each!(constraint);
        }
        match (&mut request.tools, &self.tools) {
            (Some(own), Some(sessions)) if own.json.is_empty() => {
                own.json.clone_from(&sessions.json);
                own.parallel &= sessions.parallel;
                inherit(&mut own.choice, &Default::default(), &sessions.choice);
            }
            (own @ None, sessions) => own.clone_from(sessions),
            (Some(_), _) => {}
        }
        if let (None, Some(adapter)) = (request.adapter, &self.adapter) {
            request.adapter = Some(shared.mailbox().adapters.recall(adapter)?);
        }
        Ok(())
    }
}
