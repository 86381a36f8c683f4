//! Reads the quantized blocks of GGUF files into the common form. Only this file knows where their bits lie.

use super::format::RowGroup;
use super::packed::field_mask;
use super::{BLOCK, WeightType};

type Codes = [u8; BLOCK];

#[inline(always)]
fn half(bytes: &[u8]) -> u16 {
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
        (codes[column], codes[column + 16]) = (byte & 15, byte >> 4);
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

/// Reads up to 256 columns of a row.
#[inline(always)]
pub fn read_group(kind: WeightType, bytes: &[u8], out: &mut RowGroup) {
    use WeightType::*;
    let (columns, block_bytes) = kind.file_block();
    if columns > BLOCK {
        return read_superblock(kind, &bytes[..block_bytes], out);
    }
    let fields = kind.format().map_or(0, |format| format.fields());
    for (index, (block, codes)) in bytes.chunks_exact(block_bytes).zip(&mut out.codes).enumerate() {
        (0..fields).for_each(|field| out.halves[index * fields + field] = half(&block[2 * field..]));
        let rest = &block[2 * fields..];
        match kind {
            Q8_0 => codes.iter_mut().zip(rest).for_each(|(code, signed)| *code = signed ^ 0x80),
            Q5_0 | Q5_1 => {
                *codes = nibble_halves(&rest[4..]);
                add_fifth_bits(codes, &rest[..4]);
            }
            _ => *codes = nibble_halves(rest),
        }
    }
}

#[inline(always)]
fn read_superblock(kind: WeightType, bytes: &[u8], out: &mut RowGroup) {
    use WeightType::*;
    match kind {
        Q2K => {
            out.halves[..2].copy_from_slice(&[half(&bytes[80..]), negated_half(&bytes[82..])]);
            out.bytes.copy_from_slice(&bytes[..16]);
        }
        Q3K => {
            out.halves[0] = half(&bytes[108..]);
            for (span, scale) in out.bytes.iter_mut().enumerate() {
                let (low, high) = (bytes[96 + span % 8] >> (span / 8 * 4), bytes[104 + span % 4] >> (span / 4 * 2));
                *scale = (low & 15 | (high & 3) << 4).wrapping_sub(32);
            }
        }
        Q4K | Q5K => {
            out.halves[..2].copy_from_slice(&[half(bytes), negated_half(&bytes[2..])]);
            for block in 0..4 {
                let (scale, minimum, later) = (bytes[4 + block], bytes[8 + block], bytes[12 + block]);
                out.bytes[2 * block..][..2].copy_from_slice(&[scale & 63, minimum & 63]);
                out.bytes[2 * block + 8..][..2]
                    .copy_from_slice(&[later & 15 | scale >> 6 << 4, later >> 4 | minimum >> 6 << 4]);
            }
        }
        Q6K => {
            out.halves[0] = half(&bytes[208..]);
            out.bytes.copy_from_slice(&bytes[192..208]);
        }
        _ => {
            out.halves[0] = half(bytes);
            for (block, scale) in out.bytes[..8].iter_mut().enumerate() {
                let (low, high) = (bytes[4 + block / 2] >> (block % 2 * 4), (half(&bytes[2..]) >> (2 * block)) as u8);
                *scale = (low & 15 | (high & 3) << 4).wrapping_sub(32);
            }
        }
    }
    for (block, codes) in out.codes.iter_mut().enumerate() {
        *codes = [0; BLOCK];
        match kind {
            Q2K => add_field(codes, &bytes[16 + block / 4 * 32..], block % 4 * 2, 2, 0),
            Q3K => {
                add_field(codes, &bytes[32 + block / 4 * 32..], block % 4 * 2, 2, 0);
                add_field(codes, bytes, block, 1, 2);
            }
            Q4K => add_field(codes, &bytes[16 + block / 2 * 32..], block % 2 * 4, 4, 0),
            Q5K => {
                add_field(codes, &bytes[48 + block / 2 * 32..], block % 2 * 4, 4, 0);
                add_field(codes, &bytes[16..], block, 1, 4);
            }
            Q6K => {
                add_field(codes, &bytes[block / 4 * 64 + block % 2 * 32..], block % 4 / 2 * 4, 4, 0);
                add_field(codes, &bytes[128 + block / 4 * 32..], block % 4 * 2, 2, 4);
            }
            _ => *codes = nibble_halves(&bytes[8 + block * 16..]),
        }
    }
}
