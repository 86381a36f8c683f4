//! What the kernels need to know about a batch, gathered so that one copy takes it all to the device.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::args::{self, LARGEST_VOCABULARY, NO_MASK, RowAdapter, Rule, Slot, TILE_QUERIES, Term};
use super::buffers::Buffers;
use super::ops::matrix_bytes;
use super::scratch::padded;
use crate::Result;
use crate::backend::{
    Adapter, AttentionPlan, AttentionTask, Input, LowRank, Member, Output, Pass, PassShape, QueryTile, RowPlace,
    TileLimits,
};
use crate::error::ensure;
use crate::model::{CacheKind, CacheLayout, EncoderOp, MAX_ADAPTABLE, Matrix, Op, PAGE_TOKENS, Program};
use crate::sample::{Adjustment, Choice, MAX_ADJUSTMENTS};

/// Queries in the larger attention kernel's block. A task's rows are chosen to fill one.
pub const TASK_QUERIES: usize = 32;
/// Up to here a span's segments run side by side, whatever else is in the batch.
const SHORT_SPAN_ROWS: usize = 8;
const ALIGNMENT: usize = 16;

/// One cache group's tables.
pub struct GroupTables {
    pub slots: u64,
    pub members: u64,
    pub row_partials: u64,
    /// Indices into [`Tables::waves`].
    pub waves: Range<usize>,
}

/// One launch of attention.
pub struct WaveTables {
    pub tasks: u64,
    pub task_count: usize,
    pub rows: Range<usize>,
    pub partials: Range<usize>,
    pub most_members: usize,
    /// The keys of all tasks.
    pub keys: usize,
}

/// The `u64` fields are offsets into [`Tables::bytes`]. Rebuilding reuses the memory.
#[derive(Default)]
pub struct Tables {
    pub bytes: Vec<u8>,
    pub tokens: u64,
    pub pages: u64,
    pub kept: u64,
    pub kept_rows: usize,
    /// Rows of a token table.
    pub looked_up: u64,
    pub pooled_starts: u64,
    pub pooled_before: u64,
    /// An encoder's: each row's position and segment, and the tiles of its attention.
    pub places: u64,
    pub query_tiles: u64,
    pub query_tile_count: usize,
    pub row_spans: u64,
    pub spans: u64,
    pub states: u64,
    /// `[adapter][op][matrix]`. The first adapter adds nothing.
    pub terms: u64,
    /// For all rows, and for the kept ones.
    pub row_adapters: [u64; 2],
    /// By op.
    pub experts: Vec<u64>,
    pub choices: u64,
    pub adjustments: u64,
    /// Outputs that need a row to work in.
    pub own_rows: usize,
    /// One per rope.
    pub angles: Vec<u64>,
    pub groups: Vec<GroupTables>,
    pub waves: Vec<WaveTables>,
    plan: AttentionPlan,
    span_adapters: Vec<RowAdapter>,
    row_values: Vec<f32>,
}

