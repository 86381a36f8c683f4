//! The weights of the types without a codebook, read from their packed group.

use super::{CELL_BYTES, Cost, Weights, as_multiplier, cell};
use crate::backend::cpu::simd::{Simd, pairs};
use crate::weights::packed::{GROUP_BLOCKS, Plane, STRIP, field_mask, group_bytes, planes};
use crate::weights::{BLOCK, Format, Scales, WeightType};

pub(super) struct Packed<'a, const KIND: usize> {
    blocks: usize,
    halves: &'a [[u8; 32]],
    bytes: &'a [[u8; 16]],
    codes: &'a [u8],
}

impl<'a, const KIND: usize> Packed<'a, KIND> {
    const FORMAT: Format = WeightType::ALL[KIND].format().unwrap();

    #[inline(always)]
    pub(super) fn new(group: &'a [u8]) -> Self {
        let blocks = if const { WeightType::ALL[KIND].block_columns() == BLOCK } {
            (group.len() / const { group_bytes(WeightType::ALL[KIND], GROUP_BLOCKS) / GROUP_BLOCKS }).min(GROUP_BLOCKS)
        } else {
            GROUP_BLOCKS
        };
        let (halves, rest) = group.split_at(2 * STRIP * Self::FORMAT.header(blocks).halves);
        let (bytes, codes) = rest.split_at(STRIP * Self::FORMAT.header(blocks).bytes);
        Self { blocks, halves: halves.as_chunks().0, bytes: bytes.as_chunks().0, codes }
    }

    /// A span's integer scale (`field` 0) or minimum (1).
    #[inline(always)]
    fn integer<S: Simd>(&self, s: S, span: usize, field: usize, half: usize) -> S::I {
        if const { matches!(Self::FORMAT.scales, Scales::Nibbles) } {
            let both = s.load_i8(&self.bytes[2 * span + half % 2]);
            s.and(s.shift_right(both, 4 * field as u32), s.splat_int(15))
        } else {
            s.load_i8(&self.bytes[2 * (span * Self::FORMAT.fields() + field) + half % 2])
        }
    }
}

impl<'a, const KIND: usize> Weights for Packed<'a, KIND> {
    type Block = &'a [u8];

    const BITS: u32 = Self::FORMAT.value_bits();
    const SPANS: usize = Self::FORMAT.spans;
    const HAS_MINIMUM: bool = Self::FORMAT.has_minimum;
    const HAS_INTEGER_SCALES: bool = Self::FORMAT.has_integer_scales();
    const COST: Cost = if Self::FORMAT.values.table().is_some() || !Self::FORMAT.bits.is_power_of_two() {
        Cost::Shuffle
    } else if Self::FORMAT.bits == 8 {
        Cost::Nothing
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
        fn plane<S: Simd>(s: S, block: &[u8], plane: Plane, quad: u32, half: usize) -> S::I {
            let Plane { first_cell, bits, shift: to } = plane;
            let stored = cell(s, block, first_cell + (quad % bits) as usize, half);
            let from = quad / bits * bits;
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
    fn scale<S: Simd>(&self, s: S, block: usize, field: usize, half: usize) -> S::F {
        let index = 2 * (block * Self::FORMAT.fields() + field) + half % 2;
        if const { matches!(Self::FORMAT.scales, Scales::Powers) } {
            power_of_two(s, s.load_i8(&self.bytes[index]))
        } else {
            s.load_f16(&self.halves[index])
        }
    }

    #[inline(always)]
    fn multiplier<S: Simd>(&self, s: S, span: usize, half: usize) -> S::I {
        as_multiplier::<S, Self>(s, self.integer(s, span, 0, half))
    }

    #[inline(always)]
    fn minimums<S: Simd>(&self, s: S, pair: usize, half: usize) -> S::I {
        pairs(s, self.integer(s, 2 * pair, 1, half), self.integer(s, 2 * pair + 1, 1, half))
    }
}

/// A non-linear type's values as codes that count from the middle.
pub(super) const fn biased_table(format: Format) -> [u8; 16] {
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
