//! The product of F16 or BF16 weights. Each row's part of a group is [rounded to 16-bit integers](super::pairs), as the
//! inputs are. Unlike the BF16 instructions of some processors, that gives the same bits on all.

use std::marker::PhantomData;

use super::inputs::Int16Group;
use super::math::ROUNDER;
use super::pairs::{LEAST_LENGTH, LENGTH, PairCells, PairTile, WordCells, Words};
use super::tile::{Lanes, Prefetcher, Tile, first, half_of, run_tiles, tile_count};
use crate::backend::cpu::simd::{LANES, Simd, pairs};
use crate::weights::packed::{GROUP, STRIP};

/// Two neighbouring columns of a strip.
const CELL_BYTES: usize = 4 * STRIP;
/// The most tokens that pass over a group together.
const RUN_TOKENS: usize = 24;

pub trait HalfFloat: Copy {
    /// The even and the odd column of a cell.
    fn columns<S: Simd>(s: S, cell: &[u8], half: usize) -> [S::F; 2];
}

#[derive(Clone, Copy)]
pub struct F16;
impl HalfFloat for F16 {
    #[inline(always)]
    fn columns<S: Simd>(s: S, cell: &[u8], half: usize) -> [S::F; 2] {
        let start = half % 2 * 2 * LANES;
        [s.load_f16(first(&cell[start..])), s.load_f16(first(&cell[start + 2 * STRIP..]))]
    }
}

#[derive(Clone, Copy)]
pub struct Bf16;
impl HalfFloat for Bf16 {
    #[inline(always)]
    fn columns<S: Simd>(s: S, cell: &[u8], half: usize) -> [S::F; 2] {
        let both = WordCells.load(s, cell, half);
        [s.as_float(s.shift_left(both, 16)), s.as_float(s.and(both, s.splat_int(-1 << 16)))]
    }
}

/// Cells that are rounded as they are loaded.
#[derive(Clone, Copy)]
struct Rounding<S: Simd, H> {
    /// What each half's rows are multiplied by.
    inverses: [S::F; 2],
    kind: PhantomData<H>,
}

impl<S: Simd, H: HalfFloat> PairCells<S> for Rounding<S, H> {
    const BYTES: usize = CELL_BYTES;

    #[inline(always)]
    fn load(&self, s: S, cell: &[u8], half: usize) -> S::I {
        let magic = s.splat(ROUNDER);
        let inverse = self.inverses[half % 2];
        let [even, odd] = H::columns(s, cell, half);
        pairs(s, s.to_bits(s.fma(even, inverse, magic)), s.to_bits(s.fma(odd, inverse, magic)))
    }
}

#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct RoundedGroup([[[u8; 4 * LANES]; 2]; GROUP / 2]);

/// `totals += group · inputs` for each group of a strip, with its tokens' inputs.
#[inline(always)]
pub fn strip<'a, S: Simd, H: HalfFloat>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [Int16Group])>,
    totals: &mut [Lanes],
) {
    if let [total] = totals {
        for (group, inputs) in groups {
            let mut ahead = Prefetcher::in_passes(group.as_ptr_range().end, 2);
            let (form, scales) = measure::<S, H>(s, group, &mut ahead);
            let mut dots = [0; STRIP];
            let sums = Words { words: &mut dots[..], stride: STRIP };
            PairTile { s, form, cells: group, inputs: words(inputs), sums, resumes: false, ahead }.run::<2, 1>(0, 0);
            add_dots(s, &dots, scales, &inputs[0], total);
        }
        return;
    }
    let mut room: RoundedGroup = bytemuck::Zeroable::zeroed();
    for (group, inputs) in groups {
        let passes = 2 + tile_count::<S>(inputs.len(), S::TILE_TOKENS);
        let mut ahead = Prefetcher::in_passes(group.as_ptr_range().end, passes);
        let (form, scales) = measure::<S, H>(s, group, &mut ahead);
        for (cell, out) in group.chunks_exact(CELL_BYTES).zip(&mut room.0) {
            ahead.keep_pace(CELL_BYTES);
            *out = [s.to_bytes(form.load(s, cell, 0)), s.to_bytes(form.load(s, cell, 1))];
        }
        multiply_rounded(s, &room.0.as_flattened().as_flattened()[..group.len()], scales, inputs, totals, ahead);
    }
}

/// Finds how to round each row of a group, and the scales of the results.
#[inline(always)]
fn measure<S: Simd, H: HalfFloat>(s: S, group: &[u8], ahead: &mut Prefetcher) -> (Rounding<S, H>, [S::F; 2]) {
    let mut squares = [[s.splat(0.0); 2]; 2];
    for cell in group.chunks_exact(CELL_BYTES) {
        ahead.keep_pace(CELL_BYTES);
        for half in 0..2 {
            let [even, odd] = H::columns(s, cell, half);
            squares[half] = [s.fma(even, even, squares[half][0]), s.fma(odd, odd, squares[half][1])];
        }
    }
    let mut inverses = [s.splat(0.0); 2];
    let mut scales = [s.splat(0.0); 2];
    for half in 0..2 {
        let length = s.sqrt(s.add(squares[half][0], squares[half][1]));
        inverses[half] = s.zero_where_less(length, s.splat(LEAST_LENGTH), s.div(s.splat(LENGTH), length));
        scales[half] = s.div(length, s.splat(LENGTH));
    }
    (Rounding { inverses, kind: PhantomData }, scales)
}

/// Out of line, so that both types share its tiles.
#[inline(never)]
fn multiply_rounded<S: Simd>(
    s: S,
    cells: &[u8],
    scales: [S::F; 2],
    inputs: &[Int16Group],
    totals: &mut [Lanes],
    mut ahead: Prefetcher,
) {
    s.vectorize(
        #[inline(always)]
        || {
            let mut dots = [[0; STRIP]; RUN_TOKENS];
            for (inputs, totals) in inputs.chunks(RUN_TOKENS).zip(totals.chunks_mut(RUN_TOKENS)) {
                let sums = Words { words: dots.as_flattened_mut(), stride: STRIP };
                let mut tile =
                    PairTile { s, form: WordCells, cells, inputs: words(inputs), sums, resumes: false, ahead };
                run_tiles::<S, _>(inputs.len(), &mut tile);
                ahead = tile.ahead;
                for ((dots, input), total) in dots.iter().zip(inputs).zip(totals) {
                    add_dots(s, dots, scales, input, total);
                }
            }
        },
    );
}

#[inline(always)]
fn words(inputs: &[Int16Group]) -> Words<&[i32]> {
    Words { words: bytemuck::cast_slice(inputs), stride: size_of::<Int16Group>() / size_of::<i32>() }
}

#[inline(always)]
fn add_dots<S: Simd>(s: S, dots: &[i32; STRIP], scales: [S::F; 2], input: &Int16Group, total: &mut Lanes) {
    for (half, dots) in bytemuck::cast_slice(dots).iter().enumerate() {
        let scale = s.mul(scales[half], s.splat(input.scale));
        let total = half_of(total, half);
        *total = s.to_array(s.fma(s.to_float(s.load_bytes(dots)), scale, s.load(total)));
    }
}
