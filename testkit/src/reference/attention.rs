//! The cache's rounding and attention, one key at a time.

use engine::backend::SEGMENT_TOKENS;
use engine::model::KvType;

use super::math::{Rounded, exp, lane_sum, quantize, round_to_16_bits};

/// Rounds one token's head into its share of a page.
pub fn store(kv_type: KvType, head: &[f32], out: &mut [u8]) {
    let (scale, codes): (f32, Vec<u8>) = match kv_type {
        KvType::F16 => {
            let clamped: Vec<f32> = head.iter().map(|x| x.clamp(-65504.0, 65504.0)).collect();
            let Rounded { scale, codes } = round_to_16_bits(&clamped);
            (scale, codes.iter().flat_map(|&code| (code as i16).to_le_bytes()).collect())
        }
        KvType::Q8 => {
            let (scale, codes) = quantize(head);
            (scale, codes.iter().map(|&code| code as u8).collect())
        }
    };
    out[..4].copy_from_slice(&scale.to_le_bytes());
    out[4..][..codes.len()].copy_from_slice(&codes);
}

pub fn load(kv_type: KvType, bytes: &[u8], size: usize) -> Rounded {
    let (scale, codes) = bytes.split_at(4);
    let codes = match kv_type {
        KvType::F16 => codes.as_chunks().0[..size].iter().map(|&bytes| i16::from_le_bytes(bytes).into()).collect(),
        KvType::Q8 => codes[..size].iter().map(|&byte| (byte as i8).into()).collect(),
    };
    Rounded { scale: bytemuck::pod_read_unaligned(scale), codes }
}

/// `keys` and `values` start at position `first`.
pub fn attend(query: &[f32], first: usize, keys: &[Rounded], values: &[Rounded], sink: Option<f32>) -> Vec<f32> {
    let query = round_to_16_bits(query);
    let visible: Vec<usize> = (0..keys.len()).collect();
    let segments = visible.chunk_by(|a, b| (first + a) / SEGMENT_TOKENS == (first + b) / SEGMENT_TOKENS);
    let partials = segments.map(|segment| {
        let score = |&key: &usize| {
            let dot: i32 = query.codes.iter().zip(&keys[key].codes).map(|(q, k)| q * k).sum();
            dot as f32 * (keys[key].scale * query.scale)
        };
        let scores: Vec<f32> = segment.iter().map(score).collect();
        let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let shares: Vec<f32> = scores.iter().map(|score| exp(score - max)).collect();
        let weigh = |(index, &key): (usize, &usize)| {
            if scores[index] - max < -60.0 { 0.0 } else { shares[index] * values[key].scale }
        };
        let weights: Vec<f32> = segment.iter().enumerate().map(weigh).collect();
        let add_up = |terms: &[f32]| lane_sum(first + segment[0], terms, |sum, term| sum + term);
        let total = add_up(&weights);
        let inverse = if total < 1e-30 { 0.0 } else { 32767.0 / total };
        let mut dots = vec![0i32; query.codes.len()];
        for (weight, &key) in weights.iter().zip(segment) {
            let code = (weight * inverse).round_ties_even() as i32;
            for (dot, value) in dots.iter_mut().zip(&values[key].codes) {
                *dot += code * value;
            }
        }
        let out: Vec<f32> = dots.iter().map(|&dot| dot as f32 * (total / 32767.0)).collect();
        (max, add_up(&shares), out)
    });
    let (max, sum, out) = partials
        .reduce(|older, newer| {
            let max = older.0.max(newer.0);
            let a = exp(older.0 - max);
            let b = exp(newer.0 - max);
            let out = older.2.iter().zip(&newer.2).map(|(older, newer)| newer.mul_add(b, older * a)).collect();
            (max, newer.1.mul_add(b, older.1 * a), out)
        })
        .expect("a query sees its own key");
    let sum = sink.map_or(sum, |sink| sum + exp(sink - max));
    out.iter().map(|x| x / sum).collect()
}
