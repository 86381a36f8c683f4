//! Products into the side buffers, and the small ops that some families put around their blocks.

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::{gates, math};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::padded;
use crate::backend::cpu::simd::with_simd;
use crate::model::{Activation, Matrix, Norm, TokenTable};
use crate::weights::packed::STRIP;

/// Logits that a task caps.
const CAP_TASK_LEN: usize = 1 << 15;

impl Context<'_> {
    /// A padded row of a side buffer whose matrix has `len` rows.
    #[inline(always)]
    pub(super) fn side(&self, side: usize, len: usize, row: usize) -> &[f32] {
        // SAFETY: only `linear` writes the side buffers, and it does not call this.
        unsafe { self.scratch.side.products[side].read(run(row * padded(len), padded(len))) }
    }

    /// Makes the residual, as it is, the input of `matrices`.
    pub(super) fn take_residual(&self, matrices: &[Matrix], runner: &mut StageRunner) -> bool {
        // SAFETY: this stage does not write the residual, and the task owns the row.
        self.each_row(runner, &|_, row| unsafe {
            self.store_inputs(matrices, row, self.scratch.residual.read(self.row(row)))
        })
    }

    pub(super) fn linear(&self, matrices: &[Matrix], runner: &mut StageRunner) -> bool {
        let strips = |matrix: &Matrix| matrix.rows.div_ceil(STRIP);
        self.each_unit(&matrices[0], matrices.iter().map(strips).sum(), STRIP, runner, &|own, mut strip, tokens| {
            let mut side = 0;
            while strip >= strips(&matrices[side]) {
                strip -= strips(&matrices[side]);
                side += 1;
            }
            let totals = &mut own.totals.all_mut()[..tokens.len()];
            self.multiply(&self.scratch.inputs, &matrices[side], strip, tokens.start, totals);
            for (row, total) in tokens.zip(totals) {
                let at = run(row * padded(matrices[side].rows) + strip * STRIP, STRIP);
                // SAFETY: this task owns this strip of these rows.
                unsafe { self.scratch.side.products[side].write(at) }.copy_from_slice(total);
            }
        })
    }

    pub(super) fn gate_attended(&self, row: usize, attended: &mut [f32]) {
        with_simd!(self.set, |s| gates::sigmoid_gate(s, attended, self.side(0, attended.len(), row)));
    }

    /// A row is a task, as its entry may have to come from the disk.
    pub(super) fn layer_inputs(&self, norm: Norm, table: &TokenTable, runner: &mut StageRunner) -> bool {
        let norm = self.norm(norm);
        let len = table.data.columns;
        runner.run(self.rows, &|own, row| {
            // SAFETY: this task owns the row.
            let out = unsafe { self.scratch.side.layer_inputs.write(run(row * len, len)) };
            if let Err(error) = table.row(self.token(row), out) {
                self.failure.get_or_init(|| error);
                return;
            }
            let normalized = &mut own.heads.all_mut()[..norm.len];
            let layers = out.chunks_exact_mut(norm.len).zip(self.side(0, len, row).chunks_exact(norm.len));
            with_simd!(self.set, |s| for (out, product) in layers {
                normalized.copy_from_slice(product);
                math::rms_norm(s, norm, normalized);
                math::add(out, normalized);
            });
        })
    }

    pub(super) fn gate_layer_input(
        &self,
        gate: &Matrix,
        first: usize,
        activation: Activation,
        consumer: &Matrix,
        runner: &mut StageRunner,
    ) -> bool {
        let side = &self.scratch.side;
        let batch = self.pass.batch;
        let form = consumer.kind.input_type();
        // Layer inputs stay where they are when only some rows are kept.
        let batch_row = |row: usize| if self.rows < batch.inputs.len() { side.kept_rows[row] } else { row };
        self.each_unit(gate, gate.rows / STRIP, STRIP, runner, &|own, strip, tokens| {
            let totals = &mut own.totals.all_mut()[..tokens.len()];
            self.multiply(&self.scratch.inputs, gate, strip, tokens.start, totals);
            with_simd!(self.set, |s| for (row, total) in tokens.zip(totals) {
                let at = run(batch_row(row) * side.layer_inputs_len + first + strip * STRIP, STRIP);
                // SAFETY: this stage does not write the layer inputs, and the task owns this strip of these rows.
                unsafe {
                    math::gate(s, activation, total, side.layer_inputs.read(at));
                    self.scratch.hidden.store(s, form, self.rows, row, strip, total);
                }
            });
        })
    }

    pub(super) fn scale(&self, factor: f32, runner: &mut StageRunner) -> bool {
        self.each_row(runner, &|_, row| {
            // SAFETY: this task owns the row.
            let residual = unsafe { self.scratch.residual.write(self.row(row)) };
            with_simd!(self.set, |_s| for x in residual {
                *x *= factor;
            });
        })
    }

    pub(super) fn cap_logits(&self, cap: f32, runner: &mut StageRunner) -> bool {
        let len = self.rows * padded(self.pass.program.vocabulary);
        runner.run(len.div_ceil(CAP_TASK_LEN), &|_, task| {
            // SAFETY: this task owns these logits.
            let logits = unsafe { self.scratch.logits.write(task * CAP_TASK_LEN..len.min((task + 1) * CAP_TASK_LEN)) };
            with_simd!(self.set, |s| gates::soft_cap(s, logits, cap));
        })
    }
}
