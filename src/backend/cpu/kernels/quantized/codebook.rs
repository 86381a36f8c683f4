//! The weights of the codebook types, as the tiles read them.
//!
//! With AVX-512 VBMI, 64 indices at a time are looked up in registers. Other processors load one entry at a time.

use std::cell::Cell;

use super::packed::biased_table;
use super::{CELL_BYTES, Cost, Weights, as_multiplier, cell, multiply_groups};
use crate::backend::cpu::kernels::inputs::Int8Group;
use crate::backend::cpu::kernels::tile::Lanes;
use crate::backend::cpu::simd::{GATHER_ENTRIES, IndexPairs, LANES, Simd};
use crate::weights::codebook::{Cells, Codebook, ENTRIES, ENTRY_COUNT};
use crate::weights::packed::{GROUP_BLOCKS, STRIP, field_mask};
use crate::weights::{Format, WeightType};

/// As [`super::strip`].
#[inline(always)]
pub fn strip<'a, S: Simd, const KIND: usize>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [Int8Group])>,
    totals: &mut [Lanes],
) {
    #[cfg(target_arch = "x86_64")]
    if const { S::MAY_HAVE_VBMI }
        && let Some(vbmi) = s.vbmi()
    {
        return vbmi.vectorize(
            #[inline(always)]
            || multiply_groups(s, groups, totals, |bytes| Indexed { group: Group::<KIND>::new(bytes), lookup: vbmi }),
        );
    }
    multiply_groups(s, groups, totals, |bytes| Indexed { group: Group::<KIND>::new(bytes), lookup: Loads });
}

/// A way to turn a block's indices and signs into codes that count from the middle. Its items are as in [`Weights`].
trait Lookup: Copy {
    type Block;
    const IS_READ_BY_LANE: bool;

    fn block<S: Simd, const KIND: usize>(self, s: S, group: &Group<KIND>, block: usize) -> Self::Block;
    fn codes<S: Simd, const KIND: usize>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I;
}

struct Indexed<'a, const KIND: usize, L> {
    group: Group<'a, KIND>,
    lookup: L,
}

impl<const KIND: usize, L: Lookup> Weights for Indexed<'_, KIND, L> {
    type Block = L::Block;

    const BITS: u32 = Group::<KIND>::FORMAT.value_bits();
    const SPANS: usize = Group::<KIND>::FORMAT.spans;
    const HAS_MINIMUM: bool = false;
    const HAS_INTEGER_SCALES: bool = true;
    const COST: Cost = Cost::Codebook;
    const IS_READ_BY_LANE: bool = L::IS_READ_BY_LANE;

    #[inline(always)]
    fn blocks(&self) -> usize {
        GROUP_BLOCKS
    }

    #[inline(always)]
    fn block<S: Simd>(&self, s: S, block: usize) -> L::Block {
        self.lookup.block(s, &self.group, block)
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &L::Block, quad: usize, half: usize) -> S::I {
        L::codes::<S, KIND>(s, block, quad, half)
    }

    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, _block: usize, _field: usize, half: usize) -> S::F {
        s.mul(s.load_f16(&self.group.factors[half % 2]), s.splat(Group::<KIND>::CODEBOOK.unit()))
    }

    #[inline(always)]
    fn multiplier<S: Simd>(&self, s: S, span: usize, half: usize) -> S::I {
        let n = self.group.nibble(s, Group::<KIND>::CELLS.scales(span % Self::SPANS), span / Self::SPANS, half);
        as_multiplier::<S, Self>(s, s.or(s.add_int(n, n), s.splat_int(1)))
    }

    fn minimums<S: Simd>(&self, _: S, _pair: usize, _half: usize) -> S::I {
        unreachable!("these types have no minimums")
    }
}

struct Group<'a, const KIND: usize> {
    factors: &'a [[u8; 2 * LANES]],
    cells: &'a [u8],
}

