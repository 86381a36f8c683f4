//! Joins a request's chat to what came before it. A request without a session joins an empty history, so a session's
//! turn and the same chat as one request take the same path from here on.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::history::{History, Message, Persona, Transcript, count_leading_system};
use crate::Result;
use crate::engine::request::{Prompt, Request};
use crate::error::{ensure, error};
use crate::text::{CONTINUE_VARIABLE, Chat, TIME_VARIABLE, has_calls};
use crate::tools::{ToolChoice, Tools};

/// A whole chat, up to where its reply begins.
pub struct Dialogue {
    pub persona: Persona,
    pub transcript: Transcript,
    /// The assistant's message that the reply continues. It follows the transcript.
    pub begun: Option<Message>,
    pub state: Arc<str>,
    pub variables: Map<String, Value>,
    /// The `max_tokens` of the session's settings.
    pub usual_max_tokens: Option<usize>,
}

/// A request's prompt, once it has been joined to its past.
pub enum Past {
    /// The request still holds its text or tokens, which follow these.
    Tokens(Arc<[u32]>),
    /// It includes the request's messages.
    Chat(Box<Dialogue>),
}

impl Past {
    /// `chat` is what [`take_chat`] has taken from the request.
    pub fn join(history: &History, chat: Option<Chat>, request: &mut Request) -> Result<Self> {
        let Some(mut chat) = chat else {
            ensure!(!history.is_chat(), InvalidArgument, "this session is a chat; send it messages");
            return Ok(Self::Tokens(if history.is_raw { history.tokens.clone() } else { Arc::default() }));
        };
        ensure!(!history.is_raw, InvalidArgument, "this session holds raw text; send it text or tokens");
        if request.after_tool_results {
            check_has_results(&history.transcript)?;
            drop_first_reply_fields(&mut chat, request);
        }
        request.check_tool_choice()?;
        Ok(Self::Chat(Box::new(Dialogue::join(history, chat, request)?)))
    }

    /// For a request without a session.
    pub fn none(request: &mut Request) -> Result<Self> {
        Self::join(&History::new(), take_chat(request)?, request)
    }
}

impl Dialogue {
    fn join(history: &History, chat: Chat, request: &mut Request) -> Result<Self> {
        let mut persona = history.persona.clone();
        let mut transcript = history.transcript.clone();
        if request.regenerate {
            let was_reply = transcript.reopen_last().is_some_and(|last| last.role() == "assistant");
            ensure!(
                was_reply,
                InvalidArgument,
                "there is no reply to regenerate: the last message is not the assistant's"
            );
        }

        let mut messages = Message::list(chat.messages)?;
        let system_count = if transcript.is_empty() { count_leading_system(messages.iter()) } else { 0 };
        if system_count > 0 {
            // A host whose first turn was cancelled sends its system messages again.
            if transcript.turns().len() == 0 {
                persona.forget_what_turns_added();
            }
            persona.messages = persona.messages.iter().cloned().chain(messages.drain(..system_count)).collect();
        }
        if let Some(text) = request.system_message.take() {
            persona.messages = Arc::new([Message::of_text("system", text)]);
            persona.lasting = persona.lasting.min(1);
        }
        for message in messages {
            transcript.push(message);
        }

        let begun = match request.reply_start.take() {
            Some(text) => Some(Message::of_text("assistant", text)),
            None if request.continue_final_message => Some(take_final_message(&mut transcript)?),
            None => None,
        };
        let state = request.state_message.take().map_or_else(|| history.state.clone(), Arc::from);
        let is_empty = persona.messages.is_empty() && transcript.is_empty() && begun.is_none() && state.is_empty();
        ensure!(!is_empty, InvalidArgument, "the prompt is empty: a chat needs at least one message");

        let mut variables = history.settings.as_ref().map(|settings| settings.variables.clone()).unwrap_or_default();
        variables.extend(chat.variables);
        if let Some(unix_time) = request.unix_time {
            variables.insert(TIME_VARIABLE.into(), unix_time.into());
        }
        variables.entry(TIME_VARIABLE).or_insert(history.unix_time.into());
        let usual_max_tokens = history.settings.as_ref().and_then(|settings| settings.max_tokens);
        Ok(Self { persona, transcript, begun, state, variables, usual_max_tokens })
    }
}

