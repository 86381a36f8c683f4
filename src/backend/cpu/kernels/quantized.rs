//! The integer product of one group of quantized weights, for every type: one tile, fed from its [`Format`].
//!
//! Tiles read the packed group directly, unless its codes are costly to unpack and many tokens need them: those share
//! one expansion to a byte per code. It loses nothing, so both ways give the same bits.

use super::codebook;
use super::inputs::Int8Block;
use super::tile::{Ahead, Lanes, Tile, add_parts, first, half_of, run_tiles, tile_count};
use crate::backend::cpu::simd::{Simd, dot_run};
use crate::weights::packed::{GROUP_BLOCKS, STRIP, field_mask, group_bytes, planes};
use crate::weights::{BLOCK, Format, Scales, WeightType};

pub const CELL_BYTES: usize = 4 * STRIP;
pub const BLOCK_BYTES: usize = 8 * CELL_BYTES;

pub type InputGroup = [Int8Block; GROUP_BLOCKS];

/// What it takes to unpack a code.
#[derive(Clone, Copy)]
pub enum Cost {
    /// A shift and a mask at most.
    Shift,
    /// A second plane, or a table of values.
    Shuffle,
    Codebook,
}

/// A group of weights as the tile reads it.
pub trait Weights {
    /// What a block's codes are taken from.
    type Block;

    /// Codes have this many bits, and count from the middle unless there is a minimum.
    const BITS: u32;
    const SPANS: usize;
    const HAS_MINIMUM: bool;
    const COST: Cost;
    /// Whether a [`Weights::Block`] is read a lane at a time, which is faster from memory than from registers.
    const IS_READ_BY_LANE: bool = false;
    /// The fewest tokens that it is ever multiplied by.
    const LEAST_TOKENS: usize = 1;

    fn blocks(&self) -> usize;
    fn block<S: Simd>(&self, s: S, block: usize) -> Self::Block;
    /// The codes of columns `4 * quad..4 * quad + 4`. Each half's quads must be asked for in ascending order.
    fn codes<S: Simd>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I;
    /// The scale (`field` 0) or the minimum (1) of a span, counted through the group.
    fn scale<S: Simd>(&self, s: S, span: usize, field: usize, half: usize) -> S::F;
}

/// Makes the compiler keep a block in memory if it is read a lane at a time.
#[inline(always)]
fn hold<W: Weights>(block: &W::Block) -> &W::Block {
    if W::IS_READ_BY_LANE { std::hint::black_box(block) } else { block }
}

#[inline(always)]
pub fn cell<S: Simd>(s: S, block: &[u8], cell: usize, half: usize) -> S::I {
    s.load_bytes(first(&block[cell * CELL_BYTES + half % 2 * 64..]))
}

#[inline(always)]
pub fn store_cell<S: Simd>(s: S, block: &mut [u8; BLOCK_BYTES], cell: usize, half: usize, codes: S::I) {
    block.as_chunks_mut::<64>().0[2 * cell + half] = s.to_bytes(codes);
}

struct Packed<'a, const KIND: usize> {
    blocks: usize,
    halves: &'a [[u8; 32]],
    bytes: &'a [[u8; 16]],
    codes: &'a [u8],
}

impl<'a, const KIND: usize> Packed<'a, KIND> {
    const FORMAT: Format = WeightType::ALL[KIND].format().unwrap();

    #[inline(always)]
    fn new(group: &'a [u8]) -> Self {
        let blocks = if const { WeightType::ALL[KIND].file_block().0 == BLOCK } {
            (group.len() / const { group_bytes(WeightType::ALL[KIND], GROUP_BLOCKS) / GROUP_BLOCKS }).min(GROUP_BLOCKS)
        } else {
            GROUP_BLOCKS
        };
        let (halves, rest) = group.split_at(2 * STRIP * Self::FORMAT.header(blocks).0);
        let (bytes, codes) = rest.split_at(STRIP * Self::FORMAT.header(blocks).1);
        Self { blocks, halves: halves.as_chunks().0, bytes: bytes.as_chunks().0, codes }
    }
}

