//! The parts that decoder families share. A family calls them in order, and gets a [`Program`].

mod attention;
mod convolution;
mod delta_net;
mod experts;
mod feed_forward;
mod layer_inputs;

use std::ops::Range;

pub use attention::{Attention, FUSED_QKV, KEY, QUERY, VALUE};
pub use feed_forward::FeedForward;

use super::config::Config;
use super::weights::{Container, Name, Weights};
use super::{Activation, Heads, LayerCache, Matrix, Norm, Op, Program, ProjectInput, Rope, Vector};
use crate::Result;
use crate::error::ensure;
use crate::text::MAX_TOKENS;
use crate::weights::RowOrder;

pub const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 1024;
pub const MAX_WIDTH: usize = 1 << 18;

pub const EMBEDDING: Name = Name::new("embed_tokens", "token_embd");
pub const HEAD: Name = Name::new("lm_head", "output");
const INPUT_NORM: Name = Name::new("input_layernorm", "attn_norm");
const FINAL_NORM: Name = Name::new("norm", "output_norm");

pub struct Decoder<'a> {
    pub width: usize,
    pub layer_count: usize,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    /// Multiplies the output of every block. It costs no op: the residual is kept divided by it, which changes only
    /// the embedding's scale and the norms' epsilon. So it suits only families whose norms all read the residual.
    pub block_scale: f32,
    /// Divides the logits, by way of the final norm's weights.
    pub logit_divisor: f32,
    /// The setting that gives every norm's epsilon.
    pub epsilon_name: &'static str,
    pub is_gguf: bool,
    pub weights: &'a mut Weights,
    config: &'a Config,
    layers: Vec<LayerCache>,
    ropes: Vec<Rope>,
    ops: Vec<Op>,
    /// Each layer's first op.
    layer_starts: Vec<usize>,
}

impl<'a> Decoder<'a> {
    pub fn new(config: &'a Config, weights: &'a mut Weights) -> Result<Self> {
        Ok(Self {
            width: config.count("hidden_size", MAX_WIDTH)?,
            layer_count: config.count("num_hidden_layers", MAX_LAYERS)?,
            norm_offset: 0.0,
            block_scale: 1.0,
            logit_divisor: 1.0,
            epsilon_name: "rms_norm_eps",
            is_gguf: weights.container == Container::Gguf,
            weights,
            config,
            layers: Vec::new(),
            ropes: Vec::new(),
            ops: Vec::new(),
            layer_starts: Vec::new(),
        })
    }

    /// The heads of a model whose layers all have the same.
    pub fn heads(&self) -> Result<Heads> {
        self.heads_named("num_key_value_heads", "head_dim", "v_head_dim")
    }

    /// Heads by the names of the settings that give their key and value count, their size and their values' size.
    pub fn heads_named(&self, kv_name: &str, size_name: &str, value_size_name: &str) -> Result<Heads> {
        let config = self.config;
        let query = config.count("num_attention_heads", MAX_HEADS)?;
        let kv = config.optional_count(kv_name, query)?.unwrap_or(query);
        if !query.is_multiple_of(kv) {
            return Err(config.invalid(kv_name, &format!("a divisor of the {query} attention heads")));
        }
        let size = config.optional_count(size_name, MAX_WIDTH)?.unwrap_or(self.width / query);
        ensure!(
            size.is_multiple_of(2) && (2..=Heads::MAX_SIZE).contains(&size),
            Unsupported,
            "attention heads of size {size} are not supported; the size must be even and from 2 to {}",
            Heads::MAX_SIZE
        );
        config.require(value_size_name, &size.into())?;
        Ok(Heads { query, kv, size })
    }

    pub fn activation(&self, setting: &str) -> Result<Activation> {
        match self.config.string(setting)? {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            _ => Err(self.config.unsupported(setting, "silu, gelu_pytorch_tanh")),
        }
    }

