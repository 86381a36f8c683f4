//! Byte-pair merging: the best-ranked pair of neighbours joins first, and the leftmost among equals.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;

use super::{MAX_TOKENS, TokenKind, Vocabulary};
use crate::Result;
use crate::error::{ensure, error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Merge {
    rank: u32,
    token: u32,
}

pub enum Merges {
    /// Only the listed pairs join.
    Listed(HashMap<(u32, u32), Merge>),
    /// Any pair that spells a token joins, at that token's rank.
    Ranked(Vec<u32>),
}

impl Merges {
    pub const MAX_PAIRS: usize = 2 * MAX_TOKENS;

    /// From pairs of spellings, best first.
    pub fn listed<'a>(
        vocabulary: &Vocabulary,
        pairs: impl ExactSizeIterator<Item = Result<(&'a str, &'a str)>>,
    ) -> Result<Self> {
        let count = pairs.len();
        ensure!(count <= Self::MAX_PAIRS, BadFile, "{count} merges are past the limit of {}", Self::MAX_PAIRS);
        let mut merges = Vec::with_capacity(count);
        let (mut joined, mut token) = (String::new(), 0);
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) = pair?;
            let id = |spelling: &str| {
                vocabulary
                    .id(spelling)
                    .ok_or_else(|| error!(BadFile, "merge {rank} needs {spelling:.80?}, which is not a token"))
            };
            let pair = (id(left)?, id(right)?);
            join(left, right, &mut joined);
            // Merges mostly come in the order of their tokens, and a right guess saves several cache misses.
            token = (token..=token + 1)
                .find(|&guess| vocabulary.spelling(guess) == joined)
                .map_or_else(|| id(&joined), Ok)?;
            merges.push((pair, Merge { rank, token }));
        }
        // In a loop of their own, the insertions' cache misses overlap.
        Ok(Self::Listed(merges.into_iter().collect()))
    }

    /// From SentencePiece's score for each token; higher scores join first.
    pub fn scored(scores: impl Iterator<Item = f32>) -> Self {
        // The bits of negative floats already ascend as their values fall.
        let rank =
            |score: f32| if score > 0.0 { !score.to_bits() & (u32::MAX >> 1) } else { score.to_bits() | 1 << 31 };
        Self::Ranked(scores.map(rank).collect())
    }

    fn find(&self, vocabulary: &Vocabulary, left: u32, right: u32, joined: &mut String) -> Option<Merge> {
        match self {
            Self::Listed(merges) => merges.get(&(left, right)).copied(),
            Self::Ranked(ranks) => {
                join(vocabulary.spelling(left), vocabulary.spelling(right), joined);
                let token = vocabulary.id(joined).filter(|&token| vocabulary.kind(token) != TokenKind::Control)?;
                Some(Merge { rank: *ranks.get(token as usize)?, token })
            }
        }
    }
}

fn join(left: &str, right: &str, joined: &mut String) {
    joined.clear();
    joined.extend([left, right]);
}

/// A link in a word's list of tokens. The links at the word's ends point outside it.
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
    /// What it would become together with the next symbol.
    merge: Option<Merge>,
}

/// One word on its way to tokens, in `O(n log n)`. It is reused from word to word.
#[derive(Default)]
pub struct Word {
    symbols: Vec<Symbol>,
    /// (rank, symbol); an entry is stale once its symbol offers another rank.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
    joined: String,
}

impl Word {
    pub fn push(&mut self, token: u32) {
        let index = self.symbols.len() as u32;
        self.symbols.push(Symbol { token, previous: index.wrapping_sub(1), next: index + 1, merge: None });
    }

    pub fn last(&self) -> Option<u32> {
        self.symbols.last().map(|symbol| symbol.token)
    }

    /// Merges what was pushed and moves it to `tokens`.
    pub fn merge_into(&mut self, merges: &Merges, vocabulary: &Vocabulary, tokens: &mut Vec<u32>) {
        for index in 0..self.symbols.len() as u32 {
            self.offer(index, merges, vocabulary);
        }
        while let Some(Reverse((rank, index))) = self.queue.pop() {
            let Symbol { previous, next, merge, .. } = self.symbols[index as usize];
            let Some(merge) = merge.filter(|merge| merge.rank == rank) else { continue };
            let absorbed = &mut self.symbols[next as usize];
            absorbed.merge = None;
            let next = absorbed.next;
            self.symbols[index as usize] = Symbol { token: merge.token, previous, next, merge: None };
            if let Some(following) = self.symbols.get_mut(next as usize) {
                following.previous = index;
            }
            self.offer(previous, merges, vocabulary);
            self.offer(index, merges, vocabulary);
        }
        let chain = std::iter::successors(self.symbols.first(), |symbol| self.symbols.get(symbol.next as usize));
        tokens.extend(chain.map(|symbol| symbol.token));
        self.symbols.clear();
    }

    /// Queues the pair that starts at `index`, if there is one and it joins.
    fn offer(&mut self, index: u32, merges: &Merges, vocabulary: &Vocabulary) {
        let Some(left) = self.symbols.get(index as usize) else { return };
        let Some(right) = self.symbols.get(left.next as usize) else { return };
        let merge = merges.find(vocabulary, left.token, right.token, &mut self.joined);
        self.queue.extend(merge.map(|merge| Reverse((merge.rank, index))));
        self.symbols[index as usize].merge = merge;
    }
}
