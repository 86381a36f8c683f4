//! An open file, and what the system says about changes to it.
//!
//! It is read by position and never mapped, as touching a mapping past the end of a truncated file raises a signal.
//! It stays open, so a file that is renamed, deleted or replaced by a rename is still read as it was.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::origin::{History, Origin};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// FAT's.
const LONGEST_TICK_SECONDS: i64 = 2;

pub struct OpenFile {
    file: File,
    path: PathBuf,
    at_open: Stamp,
}

struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// When anything about the file last changed, as seconds and nanoseconds. No program can set it back.
    status_changed: Option<(i64, i64)>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let status_changed = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.ctime(), metadata.ctime_nsec()))
        };
        #[cfg(not(unix))]
        let status_changed = None;
        Self { len: metadata.len(), modified: metadata.modified().ok(), status_changed }
    }
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_read = |cause| cannot_read(path, cause);
        // Opening a pipe would wait for ever.
        let is_file = path.metadata().map_err(cannot_read)?.is_file();
        ensure!(is_file, Io, "cannot read {}: it is not a regular file", path.display());
        let file = open_for_reading(path).map_err(cannot_read)?;
        let mut at_open = Stamp::of(&file.metadata().map_err(cannot_read)?);
        // A second write within one tick of the file system's clock would leave both times as they are.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        at_open.status_changed.take_if(|&mut (seconds, _)| now.saturating_sub(seconds) <= LONGEST_TICK_SECONDS);
        Ok(Self { file, path: path.to_owned(), at_open })
    }

    /// As it was when it was opened.
    pub fn len(&self) -> usize {
        self.at_open.len as usize
    }
}

impl Origin for OpenFile {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, offset as u64, out).map_err(|cause| {
            if cause.kind() == io::ErrorKind::UnexpectedEof { self.changed() } else { cannot_read(&self.path, cause) }
        })
    }

    fn history(&self) -> Result<History> {
        let now = Stamp::of(&self.file.metadata().map_err(|cause| cannot_read(&self.path, cause))?);
        Ok(if now.len != self.at_open.len || now.modified != self.at_open.modified {
            History::Written
        } else if now.status_changed.is_some() && now.status_changed == self.at_open.status_changed {
            History::Untouched
        } else {
            History::Unclear
        })
    }

    fn changed(&self) -> Error {
        error!(
            BadFile,
            "{} has changed since it was opened; load it again. To replace a file that is in use, write the new one \
             under another name and rename it",
            self.path.display()
        )
    }
}

fn cannot_read(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot read {}: {cause}", path.display())
}

#[cfg(unix)]
fn open_for_reading(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Windows can keep others from writing to the file, unless one of them, such as the host, already has it open so.
#[cfg(windows)]
fn open_for_reading(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;
    const FILE_SHARE_READ: u32 = 1;
    const FILE_SHARE_DELETE: u32 = 4;
    File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path).or_else(|_| File::open(path))
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => done += bytes,
        }
    }
    Ok(())
}
