//! The integer product of one group of quantized weights, for every type: one tile, fed from its `Format`.
//!
//! Tiles read the packed group directly, unless so many tokens need its codes that it pays to unpack them once: those
//! share one expansion to a byte per code. It loses nothing, so both ways give the same bits.

mod codebook;
mod expanded;
mod packed;
mod sums;

use super::inputs::Int8Group;
use super::tile::{Lanes, first};
use crate::backend::cpu::simd::{Simd, pairs};
use crate::weights::WeightType;
use crate::weights::packed::STRIP;

const CELL_BYTES: usize = 4 * STRIP;
const BLOCK_BYTES: usize = 8 * CELL_BYTES;

/// What it takes to unpack a code.
#[derive(Clone, Copy)]
enum Cost {
    Nothing,
    /// A shift and a mask.
    Shift,
    /// A second plane, or a table of values.
    Shuffle,
    Codebook,
}

/// A group of weights as the tile reads it.
trait Weights {
    /// What a block's codes are taken from.
    type Block;

    /// Codes have this many bits, and count from the middle unless there is a minimum.
    const BITS: u32;
    const SPANS: usize;
    const HAS_MINIMUM: bool;
    const HAS_INTEGER_SCALES: bool;
    const COST: Cost;
    /// Whether a [`Weights::Block`] is read a lane at a time, which is faster from memory than from registers.
    const IS_READ_BY_LANE: bool = false;
    /// If so, there are at least two tokens.
    const IS_EXPANDED: bool = false;

    fn blocks(&self) -> usize;
    fn block<S: Simd>(&self, s: S, block: usize) -> Self::Block;
    /// The codes of columns `4 * quad..4 * quad + 4`. Each half's quads must be asked for in ascending order.
    fn codes<S: Simd>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I;
    /// The scale (`field` 0) or the minimum (1) of a block. With integer scales, block 0 has the group's factors.
    fn scale<S: Simd>(&self, s: S, block: usize, field: usize, half: usize) -> S::F;
    /// The integer scale of a span, counted through the group, as [`as_multiplier`] gives it.
    fn multiplier<S: Simd>(&self, s: S, span: usize, half: usize) -> S::I;
    /// The integer minimums of span `2 * pair` and the next.
    fn minimums<S: Simd>(&self, s: S, pair: usize, half: usize) -> S::I;
}

/// Whether the dots of a whole span add up in pairs of 16 bits, to be widened once.
const fn sums_in_pairs<S: Simd, W: Weights>() -> bool {
    let largest_code = if W::HAS_MINIMUM { (1 << W::BITS) - 1 } else { 1 << (W::BITS - 1) };
    S::SUMS_IN_16_BITS && 16 / W::SPANS * largest_code * 127 <= i16::MAX as usize
}

/// Gives an integer scale the shape of the sums that it multiplies.
#[inline(always)]
fn as_multiplier<S: Simd, W: Weights>(s: S, scale: S::I) -> S::I {
    if const { sums_in_pairs::<S, W>() } { pairs(s, scale, scale) } else { scale }
}

/// Makes the compiler keep a block in memory if it is read a lane at a time.
#[inline(always)]
fn hold<W: Weights>(block: &W::Block) -> &W::Block {
    if W::IS_READ_BY_LANE { std::hint::black_box(block) } else { block }
}

#[inline(always)]
fn cell<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I {
    s.load_bytes(first(&block[cell * CELL_BYTES + half % 2 * 64..]))
}

#[inline(always)]
fn store_cell<S: Simd>(s: S, block: &mut [u8; BLOCK_BYTES], cell: usize, half: usize, codes: S::I) {
    block.as_chunks_mut::<64>().0[2 * cell + half] = s.to_bytes(codes);
}

/// What a group is multiplied by, and where the results are added.
struct Tokens<'a> {
    inputs: &'a [Int8Group],
    totals: &'a mut [Lanes],
}

/// `totals += group · inputs` for each group of a strip, with its tokens' inputs.
#[inline(always)]
pub fn strip<'a, S: Simd, const KIND: usize>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [Int8Group])>,
    totals: &mut [Lanes],
) {
    if const { WeightType::ALL[KIND].codebook_cells().is_some() } {
        codebook::strip::<S, KIND>(s, groups, totals);
    } else {
        multiply_groups(s, groups, totals, packed::Packed::<KIND>::new);
    }
}

/// `read` finds the weights in a group's bytes.
#[inline(always)]
fn multiply_groups<'a, S: Simd, W: Weights>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [Int8Group])>,
    totals: &mut [Lanes],
    read: impl Fn(&'a [u8]) -> W,
) {
    let most = const { most_unexpanded_tokens::<S, W>() };
    if const { most_unexpanded_tokens::<S, W>() > 0 } && totals.len() <= most {
        for (group, inputs) in groups {
            sums::tiles(s, read(group), group, Tokens { inputs, totals });
        }
    } else if const { is_ever_expanded::<S, W>() } {
        let mut room = bytemuck::Zeroable::zeroed();
        for (group, inputs) in groups {
            expanded::product(s, read(group), group, &mut room, Tokens { inputs, totals });
        }
    }
}

/// Each tile of these tokens unpacks the codes for itself.
const fn most_unexpanded_tokens<S: Simd, W: Weights>() -> usize {
    match W::COST {
        _ if S::DOTS_OCTETS && !W::IS_EXPANDED => 0,
        Cost::Nothing => usize::MAX,
        Cost::Shift if S::WIDE => usize::MAX,
        Cost::Shift => 2 * S::UNPACKING_TOKENS,
        Cost::Shuffle if S::WIDE => 2 * S::UNPACKING_TOKENS,
        Cost::Shuffle => 2,
        Cost::Codebook => 1,
    }
}

const fn is_ever_expanded<S: Simd, W: Weights>() -> bool {
    most_unexpanded_tokens::<S, W>() < usize::MAX
}
