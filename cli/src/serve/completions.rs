//! `/v1/chat/completions` and `/v1/completions`, and their prompts as token ids.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use engine::{Encode, Prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::{Body, read};
use super::error::{Result, ensure};
use super::generate::{Delivery, Submission};
use super::reply::{ChoiceWriter, Form, Shape};
use super::{Server, settings};

const MAX_CHOICES: usize = 256;
/// OpenAI's default for a completion. A chat has none.
const COMPLETION_TOKENS: usize = 16;

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

fn take_shape(body: &mut Body, form: Form) -> Result<Shape> {
    let options: StreamOptions = body.take("stream_options")?.unwrap_or_default();
    Ok(Shape {
        form,
        model: body.model.clone(),
        has_usage_chunk: options.include_usage.unwrap_or(false),
        has_token_ids: body.take("return_token_ids")?.unwrap_or(false),
    })
}

fn read_chat(server: &Server, mut body: Body) -> Result<(Submission, Shape)> {
    let form = Form::Chat { has_old_calls: body.has("functions") };
    let shape = take_shape(&mut body, form)?;
    Ok((Submission::of_chat(server, body)?, shape))
}

async fn read_prompts(server: &Arc<Server>, mut body: Body) -> Result<(Submission, Shape)> {
    body.refuse("documents")?;
    let delivery = Delivery::take(&mut body)?;
    let echo = body.take("echo")?.unwrap_or(false);
    ensure!(!echo || !delivery.streams, "echo cannot be streamed");
    let shape = take_shape(&mut body, Form::Text { echo })?;
    settings::translate(&mut body, &server.dispatch.engine, Some(COMPLETION_TOKENS))?;
    // It is the number of likely tokens here, and a switch in a chat.
    match body.take("logprobs")? {
        Some(Value::Bool(is_on)) => body.set("logprobs", is_on),
        Some(count) => {
            body.set_from("logprobs", "top_logprobs", read::<usize>("logprobs", count)?)?;
            body.set("logprobs", true);
        }
        None => {}
    }
    body.set_default("parse_special", server.parses_special);
    let adds_start = body.take("add_special_tokens")?.unwrap_or(true);
    let mut requests = body.into_requests("prompt", MAX_CHOICES, server)?;
    for request in &mut requests {
        request.prompt_logprobs = echo && (request.logprobs || request.top_logprobs > 0);
        if !adds_start && let Prompt::Text(text) = &mut request.prompt {
            let text = std::mem::take(text);
            let options = Encode { add_start: false, parse_special: request.parse_special };
            request.prompt = Prompt::Tokens(server.tokenizing(move |engine| engine.tokenize(&text, options)).await?);
        }
    }
    Ok((Submission { requests, delivery }, shape))
}

async fn answer(server: &Arc<Server>, submission: Submission, shape: Shape) -> Result<Response> {
    let writer = ChoiceWriter::new(server.clone(), shape, &submission.requests);
    submission.answer(server, writer).await
}

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    let (submission, shape) = read_chat(&server, body)?;
    answer(&server, submission, shape).await
}

pub async fn complete(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    let (submission, shape) = read_prompts(&server, body).await?;
    answer(&server, submission, shape).await
}

/// In the shape that vLLM gives, by which its router finds the replica that has a prefix.
async fn render(server: &Arc<Server>, submission: Submission) -> Result<Vec<Value>> {
    Ok(submission.prompt_tokens(server).await?.into_iter().map(|ids| json!({"token_ids": ids})).collect())
}

pub async fn render_chat(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Value>> {
    let (submission, _) = read_chat(&server, body)?;
    Ok(Json(render(&server, submission).await?.remove(0)))
}

pub async fn render_prompts(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Vec<Value>>> {
    let (submission, _) = read_prompts(&server, body).await?;
    render(&server, submission).await.map(Json)
}
