//! Where bytes come from that are read by position, and that may change under us: a file, or a host's read function.

use super::reader::OpenReader;
use crate::error::error;
use crate::{Error, Result};

/// What has happened to a file since it was opened.
pub enum History {
    Untouched,
    /// It has its old size and time. A `chmod`, a link and a rename look like this, and so does a rewrite that puts the
    /// time back.
    Unclear,
    Written,
}

pub trait Origin: Send + Sync {
    /// Reads whatever is there now. The range lies within the length that it was opened with.
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// A write sets the time before it changes any byte, so ask after reading.
    fn history(&self) -> Result<History>;

    /// The error for bytes that are not what they were.
    fn changed(&self) -> Error;

    fn reader(&self) -> Option<&OpenReader> {
        None
    }
}

/// Grows a buffer to read into. `len` is at least its length.
pub fn resize(buffer: &mut Vec<u8>, len: usize) -> Result<()> {
    let reserved = buffer.try_reserve_exact(len - buffer.len());
    reserved.map_err(|_| error!(OutOfMemory, "there is no RAM for reading {len} bytes of a file"))?;
    buffer.resize(len, 0);
    Ok(())
}
