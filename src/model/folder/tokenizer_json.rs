//! Reads tokenizer.json in one pass, with no tree of JSON values for its tokens and merges.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Settings, pipeline, subwords};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::model::file;
use crate::text::{
    AddedToken, Alphabet, LeadingSpace, Merges, NamedToken, Normalizer, Rules, Subwords, TokenKind, Tokenizer, Unigram,
    Vocabulary, WordPiece,
};

const MAX_FILE_BYTES: usize = 128 << 20;
/// Cutting a word takes time in the square of its length.
const MAX_WORD_CHARACTERS: usize = 1000;
/// In `settings`: sentence-transformers puts text in lower case before the tokenizer sees it.
pub const LOWERCASES_FIRST: &str = "lowercases_first";

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedEntry>,
    #[serde(default, deserialize_with = "bounded")]
    normalizer: Value,
    #[serde(default, deserialize_with = "bounded")]
    pre_tokenizer: Value,
    #[serde(default, deserialize_with = "bounded")]
    post_processor: Value,
    model: SubwordModel,
}

fn bounded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    crate::json::parse(<&RawValue>::deserialize(deserializer)?.get()).map_err(de::Error::custom)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedEntry {
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    special: bool,
    normalized: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SubwordModel {
    r#type: Option<String>,
    vocab: Tokens,
    merges: Pairs,
    unk_token: Option<String>,
    ignore_merges: bool,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    unk_id: Option<u32>,
    byte_fallback: Option<bool>,
}

impl SubwordModel {
    /// Old files leave it to be told from the fields.
    fn kind(&self) -> &str {
        match &self.r#type {
            Some(kind) => kind,
            None if !self.vocab.scores.is_empty() => "Unigram",
            None if self.max_input_chars_per_word.is_some() => "WordPiece",
            None => "BPE",
        }
    }
}

/// `settings` is tokenizer_config.json, and `named_tokens` are control tokens whatever tokenizer.json says.
pub fn read(path: &Path, settings: &Settings, named_tokens: &[NamedToken], embedding_rows: usize) -> Result<Tokenizer> {
    let (_room, contents) = file::read_text(path, MAX_FILE_BYTES, |text| {
        Ok((claim(6 * text.len(), "the tokenizer")?, serde_json::from_str(text).map_err(file::bad_json)?))
    })?;
    build(contents, settings, named_tokens, embedding_rows).map_err(|error| error.within(path.display()))
}

fn build(
    file: TokenizerFile,
    settings: &Settings,
    named_tokens: &[NamedToken],
    embedding_rows: usize,
) -> Result<Tokenizer> {
    let model = file.model;
    let kind = model.kind().to_owned();
    let is_byte_pair = kind == "BPE";
    ensure!(
        is_byte_pair || kind == "WordPiece" || kind == "Unigram",
        Unsupported,
        "the tokenizer type {kind:.40} is not supported; supported: BPE, WordPiece, Unigram"
    );
    let usual_prefix = if kind == "WordPiece" { Alphabet::CONTINUATION } else { "" };
    let lowercases_first = settings.get(LOWERCASES_FIRST) == Some(&Value::Bool(true));
    let matches_normalized = |token: &AddedEntry| token.normalized && !token.special;
    for (name, is_used) in [
        ("dropout", model.dropout.is_some_and(|dropout| dropout != 0.0)),
        ("continuing_subword_prefix", model.continuing_subword_prefix.is_some_and(|prefix| prefix != usual_prefix)),
        ("end_of_word_suffix", model.end_of_word_suffix.is_some_and(|suffix| !suffix.is_empty())),
        ("single_word", file.added_tokens.iter().any(|token| token.single_word)),
        ("max_input_chars_per_word", model.max_input_chars_per_word > Some(MAX_WORD_CHARACTERS)),
        ("byte_fallback", !is_byte_pair && model.byte_fallback == Some(true)),
        ("normalized added token", !is_byte_pair && file.added_tokens.iter().any(matches_normalized)),
        ("do_lower_case", is_byte_pair && lowercases_first),
    ] {
        ensure!(!is_used, Unsupported, "the tokenizer's {name} is not supported");
    }

    let Tokens { mut vocabulary, scores } = model.vocab;
    let merges = Merges::listed(&vocabulary, model.merges.iter().map(Ok))?;
    let mut rules = Rules {
        prefers_whole_words: model.ignore_merges,
        unknown: model.unk_token.and_then(|spelling| vocabulary.id(&spelling)).or(model.unk_id),
        ..Rules::default()
    };
    pipeline::read_post_processor(&file.post_processor, &mut rules)?;
    for token in &file.added_tokens {
        vocabulary.insert(
            token.id,
            &token.content,
            if token.special { TokenKind::Control } else { TokenKind::Added },
        )?;
        rules.added.push(AddedToken { id: token.id, strips_left: token.lstrip, strips_right: token.rstrip });
    }
    for NamedToken { spelling, .. } in named_tokens {
        let Some(id) = vocabulary.id(spelling) else { continue };
        if vocabulary.kind(id) == TokenKind::Ordinary {
            rules.added.push(AddedToken { id, ..AddedToken::default() });
        }
        vocabulary.insert(id, spelling, TokenKind::Control)?;
    }
    if is_byte_pair {
        let alphabet = pipeline::read(&file.normalizer, &file.pre_tokenizer, settings, &mut rules)?;
        return Tokenizer::new(vocabulary, alphabet, merges, rules, embedding_rows);
    }

    rules.normalizers.extend(lowercases_first.then_some(Normalizer::Lowercase));
    rules.normalizers.extend(subwords::normalizers(&file.normalizer)?);
    let unknown = rules.unknown.ok_or_else(|| error!(BadFile, "the {kind} tokenizer has no unknown token"))?;
    if kind == "WordPiece" {
        subwords::check_wordpiece_splits(&file.pre_tokenizer)?;
        let most_word_characters = model.max_input_chars_per_word.unwrap_or(WordPiece::USUAL_WORD_CHARACTERS);
        let model = Subwords::WordPiece(WordPiece { unknown, most_word_characters });
        return Tokenizer::new(vocabulary, Alphabet::WordPiece, model, rules, embedding_rows);
    }
    rules.space_at_start = LeadingSpace::IfMissing;
    let model = Unigram::new(&vocabulary, scores, unknown, subwords::unigram_drops_white_space(&file.pre_tokenizer)?)?;
    Tokenizer::new(vocabulary, Alphabet::SentencePiece, Subwords::Unigram(model), rules, embedding_rows)
}

