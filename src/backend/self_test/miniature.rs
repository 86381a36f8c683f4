//! Shrinks a model's program into probes.
//!
//! A probe keeps what decides which kernels run and which paths they take: the ops and their order, weight types, the
//! size and grouping of heads, and the number of experts. It has fewer heads and rows, and no size beyond the model's.

pub mod encoder;

use fastrand::Rng;

use super::random::{random_matrix, random_values};
use crate::backend::PackedAdapter;
use crate::model::{
    Activation, CacheKind, ClampedGating, Convolution, DeltaNet, DeltaShape, Expert, Factors, Gating, Heads,
    LayerCache, Matrix, MixtureOfExperts, Norm, Op, Program, ProjectInput, Qkv, QueryGrowth, Rope, Routing, Shared,
    TensorId, TokenTable, Vector,
};
use crate::weights::packed::GROUP;
use crate::weights::{BLOCK, Tensor, WeightType};

/// More groups than a block of threads takes in one round.
const MOST_WIDTH: usize = 9 * GROUP;
/// For experts, and for a weight type that may be only in the model's smallest matrices.
const SMALL_HIDDEN: usize = GROUP;
/// A multiple of 32, so that a pass's logits can be read in one go.
const VOCABULARY: usize = 64;
/// Short enough for a window's edge to lie among a probe's keys.
const MOST_WINDOW_TOKENS: usize = 200;
/// A probe's experts take turns with this many sets of weights.
const DISTINCT_EXPERTS: usize = 3;
const LAYER_INPUTS: usize = 2;
const ADAPTER_RANK: usize = 4;

/// An embedding, one block, and the logits; or a block after the one whose results it reads.
pub struct Probe {
    /// For messages.
    pub name: String,
    pub program: Program,
    /// Whether it is there to test a weight type.
    pub is_of_one_type: bool,
    /// The tensors from this one on are the block's.
    pub first_block_tensor: usize,
    tensors: Vec<Blank>,
}

/// A tensor that has no values yet.
enum Blank {
    Matrix(Matrix),
    Vector { len: usize, centre: f32 },
}

pub struct Weights {
    pub tensors: Vec<Tensor>,
    /// It adds to every matrix that an adapter can.
    pub adapter: PackedAdapter,
}

impl Probe {
    pub fn random_weights(&self) -> Weights {
        let rng = &mut Rng::with_seed(1);
        let fill = |blank: &Blank| match *blank {
            Blank::Matrix(matrix) => Tensor::Matrix { data: random_matrix(matrix, rng), stored: matrix.kind },
            Blank::Vector { len, centre } => Tensor::Vector(random_values(len, centre, 0.5, rng)),
        };
        let tensors = self.tensors.iter().map(fill).collect();
        let factors = self.program.ops.iter().flat_map(Op::adaptable).map(|&matrix| Factors {
            matrix,
            down: random_values(ADAPTER_RANK * matrix.columns, 0.0, (matrix.columns as f32).sqrt().recip(), rng),
            up: random_values(matrix.rows * ADAPTER_RANK, 0.0, 0.5, rng),
        });
        Weights { tensors, adapter: PackedAdapter::new(factors.collect()) }
    }
}

fn kinds_in_use(model: &Program) -> impl Iterator<Item = WeightType> {
    let matrices = |op: &Op| if let Op::Embed { table, .. } = op { vec![*table] } else { multiplied(op) };
    let is_in_use = move |kind: &WeightType| model.ops.iter().flat_map(matrices).any(|matrix| matrix.kind == *kind);
    WeightType::ALL.into_iter().filter(is_in_use)
}

/// One for each weight type in use, and then one for each block that is unlike all before it.
pub fn probes(model: &Program) -> Vec<Probe> {
    let mut probes: Vec<Probe> = kinds_in_use(model).map(|kind| of_one_type(model, kind)).collect();

    let table = layer_input_table(model);
    let blocks: Vec<&[Op]> = model.ops.split_inclusive(ends_block).filter(|ops| ops.iter().any(ends_block)).collect();
    for &block in &blocks {
        let mut builder = Builder::new(model, probe_width(model), None);
        builder.layer_input_table = table.clone();
        if let Some(source) = blocks.iter().find(|earlier| is_read_by(model, earlier, block)) {
            builder.add_block(source);
        }
        builder.add_block(block);
        let probe = builder.finish(describe(block));
        if !probes.iter().any(|earlier| earlier.program == probe.program) {
            probes.push(probe);
        }
    }
    probes
}

