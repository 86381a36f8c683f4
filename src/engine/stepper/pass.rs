//! One pass, from its plan to its last op. It may span many steps.

use std::time::{Duration, Instant};

use super::ops::{RunningPass, push_span};
use super::{Stepper, Work};
use crate::Result;
use crate::engine::adapters::HeldAdapter;
use crate::engine::request::Finish;
use crate::error::error;
use crate::sched::PassLimits;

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
            let token_at = |position| entry.job.token(position);
            push_span(
                &mut self.batch,
                (&self.scheduler.kv, &self.memory),
                &entry.sequence,
                chunk.positions.clone(),
                token_at,
            );
            self.batch.spans.last_mut().expect("a span was pushed").adapter =
                entry.data.adapter.as_ref().map(HeldAdapter::adapted);
            if chunk.pools && !chunk.outputs.is_empty() {
                let rows = self.batch.inputs.len();
                self.batch.pools.push(rows - chunk.outputs.len()..rows);
                self.batch.pooled_before.extend(&entry.data.pooled);
                self.batch.pooled_before.resize(self.batch.pools.len() * self.program.width, 0.0);
                continue;
            }
            let entry = self.scheduler.get_mut(chunk.id).expect("planned requests exist");
            let rules = (&*self.shared.text, &mut self.adjuster);
            entry.data.push_outputs(&mut entry.job, chunk.outputs.clone(), rules, &mut self.batch);
        }
        self.awaits_masks = !self.batch.masks.is_empty();
        if self.awaits_masks {
            self.ask_for_masks();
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
        let sample_op = self.program.ops.len() - 1;
        if self.awaits_masks && self.pass.as_ref().is_some_and(|pass| pass.waits_at(sample_op)) {
            self.awaits_masks = !self.collect_masks(deadline);
            if self.awaits_masks {
                return Ok(Work::Paused);
            }
        }
        let mut pass = self.pass.take().expect("a pass is planned");
        let held_op = if self.awaits_masks { sample_op } else { usize::MAX };
        let work =
            pass.advance((&self.program, &self.shared.sizes.cache, &self.batch), &mut self.memory, held_op, deadline)?;
        if matches!(work, Work::PassEnded) {
            self.read_pools()?;
            self.commit_pass(pass.time);
        } else {
            self.pass = Some(pass);
        }
        Ok(work)
    }
}
