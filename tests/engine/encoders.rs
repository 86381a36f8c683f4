//! Encoders and rerankers against transformers, and under all that must not change their results.

use std::sync::Arc;
use std::time::Duration;

use engine::backend::cpu::InstructionSet;
use engine::tier::Home;
use engine::{
    Embedding, Encode, ErrorKind, Finish, Hooks, ModelKind, Options, Pooling, Prompt, Request, Source, WeightType,
};
use serde_json::json;
use testkit::Reference;
use testkit::host::{self, Host, chat, ram, request, tokens};
use testkit::tiny_encoder::{NAMES, TinyEncoder, embed, get, rerank, results};

const MEAN: Embedding = Embedding { pooling: Pooling::Mean, normalize: true };

fn from_gguf(model: &TinyEncoder) -> Host {
    model.host(|options| options.model = Source::memory(model.to_gguf().to_bytes()))
}

/// The error of the call or of the completion.
#[track_caller]
fn assert_refused(host: &Host, request: Request, kind: ErrorKind, cause: &str) {
    let error = host.submit(request).err().unwrap_or_else(|| match host.finish().remove(0).finish {
        Finish::Failed(error) => error,
        finish => panic!("it ended with {finish:?}, instead of being refused for {cause:?}"),
    });
    assert!(error.kind == kind && error.message.contains(cause), "{error:?} is not {kind:?} for {cause:?}");
}

#[test]
fn folders_and_gguf_files_match_transformers() {
    // F16 and BF16 weights are multiplied as 16-bit integers.
    let tolerance = |dtype: &str| if dtype == "F32" { 2e-4 } else { 2e-3 };
    for model in NAMES.map(get) {
        model.assert_matches_transformers(&model.host(|_| {}), tolerance(&model.dtype));
    }
    for model in ["bert", "bert-odd", "xlm-roberta", "xlm-roberta-reranker"].map(get) {
        model.assert_matches_transformers(&from_gguf(model), tolerance(&model.dtype));
    }
    for model in ["bert", "bert-reranker"].map(get) {
        model.assert_matches_transformers(&model.host(|options| options.quantize = Some(WeightType::Q8_0)), 0.08);
    }
}

#[test]
fn every_instruction_set_gives_the_bits_of_the_plain_reference() {
    for (name, quantize) in [("bert-odd", None), ("xlm-roberta", Some(WeightType::Q4_0)), ("bert-reranker", None)] {
        let model = get(name);
        let plain = Hooks { wrap_backend: Some(Arc::new(|_| Box::new(Reference::default()))), ..Hooks::default() };
        let reference = model.try_host(|options| options.quantize = quantize, plain).unwrap();
        let expected = results(&reference.run_all(&model.requests()));
        for set in InstructionSet::available() {
            let host = model.host(|options| {
                options.quantize = quantize;
                options.instruction_set = Some(set.name().into());
            });
            assert_eq!(results(&host.run_all(&model.requests())), expected, "{name} on {}", set.name());
        }
    }
}

#[test]
fn results_do_not_depend_on_batch_mates_passes_threads_pauses_or_memory() {
    let changes: [fn(&mut Options); 3] =
        [|options| options.chunk_tokens = Some(3), |options| options.threads = Some(3), |options| options.slots = 2];
    for model in ["bert-odd", "bert-reranker"].map(get) {
        let singles = match &model.query {
            Some(query) => model.texts.chunks(1).map(|document| rerank(query, document)).collect(),
            None => model.requests(),
        };
        let expected = results(&model.host(|_| {}).run_alone(&singles));
        for change in changes {
            let mut host = model.host(change);
            assert_eq!(results(&host.run_all(&model.requests())), expected);
            host.budget = Some(Duration::ZERO);
            host.evict_layers(0..2, Home::File).unwrap();
            host.set_budget(ram(host.stats().minimum_budget_bytes)).unwrap();
            assert_eq!(results(&host.run_all(&model.requests())), expected);
            assert_eq!(host.stats().layers_in_file, 2);
            assert_eq!(host.stats().kv_bytes, 0);
        }
    }
}

