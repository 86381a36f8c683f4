//! The prompt that a sentence-transformers folder puts before each text to embed, and before a reranker's query.

use engine::{Embedding, Encode, ErrorKind, Finish, Hooks, Pooling, Prompt, Request};
use serde_json::{Value, json};
use testkit::host::{self, Host, tokens};
use testkit::tiny::write_json;
use testkit::tiny_encoder::{TinyEncoder, embed, get, rerank, results};

const PROMPTS: &str = "config_sentence_transformers.json";
const POOLING: &str = "1_Pooling/config.json";
const PROMPT: &str = "the wolves wait: ";
const TEXT: &str = "the river waits";
const MEAN: Embedding = Embedding { pooling: Pooling::Mean, normalize: false };
const LAST: Embedding = Embedding { pooling: Pooling::Last, normalize: false };

fn naming(prompt: &str) -> Value {
    json!({"prompts": {"other": "not this: ", "search": prompt}, "default_prompt_name": "search"})
}

/// The files of an embedding model with these prompts.
fn embedder(name: &str, prompts: Value, include_prompt: bool) -> TinyEncoder {
    let mut model = get(name).clone();
    model.files = get("bert").files.clone();
    model.files[POOLING]["include_prompt"] = include_prompt.into();
    model.files.insert(PROMPTS.into(), prompts);
    model
}

fn decoder(prompts: Value, include_prompt: bool, chunk_tokens: Option<usize>) -> Host {
    let files = embedder("bert", prompts, include_prompt).files;
    Host::new("llama", |options| {
        options.chunk_tokens = chunk_tokens;
        std::fs::create_dir(host::folder(options).join("1_Pooling")).unwrap();
        for (name, contents) in &files {
            write_json(&host::folder(options).join(name), contents);
        }
    })
}

#[track_caller]
fn result(host: &Host, request: &Request) -> Vec<f32> {
    results(&[host.run(request)])
}

#[test]
fn text_to_embed_gets_the_default_prompt_and_token_ids_do_not() {
    let encoders =
        ["bert", "xlm-roberta"].map(|name| (get(name).host(|_| {}), embedder(name, naming(PROMPT), true).host(|_| {})));
    let decoders = [(Host::new("llama", |_| {}), decoder(naming(PROMPT), true, None))];
    for (plain, prompted) in encoders.iter().chain(&decoders) {
        let got = result(prompted, &embed(TEXT, MEAN));
        assert_eq!(got, result(plain, &embed(&format!("{PROMPT}{TEXT}"), MEAN)));
        assert_ne!(got, result(plain, &embed(TEXT, MEAN)));
        let ids = host::embed(tokens(9, 1), Pooling::Mean, false);
        assert_eq!(result(prompted, &ids), result(plain, &ids));
        assert_eq!(prompted.info().model.fingerprint, plain.info().model.fingerprint);
    }
}

#[test]
fn a_reranker_puts_the_default_prompt_before_its_query_alone() {
    let reranker = |model_type: &str| {
        let mut prompts = naming(PROMPT);
        prompts["model_type"] = model_type.into();
        let mut model = get("bert-reranker").clone();
        model.files.insert("modules.json".into(), json!([{"type": "sentence_transformers.models.Transformer"}]));
        model.files.insert(PROMPTS.into(), prompts);
        model.host(|_| {})
    };
    let scores = |host: &Host, query: &str| result(host, &rerank(query, &["a ring".into(), "the miller".into()]));
    let plain = get("bert-reranker").host(|_| {});
    let got = scores(&reranker("CrossEncoder"), TEXT);
    assert_eq!(got, scores(&plain, &format!("{PROMPT}{TEXT}")));
    assert_ne!(got, scores(&plain, TEXT));
    assert_eq!(scores(&reranker("SentenceTransformer"), TEXT), scores(&plain, TEXT));
}

#[test]
fn files_that_give_no_default_prompt_change_nothing() {
    let expected = result(&get("bert").host(|_| {}), &embed(TEXT, MEAN));
    let mut without_modules = embedder("bert", naming(PROMPT), false);
    without_modules.files.remove("modules.json");
    let models = [
        json!({}),
        json!({"prompts": null, "default_prompt_name": null}),
        json!({"prompts": {"query": PROMPT}, "default_prompt_name": null}),
        json!({"prompts": {"search": null}, "default_prompt_name": "search"}),
        json!({"prompts": {}, "default_prompt_name": "document"}),
        json!({"prompts": {"query": PROMPT}, "default_prompt_name": "query", "model_type": "CrossEncoder"}),
        naming(""),
    ]
    .map(|prompts| embedder("bert", prompts, false));
    for model in models.iter().chain([&without_modules]) {
        assert_eq!(result(&model.host(|_| {}), &embed(TEXT, MEAN)), expected, "{}", model.files[PROMPTS]);
    }
}

