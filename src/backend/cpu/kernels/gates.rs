//! Functions that squash a value into a range, and the choice of experts.

use super::math::{add, exp, vectors, vectors_mut};
use crate::backend::cpu::simd::Simd;
use crate::model::{ClampedGating, Routing, Weighing};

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

/// `gate = gating(gate, up)`, of products that have their biases.
#[inline(always)]
pub fn clamped_gate<S: Simd>(s: S, gating: &ClampedGating, gate: &mut [f32], up: &[f32]) {
    let one = s.splat(1.0);
    let limit = s.splat(gating.limit);
    for (gate, up) in vectors_mut(gate).iter_mut().zip(vectors(up)) {
        let x = s.min(limit, s.load(gate));
        let up = s.max(s.splat(-gating.limit), s.min(limit, s.load(up)));
        let activated = s.div(x, s.add(one, exp(s, s.mul(x, s.splat(-gating.slope)))));
        *gate = s.to_array(s.mul(activated, s.add(up, one)));
    }
}

/// Fills `chosen` with the best experts in ascending order of index. Returns a row that has their weights, before any
/// scales. `scores` and `biases` are padded, and `work` is twice as long as they are.
#[inline(always)]
pub fn choose_experts<'a, S: Simd>(
    s: S,
    routing: &Routing,
    scores: &[f32],
    biases: Option<&[f32]>,
    chosen: &mut [usize],
    work: &'a mut [f32],
) -> &'a [f32] {
    let (masses, ranks) = work.split_at_mut(scores.len());
    masses.copy_from_slice(scores);
    if routing.weighing == Weighing::Sigmoid {
        for mass in vectors_mut(masses) {
            *mass = s.to_array(sigmoid(s, s.load(mass)));
        }
    }
    ranks.copy_from_slice(masses);
    if let Some(biases) = biases {
        add(ranks, biases);
    }
    find_best(&ranks[..routing.experts], chosen);
    if routing.weighing == Weighing::Softmax {
        let largest = s.splat(ranks[chosen[0]]);
        for (mass, rank) in vectors_mut(masses).iter_mut().zip(vectors(ranks)) {
            *mass = s.to_array(exp(s, s.sub(s.load(rank), largest)));
        }
    }
    chosen.sort_unstable();

    let counted = ranks;
    counted.fill(0.0);
    if routing.renormalizes {
        for &expert in chosen.iter() {
            counted[expert] = masses[expert];
        }
    } else {
        counted[..routing.experts].copy_from_slice(&masses[..routing.experts]);
    }
    let mut sums = s.splat(0.0);
    for mass in vectors(counted) {
        sums = s.add(sums, s.load(mass));
    }
    let divisor = match routing.weighing {
        Weighing::Softmax => s.sum(sums),
        Weighing::Sigmoid if routing.renormalizes => s.sum(sums) + 1e-6,
        Weighing::Sigmoid => 1.0,
    };
    for &expert in chosen.iter() {
        masses[expert] /= divisor;
    }
    masses
}

/// Fills `best` with the indices of the largest `ranks`, from the largest down.
#[inline(always)]
fn find_best(ranks: &[f32], best: &mut [usize]) {
    let mut count = 0;
    for (expert, rank) in ranks.iter().enumerate() {
        let mut at = count;
        while at > 0 && rank.total_cmp(&ranks[best[at - 1]]).is_gt() {
            at -= 1;
        }
        if at < best.len() {
            count = best.len().min(count + 1);
            best.copy_within(at..count - 1, at + 1);
            best[at] = expert;
        }
    }
}
