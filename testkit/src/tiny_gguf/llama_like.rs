//! What llama.cpp's converter does for Ministral 3, SmolLM3 and Granite, whose queries and keys it orders as Llama's.

use engine::weights::WeightType;
use serde_json::{Value, json};

use super::{Gguf, gguf_name, interleave_halves, number};
use crate::tiny::{Tiny, TinyTensor};

/// Replaced after the common ones. `PART` stands for the gate and the up projection, which the tensor holds in turn.
const OWN_RENAMES: [(&str, &str); 6] = [
    ("post_attention_norm", "ffn_norm"),
    ("shared_mlp.input_linear", "ffn_PART"),
    ("shared_mlp.output_linear", "ffn_down"),
    ("block_sparse_moe.input_linear", "ffn_PART_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
];

impl Gguf {
    /// `None` for a model of another family.
    pub(super) fn llama_like(model: &Tiny, kind: WeightType) -> Option<Self> {
        let config = model.config.get("text_config").unwrap_or(&model.config);
        let (architecture, keys) = match config["model_type"].as_str()? {
            "ministral3" => ("mistral3", ministral3(&config["rope_parameters"])),
            "smollm3" => ("smollm3", json!({"attention.rope_pattern": [true, true, true, false]})),
            "granite" | "granitemoe" | "granitemoehybrid" if has_experts(config) => ("granitemoe", granite(config)),
            "granite" | "granitemoehybrid" => ("granite", granite(config)),
            _ => return None,
        };
        let mut gguf = Self::with_common_keys(architecture, config);
        for (key, value) in keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            gguf.set(&format!("{architecture}.{key}"), value.clone());
        }
        let is_for_images = |name: &str| name.contains("vision_tower") || name.contains("multi_modal");
        for tensor in model.tensors.iter().filter(|tensor| !is_for_images(&tensor.name)) {
            gguf.add_llama_like(tensor, config, kind);
        }
        Some(gguf)
    }

    fn add_llama_like(&mut self, tensor: &TinyTensor, config: &Value, kind: WeightType) {
        let name = gguf_name(tensor.name.trim_start_matches("language_model."));
        let mut name = OWN_RENAMES.iter().fold(name, |name, (from, to)| name.replace(from, to));
        if tensor.name.contains("shared_mlp") && has_experts(config) {
            name = name.replace(".weight", "_shexp.weight");
        }
        let mut values = tensor.values();
        for (part, heads) in [("attn_q.", "num_attention_heads"), ("attn_k.", "num_key_value_heads")] {
            if name.contains(part) {
                values = interleave_halves(&values, tensor.shape[0], number(&config[heads]) as usize);
            }
        }
        let kind = if tensor.shape.len() == 1 || name.contains("gate_inp") { WeightType::F32 } else { kind };
        if !name.contains("PART") {
            return self.add_tensor(&name, &tensor.shape, kind, &values);
        }
        let mut shape = tensor.shape.clone();
        let rows = shape.len() - 2;
        shape[rows] /= 2;
        for (index, part) in ["gate", "up"].into_iter().enumerate() {
            let halves = values.chunks(shape[rows] * shape[rows + 1]).skip(index).step_by(2);
            self.add_tensor(&name.replace("PART", part), &shape, kind, &halves.collect::<Vec<_>>().concat());
        }
    }
}

fn has_experts(config: &Value) -> bool {
    config["num_experts_per_tok"].as_u64() > Some(0)
}

fn ministral3(rope: &Value) -> Value {
    json!({
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
    })
}

fn granite(config: &Value) -> Value {
    let mut keys = json!({
        "embedding_scale": config["embedding_multiplier"],
        "attention.scale": config["attention_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.state_size": config["mamba_d_state"],
    });
    if let Some(layers) = config["layer_types"].as_array() {
        keys["attention.head_count_kv"] = vec![config["num_key_value_heads"].clone(); layers.len()].into();
        keys["rope.scaling.finetuned"] = (config["position_embedding_type"] == "rope").into();
    }
    keys
}
