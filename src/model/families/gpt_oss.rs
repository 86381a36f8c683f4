//! gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped gate.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::weights::{Name, Weights};
use crate::model::{Activation, Program};

pub const FAMILY: Family = Family {
    name: "gpt_oss",
    model_types: &["gpt_oss"],
    gguf_architectures: &["gpt-oss"],
    gguf_keys: &[("expert_used_count", "num_experts_per_tok"), ("expert_feed_forward_length", "moe_intermediate_size")],
    implements: &["num_local_experts", "quantization_config"],
    defaults: || {
        json!({
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072,
            "rope_theta": 150_000,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
            },
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": true,
            "sliding_window": 128,
            "sliding_window_pattern": 2,
            "num_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        })
    },
    program,
};

const FEED_FORWARD_NORM: Name = Name::new("post_attention_layernorm", "post_attention_norm");

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    weights.renames = &[("mlp.gate", "mlp.router")];
    let mut decoder = Decoder::new(config, weights)?;
    let full = Attention { has_sinks: true, ..decoder.plain_attention(false)? };
    let windowed = Attention { kind: decoder.window()?, ..full };
    let hidden_name = if decoder.is_gguf { "moe_intermediate_size" } else { "intermediate_size" };
    let sizes = decoder.expert_sizes_named("num_experts_per_tok", hidden_name)?;
    // As in transformers, `hidden_act` has no effect.
    let feed_forward = FeedForward { norm: FEED_FORWARD_NORM, ..FeedForward::plain(Activation::Silu) };
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        let has_window = config.is_of_type_or_pattern(layer, "sliding_attention", "sliding_window_pattern")?;
        decoder.attention(layer, if has_window { windowed } else { full })?;
        decoder.clamped_experts(layer, feed_forward, sizes)?;
    }
    decoder.finish(table)
}
