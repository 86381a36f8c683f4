//! A model for timing: a few copies of a real model's feed-forward block, which holds most of its weights. The copies
//! have random values, and together they outgrow the caches.

use fastrand::Rng;

use super::ops::matrix_bytes;
use super::scratch::padded;
use crate::Result;
use crate::backend::self_test::{random_matrix, random_values};
use crate::backend::{Address, Backend, Batch, Bundle, Input, Pass, PassShape};
use crate::model::{
    Activation, CacheLayout, EncoderOp, KvType, Matrix, Norm, Op, Program, ProjectInput, TensorId, Vector,
};
use crate::pool::SharedPool;
use crate::weights::Tensor;
use crate::weights::packed::STRIP;

/// A model with smaller blocks is too quick for a choice to matter.
const SMALLEST_BLOCK_BYTES: usize = 1 << 20;
/// One block's last kernel must lead into another's first.
const FEWEST_BLOCKS: usize = 2;
/// Each matrix repeats this many random strips, so that little has to be made and uploaded.
const DISTINCT_STRIPS: usize = 7;

/// Its tensors are the embedding table, the norm, and then each block's three matrices.
pub struct TimingModel {
    pub program: Program,
    cache: CacheLayout,
    table: Matrix,
    /// The gate, the up projection and the down projection.
    block: [Matrix; 3],
    /// Of each tensor, in one buffer.
    offsets: Vec<usize>,
    bytes: usize,
}

/// The model's first feed-forward block. The experts that a row takes count as one block.
fn feed_forward(model: &Program) -> Option<[Matrix; 3]> {
    model.ops.windows(2).find_map(|ops| match ops {
        [Op::GateUp { gate, up, .. }, Op::Project { matrix, .. }] => Some([*gate, *up, *matrix]),
        [Op::Encoder(EncoderOp::Expand { matrix: up, .. }), Op::Project { matrix, .. }] => Some([*up, *up, *matrix]),
        [Op::Route(routing), Op::Experts(mixture)] => {
            let expert = mixture.experts.first()?;
            let hidden = routing.chosen * expert.gate.rows;
            let down = Matrix { columns: hidden, ..expert.down };
            Some([Matrix { rows: hidden, ..expert.gate }, Matrix { rows: hidden, ..expert.up }, down])
        }
        _ => None,
    })
}

impl TimingModel {
    fn new(block: [Matrix; 3], blocks: usize) -> Self {
        let width = block[0].columns;
        let mut offsets = Vec::new();
        let mut bytes = 0;
        let mut add_tensor = |size: usize| {
            offsets.push(bytes);
            bytes += size.next_multiple_of(256);
            TensorId(offsets.len() as u32 - 1)
        };
        let table = Matrix { rows: STRIP, ..block[0] };
        let table = Matrix { id: add_tensor(matrix_bytes(&table)), ..table };
        let norm =
            Norm { weight: Vector { id: add_tensor(padded(width) * size_of::<f32>()), len: width }, epsilon: 1e-5 };
        let mut ops = vec![Op::Embed { table, scale: 1.0 }];
        for _ in 0..blocks {
            let [gate, up, down] = block.map(|matrix| Matrix { id: add_tensor(matrix_bytes(&matrix)), ..matrix });
            ops.push(Op::GateUp { norm, gate, up, activation: Activation::Silu });
            ops.push(Op::Project { input: ProjectInput::Hidden, matrix: down, bias: None, post_norm: None });
        }
        let program = Program {
            width,
            vocabulary: STRIP,
            layers: vec![],
            ropes: vec![],
            ops,
            layer_ops: vec![],
            logit_divisor: 1.0,
        };
        Self { cache: CacheLayout::new(&program, KvType::F16), program, table, block, offsets, bytes }
    }

