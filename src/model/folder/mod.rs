//! A model folder as transformers saves it: config.json, safetensors and tokenizer files.

mod modules;
mod pipeline;
mod subwords;
mod tensors;
mod text;
mod tokenizer_json;

use std::path::Path;

use serde_json::{Map, Value};

use super::access::Access;
use super::config::Config;
use super::weights::{Container, Weights};
use super::{Description, Model, UnreadText, families, file};
use crate::Result;
use crate::error::ensure;
use crate::weights::WeightType;
pub use tensors::read_file as read_tensors;

type Settings = Map<String, Value>;

pub fn open(folder: &Path, quantize: Option<WeightType>, access: Access) -> Result<(Model<()>, UnreadText)> {
    let config_path = folder.join("config.json");
    ensure!(
        file::exists(&config_path),
        Io,
        "{} has no config.json; give a model's own folder, or the path of a GGUF file",
        folder.display()
    );
    let settings: Settings = file::read_json(&config_path)?;
    let mut config = Config::new(with_text_config(&settings));
    let family = families::find(Container::Folder, language_model_type(config.string("model_type")?, &settings))?;
    // Before the tensors, whose odd types would otherwise hide the cause.
    if family.implements.contains(&"quantization_config") {
        config.require("quantization_config.quant_method", &"mxfp4".into())?;
    } else {
        config.require("quantization_config", &Value::Null)?;
    }
    let modules = modules::read(folder, &mut config);
    // A decoder has other uses, so nothing that its files say about embeddings keeps it from loading.
    if family.is_encoder() {
        modules?;
        modules::read_length(folder, &mut config)?;
    }

    let mut weights = Weights::new(Container::Folder, quantize);
    tensors::read(folder, access, &mut weights)?;
    let folder = folder.to_owned();
    Description { name: model_name(&folder), family, config, weights }
        .into_model(move |rows, kind| text::read(&folder, &settings, kind, rows))
}

/// `mistral3` only puts images in front of a language model, which may be of several types.
fn language_model_type<'a>(model_type: &'a str, settings: &'a Settings) -> &'a str {
    if model_type != "mistral3" {
        return model_type;
    }
    settings.get("text_config").and_then(|text_config| text_config["model_type"].as_str()).unwrap_or("mistral")
}

/// A multimodal checkpoint keeps its language model's settings in `text_config`.
fn with_text_config(settings: &Settings) -> Settings {
    let text_config = settings.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
    // The outer type decides: another wrapper may use the same language model in another way.
    settings.clone().into_iter().chain(text_config.into_iter().filter(|(name, _)| name != "model_type")).collect()
}

/// The folder's name, or the model's in a hub cache's `models--OWNER--NAME/snapshots/COMMIT`.
fn model_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let names: Vec<_> = folder.iter().map(|name| name.to_string_lossy()).collect();
    match names.as_slice() {
        [.., model, snapshots, _] if snapshots == "snapshots" => {
            model.trim_start_matches("models--").replacen("--", "/", 1)
        }
        [.., name] => name.to_string(),
        [] => String::new(),
    }
}
