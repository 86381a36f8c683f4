//! The IQ1, IQ2 and IQ3 types, whose weights are indices into a codebook.
//!
//! An entry of a codebook gives a level to each of 8 columns, an *octet*, or in IQ3 to each of 4. A column's level and
//! its sign bit make a 4-bit code, and from there on these types are like any other with a table of values.
//!
//! Indices stay indices in memory, as codes would take up to 2.6 times the room. A packed group, which is always
//! whole, is an f16 factor for each row and then cells of 4 bytes for each row:
//!
//! ```text
//! scales    for each span of a block: nibble b is block b's `n`, and its scale is `factor * (2n + 1) * unit`
//! planes    for each part, and each bit of an index past the eighth: bit b of byte i is for octet i of block b
//! signs     only in IQ1, whose octets have one sign: bit i of nibble b is for octet i of block b
//! blocks    for each block:
//!   indices   for each part: byte i is the low byte for octet i
//!   signs     except in IQ1: bit 4h + i of byte j is for column 8i + 4h + j
//! ```
//! An octet is looked up in one *part*, or in IQ3 in two of 4 columns each.

use super::BLOCK;
use super::format::RowGroup;
use super::packed::GROUP_BLOCKS;

/// Octets in a block.
pub const OCTETS: usize = BLOCK / 8;
/// In all the codebooks.
pub const ENTRY_COUNT: usize = 4608;
/// The most cells that a row has in a group.
pub const MOST_CELLS: usize = 27;

/// The codebooks, one after another. The file describes an entry.
pub static ENTRIES: [u16; ENTRY_COUNT] = parse_entries(include_bytes!("../../kernels/codebooks.inc"));

/// Finds each `0x` and reads the four digits after it.
const fn parse_entries(mut text: &[u8]) -> [u16; ENTRY_COUNT] {
    let mut entries = [0; ENTRY_COUNT];
    let mut count = 0;
    while let [_, rest @ ..] = text {
        if let [b'0', b'x', a, b, c, d, ..] = *text {
            let Ok(entry) = u16::from_str_radix(digits(&[a, b, c, d]), 16) else { panic!("an entry is hexadecimal") };
            entries[count] = entry;
            count += 1;
        }
        text = rest;
    }
    assert!(count == ENTRY_COUNT);
    entries
}

const fn digits(bytes: &[u8]) -> &str {
    let Ok(digits) = str::from_utf8(bytes) else { panic!("an entry is ASCII") };
    digits
}

/// In the order of [`ENTRIES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codebook {
    Iq1,
    Iq2S,
    Iq2Xs,
    Iq2Xxs,
    Iq3S,
    Iq3Xxs,
}

impl Codebook {
    pub const ALL: [Self; 6] = [Self::Iq1, Self::Iq2S, Self::Iq2Xs, Self::Iq2Xxs, Self::Iq3S, Self::Iq3Xxs];

    /// The bits of an index past the eighth.
    #[inline(always)]
    pub const fn high_bits(self) -> usize {
        match self {
            Self::Iq1 => 3,
            Self::Iq2S => 2,
            Self::Iq2Xs | Self::Iq3S => 1,
            Self::Iq2Xxs | Self::Iq3Xxs => 0,
        }
    }

    #[inline(always)]
    pub const fn entry_count(self) -> usize {
        256 << self.high_bits()
    }

    /// Where it starts in [`ENTRIES`].
    #[inline(always)]
    pub const fn first_entry(self) -> usize {
        let mut first = 0;
        let mut earlier = 0;
        while earlier < self as usize {
            first += Self::ALL[earlier].entry_count();
            earlier += 1;
        }
        first
    }

    /// The entries that make an octet.
    #[inline(always)]
    pub const fn parts(self) -> usize {
        1 + matches!(self, Self::Iq3S | Self::Iq3Xxs) as usize
    }

    /// The bits that each level takes in an entry.
    #[inline(always)]
    pub const fn level_bits(self) -> usize {
        2 * self.parts()
    }

    /// The level that an entry gives to one of its columns.
    #[inline(always)]
    pub const fn level(self, entry: u16, column: usize) -> u8 {
        (entry >> (column * self.level_bits()) & ((1 << self.level_bits()) - 1)) as u8
    }

    /// Whether each column has a sign bit, or only each octet.
    #[inline(always)]
    pub const fn has_column_signs(self) -> bool {
        !matches!(self, Self::Iq1)
    }

