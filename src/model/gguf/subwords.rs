//! The WordPiece and Unigram tokenizers of encoders, which GGUF calls `bert` and `t5`.

use std::borrow::Cow;

use super::reader::{Header, Value};
use crate::Result;
use crate::error::{ensure, error};
use crate::text::{
    Alphabet, CharacterMap, LeadingSpace, Normalizer, PairRules, Rules, Subwords, TokenKind, Tokenizer, Unigram,
    Vocabulary, WordPiece,
};

/// GGUF marks the pieces that start a word, where tokenizer.json marks those that go on with one.
pub fn wordpiece_spelling(spelling: &str, kind: TokenKind) -> Cow<'_, str> {
    match spelling.strip_prefix(Alphabet::SPACE).filter(|rest| !rest.is_empty()) {
        Some(word_start) => word_start.into(),
        None if kind == TokenKind::Ordinary => [Alphabet::CONTINUATION, spelling].concat().into(),
        None => spelling.into(),
    }
}

pub fn wordpiece(header: &Header, vocabulary: Vocabulary, mut rules: Rules, rows: usize) -> Result<Tokenizer> {
    let lowercases = flag(header, "normalizer.lowercase")?.unwrap_or(true);
    rules.normalizers = Normalizer::bert(lowercases, flag(header, "normalizer.strip_accents")?);
    rules.start_tokens = vec![token(header, &vocabulary, &["cls", "bos"], "[CLS]")?];
    // The key is misspelled in the format itself.
    rules.closing_tokens = vec![token(header, &vocabulary, &["seperator", "eos"], "[SEP]")?];
    rules.pair = Some(PairRules { separators: rules.closing_tokens.clone(), has_segments: true });
    let unknown = token(header, &vocabulary, &["unknown"], "[UNK]")?;
    let model = WordPiece { unknown, most_word_characters: WordPiece::USUAL_WORD_CHARACTERS };
    Tokenizer::new(vocabulary, Alphabet::WordPiece, Subwords::WordPiece(model), rules, rows)
}

pub fn unigram(header: &Header, vocabulary: Vocabulary, mut rules: Rules, rows: usize) -> Result<Tokenizer> {
    let adds_space = flag(header, "add_space_prefix")? == Some(true);
    ensure!(adds_space, Unsupported, "a t5 tokenizer without add_space_prefix is not supported");
    rules.space_at_start = LeadingSpace::IfMissing;
    let as_bytes = |value: Value| value.array()?.map(byte).collect::<Option<Vec<u8>>>();
    if let Some(bytes) = header.optional("tokenizer.ggml.precompiled_charsmap", as_bytes)? {
        rules.normalizers.push(Normalizer::Map(CharacterMap::new(&bytes)?));
    }
    rules.start_tokens = vec![token(header, &vocabulary, &["bos"], "<s>")?];
    rules.closing_tokens = vec![token(header, &vocabulary, &["eos"], "</s>")?];
    let as_scores = |value: Value| {
        let scores = value.array().filter(|scores| scores.len() >= vocabulary.ids().len())?;
        scores.take(vocabulary.ids().len()).map(Value::float).collect()
    };
    let scores = header.required("tokenizer.ggml.scores", as_scores)?;
    let unknown = token(header, &vocabulary, &["unknown"], "<unk>")?;
    let model = Unigram::new(&vocabulary, scores, unknown, flag(header, "remove_extra_whitespaces")? == Some(true))?;
    Tokenizer::new(vocabulary, Alphabet::SentencePiece, Subwords::Unigram(model), rules, rows)
}

/// Writers differ in whether bytes are signed.
fn byte(value: Value) -> Option<u8> {
    value.integer().or(value.integer::<i8>().map(i8::cast_unsigned))
}

fn flag(header: &Header, name: &str) -> Result<Option<bool>> {
    header.optional(&format!("tokenizer.ggml.{name}"), Value::flag)
}

/// The token of the first of `roles` that the file names, or else the one with the usual spelling.
fn token(header: &Header, vocabulary: &Vocabulary, roles: &[&str], usual: &str) -> Result<u32> {
    for role in roles {
        if let Some(id) = header.optional(&format!("tokenizer.ggml.{role}_token_id"), Value::integer)? {
            return Ok(id);
        }
    }
    vocabulary.id(usual).ok_or_else(|| error!(BadFile, "the tokenizer has no {usual} token"))
}
