//! Tokens as tokenizer files spell them, and the bytes that a spelling stands for.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::Result;
use crate::error::ensure;

/// Ids lie below this; four times the largest vocabulary in use.
pub const MAX_TOKENS: usize = 1 << 20;
const MAX_SPELLING_BYTES: usize = 4096;
const MAX_TOTAL_BYTES: usize = 64 << 20;

/// How spellings stand for bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alphabet {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Text with `▁` for a space; `<0x0A>` and the like stand for single bytes.
    SentencePiece,
    /// Text, with `##` before a piece that goes on with a word.
    WordPiece,
}

/// Bytes that the byte-level alphabet moves to U+0100 and up, in that order.
const MOVED_BYTES: [u8; 68] = {
    let mut bytes = [0xAD; 68];
    let mut index = 0;
    while index < 67 {
        bytes[index as usize] = if index <= 0x20 { index } else { index - 0x21 + 0x7F };
        index += 1;
    }
    bytes
};

impl Alphabet {
    pub const SPACE: &str = "▁";
    pub const CONTINUATION: &str = "##";

    /// The spelling of the token for one byte.
    pub fn spell_byte(self, byte: u8) -> String {
        match self {
            Self::ByteLevel => {
                let moved = MOVED_BYTES.iter().position(|&moved| moved == byte);
                moved.and_then(|index| char::from_u32(0x100 + index as u32)).unwrap_or(byte.into()).into()
            }
            Self::SentencePiece | Self::WordPiece => format!("<0x{byte:02X}>"),
        }
    }

    pub fn append_bytes(self, spelling: &str, kind: TokenKind, out: &mut Vec<u8>) {
        match self {
            Self::ByteLevel if kind != TokenKind::Ordinary => out.extend_from_slice(spelling.as_bytes()),
            Self::ByteLevel => {
                for character in spelling.chars() {
                    match character as usize {
                        code @ ..0x100 => out.push(code as u8),
                        code @ 0x100..0x144 => out.push(MOVED_BYTES[code - 0x100]),
                        _ => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                    }
                }
            }
            Self::WordPiece => match spelling.strip_prefix(Self::CONTINUATION) {
                Some(rest) => out.extend_from_slice(rest.as_bytes()),
                None => out.extend([b' '].iter().chain(spelling.as_bytes())),
            },
            Self::SentencePiece => {
                let digits = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match digits.filter(|digits| digits.len() == 2).map(|digits| u8::from_str_radix(digits, 16)) {
                    Some(Ok(byte)) => out.push(byte),
                    _ => out.extend(
                        spelling
                            .split_inclusive('▁')
                            .flat_map(|piece| {
                                piece.strip_suffix(Self::SPACE).map_or([piece, ""], |word| [word, " "]).map(str::bytes)
                            })
                            .flatten(),
                    ),
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TokenKind {
    /// An id that pads the vocabulary.
    #[default]
    Unused,
    /// Reached by merging.
    Ordinary,
    /// Text that is matched whole, before merging.
    Added,
    /// Structure rather than text, such as the end of a turn.
    Control,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    start: u32,
    len: u16,
    kind: TokenKind,
}

impl Entry {
    fn spelling(self, spellings: &str) -> &str {
        &spellings[self.start as usize..][..self.len.into()]
    }
}

/// All spellings share one allocation, which makes loading quick and small.
#[derive(Default)]
pub struct Vocabulary {
    spellings: String,
    entries: Vec<Entry>,
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub fn with_capacity(tokens: usize) -> Self {
        let tokens = tokens.min(MAX_TOKENS);
        Self { entries: Vec::with_capacity(tokens), ids: HashTable::with_capacity(tokens), ..Self::default() }
    }

    /// Giving an id its own spelling again changes its kind. Of two ids with one spelling, the later is found.
    pub fn insert(&mut self, id: u32, spelling: &str, kind: TokenKind) -> Result<()> {
        let index = id as usize;
        ensure!(index < MAX_TOKENS, BadFile, "token id {id} is past the limit of {MAX_TOKENS} tokens");
        if self.kind(id) != TokenKind::Unused {
            ensure!(self.spelling(id) == spelling, BadFile, "token id {id} is given to two different tokens");
            self.entries[index].kind = kind;
            return Ok(());
        }
        let start = self.spellings.len();
        let len = spelling.len();
        ensure!(len <= MAX_SPELLING_BYTES, BadFile, "token {id} has {len} bytes; the limit is {MAX_SPELLING_BYTES}");
        ensure!(start + len <= MAX_TOTAL_BYTES, BadFile, "the tokens are past the limit of {MAX_TOTAL_BYTES} bytes");
        self.entries.resize(self.entries.len().max(index + 1), Entry::default());
        self.entries[index] = Entry { start: start as u32, len: len as u16, kind };
        self.spellings.push_str(spelling);

        let spelling_of = |id: u32| self.entries[id as usize].spelling(&self.spellings);
        let rehash = |&other: &u32| self.hasher.hash_one(spelling_of(other));
        self.ids.entry(self.hasher.hash_one(spelling), |&other| spelling_of(other) == spelling, rehash).insert(id);
        Ok(())
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(spelling), |&id| self.spelling(id) == spelling).copied()
    }

    /// Empty for an unused id.
    pub fn spelling(&self, id: u32) -> &str {
        self.entries.get(id as usize).map_or("", |entry| entry.spelling(&self.spellings))
    }

    pub fn kind(&self, id: u32) -> TokenKind {
        self.entries.get(id as usize).map_or(TokenKind::Unused, |entry| entry.kind)
    }

    pub fn hash_into(&self, hasher: &mut blake3::Hasher) {
        let mut spelled = Vec::with_capacity(self.spellings.len() + self.entries.len());
        for entry in &self.entries {
            spelled.extend_from_slice(entry.spelling(&self.spellings).as_bytes());
            spelled.push(0);
        }
        hasher.update(&spelled);
    }

    /// Every id up to the last one in use.
    pub fn ids(&self) -> std::ops::Range<u32> {
        0..self.entries.len() as u32
    }
}
