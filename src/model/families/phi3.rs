//! Phi-3, and Phi-4, which has its shape: fused tensors, LongRoPE, and a rotation that may cover a part of each head.

use serde_json::json;

use super::Family;
use crate::Result;
use crate::model::Program;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::weights::Weights;

pub const FAMILY: Family = Family {
    name: "phi3",
    model_types: &["phi3"],
    gguf_architectures: &["phi3"],
    gguf_keys: &[],
    implements: &["partial_rotary_factor"],
    defaults: || {
        json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
        })
    },
    program,
};

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    let mut decoder = Decoder::new(config, weights)?;
    let attention = Attention { kind: decoder.window()?, ..decoder.plain_attention(true)? };
    let feed_forward = FeedForward { is_fused: true, ..FeedForward::plain(decoder.activation("hidden_act")?) };
    let table = decoder.embed(1.0)?;
    for layer in 0..decoder.layer_count {
        decoder.attention(layer, attention)?;
        decoder.feed_forward(layer, feed_forward)?;
    }
    decoder.finish(table)
}
