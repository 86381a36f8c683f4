//! What a model is and what it would need on a device, told without reading its weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Options;
use crate::kv::{PerTier, Tier};
use crate::model::{self, ModelInfo, PAGE_TOKENS, Source};
use crate::runner::Sizes;
use crate::system::on_large_stack;
use crate::tier::Tiers;

/// What a model's files say.
#[derive(Clone, Debug)]
pub struct Description {
    pub model: ModelInfo,
    /// Token ids are below this.
    pub vocabulary: usize,
    pub end_tokens: Vec<u32>,
    pub has_chat_template: bool,
}

/// Reads and checks the model that the options name, without the bulk of its weights.
pub fn describe(options: &Options) -> crate::Result<Description> {
    let model = on_large_stack(|| model::load(options.model.clone(), options.quantize))?;
    Ok(Description {
        model: model.info,
        vocabulary: model.program.vocabulary,
        end_tokens: model.text.end_tokens().to_vec(),
        has_chat_template: model.text.has_chat_template(),
    })
}

/// Gives the error that loading the folder or GGUF file at `path` would give, before its weights are there.
///
/// `weights` has a source for each safetensors or GGUF file, by the path that the file will have. Only their starts are
/// read, up to about twice a header's length. A folder's other files must be in place.
pub fn check_headers(path: &Path, weights: &BTreeMap<PathBuf, Source>) -> crate::Result<()> {
    on_large_stack(|| model::check_headers(path, weights))
}

/// What a model needs on the device that the options choose. Bytes are of VRAM, or of RAM on the CPU or an integrated GPU.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[repr(C)]
pub struct Plan {
    /// Set by the caller to `sizeof(EnginePlan)`.
    #[serde(skip)]
    pub size: u64,
    /// 1 if the device is a GPU with its own memory.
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
    /// The smallest budget that runs one short request, without a draft model.
    pub minimum_bytes: u64,
    /// The budget given, or the default one.
    pub budget_bytes: u64,
    /// Layers that stay resident under it with little KV, and with every slot's context full.
    pub layers_fit_idle: u64,
    pub layers_fit_full: u64,
}

impl Plan {
    pub(super) fn new(options: &Options, sizes: &Sizes, budget: PerTier<usize>, draft_bytes: usize) -> Self {
        let footprint = &sizes.footprint;
        let full_slabs = footprint.slabs_for(options.slots * sizes.peak_pages(sizes.context_tokens));
        let has_draft = sizes.leaves_room_for_draft(budget.device, 0, draft_bytes);
        let device = budget.device - if has_draft { draft_bytes } else { 0 };
        let mut tiers = Tiers::new(footprint.clone(), PerTier { device, ..budget });
        let mut layers_beside = |slabs| {
            tiers.set_slabs(Tier::Device, slabs);
            tiers.wanted_whole() as u64
        };
        let kv_bytes = full_slabs.saturating_mul(footprint.slab_bytes);
        let model_bytes = footprint.fixed_bytes() + footprint.all_layer_bytes() + draft_bytes;
        Self {
            size: 0,
            uses_vram: sizes.has_host_tier.into(),
            context_tokens: sizes.context_tokens as u64,
            slots: options.slots as u64,
            layers: footprint.layers() as u64,
            core_bytes: footprint.core_bytes as u64,
            layer_bytes: footprint.all_layer_bytes() as u64,
            scratch_bytes: (footprint.scratch_bytes + draft_bytes) as u64,
            kv_bytes: kv_bytes as u64,
            total_bytes: kv_bytes.saturating_add(model_bytes) as u64,
            minimum_bytes: sizes.minimum_bytes(0) as u64,
            budget_bytes: budget.device as u64,
            layers_fit_idle: layers_beside(footprint.slabs_for(sizes.peak_pages(PAGE_TOKENS))),
            layers_fit_full: layers_beside(full_slabs),
        }
    }
}
