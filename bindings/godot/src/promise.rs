//! What a script awaits, and the dictionaries that it then gets. Each has `error`, which is empty after a success.

use std::fmt::Display;

use engine::Completion;
use engine_wire::{Outcome, Wanted};
use godot::prelude::*;
use serde_json::json;

use crate::json::to_dictionary;

/// Holds the signal that a call returns for `await`. It is emitted once, and never before the call has returned.
#[derive(GodotClass)]
#[class(init, base = RefCounted)]
pub struct LanguagePromise {
    base: Base<RefCounted>,
}

#[godot_api]
impl LanguagePromise {
    /// The call's result.
    #[signal]
    fn resolved(result: VarDictionary);
}

/// One that is dropped unresolved, as when its node is freed, tells those who await it that it was cancelled.
pub struct Promise {
    object: Gd<LanguagePromise>,
    is_resolved: bool,
}

impl Promise {
    pub fn new() -> Self {
        Self { object: LanguagePromise::new_gd(), is_resolved: false }
    }

    pub fn signal(&self) -> Signal {
        Signal::from_object_signal(&self.object, "resolved")
    }

    pub fn resolve(mut self, result: &VarDictionary) {
        self.is_resolved = true;
        self.signal().emit(&[result.to_variant()]);
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if !self.is_resolved && !self.signal().connections().is_empty() {
            let mut result = cancelled("");
            result.set("error", "the node was freed");
            self.object.run_deferred_gd(move |mut object| _ = object.emit_signal("resolved", &[result.to_variant()]));
        }
    }
}

pub fn success() -> VarDictionary {
    to_dictionary(&json!({"error": ""}))
}

/// It is also logged, since a script need not await a call.
pub fn failure(cause: impl Display) -> VarDictionary {
    godot_warn!("libengine: {cause:#}");
    to_dictionary(&json!({"error": format!("{cause:#}"), "text": "", "finish_reason": "error"}))
}

pub fn cancelled(text: &str) -> VarDictionary {
    to_dictionary(&json!({"error": "", "text": text, "finish_reason": "cancelled"}))
}

pub fn result_of(completion: &Completion, wanted: Wanted) -> VarDictionary {
    let outcome = match Outcome::of(completion, None, wanted) {
        Ok(outcome) => outcome,
        Err(error) => return failure(error),
    };
    let mut result = to_dictionary(&json!(outcome));
    result.set("error", completion.schema_error.as_deref().unwrap_or_default());
    if !completion.embedding.is_empty() {
        result.set("embedding", &PackedFloat32Array::from(&completion.embedding[..]));
    }
    result
}
