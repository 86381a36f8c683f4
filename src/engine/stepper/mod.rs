//! The step loop. It reads the mail, and takes one pass after another through the [`Phase`]s.
//!
//! All of its work comes in pieces, none of which grows with the queue or the number of sessions, and a step may end
//! after any of them. So may a request, and the budget may change. What makes that safe is that a planned pass owns
//! what it uses: a sequence that ends under it keeps its pages and its adapter until the pass is over, and memory is
//! rearranged only before a pass is planned.

mod commit;
mod controls;
mod endings;
mod filtering;
mod imports;
mod look_ahead;
mod mail;
mod pass;
mod rebalance;
mod report;

use std::sync::Arc;
use std::time::Instant;

use commit::CommitCursor;
use endings::Retired;
use imports::Imports;
use mail::Inbox;
use pass::{BatchCursor, PlannedPass};
use rebalance::Rebalancing;
use report::EndedLengths;

use super::Shared;
use super::controls::Controls;
use super::grammars::Matchers;
use super::pacing::Times;
use super::sequence::SequenceData;
use super::speculation::{Drafter, Round, Speculator};
use crate::backend::{Allowance, Limit, Usage};
use crate::runner::{Runner, Trace};
use crate::sched::{Scheduler, SequenceId};
use crate::{Error, ErrorKind, Result};

/// Bookkeeping that takes about 50 µs, in the units of [`Stepper::work_done`].
const PIECE_WORK: u64 = 1000;
/// How long to leave it before trying again after memory has run out or a read has failed.
const RETRY_PAUSE_US: u64 = 100_000;

/// Who steps, and for how long.
#[derive(Clone, Copy)]
pub enum StepMode {
    /// The host, to the end of a pass.
    OnePass,
    /// The host, until the limit.
    Limited(Limit),
    /// The engine's thread, within a budget that the host has granted. It stops early for any call that is waiting.
    Granted(Limit),
    /// The same, within its background duty.
    Background(Limit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing can be done until the mail changes or, if given, this time comes.
    Idle { changes: u64, until_us: Option<u64> },
    /// There is more to do.
    Busy,
}

pub struct Stepped {
    pub outcome: Outcome,
    pub spent: Times,
}

/// Where the next pass is. Each phase leads to the one below it, and the last to the first.
enum Phase {
    /// Memory is brought to what the budget allows.
    Rebalancing,
    /// Matchers take the last pass's tokens, on their thread.
    AdvancingMatchers {
        has_asked: bool,
    },
    /// Replies take the tokens that their grammars force.
    Forcing,
    /// Replies get their drafts.
    ChoosingDrafts(Round),
    /// The draft model's passes run.
    RunningDraftModel,
    /// The scheduler gives out slots, rows and pages. `has_changed` tells whether a slot has changed hands.
    Planning {
        has_changed: bool,
    },
    /// The plan's copies and moves are done. From here on there is a [`PlannedPass`].
    Placing,
    Building(BatchCursor),
    Running {
        has_masks: bool,
    },
    /// The picks become tokens, text and completions.
    Committing(CommitCursor),
}

/// What one call of [`Stepper::work`] came to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// The phase has changed, and no time to speak of has been spent.
    NextPhase,
    Piece,
    PassEnded,
    /// No pass can be planned.
    Nothing,
}

pub struct Stepper {
    shared: Arc<Shared>,
    pub runner: Runner,
    pub scheduler: Scheduler<SequenceData>,
    matchers: Matchers,
    speculator: Speculator,
    pub trace: Trace,
    phase: Phase,
    pass: PlannedPass,
    /// The sequences that the phase has yet to visit, the next one last.
    to_visit: Vec<SequenceId>,
    rebalancing: Rebalancing,
    /// Sequences that have ended, and that no pass uses any more, until their pages are released.
    retired: Vec<Retired>,
    imports: Imports,
    inbox: Inbox,
    /// As they were when the mail was last read.
    controls: Controls,
    lengths: EndedLengths,
    /// Its part of [`Stepper::work_done`].
    own_work: u64,
    warnings: Vec<String>,
}

