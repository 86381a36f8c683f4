//! The grammar matchers of constrained replies: their forced tokens before a pass is planned, and their masks before it
//! samples. No matcher is ever run, copied or freed by a step.
//!
//! Only a sequence in a slot has a matcher, and as many preempted ones again, so their memory does not grow with the
//! queue. Any other sequence gets one when it starts.

mod cache;
mod order;
mod thread;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use cache::{GrammarCache, NamedGrammar};
pub use order::{BuiltMatcher, MatcherOrder};
use thread::{MatcherTask, MatcherThread, Position};

use super::Shared;
use super::prepare::{Lane, Preparation, Urgency};
use crate::sched::{Job, SequenceId};
use crate::{Error, Result};

/// Replaying a token takes about as long as compiling this much of a grammar.
const REPLAY_BYTES_A_TOKEN: usize = 16;

enum MatcherState {
    /// A preparation thread is building it.
    Ordered {
        serial: u64,
    },
    Here(Position),
    /// The matcher thread has it.
    Lent,
    Failed(Error),
}

struct SequenceMatcher {
    matcher: MatcherState,
    /// How many of the reply's tokens it has been given.
    taken: usize,
    /// How many of this pass's outputs have their mask.
    masked: usize,
}

impl SequenceMatcher {
    fn awaits(&self, built_serial: u64) -> bool {
        matches!(self.matcher, MatcherState::Ordered { serial } if serial == built_serial)
    }
}

pub struct Matchers {
    shared: Arc<Shared>,
    thread: MatcherThread,
    by_sequence: BTreeMap<SequenceId, SequenceMatcher>,
    /// The sequences with a matcher that are preempted, oldest first.
    parked: VecDeque<SequenceId>,
    orders: u64,
    /// The time that steps have spent waiting for the thread.
    pub waited: Duration,
}

