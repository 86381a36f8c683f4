//! Between passes, gives KV memory back: to a smaller budget, to layers that it displaced, or to the system.
//!
//! Idle pages go first, then parked sessions' pages, then layers; running requests are preempted last.

use super::Stepper;
use crate::Result;
use crate::kv::Tier;

impl Stepper {
    pub(super) fn rebalance(&mut self) -> Result<()> {
        self.memory.recover_from_squeeze()?;
        let footprint = &self.shared.sizes.footprint;
        let (frames, live) = (footprint.slab_frames, self.memory.live_slabs(Tier::Device));
        let beside_all_layers = self.memory.tiers.slabs_beside(usize::MAX);
        if std::mem::take(&mut self.budget_changed) && live > beside_all_layers {
            while self.scheduler.kv.counts().held > beside_all_layers * frames && self.scheduler.evict_parked() {}
        }

        let pages = self.scheduler.kv.counts();
        let is_idle = self.scheduler.entries().len() == 0;
        let mut keep = if is_idle { live.min(footprint.slabs_for(pages.held + pages.idle)) } else { live };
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
        let keep = self.memory.tiers.host_slab_limit().min(if is_idle { on_host } else { usize::MAX });
        if keep < self.memory.live_slabs(Tier::Host) {
            self.scheduler.kv.shrink(Tier::Host, keep * frames, &mut self.memory);
            self.memory.keep_slabs(Tier::Host, keep);
        }
        Ok(())
    }
}
