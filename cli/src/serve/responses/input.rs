//! Turns the items of a request's `input` into a chat's messages.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::serve::Server;
use crate::serve::body::read;
use crate::serve::error::{ApiError, Result, ensure};

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Value,
}

#[derive(Deserialize)]
struct Call {
    call_id: String,
    name: String,
    arguments: Value,
}

#[derive(Deserialize)]
struct CallOutput {
    call_id: String,
    output: Value,
}

#[derive(Deserialize)]
struct Reasoning {
    content: Option<Vec<Text>>,
    summary: Option<Vec<Text>>,
}

#[derive(Deserialize)]
struct Text {
    text: String,
}

#[derive(Deserialize)]
struct Reference {
    id: String,
}

pub fn messages(server: &Server, instructions: Option<String>, input: Value) -> Result<Vec<Value>> {
    let items: Vec<Value> = match input {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        list => read("input", list)?,
    };
    let mut chat = Chat::default();
    if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
        chat.messages.push(json!({"role": "system", "content": instructions}));
    }
    let mut referenced_bytes = 0;
    for (index, mut item) in items.into_iter().enumerate() {
        let path = format!("input[{index}]");
        if kind(&item) == "item_reference" {
            let Reference { id } = read(&path, item)?;
            let json = server.recent_items.get(&id).ok_or_else(|| forgotten(&path, &id))?;
            referenced_bytes += json.len();
            let most = server.max_body_bytes;
            ensure!(referenced_bytes <= most, "the items that input refers to are over the limit of {most} bytes");
            item = serde_json::from_str(&json).expect("the server has written it");
        }
        chat.add(&path, item)?;
    }
    Ok(chat.messages)
}

/// Messages and references may leave out their type.
fn kind(item: &Value) -> &str {
    let is_reference = item["role"].is_null() && item["id"].is_string();
    item["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" })
}

fn forgotten(path: &str, id: &str) -> ApiError {
    ApiError::invalid(format!(
        "{path} is an item_reference to {id:.80?}, which this server does not hold; send the item itself, as clients do \
         when store is false"
    ))
}

/// The parts of an assistant's message in their order. Each is an item of its own.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Part {
    Reasoning,
    Text,
    Calls,
}

#[derive(Default)]
struct Chat {
    messages: Vec<Value>,
    /// The latest part of the last message, if that is the assistant's.
    last_part: Option<Part>,
}

impl Chat {
    fn add(&mut self, path: &str, item: Value) -> Result<()> {
        match kind(&item) {
            "message" => {
                let Message { role, content } = read(path, item)?;
                let text = text_of(path, content)?;
                if role == "assistant" {
                    self.assistant_message(Part::Text)["content"] = text.into();
                } else {
                    self.add_other(json!({"role": role, "content": text}));
                }
            }
            "reasoning" => {
                let Reasoning { content, summary } = read(path, item)?;
                let parts = content.filter(|parts| !parts.is_empty()).or(summary).unwrap_or_default();
                let texts: Vec<String> = parts.into_iter().map(|part| part.text).collect();
                if !texts.is_empty() {
                    self.assistant_message(Part::Reasoning)["reasoning_content"] = texts.join("\n\n").into();
                }
            }
            "function_call" => {
                let Call { call_id, name, arguments } = read(path, item)?;
                let call =
                    json!({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}});
                match &mut self.assistant_message(Part::Calls)["tool_calls"] {
                    Value::Array(calls) => calls.push(call),
                    calls => *calls = json!([call]),
                }
            }
            "function_call_output" => {
                let CallOutput { call_id, output } = read(path, item)?;
                self.add_other(json!({"role": "tool", "tool_call_id": call_id, "content": text_of(path, output)?}));
            }
            other => return Err(ApiError::invalid(format!("{path}: items of type {other:.80?} are not supported"))),
        }
        Ok(())
    }

    fn add_other(&mut self, message: Value) {
        self.messages.push(message);
        self.last_part = None;
    }

    /// The message that this part belongs to: the last one, or a new one if that already has such a part.
    fn assistant_message(&mut self, part: Part) -> &mut Value {
        let joins_last = match (self.last_part, part) {
            (None, _) => false,
            (Some(_), Part::Calls) => true,
            // Nothing may come between calls and their outputs, so text that follows calls joins them too.
            (Some(Part::Calls), Part::Text) => self.messages.last().is_some_and(|last| last["content"] == ""),
            (Some(last), _) => last < part,
        };
        if !joins_last {
            self.messages.push(json!({"role": "assistant", "content": ""}));
        }
        self.last_part = Some(part);
        self.messages.last_mut().expect("one has been added")
    }
}

/// `content` is a string or a list of parts.
fn text_of(path: &str, content: Value) -> Result<String> {
    let parts: Vec<Value> = match content {
        Value::String(text) => return Ok(text),
        parts => read(path, parts)?,
    };
    let mut text = String::new();
    for part in &parts {
        let field = match part["type"].as_str() {
            Some("input_text" | "output_text" | "text") | None => "text",
            Some("refusal") => "refusal",
            Some(other) => {
                let message = format!("{path}: content of type {other:.80?} is not supported; only text is");
                return Err(ApiError::invalid(message));
            }
        };
        text += part[field].as_str().ok_or_else(|| ApiError::invalid(format!("{path}: a part has no {field}")))?;
    }
    Ok(text)
}
