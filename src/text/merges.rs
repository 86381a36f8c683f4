//! Byte-pair merging: the best-ranked pair of neighbours joins first, and the leftmost among equals.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{MAX_TOKENS, TokenKind, Vocabulary};
use crate::error::{ensure, error};
use crate::{Result, interrupt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Merge {
    rank: u32,
    token: u32,
}

/// One way to make a token, in a chain of all its ways.
#[derive(Clone, Copy)]
pub struct Way {
    left_bytes: u32,
    rank: u32,
    next: u32,
}

const END_OF_CHAIN: u32 = u32::MAX;

pub enum Merges {
    /// Only the listed pairs join. They are filed under the token that they make, which is the order of the list, so
    /// that loading needs no table of pairs and next to no lookups.
    Listed { first_ways: Vec<u32>, ways: Vec<Way> },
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
        let mut first_ways = vec![END_OF_CHAIN; vocabulary.ids().len()];
        let mut ways = Vec::with_capacity(count);
        let mut token = 0;
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) = pair?;
            let is_made = |&guess: &u32| {
                vocabulary.spelling(guess).split_at_checked(left.len()) == Some((left, right))
                    && vocabulary.kind(guess) != TokenKind::Unused
            };
            let look_up = || vocabulary.id(&[left, right].concat());
            token = [token, token + 1].into_iter().find(is_made).or_else(look_up).ok_or_else(|| {
                error!(BadFile, "merge {rank} needs {:.80?}, which is not a token", [left, right].concat())
            })?;
            let first = &mut first_ways[token as usize];
            match find_way(&ways, *first, left.len()) {
                Some(repeated) => ways[repeated].rank = rank,
                None => {
                    let next = std::mem::replace(first, ways.len() as u32);
                    ways.push(Way { left_bytes: left.len() as u32, rank, next });
                }
            }
        }
        Ok(Self::Listed { first_ways, ways })
    }

    /// From SentencePiece's score for each token; higher scores join first.
    pub fn scored(scores: impl Iterator<Item = f32>) -> Self {
        // The bits of negative floats already ascend as their values fall.
        let rank =
            |score: f32| if score > 0.0 { !score.to_bits() & (u32::MAX >> 1) } else { score.to_bits() | 1 << 31 };
        Self::Ranked(scores.map(rank).collect())
    }

    fn find(&self, vocabulary: &Vocabulary, left: u32, right: u32, joined: &mut String) -> Option<Merge> {
        let left = vocabulary.spelling(left);
        joined.clear();
        joined.extend([left, vocabulary.spelling(right)]);
        let token = vocabulary.id(joined).filter(|&token| vocabulary.kind(token) != TokenKind::Control)?;
        let rank = match self {
            Self::Listed { first_ways, ways } => {
                ways[find_way(ways, *first_ways.get(token as usize)?, left.len())?].rank
            }
            Self::Ranked(ranks) => *ranks.get(token as usize)?,
        };
        Some(Merge { rank, token })
    }
}

fn find_way(ways: &[Way], mut at: u32, left_bytes: usize) -> Option<usize> {
    while ways.get(at as usize)?.left_bytes as usize != left_bytes {
        at = ways[at as usize].next;
    }
    Some(at as usize)
}

/// A link in a word's list of tokens. The links at the word's ends point outside it.
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
    /// What it would become together with the next symbol.
    merge: Option<Merge>,
}

/// The pair that starts at the symbol `index`. Pairs are ordered by rank, and then from the left.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuedPair {
    rank: u32,
    index: u32,
}

/// One word on its way to tokens, in `O(n log n)`. It is reused from word to word.
#[derive(Default)]
pub struct Word {
    symbols: Vec<Symbol>,
    /// An entry is stale once its symbol offers another rank.
    queue: BinaryHeap<Reverse<QueuedPair>>,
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

    /// Merges what was pushed and moves it to `tokens`. After an interrupt the word is of no more use.
    pub fn merge_into(&mut self, merges: &Merges, vocabulary: &Vocabulary, tokens: &mut Vec<u32>) -> Result<()> {
        for index in 0..self.symbols.len() as u32 {
            interrupt::check_at(index as usize)?;
            self.offer(index, merges, vocabulary);
        }
        for step in 0.. {
            interrupt::check_at(step)?;
            let Some(Reverse(QueuedPair { rank, index })) = self.queue.pop() else { break };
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
        for (step, symbol) in chain.enumerate() {
            interrupt::check_at(step)?;
            tokens.push(symbol.token);
        }
        self.symbols.clear();
        Ok(())
    }

    /// Queues the pair that starts at `index`, if there is one and it joins.
    fn offer(&mut self, index: u32, merges: &Merges, vocabulary: &Vocabulary) {
        let Some(left) = self.symbols.get(index as usize) else { return };
        let Some(right) = self.symbols.get(left.next as usize) else { return };
        let merge = merges.find(vocabulary, left.token, right.token, &mut self.joined);
        self.queue.extend(merge.map(|merge| Reverse(QueuedPair { rank: merge.rank, index })));
        self.symbols[index as usize].merge = merge;
    }
}
