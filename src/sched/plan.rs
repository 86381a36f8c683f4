//! What each running request computes in the next pass.

use std::ops::Range;

use super::{Entry, RequestId, Scheduler, State};
use crate::kv::PageMemory;
use crate::model::PAGE_TOKENS;

/// Sharing fewer tokens than this is not worth waiting a pass for.
const WORTH_WAITING: usize = 16;
/// A repeated prompt, or a chat whose opening of a reply is written anew, parts from the first within this many tokens
/// of its end.
const UNSTEADY_TOKENS: usize = 8;
/// A recurrent state cannot go back, so a pass with a wrong guess leaves it where it was, and the next pass computes
/// the right tokens again. No more is guessed while this many are behind.
const MOST_REPLAYED_TOKENS: usize = 8;
/// Outputs in a pass beyond one per slot; each needs a whole row of logits.
pub const EXTRA_OUTPUTS: usize = 31;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub id: RequestId,
    /// They may go on into the job's draft.
    pub positions: Range<usize>,
    /// The positions whose logits are needed. They end where `positions` does.
    pub outputs: Range<usize>,
    /// Whether its outputs are pooled instead.
    pub pools: bool,
    pub is_decode: bool,
    /// Another sequence parts from this one where the chunk ends, or is likely to.
    ends_at_fork: bool,
}

/// Prompt rows in a pass.
#[derive(Clone, Copy, Debug)]
pub struct PassLimits {
    pub alone: usize,
    /// While replies are running: few enough that they do not stall.
    pub beside_replies: usize,
}

impl<T> Entry<T> {
    pub(super) fn is_decoding(&self) -> bool {
        self.gap() == 1 && self.job.tokens.len() > self.job.prompt_len
    }

    /// The next prompt row that needs its logits, if any does.
    fn next_scored(&self) -> Option<usize> {
        self.job.scored_from.map(|from| from.max(self.reached)).filter(|&next| next < self.job.prompt_len)
    }

    /// The most guesses that a pass could check.
    pub fn room_for_draft(&self, has_state: bool) -> usize {
        let can_guess = self.state == State::Decode && !(has_state && self.gap() > MOST_REPLAYED_TOKENS);
        if can_guess { (self.job.max_len - self.job.tokens.len()).saturating_sub(1) } else { 0 }
    }

    /// The tokens that the cache may stand in for: not the last, whose logits are needed, nor any yet to be scored.
    fn reusable(&self) -> &[u32] {
        let scored = self.next_scored().unwrap_or(usize::MAX);
        &self.job.tokens[..scored.min(self.job.tokens.len() - 1)]
    }
}

impl<T> Scheduler<T> {
    /// Chooses the next pass and reserves its pages. A pass that is never committed costs nothing but its time.
    pub fn plan(&mut self, now_us: u64, limits: PassLimits, memory: &mut dyn PageMemory) -> &[Chunk] {
        self.chunks.clear();
        self.starved = None;
        self.admit(now_us, memory);
        // A reply has one row of its own. Forced and replayed tokens take up to half of those for prompts.
        let mut rows = limits.beside_replies;
        self.each_running(State::Decode, |this, id| {
            let entry = &this.entries[&id];
            let more = (entry.gap().min(this.config.chunk_rows) - 1).min(rows - limits.beside_replies / 2);
            let start = entry.sequence.computed();
            this.add_chunk(id, start..start + 1 + more, now_us, memory);
            rows -= more;
        });
        if self.chunks.is_empty() {
            rows = limits.alone;
        }
        self.each_running(State::Prefill, |this, id| this.catch_up(id, memory));
        // Up to half the pass goes first to prompts that can finish in it, so that a long one does not hold them up,
        // and to prompts that more urgent ones have long kept out.
        let mut early_rows = rows / 2;
        self.each_running(State::Prefill, |this, id| {
            let entry = &this.entries[&id];
            let kept_out_us = now_us.saturating_sub(entry.served_us);
            if kept_out_us >= this.config.ranking.ageing_us || entry.gap() <= early_rows {
                let taken = this.add_prompt_chunk(id, early_rows, now_us, memory);
                (rows, early_rows) = (rows - taken, early_rows - taken);
            }
        });
        self.each_running(State::Prefill, |this, id| rows -= this.add_prompt_chunk(id, rows, now_us, memory));
        self.add_drafts(rows, memory);
        &self.chunks
    }

