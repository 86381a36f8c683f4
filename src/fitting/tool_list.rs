//! Repairs of how the model is told of its tools.

use serde_json::{Value, json};

use super::message::{Message, Role};
use crate::text::call_format::Format;
use crate::tools::example_call;

/// Adds what OpenAI's shape lets a tool leave out, and some templates fail without.
pub fn complete(tool: &mut Value) {
    let function = &mut tool["function"];
    fill(function, "description", json!(""));
    fill(function, "parameters", json!({}));
    let parameters = &mut function["parameters"];
    fill(parameters, "type", json!("object"));
    fill(parameters, "properties", json!({}));
    let properties = parameters.get_mut("properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
        fill(property, "description", json!(""));
    }
}

fn fill(object: &mut Value, name: &str, default: Value) {
    if object.is_object() && object[name].is_null() {
        object[name] = default;
    }
}

/// For a template that knows no tools, or cannot show these: the first message begins by describing them. Not every
/// template takes a system message, so none is added.
pub fn describe(tools: &[Value], format: &Format, messages: &mut Vec<Message>) {
    let functions: Vec<_> = tools.iter().map(|tool| tool["function"].to_string()).collect();
    let functions = functions.join("\n");
    let call = example_call(format);
    let mut description = Message::new(Role::User, "");
    description.push_own(&format!("You can call these functions:\n{functions}\n\nTo call one, reply with:\n{call}"));
    if messages.first().is_some_and(|first| first.role.is_system() || first.role == Role::User) {
        description.role = messages[0].role;
        description.join(messages.remove(0));
    }
    messages.insert(0, description);
}