#[test]
fn a_name_without_a_prompt_refuses_an_encoder_and_only_the_texts_that_a_decoder_is_to_embed() {
    for prompts in [json!({}), json!(null), json!({"search": 1})] {
        let settings = json!({"prompts": prompts, "default_prompt_name": "search"});
        let error = embedder("bert", settings.clone(), true).try_host(|_| {}, Hooks::default()).err().unwrap();
        assert_eq!(error.kind, ErrorKind::BadFile);
        assert!(error.message.contains("default_prompt_name is \"search\""), "{error}");

        let host = decoder(settings, true, None);
        let finish = host.run(&embed(TEXT, MEAN)).finish;
        assert!(matches!(&finish, Finish::Failed(error) if error.message.contains(PROMPTS)), "{finish:?}");
        assert!(host.run(&host::request(tokens(3, 1), 1)).finish.is_complete());
    }
}

#[test]
fn text_to_continue_gets_no_default_prompt() {
    let seen = |host: Host| host.prompt_tokens(Request::new(Prompt::Text(TEXT.into()))).unwrap();
    assert_eq!(seen(decoder(naming(PROMPT), true, None)), seen(Host::new("llama", |_| {})));
}

#[test]
fn a_default_prompt_may_spell_a_control_token_and_the_text_may_not() {
    let host = embedder("bert", naming("a [SEP] "), true).host(|_| {});
    let separator = host.tokenize("[SEP]", Encode { add_start: false, parse_special: true }).unwrap()[0];
    let seen = host.prompt_tokens(embed("[SEP] b", MEAN)).unwrap();
    // The other closes the text.
    assert_eq!(seen.iter().filter(|&&token| token == separator).count(), 2);
}

#[test]
fn an_encoder_pools_from_the_end_of_a_prompt_that_is_not_included() {
    let plain = get("bert").host(|_| {});
    let host = embedder("bert", naming(PROMPT), false).host(|_| {});
    let whole = format!("{PROMPT}a");
    let prompt_len = plain.tokenize(PROMPT, Encode { add_start: true, parse_special: false }).unwrap().len();
    assert_eq!(host.prompt_tokens(embed("a", MEAN)).unwrap().len(), prompt_len + 2);

    // Two tokens are left: the word and the closing one.
    let first = result(&host, &embed("a", Embedding { pooling: Pooling::First, ..MEAN }));
    let last = result(&host, &embed("a", LAST));
    assert_eq!(last, result(&plain, &embed(&whole, LAST)));
    assert_ne!(first, last);
    let mean: Vec<f32> = first.iter().zip(&last).map(|(first, last)| (first + last) / 2.0).collect();
    assert_eq!(result(&host, &embed("a", MEAN)), mean);

    let ids = host::embed(tokens(9, 1), Pooling::Mean, false);
    assert_eq!(result(&host, &ids), result(&plain, &ids));

    // A cut within the prompt leaves the closing token.
    let short = embedder("bert", naming(&PROMPT.repeat(10)), false).host(|options| options.context_tokens = Some(20));
    let cut = |embedding| result(&short, &Request { truncate: true, ..embed(TEXT, embedding) });
    assert_eq!(cut(MEAN), cut(LAST));
}

#[test]
fn a_decoder_pools_from_the_end_of_a_prompt_that_is_not_included() {
    let plain = Host::new("llama", |_| {});
    let ids = plain.prompt_tokens(embed(&format!("{PROMPT}{TEXT}"), MEAN)).unwrap();
    let prompt_len = plain.tokenize(PROMPT, Encode { add_start: true, parse_special: false }).unwrap().len();
    let states: Vec<Vec<f32>> = (prompt_len..ids.len())
        .map(|last| result(&plain, &host::embed(ids[..=last].to_vec(), Pooling::Last, false)))
        .collect();
    for chunk_tokens in [None, Some(3)] {
        let got = result(&decoder(naming(PROMPT), false, chunk_tokens), &embed(TEXT, MEAN));
        for (column, got) in got.iter().enumerate() {
            let expected = states.iter().map(|state| state[column]).sum::<f32>() / states.len() as f32;
            // The two sums are rounded differently.
            assert!((got - expected).abs() < 1e-4, "value {column} is {got}, not {expected}");
        }
    }
}
