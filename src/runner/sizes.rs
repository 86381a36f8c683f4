//! How large everything is for one model on one device, worked out before any weight is read.

use super::units::Units;
use crate::Result;
use crate::backend::{Backend, PassShape};
use crate::kv::Kv;
use crate::model::{CacheLayout, KvType, PAGE_TOKENS, Program};
use crate::sched::EXTRA_OUTPUTS;
use crate::tier::Footprint;

/// Large enough for huge pages, and small enough that memory comes and goes in fine steps.
const SLAB_BYTES: usize = 8 << 20;

/// The most that a model will be asked to do.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub context_tokens: usize,
    pub slots: usize,
    /// Prompt rows in a pass; `None` takes the device's best.
    pub chunk_rows: Option<usize>,
    pub kv_type: KvType,
    /// Whether every weight stays on the device, as the file cannot be read again.
    pub keeps_all_weights: bool,
}

#[derive(Clone)]
pub struct Sizes {
    pub context_tokens: usize,
    pub slots: usize,
    pub chunk_rows: usize,
    pub shape: PassShape,
    pub cache: CacheLayout,
    pub footprint: Footprint,
    /// Whether the device's memory is VRAM, with RAM as a tier below it.
    pub has_host_tier: bool,
    /// The threads whose scratch is in the footprint, and the scratch of each further one.
    pub first_threads: usize,
    thread_bytes: usize,
}

impl Sizes {
    pub(super) fn new(program: &Program, units: &Units, backend: &dyn Backend, capacity: Capacity) -> Result<Self> {
        let Capacity { context_tokens, slots, chunk_rows, kv_type, keeps_all_weights } = capacity;
        let chunk_rows = chunk_rows.unwrap_or(backend.info().best_pass_rows);
        // An encoder cannot take a text in chunks.
        let prompt_rows = if program.is_encoder() { chunk_rows.max(context_tokens) } else { chunk_rows };
        let shape = PassShape { rows: prompt_rows + slots, outputs: slots + EXTRA_OUTPUTS, context_tokens };
        let cache = CacheLayout::new(program, kv_type);
        let slab_frames = (SLAB_BYTES / cache.page_bytes).clamp(1, 16);
        let has_host_tier = backend.has_host_tier();
        let mut footprint = Footprint {
            core_bytes: backend.allocated_size(units.core_bytes()),
            scratch_bytes: backend.scratch_needed(program, &cache, shape)?,
            layer_bytes: units.layer_bytes().map(|bytes| backend.allocated_size(bytes)).collect(),
            banks: units.banks.clone(),
            ring_bytes: backend.allocated_size(units.ring_bytes(has_host_tier)),
            slab_bytes: backend.allocated_size(slab_frames * cache.page_bytes),
            slab_frames,
        };
        if keeps_all_weights {
            // No layer leaves the device for a ring that is as large as all of them, and the minimum covers them all.
            footprint.ring_bytes = footprint.all_layer_bytes();
        }
        let first_threads = backend.threads_with_scratch();
        let thread_bytes = backend.thread_scratch_needed(program, shape)?;
        Ok(Self {
            context_tokens,
            slots,
            chunk_rows,
            shape,
            cache,
            footprint,
            has_host_tier,
            first_threads,
            thread_bytes,
        })
    }

    /// The scratch that so many threads need beyond the footprint's.
    pub fn added_thread_bytes(&self, threads: usize) -> usize {
        threads.saturating_sub(self.first_threads) * self.thread_bytes
    }

    pub fn peak_pages(&self, tokens: usize) -> usize {
        Kv::peak_pages(&self.cache.groups, self.cache.state_pages, tokens, self.chunk_rows)
    }

    /// The smallest budget that keeps `pages` pages, and that runs a short request.
    pub fn minimum_bytes(&self, pages: usize) -> usize {
        self.footprint.minimum_bytes(pages.max(self.peak_pages(PAGE_TOKENS)))
    }

    /// Whether a draft model may stay in a budget that must also keep `pages` pages.
    pub fn leaves_room_for_draft(&self, budget_bytes: usize, pages: usize, draft_bytes: usize) -> bool {
        self.minimum_bytes(pages) + draft_bytes <= budget_bytes
    }

    pub fn new_cache(&self, idle_allowance: usize) -> Kv {
        Kv::new(self.cache.groups.clone(), self.cache.state_pages, idle_allowance)
    }
}
