//! The slot scheduler, as a state machine with the clock passed in.
//!
//! A sequence is tokens known and tokens computed; a pass closes part of the gap. It goes from the collector to the
//! queue to a slot, and back to the queue when it is preempted.
//!
//! No call takes longer for a longer queue or for more sessions. Planning and making room come in pieces, each of
//! which handles one sequence, and any other call may be made between two of them.

mod admit;
mod collector;
mod job;
mod parked;
mod plan;
mod policy;
mod queue;
mod share;
mod turns;

use std::cell::Cell;
use std::collections::BTreeMap;

pub use collector::Batching;
use collector::Collector;
pub use job::{Entry, Job, PromptOutputs, RequestId, SequenceId, SessionId, State};
use parked::{Holder, Parked};
use plan::Planner;
pub use plan::{Chunk, ChunkKind, EXTRA_OUTPUTS, PassLimits, Planned};
pub use policy::{Policy, Ranking};
use queue::Queue;
pub use share::{Contest, LessUrgentShare};
use turns::Turns;

use crate::kv::{Kv, PageMemory, Scope, Sequence};

/// What releasing a session's pages counts for: it is looked up in three trees, which takes about a microsecond.
const SESSION_VISITS: usize = 20;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub slots: usize,
    pub ranking: Ranking,
    pub batching: Batching,
    /// The most rows that one sequence gets in a pass.
    pub chunk_rows: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub preemptions: u64,
    /// Sequences that took at least one token from the cache, and those that took none.
    pub prefix_hits: u64,
    pub prefix_misses: u64,
    pub cached_tokens: u64,
}

/// `T` is whatever the caller keeps with each sequence.
pub struct Scheduler<T> {
    pub kv: Kv,
    pub totals: Totals,
    config: Config,
    /// A tree, since a hash table would rehash the whole queue within one step.
    entries: BTreeMap<SequenceId, Box<Entry<T>>>,
    collector: Collector,
    queue: Queue,
    /// Whether the next slot goes to the best rank, not the best priority.
    is_ranks_turn: bool,
    /// Most urgent first.
    running: Vec<SequenceId>,
    preempted: usize,
    sessions: BTreeMap<SessionId, Sequence>,
    pins: BTreeMap<RequestId, Sequence>,
    parked: Parked,
    planner: Planner,
    turns: Turns,
    /// The latest [`Entry::waiting_number`].
    last_waiting_number: u64,
    /// Entries visited, and pages' worth of tokens compared.
    visits: Cell<u64>,
}

impl<T> Scheduler<T> {
    pub fn new(config: Config, kv: Kv) -> Self {
        Self {
            kv,
            totals: Totals::default(),
            config,
            entries: BTreeMap::new(),
            collector: Collector::new(config.batching),
            queue: Queue::default(),
            is_ranks_turn: false,
            running: Vec::new(),
            preempted: 0,
            sessions: BTreeMap::new(),
            pins: BTreeMap::new(),
            parked: Parked::default(),
            planner: Planner::default(),
            turns: Turns::default(),
            last_waiting_number: 0,
            visits: Cell::new(0),
        }
    }

    pub fn slots(&self) -> usize {
        self.config.slots.min(self.config.batching.max)
    }

    pub fn peak_pages(&self, tokens: usize) -> usize {
        Kv::peak_pages(self.kv.groups(), self.kv.state_pages(), tokens, self.config.chunk_rows)
    }

    /// The bookkeeping done so far, here and in the cache: a measure of time that needs no clock.
    pub fn work_done(&self) -> u64 {
        self.visits.get() + self.kv.work_done()
    }

    fn count_visits(&self, visits: usize) {
        self.visits.set(self.visits.get() + visits as u64);
    }

