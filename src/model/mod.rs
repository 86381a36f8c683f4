//! Model files in, one [`Program`] and its tensors out.

mod cache_layout;
mod program;

pub use cache_layout::{CacheKind, CacheLayout, CacheSlot, Heads, KvType, LayerCache, PAGE_TOKENS};
pub use program::{Activation, Matrix, Norm, Op, Program, ProjectInput, Qkv, Rope, TensorId, Vector};
