//! A range of a file or of a buffer. Reading a file gives the bytes that it had when it was opened, or an error.
//!
//! Each read is checked after it is made:
//! - A numbered piece that has been read before must have the same checksum, whatever the file's times say.
//! - Anything else needs the file's size and modification time to be as they were. If the system cannot rule out a
//!   rewrite that kept both, the two ends of the tensor, or of the file, must be as they were too.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::open_file::{History, OpenFile};
use crate::Result;
use crate::error::error;

/// How much of each end of a range stands for it. Neighbouring tensors' ends share pages, so few are read. Models'
/// fingerprints depend on it, and saved sessions on those.
const END_BYTES: usize = 1024;

/// Cheap to clone.
#[derive(Clone)]
pub struct FileBytes {
    storage: Storage,
    range: Range<usize>,
}

#[derive(Clone)]
enum Storage {
    File(CheckedFile),
    Held(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Rearranged(Arc<dyn Rearranged>),
}

/// Bytes that are made from other [`FileBytes`] as they are read.
pub(super) trait Rearranged: Send + Sync {
    /// As [`FileBytes::read_into`], for whole rows.
    fn read(&self, piece: Option<usize>, start: usize, out: &mut [u8]) -> Result<()>;
}

#[derive(Clone)]
struct CheckedFile {
    file: Arc<OpenFile>,
    /// A range around the bytes, and the checksum of its ends.
    sampled: Range<usize>,
    ends_checksum: u64,
    /// Of each numbered piece; 0 until it has been read.
    piece_checksums: Arc<[AtomicU64]>,
}

fn ends_of(range: Range<usize>) -> [Range<usize>; 2] {
    let len = range.len().min(END_BYTES);
    [range.start..range.start + len, range.end - len..range.end]
}

fn ends_checksum(file: &OpenFile, range: Range<usize>) -> Result<u64> {
    let mut ends = [[0; END_BYTES]; 2];
    for (end, out) in ends_of(range).into_iter().zip(&mut ends) {
        file.read_at(end.start, &mut out[..end.len()])?;
    }
    Ok(file.checksum(ends.as_flattened()))
}

impl CheckedFile {
    fn check_unchanged(&self) -> Result<()> {
        let is_unchanged = match self.file.history()? {
            History::Untouched => true,
            History::Unclear => ends_checksum(&self.file, self.sampled.clone())? == self.ends_checksum,
            History::Written => false,
        };
        if is_unchanged { Ok(()) } else { Err(self.file.changed()) }
    }

    fn read(&self, piece: Option<usize>, offset: usize, out: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, out)?;
        let Some(known) = piece.and_then(|piece| self.piece_checksums.get(piece)) else {
            return self.check_unchanged();
        };
        let checksum = self.file.checksum(out);
        match known.load(Relaxed) {
            0 => self.check_unchanged().map(|()| known.store(checksum, Relaxed)),
            before if before == checksum => Ok(()),
            _ => Err(self.file.changed()),
        }
    }
}

