//! Qwen3.5: gated DeltaNet in most layers, and gated attention with a partial rotation in the others.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::error::ensure;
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
    program,
};

const FEED_FORWARD_NORM: Name = Name::new("post_attention_layernorm", "post_attention_norm");

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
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
        decoder.feed_forward(layer, feed_forward)?;
    }
    let program = decoder.finish(table)?;
    ensure!(!program.layers.is_empty(), Unsupported, "a model without any full_attention layer is not supported");
    Ok(program)
}
