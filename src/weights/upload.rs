//! Packs tensors into device memory, a piece at a time so that the file and its copy are never both resident.

use std::sync::Mutex;

use super::packed::{Layout, STRIP};
use super::{BLOCK, Tensor, TensorData};
use crate::Result;
use crate::backend::{Address, Backend, BufferId};
use crate::pool::Pool;

const PIECE_BYTES: usize = 8 << 20;
const ALIGNMENT: usize = 256;

/// One buffer that holds a list of tensors.
pub struct Uploaded {
    pub buffer: BufferId,
    pub bytes: usize,
    pub addresses: Vec<Address>,
}

/// Calls `progress` with the bytes done and the total after each piece, and stops at its error.
pub fn upload(
    backend: &mut dyn Backend,
    pool: &mut Pool,
    tensors: &[Tensor],
    progress: &mut dyn FnMut(usize, usize) -> Result<()>,
) -> Result<Uploaded> {
    let padded = |tensor: &Tensor| tensor.device_bytes().next_multiple_of(ALIGNMENT);
    let bytes = tensors.iter().map(padded).sum();
    let buffer = backend.allocate(bytes)?;
    let mut next = Address::start_of(buffer);
    let addresses = tensors.iter().map(|tensor| {
        let address = next;
        next = next.plus(padded(tensor));
        write_tensor(backend, pool, tensor, address, &mut |done| progress(address.offset + done, bytes))?;
        Ok(address)
    });
    match addresses.collect::<Result<_>>() {
        Ok(addresses) => Ok(Uploaded { buffer, bytes, addresses }),
        Err(error) => {
            backend.free(buffer);
            Err(error)
        }
    }
}

fn write_tensor(
    backend: &mut dyn Backend,
    pool: &mut Pool,
    tensor: &Tensor,
    to: Address,
    progress: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let (data, layout) = match tensor {
        Tensor::Matrix { data, stored } => (data, Layout::new(*stored, data.columns)),
        Tensor::Vector(values) => {
            return backend.write(to, tensor.device_bytes(), &mut |out| {
                let (used, padding) = out.split_at_mut(size_of_val(&values[..]));
                used.copy_from_slice(bytemuck::cast_slice(values));
                padding.fill(0);
            });
        }
    };
    let (strips, strip_bytes) = (data.rows.div_ceil(STRIP), layout.strip_bytes());
    let piece_strips = (PIECE_BYTES / (data.row_bytes() * STRIP)).max(1);
    for first in (0..strips).step_by(piece_strips) {
        let count = piece_strips.min(strips - first);
        backend.write(to.plus(first * strip_bytes), count * strip_bytes, &mut |out| {
            let strips: Vec<_> = out.chunks_exact_mut(strip_bytes).map(Mutex::new).collect();
            pool.load(count);
            pool.run(None, &|_, index| {
                let mut strip = strips[index].lock().expect("each strip is locked once");
                pack_strip(data, layout, first + index, &mut strip);
            });
        })?;
        // From the start, as reading one page maps its neighbours too.
        data.bytes.release(0..data.rows.min((first + count) * STRIP) * data.row_bytes());
        progress((first + count) * strip_bytes)?;
    }
    Ok(())
}

fn pack_strip(data: &TensorData, layout: Layout, strip: usize, out: &mut [u8]) {
    let rows = strip * STRIP..data.rows.min((strip + 1) * STRIP);
    let row_bytes = layout.blocks * layout.kind.block_bytes();
    if layout.kind == data.kind && rows.len() == STRIP && data.row_bytes() == row_bytes {
        return layout.pack(&std::array::from_fn(|lane| data.row(rows.start + lane)), out);
    }
    let mut converted = vec![0; STRIP * row_bytes];
    let mut values = vec![0.0; layout.blocks * BLOCK];
    for (row, out) in rows.zip(converted.chunks_exact_mut(row_bytes)) {
        if layout.kind == data.kind {
            out[..data.row_bytes()].copy_from_slice(data.row(row));
        } else {
            data.kind.decode(data.row(row), &mut values[..data.columns]);
            layout.kind.encode(&values, out);
        }
    }
    layout.pack(&std::array::from_fn(|lane| &converted[lane * row_bytes..][..row_bytes]), out);
}
