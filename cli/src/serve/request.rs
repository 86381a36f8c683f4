//! Reads OpenAI's requests. What is particular to them is taken out or renamed here, and the rest is read as `run`
//! reads a line, so the server has all of its settings.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::FromRequest;
use axum::http::StatusCode;
use engine::json::Lenient;
use engine::{Prompt, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Server;
use super::error::{ApiError, Result, ensure};
use crate::wire::Job;

/// They describe the caller, or are hints; none changes a reply.
const IGNORED: &str = "user safety_identifier metadata store service_tier prediction prompt_cache_key \
    prompt_cache_retention prompt_cache_options";
/// Fields of `run` that have no place in OpenAI's answers, or that would keep state for a client.
const ONLY_FOR_RUN: &str = "id session action tokens continuations prompt_logprobs";

/// Settings that the server has only one value of. vllm-router adds most of them to every request.
fn fixed_settings() -> Value {
    json!({
        "best_of": 1, "suffix": "", "modalities": ["text"], "echo": false, "no_stop_trim": false,
        "add_generation_prompt": true, "skip_special_tokens": true,
        "separate_reasoning": true, "stream_reasoning": true, "include_reasoning": true, "return_hidden_states": false,
    })
}

/// A request's fields that have not been taken yet, without those that are null.
pub struct Body {
    fields: Map<String, Value>,
    /// The name that was asked for.
    pub model: String,
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = ApiError;

    async fn from_request(request: axum::extract::Request, server: &Arc<Server>) -> Result<Self> {
        let reading = tokio::time::timeout(super::IDLE, Bytes::from_request(request, server)).await;
        let reading = reading.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive"))?;
        let bytes = reading.map_err(|refusal| match refusal.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is over the limit of {} bytes", server.max_body_bytes))
            }
            status => ApiError::new(status, refusal.body_text()),
        })?;
        let mut fields: Map<String, Value> = engine::json::parse(bytes)
            .map_err(|cause| ApiError::invalid(format!("the body is not a JSON object: {cause}")))?;
        fields.retain(|name, value| !value.is_null() && !IGNORED.split(' ').any(|ignored| ignored == name));
        let mut body = Self { fields, model: String::new() };
        body.refuse(ONLY_FOR_RUN)?;
        body.model = body.take("model")?.unwrap_or_else(|| server.dispatch.engine.info().model.name.clone());
        ensure!(body.model.len() <= 1024, "the model's name is over 1024 bytes");
        if server.adapters.contains_key(&body.model) {
            body.set_default("adapter", body.model.clone());
        }
        Ok(body)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

impl Body {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.fields.shift_remove(name).map(|value| T::deserialize(Lenient(value))).transpose();
        value.map_err(|cause| ApiError::invalid(format!("{name}: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(format!("{name} is missing")))
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.entry(name).or_insert(value.into());
    }

    /// `names` are parted by spaces.
    pub fn refuse(&self, names: &str) -> Result<()> {
        let found = names.split(' ').find(|&name| self.fields.contains_key(name));
        ensure!(found.is_none(), "{} is not supported here", found.unwrap_or_default());
        Ok(())
    }

    /// Gives OpenAI's settings for a reply the names and forms that `run` has for them.
    pub fn translate_settings(&mut self) -> Result<()> {
        self.refuse("pooling documents")?;
        if let Some(most) = self.take::<u64>("max_completion_tokens")? {
            self.set("max_tokens", most);
        }
        if let Some(seed) = self.fields.get("seed").and_then(Value::as_i64) {
            self.set("seed", seed.cast_unsigned());
        }
        match self.take("response_format")? {
            None | Some(ResponseFormat::Text) => {}
            Some(ResponseFormat::JsonSchema { json_schema: NamedSchema { schema: Some(schema) } }) => {
                self.set("json_schema", schema);
            }
            Some(_) => self.set("json_schema", json!({"type": "object"})),
        }
        Ok(())
    }

    /// The same for what only a chat has.
    pub fn translate_chat(&mut self) -> Result<()> {
        ensure!(self.fields.contains_key("messages"), "messages is missing");
        let mut variables: Map<String, Value> = self.take("template_variables")?.unwrap_or_default();
        variables.extend(self.take::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default());
        if let Some(effort) = self.take::<String>("reasoning_effort")? {
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        self.set("template_variables", variables);
        // vLLM's clients have to send the two together.
        if self.fields.get("continue_final_message") == Some(&Value::Bool(true)) {
            self.fields.retain(|name, value| name != "add_generation_prompt" || value != false);
        }
        // Some clients always send these, with or without tools.
        if self.fields.get("tools").is_none_or(|tools| tools == &json!([])) {
            let is_idle = |name: &str, value: &Value| match name {
                "tool_choice" => value == "auto" || value == "none",
                _ => name == "tools" || name == "parallel_tool_calls",
            };
            self.fields.retain(|name, value| !is_idle(name, value));
        }
        Ok(())
    }

    pub fn into_request(mut self, server: &Server) -> Result<Request> {
        for (name, only) in fixed_settings().as_object().into_iter().flatten() {
            ensure!(self.fields.shift_remove(name).is_none_or(|value| value == *only), "{name} can only be {only}");
        }
        let own = server.dispatch.engine.info().model.embedding;
        Ok(Job::from_json(self.fields.into(), &server.adapters, own).map_err(ApiError::invalid)?.request)
    }

    /// One request for each prompt in the field `name`, which may ask for `most` replies in all.
    pub fn into_requests(mut self, name: &str, most: usize, server: &Server) -> Result<Vec<Request>> {
        let prompts: Vec<Prompt> = match self.require(name)? {
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Prompts::Ids(ids) => vec![Prompt::Tokens(ids)],
            Prompts::IdLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        };
        ensure!(!prompts.is_empty(), "{name} is empty");
        self.refuse("prompt messages")?;
        self.set("prompt", "");
        let settings = self.into_request(server)?;
        let count = prompts.len().saturating_mul(settings.n.max(1));
        ensure!(count <= most, "the request asks for {count} results; the limit is {most}");
        Ok(prompts.into_iter().map(|prompt| Request { prompt, ..settings.clone() }).collect())
    }
}
