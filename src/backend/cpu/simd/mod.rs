//! Sixteen-lane vectors on every instruction set, so that each kernel is written once and sums in one order.
//!
//! An instruction set is a value that only detection can make, which is what makes its methods safe. Kernels are
//! generic and `#[inline(always)]`; [`with_simd`] compiles them under each set's features.
#![allow(unsafe_code)]

/// Defines methods whose bodies need only the instruction set that `self` proves present.
macro_rules! vector_methods {
    ($this:ident; $($(#[$doc:meta])* $visibility:vis fn $name:ident($($arg:ident: $type:ty),*) $(-> $out:ty)? $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[allow(unused_unsafe)]
        $visibility fn $name($this $(, $arg: $type)*) $(-> $out)? {
            // SAFETY: `self` exists only after detection, and each pointer comes from a reference to enough bytes.
            unsafe { $body }
        }
    )*};
}

/// Defines a trait whose `enter` calls a closure in a function compiled with these features.
///
/// As a method of the closure it is compiled with the closure's module; as a free function, every kernel would
/// share one unit of compilation, and a change to one would rebuild them all.
macro_rules! entry_point {
    ($name:ident, $features:literal) => {
        trait $name<T> {
            /// # Safety
            /// The processor must have the features.
            unsafe fn enter(self) -> T;
        }

        impl<T, Work: FnOnce() -> T> $name<T> for Work {
            #[target_feature(enable = $features)]
            unsafe fn enter(self) -> T {
                std::hint::black_box(&mut std::mem::MaybeUninit::<$crate::backend::cpu::simd::CacheLine>::uninit());
                self()
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod gather;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod vbmi;

pub use gather::{GATHER_ENTRIES, IndexPairs};
#[cfg(target_arch = "x86_64")]
pub use vbmi::Vbmi;

pub const LANES: usize = 16;

/// One of these in a kernel's frame makes the compiler align the registers that it spills there. Otherwise they may
/// straddle a page, and then a tile on Zen 3 takes twice as long, in some processes and not in others.
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "only its place matters")] u8);

pub trait Simd: Copy {
    /// 16 floats.
    type F: Copy;
    /// 16 32-bit integers, or 64 bytes.
    type I: Copy;

    /// Whether both halves of a strip fit in registers beside a full tile of tokens.
    const WIDE: bool;
    /// Tokens in a register tile, and in one that also needs registers to unpack codes; at most 6.
    const TILE_TOKENS: usize;
    const UNPACKING_TOKENS: usize;
    /// Whether a dot product of 8-bit codes is as fast as one of fewer bits.
    const DOTS_WHOLE_BYTES: bool;
    /// Whether a run of dots adds up codes of fewer than 8 bits in 16-bit lanes.
    const SUMS_IN_16_BITS: bool = false;
    /// Whether [`Simd::dot_octet`] is there, which multiplies twice as much as [`Simd::dot`].
    const DOTS_OCTETS: bool = false;
    /// Whether [`Simd::vbmi`] can give anything.
    #[cfg(target_arch = "x86_64")]
    const MAY_HAVE_VBMI: bool = false;

    /// Calls `work` in a function compiled for this instruction set.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32; LANES]) -> Self::F;
    fn to_array(self, a: Self::F) -> [f32; LANES];
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    fn sqrt(self, a: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger; a NaN in `b` is kept.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller; a NaN in `b` is kept.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// 0 where `a < b`, otherwise `value`.
    fn zero_where_less(self, a: Self::F, b: Self::F, value: Self::F) -> Self::F;
    /// Adds lane `l` to `l + 8`, then `l + 4`, `l + 2` and `l + 1`.
    fn sum(self, a: Self::F) -> f32;
    fn largest(self, a: Self::F) -> f32;

    /// To nearest, ties to even.
    fn round(self, a: Self::F) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn to_bits(self, a: Self::F) -> Self::I;
    fn as_float(self, bits: Self::I) -> Self::F;

    fn splat_int(self, value: i32) -> Self::I;
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::I;
    #[inline(always)]
    fn to_bytes(self, a: Self::I) -> [u8; 4 * LANES] {
        bytemuck::cast(self.to_array(self.as_float(a)))
    }
    /// One signed byte to each lane.
    fn load_i8(self, from: &[u8; LANES]) -> Self::I;
    /// Lanes must be within a signed byte's range.
    fn to_i8(self, a: Self::I) -> [u8; LANES];
    /// Two signed bytes to each lane, as a pair of 16-bit integers.
    fn load_i8_pairs(self, from: &[u8; 2 * LANES]) -> Self::I;
    /// Lanes must be within a 16-bit integer's range.
    fn to_i16(self, a: Self::I) -> [i16; LANES];
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_int(self, a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each lane the products of its two signed 16-bit halves in `a` with those in `b`.
    fn dot_pairs(self, sums: Self::I, a: Self::I, b: Self::I) -> Self::I;
    fn max_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// Replaces each byte, which is below 16, by that entry.
    fn look_up(self, table: &[u8; 16], bytes: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: u32) -> Self::I;
    fn shift_right(self, a: Self::I, bits: u32) -> Self::I;
    fn sum_int(self, a: Self::I) -> i32;
    fn largest_int(self, a: Self::I) -> i32;

    /// An exact dot product of codes and inputs is `dot_start`, a run of `dot`s, then `dot_end`. One run's result
    /// may be the next one's `offset`.
    ///
    /// Codes are unsigned, of `bits` bits, and stand for `code - zero`; with 8 bits, `zero` is 128. Inputs are within
    /// ±127. `offset` is `-zero` times the inputs' sum, for the sets that multiply the codes as they are.
    #[inline(always)]
    fn dot_start(self, _bits: u32, offset: Self::I) -> Self::I {
        offset
    }
    /// Adds to each lane the products of its four codes with its four inputs. With [`Simd::SUMS_IN_16_BITS`] and fewer
    /// than 8 bits, the first two go to the lane's low half and the others to its high half, and each half wraps.
    fn dot(self, bits: u32, sums: Self::I, codes: Self::I, inputs: Self::I) -> Self::I;
    #[inline(always)]
    fn dot_end(self, _bits: u32, sums: Self::I, _offset: Self::I) -> Self::I {
        sums
    }

    /// Divides both signed 16-bit halves of each lane by a power of two.
    #[inline(always)]
    fn shift_pairs_right(self, _pairs: Self::I, _bits: u32) -> Self::I {
        unreachable!("only sets that sum in 16 bits are asked")
    }

    /// Arranges the codes of two quads, as [`Simd::dot`] takes them, for [`Simd::dot_octet`].
    #[inline(always)]
    fn join_quads(self, _bits: u32, _quads: [Self::I; 2]) -> [Self::I; 2] {
        unreachable!("only sets that dot octets are asked")
    }
    /// Adds the products of each row's eight codes with the inputs of two tokens. 8-bit codes count from the middle.
    #[inline(always)]
    fn dot_octet(self, _sums: [Self::I; 2], _octet: [Self::I; 2], _inputs: [&[u8; 8]; 2]) -> [Self::I; 2] {
        unreachable!("only sets that dot octets are asked")
    }
    /// Turns the sums of [`Simd::dot_octet`] into a vector for each token.
    #[inline(always)]
    fn split_tokens(self, _sums: [Self::I; 2]) -> [Self::I; 2] {
        unreachable!("only sets that dot octets are asked")
    }

    /// Swaps the rows and the columns of a square.
    #[inline(always)]
    fn transpose(self, square: &[[f32; LANES]; LANES]) -> [[f32; LANES]; LANES] {
        let mut swapped = [[0.0; LANES]; LANES];
        for (row, values) in square.iter().enumerate() {
            for (column, &value) in values.iter().enumerate() {
                swapped[column][row] = value;
            }
        }
        swapped
    }

    /// Makes the compiler compute a value here. Left free, it regroups a tile's sums until they spill.
    #[inline(always)]
    fn pin(self, a: Self::I) -> Self::I {
        a
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn vbmi(self) -> Option<Vbmi> {
        None
    }
}

/// The most [`Simd::dot`]s in a run that cannot overflow.
pub const fn dot_run<S: Simd>(bits: u32) -> usize {
    if S::SUMS_IN_16_BITS && bits < 8 { 8 >> bits.saturating_sub(4) } else { 8 }
}

/// Two 16-bit integers as one lane.
#[inline(always)]
pub const fn pair(low: i32, high: i32) -> i32 {
    low & 0xffff | high << 16
}

/// [`pair`], for each lane.
#[inline(always)]
pub fn pairs<S: Simd>(s: S, low: S::I, high: S::I) -> S::I {
    s.or(s.and(low, s.splat_int(0xffff)), s.shift_left(high, 16))
}

/// Asks for a cache line. Any address will do, as nothing is read.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and the instruction is in each target's baseline.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    Portable(portable::Portable),
}

impl InstructionSet {
    /// The sets that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect(true).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect(false).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect(true).map(Self::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect(false).map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
        ];
        sets.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(set) if set.vbmi().is_some() => "avx512-vbmi",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(set) if set.with_i8mm().is_some() => "neon-i8mm",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}

/// `with_simd!(set, |s| body)` compiles `body` for every instruction set and runs it with the chosen one.
macro_rules! with_simd {
    ($set:expr, |$s:ident| $body:expr) => {{
        use $crate::backend::cpu::simd::{InstructionSet as Set, Simd as _};
        match $set {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512($s) => $s.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Set::AvxVnni($s) => $s.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Set::Avx2($s) => $s.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Set::Neon($s) => $s.vectorize(
                #[inline(always)]
                || $body,
            ),
            Set::Portable($s) => $s.vectorize(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}
pub(crate) use with_simd;

#[cfg(test)]
mod tests {
    use super::*;

    fn run_of<S: Simd>(_: S, bits: u32) -> usize {
        dot_run::<S>(bits)
    }

    #[test]
    fn dot_products_are_exact_at_the_ends_of_their_ranges() {
        for set in InstructionSet::available() {
            for (bits, zero) in [(2, 0), (4, 8), (5, 16), (6, 32), (8, 128)] {
                for (code, input) in [0, (1 << bits) - 1].into_iter().flat_map(|code| [(code, 127), (code, -127)]) {
                    let sum = with_simd!(set, |s| {
                        let mut dots = s.splat_int(-zero * input * 32);
                        let run = run_of(s, bits);
                        for _ in 0..8 / run {
                            let mut sums = s.dot_start(bits, dots);
                            for _ in 0..run {
                                sums = s.dot(
                                    bits,
                                    sums,
                                    s.load_bytes(&[code as u8; 64]),
                                    s.load_bytes(&[input as u8; 64]),
                                );
                            }
                            dots = s.dot_end(bits, sums, dots);
                        }
                        s.sum_int(dots)
                    });
                    assert_eq!(sum, 16 * 32 * (code - zero) * input, "{}, {bits} bits", set.name());
                }
            }
        }
    }
}
