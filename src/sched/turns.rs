//! The order in which less urgent sequences take the few rows that a pass has for them.

use super::{Entry, SequenceId, State};

/// Priority decides in all but one of this many passes. In that one the longest wait does, so the least urgent are not
/// starved by those in the middle, and slow them by a quarter at most.
const PASSES_A_ROUND: u64 = 5;
const SHORT_PROMPT_TOKENS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: i32,
    waiting_number: u64,
    /// Among the running sequences.
    position: usize,
    is_long_prompt: bool,
    id: SequenceId,
}

#[derive(Default)]
pub struct Turns {
    /// The next one last.
    order: Vec<Turn>,
    passes: u64,
}

impl Turns {
    /// `sequences` are in order of priority. Replies and short prompts take turns. The long prompts of one priority
    /// take one turn together, in which the first of them goes first, as a prompt is of no use until it is whole.
    pub fn arrange<'a, T: 'a>(&mut self, sequences: impl Iterator<Item = (SequenceId, &'a Entry<T>)>) {
        self.order.clear();
        self.order.extend(sequences.enumerate().map(|(position, (id, entry))| Turn {
            priority: entry.job.priority,
            waiting_number: entry.waiting_number,
            position,
            // Before its first turn, it has not yet taken what it can from the cache.
            is_long_prompt: entry.state == State::Prefill && entry.reached > 0 && entry.gap() > SHORT_PROMPT_TOKENS,
            id,
        }));
        for level in self.order.chunk_by_mut(|one, next| one.priority == next.priority) {
            let latest =
                level.iter().filter(|turn| turn.is_long_prompt).map(|turn| turn.waiting_number).max().unwrap_or(0);
            for prompt in level.iter_mut().filter(|turn| turn.is_long_prompt) {
                prompt.waiting_number = latest;
            }
        }
        self.passes += 1;
        if self.passes.is_multiple_of(PASSES_A_ROUND) {
            self.order.sort_unstable_by_key(|turn| (turn.waiting_number, turn.position));
        } else {
            self.order.sort_unstable();
        }
        self.order.reverse();
    }

    pub fn current(&self) -> Option<SequenceId> {
        self.order.last().map(|turn| turn.id)
    }

    pub fn advance(&mut self) {
        self.order.pop();
    }
}
