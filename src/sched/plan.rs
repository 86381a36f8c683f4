//! What each running sequence computes in the next pass.
//!
//! Planning walks the running sequences once for each [`Stage`], a sequence at a time. It only reserves pages, so a
//! plan that is dropped or never committed costs nothing but its time.
//!
//! The pass is planned for the sequences of the best priority as if they were alone. All others then share the few rows
//! that [`PassLimits::less_urgent`] allows.

use std::ops::Range;

use super::admit::Claims;
use super::{Contest, Entry, PromptOutputs, Scheduler, SequenceId, State};
use crate::kv::PageMemory;
use crate::model::PAGE_TOKENS;

/// Sharing fewer tokens than this is not worth waiting a pass for.
const WORTH_WAITING: usize = 16;
/// A repeated prompt, or a chat whose opening of a reply is written anew, parts from the first within this many tokens
/// of its end.
const UNSTEADY_TOKENS: usize = 8;
/// Urgent prompts leave up to one of this many rows to less urgent ones, which would otherwise find the pass full.
const ROWS_FOR_ONE_KEPT: usize = 5;
/// Outputs in a pass beyond one per slot; each needs a whole row of logits.
pub const EXTRA_OUTPUTS: usize = 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChunkKind {
    Decode,
    Prefill,
    /// Prefill whose outputs are summed states instead of logits.
    Pooled,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub id: SequenceId,
    pub kind: ChunkKind,
    /// They may go on into the job's draft.
    pub positions: Range<usize>,
    /// The positions whose results are needed. They end where `positions` does.
    pub outputs: Range<usize>,
    /// Another sequence parts from this one where the chunk ends, or is likely to.
    ends_at_fork: bool,
    is_less_urgent: bool,
}

/// Rows in a pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassLimits {
    /// For prompts.
    pub alone: usize,
    /// For prompts while replies are running: few enough that they do not stall.
    pub beside_replies: usize,
    /// For all prompts and replies that are less urgent than others in the pass: see [`super::LessUrgentShare`].
    pub less_urgent: usize,
}

/// What one piece of planning did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planned {
    Working,
    /// The sequence has got a slot, for the first time or again.
    Started(SequenceId),
    Preempted(SequenceId),
    /// The sequence cannot get pages though it runs alone. The caller removes it, or makes room.
    Starved(SequenceId),
    /// [`Scheduler::take_chunks`] gives the pass, which may be empty.
    Done,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Admit,
    /// A reply has one row of its own. Forced and replayed tokens take up to half of those for prompts.
    Replies,
    /// Prompts take what they can from the cache.
    CatchUp,
    /// Up to half the pass goes first to prompts that can finish in it, so that a long one does not hold them up, and
    /// to prompts that others have long kept out.
    EarlyPrompts,
    Prompts,
    /// The sequences that the stages above have left out take turns.
    LessUrgent,
}

#[derive(Default)]
pub struct Planner {
    stage: Stage,
    /// The next of the running sequences that the stage visits.
    position: usize,
    limits: PassLimits,
    /// Rows that are left, and how many of them are for early prompts.
    rows: usize,
    early_rows: usize,
    /// The priority that the pass is for, and whether any less urgent sequence wants to be in it.
    priority: i32,
    is_contested: bool,
    /// Prompt rows that are kept for those, and rows of any kind that they may still take.
    kept_rows: usize,
    less_urgent_rows: usize,
    /// The one sequence that this pass is for, if any must run alone.
    only: Option<SequenceId>,
    pub(super) claims: Claims,
    chunks: Vec<Chunk>,
}

impl Planner {
    /// The sequence at `position` has left its slot.
    pub(super) fn forget(&mut self, id: SequenceId, position: usize) {
        self.position -= usize::from(position < self.position);
        self.claims = Claims::default();
        self.chunks.retain(|chunk| chunk.id != id);
    }
}

