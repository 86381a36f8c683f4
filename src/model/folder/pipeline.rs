//! Turns tokenizer.json's normalizer, pre-tokenizer and post-processor into [`Rules`], or refuses them by name.

use serde_json::Value;

use super::Settings;
use crate::error::{ensure, error};
use crate::text::{Alphabet, LeadingSpace, PairRules, Rules, Split, patterns};
use crate::{Error, Result};

const MAX_STEPS: usize = 8;

pub fn read(normalizer: &Value, pre_tokenizer: &Value, settings: &Settings, rules: &mut Rules) -> Result<Alphabet> {
    let mut alphabet = None;
    let mut splits = Vec::new();
    for step in steps(normalizer, "normalizers")? {
        match step["type"].as_str() {
            Some("NFC") => rules.composes = true,
            Some("Prepend") if step["prepend"] == Alphabet::SPACE => set_spaces(rules, LeadingSpace::Always, true),
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == Alphabet::SPACE => {
                alphabet = Some(Alphabet::SentencePiece);
            }
            _ => return Err(unsupported("normalizer", step)),
        }
    }
    for step in steps(pre_tokenizer, "pretokenizers")? {
        let is_first = splits.is_empty();
        let pattern = match (step["type"].as_str(), alphabet) {
            (Some("Digits"), None) if step["individual_digits"] == true => Some(patterns::DIGIT),
            (Some("Digits"), None) => Some(patterns::DIGITS),
            (Some("Split"), None) if step["behavior"] == "Isolated" && step["pattern"]["Regex"].is_string() => {
                step["pattern"]["Regex"].as_str()
            }
            // Phi-4's keep only the matches, of patterns that leave nothing between them.
            (Some("Split"), None) if step["behavior"] == "Removed" && step["invert"] == true => {
                let known =
                    [patterns::LLAMA3, patterns::O200K].into_iter().find(|&known| step["pattern"]["Regex"] == known);
                Some(known.ok_or_else(|| unsupported("pre-tokenizer", step))?)
            }
            // Gemma's: the normalizer has left no space to split at.
            (Some("Split"), Some(Alphabet::SentencePiece))
                if step["pattern"]["String"] == " " && step["invert"] != true =>
            {
                None
            }
            (Some("ByteLevel"), None) if is_first || step["add_prefix_space"] != true => {
                alphabet = Some(Alphabet::ByteLevel);
                if step["add_prefix_space"] == true {
                    set_spaces(rules, LeadingSpace::IfMissing, true);
                }
                (step["use_regex"] != false).then_some(patterns::GPT2)
            }
            (Some("Metaspace"), None) if is_first && step["replacement"] == Alphabet::SPACE => {
                alphabet = Some(Alphabet::SentencePiece);
                if step["prepend_scheme"] != "never" && step["add_prefix_space"] != false {
                    set_spaces(rules, LeadingSpace::IfMissing, step["prepend_scheme"] != "first");
                }
                (step["split"] != false).then_some(patterns::SENTENCEPIECE_WORD)
            }
            _ => return Err(unsupported("pre-tokenizer", step)),
        };
        splits.extend(pattern);
    }
    let alphabet =
        alphabet.ok_or_else(|| error!(Unsupported, "only byte-level and SentencePiece tokenizers are supported"))?;

    // Some of transformers' classes overrule the file, and ids must be the same as theirs.
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default().trim_end_matches("Fast");
    let flag = |name: &str| settings.get(name).and_then(Value::as_bool);
    if class == "LlamaTokenizer" && alphabet == Alphabet::SentencePiece {
        let space = if flag("add_prefix_space") == Some(false) { LeadingSpace::Never } else { LeadingSpace::IfMissing };
        set_spaces(rules, space, flag("legacy") == Some(true));
        splits.clear();
    } else if class == "GPT2Tokenizer" && splits.last() == Some(&patterns::GPT2) {
        splits = vec![patterns::GPT2];
    } else if matches!(class, "Qwen2Tokenizer" | "Qwen3_5Tokenizer") && alphabet == Alphabet::ByteLevel {
        splits = vec![if class == "Qwen2Tokenizer" { patterns::QWEN2 } else { patterns::QWEN3_5 }];
        rules.composes = true;
    }
    rules.splits = splits.into_iter().map(Split::new).collect::<Result<_>>()?;
    Ok(alphabet)
}

