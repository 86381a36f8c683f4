//! The ways of writing a call's arguments: their grammars, and how each is read back as JSON.
//!
//! Where a schema asks for more than a family's own syntax can be held to, that value is written as JSON.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::reader::Cursor;
use crate::Result;
use crate::error::ensure;
use crate::lark::Lark;
use crate::text::Text;
use crate::text::call_format::{QUOTE, Syntax, marker};

pub const TAG_START: &str = "<parameter=";
pub const TAG_END: &str = "\n</parameter>\n";
/// The most of a string between tags that has to be on its first line.
const MAX_FIRST_LINE: u64 = 32;
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const ANNOTATIONS: [&str; 7] = ["description", "title", "default", "examples", "$schema", "$comment", "deprecated"];

/// Whether the schema has this type, and no keywords but these.
pub(super) fn is_plain(schema: &Value, kind: &str, keywords: &[&str]) -> bool {
    let is_known =
        |key: &str| key == "type" || [keywords, &ANNOTATIONS, &DEFINITIONS].iter().any(|set| set.contains(&key));
    schema["type"] == kind && schema.as_object().is_some_and(|schema| schema.keys().all(|key| is_known(key)))
}

/// Whether it only lists properties with simple names, and which of them are required.
pub fn is_plain_object(schema: &Value) -> bool {
    let Some(properties) = schema["properties"].as_object() else { return false };
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
    is_plain(schema, "object", &["properties", "required", "additionalProperties"])
        && properties.keys().all(|name| !name.is_empty() && name.bytes().all(super::is_name_byte))
        && schema["required"].as_array().is_none_or(|required| required.iter().all(is_listed))
}

/// Each property's name and schema, and whether it is required.
pub(super) fn properties(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties.map(|(name, schema)| (&name[..], schema, required.iter().any(|other| other == name))).collect()
}

/// The terminal for a string that needs no quoting to be held to its schema.
fn bare_string(schema: &Value) -> Option<String> {
    if is_plain(schema, "string", &["minLength", "maxLength"]) {
        let (least, most) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
        return Some(format!("/(?s:.{})/", Lark::repeats(least, most)));
    }
    let texts = schema["enum"].as_array().filter(|texts| !texts.is_empty() && is_plain(schema, "string", &["enum"]))?;
    let ends_early = |text: &str| format!("{text}\n").contains(TAG_END);
    let texts: Option<Vec<_>> = texts.iter().map(|text| text.as_str().filter(|text| !ends_early(text))).collect();
    texts.map(Lark::one_of)
}

/// As [`bare_string`], but one that cannot hold [`TAG_END`]. Its lexeme would run over a tag that comes before the least
/// length, so no line may end there: leaving out only the tag, by an intersection, exhausts the lexer.
fn tagged_string(schema: &Value) -> Option<String> {
    let string = bare_string(schema)?;
    let Some(least @ 1..) = schema["minLength"].as_u64() else { return Some(string) };
    let most = schema["maxLength"].as_u64();
    (least <= most.unwrap_or(u64::MAX).min(MAX_FIRST_LINE))
        .then(|| format!("/[^\\n]{{{least}}}(?s:.{})/", Lark::repeats(0, most.map(|most| most - least))))
}

pub(super) struct Writer<'a> {
    pub root: &'a Value,
    quote: Option<u32>,
    pub lark: &'a mut Lark,
}

