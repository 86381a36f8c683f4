//! Stages whose tasks each own whole rows.

use super::{Context, StageRunner, input_forms};
use crate::backend::cpu::input_buffers::InputBuffers;
use crate::backend::cpu::kernels::{math, sample};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::{Workspace, padded};
use crate::backend::cpu::simd::with_simd;
use crate::model::{Matrix, Norm};
use crate::weights::packed::Layout;

impl Context<'_> {
    /// Also computes each row's angles, which every layer shares.
    pub(super) fn embed(&self, table: &Matrix, scale: f32, runner: &mut StageRunner) -> bool {
        let layout = Layout::new(table.kind, table.columns);
        let bytes = self.tensor(table.id, 0..layout.matrix_bytes(table.rows));
        self.each_row(runner, &|_, row| {
            // SAFETY: this task owns the row.
            let residual = unsafe { self.scratch.residual.write(self.row(row)) };
            layout.decode_row(bytes, self.token(row) as usize, residual);
            for x in residual.iter_mut() {
                *x *= scale;
            }
            for (rope, angles) in self.pass.program.ropes.iter().zip(&self.scratch.angles) {
                let size = rope.angles_len();
                // SAFETY: this task owns the row.
                rope.angles(self.scratch.places[row].position as u32, unsafe { angles.write(run(row * size, size)) });
            }
        })
    }

    /// Makes the normalized residual the input of `matrices`.
    pub(super) fn normalize(&self, norm: Norm, matrices: &[Matrix], runner: &mut StageRunner) -> bool {
        self.each_row(runner, &|own, row| {
            let values = self.normalized_row(own, norm, row);
            // SAFETY: this task owns the row.
            unsafe { self.store_inputs(matrices, row, values) };
        })
    }

    pub(super) fn normalized_row<'a>(&self, own: &'a mut Workspace, norm: Norm, row: usize) -> &'a [f32] {
        // SAFETY: no stage that calls this writes the residual.
        let residual = unsafe { self.scratch.residual.read(self.row(row)) };
        let values = &mut own.row.all_mut()[..residual.len()];
        values.copy_from_slice(residual);
        with_simd!(self.set, |s| math::rms_norm(s, self.norm(norm), values));
        values
    }

    /// # Safety
    /// No other thread may be using this row of the inputs.
    pub(super) unsafe fn store_inputs(&self, matrices: &[Matrix], row: usize, values: &[f32]) {
        for form in input_forms(matrices) {
            with_simd!(self.set, |s| {
                // SAFETY: the caller's promise.
                unsafe { self.scratch.inputs.store_row(s, form, self.rows, row, values.as_chunks().0) };
            });
        }
    }

    /// The stage that follows one which has stored `consumer`'s input a block at a time.
    pub(super) fn finish_inputs(&self, inputs: &InputBuffers, consumer: &Matrix, runner: &mut StageRunner) -> bool {
        if !consumer.kind.input_type().has_group_scale() {
            return true;
        }
        self.each_row(runner, &|_, row| {
            // SAFETY: this task owns the row.
            with_simd!(self.set, |s| unsafe { inputs.round_waiting(s, consumer, self.rows, row) });
        })
    }

    pub(super) fn add_normalized_branch(&self, norm: Norm, runner: &mut StageRunner) -> bool {
        let norm = self.norm(norm);
        self.each_row(runner, &|_, row| {
            // SAFETY: this task owns the row in both buffers.
            let (branch, residual) =
                unsafe { (self.scratch.branch.write(self.row(row)), self.scratch.residual.write(self.row(row))) };
            with_simd!(self.set, |s| {
                math::rms_norm(s, norm, branch);
                math::add(residual, branch);
            });
        })
    }

    pub(super) fn keep_output_rows(&self, runner: &mut StageRunner) -> bool {
        runner.run(1, &|_, _| {
            // SAFETY: the stage has this one task.
            let residual = unsafe { self.scratch.residual.write(0..self.row(self.rows).start) };
            for (index, &row) in self.scratch.kept_rows.iter().enumerate() {
                residual.copy_within(self.row(row), self.row(index).start);
            }
        })
    }

    pub(super) fn sample(&self, runner: &mut StageRunner) -> bool {
        let vocabulary = self.pass.program.vocabulary;
        runner.run(self.rows, &|own, row| {
            // SAFETY: this task owns the row.
            let logits = unsafe { self.scratch.logits.write(run(row * padded(vocabulary), padded(vocabulary))) };
            logits[vocabulary..].fill(f32::MIN);
            let output = (&self.pass.batch.outputs[row], self.pass.batch);
            let pick = with_simd!(self.set, |s| sample::pick(s, logits, vocabulary, output, own.masses.all_mut()));
            self.picks.lock().expect("nothing panics under this lock")[row] = pick;
        })
    }
}
