//! `EngineRequest`.

use std::ffi::c_char;
use std::ptr;

use super::barrier::guard;
use super::input::{choice, count_if_set, if_set, optional_text, slice, texts};
use super::library::{
    ENGINE_NUL_TERMINATED, ENGINE_UNSET, ENGINE_UNSET_32, ENGINE_UNSET_FLOAT, EngineAdapterId, EngineSessionId,
    EngineStatus,
};
use super::options::speculation;
use super::sized;
use crate::error::{ensure, error};
use crate::headroom;
use crate::sample::{MAX_BIASES, MAX_BREAKERS, MAX_STOP_TOKENS};
use crate::text::{Chat, MAX_TEXT_BYTES, text_message};
use crate::{
    AdapterChoice, AdapterId, Constraint, Embedding, MAX_BANNED_PHRASES, MAX_CHOICES, MAX_CONTINUATIONS, MAX_DOCUMENTS,
    MAX_STOPS, Penalties, Pooling, Prompt, Request, Result, Sampling, SessionId, ToolChoice, Tools,
};

/// The request is for a reply.
pub const ENGINE_POOLING_NONE: u32 = 0;
/// The mean of the final hidden states of all tokens.
pub const ENGINE_POOLING_MEAN: u32 = 1;
/// The final hidden state of the last token.
pub const ENGINE_POOLING_LAST: u32 = 2;
/// The final hidden state of the first token, such as `[CLS]`. Only for an encoder.
pub const ENGINE_POOLING_FIRST: u32 = 3;
/// The one of those three that the model's files name; see EngineInfo.
pub const ENGINE_POOLING_MODEL: u32 = 4;

/// The reply is text, calls, or text and then calls.
pub const ENGINE_TOOL_CHOICE_AUTO: u32 = 0;
/// The model is not told of the tools.
pub const ENGINE_TOOL_CHOICE_NONE: u32 = 1;
pub const ENGINE_TOOL_CHOICE_REQUIRED: u32 = 2;

const TOOL_CHOICES: &[(u32, &ToolChoice)] = &[
    (ENGINE_TOOL_CHOICE_AUTO, &ToolChoice::Auto),
    (ENGINE_TOOL_CHOICE_NONE, &ToolChoice::None),
    (ENGINE_TOOL_CHOICE_REQUIRED, &ToolChoice::Required),
];
pub(super) const POOLINGS: [(u32, Option<Pooling>); 4] = [
    (ENGINE_POOLING_NONE, None),
    (ENGINE_POOLING_MEAN, Some(Pooling::Mean)),
    (ENGINE_POOLING_LAST, Some(Pooling::Last)),
    (ENGINE_POOLING_FIRST, Some(Pooling::First)),
];

