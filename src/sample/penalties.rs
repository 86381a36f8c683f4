//! Penalties and biases, as a short list of changes to a row of logits. The list is a function of the tokens before
//! the row, so preemption and speculation cannot change it.

use crate::Result;
use crate::error::{ensure, within};
use crate::text::{MAX_SUPPRESSED, Text};

pub const MAX_BIASES: usize = 1024;
pub const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 64;
const MAX_WINDOW: usize = 4096;
/// End tokens past this many are not held back by `min_tokens`.
const MAX_END_TOKENS: usize = 64;
pub const MAX_STOP_TOKENS: usize = 64;
const REASONING_MARKERS: usize = 2;
/// The most for one row.
pub const MAX_ADJUSTMENTS: usize =
    MAX_WINDOW + MAX_BIASES + MAX_SUPPRESSED + MAX_END_TOKENS + MAX_STOP_TOKENS + REASONING_MARKERS;
/// Finite, so that a row in which every allowed token is banned still gives one.
const BAN: f32 = -1e30;
const MAX_DRY_PENALTY: f64 = 1e20;
/// A longer repeat counts as this long.
const MAX_DRY_TOKENS: usize = 64;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Penalties {
    /// Taken from the logit of each token that the reply has used.
    pub presence: f32,
    /// The same, for each use.
    pub frequency: f32,
    /// Every penalty looks at this many of the latest tokens.
    pub window: usize,
    /// DRY: a token that would lengthen a repeat of `n >= dry_allowed_length` tokens loses
    /// `dry_multiplier * dry_base ^ (n - dry_allowed_length)`.
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    /// A repeat cannot span a control token, or a token that contains one of these.
    pub dry_breakers: Vec<String>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self {
            presence: 0.0,
            frequency: 0.0,
            window: 1024,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
        }
    }
}

impl Penalties {
    pub fn check(&self) -> Result<()> {
        within("presence_penalty", self.presence, -100.0, 100.0)?;
        within("frequency_penalty", self.frequency, -100.0, 100.0)?;
        within("penalty_window", self.window, 0, MAX_WINDOW)?;
        within("dry_multiplier", self.dry_multiplier, 0.0, 100.0)?;
        within("dry_base", self.dry_base, 1.0, 100.0)?;
        within("dry_allowed_length", self.dry_allowed_length, 1, MAX_DRY_TOKENS)?;
        within("the number of DRY breakers", self.dry_breakers.len(), 0, MAX_BREAKERS)?;
        let fits = self.dry_breakers.iter().all(|breaker| (1..=MAX_BREAKER_BYTES).contains(&breaker.len()));
        ensure!(fits, InvalidArgument, "a DRY breaker must have from 1 to {MAX_BREAKER_BYTES} bytes");
        Ok(())
    }

    fn breaks_repeats(&self, text: &Text, token: u32) -> bool {
        let bytes = text.token_bytes(token);
        let holds = |breaker: &String| bytes.windows(breaker.len()).any(|part| part == breaker.as_bytes());
        bytes.is_empty() || self.dry_breakers.iter().any(holds)
    }
}

/// A token's logit becomes `fma(logit, factor for its sign, bias)`, kept finite.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    pub positive_factor: f32,
    pub negative_factor: f32,
    pub bias: f32,
}

impl Adjustment {
    pub fn apply(&self, logit: f32) -> f32 {
        let factor = if logit > 0.0 { self.positive_factor } else { self.negative_factor };
        libm::fmaf(logit, factor, self.bias).clamp(f32::MIN, f32::MAX)
    }
}

/// Gathers one row's adjustments, at most one for a token.
pub struct Adjuster {
    /// By token: one more than its index in `row`, or 0.
    places: Vec<u16>,
    row: Vec<Entry>,
    /// Room to work in, kept for its memory.
    latest: Vec<u32>,
    matches: Vec<usize>,
    /// Tokens looked at so far, in eights: a measure of time that needs no clock.
    pub work_done: u64,
}

/// The tokens that come before a row.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The prompt, which has `prompt_len` tokens, and the reply so far.
    pub known: &'a [u32],
    pub guesses: &'a [u32],
    pub prompt_len: usize,
}

struct Entry {
    adjustment: Adjustment,
    uses: u32,
    /// The longest repeat that it would lengthen.
    repeat: usize,
}

impl Adjuster {
    pub fn new(vocabulary: usize) -> Self {
        Self {
            places: vec![0; vocabulary],
            row: Vec::with_capacity(MAX_ADJUSTMENTS),
            latest: Vec::with_capacity(MAX_WINDOW),
            matches: Vec::with_capacity(MAX_WINDOW),
            work_done: 0,
        }
    }

