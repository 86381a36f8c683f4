//! Regular languages that can be combined, asked what they hold, and written as Lark's terminals.

use std::collections::HashMap;

pub use llguidance::derivre::ExprRef as Term;
use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};

use super::Lark;
use crate::Result;
use crate::error::error;

/// The work for deciding whether one language is empty. The lexer has to decide the same for each of its states.
const EMPTINESS_FUEL: u64 = 20_000;
/// The work for comparing two languages, which is done only once.
const COMPARING_FUEL: u64 = 500_000;
/// Lark counts repeats in 31 bits, and no reply is this long.
const MAX_REPEATS: u64 = 1 << 30;

/// How many times something may occur.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub least: u64,
    pub most: Option<u64>,
}

impl Count {
    pub const ANY: Self = Self { least: 0, most: None };
    pub const OPTIONAL: Self = Self { least: 0, most: Some(1) };

    pub fn at_least(least: u64) -> Self {
        Self { least, most: None }
    }

    pub fn at_most(most: u64) -> Self {
        Self { least: 0, most: Some(most) }
    }

    pub fn allows(self, count: u64) -> bool {
        count >= self.least && self.most.is_none_or(|most| count <= most)
    }

    pub fn is_impossible(self) -> bool {
        !self.allows(self.least)
    }

    pub fn and(self, other: Self) -> Self {
        Self { least: self.least.max(other.least), most: self.most.into_iter().chain(other.most).min() }
    }

    /// What is left once there have been `done`.
    pub fn after(self, done: u64) -> Self {
        Self { least: self.least.saturating_sub(done), most: self.most.map(|most| most.saturating_sub(done)) }
    }

    fn within_reach(self) -> Self {
        Self { least: self.least.min(MAX_REPEATS), most: self.most.filter(|&most| most <= MAX_REPEATS) }
    }

