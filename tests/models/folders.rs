//! The ways that good models are saved, and what loading reports of them.

use std::fs;

use engine::model::{self, Model, Op};
use engine::text::Chat;
use engine::weights::{Tensor, WeightType};
use serde_json::{Value, json};
use testkit::tiny::{self, TinyTensor};
use testkit::tiny_gguf::Gguf;

use crate::support::{Folder, load_file};

#[track_caller]
fn assert_same(got: &Model, clean: &Model) {
    let chat = Chat { messages: vec![json!({"role": "user", "content": "Hello"})], ..Chat::default() };
    assert_eq!((got.info.fingerprint, &got.program), (clean.info.fingerprint, &clean.program));
    assert_eq!(got.text.encode_chat(&chat).unwrap(), clean.text.encode_chat(&chat).unwrap());
    assert_eq!(got.text.end_tokens(), clean.text.end_tokens());
}

fn stored_types(model: &Model) -> Vec<WeightType> {
    let stored = |tensor: &Tensor| if let Tensor::Matrix { stored, .. } = tensor { Some(*stored) } else { None };
    model.tensors.iter().filter_map(stored).collect()
}

#[test]
fn info_describes_the_model() {
    let model = Folder::new("llama").load().unwrap();
    let parameters: usize =
        tiny::get("llama").tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
    assert!(model.info.name.starts_with("模型 Данные é"));
    assert_eq!((model.info.architecture.as_str(), model.info.context_tokens), ("llama", 8192));
    assert_eq!(model.info.parameters, parameters as u64);
    let [.., Op::Attend { .. }, Op::Project { .. }, Op::KeepOutputRows, Op::GateUp { .. }, _, _, Op::Sample] =
        &model.program.ops[..]
    else {
        panic!("only output rows should reach the last feed-forward block");
    };
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let template = "{% for m in messages %}\n{{ m.role }}:\n{{ m.content }}\n{% endfor %}\n";
    let folder = Folder::new("llama").put("chat_template.jinja", template).put("generation_config.json", "{\n}\n");
    let clean = folder.load().unwrap();
    for entry in fs::read_dir(folder.0.path()).unwrap() {
        let path = entry.unwrap().path();
        if !path.ends_with("model.safetensors") {
            fs::write(&path, format!("\u{FEFF}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
        }
    }
    assert_same(&folder.load().unwrap(), &clean);
}

#[test]
fn shards_load_like_one_file() {
    let (model, folder) = (tiny::get("llama"), Folder::new("llama").remove("model.safetensors"));
    let mut index = json!({});
    for (number, tensors) in model.tensors.chunks(7).enumerate() {
        let shard = format!("part-{number}.safetensors");
        model.write_safetensors(tensors, &folder.path(&shard));
        tensors.iter().for_each(|tensor| index["weight_map"][&tensor.name] = json!(shard));
    }
    let folder = folder.put("model.safetensors.index.json", index.to_string());
    assert_same(&folder.load().unwrap(), &Folder::new("llama").load().unwrap());
}

#[cfg(unix)]
#[test]
fn a_hub_cache_of_links_loads_under_the_models_name() {
    let blobs = Folder::new("llama");
    let cache = tempfile::tempdir().unwrap();
    let snapshot = cache.path().join("models--owner--tiny/snapshots/0123abcd");
    fs::create_dir_all(&snapshot).unwrap();
    for entry in fs::read_dir(blobs.0.path()).unwrap().map(Result::unwrap) {
        std::os::unix::fs::symlink(entry.path(), snapshot.join(entry.file_name())).unwrap();
    }
    let model = model::load(&snapshot, None).unwrap();
    assert_eq!(model.info.name, "owner/tiny");
    assert_same(&model, &blobs.load().unwrap());
}

#[test]
fn a_tied_head_is_one_tensor_unless_the_file_has_a_different_one() {
    let is_tied = |folder: &Folder| match &folder.load().unwrap().program.ops[..] {
        [Op::Embed { table, .. }, .., Op::Logits { head, .. }, _] => table == head,
        ops => panic!("{ops:?}"),
    };
    assert!(is_tied(&Folder::new("llama")));
    let mut model = tiny::get("llama").clone();
    model.tensors.push(TinyTensor { name: "lm_head.weight".into(), ..model.tensors[0].clone() });
    let folder = Folder::of(&model);
    assert!(!is_tied(&folder));

    // The embedding is the file's first tensor, and the head its last.
    let mut bytes = fs::read(folder.path("model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let len = 336 * 64 * 2;
    let head_start = bytes.len() - len;
    bytes.copy_within(start..start + len, head_start);
    assert!(is_tied(&folder.put("model.safetensors", bytes)));
}

#[test]
fn quantizing_takes_only_float_matrices_of_whole_blocks() {
    use WeightType::{F32, Q4_0, Q8_0};
    let quantized = |folder: Folder| model::load(folder.0.path(), Some(Q4_0)).unwrap();
    let model = quantized(Folder::new("llama-biased"));
    assert_eq!(stored_types(&model), [&[Q8_0][..], &[Q4_0; 14], &[Q8_0]].concat());
    assert_eq!(model.info.weight_type, Q4_0);
    assert_eq!(stored_types(&quantized(Folder::new("llama-odd"))), [F32; 16]);

    let file = tempfile::NamedTempFile::new().unwrap();
    Gguf::new("llama", Q8_0).write(file.path());
    assert_eq!(stored_types(&model::load(file.path(), Some(Q4_0)).unwrap()), [Q8_0; 15]);
}

#[test]
fn the_fingerprint_follows_weights_settings_and_vocabulary_alone() {
    let fingerprint = |folder: Folder| folder.load().unwrap().info.fingerprint;
    let llama = || Folder::new("llama");
    let original = fingerprint(llama());
    assert_eq!(model::load(llama().0.path(), Some(WeightType::Q8_0)).unwrap().info.fingerprint, original);
    assert_eq!(fingerprint(llama().set("config.json", "_name_or_path", "elsewhere")), original);
    assert_ne!(fingerprint(llama().set("config.json", "rope_theta", 2001)), original);
    assert_ne!(fingerprint(Folder::with_tokenizer("tiktoken")), original);
    for index in 0..tiny::get("llama").tensors.len() {
        let mut tuned = tiny::get("llama").clone();
        tuned.tensors[index].center += 0.125;
        assert_ne!(fingerprint(Folder::of(&tuned)), original);
    }
}

#[test]
fn end_tokens_come_from_every_file_that_names_them() {
    let folder = Folder::new("llama").set("config.json", "eos_token_id", 7);
    assert_eq!(
        folder.put("generation_config.json", r#"{"eos_token_id": [9, 7, 5000]}"#).text().end_tokens(),
        [2, 7, 9]
    );
    assert_eq!(Folder::new("gemma3-multimodal").text().end_tokens(), [0, 2]);

    let mut gguf = Gguf::new("llama", WeightType::F16);
    gguf.version = 2;
    gguf.set("tokenizer.ggml.eos_token_id", 0);
    gguf.set("tokenizer.ggml.eot_token_id", 9);
    assert_eq!(load_file(&gguf.to_bytes()).unwrap().text.end_tokens(), [0, 2, 9]);
}

#[test]
fn mistrals_window_has_a_default_that_null_turns_off() {
    let mut model = tiny::get("mistral").clone();
    model.config["sliding_window"] = Value::Null;
    assert_eq!(Folder::of(&model).load().unwrap().program.layers[0].kind, model::CacheKind::Full);
    model.config.as_object_mut().unwrap().remove("sliding_window");
    assert_eq!(Folder::of(&model).load().unwrap().program.layers[0].kind, model::CacheKind::Window { tokens: 4096 });
}
