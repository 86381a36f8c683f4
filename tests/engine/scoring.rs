//! Requests that run as several sequences over one prompt: continuations to score, and `n` replies.

use engine::text::Encode;
use engine::{Finish, Request};
use testkit::host::{Host, assert_same, chat, request, tokens};
use testkit::tiny;

fn scoring(prompt: Request, continuations: &[&str]) -> Request {
    Request { continuations: continuations.iter().map(|&text| text.into()).collect(), ..prompt }
}

#[test]
fn a_score_is_the_log_probability_that_transformers_gives() {
    for model in ["llama-odd", "gemma4", "qwen3.5"] {
        let (host, reference) = (Host::new(model, |_| ()), tiny::get(model));
        let (position, logits) = reference.logits.last().unwrap();
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let words = ["a", " the", "7"];
        let got = host.run(&scoring(request(reference.tokens[..=*position].to_vec(), 9), &words));
        assert_eq!((got.finish, got.tokens.len(), got.prompt_tokens.len()), (Finish::MaxTokens, 0, position + 1));
        for (word, score) in words.iter().zip(got.scores) {
            let [token] = host.tokenize(word, Encode::default()).unwrap()[..] else { panic!("{word} is one token") };
            let expected = f64::from(logits[token as usize]) - total;
            assert!(
                score.tokens == 1 && (f64::from(score.logprob) - expected).abs() < 0.02,
                "{model}: {score:?} {expected}"
            );
        }
    }
}

#[test]
fn continuations_share_the_prompt_and_are_scored_in_one_pass() {
    let words = ["attack the wolf", "flee", "wait for the ferry to come", "x", "attack"];
    for model in ["llama", "mistral", "qwen3.5"] {
        let (host, prompt) = (Host::new(model, |_| ()), tokens(200, 1));
        let got = host.run(&scoring(request(prompt.clone(), 0), &words));
        let first = host.stats();
        assert!(first.prefill_tokens < 280, "{model}: {}", first.prefill_tokens);
        assert_eq!(host.run(&scoring(request(prompt.clone(), 0), &words)).scores, got.scores);
        assert_eq!(host.stats().batches - first.batches, 1, "{model}");
        for (word, score) in words.iter().zip(got.scores) {
            let whole = [prompt.clone(), host.tokenize(word, Encode::default()).unwrap()].concat();
            let each = host.run(&Request { prompt_logprobs: true, ..request(whole, 0) }).prompt_logprobs;
            assert_eq!((score.logprob, score.tokens), (each[199..].iter().sum(), each.len() - 199), "{model}");
        }
    }
}

#[test]
fn scoring_leaves_a_session_as_it_was() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    let turn = |words| Request { session: Some(session), ..chat(&[("user", words)], 4) };
    host.run(&turn("Hello"));
    let scored = host.run(&scoring(turn("Well?"), &["yes", "no"]));
    assert_eq!((scored.scores.len(), host.session_info(session).unwrap().turns), (2, 1));
    assert_eq!(host.run(&turn("Well?")).prompt_tokens, scored.prompt_tokens);
    let empty = host.run(&scoring(turn("Well?"), &["yes", ""])).finish;
    assert!(matches!(empty, Finish::Failed(error) if error.message == "continuation 1 is empty"));
}

#[test]
fn n_replies_are_those_of_successive_seeds_and_share_the_prompt() {
    for model in ["llama", "gemma3", "qwen3.5"] {
        let (host, one) = (Host::new(model, |options| options.slots = 3), request(tokens(200, 1), 20));
        let mut got = host.run(&Request { n: 5, stream: true, ..one.clone() });
        assert!(host.stats().prefill_tokens < 240 && host.stats().requests_completed == 1);
        let others = std::mem::take(&mut got.others);
        let replies = [vec![got], others].concat();
        let mut streamed = vec![String::new(); 5];
        while let Some(piece) = host.poll_text() {
            assert_eq!(piece.id, replies[piece.index].id);
            streamed[piece.index] += &piece.text;
        }
        assert!(replies.iter().map(|reply| &reply.text).eq(&streamed));
        let each: Vec<_> = (7..12).map(|seed| Request { seed: Some(seed), ..one.clone() }).collect();
        assert_same(&replies, &host.run_alone(&each));
    }
}

#[test]
fn a_cancel_ends_all_of_a_requests_replies_in_one_completion() {
    let host = Host::new("llama", |options| options.slots = 2);
    let id = host.submit(Request { n: 6, ..request(tokens(20, 1), 500) }).unwrap();
    host.steps(3);
    host.cancel(id).unwrap();
    let [got] = &host.finish()[..] else { panic!("there is one completion") };
    assert!(got.others.len() == 5 && got.others.iter().chain([got]).all(|reply| reply.finish == Finish::Cancelled));
    assert_eq!(host.stats().pages_in_use, 0);
}
