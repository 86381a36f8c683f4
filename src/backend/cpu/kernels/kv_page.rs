//! One head's part of a page on the CPU, laid out so that attention is two integer strip products.
//!
//! ```text
//! keys   = [pair of dimensions][32 tokens][2]                     lanes are keys
//! values = [32 dimensions at a time][pair of tokens][32][2]       lanes are dimensions
//! ```
//! Elements are signed integers of 16 or 8 bits, and each part ends with `[token] f32` scales.

use super::math::{quantizing_scale, vectors, vectors_mut};
use super::pairs::round_to_16_bits;
use crate::backend::cpu::simd::Simd;
use crate::model::{Heads, KvType, PAGE_TOKENS};

/// Larger elements are stored as this, which is what they become in f16 on a GPU.
const LARGEST_ELEMENT: f32 = 65504.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Keys,
    Values,
}

/// Rounds a padded head and gives `write` each run of bytes with its offset in the head's part of the page.
#[inline(always)]
pub fn store<S: Simd>(
    s: S,
    kv_type: KvType,
    part: Part,
    head: &mut [f32],
    token: usize,
    mut write: impl FnMut(usize, &[u8]),
) {
    let mut rounded = [0i16; Heads::MAX_SIZE];
    match kv_type {
        KvType::F16 => {
            for x in vectors_mut(head) {
                *x = s.to_array(s.max(s.splat(-LARGEST_ELEMENT), s.min(s.splat(LARGEST_ELEMENT), s.load(x))));
            }
            let scale = round_to_16_bits(s, head, &mut rounded);
            write(2 * PAGE_TOKENS * head.len() + 4 * token, &scale.to_ne_bytes());
            scatter::<2>(part, bytemuck::cast_slice(&rounded[..head.len()]), token, write);
        }
        KvType::Q8 => {
            let rounded: &mut [u8] = bytemuck::cast_slice_mut(&mut rounded);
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
    match part {
        Part::Keys => {
            for (pair, bytes) in rounded.chunks_exact(2 * BYTES).enumerate() {
                write((pair * PAGE_TOKENS + token) * 2 * BYTES, bytes);
            }
        }
        Part::Values => {
            for (strip, elements) in rounded.chunks_exact(32 * BYTES).enumerate() {
                let first = (strip * PAGE_TOKENS + token - token % 2) * 32 + token % 2;
                for (lane, bytes) in elements.chunks_exact(BYTES).enumerate() {
                    write((first + 2 * lane) * BYTES, bytes);
                }
            }
        }
    }
}
