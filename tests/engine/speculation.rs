//! Speculation changes the number of passes, and nothing else.

use std::time::Duration;

use engine::{Engine, Policy, Request, Sampling, Speculation};
use testkit::host::{Host, assert_same, ram, request, tokens};
use testkit::reply_checks::{mixed_requests, speculation_changes_no_reply};
use testkit::tiny;

#[test]
fn no_kind_of_reply_changes_with_full_pages_windows_or_recurrent_state() {
    for (index, model) in
        ["llama", "mistral", "gemma3", "gemma4", "qwen3-moe", "qwen3.5", "gpt-oss", "lfm2"].into_iter().enumerate()
    {
        let budget = (index % 2 == 1).then_some(Duration::from_micros(30));
        speculation_changes_no_reply(70, budget, |change| Host::new(model, change));
    }
}

#[test]
fn preemption_and_a_shrinking_budget_between_drafts_change_no_reply() {
    let draft = tempfile::tempdir().unwrap();
    tiny::write("qwen3.5", draft.path());
    for model in ["mistral", "qwen3.5", "lfm2"] {
        let requests = mixed_requests(60);
        let expected = Host::new(model, |_| ()).run_alone(&requests);
        let mut host = Host::new(model, |options| {
            options.slots = 3;
            options.policy = Policy::RoundRobin;
            options.time_slice_us = 1;
            options.speculation = Speculation::Draft;
            options.draft_tokens = Some(3);
            options.draft_model = Some(draft.path().into());
        });
        host.budget = Some(Duration::from_micros(100));
        host.submit_and_await(&requests);
        while host.stats().generated_tokens < 50 {
            host.steps(1);
        }
        let least = host.stats().minimum_budget_bytes;
        host.set_budget(ram(least)).unwrap();
        assert_same(&host.run_all(&[]), &expected);
        let stats = host.stats();
        assert!(stats.preemptions > 0 && stats.draft_passes > 0 && stats.draft_model_bytes < least);
    }
}

#[test]
fn right_guesses_save_passes_and_show_in_the_stats() {
    for model in ["llama", "qwen3.5"] {
        let host = Host::new(model, |options| {
            options.speculation = Speculation::Draft;
            options.draft_tokens = Some(7);
            options.draft_model = Some(options.model.clone());
        });
        let got = host.run(&request(tokens(5, 1), 81));
        let stats = host.stats();
        assert_eq!((stats.draft_tokens, stats.draft_tokens_accepted, stats.draft_acceptance_rate), (70, 70, 1.0));
        assert_eq!((got.tokens.len(), stats.batches, stats.generated_tokens), (81, 11, 81), "{model}");
    }
}

#[test]
fn by_default_the_draft_length_grows_on_a_loop_and_falls_to_zero_on_noise() {
    let host =
        Host::new("llama", |options| options.speculation = engine::Options::new(options.model.clone()).speculation);
    let noise = Request { sampling: Sampling::new(1e3, 0, 1.0, 0.0), ..request(tokens(5, 1), 400) };
    host.run(&noise);
    let after_noise = host.stats();
    assert!(after_noise.draft_tokens < 150, "{}", after_noise.draft_tokens);
    host.run(&Request { logit_bias: vec![(77, 1e3)], ..request(tokens(5, 1), 400) });
    assert!(host.stats().draft_tokens_accepted > after_noise.draft_tokens_accepted + 10);
}

#[test]
fn a_session_goes_on_from_a_reply_that_ended_within_a_draft() {
    for model in ["mistral", "qwen3.5"] {
        let turns = |speculation| {
            let host = Host::new(model, |options| (options.speculation, options.draft_tokens) = (speculation, Some(9)));
            let session = Some(host.create_session());
            let few = vec![(67, 9.0), (68, 9.0)];
            let stop = vec![host.detokenize(&[67, 67, 67, 68, 68], false).unwrap()];
            let turn =
                |seed| Request { session, logit_bias: few.clone(), stop: stop.clone(), ..request(tokens(7, seed), 90) };
            (0..4).map(|seed| host.run(&turn(seed))).collect::<Vec<_>>()
        };
        assert_same(&turns(Speculation::Lookup), &turns(Speculation::Off));
    }
}

#[test]
fn a_draft_model_must_exist_and_share_the_tokenizer() {
    let host = Host::new("llama", |_| ());
    let refusal = host.submit(Request { speculation: Some(Speculation::Draft), ..request(tokens(3, 1), 1) });
    assert!(refusal.unwrap_err().message.contains("draft_model"));
    let draft = tempfile::tempdir().unwrap();
    tiny::write("llama", draft.path());
    tiny::write_tokenizer("tiktoken", draft.path());
    for (path, words) in [(draft.path().to_owned(), "tokenizer"), (draft.path().join("absent"), "absent")] {
        let options = engine::Options { draft_model: Some(path.into()), ..host.options.clone() };
        let message = Engine::create(&options, &mut |_| true).err().unwrap().message;
        assert!(message.starts_with("the draft model: ") && message.contains(words), "{message}");
    }
}
