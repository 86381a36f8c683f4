//! The rules for a case's objects: the members that it names, and then any others.

use std::collections::HashSet;

use super::cases::Case;
use super::conditions::{Id, NOTHING, Types};
use super::notation::{Keys, Quoting};
use super::{Builder, Place};
use crate::Result;
use crate::error::ensure;
use crate::lark::{Count, Item, Rule, Sequence, Symbol, Term, Unordered};
use crate::text::call_format::{TAG_NAME_END, TAG_START};

/// The parser keeps a few items for each member that may come next. Any further optional ones may have any value.
pub const MAX_OPTIONAL: usize = 600;
/// `minProperties` and `maxProperties` take a rule for each pair of a member and the number of members before it.
const MAX_COUNTING_RULES: u64 = 4096;
/// A name without quotes that the schema does not list.
const OTHER_BARE_NAME: &str = r#"[^\s"':=<>,(){}\[\]][^\n":=<>,(){}]*"#;

/// About how many members the parser must be ready for at once.
pub fn width(case: &Case) -> usize {
    if !case.types.has_any(Types::OBJECT) || case.listed_values().is_some() {
        return 0;
    }
    let required: HashSet<&String> = case.required().collect();
    1 + case.listed_names().len() - required.len()
}

impl Builder<'_> {
    /// `None` if the case allows no object.
    pub(super) fn object(&mut self, case: &Case, keys: Keys, place: &Place) -> Result<Option<Sequence>> {
        let mut count = case.size(Types::OBJECT);
        if count.is_impossible() {
            return Ok(None);
        }
        let required: HashSet<&String> = case.required().collect();
        if count.least <= required.len() as u64 {
            count.least = 0;
        }
        let allowed_names = self.cases_of_names(case)?;
        let mut items = Vec::new();
        let mut optional = 0;
        let mut surplus = Vec::new();
        for name in case.listed_names() {
            let is_required = required.contains(name);
            let mut conditions = self.conditions_of_member(case, name)?;
            if !self.name_may_fit(&allowed_names, name)? {
                conditions.push(NOTHING);
            }
            let spelled = self.listed_name(name, keys)?;
            optional += usize::from(!is_required);
            if is_required || optional <= MAX_OPTIONAL || keys == Keys::Tags {
                let member = self.member(spelled, Some(name), conditions, keys, place)?;
                items.push(Item { rule: self.rules.add(vec![member]), is_required });
            } else {
                surplus.push(spelled);
            }
        }

        let mut others = self.other_members(case, keys, place)?;
        if !surplus.is_empty() {
            let names = self.strings.terms.any_of(&surplus);
            others.push(self.member(names, None, Vec::new(), keys, place)?);
        }
        let other = self.rules.add(others);
        let comma = if keys == Keys::Tags { Symbol::Text("") } else { self.sign(',') };
        let is_unordered = self.notation.is_call && (2..=Unordered::MAX_ITEMS).contains(&items.len());
        let members = if is_unordered && count == Count::ANY {
            let separator = self.rules.add(vec![vec![comma]]);
            Symbol::Unordered(Box::new(Unordered { items, count, other: Some(other), separator }))
        } else {
            Symbol::Rule(self.members_in_order(&items, other, count, &comma))
        };
        Ok(Some(match keys {
            Keys::Quoted | Keys::Bare => vec![Symbol::Text("{"), members, Symbol::Text("}")],
            Keys::Keywords | Keys::Tags => vec![members],
        }))
    }

    fn quotings_of_names(&self, keys: Keys) -> &'static [Quoting] {
        if keys == Keys::Quoted { self.notation.quotings() } else { &[Quoting::Name] }
    }

    fn listed_name(&mut self, name: &str, keys: Keys) -> Result<Term> {
        let is_clear = |sign| !name.is_empty() && !name.contains(sign) && !name.starts_with([' ', '"', '\'', '}', ')']);
        let needs_quotes = match keys {
            Keys::Bare => !is_clear(':'),
            Keys::Keywords => !is_clear('='),
            Keys::Quoted | Keys::Tags => false,
        };
        ensure!(
            keys != Keys::Tags || !name.contains(TAG_NAME_END),
            Unsupported,
            "this model cannot write the name {name:.80?}"
        );
        let quotings = if needs_quotes { &[Quoting::Json] } else { self.quotings_of_names(keys) };
        let spellings: Vec<Term> = quotings.iter().map(|&quoting| self.strings.exactly(name, quoting)).collect();
        Ok(self.strings.terms.any_of(&spellings))
    }

    /// The members whose names the case does not list.
    fn other_members(&mut self, case: &Case, keys: Keys, place: &Place) -> Result<Vec<Sequence>> {
        let lists_some = case.members().any(|members| !members.names.is_empty());
        let invites_others = case.members().any(|members| members.others.is_some() || !members.patterns.is_empty())
            || case.size(Types::OBJECT).least > case.listed_names().len() as u64;
        let mut members = Vec::new();
        if self.notation.is_call && lists_some && !invites_others {
            return Ok(members);
        }
        for &quoting in self.quotings_of_names(keys) {
            for kind in self.other_names(case, quoting)? {
                let mut names = kind.names;
                if quoting == Quoting::Name {
                    let mut readable = self.strings.terms.regex(OTHER_BARE_NAME)?;
                    if keys == Keys::Tags {
                        // The reader would take such a name's value for the listed argument's.
                        readable = self.strings.other_than(readable, self.notation.tagged_types.names(), quoting);
                    }
                    names = self.strings.both(readable, names, quoting).unwrap_or(readable);
                }
                if names != Term::NO_MATCH {
                    members.push(self.member(names, None, kind.conditions, keys, place)?);
                }
            }
        }
        Ok(members)
    }

    /// One of `names` and its value. `listed` is the name, if there is only one.
    fn member(
        &mut self,
        names: Term,
        listed: Option<&str>,
        conditions: Vec<Id>,
        keys: Keys,
        place: &Place,
    ) -> Result<Sequence> {
        let place = place.inside(listed.unwrap_or("*"));
        let value = Symbol::Rule(match keys {
            Keys::Tags => self.tagged_value(listed, &conditions, place)?,
            Keys::Quoted | Keys::Bare | Keys::Keywords => self.value(conditions, place),
        });
        // A bare name is one lexeme with what is around it, so that it does not end before a longer one is ruled out.
        let around = match keys {
            Keys::Quoted => return Ok(vec![Symbol::Term(names), self.sign(':'), value]),
            Keys::Bare => ["", ":"],
            Keys::Keywords => ["", "="],
            Keys::Tags => [TAG_START, TAG_NAME_END],
        };
        let [before, after] = around.map(|text| self.strings.terms.literal(text));
        Ok(vec![Symbol::Term(self.strings.terms.sequence(&[before, names, after])), value])
    }

    /// The members, and then any number of `other`.
    fn members_in_order(&mut self, members: &[Item], other: Rule, mut count: Count, comma: &Symbol) -> Rule {
        let listed = members.len() as u64;
        // Members are counted up to here. One is enough to know whether a comma is needed.
        let highest = |count: Count| count.most.unwrap_or(count.least).min(listed).max(1);
        for looser in [Count::at_least(count.least), Count::at_least(count.least.min(1))] {
            if highest(count) > 1 && highest(count) * listed > MAX_COUNTING_RULES {
                count = looser;
            }
        }
        let highest = highest(count) as usize;

        // What comes after the members so far, by how many they are.
        let another = self.rules.add(vec![vec![comma.clone(), Symbol::Rule(other)]]);
        let mut rests = Vec::new();
        for written in 0..=highest as u64 {
            let mut options = Vec::new();
            if count.allows(written) {
                options.push(vec![Symbol::Text("")]);
            }
            if count.most.is_none_or(|most| written < most) {
                let first = if written == 0 { other } else { another };
                options.push(vec![Symbol::Rule(first), Symbol::Repeat(another, count.after(written + 1))]);
            }
            rests.push(self.rules.add(options));
        }

        for (index, member) in members.iter().enumerate().rev() {
            let mut earlier = Vec::new();
            for written in 0..=highest.min(index) {
                let mut options = Vec::new();
                if count.most.is_none_or(|most| (written as u64) < most) {
                    let comma = if written == 0 { Symbol::Text("") } else { comma.clone() };
                    options.push(vec![comma, Symbol::Rule(member.rule), Symbol::Rule(rests[highest.min(written + 1)])]);
                }
                if !member.is_required {
                    options.push(vec![Symbol::Rule(rests[written])]);
                }
                earlier.push(self.rules.add(options));
            }
            rests = earlier;
        }
        rests[0]
    }
}
