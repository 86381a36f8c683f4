//! Translates an architecture's GGUF keys to a [`Config`]. A key that is listed neither here nor by its family is refused.

use serde_json::{Value as Json, json};

use super::reader::{Header, Value};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::config::Config;
use crate::model::decoder::{EMBEDDING, FUSED_QKV, MAX_LAYERS, QUERY};
use crate::model::families;
use crate::model::purpose::POOLING;
use crate::model::weights::{Container, Weights};

/// Each key, less the architecture's name, with the setting that it is.
const SETTINGS: [(&str, &str); 21] = [
    ("pooling_type", POOLING),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.value_length", "v_head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attention.causal", "is_causal"),
    ("rope.dimension_count", "rotary_dim"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.attn_factor", "rope_magnitude"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_local_experts"),
];
const SCALING_TYPE: &str = "rope.scaling.type";
/// The present spelling and an older one.
const SCALING_FACTORS: [&str; 2] = ["rope.scaling.factor", "rope.scale_linear"];
/// Keys that do not bear on the arithmetic, or only together with another.
const INFORMATIVE: [&str; 6] = [
    "vocab_size",
    "expert_used_count",
    // A shared expert is refused by its tensors.
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    // The converter also fills it from `attn_factor`, which transformers ignores; llama.cpp ignores the key.
    "rope.scaling.yarn_attn_factor",
    "classifier.output_labels",
];
/// How the keys begin that describe the other parts of a multimodal model.
const OTHER_PARTS: [&str; 2] = ["vision.", "mm."];
/// Keys that are fields of `rope_scaling` under YaRN.
const YARN: [(&str, &str); 4] = [
    ("rope.scaling.yarn_log_multiplier", "mscale_all_dim"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

pub fn read(header: &Header, architecture: &str, weights: &Weights) -> Result<Config> {
    let full_key = |key: &str| format!("{architecture}.{key}");
    let mut config = Config::default();
    let own_keys = families::find(Container::Gguf, architecture)?.gguf_keys;
    let settings = || own_keys.iter().chain(&SETTINGS);
    for (key, setting) in settings() {
        config.spell(setting, full_key(key));
    }
    // Unlike in config.json, a missing window means none.
    config.set("sliding_window", Json::Null);
    config.set("tie_word_embeddings", true);
    config.set("attention_bias", [QUERY, FUSED_QKV].iter().any(|name| weights.has(name.in_layer(0).bias())));
    config.set("vocab_size", weights.rows(EMBEDDING));
    config.spell("vocab_size", "the length of tensor token_embd.weight".to_owned());
    if let Some(mut scaling) = rope_scaling(header, full_key)? {
        // The released gpt-oss files are older than this key, and the model was trained without truncating.
        if architecture == "gpt-oss" && scaling["truncate"].is_null() {
            scaling["truncate"] = false.into();
        }
        config.set("rope_scaling", scaling);
    }

    let prefix = full_key("");
    for (key, &value) in header.keys.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value))) {
        let Some(&(_, setting)) = settings().find(|(known, _)| *known == key) else {
            let is_known = key == SCALING_TYPE || SCALING_FACTORS.contains(&key) || INFORMATIVE.contains(&key);
            let is_known = is_known || YARN.iter().any(|(known, _)| *known == key);
            let is_known = is_known || OTHER_PARTS.iter().any(|part| key.starts_with(part));
            ensure!(is_known, Unsupported, "key {prefix}{key} is not supported");
            continue;
        };
        let may_be_list = own_keys.iter().any(|(own, _)| *own == key);
        let converted = match value {
            Value::Integer(0) if setting == "sliding_window" => continue,
            Value::Array(items) if may_be_list && items.len() <= MAX_LAYERS => items.map(scalar).collect(),
            Value::Array(_) => {
                return Err(error!(Unsupported, "key {prefix}{key} differs by layer, which is not supported"));
            }
            _ => scalar(value),
        };
        config.set(setting, converted.ok_or_else(|| error!(BadFile, "key {prefix}{key} is not a finite number"))?);
    }
    Ok(config)
}

fn scalar(value: Value) -> Option<Json> {
    match value {
        Value::Integer(number) => Some(i64::try_from(number).unwrap_or(i64::MAX).into()),
        Value::Float(number) if number.is_finite() => Some(number.into()),
        Value::Bool(flag) => Some(flag.into()),
        _ => None,
    }
}

fn rope_scaling(header: &Header, full_key: impl Fn(&str) -> String) -> Result<Option<Json>> {
    let [factor, old_factor] = SCALING_FACTORS.map(|key| header.optional(&full_key(key), Value::float));
    let factor = factor?.or(old_factor?).filter(|&factor| factor != 0.0);
    let key = full_key(SCALING_TYPE);
    match header.optional(&key, Value::string)?.unwrap_or("linear") {
        // LongRoPE is in tensors.
        "none" | "longrope" => Ok(None),
        "yarn" => {
            let mut scaling = json!({"rope_type": "yarn", "factor": factor});
            for (key, field) in YARN {
                scaling[field] = header.optional(&full_key(key), scalar)?.into();
            }
            if !scaling["mscale_all_dim"].is_null() {
                // GGUF has no key for it, and llama.cpp assumes this.
                scaling["mscale"] = 1.into();
            }
            Ok(Some(scaling))
        }
        "linear" => Ok(factor.map(|factor| json!({"rope_type": "linear", "factor": factor}))),
        other => Err(error!(
            Unsupported,
            "{key} is \"{other:.40}\", which is not supported; supported: none, linear, yarn, longrope"
        )),
    }
}