/// A string that is borrowed from the file unless it holds escapes.
#[derive(Deserialize)]
struct Spelling<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default)]
struct Tokens {
    vocabulary: Vocabulary,
    /// Only Unigram has them.
    scores: Vec<f64>,
}

impl<'de> Deserialize<'de> for Tokens {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Tokens {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("tokens with their ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((Spelling(spelling), id)) = entries.next_entry()? {
            self.vocabulary.insert(id, &spelling, TokenKind::Ordinary).map_err(de::Error::custom)?;
        }
        Ok(self)
    }

    /// Unigram's form: each token with its score, in the order of their ids.
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((Spelling(spelling), score)) = entries.next_element()? {
            let id = self.scores.len() as u32;
            self.vocabulary.insert(id, &spelling, TokenKind::Ordinary).map_err(de::Error::custom)?;
            self.scores.push(score);
        }
        Ok(self)
    }
}

/// The halves of all merges, end to end.
#[derive(Default)]
struct Pairs {
    text: String,
    /// Where each pair starts, divides and ends.
    bounds: Vec<[u32; 3]>,
}

impl Pairs {
    fn push<E: de::Error>(&mut self, left: &str, right: &str) -> Result<(), E> {
        if self.bounds.len() == Merges::MAX_PAIRS {
            return Err(E::custom(error!(BadFile, "there are more than {} merges", Merges::MAX_PAIRS)));
        }
        let start = self.text.len();
        self.text.extend([left, right]);
        self.bounds.push([start, start + left.len(), self.text.len()].map(|offset| offset as u32));
        Ok(())
    }

    fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.bounds
            .iter()
            .map(|&[start, middle, end]| self.text[start as usize..end as usize].split_at((middle - start) as usize))
    }
}

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while merges.next_element_seed(NextPair(&mut self))?.is_some() {}
        Ok(self)
    }
}

/// Reads one merge, written as `"a b"` or as `["a", "b"]`.
struct NextPair<'a>(&'a mut Pairs);

impl<'de> de::DeserializeSeed<'de> for NextPair<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NextPair<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, merge: &str) -> Result<(), E> {
        let (left, right) = merge.split_once(' ').ok_or_else(|| E::invalid_length(1, &self))?;
        self.0.push(left, right)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, halves: A) -> Result<(), A::Error> {
        let (Spelling(left), Spelling(right)) =
            Deserialize::deserialize(de::value::SeqAccessDeserializer::new(halves))?;
        self.0.push(&left, &right)
    }
}
