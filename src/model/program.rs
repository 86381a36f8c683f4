//! A model as a flat list of coarse, fused ops. Back ends know these ops and never a model family.
//!
//! Ops pass data through implicit f32 buffers with one row per token: `residual [width]`,
//! `queries [heads, head_size]`, `attended [heads, head_size]`, `hidden [gate rows]`, `logits [vocabulary]`,
//! [`SIDES`] `side` buffers for the products of [`Op::Linear`], `layer_inputs`, the `routes` to experts, and
//! `shared [width]`, the output of a shared expert.
//! `docs/contributing/arithmetic.md` gives each op's order of summation.
// A new op must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::ops::Range;

use super::{EncoderOp, Expert, Heads, LayerCache, MixtureOfExperts, Routing};
use crate::Result;
use crate::weights::{TensorData, WeightType};

/// The most matrices in an [`Op::Linear`].
pub const SIDES: usize = 4;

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

/// Rotary positions. Element `i` of a head pairs with element `i + frequencies.len()`; any after the pairs
/// stay as they are, so a rotation without frequencies tells a layer nothing of positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, with any context scaling applied.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and sines, as YaRN and LongRoPE ask.
    pub magnitude: f32,
    pub short: Option<ShortContext>,
    pub query_growth: Option<QueryGrowth>,
}

/// The frequencies that LongRoPE uses instead in a context of at most `most_tokens`.
#[derive(Clone, Debug, PartialEq)]
pub struct ShortContext {
    pub frequencies: Vec<f32>,
    pub most_tokens: usize,
}

/// Keeps attention sharp in long contexts: queries are multiplied by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period_tokens: u32,
}

impl Rope {
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, magnitude: 1.0, short: None, query_growth: None }
    }

    /// How many values [`Rope::angles`] writes.
    pub fn angles_len(&self) -> usize {
        2 * self.frequencies.len() + 1
    }

    /// Writes the cosines, the sines, and last a factor for [`Qkv::query_scale`], for one position. Every back end
    /// takes them from here.
    pub fn angles(&self, position: u32, out: &mut [f32]) {
        let (query_factor, out) = out.split_last_mut().expect("there is room for the angles");
        *query_factor = match self.query_growth {
            Some(growth) => 1.0 + growth.rate * libm::logf((1 + position / growth.period_tokens) as f32),
            None => 1.0,
        };
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let (sin, cos) = libm::sincosf(position as f32 * frequency);
            *sine = sin * self.magnitude;
            *cosine = cos * self.magnitude;
        }
    }
}

/// Normalizes `residual`, projects it three ways, rotates queries and keys, and stores keys and values.
#[derive(Clone, Debug, PartialEq)]
pub struct Qkv {
    pub norm: Norm,
    /// Query, key and value, of which the last two may be one tensor. A layer that shares another's cache has only
    /// the query, and stores nothing.
    pub matrices: Vec<Matrix>,
    /// Added to the products: none, or one for each.
    pub biases: Vec<Vector>,
    /// Applied to each head of the first so many products, before the rotation.
    pub head_norms: Vec<Norm>,
    /// Index into [`Program::ropes`].
    pub rope: usize,
    /// Multiplies the rotated queries; usually `1 / sqrt(head_size)`.
    pub query_scale: f32,
    /// Index into [`Program::layers`].
    pub layer: usize,
}

/// The gated delta rule: attention whose memory is a matrix of fixed size for each value head.
///
/// It reads `side[0]`, the channels `[key heads, key_size]` of queries, the same of keys, and `[heads, value_size]`
/// of values; `side[1]`, the output's gate `[heads, value_size]`; `side[2]`, the write strengths `[heads]`; and
/// `side[3]`, the time steps `[heads]`. It writes `attended [heads, value_size]`, and a [`Op::Project`] follows.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    pub shape: DeltaShape,
    /// A causal filter over time for each channel, `[taps, channels]`, with the oldest token's weights first.
    pub filter: Vector,
    /// Per head; negative.
    pub decay_rates: Vector,
    /// Per head; added to the time steps.
    pub step_biases: Vector,
    /// Applied to each head of the output, before its gate.
    pub norm: Norm,
    /// Head `h` keeps its state at [`super::CacheLayout::state_slot`] of `first_state + h`.
    pub first_state: usize,
}

