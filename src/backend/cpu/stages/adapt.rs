//! Adapters: one stage before an op's products takes their input down, and each product's tasks add the rest.

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::low_rank;
use crate::backend::cpu::kernels::product::Lanes;
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::padded;
use crate::backend::cpu::simd::with_simd;
use crate::backend::{Adapted, Address, LowRank};
use crate::model::{MAX_ADAPTABLE, Matrix, Op, ProjectInput};
use crate::weights::packed::STRIP;

/// Multiply-adds that keep a task near 20 µs; each needs a load of its own.
const TASK_WORK: usize = 1 << 19;

impl Context<'_> {
    /// The index of the stage in which the op multiplies, if a row of this batch may take an adapter there.
    pub(super) fn adapted_stage(&self) -> Option<usize> {
        let is_adapted = self.scratch.has_adapters && self.op().adaptable().next().is_some();
        is_adapted.then(|| usize::from(!matches!(self.op(), Op::Project { .. } | Op::SharedExpert { .. })))
    }

    fn adapted(&self, row: usize) -> Option<&Adapted> {
        // Keeping every row moves none, so the count tells which numbering holds.
        let row = if self.rows == self.scratch.places.len() { row } else { self.scratch.kept_rows[row] };
        self.pass.batch.spans[self.scratch.places[row].span].adapter.as_ref()
    }

    fn floats(&self, at: Address, first: usize, len: usize) -> &[f32] {
        let bytes = run(at.offset + first * size_of::<f32>(), len * size_of::<f32>());
        // SAFETY: nothing writes adapters during a pass.
        bytemuck::cast_slice(unsafe { self.buffers.get(at.buffer).read(bytes) })
    }

    pub(super) fn lower_inputs(&self, runner: &mut StageRunner) -> bool {
        let op = self.op();
        let is_hidden = matches!(op, Op::Project { input: ProjectInput::Hidden, .. } | Op::SharedExpert { .. });
        let inputs = if is_hidden { &self.scratch.hidden } else { &self.scratch.inputs };
        let adapters = || self.pass.batch.spans.iter().filter_map(|span| span.adapter.as_ref());
        let terms = op.adaptable().flat_map(|matrix| adapters().filter_map(|adapted| adapted.term(matrix.id)));
        let steps = terms.map(|term| term.rank / LowRank::RANK_STEP).fold(0, usize::max);
        let columns = padded(op.adaptable().map(|matrix| matrix.columns).fold(1, usize::max));
        let per_task = (TASK_WORK / (LowRank::RANK_STEP * columns)).max(1);
        let runs = self.rows.div_ceil(per_task);
        runner.run(op.adaptable().count() * steps * runs, &|_, task| {
            let part = task / runs / steps;
            let first_rank = task / runs % steps * LowRank::RANK_STEP;
            let matrix = op.adaptable().nth(part).expect("tasks are counted from the matrices");
            // SAFETY: this stage does not store to the inputs.
            let inputs = (unsafe { inputs.view(self.rows, matrix) }, matrix.kind.input_type());
            let first_row = task % runs * per_task;
            with_simd!(self.set, |s| for row in first_row..self.rows.min(first_row + per_task) {
                let Some(adapted) = self.adapted(row) else { continue };
                let Some(term) = adapted.term(matrix.id).filter(|term| first_rank < term.rank) else { continue };
                let down = self.floats(term.down, first_rank * columns, LowRank::RANK_STEP * columns);
                let low = low_rank::lower(s, down, inputs, row).map(|sum| sum * adapted.scale);
                // SAFETY: this task owns these ranks of this row and matrix.
                unsafe { self.scratch.low.write(run(low_start(row, part) + first_rank, low.len())) }
                    .copy_from_slice(&low);
            });
        })
    }

    /// Adds each row's adapter to its total for one strip.
    pub(super) fn add_low_rank(&self, matrix: &Matrix, strip: usize, first_row: usize, totals: &mut [Lanes]) {
        let Some(part) = self.op().adaptable().position(|adaptable| adaptable.id == matrix.id) else { return };
        with_simd!(self.set, |s| for (row, total) in (first_row..).zip(totals) {
            let Some(term) = self.adapted(row).and_then(|adapted| adapted.term(matrix.id)) else { continue };
            let up = self.floats(term.up, strip * STRIP * term.rank, STRIP * term.rank);
            // SAFETY: the stage before this one wrote it.
            let low = unsafe { self.scratch.low.read(run(low_start(row, part), term.rank)) };
            low_rank::raise(s, up.as_chunks().0, low, total);
        });
    }
}

fn low_start(row: usize, part: usize) -> usize {
    (row * MAX_ADAPTABLE + part) * LowRank::MAX_RANK
}
