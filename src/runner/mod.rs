//! One model on one device: its program, its memory and its back end. The main model and a draft model each have one.
//!
//! [`crate::tier`] and [`crate::kv`] decide where things belong, and a runner carries that out. Weights, KV slabs and
//! adapters each have an owner, under one [`Budget`]. All work comes in pieces and stops at a [`Limit`].
//!
//! Memory changes only between passes: a call that would move or free anything panics while a pass is running.

mod adapters;
mod budget;
mod fetch;
mod pass;
mod resources;
mod sizes;
mod slabs;
mod sweep;
mod threads;
mod trace;
mod units;
mod weights;

use std::sync::Arc;
use std::time::Instant;

use adapters::AdapterBuffers;
pub use adapters::LoadedAdapter;
pub use budget::Budget;
pub use pass::Advanced;
use pass::{Placement, RunningPass};
use resources::Resources;
pub use resources::Traffic;
pub use sizes::{Capacity, Sizes};
use slabs::Slabs;
use threads::ThreadCounts;
pub use trace::{Span, Trace, trace_json};
use units::Units;
use weights::Weights;

use crate::backend::{Address, Allowance, Backend, Limit, PackedAdapter, Usage};
use crate::clock::SharedClock;
use crate::error::ensure;
use crate::kv::{Need, PageMemory, PerTier, Place, Tier};
use crate::model::Program;
use crate::pool::{SharedPool, Workers};
use crate::weights::Tensor;
use crate::{Error, Result};

pub struct Runner {
    pub program: Arc<Program>,
    pub sizes: Sizes,
    clock: SharedClock,
    resources: Resources,
    weights: Weights,
    slabs: Slabs,
    adapters: AdapterBuffers,
    /// Whether the model is to be in memory at all.
    is_wanted: bool,
    has_scratch: bool,
    threads: ThreadCounts,
    placement: Placement,
    pass: Option<RunningPass>,
    /// An error from inside [`PageMemory::grow`], which cannot return one. The next [`Runner::settle`] does.
    failure: Option<Error>,
}

impl Runner {
    /// It holds no memory, and has no budget yet.
    pub fn new(
        program: Arc<Program>,
        tensors: &[Tensor],
        capacity: Capacity,
        backend: Box<dyn Backend>,
        pool: SharedPool,
        clock: SharedClock,
    ) -> Result<Self> {
        let units = Units::new(&program, tensors);
        let sizes = Sizes::new(&program, &units, &*backend, capacity)?;
        let budget = Budget::new(sizes.footprint.clone(), PerTier::default());
        let traffic = Traffic::default();
        let threads = pool.lock().threads();
        Ok(Self {
            program,
            clock,
            resources: Resources { backend, pool, budget, traffic, refusal: None, has_memory_work: false },
            weights: Weights::new(units, sizes.has_host_tier),
            slabs: Slabs::new(&sizes),
            adapters: AdapterBuffers::default(),
            is_wanted: true,
            has_scratch: false,
            threads: ThreadCounts { wanted: threads, working: threads },
            placement: Placement::new(tensors.len()),
            pass: None,
            failure: None,
            sizes,
        })
    }

    /// Brings in all that the budget holds. `progress` gets the share that is done, and cancels by returning false.
    pub fn load(&mut self, progress: &mut dyn FnMut(f32) -> bool) -> Result<()> {
        let units = &self.weights.units;
        let total_bytes = units.core_bytes() + units.layer_bytes().sum::<usize>();
        let unlimited = Allowance::new(Limit::NONE, self.usage());
        let mut report = |share: f32| {
            ensure!(progress(share.min(1.0)), Cancelled, "loading was cancelled");
            Ok(())
        };
        let share = |resources: &Resources| resources.traffic.bytes_moved as f32 / total_bytes as f32;
        report(0.0)?;
        self.weights.start_loading();
        while self.settle_piece(unlimited)? {
            report(share(&self.resources))?;
        }
        if let Some(mut sweep) = self.weights.start_sweep() {
            while sweep.write_piece(&mut self.resources)? {
                report(share(&self.resources))?;
            }
        }
        report(1.0)?;
        self.resources.traffic.promotions = 0;
        self.resources.traffic.bytes_moved = 0;
        Ok(())
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.resources.backend
    }

