//! Tensors as they lie in a model's files, and what each becomes on the device.

use std::ops::Range;

use super::packed::{self, GROUP, STRIP};
use super::{FileBytes, WeightType};
use crate::Result;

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

    /// Where the row that the program knows by this index lies in `bytes`.
    fn row_range(&self, index: usize) -> Range<usize> {
        let stored = match self.order {
            RowOrder::Plain => index,
            RowOrder::EveryOtherRun { run } => index + index / run * run,
            RowOrder::PairsAdjacent { head_size } => {
                let within = index % head_size;
                let half = head_size / 2;
                index - within + within % half * 2 + within / half
            }
        };
        let row_bytes = self.row_bytes();
        stored * row_bytes..(stored + 1) * row_bytes
    }

    /// The part of `bytes` that holds all rows of these strips.
    pub fn span_of(&self, strips: Range<usize>) -> Range<usize> {
        let mut span = self.row_range(strips.start * STRIP);
        for row in (strips.start * STRIP..self.rows.min(strips.end * STRIP)).map(|index| self.row_range(index)) {
            span = span.start.min(row.start)..span.end.max(row.end);
        }
        span
    }

    /// The rows of a strip, which is the piece of that number in `bytes`. They are taken in one read, with any other
    /// rows that lie between them.
    pub fn read_strip<'a>(&'a self, strip: usize, buffer: &'a mut Vec<u8>) -> Result<Rows<'a>> {
        let indices = strip * STRIP..self.rows.min((strip + 1) * STRIP);
        let span = self.span_of(strip..strip + 1);
        let bytes = self.bytes.read_piece(strip, span.clone(), buffer)?;
        let mut rows = Rows { rows: [&[]; STRIP], count: indices.len() };
        for (out, row) in rows.rows.iter_mut().zip(indices.map(|index| self.row_range(index))) {
            *out = &bytes[row.start - span.start..row.end - span.start];
        }
        Ok(rows)
    }

    /// Expands one row, which is the piece of that number in `bytes`, to its `columns` values. It allocates nothing.
    pub fn read_row(&self, index: usize, out: &mut [f32]) -> Result<()> {
        // No type takes more room in a file than f32 does. So the row is read into the start of `out`, and its groups
        // are expanded from the last to the first, each over bytes that are no longer needed.
        let row = self.row_range(index);
        self.bytes.read_into(Some(index), row.start, &mut bytemuck::cast_slice_mut(out)[..row.len()])?;
        let group_bytes = self.kind.file_group_bytes();
        let mut copy = [0; GROUP * size_of::<f32>()];
        for group in (0..self.columns.div_ceil(GROUP)).rev() {
            let stored = group * group_bytes..row.len().min((group + 1) * group_bytes);
            let copy = &mut copy[..stored.len()];
            copy.copy_from_slice(&bytemuck::cast_slice(out)[stored]);
            self.kind.decode(copy, &mut out[group * GROUP..self.columns.min((group + 1) * GROUP)]);
        }
        Ok(())
    }
}

/// The rows of one strip, in the file's form. A matrix's last strip may have fewer than [`STRIP`].
pub struct Rows<'a> {
    rows: [&'a [u8]; STRIP],
    count: usize,
}

impl<'a> Rows<'a> {
    pub fn as_slice(&self) -> &[&'a [u8]] {
        &self.rows[..self.count]
    }
}

/// One entry of a model's tensor list.
#[derive(Clone)]
pub enum Tensor {
    /// Packed as `stored`: the file's own type, or the type it is converted to on load.
    Matrix {
        data: TensorData,
        stored: WeightType,
    },
    Vector(Vec<f32>),
}

impl Tensor {
    pub fn is_bf16_as_f16(&self) -> bool {
        matches!(self, Self::Matrix { data, stored: WeightType::F16 } if data.kind == WeightType::Bf16)
    }

    /// Bytes that it takes on the device.
    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Matrix { data, stored } => packed::Layout::new(*stored, data.columns).matrix_bytes(data.rows),
            Self::Vector(values) => values.len().next_multiple_of(32) * size_of::<f32>(),
        }
    }
}
