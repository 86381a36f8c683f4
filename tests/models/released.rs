//! What released files hold beyond the tiny models' settings, and which must change nothing.

use engine::model::Model;
use engine::weights::WeightType;
use engine::{Device, Engine, ErrorKind, Options, Source};
use serde_json::json;
use testkit::host::request;
use testkit::tiny::{self, Tiny};
use testkit::tiny_gguf::Gguf;

use crate::logits::{assert_matches, cpu};
use crate::support::{Folder, PLAIN, WITH_SPECIAL, assert_refused, load_file};

fn load(gguf: &Gguf) -> Model {
    load_file(&gguf.to_bytes()).unwrap()
}

#[test]
fn keys_without_a_bearing_on_text_are_passed_over() {
    for (name, key, value) in [
        ("gemma3", "gemma3.vision.block_count", json!(27)),
        ("gemma3", "gemma3.mm.tokens_per_image", json!(256)),
        ("qwen3-moe", "qwen3moe.expert_shared_feed_forward_length", json!(0)),
        ("gpt-oss", "gpt-oss.rope.scaling.yarn_beta_fast", json!(32.0)),
        ("gpt-oss", "gpt-oss.attention.value_length", json!(32)),
        ("qwen3.5-moe", "qwen35moe.full_attention_interval", json!(4)),
        ("lfm2-moe", "lfm2moe.vocab_size", json!(336)),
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
fn settings_that_transformers_passes_over_are_passed_over() {
    // LFM2's released configs give the hidden size both before and after its adjustment.
    let lfm2 =
        json!({"intermediate_size": 128, "block_dim": 64, "conv_dim": 64, "use_pos_enc": true, "tie_embedding": true});
    let gpt_oss = json!({"experts_per_token": 2, "initial_context_length": 512, "hidden_act": "silu"});
    let qwen = json!({"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "attn_output_gate": true});
    for (name, settings) in [("lfm2", lfm2), ("gpt-oss", gpt_oss), ("qwen3.5-moe", qwen)] {
        let mut model = tiny::get(name).clone();
        model.config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        assert_matches(&mut cpu(), &Folder::of(&model).load().unwrap(), name);
    }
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
fn end_tokens_that_a_gguf_file_does_not_name_still_end_a_reply() {
    const NORMAL: u8 = 1;
    const CONTROL: u8 = 3;
    // Widely used Gemma 4 files call `<eos>` normal.
    for (name, spelling, kind, is_end) in [
        ("gemma4", "<eos>", NORMAL, true),
        ("gemma4", "<turn|>", NORMAL, true),
        ("gpt-oss", "<|endoftext|>", CONTROL, true),
        ("lfm2", "<|endoftext|>", CONTROL, false),
    ] {
        let mut gguf = Gguf::new(name, WeightType::F16);
        if name == "gemma4" {
            gguf.set_tokenizer("gemma", Some("gemma4"));
            gguf.set("tokenizer.ggml.model", "gemma4");
        }
        let mut tokens = gguf.keys["tokenizer.ggml.tokens"].as_array().unwrap().clone();
        let mut kinds = gguf.keys["tokenizer.ggml.token_type"].as_array().unwrap().clone();
        let id = tokens.iter().position(|token| token == spelling).unwrap_or(tokens.len());
        tokens.resize(tokens.len().max(id + 1), json!(spelling));
        kinds.resize(tokens.len(), json!(kind));
        kinds[id] = json!(kind);
        gguf.set("tokenizer.ggml.tokens", tokens);
        gguf.set("tokenizer.ggml.token_type", kinds);
        gguf.set("tokenizer.ggml.eos_token_id", 5);
        let text = load(&gguf).text;
        assert_eq!(text.end_tokens().contains(&(id as u32)), is_end, "{spelling} in {name}");
        assert_eq!(text.encode(spelling, WITH_SPECIAL).unwrap().last(), Some(&(id as u32)), "{spelling} in {name}");
    }
}

#[test]
fn granite_with_mamba_layers_is_refused_by_name() {
    for kind in ["mamba", "linear_attention"] {
        let folder = Folder::new("granite4").set("config.json", "layer_types", json!(["attention", kind]));
        assert_refused(folder.load(), ErrorKind::Unsupported, "layer 1 is a Mamba layer");
    }
    let mut gguf = Gguf::new("granite4", WeightType::F16);
    gguf.keys = gguf.keys.into_iter().map(|(key, value)| (key.replace("granite.", "granitehybrid."), value)).collect();
    gguf.set("general.architecture", "granitehybrid");
    assert_matches(&mut cpu(), &load(&gguf), "granite4");
    gguf.set("granitehybrid.attention.head_count_kv", json!([0, 2]));
    assert_refused(load_file(&gguf.to_bytes()), ErrorKind::Unsupported, "layer 0 is a Mamba layer");
}

#[test]
fn the_language_model_inside_a_mistral3_checkpoint_decides() {
    let folder = Folder::new("ministral3").set("config.json", "text_config.model_type", "mistral4");
    assert_refused(folder.load(), ErrorKind::Unsupported, "\"mistral4\" is not supported");
    // In other families transformers would ignore the growth, so it is not known what the file means.
    let folder = Folder::new("qwen2").set("config.json", "rope_scaling.llama_4_scaling_beta", 0.1);
    assert_refused(folder.load(), ErrorKind::Unsupported, "llama_4_scaling_beta");
}

#[test]
fn smollm3_reads_its_unrotated_layers_from_a_list_or_from_their_period() {
    let listed = Folder::new("smollm3").set("config.json", "no_rope_layers", json!([1, 1, 1, 0]));
    let listed = listed.set("config.json", "no_rope_layer_interval", 2);
    assert_matches(&mut cpu(), &listed.load().unwrap(), "smollm3");
    assert_refused(listed.set("config.json", "no_rope_layers", json!([1])).load(), ErrorKind::BadFile, "each layer");
    let mut older = Gguf::new("smollm3", WeightType::F16);
    older.keys.remove("smollm3.attention.rope_pattern").unwrap();
    assert_matches(&mut cpu(), &load(&older), "smollm3");
}

/// The expected words follow from the expressions that llama.cpp has for each name.
#[test]
fn each_pre_tokenizer_that_the_converter_names_cuts_its_own_words() {
    let sample = "It's (aB) 12345?\n";
    for (names, expected) in [
        ("gpt-2 granite-docling mellum trillion", "It|'s| (|aB|)| 12345|?|\n"),
        ("smollm refact starcoder", "It|'s| (|aB|)| |1|2|3|4|5|?|\n"),
        ("llama-bpe dbrx smaug-bpe falcon3 lfm2 minicpm5", "It|'s| (|aB|)| |123|45|?\n"),
        ("qwen2 qwen35 megrez", "It|'s| (|aB|)| |1|2|3|4|5|?\n"),
        ("seed-coder", "It|'s| (|aB|)| |1|2|3|4|5|?|\n"),
        ("tekken pixtral", "It|'s| (|a|B|)| |1|2|3|4|5|?\n"),
        ("gpt-4o", "It's| (|a|B|)| |123|45|?\n"),
        ("viking", "It's| (|aB|)| |1|2|3|4|5|?\n"),
        ("deepseek-coder", "It|'|s| (|aB|)| |1|2|3|4|5|?|\n"),
        ("deepseek-llm", "It|'|s| (|aB|)| |12345|?|\n"),
        ("default", "It|'|s| |(|aB|)| |123|45|?|\n"),
    ] {
        for name in names.split(' ') {
            let text = load(&with_every_piece_of(sample, name)).text;
            let words: Vec<_> =
                text.encode(sample, PLAIN).unwrap().iter().map(|&id| text.decode(&[id], true)).collect();
            assert_eq!(words.join("|"), expected, "{name}");
        }
    }
}

/// A model whose tokenizer merges any run of the sample's characters into one token.
fn with_every_piece_of(sample: &str, pre_tokenizer: &str) -> Gguf {
    let characters: Vec<char> = sample.replace(' ', "Ġ").replace('\n', "Ċ").chars().collect();
    let runs = (1..=characters.len()).flat_map(|len| characters.windows(len));
    let spell = |run: &[char]| run.iter().collect::<String>();
    let merges =
        runs.clone().flat_map(|run| (1..run.len()).map(move |cut| spell(&run[..cut]) + " " + &spell(&run[cut..])));
    let tokens: std::collections::BTreeSet<String> = runs.clone().map(spell).collect();
    let mut gguf = Gguf::new("llama", WeightType::F16);
    gguf.set("tokenizer.ggml.pre", pre_tokenizer);
    gguf.set("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    gguf.set("tokenizer.ggml.token_type", vec![1; tokens.len()]);
    gguf.set("tokenizer.ggml.tokens", Vec::from_iter(tokens));
    gguf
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

#[test]
fn every_family_passes_the_check_of_its_headers_without_its_weights() {
    for name in tiny::NAMES {
        let folder = Folder::new(name);
        let path = folder.path("model.safetensors");
        let mut header = std::fs::read(&path).unwrap();
        let len = header.len() as u64;
        header.truncate((8 + u64::from_le_bytes(header[..8].try_into().unwrap())) as usize);
        let source = Source::reader(len, move |offset, out| std::io::Read::read(&mut &header[offset as usize..], out));
        let folder = folder.remove("model.safetensors");
        assert_eq!(engine::check_headers(folder.0.path(), &[(path, source)].into()), Ok(()), "{name}");
    }
    for name in testkit::tiny_gguf::NAMES {
        let source = Source::memory(Gguf::new(name, WeightType::F16).to_bytes());
        assert_eq!(engine::check_headers("a.gguf".as_ref(), &[("a.gguf".into(), source)].into()), Ok(()), "{name}");
    }
}
