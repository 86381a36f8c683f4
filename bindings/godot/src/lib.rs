//! libengine for Godot 4: a model resource, an engine node and a character node. docs/godot.md is their manual.
//!
//! All of it runs on Godot's main thread, but for the reads of a model in a pack. A script may call back into a node
//! from any signal or action, so a node is never borrowed while a script runs: it works out one notice, lets go of
//! itself, and then delivers it.
//!
//! The nodes work in notifications and not in `_ready` or `_process`, which a script that extends them would replace.

mod actions;
mod character;
mod conversation;
mod engine_node;
mod entry;
mod jobs;
mod json;
mod loaded;
mod model;
mod promise;
mod recall;
mod turn;
