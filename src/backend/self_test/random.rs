//! Random weights of every type.

use fastrand::Rng;

use crate::model::Matrix;
use crate::weights::{BLOCK, RowOrder, TensorData, WeightType};

/// Large matrices repeat this prime number of blocks, so that they are quick to make.
const MOST_DISTINCT_BLOCKS: usize = 10_007;

pub fn random_values(count: usize, centre: f32, spread: f32, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| centre + spread * (2.0 * rng.f32() - 1.0)).collect()
}

/// A matrix whose outputs have about the inputs' variance. Quantized rows must hold whole blocks.
pub fn random_matrix(Matrix { kind, rows, columns, .. }: Matrix, rng: &mut Rng) -> TensorData {
    let row_bytes = kind.row_bytes(columns).expect("quantized rows hold whole blocks");
    let blocks = (rows * columns).div_ceil(kind.block_columns()).min(MOST_DISTINCT_BLOCKS);
    let pattern = random_blocks(kind, blocks, (3.0 / columns as f32).sqrt(), rng);
    let mut bytes = pattern.repeat((rows * row_bytes).div_ceil(pattern.len()));
    bytes.truncate(rows * row_bytes);
    if kind == WeightType::Mxfp4 {
        for row in bytes.chunks_exact_mut(row_bytes) {
            start_groups_without_subnormals(row);
        }
    }
    TensorData { bytes: bytes.into(), kind, rows, columns, order: RowOrder::Plain }
}

/// A subnormal at the start of a sum can decide how the next term rounds, and some GPUs flush subnormals. So a first
/// block with such a scale holds zeros, as it does in a file.
fn start_groups_without_subnormals(row: &mut [u8]) {
    let block_bytes = WeightType::Mxfp4.block_bytes();
    for group in row.chunks_mut(WeightType::Mxfp4.file_group_bytes()).filter(|group| group[0] == 0) {
        group[..block_bytes].fill(0);
    }
}

/// Blocks in a file's form, with weights of about ±`spread`.
fn random_blocks(kind: WeightType, blocks: usize, spread: f32, rng: &mut Rng) -> Vec<u8> {
    use WeightType::*;
    let mut bytes = vec![0; blocks * kind.block_bytes()];
    // Where a block's f16s are, and what each gets multiplied by at most.
    let halves: &[(usize, f32)] = match kind {
        F32 | F16 | Bf16 | Q8_0 | Q4_0 => {
            kind.encode(&random_values(blocks * BLOCK, 0.0, spread, rng), &mut bytes);
            return bytes;
        }
        Q4_1 => &[(0, 15.0), (2, 2.0)],
        Q5_0 => &[(0, 16.0)],
        Q5_1 => &[(0, 31.0), (2, 2.0)],
        Q2K => &[(80, 30.0), (82, 20.0)],
        Q3K => &[(108, 80.0)],
        Q4K => &[(0, 600.0), (2, 80.0)],
        Q5K => &[(0, 1200.0), (2, 80.0)],
        Q6K => &[(208, 2400.0)],
        Iq4Nl => &[(0, 127.0)],
        Iq4Xs => &[(0, 2400.0)],
        Iq3S => &[(0, 240.0)],
        Iq3Xxs => &[(0, 220.0)],
        Iq2S | Iq2Xs | Iq2Xxs => &[(0, 90.0)],
        Iq1S => &[(0, 14.0)],
        Iq1M => return random_iq1_m(bytes, spread, rng),
        Mxfp4 => return random_mxfp4(bytes, spread, rng),
    };
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(kind.block_bytes()) {
        for &(at, most) in halves {
            block[at..at + 2].copy_from_slice(&random_factor(spread / most, rng).to_le_bytes());
        }
    }
    bytes
}

/// The bits of an f16 of about ±`size`.
fn random_factor(size: f32, rng: &mut Rng) -> u16 {
    half::f16::from_f32((0.5 + rng.f32()) * if rng.bool() { size } else { -size }).to_bits()
}

fn random_iq1_m(mut bytes: Vec<u8>, spread: f32, rng: &mut Rng) -> Vec<u8> {
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(WeightType::Iq1M.block_bytes()) {
        // The factor lies in the top nibbles of the last four 16-bit words.
        let factor = random_factor(spread / 14.0, rng);
        for (nibble, byte) in block[49..].iter_mut().step_by(2).enumerate() {
            *byte = *byte & 15 | ((factor >> (4 * nibble)) as u8) << 4;
        }
    }
    bytes
}

fn random_mxfp4(mut bytes: Vec<u8>, spread: f32, rng: &mut Rng) -> Vec<u8> {
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(WeightType::Mxfp4.block_bytes()) {
        // A block's first byte is an exponent as an f32 has it, and its largest value is 6.
        let scale = (0.5 + 1.5 * rng.f32()) * spread / 5.0;
        // Files give a block of zeros the exponent 0, whose scale is subnormal.
        block[0] = if rng.u8(..) == 0 { 0 } else { (scale.to_bits() >> 23) as u8 };
    }
    bytes
}
