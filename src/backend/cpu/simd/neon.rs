//! NEON with the dot-product extension, and i8mm where present. Four registers make a vector.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::Simd;

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

/// Applies an intrinsic to all four registers.
macro_rules! each {
    ($op:expr $(, $arg:expr)+) => { [$op($($arg[0]),+), $op($($arg[1]),+), $op($($arg[2]),+), $op($($arg[3]),+)] };
}

/// Only quantized products of several tokens gain from i8mm, so only they are compiled with `I8MM`.
#[derive(Clone, Copy, Debug)]
pub struct Neon<const I8MM: bool> {
    has_i8mm: bool,
}

impl Neon<false> {
    pub fn detect(i8mm: bool) -> Option<Self> {
        let present = is_aarch64_feature_detected!("dotprod") && (!i8mm || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self { has_i8mm: i8mm })
    }

    pub fn with_i8mm(self) -> Option<Neon<true>> {
        self.has_i8mm.then_some(Neon { has_i8mm: true })
    }
}

entry_point!(Entry, "dotprod");

entry_point!(I8mmEntry, "dotprod,i8mm");

// Stable Rust has no intrinsics for these three instructions.

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: touches only its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// Adds a matrix of 2 × 8 bytes times the transpose of another.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: touches only its registers.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// `sdot` and `smmla` are signed on both sides, so 8-bit codes lose their bias and need no offset.
#[inline]
#[target_feature(enable = "neon")]
fn signed(bits: u32, codes: I) -> I {
    let bias = [vdupq_n_s32(if bits == 8 { i32::from_ne_bytes([0x80; 4]) } else { 0 }); 4];
    each!(veorq_s32, codes, bias)
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: touches only its registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type F = F;
    type I = I;

    const WIDE: bool = false;
    const TILE_TOKENS: usize = if I8MM { 4 } else { 6 };
    const UNPACKING_TOKENS: usize = 4;
    const DOTS_WHOLE_BYTES: bool = false;
    const DOTS_OCTETS: bool = I8MM;

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only after detection.
        unsafe { if I8MM { I8mmEntry::enter(work) } else { Entry::enter(work) } }
    }

    vector_methods! { self;
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 4] }
        fn load(from: &[f32; 16]) -> F { cast(*from) }
        fn to_array(a: F) -> [f32; 16] { cast(a) }
        fn load_f16(from: &[u8; 32]) -> F { each!(widen_f16, cast::<_, [uint16x4_t; 4]>(*from)) }
        fn add(a: F, b: F) -> F { each!(vaddq_f32, a, b) }
        fn sub(a: F, b: F) -> F { each!(vsubq_f32, a, b) }
        fn mul(a: F, b: F) -> F { each!(vmulq_f32, a, b) }
        fn div(a: F, b: F) -> F { each!(vdivq_f32, a, b) }
        fn sqrt(a: F) -> F { each!(vsqrtq_f32, a) }
        fn fma(a: F, b: F, c: F) -> F { each!(vfmaq_f32, c, a, b) }
        fn max(a: F, b: F) -> F { each!(vmaxq_f32, a, b) }
        fn min(a: F, b: F) -> F { each!(vminq_f32, a, b) }
        fn zero_where_less(a: F, b: F, value: F) -> F {
            let (less, bits) = (each!(vcltq_f32, a, b), each!(vreinterpretq_u32_f32, value));
            cast(each!(vbicq_u32, bits, less))
        }
        fn sum(a: F) -> f32 {
            let four = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn largest(a: F) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a[0], a[2]), vmaxq_f32(a[1], a[3]))) }

        fn round(a: F) -> I { each!(vcvtnq_s32_f32, a) }
        fn to_float(a: I) -> F { each!(vcvtq_f32_s32, a) }
        fn to_bits(a: F) -> I { each!(vreinterpretq_s32_f32, a) }
        fn as_float(bits: I) -> F { each!(vreinterpretq_f32_s32, bits) }

        fn splat_int(value: i32) -> I { [vdupq_n_s32(value); 4] }
        fn load_bytes(from: &[u8; 64]) -> I { cast(*from) }
        fn load_i8(from: &[u8; 16]) -> I {
            let bytes: int8x16_t = cast(*from);
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)]
        }
        fn to_i8(a: I) -> [u8; 16] {
            let (low, high) = (vmovn_high_s32(vmovn_s32(a[0]), a[1]), vmovn_high_s32(vmovn_s32(a[2]), a[3]));
            cast(vmovn_high_s16(vmovn_s16(low), high))
        }
        fn load_i8_pairs(from: &[u8; 32]) -> I { cast(each!(vmovl_s8, cast::<_, [int8x8_t; 4]>(*from))) }
        fn to_i16(a: I) -> [i16; 16] { cast(each!(vmovn_s32, a)) }
        fn add_int(a: I, b: I) -> I { each!(vaddq_s32, a, b) }
        fn mul_int(a: I, b: I) -> I { each!(vmulq_s32, a, b) }
        fn dot_pairs(sums: I, a: I, b: I) -> I {
            // A tile splits each of its operands once, and uses the halves many times.
            let (a_low, a_high) = (each!(vmovn_s32, a), each!(vshrn_n_s32::<16>, a));
            let (b_low, b_high) = (each!(vmovn_s32, b), each!(vshrn_n_s32::<16>, b));
            let sums = each!(vmlal_s16, sums, a_low, b_low);
            each!(vmlal_s16, sums, a_high, b_high)
        }
        fn max_int(a: I, b: I) -> I { each!(vmaxq_s32, a, b) }
        fn and(a: I, b: I) -> I { each!(vandq_s32, a, b) }
        fn or(a: I, b: I) -> I { each!(vorrq_s32, a, b) }
        fn look_up(table: &[u8; 16], bytes: I) -> I {
            let (tables, bytes): ([uint8x16_t; 4], [uint8x16_t; 4]) = (cast([*table; 4]), cast(bytes));
            cast(each!(vqtbl1q_u8, tables, bytes))
        }
        fn shift_left(a: I, bits: u32) -> I { each!(vshlq_s32, a, self.splat_int(bits as i32)) }
        fn shift_right(a: I, bits: u32) -> I {
            let unsigned = each!(vreinterpretq_u32_s32, a);
            cast(each!(vshlq_u32, unsigned, self.splat_int(-(bits as i32))))
        }
        fn sum_int(a: I) -> i32 { vaddvq_s32(vaddq_s32(vaddq_s32(a[0], a[2]), vaddq_s32(a[1], a[3]))) }
        fn largest_int(a: I) -> i32 { vmaxvq_s32(vmaxq_s32(vmaxq_s32(a[0], a[2]), vmaxq_s32(a[1], a[3]))) }

        fn dot_start(bits: u32, offset: I) -> I { if bits == 8 { self.splat_int(0) } else { offset } }
        fn dot(bits: u32, sums: I, codes: I, inputs: I) -> I {
            let codes = signed(bits, codes);
            each!(sdot, sums, codes, inputs)
        }

        // Of each four rows, the first vector has the first two and the second has the others.
        fn join_quads(bits: u32, quads: [I; 2]) -> [I; 2] {
            let (first, second) = (signed(bits, quads[0]), signed(bits, quads[1]));
            [each!(vzip1q_s32, first, second), each!(vzip2q_s32, first, second)]
        }
        fn dot_octet(sums: [I; 2], octet: [I; 2], inputs: [&[u8; 8]; 2]) -> [I; 2] {
            assert!(I8MM, "only sets that dot octets are asked");
            let tokens: I = [cast([*inputs[0], *inputs[1]]); 4];
            [each!(smmla, sums[0], tokens, octet[0]), each!(smmla, sums[1], tokens, octet[1])]
        }
        fn split_tokens(sums: [I; 2]) -> [I; 2] {
            let [first, second]: [[int64x2_t; 4]; 2] = cast(sums);
            cast([each!(vzip1q_s64, first, second), each!(vzip2q_s64, first, second)])
        }
    }
}
