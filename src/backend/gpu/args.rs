//! The kernels' geometry and arguments. Each item mirrors, and is explained by, its namesakes in `kernels/` and
//! `shaders/`. Addresses are `u64`, and 0 is null.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use bytemuck::{Pod, Zeroable};

use crate::weights::packed::GROUP;
use crate::weights::{BLOCK, InputType, Values, WeightType};

pub const NO_MASK: u32 = u32::MAX;
pub const TILE: usize = 8;
pub const PARTS: usize = 4;
pub const SPLIT_WARPS: usize = 8;
pub const SAMPLE_THREADS: usize = 1024;
pub const RUN: usize = 32;
pub const CANDIDATES: usize = 4 * SAMPLE_THREADS;
pub const MOST_SHARES: usize = 32;
pub const ROW_THREADS: usize = 256;
pub const TILE_QUERIES: usize = 64;
pub const LOWER_RANKS: usize = 8;
pub const SCAN_COLUMNS: usize = 32;
/// For a block of the kernel that measures a card's peak.
#[cfg(feature = "internals")]
pub const PEAK_MULTIPLIES_A_ROUND: usize = 8 * 8 * 16 * 8 * 32;
pub const STORE_WARPS: usize = 4;
pub const FOLD_THREADS: usize = 128;
pub const CONVOLVE_THREADS: usize = 128;
pub const NO_TOKEN: u32 = u32::MAX;
pub const LARGEST_VOCABULARY: usize = 1 << 20;

/// How a product's input is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Int8,
    Int8Group,
    Bf16,
    F16,
    F32,
    Int16Group,
}

impl Form {
    /// As the CPU rounds the input of these weights. Any form that a card takes in its place has the same size.
    pub fn of(kind: WeightType) -> Self {
        match kind.input_type() {
            InputType::Int8 => Self::Int8,
            InputType::Int8Group => Self::Int8Group,
            InputType::Int16Group => Self::Int16Group,
            InputType::F32 => Self::F32,
        }
    }

    /// The columns that are rounded together.
    pub fn rounded_columns(self) -> usize {
        if matches!(self, Self::Int8Group | Self::Int16Group) { GROUP } else { BLOCK }
    }

    pub fn tile_bytes(self, columns: usize) -> usize {
        let (element_bytes, floats) = match self {
            Self::Int8 | Self::Int8Group => (1, 2),
            Self::Bf16 | Self::F16 | Self::Int16Group => (2, 1),
            Self::F32 => (4, 1),
        };
        columns.div_ceil(BLOCK) * TILE * (BLOCK * element_bytes + floats * size_of::<f32>())
    }
}

/// 0 for floats.
pub fn pack_format(kind: WeightType) -> u32 {
    kind.format().map_or(0, |format| {
        let values = match format.values {
            Values::Linear => 0,
            Values::Iq4 => 1 << 9,
            Values::Fp4 => 2 << 9,
            Values::Indexed(codebook) => {
                (codebook as usize) << 11 | codebook.high_bits() << 14 | codebook.first_entry() << 16
            }
        };
        let scales = format.spans << 4 | (format.scales as usize) << 6 | usize::from(format.has_minimum) << 8;
        format.bits | (scales | values) as u32
    })
}

pub enum Mapping {
    Scale,
    Cap,
    Silu,
    Gelu,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    Store,
    Add,
    Silu,
    Gelu,
}

pub enum Rule {
    Greedy,
    Draw,
    Given,
}

/// How a product is cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tile {
    Narrow,
    Small,
    Medium,
    Wide,
}

impl Tile {
    pub const ALL: [Self; 4] = [Self::Narrow, Self::Small, Self::Medium, Self::Wide];

    pub fn tokens(self) -> usize {
        TILE << self as usize
    }

    pub fn strips(self) -> usize {
        if self == Self::Wide { 4 } else { 1 }
    }
}

macro_rules! mirrored {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }
    )*};
}

