//! Writes a reply as a response's items, and as the events that build them.
//!
//! One item is open at a time. It is announced, grows by deltas, and is repeated whole when the next one begins. A
//! response that is not streamed is built in the same way, and its events are dropped.

use std::sync::Arc;

use axum::response::sse;
use engine::{Completion, Engine, Finish};
use serde_json::{Value, json};

use crate::serve::error::ApiError;
use crate::serve::generate::{Delta, Writer};
use crate::serve::{Server, logprobs, new_id, unix_time};

/// What the request asks of its answer.
pub struct Shape {
    /// The request's settings, which the response repeats.
    pub echoed: Value,
    /// Whether later requests may refer to its items.
    pub is_stored: bool,
    /// Whether reasoning is given as a summary, which is all that some clients show.
    pub has_summary: bool,
    pub has_logprobs: bool,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Summary,
    Message,
    Call { id: String, name: String },
}

/// How the events about an item's text are named.
struct EventNames {
    /// Before `.added` and `.done`. A call has no parts.
    part: Option<&'static str>,
    /// The field that gives the part's place in its item.
    part_index: &'static str,
    /// Before `.delta` and `.done`.
    text: &'static str,
}

impl Kind {
    fn event_names(&self) -> EventNames {
        let content = |text| EventNames { part: Some("content_part"), part_index: "content_index", text };
        match self {
            Self::Reasoning => content("reasoning_text"),
            Self::Message => content("output_text"),
            Self::Summary => EventNames {
                part: Some("reasoning_summary_part"),
                part_index: "summary_index",
                text: "reasoning_summary_text",
            },
            Self::Call { .. } => EventNames { part: None, part_index: "", text: "function_call_arguments" },
        }
    }

    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Reasoning | Self::Summary => "rs_",
            Self::Message => "msg_",
            Self::Call { .. } => "fc_",
        }
    }
}

struct Item {
    kind: Kind,
    id: String,
    /// For a call, its arguments.
    text: String,
    logprobs: Value,
}

impl Item {
    fn part(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": self.text}),
            Kind::Summary => json!({"type": "summary_text", "text": self.text}),
            Kind::Message => {
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs})
            }
            Kind::Call { .. } => Value::Null,
        }
    }

    /// An item in progress has no part yet, since an event of its own adds that.
    fn to_json(&self, status: &str) -> Value {
        let parts = if status == "in_progress" { json!([]) } else { json!([self.part()]) };
        let mut item = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": parts}),
            Kind::Summary => json!({"type": "reasoning", "summary": parts}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": parts}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": self.text})
            }
        };
        item["id"] = self.id.as_str().into();
        item["status"] = status.into();
        item
    }
}

pub struct ItemWriter {
    server: Arc<Server>,
    shape: Shape,
    /// As far as it has come, with the items that are done.
    response: Value,
    done_items: usize,
    open: Option<Item>,
    /// Whether a message or a call has begun.
    has_answer: bool,
    sequence_number: usize,
    events: Vec<sse::Event>,
}

