//! Turns a finished pass into tokens, text and completions.

use std::time::Duration;

use super::Stepper;
use crate::engine::mailbox::Mailbox;
use crate::engine::reply::{Reply, into_completion};
use crate::engine::request::{Finish, Status};
use crate::sched::{Entry, RequestId};

fn publish_state(mailbox: &mut Mailbox, id: RequestId, entry: &Entry<Reply>) {
    if let Some(ticket) = mailbox.tickets.get_mut(&id) {
        ticket.status = Status {
            state: entry.state,
            prompt_tokens: entry.job.prompt_len,
            prompt_tokens_done: entry.prompt_progress(),
            generated_tokens: entry.job.tokens.len() - entry.job.prompt_len,
        };
    }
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
        let mut picks = self.memory.backend.picks().iter();
        for chunk in &self.chunks {
            let mut entry = self.scheduler.get_mut(chunk.id);
            let (mut token, mut finish) = (None, None);
            for (position, &pick) in chunk.outputs.clone().zip(&mut picks) {
                if let Some(entry) = entry.as_mut().filter(|_| finish.is_none()) {
                    (token, finish) = entry.data.take_pick(&entry.job, position, pick, &shared.text);
                }
            }
            if let Some(entry) = entry.filter(|_| chunk.pools) {
                finish = entry.data.take_pooled(&entry.job, chunk.positions.end);
            }
            // A failed chunk is not committed, so that its NaNs never reach the prefix cache.
            if !matches!(finish, Some(Finish::Failed(_)))
                && let Some(entry) = self.scheduler.commit(chunk, token)
            {
                if token.is_some() {
                    mailbox.meter.stats.generated_tokens += 1;
                    entry.data.first_token_us.get_or_insert(now_us);
                    match entry.data.last_token_us.replace(now_us) {
                        None => mailbox.meter.first_token.record(now_us - entry.job.arrival_us),
                        Some(last_us) => mailbox.meter.between_tokens.record(now_us - last_us),
                    }
                }
                mailbox.push_pieces(chunk.id, entry.data.take_pieces());
                publish_state(&mut mailbox, chunk.id, entry);
            }
            self.ending.extend(finish.map(|finish| (chunk.id, finish)));
        }
        let (rows, decode_rows) = (self.batch.inputs.len(), self.chunks.iter().filter(|chunk| chunk.is_decode).count());
        mailbox.meter.count_pass(self.chunks.len(), rows - decode_rows, decode_rows, time.as_secs_f64());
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
            self.scheduler.get(id).into_iter().for_each(|entry| publish_state(&mut mailbox, id, entry));
        }
        self.scheduler.running().for_each(|(id, entry)| publish_state(&mut mailbox, id, entry));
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
            let text = (tokens.len() > entry.job.prompt_len).then_some(reply.end_text());
            let mut mailbox = shared.mailbox();
            if let Some(session) =
                session.filter(|&session| mailbox.sessions.add_turn(session, &entry.job, messages, text))
            {
                self.scheduler.park_session(session, entry.job.scope, tokens);
            }
            if !finish.is_complete() {
                self.scheduler.unpin(id);
            }
            mailbox.pinned_pages = self.scheduler.pinned_pages();
            mailbox.push_pieces(id, reply.take_pieces());
            mailbox.complete(into_completion(id, entry, finish, now_us), now_us);
        }
        self.ending = ending;
        // A host that sees a completion must find it in the stats too.
        self.publish_stats();
        shared.announce_events();
        true
    }
}
