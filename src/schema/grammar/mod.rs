//! Turns a normalized schema into Lark.
//!
//! Where a keyword cannot be followed, or would make the grammar too large, the grammar allows more than the schema.
//! It allows less only in how a value is spelled: the order of members, white space, the digits of a number, and the
//! rare forms of a `format`. A call also has no arguments that its tool does not list.

mod arrays;
mod cases;
mod conditions;
mod formats;
mod names;
mod notation;
mod numbers;
mod objects;
mod patterns;
mod scalars;
mod strings;
mod tags;

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use crate::error::error;
use crate::lark::{Detail, Lark, Rule, Rules, Sequence, Symbol, Term};
use crate::{Result, interrupt};
use cases::Case;
pub use conditions::Types;
use conditions::{ANYTHING, Conditions, Id};
pub use notation::Notation;
use notation::Quoting;
use scalars::constants;
use strings::Strings;
pub use tags::{TaggedArgument, TaggedTypes};

/// Past either of these, the values that are still to be described may be anything. Those are the deepest.
const MAX_WORK: u64 = 8_000_000;
const MAX_RULES: usize = 50_000;
const WORK_PER_CONDITION: u64 = 20;
/// For one value. The next is tried if its objects have more than [`objects::MAX_OPTIONAL`] optional members in all.
const MAX_CASES: [usize; 4] = [256, 16, 2, 0];

/// Returns the name of the schema's rule, as does the next.
pub fn write_answer(schema: &Value, lark: &mut Lark) -> Result<String> {
    let (mut builder, whole) = Builder::new(schema, Notation::ANSWER, lark)?;
    let start = builder.value(vec![whole], Place::default());
    builder.write(start)
}

pub fn write_arguments(schema: &Value, notation: Notation, lark: &mut Lark) -> Result<String> {
    let (mut builder, whole) = Builder::new(schema, notation, lark)?;
    let mut options = Vec::new();
    for case in builder.lists_of_arguments(whole)? {
        options.extend(builder.object(&case, notation.keys_of_arguments(), &Place::default())?);
    }
    let start = builder.rules.add(options);
    builder.write(start)
}

/// Whether no string has the format and matches the pattern.
pub fn contradict(format: &str, pattern: &str) -> Result<bool> {
    let mut strings = Strings::new();
    let both: Vec<Term> = strings
        .format(format, Quoting::Json)?
        .into_iter()
        .chain([strings.pattern(pattern, Quoting::Json)?.term])
        .collect();
    let both = strings.terms.all_of(&both);
    Ok(strings.terms.is_empty(both) == Some(true))
}

/// Where in the whole value a rule was first needed.
#[derive(Clone, Default)]
struct Place {
    pointer: String,
    depth: usize,
}

impl Place {
    fn inside(&self, name: &str) -> Self {
        Self { pointer: format!("{:.200}", super::pointer_to(&self.pointer, name)), depth: self.depth + 1 }
    }
}

/// The ways to write one value.
#[derive(Default)]
struct Options {
    /// They become one lexeme, so that a long `enum` costs the parser nothing.
    scalars: Vec<Term>,
    /// So do these.
    between_tokens: Vec<Term>,
    others: Vec<Sequence>,
}

impl Options {
    fn of_strings(&mut self, quoting: Quoting) -> &mut Vec<Term> {
        if quoting == Quoting::Tokens { &mut self.between_tokens } else { &mut self.scalars }
    }
}

struct Builder<'a> {
    conditions: Conditions<'a>,
    notation: Notation<'a>,
    strings: Strings,
    rules: Rules,
    /// The rule for each set of conditions. A schema that holds itself comes back to the same set.
    values: HashMap<Vec<Id>, Rule>,
    places: HashMap<Rule, Place>,
    /// Rules that have no options yet, the shallowest first.
    waiting: VecDeque<(Rule, Vec<Id>)>,
    work: u64,
    lark: &'a mut Lark,
}

impl<'a> Builder<'a> {
    /// Also returns the condition that is the whole schema.
    fn new(schema: &'a Value, notation: Notation<'a>, lark: &'a mut Lark) -> Result<(Self, Id)> {
        let (conditions, whole) = Conditions::read(schema);
        let builder = Self {
            work: lark.work + WORK_PER_CONDITION * conditions.len() as u64,
            conditions,
            notation,
            strings: Strings::new(),
            rules: Rules::default(),
            values: HashMap::new(),
            places: HashMap::new(),
            waiting: VecDeque::new(),
            lark,
        };
        Ok((builder, whole))
    }

