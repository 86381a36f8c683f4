//! AVX2 with FMA and F16C, with or without AVX-VNNI. Two registers make a vector.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Simd;

type F = [__m256; 2];
type I = [__m256i; 2];

/// Applies an intrinsic to both registers.
macro_rules! both {
    ($op:expr $(, $arg:expr)+) => { [$op($($arg[0]),+), $op($($arg[1]),+)] };
}

/// Folds the eight lanes of `$a` with a 128-bit float operation, in the order of [`Simd::sum`].
macro_rules! fold_lanes {
    ($op:expr, $a:expr) => {{
        let [low, high]: [__m128; 2] = cast($a);
        let four: __m128 = cast($op(cast(low), cast(high)));
        let two: __m128 = cast($op(cast(four), cast(_mm_movehl_ps(four, four))));
        $op(cast(two), cast(_mm_movehdup_ps(two)))
    }};
}

#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

entry_point!(Entry, "avx2,fma,f16c");

entry_point!(VnniEntry, "avx2,fma,f16c,avxvnni");

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn sum_of_halves(a: F) -> f32 {
    _mm_cvtss_f32(fold_lanes!(_mm_add_ps, _mm256_add_ps(a[0], a[1])))
}

#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut a: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type I = I;

    const WIDE: bool = false;
    const TILE_TOKENS: usize = 6;
    const UNPACKING_TOKENS: usize = 4;
    const DOTS_WHOLE_BYTES: bool = VNNI;
    const SUMS_IN_16_BITS: bool = !VNNI;

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only after detection.
        unsafe { if VNNI { VnniEntry::enter(work) } else { Entry::enter(work) } }
    }

    vector_methods! { self;
        fn splat(value: f32) -> F { [_mm256_set1_ps(value); 2] }
        fn load(from: &[f32; 16]) -> F { cast(*from) }
        fn to_array(a: F) -> [f32; 16] { cast(a) }
        fn load_f16(from: &[u8; 32]) -> F { both!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(*from)) }
        fn add(a: F, b: F) -> F { both!(_mm256_add_ps, a, b) }
        fn sub(a: F, b: F) -> F { both!(_mm256_sub_ps, a, b) }
        fn mul(a: F, b: F) -> F { both!(_mm256_mul_ps, a, b) }
        fn div(a: F, b: F) -> F { both!(_mm256_div_ps, a, b) }
        fn sqrt(a: F) -> F { both!(_mm256_sqrt_ps, a) }
        fn fma(a: F, b: F, c: F) -> F { both!(_mm256_fmadd_ps, a, b, c) }
        fn max(a: F, b: F) -> F { both!(_mm256_max_ps, a, b) }
        fn min(a: F, b: F) -> F { both!(_mm256_min_ps, a, b) }
        fn zero_where_less(a: F, b: F, value: F) -> F {
            let less = both!(_mm256_cmp_ps::<_CMP_LT_OQ>, a, b);
            both!(_mm256_andnot_ps, less, value)
        }
        fn sum(a: F) -> f32 { sum_of_halves(a) }
        fn largest(a: F) -> f32 { _mm_cvtss_f32(fold_lanes!(_mm_max_ps, _mm256_max_ps(a[0], a[1]))) }

        fn round(a: F) -> I { both!(_mm256_cvtps_epi32, a) }
        fn to_float(a: I) -> F { both!(_mm256_cvtepi32_ps, a) }
        fn to_bits(a: F) -> I { both!(_mm256_castps_si256, a) }
        fn as_float(bits: I) -> F { both!(_mm256_castsi256_ps, bits) }

        fn splat_int(value: i32) -> I { [_mm256_set1_epi32(value); 2] }
        fn load_bytes(from: &[u8; 64]) -> I { cast(*from) }
        fn load_i8(from: &[u8; 16]) -> I {
            let halves = both!(_mm_cvtsi64_si128, cast::<_, [i64; 2]>(*from));
            both!(_mm256_cvtepi8_epi32, halves)
        }
        fn to_i8(a: I) -> [u8; 16] {
            let [a, b, c, d]: [__m128i; 4] = cast(a);
            cast(_mm_packs_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d)))
        }
        fn load_i8_pairs(from: &[u8; 32]) -> I { both!(_mm256_cvtepi8_epi16, cast::<_, [__m128i; 2]>(*from)) }
        fn to_i16(a: I) -> [i16; 16] { cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(a[0], a[1]))) }
        fn add_int(a: I, b: I) -> I { both!(_mm256_add_epi32, a, b) }
        fn mul_int(a: I, b: I) -> I { both!(_mm256_mullo_epi32, a, b) }
        fn dot_pairs(sums: I, a: I, b: I) -> I {
            if VNNI { both!(_mm256_dpwssd_avx_epi32, sums, a, b) } else { self.add_int(sums, both!(_mm256_madd_epi16, a, b)) }
        }
        fn shift_pairs_right(pairs: I, bits: u32) -> I { both!(_mm256_sra_epi16, pairs, [_mm_cvtsi32_si128(bits as i32); 2]) }
        fn max_int(a: I, b: I) -> I { both!(_mm256_max_epi32, a, b) }
        fn and(a: I, b: I) -> I { both!(_mm256_and_si256, a, b) }
        fn or(a: I, b: I) -> I { both!(_mm256_or_si256, a, b) }
        fn look_up(table: &[u8; 16], bytes: I) -> I { both!(_mm256_shuffle_epi8, cast::<_, I>([*table; 4]), bytes) }
        fn shift_left(a: I, bits: u32) -> I { both!(_mm256_sllv_epi32, a, self.splat_int(bits as i32)) }
        fn shift_right(a: I, bits: u32) -> I { both!(_mm256_srlv_epi32, a, self.splat_int(bits as i32)) }
        fn sum_int(a: I) -> i32 { _mm_cvtsi128_si32(fold_lanes!(_mm_add_epi32, _mm256_add_epi32(a[0], a[1]))) }
        fn largest_int(a: I) -> i32 { _mm_cvtsi128_si32(fold_lanes!(_mm_max_epi32, _mm256_max_epi32(a[0], a[1]))) }

        fn pin(a: I) -> I { both!(pin, a) }
        fn dot_start(_bits: u32, offset: I) -> I { if VNNI { offset } else { self.splat_int(0) } }
        fn dot(bits: u32, sums: I, codes: I, inputs: I) -> I {
            if VNNI {
                both!(_mm256_dpbusd_avx_epi32, sums, codes, inputs)
            } else if bits == 8 {
                // Biased 8-bit codes would saturate, so the weight's sign moves onto the input.
                let signed = both!(_mm256_xor_si256, codes, [_mm256_set1_epi8(-128); 2]);
                let (magnitudes, inputs) = (both!(_mm256_abs_epi8, signed), both!(_mm256_sign_epi8, inputs, signed));
                self.add_int(sums, widen(both!(_mm256_maddubs_epi16, magnitudes, inputs)))
            } else {
                let pairs = both!(_mm256_maddubs_epi16, codes, inputs);
                both!(_mm256_add_epi16, sums, pairs)
            }
        }
        fn dot_end(bits: u32, sums: I, offset: I) -> I {
            if VNNI || bits == 8 { sums } else { self.add_int(widen(sums), offset) }
        }
    }
}

/// Adds neighbouring 16-bit lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn widen(pairs: I) -> I {
    both!(_mm256_madd_epi16, pairs, [_mm256_set1_epi16(1); 2])
}
