//! Each kind of tokenizer against transformers.

use engine::ErrorKind::InvalidArgument;
use engine::text::{Chat, MAX_TEXT_BYTES, Text};
use engine::weights::WeightType;
use serde_json::{Value, json};
use testkit::tiny::TOKENIZERS;
use testkit::tiny_gguf::Gguf;

use crate::support::{Folder, PLAIN, WITH_SPECIAL, assert_refused, load_file};

fn cases(name: &str, list: &str) -> &'static [Value] {
    TOKENIZERS[name][list].as_array().unwrap()
}

fn assert_texts_match(text: &Text, name: &str, applies: impl Fn(&str) -> bool) {
    for case in cases(name, "texts") {
        let input = case["text"].as_str().unwrap();
        assert_eq!(json!(text.encode(input, PLAIN).unwrap()), case["plain_tokens"], "{name}: {input:?} as plain text");
        if applies(input) {
            let tokens = text.encode(input, WITH_SPECIAL).unwrap();
            assert_eq!(json!(tokens), case["tokens"], "{name}: {input:?}");
            assert_eq!(text.decode(&tokens, false), case["decoded"], "{name}: {input:?}");
            assert_eq!(text.decode(&tokens, true), case["decoded_with_special"], "{name}: {input:?}");
        }
    }
}

fn assert_chats_match(text: &Text, name: &str) {
    for case in cases(name, "chats") {
        let chat = Chat { messages: case["messages"].as_array().unwrap().clone(), ..Chat::default() };
        assert_eq!(json!(text.encode_chat(&chat).unwrap()), case["tokens"], "{name}: {chat:?}");
    }
}

#[test]
fn folder_tokenizers_match_transformers() {
    for name in TOKENIZERS.keys() {
        let text = Folder::with_tokenizer(name).text();
        assert_texts_match(&text, name, |_| true);
        assert_chats_match(&text, name);
    }
}

#[test]
fn gguf_tokenizers_match_transformers() {
    for (name, pre_tokenizer) in [
        ("byte-level", Some("smollm")),
        ("gpt2-class", Some("gpt-2")),
        ("tiktoken", Some("llama-bpe")),
        ("tekken", Some("tekken")),
        ("qwen2", Some("qwen2")),
        ("qwen3.5", Some("qwen35")),
        ("phi4", Some("gpt-4o")),
        ("gemma", None),
        ("gemma", Some("gemma4")),
    ] {
        let mut gguf = Gguf::new("llama", WeightType::F16);
        gguf.set_tokenizer(name, pre_tokenizer);
        gguf.set("tokenizer.ggml.add_space_prefix", false);
        if pre_tokenizer == Some("gemma4") {
            gguf.set("tokenizer.ggml.model", "gemma4");
        }
        let text = load_file(&gguf.to_bytes()).unwrap().text;
        // GGUF cannot say that a token swallows the spaces beside it.
        assert_texts_match(&text, name, |input| !input.contains("<mask>"));
        assert_chats_match(&text, name);
    }
}

#[test]
fn sentencepiece_in_gguf_starts_with_a_space_and_never_doubles_one_after_a_token() {
    let mut gguf = Gguf::new("llama", WeightType::F16);
    gguf.set_tokenizer("prepend", None);
    let text = load_file(&gguf.to_bytes()).unwrap().text;
    for case in cases("prepend", "texts").iter().filter(|case| !case["text"].as_str().unwrap().contains("> ")) {
        assert_eq!(json!(text.encode(case["text"].as_str().unwrap(), WITH_SPECIAL).unwrap()), case["tokens"]);
    }
    assert_eq!(text.encode("<s> the", WITH_SPECIAL), text.encode("<s>the", WITH_SPECIAL));
}

#[test]
fn a_mistral_tokenizer_follows_its_file_whatever_class_it_names() {
    let folder = Folder::new("mistral");
    testkit::tiny::write_tokenizer("llama-class", folder.0.path());
    assert_texts_match(&folder.text(), "prepend", |_| true);
}

#[test]
fn long_runs_of_one_character_match_transformers_on_a_small_stack() {
    for (name, expected) in TOKENIZERS.iter() {
        let text = Folder::with_tokenizer(name).text();
        let check = || {
            for (character, runs) in expected["long_runs"].as_object().unwrap() {
                let tokens = text.encode(&character.repeat(150_000), PLAIN).unwrap();
                let got: Value = tokens.chunk_by(|a, b| a == b).map(|run| json!([run[0], run.len()])).collect();
                assert_eq!(&got, runs, "{name}: {character:?}");
            }
        };
        std::thread::scope(|scope| {
            drop(std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, check).unwrap())
        });
    }
}

#[test]
fn text_past_the_limit_is_refused() {
    assert_refused(
        Folder::new("llama").text().encode(&"a".repeat(MAX_TEXT_BYTES + 1), PLAIN),
        InvalidArgument,
        "too long",
    );
}

#[test]
fn ids_that_pad_the_vocabulary_decode_to_nothing() {
    let text = Folder::new("llama").text();
    assert_eq!(text.decode(&[320, 335, u32::MAX], true), "");
    assert_eq!(text.longest_token_bytes(), "<|endoftext|>".len());
}
