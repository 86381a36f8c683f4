//! One pass, from its plan to its last op. It may span many steps.

use std::time::{Duration, Instant};

use super::{Stepper, Work};
use crate::Result;
use crate::backend::{Input, Pass, Progress, StatePage};
use crate::engine::adapters::HeldAdapter;
use crate::engine::request::Finish;
use crate::error::error;
use crate::kv::{Place, Tier};
use crate::pool::is_past;
use crate::sched::PassLimits;
use crate::weights::Written;

/// How long prompt rows may keep running replies waiting, and everything else.
const PROMPT_TIME_BESIDE_REPLIES: Duration = Duration::from_millis(50);
const PROMPT_TIME_ALONE: Duration = Duration::from_millis(500);
/// With fewer rows than this, reading the weights costs more than using them.
const LEAST_PROMPT_ROWS: usize = 48;
/// A pass with less than this left is finished rather than abandoned for a more urgent request.
const WORTH_ABANDONING: Duration = Duration::from_millis(10);

/// The measured time of a row in passes that are large enough for it to matter.
#[derive(Default)]
pub struct PassCost {
    seconds_per_row: f64,
}

impl PassCost {
    pub fn learn(&mut self, rows: usize, time: Duration) {
        if rows >= LEAST_PROMPT_ROWS {
            let measured = time.as_secs_f64() / rows as f64;
            self.seconds_per_row =
                if self.seconds_per_row == 0.0 { measured } else { (self.seconds_per_row + measured) / 2.0 };
        }
    }

    fn rows_within(&self, time: Duration, most: usize) -> usize {
        ((time.as_secs_f64() / self.seconds_per_row) as usize).max(LEAST_PROMPT_ROWS).min(most)
    }
}

#[derive(Default)]
pub struct RunningPass {
    has_begun: bool,
    /// Ops before this one have their weights and, when tracing, their turn.
    ready_ops: usize,
    /// Whether those ops have ended.
    is_waiting: bool,
    /// How much of the next layer has been read from the file.
    written: Written,
    /// When the back end last returned with time to spare, which means that a GPU went on working.
    left_running: Option<Instant>,
    pub time: Duration,
}

impl Stepper {
    /// Returns whether anything came of it.
    pub(super) fn plan_pass(&mut self) -> bool {
        let (most, now_us) = (self.memory.sizes().chunk_rows, self.shared.now_us());
        let limits = PassLimits {
            alone: self.cost.rows_within(PROMPT_TIME_ALONE, most),
            beside_replies: self.cost.rows_within(PROMPT_TIME_BESIDE_REPLIES, most),
        };
        self.scheduler.plan(now_us, limits, &mut self.memory).clone_into(&mut self.chunks);
        if let Some((id, entry)) = self.scheduler.starved().and_then(|id| Some((id, self.scheduler.get(id)?))) {
            let is_open_ended = !entry.data.has_max_tokens() && entry.job.tokens.len() > entry.job.prompt_len;
            let pinned = self.scheduler.pinned_pages() * self.memory.sizes().cache.page_bytes;
            let cause = error!(
                OutOfMemory,
                "there is no memory for {} tokens of KV: pins hold {pinned} bytes, and the budget or another program the rest",
                entry.job.tokens.len()
            );
            self.ending.push((id, if is_open_ended { Finish::ContextFull } else { Finish::Failed(cause) }));
        }
        let any_ended = self.end_requests();
        self.publish_states();
        self.pass = (!self.chunks.is_empty()).then(RunningPass::default);
        self.build_batch();
        self.pass.is_some() || any_ended || self.scheduler.running().len() > 0
    }

    fn build_batch(&mut self) {
        self.batch.clear();
        // Pools follow every output.
        self.chunks.sort_unstable_by_key(|chunk| chunk.pools);
        for chunk in &self.chunks {
            let entry = self.scheduler.get(chunk.id).expect("planned requests exist");
            let inputs = entry.job.tokens[chunk.positions.clone()].iter().map(|&token| Input::Token(token));
            let rows = self.batch.push_span(chunk.positions.start, inputs);
            for group in 0..self.scheduler.kv.groups().len() {
                let (first, frames) = self.scheduler.kv.frames(&entry.sequence, group, chunk.positions.clone());
                self.batch
                    .push_table(first, frames.map(|frame| self.memory.address(Place { tier: Tier::Device, frame })));
            }
            let address = |frame| self.memory.address(Place { tier: Tier::Device, frame });
            let states = self.scheduler.kv.state_frames(&entry.sequence);
            self.batch
                .states
                .extend(states.map(|(before, after)| StatePage { before: before.map(address), after: address(after) }));
            self.batch.spans.last_mut().expect("a span was pushed").adapter =
                entry.data.adapter.as_ref().map(HeldAdapter::adapted);
            if chunk.pools && !chunk.outputs.is_empty() {
                self.batch.pools.push(rows.end - chunk.outputs.len()..rows.end);
                self.batch.pooled_before.extend(&entry.data.pooled);
                self.batch.pooled_before.resize(self.batch.pools.len() * self.program.width, 0.0);
                continue;
            }
            let output =
                |position| entry.data.output(&entry.job, position, rows.start + position - chunk.positions.start);
            self.batch.outputs.extend(chunk.outputs.clone().map(output));
        }
    }

