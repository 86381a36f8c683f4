//! The short convolution. A row needs only the products of the rows before it, so all rows run side by side.

use super::{Context, StageRunner};
use crate::backend::Address;
use crate::backend::cpu::kernels::math::{vectors, vectors_mut};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::simd::{Simd, with_simd};
use crate::model::{Convolution, Matrix};

const ENTRY: usize = 0;
const EXIT: usize = 1;
const FILTERED: usize = 2;

impl Context<'_> {
    /// Makes the filtered rows the input of `consumer`.
    pub(super) fn convolve(&self, op: &Convolution, consumer: &Matrix, runner: &mut StageRunner) -> bool {
        let channels = op.channels();
        let remembered = op.taps - 1;
        let (page, offset) = self.pass.cache.state_slot(op.state);
        let bytes = |page: Address| run(page.offset + offset, op.state_len() * size_of::<f32>());
        self.each_row(runner, &|own, row| {
            let span = self.scratch.places[row].span;
            let rows = &self.pass.batch.spans[span].rows;
            let state = self.pass.batch.state(span, page);
            // SAFETY: no pass writes a state that it starts from.
            let before = state.before.map(|page| unsafe { self.buffers.get(page.buffer).read(bytes(page)) });
            let before = before.map(bytemuck::cast_slice::<_, f32>);
            // SAFETY: only the task with a span's last row writes the span's new state.
            let after = (row + 1 == rows.end)
                .then(|| unsafe { self.buffers.get(state.after.buffer).write(bytes(state.after)) });
            let mut after = after.map(bytemuck::cast_slice_mut::<_, f32>);

            let (input, sum) = own.heads.all_mut()[..2 * channels].split_at_mut(channels);
            sum.fill(0.0);
            with_simd!(self.set, |s| {
                for (tap, weights) in self.vector(op.filter).chunks_exact(channels).enumerate() {
                    // Tokens count from the oldest in the state.
                    let token = row - rows.start + tap;
                    match (token.checked_sub(remembered), before) {
                        (Some(within), _) => {
                            input.copy_from_slice(self.side(ENTRY, channels, rows.start + within));
                            multiply(s, input, self.side(FILTERED, channels, rows.start + within));
                        }
                        (None, Some(before)) => input.copy_from_slice(&before[run(token * channels, channels)]),
                        (None, None) => input.fill(0.0),
                    }
                    for ((sum, weight), x) in vectors_mut(sum).iter_mut().zip(vectors(weights)).zip(vectors(input)) {
                        *sum = s.to_array(s.fma(s.load(weight), s.load(x), s.load(sum)));
                    }
                    if let Some(after) = after.as_mut().filter(|_| tap > 0) {
                        after[run((tap - 1) * channels, channels)].copy_from_slice(input);
                    }
                }
                multiply(s, sum, self.side(EXIT, channels, row));
            });
            // SAFETY: this task owns the row, and this stage multiplies no inputs.
            unsafe { self.store_inputs(&[*consumer], row, sum) };
        })
    }
}

/// `row *= factors`.
#[inline(always)]
fn multiply<S: Simd>(s: S, row: &mut [f32], factors: &[f32]) {
    for (x, factor) in vectors_mut(row).iter_mut().zip(vectors(factors)) {
        *x = s.to_array(s.mul(s.load(x), s.load(factor)));
    }
}
