//! Where a model or an adapter is read from.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use super::file;
use crate::Result;
use crate::error::error;
use crate::weights::{FileBytes, Reader};

/// A file that changes while an engine still reads from it gives a `BadFile` error; one that is replaced by a rename
/// does not.
#[derive(Clone)]
pub enum Source {
    /// A folder, a GGUF file, or any part of a split one.
    Path(PathBuf),
    /// A GGUF file inside a larger file, at any alignment. Without `bytes` it runs to the end.
    Range { path: PathBuf, offset: u64, bytes: Option<u64> },
    /// A GGUF file in memory. An engine packs a copy of the weights, and keeps the buffer for layers that its budget has
    /// no room for, unless [`crate::Options::model_read_once`] is set. It must not change while an engine has it.
    Memory(FileBytes),
    /// A GGUF file that the host reads: see [`Source::reader`].
    Reader(Reader),
}

impl<P: Into<PathBuf>> From<P> for Source {
    fn from(path: P) -> Self {
        Self::Path(path.into())
    }
}

impl Source {
    pub fn memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::Memory(FileBytes::owning(bytes))
    }

    /// A GGUF file of `len` bytes that only the host can read, such as one in a compressed or encrypted archive.
    ///
    /// `read_at` fills the start of a buffer with the bytes at an offset, and returns how many it has read, which may be
    /// fewer. It is called on any thread, one call at a time. After the header, a load goes through the file twice from
    /// front to back: for a little of each tensor, and then for the weights. It is called later for what the budget has
    /// no room for, and a step may be waiting for it then, so calls that wait for a step refuse it as busy.
    pub fn reader(len: u64, read_at: impl FnMut(u64, &mut [u8]) -> io::Result<usize> + Send + 'static) -> Self {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        Self::Reader(Reader::new("the read callback".into(), len, Box::new(read_at)))
    }

    /// A reader of what the host has lent. Once it is closed, it no longer reads or keeps that. `None` for a file.
    pub(crate) fn closable(&self) -> Option<Reader> {
        match self {
            Self::Path(_) | Self::Range { .. } => None,
            Self::Reader(reader) => Some(reader.lend()),
            Self::Memory(bytes) => {
                let buffer = bytes.clone();
                let read_at = move |offset: u64, out: &mut [u8]| {
                    buffer.read_into(None, offset as usize, out).map_err(io::Error::other)?;
                    Ok(out.len())
                };
                Some(Reader::new(self.to_string(), bytes.len(), Box::new(read_at)))
            }
        }
    }

    pub(super) fn path(&self) -> Option<&Path> {
        if let Self::Path(path) = self { Some(path) } else { None }
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        self.path().filter(|path| path.is_dir())
    }

    pub(super) fn bytes(&self) -> Result<FileBytes> {
        let bytes = match self {
            Self::Path(path) => return file::open(path),
            Self::Memory(bytes) => bytes.clone(),
            Self::Reader(reader) => FileBytes::from_reader(reader),
            &Self::Range { ref path, offset, bytes } => {
                let whole = FileBytes::open(path)?;
                let end = bytes.map_or(whole.len() as u64, |bytes| offset.saturating_add(bytes));
                let [start, end] = [offset, end].map(|at| usize::try_from(at).unwrap_or(usize::MAX));
                whole.slice(start..end).ok_or_else(|| {
                    error!(
                        InvalidArgument,
                        "bytes {start} to {end} lie outside {}, which has {}",
                        path.display(),
                        whole.len()
                    )
                })?
            }
        };
        file::refuse_stand_ins(&bytes, self).map(|()| bytes)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(out),
            Self::Range { path, offset, .. } => write!(out, "{} from byte {offset}", path.display()),
            Self::Memory(bytes) => write!(out, "the buffer of {} bytes", bytes.len()),
            Self::Reader(reader) => reader.name.fmt(out),
        }
    }
}
