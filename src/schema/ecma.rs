//! Reads a schema's patterns. They are JavaScript's expressions, whose syntax is looser than Rust's and whose `\d`,
//! `\w` and `\b` are ASCII. What only Rust or Python has, such as `(?i)`, keeps its meaning there, as pydantic passes it on.

use std::ops::RangeInclusive;

use fancy_regex::Expr;

use crate::Result;
use crate::error::error;

const WORD: &str = "0-9A-Za-z_";
const SPACE: &str = r"\t-\r \x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}";
const NOT_DIGIT: &str = r"\x{0}-\x{2f}\x{3a}-\x{10ffff}";
const NOT_WORD: &str = r"\x{0}-\x{2f}\x{3a}-\x{40}\x{5b}-\x{5e}\x{60}\x{7b}-\x{10ffff}";
const NOT_SPACE: &str = concat!(
    r"\x{0}-\x{8}\x{e}-\x{1f}\x{21}-\x{9f}\x{a1}-\x{167f}\x{1681}-\x{1fff}\x{200b}-\x{2027}\x{202a}-\x{202e}",
    r"\x{2030}-\x{205e}\x{2060}-\x{2fff}\x{3001}-\x{fefe}\x{ff00}-\x{10ffff}",
);
/// An automaton has a copy of what is repeated for each time, so it cannot take a count much larger than this.
const MAX_UNROLLED_COUNT: u64 = 8;
const NO_CHARACTER: &str = r"[^\s\S]";
const SURROGATES: RangeInclusive<u32> = 0xD800..=0xDFFF;
const HIGH_SURROGATES: RangeInclusive<u32> = 0xD800..=0xDBFF;
const LOW_SURROGATES: RangeInclusive<u32> = 0xDC00..=0xDFFF;

pub fn parse(pattern: &str) -> Result<Expr> {
    let tree = Expr::parse_tree(&translate(pattern, u64::MAX));
    let refuse = |cause| error!(InvalidArgument, "{pattern:.80?} is not a regular expression: {cause}");
    tree.map(|tree| tree.expr).map_err(|cause| match cause {
        // Its position is in the translation.
        fancy_regex::Error::ParseError(_, cause) => refuse(cause.to_string()),
        other => refuse(other.to_string()),
    })
}

/// The same expression for the `fancy-regex` crate to match with.
pub fn for_matching(pattern: &str) -> String {
    translate(pattern, MAX_UNROLLED_COUNT)
}

/// What is repeated more than `max_count` times gets an empty lookahead, for which the crate counts in a loop.
fn translate(pattern: &str, max_count: u64) -> String {
    let mut reader = Reader { rest: pattern };
    let mut result = String::new();
    let dot_is_anything = pattern.contains("(?s");
    // Places in the result.
    let mut open_groups = Vec::new();
    let mut item_start = 0;
    loop {
        let previous_item = std::mem::replace(&mut item_start, result.len());
        if let Some(class) = reader.surrogate_pairs() {
            result += &class;
            continue;
        }
        let Some(character) = reader.next() else { return result };
        match character {
            '\\' if reader.take("b") => result += &format!("(?:(?<=[{WORD}])(?![{WORD}])|(?<![{WORD}])(?=[{WORD}]))"),
            '\\' if reader.take("B") => result += &format!("(?:(?<=[{WORD}])(?=[{WORD}])|(?<![{WORD}])(?![{WORD}]))"),
            '\\' if reader.rest.starts_with(|next| "Azk123456789".contains(next)) => {
                result.extend(['\\'].into_iter().chain(reader.next()));
            }
            '\\' if reader.take("Z") => result.push('$'),
            '\\' => match reader.escape() {
                Item::Character(code) if SURROGATES.contains(&code) => result += NO_CHARACTER,
                Item::Character(code) => result += &spell(code),
                Item::Set(set) => result += &format!("[{set}]"),
            },
            '[' => result += &reader.class(),
            '.' if !dot_is_anything => result += r"[^\n\r\x{2028}\x{2029}]",
            '{' if !reader.is_at_count() => result += r"\{",
            '{' if reader.largest_count() > max_count => {
                result.insert_str(previous_item, "(?:");
                result += "(?=)){";
            }
            '(' => {
                open_groups.push(result.len());
                result.push('(');
            }
            ')' => {
                item_start = open_groups.pop().unwrap_or(item_start);
                result.push(')');
            }
            _ => result.push(character),
        }
    }
}

/// The character that two surrogates stand for.
fn joined(high: u32, low: u32) -> u32 {
    0x10000 + ((high - HIGH_SURROGATES.start()) << 10) + (low - LOW_SURROGATES.start())
}

enum Item {
    Character(u32),
    /// What stands for it within a class. The validator reads patterns as JavaScript's again, so classes cannot nest.
    Set(String),
}

