//! Sums, functions and products, one element at a time.

use engine::model::{Activation, Matrix};
use engine::weights::packed::{GROUP, Layout};
use engine::weights::{BLOCK, Format, InputType, RowGroup, WeightType};

/// Folds `values` into 16 lanes, the first into lane `first_lane`, and adds the lanes as a tree.
pub fn lane_sum(first_lane: usize, values: &[f32], add: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; 16];
    for (index, &value) in values.iter().enumerate() {
        let lane = &mut lanes[(first_lane + index) % 16];
        *lane = add(*lane, value);
    }
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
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

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

pub fn soft_cap(x: f32, cap: f32) -> f32 {
    let e = exp(x * (2.0 / cap));
    cap * ((e - 1.0) / (e + 1.0))
}

pub fn softplus(x: f32) -> f32 {
    let e = exp(-x.abs());
    let z = e / (2.0 + e);
    let series = [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(2.0f32 / 15.0, |sum, n| sum.mul_add(z * z, 2.0 / n));
    series.mul_add(z, x.max(0.0))
}

/// The scale and the codes of one block.
pub fn quantize(block: &[f32]) -> (f32, Vec<i8>) {
    let largest = f32::from_bits(block.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
    let inverse = if largest < 1e-30 { 0.0 } else { 127.0 / largest };
    (largest / 127.0, block.iter().map(|x| (x * inverse).round_ties_even() as i8).collect())
}

pub struct Rounded {
    pub scale: f32,
    pub codes: Vec<i32>,
}

/// Rounds values to a vector of length 32,767.
pub fn round_to_16_bits(values: &[f32]) -> Rounded {
    let length = lane_sum(0, values, |sum, x| x.mul_add(x, sum)).sqrt();
    let inverse = if length < 1e-15 { 0.0 } else { 32767.0 / length };
    Rounded { scale: length / 32767.0, codes: values.iter().map(|x| (x * inverse).round_ties_even() as i32).collect() }
}

/// As [`round_to_16_bits`], for a row's part of a group of F16 or BF16 weights.
fn round_weights(weights: &[f32]) -> Rounded {
    let squares = |first: usize| weights[first..].iter().step_by(2).fold(0.0f32, |sum, w| w.mul_add(*w, sum));
    let length = (squares(0) + squares(1)).sqrt();
    let inverse = if length < 1e-15 { 0.0 } else { 32767.0 / length };
    let code = |&weight: &f32| (f64::from(weight) * f64::from(inverse)).round_ties_even() as i32;
    Rounded { scale: length / 32767.0, codes: weights.iter().map(code).collect() }
}

/// The columns of a quantized product's input that share a scale.
pub fn scale_columns(kind: WeightType) -> usize {
    if kind.input_type() == InputType::Int8Group { GROUP } else { BLOCK }
}

/// A matrix read back from the packed layout: `values [row][column]`, and `scales [row][span]` if quantized.
pub struct PlainMatrix {
    kind: WeightType,
    columns: usize,
    values: Vec<f32>,
    /// Each with its minimum.
    scales: Vec<(f32, f32)>,
    /// `[row][group]`, if quantized.
    groups: Vec<RowGroup>,
    /// `[row][group]`, in F16 and BF16.
    rounded: Vec<Rounded>,
}

impl PlainMatrix {
    pub fn unpack(matrix: Matrix, bytes: &[u8]) -> Self {
        let layout = Layout::new(matrix.kind, matrix.columns);
        let columns = matrix.columns.next_multiple_of(BLOCK);
        let mut values = vec![0.0; matrix.rows * columns];
        let mut scales = Vec::new();
        let mut groups = Vec::new();
        let mut rounded = Vec::new();
        for (row, values) in values.chunks_mut(columns).enumerate() {
            let Some(format) = matrix.kind.format() else {
                layout.decode_row(bytes, row, values);
                if matrix.kind.input_type() == InputType::Int16Group {
                    rounded.extend(values.chunks(GROUP).map(round_weights));
                }
                continue;
            };
            for (group, values) in values.chunks_mut(GROUP).enumerate() {
                let group = layout.unpack(format, bytes, row, group);
                scales.extend((0..values.len() / BLOCK * format.spans).map(|span| group.scale(format, span)));
                for (value, &code) in values.iter_mut().zip(group.codes.as_flattened()) {
                    *value = format.value(code) as f32;
                }
                groups.push(group);
            }
        }
        Self { kind: matrix.kind, columns, values, scales, groups, rounded }
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        (row * self.columns..(row + 1) * self.columns).map(|at| match self.kind.format() {
            None => self.values[at],
            Some(format) => {
                let (scale, minimum) = self.scales[at * format.spans / BLOCK];
                if format.has_minimum { scale * self.values[at] + minimum } else { scale * self.values[at] }
            }
        })
    }

    pub fn times(&self, input: &[f32]) -> Vec<f32> {
        let mut input = input.to_vec();
        input.resize(self.columns, 0.0);
        if self.kind.input_type() == InputType::Int16Group {
            return self.times_in_16_bits(&input);
        }
        let blocks: Vec<_> = input.chunks(scale_columns(self.kind)).map(quantize).collect();
        let part = |row: usize, columns: std::ops::Range<usize>| {
            let values = &self.values[row * self.columns..];
            let Some(format) = self.kind.format() else {
                return columns.fold(0.0, |part, at| values[at].mul_add(input[at], part));
            };
            if format.has_integer_scales() {
                let (scale, codes) = &blocks[columns.start / GROUP];
                return self.part_with_integer_scales(format, row * self.columns + columns.start, codes) * scale;
            }
            let span = BLOCK / format.spans;
            columns.step_by(span).fold(0.0, |part, start| {
                let input_scale = blocks[start / BLOCK].0;
                let codes = &blocks[start / BLOCK].1[start % BLOCK..][..span];
                let (scale, minimum) = self.scales[(row * self.columns + start) / span];
                let dot: i32 = codes.iter().zip(&values[start..]).map(|(&x, &w)| i32::from(x) * w as i32).sum();
                let part = (dot as f32).mul_add(scale * input_scale, part);
                let sum = || input_scale * codes.iter().map(|&x| i32::from(x)).sum::<i32>() as f32;
                if format.has_minimum { minimum.mul_add(sum(), part) } else { part }
            })
        };
        let groups = (0..self.columns).step_by(GROUP).map(|start| start..self.columns.min(start + GROUP));
        let total = |row| groups.clone().fold(0.0, |total, columns| total + part(row, columns));
        (0..self.values.len() / self.columns).map(total).collect()
    }

    fn times_in_16_bits(&self, input: &[f32]) -> Vec<f32> {
        let inputs: Vec<Rounded> = input.chunks(GROUP).map(round_to_16_bits).collect();
        let total = |weights: &[Rounded]| {
            weights.iter().zip(&inputs).fold(0.0, |total, (weights, input)| {
                let dot: i32 = weights.codes.iter().zip(&input.codes).map(|(weight, x)| weight * x).sum();
                (dot as f32).mul_add(weights.scale * input.scale, total)
            })
        };
        self.rounded.chunks(inputs.len()).map(total).collect()
    }

    /// The group of weights that begins at `start`, times the codes of an input.
    fn part_with_integer_scales(&self, format: Format, start: usize, codes: &[i8]) -> f32 {
        let group = &self.groups[start / GROUP];
        let span_len = BLOCK / format.spans;
        let mut dot = 0i32;
        let mut minimums = 0i32;
        for (column, (&code, &value)) in codes.iter().zip(&self.values[start..]).enumerate() {
            dot += group.multiplier(format, column / span_len, 0) * value as i32 * i32::from(code);
            if format.has_minimum {
                minimums += group.multiplier(format, column / span_len, 1) * i32::from(code);
            }
        }
        let part = dot as f32 * group.factor(format, 0);
        if format.has_minimum { (minimums as f32).mul_add(group.factor(format, 1), part) } else { part }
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