impl<'a, const KIND: usize> Group<'a, KIND> {
    /// The compiler also evaluates these constants for the types without a codebook, which never use them.
    const TYPE: WeightType =
        if WeightType::ALL[KIND].codebook_cells().is_some() { WeightType::ALL[KIND] } else { WeightType::Iq1S };
    const FORMAT: Format = Self::TYPE.format().unwrap();
    const CELLS: Cells = Self::TYPE.codebook_cells().unwrap();
    const CODEBOOK: Codebook = Self::CELLS.codebook;
    const FIRST_ENTRY: usize = Self::CODEBOOK.first_entry();
    /// What a tile gets for each `level + 8 * sign`.
    const CODES: [u8; 16] = biased_table(Self::FORMAT);

    #[inline(always)]
    fn new(group: &'a [u8]) -> Self {
        let (factors, cells) = group.split_at(2 * STRIP);
        Self { factors: factors.as_chunks().0, cells: &cells[..const { Self::CELLS.count() * CELL_BYTES }] }
    }

    #[inline(always)]
    fn cell<S: Simd>(&self, s: S, index: usize, half: usize) -> S::I {
        cell(s, self.cells, index, half)
    }

    /// A block's nibble of a cell.
    #[inline(always)]
    fn nibble<S: Simd>(&self, s: S, index: usize, block: usize, half: usize) -> S::I {
        s.and(s.shift_right(self.cell(s, index, half), 4 * block as u32), s.splat_int(15))
    }

    /// Bit `4h + i` of byte `j` is the sign of column `8i + 4h + j`.
    #[inline(always)]
    fn signs<S: Simd>(&self, s: S, block: usize, half: usize) -> S::I {
        if const { Self::CODEBOOK.has_column_signs() } {
            return self.cell(s, Self::CELLS.signs(block), half);
        }
        let mut signs = self.nibble(s, Self::CELLS.signs(block), block, half);
        for distance in [4, 8, 16] {
            signs = s.or(signs, s.shift_left(signs, distance));
        }
        signs
    }
}

/// Each entry with its levels where an octet's word has them: columns `j` and `4 + j` in the nibbles of byte `j`.
/// Zeros follow, so that a whole table for a gather starts at each codebook.
static SPREAD_ENTRIES: [u32; ENTRY_COUNT + GATHER_ENTRIES] = {
    let mut words = [0; _];
    let mut at = 0;
    let mut book = 0;
    while book < Codebook::ALL.len() {
        let codebook = Codebook::ALL[book];
        let end = at + codebook.entry_count();
        while at < end {
            let mut column = 0;
            while column < 8 / codebook.parts() {
                words[at] |= (codebook.level(ENTRIES[at], column) as u32) << (column % 4 * 8 + column / 4 * 4);
                column += 1;
            }
            at += 1;
        }
        book += 1;
    }
    words
};

#[derive(Clone, Copy)]
struct Loads;

/// A block before its lookups. Each array is by half of the strip.
struct Indices {
    /// `[part][octet % 2]`.
    pairs: [[[IndexPairs; 2]; 2]; 2],
    signs: [[u8; 4 * LANES]; 2],
    /// Where an entry has both quads of an octet, the first leaves the codes of both here. Left to itself, the compiler
    /// gathers them twice, and on Zen 5 with AVX2 one token then takes 1.5 times as long.
    last_octet: [Cell<[u8; 4 * LANES]>; 2],
}

impl Indices {
    #[inline(always)]
    fn levels<S: Simd, const KIND: usize>(&self, s: S, part: usize, octet: usize, half: usize) -> S::I {
        let entries = SPREAD_ENTRIES[Group::<KIND>::FIRST_ENTRY..].first_chunk().expect("the entries are padded");
        self.pairs[half][part][octet % 2].gather(s, entries, octet / 2)
    }
}

impl Lookup for Loads {
    type Block = Indices;
    const IS_READ_BY_LANE: bool = true;

