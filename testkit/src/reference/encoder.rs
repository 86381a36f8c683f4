//! An encoder's ops.

use engine::backend::{Pass, RowPlace};
use engine::model::EncoderOp;

use super::{Reference, Rows, math};

impl Reference {
    pub(super) fn encoder_op(
        &mut self,
        pass: Pass,
        op: &EncoderOp,
        residual: &mut Rows,
        attended: &mut Rows,
        hidden: &mut Rows,
    ) {
        let width = pass.program.width;
        match op {
            &EncoderOp::AddPositions { positions, segments } => {
                let [positions, segments] = [positions, segments].map(|table| self.vector(pass, table));
                for (row, RowPlace { span, position }) in residual.iter_mut().zip(pass.batch.rows()) {
                    let is_second = pass.batch.spans[span].second_segment.is_some_and(|start| position >= start);
                    let segment = if is_second && segments.len() > width { width } else { 0 };
                    for (column, x) in row.iter_mut().enumerate() {
                        *x = (*x + segments[segment + column]) + positions[position * width + column];
                    }
                }
            }
            &EncoderOp::Normalize { norm, bias } => {
                let [weight, bias] = [norm.weight, bias].map(|vector| self.vector(pass, vector));
                for row in residual {
                    let mean = math::lane_sum(0, row, |sum, x| sum + x) / width as f32;
                    let centred: Vec<f32> = row.iter().map(|x| x - mean).collect();
                    let scaled = math::rms_norm(&centred, &weight, norm.epsilon);
                    *row = scaled.iter().zip(&bias).map(|(x, bias)| x + bias).collect();
                }
            }
            EncoderOp::Attend { heads, matrices, biases } => {
                let [queries, keys, values] =
                    [0, 1, 2].map(|part| self.product(pass, matrices[part], Some(biases[part]), residual));
                attended.clear();
                for (query, RowPlace { span, .. }) in queries.iter().zip(pass.batch.rows()) {
                    let rows = pass.batch.spans[span].rows.clone();
                    let head = |start| attend(query, &keys[rows.clone()], &values[rows.clone()], start, heads.size);
                    attended.push((0..width).step_by(heads.size).flat_map(head).collect());
                }
            }
            &EncoderOp::Expand { matrix, bias } => {
                *hidden = self.product(pass, matrix, Some(bias), residual);
                for x in hidden.iter_mut().flatten() {
                    *x = gelu(*x);
                }
            }
            EncoderOp::Pool { head } => {
                if let Some(head) = head {
                    *residual = self.product(pass, head.matrix, Some(head.bias), residual);
                    for x in residual.iter_mut().flatten() {
                        *x = math::soft_cap(*x, 1.0);
                    }
                }
                self.sum_pools(pass, residual.clone());
            }
        }
    }
}

/// The head of `size` columns from `start`.
fn attend(query: &[f32], keys: &[Vec<f32>], values: &[Vec<f32>], start: usize, size: usize) -> Vec<f32> {
    let columns = || start..start + size;
    let score = |key: &Vec<f32>| columns().fold(0.0, |sum, column| query[column].mul_add(key[column], sum));
    let scores: Vec<f32> = keys.iter().map(score).collect();
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let scale = 1.0 / (size as f32).sqrt();
    let weights: Vec<f32> = scores.iter().map(|score| math::exp((score - largest) * scale)).collect();
    let inverse = 1.0 / weights.iter().sum::<f32>();
    let sum = |column: usize| weights.iter().zip(values).fold(0.0, |sum, (p, value)| p.mul_add(value[column], sum));
    columns().map(|column| sum(column) * inverse).collect()
}

fn gelu(x: f32) -> f32 {
    let size = x.abs().min(10.0);
    let coefficients = [4.889_06e-5, 3.800_36e-5, 3.277_626_3e-3, 2.114_100_6e-2, 4.986_734_7e-2, 1.0];
    let polynomial = coefficients.into_iter().fold(5.383e-6f32, |sum, coefficient| sum.mul_add(size, coefficient));
    let power = (0..4).fold(polynomial, |power, _| power * power);
    (size / power).mul_add(-0.5, x.max(0.0))
}
