//! Gathers the tokenizer, chat template and end tokens from the files that a folder spreads them over.

use std::path::Path;

use serde_json::Value;

use super::modules::{self, SENTENCE_SETTINGS};
use super::{Settings, tokenizer_json};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::ModelKind;
use crate::model::file::{self, MAX_SETTINGS_BYTES};
use crate::text::{NamedToken, SamplingAdvice, Text};

pub fn read(folder: &Path, config: &Settings, kind: ModelKind, embedding_rows: usize) -> Result<Text> {
    let tokenizer_path = folder.join("tokenizer.json");
    ensure!(
        file::exists(&tokenizer_path),
        Io,
        "{} has no tokenizer.json; copy it from the model's source",
        folder.display()
    );
    let mut settings = optional_settings(folder, "special_tokens_map.json")?;
    settings.extend(optional_settings(folder, "tokenizer_config.json")?);
    // For these families transformers disregards the class that the file names.
    match config.get("model_type").and_then(Value::as_str) {
        Some("mistral" | "mistral3" | "ministral" | "ministral3" | "phi3") => settings.remove("tokenizer_class"),
        Some(model_type) if model_type.starts_with("granite") => settings.remove("tokenizer_class"),
        Some("qwen2") => settings.insert("tokenizer_class".into(), "Qwen2Tokenizer".into()),
        Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text") => {
            settings.insert("tokenizer_class".into(), "Qwen3_5Tokenizer".into())
        }
        _ => None,
    };
    let is_encoder = kind != ModelKind::Decoder;
    let sentence_settings = if is_encoder { optional_settings(folder, SENTENCE_SETTINGS)? } else { Settings::new() };
    if let Some(lowercases) = sentence_settings.get("do_lower_case") {
        settings.insert(tokenizer_json::LOWERCASES_FIRST.into(), lowercases.clone());
    }
    let named_tokens = named_tokens(&settings);
    let tokenizer = tokenizer_json::read(&tokenizer_path, &settings, &named_tokens, embedding_rows)?;

    let generation = optional_settings(folder, "generation_config.json")?;
    let configs = [Some(config), config.get("text_config").and_then(Value::as_object), Some(&generation)];
    let listed = configs.into_iter().filter_map(|config| config?.get("eos_token_id"));
    let listed = listed.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let mut end_tokens: Vec<u32> = listed.filter_map(|id| id.as_u64()?.try_into().ok()).collect();
    let named_end = named_tokens.iter().find(|token| token.name == "eos_token");
    end_tokens.extend(named_end.and_then(|token| tokenizer.vocabulary().id(&token.spelling)));

    let mut text = Text::new(tokenizer, named_tokens, end_tokens);
    let advised = |name: &str| generation.get(name)?.as_f64();
    text.sampling = SamplingAdvice {
        temperature: advised("temperature"),
        top_k: advised("top_k"),
        top_p: advised("top_p"),
        min_p: advised("min_p"),
        repetition_penalty: advised("repetition_penalty"),
    };
    if generation.get("do_sample") == Some(&Value::Bool(false)) {
        text.sampling.temperature = Some(0.0);
    }
    let suppressed = generation.get("suppress_tokens").and_then(Value::as_array);
    text.suppress(suppressed.into_iter().flatten().filter_map(|id| id.as_u64()?.try_into().ok()))?;
    if let Some(source) = template_source(folder, &settings)? {
        text.set_chat_template(&source)?;
    }
    text.default_prompt = match modules::default_prompt(folder, kind, &text) {
        Err(error) if is_encoder => return Err(error),
        prompt => prompt,
    };
    Ok(text)
}

pub fn optional_settings(folder: &Path, name: &str) -> Result<Settings> {
    let path = folder.join(name);
    if file::exists(&path) { file::read_json(&path) } else { Ok(Settings::new()) }
}

/// `bos_token` and the like, each a string or an object with `content`.
fn named_tokens(settings: &Settings) -> Vec<NamedToken> {
    let tokens = settings.iter().filter(|(name, _)| name.ends_with("_token"));
    tokens
        .filter_map(|(name, token)| {
            let spelling = token.get("content").unwrap_or(token).as_str()?;
            Some(NamedToken { name: name.clone(), spelling: spelling.to_owned() })
        })
        .collect()
}

fn template_source(folder: &Path, settings: &Settings) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if file::exists(&path) {
        return file::read_text(&path, MAX_SETTINGS_BYTES, |source| Ok(Some(source.to_owned())));
    }
    let processor = optional_settings(folder, "chat_template.json")?;
    let source = match [settings, &processor]
        .into_iter()
        .find_map(|file| file.get("chat_template").filter(|value| !value.is_null()))
    {
        None => return Ok(None),
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
        }
        Some(source) => source.as_str(),
    };
    let source =
        source.ok_or_else(|| error!(BadFile, "chat_template must be a string, or a list with one named default"))?;
    Ok(Some(source.to_owned()))
}
