//! Follows one reply through its grammar. No call here keeps to a deadline, so none is made by a step.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::toktrie::SimpleVob;

use super::forced_run;
use super::parsers::ParserMaker;
use crate::error::{catch_panic, ensure, error};
use crate::{Error, Result};

/// The most of llguidance's message that an error quotes; it may hold the whole grammar.
const MAX_CAUSE_CHARACTERS: usize = 400;
/// Copying a lexer with more states than this may take longer than a mask, and gets one part in so many of the time.
const SMALL_LEXER_STATES: usize = 500;
const COPY_SHARE: u32 = 20;

const TOO_INTRICATE: &str = "its expressions are too large or intricate to follow";
const TOO_AMBIGUOUS: &str = "it leaves too many ways open at one place";
/// For those of llguidance's messages that speak of its own options and limits.
const OUR_WORDS: [(&str, &str); 11] = [
    ("initial lexer configuration", TOO_INTRICATE),
    ("lexer precomputation failed", TOO_INTRICATE),
    ("fuel exhausted", TOO_INTRICATE),
    ("relevance check fuel", TOO_INTRICATE),
    ("lexer error", TOO_INTRICATE),
    ("too many expressions", TOO_INTRICATE),
    ("too many states", TOO_INTRICATE),
    ("grammar size (number of symbols)", "it has too many rules"),
    ("Too many items", TOO_AMBIGUOUS),
    ("Current row has", TOO_AMBIGUOUS),
    ("coerce_one_of", "%json cannot follow a oneOf whose options overlap; use anyOf, or the request's json_schema"),
];

pub struct Matcher {
    parser: TokenParser,
    /// The tokens that must come next. The parser is already past them.
    forced: VecDeque<u32>,
    end_token: u32,
    /// Whether the next token's mask has been made.
    has_mask: bool,
    scout: Option<Box<Scout>>,
    /// No scout is copied before this.
    next_copy: Option<Instant>,
    /// The parser shares their contents. This makes them count as in use.
    tries: Arc<ParserMaker>,
}

/// A copy of a reply's matcher, which makes the masks of its drafts.
///
/// A mask may add to the lexer's tables, and the limits count that work. So the reply's own lexer makes the masks of the
/// tokens that are taken and no others, and a scout is used only while its tables equal those. Whatever passes in the
/// scout then passes in the reply, and a grammar fails at the same token with speculation as without.
struct Scout {
    matcher: Matcher,
    copied_at: LexerWork,
}

/// It changes whenever a lexer's tables do.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LexerWork {
    fuel: usize,
    states: usize,
    transitions: usize,
}

pub(super) fn refusal(cause: impl Display) -> Error {
    let cause = format!("{cause:#}");
    if let Some((_, ours)) = OUR_WORDS.iter().find(|(theirs, _)| cause.contains(theirs)) {
        return error!(InvalidArgument, "{ours}");
    }
    // Lines with a gutter quote the source.
    let lines =
        cause.lines().filter(|line| !line.get(4..).is_some_and(|rest| rest.starts_with(" | ")) && line.trim() != "^");
    let cause = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    error!(InvalidArgument, "{cause:.MAX_CAUSE_CHARACTERS$}")
}

impl Matcher {
    pub(super) fn new(mut parser: TokenParser, end_token: u32, tries: Arc<ParserMaker>) -> Result<Self> {
        parser.start_without_prompt();
        let mut matcher = Self::with_parts(parser, VecDeque::new(), end_token, tries);
        matcher.find_forced()?;
        Ok(matcher)
    }

    /// One that shares nothing with this one, so that no request's limits depend on another's use of them.
    pub(super) fn separate(&self) -> Self {
        self.with_parser(self.parser.deep_clone())
    }

    fn with_parts(parser: TokenParser, forced: VecDeque<u32>, end_token: u32, tries: Arc<ParserMaker>) -> Self {
        Self { parser, forced, end_token, has_mask: false, scout: None, next_copy: None, tries }
    }

