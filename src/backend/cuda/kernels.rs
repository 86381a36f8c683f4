//! The kernels in `kernels/`: where each is, and which one a product takes.
// A new op or weight type must not fall into another's arm.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use super::variants::{Loads, OPTIONS, Variants};
use crate::backend::gpu::args::{
    CONVOLVE_THREADS, FOLD_THREADS, Form, LOWER_RANKS, ROW_THREADS, SAMPLE_THREADS, SCAN_COLUMNS, SPLIT_WARPS,
    STORE_WARPS, TILE, TILE_QUERIES, Tile,
};
use crate::backend::gpu::kernels::{AttentionShape, Kernel, Kernels, Launch, Options, Product};
use crate::model::KvType;
use crate::weights::packed::GROUP;
use crate::weights::{WeightType, any_quantized};

#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

/// Lists the source files, each with what it compiles to.
macro_rules! sources {
    ($($name:ident = $file:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Source {
            $($name,)*
        }

        /// By [`Source`].
        pub static FATBINS: &[&[u8]] = &[$({
            static ALIGNED: &Aligned<[u8]> =
                &Aligned(*include_bytes!(concat!("../../../kernels/built/", $file, ".fatbin")));
            &ALIGNED.0
        },)*];
    };
}

sources! {
    Adapters = "adapters",
    Attention = "attention",
    Convolution = "convolution",
    Delta = "delta",
    Encoder = "encoder",
    Experts = "experts",
    Peak = "peak",
    Product = "product",
    ProductWide = "product_wide",
    Rows = "rows",
    Sample = "sample",
    Store = "store",
}

/// The types that also have a decoder of their own.
const OWN_DECODERS: [WeightType; 4] = [WeightType::Q8_0, WeightType::Q4_0, WeightType::Q4K, WeightType::Q6K];

/// The ways of a product: by the decoder of its family of types, by its type's own, or with staged loads.
const FAMILY: u8 = 0;
const OWN: u8 = 1;
const STAGED: u8 = 2;

const ATTENTION_SHAPES: [AttentionShape; 4] = [
    AttentionShape { queries: 16, largest_head: 256 },
    AttentionShape { queries: 16, largest_head: 512 },
    AttentionShape { queries: 32, largest_head: 128 },
    AttentionShape { queries: 32, largest_head: 256 },
];

/// The name of the kernels that can read a weight type.
fn decoder(kind: WeightType) -> &'static str {
    match kind {
        WeightType::Bf16 | WeightType::F16 | WeightType::F32 => kind.name(),
        any_quantized!() if kind == WeightType::Mxfp4 => "MXFP4",
        any_quantized!() if kind.codebook_cells().is_some() => "indexed",
        any_quantized!() => "quantized",
    }
}

pub struct Symbol {
    pub source: Source,
    pub name: String,
    pub threads: usize,
}

pub fn symbol_of(kernel: Kernel) -> Symbol {
    let symbol = |source, name: &str, threads| Symbol { source, name: name.into(), threads };
    let cache = |kv_type| if kv_type == KvType::Q8 { "q8" } else { "f16" };
    match kernel {
        Kernel::AddPositions => symbol(Source::Encoder, "add_positions", ROW_THREADS),
        Kernel::Attend(kv_type, AttentionShape { queries, largest_head }) => {
            symbol(Source::Attention, &format!("attend_{queries}x{largest_head}_{}", cache(kv_type)), 256)
        }
        Kernel::AttendBothWays(size) => symbol(Source::Encoder, &format!("attend_both_ways_{size}"), TILE_QUERIES),
        Kernel::ClampExperts => symbol(Source::Experts, "clamp_experts", ROW_THREADS),
        Kernel::CombineExperts => symbol(Source::Experts, "combine_experts", ROW_THREADS),
        Kernel::Convolve => symbol(Source::Convolution, "convolve", CONVOLVE_THREADS),
        Kernel::DeltaPrepare => symbol(Source::Delta, "delta_prepare", 128),
        Kernel::DeltaScan(128) => symbol(Source::Delta, "delta_scan_128", SCAN_COLUMNS * 4),
        Kernel::DeltaScan(_) => symbol(Source::Delta, "delta_scan", SCAN_COLUMNS * 4),
        Kernel::Embed(kind) => symbol(Source::Rows, &format!("embed_{}", decoder(kind)), ROW_THREADS),
        Kernel::ExactGelu => symbol(Source::Encoder, "exact_gelu", ROW_THREADS),
        Kernel::FinishGiven => symbol(Source::Product, "finish_given", SPLIT_WARPS * 32),
        Kernel::FoldPartials => symbol(Source::Attention, "fold_partials", FOLD_THREADS),
        Kernel::GatherRows => symbol(Source::Rows, "gather_rows", ROW_THREADS),
        Kernel::LayerNorm => symbol(Source::Encoder, "layer_norm", 32),
        Kernel::LowerInput => symbol(Source::Adapters, "lower_input", LOWER_RANKS * 16),
        Kernel::MapRows => symbol(Source::Rows, "map_rows", ROW_THREADS),
        Kernel::NormalizeRuns => symbol(Source::Rows, "normalize_runs", ROW_THREADS),
        Kernel::PackRows => symbol(Source::Rows, "pack_rows", ROW_THREADS),
        Kernel::Peak => symbol(Source::Peak, "tensor_peak", 256),
        Kernel::PlaceRoutes => symbol(Source::Experts, "place_routes", ROW_THREADS),
        Kernel::Product { way: STAGED, .. } => symbol(Source::Product, "product_staged", SPLIT_WARPS * 32),
        Kernel::Product { kind, tile: Tile::Wide, way } => {
            let decoder = if way == OWN { kind.name() } else { decoder(kind) };
            symbol(Source::ProductWide, &format!("product_wide_{decoder}"), 128)
        }
        Kernel::Product { kind, tile, .. } => {
            let tile = format!("{tile:?}").to_lowercase();
            symbol(Source::Product, &format!("product_{tile}_{}", decoder(kind)), SPLIT_WARPS * 32)
        }
        Kernel::Route => symbol(Source::Experts, "route", ROW_THREADS),
        Kernel::Sample => symbol(Source::Sample, "sample", SAMPLE_THREADS),
        Kernel::Store(kv_type) => symbol(Source::Store, &format!("store_{}", cache(kv_type)), STORE_WARPS * 32),
        Kernel::SumPools => symbol(Source::Rows, "sum_pools", ROW_THREADS),
    }
}