/// The outcome of a stage's visit to one sequence.
enum Visit {
    Done,
    /// It lacked pages. This made some room, and it is visited again.
    Again(Planned),
}

impl<T> Scheduler<T> {
    /// Drops any plan in the making, and starts another.
    pub fn begin_plan(&mut self, limits: PassLimits) {
        let mut chunks = std::mem::take(&mut self.planner.chunks);
        chunks.clear();
        self.planner = Planner { limits, rows: limits.beside_replies, chunks, ..Planner::default() };
    }

    pub fn plan_piece(&mut self, now_us: u64, memory: &mut dyn PageMemory) -> Planned {
        if self.planner.stage == Stage::Admit {
            if let Some(planned) = self.admit_piece(now_us, memory) {
                return planned;
            }
            self.end_admission();
        }
        let Some(id) = self.next_to_visit() else {
            self.add_drafts(memory);
            return Planned::Done;
        };
        let visit = match self.planner.stage {
            Stage::Admit => unreachable!("admission has ended"),
            Stage::Replies => self.add_reply(id, self.config.chunk_rows, now_us, memory),
            Stage::CatchUp => self.catch_up(id, memory),
            Stage::EarlyPrompts => self.add_early_prompt(id, now_us, memory),
            Stage::Prompts => self.add_prompt(id, self.planner.rows, now_us, memory),
            Stage::LessUrgent => self.add_less_urgent(id, now_us, memory),
        };
        match visit {
            Visit::Done if self.planner.stage == Stage::LessUrgent => {
                self.turns.advance();
                Planned::Working
            }
            Visit::Done => {
                self.planner.position += 1;
                Planned::Working
            }
            Visit::Again(planned) => planned,
        }
    }

    /// Swaps the planned chunks into `chunks`, so that both lists keep their memory.
    pub fn take_chunks(&mut self, chunks: &mut Vec<Chunk>) {
        chunks.clear();
        std::mem::swap(chunks, &mut self.planner.chunks);
    }

    /// The priority that the plan in the making is for; the best of all while it may still admit any sequence.
    pub fn planned_priority(&self) -> i32 {
        if self.planner.stage == Stage::Admit { i32::MIN } else { self.planner.priority }
    }

    /// How the chunks of the latest plan are divided, if less urgent sequences wanted to be in it.
    pub fn contest(&self, chunks: &[Chunk]) -> Option<Contest> {
        let rows = |are_less_urgent| {
            let side = chunks.iter().filter(|chunk| chunk.is_less_urgent == are_less_urgent);
            side.map(|chunk| chunk.positions.len()).sum()
        };
        self.planner.is_contested.then(|| Contest { urgent_rows: rows(false), less_urgent_rows: rows(true) })
    }

    fn end_admission(&mut self) {
        let alone = self.running().find(|(_, entry)| entry.runs_alone).map(|(id, _)| id);
        let priority = if alone.is_some() { i32::MAX } else { self.urgent_priority() };
        let is_contested = self.running().any(|(_, entry)| entry.job.priority > priority && !entry.is_blocked);
        self.planner.only = alone;
        self.planner.priority = priority;
        self.planner.is_contested = is_contested;
        self.planner.stage = Stage::Replies;
        // An encoder's text cannot be cut down to a few rows, so a less urgent one gets a pass to itself when it is due.
        let needs_whole_texts = self.running().any(|(_, entry)| entry.job.prompt_outputs == PromptOutputs::Whole);
        if is_contested && needs_whole_texts && self.planner.limits.less_urgent > 0 {
            self.begin_less_urgent();
        }
    }

    /// Moves on to the next sequence that a stage has to do with; `None` after the last stage.
    fn next_to_visit(&mut self) -> Option<SequenceId> {
        while self.planner.stage != Stage::LessUrgent {
            let wanted = if self.planner.stage == Stage::Replies { State::Decode } else { State::Prefill };
            while let Some(&id) = self.running.get(self.planner.position) {
                let entry = self.entry(id);
                if entry.job.priority > self.planner.priority {
                    break;
                }
                if entry.state == wanted && !entry.is_blocked && self.planner.only.is_none_or(|only| only == id) {
                    return Some(id);
                }
                self.planner.position += 1;
            }
            self.begin_next_stage();
        }
        self.turns.current().filter(|_| self.planner.less_urgent_rows > 0)
    }

