//! The paths, and what a request passes through on its way to them.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::error::ApiError;
use super::guard::{self, Guard};
use super::{Server, completions, embeddings, metrics, rerank, responses, tokenize};

pub fn router(server: Arc<Server>, guard: Guard) -> Router {
    let guard = Arc::new(guard);
    // Only origins that are allowed get this far. A preflight carries no key, so it is answered ahead of that check.
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST])
        .expose_headers(Any);
    Router::new()
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/chat/completions/render", post(completions::render_chat))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/completions/render", post(completions::render_prompts))
        .route("/v1/responses", post(responses::respond))
        .route("/v1/responses/input_tokens", post(responses::count_input))
        .route("/v1/responses/{*rest}", any(responses::not_kept))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/tokenizer_info", get(tokenize::info))
        // The other paths that llama-server or vLLM has for the same shapes.
        .route("/chat/completions", post(completions::chat))
        .route("/responses", post(responses::respond))
        .route("/rerank", post(rerank::rerank))
        .route("/models", get(list_models))
        .route("/metrics", get(metrics::report))
        .route_layer(from_fn_with_state(guard.clone(), guard::check_key))
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("nothing is at {:.200}; try /v1/models", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path does not take {method}"))
        })
        .layer(DefaultBodyLimit::max(server.max_body_bytes))
        .layer(cors)
        .layer(from_fn_with_state(guard, guard::check_caller))
        .layer(from_fn_with_state(server.clone(), metrics::count_response))
        .with_state(server)
}

async fn health() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

fn model(server: &Server, name: &str) -> Value {
    let context_tokens = server.dispatch.engine.info().context_tokens;
    json!({"id": name, "object": "model", "created": server.started, "owned_by": "libengine", "max_model_len": context_tokens})
}

async fn list_models(State(server): State<Arc<Server>>) -> Json<Value> {
    let names = [&server.dispatch.engine.info().model.name].into_iter().chain(server.adapters.keys());
    Json(json!({"object": "list", "data": names.map(|name| model(&server, name)).collect::<Vec<_>>()}))
}

async fn show_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Json<Value> {
    Json(model(&server, &name))
}
