//! Tiny random models, written as real model folders, with the results that transformers gives for them.
//!
//! All have a context of 8,192 tokens and 336 ids: 320 of a byte-level tokenizer with a ChatML template, then padding.
//! `tests/fixtures/generate_tiny.py` gives their settings, and draws the same weights.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use engine::weights::WeightType;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// | Name | Weights | Tests |
/// |---|---|---|
/// | `llama` | BF16 | a tied head, grouped queries |
/// | `llama-biased` | F16 | biases, an explicit head size, Llama 3's rope scaling |
/// | `llama-odd` | F32 | sizes that are no multiple of 32, linear rope scaling |
/// | `mistral` | BF16 | a window of 16 |
/// | `mistral-alternating` | F16 | a full layer, then one with a window |
/// | `ministral3` | F32 | queries that grow every 64 tokens, YaRN without its magnitude, the text part of a checkpoint |
/// | `smollm3` | F16 | a fourth layer without a rotation |
/// | `granite3` | BF16 | the four multipliers |
/// | `granite3-moe` | F32 | two of four experts, stacked in one tensor |
/// | `granite4` | F16 | a fused dense block that is named as a shared expert |
/// | `granite4-moe` | F32 | a shared expert beside the routed ones, no rotation |
/// | `gemma3` | BF16 | five layers with a window of 40, then a full one |
/// | `gemma3-multimodal` | F32 | the text part of a checkpoint; token 0 also ends a reply |
/// | `qwen2` | F32 | biases without one on the output, YaRN, a window that is switched off |
/// | `qwen3` | BF16 | head norms |
/// | `qwen3-windowed` | F32 | a window from the second layer on |
/// | `qwen3-moe` | F32 | two of 20 experts, renormalized |
/// | `qwen3-moe-mixed` | F16 | a dense layer, then two of three experts with their weights as they are |
/// | `phi3` | F32 | fused tensors, a partial rotation, LongRoPE's long factors, a window |
/// | `phi3-short` | F16 | LongRoPE's short factors, for a context of up to 512 |
/// | `gemma4` | F32 | two head sizes, shared caches, layer inputs, wide late layers, capped logits |
/// | `gemma4-multimodal` | F32 | values from the keys' matrix, settings by layer |
/// | `qwen3.5` | F32 | three DeltaNet layers with grouped heads, and gated attention |
/// | `qwen3.5-multimodal` | F16 | value heads larger than key heads, a tied head |
/// | `qwen3.5-moe` | F32 | two of six experts, and a shared one with a gate |
/// | `gemma4-moe` | F32 | two of six scaled experts beside the dense block, with their norms |
/// | `gpt-oss` | F32 | sinks, a window, YaRN without truncating, two of four transposed experts with biases |
/// | `lfm2` | F32 | convolutions of three taps around one attention layer, an adjusted hidden size |
/// | `lfm2-moe` | F32 | four taps, a dense layer, then two of five experts by their sigmoids and biases |
pub const NAMES: [&str; 29] = [
    "llama",
    "llama-biased",
    "llama-odd",
    "mistral",
    "mistral-alternating",
    "ministral3",
    "smollm3",
    "granite3",
    "granite3-moe",
    "granite4",
    "granite4-moe",
    "gemma3",
    "gemma3-multimodal",
    "qwen2",
    "qwen3",
    "qwen3-windowed",
    "qwen3-moe",
    "qwen3-moe-mixed",
    "phi3",
    "phi3-short",
    "gemma4",
    "gemma4-multimodal",
    "qwen3.5",
    "qwen3.5-multimodal",
    "qwen3.5-moe",
    "gemma4-moe",
    "gpt-oss",
    "lfm2",
    "lfm2-moe",
];
/// `<|im_end|>`.
pub const END_TOKEN: u32 = 2;

static MODELS: LazyLock<HashMap<String, Tiny>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../tests/fixtures/tiny.json")).expect("a valid fixture"));
/// By name: each tokenizer's `files`, and its expected results.
pub static TOKENIZERS: LazyLock<Map<String, Value>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../tests/fixtures/tokenizers.json")).expect("a valid fixture")
});

#[derive(Clone, Deserialize)]
pub struct Tiny {
    /// As safetensors names it.
    pub dtype: String,
    pub config: Value,
    pub tensors: Vec<TinyTensor>,
    /// 330 random tokens.
    pub tokens: Vec<u32>,
    /// The log probability of each of `tokens` from the second on.
    pub logprobs: Vec<f32>,
    /// All logits after the token at a few positions, the last among them.
    pub logits: Vec<(usize, Vec<f32>)>,
}

