//! Finds the first banned phrase in text that may be unfinished.

use std::ops::Range;

use super::characters::{Read, Reading, is_boundary, is_invisible};
use super::list::PhraseList;

/// Text to scan, and what is known about it.
pub struct Passage<'a> {
    pub bytes: &'a [u8],
    pub reading: Reading,
    /// Whether no more bytes will come.
    pub is_final: bool,
    /// By offset: whether there is a *seam*, such as a token without text. A reader may see the text on its two sides
    /// joined or apart, so a phrase may start at it, end at it or run across it.
    pub seams: &'a [bool],
    /// The bytes before this are the prompt's. A phrase that ends within them is not the reply's doing.
    pub reply_start: usize,
    /// The text is cut where one of these starts, so a phrase may end there even within a word.
    pub stops: &'a [String],
    /// From this offset on a stop string surely ends the text, so what it says itself does not count.
    pub stops_from: Option<usize>,
    /// The model's fixed wording around reasoning and calls. The host never gets it as text, so it does not count.
    pub wording: &'a [&'a str],
}

/// A place between two characters.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub offset: usize,
    previous: char,
}

impl Cursor {
    pub const START: Self = Self { offset: 0, previous: ' ' };
}

pub struct Found {
    pub bytes: Range<usize>,
    /// The index of the request's item.
    pub item: usize,
}

pub enum Scanned {
    /// No phrase starts before the cursor, whatever bytes follow.
    CleanUpTo(Cursor),
    Found(Found),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Answer {
    No,
    /// It depends on bytes that have not come yet.
    Open,
    Yes,
}

impl<'a> Passage<'a> {
    /// A whole text with nothing around it.
    pub fn alone(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            reading: Reading::Plain,
            is_final: true,
            seams: &[],
            reply_start: 0,
            stops: &[],
            stops_from: None,
            wording: &[],
        }
    }

    /// The next character, and the cursor after it.
    fn read(&self, cursor: Cursor) -> Option<(char, Cursor)> {
        match self.reading.first(&self.bytes[cursor.offset..], self.is_final) {
            Read::Character { character, bytes } => {
                Some((character, Cursor { offset: cursor.offset + bytes, previous: character }))
            }
            Read::Nothing => None,
        }
    }

    fn has_seam(&self, offset: usize) -> bool {
        self.seams.get(offset) == Some(&true)
    }

    fn has_text_at(&self, offset: usize, text: &[u8]) -> Answer {
        let rest = &self.bytes[offset..];
        if rest.starts_with(text) {
            Answer::Yes
        } else if !self.is_final && text.starts_with(rest) {
            Answer::Open
        } else {
            Answer::No
        }
    }

    fn has_stop_at(&self, offset: usize, stop: &[u8]) -> Answer {
        let shared = stop.iter().zip(&self.bytes[offset..]).take_while(|(wanted, byte)| wanted == byte).count();
        // The rest of the stop string may spell the control token that is there.
        if shared > 0 && self.has_seam(offset + shared) { Answer::Yes } else { self.has_text_at(offset, stop) }
    }

    fn word_ends_at(&self, cursor: Cursor) -> Answer {
        match self.read(cursor) {
            _ if self.has_seam(cursor.offset) => Answer::Yes,
            None if self.is_final => Answer::Yes,
            None => Answer::Open,
            Some((next, _)) if is_boundary(cursor.previous, next) => Answer::Yes,
            Some(_) => {
                let stops = self.stops.iter().map(|stop| self.has_stop_at(cursor.offset, stop.as_bytes()));
                stops.max().unwrap_or(Answer::No)
            }
        }
    }

    /// Whether `text` stands around all of `bytes`, from an offset that `may_start` takes.
    fn is_part_of(&self, bytes: &Range<usize>, text: &str, may_start: impl Fn(usize) -> bool) -> Answer {
        let starts = (bytes.end.saturating_sub(text.len())..=bytes.start).filter(|&start| may_start(start));
        starts.map(|start| self.has_text_at(start, text.as_bytes())).max().unwrap_or(Answer::No)
    }

    /// Whether the host never gets these bytes as text.
    fn hides(&self, bytes: &Range<usize>) -> Answer {
        let ends_text = |start| self.stops_from.is_some_and(|from| start >= from);
        let in_stops = self.stops.iter().map(|stop| self.is_part_of(bytes, stop, ends_text));
        // Wording that starts as prose does is only ever written straight after a marker.
        let in_wording = self.wording.iter().map(|wording| {
            self.is_part_of(bytes, wording, |start| !wording.starts_with(char::is_alphabetic) || self.has_seam(start))
        });
        in_stops.chain(in_wording).max().unwrap_or(Answer::No)
    }

