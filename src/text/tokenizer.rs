//! The tokenizer: added tokens are cut out, the rest is split into words, and each word becomes [`Subwords`].
//!
//! It is our own because it is built straight from either container in milliseconds, and because a chat needs to
//! decide for each occurrence of a control token whether it is one.

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::merges::Word;
use super::{Alphabet, MAX_TEXT_BYTES, Merges, Normalizer, Split, TokenKind, Unigram, Vocabulary, WordPiece};
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::{Result, interrupt};

const MAX_ADDED_BYTES: usize = 1 << 20;
/// How much text is searched for added tokens between two looks at the interrupt.
const SEARCH_BYTES: usize = 64 << 10;
/// Composing shrinks UTF-8 by less than this factor. The most is from 7 bytes to the 2 of U+0390.
const MOST_COMPOSED: usize = 4;

/// Whether a stretch of text gets a space in front.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LeadingSpace {
    #[default]
    Never,
    IfMissing,
    Always,
}

/// A token that is matched whole, and may swallow the white space beside it.
#[derive(Clone, Copy, Debug, Default)]
pub struct AddedToken {
    pub id: u32,
    pub strips_left: bool,
    pub strips_right: bool,
}

/// How a word becomes tokens.
pub enum Subwords {
    BytePair(Merges),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

impl From<Merges> for Subwords {
    fn from(merges: Merges) -> Self {
        Self::BytePair(merges)
    }
}

/// How a reranker's query and document are joined, between the start tokens and the closing ones.
#[derive(Clone)]
pub struct PairRules {
    pub separators: Vec<u32>,
    /// Whether the model is told which tokens are the document's.
    pub has_segments: bool,
}

/// What a tokenizer file says besides its vocabulary and merges.
#[derive(Default)]
pub struct Rules {
    pub added: Vec<AddedToken>,
    pub space_at_start: LeadingSpace,
    pub space_after_added: LeadingSpace,
    /// Each cuts the words of the one before.
    pub splits: Vec<Split>,
    /// A word that is itself a token is not merged.
    pub prefers_whole_words: bool,
    /// Stands for a run of characters that have no tokens; without it they are dropped.
    pub unknown: Option<u32>,
    pub start_tokens: Vec<u32>,
    pub closing_tokens: Vec<u32>,
    /// Text is first brought to Unicode's composed form, NFC.
    pub composes: bool,
    /// For WordPiece and Unigram, which split words by themselves.
    pub normalizers: Vec<Normalizer>,
    pub pair: Option<PairRules>,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    alphabet: Alphabet,
    subwords: Subwords,
    rules: Rules,
    /// Its patterns are `rules.added`.
    added: AhoCorasick,
    byte_tokens: [Option<u32>; 256],
    /// Token `t` stands for `bytes[offsets[t]..offsets[t + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<u32>,
    longest_token_bytes: usize,
    embedding_rows: usize,
}

impl Tokenizer {
    pub fn new(
        vocabulary: Vocabulary,
        alphabet: Alphabet,
        subwords: impl Into<Subwords>,
        mut rules: Rules,
        embedding_rows: usize,
    ) -> Result<Self> {
        // Added tokens may lie past the embedding, as Gemma 3's image token does; only using one is an error.
        let last_ordinary = vocabulary.ids().rfind(|&id| vocabulary.kind(id) == TokenKind::Ordinary);
        let last_ordinary = last_ordinary.ok_or_else(|| error!(BadFile, "the tokenizer has no tokens"))?;
        let separators = rules.pair.iter().flat_map(|pair| &pair.separators);
        let surrounding = rules.start_tokens.iter().chain(&rules.closing_tokens).chain(separators);
        let last = surrounding.copied().fold(last_ordinary, u32::max);
        ensure!(
            (last as usize) < embedding_rows,
            BadFile,
            "the tokenizer has token id {last}, but the embedding has {embedding_rows} rows; it is another model's"
        );

        rules.added.retain(|token| !vocabulary.spelling(token.id).is_empty());
        let spellings = || rules.added.iter().map(|token| vocabulary.spelling(token.id));
        let added_bytes: usize = spellings().map(str::len).sum();
        ensure!(added_bytes <= MAX_ADDED_BYTES, BadFile, "the added tokens are over {MAX_ADDED_BYTES} bytes");
        let added = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings());
        let added = added.map_err(|cause| error!(BadFile, "the added tokens cannot be searched for: {cause}"))?;

        let mut bytes = Vec::new();
        let mut offsets = vec![0];
        let mut longest_token_bytes = 0;
        for id in vocabulary.ids() {
            let start = bytes.len();
            alphabet.append_bytes(vocabulary.spelling(id), vocabulary.kind(id), &mut bytes);
            offsets.push(bytes.len() as u32);
            longest_token_bytes = longest_token_bytes.max(bytes.len() - start);
        }
        let byte_tokens = std::array::from_fn(|byte| vocabulary.id(&alphabet.spell_byte(byte as u8)));
        Ok(Self {
            vocabulary,
            alphabet,
            subwords: subwords.into(),
            rules,
            added,
            byte_tokens,
            bytes,
            offsets,
            longest_token_bytes,
            embedding_rows,
        })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn longest_token_bytes(&self) -> usize {
        self.longest_token_bytes
    }

