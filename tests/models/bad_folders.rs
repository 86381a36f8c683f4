//! A folder that cannot be run is refused with its cause.

use std::fs;

use engine::ErrorKind::{BadFile, Io, Unsupported};
use engine::model;
use serde_json::json;
use testkit::tiny::{self, TinyTensor};

use crate::support::{Folder, WITH_SPECIAL, assert_refused};

const FILES: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];

#[test]
fn missing_files_are_named() {
    for file in FILES {
        assert_refused(Folder::new("llama").remove(file).load(), Io, file);
    }
    let folder = Folder::new("llama");
    assert_refused(model::load(folder.path("absent"), None), Io, "absent");
    assert_refused(model::load(folder.path("model.safetensors"), None), BadFile, "give the path of its folder");
    let sharded = |shard: &str| {
        let index = json!({"weight_map": {"a": shard}}).to_string();
        Folder::new("llama").remove("model.safetensors").put("model.safetensors.index.json", index).load()
    };
    assert_refused(sharded("part-1.safetensors"), Io, "part-1.safetensors");
    assert_refused(sharded("../part-1.safetensors"), BadFile, "not a file in the model's folder");
}

#[test]
fn failed_downloads_are_named() {
    for file in FILES {
        let with = |contents: &[u8]| Folder::new("llama").put(file, contents).load();
        assert_refused(
            with(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
            BadFile,
            "Git LFS",
        );
        assert_refused(with(b"\n<!DOCTYPE html><title>Sign in</title>"), BadFile, "HTML page");
        let whole = fs::read(Folder::new("llama").path(file)).unwrap();
        for len in [0, 5, 100, whole.len() - 3] {
            assert_refused(with(&whole[..len]), BadFile, "truncated");
            assert_refused(with(&whole[..len]), BadFile, file);
        }
    }
}

#[test]
fn files_past_a_limit_are_refused() {
    let with = |file: &str, contents: &[u8]| Folder::new("llama").put(file, contents).load();
    assert_refused(with("model.safetensors", &[0xFF; 64]), BadFile, "limit");
    assert_refused(with("config.json", &vec![b' '; 9 << 20]), BadFile, "limit");
    let swarm = format!("[{}0]", "[0],".repeat(1 << 20));
    for file in ["config.json", "tokenizer.json"] {
        assert_refused(with(file, format!("{{\"normalizer\": {swarm}}}").as_bytes()), BadFile, "JSON values");
    }
    let header = [&(swarm.len() as u64).to_le_bytes(), swarm.as_bytes()].concat();
    assert_refused(with("model.safetensors", &header), BadFile, "JSON values");
    let quoted = format!("\"{swarm}");
    Folder::new("llama").set("config.json", "notes", quoted).load().unwrap();
    assert_refused(
        with("config.json", format!("{{\"a\": {}", "[".repeat(100_000)).as_bytes()),
        BadFile,
        "recursion limit",
    );
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (name, field, value, cause) in [
        ("llama", "model_type", json!("made-up"), "\"made-up\" is not supported; supported: llama, mistral"),
        ("llama", "hidden_act", json!("relu2"), "hidden_act is \"relu2\""),
        ("llama", "mlp_bias", json!(true), "mlp_bias"),
        ("llama", "sliding_window", json!(64), "sliding_window"),
        ("llama", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama", "quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("llama", "rope_scaling", json!({"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        ("gpt-oss", "quantization_config", json!({"quant_method": "awq"}), "awq"),
        ("lfm2", "conv_bias", json!(true), "conv_bias"),
        ("lfm2", "conv_L_cache", json!(1), "conv_L_cache"),
        ("lfm2", "model_type", json!("lfm2_vl"), "lfm2_vl"),
        ("gemma4-moe", "enable_moe_block", json!(false), "experts.down_proj"),
        ("gemma4", "use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("qwen3.5", "linear_key_head_dim", json!(48), "multiples of 32"),
        ("qwen3.5", "model_type", json!("qwen3_next"), "qwen3_next"),
        ("llama", "head_dim", json!(15), "heads of size 15"),
        ("llama-biased", "rope_parameters.alpha", json!(1000), "rope_parameters.alpha"),
        ("llama-biased", "attention_bias", json!(false), "k_proj.bias"),
        ("gemma3-multimodal", "text_config.rope_scaling", json!({"factor": 8.0}), "rope_scaling"),
        ("gemma3", "final_logit_softcapping", json!(30.0), "final_logit_softcapping"),
        ("gemma3-multimodal", "text_config.use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3-multimodal", "text_config.layer_types", json!(["chunked_attention"]), "chunked_attention"),
    ] {
        assert_refused(Folder::new(name).set("config.json", field, value).load(), Unsupported, cause);
    }
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let sizes = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"];
    for field in sizes.into_iter().chain(["head_dim", "vocab_size", "max_position_embeddings"]) {
        for value in [json!(0), json!(-1), json!(1.5), json!(u64::MAX), json!("8")] {
            assert_refused(Folder::new("llama").set("config.json", field, value).load(), BadFile, field);
        }
    }
    for (field, value, cause) in [
        ("num_key_value_heads", json!(3), "a divisor"),
        ("rope_theta", json!(0), "rope_theta"),
        ("rms_norm_eps", json!(1e99), "rms_norm_eps"),
        ("intermediate_size", json!(128), "gate_proj.weight has shape [96, 64]"),
        ("num_hidden_layers", json!(3), "layers.2.input_layernorm.weight is missing"),
        ("tie_word_embeddings", json!(false), "lm_head.weight is missing"),
    ] {
        assert_refused(Folder::new("llama").set("config.json", field, value).load(), BadFile, cause);
    }
}

#[test]
fn unexpected_tensors_and_types_are_refused_by_name() {
    let with_tensor = |name: &str| {
        let mut model = tiny::get("llama").clone();
        model.tensors.push(TinyTensor { name: name.into(), shape: vec![16], center: 1.0 });
        Folder::of(&model).load()
    };
    assert_refused(with_tensor("model.layers.0.self_attn.q_norm.weight"), Unsupported, "q_norm");
    assert!(with_tensor("model.layers.0.self_attn.rotary_emb.inv_freq").is_ok());

    let folder = Folder::new("llama-odd");
    let mut bytes = fs::read(folder.path("model.safetensors")).unwrap();
    let dtype = bytes.windows(3).position(|window| window == b"F32").unwrap();
    bytes[dtype] = b'I';
    assert_refused(folder.put("model.safetensors", bytes).load(), Unsupported, "type I32");
}

#[test]
fn tokenizers_that_do_not_fit_are_refused_by_name() {
    let split = |pattern: &str| json!([{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}, {"type": "ByteLevel"}]);
    for (field, value, kind, cause) in [
        ("model.vocab.extra", json!(336), BadFile, "token id 336, but the embedding has 336 rows"),
        ("model.vocab.extra", json!(4_000_000_000u32), BadFile, "limit"),
        ("model.vocab.extra", json!(5), BadFile, "two different tokens"),
        ("model.merges", json!(["a nothing"]), BadFile, "\"anothing\""),
        ("model", json!({"type": "WordLevel", "vocab": {"a": 0}}), Unsupported, "WordLevel"),
        ("model.dropout", json!(0.1), Unsupported, "dropout"),
        ("normalizer", json!({"type": "Lowercase"}), Unsupported, "Lowercase"),
        ("pre_tokenizer", json!({"type": "Whitespace"}), Unsupported, "Whitespace"),
        ("pre_tokenizer.pretokenizers", split("(?<=a)b"), Unsupported, "(?<=a)b"),
        ("post_processor", json!({"type": "MadeUpProcessing"}), Unsupported, "MadeUpProcessing"),
    ] {
        assert_refused(Folder::new("llama").set("tokenizer.json", field, value).load(), kind, cause);
    }
}

#[test]
fn an_added_token_past_the_embedding_fails_only_the_text_that_uses_it() {
    let added = json!([{"id": 336, "content": "<image>", "special": true}]);
    let text = Folder::new("llama").set("tokenizer.json", "added_tokens", added).text();
    assert!(text.encode("an image", WITH_SPECIAL).is_ok());
    assert_refused(text.encode("an <image>", WITH_SPECIAL), engine::ErrorKind::InvalidArgument, "\"<image>\" (id 336)");
}
