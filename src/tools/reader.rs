//! Parts a reply's calls from its text, and reads them as they arrive.
//!
//! A call's *head* is all that comes before its arguments. The grammar holds everything from the calls' opening on, so
//! the reader only looks for heads, and passes over what lies between one call's arguments and the next head.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cursor::{Cursor, MARK, Miss};
use super::transcriber::Transcriber;
use super::{ToolCall, ToolChoice, Toolset, is_name_byte};
use crate::sample::random;
use crate::text::call_format::{ARGUMENTS, GAP, ID, ID_CHARACTERS, MAX_INDENT, NAME, REST_OF_HEADER, SPACE, marker};
use crate::text::channels::MESSAGE;
use crate::text::{ReplyParts, Text};

/// The id of one of the calls that share a salt.
pub fn call_id(salt: u64, call: usize) -> String {
    let letter = |index| char::from_digit((random(salt, index) % 36) as u32, 36).expect("it is below the radix");
    (call * ID_CHARACTERS..).take(ID_CHARACTERS).map(letter).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The calls have not opened.
    Text,
    /// A constrained answer has begun, so none can.
    OnlyText,
    BeforeHead,
    Arguments,
}

struct HeldToken {
    id: u32,
    /// Where its bytes are in the reader's.
    start: usize,
    end: usize,
}

struct Call {
    id: String,
    tool: usize,
    /// Where its arguments are in the reader's JSON. They end where the next call's start.
    start: usize,
}

/// What a call has gained since it was last streamed.
pub struct NewArguments<'a> {
    pub index: usize,
    pub id: &'a str,
    pub name: &'a str,
    pub json: &'a str,
}

pub struct CallReader {
    toolset: Arc<Toolset>,
    /// If so, the calls are the whole answer or none of it; otherwise text may come before them.
    has_constraint: bool,
    salt: u64,
    stage: Stage,
    /// The answer so far, and how much of it has been read.
    bytes: Vec<u8>,
    read_bytes: usize,
    /// The latest tokens, which are text unless they turn out to open the calls.
    held: VecDeque<HeldToken>,
    transcriber: Transcriber,
    calls: Vec<Call>,
    /// The arguments of one call after another.
    json: String,
    streamed_calls: usize,
    streamed_bytes: usize,
}

impl CallReader {
    /// The calls' ids follow from `salt`.
    pub fn new(toolset: Arc<Toolset>, has_constraint: bool, salt: u64, expected_tokens: usize) -> Self {
        Self {
            has_constraint: has_constraint && !toolset.format.is_in_channels(),
            salt,
            stage: Stage::Text,
            bytes: Vec::with_capacity(8 * expected_tokens),
            read_bytes: 0,
            held: VecDeque::with_capacity(32),
            transcriber: Transcriber::new(toolset.format.syntax),
            calls: Vec::new(),
            json: String::with_capacity(4 * expected_tokens),
            streamed_calls: 0,
            streamed_bytes: 0,
            toolset,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::BeforeHead | Stage::Arguments)
    }

    /// Takes the reply's next token, and gives `parts` what is not a call. True once a stop string has matched there.
    pub fn push(&mut self, text: &Text, token: u32, parts: &mut ReplyParts) -> bool {
        let format = self.toolset.format;
        if format.is_in_channels() {
            if parts.may_be_call(token) {
                self.add(text, token);
                self.find_opening(text);
                self.read_calls(text);
            }
            return parts.push(text, token);
        }
        if self.stage == Stage::OnlyText || (!self.is_open() && self.held.is_empty() && !parts.may_be_call(token)) {
            return parts.push(text, token);
        }
        let added = self.add(text, token);
        let start = added.start;
        // A constrained answer may begin as calls do, which shows only at its end.
        if !self.is_open() || self.has_constraint {
            self.held.push_back(added);
        }
        if self.stage == Stage::Text {
            let is_announced = !format.announcement.is_empty() && text.marker(format.announcement) == Some(token);
            let text_end = if is_announced || self.toolset.source.choice != ToolChoice::Auto {
                self.stage = Stage::BeforeHead;
                self.read_bytes = start;
                start
            } else {
                self.find_opening(text)
            };
            if self.release(text, text_end, parts) {
                return true;
            }
        }
        self.read_calls(text);
        false
    }