    pub fn vocabulary(&self) -> usize {
        self.places.len()
    }

    fn entry(&mut self, token: u32) -> &mut Entry {
        let place = &mut self.places[token as usize];
        if *place == 0 {
            let adjustment = Adjustment { token, positive_factor: 1.0, negative_factor: 1.0, bias: 0.0 };
            self.row.push(Entry { adjustment, uses: 0, repeat: 0 });
            *place = self.row.len() as u16;
        }
        &mut self.row[usize::from(*place) - 1]
    }

    pub fn add_biases(&mut self, biases: &[(u32, f32)]) {
        for &(token, bias) in biases.iter() {
            self.entry(token).adjustment.bias += bias.clamp(BAN, -BAN);
        }
    }

    pub fn ban_end_tokens(&mut self, text: &Text) {
        self.ban(&text.end_tokens()[..text.end_tokens().len().min(MAX_END_TOKENS)]);
    }

    pub fn ban(&mut self, tokens: &[u32]) {
        for &token in tokens {
            self.entry(token).adjustment.bias = BAN;
        }
    }

    pub fn add_penalties(&mut self, penalties: &Penalties, repetition: f32, text: &Text, context: Context) {
        let counts_uses = penalties.presence != 0.0 || penalties.frequency != 0.0;
        if repetition == 1.0 && !counts_uses && penalties.dry_multiplier == 0.0 {
            return;
        }
        let mut latest = std::mem::take(&mut self.latest);
        latest.clear();
        latest.extend(context.known.iter().chain(context.guesses).rev().take(penalties.window));
        self.work_done += latest.len() as u64 / 8;
        if repetition != 1.0 {
            for &token in &latest {
                let adjustment = &mut self.entry(token).adjustment;
                adjustment.positive_factor = 1.0 / repetition;
                adjustment.negative_factor = repetition;
            }
        }
        if counts_uses {
            let reply_len = context.known.len() + context.guesses.len() - context.prompt_len;
            for &token in latest.iter().take(reply_len) {
                self.entry(token).uses += 1;
            }
        }
        if penalties.dry_multiplier > 0.0 {
            self.find_repeats(penalties, text, &latest);
        }
        self.latest = latest;
        for Entry { adjustment, uses, repeat } in &mut self.row {
            if *uses > 0 {
                adjustment.bias -= penalties.presence + penalties.frequency * *uses as f32;
            }
            if let Some(excess) = repeat.checked_sub(penalties.dry_allowed_length) {
                let growth = libm::pow(penalties.dry_base.into(), excess as f64);
                adjustment.bias -= (f64::from(penalties.dry_multiplier) * growth).min(MAX_DRY_PENALTY) as f32;
            }
        }
    }

    /// `latest` are the window's tokens, the last first.
    fn find_repeats(&mut self, penalties: &Penalties, text: &Text, latest: &[u32]) {
        let breaks = |token: u32| penalties.breaks_repeats(text, token);
        let unbroken = latest.iter().take(MAX_DRY_TOKENS).take_while(|&&token| !breaks(token)).count();
        let mut matches = std::mem::take(&mut self.matches);
        match_own_start(latest, &mut matches);
        for (&next, &matched) in latest.iter().zip(matches.iter().skip(1)) {
            let repeat = matched.min(unbroken);
            let longest =
                self.places[next as usize].checked_sub(1).map_or(0, |place| self.row[usize::from(place)].repeat);
            if repeat >= penalties.dry_allowed_length && repeat > longest && !breaks(next) {
                self.entry(next).repeat = repeat;
            }
        }
        self.matches = matches;
    }

    /// Ends the row.
    pub fn drain(&mut self) -> impl Iterator<Item = Adjustment> {
        for entry in &self.row {
            self.places[entry.adjustment.token as usize] = 0;
        }
        self.row.drain(..).map(|entry| entry.adjustment)
    }
}

/// Sets `matches[i]` to how far `tokens[i..]` agrees with `tokens`, in linear time: Gusfield's Z algorithm.
fn match_own_start(tokens: &[u32], matches: &mut Vec<usize>) {
    matches.clear();
    matches.push(tokens.len());
    // Of the matches so far, the one that reaches furthest.
    let mut furthest = 0..0;
    for index in 1..tokens.len() {
        let known = if index < furthest.end { matches[index - furthest.start].min(furthest.end - index) } else { 0 };
        let more = tokens[known..].iter().zip(&tokens[index + known..]).take_while(|(a, b)| a == b).count();
        matches.push(known + more);
        if index + known + more > furthest.end {
            furthest = index..index + known + more;
        }
    }
}