/// Only an embedding and a head, whose logits are exact, for the model's whole vocabulary.
pub fn head_alone(vocabulary: usize) -> Probe {
    let table = Matrix { id: TensorId(0), kind: WeightType::Q8_0, rows: vocabulary, columns: BLOCK };
    let norm = Norm { weight: Vector { id: TensorId(1), len: BLOCK }, epsilon: 1e-5 };
    let ops = vec![Op::Embed { table, scale: 1.0 }, Op::KeepOutputRows, Op::Logits { norm, head: table }, Op::Sample];
    Probe {
        name: "the head".into(),
        program: Program {
            width: BLOCK,
            vocabulary,
            layers: vec![],
            ropes: vec![],
            ops,
            layer_ops: vec![],
            logit_divisor: 1.0,
        },
        is_of_one_type: false,
        first_block_tensor: 2,
        tensors: vec![Blank::Matrix(table), Blank::Vector { len: BLOCK, centre: 1.0 }],
    }
}

/// The matrices that an op multiplies by. One expert stands for all.
pub fn multiplied(op: &Op) -> Vec<Matrix> {
    match op {
        Op::Qkv(_) | Op::GateUp { .. } | Op::Project { .. } => op.adaptable().copied().collect(),
        Op::Convolution(_) | Op::SharedExpert { .. } => op.adaptable().copied().collect(),
        Op::Encoder(op) => op.matrices().to_vec(),
        Op::Linear { matrices, .. } => matrices.clone(),
        Op::GateLayerInput { gate: matrix, .. } | Op::Logits { head: matrix, .. } => vec![*matrix],
        Op::Experts(op) => vec![op.experts[0].gate, op.experts[0].up, op.experts[0].down],
        Op::Embed { .. } | Op::Attend { .. } | Op::DeltaNet(_) | Op::LayerInputs { .. } | Op::Route { .. } => vec![],
        Op::Scale { .. } | Op::KeepOutputRows | Op::CapLogits { .. } | Op::Sample => vec![],
    }
}

fn ends_block(op: &Op) -> bool {
    matches!(op, Op::Project { .. } | Op::Experts { .. } | Op::LayerInputs { .. })
}

/// Whether `block` needs more from `earlier` than the residual.
fn is_read_by(model: &Program, earlier: &[Op], block: &[Op]) -> bool {
    let reads = |reader: &Op, writer: &Op| match (reader, writer) {
        (Op::GateLayerInput { .. }, Op::LayerInputs { .. }) => true,
        (Op::Qkv(reader), Op::Qkv(writer)) => {
            model.layers[reader.layer].kind == CacheKind::SharedWith { layer: writer.layer }
        }
        _ => false,
    };
    block.iter().any(|reader| earlier.iter().any(|writer| reads(reader, writer)))
}

fn describe(block: &[Op]) -> String {
    let job = block.iter().find_map(|op| match op {
        Op::Attend { .. } => Some("attention"),
        Op::DeltaNet(_) => Some("the delta rule"),
        Op::Convolution(_) => Some("a short convolution"),
        Op::Experts { .. } => Some("experts"),
        Op::LayerInputs { .. } | Op::GateLayerInput { .. } => Some("layer inputs"),
        _ => None,
    });
    let mut kinds: Vec<&str> = block.iter().flat_map(multiplied).map(|matrix| matrix.kind.name()).collect();
    kinds.sort_unstable();
    kinds.dedup();
    format!("{} with {} weights", job.unwrap_or("a feed-forward block"), kinds.join(" and "))
}

fn probe_width(model: &Program) -> usize {
    model.width.min(MOST_WIDTH).next_multiple_of(BLOCK)
}

/// A feed-forward block, an embedding and a head, all of one type.
fn of_one_type(model: &Program, kind: WeightType) -> Probe {
    let block_columns = kind.block_columns();
    let width = probe_width(model).next_multiple_of(block_columns);
    let hidden = model.ops.iter().find_map(|op| match op {
        Op::GateUp { gate, .. } => Some(gate.rows),
        _ => None,
    });
    let hidden = hidden.unwrap_or(width).min(SMALL_HIDDEN).next_multiple_of(block_columns);
    let mut builder = Builder::new(model, width, Some(kind));
    let gate_up = builder.gate_up([kind; 2], hidden, Activation::Silu);
    let matrix = builder.matrix(kind, width, hidden);
    builder
        .program
        .ops
        .extend([gate_up, Op::Project { input: ProjectInput::Hidden, matrix, bias: None, post_norm: None }]);
    Probe { is_of_one_type: true, ..builder.finish(format!("products of {} weights", kind.name())) }
}

