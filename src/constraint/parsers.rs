//! Makes llguidance's parsers for one vocabulary.
//!
//! Its own factory compiles a grammar in one call that cannot be interrupted. Here the same stages are called one by
//! one, with a look at the interrupt after each, and the result takes the place of a blank parser's grammar.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::Parser;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokTrie, TokenizerEnv};
use llguidance::{ParserFactory, TokenParser, panic_utils};

use super::matcher::refusal;
use super::slices::{self, Slices};
use crate::{Result, interrupt};

/// A state takes up to 2 KB.
const MAX_LEXER_STATES: usize = 100_000;
/// Each optional property of an object takes a few.
const MAX_ITEMS_IN_ROW: usize = 8000;
/// Where a GBNF grammar's lexemes are single characters, the parser takes part in the walk over the whole vocabulary.
const MAX_ITEMS_IN_MASK: usize = 2_000_000;

/// It holds the vocabulary tries, which all of its parsers share.
pub struct ParserMaker {
    /// It has the vocabulary, the slices and the limits, and a grammar that is never used.
    blank: TokenParser,
    bytes: usize,
}

impl ParserMaker {
    pub fn new(vocabulary: TokEnv) -> Result<Self> {
        let trie = vocabulary.tok_trie();
        let slices = Slices::new(vocabulary.clone())?;
        interrupt::check()?;

        // A factory copies its vocabulary's trie twice, so it gets one that has only the ids of the end tokens.
        let ids = TokTrie::from(trie.info(), &vec![Vec::new(); trie.vocab_size()]).with_eos_tokens(trie.eos_tokens());
        let bytes = slices.tries().chain([trie, &ids]).map(trie_bytes).sum();
        interrupt::check()?;
        let ids: TokEnv = Arc::new(ApproximateTokEnv::new(ids));
        let mut factory = ParserFactory::new(&ids, Default::default(), &[]).map_err(refusal)?;
        *factory.quiet().limits_mut() = ParserLimits {
            max_lexer_states: MAX_LEXER_STATES,
            max_items_in_row: MAX_ITEMS_IN_ROW,
            step_max_items: MAX_ITEMS_IN_MASK,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        let mut blank = factory.create_parser(TopLevelGrammar::from_regex("a")).map_err(refusal)?;
        blank.bias_computer = Arc::new(slices);
        blank.token_env = vocabulary;
        Ok(Self { blank, bytes })
    }

    /// An estimate.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn parser(&self, grammar: TopLevelGrammar) -> Result<TokenParser> {
        let vocabulary = &self.blank.token_env;
        let limits = &self.blank.limits;
        // llguidance refuses some grammars with a panic, which its own wrapper turns into an error without printing.
        let compiled = panic_utils::catch_unwind(AssertUnwindSafe(|| {
            let source = GrammarInit::Serialized(grammar);
            let (mut rules, mut lexemes) = source.to_internal(Some(vocabulary.clone()), limits.clone())?;
            lexemes.add_extra_lexemes(&slices::patterns());
            interrupt::check()?;
            rules = rules.optimize();
            interrupt::check()?;
            let compiled = Arc::new(rules.compile(lexemes, limits)?);
            interrupt::check()?;
            let interruptible =
                Arc::new(InterruptibleVocabulary { vocabulary: vocabulary.clone(), is_set: AtomicBool::new(true) });
            let parser = Parser::new(interruptible.clone(), compiled, limits.clone(), Arc::default());
            interruptible.is_set.store(false, Relaxed);
            parser
        }));
        interrupt::check()?;
        let mut parser = self.blank.clone();
        parser.parser = compiled.map_err(refusal)?;
        Ok(parser)
    }
}

/// A new parser walks the whole trie for each large lexeme, and asks for the trie each time. While this is set, an
/// interrupt unwinds from there, which calls no panic hook and drops only the unfinished parser.
struct InterruptibleVocabulary {
    vocabulary: TokEnv,
    is_set: AtomicBool,
}

impl TokenizerEnv for InterruptibleVocabulary {
    fn tok_trie(&self) -> &TokTrie {
        if self.is_set.load(Relaxed) && interrupt::check().is_err() {
            resume_unwind(Box::new("interrupted"));
        }
        self.vocabulary.tok_trie()
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.vocabulary.tokenize_bytes(bytes)
    }
}

