//! Runs an [`crate::backend::AttentionPlan`]: each of its tasks once per key and value head, then the fold.

use super::{Context, StageRunner};
use crate::backend::cpu::kernels::attention::{
    Queries, SEGMENT_PAGES, Segment, attend_segment, fold, query_words, sum_with_sink,
};
use crate::backend::cpu::memory::run;
use crate::backend::cpu::scratch::{Workspace, padded};
use crate::backend::cpu::simd::with_simd;
use crate::backend::{AttentionPlan, AttentionTask, SEGMENT_TOKENS};
use crate::model::{Matrix, PAGE_TOKENS, Vector};

/// Folding this many takes under 40 µs with 15 heads of 64.
const FEW_PARTIALS: usize = 64;

impl Context<'_> {
    fn plan(&self, layer: usize) -> &AttentionPlan {
        &self.scratch.plans[self.pass.cache.slots[layer].group]
    }

    pub(super) fn attend(&self, layer: usize, runner: &mut StageRunner) -> bool {
        let tasks = &self.plan(layer).tasks;
        // Head by head, so that tiles which read the same keys follow one another.
        let task_at = |index: usize| (&tasks[index % tasks.len()], index / tasks.len());
        let count = tasks.len() * self.pass.program.heads(layer).kv;
        runner.run(count, &|own, index| {
            let (next, next_head) = task_at((index + 1) % count);
            let next_keys = self.cached(layer, next.first_page as usize, next_head, 0);
            let (task, head) = task_at(index);
            self.attend_task(own, layer, task, head, next_keys);
        })
    }

    fn cached(&self, layer: usize, page: usize, head: usize, part: usize) -> &[u8] {
        let (buffer, bytes) = self.head_in_page(layer, page, head, part);
        // SAFETY: nothing writes pages during attention.
        unsafe { buffer.read(bytes) }
    }

    fn attend_task(&self, own: &mut Workspace, layer: usize, task: &AttentionTask, head: usize, after: &[u8]) {
        let heads = self.pass.program.heads(layer);
        let per_kv = heads.per_kv();
        let stored = heads.stored_size();
        let members = &self.plan(layer).members[task.member_range()];
        // A row's or a partial's query heads that read this head.
        let group = |index: u32| index as usize * heads.query + head * per_kv;
        let (queries, outputs) = own.heads.all_mut().split_at_mut(members.len() * per_kv * stored);
        let words = query_words(stored);
        let queries: &mut [i32] = bytemuck::cast_slice_mut(queries);
        for (member, queries) in members.iter().zip(queries.chunks_exact_mut(per_kv * words)) {
            // SAFETY: this stage does not write the queries.
            queries
                .copy_from_slice(unsafe { self.scratch.queries.read(run(group(member.row) * words, queries.len())) });
        }

        let first_key = task.first_key as usize;
        let end_key = task.end_key as usize;
        let page_of = |key: usize| task.first_page as usize + key / PAGE_TOKENS - first_key / PAGE_TOKENS;
        for start in (first_key - first_key % SEGMENT_TOKENS..end_key).step_by(SEGMENT_TOKENS) {
            let end = start + SEGMENT_TOKENS;
            let within = |first: usize, last: usize| first.clamp(start, end) - start..last.clamp(start, end) - start;
            let keys = within(first_key, end_key);
            let mut pages = [[&[][..]; 2]; SEGMENT_PAGES];
            let touched = keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS);
            for (page, parts) in touched.clone().zip(&mut pages[touched]) {
                *parts = [0, 1].map(|part| self.cached(layer, page_of(start + page * PAGE_TOKENS), head, part));
            }
            let next = if end < end_key { self.cached(layer, page_of(end), head, 0) } else { after }.as_ptr();
            let segment = Segment { kv_type: self.pass.cache.kv_type, size: heads.size, keys, pages, next };
            own.visible.clear();
            for member in members {
                let visible = within(member.first_key as usize, member.position as usize + 1);
                own.visible.extend(std::iter::repeat_n(visible, per_kv));
            }
            let scores = own.scores.all_mut();
            let softmax = own.softmax.all_mut();
            attend_segment(
                self.set,
                &segment,
                Queries { heads: queries, visible: &own.visible, scores, softmax, outputs },
            );

            let results = softmax.chunks_exact(per_kv).zip(outputs.chunks_exact(per_kv * stored));
            let seeing = members.iter().zip(results).zip(own.visible.iter().step_by(per_kv));
            for ((member, (softmax, outputs)), _) in seeing.filter(|(_, visible)| !visible.is_empty()) {
                let at = group(member.partial);
                // SAFETY: this task owns these heads of its members' partials.
                let (old_softmax, old_outputs) = unsafe {
                    (
                        self.scratch.softmax.write(run(at, per_kv)),
                        self.scratch.partials.write(run(at * stored, outputs.len())),
                    )
                };
                if first_key.max(member.first_key as usize) >= start {
                    old_softmax.copy_from_slice(softmax);
                    old_outputs.copy_from_slice(outputs);
                    continue;
                }
                with_simd!(self.set, |s| for query in 0..per_kv {
                    let head = run(query * stored, stored);
                    fold(s, &mut old_softmax[query], &mut old_outputs[head.clone()], softmax[query], &outputs[head]);
                });
            }
        }
    }

    /// Makes the attended rows the input of `consumer`.
    pub(super) fn fold_partials(
        &self,
        layer: usize,
        is_gated: bool,
        sinks: Option<Vector>,
        consumer: &Matrix,
        runner: &mut StageRunner,
    ) -> bool {
        let heads = self.pass.program.heads(layer);
        let plan = self.plan(layer);
        let stored = heads.stored_size();
        // SAFETY: this stage does not write the partials.
        let (softmax, partials) = unsafe {
            let count = plan.partials() * heads.query;
            (self.scratch.softmax.read(0..count), self.scratch.partials.read(0..count * stored))
        };
        let sinks = sinks.map(|sinks| self.vector(sinks));
        let fold_row = |own: &mut Workspace, row: usize| {
            let (folded, attended) = own.row.all_mut().split_at_mut(stored);
            let attended = &mut attended[..padded(heads.query * heads.size)];
            attended[heads.query * heads.size..].fill(0.0);
            let owned = plan.row_partials[row] as usize..plan.row_partials[row + 1] as usize;
            with_simd!(self.set, |s| for (head, out) in
                attended.chunks_exact_mut(heads.size).take(heads.query).enumerate()
            {
                let first = owned.start * heads.query + head;
                let mut state = softmax[first];
                folded.copy_from_slice(&partials[run(first * stored, stored)]);
                for at in (first..owned.end * heads.query).step_by(heads.query).skip(1) {
                    fold(s, &mut state, folded, softmax[at], &partials[run(at * stored, stored)]);
                }
                let sum = match sinks {
                    Some(sinks) => sum_with_sink(s, state, sinks[head]),
                    None => state[1],
                };
                for (out, folded) in out.iter_mut().zip(&*folded) {
                    *out = folded / sum;
                }
            });
            if is_gated {
                self.gate_attended(row, attended);
            }
            // SAFETY: this task owns the row.
            unsafe { self.store_inputs(&[*consumer], row, attended) };
        };
        // Rows with a long context have a partial for every segment, and 16 of them would make too long a task.
        if plan.partials() > self.rows + FEW_PARTIALS {
            runner.run(self.rows, &fold_row)
        } else {
            self.each_row(runner, &fold_row)
        }
    }
}
