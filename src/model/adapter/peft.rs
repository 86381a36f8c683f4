//! An adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors.

use std::path::Path;

use regex_automata::meta::Regex;
use serde_json::{Map, Value};

use super::AdapterFiles;
use crate::Result;
use crate::error::{ensure, error};
use crate::model::access::Access;
use crate::model::weights::{Container, Weights};
use crate::model::{file, folder};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
const MAX_PATTERNS: usize = 4096;
/// Settings that are read here, that the tensors show, or that matter only in training. Any other must be off.
const UNDERSTOOD: &str = "peft_type lora_alpha alpha_pattern use_rslora r rank_pattern target_modules exclude_modules \
    layers_to_transform layers_pattern auto_mapping base_model_name_or_path revision task_type inference_mode \
    peft_version lora_dropout init_lora_weights eva_config megatron_core qalora_group_size runtime_config \
    loraplus_lr_ratio ensure_weight_tying";
/// Other ways to start training change the base model's weights too.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// How the checkpoints of supported families spell the path to their layers.
const PREFIXES: [&str; 4] = ["model.", "model.language_model.", "language_model.model.", ""];

pub fn open(folder: &Path) -> Result<AdapterFiles> {
    for name in [CONFIG, TENSORS] {
        let cause = "give a PEFT adapter's own folder, saved as safetensors, or a GGUF file";
        ensure!(file::exists(&folder.join(name)), Io, "{} has no {name}; {cause}", folder.display());
    }
    let path = folder.join(CONFIG);
    let settings = file::read_json(&path)?;
    let scaling = scaling(settings).map_err(|error| error.within(path.display()))?;
    let mut tensors = Weights::new(Container::Folder, None);
    folder::read_tensors(&folder.join(TENSORS), Access::Whole, &mut tensors)?;
    Ok(AdapterFiles { tensors, suffixes: [".lora_A.weight", ".lora_B.weight"], scaling, is_permuted: false })
}

fn scaling(settings: Map<String, Value>) -> Result<Box<super::Scaling>> {
    let get = |name: &str| settings.get(name).unwrap_or(&Value::Null);
    let unsupported = |name: &str| {
        error!(
            Unsupported,
            "{name:.80} is {:.80}, which is not supported; only plain LoRA and rsLoRA are",
            get(name).to_string()
        )
    };
    if get("peft_type") != "LORA" {
        return Err(unsupported("peft_type"));
    }
    if get("init_lora_weights").as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start)) {
        return Err(unsupported("init_lora_weights"));
    }
    if let Some((name, _)) =
        settings.iter().find(|(name, value)| !is_off(value) && !UNDERSTOOD.split(' ').any(|known| known == *name))
    {
        return Err(unsupported(name));
    }

    let number =
        |name: &str, value: &Value| value.as_f64().ok_or_else(|| error!(BadFile, "{name:.80} must be a number"));
    let alpha = settings.get("lora_alpha").map_or(Ok(8.0), |alpha| number("lora_alpha", alpha))?;
    let mut patterns = Vec::new();
    let mut alphas = Vec::new();
    for (pattern, alpha) in get("alpha_pattern").as_object().into_iter().flatten() {
        patterns.push(format!(r"^(?:.*\.)?(?:{pattern})$"));
        alphas.push(number(pattern, alpha)?);
    }
    let is_small = patterns.len() <= MAX_PATTERNS && patterns.iter().all(|pattern| pattern.len() <= 256);
    ensure!(is_small, Unsupported, "alpha_pattern may have {MAX_PATTERNS} patterns of about 240 bytes");
    let patterns =
        Regex::new_many(&patterns).map_err(|cause| error!(Unsupported, "alpha_pattern is not supported: {cause}"))?;
    let is_rank_stabilized = get("use_rslora") == true;
    Ok(Box::new(move |module, rank| {
        let matches = PREFIXES.iter().filter_map(|prefix| patterns.find(&format!("{prefix}{module}")));
        let alpha = matches.map(|found| found.pattern().as_usize()).min().map_or(alpha, |index| alphas[index]);
        (alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }))
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text == "none",
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}
