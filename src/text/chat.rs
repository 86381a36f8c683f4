//! Checks a chat, and keeps the control tokens typed in it apart from the template's own.
//!
//! A template is free to trim, join and quote what it is given, so the knowledge has to travel inside the strings:
//! a typed control token gets a mark after its first character, and the marks are taken out after rendering.
//! The markers of calls and reasoning are often not control tokens. They get the mark in what users and tools say.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value as TemplateValue;
use serde_json::{Map, Value};

use super::template_markers::Guard;
use super::{MAX_TEXT_BYTES, Text, message_text};
use crate::error::ensure;
use crate::headroom::claim;
use crate::{Result, interrupt};

/// Unicode sets these two aside for a program's internal use.
pub(super) const MARK: char = '\u{FDD0}';
/// Goes before a `MARK` or `ESCAPE` that was itself typed.
pub(super) const ESCAPE: char = '\u{FDD1}';

/// After an `ESCAPE`, where nothing typed can put it, this ends the message that a reply continues.
const END: char = '\u{FDD2}';

/// The variable that ends the prompt within the last message, as in transformers.
pub(crate) const CONTINUE_VARIABLE: &str = "continue_final_message";
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// In the OpenAI shape: a `role`, and `content` that is a string or a list of text parts.
    pub messages: Vec<Value>,
    /// More for the template, such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// The bytes of a message's content that we wrote, in ascending order. Markers in them are meant, and so is a
/// control token that is the whole of a range.
pub(crate) type OwnText = Vec<Range<usize>>;

impl Chat {
    pub(super) fn continues(&self) -> bool {
        self.variables.get(CONTINUE_VARIABLE) == Some(&Value::Bool(true))
    }

    /// The template's variables, `messages` among them, with every typed control token marked.
    pub(super) fn marked_variables(&self, text: &Text, own: &[OwnText]) -> Result<BTreeMap<String, TemplateValue>> {
        ensure!(!self.messages.is_empty(), InvalidArgument, "a chat needs at least one message");
        ensure!(
            !self.variables.contains_key("messages"),
            InvalidArgument,
            "no template variable may be named messages"
        );
        let mut marker = Marker { text, bytes: 0, guards_markers: false };
        let mut messages = Vec::new();
        for (index, message) in self.messages.iter().enumerate() {
            let is_continued = index + 1 == self.messages.len() && self.continues();
            let marked = marker.message(message, own.get(index).map_or(&[], Vec::as_slice), is_continued);
            messages.push(marked.map_err(|error| error.within(format_args!("messages[{index}]")))?);
        }
        let mut variables = BTreeMap::from([("messages".to_owned(), messages.into())]);
        marker.guards_markers = false;
        for (name, value) in &self.variables {
            variables.insert(name.clone(), marker.value(value, 0)?);
        }
        if self.continues() {
            variables.insert("add_generation_prompt".to_owned(), false.into());
        }
        Ok(variables)
    }
}

/// The assistant's words, with every typed control token marked.
pub(super) fn marked_reply(text: &Text, words: &str) -> Result<String> {
    Ok(Marker { text, bytes: 0, guards_markers: false }.string(words)?.to_string())
}

struct Marker<'a> {
    text: &'a Text,
    /// The size of the chat so far.
    bytes: usize,
    guards_markers: bool,
}

