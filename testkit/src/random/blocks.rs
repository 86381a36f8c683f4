//! Random programs made of the blocks that only some families have.

use engine::backend::self_test::random_values;
use engine::model::{
    Activation, CacheKind, ClampedGating, Convolution, DeltaNet, DeltaShape, Expert, Gating, LayerCache,
    MixtureOfExperts, Op, ProjectInput, Routing, Shared, TokenTable, Vector, Weighing,
};
use engine::weights::Tensor;

use super::{Builder, RandomModel, Shape};

#[derive(Clone, Copy, Debug)]
pub enum Block {
    /// With a norm on values, which come from the keys' matrix, and a rotation of only a part of each head.
    Attention {
        kind: CacheKind,
        is_gated: bool,
    },
    /// As in [`RandomModel::new`].
    PlainAttention,
    /// The same, with sinks.
    AttentionWithSinks(CacheKind),
    FeedForward,
    /// Its channels are the shape's hidden size.
    Convolution {
        taps: usize,
    },
    DeltaNet(DeltaShape),
    /// Experts have the shape's hidden size.
    Experts {
        count: usize,
        chosen: usize,
        renormalizes: bool,
    },
    Mixture {
        count: usize,
        chosen: usize,
        kind: MixtureKind,
    },
    /// Gates an input of [`LAYER_INPUT_LEN`], and then scales the residual.
    LayerInput,
    KeepOutputRows,
}

/// What a mixture has beyond [`Block::Experts`].
#[derive(Clone, Copy, Debug)]
pub enum MixtureKind {
    PlainShared,
    GatedShared,
    /// Also has a scale for each expert.
    NormalizedShared,
    /// Also has biases on the scores.
    Clamped,
    /// With biases.
    Sigmoid {
        renormalizes: bool,
    },
}

const LAYER_INPUT_LEN: usize = 64;

impl RandomModel {
    /// Puts each block, as a layer of its own, between an embedding and capped logits. The shape has no layers.
    pub fn of_blocks(shape: &Shape, blocks: &[Block], seed: u64) -> Self {
        let Self { mut program, tensors } = Self::new(shape, seed);
        let mut builder = Builder { shape, rng: fastrand::Rng::with_seed(!seed), tensors, matrices: 0 };
        let mut end = program.ops.split_off(1);
        program.ropes[1].frequencies.truncate(shape.heads.size / 4);
        program.ropes[1].magnitude = 1.2;
        program.ropes[1].query_growth = Some(engine::model::QueryGrowth { rate: 0.1, period_tokens: 8 });
        if blocks.iter().any(|block| matches!(block, Block::LayerInput)) {
            program.ops.extend(builder.layer_inputs(blocks.len() * LAYER_INPUT_LEN));
        }
        for (index, &block) in blocks.iter().enumerate() {
            let ops = match block {
                Block::Attention { kind, is_gated } => {
                    program.layers.push(LayerCache { kind, heads: shape.heads });
                    builder.attention(program.layers.len() - 1, kind, is_gated)
                }
                Block::PlainAttention => builder.plain_attention(&mut program.layers, CacheKind::Full).into(),
                Block::AttentionWithSinks(kind) => {
                    let [qkv, _, project] = builder.plain_attention(&mut program.layers, kind);
                    let sinks = Some(builder.vector(shape.heads.query, 3.0));
                    vec![qkv, Op::Attend { layer: program.layers.len() - 1, is_gated: false, sinks }, project]
                }
                Block::Convolution { taps } => builder.convolution(taps, program.states().count()),
                Block::Mixture { count, chosen, kind } => builder.mixture(count, chosen, kind),
                Block::FeedForward => builder.feed_forward().into(),
                Block::DeltaNet(delta) => builder.delta_net(delta, program.states().count() * delta.heads),
                Block::Experts { count, chosen, renormalizes } => {
                    builder.experts(Routing::plain(count, chosen, renormalizes), Gating::Plain(Activation::Silu), None)
                }
                Block::LayerInput => builder.layer_input(index * LAYER_INPUT_LEN),
                Block::KeepOutputRows => vec![Op::KeepOutputRows],
            };
            program.layer_ops.push(program.ops.len()..program.ops.len() + ops.len());
            program.ops.extend(ops);
        }
        end.insert(1, Op::CapLogits { cap: 4.0 });
        program.ops.extend(end);
        Self { program, tensors: builder.tensors }
    }
}

