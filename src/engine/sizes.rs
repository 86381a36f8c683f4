//! How large everything is for one model on one device, worked out before any weight is read.

use serde::Serialize;

use super::options::Options;
use crate::Result;
use crate::backend::{Backend, PassShape};
use crate::error::{ensure, within};
use crate::kv::{Kv, Tier};
use crate::model::{CacheLayout, Model, PAGE_TOKENS};
use crate::sched::EXTRA_OUTPUTS;
use crate::system::available_ram_bytes;
use crate::tier::{Footprint, Tiers};

use super::memory::Weights;

/// Large enough for huge pages, and small enough that memory comes and goes in fine steps.
const SLAB_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Sizes {
    pub context_tokens: usize,
    pub chunk_rows: usize,
    pub shape: PassShape,
    pub cache: CacheLayout,
    pub footprint: Footprint,
    /// Whether the device's memory is VRAM, with RAM as a tier below it.
    pub has_host_tier: bool,
    /// The part of the footprint's scratch that is set aside for a draft model.
    pub draft_model_bytes: usize,
}

/// What a model needs on the device that the options choose. Bytes are of VRAM, or of RAM on the CPU.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[repr(C)]
pub struct Plan {
    /// Set by the caller to `sizeof(EnginePlan)`.
    #[serde(skip)]
    pub size: u64,
    /// 1 if the device is a GPU.
    pub uses_vram: u64,
    pub context_tokens: u64,
    pub slots: u64,
    pub layers: u64,
    /// Embeddings, final norm and output head, which are always resident.
    pub core_bytes: u64,
    /// All layers together.
    pub layer_bytes: u64,
    /// With all that a draft model takes.
    pub scratch_bytes: u64,
    /// KV with every slot's context full.
    pub kv_bytes: u64,
    /// The sum of those four.
    pub total_bytes: u64,
    /// The smallest budget that runs one short request.
    pub minimum_bytes: u64,
    /// The budget given, or the default one.
    pub budget_bytes: u64,
    /// Layers that stay resident under it with little KV, and with every slot's context full.
    pub layers_fit_idle: u64,
    pub layers_fit_full: u64,
}

impl Sizes {
    pub fn new(options: &Options, model: &Model<()>, weights: &Weights, backend: &dyn Backend) -> Result<Self> {
        let context_tokens = options.context_tokens.unwrap_or(model.info.context_tokens);
        within("context_tokens", context_tokens, 2, model.info.context_tokens)?;
        let chunk_rows = options.chunk_tokens.unwrap_or(backend.info().best_pass_rows);
        let slots = options.slots.min(options.batching.max);
        let shape = PassShape { rows: chunk_rows + slots, outputs: slots + EXTRA_OUTPUTS, context_tokens };
        let cache = CacheLayout::new(&model.program, options.kv_type);
        let slab_frames = (SLAB_BYTES / cache.page_bytes).clamp(1, 16);
        let has_host_tier = backend.has_host_tier();
        let footprint = Footprint {
            core_bytes: backend.allocated_size(weights.core_bytes()),
            scratch_bytes: backend.scratch_needed(&model.program, &cache, shape)?,
            layer_bytes: weights.layer_bytes().map(|bytes| backend.allocated_size(bytes)).collect(),
            shelves: weights.shelves.clone(),
            ring_bytes: backend.allocated_size(weights.ring_bytes(has_host_tier)),
            slab_bytes: backend.allocated_size(slab_frames * cache.page_bytes),
            slab_frames,
        };
        Ok(Self { context_tokens, chunk_rows, shape, cache, footprint, has_host_tier, draft_model_bytes: 0 })
    }

    pub fn slots(&self) -> usize {
        self.shape.outputs - EXTRA_OUTPUTS
    }

    pub fn peak_pages(&self, tokens: usize) -> usize {
        Kv::peak_pages(&self.cache.groups, self.cache.state_pages, tokens, self.chunk_rows)
    }

    /// The smallest budget that keeps `pages` pages, and that runs a short request.
    pub fn minimum_bytes(&self, pages: usize) -> usize {
        self.footprint.minimum_bytes(pages.max(self.peak_pages(PAGE_TOKENS)))
    }

    pub fn check_budget(&self, budget_bytes: usize, pages: usize, adapter_bytes: usize) -> Result<()> {
        let (name, minimum) =
            (if self.has_host_tier { "VRAM" } else { "RAM" }, self.minimum_bytes(pages) + adapter_bytes);
        ensure!(
            budget_bytes >= minimum,
            OutOfMemory,
            "a {name} budget of {budget_bytes} bytes is below the minimum of {minimum} bytes"
        );
        Ok(())
    }

    /// The host's budgets by [`Tier`].
    pub fn by_tier(&self, budget: super::Budget) -> [Option<usize>; 2] {
        if self.has_host_tier { [budget.vram_bytes, budget.ram_bytes] } else { [budget.ram_bytes, Some(0)] }
    }

    /// By [`Tier`]. A default leaves the rest of the program a fifth of what is free, or half of the RAM beside a GPU.
    pub fn initial_budget(&self, options: &Options, backend: &mut dyn Backend) -> Result<[usize; 2]> {
        let [device, host] = self.by_tier(options.budget);
        let free = backend.available_bytes()?;
        let default = (free - free / 5).max(self.minimum_bytes(0).min(free));
        Ok([device.unwrap_or(default), host.unwrap_or_else(|| available_ram_bytes() / 2)])
    }

    pub fn idle_page_allowance(&self, options: &Options) -> usize {
        let pages = 16_384 / PAGE_TOKENS * self.cache.groups.len() + 16 * self.cache.state_pages;
        let default = (pages * self.cache.page_bytes).min(1 << 30);
        options.prefix_cache_bytes.unwrap_or(default) / self.cache.page_bytes
    }

    pub fn plan(&self, options: &Options, budget_bytes: [usize; 2]) -> Plan {
        let footprint = &self.footprint;
        let slabs = footprint.slabs_for(options.slots * self.peak_pages(self.context_tokens));
        let mut tiers = Tiers::new(footprint.clone(), budget_bytes);
        let mut layers_beside = |slabs| {
            tiers.set_slabs(Tier::Device, slabs);
            tiers.wanted_whole() as u64
        };
        let parts = [
            footprint.core_bytes,
            footprint.all_layer_bytes(),
            footprint.scratch_bytes,
            slabs.saturating_mul(footprint.slab_bytes),
        ];
        let [core_bytes, layer_bytes, scratch_bytes, kv_bytes] = parts.map(|bytes| bytes as u64);
        Plan {
            size: 0,
            uses_vram: self.has_host_tier.into(),
            context_tokens: self.context_tokens as u64,
            slots: options.slots as u64,
            layers: footprint.layers() as u64,
            core_bytes,
            layer_bytes,
            scratch_bytes,
            kv_bytes,
            total_bytes: kv_bytes.saturating_add(core_bytes + layer_bytes + scratch_bytes),
            minimum_bytes: self.minimum_bytes(0) as u64,
            budget_bytes: budget_bytes[Tier::Device as usize] as u64,
            layers_fit_idle: layers_beside(footprint.slabs_for(self.peak_pages(PAGE_TOKENS))),
            layers_fit_full: layers_beside(slabs),
        }
    }
}