/// Sets the tokens that go before a text, after it, and between two.
pub fn read_post_processor(post_processor: &Value, rules: &mut Rules) -> Result<()> {
    for step in steps(post_processor, "processors")? {
        match step["type"].as_str() {
            Some("ByteLevel") => {}
            Some("TemplateProcessing") if step["single"].is_array() => {
                let mut runs = special_runs(step, "single")?.into_iter();
                rules.start_tokens.extend(runs.next().unwrap_or_default());
                rules.closing_tokens.extend(runs.next().unwrap_or_default());
                let has_segments = |part: &Value| part["Sequence"]["id"] == "B" && part["Sequence"]["type_id"] == 1;
                let has_segments = step["pair"].as_array().is_some_and(|parts| parts.iter().any(has_segments));
                // Only a reranker needs this, so a fault in it keeps no other model from loading.
                let separators = special_runs(step, "pair").ok().and_then(|runs| runs.into_iter().nth(1));
                rules.pair = separators.map(|separators| PairRules { separators, has_segments });
            }
            Some(kind @ ("BertProcessing" | "RobertaProcessing")) => {
                let [start, closing] = ["cls", "sep"].map(|name| {
                    let id = step[name][1].as_u64().and_then(|id| u32::try_from(id).ok());
                    id.ok_or_else(|| error!(BadFile, "the post-processor has no id for {name}"))
                });
                let closing = closing?;
                rules.start_tokens.push(start?);
                rules.closing_tokens.push(closing);
                let is_bert = kind == "BertProcessing";
                let separators = vec![closing; if is_bert { 1 } else { 2 }];
                rules.pair = Some(PairRules { separators, has_segments: is_bert });
            }
            _ => return Err(unsupported("post-processor", step)),
        }
    }
    Ok(())
}

/// The runs of special tokens that a template has around its texts.
fn special_runs(step: &Value, template: &str) -> Result<Vec<Vec<u32>>> {
    let parts = step[template].as_array().map_or(&[][..], Vec::as_slice);
    let read_run = |parts: &[Value]| {
        let mut tokens = Vec::new();
        for name in parts.iter().filter_map(|part| part["SpecialToken"]["id"].as_str()) {
            let ids = serde_json::from_value::<Vec<u32>>(step["special_tokens"][name]["ids"].clone());
            tokens.extend(ids.map_err(|_| error!(BadFile, "the post-processor has no ids for {name:.40}"))?);
            ensure!(tokens.len() <= MAX_STEPS, Unsupported, "the post-processor adds over {MAX_STEPS} tokens");
        }
        Ok(tokens)
    };
    parts.split(|part| part["SpecialToken"].is_null()).take(3).map(read_run).collect()
}

/// The steps of a `Sequence`, or the one step of anything else.
pub fn steps<'a>(stage: &'a Value, list: &str) -> Result<&'a [Value]> {
    let steps = match stage[list].as_array() {
        Some(steps) => steps.as_slice(),
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    };
    ensure!(steps.len() <= MAX_STEPS, Unsupported, "the tokenizer has more than {MAX_STEPS} {list}");
    Ok(steps)
}

fn set_spaces(rules: &mut Rules, space: LeadingSpace, also_after_added: bool) {
    rules.space_at_start = space;
    rules.space_after_added = if also_after_added { space } else { LeadingSpace::Never };
}

pub fn unsupported(stage: &str, step: &Value) -> Error {
    error!(Unsupported, "the {stage} {:.200} is not supported", step.to_string())
}
