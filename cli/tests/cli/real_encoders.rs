//! An embedding model and a reranker from the hub, against transformers in f32.

use serde_json::{Value, json};

use crate::real_models::is_fetched;
use crate::{cli, feed, lines, numbers};

const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

/// `None` if the model is to be skipped.
fn reference(model: &str) -> Option<Value> {
    let fixture: Value = serde_json::from_str(include_str!("../../../tests/fixtures/minilm.json")).unwrap();
    is_fetched(model).then(|| fixture[model].clone())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn embedding_lines<'a>(texts: impl Iterator<Item = &'a Value>) -> String {
    lines(texts.enumerate().map(|(id, text)| json!({"id": id, "prompt": text, "pooling": "model"})))
}

/// Both are to have length 1, so a vector that was not normalized fails too.
fn assert_cosine_over(least: f64, result: &Value, expected: &Value) {
    let cosine: f64 = numbers(&result["embedding"]).iter().zip(numbers(expected)).map(|(x, y)| x * y).sum();
    assert!((least..1.0001).contains(&cosine), "a cosine of {cosine}");
}

#[test]
fn minilm_embeds_and_tokenizes_as_transformers_does() {
    let Some(reference) = reference(EMBEDDER) else { return };
    let run = |flags: &[&str], input: &str| {
        feed(&mut cli(&[&["run", EMBEDDER, "--device", "cpu"], flags].concat()), input).results()
    };
    for (flags, least) in [(&[][..], 0.9999), (&["--quant", "q8_0"], 0.999)] {
        let results = run(flags, &embedding_lines(list(&reference["texts"]).iter()));
        for (index, expected) in list(&reference["embeddings"]).iter().enumerate() {
            assert_cosine_over(least, &results[index], expected);
        }
    }
    let results = run(&[], &embedding_lines(list(&reference["tokens"]).iter().map(|case| &case[0])));
    for (index, case) in list(&reference["tokens"]).iter().enumerate() {
        assert_eq!(results[index]["prompt_tokens"], case[1], "{}", case[0]);
    }

    // Its files ask for 256 tokens, where it has positions for 512.
    let long =
        |id, truncate| json!({"id": id, "prompt": "wolf ".repeat(300), "pooling": "model", "truncate": truncate});
    let results = run(&[], &lines([long(0, false), long(1, true), json!({"id": 2, "prompt": "Once upon"})]));
    assert!(results[0]["error"].as_str().unwrap().contains("has room for 256"));
    assert_eq!(list(&results[1]["prompt_tokens"]).len(), 256);
    assert!(results[2]["error"].as_str().unwrap().contains("cannot generate"));
    assert!(feed(&mut cli(&["bench", EMBEDDER, "--quant", "q8_0", "--rounds", "1"]), "").text().contains("texts/s"));
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn minilm_embeds_on_cuda_through_the_stand_in() {
    let Some(reference) = reference(EMBEDDER) else { return };
    let mut command = cli(&["run", EMBEDDER, "--device", "cuda"]);
    command.env("LD_LIBRARY_PATH", testkit::stand_in::folder());
    let results = feed(&mut command, embedding_lines(list(&reference["texts"]).iter().take(1))).results();
    assert_cosine_over(0.9999, &results[0], &reference["embeddings"][0]);
}

#[test]
fn the_ms_marco_reranker_gives_transformers_order_and_scores() {
    let Some(reference) = reference(RERANKER) else { return };
    let request = |(id, query)| json!({"id": id, "prompt": query, "documents": reference["documents"]});
    let input = lines(list(&reference["queries"]).iter().enumerate().map(request));
    let results = feed(&mut cli(&["run", RERANKER, "--device", "cpu"]), input).results();
    let order = |scores: &[f64]| {
        let mut order: Vec<usize> = (0..scores.len()).collect();
        order.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
        order
    };
    for (index, expected) in list(&reference["relevance"]).iter().map(numbers).enumerate() {
        let got = numbers(&results[index]["relevance"]);
        assert_eq!(order(&got), order(&expected));
        assert!(got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() < 1e-3), "{got:?}");
    }
}
