//! One strip of a packed matrix times a run of input rows.
//!
//! A group of weights stays in the first-level cache while every token passes it, and the next group arrives meanwhile.

use std::marker::PhantomData;

use super::inputs::{FloatBlock, Inputs};
use super::quantized;
pub use super::tile::Lanes;
use super::tile::{Ahead, Bf16Cells, Cells, F16Cells, F32Cells, Tile, accumulate_cells, add_parts, run_tiles};
use crate::backend::cpu::simd::{InstructionSet, Simd, with_simd};
use crate::weights::packed::{GROUP_BLOCKS, STRIP, group_bytes};
use crate::weights::{BLOCK, WeightType, match_quantized};

/// `totals[t] = strip · inputs[first_row + t]`.
pub fn strip_product(
    set: InstructionSet,
    (kind, strip): (WeightType, &[u8]),
    inputs: Inputs,
    first_row: usize,
    totals: &mut [Lanes],
) {
    let job = Job { kind, strip, rows: inputs.rows, first_row, totals };
    match_quantized!(kind,
        const KIND => job.quantized::<KIND>(set, inputs),
        WeightType::F32 => with_simd!(set, |s| job.float::<_, F32Cells>(s, inputs.f32)),
        WeightType::F16 => with_simd!(set, |s| job.float::<_, F16Cells>(s, inputs.f32)),
        WeightType::Bf16 => with_simd!(set, |s| if s.has_bf16() {
            job.float::<_, Bf16Cells<true>>(s, inputs.bf16)
        } else {
            job.float::<_, Bf16Cells<false>>(s, inputs.bf16)
        }),
    );
}

struct Job<'a> {
    kind: WeightType,
    strip: &'a [u8],
    rows: usize,
    first_row: usize,
    totals: &'a mut [Lanes],
}

impl<'a> Job<'a> {
    /// Each group's weights, and the tokens' inputs for it.
    #[inline(always)]
    fn groups<B>(
        &self,
        kind: WeightType,
        blocks: &'a [B],
    ) -> impl Iterator<Item = (&'a [u8], &'a [[B; GROUP_BLOCKS]])> + use<'a, B> {
        let tokens = self.first_row..self.first_row + self.totals.len();
        let inputs = blocks.as_chunks().0.chunks_exact(self.rows).map(move |inputs| &inputs[tokens.clone()]);
        self.strip.chunks(group_bytes(kind, GROUP_BLOCKS)).zip(inputs)
    }

    fn quantized<const KIND: usize>(self, set: InstructionSet, inputs: Inputs<'a>) {
        let groups = self.groups(WeightType::ALL[KIND], inputs.int8);
        bytemuck::fill_zeroes(self.totals);
        with_simd!(set, |s| quantized::strip::<_, KIND>(s, groups, self.totals));
    }

    #[inline(always)]
    fn float<S: Simd, C: Cells>(self, s: S, blocks: &'a [FloatBlock]) {
        self.totals.fill([0.0; STRIP]);
        for (group, inputs) in self.groups(self.kind, blocks) {
            let ahead = Ahead::new::<S>(group.as_ptr_range().end, inputs.len(), S::FLOAT_TOKENS);
            let block_bytes = group_bytes(self.kind, 1);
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
