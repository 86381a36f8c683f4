//! A range of a file or of a buffer. Reading a file gives the bytes that it had when it was opened, or an error. A
//! host's read function counts as a file whose size and times never change.
//!
//! Each read is checked after it is made:
//! - A numbered piece that has been read before must have the same checksum, whatever the file's times say.
//! - Anything else needs the file's size and modification time to be as they were. If the system cannot rule out a
//!   rewrite that kept both, the two ends of the tensor, or of the file, must be as they were too.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::DefaultHashBuilder;

use super::open_file::OpenFile;
use super::origin::{History, Origin, resize};
use super::reader::{OpenReader, Reader};
use crate::Result;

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
    file: Arc<dyn Origin>,
    hasher: DefaultHashBuilder,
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

impl CheckedFile {
    /// Nothing vouches for it yet.
    fn new(file: impl Origin + 'static) -> Self {
        let hasher = DefaultHashBuilder::default();
        Self { file: Arc::new(file), hasher, sampled: 0..0, ends_checksum: 0, piece_checksums: Arc::default() }
    }

    /// Never 0. It is fast and not cryptographic, and differs between files and between runs.
    fn checksum(&self, bytes: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(bytes);
        hasher.finish() | 1
    }

    /// Of the ends of a range, as they are now. It allocates nothing, as a pass may call it for every row.
    fn checksum_of_ends(&self, range: Range<usize>) -> Result<u64> {
        let [first, last] = ends_of(range);
        let mut ends = [0; 2 * END_BYTES];
        let ends = &mut ends[..first.len() + last.len()];
        self.file.read_at(first.start, &mut ends[..first.len()])?;
        self.file.read_at(last.start, &mut ends[first.len()..])?;
        Ok(self.checksum(ends))
    }

    fn check_unchanged(&self) -> Result<()> {
        let is_unchanged = match self.file.history()? {
            History::Untouched => true,
            History::Unclear => self.checksum_of_ends(self.sampled.clone())? == self.ends_checksum,
            History::Written => false,
        };
        if is_unchanged { Ok(()) } else { Err(self.file.changed()) }
    }

    fn read(&self, piece: Option<usize>, offset: usize, out: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, out)?;
        let Some(known) = piece.and_then(|piece| self.piece_checksums.get(piece)) else {
            return self.check_unchanged();
        };
        let checksum = self.checksum(out);
        match known.load(Relaxed) {
            0 => self.check_unchanged().map(|()| known.store(checksum, Relaxed)),
            before if before == checksum => Ok(()),
            _ => Err(self.file.changed()),
        }
    }
}

impl FileBytes {
    pub fn open(path: &Path) -> Result<Self> {
        let file = OpenFile::open(path)?;
        let range = 0..file.len();
        let mut checked = CheckedFile::new(file);
        checked.ends_checksum = checked.checksum_of_ends(range.clone())?;
        checked.sampled = range.clone();
        Ok(Self { storage: Storage::File(checked), range })
    }

    pub(crate) fn from_reader(reader: &Reader) -> Self {
        Self { storage: Storage::File(CheckedFile::new(OpenReader::new(reader.clone()))), range: 0..reader.len }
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

    /// [`FileBytes::read_ends`], which from now on vouch for this very range, and for its slices.
    pub fn sample_ends(&mut self) -> Result<Vec<u8>> {
        let ends = self.read_ends()?;
        if let Storage::File(checked) = &mut self.storage {
            checked.sampled = self.range.clone();
            checked.ends_checksum = checked.checksum(&ends);
        }
        Ok(ends)
    }

    /// Where the bytes start, if they come from a host's read function. That is best asked for bytes in their order.
    pub(crate) fn position_in_reader(&self) -> Option<usize> {
        self.reader().map(|_| self.range.start)
    }

    /// Asks any read function now for all of the bytes, or for their ends, to be read before the first weights are.
    pub(crate) fn sample_ahead(&self, is_read_whole: bool) -> Result<()> {
        let Some(reader) = self.reader() else { return Ok(()) };
        if is_read_whole || self.len() <= 2 * END_BYTES {
            return reader.keep_sample(self.range.clone());
        }
        ends_of(self.range.clone()).into_iter().try_for_each(|end| reader.keep_sample(end))
    }

    /// Asks any read function, in one call, for a range that several threads are about to read in pieces.
    pub(crate) fn read_ahead(&self, range: Range<usize>) -> Result<()> {
        let Some(reader) = self.reader() else { return Ok(()) };
        reader.move_window(self.in_storage(range).expect("a read is within its bytes"))
    }

    /// Frees all that was read ahead from the same file.
    pub(crate) fn forget_read_ahead(&self) {
        if let Some(reader) = self.reader() {
            reader.forget();
        }
    }

    fn reader(&self) -> Option<&OpenReader> {
        match &self.storage {
            Storage::File(checked) => checked.file.reader(),
            Storage::Held(_) | Storage::Rearranged(_) => None,
        }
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
