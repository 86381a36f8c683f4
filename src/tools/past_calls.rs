//! Writes a chat's earlier calls into their messages' text, for templates that offer tools and never read `tool_calls`.
//! Those of SmolLM3, Granite 3 and LFM2 would otherwise show the model a result without the call that it answers.

use serde_json::Value;

use crate::text::OwnText;
use crate::text::call_format::{ARGUMENTS, Format, ID, NAME, Syntax};

pub fn are_dropped_by(template: &str, format: &Format) -> bool {
    let can_be_written = matches!(format.syntax, Syntax::Json | Syntax::Keywords) && !format.is_in_channels();
    can_be_written && !template.contains("tool_calls")
}

/// Returns where the format's own parts are in the content. Content that is not text is left for the chat's own checks
/// to refuse.
pub fn move_into_content(message: &mut Value, format: &Format) -> OwnText {
    let mut own = OwnText::new();
    let (Some(calls), Some(mut content)) = (message["tool_calls"].as_array(), super::prompt::text_of(message)) else {
        return own;
    };
    if !content.is_empty() {
        content.push('\n');
    }
    let mut write = |parts: &[&str], call: &Value| {
        for &part in parts {
            match part {
                NAME => content.push_str(call["function"]["name"].as_str().unwrap_or("")),
                ID => content.push_str(call["id"].as_str().unwrap_or("")),
                ARGUMENTS if format.syntax == Syntax::Keywords => {
                    super::keywords::write(&call["function"]["arguments"], write_spaced, &mut content);
                }
                ARGUMENTS => write_spaced(&call["function"]["arguments"], &mut content),
                _ => {
                    own.push(content.len()..content.len() + part.len());
                    content.push_str(part);
                }
            }
        }
    };
    for (index, call) in calls.iter().enumerate() {
        if index == 0 {
            write(&[format.opening], call);
            write(format.first, call);
        } else {
            write(format.between, call);
        }
        write(format.call, call);
    }
    write(format.last, &Value::Null);
    message["content"] = content.into();
    own
}

/// JSON as models write it, with a space after each comma and colon.
fn write_spaced(value: &Value, out: &mut String) {
    let (mut is_in_string, mut is_escaped) = (false, false);
    for character in value.to_string().chars() {
        out.push(character);
        if !is_in_string && matches!(character, ',' | ':') {
            out.push(' ');
        }
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
    }
}