impl Writer<'_> {
    /// A part of the schema on its own, with the definitions that it may refer to.
    pub(super) fn json(&mut self, schema: &Value) -> Result<String> {
        let (mut whole, spelled) = (schema.clone(), schema.to_string());
        let count = |start: &str| spelled.matches(&format!("\"$ref\":\"{start}")).count();
        if count("") > 0 && !std::ptr::eq(schema, self.root) {
            let are_definitions = count("") == count("#/$defs/") + count("#/definitions/");
            ensure!(are_definitions, Unsupported, "for this model, a $ref must point into $defs or definitions");
            for key in DEFINITIONS.into_iter().filter(|key| !self.root[key].is_null()) {
                whole[key] = self.root[key].clone();
            }
        }
        self.lark.json(&whole)
    }

    pub(super) fn require_plain_object(&self) -> Result<()> {
        ensure!(
            is_plain_object(self.root),
            Unsupported,
            "for this model, parameters may only list properties with simple names, and which are required"
        );
        Ok(())
    }

    fn tags(&mut self) -> Result<String> {
        self.require_plain_object()?;
        let mut items = vec![Lark::NOTHING.to_owned()];
        for (name, schema, is_required) in properties(self.root) {
            let value = match tagged_string(schema) {
                Some(string) => self.lark.until(&string, TAG_END),
                None => format!("{} {}", self.json(schema)?, Lark::literal(TAG_END)),
            };
            let start = Lark::literal(&format!("{TAG_START}{name}>\n"));
            items.push(format!("({start} {value}){}", if is_required { "" } else { "?" }));
        }
        Ok(self.lark.rule(&items.join(" ")))
    }

    fn bare_keys(&mut self, schema: &Value) -> Result<String> {
        if let Some((string, quote)) = bare_string(schema).zip(self.quote.map(Lark::token)) {
            let string = self.lark.terminal(&string);
            return Ok(self.lark.rule(&format!("{quote} {string} {quote}")));
        }
        if let Some(list) = self.list(schema, ",", Self::bare_keys)? {
            return Ok(list);
        }
        if !is_plain_object(schema) {
            return self.json(schema);
        }
        let mut properties = properties(schema);
        properties.sort_by_key(|(name, ..)| name.to_lowercase());
        let mut members = Vec::new();
        for (name, schema, is_required) in properties {
            members.push((format!("{} {}", Lark::literal(&format!("{name}:")), self.bare_keys(schema)?), is_required));
        }
        let members = self.separated(members, ",");
        Ok(self.lark.rule(&format!(r#""{{" {members} "}}""#)))
    }

    /// The rule for a list in square brackets, if the schema says no more than what its items are and how many.
    pub(super) fn list(
        &mut self,
        schema: &Value,
        separator: &str,
        item: fn(&mut Self, &Value) -> Result<String>,
    ) -> Result<Option<String>> {
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let has_room = most.is_none_or(|most| most > least.max(1));
        if !(is_plain(schema, "array", &["items", "minItems", "maxItems"]) && schema["items"].is_object() && has_room) {
            return Ok(None);
        }
        let (item, separator) = (item(self, &schema["items"])?, Lark::literal(separator));
        let more = Lark::repeats(least.max(1) - 1, most.map(|most| most - 1));
        let optional = if least > 0 { "" } else { "?" };
        Ok(Some(self.lark.rule(&format!(r#""[" ({item} ({separator} {item}){more}){optional} "]""#))))
    }

    /// The members in their order, each with whether it is required, and a separator between those that are present.
    pub(super) fn separated(&mut self, members: Vec<(String, bool)>, separator: &str) -> String {
        // The members from one on: when none has been written yet, and when each needs a separator.
        let (mut first, mut later) = (Lark::NOTHING.to_owned(), Lark::NOTHING.to_owned());
        for (member, is_required) in members.into_iter().rev() {
            let present = format!("{member} {later}");
            let or_absent = |rest: &str| if is_required { String::new() } else { format!("| {rest}") };
            first = self.lark.rule(&format!("{present} {}", or_absent(&first)));
            later = self.lark.rule(&format!("{} {present} {}", Lark::literal(separator), or_absent(&later)));
        }
        first
    }
}

impl Syntax {
    /// The words that it puts around arguments.
    pub fn wording(self) -> &'static [&'static str] {
        if self == Self::Tags { &[TAG_START, TAG_END] } else { &[] }
    }

    /// Returns the name of the rule.
    pub fn grammar(self, schema: &Value, text: &Text, lark: &mut Lark) -> Result<String> {
        let mut writer = Writer { root: schema, quote: marker(text, QUOTE), lark };
        match self {
            Self::Json => writer.json(schema),
            Self::Tags => writer.tags(),
            Self::BareKeys => writer.bare_keys(schema),
            Self::Keywords => writer.keywords(),
        }
    }

    /// `None` if they are cut short.
    pub fn read(self, schema: &Value, cursor: &mut Cursor) -> Option<String> {
        match self {
            Self::Json => read_json(cursor).map(str::to_owned),
            Self::Tags => read_tags(schema["properties"].as_object()?, cursor),
            Self::BareKeys => read_bare_keys(cursor),
            Self::Keywords => super::keywords::read(cursor),
        }
    }
}

/// As it was written, so that no number loses a digit.
pub(super) fn read_json<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    let mut values = serde_json::Deserializer::from_slice(cursor.rest).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    cursor.take_bytes(values.byte_offset())
}

fn read_tags(properties: &Map<String, Value>, cursor: &mut Cursor) -> Option<String> {
    let mut members = Vec::new();
    while cursor.take(TAG_START).is_some() {
        let (name, value) = (cursor.take_until(">\n")?, cursor.take_until(TAG_END)?);
        let is_bare = tagged_string(properties.get(name)?).is_some();
        members.push(format!("\"{name}\": {}", if is_bare { Value::from(value).to_string() } else { value.into() }));
    }
    Some(format!("{{{}}}", members.join(", ")))
}

fn read_bare_keys(cursor: &mut Cursor) -> Option<String> {
    let (mut json, mut depth) = (String::new(), 0usize);
    while depth > 0 || json.is_empty() {
        let word = cursor.take_name();
        if !word.is_empty() {
            json += &if cursor.rest.starts_with(b":") { format!("\"{word}\"") } else { word.to_owned() };
        } else if cursor.take(QUOTE).is_some() {
            json += &Value::from(cursor.take_until(QUOTE)?).to_string();
        } else if cursor.rest.starts_with(b"\"") {
            json += read_json(cursor)?;
        } else {
            let symbol = cursor.take_bytes(1)?;
            depth = (depth + usize::from("{[".contains(symbol))).checked_sub(usize::from("}]".contains(symbol)))?;
            json += symbol;
        }
    }
    Some(json)
}