impl<'a, const KIND: usize> Weights for Packed<'a, KIND> {
    type Block = &'a [u8];

    const BITS: u32 = Self::FORMAT.value_bits();
    const SPANS: usize = Self::FORMAT.spans;
    const HAS_MINIMUM: bool = Self::FORMAT.has_minimum;
    const COST: Cost = if Self::FORMAT.values.table().is_some() || !Self::FORMAT.bits.is_power_of_two() {
        Cost::Shuffle
    } else {
        Cost::Shift
    };

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.blocks
    }

    #[inline(always)]
    fn block<S: Simd>(&self, _: S, block: usize) -> Self::Block {
        let bytes = Self::FORMAT.bits as usize * CELL_BYTES;
        &self.codes[block * bytes..][..bytes]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I {
        #[inline(always)]
        fn plane<S: Simd>(s: S, block: &[u8], (first, bits, to): (usize, u32, u32), quad: u32, half: usize) -> S::I {
            let (stored, from) = (cell(s, block, first + (quad % bits) as usize, half), quad / bits * bits);
            let moved = if from >= to { s.shift_right(stored, from - to) } else { s.shift_left(stored, to - from) };
            s.and(moved, s.splat_int((field_mask(bits) << to) as i32))
        }
        let [low, high] = const { planes(Self::FORMAT) };
        let codes = plane(s, block, low, quad as u32, half);
        if const { Self::FORMAT.values.table().is_some() } {
            s.look_up(&const { biased_table(Self::FORMAT) }, codes)
        } else if const { Self::FORMAT.bits.is_power_of_two() } {
            codes
        } else {
            s.or(codes, plane(s, block, high, quad as u32, half))
        }
    }

    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, span: usize, field: usize, half: usize) -> S::F {
        let (index, half) = (span * Self::FORMAT.fields() + field, half % 2);
        let multiplier = match const { Self::FORMAT.scales } {
            Scales::Halves => return s.load_f16(&self.halves[2 * index + half]),
            Scales::Powers => return power_of_two(s, s.load_i8(&self.bytes[2 * index + half])),
            Scales::Bytes => s.load_i8(&self.bytes[2 * index + half]),
            Scales::Nibbles => {
                s.and(s.shift_right(s.load_i8(&self.bytes[2 * span + half]), 4 * field as u32), s.splat_int(15))
            }
        };
        s.mul(s.load_f16(&self.halves[2 * field + half]), s.to_float(multiplier))
    }
}

/// A non-linear type's values as codes that count from the middle.
pub const fn biased_table(format: Format) -> [u8; 16] {
    let mut codes = [0; 16];
    let Some(values) = format.values.table() else { return codes };
    let mut index = 0;
    while index < codes.len() {
        codes[index] = (values[index] as u8).wrapping_add(1 << (format.value_bits() - 1));
        index += 1;
    }
    codes
}

/// For powers from -128 to 127.
#[inline(always)]
fn power_of_two<S: Simd>(s: S, power: S::I) -> S::F {
    let normal = s.shift_left(s.add_int(power, s.splat_int(127)), 23);
    // These bits are those of the two subnormal powers, and are less than the bits of any other.
    let subnormal = s.shift_left(s.add_int(power, s.splat_int(129)), 21);
    s.as_float(s.max_int(normal, subnormal))
}

/// Room for one expanded group.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Expansion {
    codes: [[u8; BLOCK_BYTES]; GROUP_BLOCKS],
    /// `[span][field]`.
    scales: [[Lanes; 2]; 2 * GROUP_BLOCKS],
}

struct Expanded<'a, const BITS: u32, const SPANS: usize, const HAS_MINIMUM: bool> {
    codes: &'a [[u8; BLOCK_BYTES]],
    scales: &'a [[Lanes; 2]; 2 * GROUP_BLOCKS],
}

