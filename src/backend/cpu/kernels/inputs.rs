//! A product's input rows, rounded to the form that its weights ask for.
//!
//! Blocks lie as `[group][row][block]`, so that a register tile finds its rows side by side.

use bytemuck::{Pod, Zeroable};

use super::math::{quantizing_scale, vectors};
use super::pairs::round_to_16_bits;
use crate::backend::cpu::simd::{Simd, pair};
use crate::weights::BLOCK;
use crate::weights::packed::{GROUP, GROUP_BLOCKS};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [u8; BLOCK],
    /// Its own, or its group's.
    pub scale: f32,
    /// What cancels the bias of weights of [`offset_bits`]: for the block, then for each half.
    offsets: [i32; 3],
    /// With a scale of its own: that times the sum of the codes, as the bits of a float. With its group's: a pair of
    /// the sum and the next block's, in even blocks.
    sum: i32,
    /// A pair of the sums of the halves.
    half_sums: i32,
}

/// The widest codes whose bias a span's offset can cancel. Where dots sum in 16 bits, an offset is a pair too.
pub const fn offset_bits<S: Simd>(spans: usize) -> u32 {
    if S::SUMS_IN_16_BITS { 4 + spans as u32 } else { 8 }
}

impl Int8Block {
    /// For one of `spans` equal parts of the block.
    #[inline(always)]
    pub fn offset(&self, spans: usize, span: usize) -> i32 {
        self.offsets[spans - 1 + span]
    }

    #[inline(always)]
    pub fn scaled_sum(&self) -> f32 {
        f32::from_bits(self.sum as u32)
    }
}

pub type Int8Group = [Int8Block; GROUP_BLOCKS];

/// The sums of the codes in spans `2 * pair` and the next, of a group that has one scale.
#[inline(always)]
pub fn span_sums(group: &Int8Group, spans: usize, pair: usize) -> i32 {
    if spans == 1 { group[2 * pair].sum } else { group[pair].half_sums }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int16Group {
    pub codes: [i16; GROUP],
    pub scale: f32,
}

pub type FloatBlock = [f32; BLOCK];

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub rows: usize,
    /// In either 8-bit form.
    pub int8: &'a [Int8Block],
    pub f32: &'a [FloatBlock],
    /// `[group][row]`.
    pub int16: &'a [Int16Group],
}

pub fn block_index(rows: usize, row: usize, block: usize) -> usize {
    (block / GROUP_BLOCKS * rows + row) * GROUP_BLOCKS + block % GROUP_BLOCKS
}

#[inline(always)]
pub fn round_to_int8<S: Simd>(s: S, values: &FloatBlock, out: &mut Int8Block) {
    round_with_scale(s, values, quantizing_scale(s, values), out);
}

/// The second half of [`round_to_int8`].
#[inline(always)]
pub fn round_with_scale<S: Simd>(s: S, values: &FloatBlock, scale: (f32, S::F), out: &mut Int8Block) {
    let sum = round_codes(s, values, scale, out);
    out.sum = (out.scale * sum as f32).to_bits() as i32;
}

/// Rounds a group with one scale.
#[inline(always)]
pub fn round_group<S: Simd>(s: S, values: &[FloatBlock; GROUP_BLOCKS], out: &mut Int8Group) {
    let scale = quantizing_scale(s, values.as_flattened());
    for (values, out) in values.chunks_exact(2).zip(out.chunks_exact_mut(2)) {
        let sums = [round_codes(s, &values[0], scale, &mut out[0]), round_codes(s, &values[1], scale, &mut out[1])];
        out[0].sum = pair(sums[0], sums[1]);
    }
}

/// Fills in all but `sum`, and returns the sum of the codes.
#[inline(always)]
fn round_codes<S: Simd>(s: S, values: &FloatBlock, (scale, inverse): (f32, S::F), out: &mut Int8Block) -> i32 {
    let mut halves = [s.splat_int(0); 2];
    for (half, (values, codes)) in halves.iter_mut().zip(vectors(values).iter().zip(out.codes.as_chunks_mut().0)) {
        *half = s.round(s.mul(s.load(values), inverse));
        *codes = s.to_i8(*half);
    }
    // Each half's sum fits in 16 bits, so one reduction gives both.
    let both = s.add_int(halves[0], s.shift_left(halves[1], 16));
    let split = |both: i32| {
        let low = i32::from(both as i16);
        [low, both.wrapping_sub(low) >> 16]
    };
    let [low, high] = split(s.sum_int(both));
    let zero = |spans: usize| 1 << (offset_bits::<S>(spans) - 1);
    out.offsets = if S::SUMS_IN_16_BITS {
        let first_of_quads = s.load_bytes(&bytemuck::cast([[-1i32, -1, 0, 0]; 4]));
        let [low_first, high_first] = split(s.sum_int(s.and(both, first_of_quads)));
        let offset = |spans: usize, sum: i32, first: i32| pair(-zero(spans) * first, -zero(spans) * (sum - first));
        [offset(1, low + high, low_first + high_first), offset(2, low, low_first), offset(2, high, high_first)]
    } else {
        [-zero(1) * (low + high), -zero(2) * low, -zero(2) * high]
    };
    out.scale = scale;
    out.half_sums = pair(low, high);
    low + high
}

/// Rounds a group, of which the last in a row may have fewer blocks.
#[inline(always)]
pub fn round_to_int16<S: Simd>(s: S, values: &[FloatBlock], out: &mut Int16Group) {
    out.scale = round_to_16_bits(s, values.as_flattened(), &mut out.codes);
}
