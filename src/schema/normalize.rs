//! Rewrites a schema of any draft in the spelling of draft 2020-12, so that the grammar and the validator read it alike.
//!
//! The result has no annotations and no ids, and each `$ref` is `#/$defs/N` or names another document. Real schemas mix
//! drafts, so a keyword counts whichever draft is declared, wherever that cannot be misread.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use super::recognize::refuse_library_object;
use super::references::{DynamicScope, References, Target};
use super::{ecma, grammar, pointer_to};
use crate::error::{ensure, error};
use crate::{Error, Result, interrupt};

/// A part that is referred to is copied, and so may be a part of it.
const MAX_PARTS: usize = 200_000;
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// What a keyword's value is.
#[derive(Clone, Copy)]
enum Kind {
    Schema,
    Schemas,
    NamedSchemas,
    Count,
    Number,
    Names,
    /// It has a rule of its own.
    Special,
}

fn kind_of(keyword: &str) -> Option<Kind> {
    Some(match keyword {
        "not"
        | "if"
        | "then"
        | "else"
        | "contains"
        | "propertyNames"
        | "additionalProperties"
        | "unevaluatedItems"
        | "unevaluatedProperties" => Kind::Schema,
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Kind::Schemas,
        "properties" | "patternProperties" => Kind::NamedSchemas,
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minContains" | "maxContains" | "minProperties"
        | "maxProperties" => Kind::Count,
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Kind::Number,
        "required" => Kind::Names,
        "type" | "enum" | "const" | "pattern" | "format" | "uniqueItems" | "items" | "additionalItems"
        | "dependencies" | "dependentRequired" | "dependentSchemas" | "$ref" | "$dynamicRef" | "$recursiveRef" => {
            Kind::Special
        }
        _ => return None,
    })
}

pub fn is_constraining(keyword: &str) -> bool {
    kind_of(keyword).is_some()
}

/// The schema in one spelling. Errors name the place of what is not valid in it.
pub fn normalize(schema: &Value) -> Result<Value> {
    normalize_with(schema, &|_| ())
}

/// `finish` may change each part that is an object, after the parts within it.
pub(super) fn normalize_with(schema: &Value, finish: &dyn Fn(&mut Map<String, Value>)) -> Result<Value> {
    let declared = schema["$schema"].as_str().unwrap_or_default();
    let mut normalizer = Normalizer {
        references: References::new(schema),
        is_draft_3: declared.contains("draft-03"),
        ignores_siblings_of_ref: declared.contains("draft-0"),
        numbers: HashMap::new(),
        waiting: VecDeque::new(),
        parts: 0,
        finish,
    };
    let mut root = normalizer.schema(schema, "", &DynamicScope::new())?;
    let mut definitions = Map::new();
    while let Some(Definition { place, scope }) = normalizer.waiting.pop_front() {
        let part = schema.pointer(&place).expect("a reference was found there");
        definitions.insert(definitions.len().to_string(), normalizer.schema(part, &place, &scope)?);
    }
    if !definitions.is_empty() {
        root["$defs"] = definitions.into();
    }
    Ok(root)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Definition {
    place: String,
    scope: DynamicScope,
}

struct Normalizer<'a> {
    references: References<'a>,
    is_draft_3: bool,
    ignores_siblings_of_ref: bool,
    numbers: HashMap<Definition, usize>,
    /// Those that have a number and have not been rewritten, in the order of their numbers.
    waiting: VecDeque<Definition>,
    parts: usize,
    finish: &'a dyn Fn(&mut Map<String, Value>),
}

/// One object of the schema while it is rewritten.
struct Part<'a> {
    source: &'a Value,
    place: &'a str,
    scope: DynamicScope,
    result: Map<String, Value>,
}

impl Part<'_> {
    fn set(&mut self, keyword: &str, value: impl Into<Value>) {
        self.result.insert(keyword.to_owned(), value.into());
    }

    /// For what has no keyword of its own left.
    fn also(&mut self, schema: Value) {
        let all = self.result.entry("allOf").or_insert_with(|| json!([]));
        all.as_array_mut().expect("allOf is a list").push(schema);
    }
}

fn at(place: &str, error: Error) -> Error {
    if place.is_empty() { error } else { error.within(format_args!("at {place:.200}")) }
}

fn expected(place: &str, what: &str, value: &Value) -> Error {
    at(place, error!(InvalidArgument, "expected {what}, not {:.80}", value.to_string()))
}

