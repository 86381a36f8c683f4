//! The draft model: a second [`Runner`] with a cache of its own, whose passes run between the main model's.
//!
//! It commits only a reply's real tokens. Its guesses lie past the end of its sequence, so they are never undone.
//! It only saves time, so whatever goes wrong with its memory, replies go on without it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::backend::{Batch, Limit, Output};
use crate::engine::sequence::SequenceData;
use crate::error::catch_panic;
use crate::kv::{Kv, Scope, Sequence};
use crate::runner::{Advanced, Runner, Trace};
use crate::sample::{MAX_DRAFT_TOKENS, Rate};
use crate::sched::{Entry, Job, Scheduler, SequenceId};
use crate::{ErrorKind, Result};

/// The share of the main model's time that goes to trying a draft model which has not paid.
const TRIAL_SHARE: f64 = 0.01;

struct DraftOrder {
    id: SequenceId,
    /// The length that its draft should reach.
    tokens: usize,
    /// Its rows in the running pass, and whether the last is an output.
    positions: Range<usize>,
    picks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DraftPhase {
    Planning,
    /// Copies that the plan has queued are being done.
    Placing,
    Running,
}

/// A reply's KV in the draft model's cache.
enum DraftKv {
    Held(Sequence),
    /// It has found no room, and gets no drafts from the model for as long as it keeps its slot.
    NoRoom,
}

pub struct Drafter {
    pub runner: Runner,
    kv: Kv,
    sequences: BTreeMap<SequenceId, DraftKv>,
    /// The main model's, which may have fewer rows that only pad it.
    main_vocabulary: usize,
    orders: Vec<DraftOrder>,
    batch: Batch,
    phase: DraftPhase,
    /// Over all replies.
    pub rate: Rate,
    /// Measured: a pass of guesses, and a row of a prompt.
    pub pass_seconds: f64,
    pub row_seconds: f64,
    trial_seconds: f64,
    pub passes: u64,
}

impl Drafter {
    /// The runner's budget is all the memory that it will ever take.
    pub fn new(runner: Runner, main_vocabulary: usize) -> Self {
        Self {
            kv: runner.sizes.new_cache(usize::MAX),
            runner,
            sequences: BTreeMap::new(),
            main_vocabulary,
            orders: Vec::new(),
            batch: Batch::default(),
            phase: DraftPhase::Planning,
            rate: Rate::new(0.7),
            pass_seconds: 0.0,
            row_seconds: 0.0,
            trial_seconds: 0.0,
            passes: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.runner.budget().allowed().device
    }

    pub fn is_wanted(&self) -> bool {
        self.runner.is_wanted()
    }

    pub fn work_done(&self) -> u64 {
        self.kv.work_done()
    }

    /// Settling its runner then frees all of its memory.
    pub fn unload(&mut self) {
        self.drop_orders();
        self.sequences.clear();
        self.kv = self.runner.sizes.new_cache(usize::MAX);
        self.runner.unload();
    }

    /// Settling its runner then loads it again.
    pub fn reload(&mut self) {
        self.runner.reload();
    }

    /// How many of a reply's tokens it has yet to compute; `None` if it cannot guess `tokens` more for it now.
    pub fn unseen(&self, id: SequenceId, job: &Job, tokens: usize) -> Option<usize> {
        let sizes = &self.runner.sizes;
        let seen = match self.sequences.get(&id) {
            None => 0,
            Some(DraftKv::Held(sequence)) => sequence.computed(),
            Some(DraftKv::NoRoom) => return None,
        };
        let has_room = job.tokens.len() + tokens <= sizes.context_tokens && self.orders.len() < sizes.slots;
        Some(job.tokens.len() - seen).filter(|&unseen| unseen > 0 && has_room && self.is_wanted())
    }

    pub fn order(&mut self, id: SequenceId, tokens: usize) {
        self.orders.push(DraftOrder { id, tokens, positions: 0..0, picks: false });
    }

    pub fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    /// The drafts stay as long as they have become.
    pub fn drop_orders(&mut self) {
        self.orders.clear();
        self.runner.abandon_pass();
        self.phase = DraftPhase::Planning;
    }

    pub fn earn_trials(&mut self, main_time: Duration) {
        self.trial_seconds = (self.trial_seconds + TRIAL_SHARE * main_time.as_secs_f64()).min(1.0);
    }

    pub fn afford_trial(&mut self, seconds: f64) -> bool {
        let can = self.trial_seconds >= seconds;
        if can {
            self.trial_seconds -= seconds;
        }
        can
    }

    /// For a reply whose `tokens` are about to be cut to `len`. Call it while there are no orders.
    pub fn rewind(&mut self, id: SequenceId, tokens: &[u32], len: usize) {
        if let Some(DraftKv::Held(sequence)) = self.sequences.get_mut(&id) {
            self.kv.rewind(sequence, tokens, len - 1);
        }
    }

    /// Lets go of one sequence that has no slot; returns whether there was one. Call it while there are no orders.
    pub fn forget_one(&mut self, scheduler: &Scheduler<SequenceData>) -> bool {
        let is_gone = |id: &SequenceId| !scheduler.get(*id).is_some_and(Entry::has_slot);
        let Some(id) = self.sequences.keys().copied().find(is_gone) else { return false };
        if let Some(DraftKv::Held(mut sequence)) = self.sequences.remove(&id) {
            self.kv.release(&mut sequence);
        }
        true
    }

    /// Does a piece of work on its orders. A lack of memory only drops them; after any other error, unload it.
    pub fn work(&mut self, scheduler: &mut Scheduler<SequenceData>, limit: Limit) -> Result<()> {
        match catch_panic(|| self.advance(scheduler, limit)) {
            Err(error) if error.kind == ErrorKind::OutOfMemory => self.drop_orders(),
            outcome => outcome?,
        }
        Ok(())
    }

    fn advance(&mut self, scheduler: &mut Scheduler<SequenceData>, limit: Limit) -> Result<()> {
        let untraced = &mut Trace::default();
        match self.phase {
            DraftPhase::Planning => {
                self.plan(scheduler);
                if self.has_orders() {
                    self.phase = DraftPhase::Placing;
                }
            }
            DraftPhase::Placing => {
                if self.runner.settle(limit, untraced)? {
                    self.runner.begin_pass();
                    self.phase = DraftPhase::Running;
                }
            }
            DraftPhase::Running => match self.runner.advance(&self.batch, true, limit, untraced)? {
                Advanced::Partly | Advanced::NeedsMasks => {}
                Advanced::Finished { time } => {
                    self.commit(scheduler, time);
                    self.phase = DraftPhase::Planning;
                }
                Advanced::Failed(bug) => return Err(bug),
            },
        }
        Ok(())
    }

    fn plan(&mut self, scheduler: &mut Scheduler<SequenceData>) {
        let Self { kv, runner, batch, sequences, .. } = self;
        batch.clear();
        let mut spare_rows = runner.sizes.chunk_rows;
        self.orders.retain_mut(|order| {
            let Some(Entry { job, data, .. }) = scheduler.get_mut(order.id) else { return false };
            let Some(reply) = data.reply() else { return false };
            let known = job.tokens.len();
            let draft_kv =
                sequences.entry(order.id).or_insert_with(|| DraftKv::Held(kv.sequence(Scope::PLAIN, job.max_len)));
            let DraftKv::Held(sequence) = draft_kv else { return false };
            if known - sequence.computed() > MAX_DRAFT_TOKENS + 1 {
                kv.catch_up(sequence, &job.tokens[..known - 1], Some(runner));
            }
            let wanted = match job.draft.len() {
                0 => sequence.computed()..known,
                // A recurrent state is only ever that of the sequence's end.
                guessed if kv.state_pages() > 0 => known..known + guessed,
                guessed => known + guessed - 1..known + guessed,
            };
            order.positions = wanted.start..wanted.end.min(wanted.start + 1 + spare_rows);
            if !kv.reserve(sequence, order.positions.end, runner) {
                kv.release(sequence);
                *draft_kv = DraftKv::NoRoom;
                return false;
            }
            spare_rows -= order.positions.len() - 1;
            let known_to_it = |token: u32| if (token as usize) < runner.program.vocabulary { token } else { 0 };
            runner.push_span(batch, kv, sequence, order.positions.clone(), |at| known_to_it(job.token(at)));
            order.picks = order.positions.end == wanted.end;
            if order.picks {
                // The reply's own random numbers make the same pick likely wherever the two models agree.
                batch.outputs.push(Output::new(batch.inputs.len() - 1, reply.choice(wanted.end - 1), false));
            }
            true
        });
    }

    fn commit(&mut self, scheduler: &mut Scheduler<SequenceData>, time: Duration) {
        let rows = self.batch.inputs.len();
        if rows > self.orders.len() + MAX_DRAFT_TOKENS {
            learn(&mut self.row_seconds, time.as_secs_f64() / rows as f64);
        } else {
            learn(&mut self.pass_seconds, time.as_secs_f64());
        }
        self.passes += 1;
        let mut picks = self.runner.backend().picks().iter();
        self.orders.retain(|order| {
            let token = if order.picks { picks.next().and_then(|pick| pick.token) } else { None };
            let Some(job) = scheduler.get_mut(order.id).map(|entry| &mut entry.job) else { return false };
            if let Some(DraftKv::Held(sequence)) = self.sequences.get_mut(&order.id).filter(|_| job.draft.is_empty()) {
                self.kv.commit(sequence, order.positions.end);
                if order.positions.len() > MAX_DRAFT_TOKENS + 1 {
                    self.kv.publish(sequence, &job.tokens, order.picks);
                }
            }
            let token = token.filter(|&token| (token as usize) < self.main_vocabulary);
            job.draft.extend(token);
            token.is_some() && job.draft.len() < order.tokens
        });
    }

    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        self.runner.audit();
        self.kv.audit(self.sequences.values().filter_map(|draft_kv| match draft_kv {
            DraftKv::Held(sequence) => Some(sequence),
            DraftKv::NoRoom => None,
        }));
    }
}

/// An estimate falls at once, as a time that is too high would never be measured again.
fn learn(estimate: &mut f64, measured: f64) {
    *estimate = if *estimate == 0.0 { measured } else { measured.min(*estimate * 1.1) };
}
