//! A GGUF file: settings, tokenizer and tensors in one.

mod parts;
mod pre_tokenizers;
mod reader;
mod settings;
mod subwords;
mod text;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use reader::TensorEntry;
pub use reader::{Header, Value, read_header};

use super::access::Access;
use super::weights::{Container, Weights};
use super::{Description, Model, Source, UnreadText, families};
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::weights::{FileBytes, WeightType};

/// GGUF's tensor types in the order of their numbers; `-` stands for one that was withdrawn.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS \
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4";

pub fn open(source: &Source, quantize: Option<WeightType>, access: Access) -> Result<(Model<()>, UnreadText)> {
    let bytes = access.open(source)?;
    let header_bytes = Arc::new(read_header(&bytes).map_err(|error| error.within(source))?);
    let header = Header::parse(&header_bytes)?;
    let mut weights = Weights::new(Container::Gguf, quantize);
    let place = parts::place(&header).map_err(|error| error.within(source))?;
    if place.count > 1 {
        let paths = parts::paths(source, place).map_err(|error| error.within(source))?;
        if place.index > 0 {
            // Starting again from a file that is not the first part would never end.
            add_part(&paths, 0, access, &mut weights)?;
            return open(&Source::from(&paths[0]), quantize, access);
        }
        for index in 1..paths.len() {
            add_part(&paths, index, access, &mut weights)?;
        }
    }
    describe(source, &header, header_bytes.clone(), &access.tensor_bytes(&bytes)?, weights)
        .map_err(|error| error.within(source))
}

fn add_part(paths: &[PathBuf], index: usize, access: Access, weights: &mut Weights) -> Result<()> {
    let bytes = access.open(&Source::from(&paths[index]))?;
    let added = read_header(&bytes).and_then(|header_bytes| {
        let header = Header::parse(&header_bytes)?;
        parts::check_place(&header, index, paths.len())?;
        add_tensors(&header, &access.tensor_bytes(&bytes)?, weights)
    });
    added.map_err(|error| error.within(paths[index].display()))
}

pub fn add_tensors(header: &Header, bytes: &FileBytes, weights: &mut Weights) -> Result<()> {
    for tensor in &header.tensors {
        weights.add(tensor.name, weight_type(tensor)?, tensor.shape.clone(), bytes, tensor.start)?;
    }
    Ok(())
}

/// `weights` has the tensors of any later parts.
fn describe(
    source: &Source,
    header: &Header,
    header_bytes: Arc<Vec<u8>>,
    bytes: &FileBytes,
    mut weights: Weights,
) -> Result<(Model<()>, UnreadText)> {
    let is_adapter = header.keys.contains_key("adapter.type");
    ensure!(!is_adapter, InvalidArgument, "this is an adapter; load its base model, and then this as an adapter");
    let architecture = header.required("general.architecture", Value::string)?;
    let family = families::find(Container::Gguf, architecture)?;
    add_tensors(header, bytes, &mut weights)?;
    let config = settings::read(header, architecture, &weights)?;
    let file_name = source.path().and_then(Path::file_stem).map_or(architecture.into(), OsStr::to_string_lossy);
    let name = header.optional("general.name", Value::string)?.unwrap_or(&file_name).to_owned();
    let source = source.to_string();
    Description { name, family, config, weights }.into_model(move |rows, _| {
        let _room = claim(6 * header_bytes.len(), "the tokenizer")?;
        text::read(&Header::parse(&header_bytes)?, rows).map_err(|error| error.within(source))
    })
}

fn weight_type(tensor: &TensorEntry) -> Result<WeightType> {
    let name = TYPE_NAMES.split(' ').nth(tensor.kind as usize).filter(|&name| name != "-");
    WeightType::ALL.into_iter().find(|kind| Some(kind.name()) == name).ok_or_else(|| {
        let name = name.map_or_else(|| format!("number {}", tensor.kind), str::to_owned);
        let supported = WeightType::ALL.map(WeightType::name).join(", ");
        error!(Unsupported, "tensor {} has type {name}, which is not supported; supported: {supported}", tensor.name)
    })
}
