//! The parts that decoder families share. A family calls them in order, and gets a [`Program`].

use super::config::Config;
use super::weights::{Container, Name, Weights};
use super::{
    Activation, CacheKind, Heads, LayerCache, Matrix, Norm, Op, Program, ProjectInput, Qkv, Rope, Vector, rope,
};
use crate::Result;
use crate::error::ensure;
use crate::text::MAX_TOKENS;
use crate::weights::RowOrder;

const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 1024;
const MAX_WIDTH: usize = 1 << 18;

pub const EMBEDDING: Name = Name::new("embed_tokens", "token_embd");
pub const HEAD: Name = Name::new("lm_head", "output");
pub const QUERY: Name = Name::new("self_attn.q_proj", "attn_q");
const KEY: Name = Name::new("self_attn.k_proj", "attn_k");
const VALUE: Name = Name::new("self_attn.v_proj", "attn_v");
const ATTENTION_OUTPUT: Name = Name::new("self_attn.o_proj", "attn_output");
const ATTENTION_NORM: Name = Name::new("input_layernorm", "attn_norm");
const QUERY_NORM: Name = Name::new("self_attn.q_norm", "attn_q_norm");
const KEY_NORM: Name = Name::new("self_attn.k_norm", "attn_k_norm");
const GATE: Name = Name::new("mlp.gate_proj", "ffn_gate");
const UP: Name = Name::new("mlp.up_proj", "ffn_up");
const DOWN: Name = Name::new("mlp.down_proj", "ffn_down");
const FINAL_NORM: Name = Name::new("norm", "output_norm");
/// GGUF's form of Llama 3's rope scaling: a divisor for each frequency.
const ROPE_DIVISORS: Name = Name::new("rope_freqs", "rope_freqs");

#[derive(Clone, Copy)]
pub struct Attention {
    pub kind: CacheKind,
    /// From [`Decoder::rope`].
    pub rope: usize,
    pub query_scale: f32,
    /// Whether GGUF stores the query and key rows as [`RowOrder::PairsAdjacent`].
    pub gguf_permutes: bool,
    pub has_head_norms: bool,
    pub post_norm: Option<Name>,
}

#[derive(Clone, Copy)]
pub struct FeedForward {
    pub norm: Name,
    pub activation: Activation,
    pub post_norm: Option<Name>,
}

pub struct Decoder<'a> {
    pub width: usize,
    pub heads: Heads,
    pub layer_count: usize,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    config: &'a Config,
    weights: &'a mut Weights,
    layers: Vec<LayerCache>,
    ropes: Vec<Rope>,
    ops: Vec<Op>,
    layer_ops: Vec<std::ops::Range<usize>>,
}

impl<'a> Decoder<'a> {
    pub fn new(config: &'a Config, weights: &'a mut Weights) -> Result<Self> {
        let width = config.count("hidden_size", MAX_WIDTH)?;
        let query = config.count("num_attention_heads", MAX_HEADS)?;
        let kv = config.optional_count("num_key_value_heads", query)?.unwrap_or(query);
        if !query.is_multiple_of(kv) {
            return Err(config.invalid("num_key_value_heads", &format!("a divisor of the {query} attention heads")));
        }
        let size = config.optional_count("head_dim", MAX_WIDTH)?.unwrap_or(width / query);
        ensure!(
            size.is_multiple_of(2) && (2..=Heads::MAX_SIZE).contains(&size),
            Unsupported,
            "attention heads of size {size} are not supported; the size must be even and from 2 to {}",
            Heads::MAX_SIZE
        );
        for name in ["rotary_dim", "v_head_dim"] {
            config.require(name, &size.into())?;
        }
        Ok(Self {
            width,
            heads: Heads { query, kv, size },
            layer_count: config.count("num_hidden_layers", MAX_LAYERS)?,
            norm_offset: 0.0,
            config,
            weights,
            layers: Vec::new(),
            ropes: Vec::new(),
            ops: Vec::new(),
            layer_ops: Vec::new(),
        })
    }

    pub fn activation(&self, setting: &str) -> Result<Activation> {
        match self.config.string(setting)? {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            _ => Err(self.config.unsupported(setting, "silu, gelu_pytorch_tanh")),
        }
    }

    /// The cache kind of the layers that have the config's window.
    pub fn window(&self) -> Result<CacheKind> {
        let tokens = self.config.optional_count("sliding_window", super::MAX_CONTEXT_TOKENS)?;
        Ok(tokens.map_or(CacheKind::Full, |tokens| CacheKind::Window { tokens }))
    }

