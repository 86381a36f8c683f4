//! `/v1/responses`. A request becomes a chat, and its reply becomes a list of items.

mod input;
mod output;
mod recent;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
pub use recent::RecentItems;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use super::error::{ApiError, Result, ensure};
use super::generate::Submission;
use super::{Server, idle_fields};
use output::{ItemWriter, Shape};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    Auto,
    Disabled,
}

fn read(server: &Server, mut body: Body) -> Result<(Submission, Shape)> {
    idle_fields::refuse(&body)?;
    ensure!(
        !body.has("prompt"),
        "prompt is not supported: the server stores no prompts, so send instructions and input"
    );
    body.refuse("messages functions")?;
    let echoed = echoed_settings(&body)?;
    let messages = input::messages(server, body.take("instructions")?, body.require("input")?)?;
    body.set("messages", messages);
    body.unnest("text", &[("format", "response_format"), ("verbosity", "verbosity")])?;
    if body.take("truncation")? == Some(Truncation::Auto) {
        body.set_from("truncation", "drop_old_turns", true)?;
    }
    // All else that may be included concerns built-in tools, or reasoning that is hidden. Ours is plain text.
    let included: Vec<String> = body.take("include")?.unwrap_or_default();
    if included.iter().any(|name| name == "message.output_text.logprobs") {
        body.set("logprobs", true);
    }
    // Its one option pads events, to hide their length.
    body.remove("stream_options");
    let mut reasoning: Map<String, Value> = body.take("reasoning")?.unwrap_or_default();
    let summaries = ["summary", "generate_summary"].map(|name| reasoning.shift_remove(name).unwrap_or_default());
    body.set("reasoning", reasoning);
    let is_stored = body.peek("store")?.unwrap_or(true);

    let submission = Submission::of_chat(server, body)?;
    let request = &submission.requests[0];
    ensure!(request.n == 1, "n can only be 1: a response has one reply");
    let shape = Shape {
        echoed,
        is_stored,
        has_summary: summaries.iter().any(Value::is_string),
        has_logprobs: request.logprobs || request.top_logprobs > 0,
    };
    Ok((submission, shape))
}

/// A response repeats its request's settings.
fn echoed_settings(body: &Body) -> Result<Value> {
    let mut echoed = json!({
        "instructions": null, "metadata": {}, "temperature": null, "top_p": null, "tool_choice": "auto",
        "parallel_tool_calls": true, "text": {"format": {"type": "text"}}, "reasoning": null, "truncation": "disabled",
    });
    for (name, value) in echoed.as_object_mut().into_iter().flatten() {
        if let Some(given) = body.get(name) {
            *value = given.clone();
        }
    }
    echoed["model"] = body.model.as_str().into();
    echoed["tools"] = body.peek::<Vec<Value>>("tools")?.unwrap_or_default().into();
    echoed["max_output_tokens"] = body.peek::<i64>("max_output_tokens")?.into();
    Ok(echoed)
}

pub async fn respond(State(server): State<Arc<Server>>, body: Body) -> Result<Response> {
    let (submission, shape) = read(&server, body)?;
    submission.answer(&server, ItemWriter::new(server.clone(), shape)).await
}

pub async fn count_input(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Value>> {
    let (submission, _) = read(&server, body)?;
    let count = submission.prompt_tokens(&server).await?[0].len();
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count})))
}

/// For the paths that would read, cancel or delete a response.
pub async fn not_kept() -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        "the server keeps no responses; keep a response's output, and send it in input",
    )
}
