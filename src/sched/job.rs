//! What the scheduler is asked to compute, and what it keeps about each sequence.

use super::queue::Waiting;
use crate::kv::{Scope, Sequence, common_len};

/// A recurrent state cannot go back, so a pass with a wrong guess leaves it where it was, and the next pass computes
/// the right tokens again. No more is guessed while this many are behind.
const MOST_REPLAYED_TOKENS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// One of a request's replies or continuations. Most requests have only the one at index 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    pub request: RequestId,
    pub index: usize,
}

/// How far a request has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// It has not had a slot yet.
    #[default]
    Pending,
    Prefill,
    Decode,
    /// It has given up its slot, and will go on where it left off.
    Preempted,
    Completed,
}

impl State {
    pub(crate) fn has_slot(self) -> bool {
        matches!(self, Self::Prefill | Self::Decode)
    }
}

/// The rows of a prompt whose results are wanted. The cache cannot stand in for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptOutputs {
    /// The logits of the last row.
    #[default]
    Last,
    /// The logits of every row from this position on.
    ScoredFrom(usize),
    /// The sum of the states from this position on, which needs no room for logits.
    PooledFrom(usize),
    /// The states of all rows, which see each other. So the prompt is never cut into chunks.
    Whole,
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    /// Guesses at the tokens after those. The next pass checks as many as it has room for.
    pub draft: Vec<u32>,
    pub prompt_len: usize,
    /// The most that `tokens` may grow to.
    pub max_len: usize,
    pub priority: i32,
    pub arrival_us: u64,
    pub prompt_outputs: PromptOutputs,
    pub scope: Scope,
}

impl Job {
    /// Known or drafted.
    pub fn token(&self, position: usize) -> u32 {
        self.tokens.get(position).copied().unwrap_or_else(|| self.draft[position - self.tokens.len()])
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// The first prompt row whose result is wanted, if that is not only the last one's logits.
    pub(super) fn first_wanted_row(&self) -> Option<usize> {
        match self.prompt_outputs {
            PromptOutputs::Last => None,
            PromptOutputs::Whole => Some(0),
            PromptOutputs::ScoredFrom(position) | PromptOutputs::PooledFrom(position) => Some(position),
        }
    }

    /// How many of the first `len` tokens have the same keys and values in `other`.
    pub(super) fn shared_with(&self, len: usize, other: &Self) -> usize {
        if self.scope == other.scope { common_len(&self.tokens[..len], &other.tokens) } else { 0 }
    }
}

/// A sequence from its submission to its removal. `T` is whatever the caller keeps with it.
pub struct Entry<T> {
    pub job: Job,
    pub data: T,
    pub state: State,
    pub sequence: Sequence,
    /// While this is set it keeps its slot, but gets no rows.
    pub is_blocked: bool,
    /// While this is set it shares no pass with another sequence. Committing a chunk clears it.
    pub runs_alone: bool,
    /// Whether it has had to make up for what it lost while it was preempted. It then takes no more turns.
    pub has_recomputed: bool,
    /// Prompt tokens taken from the cache instead of computed.
    pub cached_tokens: usize,
    pub preemptions: u32,
    /// When it first got a slot.
    pub started_us: Option<u64>,
    /// Its rank as of `since_us`.
    pub(super) rank: i128,
    /// When it entered the queue, or its slot.
    pub(super) since_us: u64,
    /// When it last got a slot or rows in a pass.
    pub(super) served_us: u64,
    /// Orders the waits for rows: the number that it drew with its latest chunk, or else with its first slot.
    pub(super) waiting_number: u64,
    /// Whether it has got further than ever since it last got a slot.
    pub(super) has_advanced: bool,
    /// Whether it got its slot ahead of a more urgent request, by having waited.
    pub(super) has_aged_in: bool,
    /// Its tokens that a pin held when it asked for a slot.
    pub(super) pinned_tokens: usize,
    /// The furthest that it has ever been computed.
    pub(super) reached: usize,
    /// Where its tokens part from another sequence's: a place worth a snapshot.
    pub(super) fork: usize,
    /// Where a recurrent state is kept for prompts that differ from this one only at its very end; 0 if nowhere.
    pub(super) near_end: usize,
}

impl<T> Entry<T> {
    pub(super) fn new(job: Job, data: T, sequence: Sequence, rank: i128) -> Self {
        Self {
            since_us: job.arrival_us,
            job,
            data,
            state: State::Pending,
            sequence,
            is_blocked: false,
            runs_alone: false,
            cached_tokens: 0,
            preemptions: 0,
            started_us: None,
            rank,
            served_us: 0,
            waiting_number: 0,
            has_advanced: false,
            has_aged_in: false,
            has_recomputed: false,
            pinned_tokens: 0,
            reached: 0,
            fork: 0,
            near_end: 0,
        }
    }

    pub(super) fn queue_key(&self, id: SequenceId) -> Waiting {
        Waiting { rank: self.rank + i128::from(self.since_us), id, priority: self.job.priority }
    }

    pub fn has_slot(&self) -> bool {
        self.state.has_slot()
    }

    /// Tokens known but not computed.
    pub fn gap(&self) -> usize {
        self.job.tokens.len() - self.sequence.computed()
    }

    pub fn prompt_progress(&self) -> usize {
        self.sequence.computed().min(self.job.prompt_len)
    }

    /// The most guesses that a pass could check.
    pub fn room_for_draft(&self, has_state: bool) -> usize {
        let can_guess = self.state == State::Decode && !(has_state && self.gap() > MOST_REPLAYED_TOKENS);
        if can_guess { (self.job.max_len - self.job.tokens.len()).saturating_sub(1) } else { 0 }
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.gap() == 1 && self.job.tokens.len() > self.job.prompt_len
    }

    /// The next prompt row that is scored or pooled, if any is.
    pub(super) fn next_wanted_row(&self) -> Option<usize> {
        let next = self.job.first_wanted_row()?.max(self.reached);
        (next < self.job.prompt_len).then_some(next)
    }

    /// How many tokens the cache may stand in for: not the last, whose logits are needed, nor any still wanted.
    pub(super) fn reusable_len(&self) -> usize {
        self.next_wanted_row().unwrap_or(usize::MAX).min(self.job.tokens.len() - 1)
    }
}
