//! The one request type, and the checks that need no tokenizing.

use serde_json::Value;

use super::AdapterChoice;
use super::mailbox::Lengths;
use crate::error::{ensure, within};
use crate::model::{Embedding, Pooling};
use crate::sample::{MAX_BIASES, MAX_STOP_TOKENS, MAX_TOP_TOKENS, Penalties, Sampling, Speculation};
use crate::sched::SessionId;
use crate::text::{Chat, LAST_UNIX_TIME, MAX_TEXT_BYTES, check_text_size};
use crate::{Constraint, Result, ToolChoice, Tools};

pub const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_REPLIES: usize = 128;
pub const MAX_CONTINUATIONS: usize = 256;

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Raw text to continue, after the model's start token if it has one.
    Text(String),
    /// Used as given.
    Tokens(Vec<u32>),
    Chat(Chat),
    /// A chat as JSON, parsed off the caller's thread: a list of messages, or an object with `messages` whose other
    /// fields are template variables.
    ChatJson(String),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Prompt,
    /// Reads control tokens that are spelled out in [`Prompt::Text`] as control tokens.
    pub parse_special: bool,
    /// Makes the prompt the session's next turn.
    pub session: Option<SessionId>,
    /// Replaces the system messages that the chat, or its session, begins with.
    pub system_message: Option<String>,
    /// Told to the model at the end of this prompt only, in place of its session's. It never becomes a message.
    pub state_message: Option<String>,
    /// The words that the reply begins with. They are part of the prompt, and not of the completion's text.
    pub reply_start: Option<String>,
    /// The reply goes on from the chat's last message, which is the assistant's.
    pub continue_final_message: bool,
    /// The reply takes the place of the session's last one.
    pub regenerate: bool,
    /// The request is sent again, for the reply to its calls' results. What only its first reply takes is ignored: its
    /// messages, `system_message`, `reply_start`, `continue_final_message`, `regenerate` and a forced choice of tool.
    pub after_tool_results: bool,
    /// The date that the chat template sees, in seconds since 1970. `None` takes the session's, or else the clock's.
    pub unix_time: Option<u64>,
    /// `None` runs to an end token or a full context; 0 only computes the prompt.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// `None` takes a different one for each request.
    pub seed: Option<u64>,
    /// They end the answer and are left out of its text. One may spell control tokens, such as `<|im_start|>`.
    pub stop: Vec<String>,
    /// They end the reply as a stop string does, and add no text.
    pub stop_token_ids: Vec<u32>,
    /// No reply has one of these as whole words, in any case. Each line of an item is a phrase.
    pub banned_phrases: Vec<String>,
    /// Closes a chat reply's reasoning after this many tokens, so that the answer begins.
    pub max_reasoning_tokens: Option<usize>,
    pub ignore_eos: bool,
    /// Lower runs first.
    pub priority: i32,
    /// Ends the request this long after it is submitted.
    pub deadline_us: Option<u64>,
    /// Delivers the reply piece by piece as well.
    pub stream: bool,
    /// Delivers its reasoning in pieces too.
    pub stream_reasoning: bool,
    /// Delivers its tool calls in pieces too.
    pub stream_tool_calls: bool,
    pub logprobs: bool,
    pub prompt_logprobs: bool,
    /// Lets a chat that does not fit the context lose its oldest turns.
    pub drop_old_turns: bool,
    /// Keeps the prompt's KV on the device until it is unpinned.
    pub pin: bool,
    pub adapter: Option<AdapterChoice>,
    /// Asks for the prompt's embedding in place of a reply. [`crate::ModelInfo::embedding`] is the model's own way.
    pub embedding: Option<Embedding>,
    /// Texts that a reranker scores against the prompt, which is their query.
    pub documents: Vec<String>,
    /// Cuts a text to embed, or a query and document, to the context. Otherwise one that is too long is refused.
    pub truncate: bool,
    pub penalties: Penalties,
    /// Added to tokens' logits; minus infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// No end token comes before the reply has this many, unless its grammar allows nothing else.
    pub min_tokens: usize,
    /// Gives this many of the likeliest tokens at each position, and `logprobs`.
    pub top_logprobs: usize,
    /// Holds the answer, but not any reasoning before it. The reply ends when it does, whatever `ignore_eos` says.
    pub constraint: Option<Constraint>,
    pub tools: Option<Tools>,
    /// Replies to make. The one at index `i` is that of the seed `seed + i`.
    pub n: usize,
    /// Texts to score after the prompt, in place of a reply. A session is left as it was.
    pub continuations: Vec<String>,
    /// `None` takes the engine's.
    pub speculation: Option<Speculation>,
}

