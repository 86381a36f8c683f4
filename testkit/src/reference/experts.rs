//! Routing and experts, one row at a time.

use engine::backend::Pass;
use engine::model::{Activation, Expert};

use super::math::{activate, exp, lane_sum};
use super::{Reference, Rows};

/// Experts and their weights, in ascending order of index.
pub type Routes = Vec<(usize, f32)>;

pub fn route(scores: &[f32], chosen: usize, renormalizes: bool) -> Routes {
    let mut ranked: Vec<usize> = (0..scores.len()).collect();
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let is_chosen = |expert: &usize| ranked[..chosen].contains(expert);
    let mass = |expert| if renormalizes && !is_chosen(&expert) { 0.0 } else { exp(scores[expert] - scores[ranked[0]]) };
    let masses: Vec<f32> = (0..scores.len()).map(mass).collect();
    let sum = lane_sum(0, &masses, |sum, p| sum + p);
    (0..scores.len()).filter(is_chosen).map(|expert| (expert, masses[expert] / sum)).collect()
}

impl Reference {
    pub(super) fn experts(
        &self,
        pass: Pass,
        experts: &[Expert],
        activation: Activation,
        routes: &[Routes],
        inputs: &Rows,
    ) -> Rows {
        let mut branch = vec![vec![0.0; pass.program.width]; inputs.len()];
        for (index, expert) in experts.iter().enumerate() {
            let [gate, up, down] = [expert.gate, expert.up, expert.down].map(|matrix| self.matrix(pass, matrix));
            for ((routes, input), branch) in routes.iter().zip(inputs).zip(&mut branch) {
                let Some((_, weight)) = routes.iter().find(|route| route.0 == index) else { continue };
                let gated = gate.times(input).into_iter().zip(up.times(input));
                let hidden: Vec<f32> = gated.map(|(gate, up)| activate(activation, gate) * up).collect();
                branch.iter_mut().zip(down.times(&hidden)).for_each(|(sum, x)| *sum = weight.mul_add(x, *sum));
            }
        }
        branch
    }
}
