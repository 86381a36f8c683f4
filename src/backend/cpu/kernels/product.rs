//! One strip of a packed matrix times a run of input rows.
//!
//! A group of weights stays in the first-level cache while every token passes it, and the next group arrives meanwhile.

use std::marker::PhantomData;

use super::inputs::{FloatBlock, Inputs};
use super::quantized::{Decoder, Q4_0, Q8_0, QuantizedTile};
pub use super::tile::Lanes;
use super::tile::{Ahead, Bf16Cells, Cells, F16Cells, F32Cells, Tile, accumulate_cells, add_parts, run_tiles};
use crate::backend::cpu::simd::{InstructionSet, Simd, with_simd};
use crate::weights::packed::{GROUP_BLOCKS, STRIP};
use crate::weights::{BLOCK, WeightType};

/// `totals[t] = strip · inputs[first_row + t]`.
pub fn strip_product(
    set: InstructionSet,
    (kind, strip): (WeightType, &[u8]),
    inputs: Inputs,
    first_row: usize,
    totals: &mut [Lanes],
) {
    let job = Job { kind, strip, rows: inputs.rows, first_row, totals };
    match kind {
        WeightType::Q8_0 => with_simd!(set, |s| job.quantized::<_, Q8_0>(s, inputs)),
        WeightType::Q4_0 => with_simd!(set, |s| job.quantized::<_, Q4_0>(s, inputs)),
        WeightType::F32 => with_simd!(set, |s| job.float::<_, F32Cells>(s, inputs.f32)),
        WeightType::F16 => with_simd!(set, |s| job.float::<_, F16Cells>(s, inputs.f32)),
        WeightType::Bf16 => with_simd!(set, |s| if s.has_bf16() {
            job.float::<_, Bf16Cells<true>>(s, inputs.bf16)
        } else {
            job.float::<_, Bf16Cells<false>>(s, inputs.bf16)
        }),
    }
}

struct Job<'a> {
    kind: WeightType,
    strip: &'a [u8],
    rows: usize,
    first_row: usize,
    totals: &'a mut [Lanes],
}

impl<'a> Job<'a> {
    /// Each group's weights, where the weights one group further on start, and the tokens' inputs for the group.
    #[inline(always)]
    fn groups<B>(
        &self,
        blocks: &'a [B],
    ) -> impl Iterator<Item = (&'a [u8], *const u8, &'a [[B; GROUP_BLOCKS]])> + use<'a, B> {
        let group_bytes = GROUP_BLOCKS * STRIP * self.kind.block_bytes();
        let tokens = self.first_row..self.first_row + self.totals.len();
        let inputs = blocks.as_chunks().0.chunks_exact(self.rows);
        let groups = self.strip.chunks(group_bytes).zip(inputs);
        groups.map(move |(group, inputs)| (group, group.as_ptr().wrapping_add(group_bytes), &inputs[tokens.clone()]))
    }

    #[inline(always)]
    fn quantized<S: Simd, D: Decoder>(self, s: S, inputs: Inputs<'a>) {
        self.totals.fill([0.0; STRIP]);
        for (group, next, inputs) in self.groups(inputs.int8) {
            let ahead = Ahead::new::<S>(next, inputs.len(), S::QUANTIZED_TOKENS);
            let mut tile = QuantizedTile { s, group, inputs, totals: self.totals, ahead, decoder: PhantomData::<D> };
            run_tiles::<S, _>(inputs.len(), &mut tile);
        }
    }

    #[inline(always)]
    fn float<S: Simd, C: Cells>(self, s: S, blocks: &'a [FloatBlock]) {
        self.totals.fill([0.0; STRIP]);
        for (group, next, inputs) in self.groups(blocks) {
            let ahead = Ahead::new::<S>(next, inputs.len(), S::FLOAT_TOKENS);
            let block_bytes = STRIP * self.kind.block_bytes();
            let mut tile =
                FloatTile { s, group, block_bytes, inputs, totals: self.totals, ahead, cells: PhantomData::<C> };
            run_tiles::<S, _>(inputs.len(), &mut tile);
        }
    }
}

struct FloatTile<'a, S, C> {
    s: S,
    group: &'a [u8],
    block_bytes: usize,
    inputs: &'a [[FloatBlock; GROUP_BLOCKS]],
    totals: &'a mut [Lanes],
    ahead: Ahead,
    cells: PhantomData<C>,
}

impl<S: Simd, C: Cells> Tile for FloatTile<'_, S, C> {
    const TOKENS: usize = S::FLOAT_TOKENS;

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        let s = self.s;
        let inputs = self.inputs[token..].as_flattened().as_flattened();
        let mut parts = [[s.splat(0.0); HALVES]; TOKENS];
        for (block, cells) in self.group.chunks_exact(self.block_bytes).enumerate() {
            let inputs = (&inputs[block * BLOCK..], GROUP_BLOCKS * BLOCK);
            accumulate_cells::<S, C, HALVES, TOKENS>(s, cells, half, inputs, &mut parts, &mut self.ahead);
        }
        add_parts(s, &parts, half, &mut self.totals[token..]);
    }
}
