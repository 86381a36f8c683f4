//! Looks up sixteen indices with a load for each. On Zen 5 that takes 0.6 of the time of a gather instruction.

use super::{LANES, Simd};

/// The entries in a table.
pub const GATHER_ENTRIES: usize = 2048;

/// Two indices for each lane, all below [`GATHER_ENTRIES`], so that no lookup needs a check.
#[derive(Clone, Copy)]
pub struct IndexPairs([[u16; 2]; LANES]);

impl IndexPairs {
    pub const ZERO: Self = Self([[0; 2]; LANES]);

    /// From the halves of each lane, whose bits past the table's size are dropped.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, pairs: S::I) -> Self {
        let pairs = s.and(pairs, s.splat_int((GATHER_ENTRIES as i32 - 1) * 0x0001_0001));
        Self(bytemuck::cast(s.to_bytes(pairs)))
    }

    /// The entry for the first (`which` is 0) or the second index of each lane.
    #[inline(always)]
    pub fn gather<S: Simd>(&self, s: S, table: &[u32; GATHER_ENTRIES], which: usize) -> S::I {
        let mut entries = [0; LANES];
        for (entry, pair) in entries.iter_mut().zip(&self.0) {
            // SAFETY: every way to make `self` keeps its indices within the table.
            *entry = unsafe { *table.get_unchecked(usize::from(pair[which])) };
        }
        s.load_bytes(&bytemuck::cast(entries))
    }
}
