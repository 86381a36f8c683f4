//! LFM2 and 2.5: short convolutions in most layers, and attention with head norms in the others. Its mixtures of experts
//! start with a few dense layers.

use serde_json::{Value, json};

use super::Family;
use crate::Result;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward, MAX_WIDTH};
use crate::model::rope::{self, Source};
use crate::model::weights::Weights;
use crate::model::{Activation, Program};

pub const FAMILY: Family = Family {
    name: "lfm2",
    model_types: &["lfm2"],
    gguf_architectures: &["lfm2"],
    gguf_keys: &[
        ("attention.head_count_kv", KV_HEADS),
        ("attention.layer_norm_rms_epsilon", "norm_eps"),
        ("shortconv.l_cache", "conv_L_cache"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_gating_func", "expert_gating_func"),
        ("leading_dense_block_count", "num_dense_layers"),
    ],
    implements: &[],
    defaults: || {
        json!({
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "max_position_embeddings": 128_000,
            "num_key_value_heads": 8,
            "tie_word_embeddings": true,
            "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": true,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "num_dense_layers": 2,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1792,
            "use_expert_bias": true,
            "norm_topk_prob": true,
            "routed_scaling_factor": 1.0,
        })
    },
    program: |config, weights| program(config, weights, false),
};

pub const MOE: Family = Family {
    name: "lfm2_moe",
    model_types: &["lfm2_moe"],
    gguf_architectures: &["lfm2moe"],
    implements: &["num_local_experts"],
    program: |config, weights| program(config, weights, true),
    ..FAMILY
};

const KV_HEADS: &str = "num_key_value_heads";
/// GGUF's number for weights that are the sigmoid of the scores.
const SIGMOID_GATING: u32 = 2;
const RENAMES: [(&str, &str); 14] = [
    ("norm", "embedding_norm"),
    ("output_norm", "token_embd_norm"),
    ("input_layernorm", "operator_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.o_proj", "self_attn.out_proj"),
    ("self_attn.q_norm", "self_attn.q_layernorm"),
    ("self_attn.k_norm", "self_attn.k_layernorm"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.down_proj", "feed_forward.w2"),
    ("mlp.up_proj", "feed_forward.w3"),
    ("mlp", "feed_forward"),
    // In an expert.
    ("gate_proj", "w1"),
    ("down_proj", "w2"),
    ("up_proj", "w3"),
];

fn program(config: &Config, weights: &mut Weights, has_experts: bool) -> Result<Program> {
    config.require("conv_bias", &json!(false))?;
    config.require("sliding_window", &Value::Null)?;
    config.require("expert_gating_func", &json!(SIGMOID_GATING))?;
    weights.renames = &RENAMES;
    let mut decoder = Decoder::new(config, weights)?;
    decoder.epsilon_name = "norm_eps";
    let count = decoder.layer_count;
    let dense_layers = if has_experts { config.count_from_zero("num_dense_layers", count)? } else { count };
    let hidden = if decoder.is_gguf || has_experts { None } else { Some(dense_hidden_size(config)?) };
    let feed_forward = FeedForward { hidden, ..FeedForward::plain(Activation::Silu) };

    let table = decoder.embed(1.0)?;
    let mut shared_rope = None;
    for layer in 0..count {
        if is_convolution(config, layer)? {
            decoder.convolution(layer)?;
        } else {
            let heads = decoder.heads_named(&config.in_layer(KV_HEADS, layer), "head_dim", "v_head_dim")?;
            let rope = shared_rope.map_or_else(|| decoder.rope(Source::new(&rope::OBJECTS, heads.size)), Ok)?;
            shared_rope = Some(rope);
            decoder.attention(layer, Attention { has_head_norms: true, ..decoder.attention_with(heads, rope)? })?;
        }
        if layer < dense_layers {
            decoder.feed_forward(layer, feed_forward)?;
        } else {
            decoder.sigmoid_experts(layer, feed_forward)?;
        }
    }
    decoder.finish(table)
}

/// Older configs list the attention layers, and GGUF gives the others no heads.
fn is_convolution(config: &Config, layer: usize) -> Result<bool> {
    if let Some(is_convolution) = config.is_of_type(layer, "conv")? {
        return Ok(is_convolution);
    }
    match config.get("full_attn_idxs") {
        Some(Value::Array(attending)) => Ok(!attending.contains(&layer.into())),
        Some(_) => Err(config.invalid("full_attn_idxs", "a list of layers")),
        None => Ok(config.get(&config.in_layer(KV_HEADS, layer)).is_some_and(|heads| heads == 0)),
    }
}

/// A config gives the size that a block without a gate would have.
fn dense_hidden_size(config: &Config) -> Result<usize> {
    let name = if config.get("block_ff_dim").is_some() { "block_ff_dim" } else { "intermediate_size" };
    let size = config.count(name, MAX_WIDTH)?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(size);
    }
    let mut size = 2 * size / 3;
    if let Some(multiplier) = config.get("block_ffn_dim_multiplier").and_then(Value::as_f64) {
        let multiplied = (multiplier * size as f64).min(MAX_WIDTH as f64) as usize;
        size = multiplied.next_multiple_of(config.count("block_multiple_of", MAX_WIDTH)?);
    }
    if size == 0 { Err(config.invalid(name, "large enough to leave a hidden size")) } else { Ok(size) }
}