impl<'a, const BITS: u32, const SPANS: usize, const HAS_MINIMUM: bool> Weights
    for Expanded<'a, BITS, SPANS, HAS_MINIMUM>
{
    type Block = &'a [u8];

    const BITS: u32 = BITS;
    const SPANS: usize = SPANS;
    const HAS_MINIMUM: bool = HAS_MINIMUM;
    const COST: Cost = Cost::Shift;
    const LEAST_TOKENS: usize = 2;

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.codes.len()
    }

    #[inline(always)]
    fn block<S: Simd>(&self, _: S, block: usize) -> Self::Block {
        &self.codes[block]
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: &Self::Block, quad: usize, half: usize) -> S::I {
        cell(s, block, quad, half)
    }

    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, span: usize, field: usize, half: usize) -> S::F {
        s.load(&self.scales[span][field].as_chunks().0[half % 2])
    }
}

/// What a group is multiplied by, and where the results are added.
struct Tokens<'a> {
    inputs: &'a [InputGroup],
    totals: &'a mut [Lanes],
}

/// `totals += group · inputs` for each group of a strip, with its tokens' inputs.
#[inline(always)]
pub fn strip<'a, S: Simd, const KIND: usize>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [InputGroup])>,
    totals: &mut [Lanes],
) {
    if const { WeightType::ALL[KIND].codebook_cells().is_some() } {
        codebook::strip::<S, KIND>(s, groups, totals);
    } else {
        multiply_groups(s, groups, totals, Packed::<KIND>::new);
    }
}

/// `read` finds the weights in a group's bytes.
#[inline(always)]
pub fn multiply_groups<'a, S: Simd, W: Weights>(
    s: S,
    groups: impl Iterator<Item = (&'a [u8], &'a [InputGroup])>,
    totals: &mut [Lanes],
    read: impl Fn(&'a [u8]) -> W,
) {
    if const { !matches!(W::COST, Cost::Shift) } && totals.len() > const { most_unexpanded_tokens::<S, W>() } {
        let mut room = bytemuck::Zeroable::zeroed();
        for (group, inputs) in groups {
            expanded_product(s, read(group), group, &mut room, Tokens { inputs, totals });
        }
    } else {
        for (group, inputs) in groups {
            tiles(s, read(group), group, Tokens { inputs, totals });
        }
    }
}

/// Each tile of these tokens unpacks the codes for itself.
const fn most_unexpanded_tokens<S: Simd, W: Weights>() -> usize {
    match W::COST {
        Cost::Shift => usize::MAX,
        Cost::Shuffle if S::WIDE => 2 * S::QUANTIZED_TOKENS,
        Cost::Shuffle => 2,
        Cost::Codebook => 1,
    }
}

/// The bits of expanded codes: 8 where that costs nothing and spares each tile a shift, otherwise the fewest that
/// another type has too.
const fn expanded_bits<S: Simd, W: Weights>() -> u32 {
    match (S::DOTS_WHOLE_BYTES, W::HAS_MINIMUM) {
        (true, false) => 8,
        (true, true) => 5,
        (false, _) if W::BITS < 4 => 4,
        (false, _) if W::BITS == 5 && W::SPANS == 2 => 6,
        (false, _) => W::BITS,
    }
}