    #[inline(always)]
    fn block<S: Simd, const KIND: usize>(self, s: S, group: &Group<KIND>, block: usize) -> Indices {
        let mut out = Indices {
            pairs: [[[IndexPairs::ZERO; _]; _]; _],
            signs: [[0; _]; _],
            last_octet: [const { Cell::new([0; _]) }; _],
        };
        for half in 0..2 {
            for part in 0..Group::<KIND>::CODEBOOK.parts() {
                let [even, odd] = index_pairs(s, group, block, part, half);
                out.pairs[half][part] = [IndexPairs::new(s, even), IndexPairs::new(s, odd)];
            }
            out.signs[half] = s.to_bytes(group.signs(s, block, half));
        }
        out
    }

    #[inline(always)]
    fn codes<S: Simd, const KIND: usize>(s: S, block: &Indices, quad: usize, half: usize) -> S::I {
        let codebook = Group::<KIND>::CODEBOOK;
        let octet = quad / 2;
        let half = half % 2;
        let part = quad % codebook.parts();
        let signs = s.shift_left(s.load_bytes(&block.signs[half]), 3 - octet as u32);
        let codes = if codebook.parts() == 2 {
            let signs = s.and(s.shift_right(signs, 4 * part as u32), s.splat_int(0x0808_0808));
            s.or(block.levels::<S, KIND>(s, part, octet, half), signs)
        } else if quad.is_multiple_of(2) {
            let signs = s.and(signs, s.splat_int(0x8888_8888_u32 as i32));
            let both = s.or(block.levels::<S, KIND>(s, part, octet, half), signs);
            block.last_octet[half].set(s.to_bytes(both));
            s.and(both, s.splat_int(field_mask(4) as i32))
        } else {
            let both = s.load_bytes(&block.last_octet[half].get());
            s.and(s.shift_right(both, 4), s.splat_int(field_mask(4) as i32))
        };
        s.look_up(&Group::<KIND>::CODES, codes)
    }
}

/// A part's whole indices, as pairs of 16 bits: those of octets 0 and 2, and those of 1 and 3.
#[inline(always)]
fn index_pairs<S: Simd, const KIND: usize>(
    s: S,
    group: &Group<KIND>,
    block: usize,
    part: usize,
    half: usize,
) -> [S::I; 2] {
    let cells = Group::<KIND>::CELLS;
    let low = group.cell(s, cells.indices(block, part), half);
    let mut high = s.splat_int(0);
    for bit in 0..cells.codebook.high_bits() {
        let plane = s.shift_right(group.cell(s, cells.plane(part, bit), half), block as u32);
        high = s.or(high, s.shift_left(s.and(plane, s.splat_int(field_mask(1) as i32)), bit as u32));
    }
    zip_bytes(s, low, high)
}

/// Joins each byte of `low` with that of `high` into 16 bits: bytes 0 and 2 of each lane, and bytes 1 and 3.
#[inline(always)]
fn zip_bytes<S: Simd>(s: S, low: S::I, high: S::I) -> [S::I; 2] {
    let even_bytes = s.splat_int(0x00ff_00ff);
    let odd_bytes = s.splat_int(!0x00ff_00ff);
    [
        s.or(s.and(low, even_bytes), s.and(s.shift_left(high, 8), odd_bytes)),
        s.or(s.and(s.shift_right(low, 8), even_bytes), s.and(high, odd_bytes)),
    ]
}

#[cfg(target_arch = "x86_64")]
mod in_registers {
    use std::arch::x86_64::__m512i;

    use super::*;
    use crate::backend::cpu::kernels::quantized::{BLOCK_BYTES, store_cell};
    use crate::backend::cpu::simd::Vbmi;
    use crate::weights::codebook::OCTETS;

    #[repr(align(64))]
    struct Aligned<T>(T);

