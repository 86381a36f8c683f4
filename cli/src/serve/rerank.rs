//! `/v1/rerank`, in the shape that Cohere and llama-server give it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::body::Body;
use super::dispatch::Running;
use super::error::{Result, ensure};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with one as text")]
enum Document {
    Text(String),
    Object { text: String },
}

pub async fn rerank(State(server): State<Arc<Server>>, mut body: Body) -> Result<Json<Value>> {
    let model = body.model.clone();
    body.refuse("prompt messages deadline_us")?;
    let query: String = body.require("query")?;
    ensure!(!query.is_empty(), "query is empty");
    let documents: Vec<Document> = body.require("documents")?;
    let texts: Vec<String> =
        documents.into_iter().map(|(Document::Text(text) | Document::Object { text })| text).collect();
    let top_n: usize = body.take("top_n")?.unwrap_or(usize::MAX);
    ensure!(top_n > 0, "top_n is 0; it must be at least 1");
    let returned = (body.take("return_documents")? == Some(true)).then(|| texts.clone());
    body.set("prompt", query);
    body.set("documents", texts);
    let request = body.into_request(&server)?;
    let completion = Running::submit(&server, vec![request])?.completions().await?.remove(0);

    // The sort is stable, so equal documents keep their order.
    let mut ranked: Vec<(usize, f32)> = completion.relevance.into_iter().enumerate().collect();
    ranked.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    let result = |(index, score): (usize, f32)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(texts) = &returned {
            result["document"] = json!({"text": texts[index]});
        }
        result
    };
    let results: Vec<Value> = ranked.into_iter().take(top_n).map(result).collect();
    let tokens = completion.prompt_tokens.len();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(Json(json!({"object": "list", "model": model, "results": results, "usage": usage})))
}
