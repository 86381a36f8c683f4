//! What the engine asks of a device: memory, copies, and passes that can pause.

mod attention_plan;
mod batch;
pub mod cpu;
pub mod cuda;

use std::time::Instant;

pub use attention_plan::{AttentionPlan, AttentionTask, Member, SEGMENT_TOKENS, TileLimits};
pub use batch::{Batch, Input, Output, PageTable, Pick, Span};

use crate::Result;
use crate::model::{CacheLayout, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BufferId(pub u32);

/// A byte in a device buffer. Weights and pages start at multiples of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub buffer: BufferId,
    pub offset: usize,
}

impl Address {
    pub fn start_of(buffer: BufferId) -> Self {
        Self { buffer, offset: 0 }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// One batch through one program. It is the same, unchanged, from `begin` until the pass ends.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub program: &'a Program,
    pub cache: &'a CacheLayout,
    /// Where each tensor is, by [`crate::model::TensorId`].
    pub tensors: &'a [Address],
    pub batch: &'a Batch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Paused,
    Finished,
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// For people: "NVIDIA GeForce RTX 4090", or "CPU (avx512, 8 threads)".
    pub name: String,
    /// Equal only where results are equal bit for bit; saved KV is trusted only under the same string.
    pub arithmetic: String,
    /// Rows in a pass beyond which this device gets no faster.
    pub best_pass_rows: usize,
}

/// Calls take effect in order, and may come from a different thread each time. Memory calls never come in the
/// middle of a pass, except `allocate` and `read`. Exhausted memory is `OutOfMemory` and leaves the back end usable.
pub trait Backend: Send {
    fn info(&self) -> &DeviceInfo;

    /// Bytes that could be allocated now.
    fn available_bytes(&mut self) -> Result<usize>;

    /// Bytes that the back end holds for its own intermediate results.
    fn scratch_bytes(&self) -> usize;

    /// The contents are arbitrary and may be NaN.
    fn allocate(&mut self, bytes: usize) -> Result<BufferId>;

    fn free(&mut self, buffer: BufferId);

    /// Stores the `bytes` bytes that `fill` writes; it must write all of them.
    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()>;

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()>;

    /// The ranges do not overlap.
    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Starts a pass, abandoning any that is paused. An abandoned pass may have stored some of its keys and values.
    fn begin(&mut self, pass: Pass) -> Result<()>;

    /// Works on the pass until it ends or the deadline comes. Repeated calls finish it, whatever their deadlines.
    fn advance(&mut self, pass: Pass, deadline: Option<Instant>) -> Result<Progress>;

    /// The last finished pass's results, one per output.
    fn picks(&self) -> &[Pick];

    /// One output's logits in the pass that has just finished.
    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()>;
}
