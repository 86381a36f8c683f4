//! A product's input rows, rounded to the form that its weights ask for.
//!
//! Blocks lie as `[group][row][block]`, so that a register tile finds its rows side by side.

use bytemuck::{Pod, Zeroable};

use super::math::quantize;
use crate::backend::cpu::simd::Simd;
use crate::weights::BLOCK;
use crate::weights::packed::GROUP_BLOCKS;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int8Block {
    pub codes: [u8; BLOCK],
    pub scale: f32,
    /// -128 times the sum of the codes: what a bias of 128 in the weights adds to a dot product, negated.
    pub offset: i32,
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
    let (scale, sum) = quantize(s, values, &mut out.codes);
    (out.scale, out.offset) = (scale, sum.wrapping_mul(-128));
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
