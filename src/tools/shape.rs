//! Reads a schema as a list of simple alternatives, which each family's syntax can then spell in its own way.

use serde_json::{Map, Value, json};

/// The most schemas that one value's references and combinations may lead to. References may form a circle.
const MAX_VISITS: usize = 256;
const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const COMBINATIONS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
const STRING_KEYWORDS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const LIST_KEYWORDS: [&str; 4] = ["items", "prefixItems", "minItems", "maxItems"];
const OBJECT_KEYWORDS: [&str; 3] = ["properties", "required", "additionalProperties"];
/// These leave a value to llguidance's own compiler. Any keyword that is not named in this file is an annotation.
const OTHER_KEYWORDS: [&str; 15] = [
    "additionalItems",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "patternProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
    "$dynamicRef",
];

type Keywords = Map<String, Value>;

/// One alternative. The schemas of its parts have not been read yet, since they may lead back to it.
pub enum Shape {
    /// Neither a list nor an object.
    Constant(Value),
    /// With its schema, as is the next.
    String(Value),
    Number(Value),
    List(List),
    Object(Object),
    /// A schema that can only be held to as JSON.
    Json(Value),
}

pub struct List {
    pub first_items: Vec<Value>,
    pub other_items: Value,
    pub least: u64,
    pub most: Option<u64>,
}

pub struct Object {
    pub members: Vec<Member>,
    /// The schema of members with other names, if there may be any.
    pub others: Option<Value>,
}

pub struct Member {
    pub name: String,
    pub schema: Value,
    pub is_required: bool,
}

/// Empty if no value fits. References lead into `root`.
pub fn shapes(schema: &Value, root: &Value) -> Vec<Shape> {
    let mut shapes = Vec::new();
    match (Flattener { root, visits: 0 }).flatten(schema) {
        Some(alternatives) => alternatives.iter().for_each(|keywords| add_shapes(keywords, &mut shapes)),
        None => shapes.push(Shape::Json(schema.clone())),
    }
    shapes
}

/// The lists of arguments that a tool takes, for a syntax in which they cannot be JSON. What these do not say is left
/// to the check of the finished call.
pub fn argument_lists(root: &Value) -> Vec<Object> {
    let list = |shape| match shape {
        Shape::Object(object) => Some(object),
        Shape::Json(Value::Object(keywords)) => Some(object(&keywords)),
        _ => None,
    };
    shapes(root, root).into_iter().filter_map(list).collect()
}

struct Flattener<'a> {
    root: &'a Value,
    visits: usize,
}

impl Flattener<'_> {
    /// Alternatives without references or combinations. `None` if there are too many, or their keywords clash.
    fn flatten(&mut self, schema: &Value) -> Option<Vec<Keywords>> {
        self.visits += 1;
        let keywords = match schema {
            Value::Bool(true) => return Some(vec![Keywords::new()]),
            Value::Bool(false) => return Some(Vec::new()),
            Value::Object(keywords) if self.visits <= MAX_VISITS => keywords,
            _ => return None,
        };
        let own = keywords.iter().filter(|(name, _)| validates(name) && !COMBINATIONS.contains(&&name[..]));
        let mut alternatives = vec![own.map(|(name, value)| (name.clone(), value.clone())).collect()];
        if let Some(reference) = keywords.get("$ref") {
            let target = self.root.pointer(reference.as_str()?.strip_prefix('#')?)?;
            alternatives = each_with_each(&alternatives, &self.flatten(target)?)?;
        }
        for part in keywords.get("allOf").map_or(Some(&Vec::new()), Value::as_array)? {
            alternatives = each_with_each(&alternatives, &self.flatten(part)?)?;
        }
        for options in ["anyOf", "oneOf"].into_iter().filter_map(|name| keywords.get(name)) {
            let options: Option<Vec<_>> = options.as_array()?.iter().map(|option| self.flatten(option)).collect();
            alternatives = each_with_each(&alternatives, &options?.concat())?;
        }
        Some(alternatives)
    }
}

