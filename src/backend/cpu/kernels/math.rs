//! Element-wise functions and sums across a row. Rows are padded with zeros to a multiple of 16.

use crate::backend::cpu::simd::{LANES, Simd};
use crate::model::Activation;
use crate::weights::BLOCK;

#[inline(always)]
pub fn vectors(row: &[f32]) -> &[[f32; LANES]] {
    row.as_chunks().0
}

#[inline(always)]
pub fn vectors_mut(row: &mut [f32]) -> &mut [[f32; LANES]] {
    row.as_chunks_mut().0
}

/// Adding this, 1.5 × 2²³, rounds to an integer and leaves it in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Below this, [`exp`] gives 0.
pub const LEAST_EXPONENT: f32 = -60.0;

#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    exp_of_negative(s, s.min(s.splat(60.0), x))
}

/// [`exp`], without its upper limit.
#[inline(always)]
pub fn exp_of_negative<S: Simd>(s: S, x: S::F) -> S::F {
    let limit = s.splat(LEAST_EXPONENT);
    // Clamping below as well keeps the lanes that end as zero clear of subnormals, which are slow.
    s.zero_where_less(x, limit, exp_in_range(s, s.max(limit, x)))
}

#[inline(always)]
fn exp_in_range<S: Simd>(s: S, x: S::F) -> S::F {
    let magic = s.splat(ROUNDER);
    let shifted = s.fma(x, s.splat(std::f32::consts::LOG2_E), magic);
    let n = s.sub(shifted, magic);
    let r = s.fma(n, s.splat(2.121_944_4e-4), s.fma(n, s.splat(-355.0 / 512.0), x));
    let mut series = s.splat(1.0 / 720.0);
    series = s.fma(series, r, s.splat(1.0 / 120.0));
    series = s.fma(series, r, s.splat(1.0 / 24.0));
    series = s.fma(series, r, s.splat(1.0 / 6.0));
    series = s.fma(series, r, s.splat(0.5));
    series = s.fma(series, r, s.splat(1.0));
    series = s.fma(series, r, s.splat(1.0));
    s.mul(series, s.as_float(s.add_int(s.shift_left(s.to_bits(shifted), 23), s.to_bits(s.splat(1.0)))))
}

/// `gate = activation(gate) * up`.
#[inline(always)]
pub fn gate<S: Simd>(s: S, activation: Activation, gate: &mut [f32], up: &[f32]) {
    for (gate, up) in vectors_mut(gate).iter_mut().zip(vectors(up)) {
        let x = s.load(gate);
        let exponent = match activation {
            Activation::Silu => s.sub(s.splat(0.0), x),
            Activation::GeluTanh => s.mul(x, s.fma(s.mul(x, x), s.splat(-0.071_354_82), s.splat(-1.595_769))),
        };
        *gate = s.to_array(s.mul(s.div(x, s.add(s.splat(1.0), exp(s, exponent))), s.load(up)));
    }
}

/// A norm's weights, with the length of the row before padding.
#[derive(Clone, Copy)]
pub struct NormWeights<'a> {
    pub weights: &'a [f32],
    pub len: usize,
    pub epsilon: f32,
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, row: &[f32]) -> f32 {
    let mut squares = s.splat(0.0);
    for x in vectors(row) {
        squares = s.fma(s.load(x), s.load(x), squares);
    }
    s.sum(squares)
}

#[inline(always)]
pub fn rms_norm<S: Simd>(s: S, norm: NormWeights, row: &mut [f32]) {
    let inverse = s.splat(1.0 / (sum_of_squares(s, row) / norm.len as f32 + norm.epsilon).sqrt());
    for (x, weight) in vectors_mut(row).iter_mut().zip(vectors(norm.weights)) {
        *x = s.to_array(s.mul(s.mul(s.load(x), inverse), s.load(weight)));
    }
}

/// `row += other`.
#[inline(always)]
pub fn add(row: &mut [f32], other: &[f32]) {
    for (x, other) in row.iter_mut().zip(other) {
        *x += other;
    }
}

/// [`add`], for one block. Left to itself, the compiler adds so short a row an element at a time.
#[inline(always)]
pub fn add_block<S: Simd>(s: S, block: &mut [f32], other: &[f32]) {
    for (x, other) in vectors_mut(&mut block[..BLOCK]).iter_mut().zip(vectors(&other[..BLOCK])) {
        *x = s.to_array(s.add(s.load(x), s.load(other)));
    }
}

/// `angles` holds the cosines, then the sines.
#[inline(always)]
pub fn rotate(head: &mut [f32], angles: &[f32]) {
    let half = angles.len() / 2;
    let (firsts, seconds) = head.split_at_mut(half);
    let (cosines, sines) = angles.split_at(half);
    for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// The scale of `values` as signed bytes, and what to multiply them by before rounding.
#[inline(always)]
pub fn quantizing_scale<S: Simd>(s: S, values: &[f32]) -> (f32, S::F) {
    // As integers, magnitudes order the same way and a NaN ranks above them all.
    let mut largest = s.splat_int(0);
    for x in vectors(values) {
        largest = s.max_int(largest, s.and(s.to_bits(s.load(x)), s.splat_int(i32::MAX)));
    }
    let largest = f32::from_bits(s.largest_int(largest) as u32);
    (largest / 127.0, s.splat(if largest < 1e-30 { 0.0 } else { 127.0 / largest }))
}
