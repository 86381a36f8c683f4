//! The draft model: a second program with memory of its own, whose passes run between the main model's.
//!
//! It commits only a reply's real tokens. Its guesses lie past the end of its sequence, so nothing is ever undone.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::Work;
use super::ops::{RunningPass, push_span};
use crate::backend::{Batch, Output};
use crate::engine::memory::Memory;
use crate::engine::reply::Reply;
use crate::kv::{Kv, Scope, Sequence};
use crate::model::{CacheLayout, Program};
use crate::sample::{MAX_DRAFT_TOKENS, Rate};
use crate::sched::{Job, RequestId, Scheduler};
use crate::{ErrorKind, Result};

/// The share of the main model's time that goes to trying a draft model which has not paid.
const TRIAL_SHARE: f64 = 0.01;

struct Order {
    id: RequestId,
    /// The length that its draft should reach.
    tokens: usize,
    /// Its rows in the running pass, and whether the last is an output.
    positions: Range<usize>,
    picks: bool,
}

pub struct Drafter {
    program: Program,
    cache: CacheLayout,
    memory: Memory,
    kv: Kv,
    /// `None` for a reply that has found no room.
    sequences: HashMap<RequestId, Option<Sequence>>,
    /// The main model's, which may have fewer rows that only pad it.
    main_vocabulary: usize,
    orders: Vec<Order>,
    batch: Batch,
    pass: Option<RunningPass>,
    /// Over all replies.
    pub rate: Rate,
    /// Measured: a pass of guesses, and a row of a prompt.
    pub pass_seconds: f64,
    pub row_seconds: f64,
    trial_seconds: f64,
    pub passes: u64,
}

impl Drafter {
    pub fn new(program: Program, memory: Memory, main_vocabulary: usize) -> Self {
        let cache = memory.sizes().cache.clone();
        Self {
            kv: Kv::new(cache.groups.clone(), cache.state_pages, usize::MAX),
            program,
            cache,
            memory,
            sequences: HashMap::new(),
            main_vocabulary,
            orders: Vec::new(),
            batch: Batch::default(),
            pass: None,
            rate: Rate::new(0.7),
            pass_seconds: 0.0,
            row_seconds: 0.0,
            trial_seconds: 0.0,
            passes: 0,
        }
    }

    /// How many of a reply's tokens it has yet to compute; `None` if it cannot guess `tokens` more for it now.
    pub fn unseen(&self, id: RequestId, job: &Job, tokens: usize) -> Option<usize> {
        let sizes = self.memory.sizes();
        let seen = self.sequences.get(&id).map_or(Some(0), |sequence| sequence.as_ref().map(Sequence::computed))?;
        let has_room = job.tokens.len() + tokens <= sizes.context_tokens && self.orders.len() < sizes.slots();
        Some(job.tokens.len() - seen).filter(|&unseen| unseen > 0 && has_room)
    }

    pub fn order(&mut self, id: RequestId, tokens: usize) {
        self.orders.push(Order { id, tokens, positions: 0..0, picks: false });
    }

    pub fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    pub fn earn_trials(&mut self, main_time: Duration) {
        self.trial_seconds = (self.trial_seconds + TRIAL_SHARE * main_time.as_secs_f64()).min(1.0);
    }

    pub fn afford_trial(&mut self, seconds: f64) -> bool {
        let can = self.trial_seconds >= seconds;
        self.trial_seconds -= if can { seconds } else { 0.0 };
        can
    }

    /// Call between its passes.
    pub fn forget_all_but(&mut self, is_running: impl Fn(RequestId) -> bool) {
        let gone = self.sequences.extract_if(|&id, _| !is_running(id));
        gone.filter_map(|(_, sequence)| sequence).for_each(|mut sequence| self.kv.release(&mut sequence));
    }

    /// Works on its orders. A lack of memory only drops them.
    pub fn work(&mut self, scheduler: &mut Scheduler<Reply>, deadline: Option<Instant>) -> Result<Work> {
        let mut pass = self.pass.take().unwrap_or_else(|| self.plan(scheduler));
        if self.orders.is_empty() {
            return Ok(Work::Advanced);
        }
        match pass.advance((&self.program, &self.cache, &self.batch), &mut self.memory, usize::MAX, deadline) {
            Ok(Work::PassEnded) => self.commit(scheduler, pass.time),
            Ok(work) => {
                self.pass = Some(pass);
                return Ok(work);
            }
            Err(error) if error.kind == ErrorKind::OutOfMemory => self.orders.clear(),
            Err(error) => return Err(error),
        }
        Ok(Work::Advanced)
    }

    fn plan(&mut self, scheduler: &Scheduler<Reply>) -> RunningPass {
        let Self { kv, memory, batch, sequences, program, .. } = self;
        batch.clear();
        let mut spare_rows = memory.sizes().chunk_rows;
        self.orders.retain_mut(|order| {
            let Some(entry) = scheduler.get(order.id) else { return false };
            let (job, known) = (&entry.job, entry.job.tokens.len());
            let room = sequences.entry(order.id).or_insert_with(|| Some(kv.sequence(Scope::PLAIN, job.max_len)));
            let Some(sequence) = room else { return false };
            if known - sequence.computed() > MAX_DRAFT_TOKENS + 1 {
                kv.catch_up(sequence, &job.tokens[..known - 1], Some(memory));
            }
            let (start, end) = match job.draft.len() {
                0 => (sequence.computed(), known),
                // A recurrent state is only ever that of the sequence's end.
                guessed if kv.state_pages() > 0 => (known, known + guessed),
                guessed => (known + guessed - 1, known + guessed),
            };
            order.positions = start..end.min(start + 1 + spare_rows);
            if !kv.reserve(sequence, order.positions.end, memory) {
                kv.release(sequence);
                *room = None;
                return false;
            }
            spare_rows -= order.positions.len() - 1;
            let known_to_it = |token: u32| if (token as usize) < program.vocabulary { token } else { 0 };
            push_span(batch, (kv, memory), sequence, order.positions.clone(), |at| known_to_it(job.token(at)));
            // The reply's own random numbers make the same pick likely wherever the two models agree.
            order.picks = order.positions.end == end;
            let output = Output::new(batch.inputs.len() - 1, entry.data.choice(end - 1), false);
            batch.outputs.extend(order.picks.then_some(output));
            true
        });
        RunningPass::default()
    }

    fn commit(&mut self, scheduler: &mut Scheduler<Reply>, time: Duration) {
        let (rows, seconds) = (self.batch.inputs.len(), time.as_secs_f64());
        let (estimate, measured) = match rows > self.orders.len() + MAX_DRAFT_TOKENS {
            true => (&mut self.row_seconds, seconds / rows as f64),
            false => (&mut self.pass_seconds, seconds),
        };
        // It falls at once, as a time that is too high would never be measured again.
        *estimate = if *estimate == 0.0 { measured } else { measured.min(*estimate * 1.1) };
        self.passes += 1;
        let mut picks = self.memory.backend.picks().iter();
        self.orders.retain(|order| {
            let token = order.picks.then(|| picks.next()?.token).flatten();
            let Some(job) = scheduler.get_mut(order.id).map(|entry| &mut entry.job) else { return false };
            if let Some(Some(sequence)) = self.sequences.get_mut(&order.id).filter(|_| job.draft.is_empty()) {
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
}
