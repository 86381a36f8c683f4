//! The query, key and value products. A task takes one head all the way to the query buffer or the cache.

use super::{Context, StageRunner};
use crate::backend::RowPlace;
use crate::backend::cpu::kernels::attention::query_words;
use crate::backend::cpu::kernels::kv_page::{self, Part};
use crate::backend::cpu::kernels::math;
use crate::backend::cpu::kernels::pairs::round_to_16_bits;
use crate::backend::cpu::memory::run;
use crate::backend::cpu::simd::{Simd, with_simd};
use crate::model::{PAGE_TOKENS, Qkv};
use crate::weights::packed::STRIP;

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

impl Context<'_> {
    pub(super) fn qkv(&self, op: &Qkv, runner: &mut StageRunner) -> bool {
        let heads = self.pass.program.heads(op.layer);
        let size = heads.size;
        let stored = heads.stored_size();
        self.each_unit(
            &op.matrices[QUERY],
            heads.query + (op.matrices.len() - 1) * heads.kv,
            stored,
            runner,
            &|own, unit, tokens| {
                let (part, head) = match unit.checked_sub(heads.query) {
                    None => (QUERY, unit),
                    Some(unit) => (KEY + unit / heads.kv, unit % heads.kv),
                };
                // A head whose size is not a multiple of 32 shares its end strips with its neighbours.
                let outputs = run(head * size, size);
                let strips = outputs.start / STRIP..outputs.end.div_ceil(STRIP);
                let totals = own.totals.all_mut();
                for (strip, totals) in strips.clone().zip(totals.chunks_exact_mut(tokens.len())) {
                    self.multiply(&self.scratch.inputs, &op.matrices[part], strip, tokens.start, totals);
                }
                let gathered = &mut own.row.all_mut()[..stored + STRIP];
                with_simd!(self.set, |s| for (token, row) in tokens.clone().enumerate() {
                    for (index, lanes) in gathered.as_chunks_mut().0[..strips.len()].iter_mut().enumerate() {
                        *lanes = totals[index * tokens.len() + token];
                    }
                    let values = &mut gathered[outputs.start % STRIP..][..stored];
                    values[size..].fill(0.0);
                    if let Some(&bias) = op.biases.get(part) {
                        math::add(values, &self.vector(bias)[outputs.clone()]);
                    }
                    self.finish_head(s, op, part, head, row, values);
                });
            },
        )
    }

    #[inline(always)]
    fn finish_head<S: Simd>(&self, s: S, op: &Qkv, part: usize, head: usize, row: usize, values: &mut [f32]) {
        let heads = self.pass.program.heads(op.layer);
        if let Some(&norm) = op.head_norms.get(part) {
            math::rms_norm(s, self.norm(norm), values);
        }
        let len = self.pass.program.ropes[op.rope].angles_len();
        // SAFETY: the angles were written by the first stage of the pass.
        let angles = unsafe { self.scratch.angles[op.rope].read(run(row * len, len)) };
        if part != VALUE {
            math::rotate(values, &angles[..len - 1]);
        }
        if part == QUERY {
            let scale = op.query_scale * angles[len - 1];
            for value in values.iter_mut() {
                *value *= scale;
            }
            let words = query_words(values.len());
            // SAFETY: this task owns this head of this row.
            let out = unsafe { self.scratch.queries.write(run((row * heads.query + head) * words, words)) };
            let (codes, bits) = out.split_at_mut(words - 1);
            bits[0] = round_to_16_bits(s, values, bytemuck::cast_slice_mut(codes)).to_bits() as i32;
            return;
        }
        let RowPlace { span, position } = self.scratch.places[row];
        let page = self.pass.batch.table(span, self.pass.cache.slots[op.layer].group).page_of(position);
        let (buffer, bytes) = self.head_in_page(op.layer, page, head, part - KEY);
        let kv_type = self.pass.cache.kv_type;
        let page_part = if part == KEY { Part::Keys } else { Part::Values };
        kv_page::store(s, kv_type, page_part, values, position % PAGE_TOKENS, |offset, rounded| {
            // SAFETY: these bytes belong to this head of this token, and no two rows of a batch store one token.
            unsafe { buffer.write(run(bytes.start + offset, rounded.len())) }.copy_from_slice(rounded);
        });
    }
}
