//! How a token is chosen from a row of logits. Back ends do the choosing; `docs/arithmetic.md` gives the rule.

use crate::Result;
use crate::error::ensure;

/// A token's weight, `exp((logit - max) / temperature)`, counts in units of `1 / MASS_ONE`: sums are then exact.
pub const MASS_ONE: f32 = (1u32 << 30) as f32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the most likely token.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// 1 keeps every token.
    pub top_p: f32,
    /// 0 keeps every token.
    pub min_p: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, .. } = *self;
        let usable = temperature.is_finite() && temperature >= 0.0;
        ensure!(usable, InvalidArgument, "temperature is {temperature}; it must be a finite number, 0 or more");
        ensure!((0.0..=1.0).contains(&top_p), InvalidArgument, "top_p is {top_p}; it must be from 0 to 1");
        ensure!((0.0..=1.0).contains(&min_p), InvalidArgument, "min_p is {min_p}; it must be from 0 to 1");
        Ok(())
    }

    /// The rule for the token at `position`, a function of the request alone.
    pub fn choice(&self, seed: u64, position: usize) -> Choice {
        let inverse_temperature = 1.0 / self.temperature;
        if !inverse_temperature.is_finite() || self.top_k == 1 {
            return Choice::Greedy;
        }
        Choice::Draw(Draw {
            inverse_temperature: inverse_temperature.abs(),
            top_k: if self.top_k == 0 { u32::MAX } else { self.top_k },
            top_p: (f64::from(self.top_p) * (1u64 << 32) as f64) as u64,
            min_mass: (self.min_p * MASS_ONE) as u32,
            random: mix(mix(seed).wrapping_add(position as u64)),
        })
    }
}

/// SplitMix64's step and output function.
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// The largest logit; the lowest id wins a tie.
    Greedy,
    Draw(Draw),
    /// The token is known, and only its log probability is wanted.
    Given(u32),
}

/// One random draw, in integers so that any order of summation gives the same token.
///
/// A token's mass is `round(exp((logit - max) * inverse_temperature) * MASS_ONE)`. Tokens rank by descending mass,
/// then ascending id. The filters apply in the order of the fields; the first-ranked token always survives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    pub inverse_temperature: f32,
    /// Keeps this many of the first-ranked tokens.
    pub top_k: u32,
    /// In units of 2⁻³². Keeps the shortest run of first-ranked tokens whose mass reaches [`Draw::nucleus_mass`].
    pub top_p: u64,
    /// Drops tokens of less mass.
    pub min_mass: u32,
    /// Takes the first survivor, in order of id, at which the running mass exceeds [`Draw::target_mass`].
    pub random: u64,
}

impl Draw {
    /// `total` is the mass that `top_k` kept.
    pub fn nucleus_mass(&self, total: u64) -> u64 {
        (((u128::from(total) * u128::from(self.top_p)) >> 32) as u64).max(1)
    }

    /// `total` is the survivors' mass.
    pub fn target_mass(&self, total: u64) -> u64 {
        ((u128::from(total) * u128::from(self.random)) >> 64) as u64
    }
}
