//! The integer product of one group of quantized weights. A weight type is a small decoder; the tile is shared.

use std::marker::PhantomData;

use super::inputs::Int8Block;
use super::tile::{Ahead, Lanes, Tile, add_parts, first};
use crate::backend::cpu::simd::Simd;
use crate::weights::WeightType;
use crate::weights::packed::{GROUP_BLOCKS, STRIP};

pub trait Decoder {
    const KIND: WeightType;
    /// A code has this many bits, and stands for `code - 2^(BITS - 1)`.
    const BITS: u32;

    /// The codes of columns `4 * cell..4 * cell + 4`, for one half of a block.
    fn codes<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I;
}

#[inline(always)]
fn stored_cell<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I {
    s.load_bytes(first(&block[cell * 128 + half % 2 * 64..]))
}

pub struct Q8_0;
impl Decoder for Q8_0 {
    const KIND: WeightType = WeightType::Q8_0;
    const BITS: u32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I {
        stored_cell(s, block, cell, half)
    }
}

pub struct Q4_0;
impl Decoder for Q4_0 {
    const KIND: WeightType = WeightType::Q4_0;
    const BITS: u32 = 4;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I {
        s.and(s.shift_right(stored_cell(s, block, cell % 4, half), cell as u32 / 4 * 4), s.splat_int(0x0f0f_0f0f))
    }
}

pub struct QuantizedTile<'a, S, D> {
    pub s: S,
    pub group: &'a [u8],
    pub inputs: &'a [[Int8Block; GROUP_BLOCKS]],
    pub totals: &'a mut [Lanes],
    pub ahead: Ahead,
    pub decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Tile for QuantizedTile<'_, S, D> {
    const TOKENS: usize = S::QUANTIZED_TOKENS;

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        let s = self.s;
        let blocks = (self.group.len() / (STRIP * D::KIND.block_bytes())).min(GROUP_BLOCKS);
        let (scales, codes) = self.group.split_at(blocks * STRIP * D::KIND.scale_bytes());
        let inputs = &self.inputs[token..][..TOKENS];
        let mut parts = [[s.splat(0.0); HALVES]; TOKENS];
        let stored = scales.as_chunks::<64>().0.iter().zip(codes.chunks_exact(STRIP * D::KIND.code_bytes()));
        for (block, (scales, codes)) in (0..blocks).zip(stored) {
            self.ahead.keep_pace(STRIP * D::KIND.block_bytes());
            let mut offsets = [s.splat_int(0); TOKENS];
            let mut sums = [[s.splat_int(0); HALVES]; TOKENS];
            for t in 0..TOKENS {
                offsets[t] = s.splat_int(inputs[t][block].offset >> (8 - D::BITS));
                sums[t] = [s.dot_start(D::BITS, offsets[t]); HALVES];
            }
            for cell in 0..8 {
                let mut weights = [s.splat_int(0); HALVES];
                for h in 0..HALVES {
                    weights[h] = D::codes(s, codes, cell, half + h);
                }
                for t in 0..TOKENS {
                    let four = s.splat_int(i32::from_ne_bytes(*first(&inputs[t][block].codes[4 * cell..])));
                    for h in 0..HALVES {
                        sums[t][h] = s.dot(D::BITS, sums[t][h], weights[h], four);
                    }
                }
            }
            for h in 0..HALVES {
                let scale = s.load_f16(first(&scales[(half + h) % 2 * 32..]));
                for t in 0..TOKENS {
                    let dot = s.to_float(s.dot_end(D::BITS, sums[t][h], offsets[t]));
                    parts[t][h] = s.fma(dot, s.mul(scale, s.splat(inputs[t][block].scale)), parts[t][h]);
                }
            }
        }
        add_parts(s, &parts, half, &mut self.totals[token..]);
    }
}
