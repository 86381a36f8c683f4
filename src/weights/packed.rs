//! The one layout that matrices have in memory, on the CPU and on a GPU alike, so that either can read a copy.
//!
//! ```text
//! matrix = strip*                  32 rows each; missing rows and columns are zero
//! strip  = group*                  256 columns each; the last has only the blocks that remain
//! group  = [field][row] f16        the header's f16s and bytes (`Format::header`); floats have none
//!          [field][row] u8
//!          [block][cell][row]      a cell is a few neighbouring bytes of one row
//!
//! quantized   `bits` cells of 4 bytes: the low plane's, then the high plane's. A plane of `n` bits has `n` cells,
//!             and its field for column `4q + i` is in byte `i` of cell `q % n`, at bit `q / n * n`.
//! BF16        16 cells of 4 bytes: columns 2c and 2c + 1
//! F16, F32    32 cells of one value: column c
//! ```
//! Rows lie side by side so that vector lanes hold rows, and no float sum ever runs across lanes. Groups and their
//! codes start at multiples of 64 bytes. The types with a codebook have [other cells](super::codebook).

use super::codebook::{Cells, IndexedGroup};
use super::format::{Format, RowGroup};
use super::ggml::read_group;
use super::ggml_indexed::read_indexed_group;
use super::{BLOCK, WeightType, any_quantized, match_quantized};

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

/// Bytes of a group of this many blocks.
#[inline(always)]
pub const fn group_bytes(kind: WeightType, blocks: usize) -> usize {
    if let Some(cells) = kind.codebook_cells() {
        return STRIP * (2 + 4 * cells.count());
    }
    STRIP
        * match kind.format() {
            Some(format) => {
                2 * format.header(blocks).halves + format.header(blocks).bytes + blocks * 4 * format.bits as usize
            }
            None => blocks * kind.block_bytes(),
        }
}

/// Some of the bits of every code in a block, which are stored together.
#[derive(Clone, Copy)]
pub struct Plane {
    /// Among the block's cells.
    pub first_cell: usize,
    /// Of each code. The plane has as many cells.
    pub bits: u32,
    /// Where in a code the lowest of them goes.
    pub shift: u32,
}

/// The low plane, and the high one, which may have no bits.
#[inline(always)]
pub const fn planes(format: Format) -> [Plane; 2] {
    let low = format.low_bits();
    [
        Plane { first_cell: 0, bits: low, shift: 0 },
        Plane { first_cell: low as usize, bits: format.bits - low, shift: low },
    ]
}

/// Views bytes as `[field][row]`.
fn by_row<const BYTES: usize>(bytes: &[u8]) -> &[[[u8; BYTES]; STRIP]] {
    bytes.as_chunks().0.as_chunks().0
}

fn by_row_mut<const BYTES: usize>(bytes: &mut [u8]) -> &mut [[[u8; BYTES]; STRIP]] {
    bytes.as_chunks_mut().0.as_chunks_mut().0
}

impl Layout {
    pub fn new(kind: WeightType, columns: usize) -> Self {
        Self { kind, blocks: columns.div_ceil(BLOCK) }
    }

    pub fn strip_bytes(self) -> usize {
        let rest = self.blocks % GROUP_BLOCKS;
        self.blocks / GROUP_BLOCKS * group_bytes(self.kind, GROUP_BLOCKS)
            + if rest > 0 { group_bytes(self.kind, rest) } else { 0 }
    }

    pub fn matrix_bytes(self, rows: usize) -> usize {
        rows.div_ceil(STRIP) * self.strip_bytes()
    }

    /// Interleaves 32 rows of whole blocks, in the file's form, into `strip`.
    pub fn pack(self, rows: &[&[u8]; STRIP], strip: &mut [u8]) {
        for (index, group) in strip.chunks_mut(group_bytes(self.kind, GROUP_BLOCKS)).enumerate() {
            let blocks = (self.blocks - index * GROUP_BLOCKS).min(GROUP_BLOCKS);
            let rows = rows.map(|row| &row[index * self.kind.file_group_bytes()..]);
            match_quantized!(self.kind,
                const KIND => pack_quantized::<KIND>(&rows, blocks, group),
                WeightType::F16 => pack_floats::<2>(&rows, group),
                WeightType::F32 | WeightType::Bf16 => pack_floats::<4>(&rows, group),
            );
        }
    }

    /// One row's part of one group of a quantized matrix.
    pub fn unpack(self, format: Format, matrix: &[u8], row: usize, group: usize) -> RowGroup {
        let blocks = (self.blocks - group * GROUP_BLOCKS).min(GROUP_BLOCKS);
        let lane = row % STRIP;
        let start = row / STRIP * self.strip_bytes() + group * group_bytes(self.kind, GROUP_BLOCKS);
        if let Some(cells) = self.kind.codebook_cells() {
            let (factors, words) = matrix[start..].split_at(2 * STRIP);
            let factor = u16::from_le_bytes(by_row(factors)[0][lane]);
            let words = by_row(words);
            return IndexedGroup::from_cells(cells, factor, |cell| u32::from_le_bytes(words[cell][lane]))
                .look_up(cells);
        }
        let (halves, rest) =
            matrix[start..][..group_bytes(self.kind, blocks)].split_at(2 * STRIP * format.header(blocks).halves);
        let (bytes, cells) = rest.split_at(STRIP * format.header(blocks).bytes);
        let mut out = RowGroup::ZERO;
        for (half, rows) in out.halves.iter_mut().zip(by_row(halves)) {
            *half = u16::from_le_bytes(rows[lane]);
        }
        for (byte, rows) in out.bytes.iter_mut().zip(by_row::<1>(bytes)) {
            *byte = rows[lane][0];
        }
        for (codes, cells) in out.codes.iter_mut().zip(by_row(cells).chunks_exact(format.bits as usize)) {
            for Plane { first_cell, bits, shift } in planes(format).into_iter().filter(|plane| plane.bits > 0) {
                for (quad, codes) in (0..).zip(codes.as_chunks_mut::<4>().0) {
                    let cell = u32::from_le_bytes(cells[first_cell + (quad % bits) as usize][lane]);
                    let fields = cell >> (quad / bits * bits) & field_mask(bits);
                    *codes = (u32::from_le_bytes(*codes) | fields << shift).to_le_bytes();
                }
            }
        }
        out
    }

