//! Chat completions and completions, whole or streamed, and their prompts as token ids.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::sse::{self, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use engine::Request;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::dispatch::{Event, Running};
use super::error::{Result, ensure};
use super::reply::{Form, Writer};
use super::request::Body;

const MAX_CHOICES: usize = 256;
/// OpenAI's default for a completion. A chat has none.
const COMPLETION_TOKENS: u64 = 16;

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// An HTTP request, read but not yet submitted.
struct Order {
    requests: Vec<Request>,
    form: Form,
    model: String,
    /// `None` unless it streams.
    stream: Option<StreamOptions>,
}

impl Order {
    fn read(server: &Server, mut body: Body, is_chat: bool) -> Result<Self> {
        let options = body.take("stream_options")?.unwrap_or_default();
        let (stream, model) = (body.take("stream")?.unwrap_or(false).then_some(options), body.model.clone());
        body.translate_settings()?;
        if is_chat {
            body.translate_chat()?;
            return Ok(Self { requests: vec![body.into_request(server)?], form: Form::Chat, model, stream });
        }
        let (echo, logprobs) = (body.take("echo")?.unwrap_or(false), body.take::<u64>("logprobs")?);
        ensure!(!echo || stream.is_none(), "echo cannot be streamed");
        body.set_default("max_tokens", COMPLETION_TOKENS);
        if let Some(count) = logprobs {
            body.set("logprobs", true);
            body.set("top_logprobs", count);
            body.set("prompt_logprobs", echo);
        }
        let requests = body.into_requests("prompt", MAX_CHOICES, server)?;
        Ok(Self { requests, form: Form::Text { echo }, model, stream })
    }

    async fn answer(mut self, server: Arc<Server>) -> Result<Response> {
        let mut writer = Writer::new(server.clone(), self.form, self.model, &self.requests);
        let Some(options) = self.stream else {
            let completions = Running::submit(&server, self.requests)?.completions().await?;
            return Ok(Json(writer.whole(&completions)).into_response());
        };
        self.requests.iter_mut().for_each(|request| (request.stream, request.stream_reasoning) = (true, true));
        let mut running = Running::submit(&server, self.requests)?;
        // The status waits for the first event, so that a prompt that is refused gets its own.
        let first = running.next().await?;
        let later = stream::unfold(Some(running), async |running| {
            let mut running = running?;
            let next = running.next().await;
            let goes_on = matches!(next, Ok(Some(_)));
            Some((next, goes_on.then_some(running)))
        });
        let lines = stream::iter([Ok(first)]).chain(later).flat_map(move |next| {
            stream::iter(match next {
                Ok(Some((place, Event::Piece(piece)))) => writer.piece(place, &piece),
                Ok(Some((place, Event::Ended(completion)))) => writer.ending(place, &completion),
                Ok(None) => Vec::from_iter((options.include_usage == Some(true)).then(|| writer.usage_chunk())),
                Err(error) => vec![error.body()],
            })
        });
        let lines = lines.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
        let events = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
        Ok(Sse::new(events).keep_alive(KeepAlive::new()).into_response())
    }

    /// In the shape that vLLM gives, by which its router finds the replica that has a prefix.
    async fn render(self, server: Arc<Server>) -> Result<Vec<Value>> {
        let render = move |request| Ok(json!({"token_ids": server.dispatch.engine.prompt_tokens(request)?}));
        let rendering = tokio::task::spawn_blocking(move || self.requests.into_iter().map(render).collect());
        rendering.await.expect("the engine catches its panics")
    }
}

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    Order::read(&server, body, true)?.answer(server).await
}

pub async fn complete(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    Order::read(&server, body, false)?.answer(server).await
}

pub async fn render_chat(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Value>> {
    Ok(Json(Order::read(&server, body, true)?.render(server).await?.remove(0)))
}

pub async fn render_prompts(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Vec<Value>>> {
    Order::read(&server, body, false)?.render(server).await.map(Json)
}
