//! The buffers that a pass works in. They grow to the largest pass and are then reused.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::input_buffers::InputBuffers;
use super::kernels::attention::{SCORES, Softmax, query_words};
use super::kernels::product::Lanes;
use super::kernels::sample;
use super::memory::{Region, Touch};
use super::side_scratch::{self, SideScratch};
use super::simd::LANES;
use crate::Result;
use crate::backend::{AttentionPlan, LowRank, Pass, QueryTile, RowPlace, TileLimits};
use crate::model::{Heads, MAX_ADAPTABLE, Op, Program, ProjectInput};
use crate::weights::BLOCK;
use crate::weights::packed::STRIP;

/// The most tokens that one product task takes: their totals then stay in the first-level cache beside the weights.
pub const TASK_TOKENS: usize = 96;
/// Query heads in an attention task.
const TASK_QUERIES: usize = 48;
/// Multiply-adds that keep an attention task near 50 µs on one Zen 5 core.
const ATTENTION_TASK_WORK: usize = 6 << 20;

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(BLOCK)
}

/// The columns that a task of an encoder's attention takes: whole heads that fill at least two whole blocks.
pub fn attention_task_columns(heads: Heads) -> usize {
    (2 * BLOCK..).step_by(BLOCK).find(|columns| columns.is_multiple_of(heads.size)).expect("the range is endless")
}

/// What one thread works in during a task.
#[derive(Default)]
#[repr(align(128))]
pub struct Workspace {
    /// `[strip][token]`.
    pub totals: Region<Lanes>,
    /// One row of any buffer, and one head after it.
    pub row: Region<f32>,
    /// `[query][padded head]`, twice: the queries, then their outputs. The delta rule works here too.
    pub heads: Region<f32>,
    pub scores: Region<f32>,
    pub softmax: Region<Softmax>,
    pub visible: Vec<Range<usize>>,
    pub masses: Region<u32>,
}

/// The elements that a workspace needs for a pass.
#[derive(Clone, Copy)]
struct WorkspaceLengths {
    totals: usize,
    row: usize,
    heads: usize,
    scores: usize,
    queries: usize,
    masses: usize,
}

impl WorkspaceLengths {
    fn new(program: &Program, rows: usize) -> Self {
        let stored = most(program, Heads::stored_size);
        let queries = tile_limits(program).rows * most(program, Heads::per_kv);
        let encoder_keys = program.encoder_positions().map_or(0, |positions| positions.min(rows));
        Self {
            totals: (stored.div_ceil(STRIP) + 1) * TASK_TOKENS,
            row: padded(program.width).max(query_len(program)) + stored,
            heads: (2 * queries * stored).max(side_scratch::workspace_len(program)),
            scores: (queries * SCORES).max(encoder_keys * LANES),
            queries,
            masses: sample::scratch_len(logits_len(program)),
        }
    }
}

impl Workspace {
    /// For passes of up to so many rows.
    pub fn new(program: &Program, rows: usize) -> Result<Self> {
        let mut workspace = Self::default();
        workspace.reserve(WorkspaceLengths::new(program, rows))?;
        Ok(workspace)
    }

    fn reserve(&mut self, lengths: WorkspaceLengths) -> Result<()> {
        self.totals.reserve(lengths.totals)?;
        self.row.reserve(lengths.row)?;
        self.heads.reserve(lengths.heads)?;
        self.scores.reserve(lengths.scores)?;
        self.softmax.reserve(lengths.queries)?;
        self.visible.clear();
        self.visible.reserve(lengths.queries);
        self.masses.reserve(lengths.masses)
    }

    pub fn bytes(&self) -> usize {
        let floats = self.row.bytes() + self.heads.bytes() + self.scores.bytes();
        floats + self.totals.bytes() + self.softmax.bytes() + self.masses.bytes()
    }
}

