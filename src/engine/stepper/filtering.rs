//! What the word filter and the limit on reasoning need of a step: narrower masks, and tokens that are taken back.

use super::Stepper;
use super::pass::PlannedPass;
use crate::model::PAGE_TOKENS;
use crate::sample::Mask;
use crate::sched::{ChunkKind, Entry, SequenceId};

impl Stepper {
    /// Call it once the batch has the grammars' masks.
    pub(super) fn narrow_masks(&mut self) {
        let PlannedPass { chunks, batch, .. } = &mut self.pass;
        let mut outputs = batch.outputs.iter();
        for chunk in chunks.iter().filter(|chunk| chunk.kind != ChunkKind::Pooled) {
            let Entry { job, data: member, .. } = self.scheduler.get_mut(chunk.id).expect("planned sequences exist");
            for (position, output) in chunk.outputs.clone().zip(&mut outputs) {
                if let Some(reply) = member.reply().filter(|_| !output.mask.is_empty()) {
                    let mut mask = Mask::new(&mut batch.masks[output.mask.clone()], self.runner.program.vocabulary);
                    reply.narrow(job, position, &self.shared.text, &mut mask);
                }
            }
        }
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