    /// Whether a phrase that the text spells from `start` to `end` is a banned one there.
    fn bans(&self, start: usize, end: Cursor) -> Answer {
        if end.offset <= self.reply_start {
            return Answer::No;
        }
        match self.word_ends_at(end) {
            Answer::Yes => match self.hides(&(start..end.offset)) {
                Answer::Yes => Answer::No,
                Answer::Open => Answer::Open,
                Answer::No => Answer::Yes,
            },
            other => other,
        }
    }
}

impl PhraseList {
    /// Stops at the first place where a phrase starts, or may yet.
    pub fn scan(&self, passage: &Passage, mut cursor: Cursor) -> Scanned {
        while let Some((character, next)) = passage.read(cursor) {
            let starts_word = is_boundary(cursor.previous, character) || passage.has_seam(cursor.offset);
            if starts_word
                && !character.is_whitespace()
                && !is_invisible(character)
                && let Some(scanned) = self.phrase_from(passage, cursor)
            {
                return scanned;
            }
            cursor = next;
        }
        Scanned::CleanUpTo(cursor)
    }

    /// `None` if no phrase can start at `start`.
    fn phrase_from(&self, passage: &Passage, start: Cursor) -> Option<Scanned> {
        let mut candidates = self.candidates();
        let mut end = start;
        while let Some((character, next)) = passage.read(end) {
            candidates.read(character);
            if candidates.is_empty() {
                return None;
            }
            end = next;
            let Some(item) = candidates.whole() else { continue };
            match passage.bans(start.offset, end) {
                Answer::Yes => return Some(Scanned::Found(Found { bytes: start.offset..end.offset, item })),
                Answer::Open => return Some(Scanned::CleanUpTo(start)),
                Answer::No => {}
            }
        }
        (!passage.is_final).then_some(Scanned::CleanUpTo(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the text a byte at a time, as byte tokens would bring it.
    fn finds(list: &str, text: &str) -> bool {
        let list = PhraseList::without_tokens(&[list.into()]);
        [Reading::Plain, Reading::Json].into_iter().any(|reading| {
            let mut cursor = Cursor::START;
            (1..=text.len()).any(|end| {
                let bytes = &text.as_bytes()[..end];
                match list.scan(&Passage { reading, is_final: end == text.len(), ..Passage::alone(bytes) }, cursor) {
                    Scanned::CleanUpTo(clean) => cursor = clean,
                    Scanned::Found(_) => return true,
                }
                false
            })
        })
    }

    #[test]
    fn phrases_are_found_in_any_case_and_form() {
        for (list, text) in [
            ("damn", "Well, DAMN."),
            ("damn", "damn"),
            ("damn", "_damn_"),
            ("damn", "the damn's"),
            ("damn", "damn™"),
            ("damn", "ｄａｍｎ and 𝐦𝐨𝐫𝐞"),
            ("damn", "da\u{200b}mn!"),
            ("damn", "你damn好"),
            ("Scheiße", "SCHEISSE"),
            ("οδός", "ΟΔΌΣ"),
            ("чёрт", "ЧЁРТ!"),
            ("istanbul", "İSTANBUL"),
            ("café", "CAFE\u{301} au lait"),
            ("cafe\u{301}", "café"),
            ("i'm an ai", "I’m  an\n\u{a0}AI."),
            ("go  \t home", "go go home"),
            ("a a b", "a a a a b"),
            ("a b c\nb", "a b d"),
            ("笨蛋", "你是笨蛋吗"),
            ("ばか", "おまえはばかだ"),
            ("โง่", "คนโง่มาก"),
            ("바보", "너 바보!"),
            ("$#!+", "oh$#!+no"),
            ("\u{feff}damn \r\n\r\n  heck\r\n", "damn"),
            ("\u{feff}damn \r\n\r\n  heck\r\n", "oh heck"),
            ("damn", r#""one\ndamn""#),
            ("damn", r#""d\u0061m\u004E""#),
            ("go home", r#""go\thome""#),
            ("I'm an AI", r"say(words='I\'m an AI')"),
            ("💩", r#""a\ud83d\udca9""#),
            ("bad", r"C:\bad"),
            ("damn", r"\ud83ddamn it all"),
            ("damn", r"\uu damn"),
        ] {
            assert!(finds(list, text), "{list:?} in {text:?}");
        }
    }

    #[test]
    fn parts_of_words_are_not() {
        for (list, text) in [
            ("ass", "an assassin in class passes"),
            ("ass", "ass2"),
            ("cafe", "café"),
            ("cafe", "cafe\u{301}"),
            ("s", "ß"),
            ("чёрт", "чёртов"),
            ("か", "が"),
            ("か", "か\u{3099}"),
            ("go home", "gohome, go, home, go homeward"),
            ("damn", r#""a\\ndamn""#),
            ("damn", r#""dam\u006Eed""#),
            ("\r\n \n", "any text"),
        ] {
            assert!(!finds(list, text), "{list:?} in {text:?}");
        }
    }
}
