//! The slot scheduler, as a state machine with the clock passed in.
//!
//! A request is tokens known and tokens computed; a pass closes part of the gap. It goes
//! collector -> queue -> slot, and back to the queue when preempted. `T` is whatever the caller keeps with it.

mod admit;
mod collector;
mod pins;
mod plan;
mod policy;
mod queue;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub use collector::Batching;
use collector::Collector;
use pins::Pins;
pub use plan::{Chunk, EXTRA_OUTPUTS, PassLimits};
pub use policy::{Policy, Ranking};
use queue::{Queue, Waiting};

use crate::kv::{Kv, PageMemory, Scope, Sequence, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Pending,
    Prefill,
    Decode,
    Preempted,
    Completed,
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub slots: usize,
    pub ranking: Ranking,
    pub batching: Batching,
    /// The most rows that one request gets in a pass.
    pub chunk_rows: usize,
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
    pub deadline_us: Option<u64>,
    /// Every prompt row from this one on needs its logits, so the cache cannot stand in for it.
    pub scored_from: Option<usize>,
    /// Its outputs are pooled states, which need no room for logits.
    pub pools: bool,
    /// Its prompt is pinned once it is computed.
    pub pins: bool,
    pub scope: Scope,
}

impl Job {
    /// Known or drafted.
    pub fn token(&self, position: usize) -> u32 {
        self.tokens.get(position).copied().unwrap_or_else(|| self.draft[position - self.tokens.len()])
    }

    /// How many of the first `len` tokens have the same keys and values in `other`.
    fn shared_with(&self, len: usize, other: &Self) -> usize {
        if self.scope == other.scope { crate::kv::common_len(&self.tokens[..len], &other.tokens) } else { 0 }
    }
}

pub struct Entry<T> {
    pub job: Job,
    pub data: T,
    pub state: State,
    pub sequence: Sequence,
    /// Prompt tokens taken from the cache instead of computed.
    pub cached_tokens: usize,
    pub preemptions: u32,
    /// When it first got a slot.
    pub started_us: Option<u64>,
    /// Its rank as of `since_us`.
    rank: i128,
    /// When it entered the queue, or its slot.
    since_us: u64,
    /// When it last got a slot or rows in a pass.
    served_us: u64,
    /// Whether it has got further than ever since it last got a slot.
    has_advanced: bool,
    /// Whether it got its slot ahead of a more urgent request, by having waited.
    has_aged_in: bool,
    /// Its tokens that a pin held when it asked for a slot.
    pinned_tokens: usize,
    /// The furthest that it has ever been computed.
    reached: usize,
    /// Where its tokens part from another sequence's: a place worth a snapshot.
    fork: usize,
    /// Where a recurrent state is kept for prompts that differ from this one only at its very end; 0 if nowhere.
    near_end: usize,
}

impl<T> Entry<T> {
    fn queue_key(&self, id: RequestId) -> Waiting {
        Waiting { rank: self.rank + i128::from(self.since_us), id, priority: self.job.priority }
    }

    /// Tokens known but not computed.
    pub fn gap(&self) -> usize {
        self.job.tokens.len() - self.sequence.computed()
    }

    pub fn prompt_progress(&self) -> usize {
        self.sequence.computed().min(self.job.prompt_len)
    }
}

/// Who keeps pages on the device without a slot. They give way, oldest first, before any running request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Parked {
    Request(RequestId),
    Session(SessionId),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub preemptions: u64,
    /// Requests that took at least one token from the cache, and those that took none.
    pub prefix_hits: u64,
    pub prefix_misses: u64,
    pub cached_tokens: u64,
}

pub struct Scheduler<T> {
    pub kv: Kv,
    pub totals: Totals,
    config: Config,
    entries: HashMap<RequestId, Entry<T>>,
    collector: Collector,
    queue: Queue,
    /// Whether the next slot goes to the best rank, not the best priority.
    is_ranks_turn: bool,
    /// Most urgent first.
    running: Vec<RequestId>,
    deadlines: BTreeSet<(u64, RequestId)>,
    preempted: usize,
    newly_preempted: Vec<RequestId>,
    sessions: HashMap<SessionId, Sequence>,
    pins: Pins,
    parked: BTreeMap<u64, Parked>,
    parked_at: HashMap<Parked, u64>,
    parkings: u64,
    chunks: Vec<Chunk>,
    /// A request that cannot get pages though it runs alone.
    starved: Option<RequestId>,
}

impl<T> Scheduler<T> {
    pub fn new(config: Config, kv: Kv) -> Self {
        Self {
            kv,
            totals: Totals::default(),
            config,
            entries: HashMap::new(),
            collector: Collector::new(config.batching),
            queue: Queue::default(),
            is_ranks_turn: false,
            running: Vec::new(),
            deadlines: BTreeSet::new(),
            preempted: 0,
            newly_preempted: Vec::new(),
            sessions: HashMap::new(),
            pins: Pins::default(),
            parked: BTreeMap::new(),
            parked_at: HashMap::new(),
            parkings: 0,
            chunks: Vec::new(),
            starved: None,
        }
    }

    pub fn slots(&self) -> usize {
        self.config.slots.min(self.config.batching.max)
    }

    pub fn peak_pages(&self, tokens: usize) -> usize {
        Kv::peak_pages(self.kv.groups(), self.kv.state_pages(), tokens, self.config.chunk_rows)
    }

