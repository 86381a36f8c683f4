//! The attention block, and its rotations.

use super::Decoder;
use crate::Result;
use crate::error::ensure;
use crate::model::rope::{self, Source};
use crate::model::weights::Name;
use crate::model::{CacheKind, Heads, LayerCache, MAX_CONTEXT_TOKENS, Op, ProjectInput, Qkv, Rope};
use crate::weights::RowOrder;

pub const QUERY: Name = Name::new("self_attn.q_proj", "attn_q");
pub const KEY: Name = Name::new("self_attn.k_proj", "attn_k");
pub const VALUE: Name = Name::new("self_attn.v_proj", "attn_v");
pub const FUSED_QKV: Name = Name::new("self_attn.qkv_proj", "attn_qkv");
/// No file has this tensor: it is a half of the query's.
const GATE: Name = Name::new("self_attn.q_proj.gate", "attn_q.gate");
const OUTPUT: Name = Name::new("self_attn.o_proj", "attn_output");
const SINKS: Name = Name::whole("self_attn.sinks", "attn_sinks.weight");
const HEAD_NORMS: [Name; 2] =
    [Name::new("self_attn.q_norm", "attn_q_norm"), Name::new("self_attn.k_norm", "attn_k_norm")];
/// GGUF's form of most rope scalings: a divisor for each frequency of the first rotation.
const DIVISORS: Name = Name::new("rope_freqs", "rope_freqs");
const LONG_ROPE_DIVISORS: [Name; 2] = [Name::new("", "rope_factors_short"), Name::new("", "rope_factors_long")];

#[derive(Clone, Copy)]
pub struct Attention {
    pub kind: CacheKind,
    pub heads: Heads,
    /// From [`Decoder::rope`].
    pub rope: usize,
    pub query_scale: f32,
    /// Whether GGUF stores the query and key rows as [`RowOrder::PairsAdjacent`].
    pub gguf_permutes: bool,
    pub has_biases: bool,
    /// On queries and keys.
    pub has_head_norms: bool,
    /// A norm without weights; only beside the other two.
    pub has_value_norm: bool,
    /// Whether values come from the keys' matrix.
    pub values_are_keys: bool,
    /// Whether each head's query rows are followed by those of a gate on its output.
    pub is_gated: bool,
    pub has_sinks: bool,
    pub post_norm: Option<Name>,
}