impl Normalizer<'_> {
    fn schema(&mut self, source: &Value, place: &str, scope: &DynamicScope) -> Result<Value> {
        interrupt::check()?;
        let members = match source {
            Value::Bool(_) => return Ok(source.clone()),
            Value::Object(members) => members,
            _ => return Err(expected(place, "a schema, which is an object", source)),
        };
        refuse_library_object(members).map_err(|error| at(place, error))?;
        let mut part = Part { source, place, scope: self.references.enter(place, scope), result: Map::new() };
        self.parts += 1 + part.scope.len() + source["enum"].as_array().map_or(0, Vec::len);
        ensure!(self.parts <= MAX_PARTS, InvalidArgument, "its references make more than {MAX_PARTS} parts");

        let is_only_ref = self.ignores_siblings_of_ref && source["$ref"].is_string();
        for (keyword, value) in members {
            // Structs that are written as JSON have null for what they leave out.
            let is_absent = value.is_null() && keyword != "const";
            if !is_absent && (!is_only_ref || keyword == "$ref") {
                self.keyword(&mut part, keyword, value)?;
            }
        }
        require_flagged_properties(&mut part);
        drop_contradicted_time_format(&mut part)?;
        (self.finish)(&mut part.result);
        Ok(part.result.into())
    }

    fn keyword(&mut self, part: &mut Part, keyword: &str, value: &Value) -> Result<()> {
        let place = &pointer_to(part.place, keyword);
        match kind_of(keyword) {
            Some(Kind::Schema) => part.set(keyword, self.schema(value, place, &part.scope)?),
            Some(Kind::Schemas) => {
                let schemas = self.schemas(value, place, &part.scope)?;
                if keyword == "allOf" {
                    for schema in schemas {
                        part.also(schema);
                    }
                } else if !schemas.is_empty() {
                    part.set(keyword, schemas);
                } else if keyword != "prefixItems" {
                    part.also(false.into());
                }
            }
            Some(Kind::NamedSchemas) => {
                let mut schemas = Map::new();
                for (name, schema) in members_of(value, place)? {
                    if keyword == "patternProperties" {
                        ecma::parse(name).map_err(|error| at(place, error))?;
                    }
                    schemas.insert(name.clone(), self.schema(schema, &pointer_to(place, name), &part.scope)?);
                }
                part.set(keyword, schemas);
            }
            Some(Kind::Count) => {
                let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
                part.set(keyword, count.ok_or_else(|| expected(place, "a count", value))? as u64);
            }
            Some(Kind::Number) => number(part, keyword, value, place)?,
            // Draft 3 has it in the property's own schema.
            Some(Kind::Names) if value.is_boolean() => {}
            Some(Kind::Names) => part.set(keyword, names(value, place)?),
            Some(Kind::Special) => self.special(part, keyword, value, place)?,
            None if self.is_draft_3 => self.keyword_of_draft_3(part, keyword, value, place)?,
            None => {}
        }
        Ok(())
    }

    fn schemas(&mut self, value: &Value, place: &str, scope: &DynamicScope) -> Result<Vec<Value>> {
        let items = value.as_array().ok_or_else(|| expected(place, "a list of schemas", value))?;
        items.iter().enumerate().map(|(index, item)| self.schema(item, &format!("{place}/{index}"), scope)).collect()
    }

    fn special(&mut self, part: &mut Part, keyword: &str, value: &Value, place: &str) -> Result<()> {
        let text = || value.as_str().ok_or_else(|| expected(place, "a string", value));
        match keyword {
            "type" => match self.types(value, place, &part.scope)? {
                Value::Object(types) if types.contains_key("type") => part.result.extend(types),
                other => part.also(other),
            },
            "const" => part.set(keyword, value.clone()),
            "enum" => part.set(keyword, value.as_array().ok_or_else(|| expected(place, "a list", value))?.clone()),
            "format" => part.set(keyword, text()?),
            "pattern" => {
                ecma::parse(text()?).map_err(|error| at(place, error))?;
                part.set(keyword, text()?);
            }
            "uniqueItems" => part.set(keyword, value.as_bool().ok_or_else(|| expected(place, "true or false", value))?),
            "items" if value.is_array() => {
                let schemas = self.schemas(value, place, &part.scope)?;
                if !schemas.is_empty() {
                    part.set("prefixItems", schemas);
                }
            }
            "additionalItems" if !part.source["items"].is_array() => {}
            "items" | "additionalItems" => part.set("items", self.schema(value, place, &part.scope)?),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                for (name, needed) in members_of(value, place)? {
                    let place = &pointer_to(place, name);
                    part.also(match needed {
                        Value::String(_) => json!({"dependentRequired": {name: [needed]}}),
                        Value::Array(_) => json!({"dependentRequired": {name: names(needed, place)?}}),
                        _ => json!({"dependentSchemas": {name: self.schema(needed, place, &part.scope)?}}),
                    });
                }
            }
            _ => self.reference(part, text()?, keyword != "$ref")?,
        }
        Ok(())
    }

    fn reference(&mut self, part: &mut Part, reference: &str, is_dynamic: bool) -> Result<()> {
        let target = if is_dynamic {
            self.references.find_dynamic(reference, part.place, &part.scope)
        } else {
            self.references.find(reference, part.place)
        };
        let rewritten = match target {
            Target::Here(place) => {
                let definition = Definition { place, scope: part.scope.clone() };
                let next = self.numbers.len();
                let number = *self.numbers.entry(definition.clone()).or_insert(next);
                if number == next {
                    self.waiting.push_back(definition);
                }
                format!("#/$defs/{number}")
            }
            Target::External => reference.to_owned(),
            Target::Missing => {
                return Err(at(
                    part.place,
                    error!(InvalidArgument, "$ref names {reference:.200?}, which is not there"),
                ));
            }
        };
        if part.result.contains_key("$ref") {
            let mut second = Map::from_iter([("$ref".to_owned(), rewritten.into())]);
            (self.finish)(&mut second);
            part.also(second.into());
        } else {
            part.set("$ref", rewritten);
        }
        Ok(())
    }

    /// A schema for one type or a list of them. Draft 3 has the type `any`, and schemas among the types.
    fn types(&mut self, value: &Value, place: &str, scope: &DynamicScope) -> Result<Value> {
        let mut names = Vec::new();
        let mut options = Vec::new();
        for (index, item) in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().enumerate() {
            // Gemini's schemas have them in capitals.
            match item.as_str().map(str::to_ascii_lowercase) {
                Some(name) if name == "any" => return Ok(true.into()),
                Some(name) if names.contains(&name) => {}
                Some(name) if TYPES.contains(&name.as_str()) => names.push(name),
                None if self.is_draft_3 => options.push(self.schema(item, &format!("{place}/{index}"), scope)?),
                _ => return Err(expected(place, &format!("one of {}", TYPES.join(", ")), item)),
            }
        }
        let named = match &names[..] {
            [] => false.into(),
            [name] => json!({"type": name}),
            _ => json!({"type": names}),
        };
        if options.is_empty() {
            return Ok(named);
        }
        options.push(named);
        Ok(json!({"anyOf": options}))
    }

    fn keyword_of_draft_3(&mut self, part: &mut Part, keyword: &str, value: &Value, place: &str) -> Result<()> {
        match keyword {
            "divisibleBy" => number(part, "multipleOf", value, place)?,
            "disallow" => part.also(json!({"not": self.types(value, place, &part.scope)?})),
            "extends" if value.is_array() => part.also(json!({"allOf": self.schemas(value, place, &part.scope)?})),
            "extends" => part.also(self.schema(value, place, &part.scope)?),
            _ => {}
        }
        Ok(())
    }
}

