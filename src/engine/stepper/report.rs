//! Copies what the stepper knows into the mailbox's stats.

use super::{Phase, Stepper};
use crate::engine::Stats;
use crate::engine::mailbox::Mailbox;
use crate::kv::Tier;
use crate::sched::State;
use crate::tier::Home;

/// The lengths of the sequences that have ended.
#[derive(Default)]
pub struct EndedLengths {
    count: usize,
    total: usize,
    pub last: usize,
}

impl EndedLengths {
    pub fn add(&mut self, tokens: usize) {
        self.count += 1;
        self.total += tokens;
        self.last = tokens;
    }

    fn mean(&self) -> usize {
        const BEFORE_ANY: usize = 512;
        self.total.checked_div(self.count).unwrap_or(BEFORE_ANY)
    }
}

impl Stepper {
    pub fn publish(&mut self) {
        let shared = self.shared.clone();
        let mut mailbox = shared.mailbox();
        self.report(&mut mailbox);
        shared.announce(mailbox);
    }

    pub(super) fn report(&self, mailbox: &mut Mailbox) {
        mailbox.promises.pinned_pages = self.scheduler.pinned_pages();
        mailbox.promises.adapter_bytes = self.runner.budget().set_aside().adapters;
        let is_pending = mailbox.promises.asked() != self.runner.budget().allowed()
            || mailbox.promises.thread_bytes != self.runner.budget().set_aside().threads
            || !mailbox.commands.is_empty()
            || self.is_rearranging();
        let stats = &mut mailbox.meter.stats;
        stats.memory_pending = is_pending.into();
        stats.threads = self.runner.threads() as u64;
        self.report_requests(stats);
        self.report_cache(stats);
        self.report_tiers(stats);
        self.report_traffic(stats);
    }

    fn is_rearranging(&self) -> bool {
        let draft_is_moving = self.speculator.drafter.as_ref().is_some_and(|drafter| !drafter.runner.is_settled());
        // In later phases, a pass has copies of its own, which are no change of plan.
        let is_moving = matches!(self.phase, Phase::Rebalancing) && (!self.runner.is_settled() || draft_is_moving);
        let is_over_budget = Tier::ALL.iter().any(|&tier| !self.runner.budget().has_room_for(tier, 0));
        self.rebalancing.plan_changed || is_moving || is_over_budget || !self.retired.is_empty()
    }

    fn report_requests(&self, stats: &mut Stats) {
        let scheduler = &self.scheduler;
        stats.slots = self.shared.options.slots as u64;
        stats.queue_capacity = self.shared.options.max_queue as u64;
        stats.slots_used = scheduler.running().len() as u64;
        stats.requests_decoding = scheduler.running().filter(|(_, entry)| entry.state == State::Decode).count() as u64;
        stats.requests_prefilling = stats.slots_used - stats.requests_decoding;
        stats.requests_preempted = scheduler.preempted() as u64;
        stats.preemptions = scheduler.totals.preemptions;
        stats.draft_passes = self.speculator.drafter.as_ref().map_or(0, |drafter| drafter.passes);

        let tiers = &self.runner.budget().tiers;
        let sizes = &self.runner.sizes;
        let frames = tiers.slabs_beside(tiers.wanted_resident()) * sizes.footprint.slab_frames;
        stats.max_batch_size = scheduler.slots() as u64;
        stats.recommended_batch_size =
            (frames / sizes.peak_pages(self.lengths.mean())).clamp(1, scheduler.slots()) as u64;
    }

    fn report_cache(&self, stats: &mut Stats) {
        let totals = self.scheduler.totals;
        stats.prefix_cached_tokens = totals.cached_tokens;
        stats.prefix_hits = totals.prefix_hits;
        stats.prefix_misses = totals.prefix_misses;
        let pages = self.scheduler.kv.counts();
        stats.page_bytes = self.runner.sizes.cache.page_bytes as u64;
        stats.pages_in_use = pages.held as u64;
        stats.pages_cached = pages.idle as u64;
        stats.pages_in_ram = pages.on_host as u64;
        stats.pages_swapped_out = pages.swapped_out;
        stats.pages_swapped_in = pages.swapped_in;
        stats.prefix_evictions = pages.evictions;
        stats.prefix_bytes = (stats.pages_cached + stats.pages_in_ram) * stats.page_bytes;
    }

    fn report_tiers(&self, stats: &mut Stats) {
        let budget = self.runner.budget();
        let held = budget.held.device;
        stats.weight_bytes = held.weights as u64;
        stats.kv_bytes = held.kv as u64;
        stats.adapter_bytes = held.adapters as u64;
        stats.draft_model_bytes = budget.set_aside().draft_model as u64;
        let own_scratch_bytes = self.runner.sizes.footprint.scratch_bytes + budget.set_aside().threads;
        stats.scratch_bytes = own_scratch_bytes as u64 + stats.draft_model_bytes;
        let device_bytes = stats.weight_bytes + stats.kv_bytes + stats.adapter_bytes + stats.scratch_bytes;

        if self.runner.sizes.has_host_tier {
            stats.vram_budget_bytes = budget.limit(Tier::Device) as u64;
            stats.vram_bytes = device_bytes;
            let in_vram = budget.tiers.layers_in(Home::Device);
            stats.layers_in_vram = in_vram.count as u64;
            stats.layer_bytes_in_vram = in_vram.bytes as u64;
            stats.ram_budget_bytes = budget.limit(Tier::Host) as u64;
            stats.ram_bytes = budget.used(Tier::Host) as u64;
        } else {
            stats.ram_budget_bytes = budget.limit(Tier::Device) as u64;
            stats.ram_bytes = device_bytes;
        }
        let ram_home = if self.runner.sizes.has_host_tier { Home::Host } else { Home::Device };
        let in_ram = budget.tiers.layers_in(ram_home);
        stats.layers_in_ram = in_ram.count as u64;
        stats.layer_bytes_in_ram = in_ram.bytes as u64;
        let in_file = budget.tiers.layers_in(Home::File);
        stats.layers_in_file = in_file.count as u64;
        stats.layer_bytes_in_file = in_file.bytes as u64;
    }

    fn report_traffic(&self, stats: &mut Stats) {
        let traffic = self.runner.traffic();
        stats.layer_hits = traffic.hits;
        stats.layer_misses = traffic.misses;
        stats.layer_promotions = traffic.promotions;
        stats.layer_evictions = traffic.evictions;
        stats.bytes_moved = traffic.bytes_moved;
        stats.stalled_us = traffic.stalled.as_micros() as u64;
        stats.buffers_allocated = traffic.allocated;
        stats.buffers_freed = traffic.freed;
        stats.allocation_failures = traffic.refused;
        stats.copies_queued = self.runner.copies_queued() as u64;
        stats.copies_done = traffic.page_copies;
        let transfers = self.runner.backend().transfers();
        stats.bytes_streamed = transfers.bytes_streamed;
        stats.stream_stalled_us = transfers.stalled.as_micros() as u64;
        stats.staging_reuses = transfers.staging_reuses;
        stats.staging_allocations = transfers.staging_allocations;
        stats.cpu_products = transfers.cpu_products;
    }
}