/// All probes share one, as tables are equal only if they are the same.
fn layer_input_table(model: &Program) -> Option<TokenTable> {
    let size = model.ops.iter().find_map(|op| match op {
        Op::LayerInputs { norm, .. } => Some(norm.weight.len),
        _ => None,
    })?;
    let table = Matrix { id: TensorId(0), kind: WeightType::F32, rows: VOCABULARY, columns: LAYER_INPUTS * size };
    Some(TokenTable { data: random_matrix(table, &mut Rng::with_seed(2)), scale: (table.columns as f32).sqrt() })
}

/// The fewest of `count` heads, but at least two, whose columns fill whole blocks of the matrix that projects them.
fn fewest_heads(count: usize, columns_each: usize, block: &[Op]) -> usize {
    let block_columns =
        block.last().map_or(vec![], multiplied).first().map_or(BLOCK, |matrix| matrix.kind.block_columns());
    (2..count).find(|heads| (heads * columns_each).is_multiple_of(block_columns)).unwrap_or(count)
}

struct Builder<'a> {
    model: &'a Program,
    program: Program,
    tensors: Vec<Blank>,
    first_block_op: usize,
    first_block_tensor: usize,
    /// The ops that follow the block.
    ending: Vec<Op>,
    layer_input_table: Option<TokenTable>,
}

impl<'a> Builder<'a> {
    /// Starts with the model's ops that belong to no block. `kind` replaces the types of its embedding and head.
    fn new(model: &'a Program, width: usize, kind: Option<WeightType>) -> Self {
        let program = Program {
            width,
            vocabulary: VOCABULARY,
            layers: vec![],
            ropes: vec![],
            ops: vec![],
            layer_ops: vec![],
            logit_divisor: 1.0,
        };
        let mut builder = Self {
            model,
            program,
            tensors: Vec::new(),
            first_block_op: 0,
            first_block_tensor: 0,
            ending: vec![Op::KeepOutputRows],
            layer_input_table: None,
        };
        for op in &model.ops {
            match op {
                Op::Embed { table, .. } => {
                    // Random blocks with a minimum are far from zero on average. As both input and weights they
                    // would make attention so sharp that rounding decides between keys.
                    let centred = if table.kind.is_quantized() { WeightType::Q8_0 } else { table.kind };
                    let table = builder.matrix(kind.unwrap_or(centred), VOCABULARY, width);
                    // The residual starts smaller than what a block adds, and large enough to matter.
                    builder.program.ops.push(Op::Embed { table, scale: (width as f32).sqrt() / 4.0 });
                }
                Op::Logits { head, .. } => {
                    let head = builder.matrix(kind.unwrap_or(head.kind), VOCABULARY, width);
                    let norm = builder.norm(width);
                    builder.ending.push(Op::Logits { norm, head });
                }
                Op::CapLogits { .. } => builder.ending.push(Op::CapLogits { cap: 4.0 }),
                _ => {}
            }
        }
        // After the block, the final norm would undo it.
        if model.ops.iter().any(|op| matches!(op, Op::Scale { .. })) {
            builder.program.ops.push(Op::Scale { factor: 0.8 });
        }
        builder.first_block_op = builder.program.ops.len();
        builder.first_block_tensor = builder.tensors.len();
        builder
    }

    fn finish(mut self, name: String) -> Probe {
        self.program.layer_ops.push(self.first_block_op..self.program.ops.len());
        self.program.ops.append(&mut self.ending);
        let Self { program, tensors, first_block_tensor, .. } = self;
        Probe { name, program, is_of_one_type: false, first_block_tensor, tensors }
    }

