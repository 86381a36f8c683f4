//! Carries out what [`crate::tier`] and [`crate::kv`] decide: every buffer is allocated, filled and freed here.
//!
//! Work that takes time comes in pieces and stops at a deadline. Room is always freed before it is taken.

mod adapters;
mod experts;
mod layers;
mod slabs;
mod weights;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use weights::Weights;

use super::Stats;
use super::sizes::Sizes;
use super::trace::Trace;
use crate::backend::{Address, Backend, BufferId, Stream};
use crate::kv::{Place, Tier};
use crate::pool::SharedPool;
use crate::tier::{Home, Tiers};
use crate::{Error, ErrorKind, Result};

/// How long a squeeze lasts before the device is asked for its free memory again.
const SQUEEZE: Duration = Duration::from_secs(1);

pub struct Memory {
    pub backend: Box<dyn Backend>,
    pub tiers: Tiers,
    pub trace: Trace,
    pool: SharedPool,
    sizes: Sizes,
    weights: Weights,
    core: Option<BufferId>,
    /// Each layer's packed copy, on the device or on the host.
    buffers: Vec<Option<BufferId>>,
    ring: Option<BufferId>,
    adapters: Vec<adapters::AdapterMemory>,
    filling: Option<layers::Filling>,
    experts: experts::Experts,
    /// Where the overflow for experts starts in the ring.
    overflow_offset: usize,
    /// Where the next pass finds each tensor, and what it must stream.
    pub addresses: Vec<Address>,
    pub streams: Vec<Stream>,
    /// By [`Tier`].
    slabs: [Vec<BufferId>; 2],
    /// The slabs that hold frames; those after them are freed once the copies out of them are done.
    live_slabs: [usize; 2],
    copies: VecDeque<(Place, Place)>,
    /// Bytes done of the first copy.
    copied: usize,
    /// What the host allows, and what was left when something else took the rest.
    budget_bytes: [usize; 2],
    squeezed: [Option<(usize, Instant)>; 2],
    /// An error from inside a call that cannot return one.
    failure: Option<Error>,
    counts: Counts,
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Counts {
    hits: u64,
    misses: u64,
    promotions: u64,
    evictions: u64,
    bytes_moved: u64,
    stalled: Duration,
    allocated: u64,
    freed: u64,
    refused: u64,
    copies: u64,
}

/// Bytes that one piece of work moves: about 50 µs under a deadline, and otherwise enough to keep threads busy.
fn piece_bytes(deadline: Option<Instant>) -> usize {
    if deadline.is_some() { 256 << 10 } else { 8 << 20 }
}

impl Memory {
    pub fn new(
        backend: Box<dyn Backend>,
        pool: SharedPool,
        sizes: Sizes,
        weights: Weights,
        budget_bytes: [usize; 2],
    ) -> Self {
        Self {
            backend,
            tiers: Tiers::new(sizes.footprint.clone(), budget_bytes),
            trace: Trace::default(),
            pool,
            experts: experts::Experts::new(&weights),
            overflow_offset: weights.overflow_offset(sizes.has_host_tier),
            sizes,
            core: None,
            buffers: vec![None; weights.layers.len()],
            ring: None,
            adapters: Vec::new(),
            filling: None,
            addresses: vec![Address::start_of(BufferId(0)); weights.tensors],
            streams: Vec::new(),
            weights,
            slabs: Default::default(),
            live_slabs: [0; 2],
            copies: VecDeque::new(),
            copied: 0,
            budget_bytes,
            squeezed: [None; 2],
            failure: None,
            counts: Counts::default(),
            warnings: Vec::new(),
        }
    }

    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    pub fn budget_bytes(&self) -> [usize; 2] {
        self.budget_bytes
    }

    pub fn set_budget(&mut self, budget_bytes: [usize; 2]) {
        (self.budget_bytes, self.squeezed) = (budget_bytes, [None; 2]);
        self.apply_budget();
    }

    fn apply_budget(&mut self) {
        let own = [self.budget_bytes[0].saturating_sub(self.adapter_bytes()), self.budget_bytes[1]];
        let allowed = |tier: usize| self.squeezed[tier].map_or(usize::MAX, |(bytes, _)| bytes).min(own[tier]);
        self.tiers.set_budget([allowed(0), allowed(1)]);
    }

    /// Lifts a squeeze by what has become free since.
    pub fn recover_from_squeeze(&mut self) -> Result<()> {
        for tier in [Tier::Device, Tier::Host] {
            if self.squeezed[tier as usize].is_some_and(|(_, since)| since.elapsed() >= SQUEEZE) {
                let free = if tier == Tier::Device {
                    self.backend.available_bytes()?
                } else {
                    crate::system::available_ram_bytes()
                };
                let room = (self.used_bytes(tier) + free - free / 5).max(self.tiers.budget_bytes(tier));
                self.squeezed[tier as usize] =
                    (room < self.budget_bytes[tier as usize]).then(|| (room, Instant::now()));
                self.apply_budget();
            }
        }
        Ok(())
    }

