//! Arguments between tags, where a string has no quotes. Only the schema tells the string `1` from the number, so the
//! grammar and the reader of a call go by the same [`TaggedTypes`].

use std::collections::BTreeMap;
use std::ops::Index;

use serde_json::Value;

use super::cases::{Case, comparable};
use super::conditions::{Id, Types};
use super::notation::{Notation, Quoting};
use super::{Builder, Options, Place};
use crate::Result;
use crate::lark::{Count, Lark, Rule, Symbol, Term};
use crate::text::call_format::TAG_END;

/// Text in which no line but the first starts with a tag.
const NO_TAG_LINE: &str = r"([^\n]|\n+[^\n<])*\n*";

/// What each of a tool's arguments may be.
#[derive(Default)]
pub struct TaggedTypes {
    /// Sorted by name. `None` stands for any that is not listed.
    arguments: Vec<(Option<String>, TaggedArgument)>,
}

pub struct TaggedArgument {
    /// Whether it may be a string, and all of its strings can do without quotes. Otherwise it is written as JSON.
    pub has_bare_text: bool,
    /// Its types but the string.
    pub other_types: Types,
    cases: Vec<Case>,
}

impl TaggedTypes {
    pub const NONE: &Self = &Self { arguments: Vec::new() };

    /// The schema has been normalized.
    pub fn new(schema: &Value) -> Result<Self> {
        let mut unused = Lark::default();
        let (mut builder, whole) = Builder::new(schema, Notation::ANSWER, &mut unused)?;
        let mut cases = BTreeMap::<Option<String>, Vec<Case>>::new();
        for list in builder.lists_of_arguments(whole)? {
            for name in list.listed_names() {
                let conditions = builder.conditions_of_member(&list, name)?;
                cases.entry(Some(name.clone())).or_default().extend(builder.few_cases(&conditions)?);
            }
            for kind in builder.other_names(&list, Quoting::Name)? {
                cases.entry(None).or_default().extend(builder.few_cases(&kind.conditions)?);
            }
        }
        Ok(Self { arguments: cases.into_iter().map(|(name, cases)| (name, TaggedArgument::new(cases))).collect() })
    }

    /// The index of the argument.
    pub fn find(&self, name: &[u8]) -> Option<usize> {
        self.position(Some(name)).or_else(|| self.position(None))
    }

    fn position(&self, wanted: Option<&[u8]>) -> Option<usize> {
        self.arguments.binary_search_by_key(&wanted, |(name, _)| name.as_ref().map(String::as_bytes)).ok()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().filter_map(|(name, _)| name.as_deref())
    }

    fn has_bare_text(&self, name: Option<&str>) -> bool {
        let index = name.map_or_else(|| self.position(None), |name| self.find(name.as_bytes()));
        index.is_some_and(|index| self[index].has_bare_text)
    }
}

impl Index<usize> for TaggedTypes {
    type Output = TaggedArgument;

    fn index(&self, index: usize) -> &TaggedArgument {
        &self.arguments[index].1
    }
}

impl TaggedArgument {
    fn new(cases: Vec<Case>) -> Self {
        let mut types = Types::NONE;
        let mut needs_quotes = false;
        for case in &cases {
            let Some(values) = case.listed_values() else {
                types = types.or(case.types);
                continue;
            };
            for value in values {
                types = types.or(Types::of(value));
                needs_quotes |= value.as_str().is_some_and(|text| format!("{text}\n").contains(TAG_END));
            }
        }
        let has_bare_text = types.has_any(Types::STRING) && !needs_quotes;
        Self { has_bare_text, other_types: types.without(Types::STRING), cases }
    }

    /// Whether the value fits, as far as can be seen without looking into its parts.
    pub fn may_hold(&self, value: &Value) -> bool {
        let value = comparable(value);
        let is_among = |listed: Vec<&Value>| listed.into_iter().any(|other| comparable(other) == value);
        self.cases.iter().any(|case| case.may_allow(&value) && case.listed_values().is_none_or(is_among))
    }
}

impl Builder<'_> {
    /// An argument's value and the tag that ends it. `name` is `None` if the schema does not list it.
    pub(super) fn tagged_value(&mut self, name: Option<&str>, conditions: &[Id], place: Place) -> Result<Rule> {
        let has_bare_text = self.notation.tagged_types.has_bare_text(name);
        let quoting = if has_bare_text { Quoting::Tag } else { Quoting::Json };
        let mut options = Options::default();
        for case in self.few_cases(conditions)? {
            self.add_options(&case, &[quoting], &place, &mut options)?;
        }
        let end = Symbol::Text(TAG_END);
        let mut sequences = Vec::new();
        if !options.scalars.contains(&self.strings.of_length(Count::ANY, Quoting::Tag)) {
            sequences.extend(options.others.into_iter().map(|other| [other, vec![end.clone()]].concat()));
        }
        if !options.scalars.is_empty() {
            let scalars = self.strings.terms.any_of(&options.scalars);
            let scalars = self.strings.terms.write(scalars, self.lark);
            sequences.push(vec![Symbol::Written(self.lark.until(&scalars, TAG_END))]);
        }
        let rule = self.rules.add(sequences);
        self.places.insert(rule, place);
        Ok(rule)
    }

    /// The lexer would run over a closing tag that comes before its string may end, so none may come there. This is for
    /// a string with any demand but its length.
    pub(super) fn text_without_tags(&mut self) -> Result<Term> {
        self.strings.terms.regex(NO_TAG_LINE)
    }

    /// The same for a length alone. An intersection with a long one exhausts the lexer, so the start of the text has
    /// either no line end or no bracket.
    pub(super) fn tagged_text_of_length(&mut self, length: Count) -> Result<Term> {
        let rest = self.strings.of_length(length.after(length.least), Quoting::Tag);
        if length.least == 0 {
            return Ok(rest);
        }
        let terms = &mut self.strings.terms;
        let times = |count| Count { least: count, most: Some(count) };
        let [in_line, not_bracket, neither] = [terms.regex(r"[^\n]")?, terms.regex("[^<]")?, terms.regex(r"[^<\n]")?];
        let one_line = terms.repeat(in_line, times(length.least));
        let no_bracket = terms.repeat(not_bracket, times(length.least - 1));
        let no_bracket = terms.sequence(&[no_bracket, neither]);
        let start = terms.any_of(&[one_line, no_bracket]);
        Ok(terms.sequence(&[start, rest]))
    }
}
