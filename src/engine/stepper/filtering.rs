//! What the word filter and the limit on reasoning need of a step: narrower masks, and tokens that are taken back.

use super::Stepper;
use super::pass::PlannedPass;
use crate::model::PAGE_TOKENS;
use crate::sample::Mask;
use crate::sched::{ChunkKind, Entry, SequenceId};

/// How many of the batch's masks have been narrowed.
#[derive(Clone, Copy, Default)]
pub struct MaskCursor {
    chunk: usize,
    /// The next output, within that chunk and within the batch.
    within_chunk: usize,
    output: usize,
}

impl Stepper {
    /// Narrows one mask, as that takes time in proportion to the vocabulary; returns whether there was one. Call it
    /// once the batch has the grammars' masks.
    pub(super) fn narrow_next_mask(&mut self) -> bool {
        let PlannedPass { chunks, batch, narrowed, .. } = &mut self.pass;
        // A batch's pooled ranges follow all of its outputs.
        while let Some(chunk) = chunks.get(narrowed.chunk).filter(|chunk| chunk.kind != ChunkKind::Pooled) {
            let Some(position) = chunk.outputs.clone().nth(narrowed.within_chunk) else {
                narrowed.chunk += 1;
                narrowed.within_chunk = 0;
                continue;
            };
            let words = batch.outputs[narrowed.output].mask.clone();
            narrowed.within_chunk += 1;
            narrowed.output += 1;
            let Entry { job, data, .. } = self.scheduler.get_mut(chunk.id).expect("planned sequences exist");
            if let Some(reply) = data.reply().filter(|reply| reply.narrows_masks() && !words.is_empty()) {
                let mut mask = Mask::new(&mut batch.masks[words], self.runner.program.vocabulary);
                reply.narrow(job, position, &self.shared.text, &mut mask);
                return true;
            }
        }
        false
    }

    /// Takes back the tokens that a reply no longer wants, if there are any. No running pass may use the sequence.
    pub(super) fn take_back_tokens(&mut self, id: SequenceId, goes_on: bool) {
        let entry = self.scheduler.get_mut(id).expect("it has a slot");
        let Some(reply_len) = entry.data.reply().and_then(|reply| reply.rewind_to.take()) else { return };
        let len = entry.job.prompt_len + reply_len;
        self.own_work += (len / PAGE_TOKENS) as u64;
        if let Some(drafter) = &mut self.speculator.drafter {
            drafter.rewind(id, &entry.job.tokens, len);
        }
        let entry = self.scheduler.rewind(id, len);
        // A new matcher replays the reply, as after a preemption, so its limits are met where they would be then.
        if let Some(grammar) = entry.data.request.task.grammar().filter(|_| goes_on) {
            self.matchers.stop(id);
            entry.is_blocked = !self.matchers.start(id, grammar, &entry.job);
        }
    }
}
