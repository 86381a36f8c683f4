//! An adapter as llama.cpp's converter writes it.

use super::AdapterFiles;
use crate::Result;
use crate::error::ensure;
use crate::model::families;
use crate::model::gguf::{Header, Value, add_tensors, read_header};
use crate::model::weights::{Container, Weights};
use crate::weights::FileBytes;

/// `family` is the model's.
pub fn open(bytes: &FileBytes, family: &str) -> Result<AdapterFiles> {
    let header_bytes = read_header(bytes)?;
    let header = Header::parse(&header_bytes)?;
    let kind = header.optional("adapter.type", Value::string)?;
    ensure!(kind.is_some(), InvalidArgument, "this GGUF file is not an adapter");
    ensure!(
        kind == Some("lora"),
        Unsupported,
        "adapters of type {:.40} are not supported; supported: lora",
        kind.unwrap_or("")
    );
    let is_activated = header.keys.contains_key("adapter.alora.invocation_tokens");
    ensure!(!is_activated, Unsupported, "adapter.alora.invocation_tokens (activated LoRA) is not supported");

    let architecture = header.required("general.architecture", Value::string)?;
    let own = families::find(Container::Gguf, architecture)?.name;
    // GGUF calls Mistral a Llama.
    let is_same = own == family || (own, family) == ("llama", "mistral");
    ensure!(is_same, InvalidArgument, "the adapter is for a {own} model, and this is a {family}");

    let alpha = header.optional("adapter.lora.alpha", Value::float)?.filter(|&alpha| alpha != 0.0);
    let mut tensors = Weights::new(Container::Gguf, None);
    add_tensors(&header, bytes, &mut tensors)?;
    Ok(AdapterFiles {
        tensors,
        suffixes: [".weight.lora_a", ".weight.lora_b"],
        scaling: Box::new(move |_, rank| alpha.map_or(1.0, |alpha| alpha / rank as f64) as f32),
        is_permuted: ["llama", "mistral", "smollm3", "granite"].contains(&own),
    })
}
