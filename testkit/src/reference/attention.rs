//! The cache's rounding and attention, one key at a time.

use engine::backend::SEGMENT_TOKENS;
use engine::model::KvType;
use half::f16;

use super::math::{exp, lane_sum, quantize};

/// Rounds one token's head into its share of a page.
pub fn store(kv_type: KvType, head: &[f32], out: &mut [u8]) {
    let bytes: Vec<u8> = match kv_type {
        KvType::F16 => head.iter().flat_map(|x| f16::from_f32(x.clamp(-65504.0, 65504.0)).to_le_bytes()).collect(),
        KvType::Q8 => {
            let (scale, codes) = quantize(head);
            scale.to_le_bytes().into_iter().chain(codes.iter().map(|&code| code as u8)).collect()
        }
    };
    out[..bytes.len()].copy_from_slice(&bytes);
}

/// A stored head's scale and values.
pub fn load(kv_type: KvType, bytes: &[u8], size: usize) -> (f32, Vec<f32>) {
    match kv_type {
        KvType::F16 => {
            (1.0, bytes.as_chunks().0[..size].iter().map(|&bits| f16::from_le_bytes(bits).to_f32()).collect())
        }
        KvType::Q8 => (
            bytemuck::pod_read_unaligned(&bytes[..4]),
            bytes[4..][..size].iter().map(|&b| f32::from(b as i8)).collect(),
        ),
    }
}

/// `keys` and `values` start at position `first`.
pub fn attend(
    query: &[f32],
    first: usize,
    keys: &[(f32, Vec<f32>)],
    values: &[(f32, Vec<f32>)],
    sink: Option<f32>,
) -> Vec<f32> {
    let visible: Vec<usize> = (0..keys.len()).collect();
    let segments = visible.chunk_by(|a, b| (first + a) / SEGMENT_TOKENS == (first + b) / SEGMENT_TOKENS);
    let partials = segments.map(|segment| {
        let score = |&key: &usize| query.iter().zip(&keys[key].1).fold(0.0, |s, (q, k)| q.mul_add(*k, s)) * keys[key].0;
        let scores: Vec<f32> = segment.iter().map(score).collect();
        let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weights: Vec<f32> = scores.iter().map(|score| exp(score - max)).collect();
        let mut out = vec![0.0; query.len()];
        for (weight, &key) in weights.iter().zip(segment) {
            let (scale, value) = &values[key];
            out.iter_mut().zip(value).for_each(|(out, v)| *out = (weight * scale).mul_add(*v, *out));
        }
        (max, lane_sum(first + segment[0], &weights, |sum, p| sum + p), out)
    });
    let (max, sum, out) = partials
        .reduce(|older, newer| {
            let max = older.0.max(newer.0);
            let (a, b) = (exp(older.0 - max), exp(newer.0 - max));
            let out = older.2.iter().zip(&newer.2).map(|(older, newer)| newer.mul_add(b, older * a)).collect();
            (max, newer.1.mul_add(b, older.1 * a), out)
        })
        .expect("a query sees its own key");
    let sum = sink.map_or(sum, |sink| sum + exp(sink - max));
    out.iter().map(|x| x / sum).collect()
}
