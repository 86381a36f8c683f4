//! A model as a flat list of coarse, fused ops. Back ends know these ops and never a model family.
//!
//! Ops pass data through five implicit f32 buffers with one row per token:
//! `residual [width]`, `queries [heads, head_size]`, `attended [heads, head_size]`, `hidden [gate rows]` and
//! `logits [vocabulary]`. `docs/arithmetic.md` gives each op's order of summation.

use super::{Heads, LayerCache};
use crate::weights::WeightType;

/// Index of a tensor in the model's list, and of its address in a pass's placement table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(pub u32);

/// A weight matrix in the packed layout of [`crate::weights::packed`]; it maps `columns` inputs to `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub id: TensorId,
    pub kind: WeightType,
    pub rows: usize,
    pub columns: usize,
}

/// `len` f32 values, followed by zeros up to a multiple of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector {
    pub id: TensorId,
    pub len: usize,
}

/// RMS normalization: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
}

/// Rotary positions. Element `i` of a head pairs with element `i + frequencies.len()`, half a head further on.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, with any context scaling applied.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// Writes the cosines and then the sines for one position. Every back end takes them from here.
    pub fn angles(&self, position: u32, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            (*sine, *cosine) = libm::sincosf(position as f32 * frequency);
        }
    }
}

/// Normalizes `residual`, projects it three ways, rotates queries and keys, and stores keys and values.
#[derive(Clone, Debug, PartialEq)]
pub struct Qkv {
    pub norm: Norm,
    /// Query, key and value.
    pub matrices: [Matrix; 3],
    /// Added to the three products.
    pub biases: Option<[Vector; 3]>,
    /// Applied to each query head and each key head before the rotation.
    pub head_norms: Option<[Norm; 2]>,
    /// Index into [`Program::ropes`].
    pub rope: usize,
    /// Multiplies the rotated queries; usually `1 / sqrt(head_size)`.
    pub query_scale: f32,
    /// Index into [`Program::layers`].
    pub layer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectInput {
    Attended,
    Hidden,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// `residual = table[token] * scale`.
    Embed {
        table: Matrix,
        scale: f32,
    },
    Qkv(Box<Qkv>),
    /// `attended = softmax(queries · keys) · values`, over the keys that the layer's cache kind lets each row see.
    Attend {
        layer: usize,
    },
    /// `hidden = activation(gate · norm(residual)) * (up · norm(residual))`.
    GateUp {
        norm: Norm,
        gate: Matrix,
        up: Matrix,
        activation: Activation,
    },
    /// `residual += post_norm(matrix · input + bias)`.
    Project {
        input: ProjectInput,
        matrix: Matrix,
        bias: Option<Vector>,
        post_norm: Option<Norm>,
    },
    /// Keeps only the `residual` rows that [`crate::backend::Batch::kept_rows`] names. No attention follows it, and
    /// a batch that keeps none ends here.
    KeepOutputRows,
    /// `logits = head · norm(residual)` for the outputs; the batch's pools sum `norm(residual)` instead.
    Logits {
        norm: Norm,
        head: Matrix,
    },
    /// Picks or scores one token for each of the batch's outputs.
    Sample,
}

/// The most matrices in [`Op::adaptable`].
pub const MAX_ADAPTABLE: usize = 3;

impl Op {
    /// The matrices that an adapter may add to. They all multiply the same input.
    pub fn adaptable(&self) -> impl Iterator<Item = &Matrix> {
        let matrices: [_; MAX_ADAPTABLE] = match self {
            Self::Qkv(qkv) => [0, 1, 2].map(|part| qkv.matrices.get(part)),
            Self::GateUp { gate, up, .. } => [Some(gate), Some(up), None],
            Self::Project { matrix, .. } => [Some(matrix), None, None],
            _ => [None; MAX_ADAPTABLE],
        };
        matrices.into_iter().flatten()
    }

    /// The tensors that it reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Self::Embed { table, .. } => vec![table.id],
            Self::Qkv(qkv) => {
                let norms = qkv.head_norms.iter().flatten().chain([&qkv.norm]).map(|norm| norm.weight.id);
                let biases = qkv.biases.iter().flatten().map(|bias| bias.id);
                norms.chain(biases).chain(qkv.matrices.iter().map(|matrix| matrix.id)).collect()
            }
            Self::GateUp { norm, gate, up, .. } => vec![norm.weight.id, gate.id, up.id],
            Self::Project { matrix, bias, post_norm, .. } => {
                bias.iter().chain(post_norm.iter().map(|norm| &norm.weight)).map(|v| v.id).chain([matrix.id]).collect()
            }
            Self::Logits { norm, head } => vec![norm.weight.id, head.id],
            Self::Attend { .. } | Self::KeepOutputRows | Self::Sample => Vec::new(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Qkv(_) => "qkv",
            Self::Attend { .. } => "attend",
            Self::GateUp { .. } => "gate_up",
            Self::Project { input: ProjectInput::Attended, .. } => "attention_out",
            Self::Project { input: ProjectInput::Hidden, .. } => "down",
            Self::KeepOutputRows => "keep_output_rows",
            Self::Logits { .. } => "logits",
            Self::Sample => "sample",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Length of a `residual` row.
    pub width: usize,
    /// Length of a `logits` row.
    pub vocabulary: usize,
    pub layers: Vec<LayerCache>,
    pub ropes: Vec<Rope>,
    pub ops: Vec<Op>,
}

impl Program {
    /// The ops of each layer: after the embedding, each run that ends by projecting `hidden`.
    pub fn layer_ops(&self) -> Vec<std::ops::Range<usize>> {
        let ends_layer = |&op: &usize| matches!(self.ops[op], Op::Project { input: ProjectInput::Hidden, .. });
        let mut start = 1;
        (0..self.ops.len()).filter(ends_layer).map(|last| std::mem::replace(&mut start, last + 1)..last + 1).collect()
    }

    pub fn heads(&self, layer: usize) -> Heads {
        self.layers[layer].heads
    }
}
