//! The model families. Each is one file that turns settings and tensors into a [`Program`].

mod bert;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;

use super::Program;
use super::config::Config;
use super::weights::{Container, Weights};
use crate::Result;
use crate::error::error;

const FAMILIES: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &mistral::MINISTRAL3,
    &smollm3::FAMILY,
    &granite::FAMILY,
    &granite::FOUR,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &gemma4::UNIFIED,
    &phi3::FAMILY,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen3_5::FAMILY,
    &qwen3_5::MOE,
    &gpt_oss::FAMILY,
    &lfm2::FAMILY,
    &lfm2::MOE,
    &bert::BERT,
    &bert::ROBERTA,
];

pub struct Family {
    pub name: &'static str,
    /// Values of `model_type` in config.json.
    pub model_types: &'static [&'static str],
    /// Values of `general.architecture` in GGUF.
    pub gguf_architectures: &'static [&'static str],
    /// GGUF keys of its own, less the architecture's name, with the setting that each is. Only these may be lists.
    pub gguf_keys: &'static [(&'static str, &'static str)],
    /// Those of the settings in [`Config::refuse_unimplemented`] that it does implement.
    pub implements: &'static [&'static str],
    /// What transformers assumes for settings that a file leaves out.
    pub defaults: fn() -> serde_json::Value,
    pub program: fn(&Config, &mut Weights) -> Result<Program>,
}

impl Family {
    pub fn is_encoder(&self) -> bool {
        [bert::BERT.name, bert::ROBERTA.name].contains(&self.name)
    }
}

pub fn find(container: Container, architecture: &str) -> Result<&'static Family> {
    let names = |family: &Family| match container {
        Container::Folder => family.model_types,
        Container::Gguf => family.gguf_architectures,
    };
    FAMILIES.iter().copied().find(|family| names(family).contains(&architecture)).ok_or_else(|| {
        let supported = FAMILIES.iter().flat_map(|family| names(family)).copied().collect::<Vec<_>>().join(", ");
        error!(Unsupported, "the architecture \"{architecture:.80}\" is not supported; supported: {supported}")
    })
}