    /// Expands one row of a packed matrix to `out`, which holds whole blocks.
    pub fn decode_row(self, matrix: &[u8], row: usize, out: &mut [f32]) {
        let out = &mut out[..self.blocks * BLOCK];
        if let Some(format) = self.kind.format() {
            for (group, out) in out.chunks_mut(GROUP).enumerate() {
                self.unpack(format, matrix, row, group).decode(format, out);
            }
            return;
        }
        let cell_bytes = match self.kind {
            WeightType::F16 => 2,
            WeightType::F32 | WeightType::Bf16 | any_quantized!() => 4,
        };
        let strip = &matrix[row / STRIP * self.strip_bytes()..][..self.strip_bytes()];
        for (block, out) in strip.chunks_exact(group_bytes(self.kind, 1)).zip(out.chunks_exact_mut(BLOCK)) {
            let mut bytes = [0; 4 * BLOCK];
            for (cell, rows) in bytes.chunks_exact_mut(cell_bytes).zip(block.chunks_exact(STRIP * cell_bytes)) {
                cell.copy_from_slice(&rows[row % STRIP * cell_bytes..][..cell_bytes]);
            }
            self.kind.decode(&bytes, out);
        }
    }
}

/// The low `bits` bits of each of four bytes.
#[inline(always)]
pub const fn field_mask(bits: u32) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

fn pack_floats<const BYTES: usize>(rows: &[&[u8]; STRIP], group: &mut [u8]) {
    // A block at a time, so that the cells being written stay in the first-level cache.
    for (index, cells) in by_row_mut::<BYTES>(group).as_chunks_mut::<16>().0.iter_mut().enumerate() {
        for (lane, row) in rows.iter().enumerate() {
            for (cell, value) in cells.iter_mut().zip(&row.as_chunks::<BYTES>().0[16 * index..][..16]) {
                cell[lane] = *value;
            }
        }
    }
}

fn pack_quantized<const KIND: usize>(rows: &[&[u8]; STRIP], blocks: usize, group: &mut [u8]) {
    let (kind, format) = const { (WeightType::ALL[KIND], WeightType::ALL[KIND].format().unwrap()) };
    if let Some(cells) = const { WeightType::ALL[KIND].codebook_cells() } {
        return pack_indexed(kind, cells, rows, group);
    }
    let (halves, rest) = group.split_at_mut(2 * STRIP * format.header(blocks).halves);
    let (bytes, cells) = rest.split_at_mut(STRIP * format.header(blocks).bytes);
    let halves = by_row_mut::<2>(halves);
    let bytes = by_row_mut::<1>(bytes);
    let cells = by_row_mut::<4>(cells);
    let mut read = RowGroup::ZERO;
    for (lane, row) in rows.iter().enumerate() {
        read_group(kind, &row[..row.len().min(kind.file_group_bytes())], &mut read);
        for (rows, half) in halves.iter_mut().zip(read.halves) {
            rows[lane] = half.to_le_bytes();
        }
        for (rows, byte) in bytes.iter_mut().zip(read.bytes) {
            rows[lane] = [byte];
        }
        for (cells, codes) in cells.chunks_exact_mut(format.bits as usize).zip(&read.codes) {
            let quads = bytemuck::cast(*codes);
            let mut words = [0; 8];
            let [low, high] = planes(format);
            add_plane(&mut words, quads, low);
            add_plane(&mut words, quads, high);
            for (rows, word) in cells.iter_mut().zip(words) {
                rows[lane] = word.to_le_bytes();
            }
        }
    }
}

#[inline(always)]
fn pack_indexed(kind: WeightType, cells: Cells, rows: &[&[u8]; STRIP], group: &mut [u8]) {
    let (factors, words) = group.split_at_mut(2 * STRIP);
    let factors = &mut by_row_mut::<2>(factors)[0];
    let words = &mut by_row_mut::<4>(words)[..cells.count()];
    for (lane, row) in rows.iter().enumerate() {
        let read = read_indexed_group(cells, &row[..kind.file_group_bytes()]);
        factors[lane] = read.factor.to_le_bytes();
        for (rows, word) in words.iter_mut().zip(read.to_cells(cells)) {
            rows[lane] = word.to_le_bytes();
        }
    }
}

#[inline(always)]
fn add_plane(words: &mut [u32; 8], quads: [u32; 8], Plane { first_cell, bits, shift }: Plane) {
    for (round, quads) in quads.chunks_exact(bits.max(1) as usize).enumerate() {
        for (word, codes) in words[first_cell..][..bits as usize].iter_mut().zip(quads) {
            *word |= (codes >> shift & field_mask(bits)) << (round as u32 * bits);
        }
    }
}
