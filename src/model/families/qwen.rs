//! Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 has norms on heads instead, and may have experts.

use serde_json::{Value, json};

use super::Family;
use crate::Result;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward, MAX_LAYERS};
use crate::model::weights::Weights;
use crate::model::{CacheKind, Program};

pub const QWEN2: Family = Family {
    name: "qwen2",
    model_types: &["qwen2"],
    gguf_architectures: &["qwen2"],
    gguf_keys: &[],
    implements: &[],
    defaults: || defaults(json!({"max_window_layers": 28})),
    program: |config, weights| program(config, weights, Variant::Two),
};

pub const QWEN3: Family = Family {
    name: "qwen3",
    model_types: &["qwen3"],
    gguf_architectures: &["qwen3"],
    defaults: || defaults(json!({"max_window_layers": 28, "head_dim": 128})),
    program: |config, weights| program(config, weights, Variant::Three),
    ..QWEN2
};

pub const QWEN3_MOE: Family = Family {
    name: "qwen3_moe",
    model_types: &["qwen3_moe"],
    gguf_architectures: &["qwen3moe"],
    gguf_keys: &[("expert_used_count", "num_experts_per_tok"), ("expert_feed_forward_length", "moe_intermediate_size")],
    implements: &["num_local_experts"],
    defaults: || {
        defaults(
            json!({"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}),
        )
    },
    program: |config, weights| program(config, weights, Variant::Experts),
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Variant {
    Two,
    Three,
    Experts,
}

fn defaults(own: Value) -> Value {
    let common = json!({
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    });
    [common, own].iter().filter_map(Value::as_object).flatten().map(|(name, value)| (name, value.clone())).collect()
}

fn program(config: &Config, weights: &mut Weights, variant: Variant) -> Result<Program> {
    let mut decoder = Decoder::new(config, weights)?;
    let plain = decoder.plain_attention(false)?;
    let full = match variant {
        Variant::Two => Attention { has_biases: true, ..plain },
        Variant::Three | Variant::Experts => Attention { has_head_norms: true, ..plain },
    };
    let window = if config.flag("use_sliding_window")? { decoder.window()? } else { CacheKind::Full };
    let feed_forward = FeedForward::plain(decoder.activation("hidden_act")?);
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        let has_window = window != CacheKind::Full && (variant == Variant::Experts || is_windowed(config, layer)?);
        decoder.attention(layer, if has_window { Attention { kind: window, ..full } } else { full })?;
        if variant == Variant::Experts && decoder.has_experts(layer) {
            // GGUF has no key for it, and every released model renormalizes.
            decoder.experts(layer, feed_forward, decoder.is_gguf || config.flag("norm_topk_prob")?)?;
        } else {
            decoder.feed_forward(layer, feed_forward)?;
        }
    }
    decoder.finish(table)
}

fn is_windowed(config: &Config, layer: usize) -> Result<bool> {
    let by_depth = || Ok(layer >= config.count_from_zero("max_window_layers", MAX_LAYERS)?);
    config.is_of_type(layer, "sliding_attention")?.map_or_else(by_depth, Ok)
}
