//! Picks a token from a row of logits without sorting: thresholds are found by bisection over a few candidates.

use super::math::{exp, vectors};
use crate::backend::cpu::simd::{LANES, Simd};
use crate::backend::{Batch, Output, Pick};
use crate::sample::{Choice, Draw, MASS_ONE, TopToken, log_of_sum, race_score};

/// Tokens that one maximum stands for when candidates are gathered. A word of a mask has as many.
const RUN: usize = 32;

/// `u32`s of scratch that a row of this padded length needs.
pub fn scratch_len(padded: usize) -> usize {
    3 * padded + 2 * (padded / RUN)
}

/// `logits` is padded to a multiple of 32 with `f32::MIN`.
#[inline(always)]
pub fn pick<S: Simd>(
    s: S,
    logits: &[f32],
    vocabulary: usize,
    (output, batch): (&Output, &Batch),
    scratch: &mut [u32],
) -> Pick {
    let mut largest = s.splat(f32::MIN);
    let mut magnitude = s.splat_int(0);
    for logits in vectors(logits) {
        largest = s.max(largest, s.load(logits));
        magnitude = s.max_int(magnitude, s.and(s.to_bits(s.load(logits)), s.splat_int(i32::MAX)));
    }
    if !f32::from_bits(s.largest_int(magnitude) as u32).is_finite() {
        return Pick::default();
    }
    let largest = s.largest(largest);
    let (changed, scratch) = scratch.split_at_mut(logits.len());
    let (scores, best) = if output.changes_logits() {
        let changed = bytemuck::cast_slice_mut(changed);
        changed[..vocabulary].copy_from_slice(&logits[..vocabulary]);
        changed[vocabulary..].fill(f32::NEG_INFINITY);
        let best = change(s, changed, output, batch);
        (&*changed, best)
    } else {
        (logits, largest)
    };
    let token = match output.choice {
        Choice::Greedy => first_equal(scores, best),
        Choice::Given(token) => token as usize,
        Choice::Draw(draw) => {
            let (masses, scratch) = scratch.split_at_mut(logits.len());
            for (scores, masses) in vectors(scores).iter().zip(masses.as_chunks_mut::<LANES>().0) {
                let scaled = s.mul(s.sub(s.load(scores), s.splat(best)), s.splat(draw.inverse_temperature));
                *masses = bytemuck::cast(s.to_array(s.as_float(s.round(s.mul(exp(s, scaled), s.splat(MASS_ONE))))));
            }
            masses[vocabulary..].fill(0);
            draw_token(&draw, masses, scratch)
        }
    };
    let mut pick = Pick { token: Some(token as u32), ..Pick::default() };
    if output.wants_logprob {
        let mut sums = s.splat(0.0);
        for logits in vectors(logits) {
            sums = s.add(sums, exp(s, s.sub(s.load(logits), s.splat(largest))));
        }
        let log_sum = log_of_sum(s.sum(sums));
        pick.logprob = (logits[token] - largest) - log_sum;
        let top = &mut pick.top[..output.top_tokens];
        find_largest(logits, top);
        for entry in top {
            entry.logprob = (entry.logprob - largest) - log_sum;
        }
    }
    pick
}