    pub fn backend_mut(&mut self) -> &mut dyn Backend {
        &mut *self.resources.backend
    }

    pub fn usage(&self) -> Usage {
        self.resources.backend.usage()
    }

    pub fn traffic(&self) -> Traffic {
        self.resources.traffic
    }

    pub fn budget(&self) -> &Budget {
        &self.resources.budget
    }

    /// Changing it changes only the plan, which [`Runner::settle`] carries out.
    pub fn budget_mut(&mut self) -> &mut Budget {
        &mut self.resources.budget
    }

    pub fn ease_backoffs(&mut self) -> Result<()> {
        self.resources.ease_backoffs()
    }

    /// The refused allocation that has begun a backoff since the last call.
    pub fn take_refusal(&mut self) -> Option<Error> {
        self.resources.refusal.take()
    }

    pub fn workers(&self) -> Workers {
        self.resources.pool.lock().workers().clone()
    }

    /// Lets the CPU's workers sleep, as no more work follows at once.
    pub fn rest(&self) {
        self.resources.pool.lock().rest();
    }

    pub fn add_adapter(&mut self, loaded: Arc<LoadedAdapter>, packed: PackedAdapter) {
        self.adapters.add(&mut self.resources, loaded, packed);
    }

    /// Whether an adapter is waiting to be freed, or to be moved to the device.
    pub fn has_adapter_work(&self) -> bool {
        !self.adapters.is_settled()
    }

    /// An adapter's copy in RAM that is no longer needed, for the caller to free outside the step.
    pub fn take_spent_adapter(&mut self) -> Option<PackedAdapter> {
        self.adapters.spent.pop()
    }

    pub fn address(&self, place: Place) -> Address {
        self.slabs.address(place)
    }

    pub fn live_slabs(&self, tier: Tier) -> usize {
        self.slabs.live(tier)
    }

    pub fn copies_queued(&self) -> usize {
        self.slabs.copies_queued()
    }

    /// The cache must have left the tier's last slab, or queued the copies that do.
    pub fn drop_last_slab(&mut self, tier: Tier) {
        self.assert_between_passes();
        self.slabs.drop_last(tier);
    }

    /// Makes [`Runner::settle`] free all of the model's memory, its KV included.
    pub fn unload(&mut self) {
        self.assert_between_passes();
        self.is_wanted = false;
        self.slabs.drop_all();
        for tier in Tier::ALL {
            self.resources.budget.tiers.set_slabs(tier, 0);
        }
    }

    /// Makes [`Runner::settle`] load it again.
    pub fn reload(&mut self) {
        self.is_wanted = true;
    }

    /// Whether it is loaded, or being loaded.
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Whether [`Runner::settle`] has an error to return.
    pub fn has_failure(&self) -> bool {
        self.failure.is_some()
    }

    pub fn is_settled(&self) -> bool {
        let weights_are_placed = if self.is_wanted {
            self.weights.is_settled(&self.budget().tiers)
        } else {
            self.weights.allocations().next().is_none()
        };
        weights_are_placed
            && self.has_scratch == self.is_wanted
            && self.threads.working == self.threads.wanted
            && self.slabs.is_settled()
            && self.adapters.is_settled()
            && !self.resources.has_memory_work
            && self.failure.is_none()
    }

    /// Copies, frees and moves, at least a piece, until the limit. Returns whether memory is now as planned.
    pub fn settle(&mut self, limit: Limit, trace: &mut Trace) -> Result<bool> {
        if self.is_settled() {
            return Ok(true);
        }
        let start = Instant::now();
        let allowance = Allowance::new(limit, self.usage());
        while self.settle_piece(allowance)? && !allowance.is_spent(self.usage()) {}
        self.resources.traffic.stalled += start.elapsed();
        trace.record("move memory", start);
        Ok(self.is_settled())
    }