impl Marker<'_> {
    fn message(&mut self, message: &Value, own: &[Range<usize>], is_continued: bool) -> Result<TemplateValue> {
        self.guards_markers = matches!(message["role"].as_str(), Some("user" | "tool"));
        let mut marked = Vec::new();
        for (name, value) in message.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            let value = match name.as_str() {
                "content" if is_continued => {
                    format!("{}{ESCAPE}{END} ", self.content(&message_text(message)?, own)?).into()
                }
                "content" => self.content(&message_text(message)?, own)?,
                _ => self.value(value, 0)?,
            };
            marked.push((self.string(name)?, value));
        }
        Ok(TemplateValue::from_pairs(marked))
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<TemplateValue> {
        ensure!(depth < MAX_DEPTH, InvalidArgument, "the chat nests more than {MAX_DEPTH} levels deep");
        self.count(1)?;
        Ok(match value {
            Value::Null => ().into(),
            Value::Bool(flag) => (*flag).into(),
            Value::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), TemplateValue::from),
            Value::String(text) => self.string(text)?,
            Value::Array(items) => {
                items.iter().map(|item| self.value(item, depth + 1)).collect::<Result<Vec<_>>>()?.into()
            }
            Value::Object(fields) => {
                let fields = fields.iter().map(|(name, value)| Ok((self.string(name)?, self.value(value, depth + 1)?)));
                TemplateValue::from_pairs(fields.collect::<Result<Vec<_>>>()?)
            }
        })
    }

    fn string(&mut self, text: &str) -> Result<TemplateValue> {
        self.content(text, &[])
    }

    fn content(&mut self, text: &str, own: &[Range<usize>]) -> Result<TemplateValue> {
        self.count(text.len())?;
        let is_own = |spelling: &Range<usize>| {
            let around = own.get(own.partition_point(|range| range.end < spelling.end));
            around.is_some_and(|range| range.start <= spelling.start)
        };
        let typed =
            self.text.tokenizer.added_spellings(text).filter(|(token, spelling)| match self.text.guard(*token) {
                Guard::Everywhere => {
                    own.binary_search_by_key(&(spelling.start, spelling.end), |own| (own.start, own.end)).is_err()
                }
                Guard::FromUsersAndTools => self.guards_markers && !is_own(spelling),
                Guard::Nowhere => false,
            });
        let mut starts = typed.map(|(_, spelling)| spelling.start).peekable();
        let mut marked = String::with_capacity(text.len());
        for (step, (offset, character)) in text.char_indices().enumerate() {
            interrupt::check_at(step)?;
            marked.extend(matches!(character, MARK | ESCAPE).then_some(ESCAPE));
            marked.push(character);
            marked.extend(starts.next_if_eq(&offset).map(|_| MARK));
        }
        interrupt::check()?;
        Ok(marked.into())
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        interrupt::check()?;
        self.bytes += bytes;
        ensure!(self.bytes <= MAX_TEXT_BYTES, InvalidArgument, "the chat is too long: over {MAX_TEXT_BYTES} bytes");
        // For its copies in the template's values and output.
        claim(256 + 8 * bytes, "the chat").map(drop)
    }
}

/// A rendered chat without its marks.
pub(super) struct Prompt {
    pub text: String,
    /// Where in `text` the marks stood.
    marks: Vec<usize>,
    /// Whether it ends within a message that is to be continued.
    pub is_cut_short: bool,
}

impl Prompt {
    pub fn from_marked(marked: &str) -> Result<Self> {
        let mut prompt = Self { text: String::with_capacity(marked.len()), marks: Vec::new(), is_cut_short: false };
        let mut characters = interrupt::chars(marked);
        while let Some(character) = characters.next() {
            match character {
                MARK => prompt.marks.push(prompt.text.len()),
                ESCAPE => match characters.next() {
                    Some(END) => {
                        prompt.is_cut_short = true;
                        // A template that trims the space after the end would have trimmed any before it.
                        if characters.next() != Some(' ') {
                            prompt.text.truncate(prompt.text.trim_end().len());
                        }
                        break;
                    }
                    typed => prompt.text.extend(typed),
                },
                _ => prompt.text.push(character),
            }
        }
        interrupt::check()?;
        Ok(prompt)
    }

    pub fn was_typed(&self, spelling: Range<usize>) -> bool {
        let next = self.marks.partition_point(|&mark| mark <= spelling.start);
        self.marks.get(next).is_some_and(|&mark| mark <= spelling.end)
    }
}
