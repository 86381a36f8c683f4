//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use engine::ErrorKind;
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, ApiError>;

/// What the engine's errors say of a prompt, a reranker's document, and a request that no budget holds.
const TOO_LONG: [&str; 3] = ["the prompt is too long", "is too long: with the query", "need a budget"];

pub struct ApiError {
    status: StatusCode,
    message: String,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            _ => None,
        };
        Self { status, message: message.to_string(), code }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }
}

impl From<engine::Error> for ApiError {
    fn from(error: engine::Error) -> Self {
        match error.kind {
            // Clients shorten a chat when they see this code, and neither cause passes by waiting.
            _ if TOO_LONG.iter().any(|words| error.message.contains(words)) => {
                Self { code: Some("context_length_exceeded"), ..Self::invalid(error) }
            }
            ErrorKind::InvalidArgument | ErrorKind::Unsupported | ErrorKind::NotFound => Self::invalid(error),
            ErrorKind::QueueFull => Self::new(StatusCode::TOO_MANY_REQUESTS, error),
            ErrorKind::OutOfMemory => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// `ensure!(condition, "format", ...)` answers 400 unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::serve::error::ApiError::invalid(format!($($format)+)));
        }
    };
}

pub(super) use ensure;
