//! The owner of KV memory: slabs of plain allocations that hold the frames, and the queue of copies between frames.
//!
//! Copies happen in the order in which they were queued, and a slab is freed only once the queue is empty.

use std::collections::VecDeque;

use super::budget::Owner;
use super::resources::{Allocation, Resources};
use super::sizes::Sizes;
use super::weights::Weights;
use crate::Result;
use crate::backend::Address;
use crate::backend::cpu::TOUCH_BYTES;
use crate::kv::{Need, PerTier, Place, Tier};

struct PageCopy {
    from: Place,
    to: Place,
    copied_bytes: usize,
}

/// How much of a page one piece fills. On the CPU it takes the page faults of its target.
pub fn page_piece_bytes(resources: &Resources, piece_bytes: usize) -> usize {
    if resources.backend.is_gpu() { piece_bytes } else { TOUCH_BYTES }
}

pub struct Slabs {
    page_bytes: usize,
    slab_frames: usize,
    buffers: PerTier<Vec<Allocation>>,
    /// The slabs that hold frames. Those after them are freed once the copies out of them are done.
    live: PerTier<usize>,
    copies: VecDeque<PageCopy>,
}

impl Slabs {
    pub fn new(sizes: &Sizes) -> Self {
        Self {
            page_bytes: sizes.cache.page_bytes,
            slab_frames: sizes.footprint.slab_frames,
            buffers: PerTier::default(),
            live: PerTier::default(),
            copies: VecDeque::new(),
        }
    }

    #[cfg(feature = "internals")]
    pub fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.buffers.device.iter().chain(&self.buffers.host)
    }

    pub fn address(&self, place: Place) -> Address {
        let slab = &self.buffers[place.tier][place.frame / self.slab_frames];
        slab.start().plus(place.frame % self.slab_frames * self.page_bytes)
    }

    pub fn live(&self, tier: Tier) -> usize {
        self.live[tier]
    }

    /// The cache must have left the slab, or queued the copies that do.
    pub fn drop_last(&mut self, tier: Tier) {
        self.live[tier] -= 1;
    }

    /// For a cache that has been thrown away.
    pub fn drop_all(&mut self) {
        self.live = PerTier::default();
        self.copies.clear();
    }

    pub fn is_settled(&self) -> bool {
        self.copies.is_empty() && Tier::ALL.iter().all(|&tier| self.buffers[tier].len() == self.live[tier])
    }

    /// Returns whether the budget and the system had room for one more.
    pub fn add(&mut self, resources: &mut Resources, weights: &mut Weights, tier: Tier, need: Need) -> Result<bool> {
        let live = self.live[tier];
        // A refused allocation makes the budget back off, after which layers may make room.
        loop {
            let tiers = &mut resources.budget.tiers;
            let limit = match (tier, need) {
                (Tier::Host, _) => tiers.host_slab_limit(),
                (Tier::Device, Need::Spare) => tiers.slabs_beside(tiers.wanted_resident()),
                (Tier::Device, Need::Pressing) => tiers.slabs_beside(0),
            };
            if live >= limit {
                return Ok(false);
            }
            tiers.set_slabs(tier, live + 1);
            let outcome = self.ensure_buffer(resources, weights, tier);
            if outcome == Ok(true) {
                self.live[tier] += 1;
                return Ok(true);
            }
            resources.budget.tiers.set_slabs(tier, live);
            outcome?;
        }
    }

    /// Returns whether there is a buffer after the live ones.
    fn ensure_buffer(&mut self, resources: &mut Resources, weights: &mut Weights, tier: Tier) -> Result<bool> {
        if self.buffers[tier].len() == self.live[tier] {
            weights.make_room(resources, tier, resources.budget.tiers.footprint.slab_bytes)?;
            self.buffers[tier].extend(resources.try_allocate(Owner::Kv, tier, self.slab_frames * self.page_bytes)?);
        }
        Ok(self.buffers[tier].len() > self.live[tier])
    }

    pub fn queue_copy(&mut self, from: Place, to: Place) {
        self.copies.push_back(PageCopy { from, to, copied_bytes: 0 });
    }

    pub fn copies_queued(&self) -> usize {
        self.copies.len()
    }

    /// Returns whether there was anything to copy.
    pub fn copy_piece(&mut self, resources: &mut Resources, piece_bytes: usize) -> Result<bool> {
        let Some(&PageCopy { from, to, copied_bytes }) = self.copies.front() else { return Ok(false) };
        let bytes = page_piece_bytes(resources, piece_bytes).min(self.page_bytes - copied_bytes);
        resources.backend.copy(self.address(from).plus(copied_bytes), self.address(to).plus(copied_bytes), bytes)?;
        if from.tier != to.tier {
            resources.traffic.bytes_moved += bytes as u64;
        }
        self.copies[0].copied_bytes += bytes;
        if self.copies[0].copied_bytes == self.page_bytes {
            self.copies.pop_front();
            resources.traffic.page_copies += 1;
        }
        Ok(true)
    }

    /// Call once no copy is queued. Returns whether there was a slab to free.
    pub fn free_one_spare(&mut self, resources: &mut Resources) -> bool {
        let tier = Tier::ALL.into_iter().find(|&tier| self.buffers[tier].len() > self.live[tier]);
        let Some(slab) = tier.and_then(|tier| self.buffers[tier].pop()) else { return false };
        resources.free(slab);
        true
    }
}
