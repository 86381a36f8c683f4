//! An adapter's factors on their way to a device, in the layout that [`LowRank`] describes.

use super::{Adapter, Address, Bundle, LowRank};
use crate::model::{Factors, Matrix};
use crate::weights::packed::STRIP;
use crate::weights::{BLOCK, Tensor};

fn stored_rank(factors: &Factors) -> usize {
    factors.rank().next_multiple_of(LowRank::RANK_STEP)
}

fn pack(factors: Factors) -> [Tensor; 2] {
    let Matrix { rows, columns, .. } = factors.matrix;
    let stored_rank = stored_rank(&factors);
    let stored_columns = columns.next_multiple_of(BLOCK);
    let mut down = vec![0.0; stored_rank * stored_columns];
    for (out, row) in down.chunks_exact_mut(stored_columns).zip(factors.down.chunks_exact(columns)) {
        out[..columns].copy_from_slice(row);
    }
    let mut up = vec![0.0; rows.next_multiple_of(STRIP) * stored_rank];
    for (row, values) in factors.up.chunks_exact(factors.rank()).enumerate() {
        let lane = up[row / STRIP * STRIP * stored_rank + row % STRIP..].iter_mut().step_by(STRIP);
        for (out, value) in lane.zip(values) {
            *out = *value;
        }
    }
    [down, up].map(Tensor::Vector)
}

/// All of an adapter's factors, for one buffer.
#[derive(Default)]
pub struct PackedAdapter {
    pub bundle: Bundle,
    /// In the order of the bundle, which has two tensors for each.
    matrices: Vec<AdaptedMatrix>,
}

#[derive(Clone, Copy)]
struct AdaptedMatrix {
    id: usize,
    /// As stored, with its padding.
    rank: usize,
}

impl PackedAdapter {
    pub fn new(factors: Vec<Factors>) -> Self {
        let adapted =
            |factors: &Factors| AdaptedMatrix { id: factors.matrix.id.0 as usize, rank: stored_rank(factors) };
        let matrices = factors.iter().map(adapted).collect();
        Self { bundle: Bundle::new(factors.into_iter().flat_map(pack)), matrices }
    }

    /// The adapter once its bundle has been written at `start`.
    pub fn placed_at(&self, start: Address) -> Adapter {
        let addresses: Vec<Address> = self.bundle.offsets().map(|offset| start.plus(offset)).collect();
        let mut terms = vec![None; self.matrices.iter().map(|matrix| matrix.id + 1).fold(0, usize::max)];
        for (&AdaptedMatrix { id, rank }, &[down, up]) in self.matrices.iter().zip(addresses.as_chunks().0) {
            terms[id] = Some(LowRank { down, up, rank });
        }
        Adapter { terms }
    }
}
