//! AVX-512 with VNNI, and VBMI where present.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Simd, Vbmi};

#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    vbmi: bool,
}

impl Avx512 {
    pub fn detect(vbmi: bool) -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!vbmi || is_x86_feature_detected!("avx512vbmi"));
        present.then_some(Self { vbmi })
    }
}

entry_point!(Entry, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");

#[inline]
#[target_feature(enable = "avx512f")]
fn pin(mut a: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;

    const WIDE: bool = true;
    const TILE_TOKENS: usize = 6;
    const UNPACKING_TOKENS: usize = 6;
    const DOTS_WHOLE_BYTES: bool = true;
    const MAY_HAVE_VBMI: bool = true;

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only after detection.
        unsafe { Entry::enter(work) }
    }

    vector_methods! { self;
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: &[f32; 16]) -> __m512 { cast(*from) }
        fn to_array(a: __m512) -> [f32; 16] { cast(a) }
        fn load_f16(from: &[u8; 32]) -> __m512 { _mm512_cvtph_ps(cast(*from)) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn sqrt(a: __m512) -> __m512 { _mm512_sqrt_ps(a) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn zero_where_less(a: __m512, b: __m512, value: __m512) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), value)
        }
        fn sum(a: __m512) -> f32 { super::avx2::sum_of_halves(cast(a)) }
        fn largest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn round(a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn as_float(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_bytes(from: &[u8; 64]) -> __m512i { cast(*from) }
        fn load_i8(from: &[u8; 16]) -> __m512i { _mm512_cvtepi8_epi32(cast(*from)) }
        fn to_i8(a: __m512i) -> [u8; 16] { cast(_mm512_cvtepi32_epi8(a)) }
        fn load_i8_pairs(from: &[u8; 32]) -> __m512i { _mm512_cvtepi8_epi16(cast(*from)) }
        fn to_i16(a: __m512i) -> [i16; 16] { cast(_mm512_cvtepi32_epi16(a)) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul_int(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn dot_pairs(sums: __m512i, a: __m512i, b: __m512i) -> __m512i { _mm512_dpwssd_epi32(sums, a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn look_up(table: &[u8; 16], bytes: __m512i) -> __m512i { _mm512_shuffle_epi8(cast([*table; 4]), bytes) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(a, self.splat_int(bits as i32)) }
        fn shift_right(a: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(a, self.splat_int(bits as i32)) }
        fn sum_int(a: __m512i) -> i32 { _mm512_reduce_add_epi32(a) }
        fn largest_int(a: __m512i) -> i32 { _mm512_reduce_max_epi32(a) }

        fn dot(_bits: u32, sums: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, codes, inputs)
        }
        fn transpose(square: &[[f32; 16]; 16]) -> [[f32; 16]; 16] {
            // Interleaving each row with the one 8 further on rotates an element's 8-bit index by one bit.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows: [__m512; 16] = cast(*square);
            for _ in 0..4 {
                let before = rows;
                for row in 0..8 {
                    rows[2 * row] = _mm512_permutex2var_ps(before[row], low, before[row + 8]);
                    rows[2 * row + 1] = _mm512_permutex2var_ps(before[row], high, before[row + 8]);
                }
            }
            cast(rows)
        }
        fn pin(a: __m512i) -> __m512i { pin(a) }
        fn vbmi() -> Option<Vbmi> { Vbmi::detect(self).filter(|_| self.vbmi) }
    }
}