/// Begin with engine_request_init, then set exactly one of `user_message`, `messages_json`, `prompt` and `tokens`.
/// A session's turn may have none, and the character then speaks unprompted.
/// Control tokens that are spelled out in a message stay plain text.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineRequest {
    pub size: u64,
    /// A chat of one message, as plain text that needs no escaping.
    pub user_message: *const c_char,
    pub user_message_len: u64,
    /// Optional; begins the chat. In a session it replaces the one before, so it need be sent only once.
    pub system_message: *const c_char,
    pub system_message_len: u64,
    /// A chat in the OpenAI shape: `[{"role": "user", "content": "Hi"}]`. Or an object with that list as `messages`,
    /// which may have OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`; other fields go to the template.
    pub messages_json: *const c_char,
    pub messages_json_len: u64,
    /// Raw text to continue, after the model's start token if it has one.
    pub prompt: *const c_char,
    pub prompt_len: u64,
    /// Ids, used as given.
    pub tokens: *const u32,
    pub token_count: u64,
    /// Makes this the session's next turn, so send only what is new. 0: none.
    pub session: EngineSessionId,
    /// Unset: up to an end token or a full context. 0 only computes the prompt.
    pub max_tokens: u64,
    /// Unset, these four and `repetition_penalty` take the model's own value, if its files give one.
    /// 0 takes the most likely token; otherwise the default is 1.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// 1 keeps every token.
    pub top_p: f32,
    /// 0 keeps every token.
    pub min_p: f32,
    /// The same request and seed give the same reply, whatever else runs. Unset: a different seed each time.
    pub seed: u64,
    /// Up to 64 strings of up to 1,024 bytes, which end the reply and are left out of its text. They may spell
    /// control tokens.
    pub stop: *const *const c_char,
    /// Their lengths; NULL if all are C strings.
    pub stop_lens: *const u64,
    pub stop_count: u64,
    /// Ends the request this long after it is submitted. Unset: never.
    pub deadline_us: u64,
    /// Lower runs first, and may take the slot of a higher one. Default 0.
    pub priority: i32,
    /// Flag: also delivers the reply piece by piece, through engine_poll_event.
    pub stream: u32,
    /// Flag: goes on past end tokens.
    pub ignore_eos: u32,
    /// Flags: fill the completion's fields of the same names.
    pub logprobs: u32,
    pub prompt_logprobs: u32,
    /// Flag: reads control tokens that are spelled out in `prompt` as control tokens. Never set it for users' text.
    pub parse_special: u32,
    /// Flag: a chat that outgrows the context loses its oldest turns, and keeps its system message.
    pub drop_old_turns: u32,
    /// Flag: keeps the prompt's KV on the device until engine_unpin.
    pub pin: u32,
    /// From engine_adapter_load. 0: none.
    pub adapter: EngineAdapterId,
    /// The default, 1, applies the adapter as it was trained, and 0 not at all.
    pub adapter_scale: f32,
    /// Flag: delivers a chat reply's reasoning piece by piece too.
    pub stream_reasoning: u32,
    /// An ENGINE_POOLING_ value. With one, the request gives the prompt's embedding and no reply.
    pub pooling: u32,
    /// Flag: scales the embedding to length 1. Unset, it is done unless an encoder's files say otherwise.
    pub normalize: u32,
    /// Divides the positive logits of recent tokens, the prompt's included, and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// Taken from the logit of each token that the reply has used: once, and for each use.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Every penalty looks at this many of the latest tokens. Default 1,024; at most 4,096.
    pub penalty_window: u32,
    /// DRY: a token that would lengthen a repeat of n >= `dry_allowed_length` tokens loses
    /// `dry_multiplier` times `dry_base` to the power n - `dry_allowed_length`. Defaults 0, 1.75 and 2.
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: u32,
    /// Up to 20: fills the completion's `top_tokens`, `top_logprobs` and `logprobs`.
    pub top_logprobs: u32,
    /// A list like `stop`. A repeat cannot span a token that contains one. NULL: a line end, `:`, `"` and `*`.
    pub dry_breakers: *const *const c_char,
    pub dry_breaker_lens: *const u64,
    pub dry_breaker_count: u64,
    /// Up to 1,024 tokens, and what is added to their logits. -INFINITY bans one.
    pub bias_tokens: *const u32,
    pub bias_values: *const f32,
    pub bias_count: u64,
    /// No end token comes before the reply has this many, unless its grammar allows nothing else.
    pub min_tokens: u64,
    /// Up to 128 replies, which share the prompt's KV and come in one completion. Reply i has the seed `seed` + i.
    pub n: u64,
    /// At most one of these five holds the answer to a form; each may have 256 KiB. Only a reply that ends with
    /// ENGINE_FINISH_END_TOKEN is whole. One that is invalid or unsupported arrives as a failed completion.
    pub json_schema: *const c_char,
    pub json_schema_len: u64,
    pub regex: *const c_char,
    pub regex_len: u64,
    pub lark: *const c_char,
    pub lark_len: u64,
    pub gbnf: *const c_char,
    pub gbnf_len: u64,
    /// A list like `stop`.
    pub choices: *const *const c_char,
    pub choice_lens: *const u64,
    pub choice_count: u64,
    /// A list like `stop`, of up to 256 texts to score after the prompt in place of a reply. A session stays as it was.
    pub continuations: *const *const c_char,
    pub continuation_lens: *const u64,
    pub continuation_count: u64,
    /// Functions that a chat's reply may call, in the OpenAI shape:
    /// `[{"type": "function", "function": {"name": "wave", "description": "...", "parameters": {...}}}]`.
    pub tools_json: *const c_char,
    pub tools_json_len: u64,
    /// Makes the reply one call of this tool.
    pub tool_name: *const c_char,
    pub tool_name_len: u64,
    /// An ENGINE_TOOL_CHOICE_ value.
    pub tool_choice: u32,
    /// Flag, set by default: one reply may make several calls.
    pub parallel_tool_calls: u32,
    /// An ENGINE_SPECULATE_ value. Unset: the engine's.
    pub speculation: u64,
    /// A list like `stop`, of up to 16,384 words or phrases that no reply has as whole words, in any case. Each line of
    /// a string is a phrase of up to 256 bytes, so one string may be a whole file.
    pub banned_phrases: *const *const c_char,
    pub banned_phrase_lens: *const u64,
    pub banned_phrase_count: u64,
    /// Up to 64 tokens that end the reply as a stop string does, and add no text.
    pub stop_token_ids: *const u32,
    pub stop_token_id_count: u64,
    /// Closes a chat reply's reasoning after this many tokens, so that the answer begins. Unset: no limit.
    pub max_reasoning_tokens: u64,
    /// A list like `stop`, of up to 1,024 texts that a reranker scores against `prompt`, which is their query.
    pub documents: *const *const c_char,
    pub document_lens: *const u64,
    pub document_count: u64,
    /// Flag: cuts a text to embed, or a query and document, to the context. Otherwise one that is too long fails.
    pub truncate: u64,
    /// Told to the model at the end of this prompt only, in place of the session's. It never becomes a message.
    pub state_message: *const c_char,
    pub state_message_len: u64,
    /// The words that a chat's reply begins with. A session keeps them, but they are not part of the completion's text.
    pub reply_start: *const c_char,
    pub reply_start_len: u64,
    /// Flag: the reply goes on from the chat's last message, which is the assistant's.
    pub continue_final_message: u32,
    /// Flag: the reply takes the place of the session's last one. With the same seed it is the same reply.
    pub regenerate: u32,
    /// The date that the chat template sees, in seconds since 1970. Unset: the session's, or else the clock's.
    pub unix_time: u64,
    /// Flag: delivers the names and the arguments of tool calls as they are written.
    pub stream_tool_calls: u64,
    /// Flag: the session's request is sent again, for the reply to its calls' results. Its messages, `system_message`,
    /// `reply_start`, `continue_final_message` and `regenerate` are ignored, and no call is forced. All else holds,
    /// including the template's variables. It fails unless a tool's result follows the session's last reply.
    pub after_tool_results: u64,
}

