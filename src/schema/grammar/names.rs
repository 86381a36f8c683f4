//! Which names an object's members may have, and what the values of those that it does not list must meet.

use serde_json::Value;

use super::cases::Case;
use super::conditions::{Condition, Id, NOTHING, Types};
use super::notation::Quoting;
use super::{Builder, MAX_CASES};
use crate::Result;
use crate::lark::{Count, Term};

/// The most kinds of name that `patternProperties` may tell apart.
const MAX_NAME_KINDS: usize = 32;

/// Names that match the same patterns.
#[derive(Clone)]
pub struct NameKind {
    pub names: Term,
    /// What their values must meet.
    pub conditions: Vec<Id>,
}

impl Builder<'_> {
    /// What `propertyNames` allows.
    pub(super) fn cases_of_names(&mut self, case: &Case) -> Result<Vec<Case>> {
        let of_fact = |fact: &Condition| if let Condition::Names(names) = fact { Some(*names) } else { None };
        let conditions: Vec<Id> = case.facts().filter_map(of_fact).collect();
        let mut cases = self.cases(&conditions, MAX_CASES[1])?;
        for case in &mut cases {
            case.types = case.types.and(Types::STRING);
        }
        cases.retain(|case| case.types == Types::STRING);
        Ok(cases)
    }

    pub(super) fn name_may_fit(&mut self, allowed: &[Case], name: &str) -> Result<bool> {
        for case in allowed {
            if !self.has_work_left() {
                return Ok(true);
            }
            let listed = case.listed_values();
            self.work += (listed.as_ref().map_or(0, Vec::len) + case.forbidden_values().count()) as u64;
            let is_listed = match listed {
                Some(values) => values.iter().any(|value| *value == name),
                None => case.forbidden_values().all(|value| value != name),
            };
            if is_listed && self.string_may_fit(case, name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The names that may follow the listed ones.
    pub(super) fn other_names(&mut self, case: &Case, quoting: Quoting) -> Result<Vec<NameKind>> {
        if case.members().any(|members| members.patterns.is_empty() && members.others == Some(NOTHING)) {
            return Ok(Vec::new());
        }
        let mut options = Vec::new();
        for allowed in self.cases_of_names(case)? {
            match self.listed_values(&allowed)? {
                Some(names) => {
                    options
                        .extend(names.iter().filter_map(Value::as_str).map(|name| self.strings.exactly(name, quoting)));
                }
                None => options.extend(self.string(&allowed, quoting)?),
            }
        }
        let names = self.strings.terms.any_of(&options);
        let names = self.strings.other_than(names, case.listed_names().into_iter().map(String::as_str), quoting);
        if self.strings.terms.is_empty(names) == Some(true) {
            return Ok(Vec::new());
        }

        let mut kinds = vec![NameKind { names, conditions: Vec::new() }];
        for members in case.members() {
            if let Some(split) = self.split_names(&kinds, &members.patterns, members.others, quoting)? {
                kinds = split;
            }
        }
        Ok(kinds)
    }

    /// Tells the kinds apart by which patterns they match. `None` if that is too hard, or makes too many.
    fn split_names(
        &mut self,
        kinds: &[NameKind],
        patterns: &[(String, Id)],
        others: Option<Id>,
        quoting: Quoting,
    ) -> Result<Option<Vec<NameKind>>> {
        let any = self.strings.of_length(Count::ANY, quoting);
        // Each with whether it has matched a pattern.
        let mut kinds: Vec<(NameKind, bool)> = kinds.iter().map(|kind| (kind.clone(), false)).collect();
        for (pattern, value) in patterns {
            let matching = self.strings.pattern(pattern, quoting)?;
            if !matching.is_exact || !self.is_detailed() || kinds.len() > MAX_NAME_KINDS {
                return Ok(None);
            }
            let not_matching = self.strings.terms.without(any, matching.term);
            for (kind, has_matched) in std::mem::take(&mut kinds) {
                let inside = self.strings.both(kind.names, matching.term, quoting);
                let outside = self.strings.both(kind.names, not_matching, quoting);
                let Some((inside, outside)) = inside.zip(outside) else { return Ok(None) };
                if inside == Term::NO_MATCH {
                    kinds.push((kind, has_matched));
                    continue;
                }
                kinds.push((NameKind { names: inside, conditions: [&kind.conditions[..], &[*value]].concat() }, true));
                if outside != Term::NO_MATCH {
                    kinds.push((NameKind { names: outside, ..kind }, has_matched));
                }
            }
        }
        for (kind, _) in kinds.iter_mut().filter(|(_, has_matched)| !has_matched) {
            kind.conditions.extend(others);
        }
        Ok(Some(kinds.into_iter().map(|(kind, _)| kind).filter(|kind| !kind.conditions.contains(&NOTHING)).collect()))
    }
}
