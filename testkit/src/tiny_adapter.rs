//! LoRA adapters for the tiny models, with the results that PEFT gives. `tests/fixtures/generate_adapters.py` makes them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use engine::weights::WeightType;
use engine::{AdapterChoice, AdapterId, Engine, Request, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::tiny::{self, TinyTensor};
use crate::tiny_gguf::{Gguf, gguf_name, interleave_halves};

/// `plain` adapts every matrix; `patterns` has ranks and alphas by module; `rslora` is for a multimodal checkpoint.
pub static ADAPTERS: LazyLock<BTreeMap<String, TinyAdapter>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../tests/fixtures/adapters.json")).expect("a valid fixture")
});

#[derive(Clone, Deserialize)]
pub struct TinyAdapter {
    /// One of [`tiny::NAMES`].
    pub model: String,
    pub config: Value,
    pub tensors: Vec<TinyTensor>,
    /// Of [`TinyAdapter::tokens`] from the second on.
    pub logprobs: Vec<f32>,
    /// The final normalized hidden states, with the adapter and without.
    pub mean_state: Vec<f32>,
    pub plain_mean_state: Vec<f32>,
    pub plain_last_state: Vec<f32>,
}

pub fn load(engine: &Engine, adapter: &TinyAdapter) -> Result<AdapterId> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    adapter.write(folder.path());
    engine.load_adapter(folder.path())
}

pub fn with(id: AdapterId, scale: f32, request: Request) -> Request {
    Request { adapter: Some(AdapterChoice { id, scale }), ..request }
}

impl TinyAdapter {
    pub fn tokens(&self) -> Vec<u32> {
        tiny::get(&self.model).tokens[..=self.logprobs.len()].to_vec()
    }

    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).expect("a writable folder");
        tiny::write_json(&folder.join("adapter_config.json"), &self.config);
        tiny::get(&self.model).write_safetensors(&self.tensors, &folder.join("adapter_model.safetensors"));
    }

    /// One for a Llama model, as llama.cpp's converter lays it out.
    pub fn to_gguf(&self) -> Gguf {
        let mut gguf = Gguf { version: 3, keys: BTreeMap::new(), tensors: Vec::new() };
        gguf.set("general.architecture", "llama");
        gguf.set("adapter.type", "lora");
        gguf.set("adapter.lora.alpha", self.config["lora_alpha"].as_f64());
        let head_size = tiny::get(&self.model).config["head_dim"].as_u64().expect("a head size") as usize;
        for tensor in &self.tensors {
            let name = gguf_name(&tensor.name.replace("base_model.model.", ""));
            let name = name.replace("lora_A.weight", "weight.lora_a").replace("lora_B.weight", "weight.lora_b");
            let mut values = tensor.values();
            if name.ends_with("attn_q.weight.lora_b") || name.ends_with("attn_k.weight.lora_b") {
                values = interleave_halves(&values, tensor.shape[0], tensor.shape[0] / head_size);
            }
            gguf.add_tensor(&name, &tensor.shape, WeightType::F16, &values);
        }
        gguf
    }
}
