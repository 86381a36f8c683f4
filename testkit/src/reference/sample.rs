//! Sampling by sorting the whole vocabulary.

use engine::backend::{Batch, Output, Pick};
use engine::sample::{Choice, Draw, MASS_ONE, TopToken};

use super::math::{exp, lane_sum};

/// What a back end must pick from these logits.
pub fn pick(logits: &[f32], output: &Output, batch: &Batch) -> Pick {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Pick::default();
    }
    let mut scores = logits.to_vec();
    for change in &batch.adjustments[output.adjustments.clone()] {
        let score = &mut scores[change.token as usize];
        *score = score.mul_add(if *score > 0.0 { change.positive_factor } else { change.negative_factor }, change.bias);
    }
    let mask = &batch.masks[output.mask.clone()];
    for token in (0..scores.len()).filter(|token| !mask.is_empty() && mask[token / 32] >> (token % 32) & 1 == 0) {
        scores[token] = f32::NEG_INFINITY;
    }
    let largest = |values: &[f32]| values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let max = largest(logits);
    let best = largest(&scores);
    let token = match output.choice {
        Choice::Greedy => scores.iter().position(|&score| score == best).expect("the maximum is a score"),
        Choice::Draw(draw) => draw_token(&scores, best, &draw),
        Choice::Given(token) => token as usize,
    };
    let mut pick = Pick { token: Some(token as u32), ..Pick::default() };
    if output.wants_logprob {
        let sum = lane_sum(0, logits, |sum, logit| sum + exp(logit - max));
        let logprob = |token: usize| (logits[token] - max) - f64::from(sum).ln() as f32;
        let mut ranked: Vec<usize> = (0..if output.top_tokens > 0 { logits.len() } else { 0 }).collect();
        ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("they are finite"));
        for (top, token) in pick.top[..output.top_tokens].iter_mut().zip(ranked) {
            *top = TopToken { token: token as u32, logprob: logprob(token) };
        }
        pick.logprob = logprob(token);
    }
    pick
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
    // The back ends work in f32, so they could differ from this where two scores agree to seven digits.
    let waiting_time =
        |&token: &usize| -(-(draw.ticket(token as u32) as f64) / 2f64.powi(64)).ln_1p() / mass(token) as f64;
    kept.into_iter()
        .min_by(|a, b| waiting_time(a).total_cmp(&waiting_time(b)))
        .expect("the first-ranked token survives")
}