#[inline(always)]
fn expanded_product<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], room: &mut Expansion, tokens: Tokens) {
    for span in 0..weights.blocks() * W::SPANS {
        for field in 0..1 + usize::from(W::HAS_MINIMUM) {
            for half in 0..2 {
                *half_of(&mut room.scales[span][field], half) = s.to_array(weights.scale(s, span, field, half));
            }
        }
    }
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
                store_cell(s, &mut room.codes[block], quad, half, s.add_int(codes[0], bias));
                store_cell(s, &mut room.codes[block], quad + 1, half, s.add_int(codes[1], bias));
            }
        }
    }
    let codes = &room.codes[..weights.blocks()];
    // Types that expand alike share their tiles.
    macro_rules! classes {
        ($(($bits:literal, $spans:literal, $minimum:literal))*) => {
            const {
                let has_class = $(expands_to::<S, W>($bits, $spans, $minimum))||*;
                assert!(has_class || matches!(W::COST, Cost::Shift), "a costly weight type needs a class here");
            }
            $(if const { expands_to::<S, W>($bits, $spans, $minimum) } {
                expanded_tiles(s, Expanded::<$bits, $spans, $minimum> { codes, scales: &room.scales }, group, tokens);
            } else)* {
                unreachable!("only costly types are expanded")
            }
        };
    }
    classes!((4, 2, false)(5, 1, false)(5, 1, true)(6, 2, false)(7, 1, false)(7, 2, false)(8, 1, false)(8, 2, false));
}

const fn expands_to<S: Simd, W: Weights>(bits: u32, spans: usize, has_minimum: bool) -> bool {
    expanded_bits::<S, W>() == bits && W::SPANS == spans && W::HAS_MINIMUM == has_minimum
}

#[inline(never)]
fn expanded_tiles<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], tokens: Tokens) {
    s.vectorize(
        #[inline(always)]
        || tiles(s, weights, group, tokens),
    );
}

#[inline(always)]
fn tiles<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], Tokens { inputs, totals }: Tokens) {
    let tiles = tile_count::<S>(inputs.len(), QuantizedTile::<S, W>::TOKENS);
    let (ahead, lines) =
        (Ahead::line_by_line(group.as_ptr_range().end), group.len().div_ceil(64 * tiles * weights.blocks()));
    run_tiles::<S, _>(inputs.len(), &mut QuantizedTile { s, weights, inputs, totals, ahead, lines });
}

struct QuantizedTile<'a, S, W> {
    s: S,
    weights: W,
    inputs: &'a [InputGroup],
    totals: &'a mut [Lanes],
    ahead: Ahead,
    /// Cache lines to fetch with each block, so that all tiles together fetch the next group.
    lines: usize,
}

impl<S: Simd, W: Weights> Tile for QuantizedTile<'_, S, W> {
    const TOKENS: usize = {
        let most = most_unexpanded_tokens::<S, W>();
        if most < S::QUANTIZED_TOKENS { most } else { S::QUANTIZED_TOKENS }
    };
    const LEAST_TOKENS: usize = if S::QUANTIZED_TOKENS > 2 { W::LEAST_TOKENS } else { 1 };

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        let (s, weights) = (self.s, &self.weights);
        let inputs = &self.inputs[token..][..TOKENS];
        let mut ahead = self.ahead;
        let zero = [[s.splat_int(0); HALVES]; TOKENS];
        let mut sums = Sums::<S, HALVES, TOKENS> { run: zero, span: zero, parts: [[s.splat(0.0); HALVES]; TOKENS] };
        for block in 0..weights.blocks().min(GROUP_BLOCKS) {
            ahead.keep_pace(64 * self.lines);
            let codes = weights.block(s, block);
            let at = Block { weights, codes: hold::<W>(&codes), inputs, block, half };
            // Written out, as the compiler would leave a loop this large rolled, with its shifts variable.
            sums.add_quad::<W, 0>(s, &at);
            sums.add_quad::<W, 1>(s, &at);
            sums.add_quad::<W, 2>(s, &at);
            sums.add_quad::<W, 3>(s, &at);
            sums.add_quad::<W, 4>(s, &at);
            sums.add_quad::<W, 5>(s, &at);
            sums.add_quad::<W, 6>(s, &at);
            sums.add_quad::<W, 7>(s, &at);
        }
        self.ahead = ahead;
        add_parts(s, &sums.parts, half, &mut self.totals[token..]);
    }
}

