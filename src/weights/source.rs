//! Tensors as they lie in a model's files, and what each becomes on the device.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::{WeightType, packed};
use crate::Result;
use crate::error::error;

enum Storage {
    Mapped(Mmap),
    Held(Box<dyn AsRef<[u8]> + Send + Sync>),
}

/// A range of a mapped file or of a buffer, cheap to clone.
#[derive(Clone)]
pub struct FileBytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl FileBytes {
    pub fn map(path: &Path) -> Result<Self> {
        // SAFETY: the header tells hosts that a model's files must not change while it loads.
        let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.map_err(|cause| error!(Io, "cannot read {}: {cause}", path.display()))?;
        Ok(Self { range: 0..map.len(), storage: Arc::new(Storage::Mapped(map)) })
    }

    pub fn owning(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..bytes.as_ref().len(), storage: Arc::new(Storage::Held(Box::new(bytes))) }
    }

    /// `None` if the range is not inside these bytes.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        Some(Self {
            storage: self.storage.clone(),
            range: self.range.start + range.start..self.range.start + range.end,
        })
    }

    /// Takes a range that has been read out of the process's resident memory. It stays readable.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let (Storage::Mapped(map), Some(bytes)) = (&*self.storage, self.get(range.clone())) {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is read-only and shared, so dropped pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start + range.start, bytes.len()) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }
}

impl From<Vec<u8>> for FileBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::owning(bytes)
    }
}

impl Deref for FileBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(map) => &map[self.range.clone()],
            Storage::Held(bytes) => &(**bytes).as_ref()[self.range.clone()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    Plain,
    /// The file keeps each rotary pair in neighbouring rows, as GGUF does for Llama's queries and keys.
    PairsAdjacent {
        head_size: usize,
    },
    /// After each `run` rows, the file has as many of another matrix.
    EveryOtherRun {
        run: usize,
    },
}

/// `rows` rows of `kind.row_bytes(columns)` bytes each; whoever builds it has checked that `bytes` is that long.
#[derive(Clone)]
pub struct TensorData {
    pub bytes: FileBytes,
    pub kind: WeightType,
    pub rows: usize,
    pub columns: usize,
    pub order: RowOrder,
}

impl TensorData {
    pub fn row_bytes(&self) -> usize {
        self.kind.row_bytes(self.columns).expect("the rows hold whole blocks")
    }

    /// The row that the program knows by this index.
    pub fn row(&self, index: usize) -> &[u8] {
        let stored = match self.order {
            RowOrder::Plain => index,
            RowOrder::EveryOtherRun { run } => index + index / run * run,
            RowOrder::PairsAdjacent { head_size } => {
                let (within, half) = (index % head_size, head_size / 2);
                index - within + within % half * 2 + within / half
            }
        };
        &self.bytes[stored * self.row_bytes()..][..self.row_bytes()]
    }
}

/// One entry of a model's tensor list.
#[derive(Clone)]
pub enum Tensor {
    /// Packed as `stored`: the file's own type, or the type it is quantized to on load.
    Matrix {
        data: TensorData,
        stored: WeightType,
    },
    Vector(Vec<f32>),
}

impl Tensor {
    /// Bytes that it takes on the device.
    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Matrix { data, stored } => packed::Layout::new(*stored, data.columns).matrix_bytes(data.rows),
            Self::Vector(values) => values.len().next_multiple_of(32) * size_of::<f32>(),
        }
    }
}
