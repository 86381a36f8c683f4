//! What libengine is tested with.

pub mod checks;
pub mod gpu_checks;
pub mod gpu_engines;
pub mod heap;
pub mod host;
pub mod lavapipe;
pub mod random;
pub mod reference;
pub mod reply_checks;
pub mod request_checks;
mod rig;
pub mod same_bits;
pub mod scratch_checks;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod stand_in;
pub mod tiny;
pub mod tiny_adapter;
pub mod tiny_encoder;
pub mod tiny_gguf;

pub use reference::Reference;
pub use rig::{Feed, Rig, Row, Uploaded, upload};
