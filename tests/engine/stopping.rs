//! What ends a reply or its reasoning: stop tokens, stop strings that spell control tokens, and `max_reasoning_tokens`.

use engine::{Constraint, Finish, Request, Sampling, Speculation, ToolChoice, Tools};
use serde_json::json;
use testkit::host::{Host, assert_same, chat, folder, request, tokens};
use testkit::tiny;

const TURN_START: u32 = 1;
const LETTER_A: u32 = 67;
const LETTER_B: u32 = 68;
const OPEN: u32 = 320;
const CLOSE: u32 = 321;

/// A reply of `a`, `b` and `<|im_start|>`.
fn three_tokens(seed: u64) -> Request {
    Request {
        logit_bias: [TURN_START, LETTER_A, LETTER_B].map(|token| (token, 200.0)).into(),
        sampling: Sampling::new(5.0, 0, 1.0, 0.0),
        seed: Some(seed),
        stream: true,
        ..request(tokens(5, seed), 200)
    }
}

#[test]
fn a_stop_token_ends_the_reply_adds_no_text_and_waits_for_min_tokens() {
    let host = Host::new("llama", |_| ());
    let free = host.run(&three_tokens(1));
    let stopping = Request { stop_token_ids: vec![300, LETTER_B], ..three_tokens(1) };
    let got = host.run(&stopping);
    let end = free.tokens.iter().position(|&token| token == LETTER_B).unwrap();
    assert_eq!((got.finish, &got.tokens[..]), (Finish::StopString, &free.tokens[..=end]));
    assert_eq!(got.text, free.text.split('b').next().unwrap());
    let longer = host.run(&Request { min_tokens: 40, ..stopping });
    assert!(longer.finish == Finish::StopString && longer.tokens.len() > 40 && !longer.text.contains('b'));
    for (stop_token_ids, words) in [(vec![336], "stop_token_ids: token 336"), (vec![5; 65], "stop_token_ids is 65")] {
        let refusal = host.submit(Request { stop_token_ids, ..three_tokens(1) }).unwrap_err();
        assert!(refusal.message.contains(words), "{refusal}");
    }
}

#[test]
fn a_stop_string_matches_the_control_tokens_that_it_spells_whole() {
    let host = Host::new("llama", |_| ());
    for seed in 0..10 {
        let free = host.run(&three_tokens(seed));
        let spelled = host.detokenize(&free.tokens, true).unwrap();
        for stop in ["<|im_start|>", "a<|im_start|>", "<|im_start|>ab", "a<|im_start|><|im_start|>b", "start", "a<"] {
            while host.poll_text().is_some() {}
            let got = host.run(&Request { stop: vec![stop.into()], ..three_tokens(seed) });
            let found = spelled.find(stop).filter(|_| stop.contains("<|im_start|>"));
            let before = &spelled[..found.unwrap_or(spelled.len())];
            assert_eq!(got.text, before.replace("<|im_start|>", ""), "{stop} in {spelled}");
            assert_eq!(got.finish, if found.is_some() { Finish::StopString } else { Finish::MaxTokens });
            assert_eq!(std::iter::from_fn(|| host.poll_text()).map(|piece| piece.text).collect::<String>(), got.text);
        }
    }
}

/// Its template opens the reasoning if the message has `Open.` in it.
fn reasoner(are_control: bool) -> Host {
    Host::new("llama", |options| {
        tiny::add_markers(folder(options), ["<think>", "</think>"], are_control);
        let opening = "{% if 'Open.' in messages[-1].content %}<think>\n{% endif %}";
        options.chat_template = Some(format!("{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}{opening}"));
        options.draft_model = Some(options.model.clone());
        options.draft_tokens = Some(4);
        options.speculation = Speculation::Off;
    })
}

