//! Gemma 3: windowed and full layers, each kind with its own rotation, and a norm on both sides of each block.

use serde_json::{Value, json};

use super::Family;
use crate::Result;
use crate::model::config::Config;
use crate::model::decoder::{Attention, Decoder, FeedForward};
use crate::model::rope::Source;
use crate::model::weights::{Name, Weights};
use crate::model::{CacheKind, Program};

pub const FAMILY: Family = Family {
    name: "gemma3",
    model_types: &["gemma3", "gemma3_text"],
    gguf_architectures: &["gemma3"],
    gguf_keys: &[],
    implements: &[],
    defaults: || {
        json!({
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        })
    },
    program,
};

pub const POST_ATTENTION_NORM: Name = Name::new("post_attention_layernorm", "post_attention_norm");
const FEED_FORWARD_NORM: Name = Name::new("pre_feedforward_layernorm", "ffn_norm");
const POST_FEED_FORWARD_NORM: Name = Name::new("post_feedforward_layernorm", "post_ffw_norm");
const LAYERS_OF_27B: usize = 62;

fn program(config: &Config, weights: &mut Weights) -> Result<Program> {
    let mut decoder = Decoder::new(config, weights)?;
    let heads = decoder.heads()?;
    // GGUF has the norms' offset already added, and no key for the query scale: its readers know the one exception.
    decoder.norm_offset = if decoder.is_gguf { 0.0 } else { 1.0 };
    let query_scalar = if !decoder.is_gguf {
        config.positive("query_pre_attn_scalar")?
    } else if decoder.layer_count == LAYERS_OF_27B {
        decoder.width as f32 / heads.query as f32
    } else {
        heads.size as f32
    };
    let rope = decoder.rope(Source::new(&["rope_parameters.full_attention", "rope_scaling"], heads.size))?;
    let full = Attention {
        query_scale: query_scalar.sqrt().recip(),
        has_head_norms: true,
        post_norm: Some(POST_ATTENTION_NORM),
        ..decoder.attention_with(heads, rope)?
    };
    let local =
        Source { theta: "rope_local_base_freq", ..Source::new(&["rope_parameters.sliding_attention"], heads.size) };
    let windowed = Attention { kind: decoder.window()?, rope: decoder.rope(local)?, ..full };
    // Scaling is given for each kind of layer, and in one spelling.
    if config.get("rope_parameters").is_some() {
        config.require("rope_parameters.rope_type", &Value::Null)?;
        config.require("rope_scaling", &Value::Null)?;
    }
    let feed_forward = feed_forward(&decoder)?;

    let table = decoder.embed((decoder.width as f32).sqrt())?;
    for layer in 0..decoder.layer_count {
        let has_window = windowed.kind != CacheKind::Full && is_windowed(config, layer)?;
        decoder.attention(layer, if has_window { windowed } else { full })?;
        decoder.feed_forward(layer, feed_forward)?;
    }
    decoder.finish(table)
}

pub fn feed_forward(decoder: &Decoder) -> Result<FeedForward> {
    let plain = FeedForward::plain(decoder.activation("hidden_activation")?);
    Ok(FeedForward { norm: FEED_FORWARD_NORM, post_norm: Some(POST_FEED_FORWARD_NORM), ..plain })
}

pub fn is_windowed(config: &Config, layer: usize) -> Result<bool> {
    config.is_of_type_or_pattern(layer, "sliding_attention", "sliding_window_pattern")
}
