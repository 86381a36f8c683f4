//! The handles that a Rust host holds in place of ids: a request under way, and a conversation.

mod reply;
mod session;

pub use reply::Reply;
pub use session::Session;
