//! The ops of a mixture of experts: which experts a row goes to, what they compute, and how their outputs add up.

use super::{Activation, Matrix, Norm, TensorId, Vector};

/// Sends each row to the `chosen` best of `experts`, by the scores in `side[0]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub experts: usize,
    /// The same throughout a program.
    pub chosen: usize,
    pub weighing: Weighing,
    /// Whether the chosen experts' weights are scaled to add up to 1.
    pub renormalizes: bool,
    /// One for each expert; [`Weighing`] says what they are added to.
    pub biases: Option<Vector>,
    /// One for each expert; it multiplies that expert's final weight.
    pub scales: Option<Vector>,
}

impl Routing {
    /// A softmax without biases or scales.
    pub fn plain(experts: usize, chosen: usize, renormalizes: bool) -> Self {
        Self { experts, chosen, weighing: Weighing::Softmax, renormalizes, biases: None, scales: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighing {
    /// Experts rank by `score + bias`, and their weights are the softmax of that.
    Softmax,
    /// An expert's weight is `sigmoid(score)`, and experts rank by `weight + bias`.
    Sigmoid,
}

/// One of several feed-forward blocks with the same shapes and types: `down · gating(gate · x, up · x)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Expert {
    /// The most in one op.
    pub const MAX_COUNT: usize = 1024;
    /// The most that one row is routed to.
    pub const MAX_CHOSEN: usize = 32;

    pub fn tensors(&self) -> [TensorId; 3] {
        [self.gate.id, self.up.id, self.down.id]
    }
}

/// `residual += weight * expert(norm(residual))`, summed over the row's `routes`. Only the tensors of experts that some
/// row is routed to are read, or need be anywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct MixtureOfExperts {
    pub norm: Norm,
    pub experts: Vec<Expert>,
    pub gating: Gating,
    /// Present if an [`super::Op::SharedExpert`] comes before it in its layer.
    pub shared: Option<Shared>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `activation(gate) * up`.
    Plain(Activation),
    Clamped(ClampedGating),
}

/// Each of an expert's three products gets a bias. Then, with `g = min(gate, limit)`, the gating is
/// `g * sigmoid(slope * g) * (clamp(up, -limit, limit) + 1)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedGating {
    pub limit: f32,
    pub slope: f32,
    /// Each is `[expert][rows of its matrix, padded to a multiple of 32]`.
    pub gate_biases: Vector,
    pub up_biases: Vector,
    pub down_biases: Vector,
}

/// How the `shared` expert's output joins the sum of the `routed` ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shared {
    /// `residual += routed + shared`.
    Plain,
    /// `residual += routed + sigmoid(side[1]) * shared`, where `side[1]` is one value for each row.
    Gated,
    /// `residual += sum_norm(shared_norm(shared) + routed_norm(routed))`.
    Normalized { shared_norm: Norm, routed_norm: Norm, sum_norm: Norm },
}

impl MixtureOfExperts {
    /// The tensors that it reads wherever its rows are routed. They stay with the layer.
    pub fn common_tensors(&self) -> Vec<TensorId> {
        let mut vectors = vec![self.norm.weight];
        if let Gating::Clamped(gating) = self.gating {
            vectors.extend([gating.gate_biases, gating.up_biases, gating.down_biases]);
        }
        if let Some(Shared::Normalized { shared_norm, routed_norm, sum_norm }) = self.shared {
            vectors.extend([shared_norm.weight, routed_norm.weight, sum_norm.weight]);
        }
        vectors.iter().map(|vector| vector.id).collect()
    }
}
