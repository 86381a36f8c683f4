//! Brings tools, and the calls and results in a chat, into the shape that the model's template reads.

use serde_json::{Value, json};

use super::{Toolset, past_calls};
use crate::error::{ensure, error};
use crate::text::call_format::{ARGUMENTS, DESCRIBED, Format, NAME, RESULT_TAGS};
use crate::text::{Chat, OwnText, Text};
use crate::{ErrorKind, Result, interrupt};

pub fn encode_chat(chat: &Chat, toolset: Option<&Toolset>, text: &Text) -> Result<Vec<u32>> {
    let concerns_tools = |message: &Value| message["role"] == "tool" || !message["tool_calls"].is_null();
    if toolset.is_none() && !chat.messages.iter().any(concerns_tools) {
        return text.encode_chat(chat);
    }
    let mut messages = Vec::with_capacity(chat.messages.len());
    for message in &chat.messages {
        interrupt::check()?;
        let mut message = message.clone();
        parse_arguments(&mut message)?;
        messages.push(message);
    }
    let mut chat = Chat { messages, variables: chat.variables.clone() };
    let format = Format::of(text);
    if !format.is_described() {
        let mut offered = toolset.map(|toolset| toolset.offered.clone());
        if text.chat_template().contains("message.thinking") {
            chat.messages.iter_mut().for_each(rename_reasoning);
        }
        if format.is_in_channels() {
            fit_to_channels(&mut chat.messages, offered.as_deref_mut().unwrap_or_default())?;
        }
        // SmolLM3's first template reads the tools only under this name.
        if text.chat_template().contains("xml_tools") {
            chat.variables.extend(offered.clone().map(|offered| ("xml_tools".into(), offered.into())));
        }
        chat.variables.extend(offered.map(|offered| ("tools".into(), offered.into())));
        let mut own = Vec::new();
        if past_calls::are_dropped_by(text.chat_template(), format) {
            own.extend(chat.messages.iter_mut().map(|message| past_calls::move_into_content(message, format)));
        }
        return text.encode_edited_chat(&chat, &own);
    }
    let mut own: Vec<OwnText>;
    (chat.messages, own) = as_plain_messages(chat.messages)?.into_iter().unzip();
    if let Some(toolset) = toolset {
        let description = describe(toolset);
        let moved = own[0].iter().map(|range| range.start + description.len()..range.end + description.len());
        own[0] = std::iter::once(0..description.len()).chain(moved).collect();
        // Not every template takes a system message, so none is added.
        match chat.messages[0].get_mut("content") {
            Some(Value::String(content)) => content.insert_str(0, &description),
            Some(Value::Array(parts)) => parts.insert(0, json!({"type": "text", "text": description})),
            _ => {}
        }
    }
    text.encode_edited_chat(&chat, &own)
}

/// OpenAI's arguments are JSON in a string, and templates expect an object. They also expect some content.
fn parse_arguments(message: &mut Value) -> Result<()> {
    let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { return Ok(()) };
    for arguments in calls.iter_mut().filter_map(|call| call.get_mut("function")?.get_mut("arguments")) {
        let Some(json) = arguments.as_str() else { continue };
        match crate::json::read(json, "a call's arguments", |cause| error!(InvalidArgument, "{cause}")) {
            Ok(parsed) => *arguments = Value::Object(parsed),
            Err(error) if error.kind == ErrorKind::OutOfMemory => return Err(error),
            Err(_) => {}
        }
    }
    if calls.is_empty() {
        message["tool_calls"] = Value::Null;
    }
    if message["content"].is_null() {
        message["content"] = "".into();
    }
    Ok(())
}

/// The templates of gpt-oss and LFM2.5 show the reasoning that led to a call, and read it as `thinking`.
fn rename_reasoning(message: &mut Value) {
    if message["thinking"].is_null() && message["reasoning_content"].is_string() {
        message["thinking"] = message["reasoning_content"].clone();
    }
}

/// gpt-oss's template fails on a tool without a description, and on a call that has both reasoning and text. It shows
/// either of those as reasoning. It would drop all of a message's calls but the first.
fn fit_to_channels(messages: &mut [Value], tools: &mut [Value]) -> Result<()> {
    for tool in tools.iter_mut().filter(|tool| tool["function"]["description"].is_null()) {
        tool["function"]["description"] = "".into();
    }
    for (index, message) in messages.iter_mut().enumerate() {
        let Some(calls) = message["tool_calls"].as_array().map(Vec::len) else { continue };
        ensure!(
            calls == 1,
            InvalidArgument,
            "messages[{index}] has {calls} calls, and this model takes one; give each its own message, before its result"
        );
        if let (Some(thinking), Some(content)) = (message["thinking"].as_str(), text_of(message))
            && !content.is_empty()
        {
            message["thinking"] = format!("{thinking}\n\n{content}").trim_start().into();
            message["content"] = "".into();
        }
    }
    Ok(())
}

fn written_call(name: &str, arguments: &str) -> String {
    let part = |&part: &&'static str| match part {
        NAME => name,
        ARGUMENTS => arguments,
        _ => part,
    };
    [DESCRIBED.opening].into_iter().chain(DESCRIBED.call.iter().map(part)).collect()
}

fn describe(toolset: &Toolset) -> String {
    let functions: Vec<_> = toolset.offered.iter().map(|tool| tool["function"].to_string()).collect();
    let (functions, call) = (functions.join("\n"), written_call("NAME", "{...}"));
    format!("You can call these functions:\n{functions}\n\nTo call one, reply with:\n{call}\n\n")
}

/// Calls become the assistant's text, and results the user's.
fn as_plain_messages(messages: Vec<Value>) -> Result<Vec<(Value, OwnText)>> {
    let (mut plain, mut follows_result) = (Vec::new(), false);
    for mut message in messages {
        interrupt::check()?;
        let calls = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")).unwrap_or_default();
        for function in calls.as_array().into_iter().flatten().map(|call| &call["function"]) {
            let call = written_call(function["name"].as_str().unwrap_or(""), &function["arguments"].to_string());
            append(&mut message, "\n", &call);
        }
        let Some(result) = result_text(&message) else {
            plain.push((message, OwnText::new()));
            follows_result = false;
            continue;
        };
        if !std::mem::replace(&mut follows_result, true) {
            plain.push((json!({"role": "user", "content": ""}), OwnText::new()));
        }
        let (results, own) = plain.last_mut().expect("a user's message has been added");
        let [open, close] = RESULT_TAGS;
        let written = format!("{open}\n{result}\n{close}");
        append(results, "\n", &written);
        let end = results["content"].as_str().map_or(0, str::len);
        let start = end - written.len();
        own.extend([start..start + open.len(), end - close.len()..end]);
    }
    Ok(plain)
}

/// `None` unless it is a tool's message of text; any other is left for the chat's own checks to refuse.
fn result_text(message: &Value) -> Option<String> {
    if message["role"] == "tool" { text_of(message) } else { None }
}

/// `None` if the content is anything but text.
pub(super) fn text_of(message: &Value) -> Option<String> {
    match &message["content"] {
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text")).collect()
        }
        content => content.as_str().map(str::to_owned),
    }
}

/// Content that is neither text nor a list of parts is left for the chat's own checks to refuse.
fn append(message: &mut Value, separator: &str, more: &str) {
    match message.get_mut("content") {
        Some(Value::String(content)) => *content += &[if content.is_empty() { "" } else { separator }, more].concat(),
        Some(Value::Array(parts)) => parts.push(json!({"type": "text", "text": format!("{separator}{more}")})),
        _ => {}
    }
}
