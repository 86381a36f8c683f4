//! The step loop: read the mail, rebalance memory, look ahead of the replies, plan a pass, run it, commit it.

mod commit;
mod drafter;
mod grammar_thread;
mod guessing;
mod guiding;
mod ops;
mod pass;
mod rebalance;

use std::sync::Arc;
use std::time::Instant;

use super::memory::Memory;
use super::reply::Reply;
use super::request::Finish;
use super::{Shared, Stats};
use crate::backend::Batch;
use crate::model::Program;
use crate::pool::is_past;
use crate::sample::Adjuster;
use crate::sched::{Chunk, Entry, RequestId, Scheduler, State};
use crate::{Error, ErrorKind, Result};
pub use drafter::Drafter;
use grammar_thread::GrammarThread;
use guessing::DecodeCost;
use ops::RunningPass;
use pass::PassCost;

/// Requests taken from the mailbox at a time, so that a burst of them does not overrun a step.
const INTAKE: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing can be done until the mail changes or, if given, this time comes.
    Idle { changes: u64, until_us: Option<u64> },
    /// There is more to do.
    Busy,
}

/// What comes next between two passes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    AskGrammars,
    TakeForcedTokens,
    Plan,
}

pub enum Work {
    None,
    Paused,
    Advanced,
    PassEnded,
}

pub struct Stepper {
    shared: Arc<Shared>,
    pub program: Program,
    pub memory: Memory,
    pub scheduler: Scheduler<Reply>,
    pass: Option<RunningPass>,
    chunks: Vec<Chunk>,
    batch: Batch,
    cost: PassCost,
    decode_cost: DecodeCost,
    stage: Stage,
    adjuster: Adjuster,
    grammar_thread: GrammarThread,
    /// Whether the pass's masks are still with that thread.
    awaits_masks: bool,
    drafter: Option<Drafter>,
    /// Requests that end, and why; kept for its memory.
    ending: Vec<(RequestId, Finish)>,
    /// The mail's count of changes when it was last read to its end.
    changes_seen: Option<u64>,
    /// Whether the budget has changed since memory was last rebalanced.
    budget_changed: bool,
    /// Ended requests and their tokens.
    lengths: (usize, usize),
    /// The tokens of the request that ended last.
    last_length: usize,
    /// Whether the cache has been cleared since memory was last rebalanced.
    cache_cleared: bool,
    /// Whether a pass has been abandoned for a more urgent request since the last one finished.
    has_given_way: bool,
}

impl Stepper {
    pub fn new(
        shared: Arc<Shared>,
        program: Program,
        memory: Memory,
        scheduler: Scheduler<Reply>,
        drafter: Option<Drafter>,
    ) -> Result<Self> {
        let mut stepper = Self {
            decode_cost: DecodeCost::default(),
            stage: Stage::AskGrammars,
            adjuster: Adjuster::new(program.vocabulary),
            grammar_thread: GrammarThread::start(shared.text.end_tokens().to_vec())?,
            awaits_masks: false,
            drafter,
            shared,
            program,
            memory,
            scheduler,
            pass: None,
            chunks: Vec::new(),
            batch: Batch::default(),
            cost: PassCost::default(),
            ending: Vec::new(),
            changes_seen: None,
            budget_changed: false,
            lengths: (0, 0),
            last_length: 0,
            cache_cleared: false,
            has_given_way: false,
        };
        stepper.publish_stats();
        Ok(stepper)
    }

    /// Works until the deadline or, without one, to the end of a pass.
    pub fn step(&mut self, deadline: Option<Instant>) -> Result<Outcome> {
        let (start, mut worked) = (Instant::now(), false);
        let outcome = loop {
            self.read_mail();
            let work = match self.work(deadline) {
                Err(error) if error.kind == ErrorKind::OutOfMemory => {
                    self.fail_running(&error);
                    break Outcome::Idle {
                        changes: self.changes_seen.unwrap_or(0),
                        until_us: Some(self.shared.now_us() + 100_000),
                    };
                }
                work => work?,
            };
            if let (Work::None, Some(changes)) = (&work, self.changes_seen) {
                break Outcome::Idle { changes, until_us: self.scheduler.next_event_us() };
            }
            worked = true;
            if matches!((work, deadline), (Work::Paused, _) | (Work::PassEnded, None)) || is_past(deadline) {
                break Outcome::Busy;
            }
        };
        self.publish_stats();
        if worked {
            self.shared.mailbox().meter.steps.record(start.elapsed().as_micros() as u64);
            self.memory.trace.record("step", start);
        }
        Ok(outcome)
    }

    fn work(&mut self, deadline: Option<Instant>) -> Result<Work> {
        if self.pass.is_some() {
            return self.run_pass(deadline);
        }
        // Its passes use the same threads as moving weights does, so they finish first.
        if let Some(drafter) = self.drafter.as_mut().filter(|drafter| drafter.has_orders()) {
            return drafter.work(&mut self.scheduler, deadline);
        }
        self.rebalance()?;
        if !self.memory.is_settled() {
            return Ok(if self.memory.settle(deadline)? { Work::Advanced } else { Work::Paused });
        }
        if let Some(work) = self.look_ahead(deadline) {
            return Ok(work);
        }
        self.stage = Stage::AskGrammars;
        Ok(if self.plan_pass() { Work::Advanced } else { Work::None })
    }