    /// `None` if something else has taken the room: what we hold then becomes the budget, for a while.
    fn allocate(&mut self, tier: Tier, bytes: usize) -> Result<Option<BufferId>> {
        let outcome =
            if tier == Tier::Device { self.backend.allocate(bytes) } else { self.backend.allocate_host(bytes) };
        match outcome {
            Ok(buffer) => {
                self.counts.allocated += 1;
                Ok(Some(buffer))
            }
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                self.counts.refused += 1;
                // Strictly less each time, so that retries end.
                let held = self.used_bytes(tier).min(self.tiers.budget_bytes(tier).saturating_sub(1));
                if self.squeezed[tier as usize].replace((held, Instant::now())).is_none() {
                    self.warnings.push(format!("{error}; keeping to the {held} bytes already held"));
                }
                self.apply_budget();
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn free(&mut self, buffer: Option<BufferId>) {
        if let Some(buffer) = buffer {
            self.backend.free(buffer);
            self.counts.freed += 1;
        }
    }

    fn weight_bytes(&self, tier: Tier) -> usize {
        let (footprint, home) = (&self.sizes.footprint, if tier == Tier::Device { Home::Device } else { Home::Host });
        let filling = self.filling.as_ref().filter(|filling| filling.next.to == home);
        let layers =
            self.tiers.layers_in(home).1 + filling.map_or(0, |filling| footprint.layer_bytes[filling.next.layer]);
        layers
            + if tier == Tier::Device {
                footprint.core_bytes + self.ring.map_or(0, |_| footprint.ring_bytes)
            } else {
                0
            }
    }

    fn kv_bytes(&self, tier: Tier) -> usize {
        self.slabs[tier as usize].len() * self.sizes.footprint.slab_bytes
    }

    fn used_bytes(&self, tier: Tier) -> usize {
        self.weight_bytes(tier)
            + self.kv_bytes(tier)
            + if tier == Tier::Device { self.sizes.footprint.scratch_bytes } else { 0 }
    }

    /// Whether the plan leaves less on the device or in RAM than is there now.
    pub fn must_give_back(&self) -> bool {
        let demotes = self.tiers.next_move().is_some_and(|next| next.to > self.tiers.home(next.layer));
        demotes || [Tier::Device, Tier::Host].iter().any(|&tier| self.used_bytes(tier) > self.tiers.budget_bytes(tier))
    }

    pub fn is_settled(&self) -> bool {
        let slabs_freed = self.slabs.iter().zip(self.live_slabs).all(|(slabs, live)| slabs.len() == live);
        let adapters_placed = self.adapters.iter().all(adapters::AdapterMemory::is_settled);
        slabs_freed && adapters_placed && self.copies.is_empty() && self.layers_are_settled() && self.failure.is_none()
    }

    /// Does queued copies and layer moves, at least a piece, until the deadline. Returns whether none remain.
    pub fn settle(&mut self, deadline: Option<Instant>) -> Result<bool> {
        if self.is_settled() {
            return Ok(true);
        }
        let start = Instant::now();
        self.failure.take().map_or(Ok(()), Err)?;
        while self.copy_piece(deadline)?
            || self.free_spare_slab()
            || self.free_unused_adapter()
            || self.move_piece(deadline)?.is_some()
            || self.write_adapter_piece()?
        {
            if crate::pool::is_past(deadline) {
                break;
            }
        }
        self.pool.lock().rest();
        self.counts.stalled += start.elapsed();
        self.trace.record("move memory", start);
        Ok(self.is_settled())
    }

    pub fn report(&self, stats: &mut Stats) {
        let tier = |tier, home| {
            let (layers, bytes) = self.tiers.layers_in(home);
            [self.tiers.budget_bytes(tier), self.used_bytes(tier), layers, bytes].map(|count| count as u64)
        };
        let (mut device, host) = (tier(Tier::Device, Home::Device), tier(Tier::Host, Home::Host));
        stats.adapter_bytes = self.allocated_adapter_bytes() as u64;
        (device[0], device[1]) = (device[0] + self.adapter_bytes() as u64, device[1] + stats.adapter_bytes);
        let (vram, ram) = if self.sizes.has_host_tier { (device, host) } else { ([0; 4], device) };
        [stats.vram_budget_bytes, stats.vram_bytes, stats.layers_in_vram, stats.layer_bytes_in_vram] = vram;
        [stats.ram_budget_bytes, stats.ram_bytes, stats.layers_in_ram, stats.layer_bytes_in_ram] = ram;
        let (layers, bytes) = self.tiers.layers_in(Home::File);
        (stats.layers_in_file, stats.layer_bytes_in_file) = (layers as u64, bytes as u64);
        stats.weight_bytes = self.weight_bytes(Tier::Device) as u64;
        stats.kv_bytes = self.kv_bytes(Tier::Device) as u64;
        stats.scratch_bytes = self.sizes.footprint.scratch_bytes as u64;
        let counts = &self.counts;
        (stats.layer_hits, stats.layer_misses) = (counts.hits, counts.misses);
        (stats.layer_promotions, stats.layer_evictions) = (counts.promotions, counts.evictions);
        (stats.bytes_moved, stats.stalled_us) = (counts.bytes_moved, counts.stalled.as_micros() as u64);
        (stats.buffers_allocated, stats.buffers_freed, stats.allocation_failures) =
            (counts.allocated, counts.freed, counts.refused);
        (stats.copies_queued, stats.copies_done) = (self.copies.len() as u64, counts.copies);
        let transfers = self.backend.transfers();
        (stats.bytes_streamed, stats.stream_stalled_us) =
            (transfers.bytes_streamed, transfers.stalled.as_micros() as u64);
        (stats.staging_reuses, stats.staging_allocations) = (transfers.staging_reuses, transfers.staging_allocations);
        stats.cpu_products = transfers.cpu_products;
    }
}