mirrored! {
    PackedInput { data: u64, form: u32, blocks: u32 }
    Rows { data: u64, norm: u64, columns: u32, epsilon: f32 }
    Term { down: u64, up: u64, rank: u64 }
    RowAdapter { first_term: u32, scale: f32 }
    Adapters { rows: u64, terms: u64, lows: u64 }
    LowerArgs { adapters: Adapters, input: PackedInput, first_matrix: u64 }
    Route { expert: u32, weight: f32 }
    ExpertTile { expert: u32, first_place: u32, tokens: u32 }
    RouteArgs {
        scores: u64, routes: u64, biases: u64, scales: u64, experts: u32, chosen: u32, renormalizes: u32,
        is_sigmoid: u32,
    }
    PlaceArgs { routes: u64, places: u64, tiles: u64, route_count: u32, tile_count: u32, experts: u32, tile_tokens: u32 }
    ClampArgs {
        routes: u64, places: u64, gates: u64, ups: u64, gate_biases: u64, up_biases: u64, to: PackedInput, limit: f32,
        slope: f32,
    }
    CombineArgs {
        routes: u64, places: u64, outputs: u64, biases: u64, shared: u64, shared_gates: u64, addend: u64, out: u64,
        chosen: u32, columns: u32,
    }
    Part { weights: u64, bias: u64, out: u64, strips: u32, finish: u32, format: u32, matrix: u32 }
    Experts { tiles: u64, weights: u64 }
    Tail { counter: u64, branch: Rows, residual: u64, next: Rows, to: PackedInput }
    Slices { parts: u64, counters: u64 }
    ProductArgs {
        parts: [Part; PARTS], input: PackedInput, next: PackedInput, group_counters: u64, tokens: u32, paired: u32,
        slice_groups: u32, prefetches_early: u32, adapters: Adapters, experts: Experts, slices: Slices, tail: Tail,
    }
    EmbedArgs { table: u64, tokens: u64, residual: u64, columns: u32, scale: f32, format: u64 }
    PackArgs { from: Rows, to: PackedInput, places: u64, copies: u64 }
    NormalizeArgs { from: Rows, gate: u64, addend: u64, out: u64, stride: u64 }
    MapArgs { rows: u64, factors: u64, columns: u32, factor_stride: u32, mapping: u32, constant: f32 }
    PoolArgs { rows: u64, starts: u64, before: u64, sums: u64, columns: u64 }
    PositionArgs { residual: u64, positions: u64, segments: u64, places: u64, columns: u32, last_segment: u32 }
    LayerNormArgs { residual: u64, weights: u64, bias: u64, columns: u32, epsilon: f32 }
    GeluArgs { rows: u64, stride: u64 }
    BothWaysArgs { queries: u64, keys: u64, values: u64, attended: u64, tiles: u64, columns: u32, head_size: u32 }
    PeakArgs { out: u64, rounds: u32, seed: u32 }
    States { row_spans: u64, spans: u64, pages: u64, first_head: u32, span_pages: u32, page_heads: u32, head_bytes: u32 }
    ConvolveArgs {
        entries: u64, exits: u64, inputs: u64, filter: u64, out: u64, next: PackedInput, states: States, channels: u32,
        taps: u32,
    }
    DeltaArgs {
        channels: u64, strengths: u64, steps: u64, filter: u64, decay_rates: u64, step_biases: u64, prepared: u64,
        out: u64, states: States, heads: u32, key_heads: u32, key_size: u32, value_size: u32, taps: u32, is_tiled: u32,
    }
    GatherArgs { from: u64, to: u64, rows: u64, stride: u64 }
    LayerCache { pages: u64, offset: u64, query_heads: u32, kv_heads: u32, head_size: u32, half_bytes: u32 }
    Slot { page: u32, token: u32 }
    StoreArgs {
        cache: LayerCache, queries: u64, keys: u64, values: u64, norms: [u64; 3], angles: u64, slots: u64,
        epsilons: [f32; 3], query_scale: f32, pairs: u32, stored_heads: u32,
    }
    Partials { weights: u64, outputs: u64 }
    AttendArgs { cache: LayerCache, queries: u64, tasks: u64, members: u64, fold: FoldArgs, counters: u64 }
    FoldArgs {
        partials: Partials, row_partials: u64, gate: u64, sinks: u64, attended: u64, next: PackedInput, heads: u32,
        head_size: u32, first_row: u32, first_partial: u32,
    }
    Choice {
        top_p: u64, random: u64, rule: u32, given: u32, own_row: u32, top_k: u32, min_mass: u32,
        inverse_temperature: f32, wants_logprob: u32, top_tokens: u32, first_adjustment: u32, adjustments: u32,
        mask: u32, unused: u32,
    }
    Picked { token: u32, below_max: f32, sum: f32 }
    Top { token: u32, below_max: f32 }
    ShareBest { given: u64, changed: u64 }
    SampleArgs {
        logits: u64, masses: u64, choices: u64, adjustments: u64, masks: u64, picks: u64, tops: u64, bests: u64,
        runs: u64, counters: u64, vocabulary: u32, most_top_tokens: u32, shares: u32, share_quads: u32,
    }
}
