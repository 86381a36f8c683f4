//! Exact products of 16-bit integers, two to a lane, which processors multiply twice as fast as floats.
//!
//! Values are rounded as vectors of length [`LENGTH`], so that no dot product of two of them overflows.

use super::math::{sum_of_squares, vectors};
use super::tile::{Prefetcher, Tile, first, half_of};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::weights::packed::STRIP;

pub const LENGTH: f32 = 32767.0;
/// A shorter vector is rounded to zeros.
pub const LEAST_LENGTH: f32 = 1e-15;

/// Rounds whole vectors of values to 16 bits, and returns their scale.
#[inline(always)]
pub fn round_to_16_bits<S: Simd>(s: S, values: &[f32], codes: &mut [i16]) -> f32 {
    let length = sum_of_squares(s, values).sqrt();
    let inverse = s.splat(if length < LEAST_LENGTH { 0.0 } else { LENGTH / length });
    for (x, codes) in vectors(values).iter().zip(codes.as_chunks_mut::<LANES>().0) {
        *codes = s.to_i16(s.round(s.mul(s.load(x), inverse)));
    }
    length / LENGTH
}

/// How a cell stores a pair of elements for each of 32 lanes.
pub trait PairCells<S: Simd>: Copy {
    const BYTES: usize;

    fn load(&self, s: S, cell: &[u8], half: usize) -> S::I;
}

#[derive(Clone, Copy)]
pub struct WordCells;
impl<S: Simd> PairCells<S> for WordCells {
    const BYTES: usize = 8 * LANES;

    #[inline(always)]
    fn load(&self, s: S, cell: &[u8], half: usize) -> S::I {
        s.load_bytes(first(&cell[half % 2 * 4 * LANES..]))
    }
}

#[derive(Clone, Copy)]
pub struct ByteCells;
impl<S: Simd> PairCells<S> for ByteCells {
    const BYTES: usize = 4 * LANES;

    #[inline(always)]
    fn load(&self, s: S, cell: &[u8], half: usize) -> S::I {
        s.load_i8_pairs(first(&cell[half % 2 * 2 * LANES..]))
    }
}

/// A row of 32-bit words for each token.
pub struct Words<T> {
    pub words: T,
    pub stride: usize,
}

/// Cells times each token's pairs, into 32 sums for each token.
pub struct PairTile<'a, S, C> {
    pub s: S,
    pub form: C,
    pub cells: &'a [u8],
    pub inputs: Words<&'a [i32]>,
    /// Its stride is a multiple of 32.
    pub sums: Words<&'a mut [i32]>,
    /// Whether the sums go on from what they hold.
    pub resumes: bool,
    pub ahead: Prefetcher,
}

impl<S: Simd, C: PairCells<S>> Tile for PairTile<'_, S, C> {
    const TOKENS: usize = S::TILE_TOKENS;

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        let s = self.s;
        let form = self.form;
        let stride = self.sums.stride / STRIP;
        let out = &mut self.sums.words.as_chunks_mut::<STRIP>().0[token * stride..][..=(TOKENS - 1) * stride];
        let mut sums = [[s.splat_int(0); HALVES]; TOKENS];
        if self.resumes {
            for t in 0..TOKENS {
                for h in 0..HALVES {
                    sums[t][h] = s.load_bytes(bytemuck::must_cast_ref(half_of(&mut out[t * stride], half + h)));
                }
            }
        }
        let count = self.cells.len() / C::BYTES;
        let mut rows: [&[i32]; TOKENS] = [&[]; TOKENS];
        for t in 0..TOKENS {
            rows[t] = &self.inputs.words[(token + t) * self.inputs.stride..][..count];
        }
        let mut ahead = self.ahead;
        for (index, cell) in (0..count).zip(self.cells.chunks_exact(C::BYTES)) {
            ahead.keep_pace(C::BYTES);
            let mut loaded = [s.splat_int(0); HALVES];
            for h in 0..HALVES {
                loaded[h] = form.load(s, cell, half + h);
            }
            for t in 0..TOKENS {
                let input = s.splat_int(rows[t][index]);
                for h in 0..HALVES {
                    sums[t][h] = s.pin(s.dot_pairs(sums[t][h], loaded[h], input));
                }
            }
        }
        self.ahead = ahead;
        for t in 0..TOKENS {
            for h in 0..HALVES {
                *bytemuck::must_cast_mut(half_of(&mut out[t * stride], half + h)) = s.to_bytes(sums[t][h]);
            }
        }
    }
}
