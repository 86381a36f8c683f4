//! The kernels' names, geometry and arguments. Each item mirrors, and is explained by, its namesake in `kernels/`.
//! Addresses are `u64`, and 0 is null.

use bytemuck::{Pod, Zeroable};

use super::device::{Device, Kernel};
use crate::Result;
use crate::model::KvType;
use crate::weights::{BLOCK, WeightType};

#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static ALIGNED_FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!("../../../kernels/module.fatbin"));
pub static FATBIN: &[u8] = &ALIGNED_FATBIN.0;

pub const TILE: usize = 8;
pub const OWN_INPUT_BYTES: usize = 24 << 10;
pub const STORE_WARPS: usize = 4;
pub const FOLD_THREADS: usize = 128;
pub const NO_TOKEN: u32 = u32::MAX;
pub const LARGEST_VOCABULARY: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Int8,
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
            _ => Self::Int8,
        }
    }

    pub fn tile_bytes(self, columns: usize) -> usize {
        self.short_tile_bytes(TILE, columns)
    }

    /// Bytes of a tile of `tokens` rows.
    pub fn short_tile_bytes(self, tokens: usize, columns: usize) -> usize {
        let element_bytes = match self {
            Self::Int8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        };
        columns.div_ceil(BLOCK) * (tokens * BLOCK * element_bytes + TILE * size_of::<f32>())
    }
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Narrow,
    Medium,
    Wide,
}

impl Shape {
    pub fn tokens(self) -> usize {
        [TILE, 4 * TILE, 8 * TILE][self as usize]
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
    Part { weights: u64, bias: u64, out: u64, strips: u32, finish: u32 }
    ProductArgs { parts: [Part; 3], source: Rows, input: PackedInput, next: PackedInput, tokens: u32, paired: u32 }
    EmbedArgs { table: u64, tokens: u64, residual: u64, columns: u32, scale: f32 }
    PackArgs { from: Rows, to: PackedInput }
    AddNormalizedArgs { from: Rows, residual: u64 }
    GatherArgs { from: u64, to: u64, rows: u64, stride: u64 }
    LayerCache { pages: u64, offset: u64, query_heads: u32, kv_heads: u32, head_size: u32, half_bytes: u32 }
    Slot { page: u32, token: u32 }
    StoreArgs {
        cache: LayerCache, queries: u64, keys: u64, values: u64, query_norm: u64, key_norm: u64, angles: u64, slots: u64,
        query_epsilon: f32, key_epsilon: f32, query_scale: f32, pairs: u32,
    }
    Partials { weights: u64, outputs: u64 }
    AttendArgs { cache: LayerCache, queries: u64, tasks: u64, members: u64, partials: Partials }
    FoldArgs { partials: Partials, row_partials: u64, attended: u64, next: PackedInput, heads: u32, head_size: u32 }
    Choice {
        top_p: u64, random: u64, rule: u32, argument: u32, top_k: u32, min_mass: u32, inverse_temperature: f32,
        wants_logprob: u32,
    }
    Picked { token: u32, below_max: f32, sum: f32 }
    SampleArgs { logits: u64, masses: u64, choices: u64, picks: u64, vocabulary: u64 }
}

pub struct WeightKernels {
    pub embed: Kernel<EmbedArgs>,
    /// By [`Shape`].
    pub products: [Kernel<ProductArgs>; 3],
}

pub struct CacheKernels {
    pub store: Kernel<StoreArgs>,
    pub attend_16: Kernel<AttendArgs>,
    pub attend_32: Kernel<AttendArgs>,
}

pub struct Kernels {
    /// In the order of [`WeightType::ALL`], which is that of the type's variants.
    weights: Vec<WeightKernels>,
    cache_f16: CacheKernels,
    cache_q8: CacheKernels,
    pub finish_given: Kernel<ProductArgs>,
    pub pack_rows: Kernel<PackArgs>,
    pub add_normalized: Kernel<AddNormalizedArgs>,
    pub gather_rows: Kernel<GatherArgs>,
    pub fold_partials: Kernel<FoldArgs>,
    pub sample: Kernel<SampleArgs>,
}

impl Kernels {
    pub fn find(device: &Device) -> Result<Self> {
        let for_weights = |kind: WeightType| {
            let product = |shape, threads| device.kernel(&format!("product_{shape}_{}", kind.name()), threads);
            Ok(WeightKernels {
                embed: device.kernel(&format!("embed_{}", kind.name()), 256)?,
                products: [product("narrow", 256)?, product("medium", 256)?, product("wide", 128)?],
            })
        };
        let for_cache = |name: &str| -> Result<_> {
            Ok(CacheKernels {
                store: device.kernel(&format!("store_{name}"), STORE_WARPS as u32 * 32)?,
                attend_16: device.kernel(&format!("attend_16_{name}"), 256)?,
                attend_32: device.kernel(&format!("attend_32_{name}"), 256)?,
            })
        };
        Ok(Self {
            weights: WeightType::ALL.into_iter().take(5).map(for_weights).collect::<Result<_>>()?,
            cache_f16: for_cache("f16")?,
            cache_q8: for_cache("q8")?,
            finish_given: device.kernel("finish_given", 256)?,
            pack_rows: device.kernel("pack_rows", 256)?,
            add_normalized: device.kernel("add_normalized", 256)?,
            gather_rows: device.kernel("gather_rows", 256)?,
            fold_partials: device.kernel("fold_partials", FOLD_THREADS as u32)?,
            sample: device.kernel("sample", 1024)?,
        })
    }

    pub fn for_weights(&self, kind: WeightType) -> &WeightKernels {
        &self.weights[kind as usize]
    }

    pub fn for_cache(&self, kv_type: KvType) -> &CacheKernels {
        match kv_type {
            KvType::F16 => &self.cache_f16,
            KvType::Q8 => &self.cache_q8,
        }
    }
}
