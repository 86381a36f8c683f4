//! Finds the tokens that a grammar allows next, without looking at most of them when it is inside a string.
//!
//! A *slice* is the tokens that match a pattern. If the lexer takes all that the pattern matches, the whole slice is
//! allowed, and only a trie of the other tokens is walked. llguidance can do this for any patterns, but builds eleven
//! tries for ours, in one call that cannot be interrupted. Ours lie one inside another, so each needs only one.

use llguidance::derivre::Regex;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use crate::{Result, interrupt};

/// Text that fits in a JSON string, from the largest slice to the smallest. They are a lexer's extra lexemes.
pub fn patterns() -> [String; 3] {
    ["+", "{1,30}", "{1,10}"].map(|repeats| format!(r#"[^"\\\x00-\x1F\x7F]{repeats}"#))
}

/// The lexer's work for deciding whether it takes a whole slice. If that is not enough, the tokens are walked.
const DECIDING_FUEL: u64 = 1000;

struct Slice {
    tokens: SimpleVob,
    others: TokTrie,
}

pub struct Slices {
    vocabulary: TokEnv,
    /// In the order of [`patterns`].
    slices: Vec<Slice>,
}

impl Slices {
    pub fn new(vocabulary: TokEnv) -> Result<Self> {
        let trie = vocabulary.tok_trie();
        let mut slices = Vec::new();
        for pattern in patterns() {
            let mut regex = Regex::new(&pattern).expect("our patterns are valid");
            let mut tokens = trie.alloc_token_set();
            let mut others = trie.alloc_token_set();
            for token in 0..trie.vocab_size() as u32 {
                interrupt::check_at(token as usize)?;
                let set = if regex.is_match_bytes(trie.token(token)) { &mut tokens } else { &mut others };
                set.allow_token(token);
            }
            slices.push(Slice { tokens, others: trie.filter(&others) });
        }
        Ok(Self { vocabulary, slices })
    }

    pub fn tries(&self) -> impl Iterator<Item = &TokTrie> {
        self.slices.iter().map(|slice| &slice.others)
    }

    fn largest_allowed(&self, recognizer: &mut ParserRecognizer) -> Option<&Slice> {
        let state = recognizer.lexer_state();
        let lexer = recognizer.lexer_mut();
        // An attempt may use up the lexer's own fuel, after which it must not be asked again.
        let is_allowed = |&index: &usize| {
            lexer.subsume_possible(state) && lexer.check_subsume(state, index, DECIDING_FUEL, None).unwrap_or(false)
        };
        (0..self.slices.len()).find(is_allowed).map(|index| &self.slices[index])
    }
}

impl BiasComputer for Slices {
    /// Tokens must begin with `start`, which the parser has already taken.
    fn compute_bias(&self, recognizer: &mut ParserRecognizer, start: &[u8]) -> SimpleVob {
        let slice = if start.is_empty() { self.largest_allowed(recognizer) } else { None };
        let (mut allowed, to_walk) = match slice {
            Some(slice) => (slice.tokens.clone(), &slice.others),
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        to_walk.add_bias(recognizer, &mut allowed, start);
        allowed
    }

    fn trie(&self) -> &TokTrie {
        self.vocabulary.tok_trie()
    }
}
