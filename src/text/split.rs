//! Cuts text into the words that merging never crosses.

use regex_automata::meta::Regex;

use crate::Result;
use crate::error::{ensure, error};

/// Patterns that tokenizer files name instead of spelling out.
pub mod patterns {
    pub const DIGIT: &str = r"\p{N}";
    pub const DIGITS: &str = r"\p{N}+";
    pub const SENTENCEPIECE_WORD: &str = "▁[^▁]*";
    pub const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
    pub const LLAMA3: &str = concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    pub const QWEN2: &str = concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    pub const QWEN3_5: &str = concat!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    pub const O200K: &str = concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    pub const TEKKEN: &str = concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
}

const MAX_PATTERN_BYTES: usize = 4096;

/// The one look-ahead in common use: white space, less its last character if a word follows. An automaton cannot
/// look ahead, but never backtracks either, so it matches that character too and gives it back.
const SPACE_BEFORE_WORD: &str = r"|\s+(?!\S)|";
const GIVES_BACK: usize = 2;

/// Each match of a pattern is a word, and so is each stretch between matches.
pub struct Split(Regex);

impl Split {
    pub fn new(pattern: &str) -> Result<Self> {
        ensure!(pattern.len() <= MAX_PATTERN_BYTES, BadFile, "a split pattern is over {MAX_PATTERN_BYTES} bytes");
        let alternatives = match pattern.split_once(SPACE_BEFORE_WORD) {
            Some((before, after)) => vec![before, r"\s+\z", r"\s+\s", after],
            None => vec![pattern],
        };
        let regex = Regex::new_many(&alternatives);
        regex.map(Self).map_err(|_| error!(Unsupported, "the split pattern {pattern:?} is not supported"))
    }

    pub fn for_each_word(&self, text: &str, visit: &mut dyn FnMut(&str)) {
        let mut rest = text;
        while let Some(found) = self.0.find(rest) {
            let mut end = found.end();
            if found.pattern().as_usize() == GIVES_BACK {
                end = rest.floor_char_boundary(end - 1);
            }
            // An empty match must still move on.
            let end = rest.ceil_char_boundary(end.max(1));
            for word in [&rest[..found.start()], &rest[found.start()..end]] {
                if !word.is_empty() {
                    visit(word);
                }
            }
            rest = &rest[end..];
            if rest.is_empty() {
                return;
            }
        }
        visit(rest);
    }
}
