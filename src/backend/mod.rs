//! What the engine asks of a device: memory, copies, and passes that can pause.

mod adapter;
mod allowance;
mod attention_plan;
mod batch;
pub mod cpu;
pub mod cuda;
pub mod gpu;
mod packed_adapter;
pub mod self_test;
mod upload;
pub mod vulkan;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use adapter::{Adapted, Adapter, LowRank};
pub use allowance::Allowance;
use attention_plan::SPLIT_PARTIALS;
pub use attention_plan::{AttentionPlan, AttentionTask, Member, SEGMENT_TOKENS, TileLimits};
pub use batch::{Batch, Input, Output, Pick, QueryTile, RowPlace, Span, StatePage};
pub use packed_adapter::PackedAdapter;
pub use upload::{Bundle, Written};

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

/// A layer that is not resident, and the slot of the ring where [`Pass::tensors`] places it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    /// Its packed copy in host memory, which the back end brings in once the slot's last user is done. With `None`,
    /// the engine writes the slot itself, and holds [`Pass::ready_ops`] back until it has.
    pub from: Option<Address>,
    pub to: Address,
    pub bytes: usize,
    /// The ops that read it.
    pub ops: Range<usize>,
}

/// The largest batch that a back end will be given.
#[derive(Clone, Copy, Debug)]
pub struct PassShape {
    pub rows: usize,
    pub outputs: usize,
    /// The most tokens in any one sequence.
    pub context_tokens: usize,
}

impl PassShape {
    /// The most partials in an [`AttentionPlan`].
    pub fn partials(self) -> usize {
        (self.rows + SPLIT_PARTIALS).min(self.rows * self.context_tokens.div_ceil(SEGMENT_TOKENS))
    }
}

/// One batch through one program. From `begin` until the pass ends, only `ready_ops` changes, [`Batch::masks`], and the
/// addresses of the experts of an [`crate::model::Op::Experts`] that is not yet ready.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub program: &'a Program,
    pub cache: &'a CacheLayout,
    /// Where each tensor is, by [`crate::model::TensorId`].
    pub tensors: &'a [Address],
    pub batch: &'a Batch,
    /// In the order of their ops. Neighbours use different slots if the ring has more than one.
    pub streams: &'a [Stream],
    /// Only ops before this one may run, and only their streams may start.
    pub ready_ops: usize,
}

/// How much one call of [`Backend::advance`] may do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limit {
    /// In real time, for work on the host's processor.
    pub deadline: Option<Instant>,
    /// The card's time that the call may use. The CPU ignores it.
    pub device_time: Option<Duration>,
}

impl Limit {
    pub const NONE: Self = Self { deadline: None, device_time: None };
}

/// Totals since a back end was opened. They stay zero on the CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The card's time for our kernels and copies, with overlap counted once. It is measured for passes, and
    /// predicted for writes and copies outside them.
    pub device_busy: Duration,
    /// The time that calls spent blocked on the device, by the back end's [`crate::clock::Clock`].
    pub waited: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Paused,
    /// Every ready op has ended, and others remain.
    Waiting,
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

/// How much of what a device computes has the CPU's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Likeness {
    Whole,
    /// All but attention, products of float weights, and log probabilities.
    Quantized,
    /// Its results are only close.
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuKind {
    /// It has memory of its own.
    Discrete,
    /// Its memory is RAM.
    Integrated,
    /// A program on the CPU that acts as a GPU.
    Software,
}

/// A GPU that a driver lists.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    pub name: String,
    pub kind: GpuKind,
    pub memory_bytes: usize,
    /// Why it cannot be used, if that shows without opening it.
    pub unusable_reason: Option<String>,
}

/// A back end's own number for a choice of kernels. The default is the choice that needs no trial.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning(pub usize);

pub struct Variant {
    pub name: String,
    /// Whether passes use it only if a trial has chosen it.
    pub is_optional: bool,
}

/// What a device with a host tier has done to use it, since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfers {
    pub bytes_streamed: u64,
    /// Time that the device spent waiting for those bytes.
    pub stalled: Duration,
    pub staging_reuses: u64,
    pub staging_allocations: u64,
    pub cpu_products: u64,
}

/// Calls take effect in order, and may come from a different thread each time. While a pass is paused, the only
/// memory calls are `allocate`, `read`, and after [`Progress::Waiting`] `write` and `copy` to the ring or to an
/// expert's place. Exhausted memory is `OutOfMemory` and leaves the back end usable.
pub trait Backend: std::any::Any + Send {
    fn info(&self) -> &DeviceInfo;

    fn likeness(&self) -> Likeness {
        Likeness::Whole
    }

    /// Bytes that could be allocated now.
    fn available_bytes(&mut self) -> Result<usize>;

    /// Bytes that the back end holds for its own intermediate results.
    #[cfg(feature = "internals")]
    fn scratch_bytes(&self) -> usize;

