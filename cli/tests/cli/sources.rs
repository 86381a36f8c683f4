//! Adapters, embeddings, templates and archives.

use std::fs;

use engine::weights::WeightType;
use serde_json::json;
use testkit::tiny_adapter::ADAPTERS;
use testkit::tiny_gguf::Gguf;

use crate::{cli, feed, lines, mean_error, numbers};

#[test]
fn a_model_in_an_archive_embeds_with_a_named_adapter() {
    let folder = tempfile::tempdir().unwrap();
    let adapter = &ADAPTERS["plain"];
    adapter.write(&folder.path().join("a=b"));
    let model = Gguf::new(&adapter.model, WeightType::F16).to_bytes();
    fs::write(folder.path().join("game.pak"), [&b"PAK"[..], &model].concat()).unwrap();
    let run = |more: &[&str]| {
        let mut command = cli(&[&["run", "game.pak", "--model-offset", "3", "--device", "cpu"], more].concat());
        let requests = [("pirate", 1), ("pirate", 0), ("monk", 1)].into_iter().enumerate().map(|(id, (name, scale))| {
            json!({"id": id, "tokens": adapter.tokens(), "pooling": "mean", "normalize": false, "adapter": name, "adapter_scale": scale})
        });
        feed(command.current_dir(&folder), lines(requests))
    };
    let results = run(&["--adapter", "pirate=a=b"]).results();
    for (result, expected) in results.iter().zip([&adapter.mean_state, &adapter.plain_mean_state]) {
        assert!(mean_error(&numbers(&result["embedding"]), &numbers(&json!(expected))) < 0.002);
    }
    assert!(results[2]["error"].as_str().unwrap().contains("no adapter is named \"monk\""));
    run(&["--adapter", "pirate=absent"]).assert_fails_with("absent");
}

#[test]
fn a_given_template_can_open_reasoning() {
    let folder = tempfile::tempdir().unwrap();
    testkit::tiny::write("llama", folder.path());
    testkit::tiny::add_markers(folder.path(), ["<think>", "</think>"], false);
    fs::write(folder.path().join("own.jinja"), "{{ messages[0].content }}<think>").unwrap();
    let mut command = cli(&["run", ".", "--device", "cpu", "--chat-template", "own.jinja"]);
    let request = json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0});
    let result = &feed(command.current_dir(&folder), lines([request])).results()[0];
    assert!(result["text"] == "" && result["reasoning"].is_string(), "{result}");
}
