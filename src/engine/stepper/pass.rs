//! One pass, from its plan to its last op. It may span many steps, and may be abandoned at any point: nothing that it
//! does counts until it is committed.

use std::time::Duration;

use super::commit::CommitCursor;
use super::endings::Retired;
use super::filtering::MaskCursor;
use super::{Phase, Stepper, Work};
use crate::backend::{Batch, Limit};
use crate::engine::adapters::HeldAdapter;
use crate::engine::completion::Finish;
use crate::engine::sequence::SequenceData;
use crate::error::{catch_panic, error};
use crate::model::PAGE_TOKENS;
use crate::runner::Advanced;
use crate::sample::Adjuster;
use crate::sched::{Chunk, ChunkKind, Entry, LessUrgentShare, PassLimits, Planned, SequenceId};
use crate::{Error, Result};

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

    /// Whether a pass of this many rows, which has run for `time`, has long to go.
    fn has_long_to_go(&self, rows: usize, time: Duration) -> bool {
        let left = Duration::from_secs_f64(self.seconds_per_row * rows as f64).saturating_sub(time);
        rows >= LEAST_PROMPT_ROWS && (left > WORTH_ABANDONING || self.seconds_per_row == 0.0)
    }
}

/// What passes have been abandoned for since the last one finished.
#[derive(Default)]
pub struct Abandoned {
    for_cancels: bool,
    for_urgency: bool,
}

/// Its lists are emptied when it is over, and kept for their memory.
pub struct PlannedPass {
    pub chunks: Vec<Chunk>,
    pub batch: Batch,
    pub narrowed: MaskCursor,
    /// Its sequences that have ended while it runs. It still reads and writes their pages, and reads their adapters.
    pub retired: Vec<Retired>,
    pub abandoned: Abandoned,
    pub cost: PassCost,
    pub share: LessUrgentShare,
    pub adjuster: Adjuster,
}

impl PlannedPass {
    pub fn new(vocabulary: usize) -> Self {
        Self {
            chunks: Vec::new(),
            batch: Batch::default(),
            narrowed: MaskCursor::default(),
            retired: Vec::new(),
            abandoned: Abandoned::default(),
            share: LessUrgentShare::default(),
            cost: PassCost::default(),
            adjuster: Adjuster::new(vocabulary),
        }
    }
}

/// How much of the batch has been built.
#[derive(Clone, Copy, Default)]
pub struct BatchCursor {
    chunk: usize,
    /// That chunk's next output, once it has its rows.
    output: Option<usize>,
}

impl Stepper {
    pub(super) fn begin_planning(&mut self) -> Work {
        let most = self.runner.sizes.chunk_rows;
        self.scheduler.begin_plan(PassLimits {
            alone: self.pass.cost.rows_within(PROMPT_TIME_ALONE, most),
            beside_replies: self.pass.cost.rows_within(PROMPT_TIME_BESIDE_REPLIES, most),
            less_urgent: self.pass.share.rows(),
        });
        self.enter(Phase::Planning { has_changed: false })
    }

    pub(super) fn plan(&mut self, has_changed: bool) -> Work {
        let planned = self.scheduler.plan_piece(self.shared.now_us(), &mut self.runner);
        if !matches!(planned, Planned::Working | Planned::Done) {
            self.phase = Phase::Planning { has_changed: true };
        }
        match planned {
            Planned::Working => {}
            Planned::Started(id) => self.sequence_started(id),
            Planned::Preempted(id) => self.sequence_preempted(id),
            Planned::Starved(id) => self.sequence_starved(id),
            Planned::Done => {
                self.scheduler.take_chunks(&mut self.pass.chunks);
                if self.pass.chunks.is_empty() {
                    self.phase = Phase::Rebalancing;
                    return if has_changed { Work::Piece } else { Work::Nothing };
                }
                // A batch's pooled ranges follow all of its outputs.
                self.pass.chunks.sort_unstable_by_key(|chunk| chunk.kind == ChunkKind::Pooled);
                return self.enter(Phase::Placing);
            }
        }
        Work::Piece
    }

