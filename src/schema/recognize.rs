//! Tells a schema from what is often passed in its place. The standard ignores keys that it does not know, so nearly
//! any object is a schema that allows everything, and the mistake would go unnoticed.

use serde_json::{Map, Value, json};

use super::normalize::is_constraining;
use crate::Result;
use crate::error::{ensure, error};

const ANNOTATIONS: [&str; 14] = [
    "$anchor",
    "$comment",
    "id",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "nullable",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
];
/// Only a schema has these.
const SIGNS: [&str; 4] = ["$schema", "$id", "$defs", "definitions"];
/// The keys of what OpenAI's interfaces put around a schema.
const WRAPPER_KEYS: [&str; 6] = ["type", "name", "description", "strict", "schema", "json_schema"];

/// The schema that `value` is, or that it holds as `{name, strict, schema}` does.
pub fn recognize(value: &Value) -> Result<&Value> {
    let members = match value {
        Value::Bool(_) => return Ok(value),
        Value::Object(members) => members,
        _ => return Err(error!(InvalidArgument, "a schema must be an object")),
    };
    if let Some(inner) = wrapped(members) {
        return recognize(inner);
    }
    refuse_library_object(members)?;
    // A struct's zero value may have a field that is named as a keyword is.
    let is_zero = |value: &Value| [Value::Null, json!(""), json!(0), json!(false), json!([])].contains(value);
    let is_zero_struct = members.len() > 1 && members.values().all(is_zero);
    let has_sign = !is_zero_struct && members.keys().any(|key| is_constraining(key) || SIGNS.contains(&key.as_str()));
    let is_known =
        |key: &str| ANNOTATIONS.contains(&key) || key.starts_with("x-") || is_constraining(key) || SIGNS.contains(&key);
    let stray =
        members.iter().find(|(key, value)| !is_known(key) || (is_zero_struct && *value == "" && *key != "const"));
    match stray.map(|(key, _)| key) {
        Some(key) if !has_sign => Err(error!(
            InvalidArgument,
            "it is not a JSON Schema: it has {key:.80?}, and no keyword such as \"type\" or \"properties\""
        )),
        _ => Ok(value),
    }
}

fn wrapped(members: &Map<String, Value>) -> Option<&Value> {
    let is_wrapper = members.keys().all(|key| WRAPPER_KEYS.contains(&key.as_str()))
        && members.get("type").is_none_or(|kind| kind == "json_schema" || kind == "json_object");
    let inner = members.get("schema").or(members.get("json_schema"));
    inner.filter(|inner| is_wrapper && inner.is_object())
}

/// The objects of zod and its kin have a `type`, so once they are written as JSON they pass for schemas.
pub fn refuse_library_object(members: &Map<String, Value>) -> Result<()> {
    let has_type = |key: &str, name: &str| members.get(key).is_some_and(|inner| inner[name].is_string());
    let is_zod = has_type("def", "type") || has_type("_def", "type") || has_type("_def", "typeName");
    ensure!(
        !is_zod && !has_type("~standard", "vendor"),
        InvalidArgument,
        "it is an object of a library such as zod, not a JSON Schema; convert it, as z.toJSONSchema does"
    );
    Ok(())
}
