//! Work that waits for a preparation thread.
//!
//! Work is sorted into *lanes* by its kind and size. A lane runs one item at a time, most urgent first, and a second
//! only for a more urgent request. So nothing waits for work that is much larger than itself, or less urgent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Submitted;
use crate::engine::ended::EndedSequence;
use crate::engine::grammars::MatcherOrder;
use crate::engine::mailbox::Ready;
use crate::engine::saves::Transfer;
use crate::interrupt::Interrupt;
use crate::sched::{RequestId, SequenceId};

/// One of them is always kept for small work.
const MOST_THREADS: usize = 6;
/// Up to these sizes, work takes a few milliseconds. Each further class is 8 times as large.
const SMALL_TEXT_BYTES: usize = 16 << 10;
const SMALL_GRAMMAR_BYTES: usize = 2 << 10;

pub enum Preparation {
    Tokenize(Box<Submitted>),
    /// Shows that the request's grammar compiles, and caches it.
    Compile(Box<Ready>),
    BuildMatcher(MatcherOrder),
    /// Holds an ended reply against its schemas.
    Check(SequenceId, EndedSequence),
    Transfer(Box<Transfer>),
    /// Frees what would take too long to free in a step.
    Free(Vec<Box<dyn Send>>),
    LimitGrammars {
        bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Text {
        size_class: u32,
    },
    Grammar {
        size_class: u32,
    },
    Check {
        size_class: u32,
    },
    /// Saves and restores, in the order that they came.
    Transfer,
}

impl Lane {
    pub fn for_text(bytes: usize) -> Self {
        Self::Text { size_class: size_class(bytes, SMALL_TEXT_BYTES) }
    }

    pub fn for_grammar(bytes: usize) -> Self {
        Self::Grammar { size_class: size_class(bytes, SMALL_GRAMMAR_BYTES) }
    }

    pub fn for_check(schema_bytes: usize) -> Self {
        Self::Check { size_class: size_class(schema_bytes, SMALL_GRAMMAR_BYTES) }
    }

    /// Even a small grammar may have to build the vocabulary tries.
    fn may_take_long(self) -> bool {
        self != Self::Text { size_class: 0 }
    }
}

fn size_class(bytes: usize, small_bytes: usize) -> u32 {
    (bytes / small_bytes).checked_ilog(8).map_or(0, |class| class + 1)
}

/// Most urgent first, and then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Urgency {
    pub priority: i32,
    pub id: SequenceId,
}

impl Urgency {
    /// For work on a whole request, which stands where its first sequence does.
    pub fn of_request(priority: i32, request: RequestId) -> Self {
        Self { priority, id: SequenceId { request, index: 0 } }
    }
}

/// Where an item of work stands in the queue.
#[derive(Clone, Copy)]
struct Place {
    lane: Lane,
    urgency: Urgency,
}

struct Running {
    serial: u64,
    /// `None` for work that belongs to no request.
    place: Option<Place>,
    interrupt: Interrupt,
}

/// Work that a thread has taken. Give its serial to [`PreparationQueue::finish`].
pub struct Assignment {
    pub work: Preparation,
    pub serial: u64,
    pub interrupt: Interrupt,
    pub may_take_long: bool,
}

#[derive(Default)]
pub struct PreparationQueue {
    lanes: BTreeMap<Lane, BTreeMap<Urgency, Preparation>>,
    running: Vec<Running>,
    last_serial: u64,
    garbage: Vec<Box<dyn Send>>,
    /// The least room that compiled grammars have been given since they were last looked at, and when that is next.
    grammar_limit: Option<usize>,
    grammar_limit_at: Option<Instant>,
    /// Whether a sleeping thread has yet to learn of that time.
    is_timer_stale: bool,
    pub threads: usize,
    pub idle_threads: usize,
}

impl PreparationQueue {
    pub fn add(&mut self, lane: Lane, urgency: Urgency, work: Preparation) {
        if let Some(replaced) = self.lanes.entry(lane).or_default().insert(urgency, work) {
            self.discard(Box::new(replaced));
        }
    }

