//! Arguments as a call in Python has them: `name="mill", hours=[2], alone=True`.
//!
//! The models write strings in either kind of quotes, and constants as Python or as JSON spells them. A value whose
//! schema asks for more than a type, a length or a list of strings is written as JSON.

use serde_json::Value;

use super::arguments::{Writer, is_plain, properties, read_json};
use super::reader::Cursor;
use crate::Result;
use crate::lark::Lark;

pub const CONSTANTS: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];
/// Each letter that may follow a backslash between single quotes, and what the two stand for.
const ESCAPES: [(char, char); 6] = [('\\', '\\'), ('\'', '\''), ('"', '"'), ('n', '\n'), ('r', '\r'), ('t', '\t')];

impl Writer<'_> {
    pub(super) fn keywords(&mut self) -> Result<String> {
        self.require_plain_object()?;
        let mut members = Vec::new();
        for (name, schema, is_required) in properties(self.root) {
            members
                .push((format!("{} {}", Lark::literal(&format!("{name}=")), self.python_value(schema)?), is_required));
        }
        let members = self.separated(members, ", ");
        Ok(self.lark.rule(&members))
    }

    fn python_value(&mut self, schema: &Value) -> Result<String> {
        if let Some(list) = self.list(schema, ", ", Self::python_value)? {
            return Ok(list);
        }
        let json = self.json(schema)?;
        let Some(other) = python_spelling(schema) else { return Ok(json) };
        let other = self.lark.terminal(&other);
        Ok(self.lark.rule(&format!("{json} | {other}")))
    }
}

/// The terminal for the values of a simple schema, where Python spells them unlike JSON.
fn python_spelling(schema: &Value) -> Option<String> {
    if is_plain(schema, "boolean", &[]) {
        return Some(Lark::one_of(["True", "False"]));
    }
    if is_plain(schema, "null", &[]) {
        return Some(Lark::literal("None"));
    }
    if is_plain(schema, "string", &["minLength", "maxLength"]) {
        let length = Lark::repeats(schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
        return Some(format!(r#"/'([^'\\]|\\[\\'"nrt]){length}'/"#));
    }
    let texts = schema["enum"].as_array().filter(|_| is_plain(schema, "string", &["enum"]))?;
    let unescaped = texts.iter().filter_map(Value::as_str).filter(|text| !text.contains(['\'', '\\']));
    let quoted: Vec<String> = unescaped.map(|text| format!("'{text}'")).collect();
    (!quoted.is_empty()).then(|| Lark::one_of(quoted.iter().map(String::as_str)))
}

/// Reads up to the call's closing bracket, and gives a JSON object.
pub fn read(cursor: &mut Cursor) -> Option<String> {
    let mut json = String::from("{");
    while !cursor.rest.starts_with(b")") {
        let word = cursor.take_name();
        if word.is_empty() {
            match cursor.rest.first()? {
                b'"' => json += read_json(cursor)?,
                b'\'' => json += &Value::from(read_single_quoted(cursor)?).to_string(),
                _ => json += cursor.take_bytes(1)?,
            }
        } else if cursor.take("=").is_some() {
            json += &format!("\"{word}\": ");
        } else {
            json += CONSTANTS.iter().find(|(python, _)| *python == word).map_or(word, |(_, json)| json);
        }
    }
    Some(json + "}")
}

fn read_single_quoted(cursor: &mut Cursor) -> Option<String> {
    cursor.take("'")?;
    let mut text = String::new();
    loop {
        text += cursor.take_bytes(cursor.rest.iter().position(|byte| b"'\\".contains(byte))?)?;
        if cursor.take("'").is_some() {
            return Some(text);
        }
        let letter = cursor.take_bytes(2)?.chars().last()?;
        text.push(ESCAPES.iter().find(|(known, _)| *known == letter)?.1);
    }
}