    /// Abandons the pass if most of it is no longer wanted, or if a more urgent request would wait long for it.
    pub(super) fn reconsider_pass(&mut self, arrived_priority: Option<i32>) {
        let Some(pass) = &self.pass else { return };
        let live =
            || self.chunks.iter().filter_map(|chunk| Some((chunk.positions.len(), self.scheduler.get(chunk.id)?)));
        let rows = self.batch.inputs.len();
        let outranked =
            |priority| live().filter(|(_, entry)| entry.job.priority > priority).map(|(rows, _)| rows).sum::<usize>();
        let left = Duration::from_secs_f64(self.cost.seconds_per_row * rows as f64).saturating_sub(pass.time);
        let is_long = rows >= LEAST_PROMPT_ROWS && (left > WORTH_ABANDONING || self.cost.seconds_per_row == 0.0);
        let live_rows = live().map(|(rows, _)| rows).sum::<usize>();
        let is_outranked = arrived_priority.is_some_and(|priority| outranked(priority) == live_rows);
        // Only once between finished passes, so that a stream of urgent requests cannot stop all progress.
        let in_the_way = is_long && is_outranked && !std::mem::replace(&mut self.has_given_way, true);
        if in_the_way || 2 * live_rows < rows {
            self.pass = None;
        }
    }

    pub fn finish_pass(&mut self) -> Result<()> {
        while self.pass.is_some() {
            self.run_pass(None)?;
        }
        Ok(())
    }

    pub(super) fn run_pass(&mut self, deadline: Option<Instant>) -> Result<Work> {
        let mut state = self.pass.take().expect("a pass is planned");
        let start = state.left_running.take().unwrap_or_else(Instant::now);
        let work = self.advance(&mut state, deadline)?;
        state.time += start.elapsed();
        if matches!(work, Work::PassEnded) {
            self.read_pools()?;
            self.commit_pass(state.time);
        } else {
            state.left_running = (matches!(work, Work::Paused) && !is_past(deadline)).then(Instant::now);
            self.pass = Some(state);
        }
        Ok(work)
    }

    fn advance(&mut self, state: &mut RunningPass, deadline: Option<Instant>) -> Result<Work> {
        let begins = !state.has_begun;
        if begins {
            if !self.memory.settle(deadline)? {
                return Ok(Work::Paused);
            }
            self.memory.place_layers();
            (state.has_begun, state.is_waiting) = (true, true);
        }
        if state.is_waiting {
            let op = state.ready_ops;
            if self.memory.next_wait(op) == Some(op) && !self.memory.bring_weights(op, &mut state.written, deadline)? {
                return Ok(Work::Paused);
            }
            state.ready_ops =
                if self.memory.trace.is_on() { op + 1 } else { self.memory.next_wait(op + 1).unwrap_or(usize::MAX) };
            (state.is_waiting, state.written) = (false, Written::default());
        }
        let memory = &mut self.memory;
        let pass = Pass {
            program: &self.program,
            cache: &self.shared.sizes.cache,
            tensors: &memory.addresses,
            batch: &self.batch,
            streams: &memory.streams,
            ready_ops: state.ready_ops,
        };
        let start = Instant::now();
        if begins {
            memory.backend.begin(pass)?;
        }
        let progress = memory.backend.advance(pass, deadline)?;
        memory.trace.record(self.program.ops.get(state.ready_ops - 1).map_or("ops", |op| op.name()), start);
        state.is_waiting = progress == Progress::Waiting;
        Ok(match progress {
            Progress::Paused => Work::Paused,
            Progress::Waiting => Work::Advanced,
            Progress::Finished => Work::PassEnded,
        })
    }
}