    /// Gives replies their forced tokens and their drafts. `None` once a pass can be planned.
    fn look_ahead(&mut self, deadline: Option<Instant>) -> Option<Work> {
        while self.stage != Stage::Plan {
            if !self.collect_guides(deadline) {
                return Some(Work::Paused);
            }
            if self.stage == Stage::AskGrammars {
                self.ask_for_forced_tokens();
                self.stage = Stage::TakeForcedTokens;
                continue;
            }
            self.stage = Stage::Plan;
            let has_ended_some = self.take_forced_tokens();
            if let Some(drafter) = &mut self.drafter {
                let is_running = |entry: &Entry<Reply>| matches!(entry.state, State::Prefill | State::Decode);
                drafter.forget_all_but(|id| self.scheduler.get(id).is_some_and(is_running));
            }
            self.choose_drafts();
            if has_ended_some || self.drafter.as_ref().is_some_and(Drafter::has_orders) {
                return Some(Work::Advanced);
            }
        }
        None
    }

    fn read_mail(&mut self) {
        let (shared, now_us) = (self.shared.clone(), self.shared.now_us());
        let mut mailbox = shared.mailbox();
        let mut most_urgent = None;
        if self.changes_seen != Some(mailbox.changes) {
            let mut taken = 0;
            while taken < INTAKE
                && let Some(prepared) = mailbox.prepared.pop_front()
            {
                taken += prepared.members.len();
                let Some(ticket) = mailbox.tickets.get_mut(&prepared.id) else { continue };
                ticket.is_scheduled = true;
                for (id, (job, reply)) in (prepared.id.0..).zip(prepared.members) {
                    most_urgent = Some(job.priority.min(most_urgent.unwrap_or(i32::MAX)));
                    self.scheduler.submit(RequestId(id), job, reply);
                }
            }
            let cancels = mailbox.cancels.len().saturating_sub(INTAKE)..;
            self.ending.extend(mailbox.cancels.drain(cancels).map(|id| (id, Finish::Cancelled)));
            mailbox.flush.take().into_iter().for_each(|through| self.scheduler.flush(through));
            if mailbox.budget_bytes != self.memory.budget_bytes() {
                self.change_memory(|memory| memory.set_budget(mailbox.budget_bytes));
            }
            self.changes_seen = (mailbox.prepared.is_empty() && mailbox.cancels.is_empty()).then_some(mailbox.changes);
        }
        drop(mailbox);
        let mut any_ended = self.end_requests();
        for _ in 0..INTAKE {
            let Some(id) = self.scheduler.expired(now_us) else { break };
            self.ending.push((id, Finish::Deadline));
            any_ended |= self.end_requests();
        }
        if any_ended || most_urgent.is_some() {
            self.reconsider_pass(most_urgent);
        }
    }

    /// Applies a change to the plan for memory. A pass pins what it uses, so one that is in the way is abandoned.
    pub fn change_memory(&mut self, change: impl FnOnce(&mut Memory)) {
        change(&mut self.memory);
        self.budget_changed = true;
        if self.memory.must_give_back() {
            self.pass = None;
        }
    }

    pub fn clear_cache(&mut self) {
        self.scheduler.kv.clear();
        self.cache_cleared = true;
    }

    /// Ends the requests that were running when memory ran out; the others try again. If none could even start, all end.
    fn fail_running(&mut self, error: &Error) {
        self.pass = None;
        let failed = |(id, _)| (id, Finish::Failed(error.clone()));
        self.ending.extend(self.scheduler.running().map(failed));
        if self.ending.is_empty() {
            self.ending.extend(self.scheduler.entries().map(failed));
        }
        self.end_requests();
    }

    pub fn publish_stats(&mut self) {
        let shared = self.shared.clone();
        let mut mailbox = shared.mailbox();
        mailbox.pinned_pages = self.scheduler.pinned_pages();
        mailbox.adapters.bytes = self.memory.adapter_bytes();
        // A planned pass has copies of its own, which are no change of plan.
        let is_moving = self.pass.is_none() && !self.memory.is_settled();
        let pending = self.budget_changed || is_moving || mailbox.budget_bytes != self.memory.budget_bytes();
        mailbox.meter.stats.memory_pending = pending.into();
        self.report(&mut mailbox.meter.stats);
    }

    fn report(&self, stats: &mut Stats) {
        self.memory.report(stats);
        let (scheduler, sizes) = (&self.scheduler, self.memory.sizes());
        let decoding = scheduler.running().filter(|(_, entry)| entry.state == State::Decode).count();
        stats.slots_used = scheduler.running().len() as u64;
        (stats.requests_decoding, stats.requests_prefilling) = (decoding as u64, stats.slots_used - decoding as u64);
        stats.requests_preempted = scheduler.preempted() as u64;
        stats.draft_passes = self.drafter.as_ref().map_or(0, |drafter| drafter.passes);
        stats.draft_model_bytes = sizes.draft_model_bytes as u64;
        let totals = scheduler.totals;
        (stats.preemptions, stats.prefix_cached_tokens) = (totals.preemptions, totals.cached_tokens);
        (stats.prefix_hits, stats.prefix_misses) = (totals.prefix_hits, totals.prefix_misses);

        let pages = scheduler.kv.counts();
        stats.page_bytes = sizes.cache.page_bytes as u64;
        (stats.pages_in_use, stats.pages_cached, stats.pages_in_ram) =
            (pages.held as u64, pages.idle as u64, pages.on_host as u64);
        (stats.pages_swapped_out, stats.pages_swapped_in) = (pages.swapped_out, pages.swapped_in);
        (stats.prefix_evictions, stats.prefix_bytes) =
            (pages.evictions, (stats.pages_cached + stats.pages_in_ram) * stats.page_bytes);

        let mean_tokens = self.lengths.1.checked_div(self.lengths.0).unwrap_or(512);
        let frames = self.memory.tiers.slabs_beside(self.memory.tiers.wanted_resident()) * sizes.footprint.slab_frames;
        stats.max_batch_size = scheduler.slots() as u64;
        stats.recommended_batch_size = (frames / sizes.peak_pages(mean_tokens)).clamp(1, scheduler.slots()) as u64;
    }
}
