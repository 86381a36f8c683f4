//! Mistral: Llama with a sliding window in every layer. Most of its GGUF files call themselves Llama.

use serde_json::{Value, json};

use super::{Family, llama};

pub const FAMILY: Family = Family {
    name: "mistral",
    model_types: &["mistral", "mistral3"],
    gguf_architectures: &["mistral3"],
    gguf_keys: &[],
    implements: &[],
    defaults: || {
        json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        })
    },
    program: |config, weights| {
        config.require("layer_types", &Value::Null)?;
        llama::program(config, weights, true)
    },
};
