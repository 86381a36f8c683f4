//! BERT, RoBERTa and XLM-RoBERTa, as embedding models and as cross-encoder rerankers.

use std::sync::Arc;

use serde_json::json;

use super::Family;
use crate::Result;
use crate::error::ensure;
use crate::model::config::Config;
use crate::model::decoder::MAX_LAYERS;
use crate::model::weights::{Container, Name, Weights};
use crate::model::{
    Classifier, EncoderOp, Heads, MAX_ENCODER_HEAD_SIZE, Matrix, Norm, Op, Program, ProjectInput, RankingHead, Vector,
};
use crate::text::MAX_TOKENS;
use crate::weights::RowOrder;

/// GGUF calls all three `bert`.
pub const BERT: Family = Family {
    name: "bert",
    model_types: &["bert"],
    gguf_architectures: &["bert"],
    gguf_keys: &[("attention.layer_norm_epsilon", "layer_norm_eps")],
    implements: &["is_causal"],
    defaults: || json!({"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}),
    program: |config, weights| program(config, weights, 0),
};

pub const ROBERTA: Family = Family {
    name: "roberta",
    model_types: &["xlm-roberta", "roberta", "camembert"],
    gguf_architectures: &[],
    // Positions count from one past the padding token's id.
    program: |config, weights| {
        let padding = config.get("pad_token_id").map_or(Ok(1), |_| config.count_from_zero("pad_token_id", 16))?;
        program(config, weights, padding + 1)
    },
    ..BERT
};

const MAX_WIDTH: usize = 1 << 15;
const MAX_POSITIONS: usize = 1 << 14;
const MAX_SEGMENTS: usize = 16;

const TOKENS: Name = Name::new("embeddings.word_embeddings", "token_embd");
const POSITIONS: Name = Name::new("embeddings.position_embeddings", "position_embd");
const SEGMENTS: Name = Name::new("embeddings.token_type_embeddings", "token_types");
const EMBEDDING_NORM: Name = Name::new("embeddings.LayerNorm", "token_embd_norm");
const QKV: [Name; 3] = [
    Name::new("attention.self.query", "attn_q"),
    Name::new("attention.self.key", "attn_k"),
    Name::new("attention.self.value", "attn_v"),
];
const FUSED_QKV: Name = Name::new("attention.self.qkv", "attn_qkv");
const ATTENTION_OUTPUT: Name = Name::new("attention.output.dense", "attn_output");
const ATTENTION_NORM: Name = Name::new("attention.output.LayerNorm", "attn_output_norm");
const UP: Name = Name::new("intermediate.dense", "ffn_up");
const DOWN: Name = Name::new("output.dense", "ffn_down");
const OUTPUT_NORM: Name = Name::new("output.LayerNorm", "layer_output_norm");
const POOLER: Name = Name::new("pooler.dense", "cls");
/// The two layers of a reranker's head, as RoBERTa and as BERT name them.
const HEADS: [[Name; 2]; 2] = [
    [Name::new("classifier.dense", "cls"), Name::new("classifier.out_proj", "cls.output")],
    [POOLER, Name::new("classifier", "cls.output")],
];
/// Early checkpoints have TensorFlow's names.
const OLD_ENDINGS: [(&str, &str); 2] = [(".gamma", ".weight"), (".beta", ".bias")];
/// How the names begin of heads that were used in pretraining alone.
const PRETRAINING_HEADS: [&str; 4] = ["cls.predictions.", "cls.seq_relationship.", "lm_head.", "pooler."];

struct Builder<'a> {
    config: &'a Config,
    weights: &'a mut Weights,
    width: usize,
    ops: Vec<Op>,
}

/// The first `unused_positions` rows of the table of positions belong to no token.
fn program(config: &Config, weights: &mut Weights, unused_positions: usize) -> Result<Program> {
    config.require("hidden_act", &json!("gelu"))?;
    config.require("position_embedding_type", &json!("absolute"))?;
    config.require("is_decoder", &json!(false))?;
    config.require("is_causal", &json!(false))?;
    let width = config.count("hidden_size", MAX_WIDTH)?;
    let vocabulary = config.count("vocab_size", MAX_TOKENS)?;
    let layer_count = config.count("num_hidden_layers", MAX_LAYERS)?;
    let hidden = config.count("intermediate_size", MAX_WIDTH)?;
    let heads = heads(config, width)?;

    weights.rename_endings(&OLD_ENDINGS)?;
    let table = weights.token_matrix(TOKENS, vocabulary, width)?;
    let mut builder = Builder { config, weights, width, ops: vec![Op::Embed { table, scale: 1.0 }] };
    builder.add_positions(unused_positions)?;
    builder.normalize(EMBEDDING_NORM)?;
    let mut layer_ops = Vec::new();
    for layer in 0..layer_count {
        let start = builder.ops.len();
        builder.attend(layer, heads)?;
        builder.project(ProjectInput::Attended, ATTENTION_OUTPUT.in_layer(layer), width)?;
        if layer + 1 == layer_count {
            builder.ops.push(Op::KeepOutputRows);
        }
        builder.normalize(ATTENTION_NORM.in_layer(layer))?;
        let (matrix, bias) = builder.dense(UP.in_layer(layer), hidden, width)?;
        builder.ops.push(Op::Encoder(EncoderOp::Expand { matrix, bias }));
        builder.project(ProjectInput::Hidden, DOWN.in_layer(layer), hidden)?;
        builder.normalize(OUTPUT_NORM.in_layer(layer))?;
        layer_ops.push(start..builder.ops.len());
    }
    let head = builder.ranking_head()?;
    let Builder { weights, mut ops, .. } = builder;
    ops.push(Op::Encoder(EncoderOp::Pool { head }));
    for prefix in PRETRAINING_HEADS {
        weights.discard_all(prefix);
    }
    Ok(Program { width, vocabulary, layers: Vec::new(), ropes: Vec::new(), ops, layer_ops, logit_divisor: 1.0 })
}

fn heads(config: &Config, width: usize) -> Result<Heads> {
    let count = config.count("num_attention_heads", width)?;
    if !width.is_multiple_of(count) {
        return Err(config.invalid("num_attention_heads", &format!("a divisor of the hidden size, {width}")));
    }
    let size = width / count;
    ensure!(
        size <= MAX_ENCODER_HEAD_SIZE,
        Unsupported,
        "attention heads of size {size} are not supported in an encoder; the limit is {MAX_ENCODER_HEAD_SIZE}"
    );
    Ok(Heads { query: count, kv: count, size })
}

impl Builder<'_> {
    fn add_positions(&mut self, unused_positions: usize) -> Result<()> {
        let rows = self.config.count("max_position_embeddings", MAX_POSITIONS)?;
        if rows <= unused_positions {
            return Err(self.config.invalid("max_position_embeddings", &format!("over {unused_positions}")));
        }
        let mut positions = self.weights.all_values(POSITIONS, &[rows, self.width])?;
        positions.drain(..unused_positions * self.width);
        // The converter writes a table of one row as a vector.
        let segments = match self.weights.shape(SEGMENTS) {
            Some(&[rows, _]) => self.weights.all_values(SEGMENTS, &[rows.clamp(1, MAX_SEGMENTS), self.width])?,
            _ => self.weights.all_values(SEGMENTS, &[self.width])?,
        };
        let positions = self.weights.list_vector(positions);
        let segments = self.weights.list_vector(segments);
        self.ops.push(Op::Encoder(EncoderOp::AddPositions { positions, segments }));
        Ok(())
    }

    fn normalize(&mut self, name: Name) -> Result<()> {
        let norm = Norm { weight: self.vector(name, self.width)?, epsilon: self.config.positive("layer_norm_eps")? };
        let bias = self.vector(name.bias(), self.width)?;
        self.ops.push(Op::Encoder(EncoderOp::Normalize { norm, bias }));
        Ok(())
    }

    fn attend(&mut self, layer: usize, heads: Heads) -> Result<()> {
        let width = self.width;
        let names = QKV.map(|name| name.in_layer(layer));
        let fused = FUSED_QKV.in_layer(layer);
        self.weights.split(fused, &[3 * width, width], names.map(|name| (name, width)))?;
        self.weights.split(fused.bias(), &[3 * width], names.map(|name| (name.bias(), width)))?;
        let [query, key, value] = names.map(|name| self.dense(name, width, width));
        let parts = [query?, key?, value?];
        let matrices = parts.map(|(matrix, _)| matrix);
        let biases = parts.map(|(_, bias)| bias);
        self.ops.push(Op::Encoder(EncoderOp::Attend { heads, matrices, biases }));
        Ok(())
    }

    fn project(&mut self, input: ProjectInput, name: Name, columns: usize) -> Result<()> {
        let (matrix, bias) = self.dense(name, self.width, columns)?;
        self.ops.push(Op::Project { input, matrix, bias: Some(bias), post_norm: None });
        Ok(())
    }

    fn ranking_head(&mut self) -> Result<Option<RankingHead>> {
        let Some([dense, output]) = HEADS.into_iter().find(|&[_, output]| self.weights.has(output)) else {
            return Ok(None);
        };
        let shape = self.weights.shape(output).unwrap_or_default().to_vec();
        let labels = if let [labels, _] = shape[..] { labels } else { 1 };
        ensure!(labels == 1, Unsupported, "a classifier with {labels} labels is not supported; a reranker has one");
        ensure!(
            self.weights.container == Container::Folder || self.weights.has(dense),
            Unsupported,
            "this reranker lacks tensor cls.weight, which its converter left out, so its scores would be wrong; \
             load the model's safetensors folder instead"
        );
        let matrix = self.weights.precise_matrix(dense, self.width, self.width)?;
        let bias = self.vector(dense.bias(), self.width)?;
        let one_row: &[usize] = if shape.len() == 1 { &[self.width] } else { &[1, self.width] };
        let classifier = Classifier {
            weights: self.weights.all_values(output, one_row)?,
            bias: self.weights.all_values(output.bias(), &[1])?[0],
        };
        Ok(Some(RankingHead { matrix, bias, classifier: Arc::new(classifier) }))
    }

    fn dense(&mut self, name: Name, rows: usize, columns: usize) -> Result<(Matrix, Vector)> {
        Ok((self.weights.matrix(name, rows, columns, RowOrder::Plain)?, self.vector(name.bias(), rows)?))
    }

    fn vector(&mut self, name: Name, len: usize) -> Result<Vector> {
        let values = self.weights.all_values(name, &[len])?;
        Ok(self.weights.list_vector(values))
    }
}
