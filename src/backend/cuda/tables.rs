//! What the kernels need to know about a batch, gathered so that one copy takes it all to the device.

use bytemuck::Pod;

use super::buffers::Buffers;
use super::kernels::{self, LARGEST_VOCABULARY, Rule, Slot};
use crate::Result;
use crate::backend::{AttentionPlan, AttentionTask, Input, Member, Output, Pass, PassShape, Pick, TileLimits};
use crate::error::{ensure, error};
use crate::model::{CacheKind, CacheLayout, PAGE_TOKENS, Program};
use crate::sample::Choice;

/// Queries in the larger attention kernel's block. A task's rows are chosen to fill one.
pub const TASK_QUERIES: usize = 32;
/// Up to here a span has too few rows to fill the device, and its segments run side by side instead.
const SHORT_SPAN_ROWS: usize = 8;
const ALIGNMENT: usize = 16;

/// One cache group's tables.
pub struct GroupTables {
    pub slots: u64,
    pub tasks: u64,
    pub members: u64,
    pub row_partials: u64,
    pub task_count: usize,
    pub most_members: usize,
    pub partials: usize,
    /// The keys of all tasks.
    pub keys: usize,
}

/// The `u64` fields are offsets into [`Tables::bytes`]. Rebuilding reuses the memory.
#[derive(Default)]
pub struct Tables {
    pub bytes: Vec<u8>,
    pub tokens: u64,
    pub pages: u64,
    pub output_rows: u64,
    pub choices: u64,
    pub draws: usize,
    /// One per rope.
    pub angles: Vec<u64>,
    pub groups: Vec<GroupTables>,
    plan: AttentionPlan,
    row_angles: Vec<f32>,
}

impl Tables {
    pub fn build(&mut self, pass: Pass, buffers: &Buffers, last_picks: &[Pick]) -> Result<()> {
        let Pass { program, cache, batch, .. } = pass;
        let vocabulary = program.vocabulary;
        ensure!(
            vocabulary <= LARGEST_VOCABULARY,
            Unsupported,
            "the vocabulary has {vocabulary} tokens and CUDA takes {LARGEST_VOCABULARY}; use the CPU"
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
            Input::Picked(output) => {
                let pick = last_picks.get(output as usize);
                known(pick.ok_or_else(|| error!(Internal, "the last pass had no output {output}"))?.token.unwrap_or(0))
            }
        };
        let mut draws = 0;
        let choice = |output: &Output| {
            let base = kernels::Choice { wants_logprob: output.wants_logprob.into(), ..Default::default() };
            Ok(match output.choice {
                Choice::Greedy => kernels::Choice { rule: Rule::Greedy as u32, ..base },
                Choice::Given(token) => kernels::Choice { rule: Rule::Given as u32, argument: known(token)?, ..base },
                Choice::Draw(draw) => {
                    draws += 1;
                    kernels::Choice {
                        rule: Rule::Draw as u32,
                        argument: draws - 1,
                        top_p: draw.top_p,
                        random: draw.random,
                        top_k: draw.top_k,
                        min_mass: draw.min_mass,
                        inverse_temperature: draw.inverse_temperature,
                        ..base
                    }
                }
            })
        };

        let bytes = &mut self.bytes;
        bytes.clear();
        self.tokens = append_each(bytes, batch.inputs.iter().map(token))?;
        self.output_rows = append_each(bytes, batch.outputs.iter().map(|output| Ok(output.row as u32)))?;
        self.choices = append_each(bytes, batch.outputs.iter().map(choice))?;
        self.draws = draws as usize;

        self.angles.clear();
        for rope in &program.ropes {
            self.angles.push(start_table(bytes));
            self.row_angles.resize(2 * rope.frequencies.len(), 0.0);
            for (_, position) in batch.rows() {
                rope.angles(position as u32, &mut self.row_angles);
                bytes.extend_from_slice(bytemuck::cast_slice(&self.row_angles));
            }
        }

        self.groups.clear();
        (0..cache.groups.len()).try_for_each(|group| self.add_group(pass, group))?;
        // Last, as it grows most often and a graph's nodes must be changed when a table moves.
        let pages = batch.pages.iter().map(|&page| buffers.on_device(page, cache.page_bytes));
        self.pages = append_each(&mut self.bytes, pages)?;
        Ok(())
    }

    /// The most that [`Tables::build`] makes of a batch within `shape`.
    pub fn most_bytes(program: &Program, cache: &CacheLayout, shape: PassShape) -> usize {
        let PassShape { rows, outputs, context_tokens } = shape;
        let angles: usize = program.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum();
        let group = |kind: &CacheKind| {
            let visible = context_tokens - kind.first_visible(context_tokens - 1);
            let pages = outputs * (visible / PAGE_TOKENS + 3) + rows / PAGE_TOKENS;
            let plan = shape.partials() * size_of::<(AttentionTask, Member)>() + (rows + 1) * size_of::<u32>();
            pages * size_of::<u64>() + rows * size_of::<Slot>() + plan
        };
        let tables = 4 + program.ropes.len() + 4 * cache.groups.len();
        (rows * (1 + angles) + outputs) * size_of::<u32>()
            + outputs * size_of::<kernels::Choice>()
            + cache.groups.iter().map(group).sum::<usize>()
            + tables * ALIGNMENT
    }

    fn add_group(&mut self, Pass { program, cache, batch, .. }: Pass, group: usize) -> Result<()> {
        let layers = program.layers.iter().zip(&cache.slots).filter(|(_, slot)| slot.group == group);
        let per_kv = layers.map(|(layer, _)| layer.heads.per_kv()).max().unwrap_or(1);
        let rows = (TASK_QUERIES / per_kv).max(1);
        let (plan, bytes) = (&mut self.plan, &mut self.bytes);
        plan.build(
            batch,
            group,
            cache.groups[group],
            TileLimits { rows, short_span_rows: SHORT_SPAN_ROWS, pairs: usize::MAX },
        );
        let slot = |(span, position): (usize, usize)| {
            Ok(Slot { page: batch.table(span, group).page_of(position) as u32, token: (position % PAGE_TOKENS) as u32 })
        };
        self.groups.push(GroupTables {
            slots: append_each(bytes, batch.rows().map(slot))?,
            tasks: append(bytes, &plan.tasks),
            members: append(bytes, &plan.members),
            row_partials: append(bytes, &plan.row_partials),
            task_count: plan.tasks.len(),
            most_members: plan.tasks.iter().map(|task| task.members as usize).max().unwrap_or(0),
            partials: plan.partials(),
            keys: plan.tasks.iter().map(|task| (task.end_key - task.first_key) as usize).sum(),
        });
        Ok(())
    }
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
