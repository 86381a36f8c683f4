//! Llama 2 and 3, and the many models of their shape, such as SmolLM2.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::model::Program;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::weights::Weights;

pub const FAMILY: Family = Family {
    name: "llama",
    model_types: &["llama"],
    gguf_architectures: &["llama"],
    gguf_keys: &[],
    implements: &[],
    defaults: || json!({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}),
    program,
};

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    config.require("sliding_window", &json!(0))?;
    let mut decoder = Decoder::new(config, weights)?;
    let attention = Attention { gguf_permutes: true, ..decoder.plain_attention(false)? };
    let feed_forward = FeedForward::plain(decoder.activation("hidden_act")?);
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        decoder.attention(layer, attention)?;
        decoder.feed_forward(layer, feed_forward)?;
    }
    decoder.finish(table)
}
