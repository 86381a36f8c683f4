//! An encoder's layer norm, GELU and attention.

use super::math::{self, NormWeights, exp, vectors, vectors_mut};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::model::MAX_ENCODER_HEAD_SIZE;

/// One value for each query of a tile.
type PerQuery = [f32; LANES];

#[inline(always)]
pub fn layer_norm<S: Simd>(s: S, norm: NormWeights, bias: &[f32], row: &mut [f32]) {
    let mut sums = s.splat(0.0);
    for x in vectors(row) {
        sums = s.add(sums, s.load(x));
    }
    let mean = s.sum(sums) / norm.len as f32;
    for x in &mut row[..norm.len] {
        *x -= mean;
    }
    math::rms_norm(s, norm, row);
    math::add(row, bias);
}

/// `x` times the normal distribution function of `x`. The distribution's tail is half the inverse 16th power of a
/// polynomial (Abramowitz and Stegun, 26.2.19), which takes fewer instructions than an exponential.
#[inline(always)]
pub fn gelu<S: Simd>(s: S, row: &mut [f32]) {
    for value in vectors_mut(row) {
        let x = s.load(value);
        let size = s.min(s.splat(10.0), s.as_float(s.and(s.to_bits(x), s.splat_int(i32::MAX))));
        let mut power = s.splat(5.383e-6);
        for coefficient in [4.889_06e-5, 3.800_36e-5, 3.277_626_3e-3, 2.114_100_6e-2, 4.986_734_7e-2, 1.0] {
            power = s.fma(power, size, s.splat(coefficient));
        }
        for _ in 0..4 {
            power = s.mul(power, power);
        }
        *value = s.to_array(s.fma(s.div(size, power), s.splat(-0.5), s.max(s.splat(0.0), x)));
    }
}

/// One head of up to [`LANES`] queries, and of all their keys and values. Each slice starts at the head's first
/// column in its first row, and rows are `stride` apart.
pub struct Head<'a> {
    pub size: usize,
    pub stride: usize,
    pub queries: &'a [f32],
    pub query_count: usize,
    pub keys: &'a [f32],
    pub values: &'a [f32],
}

/// Writes each query's result to `out`, in rows that are `out_stride` apart. `weights` has an entry for each key.
///
/// Lanes hold queries, so every sum is a plain chain and none runs across lanes.
#[inline(always)]
pub fn attend<S: Simd>(s: S, head: &Head, weights: &mut [PerQuery], out: &mut [f32], out_stride: usize) {
    let mut columns = [[0.0; LANES]; MAX_ENCODER_HEAD_SIZE];
    let query_count = head.query_count.min(LANES);
    for (first, columns) in (0..head.size).step_by(LANES).zip(columns.as_chunks_mut::<LANES>().0) {
        let mut rows = [[0.0; LANES]; LANES];
        for query in 0..query_count {
            copy_lanes(&mut rows[query], &head.queries[query * head.stride + first..], head.size - first);
        }
        *columns = s.transpose(&rows);
    }
    multiply(s, &columns[..head.size], Factors { values: head.keys, per_output: head.stride, per_term: 1 }, weights);

    let mut largest = s.splat(f32::NEG_INFINITY);
    for score in weights.iter() {
        largest = s.max(largest, s.load(score));
    }
    let scale = s.splat(1.0 / (head.size as f32).sqrt());
    let mut sum = s.splat(0.0);
    for score in weights.iter_mut() {
        let weight = exp(s, s.mul(s.sub(s.load(score), largest), scale));
        sum = s.add(sum, weight);
        *score = s.to_array(weight);
    }

    multiply(
        s,
        weights,
        Factors { values: head.values, per_output: 1, per_term: head.stride },
        &mut columns[..head.size],
    );
    let inverse = s.div(s.splat(1.0), sum);
    for (first, columns) in (0..head.size).step_by(LANES).zip(columns.as_chunks_mut::<LANES>().0) {
        for column in columns.iter_mut() {
            *column = s.to_array(s.mul(s.load(column), inverse));
        }
        let rows = s.transpose(columns);
        for query in 0..query_count {
            copy_lanes(&mut out[query * out_stride + first..], &rows[query], head.size - first);
        }
    }
}

/// Copies a whole vector, or `most` values if that is fewer.
#[inline(always)]
fn copy_lanes(to: &mut [f32], from: &[f32], most: usize) {
    if most >= LANES {
        to[..LANES].copy_from_slice(&from[..LANES]);
    } else {
        for (to, from) in to[..most].iter_mut().zip(from) {
            *to = *from;
        }
    }
}

/// The factor of a term in an output is `values[output * per_output + term * per_term]`.
#[derive(Clone, Copy)]
struct Factors<'a> {
    values: &'a [f32],
    per_output: usize,
    per_term: usize,
}

/// Makes each output the sum of all terms, each times its factor.
#[inline(always)]
fn multiply<S: Simd>(s: S, terms: &[PerQuery], factors: Factors, outputs: &mut [PerQuery]) {
    let mut done = 0;
    while done < outputs.len() {
        let factors = Factors { values: &factors.values[done * factors.per_output..], ..factors };
        let left = &mut outputs[done..];
        done += match left.len() {
            8.. if S::WIDE => multiply_tile::<S, 8>(s, terms, factors, left),
            4.. => multiply_tile::<S, 4>(s, terms, factors, left),
            2.. => multiply_tile::<S, 2>(s, terms, factors, left),
            _ => multiply_tile::<S, 1>(s, terms, factors, left),
        };
    }
}

/// Computes the first `COUNT` outputs in registers, and returns that number.
#[inline(always)]
fn multiply_tile<S: Simd, const COUNT: usize>(
    s: S,
    terms: &[PerQuery],
    factors: Factors,
    outputs: &mut [PerQuery],
) -> usize {
    let mut sums = [s.splat(0.0); COUNT];
    // Each way of slicing keeps bounds checks out of the innermost loop.
    if factors.per_term == 1 {
        let mut rows: [&[f32]; COUNT] = [&[]; COUNT];
        for output in 0..COUNT {
            rows[output] = &factors.values[output * factors.per_output..][..terms.len()];
        }
        for term in 0..terms.len() {
            for output in 0..COUNT {
                sums[output] = s.fma(s.load(&terms[term]), s.splat(rows[output][term]), sums[output]);
            }
        }
    } else {
        for (index, term) in terms.iter().enumerate() {
            let row = &factors.values[index * factors.per_term..][..COUNT];
            for output in 0..COUNT {
                sums[output] = s.fma(s.load(term), s.splat(row[output]), sums[output]);
            }
        }
    }
    for output in 0..COUNT {
        outputs[output] = s.to_array(sums[output]);
    }
    COUNT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::simd::{InstructionSet, with_simd};

    #[test]
    fn gelu_is_within_two_millionths_of_the_error_function() {
        let inputs: Vec<f32> = (-8000..8000).map(|step| step as f32 / 500.0).collect();
        for set in InstructionSet::available() {
            let mut outputs = inputs.clone();
            with_simd!(set, |s| gelu(s, &mut outputs));
            for (&x, &got) in inputs.iter().zip(&outputs) {
                let exact = 0.5 * f64::from(x) * (1.0 + libm::erf(f64::from(x) / 2f64.sqrt()));
                assert!((f64::from(got) - exact).abs() < 2e-6, "{got} for {x} on {}", set.name());
            }
        }
    }
}
