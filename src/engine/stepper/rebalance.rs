//! Between passes, gives memory back: to a smaller budget, to layers that KV displaced, or to the system.
//!
//! Idle pages go first, then parked sessions' pages, then layers, then a draft model. Running sequences are preempted
//! last. Each piece works out afresh what is wanted, so the budget may change again between any two.

use super::{PIECE_WORK, Phase, Stepper, Work};
use crate::backend::Limit;
use crate::kv::Tier;
use crate::runner::Runner;
use crate::sched::SequenceId;
use crate::{Error, ErrorKind, Result};

/// Unless the budget changes, a draft model that has had to leave stays out for this long, so that requests of mixed
/// sizes do not load it again and again.
const DRAFT_ABSENCE_US: u64 = 5_000_000;
/// Shrinking pauses while more copies than this wait, or their queue would grow with the number of sessions.
const MOST_QUEUED_COPIES: usize = 64;

/// What rebalancing has been asked for, and what it goes by.
#[derive(Default)]
pub struct Rebalancing {
    /// Whether the budget or the layers' settings have changed since it last finished.
    pub plan_changed: bool,
    /// Whether idle pages are being dropped for the host, and whether their memory is yet to be given back.
    pub is_clearing: bool,
    has_cleared: bool,
    /// The pages that pins and accepted requests have been promised.
    pub reserved_pages: usize,
    /// A sequence that has outgrown its promise, and needs the draft model's room.
    pub needs_draft_room: Option<SequenceId>,
    /// The earliest that a draft model which is out comes back.
    draft_returns_us: u64,
}

impl Rebalancing {
    /// Whether the host has asked for a change of memory that has yet to be made.
    pub fn is_asked_for(&self) -> bool {
        self.plan_changed || self.has_cleared
    }
}

impl Stepper {
    /// Changes the plan for memory. A pass that holds more than the new plan allows is abandoned.
    pub fn change_memory(&mut self, change: impl FnOnce(&mut Runner)) {
        change(&mut self.runner);
        self.rebalancing.plan_changed = true;
        self.rebalancing.draft_returns_us = 0;
        self.inbox.is_stale = true;
        if self.runner.budget().must_give_back() {
            self.abandon_pass();
        }
    }

    /// Drops some idle pages. Returns whether there were any.
    pub(super) fn clear_cache_piece(&mut self) -> bool {
        let dropped_any = self.scheduler.kv.drop_one_idle();
        self.rebalancing.is_clearing = dropped_any;
        self.rebalancing.has_cleared = true;
        self.inbox.is_stale = true;
        dropped_any
    }

    pub(super) fn rebalance(&mut self, limit: Limit) -> Result<Work> {
        self.runner.ease_backoffs()?;
        if self.runner.copies_queued() > MOST_QUEUED_COPIES {
            self.runner.copy_piece(limit)?;
            return Ok(Work::Piece);
        }
        if self.release_one_retired() || self.make_draft_model_leave(limit)? || self.shrink_kv() {
            return Ok(Work::Piece);
        }
        if !self.runner.is_settled() {
            self.settle(limit)?;
            return Ok(Work::Piece);
        }
        if self.bring_draft_model_back(limit)? || self.import_piece(limit)? {
            return Ok(Work::Piece);
        }
        self.rebalancing.plan_changed = false;
        self.rebalancing.has_cleared = false;
        self.inbox.is_stale = !self.imports.waiting.is_empty();
        Ok(self.enter(Phase::AdvancingMatchers { has_asked: false }))
    }

    /// Returns whether the main model's memory is now as planned.
    pub(super) fn settle(&mut self, limit: Limit) -> Result<bool> {
        let is_settled = self.runner.settle(limit, &mut self.trace)?;
        while let Some(packed) = self.runner.take_spent_adapter() {
            self.shared.discard(Box::new(packed));
        }
        Ok(is_settled)
    }

    fn has_room_for_draft_model(&self, draft_bytes: usize) -> bool {
        let budget = self.runner.budget();
        let pages = self.rebalancing.reserved_pages.max(self.scheduler.pinned_pages());
        let room = budget.limit(Tier::Device).saturating_sub(budget.set_aside().adapters + budget.set_aside().threads);
        let is_wanted_by_a_reply = self.rebalancing.needs_draft_room.is_some_and(|id| self.scheduler.get(id).is_some());
        self.runner.sizes.leaves_room_for_draft(room, pages, draft_bytes) && !is_wanted_by_a_reply
    }

    /// Returns whether there was a piece of that to do.
    fn make_draft_model_leave(&mut self, limit: Limit) -> Result<bool> {
        let Some(bytes) = self.speculator.drafter.as_ref().map(|drafter| drafter.bytes()) else { return Ok(false) };
        let has_room = self.has_room_for_draft_model(bytes);
        let drafter = self.speculator.drafter.as_mut().expect("there is a draft model");
        if !has_room {
            let returns_us = &mut self.rebalancing.draft_returns_us;
            *returns_us = (self.shared.now_us() + DRAFT_ABSENCE_US).max(*returns_us);
            if drafter.is_wanted() {
                drafter.unload();
            }
        }
        if drafter.is_wanted() || self.runner.budget().set_aside().draft_model == 0 {
            return Ok(false);
        }
        if drafter.runner.settle(limit, &mut self.trace)? {
            self.runner.budget_mut().change_set_aside(|set_aside| set_aside.draft_model = 0);
        }
        Ok(true)
    }

