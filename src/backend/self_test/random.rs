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
    let blocks = (rows * columns).div_ceil(kind.file_block().0).min(MOST_DISTINCT_BLOCKS);
    let pattern = random_blocks(kind, blocks, (3.0 / columns as f32).sqrt(), rng);
    let mut bytes = pattern.repeat((rows * row_bytes).div_ceil(pattern.len()));
    bytes.truncate(rows * row_bytes);
    TensorData { bytes: bytes.into(), kind, rows, columns, order: RowOrder::Plain }
}

/// Blocks in a file's form, with weights of about ±`spread`.
fn random_blocks(kind: WeightType, blocks: usize, spread: f32, rng: &mut Rng) -> Vec<u8> {
    use WeightType::*;
    let mut bytes = vec![0; blocks * kind.file_block().1];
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
        Mxfp4 => return random_mxfp4(bytes, spread, rng),
    };
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(kind.file_block().1) {
        for &(at, most) in halves {
            let factor = (0.5 + rng.f32()) * if rng.bool() { spread } else { -spread } / most;
            block[at..at + 2].copy_from_slice(&half::f16::from_f32(factor).to_le_bytes());
        }
    }
    bytes
}

fn random_mxfp4(mut bytes: Vec<u8>, spread: f32, rng: &mut Rng) -> Vec<u8> {
    rng.fill(&mut bytes);
    for block in bytes.chunks_exact_mut(WeightType::Mxfp4.file_block().1) {
        // A block's first byte is an exponent as an f32 has it, and its largest value is 6.
        let scale = (0.5 + 1.5 * rng.f32()) * spread / 5.0;
        block[0] = (scale.to_bits() >> 23) as u8;
    }
    bytes
}
