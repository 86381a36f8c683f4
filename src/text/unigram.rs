//! SentencePiece's Unigram model: each word is cut into the pieces whose scores add up to the most.

use super::{Alphabet, TokenKind, Vocabulary};
use crate::error::ensure;
use crate::headroom::claim;
use crate::{Result, interrupt};

/// A character that has no piece scores this much less than the rarest piece.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    /// Log probabilities, by token.
    scores: Vec<f64>,
    /// Stands for a run of characters that have no piece.
    unknown: u32,
    unknown_score: f64,
    longest_piece_bytes: usize,
    /// Otherwise every space is kept, and starts a word.
    drops_white_space: bool,
}

/// The best way found to cut a word up to some byte.
#[derive(Clone, Copy)]
struct Cut {
    score: f64,
    /// Its last piece, and where that starts.
    token: u32,
    start: u32,
}

impl Unigram {
    pub fn new(vocabulary: &Vocabulary, scores: Vec<f64>, unknown: u32, drops_white_space: bool) -> Result<Self> {
        ensure!(scores.iter().all(|score| score.is_finite()), BadFile, "a token's score is not finite");
        ensure!((unknown as usize) < scores.len(), BadFile, "the unknown token's id, {unknown}, is no token's");
        let pieces = (0..).zip(&scores).filter(|&(id, _)| vocabulary.kind(id) != TokenKind::Unused);
        let lowest = pieces.clone().map(|(_, &score)| score).fold(0.0, f64::min);
        let longest_piece_bytes = pieces.map(|(id, _)| vocabulary.spelling(id).len()).max().unwrap_or(0);
        Ok(Self { scores, unknown, unknown_score: lowest - UNKNOWN_PENALTY, longest_piece_bytes, drops_white_space })
    }

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<u32>) -> Result<()> {
        let mut marked = String::new();
        let mut cuts = Vec::new();
        let runs = text.split(|character: char| self.drops_white_space && character.is_whitespace());
        for run in runs.filter(|run| !run.is_empty()) {
            let run = run.strip_prefix([' ', '▁']).unwrap_or(run);
            for word in run.split([' ', '▁']) {
                interrupt::check()?;
                marked.clear();
                marked.extend([Alphabet::SPACE, word]);
                let _room = (word.len() > 1 << 14).then(|| claim(32 * word.len(), "tokenizing")).transpose()?;
                self.find_cuts(&marked, vocabulary, &mut cuts)?;
                self.push_best(&cuts, tokens);
            }
        }
        Ok(())
    }

    /// Gives each end of a character in `word` its best cut. Of equals, the one with the longest last piece wins.
    fn find_cuts(&self, word: &str, vocabulary: &Vocabulary, cuts: &mut Vec<Option<Cut>>) -> Result<()> {
        cuts.clear();
        cuts.resize(word.len() + 1, None);
        for (step, (start, first)) in word.char_indices().enumerate() {
            interrupt::check_at(step)?;
            let before = cuts[start].map_or(0.0, |cut| cut.score);
            let mut offer = |end: usize, token: u32, score: f64| {
                let score = before + score;
                if cuts[end].is_none_or(|best| score > best.score) {
                    cuts[end] = Some(Cut { score, token, start: start as u32 });
                }
            };
            let first_end = start + first.len_utf8();
            let last_end = word.len().min(start + self.longest_piece_bytes).max(first_end);
            for end in (first_end..=last_end).filter(|&end| word.is_char_boundary(end)) {
                // Text that spells a control token stays text.
                let piece = vocabulary.id(&word[start..end]).filter(|&id| vocabulary.kind(id) != TokenKind::Control);
                match piece.and_then(|token| Some((token, *self.scores.get(token as usize)?))) {
                    Some((token, score)) => offer(end, token, score),
                    None if end == first_end => offer(end, self.unknown, self.unknown_score),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn push_best(&self, cuts: &[Option<Cut>], tokens: &mut Vec<u32>) {
        let first = tokens.len();
        let mut end = cuts.len() - 1;
        while let Some(cut) = cuts[end] {
            if cut.token != self.unknown || tokens[first..].last() != Some(&self.unknown) {
                tokens.push(cut.token);
            }
            end = cut.start as usize;
        }
        tokens[first..].reverse();
    }
}
