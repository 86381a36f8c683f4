//! What libengine is tested with.

pub mod checks;
pub mod random;
pub mod reference;
mod rig;
pub mod tiny;
pub mod tiny_gguf;

pub use reference::Reference;
pub use rig::{Feed, Rig, Row};