    fn add_block(&mut self, block: &[Op]) {
        let width = self.program.width;
        // The length of the row that the block's last op projects.
        let mut made = 0;
        for op in block {
            let small = match op {
                Op::Encoder(_) => unreachable!("an encoder has probes of its own"),
                Op::Embed { .. } | Op::Scale { .. } | Op::KeepOutputRows => continue,
                Op::Logits { .. } | Op::CapLogits { .. } | Op::Sample => continue,
                Op::Linear { norm, matrices } => self.linear(norm.is_some(), matrices, block),
                Op::Qkv(qkv) => self.qkv(qkv, block),
                Op::Attend { layer, is_gated, sinks } => {
                    let heads = self.heads(*layer, block);
                    made = heads.query * heads.size;
                    let sinks = sinks.map(|_| self.vector(heads.query, 3.0));
                    Op::Attend { layer: self.program.layers.len() - 1, is_gated: *is_gated, sinks }
                }
                Op::DeltaNet(op) => {
                    let shape = delta_shape(op.shape, block);
                    made = shape.heads * shape.value_size;
                    self.delta_net(shape)
                }
                Op::LayerInputs { norm, .. } => {
                    let table = self.layer_input_table.clone().expect("a model with this op has a table");
                    Op::LayerInputs { norm: self.norm(norm.weight.len), table }
                }
                Op::GateLayerInput { gate, activation, .. } => {
                    made = gate.rows;
                    let gate = self.matrix(gate.kind, made, width);
                    Op::GateLayerInput { gate, first: (LAYER_INPUTS - 1) * made, activation: *activation }
                }
                Op::Convolution(op) => {
                    made = op.channels().min(MOST_WIDTH);
                    Op::Convolution(Box::new(Convolution {
                        norm: self.norm(width),
                        matrices: op.matrices.map(|matrix| self.matrix(matrix.kind, made, width)),
                        filter: self.vector(op.taps * made, 0.2),
                        taps: op.taps,
                        state: 0,
                    }))
                }
                Op::SharedExpert { down } => Op::SharedExpert { down: self.matrix(down.kind, width, made) },
                Op::Route(routing) => Op::Route(Routing {
                    biases: routing.biases.map(|_| self.vector(routing.experts, 0.0)),
                    scales: routing.scales.map(|_| self.vector(routing.experts, 1.0)),
                    ..*routing
                }),
                Op::Experts(mixture) => self.experts(mixture),
                Op::GateUp { gate, up, activation, .. } => {
                    made = gate.rows.min(MOST_WIDTH);
                    self.gate_up([gate.kind, up.kind], made, *activation)
                }
                Op::Project { input, matrix, bias, post_norm } => Op::Project {
                    input: *input,
                    matrix: self.matrix(matrix.kind, width, made),
                    bias: bias.map(|_| self.vector(width, 0.0)),
                    post_norm: post_norm.map(|_| self.norm(width)),
                },
            };
            self.program.ops.push(small);
        }
    }

    fn heads(&self, layer: usize, block: &[Op]) -> Heads {
        let LayerCache { kind, heads } = self.model.layers[layer];
        if matches!(kind, CacheKind::SharedWith { .. }) {
            return self.program.heads(0);
        }
        // A layer that shares these keys may project them with any type.
        let is_shared = self.model.layers.iter().any(|other| other.kind == CacheKind::SharedWith { layer });
        let kv = if is_shared { heads.kv } else { fewest_heads(heads.kv, heads.per_kv() * heads.size, block) };
        Heads { query: kv * heads.per_kv(), kv, size: heads.size }
    }

    /// Float matrices become Q8_0, so that rounding cannot change a route and the delta rule's inputs are exact.
    fn linear(&mut self, has_norm: bool, matrices: &[Matrix], block: &[Op]) -> Op {
        let side_rows = block.iter().find_map(|reader| match reader {
            Op::Attend { layer, .. } => {
                let heads = self.heads(*layer, block);
                Some(vec![heads.query * heads.size])
            }
            Op::DeltaNet(op) => {
                let shape = delta_shape(op.shape, block);
                Some(vec![shape.channels(), shape.heads * shape.value_size, shape.heads, shape.heads])
            }
            Op::LayerInputs { norm, .. } => Some(vec![LAYER_INPUTS * norm.weight.len]),
            _ => None,
        });
        let side_rows = side_rows.unwrap_or_else(|| matrices.iter().map(|matrix| matrix.rows).collect());
        let width = self.program.width;
        let shrink = |(matrix, rows): (&Matrix, usize)| {
            self.matrix(if matrix.kind.is_quantized() { matrix.kind } else { WeightType::Q8_0 }, rows, width)
        };
        let matrices = matrices.iter().zip(side_rows).map(shrink).collect();
        Op::Linear { norm: has_norm.then(|| self.norm(width)), matrices }
    }

