//! Brings tools, and the calls and results in a chat, into the shape that the model's template reads.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::Toolset;
use super::format::{ARGUMENTS, DESCRIBED, Format, NAME};
use crate::text::{Chat, Text};

pub fn present<'a>(chat: &'a Chat, toolset: Option<&Toolset>, text: &Text) -> Cow<'a, Chat> {
    let concerns_tools = |message: &Value| message["role"] == "tool" || !message["tool_calls"].is_null();
    if toolset.is_none() && !chat.messages.iter().any(concerns_tools) {
        return Cow::Borrowed(chat);
    }
    let mut chat = chat.clone();
    chat.messages.iter_mut().for_each(parse_arguments);
    if !Format::of(text).is_described() {
        chat.variables.extend(toolset.map(|toolset| ("tools".into(), toolset.offered.clone().into())));
        return Cow::Owned(chat);
    }
    chat.messages = as_plain_messages(chat.messages);
    if let Some(toolset) = toolset {
        // Not every template takes a system message, so none is added.
        match chat.messages[0].get_mut("content") {
            Some(Value::String(content)) => content.insert_str(0, &describe(toolset)),
            Some(Value::Array(parts)) => parts.insert(0, json!({"type": "text", "text": describe(toolset)})),
            _ => {}
        }
    }
    Cow::Owned(chat)
}

/// OpenAI's arguments are JSON in a string, and templates expect an object. They also expect some content.
fn parse_arguments(message: &mut Value) {
    let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { return };
    for arguments in calls.iter_mut().filter_map(|call| call.get_mut("function")?.get_mut("arguments")) {
        if let Some(parsed) = arguments.as_str().and_then(|json| crate::json::parse(json).ok()) {
            *arguments = Value::Object(parsed);
        }
    }
    if calls.is_empty() {
        message["tool_calls"] = Value::Null;
    }
    if message["content"].is_null() {
        message["content"] = "".into();
    }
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
fn as_plain_messages(messages: Vec<Value>) -> Vec<Value> {
    let (mut plain, mut follows_result) = (Vec::new(), false);
    for mut message in messages {
        let calls = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")).unwrap_or_default();
        for function in calls.as_array().into_iter().flatten().map(|call| &call["function"]) {
            let call = written_call(function["name"].as_str().unwrap_or(""), &function["arguments"].to_string());
            append(&mut message, "\n", &call);
        }
        let is_result = message["role"] == "tool";
        if is_result {
            if !follows_result {
                plain.push(json!({"role": "user", "content": ""}));
            }
            let results = plain.last_mut().expect("a user's message has been added");
            append(results, "\n", "<tool_response>\n");
            match &message["content"] {
                Value::Array(parts) => {
                    parts.iter().for_each(|part| append(results, "", part["text"].as_str().unwrap_or("")))
                }
                content => append(results, "", content.as_str().unwrap_or("")),
            }
            append(results, "", "\n</tool_response>");
        } else {
            plain.push(message);
        }
        follows_result = is_result;
    }
    plain
}

/// Content that is neither text nor a list of parts is left for the chat's own checks to refuse.
fn append(message: &mut Value, separator: &str, more: &str) {
    match message.get_mut("content") {
        Some(Value::String(content)) => *content += &[if content.is_empty() { "" } else { separator }, more].concat(),
        Some(Value::Array(parts)) => parts.push(json!({"type": "text", "text": format!("{separator}{more}")})),
        _ => {}
    }
}
