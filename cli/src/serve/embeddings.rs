//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use engine::Completion;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::body::Body;
use super::dispatch::Running;
use super::error::{Result, ensure};

const MAX_INPUTS: usize = 2048;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub async fn embed(State(server): State<Arc<Server>>, mut body: Body) -> Result<Json<Value>> {
    let model = body.model.clone();
    let encoding = body.take("encoding_format")?.unwrap_or(Encoding::Float);
    let dimensions: Option<usize> = body.take("dimensions")?;
    body.refuse("deadline_us documents")?;
    // vLLM's -1 stands for the model's context.
    if body.peek("truncate_prompt_tokens")? == Some(-1) {
        body.remove("truncate_prompt_tokens");
        body.set_from("truncate_prompt_tokens", "truncate", true)?;
    }
    ensure!(body.take("add_special_tokens")? != Some(false), "add_special_tokens can only be true for an embedding");
    body.set_default("pooling", "model");
    let requests = body.into_requests("input", MAX_INPUTS, &server)?;
    let normalizes = requests[0].embedding.is_some_and(|embedding| embedding.normalize);

    let mut data = Vec::new();
    let mut tokens = 0;
    for Completion { embedding: mut vector, prompt_tokens, .. } in
        Running::submit(&server, requests)?.completions().await?
    {
        let width = vector.len();
        if let Some(dimensions) = dimensions.filter(|&dimensions| dimensions != width) {
            ensure!((1..width).contains(&dimensions), "dimensions is {dimensions}; it must be from 1 to {width}");
            vector.truncate(dimensions);
            if normalizes {
                let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
                for x in &mut vector {
                    *x /= length;
                }
            }
        }
        let embedding = match encoding {
            Encoding::Float => json!(vector),
            Encoding::Base64 => {
                BASE64_STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into()
            }
        };
        data.push(json!({"object": "embedding", "index": data.len(), "embedding": embedding}));
        tokens += prompt_tokens.len();
    }
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(json!({"object": "list", "model": model, "data": data, "usage": usage})))
}
