//! The one description that every quantized type has, and that all kernels work from.
//!
//! `weight = scale * value + minimum`, where the value is `code - zero` or an entry of a table of [`Values`].

use half::f16;

use super::BLOCK;
use super::codebook::Codebook;
use super::packed::GROUP_BLOCKS;

/// What the codes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Evenly spaced integers.
    Linear,
    /// The sixteen values of IQ4_NL and IQ4_XS.
    Iq4,
    /// Twice the 4-bit floats of the OCP microscaling formats: a sign, two bits of exponent and one of mantissa.
    Fp4,
    /// The levels of a codebook, with signs. Such a type is packed as indices, and not as codes.
    Indexed(Codebook),
}

impl Values {
    #[inline(always)]
    pub const fn codebook(self) -> Option<Codebook> {
        if let Self::Indexed(codebook) = self { Some(codebook) } else { None }
    }

    /// The value of each 4-bit code, unless the values are linear.
    pub const fn table(self) -> Option<[i8; 16]> {
        match self {
            Self::Linear => None,
            Self::Iq4 => Some([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
            Self::Fp4 => Some([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
            Self::Indexed(codebook) => Some(codebook.values()),
        }
    }
}

/// How a row's scales and minimums are stored in a group of 256 columns: as some f16s, then some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// Per block: an f16 scale, then an f16 minimum.
    Halves,
    /// An f16 factor for scales and one for minimums; then per span, a signed byte that multiplies each.
    Bytes,
    /// The same factors; then per span one byte, with the scale's multiplier low and the minimum's high.
    Nibbles,
    /// Per block: a signed byte, the power of two that is the scale. An odd count of blocks has a spare byte.
    Powers,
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
    pub values: Values,
}

/// How many f16s, and then how many bytes, hold one row's scales and minimums in a group.
#[derive(Clone, Copy)]
pub struct Header {
    pub halves: usize,
    pub bytes: usize,
}

impl Format {
    /// Types with a minimum count their codes from 0, and the others from the middle.
    pub const fn zero(self) -> i32 {
        if self.has_minimum { 0 } else { 1 << (self.bits - 1) }
    }

    /// Whether a span's scale and minimum are small integers times the factors of a group. Rows are then whole groups.
    #[inline(always)]
    pub const fn has_integer_scales(self) -> bool {
        matches!(self.scales, Scales::Bytes | Scales::Nibbles)
    }

    /// Scale and minimum, or scale alone.
    #[inline(always)]
    pub const fn fields(self) -> usize {
        1 + self.has_minimum as usize
    }

    /// What comes before the codes, in a group of this many blocks.
    #[inline(always)]
    pub const fn header(self, blocks: usize) -> Header {
        match self.scales {
            Scales::Halves => Header { halves: blocks * self.fields(), bytes: 0 },
            Scales::Bytes => Header { halves: self.fields(), bytes: blocks * self.spans * self.fields() },
            Scales::Nibbles => Header { halves: self.fields(), bytes: blocks * self.spans },
            Scales::Powers => Header { halves: 0, bytes: blocks.next_multiple_of(2) },
        }
    }

    /// Codes are split into a low plane of 8, 4 or 2 bits and a high plane of the rest: 2, 1 or none.
    #[inline(always)]
    pub const fn low_bits(self) -> u32 {
        1 << self.bits.ilog2()
    }

    /// The fewest bits that hold every value.
    pub const fn value_bits(self) -> u32 {
        let Some(table) = self.values.table() else { return self.bits };
        let mut magnitudes = 0;
        let mut code = 0;
        while code < table.len() {
            magnitudes |= table[code].unsigned_abs();
            code += 1;
        }
        magnitudes.ilog2() + 2
    }

    pub fn value(self, code: u8) -> i32 {
        match self.values.table() {
            Some(table) => table[usize::from(code)].into(),
            None => i32::from(code) - self.zero(),
        }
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

    /// With integer scales: what they are multiplied by (`field` 0), or what the minimums are (1).
    pub fn factor(&self, format: Format, field: usize) -> f32 {
        f16::from_bits(self.halves[field]).to_f32() * format.values.codebook().map_or(1.0, Codebook::unit)
    }

    /// With integer scales: that of a span, counted through the group (`field` 0), or its minimum (1).
    pub fn multiplier(&self, format: Format, span: usize, field: usize) -> i32 {
        if format.scales == Scales::Nibbles {
            i32::from(self.bytes[span] >> (4 * field) & 15)
        } else {
            i32::from(self.bytes[span * format.fields() + field] as i8)
        }
    }

    /// The scale and the minimum of a span, counted through the group. The products are exact.
    pub fn scale(&self, format: Format, span: usize) -> (f32, f32) {
        let field = |field: usize| match format.scales {
            Scales::Halves => f16::from_bits(self.halves[span * format.fields() + field]).to_f32(),
            Scales::Bytes | Scales::Nibbles => self.factor(format, field) * self.multiplier(format, span, field) as f32,
            Scales::Powers => libm::ldexpf(1.0, (self.bytes[span] as i8).into()),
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
