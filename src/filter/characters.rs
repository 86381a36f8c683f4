//! What the filter knows about characters: how they are read from bytes, which count as the same, and where words end.

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

/// How a reply's bytes are turned into characters. A phrase may be in neither reading.
#[derive(Clone, Copy)]
pub enum Reading {
    Plain,
    /// With escapes undone, as a host sees a string of JSON, or of a call in Python's syntax, once it is parsed.
    Json,
}

pub enum Read {
    Character {
        character: char,
        bytes: usize,
    },
    /// The bytes end here, or within a character that later bytes may finish.
    Nothing,
}

impl Reading {
    /// The first character. Bytes that are not UTF-8 give U+FFFD, as they do in a reply's text.
    pub fn first(self, bytes: &[u8], is_final: bool) -> Read {
        let read = match (self, bytes) {
            (_, []) => return Read::Nothing,
            (Self::Json, [b'\\', ..]) => first_escape(bytes),
            (_, &[byte @ ..0x80, ..]) => Read::Character { character: byte.into(), bytes: 1 },
            _ => first_multibyte(bytes),
        };
        match read {
            Read::Nothing if is_final => Read::Character { character: char::REPLACEMENT_CHARACTER, bytes: 1 },
            read => read,
        }
    }
}

fn first_multibyte(bytes: &[u8]) -> Read {
    let bytes = &bytes[..bytes.len().min(4)];
    let chunk = bytes.utf8_chunks().next().expect("there are bytes");
    if let Some(character) = chunk.valid().chars().next() {
        return Read::Character { character, bytes: character.len_utf8() };
    }
    match str::from_utf8(bytes).err().and_then(|error| error.error_len()) {
        Some(bytes) => Read::Character { character: char::REPLACEMENT_CHARACTER, bytes },
        None => Read::Nothing,
    }
}

/// A backslash that starts no escape stands for itself.
fn first_escape(bytes: &[u8]) -> Read {
    let character = match bytes.get(1) {
        None => return Read::Nothing,
        Some(b'u') => return first_unicode_escape(bytes),
        Some(b'b') => '\u{8}',
        Some(b'f') => '\u{c}',
        Some(b'n') => '\n',
        Some(b'r') => '\r',
        Some(b't') => '\t',
        Some(&byte @ (b'"' | b'\'' | b'\\' | b'/')) => byte.into(),
        Some(_) => return Read::Character { character: '\\', bytes: 1 },
    };
    Read::Character { character, bytes: 2 }
}

/// `\uXXXX`, or two of them for a character past U+FFFF.
fn first_unicode_escape(bytes: &[u8]) -> Read {
    const ESCAPE_BYTES: usize = 6;
    let unit = |escape: &[u8]| {
        let digits = escape.strip_prefix(b"\\u").filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut units = bytes.chunks_exact(ESCAPE_BYTES).map_while(unit).peekable();
    let escapes = match units.peek() {
        Some(0xD800..0xDC00) => 2,
        _ => 1,
    };
    if bytes.len() < escapes * ESCAPE_BYTES {
        return Read::Nothing;
    }
    match char::decode_utf16(units).next() {
        Some(Ok(character)) => Read::Character { character, bytes: escapes * ESCAPE_BYTES },
        Some(Err(_)) => Read::Character { character: char::REPLACEMENT_CHARACTER, bytes: ESCAPE_BYTES },
        None => Read::Character { character: '\\', bytes: 1 },
    }
}

/// Gives the bytes that a character is compared by. They are the same for all of its cases and forms: `ß` and `SS`,
/// `é` and `e` with an accent, and wide, narrow and styled letters.
pub fn fold(character: char, mut emit: impl FnMut(u8)) {
    match character {
        _ if character.is_ascii() => emit(character.to_ascii_lowercase() as u8),
        // Turkish pairs it with `i`, where Unicode's general rule adds a second dot.
        'İ' => emit(b'i'),
        '‘' | '’' | 'ʼ' => emit(b'\''),
        '‐' | '‑' => emit(b'-'),
        _ => decompose_compatible(character, |part| {
            // Only the upper case joins `ς` with `σ`, and `ß` with `ss`.
            for folded in part.to_lowercase().flat_map(char::to_uppercase).flat_map(char::to_lowercase) {
                for byte in folded.encode_utf8(&mut [0; 4]).bytes() {
                    emit(byte);
                }
            }
        }),
    }
}

/// Soft hyphens, joiners, direction marks, variation selectors and the byte order mark. They do not break up a phrase.
pub fn is_invisible(character: char) -> bool {
    matches!(
        character,
        '\u{AD}'
            | '\u{200B}'..='\u{200F}'
            | '\u{202A}'..='\u{202E}'
            | '\u{2060}'..='\u{2069}'
            | '\u{FE00}'..='\u{FE0F}'
            | '\u{FEFF}'
    )
}

/// Whether it belongs to a script that puts no spaces between its words.
fn is_unspaced(character: char) -> bool {
    matches!(
        character,
        // Thai, Lao, Tibetan and Myanmar; Khmer.
        '\u{E00}'..='\u{109F}' | '\u{1780}'..='\u{17FF}'
        // Han, kana and Bopomofo.
            | '\u{2E80}'..='\u{312F}' | '\u{31A0}'..='\u{9FFF}' | '\u{F900}'..='\u{FAFF}'
            | '\u{FF66}'..='\u{FF9F}' | '\u{20000}'..='\u{3FFFF}'
    )
}

/// An accent or a vowel sign, which is part of the character before it.
fn is_mark(character: char) -> bool {
    !character.is_ascii() && is_combining_mark(character) && !is_invisible(character)
}

/// Whether it makes one word with a neighbour of which the same is true.
pub fn joins_words(character: char) -> bool {
    (character.is_alphanumeric() || is_mark(character)) && !is_unspaced(character)
}

/// Whether a phrase may start or end between these two.
pub fn is_boundary(before: char, after: char) -> bool {
    !(is_mark(after) || (joins_words(before) && joins_words(after)))
}