    /// Describes all the values that `start` leads to, and returns its name in the Lark.
    fn write(mut self, start: Rule) -> Result<String> {
        while let Some((rule, conditions)) = self.waiting.pop_front() {
            interrupt::check()?;
            let options = self.describe(&conditions, &self.places[&rule].clone())?;
            self.rules.set(rule, options);
        }
        let name = self.rules.write(start, &mut self.strings.terms, self.lark).map_err(|chain| {
            match chain.iter().rev().find_map(|rule| self.places.get(rule)).filter(|place| place.depth > 0) {
                Some(place) => error!(InvalidArgument, "no value fits it, as none can stand at {:.200}", place.pointer),
                None => error!(InvalidArgument, "no value fits it"),
            }
        })?;
        self.lark.work = self.work + self.strings.terms.work();
        Ok(name)
    }

    fn has_work_left(&self) -> bool {
        self.work + self.strings.terms.work() < MAX_WORK && self.rules.len() < MAX_RULES
    }

    /// Whether patterns, formats, multiples and what must not hold are followed.
    fn is_detailed(&self) -> bool {
        self.lark.detail == Detail::Full && self.has_work_left()
    }

    /// The rule for a value that meets all the conditions.
    fn value(&mut self, mut conditions: Vec<Id>, place: Place) -> Rule {
        let is_too_deep = self.lark.detail == Detail::Outline && place.depth > 1;
        conditions.retain(|&condition| condition != ANYTHING && !is_too_deep);
        let mut set = conditions.clone();
        set.sort_unstable();
        set.dedup();
        *self.values.entry(set).or_insert_with(|| {
            let rule = self.rules.add(Vec::new());
            self.places.insert(rule, place);
            self.waiting.push_back((rule, conditions));
            rule
        })
    }

    fn describe(&mut self, conditions: &[Id], place: &Place) -> Result<Vec<Sequence>> {
        let mut options = Options::default();
        for case in self.few_cases(conditions)? {
            if !conditions.is_empty() && !self.has_work_left() {
                return Ok(vec![vec![Symbol::Rule(self.value(Vec::new(), place.clone()))]]);
            }
            self.add_options(&case, self.notation.quotings(), place, &mut options)?;
        }
        Ok(self.sequences(options))
    }

    /// Adds the ways to write the values of a case.
    fn add_options(&mut self, case: &Case, quotings: &[Quoting], place: &Place, options: &mut Options) -> Result<()> {
        if let Some(values) = self.listed_values(case)? {
            for value in values.iter() {
                self.add_value(value, quotings, place, options);
            }
            return Ok(());
        }
        for value in &constants(case) {
            self.add_value(value, quotings, place, options);
        }
        for &quoting in quotings {
            options.of_strings(quoting).extend(self.string(case, quoting)?);
        }
        match self.number(case)? {
            Some(Symbol::Term(term)) => options.scalars.push(term),
            other => options.others.extend(other.map(|symbol| vec![symbol])),
        }
        if case.types.has_any(Types::ARRAY) {
            options.others.extend(self.array(case, place)?);
        }
        if case.types.has_any(Types::OBJECT) {
            options.others.extend(self.object(case, self.notation.keys(), place)?);
        }
        Ok(())
    }

    fn sequences(&mut self, Options { scalars, between_tokens, mut others }: Options) -> Vec<Sequence> {
        if !scalars.is_empty() {
            others.push(vec![Symbol::Term(self.strings.terms.any_of(&scalars))]);
        }
        if let Some(quote) = self.notation.quote_token.filter(|_| !between_tokens.is_empty()) {
            let quote = Symbol::Written(Lark::token(quote));
            others.push(vec![quote.clone(), Symbol::Term(self.strings.terms.any_of(&between_tokens)), quote]);
        }
        others
    }

    /// A comma or a colon, with the space after it.
    fn sign(&self, sign: char) -> Symbol {
        Symbol::Written(self.notation.sign(sign))
    }

    /// The cases of a tool's arguments, which are an object whatever else is left out of its schema.
    fn lists_of_arguments(&mut self, whole: Id) -> Result<Vec<Case>> {
        let mut lists = Vec::new();
        for case in self.few_cases(&[whole])? {
            let Some(values) = self.listed_values(&case)? else {
                lists.push(case);
                continue;
            };
            for value in &values {
                let exactly = self.conditions.exactly(value);
                lists.extend(self.cases(&[exactly], 0)?);
            }
        }
        lists.retain(|case| case.types.has_any(Types::OBJECT));
        Ok(lists)
    }

    /// As many cases as the parser can follow side by side.
    fn few_cases(&mut self, conditions: &[Id]) -> Result<Vec<Case>> {
        let skipped = usize::from(self.lark.detail != Detail::Full);
        let mut cases = Vec::new();
        for most in MAX_CASES.into_iter().skip(skipped) {
            cases = self.cases(conditions, most)?;
            if cases.len() <= 1 || cases.iter().map(objects::width).sum::<usize>() <= objects::MAX_OPTIONAL {
                break;
            }
        }
        Ok(cases)
    }
}
