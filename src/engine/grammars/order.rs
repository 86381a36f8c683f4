//! Builds the matcher of a sequence whose grammar has left the cache, or that lost its matcher while it was preempted.
//! A preparation thread does this, as it may take long.

use std::sync::Arc;

use super::{GrammarCache, NamedGrammar};
use crate::constraint::Matcher;
use crate::error::catch_panic;
use crate::sched::SequenceId;
use crate::{Result, interrupt};

pub struct MatcherOrder {
    pub id: SequenceId,
    /// Tells it from the sequence's earlier orders, which may be for other tokens.
    pub serial: u64,
    pub grammar: Arc<NamedGrammar>,
    /// The reply so far.
    pub tokens: Vec<u32>,
}

pub struct BuiltMatcher {
    pub id: SequenceId,
    pub serial: u64,
    pub matcher: Result<Box<Matcher>>,
}

impl MatcherOrder {
    pub fn build(self, cache: &GrammarCache) -> BuiltMatcher {
        BuiltMatcher { id: self.id, serial: self.serial, matcher: catch_panic(|| self.replay(cache)) }
    }

    fn replay(&self, cache: &GrammarCache) -> Result<Box<Matcher>> {
        let mut matcher = Box::new(cache.find_or_compile(&self.grammar)?.matcher());
        for &token in &self.tokens {
            interrupt::check()?;
            matcher.accept(token)?;
        }
        Ok(matcher)
    }
}