#[test]
fn texts_share_a_pass_and_a_long_one_is_not_kept_out_by_short_ones() {
    let host = get("bert").host(|options| options.chunk_tokens = Some(40));
    let of_length = |length| host::embed(tokens(length, 1), Pooling::Mean, true);
    let ids = host.submit_all(&[10, 150, 10, 10, 10, 10, 10, 10, 10].map(of_length));
    let ended_in_a_pass = || {
        host.steps(1);
        let mut ended: Vec<_> = std::iter::from_fn(|| host.poll_completed()).map(|done| done.id).collect();
        ended.sort_unstable();
        ended
    };
    assert_eq!(ended_in_a_pass(), [ids[0], ids[2], ids[3], ids[4]]);
    assert_eq!(ended_in_a_pass(), [ids[1]]);
    assert_eq!(ended_in_a_pass(), ids[5..]);
}

#[test]
fn a_models_files_decide_its_pooling_normalization_and_length() {
    let facts = |host: &Host| {
        let info = host.info();
        (info.model.kind, info.model.embedding, info.context_tokens, info.model.context_tokens)
    };
    let first = Embedding { pooling: Pooling::First, normalize: false };
    assert_eq!(facts(&get("bert").host(|_| {})), (ModelKind::Encoder, MEAN, 160, 200));
    assert_eq!(facts(&get("bert").host(|options| options.context_tokens = Some(200))).2, 200);
    assert_eq!(facts(&get("bert-odd").host(|_| {})), (ModelKind::Encoder, first, 200, 200));
    assert_eq!(facts(&get("xlm-roberta").host(|_| {})), (ModelKind::Encoder, MEAN, 198, 198));
    assert_eq!(facts(&get("bert-reranker").host(|_| {})).0, ModelKind::Reranker);

    let mut gguf = get("bert").to_gguf();
    gguf.set("bert.pooling_type", 2);
    let host = get("bert").host(|options| options.model = Source::memory(gguf.to_bytes()));
    assert_eq!(facts(&host).1, Embedding { normalize: true, ..first });
}

#[test]
fn without_a_length_of_its_own_an_encoder_takes_its_tokenizers() {
    for (name, own, of_tokenizer, expected) in [
        ("bert", json!({}), json!(48), 48),
        ("bert", json!({"max_seq_length": null}), json!(48), 48),
        ("bert", json!({"max_seq_length": 160}), json!(48), 160),
        ("bert", json!({}), json!(512), 200),
        // What transformers writes for no limit.
        ("bert", json!({}), json!(1e30), 200),
        ("bert-reranker", json!({}), json!(48), 48),
    ] {
        let mut model = get(name).clone();
        model.files.insert("sentence_bert_config.json".into(), own);
        model.files.insert("tokenizer_config.json".into(), json!({"model_max_length": of_tokenizer}));
        assert_eq!(model.host(|_| {}).info().context_tokens, expected, "{name} with {of_tokenizer}");
    }
}

#[test]
fn a_decoder_takes_only_its_pooling_from_those_files() {
    let with_files = |files: serde_json::Value| {
        Host::new("llama", |options| {
            std::fs::create_dir(host::folder(options).join("1_Pooling")).unwrap();
            for (name, contents) in files.as_object().unwrap() {
                testkit::tiny::write_json(&host::folder(options).join(name), contents);
            }
        })
    };
    let plain = with_files(json!({})).info().clone();
    assert_eq!(plain.model.embedding, Embedding { pooling: Pooling::Last, normalize: true });
    let advised = with_files(get("bert").files.clone().into()).info().clone();
    assert_eq!(advised.model.embedding, MEAN);
    assert_eq!((advised.context_tokens, advised.model.fingerprint), (plain.context_tokens, plain.model.fingerprint));
    assert_eq!(with_files(json!({"modules.json": [{"type": "Dense"}]})).info().model.embedding, plain.model.embedding);
}

