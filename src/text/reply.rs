//! A reply's text as its tokens arrive: whole characters only, and never part of a stop string.
//!
//! Text is *settled* once no stop string can begin in it. What follows is held back until that is known.

use std::ops::Range;

use super::Text;

/// Twice the usual mean, so that a reply seldom outgrows its first allocation.
const RESERVED_BYTES_PER_TOKEN: usize = 8;
const MAX_RESERVED_TOKENS: usize = 8192;
const REPLACEMENT: &str = "\u{FFFD}";

/// Follows one stop string through the reply, by Knuth, Morris and Pratt's method.
struct Stop {
    bytes: Vec<u8>,
    /// For each matched length, the next shorter one that also ends there.
    fallbacks: Vec<usize>,
    /// How much of it the reply now ends with.
    matched: usize,
    /// How many bytes it has been given, and which of the latest were the spellings of control tokens.
    given: usize,
    spelled: Vec<Range<usize>>,
}

impl Stop {
    fn new(text: String) -> Self {
        let fallbacks = vec![0; text.len() + 1];
        let mut stop = Self { fallbacks, bytes: text.into_bytes(), matched: 0, given: 0, spelled: Vec::new() };
        for index in 1..stop.bytes.len() {
            stop.advance(stop.bytes[index]);
            stop.fallbacks[index + 1] = stop.matched;
        }
        Self { matched: 0, ..stop }
    }

    /// Whether this byte completes the stop string.
    fn advance(&mut self, byte: u8) -> bool {
        self.given += 1;
        while self.matched > 0 && self.bytes.get(self.matched) != Some(&byte) {
            self.matched = self.fallbacks[self.matched];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
        self.matched == self.bytes.len()
    }

    /// Whether a control token completes the stop string. One that the string does not spell whole is passed over, so
    /// that `end` does not match `<|im_end|>`.
    fn advance_by_control(&mut self, spelling: &[u8]) -> bool {
        if !self.bytes.windows(spelling.len()).any(|part| part == spelling) {
            return false;
        }
        let start = self.given;
        let is_complete = spelling.iter().any(|&byte| self.advance(byte));
        self.spelled.retain(|spelled| spelled.end > self.given - self.matched);
        self.spelled.push(start..self.given);
        is_complete
    }

    /// How much of the matched part is in the reply's text.
    fn matched_text_bytes(&self) -> usize {
        let start = self.given - self.matched;
        let spelled = self.spelled.iter().map(|spelled| spelled.end.saturating_sub(spelled.start.max(start)));
        self.matched - spelled.sum::<usize>()
    }
}

/// The first bytes of a character whose rest has yet to come.
#[derive(Default)]
struct PartialCharacter {
    bytes: [u8; 4],
    len: usize,
}

/// The streaming detokenizer for one reply. Control tokens add no text, but a stop string may spell them.
pub struct ReplyText {
    text: String,
    settled_bytes: usize,
    unfinished: PartialCharacter,
    stops: Vec<Stop>,
    pub(super) is_at_start: bool,
    /// How many of the next bytes are not part of it.
    pub(super) bytes_to_skip: usize,
    has_stopped: bool,
}

impl ReplyText {
    /// `starts_text` is true for a chat reply, which drops SentencePiece's leading space as decoding it alone would,
    /// and false for the continuation of raw text. Empty stop strings never match.
    pub fn new(stops: Vec<String>, expected_tokens: usize, starts_text: bool) -> Self {
        Self {
            text: String::with_capacity(expected_tokens.min(MAX_RESERVED_TOKENS) * RESERVED_BYTES_PER_TOKEN),
            settled_bytes: 0,
            unfinished: PartialCharacter::default(),
            stops: stops.into_iter().filter(|stop| !stop.is_empty()).map(Stop::new).collect(),
            is_at_start: starts_text,
            bytes_to_skip: 0,
            has_stopped: false,
        }
    }

    /// True once a stop string has matched; the earliest match and all after it are cut.
    pub fn push(&mut self, text: &Text, token: u32) -> bool {
        self.push_start_of(text, token, usize::MAX)
    }

    /// As [`ReplyText::push`], for at most so many of the token's bytes.
    pub(super) fn push_start_of(&mut self, text: &Text, token: u32, most_bytes: usize) -> bool {
        if self.has_stopped {
            return true;
        }
        let mut bytes = text.tokenizer.bytes(token, false);
        bytes = &bytes[..bytes.len().min(most_bytes)];
        let spelling = text.tokenizer.bytes(token, true);
        if bytes.is_empty() && !spelling.is_empty() {
            let end = self.text.len();
            self.settle(|stop, _| stop.advance_by_control(spelling).then_some(end));
            return self.has_stopped;
        }
        if !bytes.is_empty() && std::mem::take(&mut self.is_at_start) {
            bytes = text.tokenizer.without_leading_space(bytes);
        }
        let searched = self.text.len();
        let skipped = self.bytes_to_skip.min(bytes.len());
        self.bytes_to_skip -= skipped;
        for &byte in &bytes[skipped..] {
            self.push_byte(byte);
        }
        self.settle(|stop, text| {
            let last = text.as_bytes()[searched..].iter().position(|&byte| stop.advance(byte))?;
            Some(searched + last + 1)
        });
        self.has_stopped
    }

    /// Releases held text; an unfinished last character becomes U+FFFD.
    pub fn finish(&mut self) {
        if std::mem::take(&mut self.unfinished.len) > 0 && !self.has_stopped {
            self.text.push_str(REPLACEMENT);
        }
        self.settled_bytes = self.text.len();
    }

    /// The part of the reply that can no longer change. It only grows.
    pub fn settled(&self) -> &str {
        &self.text[..self.settled_bytes]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.text.is_empty() && self.unfinished.len == 0
    }

    /// Forgets whole characters that nobody has been given.
    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.settled_bytes = 0;
        for stop in &mut self.stops {
            stop.matched = 0;
        }
    }

    fn push_byte(&mut self, byte: u8) {
        let PartialCharacter { mut bytes, len: held } = std::mem::take(&mut self.unfinished);
        bytes[held] = byte;
        match str::from_utf8(&bytes[..=held]) {
            Ok(character) => self.text.push_str(character),
            Err(cause) if cause.error_len().is_none() => self.unfinished = PartialCharacter { bytes, len: held + 1 },
            Err(_) => {
                self.text.push_str(REPLACEMENT);
                // The byte that broke one character may begin the next.
                if held > 0 {
                    self.push_byte(byte);
                }
            }
        }
    }

    /// `advance` gives a stop string what is new. If that completes it, it returns the offset where the match ends.
    fn settle(&mut self, advance: impl Fn(&mut Stop, &str) -> Option<usize>) {
        let starts =
            self.stops.iter_mut().filter_map(|stop| Some(advance(stop, &self.text)? - stop.matched_text_bytes()));
        let held = match starts.min() {
            Some(start) => {
                self.text.truncate(start);
                self.has_stopped = true;
                0
            }
            None => self.stops.iter().map(Stop::matched_text_bytes).max().unwrap_or(0),
        };
        self.settled_bytes = self.text.len() - held;
    }
}
