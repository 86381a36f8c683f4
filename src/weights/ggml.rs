//! Reads the quantized blocks of GGUF files into the common form. Only this file and `ggml_indexed` know
//! where their bits lie.

use super::format::RowGroup;
use super::ggml_indexed::read_indexed_group;
use super::packed::field_mask;
use super::{BLOCK, WeightType};

type Codes = [u8; BLOCK];

#[inline(always)]
pub fn half(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

/// Minimums that the file subtracts are kept as ones to add.
#[inline(always)]
fn negated_half(bytes: &[u8]) -> u16 {
    half(bytes) ^ 0x8000
}

/// 16 bytes: the low nibbles are the first 16 columns, and the high nibbles the rest.
#[inline(always)]
fn nibble_halves(bytes: &[u8]) -> Codes {
    let mut codes = [0; BLOCK];
    for (column, byte) in bytes[..16].iter().enumerate() {
        codes[column] = byte & 15;
        codes[column + 16] = byte >> 4;
    }
    codes
}

/// Puts `bits` bits from `shift` in each of 32 bytes at bit `to` of each code.
#[inline(always)]
fn add_field(codes: &mut Codes, bytes: &[u8], shift: usize, bits: u32, to: u32) {
    for (codes, bytes) in codes.as_chunks_mut::<4>().0.iter_mut().zip(bytes[..BLOCK].as_chunks().0) {
        *codes =
            (u32::from_le_bytes(*codes) | (u32::from_le_bytes(*bytes) >> shift & field_mask(bits)) << to).to_le_bytes();
    }
}

/// 4 bytes whose bit `i` is the fifth bit of column `i`.
#[inline(always)]
fn add_fifth_bits(codes: &mut Codes, bits: &[u8]) {
    for (codes, &bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bits) {
        // Byte `i` of the product keeps bit `i`; adding 0x7f carries it to the top of the byte.
        let spread = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let fifths = ((spread + 0x7f7f_7f7f_7f7f_7f7f) & 0x8080_8080_8080_8080) >> 3;
        *codes = (u64::from_le_bytes(*codes) | fifths).to_le_bytes();
    }
}

/// Reads up to 256 columns of a row of a quantized type.
#[inline(always)]
pub fn read_group(kind: WeightType, bytes: &[u8], out: &mut RowGroup) {
    use WeightType::*;
    // Cutting a superblock to its length lets the compiler drop the bounds checks.
    let superblock = || &bytes[..kind.block_bytes()];
    match kind {
        Q8_0 => read_blocks(kind, bytes, out, signed_bytes),
        Q4_0 | Q4_1 | Iq4Nl => read_blocks(kind, bytes, out, nibble_halves),
        Q5_0 | Q5_1 => read_blocks(kind, bytes, out, five_bit_codes),
        Q2K => read_q2_k(superblock(), out),
        Q3K => read_q3_k(superblock(), out),
        Q4K => read_q4_k(superblock(), out),
        Q5K => read_q5_k(superblock(), out),
        Q6K => read_q6_k(superblock(), out),
        Iq4Xs => read_iq4_xs(superblock(), out),
        Mxfp4 => read_mxfp4(bytes, out),
        Iq3S | Iq3Xxs | Iq2S | Iq2Xs | Iq2Xxs | Iq1S | Iq1M => {
            let cells = kind.codebook_cells().expect("these types have codebooks");
            *out = read_indexed_group(cells, superblock()).look_up(cells);
        }
        F32 | F16 | Bf16 => unreachable!("floats have no codes"),
    }
}

/// Blocks of 32 columns, each with its f16 fields and then its codes.
#[inline(always)]
fn read_blocks(kind: WeightType, bytes: &[u8], out: &mut RowGroup, read_codes: impl Fn(&[u8]) -> Codes) {
    let fields = kind.format().map_or(0, |format| format.fields());
    for (index, (block, codes)) in bytes.chunks_exact(kind.block_bytes()).zip(&mut out.codes).enumerate() {
        for field in 0..fields {
            out.halves[index * fields + field] = half(&block[2 * field..]);
        }
        *codes = read_codes(&block[2 * fields..]);
    }
}

/// Blocks of 32 columns, each with an exponent and then its codes. The exponent's bias is 127, and 128 here, as the
/// values are doubled.
#[inline(always)]
fn read_mxfp4(bytes: &[u8], out: &mut RowGroup) {
    for ((block, power), codes) in bytes.as_chunks::<17>().0.iter().zip(&mut out.bytes).zip(&mut out.codes) {
        *power = block[0].wrapping_sub(128);
        *codes = nibble_halves(&block[1..]);
    }
}

#[inline(always)]
fn signed_bytes(bytes: &[u8]) -> Codes {
    let mut codes = [0; BLOCK];
    for (code, signed) in codes.iter_mut().zip(bytes) {
        *code = signed ^ 0x80;
    }
    codes
}

#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> Codes {
    let mut codes = nibble_halves(&bytes[4..]);
    add_fifth_bits(&mut codes, &bytes[..4]);
    codes
}

