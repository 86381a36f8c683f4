//! Reads format 1: one session. Its KV is of an arithmetic that no device has any more, so it is always computed again.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;

use super::format::{Contents, Index, SavedKv, damaged};
use crate::Result;
use crate::engine::session::{History, Mark, Message};
use crate::kv::Scope;

#[derive(Deserialize)]
struct Header {
    model: String,
    model_fingerprint: String,
    history: HistoryRecord,
    arithmetic: String,
    kv_tokens: usize,
}

#[derive(Deserialize)]
struct HistoryRecord {
    tokens: Vec<u32>,
    messages: Vec<Value>,
    /// They count the system messages too.
    turns: Vec<Mark>,
    scope: Scope,
}

pub fn read(header: &[u8], pages: Range<usize>) -> Result<Contents> {
    let header: Header = crate::json::read(header, "the session's history", damaged)?;
    let kv = (header.kv_tokens > 0).then(|| SavedKv { tokens: header.kv_tokens, tables: Vec::new() });
    let HistoryRecord { tokens, messages, turns, scope } = header.history;
    let is_raw = messages.is_empty() && !tokens.is_empty();
    let mut history = History { is_raw, tokens: tokens.into(), scope, ..History::new() };
    history.set_messages(Message::list(messages).map_err(damaged)?);
    for mark in turns {
        let messages = mark.messages.saturating_sub(history.persona.messages.len());
        history.transcript.add_mark(Mark { messages, ..mark });
    }
    Ok(Contents {
        model: header.model,
        model_fingerprint: header.model_fingerprint,
        vocabulary_fingerprint: None,
        histories: vec![history],
        index: Index { arithmetic: header.arithmetic, kv: vec![kv] },
        pages,
    })
}