    pub fn closing_tokens(&self) -> &[u32] {
        &self.rules.closing_tokens
    }

    pub fn start_tokens(&self) -> &[u32] {
        &self.rules.start_tokens
    }

    /// Where the files are silent, it is RoBERTa's way.
    pub fn pair_rules(&self) -> PairRules {
        let usual = || PairRules { separators: self.rules.closing_tokens.repeat(2), has_segments: false };
        self.rules.pair.clone().unwrap_or_else(usual)
    }

    pub fn is_byte_pair(&self) -> bool {
        matches!(self.subwords, Subwords::BytePair(_))
    }

    pub fn model_has(&self, token: u32) -> bool {
        (token as usize) < self.embedding_rows
    }

    pub fn bytes(&self, token: u32, show_control: bool) -> &[u8] {
        match self.vocabulary.kind(token) {
            TokenKind::Unused => &[],
            TokenKind::Control if !show_control => &[],
            _ => &self.bytes[self.offsets[token as usize] as usize..self.offsets[token as usize + 1] as usize],
        }
    }

    /// Drops the space that SentencePiece and WordPiece put before a text.
    pub fn without_leading_space<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let adds_space = match self.alphabet {
            Alphabet::ByteLevel => false,
            Alphabet::SentencePiece => self.rules.space_at_start != LeadingSpace::Never,
            Alphabet::WordPiece => true,
        };
        bytes.strip_prefix(b" ").filter(|_| adds_space).unwrap_or(bytes)
    }

