//! Matrices whose files do not hold them as one row after another. Each is presented as bytes in that usual form,
//! which are made as whole rows are read, so that nothing else needs to know.

use std::sync::{Arc, Mutex, PoisonError};

use super::BLOCK;
use super::file_bytes::{FileBytes, Rearranged};
use crate::Result;

/// Which rows of a stored matrix make the matrix: `first`, and then every `step`th.
#[derive(Clone, Copy)]
pub struct RowChoice {
    pub first: usize,
    pub step: usize,
}

/// The transposed matrix that was read last. A strip of rows has a few bytes in each of thousands of stored rows, so
/// the whole is read once, and kept until as many bytes have been taken. All of a model's matrices share one.
#[derive(Default)]
pub struct LastTransposed(Mutex<Option<Kept>>);

struct Kept {
    source: FileBytes,
    bytes: Vec<u8>,
    untaken_bytes: usize,
}

/// Floats stored as `[column][row]`.
pub struct Transposed {
    /// It has one piece.
    pub stored: FileBytes,
    pub value_bytes: usize,
    pub columns: usize,
    pub choice: RowChoice,
    pub last: Arc<LastTransposed>,
}

impl Transposed {
    pub fn into_bytes(self) -> FileBytes {
        FileBytes::rearranged(self.stored.len() / self.choice.step, self)
    }
}

impl Rearranged for Transposed {
    fn read(&self, _: Option<usize>, start: usize, out: &mut [u8]) -> Result<()> {
        let mut last = self.last.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut kept = match last.take().filter(|kept| kept.source.is_same(&self.stored)) {
            Some(kept) => kept,
            None => {
                let bytes = self.stored.read_only_piece()?;
                Kept { source: self.stored.clone(), untaken_bytes: bytes.len(), bytes }
            }
        };
        let size = self.value_bytes;
        let row_bytes = self.value_bytes * self.columns;
        let first = self.choice.first + start / row_bytes * self.choice.step;
        for (column, stored) in kept.bytes.chunks_exact(kept.bytes.len() / self.columns).enumerate() {
            let values = stored.chunks_exact(size).skip(first).step_by(self.choice.step);
            for (row, value) in out.chunks_exact_mut(row_bytes).zip(values) {
                row[column * size..][..size].copy_from_slice(value);
            }
        }
        kept.untaken_bytes = kept.untaken_bytes.saturating_sub(out.len());
        *last = Some(kept).filter(|kept| kept.untaken_bytes > 0);
        Ok(())
    }
}

/// MXFP4 as safetensors holds it: one tensor of codes, in which a byte is two neighbouring columns with the first
/// low, and one of each block's exponent. GGUF's block is the exponent and then bytes that pair column `c` with `c + 16`.
pub struct SplitMxfp4 {
    /// Both have a piece for each strip of the matrix.
    pub codes: FileBytes,
    pub exponents: FileBytes,
    pub row_blocks: usize,
    pub choice: RowChoice,
}

impl SplitMxfp4 {
    /// Of one block.
    pub const CODE_BYTES: usize = BLOCK / 2;
    const BLOCK_BYTES: usize = 1 + Self::CODE_BYTES;

    pub fn into_bytes(self) -> FileBytes {
        FileBytes::rearranged(self.exponents.len() / self.choice.step * Self::BLOCK_BYTES, self)
    }
}

impl Rearranged for SplitMxfp4 {
    fn read(&self, piece: Option<usize>, start: usize, out: &mut [u8]) -> Result<()> {
        let RowChoice { first, step } = self.choice;
        // The rows are read in one go, with those of the other matrices between them.
        let first_block = start / Self::BLOCK_BYTES * step;
        let blocks = out.len() / Self::BLOCK_BYTES * step;
        let mut stored = vec![0; blocks * Self::BLOCK_BYTES];
        let (exponents, codes) = stored.split_at_mut(blocks);
        self.exponents.read_into(piece, first_block, exponents)?;
        self.codes.read_into(piece, first_block * Self::CODE_BYTES, codes)?;
        let codes = codes.as_chunks::<{ Self::CODE_BYTES }>().0;
        for (index, block) in out.as_chunks_mut::<{ Self::BLOCK_BYTES }>().0.iter_mut().enumerate() {
            let from = (index / self.row_blocks * step + first) * self.row_blocks + index % self.row_blocks;
            let (early, late) = codes[from].split_at(Self::CODE_BYTES / 2);
            block[0] = exponents[from];
            for (pair, (early, late)) in block[1..].as_chunks_mut().0.iter_mut().zip(early.iter().zip(late)) {
                *pair = [early & 15 | late << 4, early >> 4 | late & 0xf0];
            }
        }
        Ok(())
    }
}