impl Tables {
    pub fn build(&mut self, pass: Pass, buffers: &Buffers, multiprocessors: usize) -> Result<()> {
        let Pass { program, cache, batch, .. } = pass;
        let vocabulary = program.vocabulary;
        ensure!(
            vocabulary <= LARGEST_VOCABULARY,
            Unsupported,
            "the vocabulary has {vocabulary} tokens and a GPU takes {LARGEST_VOCABULARY}; use the CPU"
        );
        let known = |token: u32| {
            ensure!(
                (token as usize) < vocabulary,
                InvalidArgument,
                "token {token} is not among the model's {vocabulary}"
            );
            Ok(token)
        };
        let token = |input: &Input| match *input {
            Input::Token(token) => known(token),
        };
        let mut own_rows = 0;
        let choice = |output: &Output| {
            let base = args::Choice {
                own_row: own_rows,
                wants_logprob: output.wants_logprob.into(),
                top_tokens: output.top_tokens as u32,
                first_adjustment: output.adjustments.start as u32,
                adjustments: output.adjustments.len() as u32,
                mask: if output.mask.is_empty() { NO_MASK } else { output.mask.start as u32 },
                ..Default::default()
            };
            own_rows += u32::from(output.changes_logits() || matches!(output.choice, Choice::Draw(_)));
            Ok(match output.choice {
                Choice::Greedy => args::Choice { rule: Rule::Greedy as u32, ..base },
                Choice::Given(token) => args::Choice { rule: Rule::Given as u32, given: known(token)?, ..base },
                Choice::Draw(draw) => args::Choice {
                    rule: Rule::Draw as u32,
                    top_p: draw.top_p,
                    random: draw.random,
                    top_k: draw.top_k,
                    min_mass: draw.min_mass,
                    inverse_temperature: draw.inverse_temperature,
                    ..base
                },
            })
        };

        let bytes = &mut self.bytes;
        bytes.clear();
        self.tokens = append_each(bytes, batch.inputs.iter().map(token))?;
        self.kept = append_each(bytes, batch.kept_rows().map(|row| Ok(row as u32)))?;
        self.kept_rows = batch.kept_rows().count();
        let start = |range: usize| Ok(batch.pooled_ranges[..range].iter().map(|rows| rows.len() as u32).sum::<u32>());
        self.pooled_starts = append_each(bytes, (0..=batch.pooled_ranges.len()).map(start))?;
        self.pooled_before = append(bytes, &batch.pooled_before);
        self.choices = append_each(bytes, batch.outputs.iter().map(choice))?;
        self.own_rows = own_rows as usize;

        self.angles.clear();
        for rope in &program.ropes {
            self.angles.push(start_table(bytes));
            self.row_values.resize(rope.angles_len(), 0.0);
            for RowPlace { position, .. } in batch.rows() {
                rope.angles(position as u32, &mut self.row_values);
                bytes.extend_from_slice(bytemuck::cast_slice(&self.row_values));
            }
        }

        self.experts.clear();
        for (index, op) in program.ops.iter().enumerate() {
            self.experts.push(append_each(bytes, expert_addresses(pass, buffers, index).map(Ok))?);
            if let Op::LayerInputs { table, .. } = op {
                self.looked_up = start_table(bytes);
                self.row_values.resize(table.data.columns, 0.0);
                for input in &batch.inputs {
                    table.row(token(input)?, &mut self.row_values)?;
                    bytes.extend_from_slice(bytemuck::cast_slice(&self.row_values));
                }
            }
        }
        if program.is_encoder() {
            self.add_texts(pass)?;
        }
        if cache.state_pages > 0 {
            self.add_states(pass, buffers)?;
        }
        if batch.has_adapters() {
            self.add_adapters(pass, buffers)?;
        }

        self.groups.clear();
        self.waves.clear();
        (0..cache.groups.len()).try_for_each(|group| self.add_group(pass, group, multiprocessors))?;
        // Last, as these grow most often and a graph's nodes must be changed when a table moves.
        let pages = batch.pages.iter().map(|&page| buffers.on_device(page, cache.page_bytes));
        self.pages = append_each(&mut self.bytes, pages)?;
        let adjustments = batch.adjustments.iter().map(|adjustment| known(adjustment.token).map(|_| *adjustment));
        self.adjustments = append_each(&mut self.bytes, adjustments)?;
        Ok(())
    }

    /// The most that [`Tables::build`] makes of a batch within `shape`.
    pub fn most_bytes(program: &Program, cache: &CacheLayout, shape: PassShape) -> usize {
        let PassShape { rows, outputs, context_tokens } = shape;
        let angles: usize = program.ropes.iter().map(|rope| rope.angles_len()).sum();
        let group = |kind: &CacheKind| {
            let visible = context_tokens - kind.first_visible(context_tokens - 1);
            let pages = outputs * (visible / PAGE_TOKENS + 3) + rows / PAGE_TOKENS;
            let members = AttentionPlan::most_members_in_waves(shape);
            let plan = members * size_of::<(AttentionTask, Member)>() + (rows + 1) * size_of::<u32>();
            pages * size_of::<u64>() + rows * size_of::<Slot>() + plan
        };
        let for_op = |op: &Op| match op {
            Op::LayerInputs { table, .. } => rows * table.data.columns * size_of::<f32>(),
            Op::Experts(mixture) => (mixture.experts.len() * size_of::<[u64; 3]>()).next_multiple_of(ALIGNMENT),
            Op::Encoder(EncoderOp::AddPositions { .. }) => {
                rows * (size_of::<[u32; 2]>() + size_of::<QueryTile>()) + 2 * ALIGNMENT
            }
            Op::Encoder(_)
            | Op::Embed { .. }
            | Op::Qkv(_)
            | Op::Attend { .. }
            | Op::Linear { .. }
            | Op::DeltaNet(_)
            | Op::GateLayerInput { .. }
            | Op::Convolution(_)
            | Op::SharedExpert { .. }
            | Op::Route { .. }
            | Op::Scale { .. }
            | Op::GateUp { .. }
            | Op::Project { .. }
            | Op::KeepOutputRows
            | Op::Logits { .. }
            | Op::CapLogits { .. }
            | Op::Sample => 0,
        };
        let pooling = (outputs * (program.width + 1) + 1) * size_of::<u32>();
        let states = (rows + 2 * outputs) * size_of::<u32>() + outputs * cache.state_pages * size_of::<[u64; 2]>();
        let terms = (outputs + 1) * program.ops.len() * MAX_ADAPTABLE * size_of::<Term>();
        let tables = 15 + program.ropes.len() + 4 * cache.groups.len();
        rows * ((2 + angles) * size_of::<u32>() + 2 * size_of::<RowAdapter>())
            + pooling
            + states
            + terms
            + program.ops.iter().map(for_op).sum::<usize>()
            + outputs * (size_of::<args::Choice>() + MAX_ADJUSTMENTS.min(program.vocabulary) * size_of::<Adjustment>())
            + cache.groups.iter().map(group).sum::<usize>()
            + tables * ALIGNMENT
    }

