//! The word filter, which keeps a request's `banned_phrases` out of its replies.
//!
//! Whether "ass" is a word or the start of "assassin" shows only in what follows it. Forbidding what follows would make
//! the model finish a banned word with stray letters. So a reply's latest tokens are *held* while they may begin a
//! phrase. If they do, they are *taken back*, and the model chooses again without the token that began it. If they do
//! not, they are *released*: only then do they become text, and nothing that is released is ever taken back.
//!
//! All of this is a function of the request's own tokens, so a filtered reply is as repeatable as any other.

mod cache;
mod characters;
mod list;
mod reply;
mod scan;

pub(crate) use cache::PhraseCache;
pub use list::MAX_BANNED_PHRASES;
pub(crate) use list::check_list;
pub(crate) use reply::{Ending, FilterSettings, Freedom, NewToken, ReplyFilter, Verdict};