impl Stepper {
    pub fn new(
        shared: Arc<Shared>,
        mut runner: Runner,
        scheduler: Scheduler<SequenceData>,
        drafter: Option<Drafter>,
    ) -> Result<Self> {
        let controls = shared.mailbox().controls;
        runner.set_rests_between_steps(controls.rests_between_steps());
        let mut stepper = Self {
            matchers: Matchers::new(shared.clone())?,
            speculator: Speculator::new(shared.options.draft_tokens, drafter),
            pass: PlannedPass::new(runner.program.vocabulary),
            shared,
            runner,
            scheduler,
            trace: Trace::default(),
            phase: Phase::Rebalancing,
            to_visit: Vec::new(),
            rebalancing: Rebalancing::default(),
            retired: Vec::new(),
            imports: Imports::default(),
            inbox: Inbox::default(),
            controls,
            lengths: EndedLengths::default(),
            own_work: 0,
            warnings: Vec::new(),
        };
        stepper.publish();
        Ok(stepper)
    }

    pub fn step(&mut self, mode: StepMode) -> Result<Stepped> {
        let start = Instant::now();
        let clock_start = self.shared.clock.now();
        let usage_before = self.usage();
        let mut has_worked = false;
        let outcome = self.work_until_stop(mode, &mut has_worked)?;
        if !matches!(mode, StepMode::OnePass) {
            self.runner.rest();
        }
        self.publish();
        if has_worked {
            self.trace.record("step", start);
            // The host's own call is what counts as a step when it only grants time.
            if !matches!(mode, StepMode::Granted(_)) {
                self.shared.mailbox().meter.steps.record(start.elapsed().as_micros() as u64);
            }
        }
        let usage = self.usage();
        let host = (self.shared.clock.now() - clock_start).saturating_sub(usage.waited - usage_before.waited);
        Ok(Stepped { outcome, spent: Times { device: usage.device_busy - usage_before.device_busy, host } })
    }

    /// Reads one piece of mail and does nothing else, so it never waits for a device.
    pub fn read_mail_once(&mut self) {
        self.read_mail();
        self.publish();
    }

    /// The mail goes first, but every step also does a piece of other work.
    fn work_until_stop(&mut self, mode: StepMode, has_worked: &mut bool) -> Result<Outcome> {
        let (limit, gives_way) = match mode {
            StepMode::OnePass => (Limit::NONE, false),
            StepMode::Limited(limit) => (limit, false),
            StepMode::Granted(limit) | StepMode::Background(limit) => (limit, true),
        };
        let allowance = Allowance::new(limit, self.usage());
        let mut has_done_a_piece = false;
        let mut has_ended_a_pass = false;
        loop {
            let mail = self.read_mail();
            *has_worked |= mail.had_any;
            let is_spent = allowance.is_spent(self.usage());
            // Nothing may start while waiting requests are being failed.
            let may_stop = has_done_a_piece || self.inbox.shortage.is_some();
            if may_stop && (is_spent || (gives_way && mail.has_callers)) {
                return Ok(Outcome::Busy);
            }
            if mail.has_more && !is_spent {
                continue;
            }
            let work = match self.work(allowance.left(self.usage())) {
                Err(error) if error.stops_the_engine() => return Err(error),
                Err(error) => return Ok(self.recover(error, allowance)),
                Ok(work) => work,
            };
            *has_worked |= work != Work::Nothing;
            has_ended_a_pass |= work == Work::PassEnded;
            // The pass may have begun before the budget changed, and a step without a limit leaves no change pending.
            if matches!(mode, StepMode::OnePass) && has_ended_a_pass && !self.rebalancing.plan_changed {
                return Ok(Outcome::Busy);
            }
            if let Some(changes) = self.inbox.quiet_since().filter(|_| work == Work::Nothing) {
                return Ok(self.idle(changes, None));
            }
            has_done_a_piece = true;
            if allowance.is_spent(self.usage()) {
                return Ok(Outcome::Busy);
            }
        }
    }

    fn idle(&self, changes: u64, retry_us: Option<u64>) -> Outcome {
        let times = [retry_us, self.scheduler.next_event_us(), self.shared.mailbox().next_deadline_us()];
        // No time comes while the engine is paused, and resuming changes the mail.
        let until_us = times.into_iter().flatten().min().filter(|_| !self.shared.stopwatch.is_paused());
        Outcome::Idle { changes, until_us }
    }

