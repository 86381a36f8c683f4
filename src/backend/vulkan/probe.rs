//! Finds out how a device computes. Vulkan lets it split an `fma` and flush subnormals, and does not always say so.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::context::Context;
use super::shaders::{PROBE, Shader};
use crate::Result;
use crate::backend::Likeness;
use crate::backend::cpu;
use crate::error::ensure;

/// Raise it when a change to the shaders changes a result on a device that does not conform.
const ARITHMETIC_VERSION: u32 = 1;
const BLOCK_CASES: usize = 64;

/// Three numbers, and what a device makes of them. It mirrors `shaders/probe.comp`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Case {
    pub a: f32,
    pub b: f32,
    pub c: f32,
    /// `a * b + c`, rounded once and rounded twice.
    pub fused: f32,
    pub unfused: f32,
    /// `a / b`, and the square root of `|a|`.
    pub quotient: f32,
    pub root: f32,
    /// The low half of `c`, as an f16.
    pub widened: f32,
}

impl Case {
    pub fn new(a: f32, b: f32, c: f32) -> Self {
        Self { a, b, c, ..Self::default() }
    }

    fn has_right_sums(&self) -> bool {
        let Self { a, b, c, .. } = *self;
        self.fused.to_bits() == a.mul_add(b, c).to_bits() && self.unfused.to_bits() == (a * b + c).to_bits()
    }

    /// Every device must get these right.
    fn has_right_functions(&self) -> bool {
        let widened = f16::from_bits(self.c.to_bits() as u16).to_f32();
        let expected = [self.a / self.b, self.a.abs().sqrt(), widened];
        [self.quotient, self.root, self.widened]
            .into_iter()
            .zip(expected)
            .all(|(got, expected)| got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()))
    }
}

/// How closely a device follows `docs/contributing/arithmetic.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conformity {
    Whole,
    /// It takes values below 2^-126 for zero. A reply then differs from the CPU's only if such values decide it.
    FlushesSubnormals,
    /// It splits an `fma`, or rounds another way.
    RoundsOtherwise,
}

impl Conformity {
    pub fn likeness(self) -> Likeness {
        if self == Self::RoundsOtherwise { Likeness::Close } else { Likeness::Whole }
    }

    /// Only a device that conforms wholly shares saved KV and an id with the CPU.
    pub fn arithmetic(self, name: &str, driver_version: u32) -> String {
        match self {
            Self::Whole => cpu::ARITHMETIC.into(),
            Self::FlushesSubnormals => format!("{} without subnormals", cpu::ARITHMETIC),
            Self::RoundsOtherwise => format!("vulkan {ARITHMETIC_VERSION} {name} {driver_version}"),
        }
    }

    /// From the results of [`ordinary_cases`] and of [`subnormal_cases`].
    fn of(ordinary: &[Case], subnormal: &[Case]) -> Result<Self> {
        let is_sound = ordinary.iter().chain(subnormal).all(Case::has_right_functions);
        ensure!(is_sound, Device, "a shader's division, square root or conversion from f16 is wrong");
        Ok(if !ordinary.iter().all(Case::has_right_sums) {
            Self::RoundsOtherwise
        } else if !subnormal.iter().all(Case::has_right_sums) {
            Self::FlushesSubnormals
        } else {
            Self::Whole
        })
    }
}

fn ordinary_cases() -> impl Iterator<Item = Case> {
    let mut rng = fastrand::Rng::with_seed(1);
    // Their low halves include subnormal f16s, as the scales of real weights do.
    let mut number = move || f32::from_bits(rng.u32(..) & 0x81ff_ffff | 0x3e00_0000);
    (0..1000).map(move |_| Case::new(number(), number(), number()))
}

/// Subnormal results, and subnormal inputs in each place.
fn subnormal_cases() -> [Case; 4] {
    let tiny = f32::from_bits(0x0012_3457);
    [
        Case::new(3e-20, 7e-21, 0.0),
        Case::new(tiny, 1e10, 0.0),
        Case::new(1e10, tiny, 0.0),
        Case::new(2e-19, 1e-19, tiny),
    ]
}

fn calculate(context: &mut Context, cases: &mut [Case]) -> Result<()> {
    let count = cases.len();
    context.run_over(&Shader::plain(PROBE), count.div_ceil(BLOCK_CASES), bytemuck::cast_slice_mut(cases), count)
}

pub(super) fn conformity(context: &mut Context) -> Result<Conformity> {
    let mut cases: Vec<Case> = subnormal_cases().into_iter().chain(ordinary_cases()).collect();
    calculate(context, &mut cases)?;
    let (subnormal, ordinary) = cases.split_at(subnormal_cases().len());
    Conformity::of(ordinary, subnormal)
}

/// Fills in the results on the best device.
#[cfg(feature = "internals")]
pub fn calculate_on_first(cases: &mut [Case]) -> Result<()> {
    calculate(&mut Context::new(super::connect(None)?)?, cases)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conformity_of(fused: fn(f32, f32, f32) -> f32, divide: fn(f32, f32) -> f32) -> Result<Conformity> {
        let calculate = |Case { a, b, c, .. }| {
            let widened = f16::from_bits(c.to_bits() as u16).to_f32();
            Case {
                a,
                b,
                c,
                fused: fused(a, b, c),
                unfused: a * b + c,
                quotient: divide(a, b),
                root: a.abs().sqrt(),
                widened,
            }
        };
        Conformity::of(&ordinary_cases().map(calculate).collect::<Vec<_>>(), &subnormal_cases().map(calculate))
    }

    #[test]
    fn only_a_device_that_computes_as_the_cpu_does_claims_its_arithmetic() {
        fn flush(x: f32) -> f32 {
            if x.is_subnormal() { 0.0 } else { x }
        }
        let of = |fused| conformity_of(fused, |a, b| a / b).unwrap();
        assert_eq!(of(f32::mul_add).arithmetic("any", 1), cpu::ARITHMETIC);
        assert_eq!(of(|a, b, c| flush(a.mul_add(b, c))), Conformity::FlushesSubnormals);
        assert_eq!(of(|a, b, c| a.mul_add(b, flush(c))), Conformity::FlushesSubnormals);
        assert_eq!(of(|a, b, c| a * b + c), Conformity::RoundsOtherwise);
        assert_ne!(Conformity::FlushesSubnormals.arithmetic("any", 1), cpu::ARITHMETIC);
        assert!(conformity_of(f32::mul_add, |a, b| a * (1.0 / b)).is_err());
    }
}
