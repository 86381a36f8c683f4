//! Programs with random weights, in any shape.

mod blocks;

pub use blocks::{Block, MixtureKind};
use engine::backend::self_test::{random_matrix, random_values};
use engine::model::{
    Activation, CacheKind, Heads, LayerCache, Matrix, Norm, Op, Program, ProjectInput, Qkv, Rope, TensorId, Vector,
};
use engine::weights::{Tensor, WeightType};

#[derive(Clone, Debug)]
pub struct Shape {
    pub width: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub heads: Heads,
    /// One per layer; `None` is a layer without attention.
    pub layers: Vec<Option<CacheKind>>,
    /// Matrices take these types in turn.
    pub kinds: Vec<WeightType>,
    /// Adds biases, head norms, post norms and an embedding scale, and uses GELU.
    pub extras: bool,
}

impl Shape {
    /// Two layers, with a partial last group in one product and two groups in another.
    pub fn small(kind: WeightType) -> Self {
        let heads = Heads { query: 6, kv: 2, size: 32 };
        let layers = vec![Some(CacheKind::Full); 2];
        Self { width: 96, hidden: 288, vocabulary: 301, heads, layers, kinds: vec![kind], extras: false }
    }
}

#[derive(Clone)]
pub struct RandomModel {
    pub program: Program,
    pub tensors: Vec<Tensor>,
}

struct Builder<'a> {
    shape: &'a Shape,
    rng: fastrand::Rng,
    tensors: Vec<Tensor>,
    matrices: usize,
}

impl Builder<'_> {
    fn push(&mut self, tensor: Tensor) -> TensorId {
        self.tensors.push(tensor);
        TensorId(self.tensors.len() as u32 - 1)
    }

    fn vector(&mut self, len: usize, centre: f32) -> Vector {
        let values = random_values(len, centre, 0.5, &mut self.rng);
        Vector { id: self.push(Tensor::Vector(values)), len }
    }

    fn norm(&mut self, len: usize) -> Norm {
        Norm { weight: self.vector(len, 1.0), epsilon: 1e-5 }
    }

    /// Outputs have about the inputs' variance.
    fn matrix(&mut self, rows: usize, columns: usize) -> Matrix {
        let kind = self.shape.kinds[self.matrices % self.shape.kinds.len()];
        self.matrices += 1;
        let matrix = Matrix { id: TensorId(self.tensors.len() as u32), kind, rows, columns };
        self.tensors.push(Tensor::Matrix { data: random_matrix(matrix, &mut self.rng), stored: kind });
        matrix
    }

    fn project(&mut self, input: ProjectInput, columns: usize) -> Op {
        let Shape { width, extras, .. } = *self.shape;
        let matrix = self.matrix(width, columns);
        let (bias, post_norm) = extras.then(|| (self.vector(width, 0.0), self.norm(width))).unzip();
        Op::Project { input, matrix, bias, post_norm }
    }

    /// Adds its cache to `layers`.
    fn plain_attention(&mut self, layers: &mut Vec<LayerCache>, kind: CacheKind) -> [Op; 3] {
        let layer = layers.len();
        let heads = self.shape.heads;
        layers.push(LayerCache { kind, heads });
        let qkv = Op::Qkv(self.qkv(layer, usize::from(kind != CacheKind::Full)));
        [
            qkv,
            Op::Attend { layer, is_gated: false, sinks: None },
            self.project(ProjectInput::Attended, heads.query * heads.size),
        ]
    }

    fn feed_forward(&mut self) -> [Op; 2] {
        let Shape { width, hidden, extras, .. } = *self.shape;
        let activation = if extras { Activation::GeluTanh } else { Activation::Silu };
        let norm = self.norm(width);
        let gate_up = Op::GateUp { norm, gate: self.matrix(hidden, width), up: self.matrix(hidden, width), activation };
        [gate_up, self.project(ProjectInput::Hidden, hidden)]
    }

    fn qkv(&mut self, layer: usize, rope: usize) -> Box<Qkv> {
        let Shape { width, heads, extras, .. } = *self.shape;
        let rows = [heads.query, heads.kv, heads.kv].map(|count| count * heads.size);
        Box::new(Qkv {
            norm: self.norm(width),
            matrices: rows.map(|rows| self.matrix(rows, width)).into(),
            biases: rows.iter().filter(|_| extras).map(|&rows| self.vector(rows, 0.0)).collect(),
            head_norms: (0..2 * usize::from(extras)).map(|_| self.norm(heads.size)).collect(),
            rope,
            // Twice the usual, so that attention is sharp enough for a wrong key to show.
            query_scale: 2.0 / (heads.size as f32).sqrt(),
            layer,
        })
    }
}

impl RandomModel {
    pub fn new(shape: &Shape, seed: u64) -> Self {
        let Shape { width, vocabulary, heads, extras, .. } = *shape;
        let mut builder = Builder { shape, rng: fastrand::Rng::with_seed(seed), tensors: Vec::new(), matrices: 0 };
        let table = builder.matrix(vocabulary, width);
        let mut ops = vec![Op::Embed { table, scale: if extras { (width as f32).sqrt() } else { 1.0 } }];
        let mut layers = Vec::new();
        let mut layer_ops = Vec::new();
        for (index, &kind) in shape.layers.iter().enumerate() {
            let first_op = ops.len();
            if let Some(kind) = kind {
                ops.extend(builder.plain_attention(&mut layers, kind));
            }
            if index + 1 == shape.layers.len() {
                ops.push(Op::KeepOutputRows);
            }
            ops.extend(builder.feed_forward());
            layer_ops.push(first_op..ops.len());
        }
        ops.extend([Op::Logits { norm: builder.norm(width), head: builder.matrix(vocabulary, width) }, Op::Sample]);
        let rope = |base: f32| {
            Rope::new((0..heads.size / 2).map(|pair| base.powf(-2.0 * pair as f32 / heads.size as f32)).collect())
        };
        Self {
            program: Program {
                width,
                vocabulary,
                layers,
                ropes: vec![rope(1e5), rope(1e3)],
                ops,
                layer_ops,
                logit_divisor: 1.0,
            },
            tensors: builder.tensors,
        }
    }
}
