//! Packs tensors into device memory, a piece at a time. Each task reads one strip into a buffer that stays in its
//! core's cache, so no more of the file than that is ever resident.

use std::sync::{Mutex, OnceLock, PoisonError};

use super::{Address, Backend};
use crate::Result;
use crate::error::ensure;
use crate::pool::Pool;
use crate::weights::packed::{Layout, STRIP};
use crate::weights::{BLOCK, FileBytes, Tensor, TensorData, WeightType};

/// Tensors that share one buffer, each at a multiple of 256 bytes.
#[derive(Clone, Default)]
pub struct Bundle {
    tensors: Vec<(usize, Tensor)>,
    bytes: usize,
}

/// How much of a bundle has been written, and the buffers that writing it reuses.
#[derive(Debug, Default)]
pub struct Written {
    tensor: usize,
    /// Of that tensor, if it is a matrix or if it is a vector.
    strips: usize,
    vector_bytes: usize,
    /// One for each of the pool's threads, until the bundle's end.
    buffers: Vec<Mutex<StripBuffers>>,
}

impl Written {
    fn start_next_tensor(&mut self) {
        self.tensor += 1;
        self.strips = 0;
        self.vector_bytes = 0;
    }
}

#[derive(Debug, Default)]
struct StripBuffers {
    read: Vec<u8>,
    /// For rows that are padded, or converted on load.
    converted: Vec<u8>,
    values: Vec<f32>,
}

impl Bundle {
    pub fn new(tensors: impl IntoIterator<Item = Tensor>) -> Self {
        let mut bundle = Self::default();
        for tensor in tensors {
            let bytes = tensor.device_bytes().next_multiple_of(256);
            bundle.tensors.push((bundle.bytes, tensor));
            bundle.bytes += bytes;
        }
        bundle
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().map(|&(offset, _)| offset)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().map(|(_, tensor)| tensor)
    }

    /// What it reads from its files.
    pub fn file_bytes(&self) -> impl Iterator<Item = &FileBytes> {
        self.tensors().filter_map(|tensor| match tensor {
            Tensor::Matrix { data, .. } => Some(&data.bytes),
            Tensor::Vector(_) => None,
        })
    }

    /// Where the next piece starts, if it comes from a host's read function.
    pub fn next_position(&self, written: &Written) -> Option<usize> {
        let (_, Tensor::Matrix { data, .. }) = self.tensors.get(written.tensor)? else { return None };
        Some(data.bytes.position_in_reader()? + data.span_of(written.strips..written.strips + 1).start)
    }

    /// Writes all of it, in pieces of about `piece_bytes`.
    pub fn write_all(&self, backend: &mut dyn Backend, pool: &mut Pool, to: Address, piece_bytes: usize) -> Result<()> {
        let mut written = Written::default();
        while self.write_piece(backend, pool, to, &mut written, piece_bytes)?.is_some() {}
        Ok(())
    }

    /// Writes the next piece, of about `piece_bytes` of the file. Returns the bytes written, or `None` at the end.
    /// It fails with `BadFile` if the file has changed; the piece's place then holds arbitrary bytes.
    pub fn write_piece(
        &self,
        backend: &mut dyn Backend,
        pool: &mut Pool,
        to: Address,
        written: &mut Written,
        piece_bytes: usize,
    ) -> Result<Option<usize>> {
        let Some((offset, tensor)) = self.tensors.get(written.tensor) else {
            written.buffers.clear();
            return Ok(None);
        };
        let to = to.plus(*offset);
        let (data, layout) = match tensor {
            Tensor::Matrix { data, stored } => (data, Layout::new(*stored, data.columns)),
            Tensor::Vector(values) => {
                let rest: &[u8] = &bytemuck::cast_slice(values)[written.vector_bytes..];
                let is_last = rest.len() <= piece_bytes;
                let bytes = if is_last { tensor.device_bytes() - written.vector_bytes } else { piece_bytes };
                backend.write(to.plus(written.vector_bytes), bytes, &mut |out| {
                    let (used, padding) = out.split_at_mut(rest.len().min(bytes));
                    used.copy_from_slice(&rest[..used.len()]);
                    padding.fill(0);
                })?;
                written.vector_bytes += bytes;
                if is_last {
                    written.start_next_tensor();
                }
                return Ok(Some(bytes));
            }
        };
        let first = written.strips;
        let strips = data.rows.div_ceil(STRIP);
        let strip_bytes = layout.strip_bytes();
        let source_bytes = data.bytes.len() / data.rows * STRIP;
        let count = (piece_bytes / source_bytes).clamp(1, strips - first);
        if data.bytes.position_in_reader().is_some() {
            data.bytes.read_ahead(data.span_of(first..first + count))?;
        }
        written.buffers.resize_with(pool.threads(), Mutex::default);
        let mut failure = OnceLock::new();
        backend.write(to.plus(first * strip_bytes), count * strip_bytes, &mut |out| {
            let strips: Vec<_> = out.chunks_exact_mut(strip_bytes).map(Mutex::new).collect();
            pool.run_all(count, &|thread, index| {
                let mut strip = strips[index].lock().expect("each strip is locked once");
                let mut buffers = written.buffers[thread].lock().unwrap_or_else(PoisonError::into_inner);
                if let Err(error) = pack_strip(data, layout, first + index, &mut buffers, &mut strip) {
                    failure.get_or_init(|| error);
                }
            });
        })?;
        if let Some(error) = failure.take() {
            return Err(error);
        }
        written.strips += count;
        if written.strips == strips {
            written.start_next_tensor();
        }
        Ok(Some(count * strip_bytes))
    }
}

fn check_fits_f16(values: &[f32]) -> Result<()> {
    // Comparing bits finds the largest magnitude with vector instructions.
    let largest = f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
    ensure!(
        largest <= half::f16::MAX.to_f32(),
        BadFile,
        "a BF16 matrix holds a weight of magnitude {largest}, and this family's must be within F16's range of 65504"
    );
    Ok(())
}

fn pack_strip(
    data: &TensorData,
    layout: Layout,
    strip: usize,
    buffers: &mut StripBuffers,
    out: &mut [u8],
) -> Result<()> {
    let StripBuffers { read, converted, values } = buffers;
    let rows = data.read_strip(strip, read)?;
    let row_bytes = layout.kind.row_bytes(layout.blocks * BLOCK).expect("the rows hold whole blocks");
    if layout.kind == data.kind
        && data.row_bytes() == row_bytes
        && let Some(rows) = rows.as_slice().as_array()
    {
        layout.pack(rows, out);
        return Ok(());
    }
    converted.clear();
    converted.resize(STRIP * row_bytes, 0);
    values.clear();
    values.resize(layout.blocks * BLOCK, 0.0);
    for (row, out) in rows.as_slice().iter().zip(converted.chunks_exact_mut(row_bytes)) {
        if layout.kind == data.kind {
            out[..row.len()].copy_from_slice(row);
        } else {
            data.kind.decode(row, &mut values[..data.columns]);
            if layout.kind == WeightType::F16 {
                check_fits_f16(values)?;
            }
            layout.kind.encode(values, out);
        }
    }
    layout.pack(&std::array::from_fn(|lane| &converted[lane * row_bytes..][..row_bytes]), out);
    Ok(())
}