impl Decoder<'_> {
    /// Full attention without extras, in a model with one kind of head and one rotation.
    pub fn plain_attention(&mut self, may_be_partial: bool) -> Result<Attention> {
        let heads = self.heads()?;
        let rope = self.rope(Source { may_be_partial, ..Source::new(&rope::OBJECTS, heads.size) })?;
        self.attention_with(heads, rope)
    }

    /// Full attention without extras.
    pub fn attention_with(&self, heads: Heads, rope: usize) -> Result<Attention> {
        Ok(Attention {
            kind: CacheKind::Full,
            heads,
            rope,
            query_scale: (heads.size as f32).sqrt().recip(),
            gguf_permutes: false,
            has_biases: self.config.flag("attention_bias")?,
            has_head_norms: false,
            has_value_norm: false,
            values_are_keys: false,
            is_gated: false,
            has_sinks: false,
            post_norm: None,
        })
    }

    /// The cache kind of the layers that have the config's window. One that no context fills is none.
    pub fn window(&self) -> Result<CacheKind> {
        let context = rope::context_tokens(self.config)?;
        let tokens =
            self.config.optional_count("sliding_window", MAX_CONTEXT_TOKENS)?.filter(|&tokens| tokens < context);
        Ok(tokens.map_or(CacheKind::Full, |tokens| CacheKind::Window { tokens }))
    }

    /// Adds a rotation, and returns its index.
    pub fn rope(&mut self, source: Source) -> Result<usize> {
        let mut rope = rope::read(self.config, source)?;
        let pairs = [rope.frequencies.len()];
        if self.is_gguf && self.weights.has(DIVISORS) {
            rope.frequencies = rope::divided(&rope.frequencies, &self.weights.all_values(DIVISORS, &pairs)?);
        }
        if self.is_gguf && self.weights.has(LONG_ROPE_DIVISORS[0]) {
            let [short, long] = LONG_ROPE_DIVISORS.map(|name| self.weights.all_values(name, &pairs));
            let tokens = self.config.count("original_max_position_embeddings", MAX_CONTEXT_TOKENS)?;
            rope::split_by_context(&mut rope, [&short?, &long?], tokens);
        }
        if self.is_gguf {
            rope.magnitude *= self.config.optional_positive("rope_magnitude")?.unwrap_or(1.0);
        }
        let numbers = rope.frequencies.iter().chain(rope.short.iter().flat_map(|short| &short.frequencies));
        let is_finite = numbers.chain([&rope.magnitude]).all(|value| value.is_finite());
        ensure!(is_finite, BadFile, "the rope settings give no finite angles");
        self.ropes.push(rope);
        Ok(self.ropes.len() - 1)
    }

    /// Adds a rotation that turns nothing, and returns its index.
    pub fn no_rope(&mut self) -> usize {
        self.ropes.push(Rope::new(Vec::new()));
        self.ropes.len() - 1
    }

    /// Starts a layer.
    pub fn attention(&mut self, layer: usize, attention: Attention) -> Result<()> {
        let Attention { kind, heads, rope, query_scale, has_biases, is_gated, .. } = attention;
        let [query, key, value, gate] = [QUERY, KEY, VALUE, GATE].map(|name| name.in_layer(layer));
        let query_rows = heads.query * heads.size;
        let kv_rows = heads.kv * heads.size;
        let norm = self.start_layer(layer)?;

        let stored = [(query, query_rows * (1 + usize::from(is_gated))), (key, kv_rows), (value, kv_rows)];
        let fused = FUSED_QKV.in_layer(layer);
        let rows = stored.iter().map(|(_, rows)| rows).sum();
        self.weights.split(fused, &[rows, self.width], stored)?;
        self.weights.split(fused.bias(), &[rows], stored.map(|(name, rows)| (name.bias(), rows)))?;
        if is_gated {
            self.weights.unweave(query, [query_rows, self.width], heads.size, [query, gate])?;
            let matrices = vec![self.matrix_from_residual(gate, query_rows)?];
            self.ops.push(Op::Linear { norm: Some(norm), matrices });
        }

        let is_permuted = attention.gguf_permutes && self.is_gguf;
        let rotated = if is_permuted { RowOrder::PairsAdjacent { head_size: heads.size } } else { RowOrder::Plain };
        let parts = [(query, query_rows, rotated), (key, kv_rows, rotated), (value, kv_rows, RowOrder::Plain)];
        let mut qkv = Qkv {
            norm,
            matrices: Vec::new(),
            biases: Vec::new(),
            head_norms: Vec::new(),
            rope,
            query_scale,
            layer: self.layers.len(),
        };
        for (part, (name, rows, order)) in parts.into_iter().enumerate() {
            let head_norm = HEAD_NORMS.get(part).map(|name| name.in_layer(layer));
            if part > 0 && matches!(kind, CacheKind::SharedWith { .. }) {
                for name in [name, name.bias()].into_iter().chain(head_norm) {
                    self.weights.discard(name);
                }
                continue;
            }
            if head_norm.is_none() && attention.values_are_keys {
                qkv.matrices.push(qkv.matrices[1]);
                qkv.biases.extend(qkv.biases.get(1).copied());
            } else {
                qkv.matrices.push(self.weights.matrix(name, rows, self.width, order)?);
                qkv.biases.extend(has_biases.then(|| self.vector(name.bias(), rows, order)).transpose()?);
            }
            match head_norm {
                Some(name) if attention.has_head_norms => qkv.head_norms.push(self.norm(name, heads.size)?),
                None if attention.has_value_norm => qkv.head_norms.push(self.norm_of(vec![1.0; heads.size])?),
                _ => {}
            }
        }
        let sinks = attention.has_sinks.then(|| self.vector(SINKS.in_layer(layer), heads.query, RowOrder::Plain));
        let attend = Op::Attend { layer: self.layers.len(), is_gated, sinks: sinks.transpose()? };
        self.ops.extend([Op::Qkv(Box::new(qkv)), attend]);
        self.layers.push(LayerCache { kind, heads });
        let post_norm = attention.post_norm.map(|name| name.in_layer(layer));
        self.project(ProjectInput::Attended, OUTPUT.in_layer(layer), query_rows, has_biases, post_norm)
    }
}
