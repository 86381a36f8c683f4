//! Saved sessions as bytes. `docs/contributing/formats.md` describes the format.
//!
//! ```text
//! "LIBENGSS"  format u32  length u32  header JSON  pages  index JSON  length u32  BLAKE3 of all that comes before
//! ```
//!
//! The index follows the pages, as a page may leave the cache while they are being written.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::format_1;
use crate::engine::Shared;
use crate::engine::session::{History, Mark, Message, Persona, Settings};
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::kv::Scope;
use crate::{Error, Result, interrupt};

pub const MAGIC: &[u8; 8] = b"LIBENGSS";
const FORMAT: u32 = 2;
const PREAMBLE_BYTES: usize = MAGIC.len() + 2 * size_of::<u32>();
const MAX_JSON_BYTES: usize = 1 << 30;
/// The most that parsing makes of JSON's bytes, where a digit and a comma become an entry in a list that grows.
const MOST_GROWTH: usize = 16;

#[derive(Serialize, Deserialize)]
struct Header {
    model: String,
    model_fingerprint: String,
    vocabulary_fingerprint: String,
    /// Each different one once. Sessions name them by their index.
    messages: Vec<Box<RawValue>>,
    settings: Vec<Box<RawValue>>,
    sessions: Vec<SessionRecord>,
}

