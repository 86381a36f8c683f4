//! Between passes, gives KV memory back: to a smaller budget, to layers that it displaced, or to the system.
//!
//! Idle pages go first, then parked sessions' pages, then layers; running requests are preempted last.

use super::Stepper;
use crate::Result;
use crate::kv::Tier;

impl Stepper {
    /// The idle pages worth their memory. By default the last request stays whole, as a chat sends it again.
    fn cache_allowance(&self) -> usize {
        let kept_tokens = if self.shared.options.prefix_cache_bytes.is_none() { self.last_length } else { 0 };
        // Twice, for the snapshots at the end of its prompt and of its reply.
        let last_pages = if kept_tokens > 0 { self.scheduler.peak_pages(kept_tokens) * 2 } else { 0 };
        self.scheduler.kv.idle_allowance().max(last_pages)
    }

    pub(super) fn rebalance(&mut self) -> Result<()> {
        self.memory.recover_from_squeeze()?;
        let footprint = &self.shared.sizes.footprint;
        let (frames, live) = (footprint.slab_frames, self.memory.live_slabs(Tier::Device));
        let beside_all_layers = self.memory.tiers.slabs_beside(usize::MAX);
        let is_idle = self.scheduler.entries().len() == 0;
        // Beside a GPU, parked pages are only moved, so they also make room for layers that are out.
        let parked_give_way = std::mem::take(&mut self.budget_changed) || (is_idle && self.shared.sizes.has_host_tier);
        if parked_give_way && live > beside_all_layers {
            while self.scheduler.kv.counts().held > beside_all_layers * frames && self.scheduler.evict_parked() {}
        }

        let pages = self.scheduler.kv.counts();
        let trims = std::mem::take(&mut self.cache_cleared) || is_idle;
        let cached = pages.idle.min(self.cache_allowance());
        let mut keep = if trims { live.min(footprint.slabs_for(pages.held + cached)) } else { live };
        if keep > beside_all_layers {
            // Room for the next pass as well, or a layer would come back only to leave again.
            let sizes = &self.shared.sizes;
            let growth = self.scheduler.running().len() * (sizes.cache.groups.len() + sizes.cache.state_pages)
                + sizes.peak_pages(sizes.chunk_rows);
            let needed = footprint.slabs_for(pages.held + if is_idle { 0 } else { growth });
            keep = keep.min(self.memory.tiers.fewest_slabs_from(needed));
        }
        let keep = keep.max(footprint.slabs_for(self.scheduler.pinned_pages()));
        if keep < live {
            // The layers' places in RAM are settled first, as evicted pages get only what is left.
            self.memory.keep_slabs(Tier::Device, keep);
            self.scheduler.shrink(keep * frames, self.shared.now_us(), &mut self.memory);
            self.publish_states();
        }

        let on_host = self.scheduler.kv.counts().on_host.div_ceil(frames);
        let keep = self.memory.tiers.host_slab_limit().min(if trims { on_host } else { usize::MAX });
        if keep < self.memory.live_slabs(Tier::Host) {
            self.scheduler.kv.shrink(Tier::Host, keep * frames, &mut self.memory);
            self.memory.keep_slabs(Tier::Host, keep);
        }
        Ok(())
    }
}
