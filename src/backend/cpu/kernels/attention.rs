//! A tile of queries against one segment of one head's keys and values, and the fold of segments.

use std::marker::PhantomData;
use std::ops::Range;

use super::math::{exp, vectors, vectors_mut};
use super::tile::{Ahead, Cells, F16Cells, F32Cells, I8Cells, Lanes, Tile, accumulate_cells, half_of, run_tiles};
use crate::backend::SEGMENT_TOKENS;
use crate::backend::cpu::simd::{InstructionSet, Simd, with_simd};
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

/// Each slice has one entry, or one padded head, per query.
pub struct Queries<'a> {
    pub heads: &'a [f32],
    /// Offsets in the segment that the query sees; may be empty.
    pub visible: &'a [Range<usize>],
    pub scores: &'a mut [f32],
    pub softmax: &'a mut [Softmax],
    pub outputs: &'a mut [f32],
}

pub fn attend_segment(set: InstructionSet, segment: &Segment, queries: Queries) {
    let Queries { heads, visible, scores, softmax, outputs } = queries;
    attend_together(set, segment, Queries { heads, visible, scores, softmax, outputs });
    // A weight of zero does not cancel a NaN value, so a query that one may have reached unseen is done again alone.
    let stored = segment.size.next_multiple_of(32);
    for (query, keys) in visible.iter().enumerate().filter(|&(_, keys)| !keys.is_empty() && *keys != segment.keys) {
        let outputs = &mut outputs[query * stored..][..stored];
        if outputs.iter().fold(false, |found, output| found | output.is_nan()) {
            let (heads, visible, softmax) = (&heads[query * stored..], &visible[query..=query], &mut softmax[query..]);
            let seen = Segment { keys: keys.clone(), ..*segment };
            attend_together(set, &seen, Queries { heads, visible, scores, softmax, outputs });
        }
    }
}

fn attend_together(set: InstructionSet, segment: &Segment, queries: Queries) {
    match segment.kv_type {
        KvType::F16 => with_simd!(set, |s| attend::<_, F16Cells>(s, segment, queries)),
        KvType::Q8 => with_simd!(set, |s| attend::<_, I8Cells>(s, segment, queries)),
    }
}

#[inline(always)]
fn attend<S: Simd, C: Cells>(s: S, segment: &Segment, queries: Queries) {
    let Queries { heads, visible, scores, softmax, outputs } = queries;
    let (count, stored) = (visible.len(), segment.size.next_multiple_of(32));
    let cell = 2 * C::HALF_BYTES;
    let pages = segment.keys.start / PAGE_TOKENS..segment.keys.end.div_ceil(PAGE_TOKENS);
    let ahead = |page: usize, part: usize| {
        let next = match (page + 1 < pages.end, part) {
            (true, _) => segment.pages[page + 1][part].as_ptr(),
            (false, 0) => segment.pages[pages.start][1].as_ptr(),
            (false, _) => segment.next,
        };
        Ahead::new::<S>(next, count, S::FLOAT_TOKENS)
    };

    for page in pages.clone() {
        let (cells, scales) = segment.pages[page][0].split_at(stored * cell);
        let out = (&mut scores[page * PAGE_TOKENS..], SCORES);
        let cells = &cells[..segment.size * cell];
        let mut tile = PageTile::<S, C>::new(s, cells, (heads, stored), out, false, ahead(page, 0));
        run_tiles::<S, _>(count, &mut tile);
        scale_page(s, scales, &mut scores[..count * SCORES], page);
    }

    let span = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
    for ((scores, visible), softmax) in scores.chunks_exact_mut(SCORES).zip(visible).zip(softmax) {
        if visible.is_empty() {
            scores[span.clone()].fill(0.0);
            continue;
        }
        scores[span.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..span.end].fill(f32::NEG_INFINITY);
        *softmax = weigh(s, &mut scores[span.clone()]);
    }

    for page in pages.clone() {
        let (cells, scales) = segment.pages[page][1].split_at(stored * cell);
        scale_page(s, scales, &mut scores[..count * SCORES], page);
        // Only stored values are read: a zero weight would not cancel a NaN left in the page.
        let start = page * PAGE_TOKENS;
        let keys = segment.keys.start.max(start) - start..segment.keys.end.min(start + PAGE_TOKENS) - start;
        let mut ahead = ahead(page, 1);
        for (strip, cells) in cells.chunks_exact(PAGE_TOKENS * cell).enumerate() {
            let (weights, out) = ((&scores[start + keys.start..], SCORES), (&mut outputs[strip * 32..], stored));
            let cells = &cells[keys.start * cell..keys.end * cell];
            let mut tile = PageTile::<S, C>::new(s, cells, weights, out, page > pages.start, ahead);
            run_tiles::<S, _>(count, &mut tile);
            ahead = tile.ahead;
        }
    }
}

