//! Functions that squash a value into a range, and the choice of experts.

use super::math::{exp, vectors, vectors_mut};
use crate::backend::cpu::simd::Simd;

#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.div(s.splat(1.0), s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::F) -> S::F {
    s.div(x, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), x))))
}

/// `ln(1 + exp(x))`, with the logarithm as the series of an inverse hyperbolic tangent.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::F) -> S::F {
    let e = exp(s, s.min(s.sub(s.splat(0.0), x), x));
    let z = s.div(e, s.add(s.splat(2.0), e));
    let mut series = s.splat(2.0 / 15.0);
    for n in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = s.fma(series, s.mul(z, z), s.splat(2.0 / n));
    }
    s.fma(series, z, s.max(s.splat(0.0), x))
}

/// `row *= sigmoid(gates)`.
#[inline(always)]
pub fn sigmoid_gate<S: Simd>(s: S, row: &mut [f32], gates: &[f32]) {
    for (x, gate) in vectors_mut(row).iter_mut().zip(vectors(gates)) {
        *x = s.to_array(s.mul(s.load(x), sigmoid(s, s.load(gate))));
    }
}

/// `row = cap * tanh(row / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, row: &mut [f32], cap: f32) {
    for x in vectors_mut(row) {
        let e = exp(s, s.mul(s.load(x), s.splat(2.0 / cap)));
        *x = s.to_array(s.mul(s.splat(cap), s.div(s.sub(e, s.splat(1.0)), s.add(e, s.splat(1.0)))));
    }
}

/// Fills `chosen` with the best of `scores` in ascending order of index, and the padded `weights` with their weights.
#[inline(always)]
pub fn choose_experts<S: Simd>(s: S, scores: &[f32], renormalizes: bool, chosen: &mut [usize], weights: &mut [f32]) {
    let mut count = 0;
    for (expert, score) in scores.iter().enumerate() {
        let mut at = count;
        while at > 0 && score.total_cmp(&scores[chosen[at - 1]]).is_gt() {
            at -= 1;
        }
        if at < chosen.len() {
            count = chosen.len().min(count + 1);
            chosen.copy_within(at..count - 1, at + 1);
            chosen[at] = expert;
        }
    }
    let largest = s.splat(scores[chosen[0]]);
    chosen.sort_unstable();
    weights.fill(f32::NEG_INFINITY);
    if renormalizes {
        chosen.iter().for_each(|&expert| weights[expert] = scores[expert]);
    } else {
        weights[..scores.len()].copy_from_slice(scores);
    }
    let mut sums = s.splat(0.0);
    for weight in vectors_mut(weights) {
        let p = exp(s, s.sub(s.load(weight), largest));
        (*weight, sums) = (s.to_array(p), s.add(sums, p));
    }
    let sum = s.sum(sums);
    chosen.iter().for_each(|&expert| weights[expert] /= sum);
}
