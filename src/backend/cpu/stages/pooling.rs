//! Pooling, in place: the pooled rows follow the outputs' in the residual, and each range's sum replaces its first.

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::math;
use crate::backend::cpu::memory::run;
use crate::backend::cpu::simd::with_simd;
use crate::model::Norm;

const ROWS_PER_TASK: usize = 16;
const COLUMNS_PER_TASK: usize = 256;

impl Context<'_> {
    pub(super) fn normalize_pooled_rows(&self, norm: Norm, runner: &mut StageRunner) -> bool {
        let norm = self.norm(norm);
        let rows = self.pass.batch.outputs.len()..self.scratch.kept_rows.len();
        runner.run(rows.len().div_ceil(ROWS_PER_TASK), &|_, task| {
            with_simd!(self.set, |s| for row in rows.clone().skip(task * ROWS_PER_TASK).take(ROWS_PER_TASK) {
                // SAFETY: this task owns the row.
                math::rms_norm(s, norm, unsafe { self.scratch.residual.write(self.row(row)) });
            });
        })
    }

    pub(super) fn add_pooled_rows(&self, runner: &mut StageRunner) -> bool {
        let batch = self.pass.batch;
        let width = self.pass.program.width;
        let runs = width.div_ceil(COLUMNS_PER_TASK);
        runner.run(batch.pooled_ranges.len() * runs, &|_, task| {
            let range = task / runs;
            let column = task % runs * COLUMNS_PER_TASK;
            let part = |row| run(self.row(row).start + column, COLUMNS_PER_TASK.min(width - column));
            let rows = run(self.scratch.pooled_starts[range], batch.pooled_ranges[range].len());
            // SAFETY: this task owns these columns of the range's rows.
            let sum = unsafe { self.scratch.residual.write(part(rows.start)) };
            with_simd!(self.set, |_s| {
                math::add(sum, &batch.pooled_before[range * width + column..]);
                for row in rows.skip(1) {
                    // SAFETY: as above.
                    math::add(sum, unsafe { self.scratch.residual.read(part(row)) });
                }
            });
        })
    }
}