#[derive(Default)]
pub struct Scratch {
    /// `[row][padded width]`.
    pub residual: Region<f32>,
    /// A projection on its way to a post norm, or a shared expert's output; shaped like `residual`.
    pub branch: Region<f32>,
    /// The normalized residual, or the attended rows.
    pub inputs: InputBuffers,
    pub hidden: InputBuffers,
    /// `[rope][row][head size]`.
    pub angles: Vec<Region<f32>>,
    /// `[row][query head]`, each of [`query_words`].
    pub queries: Region<i32>,
    /// `[partial][query head][padded head]`, and `[partial][query head]`.
    pub partials: Region<f32>,
    pub softmax: Region<Softmax>,
    /// `[output][padded vocabulary]`.
    pub logits: Region<f32>,
    pub side: SideScratch,
    /// One per cache group.
    pub plans: Vec<AttentionPlan>,
    /// An encoder has these in place of plans.
    pub query_tiles: Vec<QueryTile>,
    /// One for each row of the batch.
    pub places: Vec<RowPlace>,
    /// [`crate::backend::Batch::kept_rows`], and where in it each pooled range starts.
    pub kept_rows: Vec<usize>,
    pub pooled_starts: Vec<usize>,
    pub has_adapters: bool,
    /// `[row][adaptable matrix][rank]`: an op's input, taken down by each row's adapter.
    pub low: Region<f32>,
    pub workspaces: Vec<Mutex<Workspace>>,
}