/// The same for every [`DeltaNet`] of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    /// Value heads.
    pub heads: usize,
    /// Query and key heads; it divides `heads`.
    pub key_heads: usize,
    /// Both are multiples of 32, and at most [`DeltaShape::MAX_SIZE`].
    pub key_size: usize,
    pub value_size: usize,
    /// From 1 to [`DeltaShape::MAX_TAPS`].
    pub taps: usize,
    /// Whether value heads take the key heads in turn, as in GGUF, rather than in runs.
    pub is_tiled: bool,
}

impl DeltaShape {
    pub const MAX_SIZE: usize = 256;
    pub const MAX_TAPS: usize = 8;

    /// The length of a `side[0]` row.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_size + self.heads * self.value_size
    }

    /// The channels of a head's query, key and value.
    pub fn channels_of(self, head: usize) -> [Range<usize>; 3] {
        let key_head = if self.is_tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) };
        let query = key_head * self.key_size;
        let keys = self.key_heads * self.key_size;
        let value = 2 * keys + head * self.value_size;
        [query..query + self.key_size, keys + query..keys + query + self.key_size, value..value + self.value_size]
    }

    pub fn head_channels(self) -> usize {
        2 * self.key_size + self.value_size
    }

    /// Floats in a head's state, whose arrangement is each back end's own: the matrix, and the head's channels of
    /// the last `taps - 1` tokens. Heads that share a key head each keep a copy, so that no head waits for another.
    pub fn state_len(self) -> usize {
        self.key_size * self.value_size + (self.taps - 1) * self.head_channels()
    }
}

/// A gated filter over the last few tokens, which stands in for attention.
///
/// With `entry`, `exit` and `x` as the products of `norm(residual)`, it writes `attended = exit * filter(entry * x)`,
/// and a [`Op::Project`] follows. It works in the first three `side` buffers.
#[derive(Clone, Debug, PartialEq)]
pub struct Convolution {
    pub norm: Norm,
    /// For `entry`, `exit` and `x`. Each has a row for each channel, and the channels are a multiple of 32.
    pub matrices: [Matrix; 3],
    /// `[taps, channels]`, with the oldest token's weights first.
    pub filter: Vector,
    /// From 2 to [`Convolution::MAX_TAPS`].
    pub taps: usize,
    /// Its state is this one head: `entry * x` of the last `taps - 1` tokens, from the oldest.
    pub state: usize,
}

impl Convolution {
    pub const MAX_TAPS: usize = 8;

    pub fn channels(&self) -> usize {
        self.matrices[0].rows
    }

    pub fn state_len(&self) -> usize {
        (self.taps - 1) * self.channels()
    }
}

/// A table that is too large for a device and only ever looked up, so that it stays in the model's file.
#[derive(Clone)]
pub struct TokenTable {
    pub data: TensorData,
    pub scale: f32,
}

impl TokenTable {
    /// Writes a token's `data.columns` values, times the scale. Every back end takes them from here.
    pub fn row(&self, token: u32, out: &mut [f32]) -> Result<()> {
        self.data.read_row(token as usize, out)?;
        for value in out.iter_mut() {
            *value *= self.scale;
        }
        Ok(())
    }
}

impl std::fmt::Debug for TokenTable {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "TokenTable({} x {} * {})", self.data.rows, self.data.columns, self.scale)
    }
}

