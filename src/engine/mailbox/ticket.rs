//! A request as the host's calls see it, from its submission until its last sequence ends.

use super::promises::{Lengths, Promise, Promises};
use crate::engine::adapters::HeldAdapter;
use crate::engine::completion::{Finish, Status};
use crate::engine::ended::EndedSequence;
use crate::sched::{SessionId, State};

pub enum SequenceState {
    /// The scheduler gets a request's sequences one at a time, each when the one before it starts.
    Unscheduled,
    /// Only a step can end it. `ending` is set once it is settled how.
    Scheduled {
        status: Status,
        ending: Option<Finish>,
    },
    /// It has ended, and a preparation thread is checking it against its schemas. This was its last status.
    BeingChecked(Status),
    Ended(EndedSequence),
}

pub struct Ticket {
    pub arrival_us: u64,
    pub priority: i32,
    pub deadline_us: Option<u64>,
    /// The session whose turn it is.
    pub session: Option<SessionId>,
    pub adapter: Option<HeldAdapter>,
    pub promise: Promise,
    /// What it counts for against the limit on the queue's memory.
    pub bytes: usize,
    pub is_scoring: bool,
    pub has_grammar: bool,
    /// 0 until the prompt is tokenized.
    pub prompt_tokens: usize,
    pub sequences: Vec<SequenceState>,
    /// How many of them have a slot now.
    pub slots: usize,
    /// Whether any has ever had one.
    pub has_started: bool,
}

impl Ticket {
    /// For a save or a restore, which the scheduler never has.
    pub fn without_tokens(arrival_us: u64, promises: &mut Promises) -> Self {
        Self {
            arrival_us,
            priority: 0,
            deadline_us: None,
            session: None,
            adapter: None,
            promise: promises.estimate(Lengths { tokens: 0, pinned_tokens: None }),
            bytes: 0,
            is_scoring: false,
            has_grammar: false,
            prompt_tokens: 0,
            sequences: vec![SequenceState::Unscheduled],
            slots: 0,
            has_started: false,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.sequences.iter().rev().all(|sequence| matches!(sequence, SequenceState::Ended(_)))
    }

    pub fn sequence_status(&self, index: usize) -> Status {
        match &self.sequences[index] {
            SequenceState::Unscheduled => Status { prompt_tokens: self.prompt_tokens, ..Status::default() },
            SequenceState::Scheduled { status, .. } | SequenceState::BeingChecked(status) => *status,
            SequenceState::Ended(_) => Status::COMPLETED,
        }
    }

    /// That of its first sequence that has not ended.
    pub fn status(&self) -> Status {
        let mut statuses = (0..self.sequences.len()).map(|index| self.sequence_status(index));
        statuses.find(|status| status.state != State::Completed).unwrap_or(Status::COMPLETED)
    }
}