#[derive(Serialize, Deserialize)]
struct SessionRecord {
    persona: Vec<usize>,
    lasting_persona: usize,
    messages: Vec<usize>,
    /// The messages after the persona, and the tokens, at the end of each.
    turns: Vec<[usize; 2]>,
    is_raw: bool,
    tokens: Vec<u32>,
    scope: Scope,
    state: String,
    settings: Option<usize>,
    unix_time: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The pages are used only by an engine with the same string.
    pub arithmetic: String,
    /// One for each session.
    pub kv: Vec<Option<SavedKv>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedKv {
    /// A multiple of the page size, so that no page carries another request's bytes.
    pub tokens: usize,
    /// One for each cache group, and then one for any recurrent state.
    pub tables: Vec<SavedTable>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedTable {
    /// The index of its first page within the sequence.
    pub first: usize,
    /// Where its pages lie among those of the save.
    pub pages: Vec<usize>,
}

/// What a save of any format holds.
pub struct Contents {
    pub model: String,
    pub model_fingerprint: String,
    /// `None` if the format lacks it.
    pub vocabulary_fingerprint: Option<String>,
    pub histories: Vec<History>,
    pub index: Index,
    /// In bytes from the start of the save.
    pub pages: Range<usize>,
}

/// JSON values, each kept once.
#[derive(Default)]
struct Distinct {
    values: Vec<Box<RawValue>>,
    indices: HashMap<blake3::Hash, usize>,
}

impl Distinct {
    fn add(&mut self, value: &impl Serialize) -> Result<usize> {
        interrupt::check()?;
        let json = serde_json::value::to_raw_value(value).expect("it is plain data");
        // What could not be read back is not written.
        let size = crate::json::check_size(json.get().as_bytes());
        size.map_err(|cause| error!(InvalidArgument, "a message is too long to save: {cause}"))?;
        Ok(*self.indices.entry(blake3::hash(json.get().as_bytes())).or_insert_with(|| {
            self.values.push(json);
            self.values.len() - 1
        }))
    }
}

/// All that comes before the pages.
pub fn write_start(histories: &[History], shared: &Shared) -> Result<Vec<u8>> {
    /// A byte of text may be escaped as six, in its message's JSON and in the header's.
    const MOST_WRITTEN: usize = 12;
    let bytes: usize = histories.iter().map(|history| history.fixed_bytes() + history.transcript.bytes()).sum();
    let _room = claim(MOST_WRITTEN * bytes, "the saved sessions")?;
    let mut messages = Distinct::default();
    let mut settings = Distinct::default();
    let mut sessions = Vec::new();
    for history in histories {
        let mut add = |message: &Message| messages.add(&*message.value);
        sessions.push(SessionRecord {
            persona: history.persona.messages.iter().map(&mut add).collect::<Result<_>>()?,
            lasting_persona: history.persona.lasting,
            messages: history.transcript.from(0).map(add).collect::<Result<_>>()?,
            turns: history.transcript.turns().map(|mark| [mark.messages, mark.tokens]).collect(),
            is_raw: history.is_raw,
            tokens: history.tokens.to_vec(),
            scope: history.scope,
            state: history.state.to_string(),
            settings: history.settings.as_deref().map(|own| settings.add(own)).transpose()?,
            unix_time: history.unix_time,
        });
    }
    let header = to_json(&Header {
        model: shared.info.model.name.clone(),
        model_fingerprint: shared.model_fingerprint(),
        vocabulary_fingerprint: shared.vocabulary_fingerprint().to_owned(),
        messages: messages.values,
        settings: settings.values,
        sessions,
    })?;
    Ok([&MAGIC[..], &FORMAT.to_le_bytes(), &stored_length(&header), &header].concat())
}

/// What comes between the pages and the checksum.
pub fn write_index(index: &Index) -> Result<Vec<u8>> {
    let mut bytes = to_json(index)?;
    bytes.extend(stored_length(&bytes));
    Ok(bytes)
}

fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(value).expect("it is plain data");
    ensure!(json.len() <= MAX_JSON_BYTES, InvalidArgument, "the sessions' histories are over {MAX_JSON_BYTES} bytes");
    Ok(json)
}

fn stored_length(json: &[u8]) -> [u8; 4] {
    (json.len() as u32).to_le_bytes()
}

pub fn damaged(how: impl std::fmt::Display) -> Error {
    error!(BadFile, "the saved session is damaged: {how}")
}

pub fn read(bytes: &[u8]) -> Result<Contents> {
    ensure!(bytes.starts_with(MAGIC), BadFile, "this is not a saved session");
    let parts = bytes.split_last_chunk().filter(|(body, _)| body.len() >= PREAMBLE_BYTES);
    let (body, checksum) = parts.ok_or_else(|| damaged("it is cut short"))?;
    let mut hasher = blake3::Hasher::new();
    for piece in body.chunks(1 << 20) {
        interrupt::check()?;
        hasher.update(piece);
    }
    if hasher.finalize() != blake3::Hash::from_bytes(*checksum) {
        return Err(damaged("its checksum is wrong, so it is cut short or altered"));
    }

    let word = |at: usize| u32::from_le_bytes(bytemuck::pod_read_unaligned(&body[at..at + 4]));
    let format = word(MAGIC.len());
    ensure!(
        (1..=FORMAT).contains(&format),
        Unsupported,
        "the session was saved in format {format}; this build reads formats 1 to {FORMAT}"
    );
    let header_end = PREAMBLE_BYTES + word(MAGIC.len() + 4) as usize;
    let header = body.get(PREAMBLE_BYTES..header_end).ok_or_else(|| damaged("its header is too long"))?;
    if format == 1 {
        return format_1::read(header, header_end..body.len());
    }
    let index_end = body.len() - size_of::<u32>();
    let index_start = index_end.checked_sub(word(index_end) as usize).filter(|&start| start >= header_end);
    let index_start = index_start.ok_or_else(|| damaged("its index is too long"))?;
    contents(from_json(header)?, from_json(&body[index_start..index_end])?, header_end..index_start)
}

fn from_json<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T> {
    ensure!(
        json.len() <= MAX_JSON_BYTES,
        BadFile,
        "the saved session is damaged: it has over {MAX_JSON_BYTES} bytes of JSON"
    );
    let _room = claim(MOST_GROWTH * json.len(), "the saved sessions")?;
    serde_json::from_slice(json).map_err(damaged)
}

fn contents(header: Header, index: Index, pages: Range<usize>) -> Result<Contents> {
    if index.kv.len() != header.sessions.len() {
        return Err(damaged("its index does not match its header"));
    }
    let read_message =
        |json: Box<RawValue>| Message::new(crate::json::read(json.get(), "a saved message", damaged)?).map_err(damaged);
    let read_settings = |json: Box<RawValue>| crate::json::read(json.get(), "saved settings", damaged).map(Arc::new);
    let messages: Vec<Message> = header.messages.into_iter().map(read_message).collect::<Result<_>>()?;
    let settings: Vec<Arc<Settings>> = header.settings.into_iter().map(read_settings).collect::<Result<_>>()?;
    let histories = header.sessions.into_iter().map(|record| history(record, &messages, &settings));
    Ok(Contents {
        model: header.model,
        model_fingerprint: header.model_fingerprint,
        vocabulary_fingerprint: Some(header.vocabulary_fingerprint),
        histories: histories.collect::<Result<_>>()?,
        index,
        pages,
    })
}

fn history(record: SessionRecord, messages: &[Message], settings: &[Arc<Settings>]) -> Result<History> {
    fn listed<T: Clone>(list: &[T], index: usize) -> Result<T> {
        list.get(index).cloned().ok_or_else(|| damaged("a session names a message or settings that it lacks"))
    }
    interrupt::check()?;
    let persona = record.persona.into_iter().map(|index| listed(messages, index)).collect::<Result<_>>()?;
    let mut history = History {
        persona: Persona { messages: persona, lasting: record.lasting_persona },
        transcript: Default::default(),
        is_raw: record.is_raw,
        tokens: record.tokens.into(),
        scope: record.scope,
        state: record.state.into(),
        settings: record.settings.map(|index| listed(settings, index)).transpose()?,
        unix_time: record.unix_time,
    };
    for index in record.messages {
        history.transcript.push(listed(messages, index)?);
    }
    for [messages, tokens] in record.turns {
        history.transcript.add_mark(Mark { messages, tokens });
    }
    Ok(history)
}