    fn begin_next_stage(&mut self) {
        let planner = &mut self.planner;
        planner.position = 0;
        match planner.stage {
            Stage::Admit | Stage::LessUrgent => unreachable!("they do not walk the running sequences"),
            Stage::Replies => {
                planner.stage = Stage::CatchUp;
                if planner.chunks.is_empty() {
                    planner.rows = planner.limits.alone;
                }
                if planner.is_contested {
                    planner.kept_rows = planner.limits.less_urgent.min(planner.rows.div_ceil(ROWS_FOR_ONE_KEPT));
                    planner.rows -= planner.kept_rows;
                }
                planner.early_rows = planner.rows / 2;
            }
            Stage::CatchUp => planner.stage = Stage::EarlyPrompts,
            Stage::EarlyPrompts => planner.stage = Stage::Prompts,
            Stage::Prompts => self.begin_less_urgent(),
        }
    }

    fn begin_less_urgent(&mut self) {
        let Self { planner, turns, running, entries, .. } = self;
        planner.stage = Stage::LessUrgent;
        planner.rows += planner.kept_rows;
        if planner.is_contested {
            // The urgent sequences may have ended while the pass was planned, and an empty pass would mean idleness.
            planner.less_urgent_rows = planner.limits.less_urgent.max(usize::from(planner.chunks.is_empty()));
        }
        if planner.less_urgent_rows > 0 {
            let sequences = running.iter().map(|id| (*id, &*entries[id]));
            turns.arrange(sequences.filter(|(_, entry)| entry.job.priority > planner.priority && !entry.is_blocked));
            self.count_visits(self.running.len());
        }
    }

    fn add_less_urgent(&mut self, id: SequenceId, now_us: u64, memory: &mut dyn PageMemory) -> Visit {
        let rows = self.planner.less_urgent_rows;
        // It may have lost its slot, or ended, since the turns were arranged.
        let visit = match self.get(id).map(|entry| entry.state) {
            Some(State::Decode) => self.add_reply(id, rows, now_us, memory),
            Some(State::Prefill) => match self.catch_up(id, memory) {
                Visit::Done => self.add_prompt(id, rows.min(self.planner.rows), now_us, memory),
                again @ Visit::Again(_) => again,
            },
            None | Some(State::Pending | State::Preempted | State::Completed) => Visit::Done,
        };
        if let Some(chunk) = self.planner.chunks.last_mut().filter(|chunk| chunk.id == id) {
            chunk.is_less_urgent = true;
            self.planner.less_urgent_rows = rows.saturating_sub(chunk.positions.len());
        }
        visit
    }

    fn add_reply(&mut self, id: SequenceId, rows: usize, now_us: u64, memory: &mut dyn PageMemory) -> Visit {
        let entry = self.entry(id);
        let spare_rows = self.planner.rows.saturating_sub(self.planner.limits.beside_replies / 2);
        let more = (entry.gap().min(rows).min(self.config.chunk_rows) - 1).min(spare_rows);
        let start = entry.sequence.computed();
        if !self.add_chunk(id, start..start + 1 + more, now_us, memory) {
            return Visit::Again(self.make_room(id, now_us, memory));
        }
        self.planner.rows -= more;
        Visit::Done
    }

    fn catch_up(&mut self, id: SequenceId, memory: &mut dyn PageMemory) -> Visit {
        let entry = self.entries.get_mut(&id).expect("running sequences exist");
        let before = entry.sequence.computed();
        let reusable = &entry.job.tokens[..entry.reusable_len()];
        let hit = self.kv.catch_up(&mut entry.sequence, reusable, Some(memory));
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
        if hit.tokens > entry.sequence.computed() && (self.evict_parked() || self.kv.grow_pressing(memory)) {
            return Visit::Again(Planned::Working);
        }
        Visit::Done
    }

