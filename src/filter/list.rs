//! A list of banned phrases, folded and sorted so that text can be looked up in it a character at a time.

use std::ops::Range;

use super::characters::{fold, is_invisible};
use super::scan::{Cursor, Passage, Scanned};
use crate::error::{ensure, within};
use crate::text::Text;
use crate::{Result, interrupt};

pub const MAX_BANNED_PHRASES: usize = 16_384;
pub const MAX_PHRASE_BYTES: usize = 256;
const MAX_LIST_BYTES: usize = 1 << 20;

/// Each line of each item is a phrase, so a host may give a whole file as one item. They come with their item's index.
fn lines(list: &[String]) -> impl Iterator<Item = (usize, &str)> {
    let is_padding = |character: char| character.is_whitespace() || is_invisible(character);
    let lines = list.iter().enumerate().flat_map(|(item, text)| text.split(['\n', '\r']).map(move |line| (item, line)));
    lines.map(move |(item, line)| (item, line.trim_matches(is_padding))).filter(|(_, line)| !line.is_empty())
}

/// Refuses a list that is past the limits, or that is not text.
pub fn check_list(list: &[String]) -> Result<()> {
    within("the bytes of all banned_phrases", list.iter().map(String::len).sum(), 0, MAX_LIST_BYTES)?;
    let mut count = 0;
    for (item, phrase) in lines(list) {
        count += 1;
        ensure!(
            phrase.len() <= MAX_PHRASE_BYTES,
            InvalidArgument,
            "banned_phrases[{item}] has a phrase of {} bytes; the limit is {MAX_PHRASE_BYTES}",
            phrase.len()
        );
        // It would never match, and so would ban nothing.
        ensure!(
            !phrase.contains('\0'),
            InvalidArgument,
            "banned_phrases[{item}] has a NUL character; if it comes from a UTF-16 file, save that as UTF-8"
        );
    }
    within("the number of banned_phrases", list.len().max(count), 0, MAX_BANNED_PHRASES)
}

struct Phrase {
    /// In [`PhraseList::folded`].
    bytes: Range<u32>,
    /// The index of the request's item that it came from.
    item: u32,
}

#[derive(Default)]
pub struct PhraseList {
    /// Each run of white space is one space here.
    folded: Vec<u8>,
    /// In the order of their bytes.
    phrases: Vec<Phrase>,
    /// Tokens that hold a whole phrase, if words start and end where they do.
    pub spelling_tokens: Vec<u32>,
    /// The token that ends a string and does nothing more.
    pub quote_token: Option<u32>,
}

/// The phrases that start with the text that has been read.
pub struct Candidates<'a> {
    list: &'a PhraseList,
    phrases: &'a [Phrase],
    matched_bytes: usize,
    is_after_space: bool,
}

impl PhraseList {
    /// It reads the whole vocabulary, and fails with `Cancelled` if this thread's interrupt is raised.
    pub fn new(source: &[String], text: &Text, vocabulary: usize) -> Result<Self> {
        let mut list = Self::without_tokens(source);
        for token in 0..vocabulary as u32 {
            interrupt::check_at(token as usize)?;
            let bytes = text.token_bytes(token);
            if bytes == b"\"" {
                list.quote_token = Some(token);
            }
            if let Scanned::Found(_) = list.scan(&Passage::alone(bytes), Cursor::START) {
                list.spelling_tokens.push(token);
            }
        }
        Ok(list)
    }

    pub(super) fn without_tokens(source: &[String]) -> Self {
        let mut folded = Vec::new();
        let mut phrases = Vec::new();
        for (item, line) in lines(source) {
            let start = folded.len() as u32;
            for character in line.chars().filter(|&character| !is_invisible(character)) {
                if !character.is_whitespace() {
                    fold(character, |byte| folded.push(byte));
                } else if folded.last() != Some(&b' ') {
                    folded.push(b' ');
                }
            }
            phrases.push(Phrase { bytes: start..folded.len() as u32, item: item as u32 });
        }
        let mut list = Self { folded, ..Self::default() };
        phrases.sort_by_key(|phrase| list.bytes_of(phrase));
        list.phrases = phrases;
        list
    }

    fn bytes_of(&self, phrase: &Phrase) -> &[u8] {
        &self.folded[phrase.bytes.start as usize..phrase.bytes.end as usize]
    }

    pub fn candidates(&self) -> Candidates<'_> {
        Candidates { list: self, phrases: &self.phrases, matched_bytes: 0, is_after_space: false }
    }
}

impl Candidates<'_> {
    pub fn read(&mut self, character: char) {
        if is_invisible(character) {
            return;
        }
        let was_after_space = std::mem::replace(&mut self.is_after_space, character.is_whitespace());
        if !self.is_after_space {
            fold(character, |byte| self.keep_those_with(byte));
        } else if !was_after_space {
            self.keep_those_with(b' ');
        }
    }

    fn keep_those_with(&mut self, byte: u8) {
        let next_byte = |phrase: &Phrase| self.list.bytes_of(phrase).get(self.matched_bytes).copied();
        let from_byte = &self.phrases[self.phrases.partition_point(|phrase| next_byte(phrase) < Some(byte))..];
        self.phrases = &from_byte[..from_byte.partition_point(|phrase| next_byte(phrase) == Some(byte))];
        self.matched_bytes += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.phrases.is_empty()
    }

    /// The request's item that has the text so far as a phrase, if any has.
    pub fn whole(&self) -> Option<usize> {
        let shortest = self.phrases.first().filter(|phrase| phrase.bytes.len() == self.matched_bytes);
        shortest.map(|phrase| phrase.item as usize)
    }
}