fn spell(code: u32) -> String {
    match char::from_u32(code) {
        Some(plain) if plain.is_ascii_alphanumeric() => plain.into(),
        _ => format!("\\x{{{code:x}}}"),
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    rest: &'a str,
}

impl Reader<'_> {
    fn next(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }

    fn take(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    /// After a `{`, which is otherwise itself.
    fn is_at_count(&self) -> bool {
        let after = self.rest.trim_start_matches(|next: char| next.is_ascii_digit() || next == ',');
        after.starts_with('}') && self.rest.starts_with(|next: char| next.is_ascii_digit() || next == ',')
    }

    /// After the `{` of a count.
    fn largest_count(&self) -> u64 {
        let counts = self.rest.split('}').next().unwrap_or_default().split(',');
        counts.filter_map(|count| count.parse().ok()).max().unwrap_or(0)
    }

    /// `\uXXXX`, or a class of one range of them, if all are among `allowed`.
    fn surrogates(&mut self, allowed: RangeInclusive<u32>) -> Option<RangeInclusive<u32>> {
        let is_class = self.take("[");
        let first = self.take("\\u").then(|| self.hex(4))??;
        let last = if is_class && self.take("-\\u") { self.hex(4)? } else { first };
        let is_closed = !is_class || self.take("]");
        (is_closed && allowed.contains(&first) && allowed.contains(&last) && first <= last).then_some(first..=last)
    }

    /// JavaScript matches a character past U+FFFF, such as an emoji, as a high surrogate and then a low one.
    fn surrogate_pairs(&mut self) -> Option<String> {
        let mut ahead = *self;
        let highs = ahead.surrogates(HIGH_SURROGATES)?;
        let lows = ahead.surrogates(LOW_SURROGATES)?;
        *self = ahead;
        let range = |high| format!("{}-{}", spell(joined(high, *lows.start())), spell(joined(high, *lows.end())));
        Some(format!("[{}]", highs.map(range).collect::<String>()))
    }

    /// A set such as `[:alpha:]`, within a class.
    fn posix_set(&mut self) -> Option<String> {
        let name = self.rest.strip_prefix("[:")?;
        let after = name.trim_start_matches(|next: char| next.is_ascii_lowercase() || next == '^');
        let rest = after.strip_prefix(":]").filter(|_| after.len() < name.len())?;
        let set = self.rest[..self.rest.len() - rest.len()].to_owned();
        self.rest = rest;
        Some(set)
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        let text = self.rest.get(..digits).filter(|text| text.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        let code = u32::from_str_radix(text, 16).ok()?;
        self.rest = &self.rest[digits..];
        Some(code)
    }

    /// What is between `{` and `}`.
    fn braced(&mut self) -> Option<&str> {
        let (inside, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        self.rest = rest;
        Some(inside)
    }

    /// After `\u` or `\x`. Two halves of a surrogate pair are one character.
    fn code(&mut self, digits: usize) -> Option<u32> {
        if let Some(inside) = self.braced() {
            return u32::from_str_radix(inside, 16).ok();
        }
        let high = self.hex(digits)?;
        let mut ahead = *self;
        if HIGH_SURROGATES.contains(&high)
            && ahead.take("\\u")
            && let Some(low) = ahead.hex(4).filter(|low| LOW_SURROGATES.contains(low))
        {
            *self = ahead;
            return Some(joined(high, low));
        }
        Some(high)
    }

    /// After a backslash.
    fn escape(&mut self) -> Item {
        let Some(letter) = self.next() else { return Item::Set("\\".to_owned()) };
        let code = match letter {
            'd' => return Item::Set("0-9".to_owned()),
            'w' => return Item::Set(WORD.to_owned()),
            's' => return Item::Set(SPACE.to_owned()),
            'D' => return Item::Set(NOT_DIGIT.to_owned()),
            'W' => return Item::Set(NOT_WORD.to_owned()),
            'S' => return Item::Set(NOT_SPACE.to_owned()),
            'p' | 'P' => match self.braced() {
                Some(name) => return Item::Set(format!("\\{letter}{{{name}}}")),
                None => None,
            },
            'u' => self.code(4),
            'x' => self.code(2),
            'c' => self.next().map(|control| u32::from(control) % 32),
            '0' => Some(0),
            'b' => Some(8),
            't' => Some(9),
            'n' => Some(10),
            'v' => Some(11),
            'f' => Some(12),
            'r' => Some(13),
            _ => None,
        };
        Item::Character(code.unwrap_or(letter.into()))
    }

    fn item(&mut self) -> Option<Item> {
        if let Some(set) = self.posix_set() {
            return Some(Item::Set(set));
        }
        let character = self.next()?;
        Some(if character == '\\' { self.escape() } else { Item::Character(character.into()) })
    }

    /// After a `[`.
    fn class(&mut self) -> String {
        let is_negated = self.take("^");
        let mut items = String::new();
        while !self.take("]") {
            match self.item() {
                // The parser will say that it is not closed.
                None => return "[".to_owned(),
                Some(Item::Set(set)) => items += &set,
                Some(Item::Character(first)) => items += &self.range(first),
            }
        }
        match (items.is_empty(), is_negated) {
            (true, true) => r"[\s\S]".to_owned(),
            (true, false) => NO_CHARACTER.to_owned(),
            (false, true) => format!("[^{items}]"),
            (false, false) => format!("[{items}]"),
        }
    }

    /// The range that starts with `first`, or that alone. No text holds a surrogate, so they are left out.
    fn range(&mut self, first: u32) -> String {
        let mut last = first;
        let mut ahead = *self;
        if ahead.take("-")
            && !ahead.rest.starts_with(']')
            && let Some(Item::Character(code)) = ahead.item()
        {
            *self = ahead;
            last = code;
        }
        match (SURROGATES.contains(&first), SURROGATES.contains(&last)) {
            (true, true) => String::new(),
            (true, false) => format!("{}-{}", spell(SURROGATES.end() + 1), spell(last)),
            (false, true) => format!("{}-{}", spell(first), spell(SURROGATES.start() - 1)),
            (false, false) if first == last => spell(first),
            (false, false) => format!("{}-{}", spell(first), spell(last)),
        }
    }
}
