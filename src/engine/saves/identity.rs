//! What a save says of the engine that wrote it, by which another tells what it can use.

use std::sync::OnceLock;

use crate::engine::{Options, Shared};
use crate::model::Model;
use crate::runner::Runner;
use crate::weights::Tensor;

pub struct Identity {
    /// Equal only where the same model's pages are equal bit for bit.
    pub arithmetic: String,
    vocabulary: OnceLock<String>,
}

impl Identity {
    pub fn new(options: &Options, model: &Model, runner: &Runner) -> Self {
        let device = &runner.backend().info().arithmetic;
        let weights = options.quantize.map_or("as stored", |kind| kind.name());
        let conversion = if model.tensors.iter().any(Tensor::is_bf16_as_f16) { ", BF16 as F16" } else { "" };
        // LongRoPE's frequencies depend on the engine's context.
        let angles: Vec<f32> = runner.program.ropes.iter().flat_map(|rope| &rope.frequencies).copied().collect();
        let angles = blake3::hash(bytemuck::cast_slice(&angles)).to_string();
        let cache = &runner.sizes.cache;
        let arithmetic = format!(
            "{}; {device}; weights {weights}{conversion}; angles {angles:.16}; {:?} pages of {} bytes",
            env!("CARGO_PKG_VERSION"),
            cache.kv_type,
            cache.page_bytes
        );
        Self { arithmetic, vocabulary: OnceLock::new() }
    }

    /// It also covers what the model's files say about choosing tokens, which KV does not depend on.
    pub fn arithmetic_id(&self, model: &Model) -> String {
        let text = &model.text;
        let settings = format!("{}; {:?}; {:?}; {:?}", self.arithmetic, text.sampling, text.bans, text.end_tokens());
        format!("{:.16}", blake3::keyed_hash(&model.info.fingerprint, settings.as_bytes()).to_hex().as_str())
    }
}

impl Shared {
    pub(super) fn model_fingerprint(&self) -> String {
        blake3::Hash::from_bytes(self.info.model.fingerprint).to_string()
    }

    /// Equal where every token's id means the same. Ids that only pad the vocabulary do not count.
    pub(super) fn vocabulary_fingerprint(&self) -> &str {
        self.identity.vocabulary.get_or_init(|| {
            let mut spellings = Vec::new();
            for token in 0..self.info.vocabulary as u32 {
                let spelling = self.text.token_spelling(token);
                if !spelling.is_empty() {
                    spellings.extend([token, spelling.len() as u32].map(u32::to_le_bytes).as_flattened());
                    spellings.extend(spelling);
                }
            }
            blake3::hash(&spellings).to_string()
        })
    }
}
