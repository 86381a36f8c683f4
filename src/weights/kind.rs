//! Weight types as files store them, one row after another.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::codebook::{Cells, Codebook};
use super::format::{Format, RowGroup, Scales, Values};
use super::ggml::read_group;
use super::packed::GROUP;

/// Columns that share one scale in most weights.
pub const BLOCK: usize = 32;

/// Declares the enum, its list and the macros that match on it together, so that none can lack a type. `$d` is a `$`
/// for the inner macros.
macro_rules! weight_types {
    ($d:tt floats: $($float:ident),*; quantized: $($quantized:ident),*;) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum WeightType {
            $($float,)*
            $($quantized,)*
        }

        impl WeightType {
            /// In the order of the variants.
            pub const ALL: [Self; [$(Self::$float,)* $(Self::$quantized,)*].len()] =
                [$(Self::$float,)* $(Self::$quantized,)*];
        }

        /// A `match` on a weight type. Its first arm, `const KIND => body`, is compiled once for each quantized type,
        /// with `KIND` as the type's index in [`WeightType::ALL`]. The other arms must cover the float types.
        macro_rules! match_quantized {
            ($d kind:expr, const $d index:ident => $d body:expr, $d($d floats:tt)*) => {
                match $d kind {
                    $($crate::weights::WeightType::$quantized => {
                        const $d index: usize = $crate::weights::WeightType::$quantized as usize;
                        $d body
                    })*
                    $d($d floats)*
                }
            };
        }
        pub(crate) use match_quantized;

        /// A pattern for every quantized type, for a `match` that treats them alike and has an arm for each float type.
        macro_rules! any_quantized {
            () => { $($crate::weights::WeightType::$quantized)|* };
        }
        pub(crate) use any_quantized;
    };
}

weight_types! { $
    floats: F32, F16, Bf16;
    quantized: Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Mxfp4,
        Iq3S, Iq3Xxs, Iq2S, Iq2Xs, Iq2Xxs, Iq1S, Iq1M;
}

/// The form that a matrix's input is rounded to, at every batch size. A GPU has forms of its own for float weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputType {
    F32,
    /// 16-bit integers with a scale for each group.
    Int16Group,
    /// Signed bytes with a scale for each block.
    Int8,
    /// Signed bytes with a scale for each group, for weights whose spans have integer scales.
    Int8Group,
}

impl InputType {
    pub const fn has_group_scale(self) -> bool {
        matches!(self, Self::Int8Group | Self::Int16Group)
    }
}

struct Description {
    name: &'static str,
    /// Of a block in a file.
    block_columns: usize,
    block_bytes: usize,
    /// How a quantized type's weights are made.
    format: Option<Format>,
}

impl Description {
    #[inline(always)]
    const fn new(name: &'static str, block_columns: usize, block_bytes: usize, format: Option<Format>) -> Self {
        Self { name, block_columns, block_bytes, format }
    }
}

