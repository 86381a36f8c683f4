//! Qwen3.5: gated DeltaNet in most layers, and gated attention with a partial rotation in the others.
//! Its mixtures of experts have a shared expert.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::model::Program;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::weights::{Name, Weights};

pub const FAMILY: Family = Family {
    name: "qwen3_5",
    model_types: &["qwen3_5", "qwen3_5_text"],
    gguf_architectures: &["qwen35"],
    gguf_keys: &[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.inner_size", "linear_value_dim"),
        ("full_attention_interval", "full_attention_interval"),
        ("attention.recurrent_layers", "recurrent_layers"),
        ("rope.dimension_sections", "mrope_section"),
        ("nextn_predict_layers", "draft_layers"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ],
    implements: &["partial_rotary_factor"],
    defaults: || {
        json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "full_attention_interval": 4,
        })
    },
    program: |config, weights| program(config, weights, false),
};

pub const MOE: Family = Family {
    name: "qwen3_5_moe",
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    gguf_architectures: &["qwen35moe"],
    implements: &["partial_rotary_factor", "num_local_experts"],
    defaults: || {
        let mut defaults = (FAMILY.defaults)();
        defaults["num_key_value_heads"] = 2.into();
        defaults["num_experts"] = 256.into();
        defaults["num_experts_per_tok"] = 8.into();
        defaults["moe_intermediate_size"] = 512.into();
        defaults["shared_expert_intermediate_size"] = 512.into();
        defaults
    },
    program: |config, weights| program(config, weights, true),
    ..FAMILY
};

const FEED_FORWARD_NORM: Name = Name::new("post_attention_layernorm", "post_attention_norm");

fn program(config: &Config, weights: &mut Weights, has_experts: bool) -> Result<Program> {
    config.require("attention_bias", &json!(false))?;
    config.require("attn_output_gate", &json!(true))?;
    config.require("hidden_act", &json!("silu"))?;
    let mut decoder = Decoder::new(config, weights)?;
    // GGUF has the norms' offset already added, and counts the layers that only draft further tokens.
    decoder.norm_offset = if decoder.is_gguf { 0.0 } else { 1.0 };
    for _ in 0..config.count_from_zero("draft_layers", decoder.layer_count - 1)? {
        decoder.layer_count -= 1;
        decoder.weights.discard_layer(decoder.layer_count);
    }
    let attention = Attention { has_head_norms: true, is_gated: true, ..decoder.plain_attention(true)? };
    let shape = decoder.delta_shape()?;
    let feed_forward = FeedForward { norm: FEED_FORWARD_NORM, ..FeedForward::plain(decoder.activation("hidden_act")?) };
    let pattern = if config.get("recurrent_layers").is_some() { "recurrent_layers" } else { "full_attention_interval" };

    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        if config.is_of_type_or_pattern(layer, "linear_attention", pattern)? {
            decoder.delta_net(layer, shape)?;
        } else {
            decoder.attention(layer, attention)?;
        }
        if has_experts {
            decoder.experts_with_gated_shared(layer, feed_forward)?;
        } else {
            decoder.feed_forward(layer, feed_forward)?;
        }
    }
    decoder.finish(table)
}
