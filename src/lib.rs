//! libengine runs local language models inside other programs. See `docs/architecture.md` for a map.

pub mod backend;
mod error;
pub mod model;
pub mod sample;
pub mod text;
pub mod weights;

pub use error::{Error, ErrorKind, Result};