    /// Returns whether there was a piece of that to do. The main model makes room before the draft model takes it.
    fn bring_draft_model_back(&mut self, limit: Limit) -> Result<bool> {
        let Some(drafter) = &mut self.speculator.drafter else { return Ok(false) };
        if !drafter.is_wanted() {
            if self.shared.now_us() < self.rebalancing.draft_returns_us {
                return Ok(false);
            }
            drafter.reload();
            self.runner.budget_mut().change_set_aside(|set_aside| set_aside.draft_model = drafter.bytes());
            self.rebalancing.plan_changed = true;
            return Ok(true);
        }
        drafter.runner.ease_backoffs()?;
        if drafter.runner.is_settled() {
            return Ok(false);
        }
        if let Err(error) = drafter.runner.settle(limit, &mut self.trace) {
            self.do_without_draft_model(error)?;
        }
        Ok(true)
    }

    /// Replies go on without a draft model that has failed, unless the device has. One that only lacked memory is
    /// tried again soon, and any other when the budget changes.
    pub(super) fn do_without_draft_model(&mut self, error: Error) -> Result<()> {
        let Some(drafter) = self.speculator.drafter.as_mut().filter(|_| error.kind != ErrorKind::Device) else {
            return Err(error);
        };
        drafter.unload();
        if error.kind == ErrorKind::OutOfMemory {
            self.rebalancing.draft_returns_us = self.shared.now_us() + DRAFT_ABSENCE_US;
        } else {
            self.rebalancing.draft_returns_us = u64::MAX;
            self.warnings.push(format!("the draft model is no longer used: {error}"));
        }
        Ok(())
    }

    /// Returns whether there was a piece of that to do.
    fn shrink_kv(&mut self) -> bool {
        let frames = self.runner.sizes.footprint.slab_frames;
        let beside_all_layers = self.runner.budget().tiers.slabs_beside(usize::MAX);
        // Beside a GPU, parked pages are only moved, so they also make room for layers that are out.
        let parked_give_way = self.rebalancing.plan_changed || (self.is_idle() && self.runner.sizes.has_host_tier);
        let evict_parked = |this: &mut Self| {
            this.scheduler.kv.counts().held > beside_all_layers * frames && this.scheduler.evict_parked()
        };
        if parked_give_way && self.repeat(evict_parked) {
            return true;
        }
        // The layers' places in RAM are settled first, as evicted pages get only what is left.
        let keep = self.device_slabs_to_keep(beside_all_layers);
        if self.shrink_tier(Tier::Device, keep) {
            return true;
        }
        let in_use = if self.trims() { self.scheduler.kv.counts().on_host.div_ceil(frames) } else { usize::MAX };
        self.shrink_tier(Tier::Host, self.runner.budget().tiers.host_slab_limit().min(in_use))
    }

    /// Calls `action` for one piece's worth of work, or until it finds nothing to do. Returns whether it found any.
    fn repeat(&mut self, action: impl Fn(&mut Self) -> bool) -> bool {
        let until = self.work_done() + PIECE_WORK;
        let did_any = action(self);
        while did_any && self.work_done() < until && action(self) {}
        did_any
    }

    fn is_idle(&self) -> bool {
        self.scheduler.ids().len() == 0
    }

    /// Whether memory that only the cache uses goes back to the system now.
    fn trims(&self) -> bool {
        self.rebalancing.has_cleared || self.is_idle()
    }

    /// The idle pages worth their memory. By default the last request stays whole, as a chat sends it again.
    fn cache_allowance(&self) -> usize {
        let kept_tokens = if self.shared.options.prefix_cache_bytes.is_none() { self.lengths.last } else { 0 };
        // Twice, for the snapshots at the end of its prompt and of its reply.
        let last_pages = if kept_tokens > 0 { self.scheduler.peak_pages(kept_tokens) * 2 } else { 0 };
        self.scheduler.kv.idle_allowance().max(last_pages)
    }

    fn device_slabs_to_keep(&self, beside_all_layers: usize) -> usize {
        let sizes = &self.runner.sizes;
        let pages = self.scheduler.kv.counts();
        let mut keep = self.runner.live_slabs(Tier::Device);
        if self.trims() {
            keep = keep.min(sizes.footprint.slabs_for(pages.held + pages.idle.min(self.cache_allowance())));
        }
        if keep > beside_all_layers {
            // Room for the next pass as well, or a layer would come back only to leave again.
            let growth = self.scheduler.running().len() * (sizes.cache.groups.len() + sizes.cache.state_pages)
                + sizes.peak_pages(sizes.chunk_rows);
            let needed = sizes.footprint.slabs_for(pages.held + if self.is_idle() { 0 } else { growth });
            keep = keep.min(self.runner.budget().tiers.fewest_slabs_from(needed));
        }
        keep.max(sizes.footprint.slabs_for(pages.pinned))
    }

    /// Does a piece of bringing a tier down to `keep` slabs. Returns whether it had more.
    fn shrink_tier(&mut self, tier: Tier, keep: usize) -> bool {
        let keep = keep.min(self.runner.live_slabs(tier));
        if self.runner.budget().tiers.slabs(tier) != keep {
            self.runner.budget_mut().tiers.set_slabs(tier, keep);
        }
        let slab_frames = self.runner.sizes.footprint.slab_frames;
        self.repeat(|this| {
            if this.runner.live_slabs(tier) == keep {
                return false;
            }
            if tier == Tier::Device && this.scheduler.kv.counts().held > keep * slab_frames {
                this.give_up_held_pages();
            } else if !this.scheduler.kv.evict_beyond(tier, keep * slab_frames, &mut this.runner) {
                this.scheduler.kv.remove_last_frames(tier, slab_frames, &mut this.runner);
                this.runner.drop_last_slab(tier);
            }
            true
        })
    }

    fn give_up_held_pages(&mut self) {
        if !self.scheduler.evict_parked() {
            let victim = self.scheduler.preempt_last(self.shared.now_us());
            self.sequence_preempted(victim.expect("pinned pages fit in the frames that remain"));
        }
    }
}