    fn add_early_prompt(&mut self, id: SequenceId, now_us: u64, memory: &mut dyn PageMemory) -> Visit {
        let entry = self.entry(id);
        // Short texts that went first could keep a long one, which needs a pass to itself, out for ever.
        if entry.job.prompt_outputs == PromptOutputs::Whole {
            return Visit::Done;
        }
        let is_kept_out = now_us.saturating_sub(entry.served_us) >= self.config.ranking.ageing_us;
        if !is_kept_out && entry.gap() > self.planner.early_rows {
            return Visit::Done;
        }
        let rows_before = self.planner.rows;
        let visit = self.add_prompt(id, self.planner.early_rows, now_us, memory);
        self.planner.early_rows -= rows_before - self.planner.rows;
        visit
    }

    fn add_prompt(&mut self, id: SequenceId, rows: usize, now_us: u64, memory: &mut dyn PageMemory) -> Visit {
        if self.planner.chunks.iter().any(|chunk| chunk.id == id) || self.waits_for_another(id) {
            return Visit::Done;
        }
        let entry = self.entry(id);
        let start = entry.sequence.computed();
        let mut end = start + entry.gap().min(rows).min(self.config.chunk_rows);
        if let (PromptOutputs::ScoredFrom(_), Some(scored)) = (entry.job.prompt_outputs, entry.next_wanted_row()) {
            end = end.min(start.max(scored) + 1 + self.spare_outputs());
        }
        if self.kv.needs_snapshots() && entry.fork > start {
            end = end.min(entry.fork);
        }
        if entry.near_end > start {
            end = end.min(entry.near_end);
        }
        if entry.job.prompt_outputs == PromptOutputs::Whole {
            // The pass's first text may have more rows than the limit.
            let fits = entry.gap() <= rows || self.planner.chunks.is_empty();
            end = if fits { start + entry.gap() } else { start };
        }
        if end > start && !self.add_chunk(id, start..end, now_us, memory) {
            return Visit::Again(self.make_room(id, now_us, memory));
        }
        self.planner.rows = self.planner.rows.saturating_sub(end - start);
        Visit::Done
    }

    /// A prompt that shares what another is about to compute waits, and then takes it from the cache.
    fn waits_for_another(&mut self, id: SequenceId) -> bool {
        let entry = self.entry(id);
        let reusable = &entry.job.tokens[..entry.reusable_len()];
        let prompts = self.planner.chunks.iter().enumerate().filter(|(_, chunk)| chunk.kind != ChunkKind::Decode);
        for (index, chunk) in prompts {
            let other = self.entry(chunk.id);
            let from = entry.sequence.computed().max(chunk.positions.start);
            // The tokens that would be saved are compared first, as that usually settles it.
            let saved = reusable.get(from..from + WORTH_WAITING);
            if saved.is_none() || saved != other.job.tokens.get(from..from + WORTH_WAITING) {
                continue;
            }
            let shared = entry.job.shared_with(reusable.len(), &other.job);
            self.count_visits(shared / PAGE_TOKENS);
            if shared < from + WORTH_WAITING {
                continue;
            }
            // A more urgent prompt is not cut short for it.
            let may_cut = chunk.is_less_urgent || self.planner.stage != Stage::LessUrgent;
            if may_cut && self.kv.needs_snapshots() && shared <= chunk.positions.end {
                let shorter = other.chunk(chunk.id, chunk.positions.start..shared);
                self.planner.chunks[index] =
                    Chunk { ends_at_fork: true, is_less_urgent: chunk.is_less_urgent, ..shorter };
            }
            return true;
        }
        false
    }

