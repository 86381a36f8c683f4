//! One message of a chat, in the OpenAI shape.

use std::borrow::Cow;

use serde_json::Value;

use crate::Result;
use crate::error::{ensure, error};

/// Some templates build a control token from the role, so it cannot be free text.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Refuses what is not an object with a known role and text. The assistant's may lack text, as OpenAI's replies do.
pub(crate) fn check_message(message: &Value) -> Result<()> {
    ensure!(message.is_object(), InvalidArgument, "a message is an object with a role and content");
    let role = message["role"].as_str().ok_or_else(|| error!(InvalidArgument, "role must be a string"))?;
    ensure!(ROLES.contains(&role), InvalidArgument, "role \"{role:.40}\" is not one of {}", ROLES.join(", "));
    ensure!(role == "assistant" || !message["content"].is_null(), InvalidArgument, "content is missing");
    message_text(message).map(drop)
}

/// Its content, with any parts joined. A message of calls alone has empty text.
pub(crate) fn message_text(message: &Value) -> Result<Cow<'_, str>> {
    match &message["content"] {
        Value::Null => Ok(Cow::Borrowed("")),
        Value::String(text) => Ok(Cow::Borrowed(text)),
        Value::Array(parts) => parts.iter().map(part_text).collect::<Result<String>>().map(Cow::Owned),
        _ => Err(error!(InvalidArgument, "content must be a string or a list of text parts")),
    }
}

fn part_text(part: &Value) -> Result<&str> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => {
            Err(error!(InvalidArgument, r#"a part of content is {{"type": "text", "text": "..."}}"#))
        }
        (Some(kind), _) => Err(error!(Unsupported, "content of type \"{kind:.40}\" is not supported; only text is")),
    }
}

/// Unlike `json!`, this does not copy the text again.
pub(crate) fn text_message(role: &str, text: String) -> Value {
    Value::from_iter([("role", role.to_owned()), ("content", text)])
}

pub(crate) fn has_calls(message: &Value) -> bool {
    message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
}

pub(crate) fn is_system(message: &Value) -> bool {
    matches!(message["role"].as_str(), Some("system" | "developer"))
}