    fn add(&mut self, text: &Text, token: u32) -> HeldToken {
        let start = self.bytes.len();
        let spelling = text.vocabulary().spelling(token);
        if marker(text, spelling) == Some(token) {
            self.bytes.push(MARK);
            self.bytes.extend(spelling.as_bytes());
        } else {
            self.bytes.extend(text.token_bytes(token));
        }
        HeldToken { id: token, start, end: self.bytes.len() }
    }

    /// Reads on to where the calls open, or may yet. Returns the offset up to which the answer is surely text.
    fn find_opening(&mut self, text: &Text) -> usize {
        let opening = self.toolset.format.opening;
        while self.stage == Stage::Text && self.read_bytes < self.bytes.len() {
            let here = Cursor { text, bytes: &self.bytes, offset: self.read_bytes };
            let mut ahead = here;
            let marked = if opening.is_empty() { Err(Miss::Other) } else { ahead.take(opening) };
            let unmarked = if self.has_constraint { Err(Miss::Other) } else { self.unmarked_head(here).map(drop) };
            match either(marked, unmarked) {
                Ok(()) => {
                    self.stage = Stage::BeforeHead;
                    self.read_bytes = ahead.offset;
                    return here.offset;
                }
                Err(Miss::TooSoon) => break,
                Err(Miss::Other) if self.has_constraint && !here.rest()[0].is_ascii_whitespace() => {
                    self.stage = Stage::OnlyText;
                    return self.bytes.len();
                }
                Err(Miss::Other) => self.read_bytes += 1,
            }
        }
        self.read_bytes
    }

    /// Gives `parts` the held text before `end`. True once a stop string has matched.
    fn release(&mut self, text: &Text, end: usize, parts: &mut ReplyParts) -> bool {
        while let Some(token) = self.held.pop_front_if(|token| token.end <= end) {
            if parts.push(text, token.id) {
                self.held.clear();
                self.stage = Stage::OnlyText;
                return true;
            }
        }
        if self.is_open() && !self.has_constraint {
            // One token may both end the text and open the calls.
            if let Some(token) = self.held.front().filter(|token| token.start < end) {
                parts.push_start_of(text, token.id, end - token.start);
            }
            self.held.clear();
            parts.finish();
        }
        false
    }

    fn read_calls(&mut self, text: &Text) {
        while self.is_open() && self.read_bytes < self.bytes.len() {
            let mut cursor = Cursor { text, bytes: &self.bytes, offset: self.read_bytes };
            if let Some(call) = self.calls.last().filter(|_| self.stage == Stage::Arguments) {
                let types = &self.toolset.callable[call.tool].tagged_types;
                let is_whole = self.transcriber.advance(&mut cursor, types, &mut self.json);
                self.read_bytes = cursor.offset;
                if !is_whole {
                    return;
                }
                self.stage = Stage::BeforeHead;
                continue;
            }
            match either(self.head(cursor, &[self.toolset.format.call]), self.unmarked_head(cursor)) {
                Ok(Head { tool, end }) => {
                    self.calls.push(Call { id: call_id(self.salt, self.calls.len()), tool, start: self.json.len() });
                    self.stage = Stage::Arguments;
                    self.read_bytes = end;
                }
                Err(Miss::TooSoon) => return,
                Err(Miss::Other) => self.read_bytes += 1,
            }
        }
    }

    fn unmarked_head(&self, cursor: Cursor) -> Result<Head, Miss> {
        let mut found = Err(Miss::Other);
        if let Some(unmarked) = &self.toolset.format.unmarked {
            for before in unmarked.before_name {
                for after in unmarked.after_name {
                    found = either(found, self.head(cursor, &[before, &[NAME], after]));
                }
            }
        }
        found
    }

