//! One head's part of a page on the CPU, laid out so that attention is two strip products.
//!
//! ```text
//! keys   = [dimension][32 tokens]                     lanes are keys
//! values = [32 dimensions at a time][token][32]       lanes are dimensions
//! ```
//! Elements are f16, or signed bytes followed by `[token] f32` scales.

use super::math::{quantizing_scale, vectors};
use crate::backend::cpu::simd::Simd;
use crate::model::{Heads, KvType, PAGE_TOKENS};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Keys,
    Values,
}

/// Rounds a padded head and gives `write` each run of bytes with its offset in the head's part of the page.
#[inline(always)]
pub fn store<S: Simd>(
    s: S,
    (kv_type, part): (KvType, Part),
    head: &[f32],
    token: usize,
    mut write: impl FnMut(usize, &[u8]),
) {
    let mut rounded = [0; 2 * Heads::MAX_SIZE];
    match kv_type {
        KvType::F16 => {
            for (x, out) in vectors(head).iter().zip(rounded.as_chunks_mut().0) {
                *out = s.to_f16(s.max(s.splat(-65504.0), s.min(s.splat(65504.0), s.load(x))));
            }
            scatter::<2>(part, &rounded[..2 * head.len()], token, write);
        }
        KvType::Q8 => {
            let (scale, inverse) = quantizing_scale(s, head);
            for (x, out) in vectors(head).iter().zip(rounded.as_chunks_mut().0) {
                *out = s.to_i8(s.round(s.mul(s.load(x), inverse)));
            }
            write(PAGE_TOKENS * head.len() + 4 * token, &scale.to_ne_bytes());
            scatter::<1>(part, &rounded[..head.len()], token, write);
        }
    }
}

#[inline(always)]
fn scatter<const BYTES: usize>(part: Part, rounded: &[u8], token: usize, mut write: impl FnMut(usize, &[u8])) {
    let run = if part == Part::Keys { BYTES } else { 32 * BYTES };
    let offset = |index: usize| (index * PAGE_TOKENS + token) * run;
    match part {
        Part::Keys => rounded.chunks_exact(BYTES).enumerate().for_each(|(index, bytes)| write(offset(index), bytes)),
        Part::Values => {
            rounded.chunks_exact(32 * BYTES).enumerate().for_each(|(index, bytes)| write(offset(index), bytes))
        }
    }
}
