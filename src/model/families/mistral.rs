//! Mistral: Llama with a sliding window, in every layer or in those that the config lists. Ministral 3's queries also
//! grow with their position. Most GGUF files of the earlier models call themselves Llama.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::model::Program;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::rope::{self, Source};
use crate::model::weights::Weights;

pub const FAMILY: Family = Family {
    name: "mistral",
    model_types: &["mistral", "ministral"],
    gguf_architectures: &["mistral3"],
    gguf_keys: &[("attention.temperature_scale", "query_growth_rate")],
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
    program,
};

/// The same family with other defaults.
pub const MINISTRAL3: Family = Family {
    model_types: &["ministral3"],
    gguf_architectures: &[],
    defaults: || {
        json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 262_144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_theta": 1e4,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16,
                "original_max_position_embeddings": 16_384,
                "mscale": 1,
                "mscale_all_dim": 1,
                "llama_4_scaling_beta": 0.1,
            },
        })
    },
    ..FAMILY
};

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    let mut decoder = Decoder::new(config, weights)?;
    let heads = decoder.heads()?;
    let rope = decoder.rope(Source { may_grow_queries: true, ..Source::new(&rope::OBJECTS, heads.size) })?;
    let full = Attention { gguf_permutes: true, ..decoder.attention_with(heads, rope)? };
    let windowed = Attention { kind: decoder.window()?, ..full };
    let feed_forward = FeedForward::plain(decoder.activation("hidden_act")?);
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        let has_window = config.is_of_type(layer, "sliding_attention")?.unwrap_or(true);
        decoder.attention(layer, if has_window { windowed } else { full })?;
        decoder.feed_forward(layer, feed_forward)?;
    }
    decoder.finish(table)
}
