//! libengine runs local language models inside other programs. See `docs/architecture.md` for a map.

pub mod backend;
mod error;
mod float_env;
pub mod model;
pub mod pool;
pub mod sample;
pub mod system;
pub mod text;
pub mod weights;

pub use error::{Error, ErrorKind, Result};