    pub fn discard(&mut self, garbage: Box<dyn Send>) {
        self.garbage.push(garbage);
    }

    /// Without a time, the limit waits for the next call that has one.
    pub fn limit_grammars(&mut self, bytes: usize, at: Option<Instant>) {
        self.grammar_limit = Some(bytes.min(self.grammar_limit.unwrap_or(usize::MAX)));
        self.grammar_limit_at = at;
        self.is_timer_stale = at.is_some();
    }

    /// For while a request uses them.
    pub fn keep_grammars(&mut self) {
        self.grammar_limit_at = None;
    }

    /// How long a thread that has found no work may sleep.
    pub fn time_to_sleep(&mut self) -> Duration {
        self.is_timer_stale = false;
        self.grammar_limit_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    pub fn needs_a_thread(&self) -> bool {
        self.is_timer_stale || self.has_work_to_take()
    }

    /// Drops a request's waiting work, and interrupts its tokenizing or saving. A compile that has begun goes on, or requests
    /// with short deadlines would never get the vocabulary tries built or their grammar cached.
    pub fn cancel(&mut self, priority: i32, request: RequestId) {
        let [first, last] = [0, usize::MAX].map(|index| Urgency { priority, id: SequenceId { request, index } });
        for lane in self.lanes.values_mut() {
            for (_, work) in lane.extract_if(first..=last, |_, _| true) {
                self.garbage.push(Box::new(work));
            }
        }
        for running in &self.running {
            if let Some(Place { lane: Lane::Text { .. } | Lane::Transfer, urgency }) = running.place
                && urgency.id.request == request
            {
                running.interrupt.raise();
            }
        }
    }

    pub fn interrupt_all(&self) {
        for running in &self.running {
            running.interrupt.raise();
        }
    }

    pub fn can_add_thread(&self) -> bool {
        self.threads < MOST_THREADS
    }

    fn has_work_to_take(&self) -> bool {
        !self.garbage.is_empty() || self.is_grammar_limit_due() || self.next_place().is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && !self.has_work_to_take()
    }

    fn is_grammar_limit_due(&self) -> bool {
        self.grammar_limit_at.is_some_and(|at| at <= Instant::now())
    }

    /// The most urgent work that may start now.
    fn next_place(&self) -> Option<Place> {
        let running = || self.running.iter().filter_map(|running| running.place);
        let has_room_for_long_work = running().filter(|place| place.lane.may_take_long()).count() + 1 < MOST_THREADS;
        let may_start = |&Place { lane, urgency }: &Place| {
            let outranks_its_lane =
                running().all(|other| other.lane != lane || urgency.priority < other.urgency.priority);
            outranks_its_lane && (has_room_for_long_work || !lane.may_take_long())
        };
        let heads =
            self.lanes.iter().filter_map(|(&lane, waiting)| Some(Place { lane, urgency: *waiting.keys().next()? }));
        heads.filter(may_start).min_by_key(|place| place.urgency)
    }

    pub fn take(&mut self) -> Option<Assignment> {
        let mut place = None;
        let work = if !self.garbage.is_empty() {
            Preparation::Free(std::mem::take(&mut self.garbage))
        } else if self.is_grammar_limit_due() {
            self.grammar_limit_at = None;
            Preparation::LimitGrammars { bytes: self.grammar_limit.take()? }
        } else {
            let next = self.next_place()?;
            place = Some(next);
            self.lanes.get_mut(&next.lane)?.remove(&next.urgency)?
        };
        self.last_serial += 1;
        let interrupt = Interrupt::default();
        self.running.push(Running { serial: self.last_serial, place, interrupt: interrupt.clone() });
        let may_take_long = place.is_some_and(|place| place.lane.may_take_long());
        Some(Assignment { work, serial: self.last_serial, interrupt, may_take_long })
    }

    pub fn finish(&mut self, serial: u64) {
        self.running.retain(|running| running.serial != serial);
    }
}
