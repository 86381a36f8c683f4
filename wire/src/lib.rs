//! Requests and results as JSON, in the fields that docs/cli.md lists.

mod request;
mod result;

pub use request::{Adapters, Context, Purpose, Strings, read_request};
pub use result::{Outcome, Wanted};
