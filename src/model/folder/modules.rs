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
use crate::model::{MAX_CONTEXT_TOKENS, file};

pub const SENTENCE_SETTINGS: &str = "sentence_bert_config.json";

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

/// Adds what they say to `config`. A module that is not implemented would change the vectors, so it is refused.
pub fn read(folder: &Path, config: &mut Config) -> Result<()> {
    let path = folder.join("modules.json");
    if !file::exists(&path) {
        return Ok(());
    }
    config.set(NORMALIZES, false);
    for module in file::read_json::<Vec<Module>>(&path)? {
        match module.r#type.rsplit('.').next() {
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

/// Several poolings, whose vectors would be joined, give a name that no pooling has.
fn pooling(folder: &Path, subfolder: &str) -> Result<Value> {
    let is_in_folder = Path::new(subfolder).file_name().is_some_and(|name| name == subfolder);
    ensure!(is_in_folder, BadFile, "modules.json names \"{subfolder:.200}\", which is not in the model's folder");
    let mut settings: Settings = file::read_json(&folder.join(subfolder).join("config.json"))?;
    if let Some(name) = settings.remove(POOLING).filter(|name| !name.is_null()) {
        return Ok(name);
    }
    let chosen = POOLING_FLAGS.iter().filter(|(flag, _)| settings.get(*flag) == Some(&Value::Bool(true)));
    Ok(chosen.map(|&(_, name)| name).collect::<Vec<_>>().join(" and ").into())
}
