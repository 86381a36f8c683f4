//! The register tile of a quantized product: exact dots of each span, and how their scales are applied.

use super::{Cost, Tokens, Weights, hold, most_unexpanded_tokens, sums_in_pairs};
use crate::backend::cpu::kernels::inputs::{Int8Block, Int8Group, offset_bits, span_sums};
use crate::backend::cpu::kernels::tile::{Lanes, Prefetcher, Tile, add_parts, first, run_tiles, tile_count};
use crate::backend::cpu::simd::{Simd, dot_run, pair};
use crate::weights::packed::GROUP_BLOCKS;

#[inline(always)]
pub(super) fn tiles<S: Simd, W: Weights>(s: S, weights: W, group: &[u8], Tokens { inputs, totals }: Tokens) {
    let tiles = tile_count::<S>(inputs.len(), QuantizedTile::<S, W>::TOKENS);
    let ahead = Prefetcher::line_by_line(group.as_ptr_range().end);
    let lines = group.len().div_ceil(64 * tiles * weights.blocks());
    run_tiles::<S, _>(inputs.len(), &mut QuantizedTile { s, weights, inputs, totals, ahead, lines });
}

struct QuantizedTile<'a, S, W> {
    s: S,
    weights: W,
    inputs: &'a [Int8Group],
    totals: &'a mut [Lanes],
    ahead: Prefetcher,
    /// Cache lines to fetch with each block, so that all tiles together fetch the next group.
    lines: usize,
}

impl<S: Simd, W: Weights> Tile for QuantizedTile<'_, S, W> {
    const TOKENS: usize = {
        let needs_no_work = matches!(W::COST, Cost::Nothing) && (W::BITS < 8 || S::DOTS_WHOLE_BYTES);
        let fit = if needs_no_work { S::TILE_TOKENS } else { S::UNPACKING_TOKENS };
        let most = most_unexpanded_tokens::<S, W>();
        if most < fit { most } else { fit }
    };
    const LEAST_TOKENS: usize = if W::IS_EXPANDED && S::UNPACKING_TOKENS > 2 { 2 } else { 1 };

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize) {
        let s = self.s;
        let weights = &self.weights;
        let inputs = &self.inputs[token..][..TOKENS];
        let mut ahead = self.ahead;
        // The tiles of both halves fetch the next tokens' inputs between them.
        let share = size_of_val(inputs) / (2 * GROUP_BLOCKS);
        let next = inputs.as_ptr_range().end.cast::<u8>();
        let mut next_inputs = Prefetcher::line_by_line(next.wrapping_add(half * GROUP_BLOCKS * share));
        let zero = [[s.splat_int(0); HALVES]; TOKENS];
        let parts = [[s.splat(0.0); HALVES]; TOKENS];
        let mut sums = Sums::<S, HALVES, TOKENS> { run: zero, span: zero, scaled: zero, parts };
        for block in 0..weights.blocks().min(GROUP_BLOCKS) {
            ahead.keep_pace(64 * self.lines);
            if const { W::IS_EXPANDED && !S::WIDE } {
                next_inputs.keep_pace(share);
            }
            let codes = weights.block(s, block);
            let at = Block { weights, codes: hold::<W>(&codes), inputs, block, half };
            // Written out, as the compiler would leave a loop this large rolled, with its shifts variable.
            sums.add_quad::<W, 0>(s, &at);
            sums.add_quad::<W, 1>(s, &at);
            sums.add_quad::<W, 2>(s, &at);
            sums.add_quad::<W, 3>(s, &at);
            sums.add_quad::<W, 4>(s, &at);
            sums.add_quad::<W, 5>(s, &at);
            sums.add_quad::<W, 6>(s, &at);
            sums.add_quad::<W, 7>(s, &at);
        }
        self.ahead = ahead;
        if const { W::HAS_INTEGER_SCALES } {
            sums.end_group(s, weights, inputs, half);
        }
        add_parts(s, &sums.parts, half, &mut self.totals[token..]);
    }
}

/// The block that a tile is working on.
struct Block<'a, W: Weights> {
    weights: &'a W,
    codes: &'a W::Block,
    inputs: &'a [Int8Group],
    block: usize,
    half: usize,
}

