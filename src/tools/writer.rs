//! Writes calls as a model of each family would, for templates that do not.

use serde_json::{Value, json};

use crate::text::call_format::{ARGUMENTS, Format, ID, NAME, QUOTE, REST_OF_HEADER, Syntax};
use crate::text::call_format::{TAG_END, TAG_NAME_END, TAG_START, python_constant};

/// A piece of a call's text.
pub enum Part<'a> {
    /// The format's own words, whose markers are meant.
    Own(&'a str),
    /// From the chat.
    Given(&'a str),
}

type Output<'a> = dyn FnMut(Part) + 'a;

/// `calls` are in the OpenAI shape, with their arguments parsed.
pub fn write_calls(calls: &[Value], format: &Format, out: &mut Output) {
    for (index, call) in calls.iter().enumerate() {
        let before = match (index, format.between) {
            (0, _) => [&[format.opening], format.first].concat(),
            (_, []) => vec!["\n", format.opening],
            (_, between) => between.to_vec(),
        };
        for &part in before.iter().chain(format.call) {
            match part {
                NAME => out(Part::Given(call["function"]["name"].as_str().unwrap_or(""))),
                ID => out(Part::Given(call["id"].as_str().unwrap_or(""))),
                ARGUMENTS => write_arguments(&call["function"]["arguments"], format.syntax, out),
                REST_OF_HEADER => out(Part::Given(" ")),
                "" => {}
                _ => out(Part::Own(part)),
            }
        }
    }
    for part in format.last {
        out(Part::Own(part));
    }
}

/// Shows a model how to call.
pub fn example_call(format: &Format) -> String {
    let arguments = if format.syntax == Syntax::Json { json!("{...}") } else { json!({"KEY": "VALUE"}) };
    let call = json!({"id": "ID", "function": {"name": "NAME", "arguments": arguments}});
    let mut example = String::new();
    write_calls(&[call], format, &mut |(Part::Own(words) | Part::Given(words))| example.push_str(words));
    example
}

fn write_arguments(arguments: &Value, syntax: Syntax, out: &mut Output) {
    let Some(members) = arguments.as_object() else { return out(Part::Given(&unquoted(arguments))) };
    match syntax {
        Syntax::Json => out(Part::Given(&spaced(arguments))),
        Syntax::BareKeys => write_bare_keys(arguments, out),
        Syntax::Tags => {
            for (name, value) in members {
                out(Part::Given(&format!("{TAG_START}{name}{TAG_NAME_END}{}{TAG_END}", unquoted(value))));
            }
        }
        Syntax::Keywords => {
            let keyword = |(name, value): (&String, &Value)| {
                format!("{name}={}", python_constant(value).map_or_else(|| spaced(value), str::to_owned))
            };
            out(Part::Given(&members.iter().map(keyword).collect::<Vec<_>>().join(", ")));
        }
    }
}

fn write_bare_keys(value: &Value, out: &mut Output) {
    let comma = |index| if index == 0 { "" } else { "," };
    match value {
        Value::String(text) => {
            out(Part::Own(QUOTE));
            out(Part::Given(text));
            out(Part::Own(QUOTE));
        }
        Value::Array(items) => {
            out(Part::Given("["));
            for (index, item) in items.iter().enumerate() {
                out(Part::Given(comma(index)));
                write_bare_keys(item, out);
            }
            out(Part::Given("]"));
        }
        Value::Object(members) => {
            out(Part::Given("{"));
            for (index, (name, member)) in members.iter().enumerate() {
                out(Part::Given(&format!("{}{name}:", comma(index))));
                write_bare_keys(member, out);
            }
            out(Part::Given("}"));
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => out(Part::Given(&value.to_string())),
    }
}

fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| spaced(value), str::to_owned)
}

/// JSON as models write it, with a space after each comma and colon.
fn spaced(value: &Value) -> String {
    let mut json = String::new();
    let mut is_in_string = false;
    let mut is_escaped = false;
    for character in value.to_string().chars() {
        json.push(character);
        if !is_in_string && matches!(character, ',' | ':') {
            json.push(' ');
        }
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
    }
    json
}
