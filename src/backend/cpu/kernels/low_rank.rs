//! The two small products of an adapter.

use super::inputs::{Inputs, block_index};
use super::math::vectors;
use super::product::Lanes;
use crate::backend::LowRank;
use crate::backend::cpu::simd::{LANES, Simd};
use crate::weights::packed::GROUP_BLOCKS;
use crate::weights::{BLOCK, InputType};

const RANKS: usize = LowRank::RANK_STEP;

/// A few rows of `down`, times one row of the inputs in their rounded form.
#[inline(always)]
pub fn lower<S: Simd>(s: S, down: &[f32], (inputs, form): (Inputs, InputType), row: usize) -> [f32; RANKS] {
    let columns = down.len() / RANKS;
    let mut sums = [s.splat(0.0); RANKS];
    for block in 0..columns / BLOCK {
        let values = expand(s, inputs, form, block_index(inputs.rows, row, block));
        for (rank, sum) in sums.iter_mut().enumerate() {
            let weights = vectors(&down[rank * columns + block * BLOCK..][..BLOCK]);
            *sum = s.fma(s.load(&weights[1]), values[1], s.fma(s.load(&weights[0]), values[0], *sum));
        }
    }
    let mut out = [0.0; RANKS];
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = s.sum(sum);
    }
    out
}

#[inline(always)]
fn expand<S: Simd>(s: S, inputs: Inputs, form: InputType, at: usize) -> [S::F; 2] {
    let mut widened = [0.0; BLOCK];
    let values = match form {
        InputType::Int8 | InputType::Int8Group => {
            let block = &inputs.int8[at];
            let codes = block.codes.as_chunks().0;
            let scale = s.splat(block.scale);
            return [s.mul(s.to_float(s.load_i8(&codes[0])), scale), s.mul(s.to_float(s.load_i8(&codes[1])), scale)];
        }
        InputType::F32 => &inputs.f32[at],
        InputType::Int16Group => {
            let group = &inputs.int16[at / GROUP_BLOCKS];
            for (out, &code) in widened.iter_mut().zip(&group.codes[at % GROUP_BLOCKS * BLOCK..][..BLOCK]) {
                *out = f32::from(code) * group.scale;
            }
            &widened
        }
    };
    [s.load(&vectors(values)[0]), s.load(&vectors(values)[1])]
}

/// `total += up · low`, for one strip of `up`.
#[inline(always)]
pub fn raise<S: Simd>(s: S, up: &[Lanes], low: &[f32], total: &mut Lanes) {
    let mut sums = [s.splat(0.0); 2];
    for (weights, &low) in up.iter().zip(low) {
        for (sum, weights) in sums.iter_mut().zip(vectors(weights)) {
            *sum = s.fma(s.load(weights), s.splat(low), *sum);
        }
    }
    for (total, sum) in total.as_chunks_mut::<LANES>().0.iter_mut().zip(sums) {
        *total = s.to_array(s.add(s.load(total), sum));
    }
}
