//! What a pass needs from the replies' grammars: forced tokens before it is planned, and masks before it samples.

use std::ops::Range;
use std::time::Instant;

use super::Stepper;
use super::commit::publish_tokens;
use super::grammar_thread::{Errand, Task};
use crate::engine::reply::{DraftSource, Reply};
use crate::engine::request::Finish;
use crate::sample::MAX_DRAFT_TOKENS;
use crate::sched::{Entry, RequestId, State};

/// A reply takes at most this many forced tokens at a time, so that a long run of them does not overrun a step.
const FORCED_AT_ONCE: usize = 64;

impl Errand {
    /// Asks for the guide to catch up with the reply, and for the masks of the first `drafted` tokens of its draft.
    fn add(&mut self, id: RequestId, entry: &mut Entry<Reply>, drafted: usize, masks: Range<usize>) {
        let Some(guidance) = &mut entry.data.guidance else { return };
        let Some(guide) = guidance.guide.take() else { return };
        let mut append = |tokens: &[u32]| {
            self.tokens.extend(tokens);
            self.tokens.len() - tokens.len()..self.tokens.len()
        };
        let taken = append(&entry.job.tokens[std::mem::replace(&mut guidance.taken, entry.job.tokens.len())..]);
        self.tasks.push(Task { id, guide, taken, draft: append(&entry.job.draft[..drafted]), masks, outcome: Ok(0) });
    }
}

impl Stepper {
    /// Gives the guides back to their replies. Returns false if the deadline comes first.
    pub(super) fn collect_guides(&mut self, deadline: Option<Instant>) -> bool {
        let Some(errand) = self.grammar_thread.errand(deadline) else { return false };
        for Task { id, guide, outcome, .. } in errand.tasks.drain(..) {
            if let Some(guidance) = self.scheduler.get_mut(id).and_then(|entry| entry.data.guidance.as_mut()) {
                // A guide that has failed is asked nothing more, so its error stays.
                (guidance.guide, guidance.masked) = (outcome.is_ok().then_some(guide), outcome);
            }
        }
        errand.tokens.clear();
        true
    }

    pub(super) fn ask_for_forced_tokens(&mut self) {
        let errand = self.grammar_thread.errand(None).expect("it comes back without a deadline");
        self.scheduler.each_running_mut(|id, entry| {
            if entry.data.guidance.as_ref().is_some_and(|guidance| guidance.taken < entry.job.tokens.len()) {
                errand.add(id, entry, 0, 0..0);
            }
        });
        self.grammar_thread.send();
    }

    /// Forced tokens need no pass to pick them, so they join the reply at once. Returns whether that ended any.
    pub(super) fn take_forced_tokens(&mut self) -> bool {
        let Self { shared, scheduler, ending, .. } = self;
        scheduler.each_running_mut(|id, entry| {
            let Some(guidance) = entry.data.guidance.take_if(|_| entry.state == State::Decode) else { return };
            let mut forced = guidance.guide.iter().flat_map(|guide| guide.forced()).peekable();
            let (job, reply) = (&mut entry.job, &mut entry.data);
            let mut finish = guidance.masked.clone().err().map(Finish::Failed);
            let known = job.tokens.len();
            if forced.peek().is_some() {
                job.draft.clear();
                if reply.request.logprobs {
                    reply.guessing.source = DraftSource::Grammar;
                    job.draft.extend(forced.take(MAX_DRAFT_TOKENS));
                } else {
                    finish = forced.take(FORCED_AT_ONCE).find_map(|token| reply.take_token(job, token, &shared.text));
                }
            } else {
                drop(forced);
            }
            reply.guidance = Some(guidance);
            if let count @ 1.. = job.tokens.len() - known {
                let mut mailbox = shared.mailbox();
                mailbox.meter.stats.forced_tokens += count as u64;
                publish_tokens(&mut mailbox, id, entry, count, shared.now_us());
            }
            ending.extend(finish.map(|finish| (id, finish)));
        });
        self.end_requests()
    }

    /// Lends the planned batch's masks to the grammar thread.
    pub(super) fn ask_for_masks(&mut self) {
        let errand = self.grammar_thread.errand(None).expect("it comes back without a deadline");
        errand.masks.resize(self.batch.masks.len(), u32::MAX);
        let mut outputs = self.batch.outputs.iter();
        for chunk in self.chunks.iter().filter(|chunk| !chunk.pools) {
            let masks = outputs.by_ref().take(chunk.outputs.len()).map(|output| output.mask.clone());
            if let Some(masks) = masks.filter(|mask| !mask.is_empty()).reduce(|all, next| all.start..next.end) {
                let entry = self.scheduler.get_mut(chunk.id).expect("planned requests exist");
                errand.add(chunk.id, entry, chunk.positions.end - entry.job.tokens.len(), masks);
            }
        }
        self.grammar_thread.send();
    }

    /// Puts them in the batch. Returns false if the deadline comes first.
    pub(super) fn collect_masks(&mut self, deadline: Option<Instant>) -> bool {
        let Some(errand) = self.grammar_thread.errand(deadline) else { return false };
        std::mem::swap(&mut errand.masks, &mut self.batch.masks);
        self.collect_guides(None)
    }
}
