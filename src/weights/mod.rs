//! Weights on their way from a file to a device: their types, the packed layout, and the upload.

mod format;
mod ggml;
mod kind;
mod low_rank;
pub mod packed;
mod source;
mod upload;

pub use format::{Format, NON_LINEAR, RowGroup, Scales};
pub(crate) use kind::with_quantized;
pub use kind::{BLOCK, InputType, WeightType};
pub use low_rank::{Factors, PackedAdapter};
pub use source::{FileBytes, RowOrder, Tensor, TensorData};
pub use upload::{Bundle, Written};
