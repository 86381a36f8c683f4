//! Reads from a reply that may go on. What is not whole yet is left for later.

use crate::text::Text;
use crate::text::call_format::marker;

/// Goes before a marker's spelling, which tells the token from the same letters in a string. No UTF-8 has this byte.
pub const MARK: u8 = 0xff;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// Something else is here.
    Other,
    /// The reply ends before that can be told.
    TooSoon,
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a Text,
    pub bytes: &'a [u8],
    pub offset: usize,
}

impl<'a> Cursor<'a> {
    pub fn rest(&self) -> &'a [u8] {
        &self.bytes[self.offset..]
    }

    pub fn peek(&self) -> Result<u8, Miss> {
        self.rest().first().copied().ok_or(Miss::TooSoon)
    }

    /// Takes the marker with this spelling, or if the model has none, the text. A miss takes nothing.
    pub fn take(&mut self, part: &str) -> Result<(), Miss> {
        let mut ahead = *self;
        if marker(self.text, part).is_some() {
            ahead.take_bytes(&[MARK])?;
        }
        ahead.take_bytes(part.as_bytes())?;
        *self = ahead;
        Ok(())
    }

    /// As [`Cursor::take`], for what need not come. It fails only if it is too soon.
    pub fn take_if_there(&mut self, part: &str) -> Result<bool, Miss> {
        match self.take(part) {
            Err(Miss::Other) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn take_bytes(&mut self, wanted: &[u8]) -> Result<(), Miss> {
        if !self.rest().starts_with(wanted) {
            return Err(if wanted.starts_with(self.rest()) { Miss::TooSoon } else { Miss::Other });
        }
        self.offset += wanted.len();
        Ok(())
    }

    pub fn take_character(&mut self) -> Result<char, Miss> {
        let start = &self.rest()[..self.rest().len().min(char::MAX_LEN_UTF8)];
        let character = start.utf8_chunks().next().and_then(|chunk| chunk.valid().chars().next());
        let character = character.ok_or(Miss::TooSoon)?;
        self.offset += character.len_utf8();
        Ok(character)
    }

    /// The bytes up to the first that is not wanted.
    pub fn take_while(&mut self, is_wanted: impl Fn(u8) -> bool) -> Result<&'a [u8], Miss> {
        let taken = &self.rest()[..self.rest().iter().position(|&byte| !is_wanted(byte)).ok_or(Miss::TooSoon)?];
        self.offset += taken.len();
        Ok(taken)
    }
}
