//! Bounds the text that a grammar leaves no choice about. llguidance follows such a run to its end, and it may have none.

use llguidance::TokenParser;
use llguidance::derivre::NextByte;
use llguidance::earley::ParserRecognizer;
use llguidance::toktrie::{Recognizer, TokTrie};

use super::matcher::refusal;
use crate::error::error;
use crate::{Result, interrupt};

const MAX_FORCED_BYTES: usize = 16 << 10;
const MAX_FORCED_ITEMS: usize = 50_000;
/// Nearly all runs are shorter, and are seen to end without a copy of the parser.
const SHORT_RUN_BYTES: usize = 128;

/// Fails if the run that starts here is too long. The parser stays where it is.
pub fn check(parser: &mut TokenParser) -> Result<()> {
    let is_followed = !parser.parser.currently_forced_bytes().is_empty();
    if is_followed || parser.is_accepting() || parser.parser.with_recognizer(|ahead| trying(ahead, ends_soon)) {
        return Ok(());
    }
    // Only a parser that has taken the bytes can tell whether the reply may end after them.
    let mut ahead = parser.parser.clone();
    let trie = parser.token_env.tok_trie();
    let most_bytes = ahead.get_bytes().len() + MAX_FORCED_BYTES;
    let most_items = ahead.stats().all_items + MAX_FORCED_ITEMS;
    while ahead.get_bytes().len() <= most_bytes && ahead.stats().all_items <= most_items {
        interrupt::check()?;
        if ahead.is_accepting() {
            return Ok(());
        }
        let next = ahead.with_recognizer(|ahead| trying(ahead, |ahead| only_continuation(ahead, trie)));
        let Some(bytes) = next else { return Ok(()) };
        // The id only has to be of a token that is not these bytes.
        ahead.apply_token(&bytes, trie.eos_token()).map_err(refusal)?;
    }
    Err(error!(
        InvalidArgument,
        "it forces more than {MAX_FORCED_BYTES} bytes or {MAX_FORCED_ITEMS} parser items in a row; a rule may have no way out, or a \
         lexeme's repeat may begin as the text after it does"
    ))
}

/// Takes back the bytes that `walk` pushes.
fn trying<T>(recognizer: &mut ParserRecognizer, walk: impl FnOnce(&mut ParserRecognizer) -> T) -> T {
    recognizer.trie_started("forced run");
    let found = walk(recognizer);
    recognizer.trie_finished();
    found
}

fn ends_soon(recognizer: &mut ParserRecognizer) -> bool {
    for _ in 0..SHORT_RUN_BYTES {
        // The lexer cannot be asked about a lexeme that is empty, as at the end of an empty answer.
        if recognizer.lexer_state().has_lowest_match() {
            return false;
        }
        match only_byte(recognizer) {
            Some(TokTrie::SPECIAL_TOKEN_MARKER) => return false,
            Some(byte) if recognizer.try_push_byte(byte) => {}
            _ => return true,
        }
    }
    false
}

/// The one byte that may come next, or the one control token as llguidance spells it.
fn only_continuation(recognizer: &mut ParserRecognizer, trie: &TokTrie) -> Option<Vec<u8>> {
    let byte = only_byte(recognizer)?;
    if byte != TokTrie::SPECIAL_TOKEN_MARKER {
        return recognizer.try_push_byte(byte).then(|| vec![byte]);
    }
    recognizer.try_push_byte(byte).then_some(())?;
    let lexer = recognizer.lexer();
    let lexemes = lexer.lexer_spec().token_range_lexemes(lexer.possible_lexemes(recognizer.lexer_state()));
    let is_allowed = |&token: &u32| lexemes.iter().any(|lexeme| lexeme.contains_token(token));
    let token = only((0..trie.vocab_size() as u32).filter(is_allowed))?;
    Some([&[byte], format!("[{token}]").as_bytes()].concat())
}

fn only_byte(recognizer: &mut ParserRecognizer) -> Option<u8> {
    let state = recognizer.lexer_state();
    let hint = recognizer.lexer_mut().next_byte(state);
    if let NextByte::ForcedByte(byte) = hint {
        return Some(byte);
    }
    // The lexer's examples come first, as they usually settle it.
    let examples = hint.some_bytes();
    let others = (b' '..=u8::MAX).chain(0..b' ').filter(|byte| !examples.contains(byte));
    only(examples.iter().copied().chain(others).filter(|&byte| {
        let is_allowed = recognizer.try_push_byte(byte);
        recognizer.pop_bytes(usize::from(is_allowed));
        is_allowed
    }))
}

fn only<T: PartialEq>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|first| items.all(|other| other == *first))
}