    pub fn get(&self, id: SequenceId) -> Option<&Entry<T>> {
        self.count_visits(1);
        self.entries.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut Entry<T>> {
        self.count_visits(1);
        self.entries.get_mut(&id).map(Box::as_mut)
    }

    fn entry(&self, id: SequenceId) -> &Entry<T> {
        self.get(id).expect("listed sequences exist")
    }

    fn entry_mut(&mut self, id: SequenceId) -> &mut Entry<T> {
        self.get_mut(id).expect("listed sequences exist")
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.entries.keys().copied().inspect(|_| self.count_visits(1))
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = (SequenceId, &Entry<T>)> {
        self.running.iter().map(|&id| (id, self.entry(id)))
    }

    /// The best priority among the sequences that could be in a pass.
    fn urgent_priority(&self) -> i32 {
        self.running().find(|(_, entry)| !entry.is_blocked).map_or(i32::MAX, |(_, entry)| entry.job.priority)
    }

    /// The running sequences that a pass is planned for. Any others get only a small share of it.
    pub fn urgent(&self) -> impl Iterator<Item = (SequenceId, &Entry<T>)> {
        let priority = self.urgent_priority();
        self.running().take_while(move |(_, entry)| entry.job.priority <= priority)
    }

    pub fn preempted(&self) -> usize {
        self.preempted
    }

    /// Only a request's first sequence waits for a batch to be collected.
    pub fn submit(&mut self, id: SequenceId, job: Job, data: T) {
        let rank = self.config.ranking.initial(job.priority, job.max_len);
        let sequence = self.kv.sequence(job.scope, 0);
        let entry = Entry::new(job, data, sequence, rank);
        if id.index == 0 && self.collector.collects() {
            self.collector.add(id, entry.job.arrival_us);
        } else {
            self.queue.insert(entry.queue_key(id));
        }
        self.entries.insert(id, Box::new(entry));
    }

    pub fn flush(&mut self, through: RequestId) {
        self.collector.flush(through);
    }

    /// When time alone next gives the scheduler something to do.
    pub fn next_event_us(&self) -> Option<u64> {
        self.collector.due_us()
    }

    /// Takes a sequence out of the queue or its slot for good. It keeps its pages until [`Scheduler::remove`], so a
    /// pass that uses them may go on.
    pub fn retire(&mut self, id: SequenceId) {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.state != State::Completed) else { return };
        self.collector.remove(id);
        self.queue.remove(entry.queue_key(id));
        self.parked.remove(Holder::Preempted(id));
        self.preempted -= usize::from(entry.state == State::Preempted);
        if entry.started_us.is_some() {
            self.totals.prefix_hits += u64::from(entry.cached_tokens > 0);
            self.totals.prefix_misses += u64::from(entry.cached_tokens == 0);
        }
        let had_slot = entry.has_slot();
        entry.state = State::Completed;
        if had_slot {
            self.leave_slot(id);
        }
    }

    /// Ends a sequence in any state. With `keep`, what it computed stays cached.
    pub fn remove(&mut self, id: SequenceId, keep: bool) -> Option<Box<Entry<T>>> {
        self.retire(id);
        let mut entry = self.entries.remove(&id)?;
        if keep && entry.sequence.computed() > 0 {
            self.kv.publish(&mut entry.sequence, &entry.job.tokens, true);
        }
        self.kv.release(&mut entry.sequence);
        Some(entry)
    }

    /// Cuts a running sequence's tokens to `len`, which keeps its prompt. No pass may be using its pages.
    pub fn rewind(&mut self, id: SequenceId, len: usize) -> &mut Entry<T> {
        let entry = self.entries.get_mut(&id).expect("running sequences exist");
        self.kv.rewind(&mut entry.sequence, &entry.job.tokens, len - 1);
        entry.job.tokens.truncate(len);
        entry.job.draft.clear();
        entry.state = if entry.is_decoding() { State::Decode } else { State::Prefill };
        entry
    }

    fn leave_slot(&mut self, id: SequenceId) {
        let position = self.running.iter().position(|&running| running == id).expect("it has a slot");
        self.running.remove(position);
        self.planner.forget(id, position);
    }

    /// Keeps what is cached of a session's tokens on the device, in place of what it kept before.
    pub fn park_session(&mut self, session: SessionId, scope: Scope, tokens: &[u32]) {
        let mut sequence = self.kv.hold(scope, tokens);
        self.kv.hold_state_for_saving(&mut sequence, tokens);
        self.park_sequence(session, sequence);
    }

    pub fn park_sequence(&mut self, session: SessionId, sequence: Sequence) {
        self.drop_session(session);
        self.sessions.insert(session, sequence);
        self.parked.add(Holder::Session(session));
    }

    /// The sequence that is being filled from a save, unless it has had to give up its pages.
    pub fn parked_import(&mut self, session: SessionId) -> Option<(&mut Kv, &mut Sequence)> {
        let sequence = self.sessions.get_mut(&session).filter(|sequence| sequence.is_being_imported())?;
        Some((&mut self.kv, sequence))
    }

    pub fn drop_session(&mut self, session: SessionId) {
        self.count_visits(SESSION_VISITS);
        self.parked.remove(Holder::Session(session));
        if let Some(mut sequence) = self.sessions.remove(&session) {
            self.kv.release(&mut sequence);
        }
    }

    /// Keeps the sequence's prompt, which has just been computed, on the device until its request is unpinned.
    pub fn pin_prompt(&mut self, id: SequenceId, memory: &mut dyn PageMemory) {
        let job = &self.entries[&id].job;
        self.pins.entry(id.request).or_insert_with(|| self.kv.pin(job.scope, &job.tokens[..job.prompt_len], memory));
    }

    pub fn unpin(&mut self, request: RequestId) {
        if let Some(sequence) = self.pins.remove(&request) {
            self.kv.unpin(sequence);
        }
    }

    pub fn pinned_pages(&self) -> usize {
        self.kv.counts().pinned
    }

    /// Makes the longest-parked pages idle: they are swapped out or dropped as their frames are needed.
    /// Returns whether anyone was parked.
    pub fn evict_parked(&mut self) -> bool {
        match self.parked.take_oldest() {
            None => return false,
            // Its emptied tables stay until its next turn. After thousands of small frees, the allocator's next large
            // request would take a millisecond.
            Some(Holder::Session(session)) => {
                self.count_visits(SESSION_VISITS);
                self.kv.release(self.sessions.get_mut(&session).expect("a parked session exists"));
            }
            Some(Holder::Preempted(id)) => {
                let entry = self.entries.get_mut(&id).expect("a parked sequence exists");
                self.kv.publish(&mut entry.sequence, &entry.job.tokens, true);
                self.kv.release(&mut entry.sequence);
            }
        }
        true
    }

    /// Takes the slot of the sequence that matters least, and parks it.
    pub fn preempt_last(&mut self, now_us: u64) -> Option<SequenceId> {
        let victim = *self.running.last()?;
        self.preempt(victim, now_us);
        Some(victim)
    }

    /// Panics unless every sequence and page is accounted for.
    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        let count = |state: State| self.entries.values().filter(|entry| entry.state == state).count();
        assert_eq!(count(State::Prefill) + count(State::Decode), self.running.len());
        assert_eq!(count(State::Preempted), self.preempted);
        assert!(self.running.len() <= self.slots());
        assert!(self.queue.iter().all(|key| self.entries[&key.id].queue_key(key.id) == key));
        for holder in self.parked.iter() {
            match holder {
                Holder::Preempted(id) => assert_eq!(self.entries[&id].state, State::Preempted),
                Holder::Session(session) => assert!(self.sessions.contains_key(&session)),
            }
        }
        let sequences = self.entries.values().map(|entry| &entry.sequence);
        self.kv.audit(sequences.chain(self.sessions.values()).chain(self.pins.values()));
    }
}
