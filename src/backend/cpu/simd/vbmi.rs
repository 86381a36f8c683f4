//! The byte permutes of AVX-512 VBMI, which look up a codebook in registers.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Simd;
use super::avx512::Avx512;

type I = __m512i;

/// Like an instruction set, it is a value that only detection can make.
#[derive(Clone, Copy, Debug)]
pub struct Vbmi(Avx512);

entry_point!(Entry, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi");

impl Vbmi {
    pub(super) fn detect(base: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512vbmi").then_some(Self(base))
    }

    #[inline(always)]
    pub fn base(self) -> impl Simd<I = I> {
        self.0
    }

    /// Calls `work` in a function compiled with VBMI.
    pub fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only after detection.
        unsafe { Entry::enter(work) }
    }

    vector_methods! { self;
        /// Replaces each byte by the entry that its low 6 bits choose.
        pub fn look_up_64(table: &[u8; 64], bytes: I) -> I { _mm512_permutexvar_epi8(bytes, cast(*table)) }

        /// Replaces each byte by that entry.
        pub fn look_up_256(table: &[u8; 256], bytes: I) -> I {
            let [a, b, c, d]: [I; 4] = cast(*table);
            let is_upper = _mm512_movepi8_mask(bytes);
            // The first permute leaves the indices that the second needs.
            let half_done = _mm512_mask2_permutex2var_epi8(a, bytes, !is_upper, b);
            _mm512_mask2_permutex2var_epi8(c, half_done, is_upper, d)
        }

        /// Takes a byte from `set` where that byte of `flags` has this bit, and otherwise from `clear`.
        pub fn choose_bytes(flags: I, bit: usize, clear: I, set: I) -> I {
            _mm512_mask_blend_epi8(_mm512_test_epi8_mask(flags, _mm512_set1_epi8(1 << bit)), clear, set)
        }

        /// Takes a bit from `set` where `mask` has it, and otherwise from `clear`.
        pub fn choose_bits(mask: u32, clear: I, set: I) -> I {
            _mm512_ternarylogic_epi32::<0xd8>(clear, set, _mm512_set1_epi32(mask as i32))
        }

        /// Byte `j` of each lane becomes the 8 bits from bit `starts[j]` of the lane. Those past its end are arbitrary.
        pub fn windows(lanes: I, starts: [u8; 4]) -> I {
            let starts = u32::from_le_bytes(starts);
            _mm512_multishift_epi64_epi8(cast([[starts, starts + 0x2020_2020]; 8]), lanes)
        }
    }
}