    fn add_texts(&mut self, Pass { batch, .. }: Pass) -> Result<()> {
        let place = |RowPlace { span, position }| Ok([position as u32, batch.spans[span].segment_at(position) as u32]);
        self.places = append_each(&mut self.bytes, batch.rows().map(place))?;
        self.query_tiles = append_each(&mut self.bytes, batch.query_tiles(TILE_QUERIES).map(Ok))?;
        self.query_tile_count = batch.query_tiles(TILE_QUERIES).count();
        Ok(())
    }

    fn add_states(&mut self, Pass { cache, batch, .. }: Pass, buffers: &Buffers) -> Result<()> {
        let bytes = &mut self.bytes;
        let page = |page| buffers.on_device(page, cache.page_bytes);
        self.row_spans = append_each(bytes, batch.rows().map(|row| Ok(row.span as u32)))?;
        self.spans =
            append_each(bytes, batch.spans.iter().map(|span| Ok([span.rows.start as u32, span.rows.end as u32])))?;
        let states = batch.states.iter().map(|state| Ok([state.before.map_or(Ok(0), page)?, page(state.after)?]));
        self.states = append_each(bytes, states)?;
        Ok(())
    }

    fn add_adapters(&mut self, Pass { program, batch, .. }: Pass, buffers: &Buffers) -> Result<()> {
        let adapter = |span: usize| batch.spans[span].adapter.as_ref().map(|adapted| Arc::as_ptr(&adapted.adapter));
        let first_users = || {
            (0..batch.spans.len())
                .filter(|&span| adapter(span).is_some() && !(0..span).any(|earlier| adapter(earlier) == adapter(span)))
        };
        let term = |adapter: Option<&Adapter>, matrix: Option<&Matrix>| {
            let found = adapter.zip(matrix).and_then(|(adapter, matrix)| *adapter.terms.get(matrix.id.0 as usize)?);
            let Some((LowRank { down, up, rank }, matrix)) = found.zip(matrix) else { return Ok(Term::default()) };
            let is_valid = rank <= LowRank::MAX_RANK && rank.is_multiple_of(LowRank::RANK_STEP);
            ensure!(is_valid, Internal, "an adapter has rank {rank}");
            let factor = |at, len| buffers.on_device(at, rank * padded(len) * size_of::<f32>());
            Ok(Term { down: factor(down, matrix.columns)?, up: factor(up, matrix.rows)?, rank: rank as u64 })
        };
        let adapters = first_users().map(|span| batch.spans[span].adapter.as_ref().map(|adapted| &*adapted.adapter));
        let matrices = || program.ops.iter().flat_map(|op| (0..MAX_ADAPTABLE).map(|index| op.adaptable().nth(index)));
        let terms =
            [None].into_iter().chain(adapters).flat_map(|adapter| matrices().map(move |matrix| term(adapter, matrix)));
        self.terms = append_each(&mut self.bytes, terms)?;

        self.span_adapters.clear();
        for (index, span) in batch.spans.iter().enumerate() {
            let earlier = (0..index).find(|&earlier| adapter(earlier) == adapter(index));
            let last = self.span_adapters.iter().map(|row| row.first_term).max().unwrap_or(0);
            self.span_adapters.push(span.adapter.as_ref().map_or_else(RowAdapter::default, |adapted| {
                let next = last + (program.ops.len() * MAX_ADAPTABLE) as u32;
                RowAdapter {
                    first_term: earlier.map_or(next, |earlier| self.span_adapters[earlier].first_term),
                    scale: adapted.scale,
                }
            }));
        }
        let of_row = |row: usize| Ok(self.span_adapters[batch.spans.partition_point(|span| span.rows.end <= row)]);
        self.row_adapters[0] = append_each(&mut self.bytes, (0..batch.inputs.len()).map(of_row))?;
        self.row_adapters[1] = append_each(&mut self.bytes, batch.kept_rows().map(of_row))?;
        Ok(())
    }