/// A tile's registers, each `[token][half]`.
struct Sums<S: Simd, const HALVES: usize, const TOKENS: usize> {
    /// A run of dots, and the span that it is part of.
    run: [[S::I; HALVES]; TOKENS],
    span: [[S::I; HALVES]; TOKENS],
    /// The group's spans so far, times their integer scales.
    scaled: [[S::I; HALVES]; TOKENS],
    /// The group's part of the total.
    parts: [[S::F; HALVES]; TOKENS],
}

const fn span_ends_before<W: Weights>(quad: usize) -> bool {
    quad.is_multiple_of(8 / W::SPANS)
}

/// Whether a run of dots ends before this quad. It always does where a span ends.
const fn run_ends_before<S: Simd, W: Weights>(quad: usize) -> bool {
    span_ends_before::<W>(quad) || (!sums_in_pairs::<S, W>() && quad.is_multiple_of(dot_run::<S>(W::BITS)))
}

/// What a span's sum starts at, which cancels the bias of its codes.
#[inline(always)]
fn span_start<S: Simd, W: Weights>(s: S, input: &Int8Block, span: usize) -> S::I {
    let offset = input.offset(W::SPANS, span);
    let offset_bits = offset_bits::<S>(W::SPANS);
    if W::HAS_MINIMUM {
        s.splat_int(0)
    } else if const { sums_in_pairs::<S, W>() } {
        s.shift_pairs_right(s.splat_int(offset), offset_bits - W::BITS)
    } else if S::SUMS_IN_16_BITS {
        let factor = 1 << (W::BITS - offset_bits);
        s.dot_pairs(s.splat_int(0), s.splat_int(offset), s.splat_int(pair(factor, factor)))
    } else {
        s.splat_int(offset >> (offset_bits - W::BITS))
    }
}

impl<S: Simd, const HALVES: usize, const TOKENS: usize> Sums<S, HALVES, TOKENS> {
    /// Takes in four columns.
    #[inline(always)]
    fn add_quad<W: Weights, const QUAD: usize>(&mut self, s: S, at: &Block<W>) {
        if const { !S::DOTS_OCTETS } {
            self.dot_quad::<W, QUAD>(s, at);
        } else if const { QUAD % 2 == 1 } {
            self.dot_octet::<W, QUAD>(s, at);
        }
        if const { span_ends_before::<W>(QUAD + 1) && W::HAS_INTEGER_SCALES } {
            self.add_span(s, at, QUAD * W::SPANS / 8);
        } else if const { span_ends_before::<W>(QUAD + 1) } {
            self.add_block(s, at);
        }
    }

    #[inline(always)]
    fn dot_quad<W: Weights, const QUAD: usize>(&mut self, s: S, at: &Block<W>) {
        let span = QUAD * W::SPANS / 8;
        let mut codes = [s.splat_int(0); HALVES];
        for h in 0..HALVES {
            codes[h] = W::codes(s, at.codes, QUAD, at.half + h);
        }
        for t in 0..TOKENS {
            let input = &at.inputs[t][at.block];
            if const { span_ends_before::<W>(QUAD) } {
                self.span[t] = [span_start::<S, W>(s, input, span); HALVES];
            }
            let four = s.splat_int(i32::from_ne_bytes(*first(&input.codes[4 * QUAD..])));
            for h in 0..HALVES {
                if const { sums_in_pairs::<S, W>() } {
                    // A half may wrap on the way, as its last value fits.
                    self.span[t][h] = s.pin(s.dot(W::BITS, self.span[t][h], codes[h], four));
                    continue;
                }
                if const { run_ends_before::<S, W>(QUAD) } {
                    self.run[t][h] = s.dot_start(W::BITS, self.span[t][h]);
                }
                self.run[t][h] = s.pin(s.dot(W::BITS, self.run[t][h], codes[h], four));
                if const { run_ends_before::<S, W>(QUAD + 1) } {
                    self.span[t][h] = s.dot_end(W::BITS, self.run[t][h], self.span[t][h]);
                }
            }
        }
    }