/// All that a pass can launch. Many share a symbol.
pub fn all_kernels() -> Vec<Kernel> {
    let mut kernels = Kernel::all_but_products(&ATTENTION_SHAPES);
    for kind in WeightType::ALL {
        kernels.extend(Tile::ALL.map(|tile| Kernel::Product { kind, tile, way: FAMILY }));
    }
    for kind in OWN_DECODERS {
        kernels.push(Kernel::Product { kind, tile: Tile::Wide, way: OWN });
        kernels.push(Kernel::Product { kind, tile: Tile::Narrow, way: STAGED });
    }
    kernels
}

pub struct CudaKernels {
    pub multiprocessors: usize,
    pub can_start_early: bool,
}

impl Kernels for CudaKernels {
    fn tiles(&self) -> &'static [Tile] {
        &Tile::ALL
    }

    fn attention_shapes(&self) -> &'static [AttentionShape] {
        &ATTENTION_SHAPES
    }

    fn finishes_in_last_block(&self) -> bool {
        true
    }

    /// Tensor cores take floats in the weights' own precision.
    fn form(&self, kind: WeightType) -> Form {
        match kind {
            WeightType::Bf16 => Form::Bf16,
            WeightType::F16 => Form::F16,
            WeightType::F32 | any_quantized!() => Form::of(kind),
        }
    }

    /// Only the wide tile has kernels for the types with their own decoders.
    fn share_launch(&self, [a, b]: [WeightType; 2], tile: Tile) -> bool {
        tile != Tile::Wide && decoder(a) == decoder(b) && Form::of(a) == Form::of(b)
    }

    fn product(&self, product: Product) -> Option<Launch> {
        let Product { kinds, columns, rows, tile, mut grid, mut args, .. } = product;
        let variants = Variants::from(product.tuning);
        let groups = columns.div_ceil(GROUP);
        let is_paired = args.paired != 0;
        let may_slice = tile == Tile::Narrow && rows <= TILE && !is_paired && args.experts.tiles == 0;
        let slice_groups =
            if may_slice { variants.slice_groups(grid[1], groups, self.multiprocessors) } else { groups };
        if slice_groups < groups {
            args.slices = product.slices;
            grid[2] = groups.div_ceil(slice_groups);
        }
        args.slice_groups = slice_groups as u32;
        args.prefetches_early = (variants.loads != Loads::LatePrefetch).into();

        let have_own_decoders = kinds.iter().all(|kind| OWN_DECODERS.contains(kind));
        let are_alike = kinds.iter().all(|&kind| kind == kinds[0]);
        let can_be_staged = have_own_decoders && columns.is_multiple_of(GROUP) && (are_alike || !is_paired);
        let way = if tile == Tile::Narrow && variants.loads == Loads::Staged && can_be_staged {
            STAGED
        } else if tile == Tile::Wide && have_own_decoders && are_alike {
            OWN
        } else {
            FAMILY
        };
        let mut launch = Launch::new(Kernel::Product { kind: kinds[0], tile, way }, grid, args)?;
        // Only the narrow tile's kernels begin with `wait_for_earlier_kernel`.
        launch.starts_early = tile == Tile::Narrow && variants.starts_early && self.can_start_early;
        Some(launch)
    }

    fn options(&self) -> Option<Options> {
        Some(OPTIONS)
    }
}
