//! What released files hold beyond the tiny models' settings, and which must change nothing.

use engine::model::Model;
use engine::weights::WeightType;
use engine::{Device, Engine, Options, Source};
use serde_json::json;
use testkit::host::request;
use testkit::tiny::{self, Tiny};
use testkit::tiny_gguf::Gguf;

use crate::logits::{assert_matches, cpu};
use crate::support::{Folder, WITH_SPECIAL, load_file};

fn load(gguf: &Gguf) -> Model {
    load_file(&gguf.to_bytes()).unwrap()
}

#[test]
fn keys_without_a_bearing_on_text_are_passed_over() {
    for (name, key, value) in [
        ("gemma3", "gemma3.vision.block_count", json!(27)),
        ("gemma3", "gemma3.mm.tokens_per_image", json!(256)),
        ("qwen3-moe", "qwen3moe.expert_shared_feed_forward_length", json!(0)),
        ("qwen2", "qwen2.rope.scaling.yarn_attn_factor", json!(0.878)),
    ] {
        let mut gguf = Gguf::new(name, WeightType::F32);
        gguf.set(key, value);
        assert_matches(&mut cpu(), &load(&gguf), name);
    }
    let folder = Folder::new("qwen2").set("config.json", "rope_scaling.attn_factor", 0.878);
    assert_matches(&mut cpu(), &folder.load().unwrap(), "qwen2");
}

#[test]
fn a_family_loads_under_its_other_names() {
    for (name, model_type) in [("mistral", "mistral3"), ("gemma4-multimodal", "gemma4_unified")] {
        let folder = Folder::of(&Tiny { dtype: "F32".into(), ..tiny::get(name).clone() });
        assert_matches(&mut cpu(), &folder.set("config.json", "model_type", model_type).load().unwrap(), name);
    }
    let mut gguf = Gguf::new("llama", WeightType::F32);
    gguf.keys = gguf.keys.into_iter().map(|(key, value)| (key.replace("llama.", "mistral3."), value)).collect();
    gguf.set("general.architecture", "mistral3");
    assert_matches(&mut cpu(), &load(&gguf), "llama");
}

#[test]
fn a_gemma_file_that_misdescribes_its_tokenizer_gives_the_same_tokens() {
    let mut gguf = Gguf::new("gemma3", WeightType::F16);
    gguf.set_tokenizer("gemma", None);
    let folder = Folder::with_tokenizer("gemma").text();
    let expected = folder.encode("the <note>the", WITH_SPECIAL).unwrap();
    let marker = folder.encode("<note>", WITH_SPECIAL).unwrap().pop().unwrap() as usize;
    gguf.keys.get_mut("tokenizer.ggml.tokens").unwrap()[marker] = json!("<end_of_turn>");
    gguf.keys.get_mut("tokenizer.ggml.token_type").unwrap()[marker] = json!(1);
    let sample = "the <end_of_turn>the";
    let text = load(&gguf).text;
    assert_eq!(text.encode(sample, WITH_SPECIAL).unwrap(), expected);
    assert!(text.end_tokens().contains(&(marker as u32)));

    gguf.set_tokenizer("gemma", Some("gemma4"));
    gguf.set("tokenizer.ggml.model", "gemma4");
    gguf.set("tokenizer.ggml.add_bos_token", false);
    assert_eq!(load(&gguf).text.encode("the <note>the", WITH_SPECIAL).unwrap(), expected);
}

#[test]
fn suppressed_tokens_are_never_written() {
    let suppressed: Vec<u32> = (0..200).collect();
    let folder = Folder::new("llama").put("generation_config.json", json!({"suppress_tokens": suppressed}).to_string());
    let mut gguf = Gguf::new("llama", WeightType::F16);
    gguf.set("tokenizer.ggml.suppress_tokens", suppressed);
    for model in [folder.0.path().into(), Source::memory(gguf.to_bytes())] {
        let engine = Engine::create(&Options { device: Device::Cpu, ..Options::new(model) }, &mut |_| true).unwrap();
        engine.submit(request(vec![20], 40)).unwrap();
        while engine.step(None).unwrap() > 0 {}
        let tokens = engine.poll_completed().unwrap().tokens;
        assert!(tokens.len() == 40 && tokens.iter().all(|&token| token >= 200), "{tokens:?}");
    }
}