/// It would reason for ever, in whole characters.
fn pondering(message: &str, limit: usize) -> Request {
    let first = if message == "Open." { f32::NEG_INFINITY } else { 300.0 };
    Request {
        max_reasoning_tokens: Some(limit),
        logit_bias: vec![(OPEN, first), (CLOSE, f32::NEG_INFINITY), (LETTER_A, 200.0), (LETTER_B, 200.0)],
        ..chat(&[("user", message)], 120)
    }
}

#[test]
fn reasoning_closes_at_its_limit_and_the_answer_begins() {
    let host = reasoner(true);
    for (message, opening) in [("Open.", 0), ("Hi.", 1)] {
        for limit in [0, 1, 9] {
            let limited = pondering(message, limit);
            let got = host.run(&limited);
            let free = host.run(&Request { max_reasoning_tokens: None, ..limited });
            let close_at = opening + limit;
            assert_eq!((&got.tokens[..close_at], got.tokens[close_at]), (&free.tokens[..close_at], CLOSE));
            assert_eq!((got.text.len(), free.text.len(), got.logprobs.len()), (119 - close_at, 0, 120), "{got:?}");
            assert!(free.reasoning.starts_with(&got.reasoning));
        }
    }
}

#[test]
fn a_limit_that_is_not_reached_changes_nothing() {
    let host = reasoner(true);
    let brief = Request { logit_bias: vec![(CLOSE, 3.0)], ..pondering("Open.", 100) };
    let got = host.run(&brief);
    assert!(got.tokens[..100].contains(&CLOSE));
    assert_same(&[got], &[host.run(&Request { max_reasoning_tokens: None, ..brief })]);
    let raw = request(vec![OPEN], 20);
    assert_same(&[host.run(&Request { max_reasoning_tokens: Some(0), ..raw.clone() })], &[host.run(&raw)]);
}

#[test]
fn the_limit_holds_with_grammars_tools_filters_and_drafts() {
    let host = reasoner(false);
    let tools = json!([{"type": "function", "function": {"name": "wait"}}]).to_string();
    let choosing = Request { constraint: Some(Constraint::Choices(vec!["yes".into()])), ..pondering("Open.", 7) };
    let requests = [
        choosing.clone(),
        Request { logprobs: false, banned_phrases: vec!["think".into(), "aaaaaaa".into()], ..choosing.clone() },
        // The seventh token starts a character of two bytes, so the reasoning has one more.
        Request { logit_bias: vec![(130, 300.0), (105, 200.0)], ..choosing },
        Request {
            tools: Some(Tools { json: tools, choice: ToolChoice::Required, parallel: false }),
            ..pondering("Open.", 7)
        },
        pondering("Open.", 7),
    ];
    let expected = host.run_alone(&requests);
    let close_at: Vec<_> = expected.iter().map(|done| done.tokens.iter().position(|&token| token == CLOSE)).collect();
    assert_eq!(close_at, [7, 7, 8, 7, 7].map(Some));
    assert!(expected[..3].iter().all(|done| done.text == "yes" && done.finish == Finish::EndToken), "{expected:?}");
    assert_eq!((&expected[2].reasoning[..], &expected[3].tool_calls[0].name[..]), ("éééé", "wait"));
    for speculation in [Speculation::Lookup, Speculation::Draft] {
        let guessing = requests.clone().map(|request| Request { speculation: Some(speculation), ..request });
        assert_same(&host.run_all(&guessing), &expected);
    }
    assert!(host.stats().draft_tokens_accepted > 0);
}

#[test]
fn reasoning_is_filtered_too_up_to_its_last_word() {
    let host = reasoner(true);
    for seed in 0..10 {
        let banned_phrases = ["aa", "ab", "bb"].map(String::from).into();
        let got = host.run(&Request { banned_phrases, seed: Some(seed), ..pondering("Open.", 2) });
        assert!(!["aa", "ab", "bb"].contains(&&got.reasoning[..]) && got.tokens[2] == CLOSE, "{got:?}");
    }
}