    /// Returns whether there was anything to do.
    fn settle_piece(&mut self, allowance: Allowance) -> Result<bool> {
        self.assert_between_passes();
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let Self { resources, weights, slabs, adapters, .. } = self;
        let piece_bytes = allowance.piece_bytes();
        if resources.has_memory_work {
            resources.finish_memory_work(allowance.deadline);
            return Ok(true);
        }
        if self.has_scratch != self.is_wanted {
            if self.is_wanted {
                resources.backend.reserve_scratch(&self.program, &self.sizes.cache, self.sizes.shape)?;
            } else {
                resources.backend.release_scratch();
            }
            self.has_scratch = self.is_wanted;
            resources.has_memory_work = true;
            return Ok(true);
        }
        if slabs.copy_piece(resources, piece_bytes)?
            || slabs.free_one_spare(resources)
            || adapters.free_one_unused(resources)
        {
            return Ok(true);
        }
        if !self.is_wanted {
            return Ok(weights.free_one(resources));
        }
        let has_moved = weights.move_piece(resources, piece_bytes)? || adapters.write_piece(resources, piece_bytes)?;
        Ok(has_moved || self.add_thread())
    }

    /// Does a piece of the oldest queued copy of a page, and nothing else of the plan.
    pub fn copy_piece(&mut self, limit: Limit) -> Result<()> {
        let piece_bytes = Allowance::new(limit, self.usage()).piece_bytes();
        self.slabs.copy_piece(&mut self.resources, piece_bytes).map(drop)
    }

    /// Writes a piece's worth of `bytes` into a page, and returns how many that is.
    pub fn write_page_piece(&mut self, to: Address, bytes: &[u8], limit: Limit) -> Result<usize> {
        self.assert_between_passes();
        let most_bytes = slabs::page_piece_bytes(&self.resources, Allowance::new(limit, self.usage()).piece_bytes());
        let piece = &bytes[..bytes.len().min(most_bytes)];
        self.resources.backend.write(to, piece.len(), &mut |out| out.copy_from_slice(piece))?;
        Ok(piece.len())
    }

    /// Does every queued copy of a page. None is ever queued while a pass runs.
    pub fn finish_copies(&mut self) -> Result<()> {
        while self.slabs.copy_piece(&mut self.resources, usize::MAX)? {}
        Ok(())
    }

    fn assert_between_passes(&self) {
        assert!(self.pass.is_none(), "memory does not change under a running pass");
    }

    /// Panics unless the budget's record is what the owners hold.
    #[cfg(feature = "internals")]
    pub fn audit(&self) {
        let mut held = PerTier::<budget::Held>::default();
        for allocation in self.weights.allocations().chain(self.slabs.allocations()).chain(self.adapters.allocations())
        {
            *held[allocation.tier].of(allocation.owner) += allocation.bytes;
        }
        assert_eq!(held, self.budget().held, "a buffer leaked");
        assert!(held.device.adapters <= self.budget().set_aside().adapters, "an adapter has no room set aside");
    }
}

impl PageMemory for Runner {
    fn grow(&mut self, tier: Tier, need: Need) -> usize {
        self.assert_between_passes();
        match self.slabs.add(&mut self.resources, &mut self.weights, tier, need) {
            Ok(true) => self.sizes.footprint.slab_frames,
            Ok(false) => 0,
            Err(error) => {
                self.failure = Some(error);
                0
            }
        }
    }

    fn frame_limit(&self) -> usize {
        self.budget().tiers.slabs_beside(0).max(self.live_slabs(Tier::Device)) * self.sizes.footprint.slab_frames
    }

    fn copy(&mut self, from: Place, to: Place) {
        self.assert_between_passes();
        self.slabs.queue_copy(from, to);
    }
}
