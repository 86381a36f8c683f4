//! A file that the host reads for us, such as one in a compressed or encrypted archive.
//!
//! The host's function is called by one thread at a time. Seeking may cost it as much as reading, and going back may
//! mean starting again. So a load asks for bytes ahead of their use, in the file's order, and they wait here.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard};

use super::origin::{History, Origin, resize};
use crate::error::{ensure, error};
use crate::thread_flag::while_set;
use crate::{Error, Result};

type ReadAt = Box<dyn FnMut(u64, &mut [u8]) -> io::Result<usize> + Send>;

thread_local! {
    static IS_READING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a host's read function, which a step may be waiting for.
pub fn is_in_reader() -> bool {
    IS_READING.get()
}

/// A host's read function, from [`crate::Source::reader`]. Its clones take turns with the one function.
#[derive(Clone)]
pub struct Reader {
    /// For messages.
    pub(crate) name: String,
    pub(crate) len: usize,
    /// `None` once it is closed.
    read_at: Arc<Mutex<Option<ReadAt>>>,
}

impl Reader {
    pub(crate) fn new(name: String, len: usize, read_at: ReadAt) -> Self {
        Self { name, len, read_at: Arc::new(Mutex::new(Some(read_at))) }
    }

    /// Another reader of the same bytes, which can be closed without closing this one.
    pub(crate) fn lend(&self) -> Self {
        let lender = self.clone();
        Self::new(self.name.clone(), self.len, Box::new(move |offset, out| lender.read_some(offset, out)))
    }

    /// Drops the function, after any call that is under way.
    pub(crate) fn close(&self) {
        *self.function() = None;
    }

    fn function(&self) -> MutexGuard<'_, Option<ReadAt>> {
        self.read_at.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        let mut function = self.function();
        let read_at = function.as_mut().ok_or_else(|| io::Error::other("model_read_once has closed it"))?;
        while_set(&IS_READING, || read_at(offset, out))
    }

    fn read_exact(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let Self { name, len, .. } = self;
        let mut done = 0;
        while done < out.len() {
            crate::interrupt::check()?;
            let offset = start + done;
            let asked = out.len() - done;
            let count = match self.read_some(offset as u64, &mut out[done..]) {
                Ok(count) => count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(error!(Io, "cannot read {asked} bytes at {offset} from {name}: {cause}")),
            };
            ensure!(count > 0, BadFile, "truncated: {name} has no byte {offset}, though its length was given as {len}");
            ensure!(count <= asked, Io, "{name} says that it has read {count} bytes, but was asked for {asked}");
            done += count;
        }
        Ok(())
    }
}

/// One load's use of a [`Reader`].
pub struct OpenReader {
    reader: Reader,
    ahead: RwLock<ReadAhead>,
}

#[derive(Default)]
struct ReadAhead {
    /// By their offsets: the small parts that describing a model reads in no order.
    samples: BTreeMap<usize, Vec<u8>>,
    /// The weights that threads are packing.
    window: Vec<u8>,
    window_start: usize,
}

impl ReadAhead {
    fn find(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let sample = self.samples.range(..=offset).next_back().map(|(&start, bytes)| (start, bytes));
        let mut runs = [(self.window_start, &self.window)].into_iter().chain(sample);
        runs.find_map(|(start, bytes)| bytes.get(offset.checked_sub(start)?..)?.get(..len))
    }
}

impl OpenReader {
    pub fn new(reader: Reader) -> Self {
        Self { reader, ahead: RwLock::default() }
    }

    /// Reads a range now, and keeps it until the window first moves.
    pub fn keep_sample(&self, range: Range<usize>) -> Result<()> {
        let mut bytes = Vec::new();
        resize(&mut bytes, range.len())?;
        self.reader.read_exact(range.start, &mut bytes)?;
        self.ahead_mut().samples.insert(range.start, bytes);
        Ok(())
    }

    /// Makes the window hold a range. If the range starts within the window, only the rest is read.
    pub fn move_window(&self, range: Range<usize>) -> Result<()> {
        let mut ahead = self.ahead_mut();
        ahead.samples.clear();
        if ahead.find(range.start, range.len()).is_some() {
            return Ok(());
        }
        // Taken out, so that a failure leaves none.
        let mut window = std::mem::take(&mut ahead.window);
        let passed = range.start.checked_sub(ahead.window_start).map_or(window.len(), |bytes| bytes.min(window.len()));
        let kept = window.len() - passed;
        window.copy_within(passed.., 0);
        window.truncate(range.len());
        resize(&mut window, range.len())?;
        self.reader.read_exact(range.start + kept, &mut window[kept..])?;
        ahead.window = window;
        ahead.window_start = range.start;
        Ok(())
    }

    /// Frees all that was read ahead.
    pub fn forget(&self) {
        *self.ahead_mut() = ReadAhead::default();
    }

    fn ahead_mut(&self) -> RwLockWriteGuard<'_, ReadAhead> {
        self.ahead.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Origin for OpenReader {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        if let Some(bytes) = self.ahead.read().unwrap_or_else(PoisonError::into_inner).find(offset, out.len()) {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        self.reader.read_exact(offset, out)
    }

    /// Only the checksums of pieces can tell otherwise.
    fn history(&self) -> Result<History> {
        Ok(History::Untouched)
    }

    fn changed(&self) -> Error {
        // The next try asks the host again.
        self.forget();
        error!(BadFile, "{} has given other bytes than it gave before; load the model again", self.reader.name)
    }

    fn reader(&self) -> Option<&OpenReader> {
        Some(self)
    }
}
