//! Finds a folder's tensors in one safetensors file or in its shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::Result;
use crate::error::{ensure, error};
use crate::model::access::Access;
use crate::model::file::{self, MAX_SETTINGS_BYTES};
use crate::model::weights::{MXFP4_SUFFIXES, Weights};
use crate::weights::WeightType;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Modules around the language model, whose names come first in a tensor's.
const WRAPPERS: [&str; 5] = ["base_model.", "model.", "language_model.", "bert.", "roberta."];
/// Modules for images and sound, and a head that drafts further tokens.
const OTHER_PARTS: [&str; 8] = [
    "vision_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "vision_embedder.",
    "visual.",
    "audio_tower.",
    "embed_audio.",
    "mtp.",
];
/// Old checkpoints keep these tables, which follow from the config.
const CACHED_TABLES: [&str; 2] = ["rotary_emb.inv_freq", "embeddings.position_ids"];
/// What BERT has in place of `layers.`.
const ENCODER_LAYERS: &str = "encoder.layer.";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub fn read(folder: &Path, access: Access, weights: &mut Weights) -> Result<()> {
    if access.has(&folder.join(SINGLE)) {
        return read_file(&folder.join(SINGLE), access, weights);
    }
    ensure!(
        file::exists(&folder.join(INDEX)),
        Io,
        "{} has neither {SINGLE} nor {INDEX}; weights must be in safetensors format",
        folder.display()
    );
    let index: Index = file::read_json(&folder.join(INDEX))?;
    for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
        let is_in_folder = Path::new(shard).file_name().is_some_and(|name| name == shard.as_str());
        ensure!(is_in_folder, BadFile, "{INDEX} names \"{shard:.200}\", which is not a file in the model's folder");
        read_file(&folder.join(shard), access, weights)?;
    }
    Ok(())
}

pub fn read_file(path: &Path, access: Access, weights: &mut Weights) -> Result<()> {
    let bytes = access.open(&path.into())?;
    let path = path.display();
    let truncated = || error!(BadFile, "{path} is truncated, or not as long as its header says; download it again");
    let mut head = bytes.read_start(size_of::<u64>())?;
    let header_bytes = u64::from_le_bytes(*head.as_array().ok_or_else(truncated)?);
    ensure!(
        header_bytes <= MAX_SETTINGS_BYTES as u64,
        BadFile,
        "{path} is not a safetensors file, or its header is past the limit of {MAX_SETTINGS_BYTES} bytes"
    );
    let data_start = size_of::<u64>() + header_bytes as usize;
    let data_bytes = bytes.len().checked_sub(data_start).ok_or_else(truncated)?;
    bytes.read_more(&mut head, data_start)?;
    let header = &head[size_of::<u64>()..];
    let damaged = |cause: serde_json::Error| error!(BadFile, "{path} is damaged: {:.300}", cause.to_string());
    let header: Metadata = crate::json::read(header, "a list of tensors", damaged)?;
    if header.data_len() != data_bytes {
        return Err(truncated());
    }
    let bytes = access.tensor_bytes(&bytes)?;
    for (full_name, tensor) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
        let mut name = full_name.as_str();
        while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
            name = inner;
        }
        if OTHER_PARTS.iter().any(|part| name.starts_with(part))
            || CACHED_TABLES.iter().any(|table| name.ends_with(table))
        {
            continue;
        }
        let kind = match tensor.dtype {
            Dtype::F32 => WeightType::F32,
            Dtype::F16 => WeightType::F16,
            Dtype::BF16 => WeightType::Bf16,
            Dtype::U8 if MXFP4_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) => WeightType::Mxfp4,
            other => {
                return Err(error!(Unsupported, "{path}: tensor {name} has type {other}; supported: F32, F16, BF16"));
            }
        };
        let start = data_start + tensor.data_offsets.0;
        let name = name.strip_prefix(ENCODER_LAYERS).map_or(name.to_owned(), |rest| format!("layers.{rest}"));
        weights.add(&name, kind, tensor.shape.clone(), &bytes, start).map_err(|error| error.within(&path))?;
    }
    Ok(())
}
