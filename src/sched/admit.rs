//! Who gets a slot, and who loses one.

use super::{Entry, Job, Parked, RequestId, Scheduler, State};
use crate::kv::PageMemory;
use crate::model::PAGE_TOKENS;

impl<T> Scheduler<T> {
    pub(super) fn admit(&mut self, now_us: u64, memory: &mut dyn PageMemory) {
        for id in self.collector.take_due(now_us) {
            self.queue.insert(self.entries[&id].queue_key(id));
        }
        while let Some(&(key, id)) = self.queue.first() {
            let rank = key - i128::from(now_us);
            if self.running.is_empty() || (self.running.len() < self.slots() && self.has_pages_for(id, memory)) {
                self.start(id, rank, now_us);
            } else if let Some((victim, rank)) = self.victim_for(id, rank, now_us) {
                self.entry(victim).rank = rank;
                self.preempt(victim, now_us);
            } else {
                break;
            }
        }
    }

    pub(super) fn entry(&mut self, id: RequestId) -> &mut Entry<T> {
        self.entries.get_mut(&id).expect("listed requests exist")
    }

    /// Whether its known tokens fit beside those of the running requests, once idle and parked pages give way.
    fn has_pages_for(&mut self, id: RequestId, memory: &dyn PageMemory) -> bool {
        let needed = |entry: &Entry<T>| self.peak_pages(entry.job.tokens.len() + 1);
        let (entry, limit) = (&self.entries[&id], memory.frame_limit());
        // Counting shared pages once for each holder is quick, and enough when memory is plentiful.
        if self.running().map(|(_, entry)| needed(entry)).sum::<usize>() + needed(entry) + self.pinned_pages() <= limit
        {
            return true;
        }
        let mut pages = self.pinned_pages();
        let mut earlier: Vec<&Job> = Vec::with_capacity(self.running.len());
        for entry in self.running().map(|(_, entry)| entry).chain([entry]) {
            let job = &entry.job;
            let shared = earlier.iter().rev().take(8).map(|other| job.shared_with(job.tokens.len(), other)).max();
            let shared_pages = shared.filter(|_| !entry.job.scores_prompt).unwrap_or(0) / PAGE_TOKENS;
            pages += needed(entry) - shared_pages * self.kv.full_groups();
            earlier.push(job);
        }
        pages <= limit
    }

    /// A running request that should give way to the first waiting one, and the rank that it then waits with.
    fn victim_for(&self, id: RequestId, rank: i128, now_us: u64) -> Option<(RequestId, i128)> {
        let (ranking, priority) = (self.config.ranking, self.entries[&id].job.priority);
        let (last, least_urgent) = self.running().last()?;
        // Comparing ranks as well protects a request that has earned its slot by waiting.
        if priority < least_urgent.job.priority && rank < least_urgent.rank {
            return Some((last, least_urgent.rank));
        }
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

    fn start(&mut self, id: RequestId, rank: i128, now_us: u64) {
        self.queue.pop_first();
        self.unpark(Parked::Request(id));
        let entry = self.entries.get_mut(&id).expect("queued requests exist");
        self.preempted -= usize::from(entry.state == State::Preempted);
        if entry.started_us.is_none() {
            entry.started_us = Some(now_us);
            entry.sequence = self.kv.sequence(entry.job.scope, entry.job.max_len);
        }
        entry.state = if entry.is_decoding() { State::Decode } else { State::Prefill };
        (entry.rank, entry.since_us, entry.served_us, entry.has_advanced) = (rank, now_us, now_us, false);
        let level = |entry: &Entry<T>| self.config.ranking.level(entry.job.priority, entry.rank);
        let own = level(&self.entries[&id]);
        let at = self.running.iter().rposition(|other| level(&self.entries[other]) <= own).map_or(0, |at| at + 1);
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
