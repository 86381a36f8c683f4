//! A message while it is being fitted, with one spelling for each thing that clients spell in several ways.

use serde_json::{Map, Value, json};

use crate::error::{ensure, error};
use crate::text::{OwnText, check_message, message_text};
use crate::{ErrorKind, Result, interrupt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    const ALL: [Self; 5] = [Self::System, Self::Developer, Self::User, Self::Assistant, Self::Tool];

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub fn is_system(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }

    /// Whether the assistant is the one to speak next.
    pub fn awaits_reply(self) -> bool {
        matches!(self, Self::User | Self::Tool)
    }
}

#[derive(Clone, PartialEq)]
pub struct Message {
    pub role: Role,
    pub text: String,
    pub own: OwnText,
    /// Each has a `function` with a `name` and `arguments`. Those are an object, unless the client's were not one.
    pub calls: Vec<Value>,
    /// All else, such as `tool_call_id` and `reasoning_content`.
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, text: &str) -> Self {
        Self { role, text: text.to_owned(), own: OwnText::new(), calls: Vec::new(), fields: Map::new() }
    }

    pub fn list(messages: Vec<Value>) -> Result<Vec<Self>> {
        let read = |(index, message)| Self::read(message).map_err(|error| error.within(format!("messages[{index}]")));
        messages.into_iter().enumerate().map(read).collect()
    }

    fn read(message: Value) -> Result<Self> {
        interrupt::check()?;
        check_message(&message)?;
        let role = Role::ALL.into_iter().find(|role| message["role"] == role.name()).expect("the role is checked");
        let text = message_text(&message)?.into_owned();
        let Value::Object(mut fields) = message else { unreachable!("a checked message is an object") };
        fields.shift_remove("role");
        fields.shift_remove("content");
        let calls = match fields.shift_remove("tool_calls") {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Array(calls)) => calls.into_iter().map(read_call).collect::<Result<_>>()?,
            Some(_) => return Err(error!(InvalidArgument, "tool_calls must be a list")),
        };
        Ok(Self { role, text, own: OwnText::new(), calls, fields })
    }

    pub fn into_json(self) -> Value {
        let mut message = Map::new();
        message.insert("role".into(), self.role.name().into());
        message.insert("content".into(), self.text.into());
        if !self.calls.is_empty() {
            message.insert("tool_calls".into(), self.calls.into());
        }
        message.extend(self.fields);
        message.into()
    }

    pub fn concerns_tools(&self) -> bool {
        self.role == Role::Tool || !self.calls.is_empty()
    }

    /// The templates of gpt-oss and LFM2.5 show the reasoning that led to a call, and read it as `thinking`.
    pub fn copy_reasoning_to_thinking(&mut self) {
        if let Some(reasoning @ Value::String(_)) = self.fields.get("reasoning_content")
            && self.fields.get("thinking").is_none_or(Value::is_null)
        {
            self.fields.insert("thinking".into(), reasoning.clone());
        }
    }

    /// Adds a separator, unless there is no text yet.
    pub fn separate(&mut self, separator: &str) {
        if !self.text.is_empty() {
            self.text.push_str(separator);
        }
    }

    /// Adds words of ours, whose markers are meant.
    pub fn push_own(&mut self, words: &str) {
        self.own.push(self.text.len()..self.text.len() + words.len());
        self.text.push_str(words);
    }

    /// Takes in the next message, after a blank line.
    pub fn join(&mut self, next: Self) {
        if !next.text.is_empty() {
            self.separate("\n\n");
        }
        let offset = self.text.len();
        self.own.extend(next.own.iter().map(|range| range.start + offset..range.end + offset));
        self.text.push_str(&next.text);
        self.calls.extend(next.calls);
        self.fields.extend(next.fields);
    }
}

/// OpenAI's arguments are JSON in a string, which may be empty, and templates expect an object.
fn read_call(mut call: Value) -> Result<Value> {
    // transformers also takes the name and the arguments without a `function` around them.
    if call["function"].is_null() && call["name"].is_string() {
        call["function"] = json!({"name": call["name"], "arguments": call["arguments"]});
    }
    ensure!(
        call["function"]["name"].is_string(),
        InvalidArgument,
        r#"a call in tool_calls is {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}"#
    );
    if call["type"].is_null() {
        call["type"] = "function".into();
    }
    let arguments = &mut call["function"]["arguments"];
    if let Some(json) = arguments.as_str() {
        match crate::json::read(json, "a call's arguments", |cause| error!(InvalidArgument, "{cause}")) {
            Ok(parsed @ (Value::Object(_) | Value::Null)) => *arguments = parsed,
            Err(error) if error.kind == ErrorKind::OutOfMemory => return Err(error),
            _ if json.trim().is_empty() => *arguments = Value::Null,
            _ => {}
        }
    }
    if arguments.is_null() {
        *arguments = json!({});
    }
    Ok(call)
}
