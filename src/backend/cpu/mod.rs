//! The CPU back end: [`stages`] cut ops into tasks for the pool, and [`kernels`] do the arithmetic.
//!
//! A pass pauses between any two tasks. The cursor names the stage that it has reached, and the tasks that remain of
//! that stage are kept, so each task runs exactly once.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod first_touch;
mod input_buffers;
mod kernels;
mod memory;
mod multiplier;
mod pager;
mod scratch;
mod side_scratch;
mod simd;
mod stages;

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use first_touch::FirstTouch;
use memory::Buffers;
pub(crate) use memory::TOUCH_BYTES;
pub(super) use multiplier::Multiplier;
use scratch::{Scratch, Workspace, padded};
pub use simd::InstructionSet;
use stages::{Context, Cursor, StageRunner};

use super::{Address, Backend, BufferId, DeviceInfo, Limit, Pass, PassShape, Pick, Progress, Transfers};
use crate::model::{CacheLayout, Op, Program};
use crate::pool::{SharedPool, Tasks, is_past};
use crate::{Error, Result};

/// Raise its number when a change to `docs/contributing/arithmetic.md` changes any result's bits.
pub const ARITHMETIC: &str = "cpu 2";

pub struct Cpu {
    info: DeviceInfo,
    set: InstructionSet,
    pool: SharedPool,
    buffers: Buffers,
    scratch: Scratch,
    first_touch: FirstTouch,
    cursor: Cursor,
    tasks: Tasks,
    /// Whether `tasks` holds what remains of the stage at the cursor.
    mid_stage: bool,
    /// See [`Context::rows`].
    rows: usize,
    vocabulary: usize,
    picks: Vec<Pick>,
    next_picks: Mutex<Vec<Pick>>,
    failure: OnceLock<Error>,
}

impl Cpu {
    #[cfg(feature = "internals")]
    pub fn new(set: InstructionSet, threads: usize) -> Result<Self> {
        Ok(Self::with_pool(set, SharedPool::new(threads)?))
    }

    /// Others may use the pool between any two calls, also while a pass is paused.
    pub fn with_pool(set: InstructionSet, pool: SharedPool) -> Self {
        let threads = pool.lock().threads();
        let plural = if threads == 1 { "" } else { "s" };
        Self {
            info: DeviceInfo {
                name: format!("CPU ({}, {threads} thread{plural})", set.name()),
                arithmetic: ARITHMETIC.to_owned(),
                best_pass_rows: 288,
            },
            set,
            buffers: Buffers::default(),
            scratch: Scratch::new(threads),
            first_touch: FirstTouch::default(),
            pool,
            cursor: Cursor::default(),
            tasks: Tasks::default(),
            mid_stage: false,
            rows: 0,
            vocabulary: 0,
            picks: Vec::new(),
            next_picks: Mutex::default(),
            failure: OnceLock::new(),
        }
    }

    /// Works on the stage at the cursor; `None` if the op has no more stages, otherwise whether the stage is done.
    fn run_stage(&mut self, pass: Pass, deadline: Option<Instant>) -> Option<bool> {
        let mut pool = self.pool.lock();
        // How a stage is cut into tasks may depend on this, so it holds to the stage's end.
        let threads =
            if self.mid_stage { self.tasks.threads() } else { pool.threads().min(self.scratch.workspaces.len()) };
        let context = Context {
            set: self.set,
            threads,
            pass,
            buffers: &self.buffers,
            scratch: &self.scratch,
            cursor: self.cursor,
            rows: self.rows,
            picks: &self.next_picks,
            failure: &self.failure,
        };
        context.run_stage(&mut StageRunner(&mut |size, task| {
            if !self.mid_stage {
                self.tasks.load(size.tasks, threads);
                self.tasks.check_deadline_every(size.tasks_per_check);
            }
            let done = pool.run(&mut self.tasks, deadline, &|thread, index| {
                task(&mut self.scratch.workspaces[thread].lock().unwrap_or_else(PoisonError::into_inner), index);
            });
            self.mid_stage = !done;
            done
        }))
    }

    /// Puts the cursor at the start of an op, or at the end if no row is left. The number of rows follows from the place
    /// in the program alone, so that no op after the logits can take pooled rows for outputs.
    fn move_to(&mut self, pass: Pass, op: usize) {
        let ops = &pass.program.ops;
        if matches!(ops[..op].last(), Some(Op::KeepOutputRows)) {
            self.rows = self.scratch.kept_rows.len();
        }
        self.cursor = Cursor { op: if self.rows == 0 { ops.len() } else { op }, stage: 0 };
        if matches!(ops.get(self.cursor.op), Some(Op::Logits { .. })) {
            self.rows = pass.batch.outputs.len();
        }
    }