    /// What [`Backend::reserve_scratch`] would bring the bytes of scratch to.
    fn scratch_needed(&self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<usize>;

    /// Makes room so that no pass within `shape` allocates.
    fn reserve_scratch(&mut self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<()>;

    /// Gives back what [`Backend::reserve_scratch`] took, abandoning any pass and the last one's logits.
    fn release_scratch(&mut self);

    /// The most threads that passes can use with the scratch that there is. A GPU's threads need none.
    fn threads_with_scratch(&self) -> usize {
        usize::MAX
    }

    /// The bytes of scratch that [`Backend::add_thread_scratch`] adds.
    fn thread_scratch_needed(&self, _program: &Program, _shape: PassShape) -> Result<usize> {
        Ok(0)
    }

    fn add_thread_scratch(&mut self, _program: &Program, _shape: PassShape) -> Result<()> {
        Ok(())
    }

    /// Gives back the scratch of any more threads than these, which the pool must no longer use. A pass may be paused.
    fn limit_thread_scratch(&mut self, _threads: usize) {}

    /// What a buffer of this size really takes from the device.
    fn allocated_size(&self, bytes: usize) -> usize;

    /// Whether each copy has a fixed cost, and is no work for the calling thread.
    fn is_gpu(&self) -> bool {
        self.has_host_tier()
    }

    /// Whether the device has memory of its own, so that RAM is a tier below it.
    fn has_host_tier(&self) -> bool;

    /// A buffer in RAM, pinned if possible. It can be written, read, copied either way, streamed from and freed.
    fn allocate_host(&mut self, bytes: usize) -> Result<BufferId>;

    fn transfers(&self) -> Transfers;

    fn usage(&self) -> Usage {
        Usage::default()
    }

    /// The contents are arbitrary and may be NaN.
    fn allocate(&mut self, bytes: usize) -> Result<BufferId>;

    /// [`Backend::allocate`], for a buffer that will be filled whole.
    fn allocate_weights(&mut self, bytes: usize) -> Result<BufferId> {
        self.allocate(bytes)
    }

    fn free(&mut self, buffer: BufferId);

    /// Works until the deadline on what allocating and freeing have left to do, and returns whether all is done. Only
    /// then has freed memory gone back to the system, and can new weights be written without waiting for their pages.
    fn finish_memory_work(&mut self, _deadline: Option<Instant>) -> bool {
        true
    }

    /// Stores the `bytes` bytes that `fill` writes; it must write all of them.
    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()>;

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()>;

    /// The ranges do not overlap.
    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Starts a pass, abandoning any that is paused. An abandoned pass may have stored some of its keys and values.
    fn begin(&mut self, pass: Pass) -> Result<()>;

    /// Works on the pass until it waits, ends or reaches the limit. Each call makes some progress, whatever its limit.
    /// On a GPU it blocks, and returns with nothing left running.
    fn advance(&mut self, pass: Pass, limit: Limit) -> Result<Progress>;

    /// Sets, for each expert, whether a row is routed to it. The pass is [`Progress::Waiting`] just after a
    /// [`crate::model::Op::Route`], so that the engine can fetch those experts.
    fn read_routes(&mut self, _is_routed: &mut [bool]) -> Result<()> {
        Err(crate::error::error!(Unsupported, "{} cannot fetch experts on demand", self.info().name))
    }

    /// Times its kernels on this program's shapes and keeps the fastest, which changes no result. It comes before
    /// anything is allocated, and uses up to `spare_bytes` of the device's memory meanwhile.
    fn tune(&mut self, _program: &Program, _pool: &crate::pool::SharedPool, _spare_bytes: usize) -> Result<()> {
        Ok(())
    }

    /// What [`Backend::tune`] has chosen.
    fn tuning(&self) -> Tuning {
        Tuning::default()
    }

    /// Takes what another back end of the same kind has chosen.
    fn set_tuning(&mut self, _tuning: Tuning) {}

    /// The kernels that it chooses between by a pass's size or by timing. All give the same bits.
    fn variants(&self) -> Vec<Variant> {
        Vec::new()
    }

    /// Makes passes use one of [`Backend::variants`] wherever it applies, or choose again.
    fn force_variant(&mut self, _variant: Option<usize>) {}

    /// The last finished pass's results, one per output.
    fn picks(&self) -> &[Pick];

    /// One output's logits in the pass that has just finished. If the vocabulary is a multiple of 32, `out` may go on
    /// into those of the following outputs.
    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()>;

    /// The sum of one of [`Batch::pooled_ranges`] in the pass that has just finished; `out` has the program's
    /// width.
    fn read_pooled_sum(&mut self, _range: usize, _out: &mut [f32]) -> Result<()> {
        Err(crate::error::error!(Unsupported, "{} cannot compute embeddings", self.info().name))
    }
}
