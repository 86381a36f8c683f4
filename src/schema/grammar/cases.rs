//! Multiplies out the choices among some conditions. Each result is a *case*: conditions with no choice in them, from
//! which rules can be made. A choice that would make too many cases is left out, which only allows more.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use serde_json::Value;

use super::Builder;
use super::conditions::{ANYTHING, Condition, Id, Members, Types};
use super::numbers::Limits;
use crate::Result;
use crate::lark::Count;

/// The options of a larger `oneOf` are not kept from overlapping, as that takes the square of their number.
const MAX_EXCLUSIVE_OPTIONS: usize = 24;
/// What must not hold is followed only while there are at most this many cases.
const MAX_CASES_TO_NEGATE: usize = 32;
/// How far into required members a contradiction is looked for.
const CONTRADICTION_DEPTH: usize = 2;

#[derive(Clone)]
pub struct Case {
    pub types: Types,
    /// In the schema's order.
    facts: Vec<Arc<Condition>>,
    choices: VecDeque<Arc<Condition>>,
    /// What must not hold.
    negated: VecDeque<Id>,
    seen: HashSet<Id>,
}

impl Case {
    fn new() -> Self {
        Self {
            types: Types::ALL,
            facts: Vec::new(),
            choices: VecDeque::new(),
            negated: VecDeque::new(),
            seen: HashSet::new(),
        }
    }

    pub fn facts(&self) -> impl Iterator<Item = &Condition> {
        self.facts.iter().map(Arc::as_ref)
    }

    pub fn members(&self) -> impl Iterator<Item = &Members> {
        self.facts().filter_map(|fact| if let Condition::Members(members) = fact { Some(members) } else { None })
    }

    pub fn required(&self) -> impl Iterator<Item = &String> {
        self.facts().flat_map(|fact| if let Condition::Required(names) = fact { &names[..] } else { &[] })
    }

    /// The names of members that it speaks of, in order and without repeats.
    pub fn listed_names(&self) -> Vec<&String> {
        let mut seen = HashSet::new();
        let names = self.members().flat_map(|members| &members.names).chain(self.required());
        names.filter(|name| seen.insert(*name)).collect()
    }

    /// What the facts allow of a string's length, or of the number of an array's items or an object's members.
    pub fn size(&self, of: Types) -> Count {
        let counts = self.facts().filter_map(|fact| match (fact, of) {
            (Condition::Length(count), Types::STRING)
            | (Condition::ItemCount(count), Types::ARRAY)
            | (Condition::MemberCount(count), Types::OBJECT) => Some(*count),
            _ => None,
        });
        counts.fold(Count::ANY, Count::and)
    }

    pub fn forbidden_values(&self) -> impl Iterator<Item = &Value> {
        self.facts().flat_map(|fact| if let Condition::NotValues(values) = fact { &values[..] } else { &[] })
    }

    /// The values that `enum`, `const` and the types leave, if they are listed.
    pub fn listed_values(&self) -> Option<Vec<&Value>> {
        let mut lists =
            self.facts().filter_map(|fact| if let Condition::Values(values) = fact { Some(values) } else { None });
        let mut values: Vec<&Value> = lists.next()?.iter().collect();
        values.retain(|value| self.types.has_any(Types::of(value)));
        for list in lists {
            let allowed: HashSet<Value> = list.iter().map(comparable).collect();
            values.retain(|value| allowed.contains(&comparable(value)));
        }
        let forbidden: HashSet<Value> = self.forbidden_values().map(comparable).collect();
        values.retain(|value| forbidden.is_empty() || !forbidden.contains(&comparable(value)));
        Some(values)
    }

    /// Whether the value fits, as far as can be seen without patterns, lists of values, or looking into its parts.
    pub fn may_allow(&self, value: &Value) -> bool {
        let fits = match value {
            Value::String(text) => self.size(Types::STRING).allows(text.chars().count() as u64),
            Value::Number(number) => Limits::of(self).may_allow(number),
            Value::Array(items) => self.size(Types::ARRAY).allows(items.len() as u64),
            Value::Object(members) => self.required().all(|name| members.contains_key(name)),
            Value::Null | Value::Bool(_) => self.forbidden_values().all(|other| other != value),
        };
        fits && self.types.has_any(Types::of(value))
    }
}

/// The value with `1` for `1.0`, which a schema takes as equal.
pub fn comparable(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => match number.as_f64() {
            Some(whole) if whole == (whole as i64) as f64 => (whole as i64).into(),
            _ => value.clone(),
        },
        Value::Array(items) => items.iter().map(comparable).collect(),
        Value::Object(members) => members.iter().map(|(name, member)| (name.clone(), comparable(member))).collect(),
        _ => value.clone(),
    }
}

