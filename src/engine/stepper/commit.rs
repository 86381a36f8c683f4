//! Turns a finished pass into tokens, text and completions.

use std::time::Duration;

use super::Stepper;
use crate::engine::mailbox::Mailbox;
use crate::engine::reply::{DraftSource, Reply, into_completion};
use crate::engine::request::{Finish, Status};
use crate::sched::{Entry, RequestId};

fn publish_state(mailbox: &mut Mailbox, entry: &Entry<Reply>) {
    if let Some(ticket) = mailbox.tickets.get_mut(&entry.data.owner) {
        ticket.status = Status {
            state: entry.state,
            prompt_tokens: entry.job.prompt_len,
            prompt_tokens_done: entry.prompt_progress(),
            generated_tokens: entry.job.tokens.len() - entry.job.prompt_len,
        };
    }
}

/// Tells the host of a reply's `count` new tokens.
pub(super) fn publish_tokens(
    mailbox: &mut Mailbox,
    id: RequestId,
    entry: &mut Entry<Reply>,
    count: usize,
    now_us: u64,
) {
    if count > 0 {
        entry.data.first_token_us.get_or_insert(now_us);
        let last_us = entry.data.last_token_us.replace(now_us);
        mailbox.meter.count_tokens(count, last_us.is_none(), now_us - last_us.unwrap_or(entry.job.arrival_us));
    }
    mailbox.push_pieces(entry.data.owner, id, entry.data.take_pieces());
    publish_state(mailbox, entry);
}

impl Stepper {
    /// Gives each request that pooled in the finished pass its new sum.
    pub(super) fn read_pools(&mut self) -> crate::Result<()> {
        for (pool, chunk) in self.chunks.iter().filter(|chunk| chunk.pools && !chunk.outputs.is_empty()).enumerate() {
            if let Some(entry) = self.scheduler.get_mut(chunk.id) {
                entry.data.pooled.resize(self.program.width, 0.0);
                self.memory.backend.read_pool(pool, &mut entry.data.pooled)?;
            }
        }
        Ok(())
    }

    pub(super) fn commit_pass(&mut self, time: Duration) {
        let (shared, now_us) = (self.shared.clone(), self.shared.now_us());
        let mut mailbox = shared.mailbox();
        let mut picks = self.memory.backend.picks();
        for chunk in &self.chunks {
            let own_picks =
                picks.split_off(..if chunk.pools { 0 } else { chunk.outputs.len() }).expect("outputs have picks");
            let Some(Entry { job, data: reply, .. }) = self.scheduler.get_mut(chunk.id) else { continue };
            let known = job.tokens.len();
            let (right_end, finish) = match chunk.pools {
                true => (chunk.positions.end, reply.take_pooled(job, chunk.positions.end)),
                false => reply.take_picks(job, chunk.outputs.clone(), own_picks, &shared.text),
            };
            let (count, guessing) = (job.tokens.len() - known, &mut reply.guessing);
            if chunk.positions.end > known && guessing.source != DraftSource::Grammar {
                let guesses = &job.draft[..chunk.positions.end - known];
                let right = crate::kv::common_len(guesses, &job.tokens[known..]);
                mailbox.meter.stats.draft_tokens += guesses.len() as u64;
                mailbox.meter.stats.draft_tokens_accepted += right as u64;
                let rates =
                    guessing.model_rate.iter_mut().chain(self.drafter.as_mut().map(|drafter| &mut drafter.rate));
                for rate in rates.filter(|_| guessing.source == DraftSource::Model) {
                    (0..guesses.len().min(count)).for_each(|index| rate.record(index < right));
                }
            }
            // A failed chunk is not committed, so that its NaNs never reach the prefix cache.
            if !matches!(finish, Some(Finish::Failed(_)))
                && let Some(entry) = self.scheduler.commit(chunk, right_end)
            {
                publish_tokens(&mut mailbox, chunk.id, entry, count, now_us);
            }
            self.ending.extend(finish.map(|finish| (chunk.id, finish)));
        }
        let replies = self.chunks.iter().filter(|chunk| chunk.is_decode);
        let (rows, decode_rows) = (self.batch.inputs.len(), replies.map(|chunk| chunk.positions.len()).sum());
        mailbox.meter.count_pass(self.chunks.len(), rows - decode_rows, decode_rows, time.as_secs_f64());
        if decode_rows == rows {
            self.decode_cost.learn(self.chunks.len(), rows, time);
            self.drafter.iter_mut().for_each(|drafter| drafter.earn_trials(time));
        }
        mailbox.pinned_pages = self.scheduler.pinned_pages();
        self.cost.learn(rows, time);
        self.has_given_way = false;
        drop(mailbox);
        self.end_requests();
        shared.announce_events();
    }

    pub(super) fn publish_states(&mut self) {
        let mut mailbox = self.shared.mailbox();
        while let Some(id) = self.scheduler.take_preempted() {
            self.scheduler.get(id).into_iter().for_each(|entry| publish_state(&mut mailbox, entry));
        }
        self.scheduler.running().for_each(|(_, entry)| publish_state(&mut mailbox, entry));
    }

    /// Completes the requests in `ending`; returns whether there were any.
    pub(super) fn end_requests(&mut self) -> bool {
        if self.ending.is_empty() {
            return false;
        }
        let (shared, now_us) = (self.shared.clone(), self.shared.now_us());
        let mut ending = std::mem::take(&mut self.ending);
        for (id, finish) in ending.drain(..) {
            let Some(mut entry) = self.scheduler.remove(id, !matches!(finish, Finish::Failed(_))) else { continue };
            self.lengths = (self.lengths.0 + 1, self.lengths.1 + entry.job.tokens.len());
            self.last_length = entry.job.tokens.len();
            let (reply, tokens) = (&mut entry.data, &entry.job.tokens);
            let (session, messages) = (reply.request.session.filter(|_| finish.is_complete()), reply.messages.take());
            reply.end_text(&entry.job, &finish, &shared.text);
            let answered = session.filter(|_| tokens.len() > entry.job.prompt_len).map(|_| reply.to_message());
            let mut mailbox = shared.mailbox();
            if let Some(session) =
                session.filter(|&session| mailbox.sessions.add_turn(session, &entry.job, messages, answered))
            {
                self.scheduler.park_session(session, entry.job.scope, tokens);
            }
            if !finish.is_complete() {
                self.scheduler.unpin(id);
            }
            mailbox.pinned_pages = self.scheduler.pinned_pages();
            let owner = reply.owner;
            mailbox.push_pieces(owner, id, reply.take_pieces());
            mailbox.end_member(owner, into_completion(id, entry, finish, now_us), now_us);
        }
        self.ending = ending;
        // A host that sees a completion must find it in the stats too.
        self.publish_stats();
        shared.announce_events();
        true
    }
}