impl ItemWriter {
    pub fn new(server: Arc<Server>, mut shape: Shape) -> Self {
        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "status": "in_progress",
            "error": null, "incomplete_details": null, "output": [], "usage": null, "previous_response_id": null,
        });
        merge(&mut response, shape.echoed.take());
        let mut writer = Self {
            server,
            shape,
            response,
            done_items: 0,
            open: None,
            has_answer: false,
            sequence_number: 0,
            events: Vec::new(),
        };
        writer.emit_response("created");
        writer.emit_response("in_progress");
        writer
    }

    fn emit(&mut self, kind: &str, fields: Value) {
        let mut event = json!({"type": kind, "sequence_number": self.sequence_number});
        merge(&mut event, fields);
        self.sequence_number += 1;
        self.events.push(sse::Event::default().event(kind).data(event.to_string()));
    }

    fn emit_response(&mut self, stage: &str) {
        self.emit(&format!("response.{stage}"), json!({"response": self.response}));
    }

    /// An event about the text of the item that is being written.
    fn emit_within(&mut self, item: &Item, subject: &str, stage: &str, mut fields: Value) {
        merge(&mut fields, json!({"item_id": item.id, "output_index": self.done_items}));
        let names = item.kind.event_names();
        if names.part.is_some() {
            fields[names.part_index] = 0.into();
        }
        if item.kind == Kind::Message && subject == names.text {
            fields["logprobs"] = item.logprobs.clone();
        }
        self.emit(&format!("response.{subject}.{stage}"), fields);
    }

    fn begin(&mut self, kind: Kind) {
        self.close("completed");
        self.has_answer |= !matches!(kind, Kind::Reasoning | Kind::Summary);
        let item = Item { id: new_id(kind.id_prefix()), kind, text: String::new(), logprobs: json!([]) };
        let fields = json!({"output_index": self.done_items, "item": item.to_json("in_progress")});
        self.emit("response.output_item.added", fields);
        if let Some(part) = item.kind.event_names().part {
            self.emit_within(&item, part, "added", json!({"part": item.part()}));
        }
        self.open = Some(item);
    }

    fn begin_unless_open(&mut self, kind: Kind) {
        if self.open.as_ref().is_none_or(|item| item.kind != kind) {
            self.begin(kind);
        }
    }

    fn append(&mut self, text: &str) {
        let mut item = self.open.take().expect("an item has begun");
        item.text += text;
        self.emit_within(&item, item.kind.event_names().text, "delta", json!({"delta": text}));
        self.open = Some(item);
    }

    fn close(&mut self, status: &str) {
        let Some(mut item) = self.open.take() else { return };
        let names = item.kind.event_names();
        let whole = match &item.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
            _ => json!({"text": item.text}),
        };
        self.emit_within(&item, names.text, "done", whole);
        if let Some(part) = names.part {
            self.emit_within(&item, part, "done", json!({"part": item.part()}));
        }
        let done = item.to_json(status);
        self.emit("response.output_item.done", json!({"output_index": self.done_items, "item": done}));
        self.response["output"].as_array_mut().expect("it starts as a list").push(done);
        self.done_items += 1;
        if self.shape.is_stored {
            item.logprobs = json!([]);
            self.server.recent_items.add(&item.id, item.to_json(status).to_string());
        }
    }

    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Reasoning(text) => {
                self.begin_unless_open(if self.shape.has_summary { Kind::Summary } else { Kind::Reasoning });
                self.append(text);
            }
            Delta::Text(text) => {
                self.begin_unless_open(Kind::Message);
                self.append(text);
            }
            Delta::Call { id, name } => self.begin(Kind::Call { id: id.to_owned(), name: name.to_owned() }),
            Delta::Arguments(text) => self.append(text),
        }
    }

    fn end(&mut self, reply: &Completion) {
        let has_ended = matches!(reply.finish, Finish::EndToken | Finish::StopString | Finish::SchemaMismatch);
        let mismatch = reply.schema_error.as_deref().filter(|_| has_ended);
        let is_complete = has_ended && mismatch.is_none();
        if is_complete && !self.has_answer {
            self.begin(Kind::Message);
        }
        if let Some(item) = self.open.as_mut().filter(|_| self.shape.has_logprobs) {
            item.logprobs = logprobs::of_tokens(&self.server.dispatch.engine, reply);
        }
        self.close(if is_complete { "completed" } else { "incomplete" });
        let status = if let Some(message) = mismatch {
            self.response["error"] = json!({"code": "schema_mismatch", "message": message});
            "failed"
        } else if is_complete {
            self.response["completed_at"] = unix_time().into();
            "completed"
        } else {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
            "incomplete"
        };
        self.response["status"] = status.into();
        self.response["usage"] = usage(&self.server.dispatch.engine, reply);
        self.emit_response(status);
    }
}

impl Writer for ItemWriter {
    fn whole(mut self, completions: &[Completion]) -> Value {
        let reply = &completions[0];
        for delta in Delta::of_reply(reply) {
            self.add(delta);
        }
        self.end(reply);
        self.response
    }

    fn delta(&mut self, _: usize, _: usize, delta: Delta) -> Vec<sse::Event> {
        self.add(delta);
        std::mem::take(&mut self.events)
    }

    fn ending(&mut self, _: usize, reply: &Completion) -> Vec<sse::Event> {
        self.end(reply);
        std::mem::take(&mut self.events)
    }

    fn closing(&mut self, failure: Option<ApiError>) -> Vec<sse::Event> {
        if let Some(failure) = failure {
            self.close("incomplete");
            // OpenAI documents the error's fields in the event itself, and its clients raise if they find `error` there.
            let mut fields = failure.body();
            let message = fields["error"]["message"].clone();
            let code = fields["error"]["code"].clone();
            merge(&mut fields, json!({"code": code, "message": message, "param": null}));
            self.emit("error", fields);
            merge(
                &mut self.response,
                json!({"status": "failed", "error": {"code": "server_error", "message": message}}),
            );
            self.emit_response("failed");
        }
        std::mem::take(&mut self.events)
    }
}

/// Adds the members of one object to another.
fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

fn usage(engine: &Engine, reply: &Completion) -> Value {
    json!({
        "input_tokens": reply.prompt_tokens.len(),
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.tokens.len(),
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens(engine, reply)},
        "total_tokens": reply.prompt_tokens.len() + reply.tokens.len(),
    })
}

/// How many of the reply's tokens it takes to reach the end of its reasoning.
fn reasoning_tokens(engine: &Engine, reply: &Completion) -> usize {
    if reply.reasoning.is_empty() {
        return 0;
    }
    let bytes: Vec<u8> = reply.tokens.iter().flat_map(|&token| engine.token_bytes(token)).copied().collect();
    let start = String::from_utf8_lossy(&bytes).find(&reply.reasoning).unwrap_or(0);
    let mut bytes_left = start + reply.reasoning.len();
    let is_needed = |token: &&u32| {
        let was_left = bytes_left > 0;
        bytes_left = bytes_left.saturating_sub(engine.token_bytes(**token).len());
        was_left
    };
    reply.tokens.iter().take_while(is_needed).count()
}
