//! Sets of strings, with their quotes. In JSON each character has one spelling, so what is left out of a set cannot come
//! back in as an escape.

use std::collections::HashMap;

use super::formats;
use super::notation::Quoting;
use super::patterns::{Matching, Translator};
use crate::Result;
use crate::lark::{Count, Term, Terms};
use crate::schema::ecma;

pub struct Strings {
    pub terms: Terms,
    patterns: HashMap<(String, Quoting), Matching>,
}

impl Strings {
    pub fn new() -> Self {
        Self { terms: Terms::new(), patterns: HashMap::new() }
    }

    pub fn exactly(&mut self, text: &str, quoting: Quoting) -> Term {
        self.terms.literal(&quoting.spell(text))
    }

    fn character(&mut self, quoting: Quoting) -> Term {
        self.terms.regex(quoting.character()).expect("it is a valid expression")
    }

    fn quoted(&mut self, text: Term, quoting: Quoting) -> Term {
        let quote = self.terms.literal(quoting.quote());
        self.terms.sequence(&[quote, text, quote])
    }

    pub fn of_length(&mut self, length: Count, quoting: Quoting) -> Term {
        let character = self.character(quoting);
        let text = self.terms.repeat(character, length);
        self.quoted(text, quoting)
    }

    pub fn other_than<'a>(
        &mut self,
        strings: Term,
        texts: impl IntoIterator<Item = &'a str>,
        quoting: Quoting,
    ) -> Term {
        let unwanted: Vec<Term> = texts.into_iter().map(|text| self.exactly(text, quoting)).collect();
        let unwanted = self.terms.any_of(&unwanted);
        self.terms.without(strings, unwanted)
    }

    /// What is in both, which is `NO_MATCH` if nothing is. `None` if the lexer could not follow it.
    pub fn both(&mut self, one: Term, other: Term, quoting: Quoting) -> Option<Term> {
        let any = self.of_length(Count::ANY, quoting);
        let both = match (one == any, other == any) {
            (true, _) => other,
            (_, true) => one,
            _ => self.terms.all_of(&[one, other]),
        };
        Some(if self.terms.is_empty(both)? { Term::NO_MATCH } else { both })
    }

    pub fn format(&mut self, format: &str, quoting: Quoting) -> Result<Option<Term>> {
        let Some(regex) = formats::regex(format) else { return Ok(None) };
        let mut text = self.terms.regex(&regex)?;
        if quoting == Quoting::Python {
            let without_quote = self.terms.regex("[^']*")?;
            text = self.terms.all_of(&[text, without_quote]);
        }
        Ok(Some(self.quoted(text, quoting)))
    }

    /// `None` if that cannot be told.
    pub fn matches(&mut self, pattern: &str, text: &str) -> Result<Option<bool>> {
        let Matching { term, is_exact } = self.pattern(pattern, Quoting::Json)?;
        let may_match = self.terms.matches(term, &Quoting::Json.spell(text));
        Ok((is_exact || !may_match).then_some(may_match))
    }

    /// A pattern may match anywhere in the string.
    pub fn pattern(&mut self, pattern: &str, quoting: Quoting) -> Result<Matching> {
        let key = (pattern.to_owned(), quoting);
        if let Some(&known) = self.patterns.get(&key) {
            return Ok(known);
        }
        let character = self.character(quoting);
        let matching = Translator::new(&mut self.terms, quoting, character).search(&ecma::parse(pattern)?)?;
        self.patterns.insert(key, matching);
        Ok(matching)
    }
}
