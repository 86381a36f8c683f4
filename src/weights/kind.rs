//! Weight types as files store them, one row after another.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Columns that share one scale, in weights and in quantized inputs.
pub const BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightType {
    F32,
    F16,
    Bf16,
    /// Per block: an f16 scale, then 32 signed bytes.
    Q8_0,
    /// Per block: an f16 scale, then 16 bytes; byte `i` holds columns `i` (low nibble) and `i + 16`, plus 8.
    Q4_0,
}

/// The form that a matrix's input is rounded to, at every batch size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputType {
    F32,
    Bf16,
    Int8,
}

impl WeightType {
    pub const ALL: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::Q4_0];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
            Self::Q8_0 => "Q8_0",
            Self::Q4_0 => "Q4_0",
        }
    }

    pub const fn input_type(self) -> InputType {
        match self {
            Self::F32 | Self::F16 => InputType::F32,
            Self::Bf16 => InputType::Bf16,
            Self::Q8_0 | Self::Q4_0 => InputType::Int8,
        }
    }

    pub const fn is_quantized(self) -> bool {
        self.scale_bytes() > 0
    }

    /// Bytes of one block's scale.
    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 0,
            Self::Q8_0 | Self::Q4_0 => 2,
        }
    }

    /// Bytes of one block's values.
    pub const fn code_bytes(self) -> usize {
        match self {
            Self::F32 => 4 * BLOCK,
            Self::F16 | Self::Bf16 => 2 * BLOCK,
            Self::Q8_0 => BLOCK,
            Self::Q4_0 => BLOCK / 2,
        }
    }

    pub const fn block_bytes(self) -> usize {
        self.scale_bytes() + self.code_bytes()
    }

    /// Bytes of a row, or `None` if that overflows or a quantized row would end inside a block.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        if self.is_quantized() {
            columns.is_multiple_of(BLOCK).then(|| (columns / BLOCK).checked_mul(self.block_bytes()))?
        } else {
            columns.checked_mul(self.code_bytes() / BLOCK)
        }
    }

    /// Expands the start of a row to `out.len()` values.
    pub fn decode(self, row: &[u8], out: &mut [f32]) {
        for (block, out) in row.chunks(self.block_bytes()).zip(out.chunks_mut(BLOCK)) {
            let (scale, codes) = block.split_at(self.scale_bytes());
            let scale = scale.first_chunk().map_or(1.0, |&bits| f16::from_le_bytes(bits).to_f32());
            match self {
                Self::F32 => fill_from(out, codes),
                Self::F16 => {
                    let mut halves = [f16::ZERO; BLOCK];
                    fill_from(&mut halves[..out.len()], codes);
                    halves[..out.len()].convert_to_f32_slice(out);
                }
                Self::Bf16 => {
                    for (value, &bits) in out.iter_mut().zip(codes.as_chunks().0) {
                        *value = f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16);
                    }
                }
                Self::Q8_0 => {
                    for (value, &code) in out.iter_mut().zip(codes) {
                        *value = f32::from(code as i8) * scale;
                    }
                }
                Self::Q4_0 => {
                    for (column, value) in out.iter_mut().enumerate() {
                        let code = (codes[column % 16] >> (column / 16 * 4)) & 15;
                        *value = f32::from(code as i8 - 8) * scale;
                    }
                }
            }
        }
    }

    /// Rounds whole blocks of values to this type. Quantized types get the values that GGUF tools would give them.
    pub fn encode(self, values: &[f32], row: &mut [u8]) {
        for (values, block) in values.chunks(BLOCK).zip(row.chunks_mut(self.block_bytes())) {
            let (scale_bits, codes) = block.split_at_mut(self.scale_bytes());
            let mut store_scale = |scale: f32| {
                scale_bits.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
                if scale == 0.0 { 0.0 } else { 1.0 / scale }
            };
            // Comparing bits finds the largest magnitude with vector instructions, and keeps a NaN.
            let largest = || f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
            match self {
                Self::F32 => codes.copy_from_slice(bytemuck::cast_slice(values)),
                Self::F16 => store_each(values, codes, |value| f16::from_f32(value).to_le_bytes()),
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
