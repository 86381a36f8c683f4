//! Register tiles: up to six tokens against one or both 16-row halves of a strip.
//!
//! Weights, cached keys and cached values all have the shape `[cell][32 lanes]`.

use crate::backend::cpu::simd::{LANES, Simd, prefetch};
use crate::weights::packed::STRIP;

pub type Lanes = [f32; STRIP];

/// Fetches memory that comes next while the tiles of the present piece run, a share in each.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    next: *const u8,
    step: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new<S: Simd>(start: *const u8, tokens: usize, tile_tokens: usize) -> Self {
        Self::in_passes(start, tile_count::<S>(tokens, tile_tokens))
    }

    /// For a piece that is passed over this many times.
    #[inline(always)]
    pub fn in_passes(start: *const u8, passes: usize) -> Self {
        Self { next: start, step: 64usize.div_ceil(passes) }
    }

    #[inline(always)]
    pub fn line_by_line(start: *const u8) -> Self {
        Self { next: start, step: 64 }
    }

    /// Call with the bytes that a tile has just passed over.
    #[inline(always)]
    pub fn keep_pace(&mut self, bytes: usize) {
        for _ in 0..bytes.div_ceil(64) {
            prefetch(self.next);
            self.next = self.next.wrapping_add(self.step * bytes.min(64) / 64);
        }
    }
}

pub trait Tile {
    /// The most tokens that fit in registers.
    const TOKENS: usize;
    /// Smaller tiles never occur, and are not compiled.
    const LEAST_TOKENS: usize = 1;

    /// Handles `TOKENS` tokens from `token`, against `HALVES` halves from `half`.
    fn run<const HALVES: usize, const TOKENS: usize>(&mut self, half: usize, token: usize);
}

#[inline(always)]
pub fn tile_count<S: Simd>(tokens: usize, tile_tokens: usize) -> usize {
    tokens.div_ceil(tile_tokens) * if S::WIDE || tokens == 1 { 1 } else { 2 }
}

#[inline(always)]
pub fn run_tiles<S: Simd, T: Tile>(tokens: usize, tile: &mut T) {
    #[inline(always)]
    fn strip<S: Simd, T: Tile, const TOKENS: usize>(tile: &mut T, token: usize) {
        if const { TOKENS > T::TOKENS || TOKENS < T::LEAST_TOKENS } {
            unreachable!("tiles keep to their limits");
        } else if const { S::WIDE || TOKENS == 1 } {
            tile.run::<2, TOKENS>(0, token);
        } else {
            for half in 0..2 {
                tile.run::<1, TOKENS>(half, token);
            }
        }
    }
    let mut token = 0;
    while token < tokens {
        // The last two tiles share what is left, as a tile of one or two cannot hide its latency.
        let left = tokens - token;
        let count = if left > T::TOKENS && left < 2 * T::TOKENS { left.div_ceil(2) } else { left.min(T::TOKENS) };
        match count {
            1 => strip::<S, T, 1>(tile, token),
            2 => strip::<S, T, 2>(tile, token),
            3 => strip::<S, T, 3>(tile, token),
            4 => strip::<S, T, 4>(tile, token),
            5 => strip::<S, T, 5>(tile, token),
            _ => strip::<S, T, 6>(tile, token),
        }
        token += count;
    }
}

#[inline(always)]
pub fn first<const N: usize>(bytes: &[u8]) -> &[u8; N] {
    bytes.first_chunk().expect("the layout has room for whole vectors")
}

/// The values of one 16-row half of a strip.
#[inline(always)]
pub fn half_of<T>(lanes: &mut [T; STRIP], half: usize) -> &mut [T; LANES] {
    &mut lanes.as_chunks_mut().0[half % 2]
}

/// Adds a group's parts to the totals of the tile's tokens.
#[inline(always)]
pub fn add_parts<S: Simd, const HALVES: usize, const TOKENS: usize>(
    s: S,
    parts: &[[S::F; HALVES]; TOKENS],
    half: usize,
    totals: &mut [Lanes],
) {
    let totals = &mut totals[..TOKENS];
    for token in 0..TOKENS {
        for h in 0..HALVES {
            let total = half_of(&mut totals[token], half + h);
            *total = s.to_array(s.add(s.load(total), parts[token][h]));
        }
    }
}
