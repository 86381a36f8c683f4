//! Parts a reply's calls from its text, and reads them.

use std::borrow::Cow;
use std::sync::Arc;

use super::{ToolCall, ToolChoice, Toolset, is_name_byte};
use crate::sample::random;
use crate::text::Text;
use crate::text::call_format::{ARGUMENTS, ID, ID_CHARACTERS, NAME, REST_OF_HEADER, marker};
use crate::text::channels::MESSAGE;

/// Goes before a marker's spelling, which tells the token from the same letters in a string. No UTF-8 has this byte.
const MARK: u8 = 0xff;

/// The id of one of the calls that share a salt.
pub fn call_id(salt: u64, call: usize) -> String {
    let letter = |index| char::from_digit((random(salt, index) % 36) as u32, 36).expect("it is below the radix");
    (call * ID_CHARACTERS..).take(ID_CHARACTERS).map(letter).collect()
}

fn spell<'a>(text: &Text, part: &'a str) -> Cow<'a, [u8]> {
    if marker(text, part).is_some() { [&[MARK], part.as_bytes()].concat().into() } else { part.as_bytes().into() }
}

pub struct CallReader {
    toolset: Arc<Toolset>,
    opening: Vec<u8>,
    /// Whether the calls are the whole answer or none of it; otherwise text may come before them.
    is_anchored: bool,
    /// The answer so far.
    bytes: Vec<u8>,
    /// Where in it the opening ends.
    opened_at: Option<usize>,
}

impl CallReader {
    pub fn new(toolset: Arc<Toolset>, text: &Text, has_constraint: bool, expected_tokens: usize) -> Self {
        Self {
            opening: spell(text, toolset.format.opening).into(),
            is_anchored: (has_constraint || toolset.source.choice != ToolChoice::Auto)
                && !toolset.format.is_in_channels(),
            toolset,
            bytes: Vec::with_capacity(8 * expected_tokens),
            opened_at: None,
        }
    }

    /// Text that opens the calls, which the answer must hold back and end at as it would a stop string.
    pub fn stop_string(&self) -> Option<String> {
        let is_text = self.opening[0] != MARK && !self.toolset.format.is_in_channels();
        (is_text && !self.is_anchored).then(|| self.toolset.format.opening.to_owned())
    }

    /// Takes a token of the answer; returns whether its text must take it too.
    pub fn push(&mut self, text: &Text, token: u32) -> bool {
        let (spelling, was_open, old_len) = (text.vocabulary().spelling(token), self.is_open(), self.bytes.len());
        let is_marker = marker(text, spelling) == Some(token);
        self.bytes.extend(is_marker.then_some(MARK));
        self.bytes.extend(if is_marker { spelling.as_bytes() } else { text.token_bytes(token) });
        if !was_open {
            let from = old_len.saturating_sub(self.opening.len());
            let start = find(&self.bytes[from..], &self.opening).map(|start| from + start);
            let start = start.filter(|&start| !self.is_anchored || self.bytes[..start].trim_ascii().is_empty());
            self.opened_at = start.map(|start| start + self.opening.len());
        }
        self.is_anchored || self.toolset.format.is_in_channels() || !(was_open || is_marker)
    }

    pub fn is_open(&self) -> bool {
        self.opened_at.is_some()
    }

    /// Whether the answer's text is calls, or may yet be.
    pub fn hides_answer(&self) -> bool {
        self.is_anchored && (self.is_open() || self.opening.starts_with(self.bytes.trim_ascii_start()))
    }

    /// The calls that are whole. Their ids follow from `salt`.
    pub fn read(&self, text: &Text, salt: u64) -> Vec<ToolCall> {
        let format = self.toolset.format;
        let mut cursor = Cursor { text, rest: &self.bytes[self.opened_at.unwrap_or(self.bytes.len())..] };
        let (mut calls, mut before) = (Vec::new(), format.first);
        while before.iter().all(|part| cursor.take(part).is_some())
            && let Some((name, arguments)) = self.read_call(&mut cursor)
        {
            calls.push(ToolCall { id: call_id(salt, calls.len()), name, arguments });
            before = format.between;
        }
        calls
    }

    fn read_call(&self, cursor: &mut Cursor) -> Option<(String, String)> {
        let (format, mut tool, mut arguments) = (self.toolset.format, None, None);
        for &part in format.call {
            match part {
                NAME => {
                    let name = cursor.take_name();
                    tool = self.toolset.callable.iter().find(|(other, _)| other == name);
                }
                REST_OF_HEADER => cursor.skip_past(MESSAGE)?,
                ID => _ = cursor.take_name(),
                ARGUMENTS => arguments = Some(format.syntax.read(&tool?.1, cursor)?),
                _ => cursor.take(part)?,
            }
        }
        Some((tool?.0.clone(), arguments?))
    }
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

pub struct Cursor<'a> {
    text: &'a Text,
    pub rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, part: &str) -> Option<()> {
        self.rest.strip_prefix(&*spell(self.text, part)).map(|rest| self.rest = rest)
    }

    pub fn take_bytes(&mut self, count: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(count)?;
        str::from_utf8(taken).ok()
    }

    pub fn take_name(&mut self) -> &'a str {
        self.take_bytes(self.rest.iter().take_while(|&&byte| is_name_byte(byte)).count()).unwrap_or_default()
    }

    fn skip_past(&mut self, part: &str) -> Option<()> {
        self.rest = &self.rest[find(self.rest, &spell(self.text, part))?..];
        self.take(part)
    }

    /// The text before `part`, which is taken too.
    pub fn take_until(&mut self, part: &str) -> Option<&'a str> {
        let taken = self.take_bytes(find(self.rest, &spell(self.text, part))?)?;
        self.take(part).map(|()| taken)
    }
}
