//! One request's life: its answer, how it ends, and what is refused.

use std::time::Duration;

use engine::text::Encode;
use engine::{ErrorKind, Finish, Options, Prompt, Request, RequestId, Sampling, State};
use testkit::host::{Host, assert_same, chat, request, tokens};
use testkit::tiny;

#[test]
fn prompt_logprobs_match_transformers() {
    for name in tiny::NAMES {
        let expected = tiny::get(name);
        let host = Host::new(name, |options| options.context_tokens = Some(expected.tokens.len() + 1));
        let got = host.run(&Request { prompt_logprobs: true, ..request(expected.tokens.clone(), 0) });
        assert_eq!(
            (got.finish, got.tokens.len(), got.prompt_logprobs.len()),
            (Finish::MaxTokens, 0, expected.logprobs.len())
        );
        let error: f32 = got.prompt_logprobs.iter().zip(&expected.logprobs).map(|(a, b)| (a - b).abs()).sum();
        assert!(error / (expected.logprobs.len() as f32) < 0.02, "{name}: {error}");
    }
}

#[test]
fn a_reply_is_the_same_alone_in_a_crowd_and_however_it_is_cut() {
    let vary = |index: usize| Request {
        prompt_logprobs: index.is_multiple_of(5),
        seed: Some(index as u64),
        sampling: if index.is_multiple_of(3) { Sampling::GREEDY } else { request(Vec::new(), 0).sampling },
        ..request(tokens(1 + index * index % 290, index as u64), 3 + index % 9)
    };
    let requests: Vec<Request> = (0..32).map(vary).collect();
    for (model, quantize) in [("llama", Some(engine::weights::WeightType::Q8_0)), ("gemma3", None)] {
        let expected = Host::new(model, |options| options.quantize = quantize).run_alone(&requests);
        for (threads, chunk, budget_us) in [(2, 288, None), (3, 7, None), (1, 255, Some(0)), (2, 33, Some(100))] {
            let change = |options: &mut Options| {
                options.quantize = quantize;
                options.threads = Some(threads);
                options.chunk_tokens = Some(chunk);
            };
            let mut host = Host::new(model, change);
            host.budget = budget_us.map(Duration::from_micros);
            assert_same(&host.run_all(&requests), &expected);
            assert!(host.stats().mean_batch_size > 1.0);
        }
    }
}

#[test]
fn replies_without_a_seed_differ_and_with_one_repeat() {
    let host = Host::new("llama", |_| ());
    let replies = |seed| host.run_all(&[0; 2].map(|_| Request { seed, ..request(tokens(5, 0), 30) }));
    let random = replies(None);
    let seeded = replies(Some(1));
    assert_ne!(random[0].tokens, random[1].tokens);
    assert_eq!(seeded[0].tokens, seeded[1].tokens);
}

#[test]
fn streamed_pieces_join_to_the_text_and_stop_before_a_stop_string() {
    let host = Host::new("llama", |_| ());
    let plain = Request { stream: true, ..request(tokens(9, 1), 200) };
    let streamed = || std::iter::from_fn(|| host.poll_text()).map(|piece| piece.text).collect::<String>();
    let whole = host.run(&plain);
    assert_eq!((&streamed(), &whole.text), (&whole.text, &host.detokenize(&whole.tokens, false).unwrap()));

    let letters: Vec<char> = whole.text.chars().collect();
    let stop: String =
        letters[40..].windows(3).find(|three| three.iter().all(char::is_ascii)).unwrap().iter().collect();
    let cut = host.run(&Request { stop: vec![stop.clone()], ..plain });
    assert_eq!((cut.finish, &cut.text[..]), (Finish::StopString, whole.text.split(&stop).next().unwrap()));
    assert_eq!(streamed(), cut.text);
}

#[test]
fn an_end_token_ends_the_reply_and_is_listed() {
    let host = Host::new("llama", |_| ());
    let flat =
        Request { sampling: Sampling { temperature: Some(50.0), ..Sampling::GREEDY }, ..request(tokens(4, 2), 3000) };
    let endless = host.run(&flat).tokens;
    let end = endless.iter().position(|&token| token == tiny::END_TOKEN).unwrap();
    let got = host.run(&Request { ignore_eos: false, ..flat });
    assert_eq!((got.finish, &got.tokens[..]), (Finish::EndToken, &endless[..=end]));
}

#[test]
fn a_full_context_ends_the_reply_and_a_longer_prompt_is_refused() {
    let host = Host::new("llama", |options| options.context_tokens = Some(64));
    let got = host.run_all(
        &[(50, 100), (63, 100), (64, 1), (65, 0), (64, 0), (50, 14)]
            .map(|(prompt, most)| request(tokens(prompt, 3), most)),
    );
    let outcome = |index: usize| (got[index].finish.clone(), got[index].tokens.len());
    assert_eq!([0, 1].map(outcome), [(Finish::ContextFull, 14), (Finish::ContextFull, 1)]);
    assert_eq!([4, 5].map(outcome), [(Finish::MaxTokens, 0), (Finish::MaxTokens, 14)]);
    for refused in &got[2..4] {
        assert!(matches!(&refused.finish, Finish::Failed(error) if error.message.contains("too long")), "{refused:?}");
    }
}

#[test]
fn a_long_chat_drops_its_oldest_turns_only_when_asked() {
    let host = Host::new("llama", |options| options.context_tokens = Some(256));
    let texts: Vec<String> = (0..41).map(|turn| format!("line {turn}")).collect();
    let mut messages = vec![("system", "Be brief.")];
    messages.extend(texts.iter().enumerate().map(|(turn, text)| (["user", "assistant"][turn % 2], &text[..])));
    assert!(matches!(host.run(&chat(&messages, 20)).finish, Finish::Failed(_)));

    let got = host.run(&Request { drop_old_turns: true, ..chat(&messages, 20) });
    messages.drain(1..=got.dropped_messages);
    assert!(messages.len() > 2 && messages[1].0 == "user");
    let expected = host.run(&chat(&messages, 20));
    assert_eq!((&got.prompt_tokens, got.tokens.len()), (&expected.prompt_tokens, 20));
    assert_same(&[got], &[expected]);
}