#[test]
fn tokens_are_those_of_the_tokenizers_library() {
    let folders = NAMES.map(get).map(|model| (model, model.host(|_| {})));
    let files = ["bert", "bert-odd", "xlm-roberta"].map(get).map(|model| (model, from_gguf(model)));
    for (model, host) in folders.iter().chain(&files) {
        for (text, expected) in &model.tokenizer().cases {
            let got = host.tokenize(text, Encode { add_start: true, parse_special: false }).unwrap();
            assert_eq!(got, expected[..expected.len() - 1], "{text:?} in {}", model.config);
        }
    }
    let decoded = |host: &Host| host.detokenize(&host.tokenize("The wolves  wait", Encode::default()).unwrap(), false);
    assert_eq!(decoded(&folders[0].1).unwrap(), "the wolves wait");
    assert_eq!(decoded(&folders[2].1).unwrap(), "The wolves wait");
}

#[test]
fn a_typed_separator_stays_text() {
    for (name, separator) in [("bert-reranker", "[SEP]"), ("xlm-roberta-reranker", "</s>")] {
        let host = get(name).host(|_| {});
        let id = host.tokenize(separator, Encode { add_start: false, parse_special: true }).unwrap()[0];
        let count = |text: &str| {
            let tokens = host.run(&rerank(text, &[text.into()])).prompt_tokens;
            tokens.iter().filter(|&&token| token == id).count()
        };
        assert!(count("a b") >= 2);
        assert_eq!(count(&format!("a {separator} b{separator}")), count("a b"));
    }
}

#[test]
fn a_text_past_the_length_is_refused_or_cut_on_request() {
    let text = "the river waits ".repeat(100);
    let whole = get("bert").host(|_| {}).tokenize(&text, Encode { add_start: true, parse_special: false }).unwrap();
    let host = get("bert").host(|options| options.context_tokens = Some(20));
    assert_refused(
        &host,
        embed(&text, MEAN),
        ErrorKind::InvalidArgument,
        "has room for 20; shorten it, or set truncate",
    );
    let cut = host.run(&Request { truncate: true, ..embed(&text, MEAN) });
    let expected = [&whole[..19], &[3]].concat();
    assert_eq!(cut.prompt_tokens, expected);
    assert_eq!(results(&[cut]), host.run(&host::embed(expected, Pooling::Mean, true)).embedding);

    let decoder = Host::new("llama", |options| options.context_tokens = Some(20));
    assert_eq!(decoder.run(&Request { truncate: true, ..embed(&text, MEAN) }).prompt_tokens.len(), 20);
}

#[test]
fn a_pair_past_the_length_is_refused_or_cut_as_the_tokenizers_library_cuts_it() {
    for model in ["bert-reranker", "xlm-roberta-reranker"].map(get) {
        for (context, query, document, expected) in &model.tokenizer().cut_pairs {
            let host = model.host(|options| options.context_tokens = Some(*context));
            let cut = Request { truncate: true, ..rerank(query, std::slice::from_ref(document)) };
            assert_eq!(&host.run(&cut).prompt_tokens, expected, "{query:?} and {document:?} in {context}");
        }
        let documents = ["short".into(), "long ".repeat(300)];
        assert_refused(
            &model.host(|_| {}),
            rerank("a", &documents),
            ErrorKind::InvalidArgument,
            "document 1 is too long",
        );
    }
}

#[test]
fn each_kind_of_model_refuses_the_tasks_of_the_others() {
    let (encoder, reranker) = (get("bert").host(|_| {}), get("bert-reranker").host(|_| {}));
    let decoder = Host::new("llama", |_| {});
    let reranking = rerank("a", &["b".into()]);
    let scoring = Request { continuations: vec!["b".into()], ..Request::new(Prompt::Text("a".into())) };
    for generating in [request(tokens(3, 1), 1), chat(&[("user", "Hi")], 1), scoring] {
        assert_refused(&encoder, generating.clone(), ErrorKind::Unsupported, "an encoder: it cannot generate");
        assert_refused(&reranker, generating, ErrorKind::Unsupported, "a reranker: it cannot generate");
    }
    assert_refused(&reranker, embed("a", MEAN), ErrorKind::Unsupported, "or give embeddings");
    assert_refused(&encoder, reranking.clone(), ErrorKind::Unsupported, "not a reranker");
    assert_refused(&decoder, reranking.clone(), ErrorKind::Unsupported, "not a reranker");

    let invalid = ErrorKind::InvalidArgument;
    assert_refused(&decoder, embed("a", Embedding { pooling: Pooling::First, ..MEAN }), invalid, "first token");
    assert_refused(&decoder, Request { truncate: true, ..request(tokens(3, 1), 1) }, invalid, "truncate");
    assert_refused(&encoder, Request { pin: true, ..embed("a", MEAN) }, invalid, "pinned");
    assert_refused(&reranker, Request { n: 2, ..reranking.clone() }, invalid, "cannot have n");
    assert_refused(&reranker, Request { prompt: Prompt::Tokens(vec![9]), ..reranking }, invalid, "raw text");
    assert_refused(&reranker, rerank("a", &vec![String::new(); 1025]), invalid, "number of documents");
    assert_eq!(encoder.load_adapter("any").unwrap_err().kind, ErrorKind::Unsupported);
    let as_draft = Host::try_new("llama", |options| options.draft_model = Some(encoder.options.model.clone()));
    assert!(as_draft.err().unwrap().message.contains("an encoder generates no text"));
}