impl Matchers {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let thread = MatcherThread::start(shared.text.end_tokens().to_vec())?;
        Ok(Self {
            shared,
            thread,
            by_sequence: BTreeMap::new(),
            parked: VecDeque::new(),
            orders: 0,
            waited: Duration::ZERO,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.by_sequence.is_empty() && !self.thread.is_working()
    }

    /// For a sequence that has got a slot. Returns whether it has its matcher; if not, [`Matchers::receive`] will.
    pub fn start(&mut self, id: SequenceId, grammar: &Arc<NamedGrammar>, job: &Job) -> bool {
        self.parked.retain(|&parked| parked != id);
        if !self.by_sequence.contains_key(&id) {
            let matcher = match self.shared.grammars.find(grammar).filter(|_| job.reply().is_empty()) {
                Some(compiled) => MatcherState::Here(Position::Start(compiled)),
                None => self.order(id, grammar, job),
            };
            self.by_sequence.insert(id, SequenceMatcher { matcher, taken: job.reply().len(), masked: 0 });
        }
        !matches!(self.by_sequence[&id].matcher, MatcherState::Ordered { .. })
    }

    fn order(&mut self, id: SequenceId, grammar: &Arc<NamedGrammar>, job: &Job) -> MatcherState {
        self.orders += 1;
        let serial = self.orders;
        let order = MatcherOrder { id, serial, grammar: grammar.clone(), tokens: job.reply().to_vec() };
        let urgency = Urgency { priority: job.priority, id };
        let mut mailbox = self.shared.mailbox();
        let lane = Lane::for_grammar(grammar.bytes() + job.reply().len() * REPLAY_BYTES_A_TOKEN);
        mailbox.preparation.add(lane, urgency, Preparation::BuildMatcher(order));
        self.shared.announce(mailbox);
        MatcherState::Ordered { serial }
    }

    /// Returns whether its sequence was waiting for it.
    pub fn receive(&mut self, built: BuiltMatcher) -> bool {
        let Some(entry) = self.by_sequence.get_mut(&built.id).filter(|entry| entry.awaits(built.serial)) else {
            self.shared.discard(Box::new(built));
            return false;
        };
        entry.matcher = match built.matcher {
            Ok(matcher) => MatcherState::Here(Position::Within(matcher)),
            Err(error) => MatcherState::Failed(error),
        };
        true
    }

    /// For a sequence that has lost its slot. Past the bound it is the newest that loses its matcher, since sequences
    /// which take turns come back oldest first.
    pub fn park(&mut self, id: SequenceId) {
        if self.parked.len() >= self.most_parked() {
            self.stop(id);
        } else if self.by_sequence.contains_key(&id) {
            self.parked.push_back(id);
        }
    }

    /// One is preempted before the next takes its slot.
    fn most_parked(&self) -> usize {
        self.shared.sizes.slots + 1
    }

    pub fn stop(&mut self, id: SequenceId) {
        if let Some(entry) = self.by_sequence.remove(&id) {
            self.parked.retain(|&parked| parked != id);
            self.shared.discard(Box::new(entry));
        }
    }

    /// Takes the matchers back from the thread, and with them the masks if `masks` is given. Returns false if the
    /// deadline comes first.
    pub fn collect(&mut self, deadline: Option<Instant>, masks: Option<&mut Vec<u32>>) -> bool {
        let was_working = self.thread.is_working();
        let start = self.shared.clock.now();
        let batch = self.thread.batch(deadline);
        self.waited += self.shared.clock.now() - start;
        let Some(batch) = batch else { return false };
        if let Some(masks) = masks.filter(|_| was_working) {
            std::mem::swap(masks, &mut batch.masks);
        }
        batch.tokens.clear();
        batch.mask_words = 0;
        for MatcherTask { id, position, outcome, .. } in batch.tasks.drain(..) {
            let entry = self.by_sequence.get_mut(&id).filter(|entry| matches!(entry.matcher, MatcherState::Lent));
            match (entry, outcome) {
                (Some(entry), Ok(masked)) => {
                    entry.matcher = MatcherState::Here(position);
                    entry.masked = masked;
                }
                (Some(entry), Err(error)) => {
                    entry.matcher = MatcherState::Failed(error);
                    self.shared.discard(Box::new(position));
                }
                (None, _) => self.shared.discard(Box::new(position)),
            }
        }
        true
    }

    /// Asks for the matcher to take the reply's new tokens, if it has any, so that it knows which are forced next.
    pub fn ask_to_advance(&mut self, id: SequenceId, job: &Job) {
        if self.by_sequence.get(&id).is_some_and(|entry| entry.taken < job.reply().len()) {
            self.ask(id, job, 0, 0..0);
        }
    }

    /// Asks for the masks of the next token and of those after the draft's first `guesses`, which go to the words
    /// `masks` of a batch. The thread's work must have been collected.
    pub fn ask(&mut self, id: SequenceId, job: &Job, guesses: usize, masks: Range<usize>) {
        let Some(entry) = self.by_sequence.get_mut(&id) else { return };
        let position = match std::mem::replace(&mut entry.matcher, MatcherState::Lent) {
            MatcherState::Here(position) => position,
            // A matcher that has failed is asked nothing more, so its error stays.
            absent @ (MatcherState::Ordered { .. } | MatcherState::Lent | MatcherState::Failed(_)) => {
                entry.matcher = absent;
                return;
            }
        };
        let batch = self.thread.batch(None).expect("it comes back without a deadline");
        let mut append = |tokens: &[u32]| {
            batch.tokens.extend(tokens);
            batch.tokens.len() - tokens.len()..batch.tokens.len()
        };
        let taken = append(&job.reply()[entry.taken..]);
        let draft = append(&job.draft[..guesses]);
        entry.taken = job.reply().len();
        batch.tasks.push(MatcherTask { id, position, taken, draft, masks, outcome: Ok(0) });
    }

    /// Starts the thread on all that has been asked. The masks that it gives back have `mask_words` words in all.
    pub fn send(&mut self, mask_words: usize) {
        self.thread.batch(None).expect("it comes back without a deadline").mask_words = mask_words;
        self.thread.send();
    }

    /// The tokens that the sequence's grammar leaves no choice about next.
    pub fn forced(&self, id: SequenceId) -> impl Iterator<Item = u32> {
        let matcher = self.by_sequence.get(&id).and_then(|entry| match &entry.matcher {
            MatcherState::Here(Position::Within(matcher)) => Some(matcher),
            MatcherState::Here(Position::Start(_))
            | MatcherState::Ordered { .. }
            | MatcherState::Lent
            | MatcherState::Failed(_) => None,
        });
        matcher.into_iter().flat_map(|matcher| matcher.forced())
    }

    pub fn check(&self, id: SequenceId) -> Result<()> {
        self.masked(id).map(drop)
    }

    /// How many of the sequence's outputs in this pass had their mask, or why its grammar has failed.
    pub fn masked(&self, id: SequenceId) -> Result<usize> {
        match self.by_sequence.get(&id) {
            None => Ok(usize::MAX),
            Some(SequenceMatcher { matcher: MatcherState::Failed(error), .. }) => Err(error.clone()),
            Some(entry) => Ok(entry.masked),
        }
    }

    /// Panics unless only sequences that have a slot, and a bounded number of others, have a matcher.
    #[cfg(feature = "internals")]
    pub fn audit(&self, has_slot: impl Fn(SequenceId) -> bool) {
        assert!(self.parked.len() <= self.most_parked());
        assert!(self.by_sequence.keys().all(|&id| has_slot(id) != self.parked.contains(&id)), "a matcher leaked");
    }
}
