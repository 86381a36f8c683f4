//! `banned_phrases`. What counts as a phrase is tested beside the scanner; this is about whole replies.

use engine::{Completion, Constraint, Encode, ErrorKind, Finish, Prompt, Request, Sampling};
use serde_json::json;
use testkit::host::{Host, assert_same, chat, folder, request, tokens};
use testkit::tiny;

const LIST: [&str; 3] = ["A", "an aa", "nan"];

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.to_owned()).collect()
}

fn banning(phrases: &[&str], request: Request) -> Request {
    Request { banned_phrases: strings(phrases), ..request }
}

/// For ASCII phrases, by searching the whole text.
fn has_phrase(text: &str, phrases: &[&str]) -> bool {
    let text = text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
    phrases.iter().map(|phrase| phrase.to_lowercase()).any(|phrase| {
        text.char_indices().any(|(start, _)| {
            text[start..].strip_prefix(&phrase).is_some_and(|after| {
                !after.starts_with(char::is_alphanumeric) && !text[..start].ends_with(char::is_alphanumeric)
            })
        })
    })
}

fn token(host: &Host, text: &str) -> u32 {
    let tokens = host.tokenize(text, Encode::default()).unwrap();
    assert_eq!(tokens.len(), 1, "{text:?}");
    tokens[0]
}

/// A reply of these tokens and of a control token, so that it spells the same few words in many ways.
fn babble(host: &Host, seed: u64, max_tokens: usize) -> Request {
    let letters = ["a", "A", "n", "an", "aa", " ", " an", ".", "\n"].map(|text| token(host, text));
    Request {
        logit_bias: letters.into_iter().chain([1]).map(|token| (token, 200.0)).collect(),
        sampling: Sampling::new(5.0, 0, 1.0, 0.0),
        seed: Some(seed),
        ..request(tokens(40, seed), max_tokens)
    }
}

fn held_to(constraint: Constraint, seed: u64) -> Request {
    Request {
        constraint: Some(constraint),
        sampling: Sampling::new(5.0, 0, 1.0, 0.0),
        seed: Some(seed),
        logprobs: seed.is_multiple_of(2),
        ..request(tokens(5, seed), 200)
    }
}

/// Runs it with streaming, and checks the text as it is after each piece.
fn run_clean(host: &Host, phrases: &[&str], request: Request) -> Completion {
    let done = host.run(&Request { stream: true, ..banning(phrases, request) });
    let mut shown = String::new();
    while let Some(piece) = host.poll_text() {
        shown += &piece.text;
        assert!(!has_phrase(&shown, phrases), "{shown:?}");
    }
    assert_eq!(shown, done.text);
    done
}

#[test]
fn no_phrase_is_streamed_or_returned_and_nothing_else_changes() {
    let host = Host::new("llama", |_| ());
    let mut unchanged = 0;
    let mut all_text = String::new();
    for seed in 0..120 {
        let plain = babble(&host, seed, 1 + seed as usize % 30);
        let free = host.run(&plain);
        let got = run_clean(&host, &LIST, plain);
        assert_eq!((&got.finish, got.tokens.len()), (&Finish::MaxTokens, free.tokens.len()));
        assert_eq!(host.detokenize(&got.tokens, false).unwrap(), got.text);
        // A control token may end a word too, and the prompt may begin one.
        let prompted = host.detokenize(&[&free.prompt_tokens[..], &free.tokens].concat(), false).unwrap();
        if !has_phrase(&free.text, &LIST) && !has_phrase(&prompted, &LIST) && !free.tokens.contains(&1) {
            assert_same(std::slice::from_ref(&got), &[free]);
            unchanged += 1;
        }
        all_text += &format!(" {}", got.text);
    }
    assert!((5..60).contains(&unchanged), "{unchanged}");
    for longer in [" an", " aa", " nan"] {
        assert!(all_text.contains(longer), "{longer} never came");
    }
}