fn defaults() -> EngineRequest {
    let penalties = Penalties::default();
    EngineRequest {
        size: 0,
        user_message: ptr::null(),
        user_message_len: ENGINE_NUL_TERMINATED,
        system_message: ptr::null(),
        system_message_len: ENGINE_NUL_TERMINATED,
        messages_json: ptr::null(),
        messages_json_len: ENGINE_NUL_TERMINATED,
        prompt: ptr::null(),
        prompt_len: ENGINE_NUL_TERMINATED,
        tokens: ptr::null(),
        token_count: 0,
        session: 0,
        max_tokens: ENGINE_UNSET,
        temperature: ENGINE_UNSET_FLOAT,
        top_k: ENGINE_UNSET_32,
        top_p: ENGINE_UNSET_FLOAT,
        min_p: ENGINE_UNSET_FLOAT,
        seed: ENGINE_UNSET,
        stop: ptr::null(),
        stop_lens: ptr::null(),
        stop_count: 0,
        deadline_us: ENGINE_UNSET,
        priority: 0,
        stream: 0,
        ignore_eos: 0,
        logprobs: 0,
        prompt_logprobs: 0,
        parse_special: 0,
        drop_old_turns: 0,
        pin: 0,
        adapter: 0,
        adapter_scale: 1.0,
        stream_reasoning: 0,
        stream_tool_calls: 0,
        pooling: ENGINE_POOLING_NONE,
        normalize: ENGINE_UNSET_32,
        repetition_penalty: ENGINE_UNSET_FLOAT,
        presence_penalty: penalties.presence,
        frequency_penalty: penalties.frequency,
        penalty_window: penalties.window as u32,
        dry_multiplier: penalties.dry_multiplier,
        dry_base: penalties.dry_base,
        dry_allowed_length: penalties.dry_allowed_length as u32,
        top_logprobs: 0,
        dry_breakers: ptr::null(),
        dry_breaker_lens: ptr::null(),
        dry_breaker_count: 0,
        bias_tokens: ptr::null(),
        bias_values: ptr::null(),
        bias_count: 0,
        min_tokens: 0,
        n: 1,
        json_schema: ptr::null(),
        json_schema_len: ENGINE_NUL_TERMINATED,
        regex: ptr::null(),
        regex_len: ENGINE_NUL_TERMINATED,
        lark: ptr::null(),
        lark_len: ENGINE_NUL_TERMINATED,
        gbnf: ptr::null(),
        gbnf_len: ENGINE_NUL_TERMINATED,
        choices: ptr::null(),
        choice_lens: ptr::null(),
        choice_count: 0,
        continuations: ptr::null(),
        continuation_lens: ptr::null(),
        continuation_count: 0,
        tools_json: ptr::null(),
        tools_json_len: ENGINE_NUL_TERMINATED,
        tool_name: ptr::null(),
        tool_name_len: ENGINE_NUL_TERMINATED,
        tool_choice: ENGINE_TOOL_CHOICE_AUTO,
        parallel_tool_calls: 1,
        speculation: ENGINE_UNSET,
        banned_phrases: ptr::null(),
        banned_phrase_lens: ptr::null(),
        banned_phrase_count: 0,
        stop_token_ids: ptr::null(),
        stop_token_id_count: 0,
        max_reasoning_tokens: ENGINE_UNSET,
        documents: ptr::null(),
        document_lens: ptr::null(),
        document_count: 0,
        truncate: 0,
        state_message: ptr::null(),
        state_message_len: ENGINE_NUL_TERMINATED,
        reply_start: ptr::null(),
        reply_start_len: ENGINE_NUL_TERMINATED,
        continue_final_message: 0,
        regenerate: 0,
        after_tool_results: 0,
        unix_time: ENGINE_UNSET,
    }
}

