//! How a token is chosen from a row of logits.
//! Back ends do the choosing; `docs/contributing/arithmetic.md` gives the rule.

mod drafts;
mod mask;
mod penalties;

pub use drafts::{MAX_DRAFT_TOKENS, Payoff, PromptLookup, Rate, Speculation};
pub use mask::Mask;
pub use penalties::{
    Adjuster, Adjustment, Context, MAX_ADJUSTMENTS, MAX_BIASES, MAX_BREAKERS, MAX_STOP_TOKENS, Penalties,
};

use crate::Result;
use crate::error::{ensure, within};
use crate::text::Text;

/// A token's weight, `exp((logit - max) / temperature)`, counts in units of `1 / MASS_ONE`: sums are then exact.
pub const MASS_ONE: f32 = (1u32 << 30) as f32;
pub const MAX_TOP_TOKENS: usize = 20;
/// A higher temperature would give banned tokens some mass.
const LEAST_INVERSE_TEMPERATURE: f32 = 1e-20;

/// `None` takes the model's own value or, if it has none, the one that changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// 0 takes the most likely token.
    pub temperature: Option<f32>,
    /// 0 keeps every token.
    pub top_k: Option<u32>,
    /// 1 keeps every token.
    pub top_p: Option<f32>,
    /// 0 keeps every token.
    pub min_p: Option<f32>,
    /// Divides the positive logits of recent tokens, the prompt's included, and multiplies the negative ones.
    pub repetition_penalty: Option<f32>,
}

impl Sampling {
    pub const GREEDY: Self = Self::new(0.0, 0, 1.0, 0.0);

    /// Leaves nothing to the model.
    pub const fn new(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Self {
        Self {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(min_p),
            repetition_penalty: Some(1.0),
        }
    }

    /// What a model's files say. A value that is out of range counts as absent.
    pub fn recommended(text: &Text) -> Self {
        let advice = text.sampling;
        let narrow = |value: Option<f64>| Some(value? as f32);
        let none = Self::default();
        let each = [
            Self { temperature: narrow(advice.temperature), ..none },
            Self { top_k: advice.top_k.map(|top_k| top_k as u32), ..none },
            Self { top_p: narrow(advice.top_p), ..none },
            Self { min_p: narrow(advice.min_p), ..none },
            Self { repetition_penalty: narrow(advice.repetition_penalty), ..none },
        ];
        each.into_iter().filter(|one| one.check().is_ok()).fold(none, Self::or)
    }

    pub fn or(self, defaults: Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
        }
    }

    pub fn check(&self) -> Result<()> {
        let temperature = self.temperature.unwrap_or(1.0);
        let usable = temperature.is_finite() && temperature >= 0.0;
        ensure!(usable, InvalidArgument, "temperature is {temperature}; it must be a finite number, 0 or more");
        within("top_p", self.top_p.unwrap_or(1.0), 0.0, 1.0)?;
        within("min_p", self.min_p.unwrap_or(0.0), 0.0, 1.0)?;
        within("repetition_penalty", self.repetition_penalty.unwrap_or(1.0), 0.01, 100.0)
    }

    /// The rule for the token at `position`, a function of the request alone.
    pub fn choice(&self, seed: u64, position: usize) -> Choice {
        let inverse_temperature = 1.0 / self.temperature.unwrap_or(1.0);
        if !inverse_temperature.is_finite() || self.top_k == Some(1) {
            return Choice::Greedy;
        }
        Choice::Draw(Draw {
            inverse_temperature: inverse_temperature.max(LEAST_INVERSE_TEMPERATURE),
            top_k: self.top_k.filter(|&top_k| top_k > 0).unwrap_or(u32::MAX),
            top_p: (f64::from(self.top_p.unwrap_or(1.0)) * (1u64 << 32) as f64) as u64,
            min_mass: (self.min_p.unwrap_or(0.0) * MASS_ONE) as u32,
            random: random(seed, position),
        })
    }
}

/// One of the most likely tokens at a position.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TopToken {
    pub token: u32,
    pub logprob: f32,
}

/// The `u32`s in a mask. Bit `t % 32` of word `t / 32` is set if token `t` may be picked.
pub fn mask_words(vocabulary: usize) -> usize {
    vocabulary.div_ceil(32)
}

pub(crate) fn random(seed: u64, position: usize) -> u64 {
    mix(mix(seed).wrapping_add(position as u64))
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's step and output function.
#[inline]
fn mix(state: u64) -> u64 {
    let z = state.wrapping_add(GOLDEN_RATIO);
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
    /// Gives each token its [`Draw::ticket`]. The survivor with the highest [`race_score`] is taken, or the first such.
    pub random: u64,
}

impl Draw {
    /// `total` is the mass that `top_k` kept.
    pub fn nucleus_mass(&self, total: u64) -> u64 {
        (((u128::from(total) * u128::from(self.top_p)) >> 32) as u64).max(1)
    }

    /// A token's 64 random bits, which stand for a share of 1.
    #[inline(always)]
    pub fn ticket(&self, token: u32) -> u64 {
        mix(self.random.wrapping_add(u64::from(token).wrapping_mul(GOLDEN_RATIO)))
    }
}

/// What a logit's distance below the largest is lowered by to give its log probability.
pub fn log_of_sum(sum_of_exponentials: f32) -> f32 {
    libm::log(f64::from(sum_of_exponentials)) as f32
}

/// A survivor's mass divided by `-ln(1 - ticket)`. The highest score wins with a chance that is exactly its mass's share.
///
/// Unlike one random number for a whole row, this makes two models pick the same token nearly as often as their
/// distributions allow, and so a draft model guesses right more often.
#[inline(always)]
pub fn race_score(mass: u32, ticket: u64) -> f32 {
    // Each leading one halves `1 - ticket`, and what follows them is below a half.
    let halvings = ticket.leading_ones().min(32);
    let rest = ((ticket << halvings >> 32) as u32 | 1) as f32 / 4_294_967_296.0;
    let z = rest / (2.0 - rest);
    let series = [11.0, 9.0, 7.0, 5.0, 3.0, 1.0].iter().fold(2.0f32 / 13.0, |sum, n| sum * (z * z) + 2.0 / n);
    mass as f32 / (halvings as f32 * std::f32::consts::LN_2 + series * z)
}