fn members_of<'a>(value: &'a Value, place: &str) -> Result<Vec<(&'a String, &'a Value)>> {
    match value {
        Value::Object(members) => Ok(members.iter().collect()),
        // As PHP and Lua write an empty object.
        Value::Array(items) if items.is_empty() => Ok(Vec::new()),
        _ => Err(expected(place, "an object", value)),
    }
}

/// Without repeats.
fn names(value: &Value, place: &str) -> Result<Vec<Value>> {
    let names = value.as_array().filter(|names| names.iter().all(Value::is_string));
    let names = names.ok_or_else(|| expected(place, "a list of names", value))?;
    let mut seen = std::collections::HashSet::new();
    Ok(names.iter().filter(|name| seen.insert(name.as_str())).cloned().collect())
}

fn number(part: &mut Part, keyword: &str, value: &Value, place: &str) -> Result<()> {
    let inclusive = match keyword {
        "exclusiveMinimum" => Some(&part.source["minimum"]),
        "exclusiveMaximum" => Some(&part.source["maximum"]),
        _ => None,
    };
    match (value, inclusive) {
        // Draft 4 has a flag beside the bound.
        (Value::Bool(true), Some(bound @ Value::Number(_))) => part.set(keyword, bound.clone()),
        (Value::Bool(_), Some(_)) => {}
        (Value::Number(step), _) if keyword == "multipleOf" && step.as_f64() <= Some(0.0) => {
            return Err(expected(place, "a number above 0", value));
        }
        (Value::Number(_), _) => part.set(keyword, value.clone()),
        _ => return Err(expected(place, "a number", value)),
    }
    Ok(())
}

/// Draft 3's `"required": true`.
fn require_flagged_properties(part: &mut Part) {
    let properties = part.source["properties"].as_object().filter(|_| part.result.contains_key("properties"));
    for (name, _) in properties.into_iter().flatten().filter(|(_, schema)| schema["required"] == true) {
        let required = part.result.entry("required").or_insert_with(|| json!([]));
        let required = required.as_array_mut().expect("required is a list");
        if !required.iter().any(|other| other == name) {
            required.push(name.as_str().into());
        }
    }
}

/// zod gives times that have no zone a pattern that says so, and also a format that demands one. It means the pattern.
fn drop_contradicted_time_format(part: &mut Part) -> Result<()> {
    let text = |keyword: &str| part.result.get(keyword).and_then(Value::as_str);
    if let (Some(format @ ("date" | "time" | "date-time")), Some(pattern)) = (text("format"), text("pattern"))
        && grammar::contradict(format, pattern)?
    {
        part.result.shift_remove("format");
    }
    Ok(())
}
