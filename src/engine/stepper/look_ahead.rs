//! Before a pass is planned, replies get the tokens that their grammars force, and their drafts.

use super::{Phase, Stepper, Work};
use crate::Result;
use crate::backend::Limit;
use crate::engine::completion::Finish;
use crate::engine::speculation::DraftSource;
use crate::error::catch_panic;
use crate::model::PAGE_TOKENS;
use crate::sample::{MAX_DRAFT_TOKENS, Speculation};
use crate::sched::{Entry, SequenceId, State};

/// A reply takes at most this many forced tokens at a time, so that a long run of them does not overrun a step.
const FORCED_AT_ONCE: usize = 64;

impl Stepper {
    pub(super) fn advance_matchers(&mut self, has_asked: bool, limit: Limit) -> Work {
        if self.matchers.is_empty() {
            return self.begin_choosing_drafts();
        }
        // Before anything is asked, the thread may still be making an abandoned pass's masks.
        if !self.matchers.collect(limit.deadline, None) {
            return Work::Piece;
        }
        if has_asked {
            let has_news = |id| self.matchers.forced(id).next().is_some() || self.matchers.check(id).is_err();
            self.to_visit.clear();
            self.to_visit.extend(self.scheduler.running().map(|(id, _)| id).filter(|&id| has_news(id)));
            self.to_visit.reverse();
            return self.enter(Phase::Forcing);
        }
        for (id, entry) in self.scheduler.running() {
            self.matchers.ask_to_advance(id, &entry.job);
        }
        self.matchers.send(0);
        self.enter(Phase::AdvancingMatchers { has_asked: true })
    }

    /// The next sequence to visit that is still decoding.
    fn next_reply(&mut self) -> Option<SequenceId> {
        let is_decoding = |id: &SequenceId| self.scheduler.get(*id).is_some_and(|entry| entry.state == State::Decode);
        std::iter::from_fn(|| self.to_visit.pop()).find(is_decoding)
    }

    /// Forced tokens need no pass to pick them, so they join the reply at once.
    pub(super) fn take_forced_tokens(&mut self) -> Work {
        let Some(id) = self.next_reply() else { return self.begin_choosing_drafts() };
        let Entry { job, data, .. } = self.scheduler.get_mut(id).expect("it is decoding");
        let reply = data.reply().expect("only a reply decodes");
        let known = job.tokens.len();
        let finish = catch_panic(|| {
            self.matchers.check(id)?;
            let forced = self.matchers.forced(id);
            job.draft.clear();
            if reply.settings.logprobs {
                reply.draft_state.source = DraftSource::Grammar;
                job.draft.extend(forced.take(MAX_DRAFT_TOKENS));
                return Ok(None);
            }
            Ok(reply.take_forced(job, forced.take(FORCED_AT_ONCE), &self.shared.text))
        });
        let finish = finish.unwrap_or_else(|error| Some(Finish::Failed(error)));
        let count = job.tokens.len() - known;
        if count > 0 {
            self.shared.mailbox().meter.stats.forced_tokens += count as u64;
            self.take_back_tokens(id, finish.is_none());
            self.publish_tokens(id);
        }
        if let Some(finish) = finish {
            self.end_sequence(id, finish);
        }
        self.shared.announce(self.shared.mailbox());
        Work::Piece
    }

    fn begin_choosing_drafts(&mut self) -> Work {
        if self.speculator.drafter.as_mut().is_some_and(|drafter| drafter.forget_one(&self.scheduler)) {
            return Work::Piece;
        }
        let speculating = self.scheduler.urgent().filter(|(_, entry)| entry.data.speculation() != Speculation::Off);
        self.to_visit.clear();
        self.to_visit.extend(speculating.map(|(id, _)| id));
        self.to_visit.reverse();
        if self.to_visit.is_empty() {
            return self.begin_planning();
        }
        let round = self.speculator.begin_round(&self.scheduler);
        self.enter(Phase::ChoosingDrafts(round))
    }

    pub(super) fn choose_draft(&mut self) -> Work {
        let Some(id) = self.next_reply() else { return self.enter(Phase::RunningDraftModel) };
        let Phase::ChoosingDrafts(round) = &mut self.phase else { unreachable!("drafts are chosen in their phase") };
        let entry = self.scheduler.get_mut(id).expect("it is decoding");
        self.own_work += (entry.job.tokens.len() / PAGE_TOKENS) as u64;
        let chosen = catch_panic(|| {
            self.speculator.choose(round, id, entry);
            Ok(())
        });
        if let Err(error) = chosen {
            self.end_sequence(id, Finish::Failed(error));
        }
        Work::Piece
    }

    pub(super) fn run_draft_model(&mut self, limit: Limit) -> Result<Work> {
        let Some(drafter) = self.speculator.drafter.as_mut().filter(|drafter| drafter.has_orders()) else {
            return Ok(self.begin_planning());
        };
        if let Err(error) = drafter.work(&mut self.scheduler, limit) {
            self.do_without_draft_model(error)?;
        }
        Ok(Work::Piece)
    }
}
