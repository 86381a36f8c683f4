//! Writes grammars in llguidance's dialect of Lark, which constraints and tools all become, and bounds their size.

mod rules;
mod terms;
#[cfg(test)]
pub mod testing;
mod unordered;

use std::fmt::Write;

use serde_json::Value;

pub use rules::{Rule, Rules, Sequence, Symbol};
pub use terms::{ByteSet, Count, Term, Terms};
pub use unordered::{Item, Unordered};

use crate::Result;
use crate::error::ensure;

/// For a schema, an expression, a grammar, all choices together, or a list of tools.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// How much of a schema its grammar follows. Each is tried when the one before it is too much for llguidance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    #[default]
    Full,
    /// Without patterns, formats and most combinations of choices.
    Plain,
    /// As `Plain`, and any value may stand below the top one's own items and members.
    Outline,
}

#[derive(Default)]
pub struct Lark {
    source: String,
    names: usize,
    pub detail: Detail,
    /// What its schemas have taken so far. They share one limit.
    pub work: u64,
}

impl Lark {
    /// Any text that is not empty.
    pub const TEXT: &str = "/(?s:.+)/";
    pub const NOTHING: &str = "\"\"";

    pub fn with_detail(detail: Detail) -> Self {
        Self { detail, ..Self::default() }
    }

    /// For a rule that is used before it is defined.
    pub fn new_rule_name(&mut self) -> String {
        self.names += 1;
        format!("rule{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.source, "{name}: {body}");
    }

    fn define_new(&mut self, stem: &str, attributes: &str, body: &str) -> String {
        self.names += 1;
        let name = format!("{stem}{}", self.names);
        self.define(&format!("{name}{attributes}"), body);
        name
    }

    /// Returns its name, as do the next three.
    pub fn rule(&mut self, body: &str) -> String {
        let name = self.new_rule_name();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define_new("TERMINAL", "", body)
    }

    /// Text that matches the terminal `body`, up to and with the first `end`.
    pub fn until(&mut self, body: &str, end: &str) -> String {
        self.shortest(&format!("{body} {}", Self::literal(end)))
    }

    /// Text that ends as soon as it matches the terminal `body`.
    pub fn shortest(&mut self, body: &str) -> String {
        self.define_new("until", "[lazy]", body)
    }

    pub fn literal(text: &str) -> String {
        Value::from(text).to_string().replace('\x7f', "\\u007f")
    }

    pub fn token(token: u32) -> String {
        format!("<[{token}]>")
    }

    /// One of `texts`, as a terminal's body.
    pub fn one_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
        format!("({})", texts.into_iter().map(Self::literal).collect::<Vec<_>>().join(" | "))
    }

    pub fn repeats(least: u64, most: Option<u64>) -> String {
        most.map_or_else(|| format!("{{{least},}}"), |most| format!("{{{least},{most}}}"))
    }

    pub fn starting_with(mut self, body: &str) -> String {
        self.define("start", body);
        self.source
    }
}

pub fn check_size(name: &str, bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_GRAMMAR_BYTES, InvalidArgument, "{name} has {bytes} bytes; the limit is {MAX_GRAMMAR_BYTES}");
    Ok(())
}
