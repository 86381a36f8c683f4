//! What llama.cpp's converter does for most families: their keys, and how it renames and reorders tensors.

use std::collections::BTreeMap;

use engine::weights::WeightType;
use serde_json::{Value, json};

use super::{Gguf, RENAMES, number};
use crate::tiny::{Tiny, TinyTensor};

/// Replaced in this order, before the common ones.
const OWN_RENAMES: &[(&str, &str)] = &[
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("mlp.router", "ffn_gate_inp"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("model.embedding_norm", "token_embd_norm"),
    ("operator_norm", "attn_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    (".conv.in_proj", ".shortconv.in_proj"),
    (".conv.out_proj", ".shortconv.out_proj"),
    (".conv.conv", ".shortconv.conv"),
    ("feed_forward.expert_bias", "exp_probs_b.bias"),
    ("feed_forward.", "mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.gate.", "ffn_gate_inp."),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    // The two are joined, as in newer files; `attn_qkv` and `attn_gate` stay apart, as in older ones.
    ("linear_attn.in_proj_b", "ssm_beta_alpha"),
    ("linear_attn.in_proj_a", "ssm_beta_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.experts.", "experts."),
    ("experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"),
    ("experts.down_proj_bias", "ffn_down_exps.bias"),
    ("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("experts.down_proj", "ffn_down_exps.weight"),
];

const EXPERT_SETTINGS: [(&str, &str); 6] = [
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("top_k_experts", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("num_dense_layers", "leading_dense_block_count"),
];

pub fn architecture(model: &Tiny) -> &str {
    match model.config["model_type"].as_str().expect("a model type") {
        "qwen3_moe" => "qwen3moe",
        "qwen3_5_text" => "qwen35",
        "qwen3_5_moe_text" => "qwen35moe",
        "gpt_oss" => "gpt-oss",
        "lfm2_moe" => "lfm2moe",
        other => other.trim_end_matches("_text"),
    }
}

impl Gguf {
    pub(super) fn add_family(&mut self, model: &Tiny, kind: WeightType) {
        let architecture = architecture(model);
        let config = &model.config;
        let keys = match architecture {
            "qwen2" => json!({
                "attention.sliding_window": 0,
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": config["rope_scaling"]["factor"],
                "rope.scaling.original_context_length": config["rope_scaling"]["original_max_position_embeddings"],
            }),
            "qwen3" => json!({"rope.freq_base": config["rope_parameters"]["rope_theta"]}),
            "qwen3moe" => json!({}),
            // As in the released files, which have no key for YaRN's truncating.
            "gpt-oss" => json!({
                "expert_count": config["num_local_experts"],
                "expert_feed_forward_length": config["intermediate_size"],
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": config["rope_scaling"]["factor"],
                "rope.scaling.original_context_length": config["rope_scaling"]["original_max_position_embeddings"],
            }),
            "lfm2" | "lfm2moe" => lfm2(model),
            "phi3" => self.phi3(config),
            "gemma4" => self.gemma4(config),
            _ => self.qwen35(config),
        };
        for (setting, key) in EXPERT_SETTINGS.into_iter().filter(|(setting, _)| !config[setting].is_null()) {
            self.set(&format!("{architecture}.{key}"), config[setting].clone());
        }
        for (key, value) in keys.as_object().into_iter().flatten() {
            self.set(&format!("{architecture}.{key}"), value.clone());
        }

        // Tensors that get one name are joined: strengths before steps, and experts in their order.
        let mut joined = BTreeMap::<String, BTreeMap<usize, (Vec<usize>, Vec<f32>)>>::new();
        for tensor in &model.tensors {
            let mut name =
                OWN_RENAMES.iter().chain(&RENAMES).fold(tensor.name.clone(), |name, (from, to)| name.replace(from, to));
            if !["gemma4", "qwen35", "qwen35moe", "gpt-oss"].contains(&architecture) {
                name = name.replace("post_attention_norm", "ffn_norm");
            }
            let mut place = usize::from(tensor.name.contains("in_proj_a"));
            let mut shape: Vec<usize> = tensor.shape.clone();
            if let ["blk", layer, "experts", expert, part, _] = name.clone().split('.').collect::<Vec<_>>()[..] {
                name = format!("blk.{layer}.ffn_{}_exps.weight", part.trim_end_matches("_proj"));
                place = expert.parse().expect("an index");
                shape.insert(0, 1);
            } else if is_filter(&name) {
                shape.remove(1);
            } else if name.contains("gate_inp_shexp") {
                shape.remove(0);
            }
            let values =
                if architecture.starts_with("qwen35") { qwen35_values(config, tensor) } else { tensor.values() };
            if architecture == "gpt-oss" && name.contains("_exps") {
                self.add_gpt_oss_stack(&name, &shape, kind, &values);
                continue;
            }
            joined.entry(name).or_default().insert(place, (shape, values));
        }
        for (name, parts) in joined {
            let mut shape = parts[&0].0.clone();
            shape[0] *= parts.len();
            let is_matrix = shape.len() > 1 && !is_filter(&name) && !name.contains("gate_inp");
            let values: Vec<f32> = parts.into_values().flat_map(|(_, values)| values).collect();
            self.add_tensor(&name, &shape, if is_matrix { kind } else { WeightType::F32 }, &values);
        }
    }

    /// A folder has the matrices transposed, and the rows of the gate and of the up projection take turns.
    fn add_gpt_oss_stack(&mut self, name: &str, shape: &[usize], kind: WeightType, values: &[f32]) {
        let parts: &[&str] = if name.contains("gate_up") { &["gate", "up"] } else { &["down"] };
        let experts = shape[0];
        let stored_rows = shape[shape.len() - 1];
        let columns = values.len() / experts / stored_rows;
        for (first, part) in parts.iter().enumerate() {
            let mut own = Vec::new();
            for expert in values.chunks(columns * stored_rows) {
                for row in (first..stored_rows).step_by(parts.len()) {
                    own.extend(expert[row..].iter().step_by(stored_rows));
                }
            }
            let own_shape = &[experts, stored_rows / parts.len(), columns][..shape.len()];
            let kind = if name.ends_with("bias") { WeightType::F32 } else { kind };
            self.add_tensor(&name.replace("gate_up", part), own_shape, kind, &own);
        }
    }

    fn phi3(&mut self, config: &Value) -> Value {
        let rope = if config["rope_scaling"].is_null() { &config["rope_parameters"] } else { &config["rope_scaling"] };
        let [short, long] = ["short", "long"].map(|which| {
            let factors: Vec<f32> =
                rope[format!("{which}_factor")].as_array().into_iter().flatten().map(number).collect();
            self.add_tensor(&format!("rope_factors_{which}.weight"), &[factors.len()], WeightType::F32, &factors);
            factors.len()
        });
        let original = &config["original_max_position_embeddings"];
        let stretch = number(&config["max_position_embeddings"]) / number(original);
        json!({
            "rope.dimension_count": short + long,
            "rope.freq_base": rope["rope_theta"].as_f64().unwrap_or(1e4),
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": (1.0 + stretch.ln() / number(original).ln()).sqrt(),
        })
    }

    fn gemma4(&mut self, config: &Value) -> Value {
        let ropes = &config["rope_parameters"];
        let full_size = &config["global_head_dim"];
        let pairs = number(full_size) / 2.0;
        let turning = pairs * number(&ropes["full_attention"]["partial_rotary_factor"]);
        let divisors: Vec<f32> =
            (0..pairs as usize).map(|pair| if pair < turning as usize { 1.0 } else { 1e30 }).collect();
        self.add_tensor("rope_freqs.weight", &[divisors.len()], WeightType::F32, &divisors);
        let is_windowed = layers_of_type(config, "sliding_attention");
        let storing = is_windowed.len() - count(config, "num_kv_shared_layers");
        let hidden = count(config, "intermediate_size");
        json!({
            "feed_forward_length": (0..is_windowed.len()).map(|layer| hidden << u8::from(layer >= storing)).collect::<Value>(),
            "attention.sliding_window_pattern": is_windowed,
            "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "attention.key_length": full_size,
            "attention.key_length_swa": config["head_dim"],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            "final_logit_softcapping": config["final_logit_softcapping"],
            "rope.freq_base": ropes["full_attention"]["rope_theta"],
            "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        })
    }

    /// Also adds a layer that only drafts further tokens, as released models have.
    fn qwen35(&mut self, config: &Value) -> Value {
        let rope = &config["rope_parameters"];
        let layers = count(config, "num_hidden_layers");
        self.add_tensor(&format!("blk.{layers}.nextn.enorm.weight"), &[2], WeightType::F32, &[1.0; 2]);
        json!({
            "block_count": layers + 1,
            "nextn_predict_layers": 1,
            "attention.recurrent_layers": ([layers_of_type(config, "linear_attention"), vec![false]].concat()),
            "ssm.conv_kernel": 4,
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": count(config, "linear_num_value_heads") * count(config, "linear_value_head_dim"),
            "rope.dimension_count": (number(&config["head_dim"]) * number(&rope["partial_rotary_factor"])) as usize,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": rope["rope_theta"],
        })
    }
}

fn lfm2(model: &Tiny) -> Value {
    let config = &model.config;
    let shape =
        |ending: &str| model.tensors.iter().find(|tensor| tensor.name.ends_with(ending)).map(|found| &found.shape);
    let heads =
        |layer| shape(&format!(".{layer}.self_attn.k_proj.weight")).map_or(0, |_| count(config, "num_key_value_heads"));
    let mut keys = json!({
        "attention.head_count_kv": (0..count(config, "num_hidden_layers")).map(heads).collect::<Value>(),
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "feed_forward_length": shape("feed_forward.w1.weight").expect("a dense layer")[0],
        "shortconv.l_cache": shape("conv.conv.weight").expect("a convolution")[2],
    });
    if architecture(model) == "lfm2moe" {
        keys["expert_gating_func"] = 2.into();
    }
    keys
}

fn is_filter(name: &str) -> bool {
    name.contains("conv1d") || name.contains("shortconv.conv")
}

fn count(config: &Value, setting: &str) -> usize {
    number(&config[setting]) as usize
}

fn layers_of_type(config: &Value, kind: &str) -> Vec<bool> {
    config["layer_types"].as_array().into_iter().flatten().map(|layer| layer == kind).collect()
}

/// Norms get their offset, decay rates their final form, and value heads the order in which key heads take turns.
fn qwen35_values(config: &Value, tensor: &TinyTensor) -> Vec<f32> {
    let mut values = tensor.values();
    let Some((_, part)) = tensor.name.split_once("linear_attn.") else {
        let is_norm = tensor.name.ends_with("norm.weight");
        return values.iter().map(|value| value + f32::from(u8::from(is_norm))).collect();
    };
    let heads = count(config, "linear_num_value_heads");
    let key_heads = count(config, "linear_num_key_heads");
    let queries_and_keys = 2 * key_heads * count(config, "linear_key_head_dim");
    let (start, run) = match part {
        "norm.weight" => return values,
        "in_proj_qkv.weight" | "conv1d.weight" => (queries_and_keys * values.len() / tensor.shape[0], usize::MAX),
        "out_proj.weight" => (0, tensor.shape[1]),
        _ => (0, usize::MAX),
    };
    for run in values[start..].chunks_mut(run) {
        let by_head: Vec<&[f32]> = run.chunks(run.len() / heads).collect();
        let tiled: Vec<&[f32]> =
            (0..heads).map(|head| by_head[head % key_heads * (heads / key_heads) + head / key_heads]).collect();
        run.copy_from_slice(&tiled.concat());
    }
    if part == "A_log" { values.iter().map(|value| -value.exp()).collect() } else { values }
}
