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
    /// No copy is lent before this.
    next_copy: Option<Instant>,
    /// The parser shares their contents. This makes them count as in use.
    tries: Arc<ParserMaker>,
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
        let mut matcher = Self { parser, forced: VecDeque::new(), end_token, has_mask: false, next_copy: None, tries };
        matcher.find_forced()?;
        Ok(matcher)
    }

    /// One that shares nothing with this one, so that no request's limits depend on another's use of them.
    pub(super) fn separate(&self) -> Self {
        Self { parser: self.parser.deep_clone(), forced: self.forced.clone(), tries: self.tries.clone(), ..*self }
    }

    /// May lend `explore` a copy to take along a draft. If that fails, this matcher is unharmed.
    ///
    /// A mask may add to the lexer's tables, and the limits count that work. This lexer makes the mask of each token that
    /// is taken and no other, and the copy is a fresh one. So whatever passes in the copy passes here, and a grammar
    /// fails at the same token with speculation as without.
    pub fn look_ahead(&mut self, explore: impl FnOnce(&mut Self) -> Result<()>) {
        let start = Instant::now();
        if self.next_copy.is_some_and(|allowed| start < allowed) {
            return;
        }
        let mut copy = self.separate();
        if self.parser.parser.lexer_stats().num_states > SMALL_LEXER_STATES {
            self.next_copy = Some(start + COPY_SHARE * start.elapsed());
        }
        _ = catch_panic(|| explore(&mut copy));
    }

    /// The tokens that the grammar leaves no choice about, with an end token if they complete it.
    pub fn forced(&self) -> impl Iterator<Item = u32> {
        self.forced.iter().copied()
    }

    /// The token must be allowed, and not an end token. Its mask is made first if it has not been, so that the lexer is
    /// built the same way however the token came.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if !self.has_mask && self.forced.is_empty() {
            self.compute_mask()?;
        }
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
