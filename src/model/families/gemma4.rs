//! Gemma 4: Gemma 3's blocks, with larger heads in the full layers, late layers that share earlier ones' keys and
//! values, an input of its own for each layer, and a cap on the logits. It may have experts beside each dense block.

use serde_json::{Value, json};

use super::{Family, gemma3};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward, KEY, VALUE};
use crate::model::rope::Source;
use crate::model::weights::{Name, Weights};
use crate::model::{CacheKind, Heads, Program};

pub const FAMILY: Family = Family {
    name: "gemma4",
    model_types: &["gemma4", "gemma4_text"],
    gguf_architectures: &["gemma4"],
    gguf_keys: &[
        ("feed_forward_length", "intermediate_size"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("attention.head_count_kv", "num_key_value_heads"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("attention.key_length", "global_head_dim"),
        ("attention.value_length", "global_v_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.value_length_swa", "v_head_dim"),
        ("rope.dimension_count_swa", "local_rotary_dim"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_used_count", "top_k_experts"),
    ],
    implements: &["final_logit_softcapping", "use_bidirectional_attention", "per_layer_config", "num_local_experts"],
    defaults: || {
        json!({
            "vocab_size": 262_144,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 30,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "global_head_dim": 512,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
            "hidden_size_per_layer_input": 256,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        })
    },
    program,
};

/// The same text model in checkpoints that have no towers for images and sound.
pub const UNIFIED: Family = Family {
    model_types: &["gemma4_unified", "gemma4_unified_text"],
    gguf_architectures: &[],
    defaults: || {
        let mut defaults = (FAMILY.defaults)();
        defaults["hidden_size_per_layer_input"] = 0.into();
        defaults["sliding_window"] = 1024.into();
        defaults["max_position_embeddings"] = 262_144.into();
        defaults
    },
    ..FAMILY
};

const LAYER_SCALE: Name = Name::whole("layer_scalar", "layer_output_scale.weight");
const RENAMES: [(&str, &str); 2] = [("mlp.gate", "router.proj"), ("mlp.experts", "experts")];

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    weights.renames = &RENAMES;
    // Only an image's tokens then see one another.
    config.require("use_bidirectional_attention", &json!("vision"))?;
    let mut decoder = Decoder::new(config, weights)?;
    let count = decoder.layer_count;
    let first_sharing = count - config.count_from_zero("num_kv_shared_layers", count)?;
    let has_experts = if decoder.is_gguf { decoder.has_experts(0) } else { config.flag("enable_moe_block")? };
    if !has_experts {
        config.require("num_local_experts", &json!(0))?;
    }
    let experts =
        has_experts.then(|| decoder.expert_sizes_named("top_k_experts", "moe_intermediate_size")).transpose()?;
    let feed_forward = gemma3::feed_forward(&decoder)?;
    let table = decoder.embed((decoder.width as f32).sqrt())?;
    let input_size = decoder.layer_inputs(table)?;

    // Full, then windowed. The last layer is always full, and GGUF's divisors go to the rotation that is read first.
    let mut kinds = [Some(attention(config, &mut decoder, count - 1, false)?), None];
    let mut last_storing = [None; 2];
    for layer in 0..count {
        let is_windowed = layer + 1 < count && gemma3::is_windowed(config, layer)?;
        let index = usize::from(is_windowed);
        let mut attention = kinds[index].map_or_else(|| attention(config, &mut decoder, layer, true), Ok)?;
        kinds[index] = Some(attention);
        let are_alike = heads(config, &decoder, layer, is_windowed)? == attention.heads;
        ensure!(
            are_alike,
            Unsupported,
            "layer {layer} has other heads than the rest of its kind, which is not supported"
        );
        let has = |name: Name| decoder.weights.has(name.in_layer(layer));
        attention.values_are_keys =
            !is_windowed && if decoder.is_gguf { has(KEY) && !has(VALUE) } else { config.flag("attention_k_eq_v")? };
        if layer < first_sharing {
            last_storing[index] = Some(layer);
        } else {
            let missing =
                || error!(BadFile, "layer {layer} shares keys and values, but no layer of its kind stores any");
            attention.kind = CacheKind::SharedWith { layer: last_storing[index].ok_or_else(missing)? };
        }
        decoder.attention(layer, attention)?;

        let is_wide = layer >= first_sharing && config.flag("use_double_wide_mlp")?;
        let dense = FeedForward { widening: 1 + usize::from(is_wide), ..feed_forward };
        match experts {
            Some(sizes) => decoder.experts_beside_dense(layer, dense, sizes)?,
            None => decoder.feed_forward(layer, dense)?,
        }
        if input_size > 0 {
            decoder.add_layer_input(layer, input_size, feed_forward.activation)?;
        }
        let factor = decoder.weights.all_values(LAYER_SCALE.in_layer(layer), &[1])?[0];
        decoder.scale(factor);
    }
    decoder.finish(table)
}

fn attention(config: &Config, decoder: &mut Decoder, layer: usize, is_windowed: bool) -> Result<Attention> {
    let heads = heads(config, decoder, layer, is_windowed)?;
    let (object, theta, size) = match is_windowed {
        true => ("rope_parameters.sliding_attention", "rope_local_base_freq", "local_rotary_dim"),
        false => ("rope_parameters.full_attention", "rope_theta", "rotary_dim"),
    };
    let objects = [if decoder.is_gguf { "rope_scaling" } else { object }];
    if decoder.is_gguf {
        config.require("rope_scaling", &Value::Null)?;
    }
    let rope = decoder.rope(Source { theta, size, ..Source::new(&objects, heads.size) })?;
    Ok(Attention {
        kind: if is_windowed { decoder.window()? } else { CacheKind::Full },
        query_scale: 1.0,
        has_head_norms: true,
        has_value_norm: true,
        post_norm: Some(gemma3::POST_ATTENTION_NORM),
        ..decoder.attention_with(heads, rope)?
    })
}

/// New configs list what differs in each layer; older ones, and GGUF, give it for all full layers.
fn heads(config: &Config, decoder: &Decoder, layer: usize, is_windowed: bool) -> Result<Heads> {
    let mut kv_heads_setting = config.in_layer("num_key_value_heads", layer);
    let mut head_size_setting = String::from("head_dim");
    let mut value_size_setting = "v_head_dim";
    if let Some(layers) = config.get("per_layer_config") {
        let layers = layers.as_object().ok_or_else(|| config.invalid("per_layer_config", "an object"))?;
        for (key, changes) in layers.iter().filter(|(key, _)| key.parse() == Ok(layer)) {
            for setting in changes.as_object().into_iter().flat_map(|changes| changes.keys()) {
                let name = format!("per_layer_config.{key}.{setting}");
                match setting.as_str() {
                    "num_key_value_heads" => kv_heads_setting = name,
                    "head_dim" => head_size_setting = name,
                    _ => config.require(&name, &Value::Null)?,
                }
            }
        }
    } else if !is_windowed {
        head_size_setting = "global_head_dim".into();
        value_size_setting = "global_v_head_dim";
        if config.flag("attention_k_eq_v")? && config.get("num_global_key_value_heads").is_some() {
            kv_heads_setting = "num_global_key_value_heads".into();
        }
    }
    decoder.heads_named(&kv_heads_setting, &head_size_setting, value_size_setting)
}