/// A chat with no new message, to which a session replies unprompted.
impl Default for Request {
    fn default() -> Self {
        Self::new(Prompt::Chat(Chat::default()))
    }
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            parse_special: false,
            session: None,
            system_message: None,
            state_message: None,
            reply_start: None,
            continue_final_message: false,
            regenerate: false,
            after_tool_results: false,
            unix_time: None,
            max_tokens: None,
            sampling: Sampling::default(),
            seed: None,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            banned_phrases: Vec::new(),
            max_reasoning_tokens: None,
            ignore_eos: false,
            priority: 0,
            deadline_us: None,
            stream: false,
            logprobs: false,
            prompt_logprobs: false,
            drop_old_turns: false,
            pin: false,
            stream_reasoning: false,
            stream_tool_calls: false,
            adapter: None,
            embedding: None,
            documents: Vec::new(),
            truncate: false,
            penalties: Penalties::default(),
            logit_bias: Vec::new(),
            min_tokens: 0,
            top_logprobs: 0,
            constraint: None,
            tools: None,
            n: 1,
            continuations: Vec::new(),
            speculation: None,
        }
    }

    /// A chat of one message from the user, or in a session the user's next.
    pub fn user(message: impl Into<String>) -> Self {
        let message = serde_json::json!({"role": "user", "content": message.into()});
        Self::new(Prompt::Chat(Chat { messages: vec![message], ..Chat::default() }))
    }

    /// The sequences that it runs as.
    pub(super) fn sequences(&self) -> usize {
        self.n.max(self.continuations.len()).max(self.documents.len())
    }

    /// Whether it asks for scores or an embedding, and so for no reply.
    pub(super) fn only_reads(&self) -> bool {
        self.embedding.is_some() || self.is_scoring()
    }

    /// Whether its sequences each give a number, and together one completion.
    pub(super) fn is_scoring(&self) -> bool {
        !self.continuations.is_empty() || !self.documents.is_empty()
    }

    /// The bytes of the prompt's text or the number of its tokens, with those of any tools.
    pub(super) fn prompt_len(&self) -> usize {
        let texts: usize = self.chat_texts().iter().filter_map(|(_, text)| text.map(str::len)).sum();
        let beside = texts + self.tools.as_ref().map_or(0, |tools| tools.json.len());
        match &self.prompt {
            Prompt::Text(text) | Prompt::ChatJson(text) => text.len() + beside,
            Prompt::Tokens(tokens) => tokens.len(),
            Prompt::Chat(chat) => {
                chat.messages.iter().chain(chat.variables.values()).map(json_len).sum::<usize>() + beside
            }
        }
    }

    /// The texts that join a chat, with their fields' names.
    fn chat_texts(&self) -> [(&'static str, Option<&str>); 3] {
        [
            ("system_message", self.system_message.as_deref()),
            ("state_message", self.state_message.as_deref()),
            ("reply_start", self.reply_start.as_deref()),
        ]
    }

    /// What preparation has to read of it, which decides how long that takes.
    pub(super) fn input_bytes(&self) -> usize {
        self.prompt_len() + self.continuations.iter().chain(&self.documents).map(String::len).sum::<usize>()
    }

    /// About the memory that it takes while it waits: its input, as text and as tokens, and its records.
    pub(super) fn queued_bytes(&self, input_bytes: usize) -> usize {
        const RECORD_BYTES: usize = 1024;
        let settings = self.stop.iter().map(String::len).sum::<usize>()
            + self.banned_phrases.iter().map(|phrase| phrase.len() + size_of::<String>()).sum::<usize>()
            + size_of_val(&self.logit_bias[..])
            + self.constraint.as_ref().map_or(0, Constraint::bytes);
        input_bytes * (1 + size_of::<u32>()) + settings + RECORD_BYTES * (1 + self.sequences())
    }

    /// What it is likely to stay within once it is tokenized: no token is shorter than a byte.
    pub(super) fn estimated_lengths(&self, prompt_len: usize, context_tokens: usize) -> Lengths {
        /// For a start token, or what a chat template adds.
        const ADDED_TOKENS: usize = 256;
        let added = if matches!(self.prompt, Prompt::Tokens(_)) { 0 } else { ADDED_TOKENS };
        let prompt = context_tokens.min(prompt_len + added);
        let continuation = self.continuations.iter().map(String::len).max();
        let after = if self.only_reads() { continuation.unwrap_or(0) } else { self.max_tokens.unwrap_or(1) };
        Lengths { tokens: context_tokens.min(prompt.saturating_add(after)), pinned_tokens: self.pin.then_some(prompt) }
    }

    fn check_reply(&self, vocabulary: usize) -> Result<()> {
        self.sampling.check()?;
        self.penalties.check()?;
        within("the number of logit biases", self.logit_bias.len(), 0, MAX_BIASES)?;
        for &(token, bias) in &self.logit_bias {
            check_tokens(&[token], vocabulary).map_err(|error| error.within("logit_bias"))?;
            ensure!(!bias.is_nan(), InvalidArgument, "logit_bias: the bias of token {token} is not a number");
        }
        within("the number of stop_token_ids", self.stop_token_ids.len(), 0, MAX_STOP_TOKENS)?;
        check_tokens(&self.stop_token_ids, vocabulary).map_err(|error| error.within("stop_token_ids"))?;
        crate::filter::check_list(&self.banned_phrases)?;
        within("top_logprobs", self.top_logprobs, 0, MAX_TOP_TOKENS.min(vocabulary))?;
        within("n", self.n, 1, MAX_REPLIES)?;
        ensure!(self.n == 1 || self.session.is_none(), InvalidArgument, "a session's turn has one reply; n must be 1");
        if let Some(constraint) = &self.constraint {
            constraint.check()?;
        }
        if let Some(tools) = self.tools.as_ref().filter(|tools| !tools.json.is_empty()) {
            ensure!(self.is_chat(), InvalidArgument, "tools need a chat, not raw text or tokens");
            crate::lark::check_size("tools", tools.json.len())?;
        }
        within("the number of continuations", self.continuations.len(), 0, MAX_CONTINUATIONS)?;
        within("the bytes of all continuations", self.continuations.iter().map(String::len).sum(), 0, MAX_TEXT_BYTES)?;
        let shapes_a_reply = self.n > 1 || self.constraint.is_some();
        ensure!(
            self.continuations.is_empty() || !(shapes_a_reply || self.prompt_logprobs || self.embedding.is_some()),
            InvalidArgument,
            "continuations cannot have n, a constraint, prompt_logprobs or an embedding"
        );
        ensure!(
            !shapes_a_reply || self.embedding.is_none(),
            InvalidArgument,
            "an embedding cannot have n or a constraint"
        );
        Ok(())
    }

    fn is_chat(&self) -> bool {
        matches!(self.prompt, Prompt::Chat(_) | Prompt::ChatJson(_))
    }

    pub(super) fn check_chat_fields(&self) -> Result<()> {
        let flags = [
            ("continue_final_message", self.continue_final_message),
            ("regenerate", self.regenerate),
            ("after_tool_results", self.after_tool_results),
        ];
        for (name, is_set) in self.chat_texts().map(|(name, text)| (name, text.is_some())).into_iter().chain(flags) {
            ensure!(self.is_chat() || !is_set, InvalidArgument, "{name} needs a chat, not raw text or tokens");
        }
        for (name, text) in self.chat_texts() {
            check_text_size(name, text.unwrap_or_default())?;
        }
        ensure!(self.session.is_some() || !self.regenerate, InvalidArgument, "regenerate needs a session");
        ensure!(
            self.session.is_some() || !self.after_tool_results,
            InvalidArgument,
            "after_tool_results needs a session"
        );
        ensure!(
            self.reply_start.is_none() || !self.continue_final_message,
            InvalidArgument,
            "set reply_start or continue_final_message, not both"
        );
        within("unix_time", self.unix_time.unwrap_or(0), 0, LAST_UNIX_TIME)
    }

    /// Once it has its session's tools, a choice without any is an error or means nothing.
    pub(super) fn check_tool_choice(&mut self) -> Result<()> {
        let choice = self.tools.take_if(|tools| tools.json.is_empty()).map(|tools| tools.choice).unwrap_or_default();
        let is_free = matches!(choice, ToolChoice::Auto | ToolChoice::None);
        ensure!(is_free, InvalidArgument, "tool_choice needs tools beside it, or in its session's settings");
        Ok(())
    }

    /// Whether the cache cannot stand in for any of the prompt.
    pub(super) fn needs_every_row(&self) -> bool {
        self.prompt_logprobs || self.embedding.is_some_and(|embedding| embedding.pooling == Pooling::Mean)
    }

    /// What can be refused without tokenizing.
    pub(super) fn check(&self, vocabulary: usize) -> Result<()> {
        self.check_reply(vocabulary)?;
        self.check_chat_fields()?;
        let scale = self.adapter.map_or(0.0, |adapter| adapter.scale);
        ensure!(scale.is_finite(), InvalidArgument, "the adapter's scale is {scale}; it must be finite");
        let is_plain = self.session.is_none() && !self.prompt_logprobs;
        ensure!(
            is_plain || self.embedding.is_none(),
            InvalidArgument,
            "an embedding cannot have a session or prompt_logprobs"
        );
        let stops = self.stop.len();
        ensure!(stops <= MAX_STOPS, InvalidArgument, "there are {stops} stop strings; the limit is {MAX_STOPS}");
        for bytes in self.stop.iter().map(String::len) {
            ensure!(bytes > 0, InvalidArgument, "a stop string is empty");
            ensure!(
                bytes <= MAX_STOP_BYTES,
                InvalidArgument,
                "a stop string has {bytes} bytes; the limit is {MAX_STOP_BYTES}"
            );
        }
        let len = match &self.prompt {
            Prompt::Text(text) | Prompt::ChatJson(text) => text.len(),
            Prompt::Tokens(tokens) => check_tokens(tokens, vocabulary).map(|()| tokens.len())?,
            Prompt::Chat(chat) => chat.messages.len(),
        };
        let has_other_text = self.session.is_some() || self.chat_texts().iter().any(|(_, text)| text.is_some());
        let may_be_empty = has_other_text && matches!(self.prompt, Prompt::Chat(_));
        ensure!(len > 0 || may_be_empty, InvalidArgument, "the prompt is empty");
        ensure!(
            len <= MAX_TEXT_BYTES,
            InvalidArgument,
            "the prompt is too long: {len} bytes or tokens; the limit is {MAX_TEXT_BYTES}"
        );
        Ok(())
    }
}

/// About the length of a value's JSON text.
pub(super) fn json_len(value: &Value) -> usize {
    const PUNCTUATION_OR_NUMBER: usize = 8;
    let inner = match value {
        Value::Null | Value::Bool(_) | Value::Number(_) => 0,
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(json_len).sum(),
        Value::Object(members) => members.iter().map(|(name, member)| name.len() + json_len(member)).sum(),
    };
    inner + PUNCTUATION_OR_NUMBER
}

pub(super) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    let stray = tokens.iter().find(|&&token| token as usize >= vocabulary);
    ensure!(
        stray.is_none(),
        InvalidArgument,
        "token {} is out of range; ids go up to {}",
        stray.unwrap_or(&0),
        vocabulary - 1
    );
    Ok(())
}
