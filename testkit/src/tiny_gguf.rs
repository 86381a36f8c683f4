//! Writes a tiny model as GGUF, the way llama.cpp's converter lays it out. Tests may edit it before writing.

mod families;
mod llama_like;
mod random;

use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::path::Path;

use engine::weights::WeightType;
use serde_json::{Value, json};

use crate::tiny::{self, Tiny};

/// Those of [`tiny::NAMES`] that it can write.
pub const NAMES: [&str; 22] = [
    "llama",
    "llama-biased",
    "llama-odd",
    "ministral3",
    "smollm3",
    "granite3",
    "granite3-moe",
    "granite4",
    "granite4-moe",
    "gemma3",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "phi3",
    "gemma4",
    "qwen3.5",
    "phi3-short",
    "qwen3.5-moe",
    "gemma4-moe",
    "gpt-oss",
    "lfm2",
    "lfm2-moe",
];
const ALIGNMENT: usize = 32;
const SETTINGS: [(&str, &str); 11] = [
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_hidden_layers", "block_count"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("rope_theta", "rope.freq_base"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
];
/// Replaced in this order within a tensor's name.
const RENAMES: [(&str, &str); 17] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// GGUF's number for the type.
    pub kind: u32,
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Gguf {
    pub version: u32,
    /// Whole numbers are written as u32, and other numbers as f32.
    pub keys: BTreeMap<String, Value>,
    pub tensors: Vec<GgufTensor>,
}

impl Gguf {
    /// One of [`NAMES`], with its matrices in `kind`.
    pub fn new(name: &str, kind: WeightType) -> Self {
        let model = tiny::get(name);
        if let Some(gguf) = Self::llama_like(model, kind) {
            return gguf;
        }
        let architecture = families::architecture(model);
        let mut gguf = Self::with_common_keys(architecture, &model.config);
        if !["llama", "gemma3"].contains(&architecture) {
            gguf.add_family(model, kind);
            return gguf;
        }
        if let Some(factor) = model.config["rope_scaling"]["factor"].as_f64() {
            gguf.set(&format!("{architecture}.rope.scaling.type"), "linear");
            gguf.set(&format!("{architecture}.rope.scaling.factor"), factor);
        }
        if model.config["rope_parameters"].is_object() {
            gguf.add_llama3_rope(&model.config);
        }
        gguf.add_weights(model, architecture == "llama", kind);
        gguf
    }

    fn with_common_keys(architecture: &str, config: &Value) -> Self {
        let mut gguf = Self { version: 3, keys: BTreeMap::new(), tensors: Vec::new() };
        gguf.set("general.architecture", architecture);
        for (setting, key) in SETTINGS.into_iter().filter(|(setting, _)| !config[setting].is_null()) {
            gguf.set(&format!("{architecture}.{key}"), config[setting].clone());
        }
        gguf.set_tokenizer("byte-level", Some("smollm"));
        gguf
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(key.to_owned(), value.into());
    }

