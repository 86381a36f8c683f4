//! Turns a call's arguments into JSON as they arrive. The grammar has made sure that they are well formed.

use std::fmt::Write;

use serde_json::Value;

use super::cursor::{Cursor, MARK, Miss};
use crate::schema::{TaggedArgument, TaggedTypes, Types};
use crate::text::call_format::{CONSTANTS, QUOTE, Syntax, TAG_END, TAG_NAME_END, TAG_START};

const TAGS_END: &str = "</function>";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Start,
    /// Between the words, numbers and signs of a value.
    Value,
    /// Where a name without quotes may come.
    BeforeKey,
    /// Within such a name, which ends at this sign.
    Key(char),
    JsonString,
    PythonString,
    /// Between quote tokens.
    TokenString,
    BetweenTags,
    TagName {
        start: usize,
    },
    /// Text between tags that is held back, since it may turn out not to be a string.
    Undecided {
        start: usize,
        argument: usize,
    },
    TaggedString,
    End,
}

pub struct Transcriber {
    syntax: Syntax,
    place: Place,
    /// The brackets that are open.
    brackets: Vec<char>,
}

impl Transcriber {
    pub fn new(syntax: Syntax) -> Self {
        Self { syntax, place: Place::Start, brackets: Vec::with_capacity(16) }
    }

    /// Takes all that it can, and adds it to `json`. Returns whether the arguments are whole; it is then ready for
    /// those of another call.
    pub fn advance(&mut self, cursor: &mut Cursor, types: &TaggedTypes, json: &mut String) -> bool {
        while self.place != Place::End {
            let mut ahead = *cursor;
            let Ok(place) = self.step(&mut ahead, types, json) else { return false };
            *cursor = ahead;
            self.place = place;
        }
        self.place = Place::Start;
        true
    }

    /// Takes one character or sign, and returns the place after it. A miss adds nothing to `json`.
    fn step(&mut self, cursor: &mut Cursor, types: &TaggedTypes, json: &mut String) -> Result<Place, Miss> {
        let (written, place) = match self.place {
            Place::Start if self.syntax == Syntax::Tags => ("{", Place::BetweenTags),
            Place::Start if self.syntax == Syntax::Keywords => ("{", Place::BeforeKey),
            Place::Start => {
                cursor.take_while(|byte| byte.is_ascii_whitespace())?;
                ("", Place::Value)
            }
            Place::Value => return self.step_in_value(cursor, json),
            Place::BeforeKey => match cursor.peek()? {
                b'"' | b'}' | b')' => ("", Place::Value),
                b' ' => {
                    cursor.take(" ")?;
                    (" ", Place::BeforeKey)
                }
                _ => ("\"", Place::Key(if self.syntax == Syntax::Keywords { '=' } else { ':' })),
            },
            Place::Key(sign) if char::from(cursor.peek()?) == sign => ("\"", Place::Value),
            Place::JsonString => {
                let character = cursor.take_character()?;
                let escaped = if character == '\\' { Some(cursor.take_character()?) } else { None };
                json.extend([character].into_iter().chain(escaped));
                ("", if character == '"' { Place::Value } else { Place::JsonString })
            }
            Place::PythonString if cursor.take_if_there("'")? => ("\"", Place::Value),
            Place::PythonString if cursor.take_if_there("\\")? => {
                match cursor.take_character()? {
                    '\'' => json.push('\''),
                    as_in_json => json.extend(['\\', as_in_json]),
                }
                ("", Place::PythonString)
            }
            Place::TokenString if cursor.take_if_there(QUOTE)? => ("\"", Place::Value),
            Place::TaggedString if cursor.take_if_there(TAG_END)? => ("\"", Place::BetweenTags),
            Place::Key(_) | Place::PythonString | Place::TokenString | Place::TaggedString => {
                push_escaped(cursor.take_character()?, json);
                ("", self.place)
            }
            Place::BetweenTags if cursor.take_if_there(TAGS_END)? => ("}", Place::End),
            Place::BetweenTags => {
                cursor.take(TAG_START)?;
                (if json.ends_with('{') { "\"" } else { ", \"" }, Place::TagName { start: cursor.offset })
            }
            Place::TagName { start } => {
                let name = &cursor.bytes[start..cursor.offset];
                if !cursor.take_if_there(TAG_NAME_END)? {
                    push_escaped(cursor.take_character()?, json);
                    return Ok(self.place);
                }
                let argument = types.find(name).filter(|&argument| types[argument].has_bare_text);
                ("\": ", argument.map_or(Place::Value, |argument| Place::Undecided { start: cursor.offset, argument }))
            }
            Place::Undecided { start, argument } => {
                return self.step_in_undecided(cursor, start, &types[argument], json);
            }
            Place::End => ("", Place::End),
        };
        json.push_str(written);
        Ok(place)
    }