    fn qkv(&mut self, qkv: &Qkv, block: &[Op]) -> Op {
        let heads = self.heads(qkv.layer, block);
        let kind = match self.model.layers[qkv.layer].kind {
            CacheKind::Full => CacheKind::Full,
            CacheKind::Window { tokens } => CacheKind::Window { tokens: tokens.min(MOST_WINDOW_TOKENS) },
            CacheKind::SharedWith { .. } => CacheKind::SharedWith { layer: 0 },
        };
        self.program.layers.push(LayerCache { kind, heads });
        let rope = &self.model.ropes[qkv.rope];
        // A short period, so that the few positions of the test differ.
        let query_growth = rope.query_growth.map(|growth| QueryGrowth { period_tokens: 2, ..growth });
        self.program.ropes.push(Rope { query_growth, ..Rope::new(rope.frequencies.clone()) });

        let width = self.program.width;
        let rows = [heads.query, heads.kv, heads.kv].map(|count| count * heads.size);
        Op::Qkv(Box::new(Qkv {
            norm: self.norm(width),
            matrices: qkv
                .matrices
                .iter()
                .zip(rows)
                .map(|(matrix, rows)| self.matrix(matrix.kind, rows, width))
                .collect(),
            biases: rows[..qkv.biases.len()].iter().map(|&rows| self.vector(rows, 0.0)).collect(),
            head_norms: qkv.head_norms.iter().map(|_| self.norm(heads.size)).collect(),
            rope: self.program.ropes.len() - 1,
            // Twice the usual, so that attention is sharp enough for a wrong key to show.
            query_scale: 2.0 / (heads.size as f32).sqrt(),
            layer: self.program.layers.len() - 1,
        }))
    }

    fn delta_net(&mut self, shape: DeltaShape) -> Op {
        Op::DeltaNet(Box::new(DeltaNet {
            shape,
            filter: self.vector(shape.taps * shape.channels(), 0.2),
            decay_rates: self.vector(shape.heads, -0.6),
            step_biases: self.vector(shape.heads, -1.5),
            norm: self.norm(shape.value_size),
            first_state: 0,
        }))
    }

    fn experts(&mut self, mixture: &MixtureOfExperts) -> Op {
        let experts = &mixture.experts;
        let Expert { gate, up, down } = experts[0];
        let width = self.program.width;
        let hidden = gate.rows.min(SMALL_HIDDEN);
        let expert = |_| Expert {
            gate: self.matrix(gate.kind, hidden, width),
            up: self.matrix(up.kind, hidden, width),
            down: self.matrix(down.kind, width, hidden),
        };
        let distinct: Vec<Expert> = (0..DISTINCT_EXPERTS.min(experts.len())).map(expert).collect();
        let count = experts.len();
        let gating = match mixture.gating {
            Gating::Plain(_) => mixture.gating,
            Gating::Clamped(gating) => {
                let [gate_biases, up_biases, down_biases] =
                    [hidden, hidden, width].map(|rows| self.vector(count * rows.next_multiple_of(BLOCK), 0.0));
                // Low enough for random products to reach.
                Gating::Clamped(ClampedGating { limit: 1.0, slope: gating.slope, gate_biases, up_biases, down_biases })
            }
        };
        let shared = mixture.shared.map(|shared| match shared {
            Shared::Plain | Shared::Gated => shared,
            Shared::Normalized { .. } => {
                let [shared_norm, routed_norm, sum_norm] = [width; 3].map(|len| self.norm(len));
                Shared::Normalized { shared_norm, routed_norm, sum_norm }
            }
        });
        let experts = distinct.into_iter().cycle().take(count).collect();
        Op::Experts(Box::new(MixtureOfExperts { norm: self.norm(width), experts, gating, shared }))
    }

    fn gate_up(&mut self, kinds: [WeightType; 2], hidden: usize, activation: Activation) -> Op {
        let width = self.program.width;
        let [gate, up] = kinds.map(|kind| self.matrix(kind, hidden, width));
        Op::GateUp { norm: self.norm(width), gate, up, activation }
    }

    fn next_id(&self) -> TensorId {
        TensorId(self.tensors.len() as u32)
    }

    fn matrix(&mut self, kind: WeightType, rows: usize, columns: usize) -> Matrix {
        let matrix = Matrix { id: self.next_id(), kind, rows, columns };
        self.tensors.push(Blank::Matrix(matrix));
        matrix
    }

    fn vector(&mut self, len: usize, centre: f32) -> Vector {
        let vector = Vector { id: self.next_id(), len };
        self.tensors.push(Blank::Vector { len, centre });
        vector
    }

    fn norm(&mut self, len: usize) -> Norm {
        Norm { weight: self.vector(len, 1.0), epsilon: 1e-5 }
    }
}

fn delta_shape(shape: DeltaShape, block: &[Op]) -> DeltaShape {
    let per_key_head = shape.heads / shape.key_heads;
    let key_heads = fewest_heads(shape.key_heads, per_key_head * shape.value_size, block);
    DeltaShape { heads: key_heads * per_key_head, key_heads, ..shape }
}