fn validates(keyword: &str) -> bool {
    let groups: [&[&str]; 6] = [
        &["type", "enum", "const"],
        &STRING_KEYWORDS,
        &NUMBER_KEYWORDS,
        &LIST_KEYWORDS,
        &OBJECT_KEYWORDS,
        &OTHER_KEYWORDS,
    ];
    groups.iter().any(|group| group.contains(&keyword))
}

fn each_with_each(left: &[Keywords], right: &[Keywords]) -> Option<Vec<Keywords>> {
    if left.len() * right.len() > MAX_VISITS {
        return None;
    }
    left.iter().flat_map(|left| right.iter().map(|right| merge(left, right))).collect()
}

fn merge(left: &Keywords, right: &Keywords) -> Option<Keywords> {
    // Each of these speaks of what the other keyword does not list, so it must stay with its own list.
    for (listed, others) in [("properties", "additionalProperties"), ("prefixItems", "items")] {
        let lists_more = |one: &Keywords, other: &Keywords| {
            one.contains_key(listed) && other.contains_key(others) && one.get(listed) != other.get(listed)
        };
        if lists_more(left, right) || lists_more(right, left) {
            return None;
        }
    }
    let mut merged = left.clone();
    for (name, value) in right {
        let own = merged.entry(name).or_insert_with(|| value.clone());
        match &name[..] {
            _ if own == value => {}
            "type" => *own = common_types(own, value),
            "required" => own.as_array_mut()?.extend_from_slice(value.as_array()?),
            "properties" => {
                for (name, schema) in value.as_object()? {
                    let known = own.as_object_mut()?.entry(name).or_insert_with(|| schema.clone());
                    if known != schema {
                        *known = json!({"allOf": [known, schema]});
                    }
                }
            }
            _ => return None,
        }
    }
    Some(merged)
}

fn names_type(types: &Value, name: &str) -> bool {
    types.is_null() || types == name || types.as_array().is_some_and(|types| types.iter().any(|listed| listed == name))
}

fn allows_type(types: &Value, name: &str) -> bool {
    names_type(types, name) || (name == "integer" && names_type(types, "number"))
}

fn common_types(left: &Value, right: &Value) -> Value {
    TYPES.into_iter().chain(["integer"]).filter(|name| allows_type(left, name) && allows_type(right, name)).collect()
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn add_shapes(keywords: &Keywords, shapes: &mut Vec<Shape>) {
    let listed = keywords.get("enum").and_then(Value::as_array);
    let constants = keywords.get("const").map(std::slice::from_ref).or(listed.map(Vec::as_slice));
    let has_any = |names: &[&str]| names.iter().any(|name| keywords.contains_key(*name));
    let looks_deeper =
        has_any(&["pattern", "multipleOf", "items", "prefixItems", "properties", "additionalProperties"]);
    match constants {
        _ if has_any(&OTHER_KEYWORDS) => shapes.push(Shape::Json(keywords.clone().into())),
        Some(_) if looks_deeper => shapes.push(Shape::Json(keywords.clone().into())),
        Some(constants) => {
            let mut types = Vec::new();
            add_types(keywords, &mut types);
            let is_listed = |value| !has_any(&["const"]) || listed.is_none_or(|listed| listed.contains(value));
            let fitting =
                constants.iter().filter(|value| is_listed(value) && types.iter().any(|of| of.may_hold(value)));
            shapes.extend(fitting.map(constant));
        }
        None => add_types(keywords, shapes),
    }
}

/// One shape for each type that the keywords allow.
fn add_types(keywords: &Keywords, shapes: &mut Vec<Shape>) {
    let get = |name: &str| keywords.get(name).unwrap_or(&Value::Null);
    let has = |name| names_type(get("type"), name);
    let has_room = |least, most| get(least).as_f64().zip(get(most).as_f64()).is_none_or(|(least, most)| least <= most);
    let only = |kind: &str, names: &[&str]| {
        let given = names.iter().filter_map(|&name| Some((name, keywords.get(name)?.clone())));
        Value::from_iter(given.chain([("type", kind.into())]))
    };
    if has("string") && has_room("minLength", "maxLength") {
        shapes.push(Shape::String(only("string", &STRING_KEYWORDS)));
    }
    if (has("number") || has("integer")) && has_room("minimum", "maximum") {
        shapes.push(Shape::Number(only(if has("number") { "number" } else { "integer" }, &NUMBER_KEYWORDS)));
    }
    if has("boolean") {
        shapes.extend([true, false].map(|flag| Shape::Constant(flag.into())));
    }
    if has("null") {
        shapes.push(Shape::Constant(Value::Null));
    }
    if has("array") && get("items").is_array() {
        shapes.push(Shape::Json(only("array", &LIST_KEYWORDS)));
    } else if has("array") {
        shapes.push(Shape::List(List {
            first_items: get("prefixItems").as_array().cloned().unwrap_or_default(),
            other_items: keywords.get("items").cloned().unwrap_or(true.into()),
            least: get("minItems").as_u64().unwrap_or(0),
            most: get("maxItems").as_u64(),
        }));
    }
    if has("object") {
        shapes.push(Shape::Object(object(keywords)));
    }
}

/// A function has no use for arguments that it does not list, so an object that lists some has no others unless it
/// says so.
fn object(keywords: &Keywords) -> Object {
    let listed = keywords.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    let additional = keywords.get("additionalProperties").cloned();
    let others = additional.clone().or(listed.is_empty().then_some(true.into())).filter(|others| *others != false);
    let mut members: Vec<Member> =
        listed.into_iter().map(|(name, schema)| Member { name, schema, is_required: false }).collect();
    for name in keywords.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
        match members.iter_mut().find(|member| member.name == name) {
            Some(member) => member.is_required = true,
            None => {
                let schema = additional.clone().unwrap_or(true.into());
                members.push(Member { name: name.to_owned(), schema, is_required: true });
            }
        }
    }
    Object { members, others }
}