    fn sequence_started(&mut self, id: SequenceId) {
        let Entry { job, data, .. } = self.scheduler.get_mut(id).expect("it has a slot");
        if !data.has_started() {
            self.own_work += (job.tokens.len() / PAGE_TOKENS) as u64;
            let width = self.runner.program.width;
            if let Err(error) = catch_panic(|| data.start(id.index, job, &self.shared.text, width)) {
                return self.end_sequence(id, Finish::Failed(error));
            }
            self.schedule_after(id);
        }
        let entry = self.scheduler.get_mut(id).expect("it has a slot");
        if let Some(grammar) = entry.data.request.task.grammar() {
            entry.is_blocked = !self.matchers.start(id, grammar, &entry.job);
            entry.has_recomputed |= entry.is_blocked && !entry.job.reply().is_empty();
        }
        self.publish_tokens(id);
    }

    pub(super) fn sequence_preempted(&mut self, id: SequenceId) {
        self.matchers.park(id);
        self.publish_tokens(id);
    }

    /// A budget never cuts a reply short in silence: one that has outgrown it fails.
    fn sequence_starved(&mut self, id: SequenceId) {
        if self.runner.budget().set_aside().draft_model > 0 {
            self.rebalancing.needs_draft_room = Some(id);
            return self.abandon_pass();
        }
        // If the pages were refused by an error, that is the cause, and settling reports it.
        if self.runner.has_failure() {
            return self.abandon_pass();
        }
        let tokens = self.scheduler.get(id).expect("it has a slot").job.tokens.len();
        let pinned_bytes = self.scheduler.pinned_pages() * self.runner.sizes.cache.page_bytes;
        let cause = error!(
            OutOfMemory,
            "memory ran out for {tokens} tokens of KV: pins hold {pinned_bytes} bytes, and the budget or another \
             program leaves no more"
        );
        self.end_sequence(id, Finish::Failed(cause));
    }

    pub(super) fn place(&mut self, limit: Limit) -> Result<Work> {
        if !self.runner.is_settled() {
            self.settle(limit)?;
            return Ok(Work::Piece);
        }
        self.runner.begin_pass();
        Ok(self.enter(Phase::Building(BatchCursor::default())))
    }

    /// Adds a chunk's rows or one of its outputs, as penalties make an output costly.
    pub(super) fn build_batch(&mut self, mut cursor: BatchCursor) -> Work {
        let PlannedPass { chunks, batch, adjuster, .. } = &mut self.pass;
        let Some(chunk) = chunks.get(cursor.chunk) else {
            let needs_masks = !batch.masks.is_empty();
            if needs_masks {
                self.ask_for_masks();
            }
            return self.enter(Phase::Running { has_masks: !needs_masks });
        };
        let entry = self.scheduler.get(chunk.id).expect("planned sequences exist");
        let mut output = *cursor.output.get_or_insert_with(|| {
            let pages_before = batch.pages.len();
            let token_at = |position| entry.job.token(position);
            self.runner.push_span(batch, &self.scheduler.kv, &entry.sequence, chunk.positions.clone(), token_at);
            let span = batch.spans.last_mut().expect("a span was pushed");
            span.adapter = entry.data.adapter.as_ref().map(HeldAdapter::adapted);
            span.second_segment = entry.data.request.task.second_segment(chunk.id.index);
            self.own_work += (batch.pages.len() - pages_before) as u64;
            chunk.outputs.start
        });
        if output < chunk.outputs.end {
            let positions = output..chunk.outputs.end;
            let push = || Ok(entry.data.push_outputs(&entry.job, positions, &self.shared.text, adjuster, batch));
            match catch_panic(push) {
                Ok(pushed) => output += pushed,
                Err(error) => {
                    let id = chunk.id;
                    adjuster.drain().for_each(drop);
                    self.end_sequence(id, Finish::Failed(error));
                    return Work::Piece;
                }
            }
        }
        self.phase = Phase::Building(if output < chunk.outputs.end {
            BatchCursor { output: Some(output), ..cursor }
        } else {
            BatchCursor { chunk: cursor.chunk + 1, output: None }
        });
        Work::Piece
    }

    /// The masks are made while the pass runs.
    fn ask_for_masks(&mut self) {
        let PlannedPass { chunks, batch, .. } = &self.pass;
        let mut outputs = batch.outputs.iter();
        for chunk in chunks.iter().filter(|chunk| chunk.kind != ChunkKind::Pooled) {
            let masks = outputs.by_ref().take(chunk.outputs.len()).map(|output| output.mask.clone());
            if let Some(words) = masks.filter(|mask| !mask.is_empty()).reduce(|all, next| all.start..next.end) {
                let job = &self.scheduler.get(chunk.id).expect("planned sequences exist").job;
                self.matchers.ask(chunk.id, job, chunk.positions.end - job.tokens.len(), words);
            }
        }
        self.matchers.send(batch.masks.len());
    }