    /// One of [`tiny::TOKENIZERS`]: byte-level with this pre-tokenizer, or else SentencePiece.
    pub fn set_tokenizer(&mut self, name: &str, pre_tokenizer: Option<&str>) {
        let files = &tiny::TOKENIZERS[name]["files"];
        let file = &files["tokenizer.json"];
        let settings = &files["tokenizer_config.json"];
        let entries = |list: &'static Value| list.as_array().into_iter().flatten();
        let mut tokens = BTreeMap::new();
        for (spelling, id) in file["model"]["vocab"].as_object().into_iter().flatten() {
            tokens.insert(id.as_u64(), (json!(spelling), if spelling.starts_with("<0x") { 6 } else { 1 }));
        }
        for token in entries(&file["added_tokens"]) {
            tokens
                .insert(token["id"].as_u64(), (token["content"].clone(), if token["special"] == true { 3 } else { 4 }));
        }
        let (spellings, kinds): (Vec<Value>, Vec<u32>) = tokens.into_values().unzip();
        for role in ["bos", "eos"] {
            let id = spellings.iter().position(|spelling| *spelling == settings[format!("{role}_token")]);
            self.set(&format!("tokenizer.ggml.{role}_token_id"), id);
        }
        self.set("tokenizer.ggml.model", if pre_tokenizer.is_some() { "gpt2" } else { "llama" });
        self.set("tokenizer.ggml.pre", pre_tokenizer.unwrap_or("default"));
        let merges =
            entries(&file["model"]["merges"]).filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?].join(" ")));
        self.set("tokenizer.ggml.merges", merges.collect::<Value>());
        // Training numbers the tokens in the order of their merges.
        self.set("tokenizer.ggml.scores", (0..kinds.len()).map(|id| 300.0 - id as f32).collect::<Value>());
        self.set("tokenizer.ggml.tokens", spellings);
        self.set("tokenizer.ggml.token_type", kinds);
        self.set("tokenizer.chat_template", settings["chat_template"].clone());
    }

    pub fn add_tensor(&mut self, name: &str, shape: &[usize], kind: WeightType, values: &[f32]) {
        self.add_encoded(name, shape, kind, tiny::encode(kind, values));
    }

    pub fn add_encoded(&mut self, name: &str, shape: &[usize], kind: WeightType, bytes: Vec<u8>) {
        self.tensors.push(GgufTensor { name: name.into(), shape: shape.into(), kind: type_id(kind), bytes });
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let size = |size: usize| (size as u64).to_le_bytes();
        let mut file =
            [&b"GGUF"[..], &self.version.to_le_bytes(), &size(self.tensors.len()), &size(self.keys.len())].concat();
        for (key, value) in &self.keys {
            put_value(&mut file, &json!(key));
            file.extend(type_number(value).to_le_bytes());
            put_value(&mut file, value);
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
            put_value(&mut file, &json!(tensor.name));
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|&len| size(len)));
            file.extend(tensor.kind.to_le_bytes());
            file.extend(size(data.len()));
            data.extend(&tensor.bytes);
        }
        file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        [file, data].concat()
    }

    /// Only the first part has the model's keys.
    pub fn split(&self, count: usize) -> Vec<Self> {
        let part = |(index, tensors): (usize, &[GgufTensor])| {
            let keys = if index == 0 { self.keys.clone() } else { BTreeMap::new() };
            let mut part = Self { version: self.version, keys, tensors: tensors.to_vec() };
            part.set("split.no", index);
            part.set("split.count", count);
            part
        };
        self.tensors.chunks(self.tensors.len().div_ceil(count)).enumerate().map(part).collect()
    }

    pub fn write(&self, path: &Path) {
        std::fs::write(path, self.to_bytes()).expect("a writable folder");
    }

    fn add_weights(&mut self, model: &Tiny, is_llama: bool, kind: WeightType) {
        for tensor in &model.tensors {
            let mut name = gguf_name(&tensor.name);
            let mut values = tensor.values();
            if is_llama {
                name = name.replace("post_attention_norm", "ffn_norm");
                for (part, heads) in [("attn_q.", "num_attention_heads"), ("attn_k.", "num_key_value_heads")] {
                    if name.contains(part) {
                        values = interleave_halves(&values, tensor.shape[0], number(&model.config[heads]) as usize);
                    }
                }
            } else if name.ends_with("norm.weight") {
                for value in values.iter_mut() {
                    *value += 1.0;
                }
            }
            self.add_tensor(
                &name,
                &tensor.shape,
                if tensor.shape.len() == 2 { kind } else { WeightType::F32 },
                &values,
            );
        }
    }

    fn add_llama3_rope(&mut self, config: &Value) {
        let [theta, factor, low, high, context] =
            ["rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                .map(|field| number(&config["rope_parameters"][field]));
        let pairs = number(&config["head_dim"]) / 2.0;
        let divisor = |pair: usize| {
            let smooth = ((context / (TAU * theta.powf(pair as f32 / pairs)) - low) / (high - low)).clamp(0.0, 1.0);
            1.0 / ((1.0 - smooth) / factor + smooth)
        };
        let divisors: Vec<f32> = (0..pairs as usize).map(divisor).collect();
        self.set("llama.rope.freq_base", theta);
        self.add_tensor("rope_freqs.weight", &[divisors.len()], WeightType::F32, &divisors);
    }
}

/// GGUF's number for the type.
fn type_id(kind: WeightType) -> u32 {
    use WeightType::*;
    match kind {
        F32 => 0,
        F16 => 1,
        Q4_0 => 2,
        Q4_1 => 3,
        Q5_0 => 6,
        Q5_1 => 7,
        Q8_0 => 8,
        Q2K => 10,
        Q3K => 11,
        Q4K => 12,
        Q5K => 13,
        Q6K => 14,
        Iq2Xxs => 16,
        Iq2Xs => 17,
        Iq3Xxs => 18,
        Iq1S => 19,
        Iq4Nl => 20,
        Iq3S => 21,
        Iq2S => 22,
        Iq4Xs => 23,
        Iq1M => 29,
        Bf16 => 30,
        Mxfp4 => 39,
    }
}

pub(crate) fn gguf_name(name: &str) -> String {
    RENAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
}

fn number(value: &Value) -> f32 {
    value.as_f64().expect("a number") as f32
}

/// Within each head, takes rows in turn from its first half and its second.
pub(crate) fn interleave_halves(values: &[f32], rows: usize, heads: usize) -> Vec<f32> {
    let row_len = values.len() / rows;
    let pairs = values.chunks(values.len() / heads).flat_map(|head| {
        let (first, second) = head.split_at(head.len() / 2);
        first.chunks(row_len).zip(second.chunks(row_len))
    });
    pairs.flat_map(|(first, second)| [first, second].concat()).collect()
}

fn type_number(value: &Value) -> u32 {
    match value {
        Value::Number(number) if number.is_u64() => 4,
        Value::Number(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::Null | Value::Object(_) => panic!("GGUF cannot hold {value}"),
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => out.extend([&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            out.extend(type_number(&items[0]).to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            for item in items.iter() {
                put_value(out, item);
            }
        }
        _ => out.extend(value.as_u64().map_or(number(value).to_le_bytes(), |whole| (whole as u32).to_le_bytes())),
    }
}
