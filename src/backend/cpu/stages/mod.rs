//! Each op as one or more *stages*: sets of small independent tasks, with a barrier after each set.
//!
//! A task owns whole outputs, so which thread runs it, and when, changes nothing. That is also why tasks may share
//! buffers: within a stage, each element is written by one task, and nothing that is written is read by another.
#![allow(unsafe_code)]

mod adapt;
mod attend;
mod convolution;
mod delta_net;
mod encoder;
mod experts;
mod pooling;
mod products;
mod qkv;
mod rows;
mod sides;

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use super::kernels::math::NormWeights;
use super::memory::{Buffers, Region, run};
use super::scratch::{Scratch, Workspace, padded};
use super::simd::InstructionSet;
use crate::Error;
use crate::backend::{Input, Pass, Pick};
use crate::model::{Matrix, Norm, Op, ProjectInput, TensorId, Vector};

/// Where a pass stands: a stage of an op.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub op: usize,
    pub stage: usize,
}

pub type Task<'a> = dyn Fn(&mut Workspace, usize) + Sync + 'a;

pub struct StageSize {
    pub tasks: usize,
    /// How many of them a thread runs between two looks at the clock.
    pub tasks_per_check: usize,
}

/// Runs a stage's tasks, and returns whether all have run.
pub struct StageRunner<'a>(pub &'a mut dyn FnMut(StageSize, &Task) -> bool);

impl StageRunner<'_> {
    fn run(&mut self, tasks: usize, task: &Task) -> bool {
        self.run_sized(StageSize { tasks, tasks_per_check: 1 }, task)
    }

    fn run_sized(&mut self, size: StageSize, task: &Task) -> bool {
        (self.0)(size, task)
    }
}

/// What every task can see.
pub struct Context<'a> {
    pub set: InstructionSet,
    pub threads: usize,
    pub pass: Pass<'a>,
    pub buffers: &'a Buffers,
    pub scratch: &'a Scratch,
    pub cursor: Cursor,
    /// The rows that the op works on: the batch's, after `KeepOutputRows` the kept ones, and from `Logits` the outputs.
    pub rows: usize,
    pub picks: &'a Mutex<Vec<Pick>>,
    /// Set by a task that cannot read its file. The pass then ends with this error.
    pub failure: &'a OnceLock<Error>,
}