#[inline(always)]
fn read_q2_k(bytes: &[u8], out: &mut RowGroup) {
    out.halves[..2].copy_from_slice(&[half(&bytes[80..]), negated_half(&bytes[82..])]);
    out.bytes.copy_from_slice(&bytes[..16]);
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = field(&bytes[16 + block / 4 * 32..], block % 4 * 2, 2);
    }
}

#[inline(always)]
fn read_q3_k(bytes: &[u8], out: &mut RowGroup) {
    out.halves[0] = half(&bytes[108..]);
    for (span, scale) in out.bytes.iter_mut().enumerate() {
        *scale = six_bit_scale(bytes[96 + span % 8] >> (span / 8 * 4), bytes[104 + span % 4] >> (span / 4 * 2));
    }
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = field(&bytes[32 + block / 4 * 32..], block % 4 * 2, 2);
        add_field(codes, bytes, block, 1, 2);
    }
}

#[inline(always)]
fn read_q4_k(bytes: &[u8], out: &mut RowGroup) {
    read_scales_and_minimums(bytes, out);
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = field(&bytes[16 + block / 2 * 32..], block % 2 * 4, 4);
    }
}

#[inline(always)]
fn read_q5_k(bytes: &[u8], out: &mut RowGroup) {
    read_scales_and_minimums(bytes, out);
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = field(&bytes[48 + block / 2 * 32..], block % 2 * 4, 4);
        add_field(codes, &bytes[16..], block, 1, 4);
    }
}

#[inline(always)]
fn read_q6_k(bytes: &[u8], out: &mut RowGroup) {
    out.halves[0] = half(&bytes[208..]);
    out.bytes.copy_from_slice(&bytes[192..208]);
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = field(&bytes[block / 4 * 64 + block % 2 * 32..], block % 4 / 2 * 4, 4);
        add_field(codes, &bytes[128 + block / 4 * 32..], block % 4 * 2, 2, 4);
    }
}

#[inline(always)]
fn read_iq4_xs(bytes: &[u8], out: &mut RowGroup) {
    out.halves[0] = half(bytes);
    for (block, scale) in out.bytes[..8].iter_mut().enumerate() {
        *scale = six_bit_scale(bytes[4 + block / 2] >> (block % 2 * 4), (half(&bytes[2..]) >> (2 * block)) as u8);
    }
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = nibble_halves(&bytes[8 + block * 16..]);
    }
}

/// The first 16 bytes of Q4_K and Q5_K.
#[inline(always)]
fn read_scales_and_minimums(bytes: &[u8], out: &mut RowGroup) {
    out.halves[..2].copy_from_slice(&[half(bytes), negated_half(&bytes[2..])]);
    for block in 0..4 {
        let scale = bytes[4 + block];
        let minimum = bytes[8 + block];
        let later = bytes[12 + block];
        out.bytes[2 * block..][..2].copy_from_slice(&[scale & 63, minimum & 63]);
        out.bytes[2 * block + 8..][..2]
            .copy_from_slice(&[later & 15 | scale >> 6 << 4, later >> 4 | minimum >> 6 << 4]);
    }
}

/// Four bits of `low` and two of `high`, counted from -32.
#[inline(always)]
fn six_bit_scale(low: u8, high: u8) -> u8 {
    (low & 15 | (high & 3) << 4).wrapping_sub(32)
}

/// Codes that are `bits` bits from `shift` in each of 32 bytes.
#[inline(always)]
fn field(bytes: &[u8], shift: usize, bits: u32) -> Codes {
    let mut codes = [0; BLOCK];
    add_field(&mut codes, bytes, shift, bits, 0);
    codes
}