#[test]
fn a_cancelled_reranking_has_no_scores() {
    let host = get("bert-reranker").host(|options| options.slots = 1);
    let id = host.submit(get("bert-reranker").requests().remove(0)).unwrap();
    host.steps(2);
    host.cancel(id).unwrap();
    let done = host.finish().remove(0);
    assert_eq!((done.finish, done.relevance), (Finish::Cancelled, Vec::new()));
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let refusal = |name: &str, edit: &dyn Fn(&mut TinyEncoder)| {
        let mut model = get(name).clone();
        model.files.insert("tokenizer.json".into(), model.tokenizer().file.clone());
        edit(&mut model);
        model.try_host(|_| {}, Hooks::default()).err().expect("it is refused").message
    };
    for (setting, value, cause) in [
        ("hidden_act", json!("relu"), "relu"),
        ("position_embedding_type", json!("relative_key"), "relative_key"),
        ("is_decoder", json!(true), "is_decoder"),
        ("num_attention_heads", json!(3), "a divisor"),
    ] {
        assert!(refusal("bert", &|model| model.config[setting] = value.clone()).contains(cause), "{cause}");
    }
    for (name, file, place, value, cause) in [
        ("bert", "modules.json", "/2/type", json!("sentence_transformers.models.Dense"), "Dense"),
        ("bert", "modules.json", "/1/path", json!("../elsewhere"), "not in the model's folder"),
        ("bert", "1_Pooling/config.json", "/pooling_mode_cls_token", json!(true), "cls and mean"),
        ("bert-odd", "1_Pooling/config.json", "/pooling_mode", json!("max"), "max"),
        ("bert", "tokenizer.json", "/normalizer/type", json!("Nmt"), "Nmt"),
        ("bert", "tokenizer.json", "/pre_tokenizer/type", json!("Whitespace"), "Whitespace"),
        ("xlm-roberta", "tokenizer.json", "/normalizer/precompiled_charsmap", json!("/////w=="), "damaged"),
        ("xlm-roberta", "tokenizer.json", "/model/unk_id", json!(5000), "unknown token"),
        ("xlm-roberta", "tokenizer.json", "/model/byte_fallback", json!(true), "byte_fallback"),
    ] {
        let message = refusal(name, &|model| *model.files[file].pointer_mut(place).unwrap() = value.clone());
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal("xlm-roberta", &|model| model.config["num_attention_heads"] = json!(1)).contains("size 128"));
    let three_labels = |model: &mut TinyEncoder| {
        model.tensors.iter_mut().find(|tensor| tensor.name == "classifier.weight").unwrap().shape[0] = 3;
    };
    assert!(refusal("bert-reranker", &three_labels).contains("3 labels"));

    let without_pooler = Source::memory(get("bert-reranker").to_gguf().to_bytes());
    let error = Host::try_new("llama", |options| options.model = without_pooler).err().unwrap();
    assert!(error.message.contains("lacks tensor cls.weight"), "{error}");
    let with_wordpiece = |options: &mut Options| {
        testkit::tiny::write_json(&host::folder(options).join("tokenizer.json"), &get("bert").tokenizer().file);
    };
    assert!(Host::try_new("llama", with_wordpiece).err().unwrap().message.contains("only in encoders"));
}
