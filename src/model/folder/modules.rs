//! The files in which sentence-transformers says how a model's embeddings are made.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::Settings;
use super::text::optional_settings;
use crate::Result;
use crate::error::{ensure, error};
use crate::model::config::Config;
use crate::model::purpose::{NORMALIZES, POOLING, TEXT_TOKENS};
use crate::model::{MAX_CONTEXT_TOKENS, ModelKind, file};
use crate::text::{DefaultPrompt, Text};

pub const SENTENCE_SETTINGS: &str = "sentence_bert_config.json";
const MODULES: &str = "modules.json";
const PROMPTS: &str = "config_sentence_transformers.json";

/// Older files have a flag for each pooling, and newer ones its name.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_lasttoken", "lasttoken"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
];

#[derive(Deserialize)]
struct Module {
    /// A Python class.
    r#type: String,
    #[serde(default)]
    path: String,
}

impl Module {
    fn class(&self) -> Option<&str> {
        self.r#type.rsplit('.').next()
    }
}

/// Adds what they say to `config`. A module that is not implemented would change the vectors, so it is refused.
pub fn read(folder: &Path, config: &mut Config) -> Result<()> {
    let path = folder.join(MODULES);
    if !file::exists(&path) {
        return Ok(());
    }
    config.set(NORMALIZES, false);
    for module in file::read_json::<Vec<Module>>(&path)? {
        match module.class() {
            Some("Transformer") => {}
            Some("Pooling") => config.set(POOLING, pooling(folder, &module.path)?),
            Some("Normalize") => config.set(NORMALIZES, true),
            _ => {
                return Err(error!(
                    Unsupported,
                    "modules.json has the module {:.100}, which is not supported; supported: Transformer, Pooling, \
                     Normalize",
                    module.r#type
                ));
            }
        }
    }
    Ok(())
}

/// Adds the length of an encoder's texts to `config`. Later versions of sentence-transformers save it only as the
/// tokenizer's limit, which is a huge number if there is none.
pub fn read_length(folder: &Path, config: &mut Config) -> Result<()> {
    let mut tokens = optional_settings(folder, SENTENCE_SETTINGS)?.remove(TEXT_TOKENS);
    if tokens.as_ref().is_none_or(Value::is_null) {
        let is_limit =
            |tokens: &Value| tokens.as_f64().is_some_and(|tokens| (1.0..=MAX_CONTEXT_TOKENS as f64).contains(&tokens));
        tokens = optional_settings(folder, "tokenizer_config.json")?.remove("model_max_length").filter(is_limit);
    }
    config.set(TEXT_TOKENS, tokens);
    Ok(())
}

/// As in sentence-transformers, the prompts count only beside a list of modules.
pub fn default_prompt(folder: &Path, kind: ModelKind, text: &Text) -> Result<DefaultPrompt> {
    let path = folder.join(MODULES);
    if !file::exists(&path) {
        return Ok(DefaultPrompt::default());
    }
    let words = default_words(&optional_settings(folder, PROMPTS)?, kind).map_err(|error| error.within(PROMPTS))?;
    if words.is_empty() {
        return Ok(DefaultPrompt::default());
    }
    let modules: Vec<Module> = file::read_json(&path)?;
    let settings = match modules.iter().find(|module| module.class() == Some("Pooling")) {
        Some(module) => pooling_settings(folder, &module.path)?,
        None => Settings::new(),
    };
    match settings.get("include_prompt") {
        None | Some(Value::Bool(true)) => Ok(DefaultPrompt::pooled(words)),
        // Python takes null for false.
        Some(Value::Bool(false) | Value::Null) => DefaultPrompt::unpooled(words, text),
        Some(other) => Err(error!(BadFile, "include_prompt is {:.100}; it must be true or false", other.to_string())),
    }
}

/// The prompt that `default_prompt_name` names; empty if there is none.
fn default_words(settings: &Settings, kind: ModelKind) -> Result<String> {
    let setting = |name: &str| settings.get(name).filter(|value| !value.is_null());
    // Prompts that were saved for another task are passed over, such as those of a decoder that was saved to rerank.
    let class = if kind == ModelKind::Reranker { "CrossEncoder" } else { "SentenceTransformer" };
    let saved_class = setting("model_type").and_then(Value::as_str).unwrap_or("SentenceTransformer");
    let Some(name) = setting("default_prompt_name").filter(|_| saved_class == class) else { return Ok(String::new()) };

    // An embedding model has these two prompts even if its file does not list them.
    let is_built_in = kind != ModelKind::Reranker && matches!(name.as_str(), Some("query" | "document"));
    let prompt = name.as_str().and_then(|name| setting("prompts")?.get(name));
    match prompt {
        Some(Value::String(words)) => Ok(words.clone()),
        Some(Value::Null) => Ok(String::new()),
        None if is_built_in => Ok(String::new()),
        _ => Err(error!(
            BadFile,
            "default_prompt_name is {:.100}, but prompts has no text of that name; add one, or set the name to null",
            name.to_string()
        )),
    }
}

fn pooling_settings(folder: &Path, subfolder: &str) -> Result<Settings> {
    let is_in_folder = Path::new(subfolder).file_name().is_some_and(|name| name == subfolder);
    ensure!(is_in_folder, BadFile, "modules.json names \"{subfolder:.200}\", which is not in the model's folder");
    file::read_json(&folder.join(subfolder).join("config.json"))
}

/// Several poolings, whose vectors would be joined, give a name that no pooling has.
fn pooling(folder: &Path, subfolder: &str) -> Result<Value> {
    let mut settings = pooling_settings(folder, subfolder)?;
    if let Some(name) = settings.remove(POOLING).filter(|name| !name.is_null()) {
        return Ok(name);
    }
    let chosen = POOLING_FLAGS.iter().filter(|(flag, _)| settings.get(*flag) == Some(&Value::Bool(true)));
    Ok(chosen.map(|&(_, name)| name).collect::<Vec<_>>().join(" and ").into())
}