    fn with_parser(&self, parser: TokenParser) -> Self {
        Self::with_parts(parser, self.forced.clone(), self.end_token, self.tries.clone())
    }

    fn lexer_work(&self) -> LexerWork {
        let stats = self.parser.parser.lexer_stats();
        LexerWork { fuel: stats.total_fuel_spent, states: stats.num_states, transitions: stats.num_transitions }
    }

    /// Takes the scout, unless its lexer or this one has changed since it was copied.
    fn take_equal_scout(&mut self) -> Option<Box<Scout>> {
        let scout = self.scout.take()?;
        (self.lexer_work() == scout.copied_at && scout.matcher.lexer_work() == scout.copied_at).then_some(scout)
    }

    fn copy_scout(&mut self) -> Option<Box<Scout>> {
        let start = Instant::now();
        if self.next_copy.is_some_and(|allowed| start < allowed) {
            return None;
        }
        let scout = Box::new(Scout { matcher: self.separate(), copied_at: self.lexer_work() });
        if scout.copied_at.states > SMALL_LEXER_STATES {
            self.next_copy = Some(start + COPY_SHARE * start.elapsed());
        }
        Some(scout)
    }

    /// May lend `explore` a copy to take further, once the next mask is made. If that fails, this matcher is unharmed.
    pub fn look_ahead(&mut self, explore: impl FnOnce(&mut Self) -> Result<()>) {
        let Some(scout) = self.take_equal_scout().or_else(|| self.copy_scout()) else { return };
        // A clone shares the lexer's tables, so it is cheap.
        let mut ahead = Self { has_mask: true, ..scout.matcher.with_parser(scout.matcher.parser.clone()) };
        if catch_panic(|| explore(&mut ahead)).is_ok() {
            self.scout = Some(scout);
        }
    }

    /// The tokens that the grammar leaves no choice about, with an end token if they complete it.
    pub fn forced(&self) -> impl Iterator<Item = u32> {
        self.forced.iter().copied()
    }

    /// The token must be allowed, and not an end token. Its mask is made first if it has not been, so that the lexer is
    /// built the same way however the token came.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        match self.take_equal_scout() {
            // Any mask that it made in this one's place added nothing to the tables.
            Some(mut scout) => self.scout = catch_panic(|| scout.matcher.advance(token)).ok().map(|()| scout),
            None if !self.has_mask && self.forced.is_empty() => _ = self.compute_mask()?,
            None => {}
        }
        self.advance(token)
    }

    fn advance(&mut self, token: u32) -> Result<()> {
        self.has_mask = false;
        match self.forced.pop_front() {
            Some(forced) => {
                ensure!(forced == token, Internal, "token {token} came where {forced} was forced");
            }
            None => _ = self.parser.consume_token(token).map_err(refusal)?,
        }
        if self.forced.is_empty() { self.find_forced() } else { Ok(()) }
    }

    fn find_forced(&mut self) -> Result<()> {
        if !self.parser.check_stop().map_err(refusal)? {
            forced_run::check(&mut self.parser)?;
            self.forced.extend(self.parser.consume_ff_tokens().map_err(refusal)?);
            if self.forced.is_empty() || !self.parser.check_stop().map_err(refusal)? {
                return Ok(());
            }
        }
        self.forced.push_back(self.end_token);
        Ok(())
    }

    /// Sets the bits of the tokens that may come next: at least one.
    pub fn write_mask(&mut self, mask: &mut [u32]) -> Result<()> {
        if let Some(&forced) = self.forced.front() {
            mask.fill(0);
            mask[forced as usize / 32] = 1 << (forced % 32);
            return Ok(());
        }
        mask.copy_from_slice(&self.compute_mask()?.as_slice()[..mask.len()]);
        Ok(())
    }

    fn compute_mask(&mut self) -> Result<SimpleVob> {
        self.has_mask = true;
        self.parser.compute_mask().map_err(|cause| match self.parser.stop_reason() {
            StopReason::NoExtensionBias => error!(InvalidArgument, "it allows no token here, and no end"),
            _ => refusal(cause),
        })
    }
}
