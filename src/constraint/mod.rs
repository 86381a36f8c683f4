//! Replies that keep to a grammar. llguidance does the parsing; a [`Matcher`] follows one reply.

mod compiler;
mod forced_run;
mod gbnf;
mod matcher;
mod parsers;
mod slices;
mod tries;
mod vocabulary;

pub(crate) use compiler::{Compiler, Grammar, GrammarSource};
pub(crate) use matcher::Matcher;

use crate::Result;
use crate::error::{error, within};
use crate::lark::check_size;

pub const MAX_CHOICES: usize = 16_384;

/// What the whole of a reply's answer must be.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    /// As JSON text.
    JsonSchema(String),
    Regex(String),
    Choices(Vec<String>),
    Lark(String),
    Gbnf(String),
}

impl Constraint {
    /// For interfaces that have a field for each kind.
    pub fn at_most_one(given: impl IntoIterator<Item = Option<Self>>) -> Result<Option<Self>> {
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (Some(one), Some(other)) => {
                Err(error!(InvalidArgument, "set {} or {}, not both", one.name(), other.name()))
            }
            (one, _) => Ok(one),
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::JsonSchema(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choices(_) => "choices",
            Self::Lark(_) => "lark",
            Self::Gbnf(_) => "gbnf",
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::JsonSchema(text) | Self::Regex(text) | Self::Lark(text) | Self::Gbnf(text) => text.len(),
            Self::Choices(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        }
    }

    /// What can be refused without compiling.
    pub(crate) fn check(&self) -> Result<()> {
        if let Self::Choices(choices) = self {
            within("the number of choices", choices.len(), 1, MAX_CHOICES)?;
        }
        check_size(self.name(), self.bytes())
    }
}
