//! The gated delta rule for one head. Lanes are value dimensions.
//!
//! ```text
//! state = [16 value dimensions at a time][key dimension][16]
//! ```
//! Columns of the state never meet, so each 16 of them stay in the first-level cache while every token passes.

use super::gates::{sigmoid, silu, softplus};
use super::math::{exp, sum_of_squares, vectors, vectors_mut};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::model::DeltaShape;

const CHAINS: usize = 4;

/// How much of the state a token keeps, and how strongly it writes.
#[derive(Clone, Copy, Default)]
pub struct Token {
    decay: f32,
    strength: f32,
}

impl Token {
    pub const MAX_PER_TASK: usize = 48;

    /// Up to 16 tokens from their time steps, bias included, and their strengths before the sigmoid.
    #[inline(always)]
    pub fn fill<S: Simd>(s: S, rate: f32, [steps, strengths]: &[[f32; LANES]; 2], tokens: &mut [Self]) {
        let decays = s.to_array(exp(s, s.mul(s.splat(rate), softplus(s, s.load(steps)))));
        let strengths = s.to_array(sigmoid(s, s.load(strengths)));
        for (lane, token) in tokens.iter_mut().enumerate() {
            *token = Self { decay: decays[lane], strength: strengths[lane] };
        }
    }
}

/// `out = silu(sum of weights * inputs)`, over taps that are each a pair of the two.
#[inline(always)]
pub fn filter<S: Simd>(s: S, taps: &[[&[f32]; 2]], out: &mut [f32]) {
    for (index, out) in vectors_mut(out).iter_mut().enumerate() {
        let mut sum = s.splat(0.0);
        for [weights, inputs] in taps {
            sum = s.fma(s.load(&vectors(weights)[index]), s.load(&vectors(inputs)[index]), sum);
        }
        *out = s.to_array(silu(s, sum));
    }
}

/// Scales a head to the given length.
#[inline(always)]
pub fn set_length<S: Simd>(s: S, head: &mut [f32], length: f32) {
    let inverse = s.splat(1.0 / (sum_of_squares(s, head) + 1e-6).sqrt());
    for x in vectors_mut(head) {
        *x = s.to_array(s.mul(s.mul(s.load(x), inverse), s.splat(length)));
    }
}

/// Takes `state` through the tokens. `channels` is `[token][query, key, value]`; outputs replace the values.
#[inline(always)]
pub fn advance<S: Simd>(s: S, shape: DeltaShape, state: &mut [f32], tokens: &[Token], channels: &mut [f32]) {
    for (strip, columns) in vectors_mut(state).chunks_exact_mut(shape.key_size).enumerate() {
        let columns = columns.as_chunks_mut::<CHAINS>().0;
        for (token, channels) in tokens.iter().zip(channels.chunks_exact_mut(shape.head_channels())) {
            let (query_and_key, value) = channels.split_at_mut(2 * shape.key_size);
            let (query, key) = query_and_key.as_chunks::<CHAINS>().0.split_at(shape.key_size / CHAINS);
            let value = &mut vectors_mut(value)[strip];
            let decay = s.splat(token.decay);

            let mut sums = [s.splat(0.0); CHAINS];
            for (rows, key) in columns.iter().zip(key) {
                for n in 0..CHAINS {
                    sums[n] = s.fma(s.splat(key[n]), s.load(&rows[n]), sums[n]);
                }
            }
            let delta = s.mul(s.sub(s.load(value), s.mul(decay, total(s, sums))), s.splat(token.strength));

            sums = [s.splat(0.0); CHAINS];
            for ((rows, key), query) in columns.iter_mut().zip(key).zip(query) {
                for n in 0..CHAINS {
                    let row = s.fma(s.splat(key[n]), delta, s.mul(s.load(&rows[n]), decay));
                    rows[n] = s.to_array(row);
                    sums[n] = s.fma(s.splat(query[n]), row, sums[n]);
                }
            }
            *value = s.to_array(total(s, sums));
        }
    }
}

#[inline(always)]
fn total<S: Simd>(s: S, sums: [S::F; CHAINS]) -> S::F {
    s.add(s.add(sums[0], sums[2]), s.add(sums[1], sums[3]))
}
