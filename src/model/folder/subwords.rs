//! The normalizers and pre-tokenizers in the tokenizer.json of a WordPiece or Unigram model.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use super::pipeline::{steps, unsupported};
use crate::Result;
use crate::error::error;
use crate::text::{Alphabet, CharacterMap, Normalizer};

pub fn normalizers(normalizer: &Value) -> Result<Vec<Normalizer>> {
    let mut normalizers = Vec::new();
    for step in steps(normalizer, "normalizers")? {
        match step["type"].as_str() {
            Some("BertNormalizer") => {
                let mut bert = Normalizer::bert(step["lowercase"] == true, step["strip_accents"].as_bool());
                bert.retain(|part| match part {
                    Normalizer::Clean => step["clean_text"] == true,
                    Normalizer::SeparateChinese => step["handle_chinese_chars"] == true,
                    _ => true,
                });
                normalizers.append(&mut bert);
            }
            Some("Lowercase") => normalizers.push(Normalizer::Lowercase),
            Some("Precompiled") => {
                let bytes = step["precompiled_charsmap"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
                let bytes =
                    bytes.ok_or_else(|| error!(BadFile, "the tokenizer's precompiled_charsmap is not base64"))?;
                normalizers.push(Normalizer::Map(CharacterMap::new(&bytes)?));
            }
            Some("Replace") if step["pattern"]["Regex"] == " {2,}" => match step["content"].as_str() {
                Some(" ") => normalizers.push(Normalizer::CollapseSpaces(' ')),
                Some(Alphabet::SPACE) => normalizers.push(Normalizer::CollapseSpaces('▁')),
                _ => return Err(unsupported("normalizer", step)),
            },
            Some("Strip") => {
                normalizers.extend((step["strip_left"] == true).then_some(Normalizer::TrimStart));
                normalizers.extend((step["strip_right"] == true).then_some(Normalizer::TrimEnd));
            }
            _ => return Err(unsupported("normalizer", step)),
        }
    }
    Ok(normalizers)
}

pub fn check_wordpiece_splits(pre_tokenizer: &Value) -> Result<()> {
    match steps(pre_tokenizer, "pretokenizers")? {
        [only] if only["type"] == "BertPreTokenizer" => Ok(()),
        _ => Err(unsupported("pre-tokenizer", pre_tokenizer)),
    }
}

/// Whether a Unigram model's words are first split at all white space.
pub fn unigram_drops_white_space(pre_tokenizer: &Value) -> Result<bool> {
    let marks_each_word = |step: &Value| {
        let always_prepends = step["prepend_scheme"] == "always"
            || (step["prepend_scheme"].is_null() && step["add_prefix_space"] != false);
        step["type"] == "Metaspace"
            && step["replacement"] == Alphabet::SPACE
            && step["split"] != false
            && always_prepends
    };
    match steps(pre_tokenizer, "pretokenizers")? {
        [only] if marks_each_word(only) => Ok(false),
        [first, second] if first["type"] == "WhitespaceSplit" && marks_each_word(second) => Ok(true),
        _ => Err(unsupported("pre-tokenizer", pre_tokenizer)),
    }
}