#[test]
fn tokens_that_were_taken_back_leave_no_trace_in_pages_windows_or_state() {
    for model in ["llama", "mistral", "gemma3", "gemma4", "qwen3.5"] {
        let host = Host::new(model, |_| ());
        let plain = Request { top_logprobs: 2, ..babble(&host, 1, 150) };
        let got = host.run(&banning(&["a", "n", "an", "aa", "na", "aan", "ana", "."], plain));
        assert!(host.stats().batches >= 154, "{model}: too little was taken back");
        assert_eq!((host.stats().generated_tokens, got.top_logprobs.len()), (150, 150));
        host.audit();
        host.clear_cache().unwrap();
        let whole = [got.prompt_tokens, got.tokens].concat();
        let scored = host.run(&Request { prompt_logprobs: true, ..request(whole, 0) });
        assert_eq!(got.logprobs, scored.prompt_logprobs[39..], "{model}");
    }
}

#[test]
fn a_reply_that_keeps_to_a_banned_word_wastes_few_passes() {
    let host = Host::new("llama", |_| ());
    let logit_bias = vec![(token(&host, " the"), 300.0), (token(&host, " and"), 200.0)];
    let got = run_clean(&host, &["the"], Request { logit_bias, ..request(tokens(5, 1), 500) });
    assert_eq!(got.text, " and".repeat(500));
    assert!(host.stats().batches <= 510, "{}", host.stats().batches);
}

#[test]
fn a_cancel_at_any_point_gives_a_clean_start_of_the_whole_reply() {
    let host = Host::new("llama", |_| ());
    let filtered = banning(&LIST, babble(&host, 3, 60));
    let whole = host.run(&filtered);
    for steps in 1..50 {
        let id = host.submit(filtered.clone()).unwrap();
        host.steps(steps);
        let generated = host.status(id).unwrap().generated_tokens;
        host.cancel(id).unwrap();
        let [cut] = &host.finish()[..] else { panic!("one request ran") };
        assert_eq!((&cut.finish, &cut.tokens[..]), (&Finish::Cancelled, &whole.tokens[..generated]));
        assert_eq!(cut.logprobs, whole.logprobs[..generated]);
        assert!(whole.text.starts_with(&cut.text) && !has_phrase(&cut.text, &LIST), "{:?}", cut.text);
    }
}

#[test]
fn neither_an_end_token_nor_a_stop_leaves_a_phrase_at_the_end() {
    let host = Host::new("llama", |_| ());
    for seed in 0..60 {
        let mut ending = Request { ignore_eos: false, ..babble(&host, seed, 300) };
        match seed % 4 {
            0 => ending.logit_bias.push((2, 200.0)),
            1 => ending.stop_token_ids = vec![token(&host, "n")],
            2 => ending.stop = strings(&["na"]),
            _ => ending.stop = strings(&["n<|im_start|>"]),
        }
        let got = host.run(&banning(&LIST, ending));
        assert!(matches!(got.finish, Finish::EndToken | Finish::StopString | Finish::MaxTokens), "{got:?}");
        assert!(!has_phrase(&got.text, &LIST) && got.logprobs.len() == got.tokens.len(), "{got:?}");
    }
}

#[test]
fn a_stop_string_may_have_a_banned_word_and_ends_the_reply_where_it_would() {
    let host = Host::new("llama", |_| ());
    let stopping = Request { stop: strings(&["User:"]), ..held_to(Constraint::Regex("Hi. User: [a-z]{30}".into()), 1) };
    let got = host.run(&banning(&["user"], stopping.clone()));
    assert_eq!((&got.finish, &got.text[4..]), (&Finish::StopString, ""));
    assert_same(&[got], &[host.run(&stopping)]);
}

