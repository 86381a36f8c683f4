//! Reads the superblocks of GGUF's codebook types.

use std::array::from_fn;

use super::codebook::{Cells, Codebook, IndexedBlock, IndexedGroup, OCTETS};
use super::ggml::half;

/// Reads 256 columns of a row.
#[inline(always)]
pub fn read_indexed_group(cells: Cells, bytes: &[u8]) -> IndexedGroup {
    let is_iq1_m = cells.codebook == Codebook::Iq1 && cells.spans == 2;
    let mut group =
        IndexedGroup { factor: if is_iq1_m { iq1_m_factor(bytes) } else { half(bytes) }, ..Default::default() };
    for (at, block) in group.blocks.iter_mut().enumerate() {
        *block = match cells.codebook {
            Codebook::Iq1 if is_iq1_m => read_iq1_m(bytes, at),
            Codebook::Iq1 => read_iq1_s(bytes, at),
            Codebook::Iq2S => read_iq2_s(bytes, at),
            Codebook::Iq2Xs => read_iq2_xs(bytes, at),
            Codebook::Iq2Xxs => read_iq2_xxs(bytes, at),
            Codebook::Iq3S => read_iq3_s(bytes, at),
            Codebook::Iq3Xxs => read_iq3_xxs(bytes, at),
        };
    }
    group
}

/// The factor; 32 low bytes; and for each block 16 bits: 3 for each index, 3 of scale, and the sign of all its octets.
#[inline(always)]
fn read_iq1_s(bytes: &[u8], block: usize) -> IndexedBlock {
    let fields = half(&bytes[34 + 2 * block..]);
    IndexedBlock {
        scales: [(fields >> 12 & 7) as u8, 0],
        indices: one_part(|octet| index(bytes[2 + 4 * block + octet], fields >> (3 * octet) & 7)),
        signs: [all_alike(fields >> 15); OCTETS],
    }
}

/// 32 low bytes; for each octet a nibble, with 3 bits of its index and its sign; and four times 16 bits, with four
/// scales of 3 bits and a nibble of the factor.
#[inline(always)]
fn read_iq1_m(bytes: &[u8], block: usize) -> IndexedBlock {
    let nibbles = half(&bytes[32 + 2 * block..]);
    let scales = half(&bytes[48 + block / 2 * 2..]) >> (block % 2 * 6);
    IndexedBlock {
        scales: [scales as u8 & 7, scales as u8 >> 3 & 7],
        indices: one_part(|octet| index(bytes[4 * block + octet], nibbles >> (4 * octet) & 7)),
        signs: from_fn(|octet| all_alike(nibbles >> (4 * octet + 3) & 1)),
    }
}

#[inline(always)]
fn iq1_m_factor(bytes: &[u8]) -> u16 {
    (0..4).map(|nibble| u16::from(bytes[49 + 2 * nibble] >> 4) << (4 * nibble)).sum()
}

/// The factor; 32 low bytes; 32 bytes of signs; 2 more bits for each index; and a nibble of scale for each span.
#[inline(always)]
fn read_iq2_s(bytes: &[u8], block: usize) -> IndexedBlock {
    let high = u16::from(bytes[66 + block]);
    IndexedBlock {
        scales: nibbles(bytes[74 + block]),
        indices: one_part(|octet| index(bytes[2 + 4 * block + octet], high >> (2 * octet) & 3)),
        signs: four(&bytes[34 + 4 * block..]),
    }
}

/// The factor; for each octet 9 bits of index and 7 of signs; and a nibble of scale for each span.
#[inline(always)]
fn read_iq2_xs(bytes: &[u8], block: usize) -> IndexedBlock {
    let fields = |octet: usize| half(&bytes[2 + 8 * block + 2 * octet..]);
    IndexedBlock {
        scales: nibbles(bytes[66 + block]),
        indices: one_part(|octet| fields(octet) & 511),
        signs: with_eighth_signs(from_fn(|octet| (fields(octet) >> 9) as u8)),
    }
}

/// The factor; and for each block its 4 indices, then its signs and scale.
#[inline(always)]
fn read_iq2_xxs(bytes: &[u8], block: usize) -> IndexedBlock {
    let indices = one_part(|octet| bytes[2 + 8 * block + octet].into());
    with_signs_and_scale(indices, &bytes[6 + 8 * block..])
}

/// The factor; 64 low bytes; 1 more bit for each index; 32 bytes of signs; and a nibble of scale for each block.
#[inline(always)]
fn read_iq3_s(bytes: &[u8], block: usize) -> IndexedBlock {
    let high = u16::from(bytes[66 + block]);
    IndexedBlock {
        scales: [nibbles(bytes[106 + block / 2])[block % 2], 0],
        indices: two_parts(|quad| index(bytes[2 + 8 * block + quad], high >> quad & 1)),
        signs: four(&bytes[74 + 4 * block..]),
    }
}

/// The factor; 64 indices; and for each block its signs and scale.
#[inline(always)]
fn read_iq3_xxs(bytes: &[u8], block: usize) -> IndexedBlock {
    let indices = two_parts(|quad| bytes[2 + 8 * block + quad].into());
    with_signs_and_scale(indices, &bytes[66 + 4 * block..])
}

/// From 32 bits: 7 signs for each octet, and then the scale.
#[inline(always)]
fn with_signs_and_scale(indices: [[u16; OCTETS]; 2], bytes: &[u8]) -> IndexedBlock {
    let fields = u32::from_le_bytes(four(bytes));
    let signs = with_eighth_signs(from_fn(|octet| (fields >> (7 * octet)) as u8 & 127));
    IndexedBlock { scales: [(fields >> 28) as u8, 0], indices, signs }
}

/// Where a file has only seven signs, the eighth makes the count of negative columns even.
#[inline(always)]
fn with_eighth_signs(sevens: [u8; OCTETS]) -> [u8; OCTETS] {
    let signs = u32::from_le_bytes(sevens);
    // Bit 7 of each byte becomes the parity of the byte.
    let parities = [1, 2, 4].into_iter().fold(signs, |bits, distance| bits ^ bits << distance);
    (signs | parities & 0x8080_8080).to_le_bytes()
}

#[inline(always)]
fn one_part(index_of_octet: impl Fn(usize) -> u16) -> [[u16; OCTETS]; 2] {
    [from_fn(index_of_octet), [0; OCTETS]]
}

#[inline(always)]
fn two_parts(index_of_quad: impl Fn(usize) -> u16) -> [[u16; OCTETS]; 2] {
    [from_fn(|octet| index_of_quad(2 * octet)), from_fn(|octet| index_of_quad(2 * octet + 1))]
}

#[inline(always)]
fn index(low: u8, high: u16) -> u16 {
    u16::from(low) | high << 8
}

#[inline(always)]
fn all_alike(sign: u16) -> u8 {
    sign as u8 * u8::MAX
}

#[inline(always)]
fn nibbles(byte: u8) -> [u8; 2] {
    [byte & 15, byte >> 4]
}

#[inline(always)]
fn four(bytes: &[u8]) -> [u8; 4] {
    from_fn(|at| bytes[at])
}
