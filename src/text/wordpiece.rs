//! BERT's tokenizer: words end at white space and at punctuation, and each is cut into the longest pieces that fit.

use unicode_categories::UnicodeCategories;

use super::{Alphabet, TokenKind, Vocabulary};
use crate::{Result, interrupt};

pub struct WordPiece {
    /// Stands for a whole word that cannot be cut into pieces, or that is too long.
    pub unknown: u32,
    pub most_word_characters: usize,
}

impl WordPiece {
    pub const USUAL_WORD_CHARACTERS: usize = 100;

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<u32>) -> Result<()> {
        let mut spelling = String::new();
        let words = text.split_whitespace().flat_map(split_at_punctuation);
        for (step, word) in words.enumerate() {
            interrupt::check_at(step)?;
            let before = tokens.len();
            let is_too_long = word.chars().nth(self.most_word_characters).is_some();
            if is_too_long || !push_pieces(word, vocabulary, &mut spelling, tokens) {
                tokens.truncate(before);
                tokens.push(self.unknown);
            }
        }
        Ok(())
    }
}

/// Each punctuation mark becomes a word.
fn split_at_punctuation(text: &str) -> impl Iterator<Item = &str> {
    let is_mark = |character: char| {
        if character.is_ascii() { character.is_ascii_punctuation() } else { character.is_punctuation() }
    };
    let runs = text.split_inclusive(is_mark).flat_map(move |run| {
        let word = run.strip_suffix(is_mark).unwrap_or(run);
        [word, &run[word.len()..]]
    });
    runs.filter(|word| !word.is_empty())
}

/// Returns whether pieces cover the whole word.
fn push_pieces(word: &str, vocabulary: &Vocabulary, spelling: &mut String, tokens: &mut Vec<u32>) -> bool {
    let mut rest = word;
    while !rest.is_empty() {
        let prefix = if rest.len() == word.len() { "" } else { Alphabet::CONTINUATION };
        spelling.clear();
        spelling.extend([prefix, rest]);
        let token = loop {
            if let Some(token) = vocabulary.id(spelling).filter(|&token| vocabulary.kind(token) != TokenKind::Control) {
                break token;
            }
            spelling.pop();
            if spelling.len() == prefix.len() {
                return false;
            }
        };
        tokens.push(token);
        rest = &rest[spelling.len() - prefix.len()..];
    }
    true
}
