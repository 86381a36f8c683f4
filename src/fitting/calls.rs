//! Repairs of a chat's earlier calls and their results.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::message::{Message, Role};
use super::roles::SILENCE;
use crate::text::call_format::{Format, ID_CHARACTERS, RESULT_TAGS};
use crate::tools::{Part, call_id, write_calls};

const RESULT_ID: &str = "tool_call_id";

/// Gives every call and result an id of the one length that Mistral's templates take. Equal ids stay equal, and a
/// result without one answers the first call that is still open.
pub fn shorten_ids(messages: &mut [Message]) {
    let mut open_calls = VecDeque::new();
    let mut missing_ids = 0;
    let mut shorten = |id: &Value| match id.as_str().filter(|id| !id.is_empty()) {
        Some(id) if id.len() == ID_CHARACTERS && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) => id.to_owned(),
        Some(id) => call_id(bytemuck::pod_read_unaligned(&blake3::hash(id.as_bytes()).as_bytes()[..8]), 0),
        None => {
            missing_ids += 1;
            call_id(0, missing_ids)
        }
    };
    for message in messages {
        if message.role == Role::Tool {
            let id = message.fields.entry(RESULT_ID).or_insert(Value::Null);
            let next_open = open_calls.pop_front().filter(|_| id.as_str().is_none_or(str::is_empty));
            *id = next_open.unwrap_or_else(|| shorten(id).into());
        } else {
            for call in &mut message.calls {
                call["id"] = shorten(&call["id"]).into();
            }
            open_calls = message.calls.iter().map(|call| call["id"].clone()).collect();
        }
    }
}

/// For arguments that are not a JSON object, as when a reply was cut short.
pub fn wrap_arguments(messages: &mut [Message]) {
    for call in messages.iter_mut().flat_map(|message| &mut message.calls) {
        let arguments = &mut call["function"]["arguments"];
        if !arguments.is_object() {
            *arguments = json!({"arguments": arguments.take()});
        }
    }
}

/// Each call gets a message of its own, which its result follows.
pub fn one_call_a_message(messages: Vec<Message>) -> Vec<Message> {
    let mut parted = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            parted.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.calls);
        let places: HashMap<_, _> =
            calls.iter().zip(0..).filter_map(|(call, at)| Some((call["id"].as_str()?, at))).collect();
        let ids_differ = places.len() == calls.len();
        let mut results = vec![Vec::new(); calls.len()];
        for (turn, result) in std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).enumerate() {
            let named = result.fields.get(RESULT_ID).and_then(|id| places.get(id.as_str()?)).filter(|_| ids_differ);
            results[named.copied().unwrap_or(turn.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message.calls.push(call);
            let next = Message::new(message.role, "");
            parted.push(std::mem::replace(&mut message, next));
            parted.extend(results);
        }
    }
    parted
}

/// What the assistant says before its calls gets a message of its own.
pub fn text_apart_from_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut parted = Vec::new();
    for mut message in messages {
        if !message.calls.is_empty() && !message.text.is_empty() {
            let text = std::mem::take(&mut message.text);
            let own = std::mem::take(&mut message.own);
            parted.push(Message { text, own, ..Message::new(message.role, "") });
        }
        parted.push(message);
    }
    parted
}

/// Writes the calls after the message's text, as the model would have.
pub fn move_into_text(message: &mut Message, format: &Format) {
    let calls = std::mem::take(&mut message.calls);
    if !calls.is_empty() {
        message.separate("\n");
        write_calls(&calls, format, &mut |part| match part {
            Part::Own(words) => message.push_own(words),
            Part::Given(words) => message.text.push_str(words),
        });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Results {
    All,
    WithoutCall,
}

/// Results in a row become one message of the user's, each between tags.
pub fn results_to_user(messages: Vec<Message>, which: Results) -> Vec<Message> {
    let [open, close] = RESULT_TAGS;
    let mut changed: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for message in messages {
        let stays = which == Results::WithoutCall && changed.last().is_some_and(Message::concerns_tools);
        if message.role != Role::Tool || stays {
            changed.push(message);
            follows_result = false;
            continue;
        }
        if !follows_result {
            // Qwen3.5's template wants some message of the user's to be more than results.
            let is_first = which == Results::WithoutCall && changed.last().is_none_or(|last| last.role.is_system());
            changed.push(Message::new(Role::User, if is_first { SILENCE } else { "" }));
        }
        follows_result = true;
        let results = changed.last_mut().expect("a user's message has been added");
        results.separate("\n");
        results.push_own(open);
        results.text.extend(["\n", &message.text, "\n"]);
        results.push_own(close);
    }
    changed
}
