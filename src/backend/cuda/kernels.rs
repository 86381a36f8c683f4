//! The kernels' names, geometry and arguments. Each item mirrors, and is explained by, its namesake in `kernels/`.
//! Addresses are `u64`, and 0 is null.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use bytemuck::{Pod, Zeroable};

use super::device::{Device, Kernel, Module};
use crate::Result;
use crate::model::KvType;
use crate::weights::packed::GROUP;
use crate::weights::{BLOCK, InputType, Values, WeightType, any_quantized};

#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

/// What `kernels/$source.cu` compiles to.
macro_rules! fatbin {
    ($source:ident) => {{
        static ALIGNED: &Aligned<[u8]> =
            &Aligned(*include_bytes!(concat!("../../../kernels/built/", stringify!($source), ".fatbin")));
        &ALIGNED.0
    }};
}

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
/// For a block: 8 warps, each with 8 products of 16 x 8 x 32.
pub const PEAK_MULTIPLIES_A_ROUND: usize = 8 * 8 * 16 * 8 * 32;
pub const STORE_WARPS: usize = 4;
pub const FOLD_THREADS: usize = 128;
pub const CONVOLVE_THREADS: usize = 128;
pub const NO_TOKEN: u32 = u32::MAX;
pub const LARGEST_VOCABULARY: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Int8,
    Int8Group,
    Bf16,
    F16,
    F32,
}

impl Form {
    pub fn of(kind: WeightType) -> Self {
        match kind {
            WeightType::Bf16 => Self::Bf16,
            WeightType::F16 => Self::F16,
            WeightType::F32 => Self::F32,
            any_quantized!() if kind.input_type() == InputType::Int8Group => Self::Int8Group,
            any_quantized!() => Self::Int8,
        }
    }

    /// The columns that are rounded together.
    pub fn rounded_columns(self) -> usize {
        if self == Self::Int8Group { GROUP } else { BLOCK }
    }

