//! JSON Schemas of every draft, for answers and for the arguments of calls.
//!
//! A schema is first [normalized](normalize) to one spelling. Its grammar, from [`Lark::json`], then enforces all that a
//! grammar can and is looser about the rest, so the finished value is also [checked](check) by a validator.

mod check;
mod ecma;
mod grammar;
mod normalize;
mod recognize;
mod references;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use check::check;
pub use grammar::{Notation, TaggedArgument, TaggedTypes, Types};
pub use normalize::normalize;
pub use recognize::recognize;

use crate::Result;
use crate::error::error;
use crate::lark::Lark;

/// Reads the text that a request gives as its schema.
pub fn parse(json: &str) -> Result<Value> {
    let refuse = |cause| error!(InvalidArgument, "it is not valid JSON: {cause}");
    let value = crate::json::read(json, "a schema", refuse)?;
    let mut schema = recognize(&value)?.clone();
    crate::json::mend_schema(&mut schema);
    Ok(schema)
}

impl Lark {
    /// Adds the rules for a value that fits a schema, and returns the name of the first. The value has one space after
    /// each `,` and `:`, and no other: that bounds the white space, and lets the text between two values be fed in bulk.
    pub fn json(&mut self, schema: &Value) -> Result<String> {
        grammar::write_answer(&normalize(schema)?, self)
    }

    /// As [`Lark::json`], for the arguments of a call. The schema has been normalized.
    pub fn arguments(&mut self, schema: &Value, notation: Notation) -> Result<String> {
        grammar::write_arguments(schema, notation, self)
    }
}

/// Adds a name to a JSON pointer.
fn pointer_to(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}