/// Sets every default. Pass `sizeof(EngineRequest)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_request_init(
    request: *mut EngineRequest,
    size: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the host passes its struct's size.
    guard(error, || unsafe { sized::init(request, size, defaults()) })
}

/// `own` is the model's own way to embed.
///
/// # Safety
/// `request` is null, or follows the header's rules.
pub(super) unsafe fn read(request: *const EngineRequest, own: Embedding) -> Result<Request> {
    // SAFETY: passed on from the caller.
    unsafe { read_for(request, own, None) }
}

/// `session` takes the place of the request's own.
///
/// # Safety
/// As for [`read`].
pub(super) unsafe fn read_for(
    request: *const EngineRequest,
    own: Embedding,
    session: Option<EngineSessionId>,
) -> Result<Request> {
    // SAFETY: the struct is as long as it says, and so is all that it points to.
    let (given, prompt, constraint, tools, penalties) = unsafe {
        let mut given = sized::read(request, defaults())?;
        given.session = session.unwrap_or(given.session);
        (given, read_prompt(&given)?, read_constraint(&given)?, read_tools(&given)?, read_penalties(&given)?)
    };
    let continuations = (given.continuations, given.continuation_lens, given.continuation_count);
    // SAFETY: as above.
    let (stop, continuations, bias_tokens, bias_values) = unsafe {
        (
            texts("stop", (given.stop, given.stop_lens, given.stop_count), MAX_STOPS)?,
            texts("continuations", continuations, MAX_CONTINUATIONS)?,
            slice("bias_tokens", given.bias_tokens, given.bias_count, MAX_BIASES)?,
            slice("bias_values", given.bias_values, given.bias_count, MAX_BIASES)?,
        )
    };
    let phrases = (given.banned_phrases, given.banned_phrase_lens, given.banned_phrase_count);
    // SAFETY: as above.
    let banned_phrases = unsafe { texts("banned_phrases", phrases, MAX_BANNED_PHRASES) }?;
    // SAFETY: as above.
    let stop_tokens =
        unsafe { slice("stop_token_ids", given.stop_token_ids, given.stop_token_id_count, MAX_STOP_TOKENS) }?;
    // SAFETY: as above.
    let (system_message, state_message, reply_start) = unsafe {
        (
            optional_text("system_message", given.system_message, given.system_message_len)?,
            optional_text("state_message", given.state_message, given.state_message_len)?,
            optional_text("reply_start", given.reply_start, given.reply_start_len)?,
        )
    };
    let float = |value: f32| (value != ENGINE_UNSET_FLOAT).then_some(value);
    // SAFETY: as above.
    let documents =
        unsafe { texts("documents", (given.documents, given.document_lens, given.document_count), MAX_DOCUMENTS) }?;
    let poolings = [&POOLINGS[..], &[(ENGINE_POOLING_MODEL, Some(own.pooling))]].concat();
    let pooling = choice("pooling", "ENGINE_POOLING_", given.pooling, &poolings)?;
    let normalize = if given.normalize == ENGINE_UNSET_32 { own.normalize } else { given.normalize != 0 };
    Ok(Request {
        prompt,
        parse_special: given.parse_special != 0,
        session: (given.session != 0).then_some(SessionId(given.session)),
        system_message,
        state_message,
        reply_start,
        continue_final_message: given.continue_final_message != 0,
        regenerate: given.regenerate != 0,
        after_tool_results: given.after_tool_results != 0,
        unix_time: if_set(given.unix_time),
        max_tokens: count_if_set(given.max_tokens),
        sampling: Sampling {
            temperature: float(given.temperature),
            top_k: (given.top_k != ENGINE_UNSET_32).then_some(given.top_k),
            top_p: float(given.top_p),
            min_p: float(given.min_p),
            repetition_penalty: float(given.repetition_penalty),
        },
        seed: if_set(given.seed),
        stop: stop.unwrap_or_default(),
        stop_token_ids: stop_tokens.to_vec(),
        banned_phrases: banned_phrases.unwrap_or_default(),
        max_reasoning_tokens: count_if_set(given.max_reasoning_tokens),
        ignore_eos: given.ignore_eos != 0,
        priority: given.priority,
        deadline_us: if_set(given.deadline_us),
        stream: given.stream != 0,
        logprobs: given.logprobs != 0,
        prompt_logprobs: given.prompt_logprobs != 0,
        drop_old_turns: given.drop_old_turns != 0,
        pin: given.pin != 0,
        stream_reasoning: given.stream_reasoning != 0,
        stream_tool_calls: given.stream_tool_calls != 0,
        adapter: (given.adapter != 0)
            .then_some(AdapterChoice { id: AdapterId(given.adapter), scale: given.adapter_scale }),
        embedding: pooling.map(|pooling| Embedding { pooling, normalize }),
        documents: documents.unwrap_or_default(),
        truncate: given.truncate != 0,
        penalties,
        logit_bias: bias_tokens.iter().copied().zip(bias_values.iter().copied()).collect(),
        min_tokens: given.min_tokens as usize,
        top_logprobs: given.top_logprobs as usize,
        constraint,
        tools,
        n: given.n as usize,
        continuations: continuations.unwrap_or_default(),
        speculation: speculation(given.speculation)?,
    })
}

