//! A GGUF file: settings, tokenizer and tensors in one.

mod reader;
mod settings;
mod text;

use std::path::Path;

use reader::{Header, TensorEntry, Value};

use super::weights::{Container, Weights};
use super::{Description, Model, families, file};
use crate::Result;
use crate::error::{ensure, error};
use crate::weights::{FileBytes, WeightType};

/// GGUF's tensor types in the order of their numbers; `-` stands for one that was withdrawn.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS \
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4";

pub fn load(path: &Path, quantize: Option<WeightType>) -> Result<Model> {
    let bytes = file::map(path)?;
    let file_name = path.file_stem().unwrap_or_default().to_string_lossy();
    read(&bytes, &file_name, quantize).map_err(|error| error.within(path.display()))
}

fn read(bytes: &FileBytes, file_name: &str, quantize: Option<WeightType>) -> Result<Model> {
    let header = Header::parse(bytes)?;
    let parts = header.optional("split.count", Value::integer::<u64>)?.unwrap_or(1);
    ensure!(parts <= 1, Unsupported, "this is one of {parts} parts; split GGUF is not supported, so merge them first");
    let architecture = header.required("general.architecture", Value::string)?;
    let family = families::find(Container::Gguf, architecture)?;

    let mut weights = Weights::new(Container::Gguf, quantize);
    weights.add_file(bytes.clone());
    for tensor in &header.tensors {
        weights.add(tensor.name, weight_type(tensor)?, tensor.shape.clone(), bytes, tensor.start)?;
    }
    let config = settings::read(&header, architecture, &weights)?;
    let name = header.optional("general.name", Value::string)?.unwrap_or(file_name).to_owned();
    Description { name, family, config, weights }.into_model(|rows| text::read(&header, rows))
}

fn weight_type(tensor: &TensorEntry) -> Result<WeightType> {
    let name = TYPE_NAMES.split(' ').nth(tensor.kind as usize).filter(|&name| name != "-");
    WeightType::ALL.into_iter().find(|kind| Some(kind.name()) == name).ok_or_else(|| {
        let name = name.map_or_else(|| format!("number {}", tensor.kind), str::to_owned);
        let supported = WeightType::ALL.map(WeightType::name).join(", ");
        error!(Unsupported, "tensor {} has type {name}, which is not supported; supported: {supported}", tensor.name)
    })
}