    /// Lark's operator.
    pub fn operator(self) -> String {
        match self.within_reach() {
            Self::ANY => "*".to_owned(),
            Self::OPTIONAL => "?".to_owned(),
            Self { least, most } => Lark::repeats(least, most),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ByteSet([u32; 8]);

impl ByteSet {
    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn meets(self, other: Self) -> bool {
        self.0.iter().zip(other.0).any(|(own, other)| own & other != 0)
    }
}

#[derive(Clone)]
enum Spelling {
    /// Lark that may stand anywhere: a string, an expression, or the name of a terminal that has been written.
    Atom(String),
    Joined {
        parts: Vec<Term>,
        separator: &'static str,
    },
    Repeat(Term, Count),
    Not(Term),
}

/// Terms that are built alike are equal. They are to be written to one [`Lark`].
pub struct Terms {
    expressions: ExprSet,
    derivatives: DerivCache,
    emptiness: RelevanceCache,
    spellings: HashMap<Term, Spelling>,
    parsed: HashMap<String, Term>,
}

impl Terms {
    pub fn new() -> Self {
        let spellings = HashMap::from([
            (Term::EMPTY_STRING, Spelling::Atom(Lark::NOTHING.to_owned())),
            (Term::NO_MATCH, Spelling::Atom(r#"("a" & "b")"#.to_owned())),
        ]);
        Self {
            expressions: ExprSet::new(256),
            derivatives: DerivCache::new(),
            emptiness: RelevanceCache::new(),
            spellings,
            parsed: HashMap::new(),
        }
    }

    fn spelled(&mut self, term: Term, spelling: Spelling) -> Term {
        self.spellings.entry(term).or_insert(spelling);
        term
    }

    pub fn literal(&mut self, text: &str) -> Term {
        let term = self.expressions.mk_literal(text);
        self.spelled(term, Spelling::Atom(Lark::literal(text)))
    }

    /// An expression that we have written.
    pub fn regex(&mut self, regex: &str) -> Result<Term> {
        if let Some(&term) = self.parsed.get(regex) {
            return Ok(term);
        }
        let term = self.expressions.parse_expr(regex_syntax::Parser::new(), regex, false);
        let term = term.map_err(|cause| error!(InvalidArgument, "{:.400}", cause.to_string()))?;
        self.parsed.insert(regex.to_owned(), term);
        Ok(self.spelled(term, Spelling::Atom(format!("/{}/", llguidance::regex_to_lark(regex, "")))))
    }

    pub fn sequence(&mut self, parts: &[Term]) -> Term {
        let term = self.expressions.mk_concat_vec(parts);
        self.spelled(term, Spelling::Joined { parts: parts.to_vec(), separator: " " })
    }

    pub fn any_of(&mut self, parts: &[Term]) -> Term {
        let term = self.expressions.mk_or(&mut parts.to_vec());
        self.spelled(term, Spelling::Joined { parts: parts.to_vec(), separator: " | " })
    }

    /// There must be a part.
    pub fn all_of(&mut self, parts: &[Term]) -> Term {
        let term = self.expressions.mk_and(&mut parts.to_vec());
        self.spelled(term, Spelling::Joined { parts: parts.to_vec(), separator: " & " })
    }

    pub fn without(&mut self, term: Term, unwanted: Term) -> Term {
        let others = self.expressions.mk_not(unwanted);
        self.spelled(others, Spelling::Not(unwanted));
        self.all_of(&[term, others])
    }

    pub fn repeat(&mut self, item: Term, count: Count) -> Term {
        if count.is_impossible() {
            return Term::NO_MATCH;
        }
        let Count { least, most } = count.within_reach();
        let term = self.expressions.mk_repeat(item, least as u32, most.map_or(u32::MAX, |most| most as u32));
        self.spelled(term, Spelling::Repeat(item, count))
    }

    /// What may follow `byte` at the start of the term. It cannot be written.
    fn after(&mut self, term: Term, byte: u8) -> Term {
        self.derivatives.derivative(&mut self.expressions, term, byte)
    }

    pub fn matches(&mut self, term: Term, text: &str) -> bool {
        let rest = text.bytes().fold(term, |rest, byte| self.after(rest, byte));
        self.expressions.is_nullable(rest)
    }

    pub fn may_be_empty_text(&self, term: Term) -> bool {
        self.expressions.is_nullable(term)
    }

    /// `None` if that is too hard to tell.
    pub fn is_empty(&mut self, term: Term) -> Option<bool> {
        self.is_empty_within(term, EMPTINESS_FUEL)
    }

    fn is_empty_within(&mut self, term: Term, fuel: u64) -> Option<bool> {
        self.emptiness.is_non_empty_limited(&mut self.expressions, term, fuel).ok().map(|has_text| !has_text)
    }

    /// At least the bytes that its texts begin with.
    pub fn first_bytes(&mut self, term: Term) -> ByteSet {
        let mut bytes = ByteSet::default();
        for byte in (0..=u8::MAX).filter(|&byte| self.after(term, byte) != Term::NO_MATCH) {
            bytes.0[usize::from(byte / 32)] |= 1 << (byte % 32);
        }
        bytes
    }

    /// Whether some text that is not empty may be in both.
    pub fn may_overlap(&mut self, one: Term, other: Term) -> bool {
        let both = self.expressions.mk_and(&mut vec![one, other, Term::NON_EMPTY_BYTE_STRING]);
        self.is_empty_within(both, COMPARING_FUEL) != Some(true)
    }

    /// Whether a text of `long` may begin with one of `short` that is not empty, and then one of the bytes.
    pub fn may_run_past(&mut self, long: Term, short: Term, next: ByteSet) -> bool {
        let short = self.expressions.mk_and(&mut vec![short, Term::NON_EMPTY_BYTE_STRING]);
        let next = self.expressions.mk_byte_set(&next.0);
        let longer = self.expressions.mk_concat_vec(&[short, next, Term::ANY_BYTE_STRING]);
        let both = self.expressions.mk_and(&mut vec![long, longer]);
        self.is_empty_within(both, COMPARING_FUEL) != Some(true)
    }

    /// The work done so far, in steps of some tens of nanoseconds.
    pub fn work(&self) -> u64 {
        self.expressions.cost()
    }

    /// Returns what stands for the term in a rule.
    pub fn write(&mut self, term: Term, lark: &mut Lark) -> String {
        let body = match self.spellings[&term].clone() {
            Spelling::Atom(atom) => return atom,
            Spelling::Joined { parts, separator } => {
                parts.iter().map(|&part| self.write(part, lark)).collect::<Vec<_>>().join(separator)
            }
            Spelling::Repeat(item, count) => self.write(item, lark) + &count.operator(),
            Spelling::Not(unwanted) => format!("~{}", self.write(unwanted, lark)),
        };
        let name = lark.terminal(&body);
        self.spellings.insert(term, Spelling::Atom(name.clone()));
        name
    }
}