    /// Ends the sequences that were running when memory ran out or a file could not be read; the others try again. If
    /// none had a slot, all end.
    fn recover(&mut self, error: Error, allowance: Allowance) -> Outcome {
        // Memory may come back by itself. A file is tried again only for a request.
        let retries = error.kind == ErrorKind::OutOfMemory || self.scheduler.ids().len() > 0;
        self.abandon_pass();
        self.fail_running(error);
        while self.read_mail().has_more {
            if allowance.is_spent(self.usage()) {
                return Outcome::Busy;
            }
        }
        self.idle(self.inbox.changes_seen.unwrap_or(0), retries.then(|| self.shared.now_us() + RETRY_PAUSE_US))
    }

    /// Does the next piece of work, if there is any.
    fn work(&mut self, limit: Limit) -> Result<Work> {
        if self.shared.stopwatch.is_paused() {
            return self.work_while_paused(limit);
        }
        loop {
            let work = match self.phase {
                Phase::Rebalancing => self.rebalance(limit)?,
                Phase::AdvancingMatchers { has_asked } => self.advance_matchers(has_asked, limit),
                Phase::Forcing => self.take_forced_tokens(),
                Phase::ChoosingDrafts(_) => self.choose_draft(),
                Phase::RunningDraftModel => self.run_draft_model(limit)?,
                Phase::Planning { has_changed } => self.plan(has_changed),
                Phase::Placing => self.place(limit)?,
                Phase::Building(cursor) => self.build_batch(cursor),
                Phase::Running { has_masks } => self.run_pass(has_masks, limit)?,
                Phase::Committing(cursor) => self.commit(cursor)?,
            };
            if work != Work::NextPhase {
                return Ok(work);
            }
        }
    }

    fn enter(&mut self, phase: Phase) -> Work {
        self.phase = phase;
        Work::NextPhase
    }

    /// Brings any pass to its end, after which memory may change. A paused engine abandons one that is still running.
    pub fn finish_pass(&mut self) -> Result<()> {
        while matches!(self.phase, Phase::Running { .. } | Phase::Committing(_)) {
            if matches!(self.phase, Phase::Running { .. }) && self.shared.stopwatch.is_paused() {
                break;
            }
            if let Err(error) = self.work(Limit::NONE) {
                self.abandon_pass();
                return Err(error);
            }
        }
        self.abandon_pass();
        Ok(())
    }

    /// Both models' use of the device, and all waits for others' work.
    pub fn usage(&self) -> Usage {
        let main = self.runner.usage();
        let draft = self.speculator.drafter.as_ref().map(|drafter| drafter.runner.usage()).unwrap_or_default();
        Usage {
            device_busy: main.device_busy + draft.device_busy,
            waited: main.waited + draft.waited + self.matchers.waited,
        }
    }

    /// Pages, tree nodes, sequences and requests that have been visited: a measure of time that needs no clock.
    pub fn work_done(&self) -> u64 {
        let draft = self.speculator.drafter.as_ref().map_or(0, Drafter::work_done);
        self.own_work + self.scheduler.work_done() + self.pass.adjuster.work_done + draft
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        let draft = self.speculator.drafter.as_mut().and_then(|drafter| drafter.runner.take_refusal());
        self.warnings.extend(self.runner.take_refusal().into_iter().chain(draft).map(|refusal| refusal.message));
        std::mem::take(&mut self.warnings)
    }

    /// Panics unless every request, page, matcher and byte is accounted for.
    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        use crate::kv::Tier;
        use crate::sched::Entry;

        self.scheduler.audit();
        self.runner.audit();
        self.matchers.audit(|id| self.scheduler.get(id).is_some_and(Entry::has_slot));
        if let Some(drafter) = &self.speculator.drafter {
            drafter.audit();
        }
        let frames = self.runner.live_slabs(Tier::Device) * self.runner.sizes.footprint.slab_frames;
        assert_eq!(self.scheduler.kv.counts().frames, frames, "the cache's frames are not those of the slabs");
        let mut expected = self.shared.mailbox().audit();
        expected.extend(self.retired.iter().chain(&self.pass.retired).map(|retired| retired.id));
        expected.sort_unstable();
        assert_eq!(self.scheduler.ids().collect::<Vec<_>>(), expected, "the scheduler and the tickets disagree");
    }
}