    fn add_group(&mut self, pass: Pass, group: usize, multiprocessors: usize) -> Result<()> {
        let Pass { program, cache, batch, .. } = pass;
        let layers = program.layers.iter().zip(&cache.slots).filter(|(_, slot)| slot.group == group);
        let heads = layers.map(|(layer, _)| layer.heads);
        let per_kv = heads.clone().map(|heads| heads.per_kv()).max().unwrap_or(1);
        let rows = (TASK_QUERIES / per_kv).max(1);
        let limits = TileLimits { rows, short_span_rows: SHORT_SPAN_ROWS, pairs: usize::MAX };
        // A task takes a block for each key and value head.
        let tasks_to_fill = multiprocessors.div_ceil(heads.map(|heads| heads.kv).min().unwrap_or(1));
        let plan = &mut self.plan;
        let bytes = &mut self.bytes;
        plan.build_in_waves(batch, group, cache.groups[group], limits, tasks_to_fill);
        let slot = |RowPlace { span, position }| {
            Ok(Slot { page: batch.table(span, group).page_of(position) as u32, token: (position % PAGE_TOKENS) as u32 })
        };
        let slots = append_each(bytes, batch.rows().map(slot))?;
        let all_tasks = append(bytes, &plan.tasks);
        self.groups.push(GroupTables {
            slots,
            members: append(bytes, &plan.members),
            row_partials: append(bytes, &plan.row_partials),
            waves: self.waves.len()..self.waves.len() + plan.waves.len(),
        });
        for wave in &plan.waves {
            let tasks = &plan.tasks[wave.tasks.clone()];
            self.waves.push(WaveTables {
                tasks: all_tasks + (wave.tasks.start * size_of::<AttentionTask>()) as u64,
                task_count: tasks.len(),
                rows: wave.rows.clone(),
                partials: wave.partials.clone(),
                most_members: tasks.iter().map(|task| task.members as usize).max().unwrap_or(0),
                keys: tasks.iter().map(|task| (task.end_key - task.first_key) as usize).sum(),
            });
        }
        Ok(())
    }
}

/// `[expert][gate, up, down]`, or nothing for another op. An expert that no row needs may be nowhere, which gives nulls.
pub fn expert_addresses<'a>(pass: Pass<'a>, buffers: &'a Buffers, op: usize) -> impl Iterator<Item = u64> + Clone + 'a {
    let experts = if let Op::Experts(mixture) = &pass.program.ops[op] { &mixture.experts[..] } else { &[] };
    let bytes =
        experts.first().map_or([0; 3], |expert| [expert.gate, expert.up, expert.down].each_ref().map(matrix_bytes));
    experts.iter().flat_map(move |expert| {
        let ids = expert.tensors();
        let addresses = [0, 1, 2].map(|part| buffers.find_on_device(pass.tensors[ids[part].0 as usize], bytes[part]));
        if addresses.contains(&None) { [0; 3] } else { addresses.map(Option::unwrap_or_default) }
    })
}

fn start_table(bytes: &mut Vec<u8>) -> u64 {
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes.len() as u64
}

fn append<T: Pod>(bytes: &mut Vec<u8>, items: &[T]) -> u64 {
    let offset = start_table(bytes);
    bytes.extend_from_slice(bytemuck::cast_slice(items));
    offset
}

fn append_each<T: Pod>(bytes: &mut Vec<u8>, items: impl Iterator<Item = Result<T>>) -> Result<u64> {
    let offset = start_table(bytes);
    for item in items {
        bytes.extend_from_slice(bytemuck::bytes_of(&item?));
    }
    Ok(offset)
}
