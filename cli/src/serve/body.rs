//! A request's body. Each path takes out or renames what is particular to it, and the rest is read as `run` reads a
//! line, so the server has all of its settings and refuses any field that nothing has read.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::FromRequest;
use axum::http::StatusCode;
use engine::json::Lenient;
use engine::{Prompt, Request};
use engine_wire::{Context, Purpose, read_request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, Result, ensure};
use super::{Server, idle_fields};

/// Fields of `run` that have no place in OpenAI's answers, or that would keep state for a client.
const ONLY_FOR_RUN: &str = "id session action continuations prompt_logprobs";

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
        fields.retain(|_, value| !value.is_null());
        let mut body = Self { fields, model: String::new() };
        body.refuse(ONLY_FOR_RUN)?;
        body.model = body.take("model")?.unwrap_or_else(|| server.dispatch.engine.info().model.name.clone());
        ensure!(body.model.len() <= 1024, "the model's name is over 1024 bytes");
        Ok(body)
    }
}

/// An error names the value as `name`, with the path to the part of it that is wrong.
pub fn read<T: DeserializeOwned>(name: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(Lenient(value)).map_err(|error| {
        let path = match error.path().to_string() {
            path if path == "." => String::new(),
            path if path.starts_with('[') => path,
            path => format!(".{path}"),
        };
        ApiError::invalid(format!("{name}{path:.200}: {:.1000}", error.inner().to_string()))
    })
}

impl Body {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    /// Reads a field and leaves it in place.
    pub fn peek<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get(name).map(|value| read(name, value.clone())).transpose()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.fields.shift_remove(name).map(|value| read(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(format!("{name} is missing")))
    }

    pub fn remove(&mut self, name: &str) {
        self.fields.shift_remove(name);
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.entry(name).or_insert(value.into());
    }

    /// Sets a field to what the field `source` has asked for, unless the request has already asked for something else.
    pub fn set_from(&mut self, source: &str, name: &str, value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        let agrees = self.get(name).is_none_or(|known| is_same(known, &value));
        ensure!(agrees, "{source} sets {name}, which another field sets differently; send one of them");
        if !value.is_null() {
            self.set(name, value);
        }
        Ok(())
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        match self.fields.shift_remove(from) {
            Some(value) => self.set_from(from, to, value),
            None => Ok(()),
        }
    }

    /// Makes fields of the members of the object `name`. `renames` has each member's name and its field's.
    pub fn unnest(&mut self, name: &str, renames: &[(&str, &str)]) -> Result<()> {
        let members: Map<String, Value> = self.take(name)?.unwrap_or_default();
        for (member, value) in members.into_iter().filter(|(_, value)| !value.is_null()) {
            let path = format!("{name}.{member:.80}");
            let field = renames.iter().find(|(from, _)| *from == member).map_or(path.as_str(), |(_, to)| to);
            self.set_from(&path, field, value)?;
        }
        Ok(())
    }

    /// `names` are parted by spaces.
    pub fn refuse(&self, names: &str) -> Result<()> {
        let found = names.split(' ').find(|&name| self.has(name));
        ensure!(found.is_none(), "{} is not supported here", found.unwrap_or_default());
        Ok(())
    }

    /// For a path that has taken all that it reads.
    pub fn finish(mut self) -> Result<()> {
        idle_fields::remove(&mut self)?;
        match self.fields.keys().next() {
            Some(name) => Err(ApiError::invalid(format!("unknown field `{name:.80}`"))),
            None => Ok(()),
        }
    }

    pub fn into_request(mut self, server: &Server) -> Result<Request> {
        self.refuse("tokens")?;
        idle_fields::remove(&mut self)?;
        if server.adapters.contains_key(&self.model) {
            self.set_default("adapter", self.model.clone());
        }
        let embedding = server.dispatch.engine.info().model.embedding;
        let context = Context { purpose: Purpose::Alone, adapters: &server.adapters, embedding };
        read_request(self.fields, &context).map_err(ApiError::invalid)
    }

    /// One request for each prompt in the field `name`, which may ask for `most` replies in all.
    pub fn into_requests(mut self, name: &str, most: usize, server: &Server) -> Result<Vec<Request>> {
        let prompts = prompts(self.require(name)?).ok_or_else(|| {
            ApiError::invalid(format!("{name}: expected a string, a list of token ids, or a list of either"))
        })?;
        ensure!(!prompts.is_empty(), "{name} is empty");
        self.refuse("prompt messages")?;
        self.set("prompt", "");
        let settings = self.into_request(server)?;
        let count = prompts.len().saturating_mul(settings.n.max(1));
        ensure!(count <= most, "the request asks for {count} results; the limit is {most}");
        Ok(prompts.into_iter().map(|prompt| Request { prompt, ..settings.clone() }).collect())
    }
}

/// Equal, or numbers that are, such as `1` and `1.0`.
pub fn is_same(one: &Value, other: &Value) -> bool {
    one == other || (one.is_f64() || other.is_f64()) && one.as_f64() == other.as_f64()
}

fn prompts(field: Value) -> Option<Vec<Prompt>> {
    let prompt = |value| match value {
        Value::String(text) => Some(Prompt::Text(text)),
        ids => Vec::deserialize(Lenient(ids)).ok().map(Prompt::Tokens),
    };
    match field {
        Value::Array(items) if !items.iter().any(Value::is_number) => items.into_iter().map(prompt).collect(),
        one => prompt(one).map(|prompt| vec![prompt]),
    }
}