    pub(super) fn run_pass(&mut self, has_masks: bool, limit: Limit) -> Result<Work> {
        match self.runner.advance(&self.pass.batch, has_masks, limit, &mut self.trace)? {
            Advanced::Partly => {}
            Advanced::NeedsMasks => {
                if self.matchers.collect(limit.deadline, Some(&mut self.pass.batch.masks)) && !self.narrow_next_mask() {
                    return Ok(self.enter(Phase::Running { has_masks: true }));
                }
            }
            Advanced::Finished { time } => {
                self.retired.append(&mut self.pass.retired);
                self.phase = Phase::Committing(CommitCursor::new(time));
            }
            Advanced::Failed(error) => self.find_culprit(error),
        }
        Ok(Work::Piece)
    }

    /// After a bug of ours in a pass, its sequences each run alone, and one that meets the bug alone fails.
    fn find_culprit(&mut self, error: Error) {
        let ids: Vec<SequenceId> = self.pass.chunks.iter().map(|chunk| chunk.id).collect();
        self.abandon_pass();
        if let [culprit] = ids[..] {
            self.warnings.push(format!("request {} has failed: {error}", culprit.request.0));
            return self.end_sequence(culprit, Finish::Failed(error));
        }
        for id in ids {
            self.scheduler.get_mut(id).expect("planned sequences exist").runs_alone = true;
        }
    }

    /// Goes back to the first phase, unless a finished pass is being committed.
    pub(super) fn abandon_pass(&mut self) {
        if matches!(self.phase, Phase::Committing(_)) {
            return;
        }
        self.runner.abandon_pass();
        if let Some(drafter) = &mut self.speculator.drafter {
            drafter.drop_orders();
        }
        self.end_pass();
    }

    pub(super) fn end_pass(&mut self) {
        self.retired.append(&mut self.pass.retired);
        self.pass.chunks.clear();
        self.pass.batch.clear();
        self.pass.narrowed = MaskCursor::default();
        self.phase = Phase::Rebalancing;
    }

    /// The running pass's chunks whose sequences have not ended.
    fn live_chunks(&self) -> impl Iterator<Item = (&Chunk, &Entry<SequenceData>)> {
        let live_entry = |id| self.scheduler.get(id).filter(|entry| entry.has_slot());
        self.pass.chunks.iter().filter_map(move |chunk| Some((chunk, live_entry(chunk.id)?)))
    }

    /// For a sequence that has just been retired. The pass is abandoned if it has not begun to run, or if most of its
    /// rows are no longer wanted; but not twice in a row, so that a stream of cancels cannot starve the other rows.
    pub(super) fn reconsider_pass_without(&mut self, id: SequenceId) {
        if !self.pass_uses(id) {
            return;
        }
        let live_rows: usize = self.live_chunks().map(|(chunk, _)| chunk.positions.len()).sum();
        if live_rows == 0 || !matches!(self.phase, Phase::Running { .. }) {
            self.abandon_pass();
        } else if 2 * live_rows < self.pass.batch.inputs.len() && !self.pass.abandoned.for_cancels {
            self.pass.abandoned.for_cancels = true;
            self.abandon_pass();
        }
    }

    pub(super) fn pass_uses(&self, id: SequenceId) -> bool {
        !matches!(self.phase, Phase::Committing(_)) && self.pass.chunks.iter().any(|chunk| chunk.id == id)
    }

    /// Abandons a long pass for a request that is more urgent than all in it. It does so only once between finished
    /// passes, so that a stream of urgent requests cannot stop all progress.
    pub(super) fn give_way_to(&mut self, priority: i32) {
        // The plan may be past admission, and no work is lost by starting it again.
        if matches!(self.phase, Phase::Planning { .. }) && priority < self.scheduler.planned_priority() {
            return self.abandon_pass();
        }
        if self.pass.chunks.is_empty() || self.pass.abandoned.for_urgency || matches!(self.phase, Phase::Committing(_))
        {
            return;
        }
        if self.live_chunks().any(|(_, entry)| entry.job.priority <= priority) {
            return;
        }
        let rows = self.pass.chunks.iter().map(|chunk| chunk.positions.len()).sum();
        if self.pass.cost.has_long_to_go(rows, self.runner.pass_time()) {
            self.pass.abandoned.for_urgency = true;
            self.abandon_pass();
        }
    }
}