#[test]
fn a_phrase_is_not_completed_across_the_prompt_and_the_reply() {
    let host = Host::new("llama", |_| ());
    let reply = |prompt: &str, phrase, seed| {
        let choosing = held_to(Constraint::Choices(strings(&["mn.", "rk."])), seed);
        host.run(&banning(&[phrase], Request { prompt: Prompt::Text(prompt.into()), ..choosing })).text
    };
    let replies = |prompt, phrase| (0..12).map(|seed| reply(prompt, phrase, seed)).collect::<String>();
    assert!(!replies("Oh da", "oh damn").contains("mn"));
    assert!(!replies("Oh da", "mn").contains("mn"));
    assert!(replies("Ada", "damn").contains("mn"));
    assert!(replies("Damn, da", "da").contains("mn"));
}

#[test]
fn a_grammar_takes_the_way_that_the_filter_leaves() {
    let host = Host::new("llama", |_| ());
    let cases: [(&[&str], &[&str]); 6] = [
        (&["ass"], &["assassin", "ass", "ASS!"]),
        (&["damn"], &["darn", "damn"]),
        (&["go north"], &["go south", "go  North"]),
        (&["kill"], &["Hello", "I will kill you", "I go to kill", "I go and kill"]),
        (&["안녕"], &["안", "안녕"]),
        (&["笨蛋"], &["你是笨人", "你是笨蛋吗"]),
    ];
    for (phrases, choices) in cases {
        for seed in 0..8 {
            let got = run_clean(&host, phrases, held_to(Constraint::Choices(strings(choices)), seed));
            assert_eq!((&got.finish, &got.text[..]), (&Finish::EndToken, choices[0]), "seed {seed}");
        }
    }
}

