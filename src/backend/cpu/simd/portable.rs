//! Plain arrays, for processors with none of the other sets. Slow without hardware FMA, and exact.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::Simd;

type F = [f32; 16];
type I = [i32; 16];

#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    type F = F;
    type I = I;

    const WIDE: bool = false;
    const TILE_TOKENS: usize = 1;
    const UNPACKING_TOKENS: usize = 1;
    const DOTS_WHOLE_BYTES: bool = true;

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    vector_methods! { self;
        fn splat(value: f32) -> F { [value; 16] }
        fn load(from: &F) -> F { *from }
        fn to_array(a: F) -> F { a }
        fn load_f16(from: &[u8; 32]) -> F { widen_f16(from) }
        fn add(a: F, b: F) -> F { from_fn(|lane| a[lane] + b[lane]) }
        fn sub(a: F, b: F) -> F { from_fn(|lane| a[lane] - b[lane]) }
        fn mul(a: F, b: F) -> F { from_fn(|lane| a[lane] * b[lane]) }
        fn div(a: F, b: F) -> F { from_fn(|lane| a[lane] / b[lane]) }
        fn sqrt(a: F) -> F { a.map(f32::sqrt) }
        fn fma(a: F, b: F, c: F) -> F { fused(&a, &b, &c) }
        fn max(a: F, b: F) -> F { from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] }) }
        fn min(a: F, b: F) -> F { from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] }) }
        fn zero_where_less(a: F, b: F, value: F) -> F { from_fn(|lane| if a[lane] < b[lane] { 0.0 } else { value[lane] }) }
        fn sum(a: F) -> f32 {
            let four: [f32; 4] = from_fn(|lane| (a[lane] + a[lane + 8]) + (a[lane + 4] + a[lane + 12]));
            (four[0] + four[2]) + (four[1] + four[3])
        }
        fn largest(a: F) -> f32 { a.into_iter().fold(f32::NEG_INFINITY, f32::max) }

        fn round(a: F) -> I { a.map(|value| value.round_ties_even() as i32) }
        fn to_float(a: I) -> F { a.map(|value| value as f32) }
        fn to_bits(a: F) -> I { cast(a) }
        fn as_float(bits: I) -> F { cast(bits) }

        fn splat_int(value: i32) -> I { [value; 16] }
        fn load_bytes(from: &[u8; 64]) -> I { cast(*from) }
        fn load_i8(from: &[u8; 16]) -> I { from.map(|byte| i32::from(byte as i8)) }
        fn to_i8(a: I) -> [u8; 16] { a.map(|value| value as u8) }
        fn load_i8_pairs(from: &[u8; 32]) -> I { cast(from.map(|byte| i16::from(byte as i8))) }
        fn to_i16(a: I) -> [i16; 16] { a.map(|value| value as i16) }
        fn add_int(a: I, b: I) -> I { from_fn(|lane| a[lane].wrapping_add(b[lane])) }
        fn mul_int(a: I, b: I) -> I { from_fn(|lane| a[lane].wrapping_mul(b[lane])) }
        fn dot_pairs(sums: I, a: I, b: I) -> I { dot_pairs(&sums, &a, &b) }
        fn max_int(a: I, b: I) -> I { from_fn(|lane| a[lane].max(b[lane])) }
        fn and(a: I, b: I) -> I { from_fn(|lane| a[lane] & b[lane]) }
        fn or(a: I, b: I) -> I { from_fn(|lane| a[lane] | b[lane]) }
        fn look_up(table: &[u8; 16], bytes: I) -> I { look_up(table, &bytes) }
        fn shift_left(a: I, bits: u32) -> I { a.map(|value| value << bits) }
        fn shift_right(a: I, bits: u32) -> I { a.map(|value| (value as u32 >> bits) as i32) }
        fn sum_int(a: I) -> i32 { a.into_iter().fold(0, i32::wrapping_add) }
        fn largest_int(a: I) -> i32 { a.into_iter().fold(i32::MIN, i32::max) }

        fn dot(_bits: u32, sums: I, codes: I, inputs: I) -> I { dot(&sums, &codes, &inputs) }
    }
}

// These stay out of line: unrolled into every kernel, they would cost more to compile than all other sets.

#[inline(never)]
fn widen_f16(from: &[u8; 32]) -> F {
    cast::<_, [f16; 16]>(*from).map(f16::to_f32)
}

#[inline(never)]
fn fused(a: &F, b: &F, c: &F) -> F {
    from_fn(|lane| libm::fmaf(a[lane], b[lane], c[lane]))
}

#[inline(never)]
fn dot(sums: &I, codes: &I, inputs: &I) -> I {
    let product = |lane: usize, byte: u32| (codes[lane] >> (8 * byte) & 255) * (inputs[lane] << (24 - 8 * byte) >> 24);
    from_fn(|lane| (0..4).fold(sums[lane], |sum, byte| sum.wrapping_add(product(lane, byte))))
}

#[inline(never)]
fn dot_pairs(sums: &I, a: &I, b: &I) -> I {
    let low = |lane: usize| i32::from(a[lane] as i16) * i32::from(b[lane] as i16);
    from_fn(|lane| sums[lane].wrapping_add(low(lane)).wrapping_add((a[lane] >> 16) * (b[lane] >> 16)))
}

#[inline(never)]
fn look_up(table: &[u8; 16], bytes: &I) -> I {
    cast(cast::<_, [u8; 64]>(*bytes).map(|byte| table[usize::from(byte & 15)]))
}
