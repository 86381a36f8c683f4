//! Converts between Godot's values and JSON.

use anyhow::{Result, bail, ensure};
use godot::prelude::*;
use serde_json::{Map, Value};

/// Also what ends a list that contains itself.
const MAX_DEPTH: usize = 64;

pub fn to_json(value: &Variant) -> Result<Value> {
    to_json_at(value, 0)
}

pub fn to_object(dictionary: &VarDictionary) -> Result<Map<String, Value>> {
    to_object_at(dictionary.iter_shared(), 0)
}

fn to_json_at(value: &Variant, depth: usize) -> Result<Value> {
    ensure!(depth < MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
    Ok(match value.get_type() {
        VariantType::NIL => Value::Null,
        VariantType::BOOL => value.to::<bool>().into(),
        VariantType::INT => value.to::<i64>().into(),
        // JSON has no infinity, and `-INF` is how a script bans a token.
        VariantType::FLOAT => value.to::<f64>().clamp(f64::MIN, f64::MAX).into(),
        VariantType::STRING | VariantType::STRING_NAME => value.to_string().into(),
        VariantType::DICTIONARY => to_object_at(value.to::<AnyDictionary>().iter_shared(), depth + 1)?.into(),
        VariantType::ARRAY => {
            value.to::<AnyArray>().iter_shared().map(|item| to_json_at(&item, depth + 1)).collect::<Result<_>>()?
        }
        VariantType::PACKED_STRING_ARRAY => to_strings(&value.to()).into(),
        VariantType::PACKED_INT32_ARRAY => value.to::<PackedInt32Array>().as_slice().into(),
        VariantType::PACKED_INT64_ARRAY => value.to::<PackedInt64Array>().as_slice().into(),
        _ => bail!("{value} is not text, a number, a bool, an Array or a Dictionary"),
    })
}

fn to_object_at(members: impl Iterator<Item = (Variant, Variant)>, depth: usize) -> Result<Map<String, Value>> {
    members.map(|(name, member)| Ok((name.to_string(), to_json_at(&member, depth)?))).collect()
}

pub fn to_strings(texts: &PackedStringArray) -> Vec<String> {
    texts.as_slice().iter().map(GString::to_string).collect()
}

pub fn to_variant(value: &Value) -> Variant {
    match value {
        Value::Null => Variant::nil(),
        Value::Bool(flag) => flag.to_variant(),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => integer.to_variant(),
            None => number.as_f64().unwrap_or(f64::NAN).to_variant(),
        },
        Value::String(text) => text.to_variant(),
        Value::Array(items) => items.iter().map(to_variant).collect::<VarArray>().to_variant(),
        Value::Object(_) => to_dictionary(value).to_variant(),
    }
}

/// Empty unless the value is an object.
pub fn to_dictionary(object: &Value) -> VarDictionary {
    let mut dictionary = VarDictionary::new();
    for (name, member) in object.as_object().into_iter().flatten() {
        dictionary.set(name.as_str(), &to_variant(member));
    }
    dictionary
}