unsafe fn read_prompt(given: &EngineRequest) -> Result<Prompt> {
    // SAFETY: each pointer comes with its length.
    let (user, messages, prompt, tokens) = unsafe {
        (
            optional_text("user_message", given.user_message, given.user_message_len)?,
            optional_text("messages_json", given.messages_json, given.messages_json_len)?,
            optional_text("prompt", given.prompt, given.prompt_len)?,
            slice("tokens", given.tokens, given.token_count, MAX_TEXT_BYTES)?,
        )
    };
    let has_other_text = given.session != 0 || !given.system_message.is_null();
    match (user, messages, prompt, given.tokens.is_null()) {
        (Some(user), None, None, true) => {
            Ok(Prompt::Chat(Chat { messages: vec![text_message("user", user)], ..Chat::default() }))
        }
        (None, None, None, true) if has_other_text => Ok(Prompt::Chat(Chat::default())),
        (None, Some(json), None, true) => Ok(Prompt::ChatJson(json)),
        (None, None, Some(text), true) => Ok(Prompt::Text(text)),
        (None, None, None, false) => headroom::copy(tokens, "tokens").map(Prompt::Tokens),
        _ => Err(error!(InvalidArgument, "set exactly one of user_message, messages_json, prompt and tokens")),
    }
}

