//! SmolLM3: Llama in which some layers, usually every fourth, have no rotation.

use serde_json::{Value, json};

use super::Family;
use crate::Result;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward, MAX_LAYERS};
use crate::model::weights::Weights;
use crate::model::{CacheKind, Program};

/// Despite its name, it is 1 for each layer that has the rotation.
const ROTATED_LAYERS: &str = "no_rope_layers";

pub const FAMILY: Family = Family {
    name: "smollm3",
    model_types: &["smollm3"],
    gguf_architectures: &["smollm3"],
    gguf_keys: &[("attention.rope_pattern", ROTATED_LAYERS)],
    implements: &[],
    defaults: || {
        json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 2e6,
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": true,
            "no_rope_layer_interval": 4,
        })
    },
    program,
};

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    let mut decoder = Decoder::new(config, weights)?;
    let plain = Attention { gguf_permutes: true, ..decoder.plain_attention(false)? };
    let no_rope = decoder.no_rope();
    let feed_forward = FeedForward::plain(decoder.activation("hidden_act")?);
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        let is_rotated = is_rotated(config, layer)?;
        let has_window = match config.is_of_type(layer, "sliding_attention")? {
            Some(has_window) => has_window,
            None => !is_rotated && config.flag("use_sliding_window")?,
        };
        let rope = if is_rotated { plain.rope } else { no_rope };
        let kind = if has_window { decoder.window()? } else { CacheKind::Full };
        decoder.attention(layer, Attention { rope, kind, ..plain })?;
        decoder.feed_forward(layer, feed_forward)?;
    }
    decoder.finish(table)
}

fn is_rotated(config: &Config, layer: usize) -> Result<bool> {
    match config.get(ROTATED_LAYERS).map(|layers| &layers[layer]) {
        None => Ok(!(layer + 1).is_multiple_of(config.count("no_rope_layer_interval", MAX_LAYERS)?)),
        Some(Value::Bool(flag)) => Ok(*flag),
        Some(Value::Number(number)) => Ok(number.as_f64() != Some(0.0)),
        Some(_) => Err(config.invalid(ROTATED_LAYERS, "a list with 0 or 1 for each layer")),
    }
}
