//! How a load reaches the files of a model's weights: all of each, or only its header.
//!
//! With only headers, the loader runs as always, on made-up values. So a model can be checked before it is downloaded,
//! and no check is written a second time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Source, file};
use crate::Result;
use crate::error::error;
use crate::weights::FileBytes;

/// Repeated, it is a small positive number in every float type, which no check on a tensor's values refuses.
const FILLER_BYTE: u8 = 0x3c;

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Whole,
    /// What stands for the file at each path.
    HeadersOnly(&'a BTreeMap<PathBuf, Source>),
}

impl Access<'_> {
    pub fn has(self, path: &Path) -> bool {
        match self {
            Self::Whole => file::exists(path),
            Self::HeadersOnly(sources) => sources.contains_key(path),
        }
    }

    pub fn open(self, source: &Source) -> Result<FileBytes> {
        match (self, source.path()) {
            (Self::HeadersOnly(sources), Some(path)) => {
                sources.get(path).ok_or_else(|| error!(Io, "{source} is not among the model's files"))?.bytes()
            }
            _ => source.bytes(),
        }
    }

    /// What the tensors of an open file are read from.
    pub fn tensor_bytes(self, file: &FileBytes) -> Result<FileBytes> {
        if let Self::Whole = self {
            return Ok(file.clone());
        }
        let filler = Source::reader(file.len() as u64, |_, out| {
            out.fill(FILLER_BYTE);
            Ok(out.len())
        });
        filler.bytes()
    }
}
