//! One strip of a packed matrix times a run of input rows.
//!
//! A group of weights stays in the first-level cache while every token passes it, and the next group arrives meanwhile.

use super::half_floats::{self, Bf16, F16, HalfFloat};
use super::inputs::{FloatBlock, Inputs};
use super::quantized;
pub use super::tile::Lanes;
use super::tile::{Prefetcher, Tile, add_parts, first, run_tiles};
use crate::backend::cpu::simd::{InstructionSet, Simd, with_simd};
use crate::weights::packed::{GROUP, GROUP_BLOCKS, group_bytes};
use crate::weights::{WeightType, match_quantized};

/// `totals[t] = strip · inputs[first_row + t]`.
pub fn strip_product(
    set: InstructionSet,
    kind: WeightType,
    strip: &[u8],
    inputs: Inputs,
    first_row: usize,
    totals: &mut [Lanes],
) {
    bytemuck::fill_zeroes(totals);
    let job = Job { kind, strip, rows: inputs.rows, first_row, totals };
    match_quantized!(kind,
        const KIND => job.quantized::<KIND>(set, inputs),
        WeightType::F32 => with_simd!(set, |s| job.floats(s, inputs)),
        WeightType::F16 => job.half_floats::<F16>(set, inputs),
        WeightType::Bf16 => job.half_floats::<Bf16>(set, inputs),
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
    fn groups<G>(&self, kind: WeightType, inputs: &'a [G]) -> impl Iterator<Item = (&'a [u8], &'a [G])> + use<'a, G> {
        let tokens = self.first_row..self.first_row + self.totals.len();
        let inputs = inputs.chunks_exact(self.rows).map(move |inputs| &inputs[tokens.clone()]);
        self.strip.chunks(group_bytes(kind, GROUP_BLOCKS)).zip(inputs)
    }

    fn quantized<const KIND: usize>(self, set: InstructionSet, inputs: Inputs<'a>) {
        let groups = self.groups(WeightType::ALL[KIND], inputs.int8.as_chunks().0);
        // With fewer tokens, arranging the codes for i8mm takes longer than it saves.
        #[cfg(target_arch = "aarch64")]
        if let InstructionSet::Neon(neon) = set
            && let Some(s) = neon.with_i8mm().filter(|_| self.totals.len() > 4)
        {
            return s.vectorize(
                #[inline(always)]
                || quantized::strip::<_, KIND>(s, groups, self.totals),
            );
        }
        with_simd!(set, |s| quantized::strip::<_, KIND>(s, groups, self.totals));
    }

    fn half_floats<H: HalfFloat>(self, set: InstructionSet, inputs: Inputs<'a>) {
        let groups = self.groups(self.kind, inputs.int16);
        with_simd!(set, |s| half_floats::strip::<_, H>(s, groups, self.totals));
    }

    #[inline(always)]
    fn floats<S: Simd>(self, s: S, inputs: Inputs<'a>) {
        for (group, inputs) in self.groups(self.kind, inputs.f32.as_chunks().0) {
            let ahead = Prefetcher::new::<S>(group.as_ptr_range().end, inputs.len(), S::TILE_TOKENS);
            run_tiles::<S, _>(inputs.len(), &mut FloatTile { s, group, inputs, totals: self.totals, ahead });
        }
    }
}

struct FloatTile<'a, S> {
    s: S,
    group: &'a [u8],
    inputs: &'a [[FloatBlock; GROUP_BLOCKS]],
    totals: &'a mut [Lanes],
    ahead: Prefetcher,
}

impl<S: Simd> Tile for FloatTile<'_, S> {
    const TOKENS: usize = S::TILE_TOKENS;

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        const CELL_BYTES: usize = size_of::<Lanes>();
        let s = self.s;
        let inputs = &self.inputs[token..][..TOKENS];
        let mut ahead = self.ahead;
        let mut parts = [[s.splat(0.0); HALVES]; TOKENS];
        for (column, cell) in (0..GROUP).zip(self.group.chunks_exact(CELL_BYTES)) {
            ahead.keep_pace(CELL_BYTES);
            let mut weights = [s.splat(0.0); HALVES];
            for h in 0..HALVES {
                weights[h] = s.as_float(s.load_bytes(first(&cell[(half + h) % 2 * CELL_BYTES / 2..])));
            }
            for t in 0..TOKENS {
                let input = s.splat(inputs[t].as_flattened()[column]);
                for h in 0..HALVES {
                    parts[t][h] = s.fma(weights[h], input, parts[t][h]);
                }
            }
        }
        self.ahead = ahead;
        add_parts(s, &parts, half, &mut self.totals[token..]);
    }
}