/// A trie has 12 bytes for each id, the tokens' text, and 8 bytes for each node.
fn trie_bytes(trie: &TokTrie) -> usize {
    let text_bytes: usize = (0..trie.vocab_size() as u32).map(|token| trie.token(token).len()).sum();
    12 * trie.vocab_size() + text_bytes + 8 * trie.root().subtree_size()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicIsize;

    use llguidance::toktrie::TokRxInfo;
    use serde_json::json;

    use super::*;
    use crate::ErrorKind;
    use crate::interrupt::Interrupt;

    /// Every byte, words of all lengths around the slices' bounds, and two end tokens.
    fn vocabulary(rng: &mut fastrand::Rng) -> TokEnv {
        let mut words: Vec<Vec<u8>> = (0..=u8::MAX).map(|byte| vec![byte]).collect();
        words.extend([b"\xff<end>".to_vec(), b"\xff<stop>".to_vec(), Vec::new()]);
        for len in (2..40).cycle().take(400) {
            let mut word: Vec<u8> = (0..len).map(|_| rng.lowercase() as u8).collect();
            word.extend(rng.choice(["", "", "é", "\"", "\",", "\n", "\\"]).unwrap().bytes());
            words.push(word);
        }
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, 256), &words).with_eos_tokens(&[256, 257]);
        Arc::new(ApproximateTokEnv::new(trie))
    }

    /// Raises its interrupt at the request for the trie that brings `left` to 0.
    struct Countdown {
        vocabulary: TokEnv,
        left: AtomicIsize,
        interrupt: Interrupt,
    }

    impl TokenizerEnv for Countdown {
        fn tok_trie(&self) -> &TokTrie {
            if self.left.fetch_sub(1, Relaxed) == 1 {
                self.interrupt.raise();
            }
            self.vocabulary.tok_trie()
        }

        fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
            self.vocabulary.tokenize_bytes(bytes)
        }
    }

    #[test]
    fn an_interrupt_stops_the_walks_for_large_lexemes_and_harms_no_later_parser() {
        let vocabulary = vocabulary(&mut fastrand::Rng::with_seed(1));
        let countdown = Arc::new(Countdown { vocabulary, left: AtomicIsize::new(0), interrupt: Interrupt::default() });
        let maker = ParserMaker::new(countdown.clone()).unwrap();
        let lexemes: String = (0..8).map(|index| format!(r" /\w+{index}/")).collect();
        let grammar = TopLevelGrammar::from_lark(format!("start:{lexemes}"));
        countdown.left.store(3, Relaxed);
        let stopped = countdown.interrupt.watch(|| maker.parser(grammar.clone()));
        assert_eq!(stopped.err().map(|error| error.kind), Some(ErrorKind::Cancelled));
        assert_eq!(countdown.left.load(Relaxed), 0, "no walk starts after the interrupt");
        maker.parser(grammar).unwrap();
        assert!(countdown.left.load(Relaxed) <= -8, "each lexeme takes a walk");
    }

    #[test]
    fn masks_equal_those_of_llguidances_own_parser_without_slices() {
        let mut rng = fastrand::Rng::with_seed(1);
        let vocabulary = vocabulary(&mut rng);
        let ours = ParserMaker::new(vocabulary.clone()).unwrap();
        let theirs = ParserFactory::new(&vocabulary, Default::default(), &[]).unwrap();
        let strings =
            [json!({"type": "string"}), json!({"type": "string", "maxLength": 70}), json!({"pattern": "^[a-m]*$"})];
        let mut grammars = strings
            .map(|string| TopLevelGrammar::from_json_schema(json!({"type": "array", "items": string, "minItems": 2})))
            .to_vec();
        grammars.push(TopLevelGrammar::from_lark("start: text \"!\"?\ntext[lazy]: /.*q/".into()));
        grammars.push(TopLevelGrammar::from_regex("[^\"]{0,45}"));
        for grammar in grammars.iter().cycle().take(40) {
            let mut parsers = [ours.parser(grammar.clone()).unwrap(), theirs.create_parser(grammar.clone()).unwrap()];
            for parser in &mut parsers {
                parser.start_without_prompt();
            }
            for _ in 0..30 {
                let [got, expected] = parsers.each_mut().map(|parser| parser.compute_mask().unwrap().to_list());
                assert_eq!(got, expected);
                let token = rng.choice(got).unwrap();
                let [has_ended, expected] = parsers.each_mut().map(|parser| {
                    parser.consume_token(token).unwrap();
                    parser.check_stop().unwrap()
                });
                assert_eq!(has_ended, expected);
                if has_ended {
                    break;
                }
            }
        }
    }
}