/// Applies the output's adjustments and mask; returns the largest logit that is left.
#[inline(always)]
fn change<S: Simd>(s: S, logits: &mut [f32], output: &Output, batch: &Batch) -> f32 {
    for adjustment in &batch.adjustments[output.adjustments.clone()] {
        logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
    }
    for (run, &word) in logits.as_chunks_mut::<RUN>().0.iter_mut().zip(&batch.masks[output.mask.clone()]) {
        for (bit, logit) in run.iter_mut().enumerate() {
            *logit = if word & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
    let mut largest = s.splat(f32::MIN);
    for logits in vectors(logits) {
        largest = s.max(largest, s.load(logits));
    }
    s.largest(largest)
}

/// Fills `top` with the largest logits, in order.
#[inline(always)]
fn find_largest(logits: &[f32], top: &mut [TopToken]) {
    top.fill(TopToken { token: 0, logprob: f32::NEG_INFINITY });
    for (index, run) in logits.as_chunks::<RUN>().0.iter().enumerate() {
        let Some(least) = top.last().map(|least| least.logprob) else { return };
        if run.iter().fold(false, |found, &logit| found | (logit > least)) {
            for (token, &logit) in (index * RUN..).zip(run) {
                if let Some(place) = top.iter().position(|top| logit > top.logprob) {
                    top[place..].rotate_right(1);
                    top[place] = TopToken { token: token as u32, logprob: logit };
                }
            }
        }
    }
}

#[inline(always)]
fn first_equal(logits: &[f32], wanted: f32) -> usize {
    for (index, run) in logits.as_chunks::<RUN>().0.iter().enumerate() {
        if run.iter().fold(false, |found, &logit| found | (logit == wanted)) {
            return index * RUN + run.iter().take_while(|&&logit| logit != wanted).count();
        }
    }
    unreachable!("the largest logit is one of them")
}

#[inline(always)]
fn total(masses: &[u32]) -> u64 {
    masses.iter().map(|&mass| u64::from(mass)).sum()
}

#[inline(always)]
fn draw_token(draw: &Draw, masses: &mut [u32], scratch: &mut [u32]) -> usize {
    let (tokens, scratch) = scratch.split_at_mut(masses.len());
    let (peaks, ranked) = scratch[..2 * (masses.len() / RUN)].split_at_mut(masses.len() / RUN);
    for (peak, run) in peaks.iter_mut().zip(masses.as_chunks::<RUN>().0) {
        *peak = run.iter().fold(0, |peak, &mass| mass.max(peak));
    }
    let top_k = draw.top_k as usize;
    let whole = total(masses);
    let limits_count = top_k < masses.len();
    // No token below the floor can survive the first filter that applies.
    let floor = if top_k <= peaks.len() {
        ranked.copy_from_slice(peaks);
        *ranked.select_nth_unstable(peaks.len() - top_k).1
    } else if limits_count {
        0
    } else {
        draw.min_mass.max(((whole - draw.nucleus_mass(whole)) / masses.len() as u64) as u32)
    };
    let floor = floor.max(1);
    let mut count = 0;
    for (run, _) in peaks.iter().enumerate().filter(|&(_, &peak)| peak >= floor) {
        for token in run * RUN..(run + 1) * RUN {
            let mass = masses[token];
            masses[count] = mass;
            tokens[count] = token as u32;
            count += usize::from(mass >= floor);
        }
    }
    let masses = &mut masses[..count];
    keep_first_ranked(masses, top_k as u64, |_| 1);
    let nucleus = draw.nucleus_mass(if limits_count { total(masses) } else { whole });
    keep_first_ranked(masses, nucleus, |mass| mass);
    let mut winner = 0;
    let mut best = 0.0;
    for (&mass, &token) in masses.iter().zip(&*tokens) {
        // The filters above have zeroed what they drop.
        if mass < draw.min_mass.max(1) {
            continue;
        }
        let ticket = draw.ticket(token);
        // A score is below the mass divided by the ticket, which rules out nearly every token.
        let least_mass = best * (0.999 / 16_777_216.0) * (ticket >> 40) as u32 as f32;
        if mass as f32 > least_mass {
            let score = race_score(mass, ticket);
            if score > best {
                winner = token;
                best = score;
            }
        }
    }
    winner as usize
}

/// Zeroes all but the shortest run of first-ranked masses whose weights add up to `wanted`.
#[inline(always)]
fn keep_first_ranked(masses: &mut [u32], wanted: u64, weight: impl Fn(u32) -> u32) {
    #[inline(always)]
    fn weight_from(masses: &[u32], least: u32, weight: &impl Fn(u32) -> u32) -> u64 {
        masses.iter().map(|&mass| u64::from(if mass >= least { weight(mass) } else { 0 })).sum()
    }
    if weight_from(masses, 1, &weight) <= wanted {
        return;
    }
    let mut threshold = 0;
    for bit in (0..=30).rev() {
        if weight_from(masses, threshold | 1 << bit, &weight) >= wanted {
            threshold |= 1 << bit;
        }
    }
    let mut ties = (wanted - weight_from(masses, threshold + 1, &weight)).div_ceil(u64::from(weight(threshold)));
    for mass in masses {
        let tie_kept = *mass == threshold && ties > 0;
        ties -= u64::from(tie_kept);
        *mass = if *mass > threshold || tie_kept { *mass } else { 0 };
    }
}