    /// As many blocks as come to `wanted_bytes` and fit `spare_bytes`, with scratch for passes of `rows` rows. `None` if
    /// too few fit, or if the model's blocks are too small to be timed.
    pub fn largest(
        backend: &dyn Backend,
        model: &Program,
        rows: usize,
        wanted_bytes: usize,
        spare_bytes: usize,
    ) -> Result<Option<Self>> {
        let Some(block) = feed_forward(model) else { return Ok(None) };
        let block_bytes: usize = block.iter().map(matrix_bytes).sum();
        if block_bytes < SMALLEST_BLOCK_BYTES {
            return Ok(None);
        }
        let wanted = wanted_bytes.div_ceil(block_bytes).min(model.layer_ops.len());
        let shape = PassShape { rows, outputs: 0, context_tokens: rows };
        for blocks in (FEWEST_BLOCKS..=wanted.max(FEWEST_BLOCKS)).rev() {
            let timing_model = Self::new(block, blocks);
            let scratch_bytes = backend.scratch_needed(&timing_model.program, &timing_model.cache, shape)?;
            if backend.allocated_size(timing_model.bytes) + scratch_bytes <= spare_bytes {
                return Ok(Some(timing_model));
            }
        }
        Ok(None)
    }

    /// Puts the weights on a back end, and returns where each tensor is. [`TimingModel::unload`] must follow.
    pub fn load(&self, backend: &mut dyn Backend, pool: &SharedPool) -> Result<Vec<Address>> {
        let start = Address::start_of(backend.allocate(self.bytes)?);
        let tensors: Vec<Address> = self.offsets.iter().map(|&offset| start.plus(offset)).collect();
        self.fill(backend, pool, &tensors).inspect_err(|_| backend.free(start.buffer))?;
        Ok(tensors)
    }

    /// Frees the weights and the scratch.
    pub fn unload(backend: &mut dyn Backend, tensors: &[Address]) {
        backend.release_scratch();
        backend.free(tensors[0].buffer);
    }

    pub fn batch(rows: usize) -> Batch {
        let mut batch = Batch::default();
        batch.push_span(0, (0..rows).map(|row| Input::Token((row % STRIP) as u32)));
        batch
    }

    pub fn pass<'a>(&'a self, tensors: &'a [Address], batch: &'a Batch) -> Pass<'a> {
        Pass { program: &self.program, cache: &self.cache, tensors, batch, streams: &[], ready_ops: usize::MAX }
    }

    /// Uploads the start of each of the first block's matrices, and copies it over the rest on the device.
    fn fill(&self, backend: &mut dyn Backend, pool: &SharedPool, tensors: &[Address]) -> Result<()> {
        let rng = &mut Rng::with_seed(1);
        let norm = Tensor::Vector(random_values(self.program.width, 1.0, 0.5, rng));
        let mut start_of = |matrix: Matrix| {
            let data = random_matrix(Matrix { rows: matrix.rows.min(DISTINCT_STRIPS * STRIP), ..matrix }, rng);
            Tensor::Matrix { data, stored: matrix.kind }
        };
        let [gate, up, down] = self.block;
        let starts = [start_of(self.table), norm, start_of(gate), start_of(up), start_of(down)];
        for (tensor, &to) in starts.iter().zip(tensors) {
            Bundle::new([tensor.clone()]).write_all(backend, &mut pool.lock(), to, 1 << 20)?;
        }
        for ((start, matrix), &at) in starts[2..].iter().zip(&self.block).zip(&tensors[2..]) {
            repeat(backend, at, start.device_bytes(), matrix_bytes(matrix))?;
        }
        repeat(backend, tensors[2], self.offsets[5] - self.offsets[2], self.bytes - self.offsets[2])
    }
}

/// Fills `bytes` bytes with copies of the first `filled`.
fn repeat(backend: &mut dyn Backend, at: Address, mut filled: usize, bytes: usize) -> Result<()> {
    while filled < bytes {
        backend.copy(at, at.plus(filled), filled.min(bytes - filled))?;
        filled *= 2;
    }
    Ok(())
}