impl Context<'_> {
    /// Gives the stage at the cursor to `runner`, or returns `None` if the op has no such stage.
    pub fn run_stage(&self, runner: &mut StageRunner) -> Option<bool> {
        let mut cursor = self.cursor;
        match (self.op(), self.adapted_stage()) {
            (_, Some(stage)) if cursor.stage == stage => return Some(self.lower_inputs(runner)),
            (_, Some(stage)) if cursor.stage > stage => cursor.stage -= 1,
            (Op::Logits { norm, .. }, _) if !self.pass.batch.pooled_ranges.is_empty() => match cursor.stage {
                0 => return Some(self.normalize_pooled_rows(*norm, runner)),
                1 => return Some(self.add_pooled_rows(runner)),
                _ => cursor.stage -= 2,
            },
            _ => {}
        }
        if self.rows == 0 { None } else { self.run_plain_stage(cursor, runner) }
    }

    fn op(&self) -> &Op {
        &self.pass.program.ops[self.cursor.op]
    }

    /// `cursor` counts only the stages that every batch has.
    fn run_plain_stage(&self, cursor: Cursor, runner: &mut StageRunner) -> Option<bool> {
        let ops = &self.pass.program.ops[cursor.op..];
        let consumer = || {
            let projected = ops.iter().find_map(|op| {
                let (Op::Project { matrix, .. } | Op::SharedExpert { down: matrix }) = op else { return None };
                Some(matrix)
            });
            projected.expect("a projection follows attention and gating")
        };
        // An op's arm gives `None` once its stages are over.
        let stage = cursor.stage;
        match &ops[0] {
            Op::Encoder(op) => self.encoder_stage(op, stage, consumer, runner),
            Op::Embed { table, scale } => (stage == 0).then(|| self.embed(table, *scale, runner)),
            Op::Qkv(qkv) => match stage {
                0 => Some(self.normalize(qkv.norm, &qkv.matrices, runner)),
                1 => Some(self.qkv(qkv, runner)),
                _ => None,
            },
            Op::Attend { layer, is_gated, sinks } => match stage {
                0 => Some(self.attend(*layer, runner)),
                1 => Some(self.fold_partials(*layer, *is_gated, *sinks, consumer(), runner)),
                _ => None,
            },
            Op::GateUp { norm, gate, up, activation } => match stage {
                0 => Some(self.normalize(*norm, &[*gate, *up], runner)),
                1 => Some(self.gate_up([gate, up], *activation, consumer(), runner)),
                2 => Some(self.finish_inputs(&self.scratch.hidden, consumer(), runner)),
                _ => None,
            },
            Op::Project { input, matrix, bias, post_norm } => match stage {
                0 => Some(self.project(*input, matrix, *bias, post_norm.is_some(), runner)),
                1 => post_norm.map(|norm| self.add_normalized_branch(norm, runner)),
                _ => None,
            },
            Op::KeepOutputRows => (stage == 0).then(|| self.keep_output_rows(runner)),
            Op::Logits { norm, head } => match stage {
                0 => Some(self.normalize(*norm, &[*head], runner)),
                1 => Some(self.logits(head, runner)),
                _ => None,
            },
            Op::Linear { norm, matrices } => match (stage, norm) {
                (0, Some(norm)) => Some(self.normalize(*norm, matrices, runner)),
                (0, None) => Some(self.take_residual(matrices, runner)),
                (1, _) => Some(self.linear(matrices, runner)),
                _ => None,
            },
            Op::DeltaNet(op) => self.delta_net(op, stage, consumer(), runner),
            Op::LayerInputs { norm, table } => (stage == 0).then(|| self.layer_inputs(*norm, table, runner)),
            Op::GateLayerInput { gate, first, activation } => match stage {
                0 => Some(self.take_residual(&[*gate], runner)),
                1 => Some(self.gate_layer_input(gate, *first, *activation, consumer(), runner)),
                2 => Some(self.finish_inputs(&self.scratch.hidden, consumer(), runner)),
                _ => None,
            },
            Op::Convolution(op) => match stage {
                0 => Some(self.normalize(op.norm, &op.matrices, runner)),
                1 => Some(self.linear(&op.matrices, runner)),
                2 => Some(self.convolve(op, consumer(), runner)),
                _ => None,
            },
            Op::SharedExpert { down } => {
                (stage == 0).then(|| self.project(ProjectInput::Hidden, down, None, true, runner))
            }
            Op::Route(routing) => match stage {
                0 => Some(self.route(routing, runner)),
                1 => Some(self.sort_routes(routing.experts, routing.chosen, runner)),
                _ => None,
            },
            Op::Experts(mixture) => self.experts(mixture, stage, runner),
            Op::Scale { factor } => (stage == 0).then(|| self.scale(*factor, runner)),
            Op::CapLogits { cap } => (stage == 0).then(|| self.cap_logits(*cap, runner)),
            Op::Sample => (stage == 0).then(|| self.sample(runner)),
        }
    }

    fn tensor(&self, id: TensorId, bytes: Range<usize>) -> &[u8] {
        let at = self.pass.tensors[id.0 as usize];
        // SAFETY: nothing writes weights during a pass.
        unsafe { self.buffers.get(at.buffer).read(run(at.offset + bytes.start, bytes.len())) }
    }

    fn vector(&self, vector: Vector) -> &[f32] {
        bytemuck::cast_slice(self.tensor(vector.id, 0..padded(vector.len) * size_of::<f32>()))
    }

    fn norm(&self, norm: Norm) -> NormWeights<'_> {
        NormWeights { weights: self.vector(norm.weight), len: norm.weight.len, epsilon: norm.epsilon }
    }

    fn token(&self, row: usize) -> u32 {
        let Input::Token(token) = self.pass.batch.inputs[row];
        token
    }

    /// Where a row lies in the residual, or in a buffer of its shape.
    fn row(&self, row: usize) -> Range<usize> {
        let width = padded(self.pass.program.width);
        run(row * width, width)
    }

    /// The buffer and bytes of one head's keys (`part` 0) or values (1) in a page.
    fn head_in_page(&self, layer: usize, page: usize, head: usize, part: usize) -> (&Region<u8>, Range<usize>) {
        let page = self.pass.batch.pages[page];
        let bytes = self.pass.cache.kv_type.head_bytes(self.pass.program.heads(layer));
        let start = page.offset + self.pass.cache.slots[layer].offset + (2 * head + part) * bytes;
        (self.buffers.get(page.buffer), run(start, bytes))
    }

    /// Runs `work` on each row. A few rows make a task, as one is less work than handing it to a thread.
    fn each_row(&self, runner: &mut StageRunner, work: &Task) -> bool {
        let per_task = self.rows.div_ceil(self.threads).clamp(2, 16);
        runner.run(self.rows.div_ceil(per_task), &|own, task| {
            for row in task * per_task..self.rows.min((task + 1) * per_task) {
                work(own, row);
            }
        })
    }
}

/// The forms that some matrices' inputs take, each once.
fn input_forms(matrices: &[Matrix]) -> impl Iterator<Item = crate::weights::InputType> {
    let form = |matrix: &Matrix| matrix.kind.input_type();
    let is_first = move |&(index, matrix): &(usize, &Matrix)| {
        matrices[..index].iter().all(|earlier| form(earlier) != form(matrix))
    };
    matrices.iter().enumerate().filter(is_first).map(move |(_, matrix)| form(matrix))
}
