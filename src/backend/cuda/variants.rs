//! Ways to run the narrow tile that give the same bits, and of which only a card can tell the fastest.

use crate::backend::Tuning;
use crate::backend::gpu::args::{SPLIT_WARPS, Tile};
use crate::backend::gpu::kernels::Options;
use crate::backend::gpu::most_sliced_strips;

/// How a warp gets its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Loads {
    /// It asks the L2 cache for its next group before it sums the present one.
    #[default]
    EarlyPrefetch,
    /// It asks afterwards, which takes half as much of a small cache.
    LatePrefetch,
    /// `cp.async` brings its next blocks to shared memory. Only types with their own decoders can, in whole groups.
    Staged,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variants {
    pub loads: Loads,
    /// Split-K: where strips are too few to fill the card, several blocks share a strip's columns.
    pub slices_columns: bool,
    /// Dependent launch: in a graph, a product starts to fetch weights while the kernel before it ends. It needs
    /// compute capability 9.0 and driver 545, and is ignored without them.
    pub starts_early: bool,
}

pub(super) const OPTIONS: Options = Options {
    rows: 2,
    changes: &[
        |best| Variants { starts_early: true, ..best.into() }.tuning(),
        |best| Variants { slices_columns: true, ..best.into() }.tuning(),
        |best| Variants { loads: Loads::LatePrefetch, ..best.into() }.tuning(),
        |best| Variants { loads: Loads::Staged, ..best.into() }.tuning(),
    ],
    all: Variants { loads: Loads::Staged, slices_columns: true, starts_early: true }.tuning(),
    tile: Tile::Narrow,
    name: "the narrow tile, staged, sliced and started early",
};

impl From<Tuning> for Variants {
    fn from(Tuning(number): Tuning) -> Self {
        let loads = [Loads::EarlyPrefetch, Loads::LatePrefetch, Loads::Staged][number / 4 % 3];
        Self { loads, slices_columns: number & 2 != 0, starts_early: number & 1 != 0 }
    }
}

impl Variants {
    pub const fn tuning(self) -> Tuning {
        Tuning(4 * self.loads as usize + 2 * self.slices_columns as usize + self.starts_early as usize)
    }

    /// The groups of columns that each block takes, in a product of this many strips and groups.
    pub(super) fn slice_groups(self, strips: usize, groups: usize, multiprocessors: usize) -> usize {
        // Two blocks fit a multiprocessor.
        let most_slices = 2 * multiprocessors / strips;
        // A matrix as thin as a router would leave nearly all of any card idle, so this needs no trial.
        let is_thin = strips * SPLIT_WARPS <= multiprocessors && groups <= most_slices;
        if strips > most_sliced_strips(groups) {
            groups
        } else if is_thin {
            1
        } else if self.slices_columns {
            groups.div_ceil(most_slices.max(1)).next_multiple_of(SPLIT_WARPS).min(groups)
        } else {
            groups
        }
    }
}
