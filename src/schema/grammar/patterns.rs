//! Turns a schema's `pattern` into the set of strings that match it.

use fancy_regex::{Assertion, Expr, LookAround};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use super::notation::Quoting;
use crate::Result;
use crate::lark::{Count, Term, Terms};

/// All the strings that match a pattern, and unless it is exact, others too.
#[derive(Clone, Copy)]
pub struct Matching {
    pub term: Term,
    pub is_exact: bool,
}

/// Whether a place in a pattern is the start of the string.
#[derive(Clone, Copy, PartialEq)]
enum AtStart {
    Yes,
    No,
    Maybe,
}

pub struct Translator<'a> {
    terms: &'a mut Terms,
    quoting: Quoting,
    quote: Term,
    character: Term,
    /// Any characters and the closing quote.
    any_rest: Term,
    /// Whether all of the pattern has been followed so far.
    is_exact: bool,
}

impl<'a> Translator<'a> {
    pub fn new(terms: &'a mut Terms, quoting: Quoting, character: Term) -> Self {
        let quote = terms.literal(quoting.quote());
        let text = terms.repeat(character, Count::ANY);
        let any_rest = terms.sequence(&[text, quote]);
        Self { terms, quoting, quote, character, any_rest, is_exact: true }
    }

    /// The strings that have a match anywhere.
    pub fn search(mut self, expression: &Expr) -> Result<Matching> {
        let at_start = self.then(expression, self.any_rest, AtStart::Yes)?;
        let later = self.then(expression, self.any_rest, AtStart::No)?;
        let skipped = self.terms.repeat(self.character, Count::at_least(u64::from(at_start != later)));
        let mut text = self.terms.sequence(&[skipped, later]);
        if at_start != later {
            text = self.terms.any_of(&[at_start, text]);
        }
        Ok(Matching { term: self.terms.sequence(&[self.quote, text]), is_exact: self.is_exact })
    }

    /// A match of the expression and then `rest`, which runs to the closing quote. So a lookahead is what it asks for
    /// intersected with the rest.
    fn then(&mut self, expression: &Expr, rest: Term, at_start: AtStart) -> Result<Term> {
        crate::interrupt::check()?;
        if !has_assertion(expression) {
            let own = self.plain(expression)?;
            return Ok(self.terms.sequence(&[own, rest]));
        }
        Ok(match expression {
            Expr::Concat(parts) => {
                let first_text = parts.iter().position(|part| !is_assertion(part)).unwrap_or(parts.len());
                let mut rest = rest;
                for (index, part) in parts.iter().enumerate().rev() {
                    let is_sure = index <= first_text || at_start == AtStart::No;
                    rest = self.then(part, rest, if is_sure { at_start } else { AtStart::Maybe })?;
                }
                rest
            }
            Expr::Alt(options) => {
                let options = options.iter().map(|option| self.then(option, rest, at_start));
                let options = options.collect::<Result<Vec<_>>>()?;
                self.terms.any_of(&options)
            }
            Expr::Group(inner) => self.then(inner, rest, at_start)?,
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                let present = self.then(child, rest, at_start)?;
                self.terms.any_of(&[present, rest])
            }
            Expr::Assertion(Assertion::StartText) if at_start == AtStart::Yes => rest,
            Expr::Assertion(Assertion::StartText) if at_start == AtStart::No => Term::NO_MATCH,
            Expr::Assertion(Assertion::EndText) if self.terms.matches(rest, self.quoting.quote()) => self.quote,
            Expr::Assertion(Assertion::EndText) => Term::NO_MATCH,
            Expr::LookAround(wanted, LookAround::LookAhead) => {
                let wanted = self.then(wanted, self.any_rest, at_start)?;
                self.terms.all_of(&[rest, wanted])
            }
            Expr::LookAround(unwanted, LookAround::LookAheadNeg) => {
                let was_exact = std::mem::replace(&mut self.is_exact, true);
                let unwanted = self.then(unwanted, self.any_rest, at_start)?;
                let others = if self.is_exact { self.terms.without(rest, unwanted) } else { rest };
                self.is_exact &= was_exact;
                others
            }
            _ => {
                let own = self.plain(expression)?;
                self.terms.sequence(&[own, rest])
            }
        })
    }

    /// What the expression matches if all its assertions hold.
    fn plain(&mut self, expression: &Expr) -> Result<Term> {
        Ok(match expression {
            Expr::Empty => Term::EMPTY_STRING,
            Expr::Any { newline: true, .. } => self.character,
            Expr::Any { newline: false, .. } => self.class(".", false)?,
            Expr::Literal { val, casei: false } => self.terms.literal(&self.quoting.escape(val)),
            Expr::Literal { val, casei: true } => self.class(&regex_syntax::escape(val), true)?,
            Expr::Delegate { inner, casei } => self.class(inner, *casei)?,
            Expr::Group(inner) => self.plain(inner)?,
            Expr::Concat(parts) | Expr::Alt(parts) => {
                let parts = parts.iter().map(|part| self.plain(part)).collect::<Result<Vec<_>>>()?;
                if matches!(expression, Expr::Alt(_)) { self.terms.any_of(&parts) } else { self.terms.sequence(&parts) }
            }
            Expr::Repeat { child, lo, hi, .. } => {
                let item = self.plain(child)?;
                self.terms.repeat(item, Count { least: *lo as u64, most: (*hi != usize::MAX).then_some(*hi as u64) })
            }
            Expr::Assertion(_) | Expr::LookAround(..) => {
                self.is_exact = false;
                Term::EMPTY_STRING
            }
            _ => self.any_text(),
        })
    }

    /// In place of what cannot be followed, such as a backreference.
    fn any_text(&mut self) -> Term {
        self.is_exact = false;
        self.terms.repeat(self.character, Count::ANY)
    }

    /// One character of a class in Rust's syntax.
    fn class(&mut self, source: &str, ignores_case: bool) -> Result<Term> {
        let parsed = regex_syntax::ParserBuilder::new().case_insensitive(ignores_case).build().parse(source);
        let mut class = match parsed.map(|parsed| parsed.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => class,
            Ok(HirKind::Class(class)) if class.is_empty() => return Ok(Term::NO_MATCH),
            Ok(HirKind::Literal(text)) => {
                return Ok(self.terms.literal(&self.quoting.escape(&String::from_utf8_lossy(&text.0))));
            }
            _ => return Ok(self.any_text()),
        };
        let specials = self.quoting.special_characters().iter();
        let mut specials = ClassUnicode::new(specials.map(|&(first, last)| ClassUnicodeRange::new(first, last)));
        specials.intersect(&class);
        class.difference(&specials);

        let escapes = specials.iter().flat_map(|range| range.start()..=range.end());
        let mut options: Vec<String> =
            escapes.map(|special| regex_syntax::escape(&self.quoting.escape(&special.to_string()))).collect();
        let range =
            |range: &ClassUnicodeRange| format!(r"\x{{{:x}}}-\x{{{:x}}}", range.start() as u32, range.end() as u32);
        if !class.ranges().is_empty() {
            options.push(format!("[{}]", class.iter().map(range).collect::<String>()));
        }
        self.terms.regex(&options.join("|"))
    }
}

fn is_assertion(expression: &Expr) -> bool {
    matches!(expression, Expr::Assertion(_) | Expr::LookAround(..))
}

fn has_assertion(expression: &Expr) -> bool {
    match expression {
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().any(has_assertion),
        Expr::Group(inner) => has_assertion(inner),
        Expr::Repeat { child, .. } => has_assertion(child),
        _ => is_assertion(expression),
    }
}
