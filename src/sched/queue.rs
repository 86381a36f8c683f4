//! Requests that wait for a slot, in two orders: by rank, which ages, and by priority, which does not.

use std::collections::BTreeSet;

use super::SequenceId;

/// A place in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Waiting {
    /// Its rank at time zero.
    pub rank: i128,
    pub id: SequenceId,
    pub priority: i32,
}

#[derive(Default)]
pub struct Queue {
    by_rank: BTreeSet<Waiting>,
    by_priority: BTreeSet<(i32, Waiting)>,
}

impl Queue {
    pub fn insert(&mut self, waiting: Waiting) {
        self.by_rank.insert(waiting);
        self.by_priority.insert((waiting.priority, waiting));
    }

    pub fn remove(&mut self, waiting: Waiting) {
        self.by_rank.remove(&waiting);
        self.by_priority.remove(&(waiting.priority, waiting));
    }

    /// The best rank and the best priority. They are one request unless ageing has put another first.
    pub fn heads(&self) -> Option<(Waiting, Waiting)> {
        Some((*self.by_rank.first()?, self.by_priority.first()?.1))
    }

    #[cfg(feature = "internals")]
    pub fn iter(&self) -> impl Iterator<Item = Waiting> {
        self.by_rank.iter().copied().chain(self.by_priority.iter().map(|&(_, waiting)| waiting))
    }
}
