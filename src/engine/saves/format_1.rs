//! Reads format 1: one session, whose header also describes its pages.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;

use super::format::{Contents, Index, SavedKv, SavedTable, damaged};
use crate::Result;
use crate::engine::Shared;
use crate::engine::session::{History, Mark, Message};
use crate::kv::Scope;
use crate::model::PAGE_TOKENS;

#[derive(Deserialize)]
struct Header {
    model: String,
    model_fingerprint: String,
    history: HistoryRecord,
    arithmetic: String,
    kv_tokens: usize,
    /// Per cache group, the index of its first page. The groups' pages follow each other, and then any state's.
    first_pages: Vec<usize>,
}

#[derive(Deserialize)]
struct HistoryRecord {
    tokens: Vec<u32>,
    messages: Vec<Value>,
    /// They count the system messages too.
    turns: Vec<Mark>,
    scope: Scope,
}

pub fn read(header: &[u8], pages: Range<usize>, shared: &Shared) -> Result<Contents> {
    let header: Header = crate::json::read(header, "the session's history", damaged)?;
    let kv = (header.kv_tokens > 0).then(|| saved_kv(&header, shared));
    let HistoryRecord { tokens, messages, turns, scope } = header.history;
    let is_raw = messages.is_empty() && !tokens.is_empty();
    let mut history = History { is_raw, tokens: tokens.into(), scope, ..History::new() };
    history.set_messages(Message::list(messages).map_err(damaged)?);
    for mark in turns {
        let messages = mark.messages.saturating_sub(history.persona.messages.len());
        history.transcript.add_mark(Mark { messages, ..mark });
    }
    // It named the processor's BF16 instructions whether or not the model used them.
    let arithmetic = match shared.identity.uses_bf16 {
        true => header.arithmetic,
        false => header.arithmetic.replace("; cpu 1 bf16;", "; cpu 1;"),
    };
    Ok(Contents {
        model: header.model,
        model_fingerprint: header.model_fingerprint,
        vocabulary_fingerprint: None,
        histories: vec![history],
        index: Index { arithmetic, kv: vec![kv] },
        pages,
    })
}

/// It makes sense only for the model that wrote it, and is checked before it is used.
fn saved_kv(header: &Header, shared: &Shared) -> SavedKv {
    let cache = &shared.sizes.cache;
    let end = header.kv_tokens.min(header.history.tokens.len()) / PAGE_TOKENS;
    let groups = header.first_pages.iter().take(cache.groups.len()).map(|&first| first..end);
    let state = (cache.state_pages > 0).then_some(0..cache.state_pages);
    let mut numbers = 0..;
    let table = |indices: Range<usize>| SavedTable {
        first: indices.start,
        pages: numbers.by_ref().take(indices.len()).collect(),
    };
    SavedKv { tokens: header.kv_tokens, tables: groups.chain(state).map(table).collect() }
}
