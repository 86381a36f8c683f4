//! How a value is written: as JSON in an answer, and in its family's own syntax in a call.

use serde_json::Value;

use super::TaggedTypes;
use crate::text::call_format::{Format, Syntax, python_constant};

#[derive(Clone, Copy)]
pub struct Notation<'a> {
    syntax: Syntax,
    may_be_compact: bool,
    /// A call's members may come in any order, and an object that lists some has no others unless it says so.
    pub(super) is_call: bool,
    /// What stands around a string, if the syntax and the model have a token for that.
    pub(super) quote_token: Option<u32>,
    pub(super) tagged_types: &'a TaggedTypes,
}

/// How a string is written.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quoting {
    Json,
    /// Between single quotes.
    Python,
    /// The last three have no quotes and no escapes. This one is between two tokens.
    Tokens,
    /// Up to a closing tag.
    Tag,
    /// A member's name.
    Name,
}

/// How the members of an object are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// `{"name": value}`.
    Quoted,
    /// `{name:value}`.
    Bare,
    /// `name=value`, with no brackets.
    Keywords,
    /// Each between tags, with no brackets and no commas.
    Tags,
}

impl<'a> Notation<'a> {
    pub(super) const ANSWER: Self = Self {
        syntax: Syntax::Json,
        may_be_compact: false,
        is_call: false,
        quote_token: None,
        tagged_types: TaggedTypes::NONE,
    };

    pub fn of_call(format: &Format, quote_token: Option<u32>, tagged_types: &'a TaggedTypes) -> Self {
        let Format { syntax, may_be_compact, .. } = *format;
        let quote_token = quote_token.filter(|_| syntax == Syntax::BareKeys);
        Self { syntax, may_be_compact, is_call: true, quote_token, tagged_types }
    }

    pub(super) fn quotings(self) -> &'static [Quoting] {
        match self.syntax {
            Syntax::BareKeys if self.quote_token.is_some() => &[Quoting::Tokens],
            Syntax::Keywords => &[Quoting::Json, Quoting::Python],
            Syntax::Json | Syntax::Tags | Syntax::BareKeys => &[Quoting::Json],
        }
    }

    pub(super) fn keys_of_arguments(self) -> Keys {
        match self.syntax {
            Syntax::Tags => Keys::Tags,
            Syntax::Keywords => Keys::Keywords,
            Syntax::Json | Syntax::BareKeys => self.keys(),
        }
    }

    /// Of any other object.
    pub(super) fn keys(self) -> Keys {
        if self.syntax == Syntax::BareKeys { Keys::Bare } else { Keys::Quoted }
    }

    /// In Lark, a comma or a colon with the space after it.
    pub(super) fn sign(self, sign: char) -> String {
        match self.syntax {
            Syntax::BareKeys => format!("\"{sign}\""),
            _ if self.may_be_compact => format!("/{sign} ?/"),
            Syntax::Json | Syntax::Tags | Syntax::Keywords => format!("\"{sign} \""),
        }
    }

    /// Python's word for a constant, if the family's templates write that.
    pub(super) fn other_word(self, value: &Value, depth: usize) -> Option<&'static str> {
        let is_written = match self.syntax {
            Syntax::Json => false,
            // All within a list or an object is JSON.
            Syntax::Tags => depth == 1,
            Syntax::BareKeys => value.is_null(),
            Syntax::Keywords => true,
        };
        python_constant(value).filter(|_| is_written)
    }
}

impl Quoting {
    pub fn quote(self) -> &'static str {
        match self {
            Self::Json => "\"",
            Self::Python => "'",
            Self::Tokens | Self::Tag | Self::Name => "",
        }
    }

    /// An expression for any one character.
    pub fn character(self) -> &'static str {
        match self {
            Self::Json => r#"[^"\\\x00-\x1F]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))"#,
            Self::Python => r#"[^'\\]|\\[\\'"nrt]"#,
            Self::Tokens | Self::Tag | Self::Name => "(?s:.)",
        }
    }

    /// The first and the last of each range of characters that are escaped.
    pub fn special_characters(self) -> &'static [(char, char)] {
        match self {
            Self::Json => &[('\0', '\x1f'), ('"', '"'), ('\\', '\\')],
            Self::Python => &[('\n', '\n'), ('\'', '\''), ('\\', '\\')],
            Self::Tokens | Self::Tag | Self::Name => &[],
        }
    }

    /// The text as it stands between the quotes.
    pub fn escape(self, text: &str) -> String {
        match self {
            Self::Json => {
                let quoted = Value::from(text).to_string();
                quoted[1..quoted.len() - 1].to_owned()
            }
            Self::Python => text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n"),
            Self::Tokens | Self::Tag | Self::Name => text.to_owned(),
        }
    }

    pub fn spell(self, text: &str) -> String {
        format!("{0}{1}{0}", self.quote(), self.escape(text))
    }
}
