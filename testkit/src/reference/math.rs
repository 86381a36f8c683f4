//! Sums, functions and products, one element at a time.

use engine::model::{Activation, Matrix};
use engine::weights::packed::{GROUP, STRIP};
use engine::weights::{BLOCK, WeightType};
use half::{bf16, f16};

/// Folds `values` into 16 lanes, the first into lane `first_lane`, and adds the lanes as a tree.
pub fn lane_sum(first_lane: usize, values: &[f32], add: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; 16];
    for (index, &value) in values.iter().enumerate() {
        let lane = &mut lanes[(first_lane + index) % 16];
        *lane = add(*lane, value);
    }
    for width in [8, 4, 2, 1] {
        (0..width).for_each(|lane| lanes[lane] += lanes[lane + width]);
    }
    lanes[0]
}

pub fn rms_norm(row: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let squares = lane_sum(0, row, |sum, x| x.mul_add(x, sum));
    let inverse = 1.0 / (squares / row.len() as f32 + epsilon).sqrt();
    row.iter().zip(weight).map(|(x, weight)| x * inverse * weight).collect()
}

pub fn exp(x: f32) -> f32 {
    if x < -60.0 {
        return 0.0;
    }
    let x = if x > 60.0 { 60.0 } else { x };
    let n = x.mul_add(std::f32::consts::LOG2_E, 12_582_912.0) - 12_582_912.0;
    let r = n.mul_add(2.121_944_4e-4, n.mul_add(-355.0 / 512.0, x));
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0f32 / 720.0, |sum, f| sum.mul_add(r, 1.0 / f));
    series * 2f32.powi(n as i32)
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    let exponent = match activation {
        Activation::Silu => -x,
        Activation::GeluTanh => x * (x * x).mul_add(-0.071_354_82, -1.595_769),
    };
    x / (1.0 + exp(exponent))
}

/// The scale and the codes of one block.
pub fn quantize(block: &[f32]) -> (f32, Vec<i8>) {
    let largest = f32::from_bits(block.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
    let inverse = if largest < 1e-30 { 0.0 } else { 127.0 / largest };
    (largest / 127.0, block.iter().map(|x| (x * inverse).round_ties_even() as i8).collect())
}

/// A matrix read back from the packed layout: `codes [row][column]`, and `scales [row][block]` if quantized.
pub struct PlainMatrix {
    kind: WeightType,
    columns: usize,
    codes: Vec<f32>,
    scales: Vec<f32>,
}

impl PlainMatrix {
    /// Reads the bytes in the order that the layout's diagram gives.
    pub fn unpack(matrix: Matrix, mut bytes: &[u8]) -> Self {
        let (rows, columns) = (matrix.rows.next_multiple_of(STRIP), matrix.columns.next_multiple_of(BLOCK));
        let (mut codes, mut scales) = (vec![0.0; rows * columns], vec![1.0; rows * columns / BLOCK]);
        let mut take = |count| bytes.split_off(..count).expect("the matrix is whole");
        let half = |bytes: &[u8]| u16::from_le_bytes([bytes[0], bytes[1]]);
        let cells = match matrix.kind {
            WeightType::F32 | WeightType::F16 => 32,
            WeightType::Bf16 => 16,
            WeightType::Q8_0 => 8,
            WeightType::Q4_0 => 4,
        };
        for strip in (0..rows).step_by(STRIP) {
            for group in (0..columns).step_by(GROUP) {
                let starts = |block| (strip..strip + STRIP).map(move |row| row * columns + block);
                let blocks = (group..columns.min(group + GROUP)).step_by(BLOCK);
                for start in blocks.clone().flat_map(starts).filter(|_| matrix.kind.is_quantized()) {
                    scales[start / BLOCK] = f16::from_bits(half(take(2))).to_f32();
                }
                for (block, cell) in blocks.flat_map(|block| (0..cells).map(move |cell| (block, cell))) {
                    for start in starts(block) {
                        let out = &mut codes[start..][..BLOCK];
                        match matrix.kind {
                            WeightType::F32 => out[cell] = bytemuck::pod_read_unaligned(take(4)),
                            WeightType::F16 => out[cell] = f16::from_bits(half(take(2))).to_f32(),
                            WeightType::Bf16 => {
                                (0..2).for_each(|i| out[2 * cell + i] = bf16::from_bits(half(take(2))).to_f32());
                            }
                            WeightType::Q8_0 => (0..4).for_each(|i| out[4 * cell + i] = f32::from(take(1)[0]) - 128.0),
                            WeightType::Q4_0 => {
                                for (i, byte) in take(4).iter().enumerate() {
                                    out[4 * cell + i] = f32::from(byte & 15) - 8.0;
                                    out[4 * cell + i + 16] = f32::from(byte >> 4) - 8.0;
                                }
                            }
                        }
                    }
                }
            }
        }
        codes.truncate(matrix.rows * columns);
        Self { kind: matrix.kind, columns, codes, scales }
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        (row * self.columns..(row + 1) * self.columns).map(|at| self.codes[at] * self.scales[at / BLOCK])
    }

    pub fn times(&self, input: &[f32]) -> Vec<f32> {
        let mut input = input.to_vec();
        input.resize(self.columns, 0.0);
        if self.kind == WeightType::Bf16 {
            input.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32());
        }
        let blocks: Vec<_> = input.chunks(BLOCK).map(quantize).collect();
        let odd_first = usize::from(self.kind == WeightType::Bf16);
        let part = |row: usize, columns: std::ops::Range<usize>| {
            let codes = &self.codes[row * self.columns..];
            if !self.kind.is_quantized() {
                return columns.fold(0.0, |part, at| codes[at ^ odd_first].mul_add(input[at ^ odd_first], part));
            }
            columns.step_by(BLOCK).fold(0.0, |part, start| {
                let (scale, block) = &blocks[start / BLOCK];
                let dot: i32 = block.iter().zip(&codes[start..]).map(|(&a, &w)| i32::from(a) * w as i32).sum();
                (dot as f32).mul_add(self.scales[(row * self.columns + start) / BLOCK] * scale, part)
            })
        };
        let groups = (0..self.columns).step_by(GROUP).map(|start| start..self.columns.min(start + GROUP));
        let total = |row| groups.clone().fold(0.0, |total, columns| total + part(row, columns));
        (0..self.codes.len() / self.columns).map(total).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_four_units_in_the_last_place() {
        for step in -60_000..=60_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4.0 * f64::from(f32::EPSILON), "{x}");
        }
    }
}