    /// Returns whether it got its pages.
    fn add_chunk(&mut self, id: SequenceId, positions: Range<usize>, now_us: u64, memory: &mut dyn PageMemory) -> bool {
        let entry = self.entries.get_mut(&id).expect("running sequences exist");
        let is_reserved = self.kv.reserve(&mut entry.sequence, positions.end, memory);
        if is_reserved {
            self.last_waiting_number += 1;
            entry.waiting_number = self.last_waiting_number;
            entry.served_us = now_us;
            self.planner.chunks.push(entry.chunk(id, positions));
        }
        is_reserved
    }

    /// Takes pages for `id` from whoever matters least, which may be `id` itself.
    fn make_room(&mut self, id: SequenceId, now_us: u64, memory: &mut dyn PageMemory) -> Planned {
        if self.evict_parked() || self.kv.grow_pressing(memory) {
            return Planned::Working;
        }
        if self.running.len() == 1 {
            return Planned::Starved(id);
        }
        Planned::Preempted(self.preempt_last(now_us).expect("this sequence is running"))
    }

    /// Drafts get only the rows, outputs and pages that nothing else wants. Less urgent replies get none.
    fn add_drafts(&mut self, memory: &mut dyn PageMemory) {
        let mut rows = self.planner.rows.min(self.spare_outputs());
        let chunks = self.planner.chunks.iter_mut().filter(|chunk| !chunk.is_less_urgent);
        for chunk in chunks.filter(|chunk| chunk.kind == ChunkKind::Decode && !chunk.outputs.is_empty()) {
            let entry = self.entries.get_mut(&chunk.id).expect("planned sequences exist");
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

    /// Beyond one for each running sequence, and those that the chunks so far have.
    fn spare_outputs(&self) -> usize {
        let with_logits = self.planner.chunks.iter().filter(|chunk| chunk.kind != ChunkKind::Pooled);
        self.most_further_outputs() - with_logits.map(|chunk| chunk.outputs.len().saturating_sub(1)).sum::<usize>()
    }

    pub fn most_further_outputs(&self) -> usize {
        self.slots() - self.running.len() + EXTRA_OUTPUTS
    }

    /// Records that a running sequence's chunk was computed, once the tokens that it picked are the job's. From
    /// `right_end` on, its rows were wrong guesses.
    pub fn commit(&mut self, chunk: &Chunk, right_end: usize) -> &mut Entry<T> {
        let entry = self.entries.get_mut(&chunk.id).expect("committed sequences exist");
        if right_end == chunk.positions.end || self.kv.state_pages() == 0 {
            self.kv.commit(&mut entry.sequence, right_end);
        }
        if chunk.kind != ChunkKind::Decode {
            let snapshot = chunk.ends_at_fork || chunk.positions.end == entry.job.prompt_len;
            self.kv.publish(&mut entry.sequence, &entry.job.tokens, snapshot);
            entry.has_recomputed |= entry.reached >= chunk.positions.start + PAGE_TOKENS;
        }
        entry.job.draft.clear();
        entry.runs_alone = false;
        entry.has_advanced |= right_end > entry.reached;
        entry.reached = entry.reached.max(right_end);
        if entry.is_decoding() {
            entry.state = State::Decode;
        }
        entry
    }
}

impl<T> Entry<T> {
    fn chunk(&self, id: SequenceId, positions: Range<usize>) -> Chunk {
        let Range { start, end } = positions;
        let first_output = self.next_wanted_row().unwrap_or(self.job.tokens.len() - 1).clamp(start, end);
        let kind = match self.job.prompt_outputs {
            _ if self.state == State::Decode => ChunkKind::Decode,
            PromptOutputs::Last | PromptOutputs::ScoredFrom(_) => ChunkKind::Prefill,
            PromptOutputs::PooledFrom(_) | PromptOutputs::Whole => ChunkKind::Pooled,
        };
        Chunk {
            id,
            kind,
            positions,
            outputs: first_output..end,
            ends_at_fork: end == self.fork || end == self.near_end,
            is_less_urgent: false,
        }
    }
}