    pub fn tile_bytes(self, columns: usize) -> usize {
        let (element_bytes, floats) = match self {
            Self::Int8 | Self::Int8Group => (1, 2),
            Self::Bf16 | Self::F16 => (2, 1),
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// The kernels that can read a weight type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Decoder {
    Quantized,
    Mxfp4,
    Indexed,
    Bf16,
    F16,
    F32,
}

impl Decoder {
    /// In the order of the variants.
    const NAMES: [&str; 6] = ["quantized", "MXFP4", "indexed", "BF16", "F16", "F32"];

    pub fn of(kind: WeightType) -> Self {
        match Form::of(kind) {
            Form::Int8 if kind == WeightType::Mxfp4 => Self::Mxfp4,
            Form::Int8Group if kind.codebook_cells().is_some() => Self::Indexed,
            Form::Int8 | Form::Int8Group => Self::Quantized,
            Form::Bf16 => Self::Bf16,
            Form::F16 => Self::F16,
            Form::F32 => Self::F32,
        }
    }
}

/// The types that also have a decoder of their own.
const OWN_DECODERS: [WeightType; 4] = [WeightType::Q8_0, WeightType::Q4_0, WeightType::Q4K, WeightType::Q6K];

/// The queries in a block and the largest head of each attention kernel. Both ascend.
const ATTENTION_SHAPES: [(usize, usize); 4] = [(16, 256), (16, 512), (32, 128), (32, 256)];

pub struct CacheKernels {
    pub store: Kernel<StoreArgs>,
    /// By [`ATTENTION_SHAPES`].
    attend: Vec<Kernel<AttendArgs>>,
}

/// Lists each source file with those of its kernels that come in one form.
macro_rules! kernels {
    ($($source:ident { $($name:ident: $args:ty = $threads:expr),* $(,)? })*) => {
        struct Modules {
            $($source: Module,)*
        }

        pub struct Kernels {
            /// By [`Decoder`], and then by [`Tile`] up to the medium one.
            split_products: Vec<[Kernel<ProductArgs>; 3]>,
            /// By [`Decoder`], and then those of [`OWN_DECODERS`].
            wide_products: Vec<Kernel<ProductArgs>>,
            /// By [`Decoder`].
            embeds: Vec<Kernel<EmbedArgs>>,
            cache_f16: CacheKernels,
            cache_q8: CacheKernels,
            $($(pub $name: Kernel<$args>,)*)*
        }

        impl Kernels {
            pub fn load(device: &mut Device) -> Result<Self> {
                let modules = Modules { $($source: device.load(fatbin!($source))?,)* };
                let decoders = Decoder::NAMES.into_iter().chain(OWN_DECODERS.map(WeightType::name));
                let embed = |name| device.kernel(modules.rows, &format!("embed_{name}"), ROW_THREADS as u32);
                Ok(Self {
                    embeds: Decoder::NAMES.into_iter().map(embed).collect::<Result<_>>()?,
                    split_products: Decoder::NAMES
                        .into_iter()
                        .map(|name| find_split_products(device, &modules, name))
                        .collect::<Result<_>>()?,
                    wide_products: decoders
                        .map(|name| device.kernel(modules.product_wide, &format!("product_wide_{name}"), 128))
                        .collect::<Result<_>>()?,
                    cache_f16: CacheKernels::find(device, &modules, "f16")?,
                    cache_q8: CacheKernels::find(device, &modules, "q8")?,
                    $($($name: device.kernel(modules.$source, stringify!($name), $threads as u32)?,)*)*
                })
            }
        }
    };
}

kernels! {
    adapters { lower_input: LowerArgs = LOWER_RANKS * 16 }
    attention { fold_partials: FoldArgs = FOLD_THREADS }
    convolution { convolve: ConvolveArgs = CONVOLVE_THREADS }
    delta {
        delta_prepare: DeltaArgs = 128,
        delta_scan: DeltaArgs = SCAN_COLUMNS * 4,
        delta_scan_128: DeltaArgs = SCAN_COLUMNS * 4,
    }
    encoder {
        add_positions: PositionArgs = ROW_THREADS,
        layer_norm: LayerNormArgs = 32,
        exact_gelu: GeluArgs = ROW_THREADS,
        attend_both_ways_32: BothWaysArgs = TILE_QUERIES,
        attend_both_ways_64: BothWaysArgs = TILE_QUERIES,
    }
    experts {
        route: RouteArgs = ROW_THREADS,
        place_routes: PlaceArgs = ROW_THREADS,
        clamp_experts: ClampArgs = ROW_THREADS,
        combine_experts: CombineArgs = ROW_THREADS,
    }
    peak { tensor_peak: PeakArgs = 256 }
    product { finish_given: ProductArgs = SPLIT_WARPS * 32, product_staged: ProductArgs = SPLIT_WARPS * 32 }
    product_wide {}
    rows {
        pack_rows: PackArgs = ROW_THREADS,
        normalize_runs: NormalizeArgs = ROW_THREADS,
        map_rows: MapArgs = ROW_THREADS,
        gather_rows: GatherArgs = ROW_THREADS,
        sum_pools: PoolArgs = ROW_THREADS,
    }
    sample { sample: SampleArgs = SAMPLE_THREADS }
    store {}
}

fn find_split_products(device: &mut Device, modules: &Modules, decoder: &str) -> Result<[Kernel<ProductArgs>; 3]> {
    let mut product =
        |tile| device.kernel(modules.product, &format!("product_{tile}_{decoder}"), SPLIT_WARPS as u32 * 32);
    Ok([product("narrow")?, product("small")?, product("medium")?])
}

pub fn has_own_decoder(kind: WeightType) -> bool {
    OWN_DECODERS.contains(&kind)
}

impl CacheKernels {
    fn find(device: &mut Device, modules: &Modules, name: &str) -> Result<Self> {
        let store = device.kernel(modules.store, &format!("store_{name}"), STORE_WARPS as u32 * 32)?;
        let attend =
            |(queries, size)| device.kernel(modules.attention, &format!("attend_{queries}x{size}_{name}"), 256);
        Ok(Self { store, attend: ATTENTION_SHAPES.into_iter().map(attend).collect::<Result<_>>()? })
    }

    /// The smallest kernel whose block holds a task's queries, or else as many as it can; and how many that is.
    pub fn attend(&self, queries: usize, head_size: usize) -> (&Kernel<AttendArgs>, usize) {
        let fitting = self.attend.iter().zip(ATTENTION_SHAPES).filter(|(_, (_, largest))| head_size <= *largest);
        let kernels = fitting.map(|(kernel, (block_queries, _))| (kernel, block_queries));
        kernels.min_by_key(|(_, block_queries)| queries.div_ceil(*block_queries)).expect("a kernel takes every head")
    }
}

impl Kernels {
    pub fn embed(&self, kind: WeightType) -> &Kernel<EmbedArgs> {
        &self.embeds[Decoder::of(kind) as usize]
    }

    /// For matrices of one [`Decoder`].
    pub fn product(&self, mut kinds: impl Iterator<Item = WeightType>, tile: Tile) -> &Kernel<ProductArgs> {
        let first = kinds.next().expect("a product has a matrix");
        if tile != Tile::Wide {
            return &self.split_products[Decoder::of(first) as usize][tile as usize];
        }
        let own = OWN_DECODERS.iter().position(|&own| own == first).filter(|_| kinds.all(|kind| kind == first));
        &self.wide_products[own.map_or(Decoder::of(first) as usize, |own| Decoder::NAMES.len() + own)]
    }

    pub fn for_cache(&self, kv_type: KvType) -> &CacheKernels {
        match kv_type {
            KvType::F16 => &self.cache_f16,
            KvType::Q8 => &self.cache_q8,
        }
    }
}
