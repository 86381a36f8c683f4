//! Editors on Windows begin a text file with a byte order mark, which is no part of its text.

const MARK: &str = "\u{FEFF}";

pub fn strip(text: &str) -> &str {
    text.trim_start_matches(MARK)
}

/// For bytes that are not yet known to be UTF-8. It takes off one mark at most.
pub fn strip_from_bytes(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(MARK.as_bytes()).unwrap_or(bytes)
}
