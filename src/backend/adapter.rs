//! Low-rank adapters as a back end sees them. `docs/contributing/arithmetic.md` gives the order of their sums.

use std::sync::Arc;

use super::Address;
use crate::model::{Factors, TensorId};

/// What an adapter adds to one matrix's product: `up · (down · input)`. Both factors are f32, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LowRank {
    /// `[rank][the matrix's columns, padded to a multiple of 32]`.
    pub down: Address,
    /// `[strip of 32 of the matrix's rows][rank][row in the strip]`.
    pub up: Address,
    /// A multiple of [`LowRank::RANK_STEP`], up to [`LowRank::MAX_RANK`].
    pub rank: usize,
}

impl LowRank {
    pub const RANK_STEP: usize = 4;
    pub const MAX_RANK: usize = Factors::MAX_RANK;
}

/// An adapter on the device, where it stays while any batch names it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Adapter {
    /// By [`TensorId`]. Only matrices that some [`crate::model::Op::adaptable`] lists have one.
    pub terms: Vec<Option<LowRank>>,
}

/// An adapter, and how strongly a span takes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapted {
    pub adapter: Arc<Adapter>,
    pub scale: f32,
}

impl Adapted {
    pub fn term(&self, matrix: TensorId) -> Option<LowRank> {
        *self.adapter.terms.get(matrix.0 as usize)?
    }
}