    /// Drafts get only the rows, outputs and pages that nothing else wants.
    fn add_drafts(&mut self, rows: usize, memory: &mut dyn PageMemory) {
        let mut rows = rows.min(self.spare_outputs());
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.is_decode && !chunk.outputs.is_empty()) {
            let entry = self.entries.get_mut(&chunk.id).expect("planned requests exist");
            let room =
                entry.room_for_draft(self.kv.state_pages() > 0).min(self.config.chunk_rows - chunk.positions.len());
            let guesses = entry.job.draft.len().min(room).min(rows);
            if guesses > 0 && self.kv.reserve(&mut entry.sequence, chunk.positions.end + guesses, memory) {
                chunk.positions.end += guesses;
                chunk.outputs.end += guesses;
                rows -= guesses;
            }
        }
    }

    /// Beyond one for each running request, and those that the chunks so far have.
    fn spare_outputs(&self) -> usize {
        let planned =
            self.chunks.iter().filter(|chunk| !chunk.pools).map(|chunk| chunk.outputs.len().saturating_sub(1));
        self.most_further_outputs() - planned.sum::<usize>()
    }

    pub fn most_further_outputs(&self) -> usize {
        self.slots() - self.running.len() + EXTRA_OUTPUTS
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// A request that the last plan found can never get its pages; the caller removes it.
    pub fn starved(&self) -> Option<RequestId> {
        self.starved
    }

    /// One of the requests preempted since it was last asked.
    pub fn take_preempted(&mut self) -> Option<RequestId> {
        self.newly_preempted.pop()
    }

    /// `visit` may preempt, which only ever shortens the list from its end.
    fn each_running(&mut self, state: State, mut visit: impl FnMut(&mut Self, RequestId)) {
        let mut index = 0;
        while let Some(&id) = self.running.get(index) {
            if self.entries[&id].state == state {
                visit(self, id);
            }
            index += 1;
        }
    }

    fn catch_up(&mut self, id: RequestId, memory: &mut dyn PageMemory) {
        loop {
            let entry = self.entries.get_mut(&id).expect("running requests exist");
            let (reusable, before) = (entry.reusable().len(), entry.sequence.computed());
            let hit = self.kv.catch_up(&mut entry.sequence, &entry.job.tokens[..reusable], Some(memory));
            let gained = entry.prompt_progress().saturating_sub(before.max(entry.reached));
            entry.cached_tokens += gained;
            self.totals.cached_tokens += gained as u64;
            entry.reached = entry.reached.max(entry.sequence.computed());
            if hit.shared >= entry.sequence.computed() + WORTH_WAITING {
                entry.fork = hit.shared;
            }
            if self.kv.state_pages() > 0 {
                // Only a state at the end of a page can be saved.
                entry.near_end = entry.job.prompt_len.saturating_sub(UNSTEADY_TOKENS) / PAGE_TOKENS * PAGE_TOKENS;
            }
            // A hit that was not taken is on the host and found no room.
            if hit.tokens <= entry.sequence.computed() || !(self.evict_parked() || self.kv.grow_pressing(memory)) {
                return;
            }
        }
    }

    /// Returns the rows taken.
    fn add_prompt_chunk(&mut self, id: RequestId, rows: usize, now_us: u64, memory: &mut dyn PageMemory) -> usize {
        let entry = &self.entries[&id];
        let start = entry.sequence.computed();
        for chunk in self.chunks.iter_mut().filter(|chunk| !chunk.is_decode) {
            if chunk.id == id {
                return 0;
            }
            // A request that shares what another is about to compute waits, and then takes it from the cache.
            let shared = entry.job.shared_with(entry.reusable().len(), &self.entries[&chunk.id].job);
            if shared >= start.max(chunk.positions.start) + WORTH_WAITING {
                if self.kv.needs_snapshots() && shared <= chunk.positions.end {
                    *chunk = Chunk {
                        ends_at_fork: true,
                        ..self.entries[&chunk.id].chunk(chunk.id, chunk.positions.start..shared)
                    };
                }
                return 0;
            }
        }
        let mut end = start + entry.gap().min(rows).min(self.config.chunk_rows);
        if let Some(scored) = entry.next_scored().filter(|_| !entry.job.pools) {
            end = end.min(start.max(scored) + 1 + self.spare_outputs());
        }
        if self.kv.needs_snapshots() && entry.fork > start {
            end = end.min(entry.fork);
        }
        if entry.near_end > start {
            end = end.min(entry.near_end);
        }
        if end > start && self.add_chunk(id, start..end, now_us, memory) { end - start } else { 0 }
    }

    /// Takes pages from whoever matters least, which may be the request itself.
    fn add_chunk(&mut self, id: RequestId, positions: Range<usize>, now_us: u64, memory: &mut dyn PageMemory) -> bool {
        loop {
            let entry = self.entries.get_mut(&id).expect("running requests exist");
            if self.kv.reserve(&mut entry.sequence, positions.end, memory) {
                entry.served_us = now_us;
                self.chunks.push(entry.chunk(id, positions));
                return true;
            }
            if self.evict_parked() || self.kv.grow_pressing(memory) {
                continue;
            }
            if self.running.len() == 1 {
                self.starved = Some(id);
                return false;
            }
            let victim = *self.running.last().expect("this request is running");
            self.preempt(victim, now_us);
            if victim == id {
                return false;
            }
        }
    }

    /// Records that a chunk was computed, once the tokens that it picked are the job's. From `right_end` on, its rows
    /// were wrong guesses. `None` if the request has ended.
    pub fn commit(&mut self, chunk: &Chunk, right_end: usize) -> Option<&mut Entry<T>> {
        let entry = self.entries.get_mut(&chunk.id)?;
        if right_end == chunk.positions.end || self.kv.state_pages() == 0 {
            self.kv.commit(&mut entry.sequence, right_end);
        }
        if !chunk.is_decode {
            let snapshot = chunk.ends_at_fork || chunk.positions.end == entry.job.prompt_len;
            self.kv.publish(&mut entry.sequence, &entry.job.tokens, snapshot);
            if entry.job.pins && chunk.positions.end == entry.job.prompt_len {
                self.pins.add(chunk.id, &entry.job, &mut self.kv);
            }
        }
        entry.job.draft.clear();
        entry.has_advanced |= right_end > entry.reached;
        entry.reached = entry.reached.max(right_end);
        if entry.is_decoding() {
            entry.state = State::Decode;
        }
        Some(entry)
    }
}

impl<T> Entry<T> {
    fn chunk(&self, id: RequestId, positions: Range<usize>) -> Chunk {
        let Range { start, end } = positions;
        let first_output = self.next_scored().unwrap_or(self.job.tokens.len() - 1).clamp(start, end);
        Chunk {
            id,
            positions,
            outputs: first_output..end,
            pools: self.job.pools,
            is_decode: self.state == State::Decode,
            ends_at_fork: end == self.fork || end == self.near_end,
        }
    }
}