    /// Starts the program. The table goes to [`Decoder::finish`], as the head may be tied to it.
    pub fn embed(&mut self, scale: f32) -> Result<Matrix> {
        if self.config.flag("tie_word_embeddings")? {
            self.weights.drop_copy(HEAD, EMBEDDING)?;
        }
        let table = self.weights.token_matrix(EMBEDDING, self.config.count("vocab_size", MAX_TOKENS)?, self.width)?;
        self.ops.push(Op::Embed { table, scale: scale / self.block_scale });
        Ok(table)
    }

    /// Multiplies the residual.
    pub fn scale(&mut self, factor: f32) {
        self.ops.extend((factor != 1.0).then_some(Op::Scale { factor }));
    }

    pub fn finish(mut self, table: Matrix) -> Result<Program> {
        ensure!(!self.layers.is_empty(), Unsupported, "a model without any full_attention layer is not supported");
        let weights = self.weights.all_values(FINAL_NORM, &[self.width])?;
        let weights = weights.iter().map(|weight| (weight + self.norm_offset) / self.logit_divisor).collect();
        let norm = self.norm_of(weights)?;
        let is_tied = self.config.flag("tie_word_embeddings")? && !self.weights.has(HEAD);
        let head = if is_tied { table } else { self.weights.token_matrix(HEAD, table.rows, self.width)? };
        let ends = self.layer_starts.iter().copied().skip(1).chain([self.ops.len()]);
        let layer_ops: Vec<Range<usize>> = self.layer_starts.iter().zip(ends).map(|(&start, end)| start..end).collect();
        self.ops.push(Op::Logits { norm, head });
        if self.config.get("final_logit_softcapping").is_some_and(|cap| cap.as_f64() != Some(0.0)) {
            self.ops.push(Op::CapLogits { cap: self.config.positive("final_logit_softcapping")? });
        }
        self.ops.push(Op::Sample);
        let Self { width, layers, ropes, ops, logit_divisor, .. } = self;
        Ok(Program { width, vocabulary: table.rows, layers, ropes, ops, layer_ops, logit_divisor })
    }

    /// Returns the norm before the layer's first block.
    fn start_layer(&mut self, layer: usize) -> Result<Norm> {
        self.layer_starts.push(self.ops.len());
        self.norm(INPUT_NORM.in_layer(layer), self.width)
    }

    fn matrix_from_residual(&mut self, name: Name, rows: usize) -> Result<Matrix> {
        self.weights.matrix(name, rows, self.width, RowOrder::Plain)
    }

    fn project(
        &mut self,
        input: ProjectInput,
        name: Name,
        columns: usize,
        may_have_bias: bool,
        post_norm: Option<Name>,
    ) -> Result<()> {
        let matrix = self.weights.matrix(name, self.width, columns, RowOrder::Plain)?;
        let has_bias = may_have_bias && self.weights.has(name.bias());
        let bias = has_bias.then(|| self.vector(name.bias(), self.width, RowOrder::Plain)).transpose()?;
        let post_norm = post_norm.map(|name| self.norm(name, self.width)).transpose()?;
        self.ops.push(Op::Project { input, matrix, bias, post_norm });
        Ok(())
    }

    fn vector(&mut self, name: Name, len: usize, order: RowOrder) -> Result<Vector> {
        let values = self.weights.values(name, len, order)?;
        Ok(self.weights.list_vector(values))
    }

    fn norm(&mut self, name: Name, len: usize) -> Result<Norm> {
        let mut values = self.weights.values(name, len, RowOrder::Plain)?;
        for value in &mut values {
            *value += self.norm_offset;
        }
        self.norm_of(values)
    }

    fn norm_of(&mut self, weights: Vec<f32>) -> Result<Norm> {
        let epsilon = self.config.positive(self.epsilon_name)? / (self.block_scale * self.block_scale);
        Ok(Norm { weight: self.weights.list_vector(weights), epsilon })
    }
}