/// Multiplies every query's scores in one page by the page's scales, if it has any.
#[inline(always)]
fn scale_page<S: Simd>(s: S, scales: &[u8], scores: &mut [f32], page: usize) {
    for (half, scales) in scales.chunks_exact(F32Cells::HALF_BYTES).enumerate() {
        let scales = F32Cells::load(s, scales);
        for scores in scores.chunks_exact_mut(SCORES) {
            let scores = &mut vectors_mut(scores)[2 * page + half];
            *scores = s.to_array(s.mul(s.load(scores), scales));
        }
    }
}

/// Turns scores into weights.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [f32]) -> Softmax {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for score in vectors(scores) {
        largest = s.max(largest, s.load(score));
    }
    let largest = s.largest(largest);
    let mut sums = s.splat(0.0);
    for score in vectors_mut(scores) {
        let weight = exp(s, s.sub(s.load(score), s.splat(largest)));
        sums = s.add(sums, weight);
        *score = s.to_array(weight);
    }
    [largest, s.sum(sums)]
}

/// Folds a newer segment's result into an older one's.
#[inline(always)]
pub fn fold<S: Simd>(s: S, older: (&mut Softmax, &mut [f32]), newer: (Softmax, &[f32])) {
    let largest = older.0[0].max(newer.0[0]);
    let (a, b) = (exp(s, s.splat(older.0[0] - largest)), exp(s, s.splat(newer.0[0] - largest)));
    *older.0 = [largest, s.to_array(s.fma(s.splat(newer.0[1]), b, s.mul(s.splat(older.0[1]), a)))[0]];
    for (older, newer) in vectors_mut(older.1).iter_mut().zip(vectors(newer.1)) {
        *older = s.to_array(s.fma(s.load(newer), b, s.mul(s.load(older), a)));
    }
}

/// The sum of the weights when `sink` is one more score.
#[inline(always)]
pub fn sum_with_sink<S: Simd>(s: S, [largest, sum]: Softmax, sink: f32) -> f32 {
    sum + s.to_array(exp(s, s.splat(sink - largest)))[0]
}

/// Cells of a page times each query's inputs, into 32 floats per query. Slices come with their stride per query.
struct PageTile<'a, S, C> {
    s: S,
    cells: &'a [u8],
    inputs: (&'a [f32], usize),
    out: (&'a mut [f32], usize),
    /// Whether the sums go on from what `out` holds.
    resumes: bool,
    ahead: Ahead,
    kind: PhantomData<C>,
}

impl<'a, S, C> PageTile<'a, S, C> {
    #[inline(always)]
    fn new(
        s: S,
        cells: &'a [u8],
        inputs: (&'a [f32], usize),
        out: (&'a mut [f32], usize),
        resumes: bool,
        ahead: Ahead,
    ) -> Self {
        Self { s, cells, inputs, out, resumes, ahead, kind: PhantomData }
    }

    #[inline(always)]
    fn lanes(&mut self, query: usize) -> &mut Lanes {
        self.out.0[query * self.out.1..].first_chunk_mut().expect("each query has whole strips")
    }
}

impl<S: Simd, C: Cells> Tile for PageTile<'_, S, C> {
    const TOKENS: usize = S::FLOAT_TOKENS;

    #[inline(always)]
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, query: usize) {
        let s = self.s;
        let mut sums = [[s.splat(0.0); HALVES]; TOKENS];
        if self.resumes {
            for t in 0..TOKENS {
                for h in 0..HALVES {
                    sums[t][h] = s.load(half_of(self.lanes(query + t), half + h));
                }
            }
        }
        let inputs = (&self.inputs.0[query * self.inputs.1..], self.inputs.1);
        accumulate_cells::<S, C, HALVES, TOKENS>(s, self.cells, half, inputs, &mut sums, &mut self.ahead);
        for t in 0..TOKENS {
            for h in 0..HALVES {
                *half_of(self.lanes(query + t), half + h) = s.to_array(sums[t][h]);
            }
        }
    }
}