impl Builder<'_> {
    fn linear(&mut self, rows: &[usize]) -> Op {
        let width = self.shape.width;
        Op::Linear {
            norm: Some(self.norm(width)),
            matrices: rows.iter().map(|&rows| self.matrix(rows, width)).collect(),
        }
    }

    fn attention(&mut self, layer: usize, kind: CacheKind, is_gated: bool) -> Vec<Op> {
        let heads = self.shape.heads;
        let parts = if matches!(kind, CacheKind::SharedWith { .. }) { 1 } else { 3 };
        let mut qkv = self.qkv(layer, 1);
        qkv.matrices[2] = qkv.matrices[1];
        qkv.matrices.truncate(parts);
        qkv.biases.truncate(parts);
        qkv.head_norms = (0..parts).map(|_| self.norm(heads.size)).collect();
        let gate = is_gated.then(|| self.linear(&[heads.query * heads.size]));
        let project = self.project(ProjectInput::Attended, heads.query * heads.size);
        gate.into_iter().chain([Op::Qkv(qkv), Op::Attend { layer, is_gated, sinks: None }, project]).collect()
    }

    fn delta_net(&mut self, shape: DeltaShape, first_state: usize) -> Vec<Op> {
        let values = shape.heads * shape.value_size;
        let op = DeltaNet {
            shape,
            filter: self.vector(shape.taps * shape.channels(), 0.2),
            decay_rates: self.vector(shape.heads, -0.51),
            step_biases: self.vector(shape.heads, -1.5),
            norm: self.norm(shape.value_size),
            first_state,
        };
        let linear = self.linear(&[shape.channels(), values, shape.heads, shape.heads]);
        vec![linear, Op::DeltaNet(Box::new(op)), self.project(ProjectInput::Attended, values)]
    }

    fn convolution(&mut self, taps: usize, state: usize) -> Vec<Op> {
        let Shape { width, hidden: channels, .. } = *self.shape;
        let op = Convolution {
            norm: self.norm(width),
            matrices: [channels; 3].map(|rows| self.matrix(rows, width)),
            filter: self.vector(taps * channels, 0.2),
            taps,
            state,
        };
        vec![Op::Convolution(Box::new(op)), self.project(ProjectInput::Attended, channels)]
    }

    fn experts(&mut self, routing: Routing, gating: Gating, shared: Option<Shared>) -> Vec<Op> {
        let Shape { width, hidden, .. } = *self.shape;
        let mut ops = Vec::new();
        if shared.is_some() {
            let [gate_up, _] = self.feed_forward();
            ops.extend([gate_up, Op::SharedExpert { down: self.matrix(width, hidden) }]);
        }
        let sides = 1 + usize::from(shared == Some(Shared::Gated));
        ops.extend([self.linear(&[routing.experts, 1][..sides]), Op::Route(routing)]);
        let first_kind = self.matrices;
        let expert = |_| {
            self.matrices = first_kind;
            Expert {
                gate: self.matrix(hidden, width),
                up: self.matrix(hidden, width),
                down: self.matrix(width, hidden),
            }
        };
        let experts = (0..routing.experts).map(expert).collect();
        ops.push(Op::Experts(Box::new(MixtureOfExperts { norm: self.norm(width), experts, gating, shared })));
        ops
    }

    fn mixture(&mut self, count: usize, chosen: usize, kind: MixtureKind) -> Vec<Op> {
        let Shape { width, hidden, .. } = *self.shape;
        let mut routing = Routing::plain(count, chosen, true);
        let mut gating = Gating::Plain(Activation::Silu);
        let mut shared = None;
        match kind {
            MixtureKind::PlainShared => shared = Some(Shared::Plain),
            MixtureKind::GatedShared => shared = Some(Shared::Gated),
            MixtureKind::NormalizedShared => {
                let [shared_norm, routed_norm, sum_norm] = [width; 3].map(|len| self.norm(len));
                shared = Some(Shared::Normalized { shared_norm, routed_norm, sum_norm });
                routing.scales = Some(self.vector(count, 1.0));
                gating = Gating::Plain(Activation::GeluTanh);
            }
            MixtureKind::Clamped => {
                let [gate_biases, up_biases, down_biases] =
                    [hidden, hidden, width].map(|rows| self.expert_biases(count, rows));
                gating = Gating::Clamped(ClampedGating { limit: 0.9, slope: 1.7, gate_biases, up_biases, down_biases });
                routing.biases = Some(self.vector(count, 0.0));
            }
            MixtureKind::Sigmoid { renormalizes } => {
                let biases = Some(self.vector(count, 0.0));
                routing = Routing { weighing: Weighing::Sigmoid, renormalizes, biases, ..routing };
            }
        }
        self.experts(routing, gating, shared)
    }

    fn expert_biases(&mut self, count: usize, rows: usize) -> Vector {
        let padded = rows.next_multiple_of(32);
        let mut values = random_values(count * padded, 0.0, 0.5, &mut self.rng);
        for biases in values.chunks_mut(padded) {
            biases[rows..].fill(0.0);
        }
        Vector { len: values.len(), id: self.push(Tensor::Vector(values)) }
    }

    fn layer_inputs(&mut self, len: usize) -> [Op; 2] {
        self.matrix(self.shape.vocabulary, len);
        let Some(Tensor::Matrix { data, .. }) = self.tensors.pop() else { unreachable!("a matrix was just listed") };
        let table = TokenTable { data, scale: (len as f32).sqrt() };
        let linear = Op::Linear { norm: None, matrices: vec![self.matrix(len, self.shape.width)] };
        [linear, Op::LayerInputs { norm: self.norm(LAYER_INPUT_LEN), table }]
    }

    fn layer_input(&mut self, first: usize) -> Vec<Op> {
        let gate = self.matrix(LAYER_INPUT_LEN, self.shape.width);
        let gate = Op::GateLayerInput { gate, first, activation: Activation::GeluTanh };
        vec![gate, self.project(ProjectInput::Hidden, LAYER_INPUT_LEN), Op::Scale { factor: 0.8 }]
    }
}
