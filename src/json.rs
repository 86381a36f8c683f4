//! JSON from outside. Parsed, a value takes up to 150 times the room of its text, so values are counted first.

use serde::de::{DeserializeOwned, Error};

pub(crate) const MAX_VALUES: usize = 1 << 20;

/// Refuses text with too many values. Whether it is valid JSON is left to the parser.
pub fn check_size(text: &[u8]) -> serde_json::Result<()> {
    if text.len() <= MAX_VALUES {
        return Ok(());
    }
    let (mut values, mut in_string, mut bytes) = (0, false, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => values += 1,
            _ => {}
        }
    }
    if values > MAX_VALUES {
        return Err(Error::custom(format_args!("it has {values} JSON values; the limit is {MAX_VALUES}")));
    }
    Ok(())
}

pub fn parse<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> serde_json::Result<T> {
    check_size(text.as_ref())?;
    serde_json::from_slice(text.as_ref())
}
