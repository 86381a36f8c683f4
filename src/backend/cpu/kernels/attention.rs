//! A tile of queries against one segment of one head's keys and values, and the fold of segments.
//!
//! Both products are exact [sums of 16-bit integers](super::pairs). What an unused place in a page holds is never seen:
//! its score is replaced, and its weight is 0.

use std::ops::Range;

use super::math::{LEAST_EXPONENT, exp, exp_of_negative, vectors, vectors_mut};
use super::pairs::{ByteCells, LENGTH, PairCells, PairTile, WordCells, Words};
use super::tile::{Prefetcher, run_tiles};
use crate::backend::SEGMENT_TOKENS;
use crate::backend::cpu::simd::{InstructionSet, LANES, Simd, with_simd};
use crate::model::{KvType, PAGE_TOKENS};

pub const SEGMENT_PAGES: usize = SEGMENT_TOKENS / PAGE_TOKENS;

/// A query's scores, with a page of padding so that queries fall in different cache sets.
pub const SCORES: usize = SEGMENT_TOKENS + PAGE_TOKENS;

/// The largest score, and the sum of the weights relative to it.
pub type Softmax = [f32; 2];

pub struct Segment<'a> {
    pub kv_type: KvType,
    /// The head size before padding.
    pub size: usize,
    /// Offsets in the segment that hold stored keys.
    pub keys: Range<usize>,
    /// The head's keys and its values in each page of the segment that `keys` touches.
    pub pages: [[&'a [u8]; 2]; SEGMENT_PAGES],
    /// What is likely to be read after this segment.
    pub next: *const u8,
}

/// The words of a rounded query: the pairs of its codes, and then the bits of its scale.
pub fn query_words(stored_size: usize) -> usize {
    stored_size / 2 + 1
}

/// Each slice has one entry, or one head, per query.
pub struct Queries<'a> {
    /// See [`query_words`].
    pub heads: &'a [i32],
    /// Offsets in the segment that the query sees; may be empty.
    pub visible: &'a [Range<usize>],
    pub scores: &'a mut [f32],
    pub softmax: &'a mut [Softmax],
    pub outputs: &'a mut [f32],
}

pub fn attend_segment(set: InstructionSet, segment: &Segment, queries: Queries) {
    match segment.kv_type {
        KvType::F16 => with_simd!(set, |s| attend(s, WordCells, segment, queries)),
        KvType::Q8 => with_simd!(set, |s| attend(s, ByteCells, segment, queries)),
    }
}

/// A query's row of `scores` holds its dots with the keys, then its scores, then its weights, and at last their codes.
#[inline(always)]
fn attend<S: Simd, C: PairCells<S>>(s: S, form: C, segment: &Segment, queries: Queries) {
    let Queries { heads, visible, scores, softmax, outputs } = queries;
    let count = visible.len();
    let stored = segment.size.next_multiple_of(32);
    let cell = C::BYTES;
    let words = query_words(stored);
    let pages = segment.keys.start / PAGE_TOKENS..segment.keys.end.div_ceil(PAGE_TOKENS);
    let ahead = |page: usize, part: usize| {
        let next = match (page + 1 < pages.end, part) {
            (true, _) => segment.pages[page + 1][part].as_ptr(),
            (false, 0) => segment.pages[pages.start][1].as_ptr(),
            (false, _) => segment.next,
        };
        Prefetcher::new::<S>(next, count, S::TILE_TOKENS)
    };

    // `[part][key]`.
    let mut scales = [[0.0f32; SEGMENT_TOKENS]; 2];
    for page in pages.clone() {
        for (scales, part) in scales.iter_mut().zip(segment.pages[page]) {
            let scales = &mut scales[page * PAGE_TOKENS..][..PAGE_TOKENS];
            bytemuck::cast_slice_mut(scales).copy_from_slice(&part[stored / 2 * cell..][..4 * PAGE_TOKENS]);
        }
    }

    for page in pages.clone() {
        let cells = &segment.pages[page][0][..segment.size.div_ceil(2) * cell];
        let inputs = Words { words: heads, stride: words };
        let sums = Words { words: bytemuck::cast_slice_mut(&mut scores[page * PAGE_TOKENS..]), stride: SCORES };
        run_tiles::<S, _>(count, &mut PairTile { s, form, cells, inputs, sums, resumes: false, ahead: ahead(page, 0) });
    }

    let span = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
    for (query, scores) in scores.chunks_exact_mut(SCORES).take(count).enumerate() {
        if !visible[query].is_empty() {
            let query_scale = f32::from_bits(heads[(query + 1) * words - 1] as u32);
            softmax[query] = weigh(s, &scales, query_scale, visible[query].clone(), span.clone(), scores);
        }
    }

    for page in pages.clone() {
        let start = page * PAGE_TOKENS;
        let pairs = (segment.keys.start.max(start) - start) / 2
            ..(segment.keys.end.min(start + PAGE_TOKENS) - start).div_ceil(2);
        let mut ahead = ahead(page, 1);
        for (strip, cells) in
            segment.pages[page][1][..stored / 2 * cell].chunks_exact(PAGE_TOKENS / 2 * cell).enumerate()
        {
            let inputs = Words { words: bytemuck::cast_slice(&scores[start / 2 + pairs.start..]), stride: SCORES };
            let sums = Words { words: bytemuck::cast_slice_mut(&mut outputs[strip * 32..]), stride: stored };
            let cells = &cells[pairs.start * cell..pairs.end * cell];
            let mut tile = PairTile { s, form, cells, inputs, sums, resumes: page > pages.start, ahead };
            run_tiles::<S, _>(count, &mut tile);
            ahead = tile.ahead;
        }
    }

    for (outputs, scores) in outputs.chunks_exact_mut(stored).zip(scores.chunks_exact(SCORES)).take(count) {
        let scale = s.splat(scores[WEIGHT_SCALE]);
        for output in vectors_mut(outputs) {
            *output = s.to_array(s.mul(s.to_float(s.to_bits(s.load(output))), scale));
        }
    }
}

