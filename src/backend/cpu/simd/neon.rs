//! NEON with the dot-product extension. Four registers make a vector.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::Simd;

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

/// Applies an intrinsic to all four registers.
macro_rules! each {
    ($op:expr $(, $arg:expr)+) => { [$op($($arg[0]),+), $op($($arg[1]),+), $op($($arg[2]),+), $op($($arg[3]),+)] };
}

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

entry_point!(Entry, "dotprod");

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

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: touches only its registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrow_f16(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: touches only its registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

impl Simd for Neon {
    type F = F;
    type I = I;

    const WIDE: bool = false;
    const FLOAT_TOKENS: usize = 6;
    const QUANTIZED_TOKENS: usize = 4;
    const DOTS_WHOLE_BYTES: bool = false;

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only after detection.
        unsafe { Entry::enter(work) }
    }

    vector_methods! { self;
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 4] }
        fn load(from: &[f32; 16]) -> F { cast(*from) }
        fn to_array(a: F) -> [f32; 16] { cast(a) }
        fn load_f16(from: &[u8; 32]) -> F { each!(widen_f16, cast::<_, [uint16x4_t; 4]>(*from)) }
        fn to_f16(a: F) -> [u8; 32] { cast(each!(narrow_f16, a)) }
        fn add(a: F, b: F) -> F { each!(vaddq_f32, a, b) }
        fn sub(a: F, b: F) -> F { each!(vsubq_f32, a, b) }
        fn mul(a: F, b: F) -> F { each!(vmulq_f32, a, b) }
        fn div(a: F, b: F) -> F { each!(vdivq_f32, a, b) }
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
        fn add_int(a: I, b: I) -> I { each!(vaddq_s32, a, b) }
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

        // `sdot` is signed on both sides, so 8-bit codes lose their bias and need no offset.
        fn dot_start(bits: u32, offset: I) -> I { if bits == 8 { self.splat_int(0) } else { offset } }
        fn dot(bits: u32, sums: I, codes: I, inputs: I) -> I {
            let bias = self.splat_int(if bits == 8 { i32::from_ne_bytes([0x80; 4]) } else { 0 });
            let signed = each!(veorq_s32, codes, bias);
            each!(sdot, sums, signed, inputs)
        }
    }
}
