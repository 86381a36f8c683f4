//! The one layout that matrices have in memory, on the CPU and on CUDA alike, so that either can read a copy.
//!
//! ```text
//! matrix = strip*                  32 rows each; missing rows and columns are zero
//! strip  = group*                  256 columns each; the last has only the blocks that remain
//! group  = scales, then codes
//! scales = [block][row] f16        quantized types only
//! codes  = [block][cell][row]      a cell is a few neighbouring bytes of one row:
//!     Q8_0   8 cells of 4 bytes    columns 4c..4c+4, each plus 128
//!     Q4_0   4 cells of 4 bytes    low nibbles: columns 4c..4c+4; high nibbles: 16 columns further; each plus 8
//!     BF16  16 cells of 4 bytes    columns 2c and 2c+1
//!     F16   32 cells of 2 bytes    column c
//!     F32   32 cells of 4 bytes    column c
//! ```
//! Rows lie side by side so that vector lanes hold rows, and no float sum ever runs across lanes. Every part starts
//! at a multiple of 64 bytes.

use super::{BLOCK, WeightType};

/// Rows in a strip.
pub const STRIP: usize = 32;
/// Columns in a group. A product restarts its float sum at each group.
pub const GROUP: usize = 256;
pub const GROUP_BLOCKS: usize = GROUP / BLOCK;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub kind: WeightType,
    /// Blocks in a row.
    pub blocks: usize,
}

impl Layout {
    pub fn new(kind: WeightType, columns: usize) -> Self {
        Self { kind, blocks: columns.div_ceil(BLOCK) }
    }

    pub fn strip_bytes(self) -> usize {
        self.blocks * self.kind.block_bytes() * STRIP
    }

    pub fn matrix_bytes(self, rows: usize) -> usize {
        rows.div_ceil(STRIP) * self.strip_bytes()
    }

    /// Where a block's scales and its codes start within a strip.
    fn block_offsets(self, block: usize) -> (usize, usize) {
        let within = block % GROUP_BLOCKS;
        let first = block - within;
        let group = first * self.kind.block_bytes();
        let scales = (self.blocks - first).min(GROUP_BLOCKS) * self.kind.scale_bytes();
        ((group + within * self.kind.scale_bytes()) * STRIP, (group + scales + within * self.kind.code_bytes()) * STRIP)
    }

    /// Interleaves 32 rows of whole blocks, in the file's form, into `strip`.
    pub fn pack(self, rows: &[&[u8]; STRIP], strip: &mut [u8]) {
        match self.kind {
            WeightType::F32 => self.pack_cells::<4, 32>(rows, strip, 0),
            WeightType::F16 => self.pack_cells::<2, 32>(rows, strip, 0),
            WeightType::Bf16 => self.pack_cells::<4, 16>(rows, strip, 0),
            WeightType::Q8_0 => self.pack_cells::<4, 8>(rows, strip, 0x80),
            WeightType::Q4_0 => self.pack_cells::<4, 4>(rows, strip, 0),
        }
    }

    fn pack_cells<const BYTES: usize, const CELLS: usize>(self, rows: &[&[u8]; STRIP], strip: &mut [u8], flip: u8) {
        let (scale_bytes, block_bytes) = (self.kind.scale_bytes(), self.kind.block_bytes());
        for block in 0..self.blocks {
            let (scales_at, codes_at) = self.block_offsets(block);
            let source = block * block_bytes;
            if scale_bytes > 0 {
                for (scale, row) in strip[scales_at..].as_chunks_mut::<2>().0.iter_mut().zip(rows) {
                    scale.copy_from_slice(&row[source..source + 2]);
                }
            }
            let codes = &mut strip[codes_at..].as_chunks_mut::<BYTES>().0.as_chunks_mut::<STRIP>().0[..CELLS];
            for (lane, row) in rows.iter().enumerate() {
                let cells = &row[source + scale_bytes..].as_chunks::<BYTES>().0[..CELLS];
                for (lanes, cell) in codes.iter_mut().zip(cells) {
                    lanes[lane] = *cell;
                }
            }
            if flip != 0 {
                codes.as_flattened_mut().as_flattened_mut().iter_mut().for_each(|byte| *byte ^= flip);
            }
        }
    }

    /// Expands one row of a packed matrix to `out`, which holds whole blocks.
    pub fn decode_row(self, matrix: &[u8], row: usize, out: &mut [f32]) {
        let (strip, lane) = (&matrix[row / STRIP * self.strip_bytes()..], row % STRIP);
        let cell_bytes = if self.kind == WeightType::F16 { 2 } else { 4 };
        let flip = if self.kind == WeightType::Q8_0 { 0x80 } else { 0 };
        let mut buffer = [0; WeightType::F32.block_bytes()];
        for (block, out) in out.chunks_exact_mut(BLOCK).take(self.blocks).enumerate() {
            let (scales_at, codes_at) = self.block_offsets(block);
            let unpacked = &mut buffer[..self.kind.block_bytes()];
            let (scale, codes) = unpacked.split_at_mut(self.kind.scale_bytes());
            scale.copy_from_slice(&strip[scales_at + lane * scale.len()..][..scale.len()]);
            for (index, cell) in codes.chunks_exact_mut(cell_bytes).enumerate() {
                let packed = &strip[codes_at + (index * STRIP + lane) * cell_bytes..];
                cell.iter_mut().zip(packed).for_each(|(byte, packed)| *byte = packed ^ flip);
            }
            self.kind.decode(unpacked, out);
        }
    }
}
