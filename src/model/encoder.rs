//! The ops of an encoder: a model whose tokens all see each other, and that gives a vector or a score for a text.
//!
//! ```text
//! Embed  AddPositions  Normalize  (Attend  Project  Normalize  Expand  Project  Normalize)*  Pool
//! ```
//! Each span of a batch is one whole text, and nothing is kept from one pass to the next. The last layer has an
//! [`Op::KeepOutputRows`] after its attention, so the rest runs only on the rows that are pooled.

use std::slice;
use std::sync::Arc;

use super::{Heads, Matrix, Norm, Op, Program, TensorId, Vector};

/// The largest attention head of an encoder.
pub const MAX_ENCODER_HEAD_SIZE: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum EncoderOp {
    /// `residual = (residual + segments[segment]) + positions[position]`. Both tables are `[row][width]`. The segment
    /// is 1 from [`crate::backend::Span::second_segment`] on, if the table has a second row, and otherwise 0.
    AddPositions { positions: Vector, segments: Vector },
    /// Layer normalization: `residual = norm(residual - mean(residual)) + bias`. Each op below directly follows one.
    Normalize { norm: Norm, bias: Vector },
    /// `attended = softmax(queries · keys / sqrt(head size)) · values`, over all rows of the span. The matrices and
    /// biases make the queries, keys and values from the residual.
    Attend { heads: Heads, matrices: [Matrix; 3], biases: [Vector; 3] },
    /// `hidden = gelu(matrix · residual + bias)`, with the exact GELU.
    Expand { matrix: Matrix, bias: Vector },
    /// Sums the residual's rows for each of the batch's pooled ranges. A reranker's rows go through its head first.
    Pool { head: Option<RankingHead> },
}

/// `score = classifier(tanh(matrix · residual + bias))`, for the first row of a text.
#[derive(Clone, Debug, PartialEq)]
pub struct RankingHead {
    pub matrix: Matrix,
    pub bias: Vector,
    /// Back ends stop before this, and the engine applies it to the pooled row.
    pub classifier: Arc<Classifier>,
}

#[derive(Debug, PartialEq)]
pub struct Classifier {
    pub weights: Vec<f32>,
    pub bias: f32,
}

impl Classifier {
    pub fn score(&self, row: &[f32]) -> f32 {
        let products = self.weights.iter().zip(row).map(|(&weight, &x)| f64::from(weight) * f64::from(x));
        (products.sum::<f64>() + f64::from(self.bias)) as f32
    }
}

impl EncoderOp {
    /// The matrices that multiply the residual.
    pub fn matrices(&self) -> &[Matrix] {
        match self {
            Self::Attend { matrices, .. } => matrices,
            Self::Expand { matrix, .. } | Self::Pool { head: Some(RankingHead { matrix, .. }) } => {
                slice::from_ref(matrix)
            }
            Self::AddPositions { .. } | Self::Normalize { .. } | Self::Pool { head: None } => &[],
        }
    }

    pub fn tensors(&self) -> Vec<TensorId> {
        let vectors = match self {
            Self::AddPositions { positions, segments } => vec![*positions, *segments],
            Self::Normalize { norm, bias } => vec![norm.weight, *bias],
            Self::Attend { biases, .. } => biases.to_vec(),
            Self::Expand { bias, .. } => vec![*bias],
            Self::Pool { head } => head.iter().map(|head| head.bias).collect(),
        };
        let matrices = self.matrices().iter().map(|matrix| matrix.id);
        matrices.chain(vectors.iter().map(|vector| vector.id)).collect()
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::AddPositions { .. } => "add_positions",
            Self::Normalize { .. } => "layer_norm",
            Self::Attend { .. } => "attend_both_ways",
            Self::Expand { .. } => "expand",
            Self::Pool { .. } => "pool",
        }
    }
}

impl Program {
    pub fn is_encoder(&self) -> bool {
        matches!(self.ops.last(), Some(Op::Encoder(_)))
    }

    /// The longest text that an encoder has positions for.
    pub fn encoder_positions(&self) -> Option<usize> {
        self.ops.iter().find_map(|op| match op {
            Op::Encoder(EncoderOp::AddPositions { positions, .. }) => Some(positions.len / self.width),
            _ => None,
        })
    }

    /// Only a reranker has one.
    pub fn classifier(&self) -> Option<&Arc<Classifier>> {
        match self.ops.last() {
            Some(Op::Encoder(EncoderOp::Pool { head: Some(head) })) => Some(&head.classifier),
            _ => None,
        }
    }
}
