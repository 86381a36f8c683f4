//! The kernels that a pass is made of, and the few ways in which those of one back end differ from another's.

use bytemuck::Pod;

use super::args::{Form, ProductArgs, Slices, Tile};
use crate::backend::Tuning;
use crate::model::{DeltaShape, KvType, Program};
use crate::weights::{BLOCK, WeightType};

const ARGUMENT_WORDS: usize = 45;
pub const MOST_ARGUMENT_BYTES: usize = ARGUMENT_WORDS * size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    AddPositions,
    Attend(KvType, AttentionShape),
    /// For heads of up to this size: 32 or 64.
    AttendBothWays(usize),
    ClampExperts,
    CombineExperts,
    Convolve,
    DeltaPrepare,
    /// For keys of this size.
    DeltaScan(usize),
    Embed(WeightType),
    ExactGelu,
    /// Finishes products that the CPU has computed.
    FinishGiven,
    FoldPartials,
    GatherRows,
    LayerNorm,
    LowerInput,
    MapRows,
    NormalizeRuns,
    PackRows,
    /// Multiplies as fast as the card can, for `gpu-check`.
    Peak,
    PlaceRoutes,
    /// `kind` is the type of its first matrix, and `way` is the back end's own number for one of its kernels.
    Product {
        kind: WeightType,
        tile: Tile,
        way: u8,
    },
    Route,
    Sample,
    Store(KvType),
    SumPools,
}

impl Kernel {
    /// Those without parameters that any model may need, those that only experts do, and those that only encoders do.
    pub const COMMON: [Self; 9] = [
        Self::FinishGiven,
        Self::FoldPartials,
        Self::GatherRows,
        Self::LowerInput,
        Self::MapRows,
        Self::NormalizeRuns,
        Self::PackRows,
        Self::Sample,
        Self::SumPools,
    ];
    pub const OF_EXPERTS: [Self; 4] = [Self::Route, Self::PlaceRoutes, Self::ClampExperts, Self::CombineExperts];
    pub const OF_ENCODERS: [Self; 3] = [Self::AddPositions, Self::LayerNorm, Self::ExactGelu];

    /// For a back end with these attention kernels.
    pub fn all_but_products(attention_shapes: &[AttentionShape]) -> Vec<Self> {
        let mut kernels = [&Self::COMMON[..], &Self::OF_EXPERTS, &Self::OF_ENCODERS].concat();
        kernels.extend([Self::Convolve, Self::DeltaPrepare, Self::Peak]);
        kernels.extend([32, 64].map(Self::AttendBothWays));
        kernels.extend((BLOCK..=DeltaShape::MAX_SIZE).step_by(BLOCK).map(Self::DeltaScan));
        kernels.extend(WeightType::ALL.map(Self::Embed));
        for kv_type in [KvType::F16, KvType::Q8] {
            kernels.push(Self::Store(kv_type));
            kernels.extend(attention_shapes.iter().map(|&shape| Self::Attend(kv_type, shape)));
        }
        kernels
    }

    pub fn attend_both_ways(head_size: usize) -> Self {
        Self::AttendBothWays(if head_size <= 32 { 32 } else { 64 })
    }
}

/// What one block of an attention kernel holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub queries: usize,
    pub largest_head: usize,
}

/// A kernel with its grid and arguments.
#[derive(Clone, Copy, PartialEq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    /// Whether a graph may start it while the kernel before it still runs. Only the kernel's own back end can tell.
    pub starts_early: bool,
    argument_bytes: usize,
    arguments: [u64; ARGUMENT_WORDS],
}

impl Launch {
    /// `None` for an empty grid, which has nothing to do.
    pub fn new<Args: Pod>(kernel: Kernel, grid: [usize; 3], args: Args) -> Option<Self> {
        const { assert!(size_of::<Args>() <= MOST_ARGUMENT_BYTES) };
        let argument_bytes = size_of::<Args>();
        let mut arguments = [0; ARGUMENT_WORDS];
        bytemuck::cast_slice_mut(&mut arguments)[..argument_bytes].copy_from_slice(bytemuck::bytes_of(&args));
        let grid = grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        (!grid.contains(&0)).then_some(Self { kernel, grid, starts_early: false, argument_bytes, arguments })
    }

    pub fn arguments(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.arguments)[..self.argument_bytes]
    }
}

/// A launch of matrix products, before its back end has chosen a kernel.
pub struct Product<'a> {
    /// Of its matrices.
    pub kinds: &'a [WeightType],
    pub columns: usize,
    pub rows: usize,
    pub tile: Tile,
    pub tuning: Tuning,
    pub grid: [usize; 3],
    pub args: ProductArgs,
    /// Scratch, in case the back end slices the columns.
    pub slices: Slices,
}

/// The choices of kernels that only a card can rank.
#[derive(Clone, Copy)]
pub struct Options {
    /// The rows of a pass in which they matter.
    pub rows: usize,
    /// Each races the best so far.
    pub changes: &'static [fn(Tuning) -> Tuning],
    /// A choice that runs all the optional kernels in this tile, and its name.
    pub all: Tuning,
    pub tile: Tile,
    pub name: &'static str,
}

pub trait Kernels: Send {
    /// In ascending order. The narrow, the small and the wide tile are among them.
    fn tiles(&self) -> &'static [Tile];

    /// The shapes of its attention kernels, with smaller blocks first.
    fn attention_shapes(&self) -> &'static [AttentionShape];

    /// Whether the last block of a kernel to finish can do the next small job, which saves a launch.
    fn finishes_in_last_block(&self) -> bool;

    fn form(&self, kind: WeightType) -> Form {
        Form::of(kind)
    }

    /// Whether matrices of two different types, with one input, share a launch.
    fn share_launch(&self, kinds: [WeightType; 2], tile: Tile) -> bool;

    fn product(&self, product: Product) -> Option<Launch>;

    fn options(&self) -> Option<Options>;

    /// Every kernel that this program may launch, if they have to be built first.
    fn needed_by(&self, _program: &Program, _kv_type: KvType, _tuning: Tuning) -> Vec<Kernel> {
        Vec::new()
    }
}

/// The shape that takes a task's queries in the fewest blocks.
pub fn attention_shape(kernels: &dyn Kernels, queries: usize, head_size: usize) -> AttentionShape {
    let fitting = kernels.attention_shapes().iter().filter(|shape| head_size <= shape.largest_head);
    *fitting.min_by_key(|shape| queries.div_ceil(shape.queries)).expect("a kernel takes every head")
}

/// What decides which kernels a product takes.
#[derive(Clone, Copy, Default)]
pub struct Choices {
    pub forced_tile: Option<Tile>,
    pub forced_tuning: Option<Tuning>,
    /// The fastest in the trial at load.
    pub tuning: Tuning,
}

impl Choices {
    /// Named choices that between them run every product kernel.
    pub fn forced(kernels: &dyn Kernels) -> Vec<(String, Self)> {
        let of_tile = |tile| Self { forced_tile: Some(tile), ..Self::default() };
        let tiles = kernels.tiles().iter().map(|&tile| (format!("the {tile:?} tile").to_lowercase(), of_tile(tile)));
        let optional = kernels
            .options()
            .map(|options| (options.name.into(), Self { forced_tuning: Some(options.all), ..of_tile(options.tile) }));
        tiles.chain(optional).collect()
    }

    pub fn tuning(&self) -> Tuning {
        self.forced_tuning.unwrap_or(self.tuning)
    }
}
