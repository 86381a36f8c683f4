//! A regex search that can be interrupted, for long texts. It finds what the library's own search finds, by stepping the
//! library's automata through the text: forward to the match's end, and then back to its start.

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::hybrid::regex::{self, Regex};
use regex_automata::{Anchored, HalfMatch, Input, Match};

use crate::error::error;
use crate::{Error, Result, interrupt};

pub struct LongSearch<'a> {
    regex: &'a Regex,
    cache: regex::Cache,
}

/// `None` for patterns that an automaton cannot always follow, such as those with a Unicode word boundary.
pub fn compile(patterns: &[String]) -> Option<Regex> {
    let config = DFA::config().skip_cache_capacity_check(true).unicode_word_boundary(false);
    let regex = Regex::builder().dfa(config).build_many(patterns).ok()?;
    // An empty match may fall inside a character, which only the library's search steps over.
    (!regex.forward().get_nfa().has_empty()).then_some(regex)
}

impl<'a> LongSearch<'a> {
    pub fn new(regex: &'a Regex) -> Self {
        Self { regex, cache: regex.create_cache() }
    }

    pub fn find(&mut self, text: &str) -> Result<Option<Match>> {
        let dfa = self.regex.forward();
        let cache = self.cache.forward_mut();
        let state = dfa.start_state_forward(cache, &Input::new(text)).map_err(gave_up)?;
        let Some(end) = last_match(dfa, cache, state, text.bytes())? else { return Ok(None) };

        let dfa = self.regex.reverse();
        let cache = self.cache.reverse_mut();
        let before_end = Input::new(text).range(..end.offset()).anchored(Anchored::Yes);
        let state = dfa.start_state_reverse(cache, &before_end).map_err(gave_up)?;
        let back = last_match(dfa, cache, state, text[..end.offset()].bytes().rev())?;
        let len = back.expect("a match has a start").offset();
        Ok(Some(Match::new(end.pattern(), end.offset() - len..end.offset())))
    }
}

/// The last match before the automaton dies, and how many of the bytes it takes.
fn last_match(
    dfa: &DFA,
    cache: &mut Cache,
    mut state: LazyStateID,
    bytes: impl ExactSizeIterator<Item = u8>,
) -> Result<Option<HalfMatch>> {
    let len = bytes.len();
    let mut last = None;
    for (taken, byte) in bytes.enumerate() {
        interrupt::check_at(taken)?;
        // A state tells of the match that ended before its byte.
        state = dfa.next_state(cache, state, byte).map_err(gave_up)?;
        if state.is_match() {
            last = Some(HalfMatch::new(dfa.match_pattern(cache, state, 0), taken));
        } else if state.is_dead() {
            return Ok(last);
        }
    }
    state = dfa.next_eoi_state(cache, state).map_err(gave_up)?;
    Ok(if state.is_match() { Some(HalfMatch::new(dfa.match_pattern(cache, state, 0), len)) } else { last })
}

/// The automata are set never to give up.
fn gave_up(cause: impl std::fmt::Display) -> Error {
    error!(Internal, "splitting text into words: {cause}")
}