    /// The octet that ends with this quad, for two tokens at a time. Until the span ends, their sums lie mixed in the
    /// first one's `span` and `run`. The codes are expanded so that they need no offset.
    #[inline(always)]
    fn dot_octet<W: Weights, const QUAD: usize>(&mut self, s: S, at: &Block<W>) {
        let quad = QUAD - QUAD % 2;
        for h in 0..HALVES {
            let octet = [W::codes(s, at.codes, quad, at.half + h), W::codes(s, at.codes, QUAD, at.half + h)];
            for pair in 0..TOKENS.div_ceil(2) {
                let t = 2 * pair;
                let other = (2 * pair + 1).min(TOKENS - 1);
                let inputs = [&at.inputs[t][at.block].codes[4 * quad..], &at.inputs[other][at.block].codes[4 * quad..]];
                let begins = const { span_ends_before::<W>(QUAD - QUAD % 2) };
                let sums = if begins { [s.splat_int(0); 2] } else { [self.span[t][h], self.run[t][h]] };
                let sums = s.dot_octet(sums, octet, [first(inputs[0]), first(inputs[1])]);
                if const { span_ends_before::<W>(QUAD + 1) } {
                    [self.span[t][h], self.span[other][h]] = s.split_tokens(sums);
                } else {
                    [self.span[t][h], self.run[t][h]] = sums;
                }
            }
        }
    }

    /// For integer scales.
    #[inline(always)]
    fn add_span<W: Weights>(&mut self, s: S, at: &Block<W>, span: usize) {
        for h in 0..HALVES {
            let multiplier = at.weights.multiplier(s, at.block * W::SPANS + span, at.half + h);
            for t in 0..TOKENS {
                self.scaled[t][h] = s.pin(if const { sums_in_pairs::<S, W>() } {
                    s.dot_pairs(self.scaled[t][h], self.span[t][h], multiplier)
                } else {
                    s.add_int(self.scaled[t][h], s.mul_int(self.span[t][h], multiplier))
                });
            }
        }
    }

    /// For integer scales.
    #[inline(always)]
    fn end_group<W: Weights>(&mut self, s: S, weights: &W, inputs: &[Int8Group], half: usize) {
        for h in 0..HALVES {
            let factor = weights.scale(s, 0, 0, half + h);
            for t in 0..TOKENS {
                self.parts[t][h] = s.mul(s.to_float(self.scaled[t][h]), factor);
            }
            if const { W::HAS_MINIMUM } {
                let mut dots = [s.splat_int(0); TOKENS];
                for pair in 0..GROUP_BLOCKS * W::SPANS / 2 {
                    let minimums = weights.minimums(s, pair, half + h);
                    for t in 0..TOKENS {
                        dots[t] = s.dot_pairs(dots[t], minimums, s.splat_int(span_sums(&inputs[t], W::SPANS, pair)));
                    }
                }
                let factor = weights.scale(s, 0, 1, half + h);
                for t in 0..TOKENS {
                    self.parts[t][h] = s.fma(s.to_float(dots[t]), factor, self.parts[t][h]);
                }
            }
            for t in 0..TOKENS {
                self.parts[t][h] = s.mul(self.parts[t][h], s.splat(inputs[t][0].scale));
            }
        }
    }

    /// For a float scale, whose span is the block.
    #[inline(always)]
    fn add_block<W: Weights>(&mut self, s: S, at: &Block<W>) {
        for h in 0..HALVES {
            let scale = at.weights.scale(s, at.block, 0, at.half + h);
            for t in 0..TOKENS {
                let mut dot = self.span[t][h];
                if const { sums_in_pairs::<S, W>() } {
                    dot = s.dot_pairs(s.splat_int(0), dot, s.splat_int(pair(1, 1)));
                }
                let scale = s.mul(scale, s.splat(at.inputs[t][at.block].scale));
                let part = s.fma(s.to_float(dot), scale, self.parts[t][h]);
                self.parts[t][h] = s.as_float(s.pin(s.to_bits(part)));
            }
        }
        if const { W::HAS_MINIMUM } {
            for h in 0..HALVES {
                let minimum = at.weights.scale(s, at.block, 1, at.half + h);
                for t in 0..TOKENS {
                    let sum = s.splat(at.inputs[t][at.block].scaled_sum());
                    self.parts[t][h] = s.fma(minimum, sum, self.parts[t][h]);
                }
            }
        }
    }
}
