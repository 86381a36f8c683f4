//! libengine runs local language models inside other programs. See `docs/architecture.md` for a map.

pub mod backend;
mod engine;
mod error;
mod ffi;
mod float_env;
pub mod json;
pub mod kv;
pub mod model;
pub mod pool;
mod relay;
pub mod sample;
pub mod sched;
pub mod system;
pub mod text;
pub mod tier;
pub mod weights;

pub use engine::*;
pub use error::{Error, ErrorKind, Result};
pub use model::Source;
pub use sample::Sampling;
pub use sched::{Batching, Policy, RequestId, SessionId, State};
