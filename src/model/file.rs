//! Opens a model's files, and names what people download by mistake in their place.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{ensure, error};
use crate::weights::FileBytes;
use crate::{Result, byte_order_mark};

/// For settings, indexes and tensor headers.
pub const MAX_SETTINGS_BYTES: usize = 8 << 20;

pub fn open(path: &Path) -> Result<FileBytes> {
    let bytes = FileBytes::open(path)?;
    refuse_stand_ins(&bytes, path.display()).map(|()| bytes)
}

pub fn refuse_stand_ins(bytes: &FileBytes, name: impl std::fmt::Display) -> Result<()> {
    let start = String::from_utf8_lossy(&bytes.read_start(256)?).to_ascii_lowercase();
    let start = byte_order_mark::strip(&start).trim_start();
    ensure!(
        !start.starts_with("version https://git-lfs"),
        BadFile,
        "{name} is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    ensure!(
        !start.starts_with("<!doctype html") && !start.starts_with("<html"),
        BadFile,
        "{name} is an HTML page, not a model file; download the raw file"
    );
    Ok(())
}

/// Hands a text file, without any byte order mark, to `parse`.
pub fn read_text<T>(path: &Path, max_bytes: usize, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let bytes = open(path)?;
    let name = path.display();
    ensure!(bytes.len() <= max_bytes, BadFile, "{name} has {} bytes; the limit is {max_bytes}", bytes.len());
    let bytes = bytes.read_all()?;
    let text = str::from_utf8(&bytes).map_err(|cause| error!(BadFile, "{name} is not UTF-8 text: {cause}"))?;
    parse(byte_order_mark::strip(text)).map_err(|error| error.within(name))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_text(path, MAX_SETTINGS_BYTES, |text| crate::json::read(text, "the file", bad_json))
}

pub fn bad_json(cause: serde_json::Error) -> crate::Error {
    error!(BadFile, "truncated or damaged: {:.300}", cause.to_string())
}

/// A link to a missing file counts, so that an unfinished download is reported and not passed over.
pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
