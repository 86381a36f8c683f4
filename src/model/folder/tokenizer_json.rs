//! Reads tokenizer.json in one pass, with no tree of JSON values for its tokens and merges.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Settings, pipeline};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::model::file;
use crate::text::{AddedToken, Merges, Rules, TokenKind, Tokenizer, Vocabulary};

const MAX_FILE_BYTES: usize = 128 << 20;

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
    model: BpeModel,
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
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BpeModel {
    r#type: Option<String>,
    vocab: Tokens,
    merges: Pairs,
    unk_token: Option<String>,
    ignore_merges: bool,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

/// `settings` is tokenizer_config.json, and `named_tokens` are control tokens whatever tokenizer.json says.
pub fn read(
    path: &Path,
    settings: &Settings,
    named_tokens: &[(String, String)],
    embedding_rows: usize,
) -> Result<Tokenizer> {
    let (_room, contents) = file::read_text(path, MAX_FILE_BYTES, |text| {
        Ok((claim(6 * text.len(), "the tokenizer")?, serde_json::from_str(text).map_err(file::bad_json)?))
    })?;
    build(contents, settings, named_tokens, embedding_rows).map_err(|error| error.within(path.display()))
}

fn build(
    file: TokenizerFile,
    settings: &Settings,
    named_tokens: &[(String, String)],
    embedding_rows: usize,
) -> Result<Tokenizer> {
    let model = file.model;
    let kind = model.r#type.as_deref().unwrap_or("BPE");
    ensure!(kind == "BPE", Unsupported, "the tokenizer type {kind:.40} is not supported; supported: BPE");
    for (name, is_used) in [
        ("dropout", model.dropout.is_some_and(|dropout| dropout != 0.0)),
        ("continuing_subword_prefix", model.continuing_subword_prefix.is_some_and(|prefix| !prefix.is_empty())),
        ("end_of_word_suffix", model.end_of_word_suffix.is_some_and(|suffix| !suffix.is_empty())),
        ("single_word", file.added_tokens.iter().any(|token| token.single_word)),
    ] {
        ensure!(!is_used, Unsupported, "the tokenizer's {name} is not supported");
    }

    let mut vocabulary = model.vocab.0;
    let merges = Merges::listed(&vocabulary, model.merges.iter().map(Ok))?;
    let [start_tokens, closing_tokens] = pipeline::surrounding_tokens(&file.post_processor)?;
    let mut rules = Rules {
        prefers_whole_words: model.ignore_merges,
        unknown: model.unk_token.and_then(|spelling| vocabulary.id(&spelling)),
        start_tokens,
        closing_tokens,
        ..Rules::default()
    };
    for token in &file.added_tokens {
        vocabulary.insert(
            token.id,
            &token.content,
            if token.special { TokenKind::Control } else { TokenKind::Added },
        )?;
        rules.added.push(AddedToken { id: token.id, strips_left: token.lstrip, strips_right: token.rstrip });
    }
    for (_, spelling) in named_tokens {
        let Some(id) = vocabulary.id(spelling) else { continue };
        if vocabulary.kind(id) == TokenKind::Ordinary {
            rules.added.push(AddedToken { id, ..AddedToken::default() });
        }
        vocabulary.insert(id, spelling, TokenKind::Control)?;
    }
    let alphabet = pipeline::read(&file.normalizer, &file.pre_tokenizer, settings, &mut rules)?;
    Tokenizer::new(vocabulary, alphabet, merges, rules, embedding_rows)
}

/// A string that is borrowed from the file unless it holds escapes.
#[derive(Deserialize)]
struct Spelling<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default)]
struct Tokens(Vocabulary);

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
            self.0.insert(id, &spelling, TokenKind::Ordinary).map_err(de::Error::custom)?;
        }
        Ok(self)
    }

    /// Unigram's form, which is refused by name once the file is read.
    fn visit_seq<A: SeqAccess<'de>>(self, entries: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(entries).map(|_| self)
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
