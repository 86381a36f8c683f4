//! A product's input rows, rounded to the form that its weights ask for.
//!
//! Blocks lie as `[group][row][block]`, so that a register tile finds its rows side by side.

use bytemuck::{Pod, Zeroable};

use super::math::{quantizing_scale, vectors};
use crate::backend::cpu::simd::Simd;
use crate::weights::BLOCK;
use crate::weights::packed::GROUP_BLOCKS;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [u8; BLOCK],
    pub scale: f32,
    /// -128 times the sum of the codes, which cancels a bias of 128 in the weights: for the block, then each half.
    offsets: [i32; 3],
    /// The scale times the sum of the codes.
    sum: f32,
}

impl Int8Block {
    /// For one of `spans` equal parts of the block.
    #[inline(always)]
    pub fn offset(&self, spans: usize, span: usize) -> i32 {
        self.offsets[spans - 1 + span]
    }

    #[inline(always)]
    pub fn sum(&self, spans: usize, span: usize) -> f32 {
        if spans == 1 { self.sum } else { self.scale * (self.offset(spans, span) / -128) as f32 }
    }
}

/// f32 values; or, for a bf16 instruction, 16 pairs in the first half.
pub type FloatBlock = [f32; BLOCK];

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub rows: usize,
    pub int8: &'a [Int8Block],
    pub f32: &'a [FloatBlock],
    pub bf16: &'a [FloatBlock],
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
pub fn round_with_scale<S: Simd>(s: S, values: &FloatBlock, (scale, inverse): (f32, S::F), out: &mut Int8Block) {
    let mut halves = [s.splat_int(0); 2];
    for (half, (values, codes)) in halves.iter_mut().zip(vectors(values).iter().zip(out.codes.as_chunks_mut().0)) {
        *half = s.round(s.mul(s.load(values), inverse));
        *codes = s.to_i8(*half);
    }
    // Each half's sum fits in 16 bits, so one reduction gives both.
    let both = s.sum_int(s.add_int(halves[0], s.shift_left(halves[1], 16)));
    let low = i32::from(both as i16);
    let high = both.wrapping_sub(low) >> 16;
    (out.scale, out.offsets, out.sum) =
        (scale, [low + high, low, high].map(|sum| -128 * sum), scale * (low + high) as f32);
}

#[inline(always)]
pub fn round_to_bf16<S: Simd>(s: S, values: &FloatBlock, out: &mut FloatBlock) {
    let mut rounded = [0u32; BLOCK];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        let bits = value.to_bits();
        *rounded = if value.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 };
    }
    if s.has_bf16() {
        for (out, bits) in bytemuck::cast_slice_mut::<_, u16>(out).iter_mut().zip(rounded) {
            *out = bits as u16;
        }
    } else {
        for (out, bits) in out.iter_mut().zip(rounded) {
            *out = f32::from_bits(bits << 16);
        }
    }
}