    fn step_in_value(&mut self, cursor: &mut Cursor, json: &mut String) -> Result<Place, Miss> {
        if cursor.peek()? == MARK {
            cursor.take(QUOTE)?;
            json.push('"');
            return Ok(Place::TokenString);
        }
        if self.syntax == Syntax::Tags && cursor.take_if_there(TAG_END)? {
            return Ok(Place::BetweenTags);
        }
        for (in_python, in_json) in CONSTANTS {
            if cursor.take_if_there(in_python)? {
                json.push_str(in_json);
                return Ok(Place::Value);
            }
        }
        let character = cursor.take_character()?;
        match character {
            '\'' => json.push('"'),
            '=' => json.push_str(": "),
            ')' => json.push('}'),
            _ => json.push(character),
        }
        match character {
            '{' | '[' => self.brackets.push(character),
            '}' | ']' => _ = self.brackets.pop(),
            _ => {}
        }
        let has_bare_keys = match self.syntax {
            Syntax::BareKeys => self.brackets.last() == Some(&'{'),
            Syntax::Keywords => self.brackets.is_empty(),
            Syntax::Json | Syntax::Tags => false,
        };
        Ok(match character {
            '"' => Place::JsonString,
            '\'' => Place::PythonString,
            '{' | ',' if has_bare_keys => Place::BeforeKey,
            ')' => Place::End,
            '}' if self.brackets.is_empty() && matches!(self.syntax, Syntax::Json | Syntax::BareKeys) => Place::End,
            _ => Place::Value,
        })
    }

    /// Text that spells a value of another type which the argument may have is that value.
    fn step_in_undecided(
        &self,
        cursor: &mut Cursor,
        start: usize,
        argument: &TaggedArgument,
        json: &mut String,
    ) -> Result<Place, Miss> {
        let held = &cursor.bytes[start..cursor.offset];
        if may_begin_other_value(held, argument.other_types) {
            if !cursor.take_if_there(TAG_END)? {
                cursor.take_character()?;
                return Ok(self.place);
            }
            let held = String::from_utf8_lossy(held);
            let spelled = CONSTANTS.iter().find(|(in_python, _)| *in_python == held).map_or(&*held, |(_, json)| json);
            let value = serde_json::from_str::<Value>(spelled).ok().filter(|value| !value.is_string());
            if value.is_some_and(|value| argument.may_hold(&value)) {
                json.push_str(spelled);
                return Ok(Place::BetweenTags);
            }
        }
        cursor.offset = start;
        json.push('"');
        Ok(Place::TaggedString)
    }
}

fn may_begin_other_value(held: &[u8], types: Types) -> bool {
    let begins_word = |word: &str| word.as_bytes().starts_with(held);
    match held {
        [] => types != Types::NONE,
        [b'[', ..] => types.has_any(Types::ARRAY),
        [b'{', ..] => types.has_any(Types::OBJECT),
        // Each earlier byte was looked at when it came.
        [b'-' | b'0'..=b'9', ..] => types.has_any(Types::NUMBER) && b"0123456789+-.eE".contains(&held[held.len() - 1]),
        _ => CONSTANTS.iter().any(|(in_python, in_json)| begins_word(in_python) || begins_word(in_json)),
    }
}

fn push_escaped(character: char, json: &mut String) {
    match character {
        '"' | '\\' => json.extend(['\\', character]),
        '\n' => json.push_str("\\n"),
        '\r' => json.push_str("\\r"),
        '\t' => json.push_str("\\t"),
        '\0'..' ' => _ = write!(json, "\\u{:04x}", u32::from(character)),
        _ => json.push(character),
    }
}
