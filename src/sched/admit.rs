//! Who gets a slot, and who loses one.

use super::{Entry, Parked, RequestId, Scheduler, State, Waiting};
use crate::kv::PageMemory;
use crate::model::PAGE_TOKENS;

/// Running requests that a request is compared with, to find the pages that it shares.
const NEIGHBOURS: usize = 8;

impl<T> Scheduler<T> {
    /// The best priority and the best rank take slots in turn: an urgent request does not wait for an old backlog,
    /// and the backlog does not starve.
    pub(super) fn admit(&mut self, now_us: u64, memory: &mut dyn PageMemory) {
        for id in self.collector.take_due(now_us) {
            self.queue.insert(self.entries[&id].queue_key(id));
        }
        let mut claimed = None;
        while let Some((oldest, urgent)) = self.queue.heads() {
            let next = if self.is_ranks_turn { oldest } else { urgent };
            if self.running.len() < self.slots() {
                self.entry(next.id).pinned_tokens = self.pins.shared_with(&self.entries[&next.id].job);
                let pages = *claimed.get_or_insert_with(|| self.claimed_pages()) + self.claim(next.id, &self.running);
                if self.running.is_empty() || pages <= memory.frame_limit() {
                    self.start(next, next != urgent, now_us);
                    (self.is_ranks_turn, claimed) = (next != oldest, Some(pages));
                    continue;
                }
            }
            if let Some(victim) = self.less_urgent_than(urgent) {
                self.preempt(victim, now_us);
                self.is_ranks_turn = false;
            } else if let Some((victim, rank)) = self.past_its_turn(oldest.rank - i128::from(now_us), now_us) {
                self.entry(victim).rank = rank;
                self.preempt(victim, now_us);
                self.is_ranks_turn = true;
            } else {
                break;
            }
            claimed = None;
        }
    }

    pub(super) fn entry(&mut self, id: RequestId) -> &mut Entry<T> {
        self.entries.get_mut(&id).expect("listed requests exist")
    }

    /// The pages that pins and the running requests' known tokens need. Idle and parked pages give way.
    fn claimed_pages(&self) -> usize {
        let claims = self.running.iter().enumerate().map(|(index, &id)| self.claim(id, &self.running[..index]));
        self.pinned_pages() + claims.sum::<usize>()
    }

    /// The pages that a request needs besides those of pins and of `others`.
    fn claim(&self, id: RequestId, others: &[RequestId]) -> usize {
        let Entry { job, pinned_tokens, .. } = &self.entries[&id];
        let shared_with = |other| job.shared_with(job.tokens.len(), &self.entries[other].job);
        let shared = others.iter().rev().take(NEIGHBOURS).map(shared_with).fold(*pinned_tokens, usize::max);
        let shared_pages = shared.min(job.scored_from.unwrap_or(usize::MAX)) / PAGE_TOKENS * self.kv.full_groups();
        self.peak_pages(job.tokens.len() + 1) - shared_pages
    }

    /// The least urgent running request, if it should give way. One that has aged in first gets some work done.
    fn less_urgent_than(&self, waiting: Waiting) -> Option<RequestId> {
        let from_last = self.running.iter().rev().map(|id| (*id, &self.entries[id]));
        let mut outranked = from_last.take_while(|(_, entry)| entry.job.priority > waiting.priority);
        outranked.find(|(_, entry)| entry.has_advanced || !entry.has_aged_in).map(|(id, _)| id)
    }

    /// A request whose time slice is over while one of `rank` waits, and the rank that it then waits with.
    fn past_its_turn(&self, rank: i128, now_us: u64) -> Option<(RequestId, i128)> {
        let ranking = self.config.ranking;
        let fresh_rank = |entry: &Entry<T>| ranking.initial(entry.job.priority, entry.job.max_len);
        // Recomputing is not a turn: two requests that evict each other's pages would otherwise never finish.
        let has_had_its_turn = |(_, entry): &(RequestId, &Entry<T>)| {
            ranking.slice_is_over(now_us.saturating_sub(entry.since_us))
                && entry.has_advanced
                && rank < fresh_rank(entry)
        };
        let (victim, entry) = self.running().filter(has_had_its_turn).min_by_key(|(_, entry)| entry.since_us)?;
        Some((victim, fresh_rank(entry)))
    }

    fn start(&mut self, waiting: Waiting, has_aged_in: bool, now_us: u64) {
        let Waiting { id, rank, priority } = waiting;
        self.queue.remove(waiting);
        self.unpark(Parked::Request(id));
        let entry = self.entries.get_mut(&id).expect("queued requests exist");
        self.preempted -= usize::from(entry.state == State::Preempted);
        if entry.started_us.is_none() {
            entry.started_us = Some(now_us);
            entry.sequence = self.kv.sequence(entry.job.scope, entry.job.max_len);
        }
        entry.state = if entry.is_decoding() { State::Decode } else { State::Prefill };
        (entry.rank, entry.since_us, entry.served_us) = (rank - i128::from(now_us), now_us, now_us);
        (entry.has_advanced, entry.has_aged_in) = (false, has_aged_in);
        let at = self.running.partition_point(|other| self.entries[other].job.priority <= priority);
        self.running.insert(at, id);
    }

    /// Takes its slot away. It keeps its pages until they are needed.
    pub(super) fn preempt(&mut self, id: RequestId, now_us: u64) {
        self.running.retain(|&running| running != id);
        self.chunks.retain(|chunk| chunk.id != id);
        let entry = self.entry(id);
        (entry.state, entry.since_us) = (State::Preempted, now_us);
        entry.preemptions += 1;
        let key = entry.queue_key(id);
        self.queue.insert(key);
        self.park(Parked::Request(id));
        self.preempted += 1;
        self.totals.preemptions += 1;
        self.newly_preempted.push(id);
    }
}
