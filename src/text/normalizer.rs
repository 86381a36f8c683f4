//! What an encoder's tokenizer does to a text before it cuts it into words.
//!
//! Each step gives what the `tokenizers` library gives, since that is what the models were trained and are judged with.

use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::CharacterMap;
use crate::interrupt;

pub enum Normalizer {
    /// Drops control characters, and makes all white space a plain space.
    Clean,
    /// Makes each Chinese character a word.
    SeparateChinese,
    StripAccents,
    Lowercase,
    /// SentencePiece's own table, which is usually a variant of NFKC.
    Map(CharacterMap),
    /// Puts one character in the place of each run of two or more spaces.
    CollapseSpaces(char),
    TrimStart,
    TrimEnd,
}

impl Normalizer {
    /// BERT's steps, of which an uncased model has the last two.
    pub fn bert(lowercases: bool, strips_accents: Option<bool>) -> Vec<Self> {
        let mut steps = vec![Self::Clean, Self::SeparateChinese];
        if strips_accents.unwrap_or(lowercases) {
            steps.push(Self::StripAccents);
        }
        if lowercases {
            steps.push(Self::Lowercase);
        }
        steps
    }

    /// It ends early on an interrupt.
    pub fn apply(&self, text: &str) -> String {
        let characters = interrupt::chars(text);
        let mut out = String::with_capacity(text.len());
        match self {
            Self::Clean => {
                let kept = characters.filter(|&character| !is_control(character));
                out.extend(kept.map(|character| if character.is_whitespace() { ' ' } else { character }));
            }
            Self::SeparateChinese => {
                for character in characters {
                    if is_chinese(character) { out.extend([' ', character, ' ']) } else { out.push(character) }
                }
            }
            Self::StripAccents if text.is_ascii() => out.push_str(text),
            Self::StripAccents => out.extend(characters.nfd().filter(|character| !character.is_mark_nonspacing())),
            Self::Lowercase => out.extend(characters.flat_map(char::to_lowercase)),
            Self::Map(map) => map.apply(text, &mut out),
            Self::CollapseSpaces(replacement) => {
                let mut characters = characters.peekable();
                while let Some(character) = characters.next() {
                    let starts_run = character == ' ' && characters.peek() == Some(&' ');
                    while starts_run && characters.next_if_eq(&' ').is_some() {}
                    out.push(if starts_run { *replacement } else { character });
                }
            }
            Self::TrimStart => out.push_str(text.trim_start()),
            Self::TrimEnd => out.push_str(text.trim_end()),
        }
        out
    }
}

fn is_control(character: char) -> bool {
    match character {
        '\t' | '\n' | '\r' | ' '..='~' => false,
        char::REPLACEMENT_CHARACTER => true,
        _ => character.is_other(),
    }
}

/// The blocks of CJK ideographs, as `tokenizers` has them: it leaves out U+2B820 to U+2B91F.
fn is_chinese(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4DBF
            | 0x4E00..=0x9FFF
            | 0xF900..=0xFAFF
            | 0x20000..=0x2A6DF
            | 0x2A700..=0x2B81F
            | 0x2B920..=0x2CEAF
            | 0x2F800..=0x2FA1F
    )
}
