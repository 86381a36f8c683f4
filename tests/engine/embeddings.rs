//! Embeddings against transformers, and beside replies.

use engine::{ErrorKind, Pooling, Prompt, Request};
use serde_json::json;
use testkit::host::{Host, assert_same, embed, request, tokens};
use testkit::tiny_adapter::{ADAPTERS, load, with};
use testkit::tiny_gguf::Gguf;

use crate::adapters::assert_close;

#[test]
fn embeddings_match_transformers() {
    for adapter in ADAPTERS.values() {
        let host = Host::new(&adapter.model, |_| {});
        let [mean, last] = [Pooling::Mean, Pooling::Last].map(|pooling| embed(adapter.tokens(), pooling, false));
        assert_close(&host.run(&mean).embedding, &adapter.plain_mean_state);
        assert_close(&host.run(&last).embedding, &adapter.plain_last_state);
        assert_close(&host.run(&with(load(&host, adapter).unwrap(), 1.0, mean)).embedding, &adapter.mean_state);

        let length = adapter.plain_mean_state.iter().map(|x| x * x).sum::<f32>().sqrt();
        let unit = host.run(&embed(adapter.tokens(), Pooling::Mean, true)).embedding;
        assert_close(&unit.iter().map(|x| x * length).collect::<Vec<_>>(), &adapter.plain_mean_state);
    }
}

/// transformers' logits are the head times the last hidden state, divided by `logits_scaling`.
#[test]
fn granites_scaling_of_logits_leaves_its_hidden_states_as_they_are() {
    let model = testkit::tiny::get("granite4");
    let state = Host::new("granite4", |_| {}).run(&embed(model.tokens[..1].to_vec(), Pooling::Last, false)).embedding;
    let head = model.tensors.iter().find(|tensor| tensor.name.contains("embed_tokens")).unwrap().values();
    let scaling = model.config["logits_scaling"].as_f64().unwrap() as f32;
    let logit = |row: &[f32]| row.iter().zip(&state).map(|(weight, x)| weight * x).sum::<f32>() / scaling;
    assert_close(&head.chunks(state.len()).map(logit).collect::<Vec<_>>(), &model.logits[0].1);
}

#[test]
fn embeddings_do_not_depend_on_chunks_the_cache_or_batch_mates() {
    let requests = [
        embed(tokens(300, 1), Pooling::Mean, true),
        request(tokens(120, 1), 20),
        embed(tokens(200, 1), Pooling::Last, false),
        Request { prompt_logprobs: true, ..request(tokens(90, 2), 3) },
        embed(tokens(1, 3), Pooling::Mean, false),
    ];
    let expected = Host::new("gemma3", |options| options.chunk_tokens = Some(512)).run_alone(&requests);
    for (chunk_tokens, slots) in [(7, 64), (64, 2)] {
        let host = Host::new("gemma3", |options| (options.chunk_tokens, options.slots) = (Some(chunk_tokens), slots));
        host.submit_all(&requests);
        host.steps(3);
        let urgent = requests.clone().map(|request| Request { priority: -1, ..request });
        let got = host.run_all(&urgent);
        assert_eq!(host.stats().preemptions > 0, slots == 2);
        for got in got.chunks(requests.len()) {
            assert_same(got, &expected);
            assert!(got.iter().zip(&expected).all(|(got, expected)| got.embedding == expected.embedding));
        }
    }
}

#[test]
fn a_cancelled_embedding_has_no_vector_and_a_session_cannot_have_one() {
    let host = Host::new("llama", |options| options.chunk_tokens = Some(8));
    let request = embed(tokens(99, 1), Pooling::Mean, true);
    let id = host.submit(request.clone()).unwrap();
    host.steps(2);
    host.cancel(id).unwrap();
    assert!(host.finish()[0].embedding.is_empty());
    let in_session = Request { session: Some(host.create_session()), ..request };
    assert_eq!(host.submit(in_session).unwrap_err().kind, ErrorKind::InvalidArgument);
}

#[test]
fn only_embedded_text_gets_the_end_token_that_its_tokenizer_adds() {
    let mut gguf = Gguf::new("llama", engine::weights::WeightType::F16);
    gguf.set("tokenizer.ggml.add_eos_token", json!(true));
    let host = Host::new("llama", |options| options.model = engine::Source::memory(gguf.to_bytes()));
    let prompt =
        |request: Request| host.run(&Request { prompt: Prompt::Text("the inn".into()), ..request }).prompt_tokens;
    let continued = prompt(request(Vec::new(), 1));
    assert_eq!(prompt(embed(Vec::new(), Pooling::Last, true)), [&continued[..], &[testkit::tiny::END_TOKEN]].concat());
}