    /// The added tokens that `text` spells, control tokens among them, and where. They end early on an interrupt.
    pub fn added_spellings(&self, text: &str) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.find_added(text).map(|(token, range)| (token.id, range))
    }

    /// `means_token` says whether a range of `text` that spells an added token is that token.
    pub fn encode(
        &self,
        text: &str,
        add_start: bool,
        means_token: impl Fn(u32, Range<usize>) -> bool,
    ) -> Result<Vec<u32>> {
        let start = if add_start { &self.rules.start_tokens[..] } else { &[] };
        self.encode_after(start, self.rules.space_at_start, text, means_token)
    }

    pub fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_after(&[], LeadingSpace::Never, text, |token, _| !self.is_control(token))
    }

    fn encode_after(
        &self,
        start: &[u32],
        mut space: LeadingSpace,
        text: &str,
        means_token: impl Fn(u32, Range<usize>) -> bool,
    ) -> Result<Vec<u32>> {
        let len = text.len();
        ensure!(
            len <= MAX_TEXT_BYTES,
            InvalidArgument,
            "the text is too long: {len} bytes, of at most {MAX_TEXT_BYTES}"
        );
        let _room = claim(16 * len, "tokenizing")?;
        let mut tokens = start.to_vec();
        let mut word = Word::default();
        let mut done = 0;
        for (token, range) in self.find_added(text) {
            if range.start < done || !means_token(token.id, range.clone()) {
                continue;
            }
            let before = &text[done..range.start];
            self.encode_plain(
                if token.strips_left { before.trim_end() } else { before },
                space,
                &mut word,
                &mut tokens,
            )?;
            tokens.push(token.id);
            done = if token.strips_right { len - text[range.end..].trim_start().len() } else { range.end };
            space = self.rules.space_after_added;
        }
        interrupt::check()?;
        self.encode_plain(&text[done..], space, &mut word, &mut tokens)?;
        match tokens.iter().find(|&&token| !self.model_has(token)) {
            Some(&token) => {
                let spelling = self.vocabulary.spelling(token);
                Err(error!(
                    InvalidArgument,
                    "the text holds {spelling:?} (id {token}), which the model has no embedding for"
                ))
            }
            None => Ok(tokens),
        }
    }

    /// Whether the text's size alone shows that it has more than `most` tokens.
    pub fn is_surely_over(&self, text: &str, most: usize) -> bool {
        // Normalizers drop text, and one unknown token may stand for a word of any length.
        if !self.is_byte_pair() {
            return false;
        }
        let mut token_bytes = self.longest_token_bytes;
        if self.alphabet == Alphabet::SentencePiece {
            token_bytes *= Alphabet::SPACE.len();
        }
        if self.rules.composes {
            token_bytes *= MOST_COMPOSED;
        }
        let most_bytes = most.saturating_mul(token_bytes);
        if text.len() <= most_bytes {
            return false;
        }
        // Bytes without a token may be dropped, and white space may be swallowed, so neither counts.
        let keeps_bytes = self.alphabet == Alphabet::ByteLevel && !self.rules.composes;
        if !keeps_bytes && self.byte_tokens.contains(&None) {
            return false;
        }
        let strips = self.rules.added.iter().any(|token| token.strips_left || token.strips_right);
        let counts = |&byte: &u8| self.byte_tokens[usize::from(byte)].is_some() && (!strips || byte.is_ascii_graphic());
        text.bytes().filter(counts).nth(most_bytes).is_some()
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.vocabulary.kind(token) == TokenKind::Control
    }

    /// It ends early on an interrupt.
    fn find_added(&self, text: &str) -> impl Iterator<Item = (AddedToken, Range<usize>)> {
        let mut start = 0;
        std::iter::from_fn(move || {
            while start < text.len() && interrupt::check().is_ok() {
                // The search reaches far enough to see the whole of any token that starts before `next_start`.
                let next_start = start + SEARCH_BYTES;
                let end = text.len().min(next_start + self.added.max_pattern_len());
                let found = self.added.find(Input::new(text).range(start..end));
                if let Some(found) = found.filter(|found| found.start() < next_start) {
                    start = found.end();
                    return Some((self.rules.added[found.pattern()], found.range()));
                }
                start = next_start;
            }
            None
        })
    }

    fn encode_plain(&self, text: &str, space: LeadingSpace, word: &mut Word, tokens: &mut Vec<u32>) -> Result<()> {
        match &self.subwords {
            _ if text.is_empty() => Ok(()),
            Subwords::BytePair(merges) => self.merge_words(text, space, merges, word, tokens),
            Subwords::WordPiece(model) => model.encode(&self.normalize(text)?, &self.vocabulary, tokens),
            Subwords::Unigram(model) => model.encode(&self.normalize(text)?, &self.vocabulary, tokens),
        }
    }

    fn normalize<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        let mut text = Cow::Borrowed(text);
        for normalizer in &self.rules.normalizers {
            text = normalizer.apply(&text).into();
            interrupt::check()?;
            let len = text.len();
            ensure!(len <= 4 * MAX_TEXT_BYTES, InvalidArgument, "the text is too long: {len} bytes once normalized");
        }
        Ok(text)
    }

    fn merge_words(
        &self,
        text: &str,
        space: LeadingSpace,
        merges: &Merges,
        word: &mut Word,
        tokens: &mut Vec<u32>,
    ) -> Result<()> {
        let is_as_wanted = !self.rules.composes || is_nfc_quick(interrupt::chars(text)) == IsNormalized::Yes;
        let text = if is_as_wanted { Cow::Borrowed(text) } else { interrupt::chars(text).nfc().collect() };
        let spell_space = |character| if character == ' ' { '▁' } else { character };
        let (mut text, blank) = match self.alphabet {
            Alphabet::ByteLevel | Alphabet::WordPiece => (text, " "),
            Alphabet::SentencePiece => (interrupt::chars(&text).map(spell_space).collect(), Alphabet::SPACE),
        };
        interrupt::check()?;
        if space == LeadingSpace::Always || (space == LeadingSpace::IfMissing && !text.starts_with(blank)) {
            text.to_mut().insert_str(0, blank);
        }
        for_each_word(&self.rules.splits, &text, &mut |text| {
            interrupt::check()?;
            if let Some(token) = self.whole_word(text) {
                tokens.push(token);
                return Ok(());
            }
            // Merging takes many times a word's size, which matters only for a very long one.
            let _room = (text.len() > 1 << 14).then(|| claim(64 * text.len(), "tokenizing")).transpose()?;
            self.push_characters(text, word)?;
            word.merge_into(merges, &self.vocabulary, tokens)
        })
    }

    fn whole_word(&self, text: &str) -> Option<u32> {
        if !self.rules.prefers_whole_words || text.len() > Alphabet::SPACE.len() * self.longest_token_bytes {
            return None;
        }
        let spell = |byte: u8| Some(self.vocabulary.spelling(self.byte_tokens[usize::from(byte)]?));
        let token = match self.alphabet {
            Alphabet::ByteLevel => self.vocabulary.id(&text.bytes().map(spell).collect::<Option<String>>()?),
            Alphabet::SentencePiece | Alphabet::WordPiece => self.vocabulary.id(text),
        };
        token.filter(|&token| self.vocabulary.kind(token) == TokenKind::Ordinary)
    }

    fn push_characters(&self, text: &str, word: &mut Word) -> Result<()> {
        let byte_token = |byte: u8| self.byte_tokens[usize::from(byte)];
        if self.alphabet == Alphabet::ByteLevel {
            for (step, byte) in text.bytes().enumerate() {
                interrupt::check_at(step)?;
                if let Some(token) = byte_token(byte).or(self.rules.unknown) {
                    word.push(token);
                }
            }
            return Ok(());
        }
        for (step, character) in text.split_inclusive(|_| true).enumerate() {
            interrupt::check_at(step)?;
            if let Some(token) = self.vocabulary.id(character).filter(|&token| !self.is_control(token)) {
                word.push(token);
            } else if character.bytes().all(|byte| byte_token(byte).is_some()) {
                for token in character.bytes().filter_map(byte_token) {
                    word.push(token);
                }
            } else if let Some(unknown) = self.rules.unknown.filter(|&unknown| word.last() != Some(unknown)) {
                word.push(unknown);
            }
        }
        Ok(())
    }
}

fn for_each_word(splits: &[Split], text: &str, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
    match splits.split_first() {
        Some((split, finer)) => split.for_each_word(text, &mut |word| for_each_word(finer, word, visit)),
        None => visit(text),
    }
}