#[test]
fn a_schemas_strings_are_clean_once_they_are_parsed() {
    let host = Host::new("llama", |_| ());
    let line = json!({"type": "string", "pattern": "^[an \n]{12}$"});
    let schema = json!({"type": "array", "items": line, "minItems": 3, "maxItems": 3});
    let escaped = Constraint::Regex(r#"\["(x\\u0041 |\\u0041|x\\tnan|\\u006ean)"\]"#.into());
    for seed in 0..12 {
        let got = run_clean(&host, &LIST, held_to(Constraint::JsonSchema(schema.to_string()), seed));
        let lines: Vec<String> = serde_json::from_str(&got.text).unwrap_or_else(|_| panic!("{got:?}"));
        assert!(lines.iter().all(|line| !has_phrase(line, &LIST)), "{lines:?}");
        assert_eq!(run_clean(&host, &LIST, held_to(escaped.clone(), seed)).text, r#"["x\u0041 "]"#);
    }
}

#[test]
fn a_filter_that_leaves_no_token_fails_its_request_and_spares_its_session() {
    let host = Host::new("llama", |_| ());
    let session = Some(host.create_session());
    let next_turn = Request { session, ..request(tokens(3, 9), 2) };
    let properties = json!({"n": {"type": "integer", "minimum": 0}, "damn": {"type": "null"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["n", "damn"]});
    let only_the = (0..host.info().vocabulary as u32).filter(|&other| other != token(&host, " the"));
    for hopeless in [
        held_to(Constraint::Regex("well, damn".into()), 1),
        held_to(Constraint::Choices(strings(&["Damn", "the end"])), 2),
        held_to(Constraint::JsonSchema(schema.to_string()), 3),
        Request { logit_bias: only_the.map(|token| (token, f32::NEG_INFINITY)).collect(), ..request(tokens(3, 1), 9) },
    ] {
        let got = run_clean(&host, &["the", "damn"], Request { session, max_tokens: Some(2000), ..hopeless });
        let Finish::Failed(error) = &got.finish else { panic!("{got:?}") };
        assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains("banned_phrases leaves no token"));
        assert!(!has_phrase(&host.detokenize(&got.tokens, false).unwrap(), &["the", "damn"]));
    }
    assert_eq!(host.run(&next_turn).prompt_tokens, tokens(3, 9));
}

#[test]
fn a_string_is_not_drawn_out_to_put_off_a_banned_key() {
    let host = Host::new("llama", |_| ());
    let properties = json!({"a": {"type": "string"}, "damn": {"type": "null"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["a", "damn"]});
    let closing = Request {
        logit_bias: vec![(token(&host, "\""), 300.0)],
        max_tokens: Some(30),
        ..held_to(Constraint::JsonSchema(schema.to_string()), 1)
    };
    let got = run_clean(&host, &["damn"], closing);
    assert!(matches!(&got.finish, Finish::Failed(error) if error.message.contains("banned_phrases[0]")), "{got:?}");
}

#[test]
fn a_banned_key_is_left_out_if_it_may_be_though_the_token_that_ends_a_string_leads_to_it() {
    let host = Host::new("llama", |options| tiny::add_markers(folder(options), [r#"x", ""#], false));
    let run = |required: &[&str], phrase| {
        let properties = json!({"a": {"type": "string"}, "damn": {"type": "null"}});
        let schema =
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        let leading_on = Request {
            logit_bias: vec![(token(&host, r#"x", ""#), 300.0)],
            max_tokens: Some(60),
            ..held_to(Constraint::JsonSchema(schema.to_string()), 1)
        };
        run_clean(&host, &[phrase], leading_on)
    };
    assert!(run(&["a"], "heck").text.contains(r#"x", "damn""#));
    let got = run(&["a"], "damn");
    assert_eq!(got.finish, Finish::EndToken);
    assert!(serde_json::from_str::<serde_json::Value>(&got.text).unwrap()["a"].is_string());
    assert!(matches!(run(&["a", "damn"], "damn").finish, Finish::Failed(_)));
}

#[test]
fn a_reply_does_not_complete_a_phrase_that_its_given_words_begin() {
    let host = Host::new("llama", |_| ());
    let begun = chat(&[("user", "Well?"), ("assistant", "Oh DA")], 9).prompt;
    let replies = |phrase| -> String {
        let choosing = |seed| held_to(Constraint::Choices(strings(&["mn.", "rk."])), seed);
        let continuing = |seed| Request { prompt: begun.clone(), continue_final_message: true, ..choosing(seed) };
        (0..12).map(|seed| host.run(&banning(&[phrase], continuing(seed))).text).collect()
    };
    assert!(replies("heck").contains("mn"));
    assert_eq!(replies("damn"), "rk.".repeat(12));
}

#[test]
fn a_cut_within_a_forced_word_shortens_the_reply() {
    let host = Host::new("llama", |_| ());
    let cut = Request { max_tokens: Some(4), ..held_to(Constraint::Regex("x-bcdefg".into()), 1) };
    assert_eq!(host.run(&cut).text, "x-bc");
    let got = run_clean(&host, &["bc"], cut);
    assert_eq!((got.finish, &got.text[..], got.tokens.len()), (Finish::MaxTokens, "x-", 2));
}

#[test]
fn lists_past_the_limits_are_refused() {
    let host = Host::new("llama", |_| ());
    let submit = |banned_phrases| host.submit(Request { banned_phrases, ..request(tokens(3, 1), 1) });
    for (list, words) in [
        (vec!["a".into(), "x".repeat(257)], "banned_phrases[1] has a phrase of 257 bytes"),
        (vec!["a\n".repeat(16_385)], "the number of banned_phrases is 16385"),
        (vec!["x".repeat(200); 6000], "the bytes of all banned_phrases"),
        (vec!["d\0a\0m\0n\0".into()], "UTF-16"),
    ] {
        let refusal = submit(list).unwrap_err();
        assert!(refusal.kind == ErrorKind::InvalidArgument && refusal.message.contains(words), "{refusal}");
    }
    submit((0..16_384).map(|number| format!("word {number}")).collect()).unwrap();
    submit(vec![String::new()]).unwrap();
    assert!(host.finish().iter().all(|done| done.finish == Finish::MaxTokens));
}
