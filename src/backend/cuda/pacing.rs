//! Predicts how long ops take on the device, so that a step enqueues no more than its budget.
//!
//! An op's *nominal* time is what a modest card would need. Timing each slice of ops gives the ratio of real to nominal
//! time, kept apart by size of pass, as small passes are bound by memory and large ones by arithmetic.

use super::tables::Tables;
use crate::backend::Pass;
use crate::model::{Matrix, Op};
use crate::weights::packed::Layout;

const OP_SECONDS: f32 = 10e-6;
const BYTES_A_SECOND: f32 = 200e9;
const MULTIPLIES_A_SECOND: f32 = 10e12;
const SIZE_CLASSES: usize = 12;

/// Ops that were enqueued together, and are being timed.
#[derive(Clone, Copy)]
pub struct Slice {
    size_class: usize,
    nominal_seconds: f32,
}

impl Slice {
    pub fn empty(pass: Pass) -> Self {
        let size_class = (pass.batch.inputs.len().max(1).ilog2() as usize).min(SIZE_CLASSES - 1);
        Self { size_class, nominal_seconds: 0.0 }
    }

    /// This slice and `op`, run on `rows` rows.
    pub fn with(self, op: &Op, rows: usize, pass: Pass, tables: &Tables) -> Self {
        let roofline = |bytes: usize, multiplies: usize| {
            (bytes as f32 / BYTES_A_SECOND).max(multiplies as f32 / MULTIPLIES_A_SECOND)
        };
        let product = |matrix: &Matrix| {
            let bytes = Layout::new(matrix.kind, matrix.columns).matrix_bytes(matrix.rows);
            roofline(bytes, rows * matrix.rows * matrix.columns)
        };
        let work = match op {
            Op::Qkv(qkv) => qkv.matrices.iter().map(product).sum(),
            Op::Attend { layer, .. } => {
                let (heads, group) = (pass.program.heads(*layer), &tables.groups[pass.cache.slots[*layer].group]);
                let elements = group.keys * 2 * heads.size;
                roofline(elements * heads.kv * 2, elements * heads.query * group.most_members)
            }
            Op::GateUp { gate, up, .. } => product(gate) + product(up),
            Op::Project { matrix, .. } | Op::Logits { head: matrix, .. } => product(matrix),
            Op::Sample => roofline((rows + 8 * tables.draws) * pass.program.vocabulary * size_of::<f32>(), 0),
            _ => 0.0,
        };
        Self { nominal_seconds: self.nominal_seconds + OP_SECONDS + work, ..self }
    }
}

/// Recent real and nominal seconds, by size class. Older slices count for less and less.
#[derive(Default)]
pub struct Pacer([(f32, f32); SIZE_CLASSES]);

impl Pacer {
    pub fn predict_seconds(&self, slice: Slice) -> f32 {
        let (real, nominal) = self.0[slice.size_class];
        slice.nominal_seconds * if real > 0.0 { real / nominal } else { 1.0 }
    }

    pub fn learn(&mut self, slice: Slice, seconds: f32) {
        const MEMORY: f32 = 0.75;
        let (real, nominal) = &mut self.0[slice.size_class];
        *real = *real * MEMORY + seconds;
        *nominal = *nominal * MEMORY + slice.nominal_seconds;
    }
}
