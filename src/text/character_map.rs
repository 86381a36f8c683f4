//! SentencePiece's precompiled table of replacements.
//!
//! ```text
//! trie bytes:u32   trie: u32*   replacements, each ended by a zero
//! ```
//! The trie is a double array over UTF-8 bytes, in the form of the Darts-clone library. Its values are offsets of
//! replacements. Every index is checked, so a damaged table replaces less and does no other harm.

use unicode_segmentation::UnicodeSegmentation;

use crate::error::error;
use crate::{Result, interrupt};

/// `tokenizers` looks up a longer grapheme one character at a time.
const MOST_GRAPHEME_BYTES: usize = 5;
/// The longest in Unicode is the 33 bytes of U+FDFA.
const MOST_REPLACEMENT_BYTES: usize = 64;

pub struct CharacterMap {
    units: Vec<Unit>,
    replacements: String,
}

#[derive(Clone, Copy)]
struct Unit(u32);

impl Unit {
    const IS_VALUE: u32 = 1 << 31;

    /// The byte that leads here. A unit that holds a value matches no byte.
    fn label(self) -> u32 {
        self.0 & (Self::IS_VALUE | 0xff)
    }

    fn ends_a_key(self) -> bool {
        self.0 & 1 << 8 != 0
    }

    /// Its index, xor this, xor a byte, is the index of the child for that byte. The child for 0 holds its value.
    fn offset(self) -> usize {
        let shift = if self.0 & 1 << 9 != 0 { 8 } else { 0 };
        (self.0 as usize >> 10) << shift
    }

    fn value(self) -> usize {
        (self.0 & !Self::IS_VALUE) as usize
    }
}

impl CharacterMap {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (trie_bytes, rest) = bytes.split_first_chunk()?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*trie_bytes) as usize)?;
            let units = trie.as_chunks().0.iter().map(|&unit| Unit(u32::from_le_bytes(unit))).collect();
            let replacements = str::from_utf8(replacements).ok()?.to_owned();
            let are_short = replacements.split('\0').all(|text| text.len() <= MOST_REPLACEMENT_BYTES);
            are_short.then_some(Self { units, replacements })
        };
        parse().ok_or_else(|| error!(BadFile, "the tokenizer's precompiled_charsmap is damaged"))
    }

    /// It ends early on an interrupt.
    pub fn apply(&self, text: &str, out: &mut String) {
        let graphemes = text.graphemes(true).enumerate();
        for (_, grapheme) in graphemes.take_while(|&(step, _)| interrupt::check_at(step).is_ok()) {
            let whole = (grapheme.len() <= MOST_GRAPHEME_BYTES).then(|| self.replacement(grapheme)).flatten();
            if let Some(replacement) = whole {
                out.push_str(replacement);
                continue;
            }
            for character in grapheme.split_inclusive(|_| true) {
                out.push_str(self.replacement(character).unwrap_or(character));
            }
        }
    }

    /// That of the shortest key that `text` starts with.
    fn replacement(&self, text: &str) -> Option<&str> {
        let mut index = self.units.first()?.offset();
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            index ^= usize::from(byte);
            let unit = self.units.get(index).filter(|unit| unit.label() == u32::from(byte))?;
            index ^= unit.offset();
            if unit.ends_a_key() {
                return self.replacements.get(self.units.get(index)?.value()..)?.split('\0').next();
            }
        }
        None
    }
}
