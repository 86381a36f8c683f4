//! Who gets a slot, and who loses one.
//!
//! The running sequences stay sorted by priority, and are never more than the slots. A sequence starts only if its
//! pages fit beside theirs and the pinned ones, or if it would run alone.

use super::parked::Holder;
use super::queue::{Heads, Waiting};
use super::{Entry, Planned, Scheduler, SequenceId, State};
use crate::kv::PageMemory;
use crate::model::PAGE_TOKENS;

/// Running sequences that a sequence is compared with, to find the pages that it shares.
const NEIGHBOURS: usize = 8;

/// The pages that the first `counted` running sequences need for the tokens that they know.
#[derive(Default)]
pub struct Claims {
    counted: usize,
    pages: usize,
}

enum Room {
    /// Not all running sequences have been counted yet.
    Counting,
    Enough {
        pages: usize,
    },
    TooLittle,
}

impl<T> Scheduler<T> {
    /// One piece of admission, or `None` once no slot is to change hands.
    ///
    /// The best priority and the best rank take slots in turn: an urgent request does not wait for an old backlog,
    /// and the backlog does not starve.
    pub(super) fn admit_piece(&mut self, now_us: u64, memory: &mut dyn PageMemory) -> Option<Planned> {
        if let Some(id) = self.collector.take_due(now_us) {
            self.queue.insert(self.entry(id).queue_key(id));
            return Some(Planned::Working);
        }
        let Heads { best_rank: oldest, best_priority: urgent } = self.queue.heads()?;
        let next = if self.is_ranks_turn { oldest } else { urgent };
        if self.running.len() < self.slots() {
            match self.room_for(next.id, memory) {
                Room::Counting => return Some(Planned::Working),
                Room::Enough { pages } => {
                    self.start(next, next != urgent, now_us);
                    self.is_ranks_turn = next != oldest;
                    self.planner.claims.counted += 1;
                    self.planner.claims.pages += pages;
                    return Some(Planned::Started(next.id));
                }
                Room::TooLittle => {}
            }
        }
        if let Some(victim) = self.less_urgent_than(urgent) {
            self.preempt(victim, now_us);
            self.is_ranks_turn = false;
            return Some(Planned::Preempted(victim));
        }
        let victim = self.past_its_turn(oldest.rank - i128::from(now_us), now_us)?;
        // A time slice frees a slot, not memory: sequences that do not fit together would evict each other's pages.
        match self.room_for(oldest.id, memory) {
            Room::Counting => Some(Planned::Working),
            Room::TooLittle => None,
            Room::Enough { .. } => {
                self.entry_mut(victim).rank = self.fresh_rank(self.entry(victim));
                self.preempt(victim, now_us);
                self.is_ranks_turn = true;
                Some(Planned::Preempted(victim))
            }
        }
    }

    /// Whether a waiting sequence fits beside the pins and the running ones. Idle and parked pages give way.
    fn room_for(&mut self, id: SequenceId, memory: &dyn PageMemory) -> Room {
        let counted = self.planner.claims.counted;
        if let Some(&running) = self.running.get(counted) {
            self.planner.claims.pages += self.claim(running, &self.running[..counted]);
            self.planner.claims.counted += 1;
            return Room::Counting;
        }
        let job = &self.entry(id).job;
        self.entry_mut(id).pinned_tokens = self.kv.pinned_tokens(job.scope, &job.tokens);
        let pages = self.claim(id, &self.running);
        let fits = self.pinned_pages() + self.planner.claims.pages + pages <= memory.frame_limit();
        if fits || self.running.is_empty() { Room::Enough { pages } } else { Room::TooLittle }
    }

    /// The pages that a sequence needs besides those of pins and of `others`.
    fn claim(&self, id: SequenceId, others: &[SequenceId]) -> usize {
        let Entry { job, pinned_tokens, .. } = self.entry(id);
        let mut shared = *pinned_tokens;
        for &other in others.iter().rev().take(NEIGHBOURS) {
            let common = job.shared_with(job.tokens.len(), &self.entry(other).job);
            self.count_visits(common / PAGE_TOKENS);
            shared = shared.max(common);
        }
        let reusable = shared.min(job.first_wanted_row().unwrap_or(usize::MAX));
        self.peak_pages(job.tokens.len() + 1) - reusable / PAGE_TOKENS * self.kv.full_groups()
    }

    /// The least urgent running sequence, if it should give way. One that has aged in first gets some work done.
    fn less_urgent_than(&self, waiting: Waiting) -> Option<SequenceId> {
        let from_last = self.running.iter().rev().map(|&id| (id, self.entry(id)));
        let mut outranked = from_last.take_while(|(_, entry)| entry.job.priority > waiting.priority);
        outranked.find(|(_, entry)| entry.has_advanced || !entry.has_aged_in).map(|(id, _)| id)
    }

    fn fresh_rank(&self, entry: &Entry<T>) -> i128 {
        self.config.ranking.initial(entry.job.priority, entry.job.max_len)
    }

    /// A sequence whose time slice is over while one of `rank` waits. One that has had to recompute keeps its slot, so
    /// taking turns costs each sequence its tokens once more at most.
    fn past_its_turn(&self, rank: i128, now_us: u64) -> Option<SequenceId> {
        let has_had_its_turn = |entry: &Entry<T>| {
            self.config.ranking.slice_is_over(now_us.saturating_sub(entry.since_us))
                && entry.has_advanced
                && !entry.has_recomputed
                && rank < self.fresh_rank(entry)
        };
        let candidates = self.running().filter(|(_, entry)| has_had_its_turn(entry));
        candidates.min_by_key(|(_, entry)| entry.since_us).map(|(id, _)| id)
    }

    fn start(&mut self, waiting: Waiting, has_aged_in: bool, now_us: u64) {
        let Waiting { id, rank, priority } = waiting;
        self.queue.remove(waiting);
        self.parked.remove(Holder::Preempted(id));
        let entry = self.entries.get_mut(&id).expect("queued sequences exist");
        self.preempted -= usize::from(entry.state == State::Preempted);
        if entry.started_us.is_none() {
            entry.started_us = Some(now_us);
            self.last_waiting_number += 1;
            entry.waiting_number = self.last_waiting_number;
            entry.sequence = self.kv.sequence(entry.job.scope, entry.job.max_len);
        }
        entry.state = if entry.is_decoding() { State::Decode } else { State::Prefill };
        entry.rank = rank - i128::from(now_us);
        entry.since_us = now_us;
        entry.served_us = now_us;
        entry.has_advanced = false;
        entry.has_aged_in = has_aged_in;
        let position = self.running.partition_point(|&other| self.entry(other).job.priority <= priority);
        self.running.insert(position, id);
    }

    /// Takes its slot away. It keeps its pages until they are needed.
    pub(super) fn preempt(&mut self, id: SequenceId, now_us: u64) {
        self.leave_slot(id);
        let entry = self.entry_mut(id);
        entry.state = State::Preempted;
        entry.since_us = now_us;
        entry.preemptions += 1;
        let key = entry.queue_key(id);
        self.queue.insert(key);
        self.parked.add(Holder::Preempted(id));
        self.preempted += 1;
        self.totals.preemptions += 1;
    }
}
