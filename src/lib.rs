//! libengine runs local language models inside other programs, within their time and memory budgets.
//!
//! ```no_run
//! use engine::{Engine, Options, Request};
//!
//! let engine = Engine::load(&Options::new("model.gguf"))?;
//! for text in engine.stream(Request::user("What is the capital of France?"))?.text() {
//!     print!("{}", text?);
//! }
//! # Ok::<(), engine::Error>(())
//! ```
//!
//! `docs/rust.md` also shows sessions, async code and a frame loop.
//!
//! The Rust API is what this file exports. The feature `internals` also opens the modules, for the project's own tests.
//! `docs/architecture.md` is a map of them.

// Parts of the modules are there for those tests alone.
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]

mod byte_order_mark;
mod constraint;
mod engine;
mod error;
mod ffi;
mod filter;
mod fitting;
mod float_env;
mod headroom;
pub mod json;
mod lark;
mod runner;
mod schema;
mod tools;

#[cfg(feature = "internals")]
pub mod backend;
#[cfg(feature = "internals")]
pub mod clock;
#[cfg(feature = "internals")]
pub mod interrupt;
#[cfg(feature = "internals")]
pub mod kv;
#[cfg(feature = "internals")]
pub mod model;
#[cfg(feature = "internals")]
pub mod pool;
#[cfg(feature = "internals")]
pub mod sample;
#[cfg(feature = "internals")]
pub mod sched;
#[cfg(feature = "internals")]
pub mod system;
#[cfg(feature = "internals")]
pub mod text;
#[cfg(feature = "internals")]
pub mod tier;
#[cfg(feature = "internals")]
pub mod weights;

#[cfg(not(feature = "internals"))]
mod backend;
#[cfg(not(feature = "internals"))]
mod clock;
#[cfg(not(feature = "internals"))]
mod interrupt;
#[cfg(not(feature = "internals"))]
mod kv;
#[cfg(not(feature = "internals"))]
mod model;
#[cfg(not(feature = "internals"))]
mod pool;
#[cfg(not(feature = "internals"))]
mod sample;
#[cfg(not(feature = "internals"))]
mod sched;
#[cfg(not(feature = "internals"))]
mod system;
#[cfg(not(feature = "internals"))]
mod text;
#[cfg(not(feature = "internals"))]
mod tier;
#[cfg(not(feature = "internals"))]
mod weights;

pub use backend::gpu::HostLayers;
pub use backend::{GpuInfo, GpuKind};
pub use constraint::{Constraint, MAX_CHOICES};
pub use engine::*;
pub use error::{Error, ErrorKind, Result};
pub use filter::MAX_BANNED_PHRASES;
pub use lark::MAX_GRAMMAR_BYTES;
pub use model::{Embedding, KvType, ModelInfo, ModelKind, Pooling, Source};
pub use pool::{WorkerOptions, Workers};
pub use runner::{Span, trace_json};
pub use sample::{Penalties, Sampling, Speculation, TopToken};
pub use sched::{Batching, Policy, RequestId, SessionId, State};
pub use system::WorkerPriority;
pub use text::{Chat, Encode};
pub use tier::Home;
pub use tools::{ToolCall, ToolChoice, Tools};
pub use weights::{FileBytes, Reader, WeightType};
