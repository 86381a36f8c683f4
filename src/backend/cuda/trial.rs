//! Chooses among [`Variants`] at load, by timing them on the card.
//!
//! The trial decodes through a few copies of the model's feed-forward block, which holds most of its weights. The
//! copies have random values and together outgrow the L2 cache. Each variant in turn races the best so far, and takes
//! its place only if it runs, gives the same bits and is clearly faster. The trial leaves nothing on the card.

use fastrand::Rng;

use super::Cuda;
use super::device::{Device, Launch};
use super::ops::matrix_bytes;
use super::scratch::{Area, padded};
use super::variants::{Loads, Variants};
use crate::backend::self_test::{random_matrix, random_values};
use crate::backend::{Address, Backend, Batch, Bundle, Input, Pass, PassShape};
use crate::model::{Activation, CacheLayout, KvType, Matrix, Norm, Op, Program, ProjectInput, TensorId, Vector};
use crate::pool::SharedPool;
use crate::weights::Tensor;
use crate::weights::packed::STRIP;
use crate::{ErrorKind, Result};

/// A model with smaller blocks is too quick for the choice to matter.
const SMALLEST_BLOCK_BYTES: usize = 1 << 20;
/// Cards have up to 1 MB of L2 cache for each multiprocessor.
const BYTES_A_MULTIPROCESSOR: usize = 2 << 20;
/// One block's last kernel must lead into another's first.
const FEWEST_BLOCKS: usize = 2;
/// Each matrix repeats this many random strips, so that little has to be made and uploaded.
const DISTINCT_STRIPS: usize = 7;
const ROWS: usize = 2;
/// The fastest round counts. A variant's first has no graph yet, and its second builds one.
const ROUNDS: usize = 5;
/// A smaller gain may be noise.
const LEAST_GAIN: f32 = 1.02;

const CHANGES: [fn(Variants) -> Variants; 4] = [
    |best| Variants { starts_early: true, ..best },
    |best| Variants { slices_columns: true, ..best },
    |best| Variants { loads: Loads::LatePrefetch, ..best },
    |best| Variants { loads: Loads::Staged, ..best },
];

/// The trial's model. Its tensors are the embedding table, the norm, and then each block's three matrices.
struct Course {
    program: Program,
    cache: CacheLayout,
    table: Matrix,
    /// The gate, the up projection and the down projection.
    block: [Matrix; 3],
    /// Of each tensor, in one buffer.
    offsets: Vec<usize>,
    bytes: usize,
}

/// A pass, encoded with some variants.
struct Runner {
    variants: Variants,
    launches: Vec<Launch>,
}

/// The model's first feed-forward block. The experts that a row takes count as one block.
fn feed_forward(model: &Program) -> Option<[Matrix; 3]> {
    model.ops.windows(2).find_map(|ops| match ops {
        [Op::GateUp { gate, up, .. }, Op::Project { matrix, .. }] => Some([*gate, *up, *matrix]),
        [Op::Route(routing), Op::Experts(mixture)] => {
            let expert = mixture.experts.first()?;
            let hidden = routing.chosen * expert.gate.rows;
            let down = Matrix { columns: hidden, ..expert.down };
            Some([Matrix { rows: hidden, ..expert.gate }, Matrix { rows: hidden, ..expert.up }, down])
        }
        _ => None,
    })
}

impl Course {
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

    /// Uploads the start of each of the first block's matrices, and copies it over the rest on the card.
    fn fill(&self, cuda: &mut Cuda, pool: &SharedPool, tensors: &[Address]) -> Result<()> {
        let rng = &mut Rng::with_seed(1);
        let norm = Tensor::Vector(random_values(self.program.width, 1.0, 0.5, rng));
        let mut start_of = |matrix: Matrix| {
            let data = random_matrix(Matrix { rows: matrix.rows.min(DISTINCT_STRIPS * STRIP), ..matrix }, rng);
            Tensor::Matrix { data, stored: matrix.kind }
        };
        let [gate, up, down] = self.block;
        let starts = [start_of(self.table), norm, start_of(gate), start_of(up), start_of(down)];
        for (tensor, &to) in starts.iter().zip(tensors) {
            Bundle::new([tensor.clone()]).write_all(cuda, &mut pool.lock(), to, 1 << 20)?;
        }
        for ((start, matrix), &at) in starts[2..].iter().zip(&self.block).zip(&tensors[2..]) {
            repeat(cuda, at, start.device_bytes(), matrix_bytes(matrix))?;
        }
        repeat(cuda, tensors[2], self.offsets[5] - self.offsets[2], self.bytes - self.offsets[2])
    }
}