#[derive(Clone, Deserialize)]
pub struct TinyTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub center: f32,
}

/// One of [`NAMES`], or `gpt-oss-mxfp4`, which has its experts as the released model does and a low limit on their gate.
pub fn get(name: &str) -> &'static Tiny {
    &MODELS[name]
}

/// Writes one of [`NAMES`] into `folder`, which it creates if need be.
pub fn write(name: &str, folder: &Path) {
    get(name).write(folder);
}

/// Writes one of [`TOKENIZERS`] into `folder`.
pub fn write_tokenizer(name: &str, folder: &Path) {
    for (file, contents) in TOKENIZERS[name]["files"].as_object().expect("a table of files") {
        write_json(&folder.join(file), contents);
    }
}

/// Gives the tokenizer in `folder` more tokens from the id 320 on, such as those that open and close reasoning.
pub fn add_markers<'a>(folder: &Path, markers: impl IntoIterator<Item = &'a str>, special: bool) {
    let mut file = TOKENIZERS["byte-level"]["files"]["tokenizer.json"].clone();
    let markers = (320..).zip(markers).map(|(id, content)| json!({"id": id, "content": content, "special": special}));
    file["added_tokens"].as_array_mut().expect("a list of tokens").extend(markers);
    write_json(&folder.join("tokenizer.json"), &file);
}

pub fn write_json(path: &Path, contents: &Value) {
    fs::write(path, format!("{contents:#}\n")).expect("a writable folder");
}

impl Tiny {
    /// Adds layers that are like its last two in turn, until it has `layers`. Its expected results no longer apply.
    pub fn deepened(&self, layers: usize) -> Self {
        let own = self.config["num_hidden_layers"].as_u64().expect("a count of layers") as usize;
        let mut model = self.clone();
        model.config["num_hidden_layers"] = layers.into();
        for layer in own..layers {
            let like = own - 2 + (layer - own) % 2;
            if let Some(Value::Array(types)) = model.config.get_mut("layer_types") {
                types.push(types[like].clone());
            }
            let original = format!("layers.{like}.");
            for tensor in self.tensors.iter().filter(|tensor| tensor.name.contains(&original)) {
                let name = tensor.name.replace(&original, &format!("layers.{layer}."));
                model.tensors.push(TinyTensor { name, ..tensor.clone() });
            }
        }
        model
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).expect("a writable folder");
        write_json(&folder.join("config.json"), &self.config);
        self.write_safetensors(&self.tensors, &folder.join("model.safetensors"));
        write_tokenizer("byte-level", folder);
    }

    pub fn write_safetensors(&self, tensors: &[TinyTensor], path: &Path) {
        let kind = WeightType::ALL.into_iter().find(|kind| kind.name() == self.dtype).expect("a known type");
        let mut header = json!({});
        let mut data = Vec::new();
        for tensor in tensors {
            let start = data.len();
            let mxfp4_bytes = tensor.mxfp4_bytes();
            let dtype = if mxfp4_bytes.is_some() { "U8" } else { &self.dtype };
            data.extend(mxfp4_bytes.unwrap_or_else(|| encode(kind, &tensor.values())));
            header[&tensor.name] = json!({"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, data.len()]});
        }
        let header = header.to_string().into_bytes();
        fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
            .expect("a writable folder");
    }
}

impl TinyTensor {
    /// Multiples of 1/128 within 1/4 of the center, which every float type holds exactly.
    pub fn values(&self) -> Vec<f32> {
        self.draws().map(|draw| self.center + (f32::from(draw / 4) - 32.0) / 128.0).collect()
    }

    /// Its contents, if it is the codes or the exponents of an MXFP4 tensor.
    fn mxfp4_bytes(&self) -> Option<Vec<u8>> {
        match self.name.rsplit_once('_')?.1 {
            "blocks" => Some(self.draws().collect()),
            "scales" => Some(self.draws().map(|draw| 122 + draw / 128).collect()),
            _ => None,
        }
    }

    fn draws(&self) -> impl Iterator<Item = u8> {
        let advance = |state: u64| state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let mut state = self.name.bytes().fold(0, |state: u64, byte| advance(state.wrapping_add(byte.into())));
        (0..self.shape.iter().product::<usize>()).map(move |_| {
            state = advance(state);
            (state >> 56) as u8
        })
    }
}

/// Values as a file holds them.
pub fn encode(kind: WeightType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; kind.row_bytes(values.len()).expect("whole blocks")];
    kind.encode(values, &mut bytes);
    bytes
}
