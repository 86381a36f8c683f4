//! `EngineRequest`.

use std::ffi::c_char;
use std::ptr;

use serde_json::json;

use super::barrier::guard;
use super::input::{choice, count_if_set, if_set, optional_text, slice, text};
use super::library::{ENGINE_NUL_TERMINATED, ENGINE_UNSET, EngineAdapterId, EngineSessionId, EngineStatus};
use super::sized;
use crate::error::{ensure, error};
use crate::text::{Chat, MAX_TEXT_BYTES};
use crate::{AdapterChoice, AdapterId, Embedding, MAX_STOPS, Pooling, Prompt, Request, Result, Sampling, SessionId};

/// The request is for a reply.
pub const ENGINE_POOLING_NONE: u32 = 0;
/// The mean of the final hidden states of all tokens.
pub const ENGINE_POOLING_MEAN: u32 = 1;
/// The final hidden state of the last token.
pub const ENGINE_POOLING_LAST: u32 = 2;

const POOLINGS: &[(u32, Option<Pooling>)] = &[
    (ENGINE_POOLING_NONE, None),
    (ENGINE_POOLING_MEAN, Some(Pooling::Mean)),
    (ENGINE_POOLING_LAST, Some(Pooling::Last)),
];

/// Begin with engine_request_init, then set exactly one of `user_message`, `messages_json`, `prompt` and `tokens`.
/// Control tokens that are spelled out in a message stay plain text.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineRequest {
    pub size: u64,
    /// A chat of one message, as plain text that needs no escaping.
    pub user_message: *const c_char,
    pub user_message_len: u64,
    /// Optional; goes before `user_message`. In a session, send it with the first turn only.
    pub system_message: *const c_char,
    pub system_message_len: u64,
    /// A chat in the OpenAI shape: `[{"role": "user", "content": "Hi"}]`. Or an object with that list as `messages`,
    /// whose other fields, such as `tools`, go to the model's template.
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
    /// 0 takes the most likely token. Default 1.
    pub temperature: f32,
    /// The default, 0, keeps every token.
    pub top_k: u32,
    /// The default, 1, keeps every token.
    pub top_p: f32,
    /// The default, 0, keeps every token.
    pub min_p: f32,
    /// The same request and seed give the same reply, whatever else runs. Unset: a different seed each time.
    pub seed: u64,
    /// Up to 64 strings of up to 1,024 bytes, which end the reply and are left out of its text.
    pub stop: *const *const c_char,
    /// Their lengths; NULL if all are C strings.
    pub stop_lens: *const u64,
    pub stop_count: u64,
    /// Ends the request this long after it is submitted. Unset: never.
    pub deadline_us: u64,
    /// Lower runs first, and may take the slot of a higher one. Default 0.
    pub priority: i32,
    /// Flag: also delivers the reply piece by piece, through engine_poll_text.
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
    /// Flag: delivers a chat reply's reasoning through engine_poll_text too.
    pub stream_reasoning: u32,
    /// An ENGINE_POOLING_ value. With one, the request gives the prompt's embedding and no reply.
    pub pooling: u32,
    /// Flag, set by default: scales the embedding to length 1.
    pub normalize: u32,
}

fn defaults() -> EngineRequest {
    let Sampling { temperature, top_k, top_p, min_p } = Request::new(Prompt::Tokens(Vec::new())).sampling;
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
        temperature,
        top_k,
        top_p,
        min_p,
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
        pooling: ENGINE_POOLING_NONE,
        normalize: 1,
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

/// # Safety
/// `request` is null, or follows the header's rules.
pub(super) unsafe fn read(request: *const EngineRequest) -> Result<Request> {
    // SAFETY: the struct is as long as it says, and so is all that it points to.
    let (given, prompt, stop) = unsafe {
        let given = sized::read(request, defaults())?;
        (given, read_prompt(&given)?, read_stop(&given)?)
    };
    let EngineRequest { temperature, top_k, top_p, min_p, .. } = given;
    let pooling = choice("pooling", "ENGINE_POOLING_", given.pooling, POOLINGS)?;
    Ok(Request {
        prompt,
        parse_special: given.parse_special != 0,
        session: (given.session != 0).then_some(SessionId(given.session)),
        max_tokens: count_if_set(given.max_tokens),
        sampling: Sampling { temperature, top_k, top_p, min_p },
        seed: if_set(given.seed),
        stop,
        ignore_eos: given.ignore_eos != 0,
        priority: given.priority,
        deadline_us: if_set(given.deadline_us),
        stream: given.stream != 0,
        logprobs: given.logprobs != 0,
        prompt_logprobs: given.prompt_logprobs != 0,
        drop_old_turns: given.drop_old_turns != 0,
        pin: given.pin != 0,
        stream_reasoning: given.stream_reasoning != 0,
        adapter: (given.adapter != 0)
            .then_some(AdapterChoice { id: AdapterId(given.adapter), scale: given.adapter_scale }),
        embedding: pooling.map(|pooling| Embedding { pooling, normalize: given.normalize != 0 }),
    })
}

unsafe fn read_prompt(given: &EngineRequest) -> Result<Prompt> {
    // SAFETY: each pointer comes with its length.
    let (system, user, messages, prompt, tokens) = unsafe {
        (
            optional_text("system_message", given.system_message, given.system_message_len)?,
            optional_text("user_message", given.user_message, given.user_message_len)?,
            optional_text("messages_json", given.messages_json, given.messages_json_len)?,
            optional_text("prompt", given.prompt, given.prompt_len)?,
            slice("tokens", given.tokens, given.token_count, MAX_TEXT_BYTES)?,
        )
    };
    ensure!(system.is_none() || user.is_some(), InvalidArgument, "system_message needs a user_message");
    match (user, messages, prompt, given.tokens.is_null()) {
        (Some(user), None, None, true) => {
            let messages = system.map(|system| ("system", system)).into_iter().chain([("user", user)]);
            let messages = messages.map(|(role, content)| json!({"role": role, "content": content})).collect();
            Ok(Prompt::Chat(Chat { messages, ..Chat::default() }))
        }
        (None, Some(json), None, true) => Ok(Prompt::ChatJson(json)),
        (None, None, Some(text), true) => Ok(Prompt::Text(text)),
        (None, None, None, false) => Ok(Prompt::Tokens(tokens.to_vec())),
        _ => Err(error!(InvalidArgument, "set exactly one of user_message, messages_json, prompt and tokens")),
    }
}

unsafe fn read_stop(given: &EngineRequest) -> Result<Vec<String>> {
    let len_count = if given.stop_lens.is_null() { 0 } else { given.stop_count };
    // SAFETY: both lists have `stop_count` items, and each string is as long as its item says.
    unsafe {
        let strings = slice("stop", given.stop, given.stop_count, MAX_STOPS)?;
        let lens = slice("stop_lens", given.stop_lens, len_count, MAX_STOPS)?;
        let lens = lens.iter().copied().chain(std::iter::repeat(ENGINE_NUL_TERMINATED));
        strings.iter().zip(lens).map(|(&string, len)| text("a stop string", string, len).map(str::to_owned)).collect()
    }
}