impl FileBytes {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(OpenFile::open(path)?);
        let range = 0..file.len();
        let ends_checksum = ends_checksum(&file, range.clone())?;
        let checked = CheckedFile { file, sampled: range.clone(), ends_checksum, piece_checksums: Arc::default() };
        Ok(Self { storage: Storage::File(checked), range })
    }

    /// The bytes are used in place, and are not checked.
    pub fn owning(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..bytes.as_ref().len(), storage: Storage::Held(Arc::new(bytes)) }
    }

    pub(super) fn rearranged(len: usize, source: impl Rearranged + 'static) -> Self {
        Self { range: 0..len, storage: Storage::Rearranged(Arc::new(source)) }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// `None` if the range is not inside these bytes. The slice has no numbered pieces.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        let range = self.in_storage(range)?;
        Some(Self { range, ..self.clone().with_pieces(0) })
    }

    /// Lets the ends of this very range vouch for it, and for its slices.
    pub fn sample_ends(&mut self) -> Result<()> {
        if let Storage::File(checked) = &mut self.storage {
            let checksum = ends_checksum(&checked.file, self.range.clone())?;
            checked.check_unchanged()?;
            checked.sampled = self.range.clone();
            checked.ends_checksum = checksum;
        }
        Ok(())
    }

    /// Keeps a checksum for each of `count` pieces, in this value and its clones. A number must always stand for the
    /// same range.
    pub fn with_pieces(mut self, count: usize) -> Self {
        if let Storage::File(checked) = &mut self.storage {
            checked.piece_checksums = (0..count).map(|_| AtomicU64::new(0)).collect();
        }
        self
    }

    /// Whether both are the same range of one open file or buffer.
    pub fn is_same(&self, other: &Self) -> bool {
        let address = |bytes: &Self| match &bytes.storage {
            Storage::File(checked) => Arc::as_ptr(&checked.file).addr(),
            Storage::Held(held) => Arc::as_ptr(held).addr(),
            Storage::Rearranged(source) => Arc::as_ptr(source).addr(),
        };
        address(self) == address(other) && self.range == other.range
    }

    /// Fills `out` with the bytes from `start`, which may be a numbered piece.
    pub fn read_into(&self, piece: Option<usize>, start: usize, out: &mut [u8]) -> Result<()> {
        let range = self.in_storage(start..start + out.len()).expect("a read is within its bytes");
        match &self.storage {
            Storage::File(checked) => checked.read(piece, range.start, out)?,
            Storage::Held(held) => out.copy_from_slice(&(**held).as_ref()[range]),
            Storage::Rearranged(source) => source.read(piece, range.start, out)?,
        }
        Ok(())
    }

    /// A numbered piece: in place if it is in memory, or else in `buffer`, which grows to hold it.
    pub fn read_piece<'a>(&'a self, piece: usize, range: Range<usize>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Storage::Held(held) = &self.storage {
            return Ok(&(**held).as_ref()[self.range.clone()][range]);
        }
        if buffer.len() < range.len() {
            resize(buffer, range.len())?;
        }
        let out = &mut buffer[..range.len()];
        self.read_into(Some(piece), range.start, out)?;
        Ok(out)
    }

    /// Makes `start`, which holds the first so many of these bytes, hold the first `len`, or all if there are fewer.
    pub fn read_more(&self, start: &mut Vec<u8>, len: usize) -> Result<()> {
        let known = start.len();
        resize(start, len.clamp(known, self.len()))?;
        self.read_into(None, known, &mut start[known..])
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn read_start(&self, len: usize) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        self.read_more(&mut start, len)?;
        Ok(start)
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read_start(self.len())
    }

    /// All of it, as the piece numbered 0.
    pub(super) fn read_only_piece(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        resize(&mut bytes, self.len())?;
        self.read_into(Some(0), 0, &mut bytes)?;
        Ok(bytes)
    }

    /// A sample of the start and one of the end, which overlap if there are few bytes.
    pub fn read_ends(&self) -> Result<Vec<u8>> {
        let [first, last] = ends_of(0..self.len());
        let mut ends = vec![0; first.len() + last.len()];
        self.read_into(None, first.start, &mut ends[..first.len()])?;
        self.read_into(None, last.start, &mut ends[first.len()..])?;
        Ok(ends)
    }

    fn in_storage(&self, range: Range<usize>) -> Option<Range<usize>> {
        let is_inside = range.start <= range.end && range.end <= self.len();
        is_inside.then(|| self.range.start + range.start..self.range.start + range.end)
    }
}

impl From<Vec<u8>> for FileBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::owning(bytes)
    }
}

/// `len` is at least the buffer's length.
fn resize(buffer: &mut Vec<u8>, len: usize) -> Result<()> {
    let reserved = buffer.try_reserve_exact(len - buffer.len());
    reserved.map_err(|_| error!(OutOfMemory, "there is no RAM for reading {len} bytes of a file"))?;
    buffer.resize(len, 0);
    Ok(())
}
