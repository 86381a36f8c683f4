//! Granite 3 and 4: Llama with four multipliers, dense or with experts. Granite 4's Mamba layers are refused.

use serde_json::{Value, json};

use super::Family;
use crate::Result;
use crate::error::ensure;
use crate::model::Program;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::rope::{self, Source};
use crate::model::weights::{Container, Weights};

pub const FAMILY: Family = Family {
    name: "granite",
    model_types: &["granite", "granitemoe", "granitemoeshared"],
    gguf_architectures: &["granite", "granitemoe", "granitehybrid"],
    gguf_keys: &[
        ("embedding_scale", "embedding_multiplier"),
        ("attention.scale", "attention_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
        ("attention.head_count_kv", KV_HEADS),
        ("rope.scaling.finetuned", "has_rope"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_shared_feed_forward_length", SHARED_SIZE),
        // The converter writes these also for a model without Mamba layers.
        ("ssm.conv_kernel", "mamba_d_conv"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.group_count", "mamba_n_groups"),
        ("ssm.inner_size", "mamba_inner_size"),
        ("ssm.time_step_rank", "mamba_n_heads"),
    ],
    implements: &["num_local_experts"],
    defaults: || json!({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}),
    program: |config, weights| {
        let has_rope = config.get("has_rope").is_none() || config.flag("has_rope")?;
        program(config, weights, has_rope, "intermediate_size")
    },
};

/// A folder of Granite 4, whose dense block is the shared expert of a mixture that may have no others.
pub const FOUR: Family = Family {
    model_types: &["granitemoehybrid"],
    gguf_architectures: &[],
    program: |config, weights| {
        let has_rope = config.get("position_embedding_type").is_some_and(|kind| kind == "rope");
        program(config, weights, has_rope, SHARED_SIZE)
    },
    ..FAMILY
};

const KV_HEADS: &str = "num_key_value_heads";
const SHARED_SIZE: &str = "shared_intermediate_size";
/// What a folder calls a layer's tensors, and what other families call them.
const RENAMES: [(&str, &str); 8] = [
    ("shared_mlp.input_linear.weight", "mlp.gate_up_proj.weight"),
    ("shared_mlp.output_linear.weight", "mlp.down_proj.weight"),
    ("block_sparse_moe.router.layer.weight", "mlp.gate.weight"),
    ("block_sparse_moe.router.weight", "mlp.gate.weight"),
    ("block_sparse_moe.input_linear.weight", "mlp.experts.gate_up_proj"),
    ("block_sparse_moe.experts.gate_up_proj", "mlp.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "mlp.experts.down_proj"),
    ("block_sparse_moe.experts.down_proj", "mlp.experts.down_proj"),
];

fn program(config: &Config, weights: &mut Weights, has_rope: bool, dense_size: &'static str) -> Result<Program> {
    if weights.container == Container::Folder {
        weights.rename_endings(&RENAMES)?;
    }
    // With inputs in bf16, Granite 4.0 350M's log probabilities are off by 0.05 on a chat with a tool. Every kind of
    // product and every layer has a share in that.
    weights.holds_bf16_as_f16 = true;
    let mut decoder = Decoder::new(config, weights)?;
    for layer in 0..decoder.layer_count {
        refuse_mamba(config, layer)?;
    }
    decoder.block_scale = config.optional_positive("residual_multiplier")?.unwrap_or(1.0);
    decoder.logit_divisor = config.optional_positive("logits_scaling")?.unwrap_or(1.0);

    let heads = decoder.heads_named(&config.in_layer(KV_HEADS, 0), "head_dim", "v_head_dim")?;
    let rope = if has_rope { decoder.rope(Source::new(&rope::OBJECTS, heads.size))? } else { decoder.no_rope() };
    let plain = decoder.attention_with(heads, rope)?;
    // transformers and llama.cpp assume different scales.
    let usual_scale = if decoder.is_gguf { plain.query_scale } else { 1.0 };
    let query_scale = config.optional_positive("attention_multiplier")?.unwrap_or(usual_scale);
    let attention = Attention { query_scale, gguf_permutes: true, ..plain };
    let experts = FeedForward {
        size_setting: Some("intermediate_size"),
        ..FeedForward::plain(decoder.activation("hidden_act")?)
    };
    let dense = FeedForward { size_setting: Some(dense_size), is_fused: !decoder.is_gguf, ..experts };

    let table = decoder.embed(config.optional_positive("embedding_multiplier")?.unwrap_or(1.0))?;
    for layer in 0..decoder.layer_count {
        decoder.attention(layer, attention)?;
        if !decoder.has_experts(layer) {
            decoder.feed_forward(layer, dense)?;
        } else if config.nonzero(SHARED_SIZE)?.is_some() {
            let sizes = decoder.expert_sizes_named("num_experts_per_tok", "intermediate_size")?;
            decoder.experts_with_shared(layer, FeedForward { size_setting: Some(SHARED_SIZE), ..dense }, sizes)?;
        } else {
            decoder.experts(layer, experts, true)?;
        }
    }
    decoder.finish(table)
}

/// A folder lists each layer's type, and GGUF gives a Mamba layer no key and value heads.
fn refuse_mamba(config: &Config, layer: usize) -> Result<()> {
    let kind = config.get("layer_types").map_or(Some("attention"), |types| types[layer].as_str());
    let has_no_heads = config.get(&config.in_layer(KV_HEADS, layer)).and_then(Value::as_u64) == Some(0);
    ensure!(
        !has_no_heads && !matches!(kind, Some("mamba" | "linear_attention")),
        Unsupported,
        "layer {layer} is a Mamba layer, which is not supported; take a Granite without \"-h-\" in its name"
    );
    match kind {
        Some("attention" | "full_attention") => Ok(()),
        _ => Err(config.unsupported("layer_types", "attention for each layer")),
    }
}
