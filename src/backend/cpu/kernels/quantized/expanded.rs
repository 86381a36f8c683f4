//! A group of weights unpacked to a byte per code, for many tokens to share.

use super::{BLOCK_BYTES, Cost, Tokens, Weights, cell, hold, is_ever_expanded, store_cell, sums};
use crate::backend::cpu::kernels::inputs::offset_bits;
use crate::backend::cpu::simd::{LANES, Simd};
use crate::weights::packed::GROUP_BLOCKS;

/// A vector for each half of a strip.
type Halves = [[u8; 4 * LANES]; 2];

/// Room for one expanded group. Its fields are what the methods of [`Weights`] give.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct Expansion {
    codes: [[u8; BLOCK_BYTES]; GROUP_BLOCKS],
    /// `[block][field]`.
    scales: [[Halves; 2]; GROUP_BLOCKS],
    multipliers: [Halves; 2 * GROUP_BLOCKS],
    minimums: [Halves; GROUP_BLOCKS],
}

struct Expanded<'a, const BITS: u32, const SPANS: usize, const HAS_MINIMUM: bool, const HAS_INTEGER_SCALES: bool> {
    room: &'a Expansion,
    blocks: usize,
}

impl<'a, const BITS: u32, const SPANS: usize, const HAS_MINIMUM: bool, const HAS_INTEGER_SCALES: bool> Weights
    for Expanded<'a, BITS, SPANS, HAS_MINIMUM, HAS_INTEGER_SCALES>
{
    type Block = &'a [u8];

    const BITS: u32 = BITS;
    const SPANS: usize = SPANS;
    const HAS_MINIMUM: bool = HAS_MINIMUM;
    const HAS_INTEGER_SCALES: bool = HAS_INTEGER_SCALES;
    const COST: Cost = Cost::Nothing;
    const IS_EXPANDED: bool = true;

    #[inline(always)]
    fn blocks(&self) -> usize {
        if HAS_INTEGER_SCALES { GROUP_BLOCKS } else { self.blocks }
    }

    #[inline(always)]
    fn block<S: Simd>(&self, _: S, block: usize) -> Self::Block {
        &self.room.codes[block]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I {
        cell(s, block, quad, half)
    }

    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, block: usize, field: usize, half: usize) -> S::F {
        s.as_float(s.load_bytes(&self.room.scales[block][field][half % 2]))
    }

    #[inline(always)]
    fn multiplier<S: Simd>(&self, s: S, span: usize, half: usize) -> S::I {
        s.load_bytes(&self.room.multipliers[span][half % 2])
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, s: S, pair: usize, half: usize) -> S::I {
        s.load_bytes(&self.room.minimums[pair][half % 2])
    }
}

/// The bits of expanded codes. Those that count from the middle get as many as the inputs' offsets are made for, where
/// that costs nothing, which spares each tile a shift. Others get as many as another type has.
const fn expanded_bits<S: Simd, W: Weights>() -> u32 {
    let least = match (S::DOTS_WHOLE_BYTES || S::DOTS_OCTETS, W::HAS_MINIMUM) {
        (true, false) => 8,
        (true, true) => 5,
        (false, false) if S::SUMS_IN_16_BITS => offset_bits::<S>(W::SPANS),
        (false, false) => 7,
        (false, true) => 4,
    };
    if W::BITS > least { W::BITS } else { least }
}

#[inline(always)]
fn expand_scales<S: Simd, W: Weights>(s: S, weights: &W, room: &mut Expansion) {
    for half in 0..2 {
        for block in 0..if W::HAS_INTEGER_SCALES { 1 } else { weights.blocks() } {
            for field in 0..1 + usize::from(W::HAS_MINIMUM) {
                room.scales[block][field][half] = s.to_bytes(s.to_bits(weights.scale(s, block, field, half)));
            }
        }
        if W::HAS_INTEGER_SCALES {
            for span in 0..GROUP_BLOCKS * W::SPANS {
                room.multipliers[span][half] = s.to_bytes(weights.multiplier(s, span, half));
            }
        }
        if W::HAS_INTEGER_SCALES && W::HAS_MINIMUM {
            for pair in 0..GROUP_BLOCKS * W::SPANS / 2 {
                room.minimums[pair][half] = s.to_bytes(weights.minimums(s, pair, half));
            }
        }
    }
}

#[inline(always)]
fn expand_codes<S: Simd, W: Weights>(s: S, weights: &W, room: &mut Expansion) {
    let middles = const { (1 << (expanded_bits::<S, W>() - 1)) - (1 << (W::BITS - 1)) };
    let bias = s.splat_int(if W::HAS_MINIMUM { 0 } else { middles * 0x0101_0101 });
    for block in 0..weights.blocks() {
        let packed = weights.block(s, block);
        let packed = hold::<W>(&packed);
        for half in 0..2 {
            // Two quads at a time, as they may share their work.
            for octet in 0..4 {
                let quad = 2 * octet;
                let codes = [W::codes(s, packed, quad, half), W::codes(s, packed, quad + 1, half)];
                let mut cells = [s.add_int(codes[0], bias), s.add_int(codes[1], bias)];
                if S::DOTS_OCTETS {
                    cells = s.join_quads(const { expanded_bits::<S, W>() }, cells);
                }
                store_cell(s, &mut room.codes[block], quad, half, cells[0]);
                store_cell(s, &mut room.codes[block], quad + 1, half, cells[1]);
            }
        }
    }
}

/// Expands a group and multiplies by it.
#[inline(always)]
pub(super) fn product<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], room: &mut Expansion, tokens: Tokens) {
    expand_scales(s, &weights, room);
    expand_codes(s, &weights, room);
    let blocks = weights.blocks();
    // Types that expand alike share their tiles.
    macro_rules! classes {
        ($(($bits:literal, $spans:literal, $minimum:literal, $integer_scales:literal))*) => {
            const {
                let has_class = $(expands_to::<S, W, Expanded<$bits, $spans, $minimum, $integer_scales>>())||*;
                assert!(has_class || !is_ever_expanded::<S, W>(), "a weight type that is expanded needs a class here");
            }
            $(if const { expands_to::<S, W, Expanded<$bits, $spans, $minimum, $integer_scales>>() } {
                tiles(s, Expanded::<$bits, $spans, $minimum, $integer_scales> { room, blocks }, group, tokens);
            } else)* {
                unreachable!("the other types are never expanded")
            }
        };
    }
    classes! {
        (4, 1, true, false) (5, 1, true, false) (5, 1, false, false) (7, 1, false, false) (8, 1, false, false)
        (4, 1, true, true) (4, 2, true, true) (5, 1, true, true) (5, 2, true, true)
        (5, 1, false, true) (6, 2, false, true) (7, 1, false, true) (7, 2, false, true)
        (8, 1, false, true) (8, 2, false, true)
    }
}

/// The last condition lets the expansion keep `W`'s multipliers as they are.
const fn expands_to<S: Simd, W: Weights, Class: Weights>() -> bool {
    is_ever_expanded::<S, W>()
        && expanded_bits::<S, W>() == Class::BITS
        && W::SPANS == Class::SPANS
        && W::HAS_MINIMUM == Class::HAS_MINIMUM
        && W::HAS_INTEGER_SCALES == Class::HAS_INTEGER_SCALES
        && super::sums_in_pairs::<S, W>() == super::sums_in_pairs::<S, Class>()
}

#[inline(never)]
fn tiles<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], tokens: Tokens) {
    s.vectorize(
        #[inline(always)]
        || sums::tiles(s, weights, group, tokens),
    );
}
