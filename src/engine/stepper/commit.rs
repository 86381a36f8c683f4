//! Turns a finished pass into tokens, text and completions, a chunk at a time.

use std::time::Duration;

use super::pass::Abandoned;
use super::{Phase, Stepper, Work};
use crate::engine::completion::{Finish, Status};
use crate::engine::sequence::Taken;
use crate::engine::speculation::DraftSource;
use crate::error::catch_panic;
use crate::kv::common_len;
use crate::sched::{Chunk, ChunkKind, Entry, SequenceId};
use crate::{ErrorKind, Result};

/// How much of the pass has been committed.
#[derive(Clone, Copy)]
pub struct CommitCursor {
    /// What the pass took.
    time: Duration,
    chunk: usize,
    /// That chunk's first pick or its pool.
    pick: usize,
    pool: usize,
}

impl CommitCursor {
    pub fn new(time: Duration) -> Self {
        Self { time, chunk: 0, pick: 0, pool: 0 }
    }

    fn after(mut self, chunk: &Chunk) -> Self {
        self.chunk += 1;
        match chunk.kind {
            ChunkKind::Decode | ChunkKind::Prefill => self.pick += chunk.outputs.len(),
            ChunkKind::Pooled => self.pool += usize::from(!chunk.outputs.is_empty()),
        }
        self
    }
}

impl Stepper {
    pub(super) fn commit(&mut self, cursor: CommitCursor) -> Result<Work> {
        if cursor.chunk == 0 {
            self.count_pass(cursor.time);
        }
        let chunk = self.pass.chunks[cursor.chunk].clone();
        self.phase = Phase::Committing(cursor.after(&chunk));
        let committed = self.commit_chunk(&chunk, cursor);
        if cursor.chunk + 1 < self.pass.chunks.len() {
            return committed.map(|()| Work::Piece);
        }
        self.pass.abandoned = Abandoned::default();
        self.end_pass();
        self.shared.announce(self.shared.mailbox());
        committed.map(|()| Work::PassEnded)
    }

    fn count_pass(&mut self, time: Duration) {
        let chunks = &self.pass.chunks;
        let rows = self.pass.batch.inputs.len();
        let replies = chunks.iter().filter(|chunk| chunk.kind == ChunkKind::Decode);
        let decode_rows = replies.map(|chunk| chunk.positions.len()).sum();
        self.shared.mailbox().meter.count_pass(chunks.len(), rows - decode_rows, decode_rows, time.as_secs_f64());
        let contest = self.scheduler.contest(chunks);
        self.pass.share.learn(contest, time);
        if decode_rows == rows && contest.is_none_or(|contest| contest.less_urgent_rows == 0) {
            self.speculator.learn_from_pass(chunks.len(), rows, time);
        }
        self.pass.cost.learn(rows, time);
    }

    fn commit_chunk(&mut self, chunk: &Chunk, cursor: CommitCursor) -> Result<()> {
        let id = chunk.id;
        let Some(entry) = self.scheduler.get_mut(id).filter(|entry| entry.has_slot()) else { return Ok(()) };
        let Entry { job, data, .. } = entry;
        let known = job.tokens.len();
        let failed = |error| Taken { right_end: chunk.positions.start, finish: Some(Finish::Failed(error)) };
        let Taken { right_end, finish } = match chunk.kind {
            _ if chunk.outputs.is_empty() => Taken { right_end: chunk.positions.end, finish: None },
            ChunkKind::Pooled => {
                let scale = self.runner.program.logit_divisor;
                match catch_panic(|| data.take_pooled(job, chunk, self.runner.backend_mut(), cursor.pool, scale)) {
                    Err(bug) if bug.kind == ErrorKind::Internal => failed(bug),
                    taken => taken?,
                }
            }
            ChunkKind::Decode | ChunkKind::Prefill => {
                let picks = &self.runner.backend().picks()[cursor.pick..][..chunk.outputs.len()];
                let taken = catch_panic(|| {
                    let masked = if chunk.positions.end >= known { self.matchers.masked(id)? } else { usize::MAX };
                    Ok(data.take_picks(job, chunk, picks, masked, &self.shared.text))
                });
                taken.unwrap_or_else(failed)
            }
        };
        let new_tokens = job.tokens.len() - known;
        let checked_draft = data.reply().filter(|_| chunk.positions.end > known).map(|reply| &mut reply.draft_state);
        if let Some(draft_state) = checked_draft.filter(|draft_state| draft_state.source != DraftSource::Grammar) {
            let guesses = &job.draft[..chunk.positions.end - known];
            let right = common_len(guesses, &job.tokens[known..]);
            self.speculator.learn_from_draft(draft_state, guesses.len().min(new_tokens), right);
            let stats = &mut self.shared.mailbox().meter.stats;
            stats.draft_tokens += guesses.len() as u64;
            stats.draft_tokens_accepted += right as u64;
        }
        // A failed chunk is not committed, so that its NaNs never reach the prefix cache.
        if !matches!(finish, Some(Finish::Failed(_))) {
            let entry = self.scheduler.commit(chunk, right_end);
            if entry.data.wants_pin && chunk.positions.end == entry.job.prompt_len {
                entry.data.wants_pin = false;
                self.scheduler.pin_prompt(id, &mut self.runner);
                let mut mailbox = self.shared.mailbox();
                mailbox.promises.pinned_pages = self.scheduler.pinned_pages();
                mailbox.pin_is_made(id.request);
            }
            self.take_back_tokens(id, finish.is_none());
            self.publish_tokens(id);
        }
        if let Some(finish) = finish {
            self.end_sequence(id, finish);
        }
        Ok(())
    }

    /// Tells the host of a sequence's state, and of the tokens that it has released since the last call.
    pub(super) fn publish_tokens(&mut self, id: SequenceId) {
        let entry = self.scheduler.get_mut(id).expect("it has not been removed");
        let status = Status {
            state: entry.state,
            prompt_tokens: entry.job.prompt_len,
            prompt_tokens_done: entry.prompt_progress(),
            generated_tokens: entry.data.reply().map_or(0, |reply| reply.released_tokens()),
        };
        let mut mailbox = self.shared.mailbox();
        mailbox.set_status(id, status);
        let Some(reply) = entry.data.reply() else { return };
        let count = status.generated_tokens - reply.published_tokens;
        reply.published_tokens = status.generated_tokens;
        if count > 0 {
            let now_us = self.shared.now_us();
            reply.first_token_us.get_or_insert(now_us);
            let last_us = reply.last_token_us.replace(now_us);
            mailbox.meter.count_tokens(count, last_us.is_none(), now_us - last_us.unwrap_or(entry.job.arrival_us));
            let streamed = catch_panic(|| {
                mailbox.events.push_news(id, reply);
                Ok(())
            });
            if let Err(bug) = streamed {
                mailbox.stop_sequence(id, &Finish::Failed(bug), now_us);
            }
        }
    }
}
