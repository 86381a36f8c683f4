//! The rules for a case's arrays.

use serde_json::Value;

use super::cases::{Case, comparable};
use super::conditions::{Condition, Id, Types};
use super::scalars::constants;
use super::{Builder, MAX_CASES, Options, Place};
use crate::Result;
use crate::lark::{Count, Item, Rule, Sequence, Symbol, Unordered};

/// `contains` takes a rule for each pair of an item's index and the number of items that have matched.
const MAX_COUNTING_RULES: u64 = 256;

const OPEN: Symbol = Symbol::Text("[");
const CLOSE: Symbol = Symbol::Text("]");

/// `minContains` items must meet `item`.
#[derive(Clone, Copy)]
struct Wanted {
    item: Id,
    least: u64,
}

fn conditions_of_item(case: &Case, index: u64) -> Vec<Id> {
    let of_fact = |fact: &Condition| match fact {
        Condition::Items { first, rest } => Some(*first.get(index as usize).unwrap_or(rest)),
        _ => None,
    };
    case.facts().filter_map(of_fact).collect()
}

impl Builder<'_> {
    /// `None` if the case allows no array.
    pub(super) fn array(&mut self, case: &Case, place: &Place) -> Result<Option<Sequence>> {
        let mut count = case.size(Types::ARRAY);
        let mut leading = 0;
        let mut wanted = None;
        let mut is_unique = false;
        for fact in case.facts() {
            match fact {
                Condition::Items { first, .. } => leading = leading.max(first.len() as u64),
                Condition::Contains { item, least } if *least > 0 => {
                    count = count.and(Count::at_least(*least));
                    wanted = wanted.or(Some(Wanted { item: *item, least: *least }));
                }
                Condition::Unique => is_unique = true,
                _ => {}
            }
        }
        if count.is_impossible() {
            return Ok(None);
        }
        if is_unique
            && leading == 0
            && wanted.is_none()
            && self.is_detailed()
            && let Some(values) = self.few_values(&conditions_of_item(case, 0))?
        {
            return Ok(self.unique_items(&values, count, place));
        }

        // The first item has no comma, so it has a rule of its own too.
        let mut counted = leading.max(1).min(count.most.unwrap_or(u64::MAX));
        let needed_to_count = count.most.unwrap_or(count.least.max(counted));
        let wanted = wanted
            .filter(|wanted| self.is_detailed() && needed_to_count.saturating_mul(wanted.least) <= MAX_COUNTING_RULES);
        if wanted.is_some() {
            counted = needed_to_count;
        }
        Ok(Some(vec![OPEN, Symbol::Rule(self.items(case, place, count, counted, wanted))]))
    }

    /// The items and the closing bracket. Each of the first `counted` items has rules of its own.
    fn items(&mut self, case: &Case, place: &Place, count: Count, counted: u64, wanted: Option<Wanted>) -> Rule {
        let item = |builder: &mut Self, index: u64, also: Option<Id>| {
            let conditions = conditions_of_item(case, index).into_iter().chain(also).collect();
            Symbol::Rule(builder.value(conditions, place.inside(&index.to_string())))
        };
        let match_of = wanted.map(|wanted| wanted.item);

        // What comes after the items so far, by how many matches are still missing.
        let another = vec![self.sign(','), item(self, counted, None)];
        let another = self.rules.add(vec![another]);
        let mut rests = vec![self.rules.add(vec![vec![Symbol::Repeat(another, count.after(counted)), CLOSE]])];
        for missing in 0..wanted.map_or(0, |wanted| wanted.least as usize) {
            let matching = item(self, counted, match_of);
            let option =
                vec![Symbol::Repeat(another, Count::ANY), self.sign(','), matching, Symbol::Rule(rests[missing])];
            rests.push(self.rules.add(if count.most.is_none() { vec![option] } else { Vec::new() }));
        }

        for index in (0..counted).rev() {
            let comma = if index == 0 { Symbol::Text("") } else { self.sign(',') };
            let mut earlier = Vec::new();
            for (missing, &rest) in rests.iter().enumerate() {
                let mut options = vec![vec![comma.clone(), item(self, index, None), Symbol::Rule(rest)]];
                if missing > 0 {
                    options.push(vec![comma.clone(), item(self, index, match_of), Symbol::Rule(rests[missing - 1])]);
                } else if count.allows(index) {
                    options.push(vec![CLOSE]);
                }
                earlier.push(self.rules.add(options));
            }
            rests = earlier;
        }
        rests[rests.len() - 1]
    }

    /// All the values that meet the conditions, if they are few.
    fn few_values(&mut self, conditions: &[Id]) -> Result<Option<Vec<Value>>> {
        let mut values = Vec::new();
        for case in self.cases(conditions, MAX_CASES[0])? {
            match self.listed_values(&case)? {
                Some(listed) => values.extend(listed),
                None if case.types.without(Types::CONSTANT) == Types::NONE => values.extend(constants(&case)),
                None => return Ok(None),
            }
        }
        let mut seen = std::collections::HashSet::new();
        values.retain(|value| seen.insert(comparable(value)));
        Ok((values.len() <= Unordered::MAX_ITEMS).then_some(values))
    }

    /// An array that has each value at most once.
    fn unique_items(&mut self, values: &[Value], count: Count, place: &Place) -> Option<Sequence> {
        if count.least > values.len() as u64 {
            return None;
        }
        let mut items = Vec::new();
        for value in values {
            let mut options = Options::default();
            self.add_value(value, self.notation.quotings(), &place.inside("*"), &mut options);
            let sequences = self.sequences(options);
            items.push(Item { rule: self.rules.add(sequences), is_required: false });
        }
        let separator = self.rules.add(vec![vec![self.sign(',')]]);
        Some(vec![OPEN, Symbol::Unordered(Box::new(Unordered { items, count, other: None, separator })), CLOSE])
    }
}
