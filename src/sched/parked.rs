//! Who keeps pages on the device without a slot. They give way, oldest first, before any running sequence does.

use std::collections::BTreeMap;

use super::{SequenceId, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Preempted(SequenceId),
    Session(SessionId),
}

#[derive(Default)]
pub struct Parked {
    by_turn: BTreeMap<u64, Holder>,
    turns: BTreeMap<Holder, u64>,
    last_turn: u64,
}

impl Parked {
    pub fn add(&mut self, holder: Holder) {
        self.last_turn += 1;
        self.by_turn.insert(self.last_turn, holder);
        self.turns.insert(holder, self.last_turn);
    }

    pub fn remove(&mut self, holder: Holder) {
        if let Some(turn) = self.turns.remove(&holder) {
            self.by_turn.remove(&turn);
        }
    }

    pub fn take_oldest(&mut self) -> Option<Holder> {
        let (_, holder) = self.by_turn.pop_first()?;
        self.turns.remove(&holder);
        Some(holder)
    }

    #[cfg(feature = "internals")]
    pub fn iter(&self) -> impl Iterator<Item = Holder> {
        self.by_turn.values().copied()
    }
}
