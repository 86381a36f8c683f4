//! Random programs made of the blocks that only some families have.

use engine::model::{Activation, CacheKind, DeltaNet, DeltaShape, Expert, LayerCache, Op, ProjectInput, TokenTable};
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
    FeedForward,
    DeltaNet(DeltaShape),
    /// Experts have the shape's hidden size.
    Experts {
        count: usize,
        chosen: usize,
        renormalizes: bool,
    },
    /// Gates an input of [`LAYER_INPUT_LEN`], and then scales the residual.
    LayerInput,
    KeepOutputRows,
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
                Block::FeedForward => builder.feed_forward().into(),
                Block::DeltaNet(delta) => builder.delta_net(delta, program.states().count() * delta.heads),
                Block::Experts { count, chosen, renormalizes } => builder.experts(count, chosen, renormalizes),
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
        gate.into_iter().chain([Op::Qkv(qkv), Op::Attend { layer, is_gated }, project]).collect()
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

    fn experts(&mut self, count: usize, chosen: usize, renormalizes: bool) -> Vec<Op> {
        let Shape { width, hidden, .. } = *self.shape;
        let router = self.linear(&[count]);
        let first_kind = self.matrices;
        let expert = |_| {
            self.matrices = first_kind;
            Expert {
                gate: self.matrix(hidden, width),
                up: self.matrix(hidden, width),
                down: self.matrix(width, hidden),
            }
        };
        let experts = (0..count).map(expert).collect();
        let experts = Op::Experts { norm: self.norm(width), experts, activation: Activation::Silu };
        vec![router, Op::Route { experts: count, chosen, renormalizes }, experts]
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
