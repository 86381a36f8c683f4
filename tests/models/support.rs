//! Model files that a test can edit before it loads them.

use std::fs;
use std::path::PathBuf;

use engine::model::{self, Model};
use engine::text::{Encode, Text};
use engine::{ErrorKind, Result};
use serde_json::Value;
use tempfile::TempDir;
use testkit::tiny::{self, Tiny};

pub const WITH_SPECIAL: Encode = Encode { add_start: true, parse_special: true };
pub const PLAIN: Encode = Encode { add_start: false, parse_special: false };

pub struct Folder(pub TempDir);

impl Folder {
    pub fn new(name: &str) -> Self {
        Self::of(tiny::get(name))
    }

    pub fn of(model: &Tiny) -> Self {
        let folder = tempfile::Builder::new().prefix("模型 Данные é").tempdir().unwrap();
        model.write(folder.path());
        Self(folder)
    }

    pub fn with_tokenizer(name: &str) -> Self {
        let folder = Self::new("llama");
        tiny::write_tokenizer(name, folder.0.path());
        folder
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn put(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), contents).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    /// Sets the field at a dotted path in a JSON file.
    pub fn set(self, file: &str, field: &str, value: impl Into<Value>) -> Self {
        let mut contents: Value = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        *field.split('.').fold(&mut contents, |object, name| &mut object[name]) = value.into();
        self.put(file, contents.to_string())
    }

    pub fn load(&self) -> Result<Model> {
        model::load(self.0.path(), None)
    }

    pub fn text(&self) -> Text {
        self.load().unwrap().text
    }
}

pub fn load_file(bytes: &[u8]) -> Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    model::load(file.path(), None)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let Err(error) = result else { panic!("accepted, instead of refused for {cause:?}") };
    assert!(error.kind == kind && error.message.contains(cause), "{error:?} is not {kind:?} for {cause:?}");
}