    /// Matches these parts, up to any arguments.
    fn head(&self, mut cursor: Cursor, parts: &[&[&str]]) -> Result<Head, Miss> {
        let mut tool = None;
        for &part in parts.iter().copied().flatten().take_while(|&&part| part != ARGUMENTS) {
            match part {
                NAME => tool = Some(self.take_name(&mut cursor)?),
                ID => _ = cursor.take_while(is_name_byte)?,
                SPACE | GAP if cursor.take_if_there("\n")? => {
                    for _ in 0..MAX_INDENT {
                        cursor.take_if_there(" ")?;
                    }
                }
                SPACE | GAP => _ = cursor.take_if_there(" ")?,
                REST_OF_HEADER => {
                    while !cursor.take_if_there(MESSAGE)? {
                        cursor.offset += 1;
                    }
                }
                _ => cursor.take(part)?,
            }
        }
        Ok(Head { tool: tool.ok_or(Miss::Other)?, end: cursor.offset })
    }

    fn take_name(&self, cursor: &mut Cursor) -> Result<usize, Miss> {
        let mut names = self.toolset.callable.iter().map(|tool| tool.name.as_bytes());
        match cursor.take_while(is_name_byte) {
            Ok(written) => names.position(|name| name == written).ok_or(Miss::Other),
            Err(_) if names.any(|name| name.starts_with(cursor.rest())) => Err(Miss::TooSoon),
            Err(_) => Err(Miss::Other),
        }
    }

    /// Gives `parts` the held text. `is_whole` if the reply has ended by itself. Returns whether a call that had begun,
    /// or that the request demands, is missing.
    pub fn finish(&mut self, text: &Text, is_whole: bool, parts: &mut ReplyParts) -> bool {
        let was_text = match self.stage {
            Stage::Text | Stage::OnlyText => is_whole || !self.has_constraint,
            Stage::BeforeHead | Stage::Arguments => is_whole && self.whole_calls() == 0,
        };
        if was_text {
            self.release(text, usize::MAX, parts);
        }
        let has_begun = self.is_open() && !was_text;
        match self.whole_calls() {
            0 => has_begun || self.toolset.source.choice != ToolChoice::Auto,
            whole_calls => whole_calls < self.calls.len(),
        }
    }

    fn whole_calls(&self) -> usize {
        self.calls.len() - usize::from(self.stage == Stage::Arguments)
    }

    /// A call, with its arguments from this offset in all calls' JSON on.
    fn call_from(&self, index: usize, offset: usize) -> NewArguments<'_> {
        let Call { id, tool, start } = &self.calls[index];
        let end = self.calls.get(index + 1).map_or(self.json.len(), |next| next.start);
        NewArguments { index, id, name: &self.toolset.callable[*tool].name, json: &self.json[offset.max(*start)..end] }
    }

    /// The calls that are whole.
    pub fn calls(&self) -> Vec<ToolCall> {
        let calls = (0..self.whole_calls()).map(|index| self.call_from(index, 0));
        calls.map(|call| ToolCall { id: call.id.into(), name: call.name.into(), arguments: call.json.into() }).collect()
    }

    /// What has been read since the last time. A new call comes even if it has no arguments yet.
    pub fn take_new_arguments(&mut self) -> impl Iterator<Item = NewArguments<'_>> {
        let known_calls = std::mem::replace(&mut self.streamed_calls, self.calls.len());
        let offset = std::mem::replace(&mut self.streamed_bytes, self.json.len());
        let reader = &*self;
        let calls = (known_calls.saturating_sub(1)..self.calls.len()).map(move |index| reader.call_from(index, offset));
        calls.filter(move |call| call.index >= known_calls || !call.json.is_empty())
    }
}

struct Head {
    tool: usize,
    /// The offset after it.
    end: usize,
}

/// The first match, or else the miss that leaves more hope.
fn either<T>(first: Result<T, Miss>, second: Result<T, Miss>) -> Result<T, Miss> {
    first.or_else(|miss| second.map_err(|other| miss.max(other)))
}
