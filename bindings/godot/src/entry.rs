//! What Godot calls when it loads and unloads the add-on.
#![allow(unsafe_code)]

use godot::prelude::*;

use crate::model;

struct Extension;

// SAFETY: the only Godot object that another thread uses is a `FileAccess`, which no script has.
#[gdextension]
unsafe impl ExtensionLibrary for Extension {
    fn on_stage_init(stage: InitStage) {
        if stage == InitStage::Scene {
            model::add_loader();
        }
    }

    fn on_stage_deinit(stage: InitStage) {
        if stage == InitStage::Scene {
            model::remove_loader();
        }
    }
}
