//! Mends the values that have no Rust type: schemas, tools, messages and template variables.
//!
//! A template prints what it is given, so `1.0` stays as it is wherever a fraction may have been meant.

use serde_json::Value;

use super::{mend_integer, mend_list, mend_object};

/// Mends the keywords of a JSON Schema whose type is known, at any depth.
pub fn mend_schema(schema: &mut Value) {
    if let Value::Array(schemas) = schema {
        for schema in schemas {
            mend_schema(schema);
        }
        return;
    }
    let Value::Object(keywords) = schema else { return };
    let types = keywords.get("type").map_or(&[][..], one_or_many);
    let is_integer = types.contains(&"integer".into()) && !types.contains(&"number".into());
    for (keyword, value) in keywords {
        match keyword.as_str() {
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" | "minContains"
            | "maxContains" => mend_integer(value),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" | "const" | "default"
            | "enum" | "examples"
                if is_integer =>
            {
                mend_integers(value);
            }
            "required" => mend_list(value),
            "properties" | "patternProperties" | "$defs" | "definitions" | "dependentSchemas" => {
                mend_object(value);
                for member in value.as_object_mut().into_iter().flat_map(|members| members.values_mut()) {
                    mend_object(member);
                    mend_schema(member);
                }
            }
            "additionalProperties"
            | "unevaluatedProperties"
            | "propertyNames"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains"
            | "not"
            | "if"
            | "then"
            | "else" => {
                mend_object(value);
                mend_schema(value);
            }
            "items" | "prefixItems" | "allOf" | "anyOf" | "oneOf" => mend_schema(value),
            _ => {}
        }
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Mends a list of tools in the OpenAI shape.
pub fn mend_tools(tools: &mut Value) {
    mend_list(tools);
    for tool in tools.as_array_mut().into_iter().flatten() {
        if let Some(parameters) = tool.pointer_mut("/function/parameters") {
            mend_object(parameters);
            mend_schema(parameters);
        }
    }
}

/// Mends a message in the OpenAI shape.
pub fn mend_message(message: &mut Value) {
    let Some(calls) = message.get_mut("tool_calls") else { return };
    mend_list(calls);
    for call in calls.as_array_mut().into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments") {
            mend_object(arguments);
        }
    }
}

/// Makes an integer of every whole number. This suits a template's variables, whose numbers count things.
pub fn mend_integers(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                mend_integers(item);
            }
        }
        Value::Object(members) => {
            for member in members.values_mut() {
                mend_integers(member);
            }
        }
        _ => mend_integer(value),
    }
}
