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

/// The first in each order. They are one request unless ageing has put another first.
pub struct Heads {
    pub best_rank: Waiting,
    pub best_priority: Waiting,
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

    pub fn heads(&self) -> Option<Heads> {
        let best_rank = *self.by_rank.first()?;
        let &(_, best_priority) = self.by_priority.first()?;
        Some(Heads { best_rank, best_priority })
    }

    #[cfg(feature = "internals")]
    pub fn iter(&self) -> impl Iterator<Item = Waiting> {
        self.by_rank.iter().copied().chain(self.by_priority.iter().map(|&(_, waiting)| waiting))
    }
}
