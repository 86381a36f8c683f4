//! The gated delta rule, one element at a time. A head's state is `[value][key]`, then `[token][channel]`.

use engine::backend::Pass;
use engine::model::{Activation, DeltaNet};

use super::math::{activate, exp, lane_sum, rms_norm, sigmoid, softplus};
use super::{Reference, Rows};

fn dot(x: &[f32], column: &[f32]) -> f32 {
    let sum = |n: usize| (n..x.len()).step_by(4).fold(0.0, |sum, i| x[i].mul_add(column[i], sum));
    (sum(0) + sum(2)) + (sum(1) + sum(3))
}

fn unit_length(head: &[f32]) -> impl Iterator<Item = f32> {
    let inverse = 1.0 / (lane_sum(0, head, |sum, x| x.mul_add(x, sum)) + 1e-6).sqrt();
    head.iter().map(move |x| x * inverse)
}

impl Reference {
    pub(super) fn delta_net(&mut self, pass: Pass, op: &DeltaNet, sides: &[Rows]) -> Rows {
        let shape = op.shape;
        let [filter, rates, biases, norm] =
            [op.filter, op.decay_rates, op.step_biases, op.norm.weight].map(|vector| self.vector(pass, vector));
        let mut attended = vec![Vec::new(); sides[0].len()];
        for (index, span) in pass.batch.spans.iter().enumerate() {
            for head in 0..shape.heads {
                let (page, offset) = pass.cache.state_slot(op.first_state + head);
                let page = pass.batch.state(index, page);
                let mut state = self.read_state(page.before, offset, shape.state_len());
                let mut history = state.split_off(shape.key_size * shape.value_size);
                let channels: Vec<usize> = shape.channels_of(head).into_iter().flatten().collect();
                for row in span.rows.clone() {
                    history.extend(channels.iter().map(|&channel| sides[0][row][channel]));
                    let filtered = channels.iter().enumerate().map(|(within, channel)| {
                        let taps = filter[*channel..].iter().step_by(shape.channels());
                        let pairs = taps.zip(history[within..].iter().step_by(channels.len()));
                        activate(Activation::Silu, pairs.fold(0.0, |sum, (weight, x)| weight.mul_add(*x, sum)))
                    });
                    let filtered: Vec<f32> = filtered.collect();
                    history.drain(..channels.len());

                    let scale = 1.0 / (shape.key_size as f32).sqrt();
                    let query: Vec<f32> = unit_length(&filtered[..shape.key_size]).map(|x| x * scale).collect();
                    let key: Vec<f32> = unit_length(&filtered[shape.key_size..2 * shape.key_size]).collect();
                    let decay = exp(rates[head] * softplus(sides[3][row][head] + biases[head]));
                    let strength = sigmoid(sides[2][row][head]);
                    let columns = state.chunks_mut(shape.key_size).zip(&filtered[2 * shape.key_size..]);
                    let output = columns.map(|(column, value)| {
                        let delta = (value - decay * dot(&key, column)) * strength;
                        for (x, k) in column.iter_mut().zip(&key) {
                            *x = k.mul_add(delta, *x * decay);
                        }
                        dot(&query, column)
                    });
                    let output = rms_norm(&output.collect::<Vec<_>>(), &norm, op.norm.epsilon);
                    let gates = &sides[1][row][head * shape.value_size..];
                    attended[row]
                        .extend(output.iter().zip(gates).map(|(x, &gate)| activate(Activation::Silu, gate) * x));
                }
                state.append(&mut history);
                self.write_state(page.after.plus(offset), &state);
            }
        }
        attended
    }
}
