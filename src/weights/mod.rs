//! Weights on their way from a file to a device: their types, their files, and the packed layout.
// A new weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

pub mod codebook;
mod file_bytes;
mod format;
mod ggml;
mod ggml_indexed;
mod kind;
mod open_file;
mod origin;
pub mod packed;
mod reader;
pub(crate) mod rearranged;
mod tensor;

pub use file_bytes::FileBytes;
#[cfg(feature = "internals")]
pub use format::RowGroup;
pub use format::{Format, Scales, Values};
pub use kind::{BLOCK, InputType, WeightType};
pub(crate) use kind::{any_quantized, match_quantized};
pub use reader::Reader;
pub(crate) use reader::is_in_reader;
pub use tensor::{RowOrder, Tensor, TensorData};