/// Where, in the padding of a query's scores, the scale of its weights' codes is kept.
const WEIGHT_SCALE: usize = SEGMENT_TOKENS;

/// Turns a query's dots with the keys of `span` into the codes of their weights, which add up to 32,767.
#[inline(always)]
fn weigh<S: Simd>(
    s: S,
    [key_scales, value_scales]: &[[f32; SEGMENT_TOKENS]; 2],
    query_scale: f32,
    visible: Range<usize>,
    span: Range<usize>,
    scores: &mut [f32],
) -> Softmax {
    for (score, key_scale) in vectors_mut(&mut scores[span.clone()]).iter_mut().zip(vectors(&key_scales[span.clone()]))
    {
        let scale = s.mul(s.load(key_scale), s.splat(query_scale));
        *score = s.to_array(s.mul(s.to_float(s.to_bits(s.load(score))), scale));
    }
    if visible != span {
        scores[span.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..span.end].fill(f32::NEG_INFINITY);
    }
    let mut largest = s.splat(f32::NEG_INFINITY);
    for [low, high] in vectors(&scores[span.clone()]).as_chunks().0 {
        largest = s.max(largest, s.max(s.load(low), s.load(high)));
    }
    let largest = s.largest(largest);

    let mut sums = s.splat(0.0);
    let mut weight_sums = s.splat(0.0);
    for (score, value_scale) in
        vectors_mut(&mut scores[span.clone()]).iter_mut().zip(vectors(&value_scales[span.clone()]))
    {
        let exponent = s.sub(s.load(score), s.splat(largest));
        let share = exp_of_negative(s, exponent);
        // The scale of a value that is not seen may be anything.
        let weight = s.zero_where_less(exponent, s.splat(LEAST_EXPONENT), s.mul(share, s.load(value_scale)));
        sums = s.add(sums, share);
        weight_sums = s.add(weight_sums, weight);
        *score = s.to_array(weight);
    }

    let total = s.sum(weight_sums);
    let inverse = s.splat(if total < 1e-30 { 0.0 } else { LENGTH / total });
    let row: &mut [[f32; LANES]] = vectors_mut(&mut scores[..SEGMENT_TOKENS]);
    for vector in span.start / LANES..span.end / LANES {
        let codes = s.to_i16(s.round(s.mul(s.load(&row[vector]), inverse)));
        bytemuck::cast_slice_mut(row)[vector] = codes;
    }
    scores[WEIGHT_SCALE] = total / LENGTH;
    [largest, s.sum(sums)]
}

/// Folds a newer segment's result into an older one's.
#[inline(always)]
pub fn fold<S: Simd>(s: S, older: &mut Softmax, older_outputs: &mut [f32], newer: Softmax, newer_outputs: &[f32]) {
    let [older_largest, older_sum] = *older;
    let [newer_largest, newer_sum] = newer;
    let largest = older_largest.max(newer_largest);
    let older_factor = exp(s, s.splat(older_largest - largest));
    let newer_factor = exp(s, s.splat(newer_largest - largest));
    let sum = s.fma(s.splat(newer_sum), newer_factor, s.mul(s.splat(older_sum), older_factor));
    *older = [largest, s.to_array(sum)[0]];
    for (older, newer) in vectors_mut(older_outputs).iter_mut().zip(vectors(newer_outputs)) {
        *older = s.to_array(s.fma(s.load(newer), newer_factor, s.mul(s.load(older), older_factor)));
    }
}

/// The sum of the weights when `sink` is one more score.
#[inline(always)]
pub fn sum_with_sink<S: Simd>(s: S, [largest, sum]: Softmax, sink: f32) -> f32 {
    sum + s.to_array(exp(s, s.splat(sink - largest)))[0]
}
