//! The arithmetic of `docs/contributing/arithmetic.md`, written once over [`super::simd::Simd`].
//! Safe code on plain slices.
// Register tiles index several arrays with one constant-bounded counter; iterators would hide the shape.
#![allow(clippy::needless_range_loop)]

pub mod attention;
pub mod delta_rule;
pub mod encoder;
pub mod gates;
mod half_floats;
pub mod inputs;
pub mod kv_page;
pub mod low_rank;
pub mod math;
pub mod pairs;
pub mod product;
mod quantized;
pub mod sample;
mod tile;
