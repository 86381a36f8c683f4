//! A normalized schema as conditions, one for about each keyword, and what it means not to meet one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Number, Value};

use crate::lark::Count;

/// A set of JSON's kinds of value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const TRUE: Self = Self(2);
    pub const FALSE: Self = Self(4);
    pub const INTEGER: Self = Self(8);
    /// A number that is no integer.
    pub const FRACTION: Self = Self(16);
    pub const STRING: Self = Self(32);
    pub const ARRAY: Self = Self(64);
    pub const OBJECT: Self = Self(128);
    pub const CONSTANT: Self = Self::NULL.or(Self::TRUE).or(Self::FALSE);
    pub const NUMBER: Self = Self::INTEGER.or(Self::FRACTION);
    pub const ALL: Self = Self(u8::MAX);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn has_any(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(true) => Self::TRUE,
            Value::Bool(false) => Self::FALSE,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Of the keyword `type`.
    fn named(names: &Value) -> Self {
        match names.as_str() {
            Some("null") => Self::NULL,
            Some("boolean") => Self::TRUE.or(Self::FALSE),
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
            Some("string") => Self::STRING,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => list(names).iter().map(Self::named).fold(Self::NONE, Self::or),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(usize);

pub const ANYTHING: Id = Id(0);
pub const NOTHING: Id = Id(1);
/// What a grammar cannot follow. Any value may meet it, and any may fail to.
const UNKNOWN: Id = Id(2);

#[derive(Clone)]
pub struct Bound {
    pub value: Number,
    pub is_exclusive: bool,
}

impl Bound {
    fn opposite(&self) -> Self {
        Self { value: self.value.clone(), is_exclusive: !self.is_exclusive }
    }
}

#[derive(Default)]
pub struct Members {
    /// In the schema's order.
    pub names: Vec<String>,
    pub named: HashMap<String, Id>,
    pub patterns: Vec<(String, Id)>,
    /// For a member that has none of these names and matches no pattern.
    pub others: Option<Id>,
}

/// As in a schema, a condition on one kind of value is met by all values of other kinds.
pub enum Condition {
    Unknown,
    All(Vec<Id>),
    Any(Vec<Id>),
    ExactlyOne(Vec<Id>),
    Not(Id),
    Types(Types),
    Values(Vec<Value>),
    NotValues(Vec<Value>),
    Minimum(Bound),
    Maximum(Bound),
    MultipleOf(Number),
    Length(Count),
    Pattern(String),
    NotPattern(String),
    Format(String),
    ItemCount(Count),
    Items { first: Vec<Id>, rest: Id },
    Unique,
    Contains { item: Id, least: u64 },
    MemberCount(Count),
    Members(Members),
    Required(Vec<String>),
    Names(Id),
}

pub struct Conditions<'a> {
    root: &'a Value,
    all: Vec<Arc<Condition>>,
    /// By their `$ref`.
    definitions: HashMap<&'a str, Id>,
    unread: Vec<(Id, &'a Value)>,
    opposites: HashMap<Id, Id>,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn names(value: &Value) -> Vec<String> {
    list(value).iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

impl<'a> Conditions<'a> {
    /// Also returns the condition that is the whole schema.
    pub fn read(root: &'a Value) -> (Self, Id) {
        let all = [Condition::All(Vec::new()), Condition::Types(Types::NONE), Condition::Unknown].map(Arc::new).into();
        let mut conditions =
            Self { root, all, definitions: HashMap::new(), unread: Vec::new(), opposites: HashMap::new() };
        let whole = conditions.schema(root);
        while let Some((Id(index), definition)) = conditions.unread.pop() {
            conditions.all[index] = Arc::new(Condition::All(vec![conditions.schema(definition)]));
        }
        (conditions, whole)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, Id(index): Id) -> Arc<Condition> {
        self.all[index].clone()
    }

    fn add(&mut self, condition: Condition) -> Id {
        self.all.push(Arc::new(condition));
        Id(self.all.len() - 1)
    }

    fn all_of(&mut self, mut parts: Vec<Id>) -> Id {
        parts.retain(|&part| part != ANYTHING);
        match parts[..] {
            [] => ANYTHING,
            [only] => only,
            _ => self.add(Condition::All(parts)),
        }
    }

    fn any_of(&mut self, mut options: Vec<Id>) -> Id {
        options.retain(|&option| option != NOTHING);
        match options[..] {
            _ if options.contains(&ANYTHING) => ANYTHING,
            [] => NOTHING,
            [only] => only,
            _ => self.add(Condition::Any(options)),
        }
    }

    /// What only this value meets, said part by part.
    pub fn exactly(&mut self, value: &Value) -> Id {
        let parts = match value {
            Value::Array(items) => [
                Condition::ItemCount(Count::at_least(items.len() as u64)),
                Condition::Items { first: items.iter().map(|item| self.exactly(item)).collect(), rest: NOTHING },
            ],
            Value::Object(members) => {
                let names: Vec<String> = members.keys().cloned().collect();
                let named = members.iter().map(|(name, member)| (name.clone(), self.exactly(member))).collect();
                [
                    Condition::Required(names.clone()),
                    Condition::Members(Members { names, named, patterns: Vec::new(), others: Some(NOTHING) }),
                ]
            }
            _ => return self.add(Condition::Values(vec![value.clone()])),
        };
        let parts = parts.map(|part| self.of_type(Types::of(value), part));
        self.all_of(parts.into())
    }

    /// A keyword that is absent is null, and allows anything.
    fn schema(&mut self, schema: &'a Value) -> Id {
        if schema == false {
            return NOTHING;
        }
        let mut parts = Vec::new();
        // Keywords that work together make one condition, where the leading one stands: properties keep that order.
        for (keyword, value) in members(schema) {
            parts.push(self.keyword(schema, keyword, value));
        }
        self.all_of(parts)
    }

    fn schemas(&mut self, schemas: &'a Value) -> Vec<Id> {
        list(schemas).iter().map(|schema| self.schema(schema)).collect()
    }

    fn keyword(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Id {
        let leads = |group: &[&str]| group.iter().find(|other| schema.get(other).is_some()) == Some(&keyword);
        let count = value.as_u64().unwrap_or_default();
        let text = || value.as_str().unwrap_or_default().to_owned();
        let number = || value.as_number().cloned().unwrap_or(0.into());
        let bound = || Bound { value: number(), is_exclusive: keyword.starts_with("exclusive") };
        let condition = match keyword {
            "$ref" => return self.reference(value.as_str().unwrap_or_default()),
            "allOf" => Condition::All(self.schemas(value)),
            "anyOf" => Condition::Any(self.schemas(value)),
            "oneOf" => Condition::ExactlyOne(self.schemas(value)),
            "not" => Condition::Not(self.schema(value)),
            "if" => {
                let [test, then, otherwise] = ["if", "then", "else"].map(|keyword| self.schema(&schema[keyword]));
                return self.branch(test, then, otherwise);
            }
            "dependentRequired" | "dependentSchemas" => {
                Condition::All(members(value).map(|(name, needed)| self.dependency(name, needed)).collect())
            }
            "type" => Condition::Types(Types::named(value)),
            "const" => Condition::Values(vec![value.clone()]),
            "enum" => Condition::Values(list(value).to_vec()),
            "minimum" | "exclusiveMinimum" => Condition::Minimum(bound()),
            "maximum" | "exclusiveMaximum" => Condition::Maximum(bound()),
            "multipleOf" => Condition::MultipleOf(number()),
            "minLength" => Condition::Length(Count::at_least(count)),
            "maxLength" => Condition::Length(Count::at_most(count)),
            "pattern" => Condition::Pattern(text()),
            "format" => Condition::Format(text()),
            "minItems" => Condition::ItemCount(Count::at_least(count)),
            "maxItems" => Condition::ItemCount(Count::at_most(count)),
            "uniqueItems" if value == true => Condition::Unique,
            "prefixItems" | "items" if leads(&["prefixItems", "items"]) => {
                Condition::Items { first: self.schemas(&schema["prefixItems"]), rest: self.schema(&schema["items"]) }
            }
            "contains" => {
                Condition::Contains { item: self.schema(value), least: schema["minContains"].as_u64().unwrap_or(1) }
            }
            "maxContains" => return UNKNOWN,
            "minProperties" => Condition::MemberCount(Count::at_least(count)),
            "maxProperties" => Condition::MemberCount(Count::at_most(count)),
            "required" => Condition::Required(names(value)),
            "propertyNames" => Condition::Names(self.schema(value)),
            "properties" | "patternProperties" | "additionalProperties"
                if leads(&["properties", "patternProperties", "additionalProperties"]) =>
            {
                Condition::Members(self.members(schema))
            }
            "unevaluatedProperties" => Condition::All(vec![self.unevaluated_members(schema, value), UNKNOWN]),
            "unevaluatedItems" => Condition::All(vec![self.unevaluated_items(schema, value), UNKNOWN]),
            _ => return ANYTHING,
        };
        self.add(condition)
    }

    fn definition(&self, reference: &str) -> Option<&'a Value> {
        self.root.pointer(reference.strip_prefix('#')?)
    }

    fn reference(&mut self, reference: &'a str) -> Id {
        if let Some(&id) = self.definitions.get(reference) {
            return id;
        }
        let Some(definition) = self.definition(reference) else { return UNKNOWN };
        let id = self.add(Condition::Unknown);
        self.definitions.insert(reference, id);
        self.unread.push((id, definition));
        id
    }

    fn branch(&mut self, test: Id, then: Id, otherwise: Id) -> Id {
        let fails = self.add(Condition::Not(test));
        let options = vec![self.all_of(vec![test, then]), self.all_of(vec![fails, otherwise])];
        self.any_of(options)
    }

    fn dependency(&mut self, name: &str, needed: &'a Value) -> Id {
        let needed = if needed.is_array() { self.add(Condition::Required(names(needed))) } else { self.schema(needed) };
        let is_present = self.of_type(Types::OBJECT, Condition::Required(vec![name.to_owned()]));
        let options = vec![self.member(name, NOTHING), self.all_of(vec![is_present, needed])];
        self.any_of(options)
    }

    fn members(&mut self, schema: &'a Value) -> Members {
        let properties = || members(&schema["properties"]);
        let patterns = members(&schema["patternProperties"]);
        Members {
            names: properties().map(|(name, _)| name.clone()).collect(),
            named: properties().map(|(name, inner)| (name.clone(), self.schema(inner))).collect(),
            patterns: patterns.map(|(pattern, inner)| (pattern.clone(), self.schema(inner))).collect(),
            others: schema.get("additionalProperties").map(|inner| self.schema(inner)),
        }
    }

    /// If an object has this member, it meets the condition.
    fn member(&mut self, name: &str, value: Id) -> Id {
        let named = HashMap::from([(name.to_owned(), value)]);
        self.add(Condition::Members(Members { names: vec![name.to_owned()], named, ..Members::default() }))
    }

    /// The schema and all that may apply to the same value. `None` if they are too many, or one is in another document.
    fn applied_in_place(&self, schema: &'a Value) -> Option<Vec<&'a Value>> {
        const MOST: usize = 256;
        let mut found = vec![schema];
        let mut followed = HashSet::new();
        for index in 0..MOST {
            let Some(&part) = found.get(index) else { return Some(found) };
            found.extend(["allOf", "anyOf", "oneOf"].iter().flat_map(|keyword| list(&part[keyword])));
            found.extend(["if", "then", "else"].iter().filter_map(|keyword| part.get(keyword)));
            found.extend(members(&part["dependentSchemas"]).map(|(_, inner)| inner));
            if let Some(reference) = part["$ref"].as_str().filter(|reference| followed.insert(*reference)) {
                found.push(self.definition(reference)?);
            }
        }
        None
    }

    /// A member that no part could evaluate is surely unevaluated.
    fn unevaluated_members(&mut self, schema: &'a Value, others: &'a Value) -> Id {
        let Some(parts) = self.applied_in_place(schema) else { return ANYTHING };
        if any_takes_the_rest(&parts, &["additionalProperties"], "unevaluatedProperties") {
            return ANYTHING;
        }
        let keys = |keyword: &str| {
            let all = parts.iter().flat_map(|part| members(&part[keyword]));
            all.map(|(key, _)| (key.clone(), ANYTHING)).collect::<Vec<_>>()
        };
        let members = Members {
            names: Vec::new(),
            named: keys("properties").into_iter().collect(),
            patterns: keys("patternProperties"),
            others: Some(self.schema(others)),
        };
        self.add(Condition::Members(members))
    }

    fn unevaluated_items(&mut self, schema: &'a Value, rest: &'a Value) -> Id {
        let Some(parts) = self.applied_in_place(schema) else { return ANYTHING };
        if any_takes_the_rest(&parts, &["items", "contains"], "unevaluatedItems") {
            return ANYTHING;
        }
        let evaluated = parts.iter().map(|part| list(&part["prefixItems"]).len()).max().unwrap_or_default();
        let rest = self.schema(rest);
        self.add(Condition::Items { first: vec![ANYTHING; evaluated], rest })
    }

    fn of_type(&mut self, types: Types, condition: Condition) -> Id {
        let parts = vec![self.add(Condition::Types(types)), self.add(condition)];
        self.all_of(parts)
    }

    /// A condition that every value meets which does not meet this one. Others may meet it too.
    pub fn opposite(&mut self, id: Id) -> Id {
        if let Some(&opposite) = self.opposites.get(&id) {
            return opposite;
        }
        // This is the answer for a condition that holds itself.
        self.opposites.insert(id, ANYTHING);
        let opposite = self.make_opposite(&self.get(id));
        self.opposites.insert(id, opposite);
        opposite
    }

    fn opposites(&mut self, ids: &[Id]) -> Vec<Id> {
        ids.iter().map(|&id| self.opposite(id)).collect()
    }

    fn make_opposite(&mut self, condition: &Condition) -> Id {
        match condition {
            Condition::All(parts) => {
                let options = self.opposites(parts);
                self.any_of(options)
            }
            Condition::Any(options) => {
                let parts = self.opposites(options);
                self.all_of(parts)
            }
            Condition::Not(inner) => *inner,
            Condition::Types(types) => self.add(Condition::Types(Types::ALL.without(*types))),
            Condition::Values(values) => self.add(Condition::NotValues(values.clone())),
            Condition::NotValues(values) => self.add(Condition::Values(values.clone())),
            Condition::Minimum(bound) => self.of_type(Types::NUMBER, Condition::Maximum(bound.opposite())),
            Condition::Maximum(bound) => self.of_type(Types::NUMBER, Condition::Minimum(bound.opposite())),
            Condition::Pattern(pattern) => self.of_type(Types::STRING, Condition::NotPattern(pattern.clone())),
            Condition::NotPattern(pattern) => self.of_type(Types::STRING, Condition::Pattern(pattern.clone())),
            Condition::Length(count) => self.outside(*count, Types::STRING, Condition::Length),
            Condition::ItemCount(count) => self.outside(*count, Types::ARRAY, Condition::ItemCount),
            Condition::MemberCount(count) => self.outside(*count, Types::OBJECT, Condition::MemberCount),
            Condition::Required(names) => {
                let absences = names.iter().map(|name| self.member(name, NOTHING)).collect();
                self.of_type(Types::OBJECT, Condition::Any(absences))
            }
            Condition::Members(members) if members.patterns.is_empty() && members.others.is_none() => {
                let faults = members.names.iter().map(|name| self.faulty_member(name, members.named[name])).collect();
                self.of_type(Types::OBJECT, Condition::Any(faults))
            }
            Condition::Contains { item, least: 1 } => {
                let rest = self.add(Condition::Not(*item));
                self.of_type(Types::ARRAY, Condition::Items { first: Vec::new(), rest })
            }
            Condition::MultipleOf(_) => self.add(Condition::Types(Types::NUMBER)),
            Condition::Format(_) => self.add(Condition::Types(Types::STRING)),
            Condition::Items { .. } | Condition::Unique | Condition::Contains { .. } => {
                self.of_type(Types::ARRAY, Condition::Unknown)
            }
            Condition::Members(_) | Condition::Names(_) => self.add(Condition::Types(Types::OBJECT)),
            Condition::ExactlyOne(_) | Condition::Unknown => ANYTHING,
        }
    }

    fn outside(&mut self, count: Count, types: Types, counted: fn(Count) -> Condition) -> Id {
        let fewer = count.least.checked_sub(1).map(Count::at_most);
        let more = count.most.map(|most| Count::at_least(most.saturating_add(1)));
        let options = fewer.into_iter().chain(more).map(|count| self.of_type(types, counted(count))).collect();
        self.any_of(options)
    }

    fn faulty_member(&mut self, name: &str, value: Id) -> Id {
        if value == ANYTHING {
            return NOTHING;
        }
        let fault = self.add(Condition::Not(value));
        let parts = vec![self.add(Condition::Required(vec![name.to_owned()])), self.member(name, fault)];
        self.all_of(parts)
    }
}

/// Whether one of the parts may evaluate whatever the others leave. The first is the one whose `unevaluated` it is.
fn any_takes_the_rest(parts: &[&Value], keywords: &[&str], unevaluated: &str) -> bool {
    let allows = |part: &Value, keyword: &str| part.get(keyword).is_some_and(|inner| inner != false);
    parts.iter().any(|part| keywords.iter().any(|keyword| allows(part, keyword)))
        || parts[1..].iter().any(|part| allows(part, unevaluated))
}
