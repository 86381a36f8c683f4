//! The one description that every quantized type has, and that all kernels work from.
//!
//! `weight = scale * value + minimum`, where the value is `code - zero` or an entry of [`NON_LINEAR`].

use half::f16;

use super::BLOCK;
use super::packed::GROUP_BLOCKS;

/// The values of IQ4's sixteen codes.
pub const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// How a row's scales and minimums are stored in a group of 256 columns: as some f16s, then some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Per block: an f16 scale, then an f16 minimum.
    Halves,
    /// An f16 factor for scales and one for minimums; then per span, a signed byte that multiplies each.
    Bytes,
    /// The same factors; then per span one byte, with the scale's multiplier low and the minimum's high.
    Nibbles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// Bits in a code: 2 to 6, or 8.
    pub bits: u32,
    /// Spans in a block, each with its own scale: 1 of 32 columns, or 2 of 16.
    pub spans: usize,
    pub scales: Scales,
    /// Without a minimum, its fields are absent.
    pub has_minimum: bool,
    pub is_non_linear: bool,
}

impl Format {
    /// Types with a minimum count their codes from 0, and the others from the middle.
    pub const fn zero(self) -> i32 {
        if self.has_minimum { 0 } else { 1 << (self.bits - 1) }
    }

    /// Scale and minimum, or scale alone.
    #[inline(always)]
    pub const fn fields(self) -> usize {
        1 + self.has_minimum as usize
    }

    /// The f16s and the bytes before the codes, in a group of this many blocks.
    #[inline(always)]
    pub const fn header(self, blocks: usize) -> (usize, usize) {
        match self.scales {
            Scales::Halves => (blocks * self.fields(), 0),
            Scales::Bytes => (self.fields(), blocks * self.spans * self.fields()),
            Scales::Nibbles => (self.fields(), blocks * self.spans),
        }
    }

    /// Codes are split into a low plane of 8, 4 or 2 bits and a high plane of the rest: 2, 1 or none.
    #[inline(always)]
    pub const fn low_bits(self) -> u32 {
        1 << self.bits.ilog2()
    }

    pub fn value(self, code: u8) -> i32 {
        if self.is_non_linear { NON_LINEAR[usize::from(code)].into() } else { i32::from(code) - self.zero() }
    }
}

/// One row's part of a group, with a byte for each code.
#[derive(Clone, Copy)]
pub struct RowGroup {
    pub halves: [u16; 2 * GROUP_BLOCKS],
    pub bytes: [u8; 2 * GROUP_BLOCKS],
    pub codes: [[u8; BLOCK]; GROUP_BLOCKS],
}

impl RowGroup {
    pub const ZERO: Self = Self { halves: [0; _], bytes: [0; _], codes: [[0; _]; _] };

    /// The scale and the minimum of a span, counted through the group. Both products are exact.
    pub fn scale(&self, format: Format, span: usize) -> (f32, f32) {
        let half = |index: usize| f16::from_bits(self.halves[index]).to_f32();
        let field = |field: usize| match format.scales {
            Scales::Halves => half(span * format.fields() + field),
            Scales::Bytes => half(field) * f32::from(self.bytes[span * format.fields() + field] as i8),
            Scales::Nibbles => half(field) * f32::from(self.bytes[span] >> (4 * field) & 15),
        };
        (field(0), if format.has_minimum { field(1) } else { 0.0 })
    }

    pub fn decode(&self, format: Format, out: &mut [f32]) {
        let columns = BLOCK / format.spans;
        for (span, (out, codes)) in out.chunks_mut(columns).zip(self.codes.as_flattened().chunks(columns)).enumerate() {
            let (scale, minimum) = self.scale(format, span);
            for (out, &code) in out.iter_mut().zip(codes) {
                let scaled = scale * format.value(code) as f32;
                *out = if format.has_minimum { scaled + minimum } else { scaled };
            }
        }
    }
}
