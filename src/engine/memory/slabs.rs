//! KV frames, which lie in slabs of plain allocations, and the queue of copies between them.

use std::time::Instant;

use super::{Memory, piece_bytes};
use crate::Result;
use crate::backend::Address;
use crate::kv::{Need, PageMemory, Place, Tier};

impl Memory {
    pub fn address(&self, place: Place) -> Address {
        let frames = self.sizes.footprint.slab_frames;
        Address::start_of(self.slabs[place.tier as usize][place.frame / frames])
            .plus(place.frame % frames * self.sizes.cache.page_bytes)
    }

    pub fn live_slabs(&self, tier: Tier) -> usize {
        self.live_slabs[tier as usize]
    }

    /// The cache must have left the later slabs, or queued the copies that do.
    pub fn keep_slabs(&mut self, tier: Tier, slabs: usize) {
        self.live_slabs[tier as usize] = slabs;
        self.tiers.set_slabs(tier, slabs);
    }

    pub fn finish_copies(&mut self) -> Result<()> {
        while self.copy_piece(None)? {}
        Ok(())
    }

    /// Returns whether there was anything to copy.
    pub(super) fn copy_piece(&mut self, deadline: Option<Instant>) -> Result<bool> {
        let Some(&(from, to)) = self.copies.front() else { return Ok(false) };
        let bytes = piece_bytes(deadline).min(self.sizes.cache.page_bytes - self.copied);
        self.backend.copy(self.address(from).plus(self.copied), self.address(to).plus(self.copied), bytes)?;
        self.counts.bytes_moved += if from.tier == to.tier { 0 } else { bytes as u64 };
        self.copied = (self.copied + bytes) % self.sizes.cache.page_bytes;
        if self.copied == 0 {
            self.copies.pop_front();
            self.counts.copies += 1;
        }
        Ok(true)
    }

    /// Call once no copy is queued. Returns whether there was a slab to free.
    pub(super) fn free_spare_slab(&mut self) -> bool {
        let spare = self.slabs.iter_mut().zip(self.live_slabs).find(|(slabs, live)| slabs.len() > *live);
        let buffer = spare.and_then(|(slabs, _)| slabs.pop());
        self.free(buffer);
        buffer.is_some()
    }

    fn add_slab(&mut self, tier: Tier, need: Need) -> Result<bool> {
        loop {
            let live = self.live_slabs(tier);
            let limit = match (tier, need) {
                (Tier::Host, _) => self.tiers.host_slab_limit(),
                (Tier::Device, Need::Spare) => self.tiers.slabs_beside(self.tiers.wanted_resident()),
                (Tier::Device, Need::Pressing) => self.tiers.slabs_beside(0),
            };
            if live >= limit {
                return Ok(false);
            }
            self.keep_slabs(tier, live + 1);
            if self.slabs[tier as usize].len() > live {
                return Ok(true);
            }
            let bytes = self.sizes.footprint.slab_frames * self.sizes.cache.page_bytes;
            let outcome = self.make_room(tier).and_then(|()| self.allocate(tier, bytes));
            if let Ok(Some(buffer)) = outcome {
                self.slabs[tier as usize].push(buffer);
                return Ok(true);
            }
            self.keep_slabs(tier, live);
            outcome?;
        }
    }
}

impl PageMemory for Memory {
    fn grow(&mut self, tier: Tier, need: Need) -> usize {
        let added = self.add_slab(tier, need).unwrap_or_else(|error| {
            self.failure = Some(error);
            false
        });
        if added { self.sizes.footprint.slab_frames } else { 0 }
    }

    fn frame_limit(&self) -> usize {
        self.tiers.slabs_beside(0).max(self.live_slabs(Tier::Device)) * self.sizes.footprint.slab_frames
    }

    fn copy(&mut self, from: Place, to: Place) {
        self.copies.push_back((from, to));
    }
}
