//! Puts a chat into the one form that every template takes: after any system message, a user and an assistant in turn.

use serde_json::Value;

use crate::text::{has_calls, is_system, message_text, text_message};

/// Stands for a speaker who said nothing.
const SILENCE: &str = "...";

/// Joins neighbours of one role, gives later system messages to the user, and fills the gaps. No text is lost.
/// `None` if the chat is in that form already.
pub fn in_alternating_turns(messages: Vec<Value>, continues_last: bool) -> Option<Vec<Value>> {
    let mut turns: Vec<Value> = Vec::new();
    let mut has_changed = false;
    for mut message in messages {
        if is_system(&message) && turns.last().is_some_and(|last| !is_system(last)) {
            message["role"] = "user".into();
            has_changed = true;
        }
        let before = turns.last().filter(|last| !is_system(last)).and_then(|last| last["role"].as_str());
        let silent_role = match (before, message["role"].as_str()) {
            (None, Some("assistant")) => Some("user"),
            (Some("tool"), Some("user")) => Some("assistant"),
            _ => None,
        };
        has_changed |= silent_role.is_some();
        turns.extend(silent_role.map(silence));
        let is_same_speaker = |last: &mut Value| last["role"] == message["role"] && last["role"] != "tool";
        if let Some(last) = turns.pop_if(|last| is_same_speaker(last) && !has_calls(last)) {
            message["content"] = format!("{}\n\n{}", message_text(&last).ok()?, message_text(&message).ok()?).into();
            has_changed = true;
        }
        turns.push(message);
    }
    let awaits_reply = turns.last().is_some_and(|last| last["role"] == "user" || last["role"] == "tool");
    if !awaits_reply && !continues_last {
        turns.push(silence("user"));
        has_changed = true;
    }
    has_changed.then_some(turns)
}

fn silence(role: &str) -> Value {
    text_message(role, SILENCE.into())
}
