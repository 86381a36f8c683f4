//! JSON from outside, read as its writer meant it.
//!
//! Godot and Lua write 3 as `3.0`. Lua and PHP cannot tell an empty list from an empty object. JavaScript, Java and C#
//! cut strings in the middle of a character, and Windows begins a file with a byte order mark. Parsing mends the text.
//! Numbers and empty tables are mended where their type is known, by [`Lenient`] and by the functions in `untyped`.
//!
//! Parsed, a value takes up to 150 times the room of its text, so values are counted first.

mod typed;
mod untyped;

use std::borrow::Cow;
use std::io::BufReader;

use serde::de::{DeserializeOwned, Error as _};
use serde_json::{Map, Value};
pub use typed::Lenient;
pub(crate) use untyped::{mend_integers, mend_message, mend_schema, mend_tools};

use crate::headroom::claim;
use crate::interrupt::{self, Interrupt};
use crate::{Error, Result, byte_order_mark};

const MAX_VALUES: usize = 1 << 20;
/// Text that takes about a millisecond to parse.
const QUICK_BYTES: usize = 32 << 10;
/// The most that a parsed value takes: a list starts with room for four, and holds three times its items as it grows.
const VALUE_BYTES: usize = 4 * size_of::<Value>() + 32;

/// What is in some JSON text. Whether the text is valid is left to the parser.
#[derive(Default)]
struct Counts {
    values: usize,
    objects: usize,
}

impl Counts {
    /// Refuses text with too many values.
    fn of(text: &[u8]) -> serde_json::Result<Self> {
        let mut counts = Self::default();
        let mut in_string = false;
        let mut bytes = text.iter();
        while let Some(&byte) = bytes.next() {
            interrupt::check_at(bytes.len()).map_err(serde_json::Error::custom)?;
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => _ = bytes.next(),
                b',' | b'[' | b'{' if !in_string => {
                    counts.values += 1;
                    counts.objects += usize::from(byte == b'{');
                }
                _ => {}
            }
        }
        if counts.values > MAX_VALUES {
            let message = format!("it has {} JSON values; the limit is {MAX_VALUES}", counts.values);
            return Err(serde_json::Error::custom(message));
        }
        Ok(counts)
    }
}

/// Refuses text with too many values.
pub fn check_size(text: &[u8]) -> serde_json::Result<()> {
    if text.len() <= MAX_VALUES { Ok(()) } else { Counts::of(text).map(drop) }
}

/// Parses text that has not too many values.
pub fn parse<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> serde_json::Result<T> {
    check_size(text.as_ref())?;
    deserialize(text.as_ref())
}

/// [`parse`], if there is also RAM for the result. `purpose` completes "there is no RAM for", and `refuse` makes the
/// error for text that is not valid or has too many values.
pub(crate) fn read<T: DeserializeOwned>(
    text: impl AsRef<[u8]>,
    purpose: &str,
    refuse: impl Fn(serde_json::Error) -> Error,
) -> Result<T> {
    let text = text.as_ref();
    let counts = Counts::of(text).map_err(&refuse)?;
    // A string with escapes is built in a buffer that doubles, and then copied, perhaps from a mended copy of the
    // text. An object also has keys and an index.
    let _room = claim(4 * text.len() + VALUE_BYTES * (counts.values + counts.objects), purpose)?;
    deserialize(text).map_err(refuse)
}

fn deserialize<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<T> {
    let text = byte_order_mark::strip_from_bytes(text);
    let text = &*mend_surrogates(text).map_err(serde_json::Error::custom)?;
    // Parsing from a reader is slower, but can be interrupted.
    if text.len() > QUICK_BYTES && Interrupt::current().is_some() {
        return serde_json::from_reader(BufReader::new(interrupt::Reader(text)));
    }
    serde_json::from_slice(text)
}

/// Puts U+FFFD in the place of each escape that is half of a surrogate pair. No byte moves, so errors keep their place.
fn mend_surrogates(text: &[u8]) -> Result<Cow<'_, [u8]>> {
    const REPLACEMENT: &[u8] = br"\uFFFD";
    const ESCAPE_BYTES: usize = REPLACEMENT.len();
    let unit_at = |at: usize| {
        let digits = text.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = Cow::Borrowed(text);
    let mut at = 0;
    for step in 0.. {
        interrupt::check_at(step)?;
        let Some(&byte) = text.get(at) else { break };
        if byte != b'\\' {
            at += 1;
            continue;
        }
        at += match unit_at(at) {
            Some(0xD800..=0xDBFF) if matches!(unit_at(at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE_BYTES,
            Some(0xD800..=0xDFFF) => {
                mended.to_mut()[at..at + ESCAPE_BYTES].copy_from_slice(REPLACEMENT);
                ESCAPE_BYTES
            }
            // What is escaped may itself be a backslash.
            _ => 2,
        };
    }
    Ok(mended)
}

fn mend_integer(value: &mut Value) {
    let Some(float) = value.as_f64().filter(|float| value.is_f64() && float.fract() == 0.0) else { return };
    // The cast saturates, far beyond the 64 bits that a number may have.
    if let Some(integer) = serde_json::Number::from_i128(float as i128) {
        *value = integer.into();
    }
}

pub(crate) fn mend_list(value: &mut Value) {
    if value.as_object().is_some_and(Map::is_empty) {
        *value = Value::Array(Vec::new());
    }
}

fn mend_object(value: &mut Value) {
    if value.as_array().is_some_and(Vec::is_empty) {
        *value = Value::Object(Map::new());
    }
}
