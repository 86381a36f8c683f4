//! Stages whose tasks each multiply a few strips by a run of tokens and finish the results while they are in cache.

use std::ops::Range;

use super::{Context, StageRunner, StageSize};
use crate::backend::cpu::input_buffers::InputBuffers;
use crate::backend::cpu::kernels::math;
use crate::backend::cpu::kernels::product::{Lanes, strip_product};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::{TASK_TOKENS, Workspace, padded};
use crate::backend::cpu::simd::with_simd;
use crate::model::{Activation, Matrix, ProjectInput, Vector};
use crate::weights::packed::{Layout, STRIP};

/// Integer multiply-adds that keep a task near 40 µs on one Zen 5 core; float ones count four times.
const TASK_WORK: usize = 16 << 20;
/// A small model's tasks take a microsecond in decoding, and reading the clock after each would slow it by 4%.
const CHECK_WORK: usize = TASK_WORK / 4;
/// For an encoder. On two Zen 5 cores, MiniLM in Q8_0 ran 9% slower with 24 tokens, and 6% slower with 96.
const ENCODER_TASK_TOKENS: usize = 48;
const ENCODER_TASK_WORK: usize = 2 << 20;

pub(super) type UnitTask<'a> = dyn Fn(&mut Workspace, usize, Range<usize>) + Sync + 'a;

impl Context<'_> {
    /// Runs `work` on each of `units` runs of `unit_rows` rows of `matrix`, for each run of tokens.
    pub(super) fn each_unit(
        &self,
        matrix: &Matrix,
        units: usize,
        unit_rows: usize,
        runner: &mut StageRunner,
        work: &UnitTask,
    ) -> bool {
        let per_token = unit_rows * matrix.columns * if matrix.kind.is_quantized() { 1 } else { 4 };
        if self.pass.program.is_encoder() {
            return self.each_unit_by_tokens(units, per_token, runner, work);
        }
        // Multiples of 12 fill every instruction set's register tiles.
        let most = (TASK_WORK / per_token).clamp(12, TASK_TOKENS) / 12 * 12;
        let runs = self.rows.div_ceil(most);
        let tokens = self.rows.div_ceil(runs).next_multiple_of(12);
        let tasks_per_check = (CHECK_WORK / (per_token * tokens)).max(1);
        runner.run_sized(StageSize { tasks: units * runs, tasks_per_check }, &|own, task| {
            let first = task % runs * tokens;
            work(own, task / runs, first..self.rows.min(first + tokens));
        })
    }

    /// [`Context::each_unit`], with the tokens as the outer loop. An encoder's matrices stay in the shared cache, so it
    /// pays more to keep a run's inputs in the first-level cache, and its rows on one core from stage to stage.
    fn each_unit_by_tokens(
        &self,
        units: usize,
        work_per_token: usize,
        runner: &mut StageRunner,
        work: &UnitTask,
    ) -> bool {
        let tokens = self.rows.div_ceil(self.rows.div_ceil(ENCODER_TASK_TOKENS)).next_multiple_of(6);
        let runs = self.rows.div_ceil(tokens);
        // Each thread still gets several tasks, so that none waits long at the barrier.
        let task_units = (ENCODER_TASK_WORK / (work_per_token * tokens)).min(units * runs / (8 * self.threads)).max(1);
        let tasks_per_run = units.div_ceil(task_units);
        runner.run(runs * tasks_per_run, &|own, task| {
            let first = task / tasks_per_run * tokens;
            let first_unit = task % tasks_per_run * task_units;
            for unit in first_unit..units.min(first_unit + task_units) {
                work(own, unit, first..self.rows.min(first + tokens));
            }
        })
    }

    /// Fills `totals` for the tokens from `first_row`.
    pub(super) fn multiply(
        &self,
        inputs: &InputBuffers,
        matrix: &Matrix,
        strip: usize,
        first_row: usize,
        totals: &mut [Lanes],
    ) {
        let bytes = Layout::new(matrix.kind, matrix.columns).strip_bytes();
        // SAFETY: a stage never stores to the inputs that it multiplies.
        let inputs = unsafe { inputs.view(self.rows, matrix) };
        strip_product(
            self.set,
            matrix.kind,
            self.tensor(matrix.id, run(strip * bytes, bytes)),
            inputs,
            first_row,
            totals,
        );
        if self.scratch.has_adapters {
            self.add_low_rank(matrix, strip, first_row, totals);
        }
    }

    pub(super) fn gate_up(
        &self,
        [gate, up]: [&Matrix; 2],
        activation: Activation,
        consumer: &Matrix,
        runner: &mut StageRunner,
    ) -> bool {
        self.each_unit(gate, gate.rows.div_ceil(STRIP), 2 * STRIP, runner, &|own, strip, tokens| {
            self.gate_up_strip(own, [gate, up], activation, consumer, strip, tokens);
        })
    }

    pub(super) fn gate_up_strip(
        &self,
        own: &mut Workspace,
        [gate, up]: [&Matrix; 2],
        activation: Activation,
        consumer: &Matrix,
        strip: usize,
        tokens: Range<usize>,
    ) {
        let form = consumer.kind.input_type();
        let (gates, ups) = own.totals.all_mut()[..2 * tokens.len()].split_at_mut(tokens.len());
        self.multiply(&self.scratch.inputs, gate, strip, tokens.start, gates);
        self.multiply(&self.scratch.inputs, up, strip, tokens.start, ups);
        with_simd!(self.set, |s| {
            math::gate(s, activation, gates.as_flattened_mut(), ups.as_flattened());
            for (row, values) in tokens.zip(gates) {
                // SAFETY: a strip's outputs are one block, and this task owns it for these rows.
                unsafe { self.scratch.hidden.store(s, form, self.rows, row, strip, values) };
            }
        });
    }

    pub(super) fn project(
        &self,
        input: ProjectInput,
        matrix: &Matrix,
        bias: Option<Vector>,
        to_branch: bool,
        runner: &mut StageRunner,
    ) -> bool {
        let inputs = if input == ProjectInput::Hidden { &self.scratch.hidden } else { &self.scratch.inputs };
        let target = if to_branch { &self.scratch.branch } else { &self.scratch.residual };
        let bias = bias.map(|bias| self.vector(bias));
        self.each_unit(matrix, matrix.rows.div_ceil(STRIP), STRIP, runner, &|own, strip, tokens| {
            let totals = &mut own.totals.all_mut()[..tokens.len()];
            self.multiply(inputs, matrix, strip, tokens.start, totals);
            with_simd!(self.set, |s| for (row, total) in tokens.zip(totals) {
                if let Some(bias) = bias {
                    math::add_block(s, total, &bias[run(strip * STRIP, STRIP)]);
                }
                // SAFETY: this task owns this strip of these rows.
                let out = unsafe { target.write(run(self.row(row).start + strip * STRIP, STRIP)) };
                if to_branch { out.copy_from_slice(total) } else { math::add_block(s, out, total) }
            });
        })
    }

    pub(super) fn logits(&self, head: &Matrix, runner: &mut StageRunner) -> bool {
        self.each_unit(head, head.rows.div_ceil(STRIP), STRIP, runner, &|own, strip, tokens| {
            let totals = &mut own.totals.all_mut()[..tokens.len()];
            self.multiply(&self.scratch.inputs, head, strip, tokens.start, totals);
            for (row, total) in tokens.zip(totals) {
                // SAFETY: this task owns this strip of these rows.
                unsafe { self.scratch.logits.write(run(row * padded(head.rows) + strip * STRIP, STRIP)) }
                    .copy_from_slice(total);
            }
        })
    }
}
