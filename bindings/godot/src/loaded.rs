//! An engine that has loaded its model, as its node and the characters share it.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use engine::{Engine, Request};
use engine_wire::{Adapters, Context, Purpose, read_request};
use godot::prelude::*;
use serde_json::{Map, Value};

use crate::model::PackedFiles;

pub struct Loaded {
    pub engine: Engine,
    adapters: RefCell<Adapters>,
    /// After the engine, so that it is dropped later.
    _files: PackedFiles,
}

/// `None` until the model has loaded, and an error if it never will.
pub type Availability = Result<Option<Rc<Loaded>>>;

impl Loaded {
    pub fn new(engine: Engine, files: PackedFiles) -> Self {
        Self { engine, adapters: RefCell::default(), _files: files }
    }

    pub fn read_request(&self, fields: Map<String, Value>, purpose: Purpose) -> Result<Request> {
        let embedding = self.engine.info().model.embedding;
        read_request(fields, &Context { purpose, adapters: &self.adapters.borrow(), embedding })
    }

    pub fn load_adapter(&self, name: String, path: &GString) -> Result<()> {
        let mut files = PackedFiles::default();
        let id = self.engine.load_adapter(files.open(path)?)?;
        let replaced = self.adapters.borrow_mut().insert(name, id);
        Ok(replaced.map_or(Ok(()), |old| self.engine.unload_adapter(old))?)
    }

    pub fn unload_adapter(&self, name: &str) -> Result<()> {
        let id = self.adapters.borrow_mut().remove(name).ok_or_else(|| anyhow!("no adapter is named {name:?}"))?;
        Ok(self.engine.unload_adapter(id)?)
    }
}