/// The block that a tile is working on.
struct Block<'a, W: Weights> {
    weights: &'a W,
    codes: &'a W::Block,
    inputs: &'a [InputGroup],
    block: usize,
    half: usize,
}

/// A tile's registers, each `[token][half]`: a run of dots, the span that the run is part of, and the group.
struct Sums<S: Simd, const HALVES: usize, const TOKENS: usize> {
    run: [[S::I; HALVES]; TOKENS],
    span: [[S::I; HALVES]; TOKENS],
    parts: [[S::F; HALVES]; TOKENS],
}

/// Whether a run of dots, and whether a span, ends before this quad.
const fn ends_before<S: Simd, W: Weights>(quad: usize) -> (bool, bool) {
    let span_ends = quad.is_multiple_of(8 / W::SPANS);
    (span_ends || quad.is_multiple_of(dot_run::<S>(W::BITS)), span_ends)
}

impl<S: Simd, const HALVES: usize, const TOKENS: usize> Sums<S, HALVES, TOKENS> {
    /// Takes in four columns.
    #[inline(always)]
    fn add_quad<W: Weights, const QUAD: usize>(&mut self, s: S, at: &Block<W>) {
        let span = QUAD * W::SPANS / 8;
        let mut codes = [s.splat_int(0); HALVES];
        for h in 0..HALVES {
            codes[h] = W::codes(s, at.codes, QUAD, at.half + h);
        }
        for t in 0..TOKENS {
            let input = &at.inputs[t][at.block];
            if const { ends_before::<S, W>(QUAD).1 } {
                let offset = if W::HAS_MINIMUM { 0 } else { input.offset(W::SPANS, span) >> (8 - W::BITS) };
                self.span[t] = [s.splat_int(offset); HALVES];
            }
            let four = s.splat_int(i32::from_ne_bytes(*first(&input.codes[4 * QUAD..])));
            for h in 0..HALVES {
                if const { ends_before::<S, W>(QUAD).0 } {
                    self.run[t][h] = s.dot_start(W::BITS, self.span[t][h]);
                }
                self.run[t][h] = s.pin(s.dot(W::BITS, self.run[t][h], codes[h], four));
                if const { ends_before::<S, W>(QUAD + 1).0 } {
                    self.span[t][h] = s.dot_end(W::BITS, self.run[t][h], self.span[t][h]);
                }
            }
        }
        if const { ends_before::<S, W>(QUAD + 1).1 } {
            self.add_span(s, at, span);
        }
    }

    #[inline(always)]
    fn add_span<W: Weights>(&mut self, s: S, at: &Block<W>, span: usize) {
        for h in 0..HALVES {
            let scale = at.weights.scale(s, at.block * W::SPANS + span, 0, at.half + h);
            for t in 0..TOKENS {
                let scale = s.mul(scale, s.splat(at.inputs[t][at.block].scale));
                let part = s.fma(s.to_float(self.span[t][h]), scale, self.parts[t][h]);
                self.parts[t][h] = s.as_float(s.pin(s.to_bits(part)));
            }
        }
        if const { W::HAS_MINIMUM } {
            for h in 0..HALVES {
                let minimum = at.weights.scale(s, at.block * W::SPANS + span, 1, at.half + h);
                for t in 0..TOKENS {
                    let sum = s.splat(at.inputs[t][at.block].sum(W::SPANS, span));
                    self.parts[t][h] = s.fma(minimum, sum, self.parts[t][h]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::simd::{InstructionSet, with_simd};

    #[test]
    fn every_power_of_two_is_exact() {
        for set in InstructionSet::available() {
            for power in -128..=127 {
                let got = with_simd!(set, |s| s.to_array(power_of_two(s, s.splat_int(power))));
                assert_eq!(got, [2f64.powi(power) as f32; 16], "{}", set.name());
            }
        }
    }
}