impl PartialEq for TokenTable {
    fn eq(&self, other: &Self) -> bool {
        self.data.bytes.is_same(&other.data.bytes) && self.scale == other.scale
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectInput {
    Attended,
    Hidden,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// An op that only encoders have.
    Encoder(EncoderOp),
    /// `residual = table[token] * scale`.
    Embed {
        table: Matrix,
        scale: f32,
    },
    Qkv(Box<Qkv>),
    /// `attended = softmax(queries · keys) · values`, over the keys that the layer's cache kind lets each row see.
    /// If gated, it is then multiplied by `sigmoid(side[0])`.
    Attend {
        layer: usize,
        is_gated: bool,
        /// For each query head, one more score in the softmax, which has no value.
        sinks: Option<Vector>,
    },
    /// `side[i] = matrices[i] · norm(residual)`.
    Linear {
        norm: Option<Norm>,
        matrices: Vec<Matrix>,
    },
    DeltaNet(Box<DeltaNet>),
    Convolution(Box<Convolution>),
    /// `layer_inputs = norm(side[0]) + table[token]`. The norm applies to each run of its length, a multiple of 32.
    LayerInputs {
        norm: Norm,
        table: TokenTable,
    },
    /// `hidden = activation(gate · residual) * layer_inputs[first..first + gate.rows]`; both are multiples of 32.
    GateLayerInput {
        gate: Matrix,
        first: usize,
        activation: Activation,
    },
    /// `shared = down · hidden`, for the layer's [`Op::Experts`]. It directly follows an [`Op::GateUp`].
    SharedExpert {
        down: Matrix,
    },
    /// Writes the `routes`. [`Op::Experts`] follows at once.
    Route(Routing),
    Experts(Box<MixtureOfExperts>),
    /// `residual *= factor`.
    Scale {
        factor: f32,
    },
    /// `hidden = activation(gate · norm(residual)) * (up · norm(residual))`.
    GateUp {
        norm: Norm,
        gate: Matrix,
        up: Matrix,
        activation: Activation,
    },
    /// `residual += post_norm(matrix · input + bias)`. It directly follows the op that makes its input.
    Project {
        input: ProjectInput,
        matrix: Matrix,
        bias: Option<Vector>,
        post_norm: Option<Norm>,
    },
    /// Keeps only the rows of `residual` and `layer_inputs` that [`crate::backend::Batch::kept_rows`] names. No
    /// attention or op with a state follows it, and a batch that keeps none ends here.
    KeepOutputRows,
    /// `logits = head · norm(residual)` for the outputs; the batch's pooled ranges sum `norm(residual)` instead.
    Logits {
        norm: Norm,
        head: Matrix,
    },
    /// `logits = cap * tanh(logits / cap)`.
    CapLogits {
        cap: f32,
    },
    /// Picks or scores one token for each of the batch's outputs.
    Sample,
}

/// An op's part of a sequence's recurrent state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpState {
    /// Each is at its [`super::CacheLayout::state_slot`].
    pub heads: Range<usize>,
    /// Floats in each head.
    pub head_len: usize,
}

/// The most matrices in [`Op::adaptable`].
pub const MAX_ADAPTABLE: usize = 3;

impl Op {
    /// The matrices that an adapter may add to. They all multiply the same input.
    pub fn adaptable(&self) -> impl Iterator<Item = &Matrix> {
        let matrices: [_; MAX_ADAPTABLE] = match self {
            Self::Qkv(qkv) => [0, 1, 2].map(|part| qkv.matrices.get(part)),
            Self::GateUp { gate, up, .. } => [Some(gate), Some(up), None],
            Self::Project { matrix, .. } | Self::SharedExpert { down: matrix } => [Some(matrix), None, None],
            Self::Convolution(op) => op.matrices.each_ref().map(Some),
            Self::Encoder(_)
            | Self::Embed { .. }
            | Self::Attend { .. }
            | Self::Linear { .. }
            | Self::DeltaNet(_)
            | Self::LayerInputs { .. }
            | Self::GateLayerInput { .. }
            | Self::Route { .. }
            | Self::Experts { .. }
            | Self::Scale { .. }
            | Self::KeepOutputRows
            | Self::Logits { .. }
            | Self::CapLogits { .. }
            | Self::Sample => [None; MAX_ADAPTABLE],
        };
        matrices.into_iter().flatten()
    }

    /// What it remembers of a sequence, besides keys and values.
    pub fn state(&self) -> Option<OpState> {
        match self {
            Self::DeltaNet(op) => {
                Some(OpState { heads: op.first_state..op.first_state + op.shape.heads, head_len: op.shape.state_len() })
            }
            Self::Convolution(op) => Some(OpState { heads: op.state..op.state + 1, head_len: op.state_len() }),
            Self::Encoder(_)
            | Self::Embed { .. }
            | Self::Qkv(_)
            | Self::SharedExpert { .. }
            | Self::Attend { .. }
            | Self::Linear { .. }
            | Self::LayerInputs { .. }
            | Self::GateLayerInput { .. }
            | Self::Route { .. }
            | Self::Experts { .. }
            | Self::Scale { .. }
            | Self::GateUp { .. }
            | Self::Project { .. }
            | Self::KeepOutputRows
            | Self::Logits { .. }
            | Self::CapLogits { .. }
            | Self::Sample => None,
        }
    }

