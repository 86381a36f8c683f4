//! What a model is for, and how its files say that its embeddings are made.

use serde_json::Value;

use super::config::Config;
use super::{MAX_CONTEXT_TOKENS, Program};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// It writes text, scores continuations, and gives embeddings.
    Decoder,
    /// It only gives embeddings.
    Encoder,
    /// It only scores documents against a query.
    Reranker,
}

impl ModelKind {
    pub(super) fn of(program: &Program) -> Self {
        if program.classifier().is_some() {
            Self::Reranker
        } else if program.is_encoder() {
            Self::Encoder
        } else {
            Self::Decoder
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Decoder => "decoder",
            Self::Encoder => "encoder",
            Self::Reranker => "reranker",
        }
    }
}

/// Which of a prompt's final hidden states make its embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Over every token, so none can come from the cache.
    Mean,
    Last,
    /// The token that opens the text, such as `[CLS]`. Only in an encoder does it see the others.
    First,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    pub pooling: Pooling,
    /// Scales the vector to length 1, which makes a dot product a cosine.
    pub normalize: bool,
}

/// Settings that the containers add to a [`Config`]. The first is sentence-transformers' name for a pooling, or
/// GGUF's number.
pub(super) const POOLING: &str = "pooling_mode";
pub(super) const NORMALIZES: &str = "normalize_embeddings";
pub(super) const TEXT_TOKENS: &str = "max_seq_length";

/// `None` where the files name no pooling, or one that is not implemented.
fn named_pooling(name: &Value) -> Option<Pooling> {
    match (name.as_str(), name.as_u64()) {
        (Some("mean"), _) | (_, Some(1)) => Some(Pooling::Mean),
        (Some("cls"), _) | (_, Some(2)) => Some(Pooling::First),
        (Some("lasttoken"), _) | (_, Some(3)) => Some(Pooling::Last),
        _ => None,
    }
}

pub(super) fn own_embedding(config: &Config, kind: ModelKind) -> Result<Embedding> {
    // GGUF's 0 names no pooling.
    let name = config.get(POOLING).filter(|&name| name != 0);
    match kind {
        // A decoder has other uses, so nothing that its files say about embeddings keeps it from loading.
        ModelKind::Decoder => {
            let pooling = name.and_then(named_pooling).filter(|&pooling| pooling != Pooling::First);
            Ok(Embedding { pooling: pooling.unwrap_or(Pooling::Last), normalize: true })
        }
        ModelKind::Encoder => {
            let pooling = name.map_or(Some(Pooling::Mean), named_pooling);
            let pooling = pooling.ok_or_else(|| config.unsupported(POOLING, "mean, cls, lasttoken"))?;
            Ok(Embedding { pooling, normalize: config.get(NORMALIZES) != Some(&Value::Bool(false)) })
        }
        ModelKind::Reranker => Ok(Embedding { pooling: Pooling::First, normalize: false }),
    }
}

/// An encoder is often trained on shorter texts than it has positions for.
pub(super) fn default_context_tokens(config: &Config, kind: ModelKind, context_tokens: usize) -> Result<usize> {
    if kind == ModelKind::Decoder {
        return Ok(context_tokens);
    }
    let trained = config.optional_count(TEXT_TOKENS, MAX_CONTEXT_TOKENS)?;
    Ok(trained.map_or(context_tokens, |tokens| tokens.min(context_tokens)))
}