    pub fn get(&self, id: RequestId) -> Option<&Entry<T>> {
        self.entries.get(&id)
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Entry<T>> {
        self.entries.get_mut(&id)
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = (RequestId, &Entry<T>)> {
        self.entries.iter().map(|(&id, entry)| (id, entry))
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = (RequestId, &Entry<T>)> {
        self.running.iter().map(|&id| (id, &self.entries[&id]))
    }

    pub fn each_running_mut(&mut self, mut visit: impl FnMut(RequestId, &mut Entry<T>)) {
        self.running.iter().for_each(|&id| visit(id, self.entries.get_mut(&id).expect("running requests exist")));
    }

    pub fn preempted(&self) -> usize {
        self.preempted
    }

    pub fn submit(&mut self, id: RequestId, job: Job, data: T) {
        self.collector.add(id, job.arrival_us);
        self.deadlines.extend(job.deadline_us.map(|deadline_us| (deadline_us, id)));
        let entry = Entry {
            rank: self.config.ranking.initial(job.priority, job.max_len),
            since_us: job.arrival_us,
            sequence: self.kv.sequence(job.scope, 0),
            job,
            data,
            state: State::Pending,
            cached_tokens: 0,
            preemptions: 0,
            started_us: None,
            served_us: 0,
            has_advanced: false,
            has_aged_in: false,
            pinned_tokens: 0,
            reached: 0,
            fork: 0,
            near_end: 0,
        };
        self.entries.insert(id, entry);
    }

    pub fn flush(&mut self, through: RequestId) {
        self.collector.flush(through);
    }

    /// A request whose deadline has come; the caller removes it.
    pub fn expired(&self, now_us: u64) -> Option<RequestId> {
        self.deadlines.first().filter(|&&(deadline_us, _)| deadline_us <= now_us).map(|&(_, id)| id)
    }

    /// When time alone next changes something.
    pub fn next_event_us(&self) -> Option<u64> {
        self.collector.due_us().into_iter().chain(self.deadlines.first().map(|&(at_us, _)| at_us)).min()
    }

    /// Ends a request in any state, also in the middle of a pass. With `keep`, what it computed stays cached.
    pub fn remove(&mut self, id: RequestId, keep: bool) -> Option<Entry<T>> {
        let mut entry = self.entries.remove(&id)?;
        self.collector.remove(id);
        self.queue.remove(entry.queue_key(id));
        self.running.retain(|&running| running != id);
        self.deadlines.remove(&(entry.job.deadline_us.unwrap_or(0), id));
        self.unpark(Parked::Request(id));
        self.preempted -= usize::from(entry.state == State::Preempted);
        if keep {
            self.kv.publish(&mut entry.sequence, &entry.job.tokens, true);
        }
        self.kv.release(&mut entry.sequence);
        if entry.started_us.is_some() {
            self.totals.prefix_hits += u64::from(entry.cached_tokens > 0);
            self.totals.prefix_misses += u64::from(entry.cached_tokens == 0);
        }
        entry.state = State::Completed;
        Some(entry)
    }

    /// Keeps what is cached of a session's tokens on the device, in place of what it kept before.
    pub fn park_session(&mut self, session: SessionId, scope: Scope, tokens: &[u32]) {
        let mut sequence = self.kv.hold(scope, tokens);
        self.kv.hold_state_for_saving(&mut sequence, tokens);
        self.drop_session(session);
        self.sessions.insert(session, sequence);
        self.park(Parked::Session(session));
    }

    pub fn drop_session(&mut self, session: SessionId) {
        self.unpark(Parked::Session(session));
        if let Some(mut sequence) = self.sessions.remove(&session) {
            self.kv.release(&mut sequence);
        }
    }

    pub fn unpin(&mut self, id: RequestId) -> bool {
        self.pins.remove(id, &mut self.kv)
    }

    pub fn pinned_pages(&self) -> usize {
        self.pins.pages()
    }

    /// Frees the device's frames from `frames` on, between passes. Pinned pages must fit.
    pub fn shrink(&mut self, frames: usize, now_us: u64, memory: &mut dyn PageMemory) {
        while self.kv.counts().held > frames {
            if !self.evict_parked() {
                let victim = *self.running.last().expect("pinned pages fit in the frames that remain");
                self.preempt(victim, now_us);
            }
        }
        self.kv.shrink(Tier::Device, frames, memory);
    }

    fn park(&mut self, who: Parked) {
        self.parkings += 1;
        self.parked.insert(self.parkings, who);
        self.parked_at.insert(who, self.parkings);
    }

    fn unpark(&mut self, who: Parked) {
        if let Some(at) = self.parked_at.remove(&who) {
            self.parked.remove(&at);
        }
    }

    /// Makes the longest-parked pages idle: they are swapped out or dropped as their frames are needed.
    pub fn evict_parked(&mut self) -> bool {
        let Some((_, &who)) = self.parked.first_key_value() else { return false };
        self.unpark(who);
        match who {
            Parked::Session(session) => self.drop_session(session),
            Parked::Request(id) => {
                let entry = self.entries.get_mut(&id).expect("a parked request exists");
                self.kv.publish(&mut entry.sequence, &entry.job.tokens, true);
                self.kv.release(&mut entry.sequence);
            }
        }
        true
    }

    /// Panics unless every request and page is accounted for.
    pub fn audit(&self) {
        let count = |states: &[State]| self.entries.values().filter(|entry| states.contains(&entry.state)).count();
        assert_eq!(count(&[State::Prefill, State::Decode]), self.running.len());
        assert_eq!(count(&[State::Preempted]), self.preempted);
        assert!(self.running.len() <= self.slots());
        assert!(self.queue.iter().all(|key| self.entries[&key.id].queue_key(key.id) == key));
        assert_eq!(self.parked.len(), self.parked_at.len());
        let sequences = self.entries.values().map(|entry| &entry.sequence);
        self.kv.audit(sequences.chain(self.sessions.values()).chain(self.pins.sequences()));
    }
}