impl WeightType {
    #[inline(always)]
    const fn describe(self) -> Description {
        use Scales::{Bytes, Halves, Nibbles, Powers};
        const fn linear(bits: u32, spans: usize, scales: Scales, has_minimum: bool) -> Option<Format> {
            Some(Format { bits, spans, scales, has_minimum, values: Values::Linear })
        }
        const fn non_linear(values: Values, scales: Scales) -> Option<Format> {
            Some(Format { bits: 4, spans: 1, scales, has_minimum: false, values })
        }
        const fn indexed(codebook: Codebook, spans: usize) -> Option<Format> {
            Some(Format { bits: 4, spans, scales: Bytes, has_minimum: false, values: Values::Indexed(codebook) })
        }
        match self {
            Self::F32 => Description::new("F32", BLOCK, 128, None),
            Self::F16 => Description::new("F16", BLOCK, 64, None),
            Self::Bf16 => Description::new("BF16", BLOCK, 64, None),
            Self::Q8_0 => Description::new("Q8_0", BLOCK, 34, linear(8, 1, Halves, false)),
            Self::Q4_0 => Description::new("Q4_0", BLOCK, 18, linear(4, 1, Halves, false)),
            Self::Q4_1 => Description::new("Q4_1", BLOCK, 20, linear(4, 1, Halves, true)),
            Self::Q5_0 => Description::new("Q5_0", BLOCK, 22, linear(5, 1, Halves, false)),
            Self::Q5_1 => Description::new("Q5_1", BLOCK, 24, linear(5, 1, Halves, true)),
            Self::Q2K => Description::new("Q2_K", GROUP, 84, linear(2, 2, Nibbles, true)),
            Self::Q3K => Description::new("Q3_K", GROUP, 110, linear(3, 2, Bytes, false)),
            Self::Q4K => Description::new("Q4_K", GROUP, 144, linear(4, 1, Bytes, true)),
            Self::Q5K => Description::new("Q5_K", GROUP, 176, linear(5, 1, Bytes, true)),
            Self::Q6K => Description::new("Q6_K", GROUP, 210, linear(6, 2, Bytes, false)),
            Self::Iq4Nl => Description::new("IQ4_NL", BLOCK, 18, non_linear(Values::Iq4, Halves)),
            Self::Iq4Xs => Description::new("IQ4_XS", GROUP, 136, non_linear(Values::Iq4, Bytes)),
            Self::Mxfp4 => Description::new("MXFP4", BLOCK, 17, non_linear(Values::Fp4, Powers)),
            Self::Iq3S => Description::new("IQ3_S", GROUP, 110, indexed(Codebook::Iq3S, 1)),
            Self::Iq3Xxs => Description::new("IQ3_XXS", GROUP, 98, indexed(Codebook::Iq3Xxs, 1)),
            Self::Iq2S => Description::new("IQ2_S", GROUP, 82, indexed(Codebook::Iq2S, 2)),
            Self::Iq2Xs => Description::new("IQ2_XS", GROUP, 74, indexed(Codebook::Iq2Xs, 2)),
            Self::Iq2Xxs => Description::new("IQ2_XXS", GROUP, 66, indexed(Codebook::Iq2Xxs, 1)),
            Self::Iq1S => Description::new("IQ1_S", GROUP, 50, indexed(Codebook::Iq1, 1)),
            Self::Iq1M => Description::new("IQ1_M", GROUP, 56, indexed(Codebook::Iq1, 2)),
        }
    }

