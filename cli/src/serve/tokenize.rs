//! `/tokenize`, `/detokenize` and `/tokenizer_info`. One answer has the fields of both llama-server and vLLM.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use engine::{Encode, Engine};
use serde_json::{Value, json};

use super::Server;
use super::body::Body;
use super::error::{Result, ensure};
use super::generate::Submission;
use super::logprobs::spelling;

/// The most tokens that are listed with their text, which takes some hundred bytes for each.
const MAX_SPELLED_TOKENS: usize = 1 << 18;

pub async fn tokenize(State(server): State<Arc<Server>>, mut body: Body) -> Result<Json<Value>> {
    let with_pieces = body.take("with_pieces")?.unwrap_or(false);
    let with_strings = body.take("return_token_strs")?.unwrap_or(false);
    let ids = if body.has("messages") {
        Submission::of_chat(&server, body)?.prompt_tokens(&server).await?.remove(0)
    } else {
        // vLLM calls the text `prompt` and adds the start token, and llama-server calls it `content` and does not.
        let adds_by_default = body.has("prompt");
        body.rename("content", "prompt")?;
        body.rename("add_special", "add_special_tokens")?;
        ensure!(body.has("prompt"), "send the text as content or prompt, or a chat as messages");
        let text: String = body.require("prompt")?;
        let options = Encode {
            add_start: body.take("add_special_tokens")?.unwrap_or(adds_by_default),
            parse_special: body.take("parse_special")?.unwrap_or(true),
        };
        body.finish()?;
        server.tokenizing(move |engine| engine.tokenize(&text, options)).await?
    };
    let count = ids.len();
    ensure!(
        count <= MAX_SPELLED_TOKENS || !(with_pieces || with_strings),
        "the text has {count} tokens; the limit for listing their pieces is {MAX_SPELLED_TOKENS}"
    );
    let engine = &server.dispatch.engine;
    let token = |&id: &u32| if with_pieces { json!({"id": id, "piece": piece(engine, id)}) } else { id.into() };
    let mut answer = json!({"count": count, "max_model_len": engine.info().context_tokens});
    answer["tokens"] = ids.iter().map(token).collect();
    if with_strings {
        answer["token_strs"] = ids.iter().map(|&id| spelling(engine, id)).collect();
    }
    Ok(Json(answer))
}

/// The token's text, or its bytes if they are only part of a character.
fn piece(engine: &Engine, token: u32) -> Value {
    let bytes = engine.token_bytes(token);
    if str::from_utf8(bytes).is_ok() { spelling(engine, token).into() } else { bytes.into() }
}

pub async fn detokenize(State(server): State<Arc<Server>>, mut body: Body) -> Result<Json<Value>> {
    let ids: Vec<u32> = body.require("tokens")?;
    let shows_special = !body.take("skip_special_tokens")?.unwrap_or(false);
    body.finish()?;
    let text = server.tokenizing(move |engine| engine.detokenize(&ids, shows_special)).await?;
    Ok(Json(json!({"content": text, "prompt": text})))
}

/// lm-eval uses the server's tokenizer if this path names the end token.
pub async fn info(State(server): State<Arc<Server>>) -> Result<Json<Value>> {
    let engine = &server.dispatch.engine;
    let start = engine.tokenize("", Encode { add_start: true, parse_special: false })?;
    Ok(Json(json!({
        "bos_token": start.first().map(|&token| spelling(engine, token)),
        "eos_token": engine.end_tokens().first().map(|&token| spelling(engine, token)),
        "model_max_length": engine.info().context_tokens,
    })))
}