unsafe fn read_constraint(given: &EngineRequest) -> Result<Option<Constraint>> {
    // SAFETY: each pointer comes with its length.
    let constraints = unsafe {
        [
            optional_text("json_schema", given.json_schema, given.json_schema_len)?.map(Constraint::JsonSchema),
            optional_text("regex", given.regex, given.regex_len)?.map(Constraint::Regex),
            optional_text("lark", given.lark, given.lark_len)?.map(Constraint::Lark),
            optional_text("gbnf", given.gbnf, given.gbnf_len)?.map(Constraint::Gbnf),
            texts("choices", (given.choices, given.choice_lens, given.choice_count), MAX_CHOICES)?
                .map(Constraint::Choices),
        ]
    };
    Constraint::at_most_one(constraints)
}

unsafe fn read_tools(given: &EngineRequest) -> Result<Option<Tools>> {
    // SAFETY: each pointer comes with its length.
    let (json, name) = unsafe {
        (
            optional_text("tools_json", given.tools_json, given.tools_json_len)?,
            optional_text("tool_name", given.tool_name, given.tool_name_len)?,
        )
    };
    let choice = choice("tool_choice", "ENGINE_TOOL_CHOICE_", given.tool_choice, TOOL_CHOICES)?;
    let choice = name.map_or_else(|| choice.clone(), ToolChoice::Named);
    let needs_tools = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
    let may_have_tools = json.is_some() || given.session != 0;
    ensure!(may_have_tools || !needs_tools, InvalidArgument, "tool_choice and tool_name need tools_json");
    let parallel = given.parallel_tool_calls != 0;
    Ok(match json {
        Some(json) if json.is_empty() => {
            return Err(error!(InvalidArgument, "tools_json is empty; it must be a JSON list"));
        }
        Some(json) => Some(Tools { json, choice, parallel }),
        None => Tools::of_session(choice, parallel),
    })
}

unsafe fn read_penalties(given: &EngineRequest) -> Result<Penalties> {
    let breakers = (given.dry_breakers, given.dry_breaker_lens, given.dry_breaker_count);
    // SAFETY: the lists come with their length.
    let breakers = unsafe { texts("dry_breakers", breakers, MAX_BREAKERS) }?;
    Ok(Penalties {
        presence: given.presence_penalty,
        frequency: given.frequency_penalty,
        window: given.penalty_window as usize,
        dry_multiplier: given.dry_multiplier,
        dry_base: given.dry_base,
        dry_allowed_length: given.dry_allowed_length as usize,
        dry_breakers: breakers.unwrap_or_else(|| Penalties::default().dry_breakers),
    })
}
