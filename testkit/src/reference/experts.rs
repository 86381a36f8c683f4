//! Routing and experts, one row at a time.

use engine::backend::Pass;
use engine::model::{Gating, Matrix, MixtureOfExperts, Routing, Shared, Vector, Weighing};

use super::math::{activate, exp, lane_sum, sigmoid};
use super::{Reference, Rows, combine};

/// Experts and their weights, in ascending order of index.
pub type Routes = Vec<(usize, f32)>;

fn gated(gating: Gating, gate: f32, up: f32) -> f32 {
    match gating {
        Gating::Plain(activation) => activate(activation, gate) * up,
        Gating::Clamped(gating) => {
            let gate = gate.clamp(f32::NEG_INFINITY, gating.limit);
            gate / (1.0 + exp(gate * -gating.slope)) * (up.clamp(-gating.limit, gating.limit) + 1.0)
        }
    }
}

impl Reference {
    pub(super) fn route(&self, pass: Pass, routing: &Routing, scores: &[f32]) -> Routes {
        let is_sigmoid = routing.weighing == Weighing::Sigmoid;
        let mut ranks: Vec<f32> = scores.iter().map(|&score| if is_sigmoid { sigmoid(score) } else { score }).collect();
        if let Some(biases) = routing.biases {
            for (rank, bias) in ranks.iter_mut().zip(self.vector(pass, biases)) {
                *rank += bias;
            }
        }
        let mut ranked: Vec<usize> = (0..scores.len()).collect();
        ranked.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
        let is_chosen = |expert: &usize| ranked[..routing.chosen].contains(expert);
        let mass = |expert| match routing.weighing {
            _ if routing.renormalizes && !is_chosen(&expert) => 0.0,
            Weighing::Softmax => exp(ranks[expert] - ranks[ranked[0]]),
            Weighing::Sigmoid => sigmoid(scores[expert]),
        };
        let masses: Vec<f32> = (0..scores.len()).map(mass).collect();
        let mut sum = lane_sum(0, &masses, |sum, p| sum + p);
        if is_sigmoid {
            sum = if routing.renormalizes { sum + 1e-6 } else { 1.0 };
        }
        let scales = routing.scales.map_or(vec![1.0; scores.len()], |scales| self.vector(pass, scales));
        (0..scores.len()).filter(is_chosen).map(|expert| (expert, masses[expert] / sum * scales[expert])).collect()
    }

    /// The sum of each row's routed experts.
    pub(super) fn experts(&self, pass: Pass, mixture: &MixtureOfExperts, routes: &[Routes], residual: &Rows) -> Rows {
        let inputs = self.norm(pass, mixture.norm, residual);
        let biases = match mixture.gating {
            Gating::Plain(_) => [None; 3],
            Gating::Clamped(gating) => [gating.gate_biases, gating.up_biases, gating.down_biases].map(Some),
        };
        let mut branch = vec![vec![0.0; pass.program.width]; inputs.len()];
        for (index, expert) in mixture.experts.iter().enumerate() {
            let matrices = [expert.gate, expert.up, expert.down];
            let [gate, up, down] = [0, 1, 2].map(|part| self.expert_product(pass, matrices[part], biases[part], index));
            for ((routes, input), branch) in routes.iter().zip(&inputs).zip(&mut branch) {
                let Some((_, weight)) = routes.iter().find(|route| route.0 == index) else { continue };
                let products = gate(input).into_iter().zip(up(input));
                let hidden: Vec<f32> = products.map(|(gate, up)| gated(mixture.gating, gate, up)).collect();
                for (sum, x) in branch.iter_mut().zip(down(&hidden)) {
                    *sum = weight.mul_add(x, *sum);
                }
            }
        }
        branch
    }

    fn expert_product(
        &self,
        pass: Pass,
        matrix: Matrix,
        biases: Option<Vector>,
        expert: usize,
    ) -> impl Fn(&[f32]) -> Vec<f32> + use<> {
        let plain = self.matrix(pass, matrix);
        let first = expert * matrix.rows.next_multiple_of(32);
        let biases = biases.map_or(Vec::new(), |biases| self.vector(pass, biases).split_off(first));
        move |input| {
            let mut product = plain.times(input);
            for (x, bias) in product.iter_mut().zip(&biases) {
                *x += bias;
            }
            product
        }
    }

    pub(super) fn with_shared_expert(
        &self,
        pass: Pass,
        joining: Shared,
        mut routed: Rows,
        shared: &Rows,
        sides: &[Rows],
    ) -> Rows {
        match joining {
            Shared::Plain => {
                combine(&mut routed, shared, |routed, shared| routed + shared);
                routed
            }
            Shared::Gated => {
                for ((sums, shared), gate) in routed.iter_mut().zip(shared).zip(&sides[1]) {
                    for (sum, x) in sums.iter_mut().zip(shared) {
                        *sum = sigmoid(gate[0]).mul_add(*x, *sum);
                    }
                }
                routed
            }
            Shared::Normalized { shared_norm, routed_norm, sum_norm } => {
                let mut sum = self.norm(pass, shared_norm, shared);
                combine(&mut sum, &self.norm(pass, routed_norm, &routed), |shared, routed| shared + routed);
                self.norm(pass, sum_norm, &sum)
            }
        }
    }
}
