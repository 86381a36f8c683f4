//! Guesses at a reply's next tokens, and whether checking them pays.
//!
//! A guess is kept only if the sampler picks that very token, so nothing here can change a reply.

/// The most guesses that a reply gets in a pass.
pub const MAX_DRAFT_TOKENS: usize = 31;
/// Matches are told apart up to this length.
const LONG_MATCH: usize = 16;
/// By the length of a match: the least length of each class, and how often it goes on before a reply has shown.
const MATCH_CLASSES: [(usize, f32); 6] = [(1, 0.1), (2, 0.25), (3, 0.4), (5, 0.55), (8, 0.75), (LONG_MATCH, 0.9)];
/// A guess must promise this many times its cost, as both are estimates.
const MARGIN: f64 = 1.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speculation {
    Off,
    /// Guesses that the reply goes on as its last tokens did earlier in the prompt or the reply.
    #[default]
    Lookup,
    /// Also asks the engine's draft model.
    Draft,
}

/// How often guesses of one kind have lately been right.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    hits: f32,
    tries: f32,
}

impl Rate {
    /// The first estimate weighs as much as four tries.
    pub fn new(chance: f32) -> Self {
        Self { hits: 4.0 * chance, tries: 4.0 }
    }

    pub fn record(&mut self, is_hit: bool) {
        const KEPT: f32 = 0.97;
        self.hits = self.hits * KEPT + f32::from(is_hit);
        self.tries = self.tries * KEPT + 1.0;
    }

    /// The same chance, as a first estimate for another reply.
    pub fn summary(self) -> Self {
        Self::new(self.chance())
    }

    pub fn chance(self) -> f32 {
        self.hits / self.tries
    }
}

/// What the next pass is expected to give, and to cost.
#[derive(Clone, Copy, Debug)]
pub struct Payoff {
    pub tokens: f64,
    pub seconds: f64,
}

impl Payoff {
    /// Adds a guess if that raises the tokens a second. `chance` is that of it and all before it being right.
    pub fn try_add(&mut self, chance: f64, seconds: f64) -> bool {
        let pays = chance * self.seconds > MARGIN * seconds * self.tokens;
        if pays {
            self.tokens += chance;
            self.seconds += seconds;
        }
        pays
    }
}

/// The last `len` tokens also stand before the index `next`.
#[derive(Clone, Copy, Debug)]
struct Match {
    next: usize,
    len: usize,
}

/// Prompt lookup for one reply. Every guess is scored, checked in a pass or not, so it learns at no cost.
#[derive(Clone, Debug)]
pub struct PromptLookup {
    current: Option<Match>,
    rates: [Rate; MATCH_CLASSES.len()],
}

impl Default for PromptLookup {
    fn default() -> Self {
        Self { current: None, rates: MATCH_CLASSES.map(|(_, chance)| Rate::new(chance)) }
    }
}

impl PromptLookup {
    /// Call with the tokens as they are after each new one.
    pub fn learn(&mut self, tokens: &[u32]) {
        if let Some(Match { next, len }) = self.current {
            let is_hit = tokens.last() == Some(&tokens[next]);
            self.rates[class(len)].record(is_hit);
            self.current = is_hit.then_some(Match { next: next + 1, len: len + 1 });
        }
    }

    /// Call when tokens have been taken back.
    pub fn forget_match(&mut self) {
        self.current = None;
    }

    /// Fills `draft` for as long as `wants` takes the chance that it is right so far.
    pub fn guess(&mut self, tokens: &[u32], draft: &mut Vec<u32>, mut wants: impl FnMut(usize, f64) -> bool) {
        self.current = self.current.or_else(|| longest_match(tokens));
        let Some(Match { next, len }) = self.current else { return };
        let mut chance = 1.0;
        for index in 0..MAX_DRAFT_TOKENS {
            chance *= f64::from(self.rates[class(len + index)].chance());
            if !wants(index, chance) {
                return;
            }
            // A match that reaches the end goes on into the draft, as a loop does.
            draft.push(tokens.get(next + index).copied().unwrap_or_else(|| draft[next + index - tokens.len()]));
        }
    }
}

fn class(len: usize) -> usize {
    MATCH_CLASSES.partition_point(|&(least, _)| least <= len) - 1
}

/// The latest of the longest. A scan costs about a thousandth of attending to the same tokens, so there is no index.
fn longest_match(tokens: &[u32]) -> Option<Match> {
    let ending = &tokens[tokens.len().saturating_sub(2 * LONG_MATCH)..];
    let last = tokens.last()?;
    let mut best = Match { next: 0, len: 0 };
    let mut end = tokens.len() - 1;
    while best.len < ending.len()
        && let Some(index) = tokens[..end].iter().rposition(|token| token == last)
    {
        let len = common_ending(&tokens[..=index], ending);
        if len > best.len {
            best = Match { next: index + 1, len };
        }
        end = index;
    }
    (best.len > 0).then_some(best)
}

fn common_ending(one: &[u32], other: &[u32]) -> usize {
    one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guesses that pay over a reply, if a row costs a tenth of a pass; and how many of them were right.
    fn guesses_over(prompt: &[u32], reply: &[u32]) -> (usize, usize) {
        let mut lookup = PromptLookup::default();
        let mut tokens = prompt.to_vec();
        let mut counts = (0, 0);
        while let Some(rest) = reply.get(tokens.len() - prompt.len()..).filter(|rest| !rest.is_empty()) {
            let mut payoff = Payoff { tokens: 1.0, seconds: 1.0 };
            let mut draft = Vec::new();
            lookup.guess(&tokens, &mut draft, |_, chance| payoff.try_add(chance, 0.1));
            let right = draft.iter().zip(rest).take_while(|(guess, token)| guess == token).count();
            counts = (counts.0 + draft.len(), counts.1 + right);
            for &token in rest.iter().take(right + 1) {
                tokens.push(token);
                lookup.learn(&tokens);
            }
        }
        counts
    }

    #[test]
    fn drafts_grow_on_a_copy_and_stop_on_noise() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut noise = || (0..1000).map(|_| rng.u32(..30)).collect::<Vec<_>>();
        let prompt = noise();
        let other = noise();
        let (guessed, right) = guesses_over(&prompt, &prompt);
        assert!(right > 900 && guessed < right + 50, "{right} of {guessed}");
        let (guessed, _) = guesses_over(&prompt, &other);
        assert!(guessed < 100, "{guessed}");
    }
}
