//! The C API. It checks, converts and forwards; the doc comments here become `include/libengine.h`.
//!
//! Outputs arrive as `Option<&mut T>`, so a null is checked by the type. A function is `unsafe` when it takes a
//! pointer to memory whose extent the caller states.
#![allow(unsafe_code)]

// The exports, in the header's order; the blank lines keep rustfmt from sorting them.
mod library;

mod messages;
mod options;

mod lifecycle;
mod plans;

mod request;

mod running;

mod controls;

mod completion;
mod events;

mod info;

mod gpus;

mod logs;

mod saves;
mod sessions;

mod adapters;

mod memory;

// What they share.
mod barrier;
mod handles;
mod input;
mod output;
mod sized;