    /// The low bytes of all entries, and then the high ones.
    static ENTRY_BYTES: Aligned<[[u8; ENTRY_COUNT]; 2]> = {
        let mut bytes = [[0; ENTRY_COUNT]; 2];
        let mut at = 0;
        while at < ENTRY_COUNT {
            [bytes[0][at], bytes[1][at]] = ENTRIES[at].to_le_bytes();
            at += 1;
        }
        Aligned(bytes)
    };

    /// The code for each 6 bits, of which only a level's and bit 3, the sign, count.
    const fn wide_table(codebook: Codebook, codes: [u8; 16]) -> [u8; 64] {
        let mut table = [0; 64];
        let mut at = 0;
        while at < table.len() {
            table[at] = codes[at & (((1 << codebook.level_bits()) - 1) | 8)];
            at += 1;
        }
        table
    }

    impl Lookup for Vbmi {
        type Block = [u8; BLOCK_BYTES];
        const IS_READ_BY_LANE: bool = false;

        #[inline(always)]
        fn codes<S: Simd, const KIND: usize>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I {
            cell(s, block, quad, half)
        }

        #[inline(always)]
        fn block<S: Simd, const KIND: usize>(self, _: S, group: &Group<KIND>, block: usize) -> [u8; BLOCK_BYTES] {
            let s = self.base();
            let codebook = Group::<KIND>::CODEBOOK;
            let table = const { &wide_table(Group::<KIND>::CODEBOOK, Group::<KIND>::CODES) };
            let mut out = [0; BLOCK_BYTES];
            for part in 0..codebook.parts() {
                let [low, high] = [entry_bytes(self, group, block, part, 0), entry_bytes(self, group, block, part, 1)];
                for half in 0..2 {
                    let entries = zip_bytes(s, low[half], high[half]);
                    let signs = group.signs(s, block, half);
                    for octet in 0..OCTETS {
                        // The quads of this part's entries.
                        for within in 0..2 / codebook.parts() {
                            let quad = part + within;
                            let step = codebook.level_bits() as u8;
                            let start = (16 * (octet / 2) + 8 * within) as u8;
                            let starts = [start, start + step, start + 2 * step, start + 3 * step];
                            let levels = self.windows(entries[octet % 2], starts);
                            let signs = if quad == 0 {
                                s.shift_left(signs, 3 - octet as u32)
                            } else {
                                s.shift_right(signs, 1 + octet as u32)
                            };
                            let codes = self.look_up_64(table, self.choose_bits(0x0808_0808, levels, signs));
                            store_cell(s, &mut out, 2 * octet + quad, half, codes);
                        }
                    }
                }
            }
            out
        }
    }

    /// One byte of the entry for each index of a block's part. The strip's halves share each load of the codebook.
    #[inline(always)]
    fn entry_bytes<const KIND: usize>(
        vbmi: Vbmi,
        group: &Group<KIND>,
        block: usize,
        part: usize,
        byte: usize,
    ) -> [__m512i; 2] {
        let s = vbmi.base();
        let cells = Group::<KIND>::CELLS;
        let codebook = Group::<KIND>::CODEBOOK;
        let pages = ENTRY_BYTES.0[byte][Group::<KIND>::FIRST_ENTRY..].as_chunks().0;
        let mut found = [[s.splat_int(0); 2]; 8];
        for page in 0..1 << codebook.high_bits() {
            for half in 0..2 {
                found[page][half] = vbmi.look_up_256(&pages[page], group.cell(s, cells.indices(block, part), half));
            }
        }
        // Each high bit of the indices halves the pages that remain.
        for bit in 0..codebook.high_bits() {
            for page in 0..1 << (codebook.high_bits() - 1 - bit) {
                for half in 0..2 {
                    let plane = group.cell(s, cells.plane(part, bit), half);
                    found[page][half] =
                        vbmi.choose_bytes(plane, block, found[2 * page][half], found[2 * page + 1][half]);
                }
            }
        }
        found[0]
    }
}