/// Without this check, a flag that was left set would lose the user's next message silently.
fn check_has_results(transcript: &Transcript) -> Result<()> {
    let latest = transcript.from(0).rev().map(Message::role).find(|&role| role == "tool" || role == "assistant");
    ensure!(
        latest == Some("tool"),
        InvalidArgument,
        "after_tool_results is set, but no tool's result follows the session's last reply; add the results first"
    );
    Ok(())
}

/// These would repeat or undo the first reply, or force calls for ever. The template's variables stay.
fn drop_first_reply_fields(chat: &mut Chat, request: &mut Request) {
    chat.messages.clear();
    request.system_message = None;
    request.reply_start = None;
    request.continue_final_message = false;
    request.regenerate = false;
    if let Some(tools) = &mut request.tools
        && matches!(tools.choice, ToolChoice::Required | ToolChoice::Named(_))
    {
        tools.choice = ToolChoice::Auto;
    }
}

fn take_final_message(transcript: &mut Transcript) -> Result<Message> {
    let last = transcript.reopen_last().filter(|last| last.role() == "assistant");
    let last = last.ok_or_else(|| {
        error!(InvalidArgument, "continue_final_message needs a chat whose last message is the assistant's")
    })?;
    ensure!(
        !has_calls(&last.value),
        InvalidArgument,
        "continue_final_message cannot continue a message with tool calls"
    );
    Ok(last)
}

/// Takes a chat out of the request, and moves those of its variables that are request fields into the request.
pub fn take_chat(request: &mut Request) -> Result<Option<Chat>> {
    let mut chat = match &mut request.prompt {
        Prompt::Text(_) | Prompt::Tokens(_) => return Ok(None),
        Prompt::Chat(chat) => std::mem::take(chat),
        Prompt::ChatJson(json) => parse_chat(&std::mem::take(json))?,
    };
    request.prompt = Prompt::Chat(Chat::default());
    let [tools, choice, parallel, continues] = ["tools", "tool_choice", "parallel_tool_calls", CONTINUE_VARIABLE]
        .map(|name| chat.variables.remove(name).unwrap_or_default());
    for variable in chat.variables.values_mut() {
        crate::json::mend_integers(variable);
    }
    ensure!(
        continues.is_null() || continues.is_boolean(),
        InvalidArgument,
        "{CONTINUE_VARIABLE} must be true or false"
    );
    request.continue_final_message |= continues == true;
    request.check_chat_fields()?;

    let choice = ToolChoice::from_json(&choice)?;
    let has_own_tools = request.tools.as_ref().is_some_and(|own| !own.json.is_empty());
    if !tools.is_null() {
        ensure!(!has_own_tools, InvalidArgument, "there are tools in both the request and its chat");
        request.tools = Some(Tools { json: tools.to_string(), choice, parallel: parallel != false });
    } else if !has_own_tools {
        request.tools = Tools::of_session(choice, parallel != false).or(request.tools.take());
    } else {
        let is_free = matches!(choice, ToolChoice::Auto | ToolChoice::None);
        ensure!(is_free, InvalidArgument, "tool_choice needs tools beside it");
    }
    Ok(Some(chat))
}

pub fn parse_chat(json: &str) -> Result<Chat> {
    let value =
        crate::json::read(json, "the chat", |cause| error!(InvalidArgument, "the chat is not valid JSON: {cause}"))?;
    let (mut messages, variables) = match value {
        Value::Object(mut variables) if !variables.is_empty() => {
            (variables.remove("messages").unwrap_or_default(), variables)
        }
        messages => (messages, Default::default()),
    };
    crate::json::mend_list(&mut messages);
    let Value::Array(messages) = messages else {
        return Err(error!(InvalidArgument, "a chat must be a list of messages, or an object with one as `messages`"));
    };
    Ok(Chat { messages, variables })
}
