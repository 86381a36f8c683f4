//! Sampling by sorting the whole vocabulary.

use engine::backend::{Output, Pick};
use engine::sample::{Choice, Draw, MASS_ONE};

use super::math::{exp, lane_sum};

/// What a back end must pick from these logits.
pub fn pick(logits: &[f32], output: &Output) -> Pick {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Pick::default();
    }
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let token = match output.choice {
        Choice::Greedy => logits.iter().position(|&logit| logit == max).expect("the maximum is a logit"),
        Choice::Draw(draw) => draw_token(logits, max, &draw),
        Choice::Given(token) => token as usize,
    };
    let sum = lane_sum(0, logits, |sum, logit| sum + exp(logit - max));
    let logprob = if output.wants_logprob { (logits[token] - max) - f64::from(sum).ln() as f32 } else { 0.0 };
    Pick { token: Some(token as u32), logprob }
}

fn draw_token(logits: &[f32], max: f32, draw: &Draw) -> usize {
    let mass =
        |token: usize| (exp((logits[token] - max) * draw.inverse_temperature) * MASS_ONE).round_ties_even() as u64;
    let total = |tokens: &[usize]| tokens.iter().map(|&token| mass(token)).sum();
    let reaching = |tokens: &[usize], wanted: u64| {
        let mut running = 0;
        let reached = tokens.iter().position(|&token| {
            running += mass(token);
            running >= wanted
        });
        reached.expect("the wanted mass is within the total")
    };
    let mut kept: Vec<usize> = (0..logits.len()).collect();
    kept.sort_by_cached_key(|&token| (std::cmp::Reverse(mass(token)), token));
    kept.truncate(draw.top_k as usize);
    kept.truncate(reaching(&kept, draw.nucleus_mass(total(&kept))) + 1);
    kept.retain(|&token| mass(token) >= u64::from(draw.min_mass));
    kept.sort_unstable();
    kept[reaching(&kept, draw.target_mass(total(&kept)) + 1)]
}
