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
//! The Rust API is what this file exports.
//!
//! # The modules, in the order that a request passes them
//!
//! | Module | What it does |
//! |---|---|
//! | `ffi` | Turns a C call into a call of [`Engine`]. |
//! | `engine` | Queues the request, takes it through each stage below, and delivers its text and its completion. |
//! | `fitting`, `tools`, `text` | Fit its chat and tools to the model's template, and tokenize the prompt. |
//! | `schema`, `lark`, `constraint` | Compile its schema or tools into a grammar, which later masks each token. |
//! | `sched` | Gives it a slot, and rows in each forward pass. |
//! | `kv` | Gives it pages of KV, first those of its prompt that the prefix cache has. |
//! | `tier`, `runner` | Keep weights and pages within the memory budget, and run the pass. |
//! | `backend`, `pool` | Compute the pass on a GPU, or on the CPU's threads. |
//! | `sample` | Gives the rule by which the back end picks the next token. |
//! | `filter`, `text`, `tools` | Hold back banned phrases, and turn tokens into text and tool calls. |
//!
//! Before any request, `model` and `weights` turn a model's files into a program of ops and its tensors. The other
//! modules are small and serve all of these. No two modules depend on each other, even through a third.
//!
//! `docs/contributing/README.md` goes into detail.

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
mod thread_flag;
mod tools;

/// The modules that the feature `internals` opens to the project's own tests. Their files lie beside the others', and
/// they are named as the others are: `crate::kv`, not `crate::internals::kv`.
#[path = ""]
mod internals {
    pub mod backend;
    pub mod clock;
    pub mod interrupt;
    pub mod kv;
    pub mod model;
    pub mod pool;
    pub mod sample;
    pub mod sched;
    pub mod system;
    pub mod text;
    pub mod tier;
    pub mod weights;
}

#[cfg(feature = "internals")]
pub use internals::*;
#[cfg(not(feature = "internals"))]
use internals::*;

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
