//! The model's tokens as llguidance sees them.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::{Text, call_format};
use crate::{Result, interrupt};

pub struct Vocabulary {
    text: Arc<Text>,
    trie: TokTrie,
}

impl Vocabulary {
    /// Control tokens and markers come only where a grammar names them, never as part of its text.
    pub fn new(text: Arc<Text>, tokens: usize, end_token: u32) -> Result<Self> {
        let word = |token: u32| {
            let bytes = text.token_bytes(token);
            let spelling = text.vocabulary().spelling(token);
            let is_structure = bytes.is_empty()
                || text.end_tokens().contains(&token)
                || text.marks_reasoning(token)
                || call_format::marker(&text, spelling) == Some(token);
            match bytes {
                _ if is_structure && !spelling.is_empty() => {
                    [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat()
                }
                [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
                _ => bytes.to_vec(),
            }
        };
        let mut words = Vec::with_capacity(tokens);
        for token in 0..tokens {
            interrupt::check_at(token)?;
            words.push(word(token as u32));
        }
        let trie = TokTrie::from(&TokRxInfo::new(tokens as u32, end_token), &words).with_eos_tokens(text.end_tokens());
        Ok(Self { text, trie })
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        // The tokenizer may compose characters or find a marker, and forced text must come out as it is.
        let is_exact = |tokens: &Vec<u32>, text: &str| self.trie.decode_raw(tokens) == text.as_bytes();
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let tokens = self.text.encode_within(text).ok().filter(|tokens| is_exact(tokens, text));
            tokens.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