/// Fills `bytes` bytes with copies of the first `filled`.
fn repeat(cuda: &mut Cuda, at: Address, mut filled: usize, bytes: usize) -> Result<()> {
    while filled < bytes {
        cuda.copy(at, at.plus(filled), filled.min(bytes - filled))?;
        filled *= 2;
    }
    Ok(())
}

impl Runner {
    /// As a graph where it can, since decoding runs as one.
    fn enqueue(&self, device: &mut Device) -> Result<()> {
        // Graphs are told apart by a place in a pass, which here only has to differ between variants.
        let place = 2 * self.variants.loads as usize + usize::from(self.variants.slices_columns);
        if device.replay(place, self.launches.iter())? {
            return Ok(());
        }
        self.launches.iter().try_for_each(|launch| device.launch(launch))
    }
}

impl Cuda {
    /// Keeps the default variants if the trial has no room in `spare_bytes`.
    pub(super) fn run_trial(&mut self, model: &Program, pool: &SharedPool, spare_bytes: usize) -> Result<()> {
        let Some(course) = self.largest_course(model, spare_bytes)? else { return Ok(()) };
        let fastest = self.allocate(course.bytes).and_then(|buffer| {
            let fastest = self.find_fastest(&course, pool, Address::start_of(buffer));
            self.release_scratch();
            self.free(buffer);
            fastest
        });
        self.choices.forced_variants = None;
        let _current = self.device.make_current()?;
        self.device.release_graphs();
        match fastest {
            Ok(variants) => self.choices.variants = variants,
            Err(error) if error.kind == ErrorKind::OutOfMemory => {}
            Err(error) => return Err(error.within("timing the kernels")),
        }
        Ok(())
    }

    fn largest_course(&self, model: &Program, spare_bytes: usize) -> Result<Option<Course>> {
        let Some(block) = feed_forward(model) else { return Ok(None) };
        let block_bytes: usize = block.iter().map(matrix_bytes).sum();
        if block_bytes < SMALLEST_BLOCK_BYTES {
            return Ok(None);
        }
        let wanted = (self.device.properties.multiprocessors * BYTES_A_MULTIPROCESSOR).div_ceil(block_bytes);
        let shape = PassShape { rows: ROWS, outputs: 0, context_tokens: ROWS };
        for blocks in (FEWEST_BLOCKS..=wanted.min(model.layer_ops.len()).max(FEWEST_BLOCKS)).rev() {
            let course = Course::new(block, blocks);
            let scratch_bytes = self.scratch_needed(&course.program, &course.cache, shape)?;
            if self.allocated_size(course.bytes) + scratch_bytes <= spare_bytes {
                return Ok(Some(course));
            }
        }
        Ok(None)
    }

    fn find_fastest(&mut self, course: &Course, pool: &SharedPool, start: Address) -> Result<Variants> {
        let tensors: Vec<Address> = course.offsets.iter().map(|&offset| start.plus(offset)).collect();
        course.fill(self, pool, &tensors)?;
        let mut batch = Batch::default();
        batch.push_span(0, (0..ROWS as u32).map(Input::Token));
        let Course { program, cache, .. } = course;
        let pass = Pass { program, cache, tensors: &tensors, batch: &batch, streams: &[], ready_ops: usize::MAX };

        let _current = self.device.make_current()?;
        let mut best = self.encode_with(Variants::default(), pass)?;
        best.enqueue(&mut self.device)?;
        let expected = self.read_residual(program)?;
        for change in CHANGES {
            let challenger = self.encode_with(change(best.variants), pass)?;
            // A card that this has ruined says so again at its next use.
            if challenger.launches != best.launches
                && self.is_faster(&challenger, &best).unwrap_or(false)
                && self.read_residual(program)? == expected
            {
                best = challenger;
            }
        }
        Ok(best.variants)
    }

    fn encode_with(&mut self, variants: Variants, pass: Pass) -> Result<Runner> {
        self.choices.forced_variants = Some(variants);
        self.begin(pass)?;
        let launches = self.commands.iter().filter_map(|command| command.launch().copied()).collect();
        Ok(Runner { variants, launches })
    }

    /// They take turns, so that a card whose clock is still rising favours neither. The challenger runs last.
    fn is_faster(&mut self, challenger: &Runner, best: &Runner) -> Result<bool> {
        let turns = [best, challenger].repeat(ROUNDS);
        let seconds = self.time_each(&turns, |device, runner| runner.enqueue(device))?;
        let fastest = |turn: usize| seconds[turn..].iter().step_by(2).copied().fold(f32::INFINITY, f32::min);
        Ok(fastest(1) * LEAST_GAIN < fastest(0))
    }

    fn read_residual(&mut self, program: &Program) -> Result<Vec<u8>> {
        let mut bytes = vec![0; ROWS * padded(program.width) * size_of::<f32>()];
        self.device.read(self.scratch.address(Area::Residual), &mut bytes)?;
        Ok(bytes)
    }
}