    pub const fn name(self) -> &'static str {
        self.describe().name
    }

    /// The columns and the bytes of a block in a file. A row of floats may end inside one.
    #[inline(always)]
    pub const fn file_block(self) -> (usize, usize) {
        (self.block_columns(), self.block_bytes())
    }

    #[inline(always)]
    pub(crate) const fn block_columns(self) -> usize {
        self.describe().block_columns
    }

    #[inline(always)]
    pub(crate) const fn block_bytes(self) -> usize {
        self.describe().block_bytes
    }

    /// `None` for floats.
    #[inline(always)]
    pub const fn format(self) -> Option<Format> {
        self.describe().format
    }

    /// `None` for types without a codebook.
    #[inline(always)]
    pub const fn codebook_cells(self) -> Option<Cells> {
        match self.format() {
            Some(Format { values: Values::Indexed(codebook), spans, .. }) => Some(Cells { codebook, spans }),
            Some(_) | None => None,
        }
    }

    pub const fn is_quantized(self) -> bool {
        self.format().is_some()
    }

    pub const fn input_type(self) -> InputType {
        match self {
            Self::F32 => InputType::F32,
            Self::F16 | Self::Bf16 => InputType::Int16Group,
            any_quantized!() => match self.format() {
                Some(format) if format.has_integer_scales() => InputType::Int8Group,
                Some(_) | None => InputType::Int8,
            },
        }
    }

    /// Bytes of a row, or `None` if that overflows or a quantized row would end inside a block.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        let (block_columns, block_bytes) = self.file_block();
        if self.is_quantized() {
            columns.is_multiple_of(block_columns).then(|| (columns / block_columns).checked_mul(block_bytes))?
        } else {
            columns.checked_mul(block_bytes / block_columns)
        }
    }

    /// Bytes of 256 columns in a file.
    #[inline(always)]
    pub const fn file_group_bytes(self) -> usize {
        GROUP / self.block_columns() * self.block_bytes()
    }

    /// Expands the start of a row to `out.len()` values.
    pub fn decode(self, row: &[u8], out: &mut [f32]) {
        for (bytes, out) in row.chunks(self.file_group_bytes()).zip(out.chunks_mut(GROUP)) {
            match self {
                any_quantized!() => {
                    let mut group = RowGroup::ZERO;
                    read_group(self, bytes, &mut group);
                    group.decode(self.format().expect("a quantized type has a format"), out);
                }
                Self::F16 => {
                    let halves = &mut [f16::ZERO; GROUP][..out.len()];
                    fill_from(halves, bytes);
                    halves.convert_to_f32_slice(out);
                }
                Self::Bf16 => {
                    for (value, &bits) in out.iter_mut().zip(bytes.as_chunks().0) {
                        *value = f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16);
                    }
                }
                Self::F32 => fill_from(out, bytes),
            }
        }
    }

    /// Rounds whole blocks of values to a float type, Q8_0 or Q4_0, with the results that GGUF tools give.
    pub fn encode(self, values: &[f32], row: &mut [u8]) {
        for (values, block) in values.chunks(BLOCK).zip(row.chunks_mut(self.block_bytes())) {
            let (scale_bits, codes) = block.split_at_mut(if self.is_quantized() { 2 } else { 0 });
            let mut store_scale = |scale: f32| {
                scale_bits.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
                if scale == 0.0 { 0.0 } else { 1.0 / scale }
            };
            // Comparing bits finds the largest magnitude with vector instructions, and keeps a NaN.
            let largest = || f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
            match self {
                Self::F32 => codes.copy_from_slice(bytemuck::cast_slice(values)),
                Self::F16 => {
                    let halves = &mut [f16::ZERO; BLOCK][..values.len()];
                    halves.convert_from_f32_slice(values);
                    codes.copy_from_slice(bytemuck::cast_slice(halves));
                }
                Self::Bf16 => store_each(values, codes, |value| bf16::from_f32(value).to_le_bytes()),
                Self::Q8_0 => {
                    let inverse = store_scale(largest() / 127.0);
                    let nearly_half = 0.5f32.next_down();
                    store_each(values, codes, |value| {
                        let scaled = value * inverse;
                        [(scaled + nearly_half.copysign(scaled)) as i8 as u8]
                    });
                }
                Self::Q4_0 => {
                    let largest = largest();
                    let extreme = values.iter().copied().find(|value| value.abs() == largest).unwrap_or(largest);
                    let inverse = store_scale(extreme / -8.0);
                    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
                    for (column, byte) in codes.iter_mut().enumerate() {
                        *byte = code(values[column]) | code(values[column + 16]) << 4;
                    }
                }
                #[allow(unreachable_patterns, reason = "the pattern includes the two types above")]
                any_quantized!() => unreachable!("options allow quantizing only to Q8_0 and Q4_0"),
            }
        }
    }
}

fn store_each<const N: usize>(values: &[f32], out: &mut [u8], bytes: impl Fn(f32) -> [u8; N]) {
    for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
        *out = bytes(value);
    }
}

/// Copies through bytes, as files do not align their rows.
fn fill_from<T: bytemuck::Pod>(out: &mut [T], bytes: &[u8]) {
    let len = size_of_val(out);
    bytemuck::cast_slice_mut(out).copy_from_slice(&bytes[..len]);
}