fn constant(value: &Value) -> Shape {
    let exactly = |value: &Value| json!({"const": value});
    match value {
        Value::Array(items) => Shape::List(List {
            first_items: items.iter().map(exactly).collect(),
            other_items: false.into(),
            least: items.len() as u64,
            most: None,
        }),
        Value::Object(members) => {
            let member =
                |(name, value): (&String, _)| Member { name: name.clone(), schema: exactly(value), is_required: true };
            Shape::Object(Object { members: members.iter().map(member).collect(), others: None })
        }
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => Shape::Constant(value.clone()),
    }
}

impl Shape {
    pub fn is_string(&self) -> bool {
        matches!(self, Self::String(_) | Self::Constant(Value::String(_)))
    }

    /// Whether the value fits, as far as can be seen without looking into its parts.
    pub fn may_hold(&self, value: &Value) -> bool {
        match self {
            Self::Constant(constant) => constant == value,
            Self::String(schema) => {
                let lengths =
                    schema["minLength"].as_u64().unwrap_or(0)..=schema["maxLength"].as_u64().unwrap_or(u64::MAX);
                value.as_str().is_some_and(|text| lengths.contains(&(text.chars().count() as u64)))
            }
            Self::Number(schema) => {
                let keeps = |bound: &str, holds: fn(&f64, &f64) -> bool| {
                    value.as_f64().zip(schema[bound].as_f64()).is_none_or(|(number, bound)| holds(&number, &bound))
                };
                allows_type(&schema["type"], type_of(value))
                    && keeps("minimum", f64::ge)
                    && keeps("maximum", f64::le)
                    && keeps("exclusiveMinimum", f64::gt)
                    && keeps("exclusiveMaximum", f64::lt)
            }
            Self::List(list) => {
                let lengths = list.least..=list.most.unwrap_or(u64::MAX);
                value.as_array().is_some_and(|items| lengths.contains(&(items.len() as u64)))
            }
            Self::Object(object) => {
                let mut required = object.members.iter().filter(|member| member.is_required);
                value.is_object() && required.all(|member| value.get(&member.name).is_some())
            }
            Self::Json(schema) => allows_type(&schema["type"], type_of(value)),
        }
    }
}