    /// Adds the rotation that [`rope::read`] finds under these names.
    pub fn rope(&mut self, objects: &[&str], theta: &str) -> Result<usize> {
        let mut rope = rope::read(self.config, objects, theta, self.heads.size)?;
        if self.weights.container == Container::Gguf && self.weights.has(ROPE_DIVISORS) {
            let divisors = self.weights.values(ROPE_DIVISORS, rope.frequencies.len(), RowOrder::Plain)?;
            rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        ensure!(
            rope.frequencies.iter().all(|value| value.is_finite()),
            BadFile,
            "the rope settings give no finite angles"
        );
        self.ropes.push(rope);
        Ok(self.ropes.len() - 1)
    }

    /// Starts the program. The table goes to [`Decoder::finish`], as the head may be tied to it.
    pub fn embed(&mut self, scale: f32) -> Result<Matrix> {
        if self.config.flag("tie_word_embeddings")? {
            self.weights.drop_copy(HEAD, EMBEDDING);
        }
        let table = self.weights.token_matrix(EMBEDDING, self.config.count("vocab_size", MAX_TOKENS)?, self.width)?;
        self.ops.push(Op::Embed { table, scale });
        Ok(table)
    }

    pub fn attention(&mut self, layer: usize, attention: Attention) -> Result<()> {
        let Attention { kind, rope, query_scale, .. } = attention;
        let Heads { query, kv, size } = self.heads;
        let is_permuted = attention.gguf_permutes && self.weights.container == Container::Gguf;
        let rotated = if is_permuted { RowOrder::PairsAdjacent { head_size: size } } else { RowOrder::Plain };
        let parts = [(QUERY, query, rotated), (KEY, kv, rotated), (VALUE, kv, RowOrder::Plain)]
            .map(|(name, heads, order)| (name.in_layer(layer), heads * size, order));

        let norm = self.norm(ATTENTION_NORM.in_layer(layer), self.width)?;
        let [q, k, v] = parts.map(|(name, rows, order)| self.weights.matrix(name, rows, self.width, order));
        let matrices = vec![q?, k?, v?];
        let (mut biases, mut head_norms) = (Vec::new(), Vec::new());
        if self.config.flag("attention_bias")? {
            let [q, k, v] = parts.map(|(name, rows, order)| self.vector(name.bias(), rows, order));
            biases = vec![q?, k?, v?];
        }
        if attention.has_head_norms {
            head_norms = vec![self.norm(QUERY_NORM.in_layer(layer), size)?, self.norm(KEY_NORM.in_layer(layer), size)?];
        }
        let has_biases = !biases.is_empty();
        self.layers.push(LayerCache { kind, heads: self.heads });
        self.ops.push(Op::Qkv(Box::new(Qkv { norm, matrices, biases, head_norms, rope, query_scale, layer })));
        self.ops.push(Op::Attend { layer, is_gated: false });
        let post_norm = attention.post_norm.map(|name| name.in_layer(layer));
        self.project(ProjectInput::Attended, ATTENTION_OUTPUT.in_layer(layer), query * size, has_biases, post_norm)
    }

    pub fn feed_forward(&mut self, layer: usize, feed_forward: FeedForward) -> Result<()> {
        if layer + 1 == self.layer_count {
            self.ops.push(Op::KeepOutputRows);
        }
        let hidden = self.config.count("intermediate_size", MAX_WIDTH)?;
        let norm = self.norm(feed_forward.norm.in_layer(layer), self.width)?;
        let [gate, up] =
            [GATE, UP].map(|name| self.weights.matrix(name.in_layer(layer), hidden, self.width, RowOrder::Plain));
        self.ops.push(Op::GateUp { norm, gate: gate?, up: up?, activation: feed_forward.activation });
        let post_norm = feed_forward.post_norm.map(|name| name.in_layer(layer));
        self.project(ProjectInput::Hidden, DOWN.in_layer(layer), hidden, false, post_norm)?;
        self.layer_ops.push(self.layer_ops.last().map_or(1, |ops| ops.end)..self.ops.len());
        Ok(())
    }

    pub fn finish(mut self, table: Matrix) -> Result<Program> {
        let norm = self.norm(FINAL_NORM, self.width)?;
        let is_tied = self.config.flag("tie_word_embeddings")? && !self.weights.has(HEAD);
        let head = if is_tied { table } else { self.weights.token_matrix(HEAD, table.rows, self.width)? };
        self.ops.extend([Op::Logits { norm, head }, Op::Sample]);
        Ok(Program {
            width: self.width,
            vocabulary: table.rows,
            layers: self.layers,
            ropes: self.ropes,
            ops: self.ops,
            layer_ops: self.layer_ops,
        })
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
        values.iter_mut().for_each(|value| *value += self.norm_offset);
        Ok(Norm { weight: self.weights.list_vector(values), epsilon: self.config.positive("rms_norm_eps")? })
    }
}