    /// The value of each code, which is `level + 8 * sign`.
    pub const fn values(self) -> [i8; 16] {
        match self {
            // Eighths. The levels are -1, 0 and 1, and the sign is that of an eighth which is added to them.
            Self::Iq1 => [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
            Self::Iq2S | Self::Iq2Xs | Self::Iq2Xxs => [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
            Self::Iq3Xxs => [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62],
        }
    }

    /// A factor of every scale.
    #[inline(always)]
    pub const fn unit(self) -> f32 {
        match self {
            Self::Iq1 | Self::Iq2S | Self::Iq2Xs | Self::Iq2Xxs => 0.125,
            Self::Iq3S => 1.0,
            Self::Iq3Xxs => 0.25,
        }
    }
}

/// Where each of a packed group's cells is.
#[derive(Clone, Copy, Debug)]
pub struct Cells {
    pub codebook: Codebook,
    pub spans: usize,
}

impl Cells {
    #[inline(always)]
    pub const fn scales(self, span: usize) -> usize {
        span
    }

    #[inline(always)]
    pub const fn plane(self, part: usize, high_bit: usize) -> usize {
        self.spans + part * self.codebook.high_bits() + high_bit
    }

    #[inline(always)]
    pub const fn indices(self, block: usize, part: usize) -> usize {
        let parts = self.codebook.parts();
        let has_column_signs = self.codebook.has_column_signs();
        let first_block = self.plane(parts, 0) + !has_column_signs as usize;
        first_block + block * (parts + has_column_signs as usize) + part
    }

    #[inline(always)]
    pub const fn signs(self, block: usize) -> usize {
        let parts = self.codebook.parts();
        if self.codebook.has_column_signs() { self.indices(block, parts) } else { self.plane(parts, 0) }
    }

    #[inline(always)]
    pub const fn count(self) -> usize {
        self.indices(GROUP_BLOCKS, 0)
    }
}

#[derive(Clone, Copy, Default)]
pub struct IndexedBlock {
    /// For each span, the `n` of its scale.
    pub scales: [u8; 2],
    /// `[part][octet]`.
    pub indices: [[u16; OCTETS]; 2],
    /// For each octet, a bit for each column. In IQ1 they are all alike.
    pub signs: [u8; OCTETS],
}

/// One row's part of a group, before its indices are looked up.
#[derive(Clone, Copy, Default)]
pub struct IndexedGroup {
    pub factor: u16,
    pub blocks: [IndexedBlock; GROUP_BLOCKS],
}

impl IndexedGroup {
    pub fn look_up(&self, Cells { codebook, spans }: Cells) -> RowGroup {
        let entries = &ENTRIES[codebook.first_entry()..];
        let part_columns = 8 / codebook.parts();
        let mut out = RowGroup::ZERO;
        out.halves[0] = self.factor;
        for ((block, multipliers), codes) in self.blocks.iter().zip(out.bytes.chunks_mut(spans)).zip(&mut out.codes) {
            for (multiplier, n) in multipliers.iter_mut().zip(block.scales) {
                *multiplier = 2 * n + 1;
            }
            for (octet, codes) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                for (column, code) in codes.iter_mut().enumerate() {
                    let entry = entries[usize::from(block.indices[column / part_columns][octet])];
                    *code = codebook.level(entry, column % part_columns) | (block.signs[octet] >> column & 1) << 3;
                }
            }
        }
        out
    }

    /// The row's word for each cell.
    #[inline(always)]
    pub fn to_cells(self, cells: Cells) -> [u32; MOST_CELLS] {
        let codebook = cells.codebook;
        let mut words = [0; MOST_CELLS];
        for (at, block) in self.blocks.iter().enumerate() {
            for span in 0..cells.spans {
                words[cells.scales(span)] |= u32::from(block.scales[span]) << (4 * at);
            }
            for part in 0..codebook.parts() {
                words[cells.indices(at, part)] = u32::from_le_bytes(block.indices[part].map(|index| index as u8));
                let high = u32::from_le_bytes(block.indices[part].map(|index| (index >> 8) as u8));
                for bit in 0..codebook.high_bits() {
                    words[cells.plane(part, bit)] |= (high >> bit & 0x0101_0101) << at;
                }
            }
            let signs = transpose_signs(u32::from_le_bytes(block.signs));
            words[cells.signs(at)] |= if codebook.has_column_signs() { signs } else { (signs & 15) << (4 * at) };
        }
        words
    }

    /// `word` gives the row's word for a cell.
    pub fn from_cells(cells: Cells, factor: u16, word: impl Fn(usize) -> u32) -> Self {
        let codebook = cells.codebook;
        let nibble = |cell: usize, at: usize| word(cell) >> (4 * at) & 15;
        let mut out = Self { factor, ..Self::default() };
        for (at, block) in out.blocks.iter_mut().enumerate() {
            for span in 0..cells.spans {
                block.scales[span] = nibble(cells.scales(span), at) as u8;
            }
            for part in 0..codebook.parts() {
                block.indices[part] = word(cells.indices(at, part)).to_le_bytes().map(u16::from);
                for bit in 0..codebook.high_bits() {
                    for (index, plane) in block.indices[part].iter_mut().zip(word(cells.plane(part, bit)).to_le_bytes())
                    {
                        *index |= u16::from(plane >> at & 1) << (8 + bit);
                    }
                }
            }
            let cell = cells.signs(at);
            let signs = if codebook.has_column_signs() { word(cell) } else { nibble(cell, at) * 0x1111_1111 };
            block.signs = transpose_signs(signs).to_le_bytes();
        }
        out
    }
}

/// Exchanges bit `4h + j` of byte `i` with bit `4h + i` of byte `j`, between the order of columns and that of a cell.
#[inline(always)]
fn transpose_signs(signs: u32) -> u32 {
    let exchange = |bits: u32, lower: u32, distance: u32| {
        let differing = (bits ^ bits >> distance) & lower;
        bits ^ differing ^ differing << distance
    };
    exchange(exchange(signs, 0x00aa_00aa, 7), 0x0000_cccc, 14)
}