#[test]
fn bad_requests_are_refused_by_name_and_others_go_on() {
    let host = Host::new("llama", |_| ());
    let good = request(tokens(5, 4), 4);
    let expected = host.run(&good);
    host.submit(good.clone()).unwrap();
    let sampling = |sampling| Request { sampling, ..good.clone() };
    let cases = [
        (request(Vec::new(), 1), "empty"),
        (Request::new(Prompt::Text(String::new())), "empty"),
        (request(vec![1, 336], 1), "token 336"),
        (sampling(Sampling { temperature: Some(f32::NAN), ..good.sampling }), "temperature"),
        (sampling(Sampling { top_p: Some(f32::NAN), ..good.sampling }), "top_p"),
        (sampling(Sampling { min_p: Some(1.5), ..good.sampling }), "min_p"),
        (Request { stop: vec![String::new()], ..good.clone() }, "stop string"),
    ];
    for (request, cause) in cases {
        let error = host.submit(request).unwrap_err();
        assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains(cause), "{error}");
    }
    for json in ["[", "3", "[]", r#"[{"role": "wizard", "content": ""}]"#] {
        host.submit(Request::new(Prompt::ChatJson(json.into()))).unwrap();
    }
    let (failed, fine): (Vec<_>, Vec<_>) =
        host.finish().into_iter().partition(|done| matches!(done.finish, Finish::Failed(_)));
    assert_eq!(failed.len(), 4);
    assert_same(&fine, &[expected]);
}

#[test]
fn bad_options_are_refused_by_name() {
    type Change = fn(&mut Options);
    let cases: [(Change, &str); 6] = [
        (|options| options.context_tokens = Some(1), "context_tokens"),
        (|options| options.context_tokens = Some(usize::MAX), "context_tokens"),
        (|options| options.slots = 0, "slots"),
        (|options| options.threads = Some(usize::MAX), "threads"),
        (|options| options.instruction_set = Some("mmx".into()), "portable"),
        (|options| options.budget.ram_bytes = Some(1000), "minimum"),
    ];
    for (change, cause) in cases {
        let error = Host::try_new("llama", change).err().unwrap();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn loading_reports_rising_progress_and_can_be_cancelled() {
    let host = Host::new("llama", |_| ());
    let mut seen = Vec::new();
    let mut note = |loaded| {
        seen.push(loaded);
        true
    };
    engine::Engine::create(&host.options, &mut note).unwrap();
    assert!(seen.is_sorted() && seen.len() > 10 && (seen[0], seen[seen.len() - 1]) == (0.0, 1.0));
    let cancelled = engine::Engine::create(&host.options, &mut |loaded| loaded < 0.5);
    assert_eq!(cancelled.err().unwrap().kind, ErrorKind::Cancelled);

    let mut loading = engine::Loading::start(host.options.clone()).unwrap();
    let engine = std::iter::repeat_with(|| loading.poll().unwrap()).flatten().next().unwrap();
    assert_eq!((loading.progress(), engine.info().layers), (1.0, 2));
}

#[test]
fn a_long_prompt_is_cancelled_within_a_step_and_frees_its_pages() {
    let mut host = Host::new("llama", |_| ());
    let short = request(tokens(6, 5), 5);
    let expected = host.run(&short);
    host.budget = Some(Duration::ZERO);
    let long = host.submit(request(tokens(8000, 6), 5)).unwrap();
    host.steps(3);
    assert_eq!(host.status(long).unwrap().state, State::Prefill);
    host.cancel(long).unwrap();
    host.steps(1);
    assert_eq!(host.poll_completed().unwrap().finish, Finish::Cancelled);
    assert_eq!((host.stats().pages_in_use, host.status(long).unwrap().state), (0, State::Completed));
    host.cancel(long).unwrap();
    assert_eq!(host.cancel(RequestId(99)).unwrap_err().kind, ErrorKind::NotFound);
    assert_same(&[host.run(&short)], &[expected]);
    assert_eq!(host.stats().prefill_tokens, 6 + 1, "the cancelled pass was abandoned");
}

#[test]
fn threads_that_submit_while_the_engine_steps_itself_get_their_own_replies() {
    let text = |index: usize| Request { prompt: Prompt::Text(format!("Line {index} says")), ..request(Vec::new(), 6) };
    let requests: Vec<Request> = (0..40).map(text).collect();
    let expected = Host::new("llama", |_| ()).run_alone(&requests);
    let host = Host::new("llama", |options| (options.background_duty_percent, options.slots) = (Some(80), 5));
    assert_eq!(host.step(None).unwrap_err().kind, ErrorKind::InvalidArgument);
    let ids: Vec<RequestId> = std::thread::scope(|scope| {
        let threads: Vec<_> = requests.chunks(10).map(|requests| scope.spawn(|| host.submit_all(requests))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let mut got = Vec::new();
    while got.len() < ids.len() {
        assert!(host.wait(Duration::from_secs(60)));
        got.extend(host.poll_completed());
    }
    got.sort_by_key(|completion| ids.iter().position(|&id| id == completion.id));
    assert_same(&got, &expected);
    assert_eq!(
        got[3].prompt_tokens,
        host.tokenize("Line 3 says", Encode { add_start: true, parse_special: false }).unwrap()
    );
}
