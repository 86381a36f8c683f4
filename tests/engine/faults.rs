//! Faults that hosts have met in other engines, each with the input that showed it. See `docs/limits.md`.

use engine::weights::WeightType;
use engine::{ErrorKind, Finish, Request, Sampling};
use testkit::host::{Host, assert_same, ram, request, tokens};
use testkit::tiny_gguf::Gguf;

fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { sampling: Sampling::GREEDY, ..request(prompt, max_tokens) }
}

#[test]
fn a_small_pool_serves_a_thousand_requests_in_turn_and_then_more_at_once_than_it_holds() {
    let host = Host::new("llama", |_| ());
    let crowd: Vec<Request> = (0..64).map(|seed| request(tokens(40, 5000 + seed), 4)).collect();
    let expected = host.run_alone(&crowd);
    host.set_budget(ram(host.stats().minimum_budget_bytes)).unwrap();
    for seed in 0..1000 {
        assert_eq!(host.run(&request(tokens(5, seed), 2)).finish, Finish::MaxTokens);
        assert_eq!(host.stats().pages_in_use, 0);
    }
    assert_same(&host.run_all(&crowd), &expected);
    let stats = host.stats();
    assert!(stats.pages_in_use == 0 && stats.kv_bytes < 64 * 2 * stats.page_bytes, "{stats:?}");

    host.submit(request(tokens(5, 1), 8000)).unwrap();
    let refused = host.poll_completed().expect("it needs no step").finish;
    assert!(matches!(&refused, Finish::Failed(error) if error.kind == ErrorKind::OutOfMemory), "{refused:?}");
}

#[test]
fn reuse_behind_a_window_of_16_changes_no_reply() {
    let host = Host::new("mistral", |_| ());
    let mut requests = vec![greedy(tokens(100, 1), 20); 4];
    requests.push(greedy([&tokens(100, 1)[..40], &tokens(60, 2)].concat(), 20));
    let got: Vec<_> = requests.iter().map(|request| host.run(request)).collect();
    assert_eq!(got[3].cached_tokens, 99);
    assert_same(&got, &host.run_alone(&requests));
}

#[test]
fn a_reply_is_the_same_alone_as_eight_copies_and_among_others() {
    let host = Host::new("llama", |_| ());
    for one in [greedy(tokens(50, 1), 30), request(tokens(50, 1), 30)] {
        let alone = host.run_alone(std::slice::from_ref(&one));
        host.clear_cache().unwrap();
        assert_same(&host.run_all(&vec![one.clone(); 8]), &vec![alone[0].clone(); 8]);
        host.clear_cache().unwrap();
        let mut crowd: Vec<_> = (2..10).map(|seed| request(tokens(9 * seed, seed as u64), 3 * seed)).collect();
        crowd[4] = one;
        assert_same(&host.run_all(&crowd)[4..5], &alone);
    }
}

/// One token's embedding is spoilt, in models whose output head is a matrix of its own.
#[test]
fn logits_that_are_not_finite_fail_their_request_and_spoil_no_other() {
    let folder = tempfile::tempdir().unwrap();
    for (model, value) in
        [("llama-biased", f32::NAN), ("qwen3-moe", f32::INFINITY), ("qwen3.5", f32::NAN), ("gpt-oss", f32::NAN)]
    {
        let mut gguf = Gguf::new(model, WeightType::F32);
        let load = |gguf: &Gguf, name: &str| {
            let path = folder.path().join(format!("{model}-{name}"));
            gguf.write(&path);
            Host::new(model, |options| options.model = path.into())
        };
        let good: Vec<_> = [(40, 1), (3, 2), (70, 3)].map(|(len, seed)| request(tokens(len, seed), 6)).into();
        let expected = load(&gguf, "sound").run_alone(&good);
        let spoilt = (250..).find(|token| expected.iter().all(|reply| !reply.tokens.contains(token))).unwrap();
        let table = gguf.tensors.iter_mut().find(|tensor| tensor.name == "token_embd.weight").unwrap();
        table.bytes[4 * table.shape[1] * spoilt as usize..][..4].copy_from_slice(&value.to_le_bytes());

        let host = load(&gguf, "spoilt");
        let bad = request([&tokens(40, 1)[..35], &[spoilt], &tokens(30, 4)].concat(), 6);
        // The second round meets the pages that the first one filled and gave up.
        for _ in 0..2 {
            let got = host.run_all(&[std::slice::from_ref(&bad), &good].concat());
            let is_named = matches!(&got[0].finish, Finish::Failed(error) if error.message.contains("not finite"));
            assert!(is_named && got[0].tokens.is_empty(), "{model}: {:?}", got[0]);
            assert_same(&got[1..], &expected);
        }
        assert_eq!(host.stats().pages_in_use, 0);
    }
}