impl Builder<'_> {
    /// The case with more conditions.
    fn narrowed(&mut self, case: &Case, conditions: &[Id]) -> Case {
        let mut case = case.clone();
        let mut waiting: Vec<Id> = conditions.iter().rev().copied().collect();
        while let Some(id) = waiting.pop() {
            if !case.seen.insert(id) {
                continue;
            }
            let condition = self.conditions.get(id);
            match &*condition {
                Condition::Unknown => {}
                Condition::All(parts) => waiting.extend(parts.iter().rev()),
                Condition::Any(options) if options.len() == 1 => waiting.push(options[0]),
                Condition::Any(_) | Condition::ExactlyOne(_) => case.choices.push_back(condition),
                Condition::Not(inner) => case.negated.push_back(*inner),
                Condition::Types(types) => case.types = case.types.and(*types),
                Condition::Values(values) | Condition::NotValues(values) => {
                    self.work += values.len() as u64;
                    case.facts.push(condition);
                }
                _ => case.facts.push(condition),
            }
        }
        self.work += 1 + case.seen.len() as u64;
        case
    }

    /// Cases that together allow every value that meets the conditions. No choice is followed once there are `most`.
    pub(super) fn cases(&mut self, conditions: &[Id], most: usize) -> Result<Vec<Case>> {
        let mut done = Vec::new();
        let mut open = VecDeque::from([self.narrowed(&Case::new(), conditions)]);
        while let Some(mut case) = open.pop_front() {
            crate::interrupt::check()?;
            let count = done.len() + open.len() + 1;
            let may_grow = count < most && self.has_work_left();
            if let Some(choice) = case.choices.pop_front().filter(|_| may_grow) {
                open.extend(self.options(&case, &choice)?);
            } else if let Some(unwanted) = case.negated.pop_front().filter(|_| may_grow && count <= MAX_CASES_TO_NEGATE)
            {
                open.push_front(self.excluding(case, unwanted)?);
            } else if case.types != Types::NONE {
                done.push(case);
            }
        }
        Ok(done)
    }

    fn options(&mut self, case: &Case, choice: &Condition) -> Result<Vec<Case>> {
        let (options, are_exclusive) = match choice {
            Condition::Any(options) => (options, false),
            Condition::ExactlyOne(options) => (options, options.len() <= MAX_EXCLUSIVE_OPTIONS),
            _ => unreachable!("it is a choice"),
        };
        let mut cases = Vec::new();
        for (index, &option) in options.iter().enumerate() {
            if !self.has_work_left() {
                return Ok(vec![case.clone()]);
            }
            let mut chosen = self.narrowed(case, &[option]);
            if are_exclusive {
                chosen.negated.extend(options[..index].iter().chain(&options[index + 1..]));
            }
            if !self.is_contradictory(&chosen, CONTRADICTION_DEPTH)? {
                cases.push(chosen);
            }
        }
        Ok(cases)
    }

    fn excluding(&mut self, case: Case, unwanted: Id) -> Result<Case> {
        let both = self.narrowed(&case, &[unwanted]);
        if self.is_contradictory(&both, CONTRADICTION_DEPTH)? {
            return Ok(case);
        }
        let opposite = self.conditions.opposite(unwanted);
        Ok(self.narrowed(&case, &[opposite]))
    }

    /// Whether a quick look shows that no value fits.
    fn is_contradictory(&mut self, case: &Case, depth: usize) -> Result<bool> {
        if let Some(values) = case.listed_values() {
            return Ok(values.is_empty());
        }
        if case.types != Types::OBJECT || depth == 0 {
            return Ok(case.types == Types::NONE);
        }
        for name in case.required() {
            if !self.has_work_left() {
                break;
            }
            let conditions = self.conditions_of_member(case, name)?;
            let member = self.narrowed(&Case::new(), &conditions);
            if self.is_contradictory(&member, depth - 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn conditions_of_member(&mut self, case: &Case, name: &str) -> Result<Vec<Id>> {
        let mut conditions = Vec::new();
        for members in case.members() {
            if !self.has_work_left() {
                break;
            }
            self.work += 1 + (members.patterns.len() * name.len()) as u64;
            conditions.extend(members.named.get(name));
            let mut is_other = !members.named.contains_key(name);
            for (pattern, value) in &members.patterns {
                let matches = self.strings.matches(pattern, name)?;
                is_other &= matches == Some(false);
                conditions.push(if matches == Some(true) { *value } else { ANYTHING });
            }
            conditions.extend(members.others.filter(|_| is_other));
        }
        Ok(conditions)
    }
}
