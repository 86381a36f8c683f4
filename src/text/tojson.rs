//! The `tojson` filter of chat templates, which writes what Python's `json.dumps` writes.

use std::io::{self, Write};

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::chat::{ESCAPE, MARK};
use super::template::BoundedOutput;

const MAX_DEPTH: usize = 100;
const MAX_INDENT: usize = 64;

pub(super) fn filter(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|spaces| spaces.min(MAX_INDENT));
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let mut writer = Writer {
        out: BoundedOutput(Vec::new()),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        separators,
    };
    options.assert_all_used()?;
    let text = writer.value(value, 0).and_then(|()| String::from_utf8(writer.out.0).map_err(io::Error::other));
    text.map_err(|cause| Error::new(ErrorKind::InvalidOperation, format!("tojson: {cause}")))
}

struct Writer {
    out: BoundedOutput,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    /// Between items, and between a key and its value.
    separators: [String; 2],
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> io::Result<()> {
        match value.kind() {
            ValueKind::None => write!(self.out, "null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true()),
            ValueKind::Number => write!(self.out, "{value}"),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => self.collection(value, depth),
            kind => Err(io::Error::other(format!("cannot write {kind} at depth {depth}"))),
        }
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> io::Result<()> {
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(collection.try_iter().map_err(io::Error::other)?);
        if is_map && self.sort_keys {
            items = Box::new(items.collect::<std::collections::BTreeSet<_>>().into_iter());
        }
        self.out.write_all(if is_map { b"{" } else { b"[" })?;
        let mut is_empty = true;
        for mut item in items {
            if !std::mem::take(&mut is_empty) {
                self.out.write_all(self.separators[0].as_bytes())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.out.write_all(self.separators[1].as_bytes())?;
                item = collection.get_item(&item).map_err(io::Error::other)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.out.write_all(if is_map { b"}" } else { b"]" })
    }

    fn new_line(&mut self, depth: usize) -> io::Result<()> {
        self.indent.map_or(Ok(()), |spaces| write!(self.out, "\n{:1$}", "", spaces * depth))
    }

    fn string(&mut self, text: &str) -> io::Result<()> {
        let quoted = serde_json::to_string(text)?;
        if !self.ensure_ascii {
            return self.out.write_all(quoted.as_bytes());
        }
        for character in quoted.chars() {
            if matches!(character, ' '..='~' | MARK | ESCAPE) {
                write!(self.out, "{character}")?;
            } else {
                for unit in character.encode_utf16(&mut [0; 2]).iter() {
                    write!(self.out, "\\u{unit:04x}")?;
                }
            }
        }
        Ok(())
    }
}
