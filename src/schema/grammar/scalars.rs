//! A case's listed values, constants, strings and numbers.

use serde_json::Value;

use super::cases::{Case, comparable};
use super::conditions::{Condition, Types};
use super::notation::Quoting;
use super::numbers::{Limits, Numbers};
use super::{Builder, Options, Place};
use crate::Result;
use crate::lark::{Count, Symbol, Term};

/// The value as an answer spells it.
fn spell(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spell).collect::<Vec<_>>().join(", ")),
        Value::Object(members) => {
            let member = |(name, member): (&String, &Value)| format!("{}: {}", Value::from(&name[..]), spell(member));
            format!("{{{}}}", members.iter().map(member).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// Those of `null`, `true` and `false` that the case allows.
pub fn constants(case: &Case) -> Vec<Value> {
    [Value::Null, true.into(), false.into()].into_iter().filter(|constant| case.may_allow(constant)).collect()
}

impl Builder<'_> {
    /// The case's values, if it lists them.
    pub(super) fn listed_values(&mut self, case: &Case) -> Result<Option<Vec<Value>>> {
        let Some(listed) = case.listed_values() else { return Ok(None) };
        let mut values = Vec::new();
        for value in listed {
            let may_fit = match value {
                Value::String(text) => self.string_may_fit(case, text)?,
                _ => case.may_allow(value),
            };
            if may_fit {
                // A parser of integers may refuse `1.0`.
                values.push(if case.types.has_any(Types::FRACTION) { value.clone() } else { comparable(value) });
            }
        }
        Ok(Some(values))
    }

    /// Adds the ways to write one value.
    pub(super) fn add_value(&mut self, value: &Value, quotings: &[Quoting], place: &Place, options: &mut Options) {
        match value {
            Value::String(text) => {
                for &quoting in quotings {
                    options.of_strings(quoting).push(self.strings.exactly(text, quoting));
                }
            }
            Value::Array(_) | Value::Object(_) if self.notation.is_call => {
                let exactly = self.conditions.exactly(value);
                options.others.push(vec![Symbol::Rule(self.value(vec![exactly], place.clone()))]);
            }
            _ => {
                options.scalars.push(self.strings.terms.literal(&spell(value)));
                let other_word = self.notation.other_word(value, place.depth);
                options.scalars.extend(other_word.map(|word| self.strings.terms.literal(word)));
            }
        }
    }

    pub(super) fn string_may_fit(&mut self, case: &Case, text: &str) -> Result<bool> {
        for fact in case.facts() {
            let fits = match fact {
                Condition::Length(count) => count.allows(text.chars().count() as u64),
                Condition::Pattern(pattern) => self.strings.matches(pattern, text)? != Some(false),
                Condition::NotPattern(pattern) => self.strings.matches(pattern, text)? != Some(true),
                _ => true,
            };
            if !fits {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `None` if the case allows no string.
    pub(super) fn string(&mut self, case: &Case, quoting: Quoting) -> Result<Option<Term>> {
        let length = case.size(Types::STRING);
        if !case.types.has_any(Types::STRING) || length.is_impossible() {
            return Ok(None);
        }
        let any = self.strings.of_length(Count::ANY, quoting);
        // What is too hard to combine with the earlier ones is left out, so the most telling come first.
        let mut demands = Vec::new();
        let mut formats = Vec::new();
        let is_detailed = self.is_detailed();
        for fact in case.facts().filter(|_| is_detailed) {
            match fact {
                Condition::Pattern(pattern) => demands.push(self.strings.pattern(pattern, quoting)?.term),
                Condition::NotPattern(pattern) => {
                    let unwanted = self.strings.pattern(pattern, quoting)?;
                    demands.extend(unwanted.is_exact.then(|| self.strings.terms.without(any, unwanted.term)));
                }
                Condition::Format(format) => formats.extend(self.strings.format(format, quoting)?),
                _ => {}
            }
        }
        let forbidden: Vec<&str> = case.forbidden_values().filter_map(Value::as_str).collect();
        if quoting == Quoting::Tag {
            if demands.is_empty() && formats.is_empty() && forbidden.is_empty() {
                return self.tagged_text_of_length(length).map(Some);
            }
            demands.insert(0, self.text_without_tags()?);
        }
        demands.push(self.strings.of_length(length, quoting));
        if !forbidden.is_empty() {
            demands.push(self.strings.other_than(any, forbidden, quoting));
        }

        let mut string = any;
        for demand in demands {
            match self.strings.both(string, demand, quoting) {
                Some(Term::NO_MATCH) => return Ok(None),
                both => string = both.unwrap_or(string),
            }
        }
        // A format's expression leaves out its rare forms, which may be the only ones that fit.
        for format in formats {
            string =
                self.strings.both(string, format, quoting).filter(|&both| both != Term::NO_MATCH).unwrap_or(string);
        }
        Ok(Some(string))
    }

    /// `None` if the case allows no number.
    pub(super) fn number(&mut self, case: &Case) -> Result<Option<Symbol>> {
        if !case.types.has_any(Types::NUMBER) {
            return Ok(None);
        }
        let numbers = Limits::of(case).numbers(self.is_detailed());
        let terms = &mut self.strings.terms;
        let all = match numbers {
            Numbers::None => return Ok(None),
            Numbers::Regex(regex) => terms.regex(&regex)?,
            Numbers::Ending { range, endings } => {
                let both = [terms.regex(&range)?, terms.regex(&endings)?];
                terms.all_of(&both)
            }
            Numbers::Multiples(schema) => return Ok(Some(Symbol::Written(self.lark.rule(&format!("%json {schema}"))))),
        };
        let mut unwanted = Vec::new();
        if !case.types.has_any(Types::INTEGER) {
            // With an exponent or many digits, it may be read as a whole number too.
            unwanted.push(terms.regex(r"-?[0-9]+(\.0+)?|-?[0-9.]{17,}.*|.*[eE].*")?);
        }
        for value in case.forbidden_values().filter(|value| value.is_number()) {
            let zeros = if Types::of(value) == Types::INTEGER { r"(\.0+)?" } else { "0*" };
            unwanted.push(terms.regex(&(regex_syntax::escape(&spell(&comparable(value))) + zeros))?);
        }
        if unwanted.is_empty() {
            return Ok(Some(Symbol::Term(all)));
        }
        let unwanted = terms.any_of(&unwanted);
        let rest = terms.without(all, unwanted);
        Ok(match terms.is_empty(rest) {
            Some(true) => None,
            Some(false) => Some(Symbol::Term(rest)),
            None => Some(Symbol::Term(all)),
        })
    }
}