    fn next_picks(&mut self) -> &mut Vec<Pick> {
        self.next_picks.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn available_bytes(&mut self) -> Result<usize> {
        Ok(crate::system::available_ram_bytes())
    }

    #[cfg(feature = "internals")]
    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn scratch_needed(&self, program: &Program, _: &CacheLayout, shape: PassShape) -> Result<usize> {
        // Untouched regions cost only address space.
        let mut scratch = Scratch::new(self.scratch.workspaces.len());
        scratch.reserve(program, shape.rows, shape.outputs, shape.partials())?;
        Ok(scratch.bytes())
    }

    fn reserve_scratch(&mut self, program: &Program, _: &CacheLayout, shape: PassShape) -> Result<()> {
        self.scratch.reserve(program, shape.rows, shape.outputs, shape.partials())
    }

    fn release_scratch(&mut self) {
        let empty = Scratch::new(self.scratch.workspaces.len());
        let scratch = std::mem::replace(&mut self.scratch, empty);
        self.buffers.give_back(scratch.bytes(), scratch);
    }

    fn threads_with_scratch(&self) -> usize {
        self.scratch.workspaces.len()
    }

    fn thread_scratch_needed(&self, program: &Program, shape: PassShape) -> Result<usize> {
        Ok(Workspace::new(program, shape.rows)?.bytes())
    }

    fn add_thread_scratch(&mut self, program: &Program, shape: PassShape) -> Result<()> {
        self.scratch.workspaces.push(Mutex::new(Workspace::new(program, shape.rows)?));
        Ok(())
    }

    fn limit_thread_scratch(&mut self, threads: usize) {
        let before = self.scratch.bytes();
        let spare = self.scratch.workspaces.split_off(threads.min(self.scratch.workspaces.len()));
        self.buffers.give_back(before - self.scratch.bytes(), spare);
    }

    fn allocated_size(&self, bytes: usize) -> usize {
        bytes
    }

    fn has_host_tier(&self) -> bool {
        false
    }

    fn allocate_host(&mut self, bytes: usize) -> Result<BufferId> {
        self.allocate(bytes)
    }

    fn transfers(&self) -> Transfers {
        Transfers::default()
    }

    fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        self.buffers.allocate(bytes)
    }

    fn allocate_weights(&mut self, bytes: usize) -> Result<BufferId> {
        self.buffers.allocate_weights(bytes)
    }

    fn free(&mut self, buffer: BufferId) {
        self.buffers.free(buffer);
    }

    fn finish_memory_work(&mut self, deadline: Option<Instant>) -> bool {
        self.buffers.finish_work(deadline)
    }

    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        fill(self.buffers.bytes_mut(to, bytes));
        Ok(())
    }

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(self.buffers.bytes_mut(from, out.len()));
        Ok(())
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.buffers.copy(from, to, bytes);
        Ok(())
    }

    fn begin(&mut self, pass: Pass) -> Result<()> {
        self.mid_stage = false;
        self.rows = pass.batch.inputs.len();
        self.vocabulary = pass.program.vocabulary;
        self.next_picks().resize(pass.batch.outputs.len(), Pick::default());
        self.failure.take();
        self.scratch.prepare(pass)?;
        self.first_touch = FirstTouch::new(pass.batch);
        self.move_to(pass, 0);
        Ok(())
    }

    fn advance(&mut self, pass: Pass, Limit { deadline, .. }: Limit) -> Result<Progress> {
        let mut out_of_time = false;
        while self.cursor.op < pass.program.ops.len() {
            if self.cursor.op >= pass.ready_ops {
                return Ok(Progress::Waiting);
            }
            if out_of_time {
                self.pool.lock().rest();
                return Ok(Progress::Paused);
            }
            if deadline.is_some() && self.first_touch.touch_piece(pass, &mut self.scratch, &mut self.buffers) {
                out_of_time = is_past(deadline);
                continue;
            }
            let Some(done) = self.run_stage(pass, deadline) else {
                self.move_to(pass, self.cursor.op + 1);
                continue;
            };
            if let Some(error) = self.failure.get() {
                return Err(error.clone());
            }
            self.cursor.stage += usize::from(done);
            out_of_time = is_past(deadline);
        }
        std::mem::swap(&mut self.picks, self.next_picks.get_mut().unwrap_or_else(PoisonError::into_inner));
        Ok(Progress::Finished)
    }

    fn read_routes(&mut self, is_routed: &mut [bool]) -> Result<()> {
        for (is_routed, slots) in is_routed.iter_mut().zip(self.scratch.side.first_slots.all_mut().windows(2)) {
            *is_routed = slots[0] < slots[1];
        }
        Ok(())
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.scratch.logits.all_mut()[output * padded(self.vocabulary)..][..out.len()]);
        Ok(())
    }

    fn read_pooled_sum(&mut self, range: usize, out: &mut [f32]) -> Result<()> {
        let start = self.scratch.pooled_starts[range] * padded(out.len());
        out.copy_from_slice(&self.scratch.residual.all_mut()[start..][..out.len()]);
        Ok(())
    }
}