impl Scratch {
    pub fn new(threads: usize) -> Self {
        Self { workspaces: (0..threads).map(|_| Mutex::default()).collect(), ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        let rows = [&self.residual, &self.branch, &self.partials, &self.logits, &self.low];
        let own = |workspace: &Mutex<Workspace>| workspace.lock().unwrap_or_else(PoisonError::into_inner).bytes();
        rows.into_iter().chain(&self.angles).map(Region::bytes).chain(self.workspaces.iter().map(own)).sum::<usize>()
            + self.queries.bytes()
            + self.inputs.bytes()
            + self.hidden.bytes()
            + self.side.bytes()
            + self.softmax.bytes()
    }

    /// The regions of which one task writes many rows.
    fn row_regions(&mut self) -> impl Iterator<Item = &mut dyn Touch> {
        let inputs = [&mut self.inputs, &mut self.hidden].into_iter().flat_map(InputBuffers::regions);
        let inputs = inputs.chain([&mut self.queries as &mut dyn Touch]);
        let floats = [&mut self.residual, &mut self.branch, &mut self.partials, &mut self.logits];
        let sides = self.side.products.iter_mut().chain([&mut self.side.expert_outputs]);
        let low = self.has_adapters.then_some(&mut self.low);
        floats.into_iter().chain(sides).chain(low).map(|region| region as &mut dyn Touch).chain(inputs)
    }

    /// Touches the next few pages that the prepared pass will be the first to use. Returns `false` if none was left.
    pub fn touch_piece(&mut self) -> bool {
        self.row_regions().any(Touch::touch_piece)
    }

    /// Plans the pass's attention and makes room for all that it writes.
    pub fn prepare(&mut self, pass: Pass) -> Result<()> {
        let Pass { program, cache, batch, .. } = pass;
        self.side.kept_rows.clear();
        self.side.kept_rows.extend(batch.kept_rows());
        self.places.clear();
        self.places.extend(batch.rows());
        self.kept_rows.clear();
        self.kept_rows.extend(batch.kept_rows());
        self.pooled_starts.clear();
        self.pooled_starts
            .extend(batch.pooled_ranges.iter().map(|range| self.kept_rows.partition_point(|&row| row < range.start)));
        self.query_tiles.clear();
        if program.is_encoder() {
            self.query_tiles.extend(batch.query_tiles(LANES));
        }
        self.has_adapters = batch.has_adapters();
        for region in self.row_regions() {
            region.want_nothing();
        }
        self.plans.resize_with(cache.groups.len(), AttentionPlan::default);
        let limits = tile_limits(program);
        for (group, plan) in self.plans.iter_mut().enumerate() {
            plan.build(batch, group, cache.groups[group], limits);
        }
        let partials = self.plans.iter().map(AttentionPlan::partials).fold(0, usize::max);
        self.reserve(program, batch.inputs.len(), batch.outputs.len(), partials)
    }

    pub fn reserve(&mut self, program: &Program, rows: usize, outputs: usize, partials: usize) -> Result<()> {
        self.residual.reserve(rows * padded(program.width))?;
        self.low.reserve(rows * MAX_ADAPTABLE * LowRank::MAX_RANK)?;
        self.logits.reserve(outputs * logits_len(program))?;
        self.angles.resize_with(program.ropes.len(), Region::default);
        for (angles, rope) in self.angles.iter_mut().zip(&program.ropes) {
            angles.reserve(rows * rope.angles_len())?;
        }
        let mut routes = 0;
        for op in &program.ops {
            self.side.reserve(op, rows, program.width)?;
            match op {
                Op::Encoder(op) => op.matrices().iter().try_for_each(|matrix| self.inputs.reserve(rows, matrix))?,
                Op::Qkv(qkv) => qkv.matrices.iter().try_for_each(|matrix| self.inputs.reserve(rows, matrix))?,
                Op::GateUp { gate, up, .. } => {
                    [gate, up].iter().try_for_each(|matrix| self.inputs.reserve(rows, matrix))?
                }
                Op::Logits { head, .. } => self.inputs.reserve(rows, head)?,
                Op::Project { input, matrix, post_norm, .. } => {
                    let buffers = if *input == ProjectInput::Hidden { &mut self.hidden } else { &mut self.inputs };
                    buffers.reserve(rows, matrix)?;
                    self.branch.reserve(post_norm.map_or(0, |_| rows * padded(program.width)))?;
                }
                Op::Linear { matrices, .. } => {
                    matrices.iter().try_for_each(|matrix| self.inputs.reserve(rows, matrix))?
                }
                Op::GateLayerInput { gate, .. } => self.inputs.reserve(rows, gate)?,
                Op::Convolution(op) => op.matrices.iter().try_for_each(|matrix| self.inputs.reserve(rows, matrix))?,
                Op::SharedExpert { down } => {
                    self.hidden.reserve(rows, down)?;
                    self.branch.reserve(rows * padded(program.width))?;
                }
                Op::Route(routing) => routes = rows * routing.chosen,
                Op::Experts(mixture) => {
                    let expert = &mixture.experts[0];
                    self.inputs.reserve(routes, &expert.gate)?;
                    self.inputs.reserve(routes, &expert.up)?;
                    self.hidden.reserve(routes, &expert.down)?;
                }
                Op::Embed { .. } | Op::Attend { .. } | Op::KeepOutputRows | Op::Sample => {}
                Op::DeltaNet(_) | Op::LayerInputs { .. } | Op::Scale { .. } | Op::CapLogits { .. } => {}
            }
        }

        self.queries.reserve(rows * most(program, |heads| heads.query * query_words(heads.stored_size())))?;
        self.partials.reserve(partials * query_len(program))?;
        self.softmax.reserve(partials * most(program, |heads| heads.query))?;

        let lengths = WorkspaceLengths::new(program, rows);
        for own in &mut self.workspaces {
            own.get_mut().unwrap_or_else(PoisonError::into_inner).reserve(lengths)?;
        }
        Ok(())
    }
}

fn logits_len(program: &Program) -> usize {
    if program.is_encoder() { 0 } else { padded(program.vocabulary) }
}

/// Of one row, with all its heads.
fn query_len(program: &Program) -> usize {
    most(program, |heads| heads.query * heads.stored_size())
}

fn most(program: &Program, measure: fn(Heads) -> usize) -> usize {
    program.layers.iter().map(|layer| measure(layer.heads)).fold(1, usize::max)
}

fn tile_limits(program: &Program) -> TileLimits {
    let per_kv = most(program, Heads::per_kv);
    let pairs = ATTENTION_TASK_WORK / (2 * per_kv * most(program, Heads::stored_size));
    TileLimits { rows: (TASK_QUERIES / per_kv).max(1), short_span_rows: 8, pairs }
}