    /// The tensors that it reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        match self {
            Self::Encoder(op) => op.tensors(),
            Self::Embed { table, .. } => vec![table.id],
            Self::Qkv(qkv) => {
                let norms = qkv.head_norms.iter().chain([&qkv.norm]).map(|norm| norm.weight.id);
                let biases = qkv.biases.iter().map(|bias| bias.id);
                norms.chain(biases).chain(qkv.matrices.iter().map(|matrix| matrix.id)).collect()
            }
            Self::GateUp { norm, gate, up, .. } => vec![norm.weight.id, gate.id, up.id],
            Self::Project { matrix, bias, post_norm, .. } => {
                bias.iter().chain(post_norm.iter().map(|norm| &norm.weight)).map(|v| v.id).chain([matrix.id]).collect()
            }
            Self::Logits { norm, head } => vec![norm.weight.id, head.id],
            Self::Linear { norm, matrices } => {
                norm.iter().map(|norm| norm.weight.id).chain(matrices.iter().map(|matrix| matrix.id)).collect()
            }
            Self::DeltaNet(op) => vec![op.filter.id, op.decay_rates.id, op.step_biases.id, op.norm.weight.id],
            Self::LayerInputs { norm, .. } => vec![norm.weight.id],
            Self::GateLayerInput { gate, .. } => vec![gate.id],
            Self::Convolution(op) => [&[op.norm.weight.id, op.filter.id][..], &op.matrices.map(|m| m.id)].concat(),
            Self::SharedExpert { down } => vec![down.id],
            Self::Route(routing) => routing.biases.iter().chain(&routing.scales).map(|vector| vector.id).collect(),
            Self::Experts(op) => {
                op.common_tensors().into_iter().chain(op.experts.iter().flat_map(Expert::tensors)).collect()
            }
            Self::Attend { sinks, .. } => sinks.iter().map(|sinks| sinks.id).collect(),
            Self::Scale { .. } | Self::KeepOutputRows => Vec::new(),
            Self::CapLogits { .. } | Self::Sample => Vec::new(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Encoder(op) => op.name(),
            Self::Embed { .. } => "embed",
            Self::Qkv(_) => "qkv",
            Self::Attend { .. } => "attend",
            Self::GateUp { .. } => "gate_up",
            Self::Project { input: ProjectInput::Attended, .. } => "attention_out",
            Self::Project { input: ProjectInput::Hidden, .. } => "down",
            Self::KeepOutputRows => "keep_output_rows",
            Self::Logits { .. } => "logits",
            Self::Linear { .. } => "linear",
            Self::DeltaNet(_) => "delta_net",
            Self::LayerInputs { .. } => "layer_inputs",
            Self::GateLayerInput { .. } => "gate_layer_input",
            Self::Convolution(_) => "convolution",
            Self::SharedExpert { .. } => "shared_expert",
            Self::Route { .. } => "route",
            Self::Experts { .. } => "experts",
            Self::Scale { .. } => "scale",
            Self::CapLogits { .. } => "cap_logits",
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
    /// The layers that attend to keys and values.
    pub layers: Vec<LayerCache>,
    pub ropes: Vec<Rope>,
    pub ops: Vec<Op>,
    /// The ops of each of the model's layers, whose weights move between tiers together.
    pub layer_ops: Vec<Range<usize>>,
    /// The final norm's weights have been divided by it, to scale the logits. Pooled states are multiplied by it again.
    pub logit_divisor: f32,
}

impl Program {
    /// Settles the frequencies for an engine's whole life. Switching as a sequence grows would spoil its cached keys.
    pub fn fit_context(&mut self, tokens: usize) {
        for rope in &mut self.ropes {
            if let Some(short) = rope.short.take().filter(|short| tokens <= short.most_tokens) {
                rope.frequencies = short.frequencies;
            }
        }
    }

    pub fn states(&self) -> impl Iterator<Item = OpState> {
        self.ops.iter().filter_map(Op::state)
    }

    pub fn heads(&self, layer: usize) -> Heads {
        self.layers[layer].heads
    }
}
